//! Drains a backlog of one-row transactions to one subscriber, beside `pg_recvlogical`.
//!
//! Each run has a slot of its own, made before the backlog. It is timed from the start of the
//! process to the last transaction, and then checked.

#[allow(dead_code, unused_imports)]
#[path = "../tests/end_to_end/support/mod.rs"]
mod support;

use pgwake::client::Client;
use std::time::{Duration, Instant};
use support::*;

const TRANSACTIONS: usize = 100_000;
const SLOTS: [&str; 5] = ["run_1", "run_2", "run_3", "run_4", "run_5"];

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let db = Postgres::start().await;
    db.run(
        "create table event (id uuid primary key, n int, body text, at timestamptz, done boolean)",
    )
    .await;
    let setup = Sidecar::new(&db.url());
    setup.succeeds(&["init"]).await;
    setup.succeeds(&["enable", "event"]).await;

    let mut sidecars = Vec::new();
    for slot in SLOTS {
        let mut wake = Sidecar::new(&db.url());
        wake.flags.extend(["--slot", slot]);
        wake.start().await;
        wake.stop().await;
        sidecars.push(wake);
        db.run(&format!("select pg_create_logical_replication_slot('plain_{slot}', 'pgoutput')"))
            .await;
    }
    let start = db.lsn().await;
    db.run(&format!(
        "do $$ begin for n in 1..{TRANSACTIONS} loop
             insert into event values (gen_random_uuid(), n, repeat(md5(n::text), 3), now(), n % 2 = 0);
             commit;
         end loop; end $$"
    ))
    .await;
    let end = db.value("pg_current_wal_lsn()").await;
    db.run("vacuum analyze event").await;

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for (slot, wake) in SLOTS.iter().zip(&mut sidecars) {
        theirs.push(pg_recvlogical(&db, &format!("plain_{slot}"), end.as_str().unwrap()).await);
        ours.push(pgwake(wake, start).await);
    }
    println!(
        "{TRANSACTIONS} one-row transactions, Postgres {}",
        db.value("current_setting('server_version')").await
    );
    let ratio = report("pgwake", ours) / report("pg_recvlogical", theirs);
    println!("ratio {ratio:.2}");
}

async fn pgwake(wake: &mut Sidecar, from: u64) -> Duration {
    let (token, began) = (token(json!({})), Instant::now());
    wake.spawn();
    let mut client = loop {
        match Client::connect(&wake.url(), Some(&token)).await {
            Ok(client) => break client,
            Err(error) => assert!(began.elapsed() < PATIENCE, "{error}"),
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    };
    client
        .send_frame(json!({"type": "SUBSCRIBE", "payload": {"from": {"lsn": from}}}).to_string())
        .await
        .unwrap();
    let mut frames = Vec::with_capacity(TRANSACTIONS);
    while frames.len() < TRANSACTIONS {
        let frame = client.receive_frame().await.unwrap();
        assert!(!frame.starts_with(r#"{"type":"ERROR""#), "{frame}");
        frames.extend(frame.starts_with(r#"{"type":"TXN""#).then_some(frame));
    }
    let elapsed = began.elapsed();

    drop(client);
    wake.stop().await;
    for (n, frame) in (1..).zip(frames) {
        assert_eq!(
            serde_json::from_str::<Value>(&frame).unwrap()["payload"]["changes"][0]["post"]["n"],
            n
        );
    }
    elapsed
}

async fn pg_recvlogical(db: &Postgres, slot: &str, end: &str) -> Duration {
    let output = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut command = tokio::process::Command::new(pg_bin().join("pg_recvlogical"));
    command.args(["-d", &db.url(), "--slot", slot, "--start", "--endpos", end, "--no-loop"]);
    command
        .args(["-o", "proto_version=1", "-o", "publication_names=pgwake", "-f"])
        .arg(output.path());
    let began = Instant::now();
    assert!(command.status().await.unwrap().success());
    let elapsed = began.elapsed();

    // An INSERT's tuple: five columns, of which the first is a uuid of 36 characters.
    let tuples =
        memchr::memmem::find_iter(&std::fs::read(output.path()).unwrap(), b"N\0\x05t\0\0\0\x24")
            .count();
    assert_eq!(tuples, TRANSACTIONS);
    elapsed
}

/// Returns the median rate.
fn report(name: &str, times: Vec<Duration>) -> f64 {
    let mut rates: Vec<f64> =
        times.iter().map(|time| TRANSACTIONS as f64 / time.as_secs_f64()).collect();
    rates.sort_by(f64::total_cmp);
    let (slowest, median, fastest) = (rates[0], rates[rates.len() / 2], rates[rates.len() - 1]);
    println!(
        "{name:<15} {median:>7.0} transactions/s (median of {}, from {slowest:.0} to {fastest:.0})",
        rates.len()
    );
    median
}
