use super::{of_postgres, table};
use crate::support::*;

const NUMBER: &str = "changelog_gtid_transaction_event_number";

#[tokio::test]
async fn each_change_is_a_row_with_its_place_and_what_it_changed() {
    let (db, _wake, historian) = of_postgres(
        "create table note (id int primary key, body text, private text, updated_at int); create table other (id int primary key); insert into note values (1, 'old')",
        &["--ignore-changes", "updated_at"],
    )
    .await;
    assert_mentions(&historian.fails(&[]).await, "--print-schema");
    historian
        .store
        .run(&table(
            "note",
            "id Int32, body Nullable(String), updated_at Nullable(Int32), mine String default 'x'",
        ))
        .await;
    assert_mentions(&historian.copy(&[]).await, "0 changes copied, 1 rows dumped");
    db.run(
        "insert into other values (1); insert into note values (2, 'new'); update note set private = 'p'; update note set updated_at = 1 where id = 2;
         update note set body = 'b', updated_at = 2 where id = 2; update note set id = 3 where id = 1; delete from note where id = 2",
    )
    .await;
    let lsn = db.lsn().await;
    db.run("truncate note; insert into note values (4)").await;
    assert_mentions(&historian.copy(&[]).await, "7 changes copied");
    assert_eq!(
        historian
            .store
            .history(
                "note",
                &format!("id, body, updated_at, mine, {NUMBER}, changelog_updated_columns")
            )
            .await,
        json!([
            ["dump", 1, "old", null, "x", 1, []],
            ["insert", 2, "new", null, "x", 2, []],
            ["update", 2, "b", 2, "x", 6, ["body"]],
            ["delete", 1, "old", null, "x", 7, []],
            ["update", 3, "old", null, "x", 7, ["id"]],
            ["delete", 2, "b", 2, "x", 8, []],
            ["truncate", 0, null, null, "x", 1, []],
            ["insert", 4, null, null, "x", 2, []]
        ])
    );
    assert_eq!(historian.store.latest("note", "id").await, json!([4]));
    let places = format!(
        "select changelog_gtid_server_id, changelog_gtid_transaction_id > {lsn}, now() - toDateTime(changelog_event_created_at) between -1 and 600 from $db.note where id = 4"
    );
    assert_eq!(
        historian.store.query(&places).await,
        json!([[db.value("select history from pgwake.installation").await, 1, 1]])
    );
    assert_mentions(
        &historian.copy(&["--rewind", "--force-dump"]).await,
        "0 changes copied, 0 rows dumped, 7 stored already",
    );
}

