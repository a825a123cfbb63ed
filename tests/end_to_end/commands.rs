//! What the commands print, and how they fail.

use crate::proxy::dropping;
use crate::support::*;
use std::process::Stdio;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpListener;

async fn fails_to_start(wake: &Sidecar, fix: &str) {
    let printed = wake.fails(&["serve", "--anon-role", "web"]).await;
    assert_mentions(&printed, fix);
    assert_eq!(printed.lines().count(), 1, "{printed}");
}

#[tokio::test]
async fn each_failure_to_start_is_one_message_with_its_fix() {
    let db = Postgres::start_with("wal_level = replica\nmax_replication_slots = 1").await;
    db.run("create role app login").await;
    let mut wake = Sidecar::new(&db.url_for("app"));
    fails_to_start(&wake, "ALTER SYSTEM SET wal_level = logical").await;
    db.run("alter system set wal_level = logical").await;
    db.control("restart");
    fails_to_start(&wake, "run `pgwake init`").await;
    assert_mentions(&wake.fails(&["init"]).await, "GRANT CREATE ON DATABASE postgres TO app");
    db.run("grant create on database postgres to app").await;
    wake.succeeds(&["init"]).await;
    db.run(&format!("{NOTE}; select pgwake.enable('note')")).await;
    fails_to_start(&wake, r#"GRANT "web" TO "app""#).await;
    db.run("grant web to app").await;
    fails_to_start(&wake, r#"ALTER ROLE "app" REPLICATION"#).await;
    db.run("alter role app replication; select pg_create_physical_replication_slot('taken')").await;
    fails_to_start(&wake, "max_replication_slots").await;
    assert_mentions(
        &wake.fails(&["serve", "--anon-role", "web", "--slot", "taken"]).await,
        "another --slot",
    );
    assert_mentions(&wake.fails(&["serve", "--anon-role", "nope"]).await, "CREATE ROLE");
    assert_mentions(&wake.fails(&["serve"]).await, "--anon-role");
    assert_mentions(
        &wake.fails(&["serve", "--role", "web", "--jwt-secret", "short"]).await,
        "32 bytes",
    );

    wake.database_url = dropping("replication", &db, "app").await;
    fails_to_start(&wake, "pooler").await;
    wake.database_url = format!("{}?dbname=shop", db.url());
    fails_to_start(&wake, "does not exist").await;
    wake.database_url = format!("postgres://app@127.0.0.1:{}/postgres", free_port());
    assert_mentions(&wake.fails(&["init"]).await, "check that it runs");
    let _squatter = TcpListener::bind(("127.0.0.1", wake.port)).await.unwrap();
    fails_to_start(&wake, "another --listen").await;
}

#[tokio::test]
async fn init_can_be_repeated_or_printed_without_disturbing_clients() {
    let db = Postgres::start().await;
    let mut wake = Sidecar::new(&db.url());
    let (_, script) = outcome(&mut pgwake(&["init", "--print"])).await;
    db.run(&format!("{script}; {NOTE}; select pgwake.enable('note', writable => true)")).await;
    wake.start().await;
    let mut client = wake.subscriber().await;
    db.run(&script).await;
    assert_mentions(&wake.succeeds(&["init"]).await, "up to date");
    wake.succeeds(&["enable", "--all"]).await;
    client.accepted(&[insert("note", json!({"id": 1}))]).await;
    client.resume().await;
    assert_eq!(client.resets(), ["new"]);
    let complaint = if wake.nats.is_some() { "is in use" } else { "another pgwake is using" };
    assert_mentions(&wake.fails(&["serve", "--anon-role", "web"]).await, complaint);

    db.run("create or replace function pgwake.schema_version() returns int return 99").await;
    assert_mentions(&wake.fails(&["init"]).await, "newer pgwake");
}

#[tokio::test]
async fn enable_names_what_cannot_take_writes_and_leaves_it_working() {
    let db = Postgres::start().await;
    db.run(
        r#"create table "Order" (id int primary key); create table loose (n int); insert into loose values (1);
           create table deferred (id int primary key deferrable); create unlogged table scratch (id int primary key);
           create table clash (id int primary key, "curTxnId" int); create view seen as table loose;
           create table parent (id int primary key); create table heir (extra text) inherits (parent)"#,
    )
    .await;
    let wake = Sidecar::new(&db.url());
    wake.succeeds(&["init"]).await;
    assert_mentions(&wake.fails(&["enable", "Order", "seen", "--writable"]).await, "is a view");
    assert_mentions(&wake.fails(&["enable", "no such; --"]).await, "there is no table");
    assert_eq!(db.value("select count(*) from pgwake.enabled").await, 0);

    let file = || db.value(r#"pg_relation_filenode('"Order"')"#);
    let before = file().await;
    let printed = wake.succeeds(&["enable", "--all", "--writable"]).await;
    for line in [
        "enabled loose (read-only, queried); table public.loose cannot be writable, since it has no primary key",
        "deferrable",
        "unlogged",
        "cannot hold versions",
        "has INHERITS children",
        "7 enabled, 0 skipped",
    ] {
        assert_mentions(&printed, line);
    }
    assert_eq!(file().await, before, "the table was rewritten");
    db.run(r#"update loose set n = 2; insert into heir values (1); update "Order" set id = 2"#)
        .await;

    let all = ["disable", "Order", "loose", "deferred", "parent", "heir", "clash", "seen"];
    assert_mentions(&wake.succeeds(&all).await, "seen was not enabled");
    assert_eq!(
        db.value("select count(*) from pg_publication_tables where schemaname = 'public'").await,
        0
    );
}

#[tokio::test]
async fn tail_prints_each_transaction_once_across_a_restart_and_replays_from_an_lsn() {
    let (db, mut wake) =
        read_only(&format!("{NOTE}; create table other (id int primary key)")).await;
    let mut tail = wake
        .command(&["tail", "note"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut notices = BufReader::new(tail.stderr.take().unwrap()).lines();
    let notice = tokio::time::timeout(TIMEOUT, notices.next_line()).await.unwrap();
    assert_mentions(&notice.unwrap().unwrap(), "following note");
    db.run("insert into other values (1); insert into note values (1, 'a\nb')").await;
    wake.kill().await;
    db.run("insert into note values (2)").await;
    wake.start().await;
    db.run("insert into note values (3)").await;

    let next_lines = async |tail: &mut tokio::process::Child, count| {
        let (mut lines, mut printed) =
            (BufReader::new(tail.stdout.take().unwrap()).lines(), Vec::<Value>::new());
        while printed.len() < count {
            let line =
                tokio::time::timeout(TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap();
            printed.push(serde_json::from_str::<Value>(&line).unwrap()["payload"].take());
        }
        printed
    };
    let txns = next_lines(&mut tail, 3).await;
    assert_eq!(
        txns.iter().map(|txn| txn["changes"][0]["post"]["id"].clone()).collect::<Vec<_>>(),
        [1, 2, 3]
    );

    let lsn = db.value(&format!("'0/0'::pg_lsn + {}", txns[0]["lsn"])).await;
    let from = ["tail", "--from", lsn.as_str().unwrap()];
    assert_mentions(&wake.fails(&from).await, "--replay-role");
    assert_mentions(&wake.fails(&["tail", "nope"]).await, "does not exist");
    let mut replay = wake.command(&from);
    let mut replay = replay
        .env("PGWAKE_TOKEN", token(json!({})))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    assert_eq!(next_lines(&mut replay, 2).await, txns[1..]);
}

#[tokio::test]
async fn init_mends_a_dropped_publication_and_a_dump_of_the_schema_alone_serves() {
    let (db, mut wake) = writable(NOTE).await;
    wake.stop().await;
    db.run("drop publication pgwake; insert into note values (1)").await;
    wake.succeeds(&["init"]).await;
    assert_eq!(
        db.value("select count(*) from pg_publication_tables where tablename = 'note'").await,
        1
    );
    db.until("select not active from pg_replication_slots").await;
    db.run("select pg_drop_replication_slot('pgwake')").await;
    wake.start().await;
    wake.subscriber().await.accepted(&[insert("note", json!({"id": 2}))]).await;

    db.run("create database copy").await;
    let mut copy = Sidecar::new(&format!("{}?dbname=copy", db.url()));
    db.tool(pg_bin().join("pg_dump"), &format!("--schema-only -f schema.sql {}", db.url()));
    db.tool(
        pg_bin().join("psql"),
        &format!("-v ON_ERROR_STOP=1 -f schema.sql {}", copy.database_url),
    );
    copy.succeeds(&["enable", "note", "--writable"]).await;
    copy.flags.extend(["--slot", "copy"]);
    copy.start().await;
    copy.subscriber().await.accepted(&[insert("note", json!({"id": 1}))]).await;
}

#[tokio::test]
async fn a_connection_string_in_the_wrong_place_is_not_repeated() {
    for arguments in [
        &["init", "postgres://u:s3cret@h/d"][..],
        &["enable", "--database-url", "host=h", "password=s3cret"],
    ] {
        let (succeeded, printed) = outcome(&mut pgwake(arguments)).await;
        assert!(
            !succeeded && printed.contains("--database-url") && !printed.contains("s3cret"),
            "{printed}"
        );
    }
}
