//! Clients that stop reading, and transactions and snapshots that are larger than any buffer.

use crate::support::*;

/// 40 MB, which is more than sockets hold.
const LARGE: &str = "create table note (id int primary key, body text);
    insert into note select g, repeat('x', 10000) from generate_series(1, 4000) g";
const SNAPSHOTS: &str = "select count(*) from pg_locks where relation = 'note'::regclass";

#[tokio::test]
async fn a_client_that_does_not_read_its_snapshot_holds_no_lock_and_loses_nothing() {
    let (db, wake) = unprivileged(LARGE, &["--max-snapshots", "1"]).await;
    let mut slow = wake.visitor().await;
    slow.send("SUBSCRIBE", json!({})).await;
    slow.until("SNAPSHOT").await;
    db.until(&format!("({SNAPSHOTS}) = 0")).await;
    assert_eq!(
        db.value("select count(backend_xmin) from pg_stat_activity where state ~ 'transaction'")
            .await,
        0
    );
    db.migrate("set lock_timeout = '1s'; lock table note; delete from note where id > 2").await;
    assert_eq!(wake.subscriber().await.rows("note").len(), 2);
    slow.until("READY").await;
    slow.converge(&db, "note").await;
    assert_eq!(slow.resets(), ["new"]);
}

#[tokio::test]
async fn a_slow_client_for_which_there_is_no_room_is_cut_off() {
    let (db, wake) = unprivileged(LARGE, &["--max-spool-bytes", "4MB"]).await;
    let mut slow = wake.visitor().await;
    slow.send("SUBSCRIBE", json!({})).await;
    slow.until("SNAPSHOT").await;
    db.until(&format!("({SNAPSHOTS}) = 0")).await;
    while slow.read().await.is_some() {}
    assert!(slow.all("READY").is_empty());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_client_that_reads_nothing_for_too_long_gives_up_its_seat() {
    let (_db, wake) =
        unprivileged(LARGE, &["--stall-timeout", "1s", "--max-connections", "1"]).await;
    let mut stalled = wake.visitor().await;
    stalled.send("SUBSCRIBE", json!({})).await;
    stalled.until("RESET").await;
    eventually("a free seat", async || {
        let mut next = wake.visitor().await;
        next.send("PING", json!({})).await;
        next.until("PONG ERROR").await["type"] == "PONG"
    })
    .await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_huge_transaction_and_a_stalled_client_take_little_memory_and_others_go_on() {
    let (db, wake) = read_only(&format!("{NOTE}; create table other (id int primary key)")).await;
    let (_stalled, mut reader) = (wake.subscriber().await, wake.subscriber().await);
    let mut other = wake.visitor().await.subscribed(json!({"subsets": [{"table": "other"}]})).await;
    // 220 MB as JSON.
    db.run("insert into note select g, repeat('x', 830) from generate_series(1, 250000) g").await;
    db.run("insert into other values (1)").await;
    other.converge(&db, "other").await;
    let mut rows = 0;
    while rows < 250_000 {
        let frame = reader.client.receive_frame().await.unwrap();
        rows += memchr::memmem::find_iter(frame.as_bytes(), r#""table":"note""#).count();
    }
    let status = format!("/proc/{}/status", wake.process.as_ref().unwrap().id().unwrap());
    let status = std::fs::read_to_string(status).unwrap();
    let peak = status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap();
    println!("peak: {peak} KiB");
    assert!(peak.parse::<usize>().unwrap() < 200 << 10, "{peak} KiB");
}
