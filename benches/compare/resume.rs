//! Every client comes back at once after a restart, each with one transaction to catch up on.

use crate::report::{Row, Target};
use crate::server::start_pgwake;
use crate::subscriber::{Subscriber, is_a, numbers, payload};
use crate::users::{self, POLICIES};
use crate::{database, rounds, support::*};
use std::time::{Duration, Instant};

/// Its pools for snapshots and filters, and one each for the stream, its check, the catalog, the
/// ledger's pruning and the shutdown probe.
const MAX_CONNECTIONS: i64 = 8 + 2 + 5;

pub async fn run() -> Vec<Row> {
    let (db, mut rows) = (users::start_database().await, Vec::new());
    for (policy, table) in POLICIES {
        let work = format!("10,000 clients resume, {policy} policy");
        let mut row = Row::new(work, "s", "1,000 clients", Target::AtMost(15.0));
        row.ours = times(&db, table, 10_000).await;
        row.theirs = times(&db, table, 1_000).await;
        rows.push(row);
    }
    rows
}

async fn times(db: &Postgres, table: &'static str, clients: usize) -> Vec<f64> {
    db.run(&format!("truncate {table}")).await;
    let (mut wake, mut times) = (start_pgwake(db).await, Vec::new());
    let mut connected = users::subscribe(&wake, table, clients).await;
    for _ in 0..rounds() {
        let readies = Vec::from_iter(connected.into_iter().map(|(_, ready)| payload(&ready)));
        wake.stop().await;
        let row = database::values(database::ANY_KEY, "g");
        db.run(&format!(
            "do $$ begin for g in 0..{clients} - 1 loop insert into {table} values ({row}); commit; end loop; end $$"
        ))
        .await;
        wake.start().await;

        let (began, port) = (Instant::now(), wake.port);
        let resume = |(user, ready)| tokio::spawn(resume(port, table, user, ready));
        let all = futures::future::try_join_all(readies.into_iter().enumerate().map(resume));
        connected = tokio::select! {
            all = all => all.unwrap(),
            () = watch_connections(db) => unreachable!(),
        };
        times.push(began.elapsed().as_secs_f64());
    }
    times
}

async fn resume(port: u16, table: &str, user: usize, ready: Value) -> (Subscriber, String) {
    let from = json!({"lsn": ready["lsn"], "handles": ready["handles"]});
    let request = json!({"subsets": [{"table": table}], "from": from});
    let (mut subscriber, mut missed) = (Subscriber::asking(port, user, request).await, Vec::new());
    loop {
        let frame = subscriber.frame().await;
        assert!(!is_a("RESET", &frame), "{frame}");
        missed.extend(numbers(&frame));
        if is_a("READY", &frame) {
            assert_eq!(missed, [user]);
            return (subscriber, frame.to_string());
        }
    }
}

async fn watch_connections(db: &Postgres) {
    let session = db.session().await;
    let sql =
        "select count(*) from pg_stat_activity where client_port > 0 and pid <> pg_backend_pid()";
    loop {
        let count: i64 = session.row(sql, &[]).await.unwrap().get(0);
        assert!(count <= MAX_CONNECTIONS, "{count} connections to Postgres");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
