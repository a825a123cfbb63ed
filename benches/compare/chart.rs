//! The rows that have a rival, as bars of how many times better pgwake did.

use crate::report::{Row, Target};
use std::fmt::Write;

const LINE: usize = 22;
const LABELS_END: f64 = 395.0;
const EVEN: f64 = 560.0;
const PER_DOUBLING: f64 = 64.0;

fn place(factor: f64) -> f64 {
    EVEN + factor.log2().clamp(-2.5, 4.5) * PER_DOUBLING
}

pub fn draw(rows: &[Row]) -> String {
    let is_rival = |row: &&Row| {
        ["relay", "pg_recvlogical", "COPY", "JSON.parse", "pgbench", "pgbench, unprepared"]
            .contains(&row.baseline)
    };
    let rows = Vec::from_iter(rows.iter().filter(is_rival));
    let bottom = (rows.len() + 2) * LINE;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 900 {}' font-family='sans-serif' font-size='13'>\n\
         <rect width='100%' height='100%' fill='white'/>\n\
         <text x='450' y='20' text-anchor='middle' font-weight='bold'>How many times better pgwake did. \
         A black mark is the target, and orange missed it.</text>\n",
        bottom + 30
    );
    for factor in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        let (x, colour) = (place(factor), if factor == 1.0 { "#555" } else { "#ddd" });
        let _ = writeln!(
            svg,
            "<path d='M{x} 34V{bottom}' stroke='{colour}'/><text x='{x}' y='{}' text-anchor='middle'>{factor}×</text>",
            bottom + 18
        );
    }
    for (row, top) in rows.iter().zip((2 * LINE..).step_by(LINE)) {
        let (factor, goal) = match row.target {
            Target::AtLeast(least) => (row.ratio(), least),
            Target::AtMost(most) => (1.0 / row.ratio(), 1.0 / most),
            Target::None => continue,
        };
        let (end, goal, middle) = (place(factor), place(goal), top + 7);
        let colour = if row.is_met() { "#2f7fc1" } else { "#e08a2b" };
        let _ = writeln!(
            svg,
            "<text x='{LABELS_END}' y='{text}' text-anchor='end'>{}, against {}</text>\
             <path d='M{EVEN} {middle}H{end:.1}' stroke='{colour}' stroke-width='14'/>\
             <path d='M{goal:.1} {}v18' stroke='black' stroke-width='2'/>\
             <text x='{:.1}' y='{text}'>{factor:.2}×</text>",
            row.work,
            row.baseline,
            top - 2,
            end.max(goal).max(EVEN) + 6.0,
            text = top + 12,
        );
    }
    svg + "</svg>\n"
}