#[tokio::test]
async fn a_table_added_later_gets_its_history_and_dump_and_migrations_are_no_gap() {
    let (db, _wake, historian) = of_postgres(
        &format!("{NOTE}; create table later (id int primary key); insert into later values (1)"),
        &[],
    )
    .await;
    historian.create("note").await;
    historian.copy(&[]).await;
    db.run("insert into note values (1, 'a'); insert into later values (2)").await;
    db.run("insert into note values (2, 'b'); alter table note add size int; insert into note values (3, 'c', 3)").await;
    db.run("update note set size = 1 where id = 1; alter table note drop body; insert into note values (4, 4)").await;
    historian.store.run("alter table $db.note add column size Nullable(Int32)").await;
    historian.copy(&[]).await;
    assert_eq!(
        historian.store.history("note", "id, body, size").await,
        json!([
            ["insert", 1, "a", null],
            ["insert", 2, "b", null],
            ["insert", 3, "c", 3],
            ["update", 1, "a", 1],
            ["insert", 4, null, 4]
        ])
    );

    let follower = historian.spawn(&[]);
    historian.create("later").await;
    historian.until("count() = 2 from $db.later").await;
    // ClickHouse's table is there before the source's.
    historian.store.run(&table("`sales.Order`", "id Int32")).await;
    db.run(r#"create schema sales; create table sales."Order" (id int primary key); insert into sales."Order" values (1); grant usage on schema sales to member"#).await;
    db.run(r#"select pgwake.enable('sales."Order"')"#).await;
    db.run(r#"insert into sales."Order" values (2)"#).await;
    historian.until("count() = 2 from $db.`sales.Order`").await;
    historian.stop(follower).await;
    assert_eq!(
        historian
            .store
            .query(&format!("select changelog_action, id, {NUMBER} from $db.later order by id"))
            .await,
        json!([["dump", 1, 1], ["insert", 2, 2]])
    );

    historian.store.run("drop table $db.later sync").await;
    historian.create("later").await;
    assert_mentions(&historian.copy(&[]).await, "1 changes copied, 1 rows dumped");
}

#[tokio::test]
async fn a_gap_stops_it_until_it_is_accepted_and_a_dump_makes_up_for_it() {
    let (db, mut wake, historian) =
        of_postgres(&format!("{NOTE}; insert into note select generate_series(1, 3)"), &[]).await;
    historian.create("note").await;
    historian.copy(&[]).await;
    wake.stop().await;
    db.until("select not active from pg_replication_slots").await;
    db.run("delete from note where id = 1; update note set body = 'new' where id = 2; insert into note values (4); select pg_drop_replication_slot('pgwake')").await;
    wake.start().await;
    db.run("insert into note values (5)").await;
    for flags in [&[][..], &["--rewind"], &["--force-dump"]] {
        assert_mentions(&historian.fails(flags).await, "--accept-gap");
    }
    assert_mentions(&historian.copy(&["--accept-gap"]).await, "1 changes copied, 3 rows dumped");
    assert_eq!(
        historian.store.latest("note", "id, body").await,
        json!([[2, "new"], [3, null], [4, null], [5, null]])
    );
    assert_mentions(&historian.copy(&[]).await, "0 changes copied");
}

#[tokio::test]
async fn it_starts_from_a_given_position_without_a_dump() {
    let (db, _wake, historian) =
        of_postgres(&format!("{NOTE}; insert into note values (1)"), &[]).await;
    historian.create("note").await;
    db.run("insert into note values (2)").await;
    let lsn = db.value("pg_current_wal_lsn()").await;
    db.run("insert into note values (3)").await;
    assert_mentions(&historian.fails(&["--start-from", "soon"]).await, "an LSN is");
    assert_mentions(&historian.fails(&["--force-dump", "nope"]).await, "\"nope\"");
    historian.copy(&["--start-from", lsn.as_str().unwrap()]).await;
    assert_eq!(historian.store.history("note", "id").await, json!([["insert", 3]]));
    let state = historian.store.everything().await;
    assert_mentions(&historian.fails(&["--start-from", "FF/0"]).await, "lies ahead");
    assert_eq!(historian.store.everything().await, state);
    assert_mentions(
        &historian.copy(&["--start-from", "now", "--force-dump", "note"]).await,
        "2 rows dumped",
    );
    assert_eq!(historian.store.latest("note", "id").await, json!([1, 2, 3]));
}

#[tokio::test]
async fn a_renamed_column_is_pointed_out_and_a_renamed_key_stops_it() {
    let (db, _wake, historian) =
        of_postgres(&format!("{NOTE}; insert into note values (1, 'a')"), &[]).await;
    historian.create("note").await;
    let follower = historian.spawn(&[]);
    db.run("insert into note values (0)").await;
    eventually("it to follow", async || historian.printed().contains("following")).await;
    db.run("delete from note where id = 0").await;
    historian.until("count() = 3 from $db.note").await;
    db.run("alter table note rename body to title").await;
    db.run("update note set title = 'b'; insert into note values (2, 'c')").await;
    eventually("a warning", async || historian.printed().contains("no column \"note.body\"")).await;
    historian.until("count() = 4 from $db.note").await;
    historian.stop(follower).await;
    historian.store.run("alter table $db.note add column title Nullable(String)").await;
    assert_mentions(&historian.copy(&["--rewind"]).await, "no column \"note.body\"");
    assert_eq!(historian.store.latest("note", "title").await, json!(["b", "c"]));

    db.run("alter table note rename id to number").await;
    db.run("delete from note where number = 1").await;
    assert_mentions(&historian.fails(&[]).await, "without column \"note.id\"");
    historian.store.run("alter table $db.note add column number Int32; alter table $db.note modify column id default number").await;
    historian.copy(&[]).await;
    assert_eq!(historian.store.latest("note", "id").await, json!([2]));
}

#[tokio::test]
async fn a_wide_table_whose_key_is_not_copied_is_dumped_once() {
    let columns = |kind: &str| {
        String::from_iter((0..400).map(|n| format!(", a_column_with_a_long_name_{n} {kind}")))
    };
    let schema = format!(
        "create table wide (key serial primary key, id int{}); insert into wide (id) values (1), (1), (1)",
        columns("int")
    );
    let (db, _wake, historian) = of_postgres(&schema, &[]).await;
    db.run("delete from wide where key < 3").await;
    historian.store.run(&table("wide", &format!("id Int32{}", columns("Nullable(Int32)")))).await;
    assert_mentions(&historian.copy(&[]).await, "2 changes copied, 1 rows dumped");
    assert_mentions(&historian.copy(&["--force-dump"]).await, "0 rows dumped");
}
