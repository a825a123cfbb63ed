//! The TypeScript client in a browser, which `web-client/bench` measures.

use crate::process::output;
use crate::report::{Row, Target};
use std::path::Path;
use std::process::Command;

/// One round's, for one row.
#[derive(serde::Deserialize)]
struct Figures {
    work: &'static str,
    unit: &'static str,
    ours: f64,
    baseline: &'static str,
    theirs: f64,
    most: f64,
}

pub async fn run() -> Vec<Row> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("web-client");
    let run = |program, arguments: &[&str]| {
        let mut command = Command::new(program);
        command.env("PGWAKE_BIN", env!("CARGO_BIN_EXE_pgwake"));
        command.env("PGWAKE_BENCH_ROUNDS", crate::rounds().to_string());
        output(command.args(arguments).current_dir(&folder))
    };
    run("npm", &["run", "build"]);
    let printed = run("npx", &["playwright", "test", "--config", "bench"]).leak();
    let mut rows: Vec<Row> = Vec::new();
    for line in printed.lines().filter(|line| line.starts_with('{')) {
        let Figures { work, unit, ours, baseline, theirs, most } =
            serde_json::from_str(line).unwrap();
        let place = rows.iter().position(|row| row.work == work).unwrap_or_else(|| {
            rows.push(Row::new(work, unit, baseline, Target::AtMost(most)));
            rows.len() - 1
        });
        rows[place].add(ours, theirs);
    }
    rows
}
