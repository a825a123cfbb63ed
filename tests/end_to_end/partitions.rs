//! Partitioned tables, whose DDL the stream does not report.

use crate::support::*;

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
async fn an_empty_partition_reloads_nothing_and_any_other_change_of_partitions_does() {
    let (db, mut wake) = unprivileged(
        &format!("{NOTE}; create table item (id int primary key, n int default 0) partition by range (id)"),
        &[],
    )
    .await;
    let (mut live, mut away) = (wake.subscriber().await, wake.subscriber().await);
    let bounds = |first: i32| format!("for values from ({first}) to ({})", first + 10);
    let made = |first| format!("create table p{first} partition of item {}", bounds(first));
    let apart = |first| format!("create table p{first} (like item including all)");
    let attached = |first| format!("alter table item attach partition p{first} {}", bounds(first));
    let row = |id| format!("insert into item values ({id})");
    for (first, is_down) in [(0, false), (100, true)] {
        let [a, b, c, d, e, f] = [0, 10, 20, 30, 40, 50].map(|offset| first + offset);
        let nested = format!("create table p{f} (like item including all) partition by range (id)");
        let leaf = format!("create table leaf{f} partition of p{f} default");
        for (steps, reloads) in [
            (vec![made(a), row(a)], false),
            (vec![format!("{}; {}", apart(b), attached(b))], false),
            (
                vec![
                    row(b),
                    "vacuum analyze".into(),
                    "create index on item (n)".into(),
                    row(b + 1),
                ],
                false,
            ),
            (vec![format!("{}; insert into p{c} values ({c}); {}", apart(c), attached(c))], true),
            (vec![format!("truncate p{a}")], true),
            (vec![format!("alter table item detach partition p{b}")], true),
            (vec![attached(b)], true),
            (vec![format!("drop table p{c}")], true),
            (vec![format!("{}; {}; truncate p{d}", made(d), row(d))], true),
            (vec![made(e), row(e), format!("truncate p{e}")], true),
            (vec![nested, leaf, format!("insert into p{f} values ({f})"), attached(f)], true),
        ] {
            let before = [live.resets().len(), away.resets().len()];
            if is_down {
                // Or it meets the last case's migration again.
                db.until_durable().await;
                wake.kill().await;
            }
            for step in &steps {
                db.migrate(step).await;
            }
            if is_down {
                wake.start().await;
                live.recover().await;
            }
            live.subscribe(json!({})).await;
            away.recover().await;
            for (client, before) in [&live, &away].into_iter().zip(before) {
                assert_eq!(client.rows("item"), db.rows("item").await, "{steps:?}");
                let resets = &client.all("RESET")[before..];
                assert_eq!(!resets.is_empty(), reloads, "{steps:?}, down: {is_down}");
                assert!(resets.iter().all(|reset| reset["subset"] == "item"));
            }
        }
    }
}

#[tokio::test]
async fn many_new_partitions_behind_a_long_reader_hold_up_no_other_table() {
    let (db, mut wake) = unprivileged(&format!("{NOTE}; {PARTED}"), &[]).await;
    wake.stop().await;
    let make = |n| format!("create table p{n} partition of item for values in ({n});");
    db.migrate(&String::from_iter((2..200).map(make))).await;
    let report = db.session().await;
    report.run("begin; select count(*) from item").await.unwrap();
    wake.start().await;
    let mut client = wake.visitor().await;
    for id in 0..5 {
        client.subscribe(json!({"subsets": [{"table": "note"}]})).await;
        client.accepted(&[insert("note", json!({"id": id}))]).await;
    }
    assert_eq!(wake.printed().matches("will be tried again").count(), 1);
    report.run("commit").await.unwrap();
    db.until(
        "select bool_and(relreplident = 'f') from pg_class where relispartition and relkind = 'r'",
    )
    .await;
}
