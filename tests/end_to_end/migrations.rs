//! DDL on enabled tables.

use crate::support::*;

#[tokio::test]
async fn only_the_table_concerned_reloads_for_live_and_absent_clients() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; create type mood as enum ('ok'); create table item (id int primary key, n int, m mood, body text);
         insert into item values (1, 5, 'ok', 'a')"
    ))
    .await;
    let (mut live, mut away) = (wake.subscriber().await, wake.subscriber().await);
    for migration in [
        "alter table item add c int default 7",
        "alter table item alter n type int using n * 100; update item set c = 8",
        "alter type mood rename value 'ok' to 'fine'",
        "alter type mood rename value 'fine' to 'odd'; insert into item values (9, 0, 'odd'); alter type mood rename value 'odd' to 'fine'",
        "alter table item drop body; alter table item add body text",
        "insert into item values (2); alter table item rename n to k; insert into item values (3)",
    ] {
        db.run(migration).await;
        live.converge(&db, "item").await;
        away.resume().await;
        assert_eq!(away.rows("item"), db.rows("item").await, "{migration}");
    }
    assert!(
        live.all("RESET")[2..]
            .iter()
            .all(|reset| reset["subset"] == "item" && reset["reason"] == "schema")
    );

    let resets = live.resets();
    for harmless in [
        "vacuum full note",
        "analyze",
        "create index on note (body)",
        "insert into note values (1)",
    ] {
        db.run(harmless).await;
    }
    live.converge(&db, "note").await;
    assert_eq!(live.resets(), resets);
}

#[tokio::test]
async fn partitions_are_followed_through_their_root() {
    let (db, wake) = writable(
        "create table item (id int primary key, n int) partition by range (id);
         create table low partition of item for values from (0) to (10);
         create table high partition of item for values from (10) to (20);
         insert into item values (1, 1), (2, 1), (11, 1)",
    )
    .await;
    let mut client = wake.subscriber().await;
    for change in [
        "update item set n = 2",
        "update item set id = 12 where id = 1",
        "truncate low",
        "create table top partition of item for values from (20) to (30); insert into item values (21, 1); update item set n = 3",
        "alter table item detach partition high; delete from high where id = 11;
         alter table item attach partition high for values from (10) to (20)",
        "alter table item detach partition high",
        "update item set n = 4",
    ] {
        db.run(change).await;
        client.converge(&db, "item").await;
    }
    let (before, resets) = (client.rows("item").remove(0), client.resets());
    client.accepted(&[update("item", &before, json!({"id": 5}))]).await;
    assert_eq!(client.rows("item")[0]["prvTxnId"], before["curTxnId"]);
    assert_eq!(client.resets(), resets);
}

#[tokio::test]
async fn a_table_that_can_no_longer_be_followed_ends_its_subset() {
    let tables = ["dropped", "renamed", "lowered", "unpublished", "keyless", "kept"];
    let (db, wake) = read_only(
        &tables.map(|name| format!("create table {name} (id int primary key)")).join(";"),
    )
    .await;
    let mut client = wake.subscriber().await;
    db.run(
        "drop table dropped; create table dropped (id int primary key); alter table renamed rename to other;
         alter table lowered replica identity default; alter publication pgwake drop table unpublished;
         alter table keyless drop constraint keyless_pkey",
    )
    .await;
    while client.live.len() > 1 {
        client.until("ERROR").await;
    }
    let expected = json!({"dropped": "forbidden", "renamed": "forbidden", "lowered": "unsupported", "unpublished": "unsupported", "keyless": "unsupported"});
    assert_eq!(client.errors(), expected);
    db.run("insert into kept values (1)").await;
    client.converge(&db, "kept").await;
}

#[tokio::test]
async fn for_changes_only_a_migration_is_no_gap_even_while_the_server_was_down() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut resumed = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
    let start = resumed.lsn;
    wake.stop().await;
    for step in [
        "insert into note values (1, 'a')",
        "alter table note alter body type bigint using 5; insert into note values (2, 6)",
        "alter table note rename body to n; alter table note alter n type int; insert into note values (3, 7)",
    ] {
        db.run(step).await;
    }
    wake.start().await;
    resumed.resume().await;
    let mut replayed = wake.member("ann").await.subscribed(json!({"from": {"lsn": start}})).await;
    while replayed.all("TXN").len() < 3 {
        replayed.until("TXN").await;
    }
    for client in [resumed, replayed] {
        let (mut column, mut seen) = (Value::Null, Vec::new());
        for message in &client.messages {
            match message["type"].as_str().unwrap() {
                "RESET" => column = message["columns"][1]["type"].clone(),
                "TXN" => seen.push(json!([column, message["changes"][0]["post"]])),
                _ => {}
            }
        }
        let expected = json!([["text", {"id": 1, "body": "a"}], ["bigint", {"id": 2, "body": "6"}], ["integer", {"id": 3, "n": 7}]]);
        assert_eq!(json!(seen), expected);
    }
}

