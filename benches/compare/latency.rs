//! From a commit to its receipt, at a steady pace.

use crate::database::{self, EVENT, ME, values};
use crate::report::{Row, Target, percentile};
use crate::server::{Kind, Server, both};
use crate::subscriber::{Subscriber, numbers};
use crate::{rounds, support::*};
use std::time::{Duration, SystemTime};

/// Subscribers, and transactions a second.
const LOADS: [(usize, usize); 3] = [(1, 200), (100, 200), (1_000, 50)];
const SECONDS: usize = 3;
/// Unmeasured and unpaced, for Node's compiler.
const WARM_UP_DELIVERIES: usize = 100_000;

pub async fn run() -> Vec<Row> {
    let membership = format!(
        "{EVENT}; alter table event enable row level security;
         create table seat (person int, done boolean, primary key (person, done));
         insert into seat select n / 2, n % 2 = 0 from generate_series(0, 1999) n; analyze seat;
         create policy seated on event using (done in (select done from seat where person = {ME}))"
    );
    let mut rows = compare(EVENT, "", &LOADS, 1.0).await;
    rows.extend(compare(&membership, ", membership policy", &LOADS[..2], 1.3).await);
    rows
}

async fn compare(schema: &str, label: &str, loads: &[(usize, usize)], target: f64) -> Vec<Row> {
    let (db, mut rows) = (database::start(schema).await, Vec::new());
    db.set("fsync", "on").await;
    for &(subscribers, pace) in loads {
        let row = |name| {
            let work = format!(
                "{name} latency, {pace}/s to {}{label}",
                if subscribers == 1_000 { "1,000".into() } else { subscribers.to_string() }
            );
            Row::new(work, "ms", "relay", Target::AtMost(target))
        };
        let (mut median, mut tail) = (row("p50"), row("p99"));
        for round in 0..rounds() {
            let (ours, theirs) =
                both(round, async |kind| measure(kind, &db, subscribers, pace).await.delays).await;
            median.add(percentile(&ours, 0.5), percentile(&theirs, 0.5));
            tail.add(percentile(&ours, 0.99), percentile(&theirs, 0.99));
        }
        rows.extend([median, tail]);
    }
    rows
}

pub struct Measured {
    /// In milliseconds, one for each delivery.
    pub delays: Vec<f64>,
    /// For a transaction.
    pub cpu_micros: f64,
}

pub async fn measure(kind: Kind, db: &Postgres, subscribers: usize, pace: usize) -> Measured {
    db.run("truncate event").await;
    let server = Server::start(kind, db).await;
    let warm_up = (WARM_UP_DELIVERIES / subscribers).min(5_000);
    let count = warm_up + pace * SECONDS;
    let listen = |subscriber| tokio::spawn(receipts(subscriber, count));
    let listeners = Vec::from_iter(server.subscribers(subscribers).await.into_iter().map(listen));

    let session = db.session().await;
    let sql = format!(
        "insert into event values ({}) returning clock_timestamp()",
        values(database::ANY_KEY, "$1::int")
    );
    let (insert, mut commits) = (session.prepare(&sql).await.unwrap(), Vec::new());
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / pace as u32);
    let mut cpu_before = 0.0;
    for number in 0..count {
        if number == warm_up {
            tokio::time::sleep(Duration::from_millis(500)).await;
            ticks.reset_immediately();
            cpu_before = server.cpu_seconds();
        }
        if number >= warm_up {
            ticks.tick().await;
        }
        commits.push(
            session.query_one(&insert, &[&(number as i32)]).await.unwrap().get::<_, SystemTime>(0),
        );
    }
    let cpu_micros = (server.cpu_seconds() - cpu_before) * 1e6 / (pace * SECONDS) as f64;
    let mut delays = Vec::new();
    for (_open, receipts) in futures::future::try_join_all(listeners).await.unwrap() {
        let pairs = receipts.iter().zip(&commits).skip(warm_up);
        delays.extend(
            pairs.map(|(got, made)| got.duration_since(*made).unwrap().as_secs_f64() * 1e3),
        );
    }
    Measured { delays, cpu_micros }
}

/// The socket stays open, so that closing it delays nobody's last receipt.
async fn receipts(mut subscriber: Subscriber, count: usize) -> (Subscriber, Vec<SystemTime>) {
    let mut times = Vec::with_capacity(count);
    while times.len() < count {
        for number in numbers(&subscriber.frame().await) {
            assert_eq!(number, times.len());
            times.push(SystemTime::now());
        }
    }
    (subscriber, times)
}
