//! Each limit can be set, lets through what it allows, and refuses the rest by name.

use crate::support::*;
use tokio::io::AsyncReadExt;

fn note(id: i32) -> Value {
    insert("note", json!({"id": id}))
}

#[track_caller]
fn assert_refused(message: &Value, code: &str, words: &str) {
    assert_eq!(message["code"], code, "{message}");
    assert_mentions(message["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn sizes_refuse_just_the_write_or_subset_concerned() {
    let flags = "--max-message-bytes 10kB --max-changes 2 --max-subsets 4 --max-where-bytes 1kB --max-where-depth 3";
    let (_db, wake) = unprivileged(NOTE, &Vec::from_iter(flags.split(' '))).await;
    let mut client = wake.visitor().await;
    let long = insert("note", json!({"id": 1, "body": "x".repeat(10_000)}));
    assert_refused(&client.write(&[long]).await, "too_large", "10000 bytes");
    assert_refused(&client.write(&[note(1), note(2), note(3)]).await, "too_large", "2 changes");
    client.accepted(&[note(1), note(2)]).await;

    let subset =
        |id: &str, condition: String| json!({"id": id, "table": "note", "where": condition});
    let subsets = [
        subset("long", format!("{:1001}", "true")),
        subset("as long as may be", format!("{:1000}", "true")),
        subset("deep", "((((true))))".into()),
        subset("as deep as may be", "(((true)))".into()),
        subset("fifth", "true".into()),
    ];
    client.subscribe(json!({"subsets": subsets})).await;
    assert_eq!(client.handles.len(), 2);
    for (id, words) in [("long", "1000 bytes"), ("deep", "3 levels"), ("fifth", "4 subsets")] {
        assert_refused(&client.error(id), "too_large", words);
    }
    client.send("SUBSCRIBE", json!({"ref": "x".repeat(10_000)})).await;
    assert_refused(&client.farewell().await, "too_large", "10000 bytes");
}

#[tokio::test]
async fn sizes_can_be_raised_and_a_flood_of_subsets_gets_one_answer() {
    let flags = ["--max-message-bytes", "12MiB", "--max-where-depth", "128"];
    let (_db, wake) = unprivileged(NOTE, &flags).await;
    let mut client = wake.visitor().await;
    client.accepted(&[insert("note", json!({"id": 1, "body": "x".repeat(9 << 20)}))]).await;
    let deep = format!("{}id = 2{}", "(".repeat(128), ")".repeat(128));
    client.subscribe(json!({"subsets": [{"table": "note", "where": deep}]})).await;
    assert_eq!(client.errors(), json!({}));
    let subsets =
        Vec::from_iter((0..20_000).map(|id| json!({"id": id.to_string(), "table": "note"})));
    client.send("SUBSCRIBE", json!({"subsets": subsets})).await;
    assert_refused(&client.farewell().await, "too_large", "1000 subsets");
    assert_eq!(client.all("ERROR").len(), 1);
}

#[tokio::test]
async fn a_full_server_says_so_and_still_answers_health_checks() {
    let (_db, wake) = unprivileged(NOTE, &["--max-connections", "2"]).await;
    let (first, _second) = (wake.subscriber().await, wake.subscriber().await);
    let refusal = wake.visitor().await.farewell().await;
    assert_refused(&refusal, "unavailable", "2 connections");
    assert!(refusal["retryAfter"].is_u64());
    assert_eq!(http_status(wake.port, "/readyz", "").await, Some(200));
    drop(first);
    eventually("a free seat", async || {
        let mut next = wake.visitor().await;
        next.send("PING", json!({})).await;
        next.until("PONG ERROR").await["type"] == "PONG"
    })
    .await;
}

#[tokio::test]
async fn a_connection_that_does_not_sign_in_is_closed_however_much_it_pings() {
    let (_db, mut wake) = read_only(NOTE).await;
    wake.stop().await;
    wake.flags = vec!["--role", "member", "--jwt-secret", SECRET, "--auth-timeout", "2s"];
    wake.start().await;
    let mut member = wake.member("ann").await.subscribed(json!({})).await;
    let mut mute = tokio::net::TcpStream::connect(("127.0.0.1", wake.port)).await.unwrap();
    let mut stranger = wake.visitor().await;
    eventually("the stranger to be sent away", async || {
        let _ = stranger.client.send_frame(json!({"type": "PING"}).to_string()).await;
        stranger.until("PONG ERROR").await["type"] == "ERROR"
    })
    .await;
    assert_refused(&stranger.farewell().await, "unauthorized", "within 2s");
    tokio::time::timeout(TIMEOUT, mute.read_to_end(&mut Vec::new())).await.unwrap().unwrap();
    member.subscribe(json!({})).await;
}

#[tokio::test]
async fn writes_past_the_window_are_refused_after_the_others_are_answered() {
    let (db, wake) = unprivileged(NOTE, &["--max-writes-in-flight", "3"]).await;
    let (mut client, blocker) = (wake.visitor().await, db.session().await);
    for id in 10..20 {
        client.accepted(&[note(id)]).await;
    }
    blocker.run("begin; lock table note").await.unwrap();
    for id in 0..3 {
        client.send("TXN", json!({"id": new_id(), "changes": [note(id)]})).await;
    }
    client.send("PING", json!({})).await;
    client.send("TXN", json!({"id": new_id(), "changes": [note(3)]})).await;
    client.until("PONG").await;
    db.until("exists (select from pg_locks where not granted)").await;
    blocker.run("commit").await.unwrap();
    assert_refused(&client.farewell().await, "unavailable", "3 writes in flight");
    assert_eq!(client.all("TXN_ACCEPTED").len(), 13);
    assert_eq!(db.rows("note").await.len(), 13);
}

#[tokio::test]
async fn subscribing_too_often_is_refused_with_the_time_to_wait() {
    let (_db, wake) = unprivileged(NOTE, &["--max-subscribe-rate", "3"]).await;
    let mut client = wake.visitor().await;
    for _ in 0..3 {
        client.subscribe(json!({})).await;
    }
    client.send("SUBSCRIBE", json!({})).await;
    let refusal = client.farewell().await;
    assert_refused(&refusal, "unavailable", "3 SUBSCRIBE");
    assert!((1_001..=60_001).contains(&refusal["retryAfter"].as_u64().unwrap()), "{refusal}");
    wake.subscriber().await;
}

const SLOW_TO_WRITE: &str = "
    create function nap() returns trigger language plpgsql as $$ begin perform pg_sleep(60); return new; end $$;
    create trigger nap before insert on note for each row when (new.id < 0) execute function nap()";
/// Postgres tests the pattern on every row, which takes minutes.
const SLOW_TO_READ: &str = "create table heap (id int primary key, body text);
    insert into heap select g, repeat('a', 200000) from generate_series(1, 3000) g";

fn costly(id: &str) -> Value {
    let pattern = format!("%{}b", "a".repeat(900));
    json!({"id": id, "table": "heap", "where": "body like $1", "params": [pattern]})
}

#[tokio::test]
async fn a_statement_that_takes_too_long_ends_its_write_or_subset_but_a_lock_rejects_nothing() {
    let flags = ["--statement-timeout", "1500ms", "--snapshot-timeout", "1s"];
    let (db, wake) =
        unprivileged(&format!("{NOTE}; {SLOW_TO_WRITE}; {SLOW_TO_READ}"), &flags).await;
    let mut client = wake.visitor().await;
    assert_refused(&client.write(&[note(-1)]).await, "too_large", "statement timeout");
    client
        .subscribe(json!({"subsets": [costly("a"), costly("b"), costly("c"), {"table": "note"}]}))
        .await;
    for id in ["a", "b", "c"] {
        assert_refused(&client.error(id), "too_large", "more than 1s");
    }
    client.accepted(&[note(1)]).await;
    assert_eq!(client.rows("note").len(), 1);

    let migration = db.session().await;
    migration.run("begin; lock table note").await.unwrap();
    client.send("TXN", json!({"id": new_id(), "changes": [note(2)]})).await;
    assert_refused(&client.farewell().await, "unavailable", "lock");
}

#[tokio::test]
async fn a_greedy_connection_takes_turns_with_the_others() {
    let flags = ["--max-snapshots", "1", "--max-writers", "1", "--snapshot-timeout", "1s"];
    let (db, wake) = unprivileged(&format!("{NOTE}; {SLOW_TO_READ}"), &flags).await;
    let (mut reader, mut writer) = (wake.visitor().await, wake.visitor().await);
    let subsets = Vec::from_iter((0..100).map(|id| costly(&id.to_string())));
    reader.send("SUBSCRIBE", json!({"subsets": subsets})).await;
    db.until("exists (select from pg_stat_activity where query like 'copy%' and state = 'active')")
        .await;
    db.run(&SLOW_TO_WRITE.replace("60", "0.2")).await;
    for id in 1..=1_000 {
        writer.send("TXN", json!({"id": new_id(), "changes": [note(-id)]})).await;
    }
    writer.answer().await;
    // Behind either one's whole queue, it would be turned away as too busy.
    let request = json!({"subsets": [{"table": "note"}]});
    wake.visitor().await.subscribed(request).await.accepted(&[note(1)]).await;
    assert!(db.rows("note").await.len() < 1_000);
}

#[tokio::test]
async fn costly_snapshots_of_many_users_leave_room_for_a_cheap_one() {
    let (db, wake) =
        unprivileged(&format!("{NOTE}; {SLOW_TO_READ}"), &["--max-snapshots", "2"]).await;
    let mut greedy = Vec::new();
    for name in ["ann", "bob", "cam"] {
        greedy.push(wake.member(name).await);
        greedy.last_mut().unwrap().send("SUBSCRIBE", json!({"subsets": [costly("a")]})).await;
    }
    db.until("exists (select from pg_stat_activity where query like 'copy%' and state = 'active')")
        .await;
    // Behind them, it would be turned away as too busy.
    for _ in 0..2 {
        wake.member("dee").await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    }
}

#[tokio::test]
async fn a_wait_for_a_turn_has_an_end() {
    let flags = ["--max-snapshots", "1", "--max-writers", "1", "--queue-timeout", "2s"];
    let (db, wake) =
        unprivileged(&format!("{NOTE}; {SLOW_TO_WRITE}; {SLOW_TO_READ}"), &flags).await;
    let mut clients = Vec::new();
    for is_first in [true, false] {
        let (mut reader, mut writer) = (wake.visitor().await, wake.visitor().await);
        reader.send("SUBSCRIBE", json!({"subsets": [costly("a")]})).await;
        writer.send("TXN", json!({"id": new_id(), "changes": [note(-1)]})).await;
        if is_first {
            db.until("exists (select from pg_stat_activity where query like 'copy%' and state = 'active')").await;
            db.until("exists (select from pg_stat_activity where wait_event = 'PgSleep')").await;
        }
        clients.extend([reader, writer]);
    }
    for client in &mut clients[2..] {
        assert_refused(&client.farewell().await, "unavailable", "--queue-timeout");
    }
}

#[tokio::test]
async fn a_limit_that_makes_no_sense_is_refused_at_the_start() {
    let wake = Sidecar::new("postgres://");
    for (flag, value, advice) in [
        ("--max-connections", "0", "from 1"),
        ("--max-changes", "10k", "whole number"),
        ("--auth-timeout", "10", "unit"),
        ("--max-spool-bytes", "4096", "unit"),
        ("--max-where-depth", "500", "at most 128"),
    ] {
        let printed = wake.fails(&["serve", flag, value]).await;
        assert_mentions(&printed, flag);
        assert_mentions(&printed, advice);
    }
}
