//! Plain SQL that goes on throughout, straight to Postgres.

use super::model::{KEYS, PEOPLE, PROJECTS};
use fastrand::Rng;
use pgwake::postgres::{Database, Session};
use std::time::Duration;
use tokio_util::sync::CancellationToken;

/// About 400 kB in the log, and so in parts.
pub const LARGE_TRANSACTION: &str = "update bulk set body = repeat(md5(random()::text), 160)";

#[derive(Clone, Copy, PartialEq)]
pub enum Seats {
    Change,
    Stay,
}

pub async fn write_sql(url: String, seats: Seats, mut rng: Rng, stop: CancellationToken) {
    let database = Database::parse_exactly(&url).unwrap();
    while !stop.is_cancelled() {
        tokio::time::sleep(Duration::from_millis(30)).await;
        let Ok(session) = Session::open(&database).await else { continue };
        while !stop.is_cancelled() {
            let sql = transaction(seats, &mut rng);
            if let Err(error) = session.batch_execute(&sql).await {
                // A key that is taken, a deadlock, or a server that is going away.
                let class = error.code().map(|code| &code.code()[..2]);
                assert!(matches!(class, None | Some("23" | "40" | "57")), "{sql}: {error:?}");
                if session.batch_execute("rollback").await.is_err() {
                    break;
                }
            }
            tokio::time::sleep(Duration::from_millis(rng.u64(..50))).await;
        }
    }
}

fn transaction(seats: Seats, rng: &mut Rng) -> String {
    let statements = Vec::from_iter((0..rng.u8(1..5)).map(|_| statement(seats, rng))).join("; ");
    let end = if rng.u8(..12) == 0 { "rollback" } else { "commit" };
    format!("begin; {statements}; {end}")
}

fn statement(seats: Seats, rng: &mut Rng) -> String {
    let table = rng.choice(["note", "diary", "task"]).unwrap();
    let (key, other_key) = (rng.i64(0..KEYS), rng.i64(0..KEYS));
    let (owner, project, amount) =
        (rng.choice(PEOPLE).unwrap(), rng.i64(0..PROJECTS), rng.u8(..100));
    let upsert = |table: &str, key: i64| {
        format!(
            "insert into {table} (id, owner, project, amount) values ({key}, '{owner}', {project}, {amount})
             on conflict (id) do update set owner = '{owner}', project = {project}, amount = {amount}"
        )
    };
    match rng.u8(if seats == Seats::Change { 0..120 } else { 2..120 }) {
        // Rare, so that many clients resume with the seats that they had.
        0 => upsert("seat", key % 6),
        1 => format!("delete from seat where id = {} and {amount} < 50", key % 6),
        2..14 => format!("delete from {table} where id = {key}"),
        14..20 => format!("update {table} set id = {other_key} where id = {key}"),
        20..26 => format!("update {table} set body = 'b{amount}' where project = {project}"),
        26..32 => {
            format!("savepoint undone; delete from {table} where id = {key}; rollback to undone")
        }
        // So that transactions commit in another order than they began.
        32..40 => "select pg_sleep(0.02)".into(),
        // A snapshot can see such a commit, and a crash then undo it.
        40..52 => "set local synchronous_commit = off".into(),
        _ => upsert(table, key),
    }
}
