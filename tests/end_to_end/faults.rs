//! What goes wrong around a running server. None of it may need a person.

use crate::support::*;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const WALSENDERS: &str = "select count(*) from pg_stat_replication";

#[tokio::test]
async fn an_invalidated_slot_is_made_anew() {
    let (db, mut wake) = unprivileged(NOTE, &[]).await;
    let mut client = wake.subscriber().await;
    db.set("max_slot_wal_keep_size", "1MB").await;
    wake.kill().await;
    for id in 0..3 {
        db.run(&format!("insert into note values ({id}); select pg_switch_wal()")).await;
    }
    db.run("checkpoint").await;
    assert_eq!(db.value("select wal_status from pg_replication_slots").await, "lost");
    wake.start().await;
    client.recover().await;
    assert_eq!(client.rows("note"), db.rows("note").await);
    assert_eq!(client.resets(), ["new", "expired"]);
}

#[tokio::test]
async fn no_kind_of_shutdown_waits_for_pgwake() {
    let (db, mut wake) = unprivileged(NOTE, &[]).await;
    let mut client = wake.subscriber().await;
    for (id, mode) in (0..).zip(["smart", "fast"]) {
        // Leaves sessions in the pools, and WAL that no enabled table wrote.
        client.accepted(&[insert("note", json!({"id": id}))]).await;
        db.run(&format!("create table noise{id} as select generate_series(1, 1000)")).await;
        // The test's own session closes only once the runtime has had a turn.
        tokio::task::yield_now().await;
        db.control(&format!("stop -m {mode}"));
        db.control("start");
        wake.until_ready(true).await;
        client.recover().await;
    }
    assert_eq!(client.resets(), ["new"]);
}

#[tokio::test]
async fn clients_are_told_when_postgres_goes_silent_and_go_on_when_it_speaks() {
    let (db, mut wake) = unprivileged(NOTE, &[]).await;
    let (mut reader, mut writer) = (wake.subscriber().await, wake.visitor().await);
    writer.accepted(&[insert("note", json!({"id": 1}))]).await;
    let pids = db.value("select array_agg(pid) from pg_stat_activity where usename = 'app'").await;
    let signal = |signal| {
        for pid in pids.as_array().unwrap() {
            let _ = kill(Pid::from_raw(pid.as_i64().unwrap() as i32), signal);
        }
    };
    signal(Signal::SIGSTOP);
    let write = json!({"id": new_id(), "changes": [insert("note", json!({"id": 2}))]});
    writer.send("TXN", write.clone()).await;
    let farewells = [writer.farewell().await, reader.farewell().await];
    signal(Signal::SIGCONT);
    assert!(farewells.iter().all(|error| error["code"] == "unavailable"));
    wake.until_ready(true).await;
    reader.recover().await;
    assert_eq!(reader.write_as(write).await["type"], "TXN_ACCEPTED");
    reader.converge(&db, "note").await;
    assert_eq!((reader.rows("note").len(), reader.resets().len()), (2, 1));
}

#[tokio::test]
async fn it_steps_aside_when_a_setting_would_make_it_a_synchronous_standby() {
    let (db, mut wake) = unprivileged(NOTE, &[]).await;
    let mut client = wake.subscriber().await;
    for (names, complaint) in
        [("ANY 1 (*)", "has a *"), ("FIRST 1 (a, \"PGwake\")", "lists \"PGwake\"")]
    {
        db.set("synchronous_standby_names", names).await;
        wake.until_printed(complaint).await;
        db.until(&format!("({WALSENDERS}) = 0")).await;
        db.set("synchronous_standby_names", "pgwake2").await;
        wake.until_ready(true).await;
    }
    client.recover().await;
    assert_eq!(client.resets(), ["new"]);
}

#[tokio::test]
async fn a_server_that_starts_before_postgres_is_ready_waits_for_it() {
    let (db, mut wake) = read_only(NOTE).await;
    wake.stop().await;
    // Postgres 18 does not start as below with a logical slot.
    db.until("select not active from pg_replication_slots").await;
    db.run("select pg_drop_replication_slot('pgwake')").await;
    db.control("stop -m fast");
    db.write("standby.signal", "");
    db.write("postgresql.auto.conf", "hot_standby = off");
    db.control("start");
    wake.spawn();
    wake.until_printed("waiting: ").await;
    assert_eq!(http_status(wake.port, "/healthz", "").await, Some(200));
    assert_eq!(http_status(wake.port, "/readyz", "").await, Some(503));
    db.control("promote");
    wake.until_ready(true).await;
}

#[tokio::test]
async fn a_server_that_starts_before_anything_answers_waits_and_can_be_stopped() {
    let (db, mut wake) = read_only(NOTE).await;
    wake.stop().await;
    let (silent, forwarded) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Proxy::to(db.port).await);
    db.control("stop -m fast");
    let through =
        |port: u16, query: &str| format!("postgres://postgres@127.0.0.1:{port}/postgres{query}");
    for url in [
        through(silent.local_addr().unwrap().port(), "?connect_timeout=1"),
        through(forwarded.port, ""),
        through(forwarded.port, "?sslmode=disable"),
        // Not a name that can be looked up, so no name server is asked.
        "postgres://postgres@not..there/postgres".into(),
    ] {
        let mut waiting = Sidecar::new(&url);
        waiting.spawn();
        waiting.until_printed("waiting: ").await;
        assert_eq!(http_status(waiting.port, "/healthz", "").await, Some(200));
        assert_eq!(http_status(waiting.port, "/readyz", "").await, Some(503));
        waiting.stop().await;
    }
    wake.spawn();
    wake.until_printed("waiting: ").await;
    db.control("start");
    wake.until_ready(true).await;
}

