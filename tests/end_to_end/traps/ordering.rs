//! Where the order of the WAL, of transaction ids and of visibility differ.

use super::*;

#[tokio::test]
async fn a_writer_that_is_under_way_when_its_table_is_enabled_is_waited_for() {
    let (db, wake) = read_only(NOTE).await;
    // With its identity already set, no ALTER TABLE happens to wait for the writer.
    db.run("create table late (id int primary key); alter table late replica identity full").await;
    let writer = db.session().await;
    writer.run("begin; insert into late values (1)").await.unwrap();
    let enable_and_load = async {
        wake.succeeds(&["enable", "late"]).await;
        wake.subscriber().await
    };
    let finish = async {
        db.until(SOMEONE_WAITS).await;
        writer.run("insert into late values (2); commit").await.unwrap();
    };
    let (client, ()) = tokio::join!(enable_and_load, finish);
    assert_eq!(ids(&client, "late"), json!([1, 2]));
}

#[tokio::test]
async fn a_rewrite_before_or_during_a_snapshot_does_not_empty_the_table() {
    let (db, wake) = read_only(
        "create table bulk (id int primary key, body text);
         insert into bulk select n, repeat('x', 100000) from generate_series(1, 300) n;
         create table item (id int primary key, n int); insert into item values (1, 1), (2, 2)",
    )
    .await;
    let migration = db.session().await;
    migration.run("begin; alter table item alter n type smallint").await.unwrap();
    let mut client = wake.visitor().await;
    client.send("SUBSCRIBE", json!({"subsets": [{"table": "item"}]})).await;
    client.until("RESET").await;
    migration.run("commit").await.unwrap();
    client.until("READY").await;
    assert_eq!(client.rows("item"), db.rows("item").await);

    // A client that does not read keeps its snapshot open, with `item` still to come.
    let mut slow = wake.visitor().await;
    slow.invariant = |client| assert!(client.live.get("item").is_none_or(|rows| rows.len() == 2));
    slow.send("SUBSCRIBE", json!({"subsets": [{"table": "bulk"}, {"table": "item"}]})).await;
    db.until(
        "exists (select from pg_stat_progress_copy where relid = 0 or relid = 'bulk'::regclass)",
    )
    .await;
    let read = async {
        db.until(&format!("{SOMEONE_WAITS} or exists (select from pg_attribute where attrelid = 'item'::regclass and attname = 'n' and atttypid = 'int'::regtype)")).await;
        slow.until("READY").await;
    };
    tokio::join!(db.run("alter table item alter n type int using n * 10"), read);
    while !slow.live.contains_key("item") {
        slow.until("READY").await;
    }
    slow.converge(&db, "item").await;
}

#[tokio::test]
async fn transactions_that_are_open_or_unflushed_at_a_snapshot_arrive_once() {
    let (db, wake) = read_only(NOTE).await;
    db.run("alter system set wal_writer_delay = '10s'").await;
    db.run("select pg_reload_conf()").await;
    let (older, newer) = (db.session().await, db.session().await);
    // The snapshot lists the first as in progress. The third is past its `xmax`.
    older.run("begin; savepoint s; insert into note values (1); release s").await.unwrap();
    db.run("insert into note values (2)").await;
    newer.run("begin; insert into note values (3)").await.unwrap();
    let mut client = wake.subscriber().await;
    assert_eq!(ids(&client, "note"), json!([2]));
    newer.run("commit").await.unwrap();
    older.run("commit").await.unwrap();
    client.converge(&db, "note").await;
    assert_eq!(streamed_ids(&client), [json!([3]), json!([1])]);

    db.run("set synchronous_commit = off; insert into note values (4)").await;
    let mut client = wake.subscriber().await;
    assert_eq!(ids(&client, "note"), json!([1, 2, 3, 4]));
    db.run("insert into note values (5)").await;
    client.converge(&db, "note").await;
    assert_eq!(streamed_ids(&client), [json!([5])]);
}

