//! Transactions and snapshots.

use crate::support::*;
use std::sync::atomic::{AtomicBool, Ordering};

#[tokio::test]
async fn a_transaction_is_one_message_with_whole_rows_in_order() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; create table tag (id int primary key); insert into note values (1, 'a'), (2, 'b')"
    ))
    .await;
    let mut client = wake.subscriber().await;
    db.run("begin; insert into note values (8, 'undone'); rollback").await;
    db.run(
        "begin; update note set body = 'A' where id = 1; insert into tag values (pg_current_xact_id()::text::int);
         savepoint s; insert into note values (9, 'undone'); rollback to s; delete from note where id = 2;
         prepare transaction 'two-phase'",
    )
    .await;
    db.run("commit prepared 'two-phase'").await;
    let txn = client.until("TXN").await;
    assert_eq!(
        txn["changes"],
        json!([
            {"type": "UPDATE", "table": "note", "prior": {"id": 1, "body": "a"}, "post": {"id": 1, "body": "A"}},
            {"type": "INSERT", "table": "tag", "post": {"id": txn["xid"]}},
            {"type": "DELETE", "table": "note", "prior": {"id": 2, "body": "b"}},
        ])
    );
    assert_eq!(
        txn["time"],
        db.value(&format!("'{}'::timestamptz", txn["time"].as_str().unwrap())).await
    );
    assert!(client.lsn <= db.lsn().await);
}

#[tokio::test]
async fn large_values_key_changes_and_truncate_need_no_reload() {
    let (db, wake) = read_only(
        "create table doc (a text, b int, n int, body text, primary key (b, a) include (n));
         alter table doc alter body set storage external;
         insert into doc values ('x', 1, 0, repeat('z', 2000000)), ('y', 1, 0, '')",
    )
    .await;
    let mut client = wake.subscriber().await;
    assert_eq!(client.all("RESET")[0]["key"], json!(["b", "a"]));
    for change in [
        "update doc set n = 1",
        "update doc set a = 'w' where a = 'x'",
        "truncate doc; insert into doc values ('k', 2, 0, null)",
    ] {
        db.run(change).await;
        client.converge(&db, "doc").await;
    }
    assert_eq!(client.resets(), ["new"]);
}

#[tokio::test]
async fn a_large_transaction_comes_in_parts_and_so_does_a_large_snapshot() {
    let (db, wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    let before = wake.subscriber().await;
    db.run("insert into note select n, repeat('x', 1000) from generate_series(1, 4000) n").await;
    client.converge(&db, "note").await;
    let parts = client.all("TXN");
    assert!(parts.len() > 3 && parts.iter().all(|part| part["lsn"] == client.lsn));
    let late = wake.subscriber().await;
    assert_eq!(late.rows("note"), client.rows("note"));

    // The parts stay together even while another subset is amended with the same transaction.
    let cached = json!({"id": "cached", "table": "note", "from": {"lsn": before.lsn, "handle": before.handles["note"]}});
    let from = json!({"lsn": before.lsn, "handles": before.handles});
    let mut both = before;
    both.copy_subset("note", "cached");
    both.reconnect().await;
    both.subscribe(json!({"subsets": [{"table": "note"}, cached], "from": from})).await;
    assert!(both.rows("note") == client.rows("note") && both.rows("cached") == client.rows("note"));
    assert!(client.frames.iter().chain(&late.frames).all(|frame| frame.len() <= 1 << 20));
}

#[tokio::test]
async fn snapshots_taken_during_writes_join_the_stream_exactly() {
    let (db, wake) = read_only(
        "create table checking (id int primary key, cents int); create table savings (like checking including all);
         insert into checking select n, 100 from generate_series(1, 50) n; insert into savings table checking",
    )
    .await;
    let is_done = AtomicBool::new(false);
    let transfer = async |stride: usize, synchronous: &str| {
        let session = db.session().await;
        session.run(&format!("set synchronous_commit = {synchronous}")).await.unwrap();
        for step in (0..300).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let id = step * stride % 50 + 1;
            let sql = format!(
                "update checking set cents = cents - 1, id = -id where abs(id) = {id};
                 update savings set cents = cents + 1 where id = {id}; select pg_sleep(0.003)"
            );
            session.run(&sql).await.unwrap();
        }
    };
    let subscribe = async {
        let mut clients = Vec::new();
        for _ in 0..12 {
            let mut client =
                wake.visitor().await.subscribed(json!({"subsets": [{"table": "savings"}]})).await;
            client.invariant = |client| {
                let cents = client
                    .live
                    .values()
                    .flat_map(|rows| rows.values())
                    .map(|row| row["cents"].as_i64().unwrap());
                assert!(client.live.len() == 1 || cents.sum::<i64>() == 10_000);
            };
            clients.push(client.subscribed(json!({})).await);
        }
        is_done.store(true, Ordering::Relaxed);
        clients
    };
    let (clients, ..) = tokio::join!(subscribe, transfer(3, "on"), transfer(7, "off"));
    for mut client in clients {
        client.converge(&db, "checking").await;
        client.converge(&db, "savings").await;
        assert_eq!(client.resets(), ["new", "new"]);
    }
}

