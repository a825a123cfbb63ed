//! What a transaction costs the server under row security, with few users connected and with many.
//!
//! Each transaction inserts a row for the next user, and the next begins when that user has it.

use crate::database::{self, EVENT, ME, values};
use crate::process::cpu_seconds;
use crate::report::{Row, Target};
use crate::server::{pid, start_pgwake};
use crate::subscriber::Subscriber;
use crate::{rounds, support::*};
use futures::{StreamExt, stream};
use std::time::Instant;

const TRANSACTIONS: usize = 10_000;
/// It reads the catalog each second, and probes for a shutdown.
const ROUTINE_QUERIES_PER_SECOND: f64 = 3.0;

/// Each policy's name, and a table under it in which user N sees the rows whose `n` is N.
pub const POLICIES: [(&str, &str); 2] = [("own-row", "own"), ("membership", "shared")];

pub async fn start_database() -> Postgres {
    let table = |name| {
        format!(
            "{}; create index on {name} (n); alter table {name} enable row level security",
            EVENT.replace("event", name)
        )
    };
    database::start(&format!(
        "{}; {};
         create table seat (person int, team int, primary key (person, team));
         insert into seat select n, n from generate_series(0, 9999) n; analyze seat;
         create policy own on own using (n = {ME});
         create policy seated on shared using (n in (select team from seat where person = {ME}))",
        table("own"),
        table("shared"),
    ))
    .await
}

/// Each with its `READY`.
pub async fn subscribe(wake: &Sidecar, table: &str, users: usize) -> Vec<(Subscriber, String)> {
    let subscribe = async |user| {
        let mut subscriber =
            Subscriber::asking(wake.port, user, json!({"subsets": [{"table": table}]})).await;
        let ready = subscriber.until("READY").await.to_string();
        (subscriber, ready)
    };
    stream::iter(0..users).map(subscribe).buffered(32).collect().await
}

pub async fn run() -> Vec<Row> {
    let (db, mut rows) = (start_database().await, Vec::new());
    for (policy, table) in POLICIES {
        let work = format!("10,000 users, {policy} policy");
        let mut row = Row::new(work, "CPU-µs per transaction", "100 users", Target::AtMost(1.5));
        row.ours = costs(&db, table, 10_000).await;
        row.theirs = costs(&db, table, 100).await;
        rows.push(row);
    }
    rows
}

async fn costs(db: &Postgres, table: &str, users: usize) -> Vec<f64> {
    db.run(&format!("truncate {table}")).await;
    let wake = start_pgwake(db).await;
    let (mut subscribers, session) = (subscribe(&wake, table, users).await, db.session().await);
    session.run("set log_statement = none").await.unwrap();
    let row = values(database::ANY_KEY, "$1::int");
    let insert = session.prepare(&format!("insert into {table} values ({row})")).await.unwrap();
    db.set("log_statement", "all").await;

    let (began, queries_before, mut costs) = (Instant::now(), logged_queries(db), Vec::new());
    for _ in 0..rounds() {
        let before = cpu_seconds(pid(&wake));
        for user in (0..users).cycle().take(TRANSACTIONS) {
            session.execute(&insert, &[&(user as i32)]).await.unwrap();
            subscribers[user].0.expect(user..user + 1).await;
        }
        costs.push((cpu_seconds(pid(&wake)) - before) * 1e6 / TRANSACTIONS as f64);
    }
    // Changing the setting makes it describe the tables again, a few times.
    let (queries, seconds) = (logged_queries(db) - queries_before, began.elapsed().as_secs_f64());
    assert!(
        (1..50 + (seconds * ROUTINE_QUERIES_PER_SECOND) as usize).contains(&queries),
        "{queries} queries"
    );
    db.set("log_statement", "none").await;
    costs
}

fn logged_queries(db: &Postgres) -> usize {
    let log = std::fs::read_to_string(db.home().join("log")).unwrap();
    let count = |mark| log.matches(mark).count();
    // The check of the rules is for a batch, however many users there are.
    let checks = count("-- Runs for each batch") + count(": select pg_current_snapshot()::text\n");
    count("LOG:  statement") + count("LOG:  execute") - checks
}