#[tokio::test]
async fn changes_that_the_stream_lacks_are_never_skipped_in_silence() {
    let (db, mut wake) = read_only(&format!("{NOTE}; insert into note values (1, 'a')")).await;
    for (off, on) in [
        ("select pgwake.disable('note')", "select pgwake.enable('note')"),
        ("alter table note replica identity default", "alter table note replica identity full"),
    ] {
        let mut replica = wake.subscriber().await;
        let mut changes = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
        wake.stop().await;
        for step in [off, "update note set body = body || 'x'", on] {
            db.run(step).await;
        }
        wake.start().await;
        replica.resume().await;
        assert_eq!(replica.rows("note"), db.rows("note").await);
        changes.resume().await;
        assert_eq!(changes.errors(), json!({"note": "lsn_unavailable"}));
    }
}

#[tokio::test]
async fn generated_columns_break_neither_the_application_nor_writing_a_row_back() {
    let (db, wake) = writable("create table item (id int primary key, n int, twice int generated always as (n * 2) stored)").await;
    let mut client = wake.subscriber().await;
    db.run("insert into item values (1, 1); update item set n = 2").await;
    client.until("TXN").await;
    let row = client.rows("item").remove(0);
    let is_streamed =
        db.value("current_setting('server_version_num')::int >= 180000").await == true;
    assert_eq!(row.get("twice"), is_streamed.then_some(&json!(4)));
    client
        .accepted(&[
            insert("item", merged(&row, json!({"id": 2}))),
            update("item", &row, json!({"n": 3})),
        ])
        .await;
    assert_eq!(wake.subscriber().await.rows("item"), client.rows("item"));
}

const PARTED: &str = "create table item (id int primary key, body text) partition by list (id);
    alter table item alter body set storage external; create table one partition of item for values in (1)";

#[tokio::test]
async fn a_partition_that_came_and_went_unseen_leaves_no_row_behind() {
    let (db, mut wake) = read_only(PARTED).await;
    let mut client = wake.subscriber().await;
    let mut changes = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
    wake.stop().await;
    db.run("create table two partition of item for values in (2); insert into item values (2)")
        .await;
    db.run("drop table two").await;
    wake.start().await;
    client.resume().await;
    assert_eq!(client.rows("item"), [] as [Value; 0]);
    changes.resume().await;
    assert_eq!(changes.errors(), json!({}));
    assert_eq!(changes.all("TXN").len(), 1);
}

#[tokio::test]
async fn a_partition_that_cannot_get_its_identity_yet_sends_no_false_rows() {
    let (db, mut wake) = read_only(PARTED).await;
    wake.stop().await;
    db.run("create table rest partition of item default").await;
    let writer = db.session().await;
    writer.run("begin; select from rest").await.unwrap();
    wake.start().await;
    let mut client = wake.subscriber().await;
    db.run("insert into item values (2, repeat('x', 9000))").await;
    client.converge(&db, "item").await;
    writer.run("update item set id = 3").await.unwrap();
    // It commits while the server is waiting to alter the partition.
    db.until("exists (select from pg_locks where not granted)").await;
    writer.run("commit").await.unwrap();
    client.converge(&db, "item").await;
    db.until("select relreplident = 'f' from pg_class where relname = 'rest'").await;
}

#[tokio::test]
async fn a_locked_table_holds_up_only_its_own_subset() {
    let (db, wake) = read_only(&format!("{NOTE}; create table busy (id int primary key)")).await;
    let mut client = wake.visitor().await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    let migration = db.session().await;
    migration.run("begin; lock table busy; insert into busy values (1)").await.unwrap();
    client.send("SUBSCRIBE", json!({"ref": "both"})).await;
    client.until("RESET").await;
    db.run("insert into note values (1)").await;
    assert_eq!(client.until("TXN READY").await["type"], "TXN");
    assert_eq!(client.write(&[]).await["type"], "TXN_ACCEPTED");
    for reference in 0..6 {
        client.send("SUBSCRIBE", json!({"ref": reference})).await;
    }
    migration.run("commit").await.unwrap();
    assert_eq!(client.until("READY").await["ref"], "both");
    for reference in 0..6 {
        assert_eq!(client.until("READY").await["ref"], reference);
    }
    assert_eq!(client.rows("busy"), [json!({"id": 1})]);
}