/// As the official image does on its first start.
#[tokio::test]
async fn a_server_on_a_socket_waits_while_a_temporary_postgres_makes_the_database() {
    let db = Postgres::start().await;
    db.control("stop -m fast");
    let url = format!("host={} port={} user=postgres dbname=shop", db.home().display(), db.port);
    let mut wake = Sidecar::new(&url);
    wake.spawn();
    wake.until_printed("waiting: ").await;
    db.control("start");
    wake.until_printed("does not exist").await;
    db.run("create database shop").await;
    wake.succeeds(&["init"]).await;
    db.control("restart");
    wake.until_ready(true).await;
}

#[tokio::test]
async fn a_log_that_is_damaged_or_deleted_under_a_running_server_costs_only_a_reload() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    // A connection that is still there would read it, and so bring it back into memory.
    client.reconnect().await;
    // More than stays in memory.
    db.run("insert into note select g, repeat('x', 1000) from generate_series(1, 20000) g").await;
    db.run("truncate note").await;
    db.until_durable().await;
    wake.damage_log(b"\"id\":100").await;
    client.recover().await;
    assert_eq!(client.resets(), ["new", "expired"]);

    wake.lose_log().await;
    db.run("insert into note values (1)").await;
    eventually("a new log", async || wake.has_log().await).await;
    wake.until_ready(true).await;
    client.recover().await;
    assert_eq!(client.rows("note"), db.rows("note").await);
}

#[cfg(target_os = "linux")]
mod small_disk {
    use super::*;
    use std::path::PathBuf;
    use std::process::Stdio;
    use tokio::io::AsyncReadExt;

    /// A file system of 16 MB, mounted where only its holder sees it and reached through `/proc`.
    struct Disk {
        path: PathBuf,
        _holder: tokio::process::Child,
        _mount_point: tempfile::TempDir,
    }

    async fn serving_from_a_small_disk() -> Option<(Postgres, Sidecar, Disk)> {
        if tests_the_shared_log() {
            return None;
        }
        let mount_point = tempfile::tempdir().unwrap();
        let script = r#"mount -t tmpfs -o size=16m tmpfs "$0" && echo && exec cat"#;
        let mut command = tokio::process::Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(mount_point.path());
        let mut holder = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        if holder.stdout.as_mut().unwrap().read_u8().await.is_err() {
            assert!(std::env::var_os("CI").is_none(), "cannot mount a small disk");
            eprintln!("skipped: this user may not mount a file system in a namespace");
            return None;
        }
        let path = format!("/proc/{}/root{}", holder.id().unwrap(), mount_point.path().display());
        let (db, wake) = unprivileged(NOTE, &["--data-dir", path.clone().leak()]).await;
        Some((db, wake, Disk { path: path.into(), _holder: holder, _mount_point: mount_point }))
    }

    fn rows_of_a_kilobyte(count: usize) -> String {
        format!(
            "insert into note select g + coalesce((select max(id) from note), 0), repeat('x', 1000)
             from generate_series(1, {count}) g"
        )
    }

    #[tokio::test]
    async fn a_disk_that_others_fill_loses_nothing() {
        let Some((db, mut wake, disk)) = serving_from_a_small_disk().await else { return };
        let mut client = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
        let filler = disk.path.join("filler");
        std::fs::write(&filler, vec![0; 17 << 20]).unwrap_err();
        for count in [20, 1_000, 20] {
            db.run(&rows_of_a_kilobyte(count)).await;
        }
        assert_eq!(client.farewell().await["code"], "unavailable");
        wake.until_printed("space").await;
        wake.kill().await;
        wake.spawn();
        db.run(&rows_of_a_kilobyte(1)).await;
        std::fs::remove_file(filler).unwrap();
        db.until_durable().await;
        wake.until_ready(true).await;
        client.recover().await;
        let changes = client
            .all("TXN")
            .into_iter()
            .flat_map(|txn| txn["changes"].as_array().unwrap().clone());
        let ids = Vec::from_iter(changes.map(|change| change["post"]["id"].clone()));
        assert_eq!(ids, Vec::from_iter(1..=1_041));
    }

    #[tokio::test]
    async fn the_log_shrinks_to_fit_and_a_transaction_that_cannot_fit_reloads_its_table() {
        let Some((db, wake, _disk)) = serving_from_a_small_disk().await else { return };
        let request = json!({"subsets": [{"table": "note", "where": "id in (1, 24000, 40000)"}]});
        let mut client = wake.visitor().await.subscribed(request.clone()).await;
        for _ in 0..60 {
            db.run(&rows_of_a_kilobyte(400)).await;
            // Catches up, so that it is never further back than the small log reaches.
            client.subscribe(request.clone()).await;
        }
        client
            .converge_on("note", db.rows("(select * from note where id in (1, 24000))").await)
            .await;
        assert_eq!(client.resets(), ["new"]);
        assert_mentions(&wake.printed(), "short of space");

        db.run(&rows_of_a_kilobyte(20_000)).await;
        client
            .converge_on(
                "note",
                db.rows("(select * from note where id in (1, 24000, 40000))").await,
            )
            .await;
        assert_eq!(client.resets(), ["new", "schema"]);
        client.accepted(&[]).await;
    }
}