#[tokio::test]
async fn a_commit_that_waits_for_a_standby_is_sent_only_once_queries_see_it() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut early = wake.subscriber().await;
    db.run("insert into note values (1, 'old key'), (2, 'doomed')").await;
    early.until("TXN").await;
    db.run("alter system set synchronous_standby_names = 'absent'").await;
    db.control("restart");
    wake.until_ready(true).await;
    early.resume().await;
    db.run("set synchronous_commit = local; insert into note values (4, 'seen')").await;
    early.until("TXN").await;

    let check = async {
        db.until("exists (select from pg_stat_activity where wait_event = 'SyncRep')").await;
        wake.until_ready(false).await;
        early.send("PING", json!({})).await;
        assert_eq!(early.until("TXN PONG").await["type"], "PONG");
        db.run("select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'")
            .await;
    };
    tokio::join!(
        db.run("update note set id = 3 where id = 1; delete from note where id = 2"),
        check
    );
    early.converge(&db, "note").await;
    wake.until_ready(true).await;
}

#[tokio::test]
async fn a_change_at_the_start_of_a_long_transaction_reaches_a_client_that_the_rest_passes_by() {
    let (db, wake) =
        read_only(&format!("{NOTE}; create table bulk (like note including all)")).await;
    let mut client = wake.visitor().await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    db.run("insert into note values (1); insert into bulk select g, repeat('x', 1000) from generate_series(1, 20000) g").await;
    db.run("insert into note values (2)").await;
    assert_eq!(client.until("TXN").await["changes"][0]["post"]["id"], 1);
}

#[tokio::test]
async fn a_reset_says_what_a_replica_must_know_and_nothing_of_tables_that_the_role_cannot_read() {
    let (db, wake) = writable(
        "create domain cents as bigint; create domain price as cents;
         create table shop (region int, id int, primary key (id, region)); create table vault (id int primary key);
         create table item (id int generated always as identity primary key, cost price, a int, b int, secret int references vault,
                            foreign key (b, a) references shop (id, region) on update cascade on delete set null);
         revoke all on vault from web; revoke insert, update, delete on shop from web",
    )
    .await;
    let reset_of = async |subset: Value| {
        wake.visitor().await.subscribed(json!({"subsets": [subset]})).await.all("RESET").remove(0)
    };
    let item = reset_of(json!({"table": "item"})).await;
    let key = json!({"columns": ["b", "a"], "table": "shop", "references": ["id", "region"], "onUpdate": "cascade", "onDelete": "set_null"});
    assert_eq!((&item["writable"], &item["foreignKeys"]), (&json!(true), &json!([key])));
    assert_eq!(
        (&item["columns"][0]["generated"], &item["columns"][1]["baseType"]),
        (&json!(true), &json!("bigint"))
    );
    assert_eq!(
        reset_of(json!({"table": "item", "columns": ["a"]})).await["foreignKeys"],
        json!([])
    );
    assert_eq!(reset_of(json!({"table": "shop"})).await["writable"], false);
    db.run("select pgwake.enable('item')").await;
    assert_eq!(reset_of(json!({"table": "item"})).await["writable"], false);
}

