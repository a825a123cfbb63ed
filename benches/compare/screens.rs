//! A tracker's screen in pgwake and in Zero, each with its own client. `benches/screens` measures them.

use crate::database::{self, SETTINGS};
use crate::process::output;
use crate::report::{Row, Target};
use crate::server::{pid, start_pgwake};
use crate::support::*;
use std::path::Path;
use std::process::Command;

const TRACKER: &str = include_str!("tracker.sql");

pub fn tracker(issues: usize) -> String {
    format!("{TRACKER}; call fill({issues})")
}

fn run_in(folder: &str, program: &str, arguments: &[&str]) -> String {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder);
    output(Command::new(program).args(arguments).current_dir(folder))
}

fn measure(contender: &str, db: &Postgres, more: Value) -> Value {
    let pid_file = std::fs::read_to_string(db.home().join("data/postmaster.pid")).unwrap();
    let postmaster: u32 = pid_file.lines().next().unwrap().parse().unwrap();
    let settings = json!({"database": db.url(), "postmaster": postmaster, "secret": SECRET});
    let node = std::env::var("ZERO_NODE").unwrap_or("node".into());
    let arguments = ["measure.js", contender, &merged(&settings, more).to_string()];
    serde_json::from_str(run_in("benches/screens", &node, &arguments).lines().last().unwrap())
        .unwrap()
}

async fn pgwake() -> Value {
    let db = database::start(&tracker(100_000)).await;
    let wake = start_pgwake(&db).await;
    measure("pgwake", &db, json!({"url": wake.url(), "server": pid(&wake)}))
}

async fn zero() -> Value {
    let db = Postgres::start_with(SETTINGS).await;
    db.run(&tracker(100_000)).await;
    measure("zero", &db, json!({"ports": [free_port(), free_port()]}))
}

pub async fn run() -> Vec<Row> {
    run_in("web-client", "npm", &["run", "build"]);
    run_in("benches/screens", "npm", &["ci", "--ignore-scripts"]);
    let part_of = |whole: f64| Target::AtMost((1_000.0 / whole).floor() / 1_000.0);
    let mut rows = [
        ("cpu", "screens, server", "CPU-ms per transaction", part_of(25.0)),
        ("postgres", "screens, Postgres", "CPU-ms per transaction", part_of(1.0)),
        ("p50", "commit to screen, p50", "ms", part_of(10.0)),
        ("p99", "commit to screen, p99", "ms", Target::None),
        ("memory", "100 screens", "MB", part_of(15.0)),
        ("first", "first screen", "ms", part_of(3.0)),
        ("kilobytes", "first screen", "kB", part_of(3.0)),
        ("drain", "drain a backlog to 100 screens", "transactions/s", Target::AtLeast(15.0)),
    ]
    .map(|(name, work, unit, target)| (name, Row::new(work, unit, "Zero", target)));
    let mut beside_sql = Row::new("first screen", "ms", "one SQL query", Target::AtMost(5.0));
    for round in 0..crate::rounds() {
        let (ours, theirs) = if round.is_multiple_of(2) {
            (pgwake().await, zero().await)
        } else {
            let theirs = zero().await;
            (pgwake().await, theirs)
        };
        let figure = |figures: &Value, name: &str| figures[name].as_f64().unwrap();
        rows.iter_mut().for_each(|(name, row)| row.add(figure(&ours, name), figure(&theirs, name)));
        beside_sql.add(figure(&ours, "first"), figure(&ours, "sql"));
    }
    rows.into_iter().map(|(_, row)| row).chain([beside_sql]).collect()
}
