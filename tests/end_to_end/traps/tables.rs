//! Keys, generated columns, and DDL that the stream does not report.

use super::*;

#[tokio::test]
async fn a_table_that_cannot_be_streamed_is_queried_and_its_application_goes_on() {
    let (db, wake) = read_only(NOTE).await;
    let mut cases = vec![
        ("keyless", "table keyless (n int)", "no primary key"),
        ("nullable", "table nullable (n int unique)", "no primary key"),
        ("deferred", "table deferred (n int primary key deferrable)", "deferrable"),
        ("scratch", "unlogged table scratch (n int primary key)", "unlogged"),
    ];
    cases.push(match db.is_at_least(18).await {
        true => (
            "computed",
            "table computed (n int primary key, next int generated always as (n + 1) virtual)",
            "add it again with STORED",
        ),
        false => (
            "computed",
            "table computed (n int, id int generated always as (n + 1) stored primary key)",
            "generated column in its primary key",
        ),
    });
    for (table, definition, cause) in cases {
        db.run(&format!("create {definition}; insert into {table} values (1)")).await;
        let printed = wake.fails(&["enable", table, "--writable"]).await;
        assert_mentions(&printed, table);
        assert_mentions(&printed, cause);
        assert_mentions(&wake.succeeds(&["enable", table]).await, "queried");
        let request = json!({"subsets": [{"table": table}]});
        let mut client = wake.visitor().await.subscribed(request).await;
        db.run(&format!("update {table} set n = 2")).await;
        client.converge(&db, table).await;
        db.run(&format!("delete from {table}")).await;
    }
}

#[tokio::test]
async fn generated_columns_and_keys_that_come_later_leave_the_application_working() {
    let (db, wake) =
        read_only("create table item (id int primary key, n int); insert into item values (1, 1)")
            .await;
    let (mut client, streams_them) = (wake.subscriber().await, db.is_at_least(18).await);
    db.run("alter table item add next int generated always as (n + 1) stored").await;
    for change in
        ["update item set n = 5", "insert into item values (2, 2); delete from item where id = 1"]
    {
        db.run(change).await;
        client.converge(&db, "item").await;
    }

    db.run("alter table item drop constraint item_pkey, add primary key (next)").await;
    db.run("update item set n = 8").await;
    client.converge(&db, "item").await;
    db.run("update item set n = 9").await;
    client.converge(&db, "item").await;
    let (reset, follow) =
        (client.all("RESET").pop().unwrap(), if streams_them { "streamed" } else { "queried" });
    assert_eq!((&reset["key"], &reset["follow"]), (&json!(["next"]), &json!(follow)));
}

#[tokio::test]
async fn keys_that_change_or_look_alike_lose_no_row() {
    let (db, wake) = writable(
        r#"create table path (folder text, file text, n int, primary key (file, folder) include (n));
           insert into path values ('a/b', 'c', 1), ('a', 'b/c', 2), ('a","b', 'c', 3), ('c', 'a/b', 4);
           create table seat (id int primary key, guest text); insert into seat values (1, 'ann'), (2, 'bob')"#,
    )
    .await;
    let mut client = wake.subscriber().await;
    client.invariant = |client| assert_eq!(client.live["path"].len(), 4);
    let first = client.rows("path").into_iter().find(|row| row["n"] == 1).unwrap();
    let answer = client.accepted(&[update("path", &first, json!({"folder": "z"}))]).await;
    assert_eq!(answer["keys"], json!([{"file": "c", "folder": "z"}]));
    assert_eq!(client.rows("path"), db.rows("path").await);

    db.run("update seat set id = -id; update seat set id = 3 + id").await;
    client.converge(&db, "seat").await;
    assert_eq!(client.resets(), ["new", "new"]);

    // Halfway through such a swap, two rows have one key.
    let swap = "alter table seat drop constraint seat_pkey, add primary key (id) deferrable;
                update seat set id = 3 - id";
    db.run(swap).await;
    client.converge(&db, "seat").await;
    assert_eq!(client.all("TXN").len(), 2);
}

