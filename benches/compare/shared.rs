//! The log in a JetStream cluster of three, beside the embedded one. Subscribers are on an instance
//! that does not hold the slot.

use crate::backlog::{Audience, Backlog, SMALL};
use crate::database::{self, EVENT, insert_rows};
use crate::report::{Row, Target, percentile};
use crate::server::{Kind, Server, in_turn};
use crate::subscriber::{Subscriber, payload};
use crate::{latency, rounds, support::*};
use std::time::{Duration, Instant};

const KINDS: [Kind; 2] = [Kind::Shared, Kind::Pgwake];
/// Each is committed on its own, and so is a message of its own.
const MISSED: usize = 10_000;

fn row(work: &str, unit: &'static str) -> Row {
    Row::new(format!("JetStream: {work}"), unit, "embedded", Target::None)
}

pub async fn run() -> Vec<Row> {
    let db = database::start(EVENT).await;
    let mut drain = row("drain 100,000 one-row transactions", "rows/s");
    let mut fan_out = row("fan out to 1,000 subscribers", "CPU-s per million deliveries");
    let mut catch_up = row("catch up on 10,000 transactions on a new process", "s");
    let mut cpu = row("CPU of pgwake and NATS at 200/s", "µs per transaction");
    let [mut median, mut tail] =
        ["p50", "p99"].map(|it| row(&format!("{it} latency, 200/s to 1"), "ms"));
    for round in 0..rounds() {
        let (ours, theirs) =
            in_turn(KINDS, round, async |kind| receive(kind, &db, 1, SMALL).await.0).await;
        drain.add(SMALL.rows as f64 / ours, SMALL.rows as f64 / theirs);
        let backlog = Backlog { rows: 2_000, ..SMALL };
        let (ours, theirs) =
            in_turn(KINDS, round, async |kind| receive(kind, &db, 1_000, backlog).await.1).await;
        fan_out.add(ours / 2.0, theirs / 2.0);
        let (ours, theirs) = in_turn(KINDS, round, async |kind| catching_up(kind, &db).await).await;
        catch_up.add(ours, theirs);
    }
    db.set("fsync", "on").await;
    for round in 0..rounds() {
        let (ours, theirs) =
            in_turn(KINDS, round, async |kind| latency::measure(kind, &db, 1, 200).await).await;
        median.add(percentile(&ours.delays, 0.5), percentile(&theirs.delays, 0.5));
        tail.add(percentile(&ours.delays, 0.99), percentile(&theirs.delays, 0.99));
        cpu.add(ours.cpu_micros, theirs.cpu_micros);
    }
    vec![drain, median, tail, cpu, fan_out, catch_up]
}

async fn receive(kind: Kind, db: &Postgres, subscribers: usize, backlog: Backlog) -> (f64, f64) {
    db.run("truncate event").await;
    let mut audience = Audience::gather(kind, db, subscribers).await;
    let dam = audience.dam(db).await;
    backlog.write(db).await;
    audience.receive(dam, backlog).await
}

async fn catching_up(kind: Kind, db: &Postgres) -> f64 {
    db.run("truncate event").await;
    let (mut server, session) = (Server::start(kind, db).await, db.session().await);
    let mut request = json!({"subsets": [{"table": "event"}]});
    let mut witness = Subscriber::asking(server.wake().port, 0, request.clone()).await;
    let ready = payload(&witness.until("READY").await);
    for number in 0..MISSED {
        session.run(&insert_rows(&number.to_string(), &number.to_string())).await.unwrap();
        witness.expect(number..number + 1).await;
    }
    drop(witness);
    server.wake().stop().await;
    server.wake().start().await;
    tokio::time::sleep(Duration::from_millis(200)).await;

    request["from"] = json!({"lsn": ready["lsn"], "handles": ready["handles"]});
    let began = Instant::now();
    Subscriber::asking(server.wake().port, 0, request).await.expect(0..MISSED).await;
    began.elapsed().as_secs_f64()
}