#[tokio::test]
async fn commits_that_touch_and_rows_that_share_an_lsn_resume_from_every_position() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut witness = wake.subscriber().await;
    let (start, handles) = (witness.lsn, witness.handles.clone());
    let first_to_write = db.session().await;
    first_to_write.run("begin; insert into note values (1)").await.unwrap();
    db.run("insert into note values (2)").await;
    witness.until("TXN").await;
    // The slot resumes at the very byte where the next commit starts.
    wake.stop().await;
    first_to_write.run("commit").await.unwrap();
    db.write("ids", "3\n4\n5\n");
    db.run("copy note (id) from 'ids'").await;
    wake.start().await;
    witness.resume().await;
    let expected = [json!([2]), json!([1]), json!([3, 4, 5])];
    assert_eq!(streamed_ids(&witness), expected);

    let ends = witness.all("TXN").into_iter().map(|txn| txn["lsn"].as_u64().unwrap());
    for (applied, lsn) in [start].into_iter().chain(ends).enumerate() {
        let mut client = wake.subscriber().await;
        client.live.get_mut("note").unwrap().clear();
        (client.lsn, client.handles) = (lsn, handles.clone());
        client.resume().await;
        assert_eq!(streamed_ids(&client), expected[applied..]);
        assert_eq!(client.resets(), ["new"]);
    }
}

#[tokio::test]
async fn logical_messages_that_any_role_can_emit_settle_no_write_and_reach_no_client() {
    let (db, wake) = writable(NOTE).await;
    let (mut client, id) = (wake.subscriber().await, new_id());
    let emit = format!(
        r"select pg_logical_emit_message(is_transactional, 'pgwake', content)
          from unnest(array[true, false]) is_transactional, unnest(array['', '\xff00', '{}']::bytea[]) content",
        id.as_str().unwrap()
    );
    db.run(&format!("set role web; {emit}")).await;
    db.run(&format!("set role web; {emit}; insert into note values (1); {emit}")).await;
    assert_ne!(client.until("TXN").await["id"], id);
    let write = json!({"id": id, "changes": [insert("note", json!({"id": 2}))]});
    assert_eq!(client.write_as(write).await["type"], "TXN_ACCEPTED");
    assert_eq!(streamed_ids(&client), [json!([1]), json!([2])]);
    assert_eq!(client.resets(), ["new"]);
}

#[tokio::test]
async fn a_write_settles_though_it_shows_nowhere_and_is_known_by_its_top_transaction() {
    let (db, wake) = writable(&format!(
        "{NOTE}; create table ticket (id int generated always as identity primary key, n int);
         create function copy_to_note() returns trigger language plpgsql as $$
         begin
             begin insert into note values (new.id, pg_current_xact_id()); exception when unique_violation then end;
             return new;
         end $$;
         create trigger copied after insert on ticket for each row execute function copy_to_note()"
    ))
    .await;
    let subsets = json!([{"table": "note", "where": "id < 10"}, {"table": "ticket"}]);
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    client.accepted(&[]).await;
    client.accepted(&[insert("note", json!({"id": 10}))]).await;
    assert_eq!(client.all("TXN").len(), 0);

    let answer = client.accepted(&[insert("ticket", json!({"n": 1}))]).await;
    let (txn, from_subtransaction) = (&client.all("TXN")[0], &client.rows("note")[0]);
    assert_eq!((&txn["id"], &txn["xid"]), (&answer["id"], &answer["xid"]));
    assert_eq!(from_subtransaction["body"], answer["xid"].to_string());
    assert_eq!(from_subtransaction["curTxnId"], answer["id"]);

    client.accepted(&[update("ticket", &client.rows("ticket")[0], json!({"n": 2}))]).await;
    assert_eq!(client.rows("ticket"), db.rows("ticket").await);
}

/// To a snapshot from before a `TRUNCATE`, the table is empty afterwards.
#[tokio::test]
async fn a_snapshot_that_waits_for_a_truncate_has_what_that_left() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; insert into note values (1); create view total as select 1 as id, count(*)::int as n from note"
    ))
    .await;
    wake.succeeds(&["enable", "total", "--key", "id"]).await;
    let session = db.session().await;
    let refill = "truncate note; insert into note values (1); select pg_sleep(0.01)";
    for user in 0..10 {
        let refilling = async {
            for _ in 0..10 {
                session.run(refill).await.unwrap();
            }
        };
        let client = wake.member(&user.to_string()).await;
        let loading = client.subscribed(json!({"subsets": [{"table": "total"}]}));
        let ((), client) = tokio::join!(refilling, loading);
        assert_eq!(client.rows("total"), [json!({"id": 1, "n": 1})]);
    }
}