#[tokio::test]
async fn a_key_that_was_deferrable_only_while_the_server_was_down_loses_no_row() {
    let (db, mut wake) =
        read_only(&format!("{NOTE}; insert into note values (1, 'a'), (2, 'b')")).await;
    let mut client = wake.subscriber().await;
    wake.stop().await;
    for step in [
        "alter table note drop constraint note_pkey, add primary key (id) deferrable",
        "update note set id = 3 - id",
        "alter table note drop constraint note_pkey, add primary key (id)",
    ] {
        db.run(step).await;
    }
    wake.start().await;
    client.resume().await;
    assert_eq!(client.rows("note"), db.rows("note").await);
}

#[tokio::test]
async fn a_cascading_truncate_keeps_its_place_and_reaches_filtered_subsets() {
    let (db, wake) = read_only(
        "create table shelf (id serial primary key); create table book (id int primary key references shelf);
         insert into shelf values (1), (2); insert into book values (1), (2)",
    )
    .await;
    let subsets = json!([{"table": "shelf"}, {"table": "book", "where": "id = 2"}]);
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    let mut narrow = wake.visitor().await.subscribed(json!({"subsets": [subsets[1]]})).await;
    db.run(
        "insert into shelf values (7); truncate shelf restart identity cascade; insert into shelf default values",
    )
    .await;
    assert_eq!(
        client.until("TXN").await["changes"],
        json!([
            {"type": "INSERT", "table": "shelf", "post": {"id": 7}},
            {"type": "TRUNCATE", "table": "shelf"},
            {"type": "TRUNCATE", "table": "book"},
            {"type": "INSERT", "table": "shelf", "post": {"id": 1}},
        ])
    );
    assert_eq!(
        narrow.until("TXN").await["changes"],
        json!([{"type": "TRUNCATE", "table": "book"}])
    );
}

#[tokio::test]
async fn rows_that_ddl_changes_in_silence_are_loaded_again() {
    let (db, wake) =
        read_only(&format!("{NOTE}; insert into note values (1, 'a'), (2, 'b')")).await;
    let mut client = wake.subscriber().await;
    for migration in [
        "alter table note add n int default 7; alter table note alter n set default 8",
        "alter table note add place serial",
        "alter table note add token uuid default gen_random_uuid()",
        "alter table note alter n type int using n * 100",
        "insert into note values (3, 'c'); alter table note drop body; alter table note add body text;
         insert into note (id, body) values (4, 'd'); alter table note rename n to k; insert into note values (5)",
    ] {
        db.run(migration).await;
        client.converge(&db, "note").await;
    }
    // A value that the row never stored must be in its prior image too.
    db.run("alter table note add late int default 9").await;
    client.converge(&db, "note").await;
    db.run("delete from note where id = 1").await;
    assert_eq!(client.until("TXN").await["changes"][0]["prior"]["late"], 9);
}

#[tokio::test]
async fn rows_written_while_a_table_was_unlogged_are_not_missed() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; create table item (id int primary key) partition by list (id);
         create table rest partition of item default"
    ))
    .await;
    let mut client = wake.subscriber().await;
    // Postgres refuses this because the publication names the table.
    assert!(db.session().await.run("alter table note set unlogged").await.is_err());
    db.run(
        "alter table rest set unlogged; insert into item values (1); alter table rest set logged",
    )
    .await;
    client.converge(&db, "item").await;
    db.run("alter table rest set unlogged").await;
    client.until_heard("queried").await;
    db.run("insert into item values (2)").await;
    client.converge(&db, "item").await;
}

#[tokio::test]
async fn enabling_gives_up_behind_a_reader_and_does_not_wait_where_it_need_not() {
    let (db, wake) = read_only(NOTE).await;
    db.run(
        "create table plain (id int primary key);
         create table prepared (id int primary key); alter table prepared replica identity full",
    )
    .await;
    let reader = db.session().await;
    reader.run("begin; select from note, plain, prepared").await.unwrap();
    wake.succeeds(&["enable", "note", "prepared"]).await;
    assert_mentions(&wake.fails(&["enable", "plain"]).await, "in use by a long transaction");
    db.run("insert into plain values (1)").await;
}