#[tokio::test]
async fn subsets_come_and_go_while_the_others_go_on() {
    let (db, wake) =
        read_only(&format!("{NOTE}; insert into note values (1, 'a'), (2, 'b')")).await;
    let (whole, keys) =
        (json!({"table": "note"}), json!({"id": "keys", "table": "public.note", "columns": []}));
    let mut client = wake.visitor().await.subscribed(json!({"subsets": [whole]})).await;
    client.subscribe(json!({"subsets": [whole, keys]})).await;
    db.run("delete from note where id = 1").await;
    assert_eq!(
        client.until("TXN").await["changes"][1],
        json!({"type": "DELETE", "table": "note", "subset": "keys", "prior": {"id": 1}})
    );

    let (cached, from) =
        (client.live["note"].clone(), json!({"lsn": client.lsn, "handle": client.handles["note"]}));
    client.subscribe(json!({"subsets": [keys]})).await;
    db.run("update note set id = 3; insert into note values (2, 'again')").await;
    assert_eq!(client.until("TXN").await["changes"].as_array().unwrap().len(), 2);
    client.live.insert("note".into(), cached);
    client.subscribe(json!({"subsets": [merged(&whole, json!({"from": from})), keys]})).await;
    assert_eq!(client.rows("note"), db.rows("note").await);
    assert_eq!(client.resets(), ["new", "new"]);
}

#[tokio::test]
async fn names_stay_text_however_odd() {
    let table = r#""sa les"."Or.""der""#;
    let (db, wake) = writable(&format!(
        r#"create schema "sa les"; grant usage on schema "sa les" to web;
           create table {table} ("i""d" int primary key, "a\b'); --" text, "表" text)"#
    ))
    .await;
    let name = r#"sa les."Or.""der""#;
    let subsets = json!([{"table": name}, {"id": "\"", "table": name, "columns": ["a\\b'); --"]}]);
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    client.accepted(&[insert(name, json!({"i\"d": 1, "a\\b'); --": "$1", "表": "s3cret"}))]).await;
    assert_eq!(client.rows(name), db.rows(table).await);
    assert_eq!(
        (&client.rows("\"")[0]["a\\b'); --"], client.rows("\"")[0].get("表")),
        (&json!("$1"), None)
    );
}

#[tokio::test]
async fn an_idle_connection_hears_progress_and_pins_no_wal() {
    let (db, wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    client.send("PING", json!({})).await;
    client.until("PONG").await;
    db.run("create table noise as select generate_series(1, 10000)").await;
    let written = db.lsn().await;
    db.until(&format!("select confirmed_flush_lsn - '0/0' >= {written} from pg_replication_slots"))
        .await;
    while client.lsn < written {
        client.until("PROGRESS").await;
    }
}

#[tokio::test]
async fn bad_input_ends_only_what_it_concerns() {
    let (_db, wake) = writable(NOTE).await;
    let oversized = format!(r#"{{"type": "PING", "payload": {{"x": "{}"}}}}"#, "x".repeat(8 << 20));
    for (frame, code) in [
        ("", "invalid"),
        (r#"["PING", {}]"#, "invalid"),
        (&"[".repeat(100_000), "invalid"),
        (r#"{"type": "NOPE", "payload": 7}"#, "invalid"),
        (r#"{"type": "TXN", "payload": {"id": 1, "changes": []}}"#, "invalid"),
        (r#"{"type": "SUBSCRIBE", "payload": {"from": {"lsn": -1}}}"#, "invalid"),
        (
            r#"{"type": "SUBSCRIBE", "payload": {"subsets": [{"table": "note"}, {"table": "note"}]}}"#,
            "invalid",
        ),
        (r#"{"type": "SUBSCRIBE", "payload": {"limit": 5}}"#, "unsupported"),
        (&oversized, "too_large"),
    ] {
        let mut client = wake.visitor().await;
        client.client.send_frame(frame.into()).await.unwrap();
        assert_eq!(client.until("ERROR").await["code"], code, "{frame:.80}");
        assert_eq!(client.read().await, None);
    }

    let mut subsets = vec![
        json!({"id": "where", "table": "note", "where": "id ="}),
        json!({"id": "field", "table": "note", "limit": 1}),
        json!({"id": "column", "table": "note", "columns": ["nope"]}),
    ];
    subsets.extend((4..=1001).map(|n| json!({"id": n.to_string(), "table": "note"})));
    let client =
        wake.visitor().await.subscribed(json!({"subsets": subsets, "snapshot": false})).await;
    assert_eq!(
        client.errors(),
        json!({"where": "invalid", "field": "unsupported", "column": "invalid", "1001": "too_large"})
    );
    assert_eq!(client.handles.len(), 997);
}
