//! What one more idle connection costs, with a filter of its own, on either log.

use crate::process::{cpu_seconds, resident_megabytes};
use crate::report::{Row, Target};
use crate::server::{Kind, Server, in_turn};
use crate::users::{self, POLICIES};
use crate::{rounds, support::*};
use std::time::Duration;

const COUNTS: [usize; 2] = [1_000, 10_000];
/// Each connection is sent one `PROGRESS` in this time.
const HEARTBEAT: Duration = Duration::from_secs(10);

pub async fn run() -> Vec<Row> {
    let db = users::start_database().await;
    let row = |work, unit| Row::new(format!("JetStream: {work}"), unit, "embedded", Target::None);
    let mut memory = row("memory of an idle connection", "kB");
    let mut cpu = row("CPU of an idle connection", "µs a second");
    for round in 0..rounds() {
        let measure = async |kind| {
            let (few, many) = (cost(kind, &db, COUNTS[0]).await, cost(kind, &db, COUNTS[1]).await);
            [0, 1].map(|figure| (many[figure] - few[figure]) / (COUNTS[1] - COUNTS[0]) as f64)
        };
        let (ours, theirs) = in_turn([Kind::Shared, Kind::Pgwake], round, measure).await;
        memory.add(ours[0], theirs[0]);
        cpu.add(ours[1], theirs[1]);
    }
    vec![memory, cpu]
}

async fn cost(kind: Kind, db: &Postgres, connections: usize) -> [f64; 2] {
    let mut server = Server::start(kind, db).await;
    let _connected = users::subscribe(server.wake(), POLICIES[0].1, connections).await;
    let before = cpu_seconds(server.pid());
    tokio::time::sleep(HEARTBEAT).await;
    let cpu = (cpu_seconds(server.pid()) - before) / HEARTBEAT.as_secs_f64();
    [resident_megabytes(server.pid()) * 1e3, cpu * 1e6]
}
