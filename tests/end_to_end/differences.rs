//! What a client can ask for so that it is sent only what changed.

use crate::support::*;

const DOC: &str = "create table doc (id int primary key, done bool, note text, body text);
    insert into doc select g, false, 'a', (select string_agg(md5(n::text), '') from generate_series(1, 1600) n)
    from generate_series(1, 3) g";

#[tokio::test]
async fn a_patch_has_only_the_shown_columns_that_changed() {
    let (db, wake) = read_only(DOC).await;
    let subsets = json!([{"table": "doc"}, {"id": "open", "table": "doc", "columns": ["note"], "where": "not done"}]);
    let mut patched =
        wake.visitor().await.subscribed(json!({"subsets": subsets, "patches": true})).await;
    let mut plain = wake.subscriber().await;
    db.run("update doc set id = 9, body = 'short' where id = 2; update doc set done = true, note = null where id = 1").await;
    assert_eq!(
        patched.until("TXN").await["changes"],
        json!([
            {"type": "UPDATE", "table": "doc", "key": {"id": 2}, "set": {"id": 9, "body": "short"}},
            {"type": "UPDATE", "table": "doc", "subset": "open", "key": {"id": 2}, "set": {"id": 9}},
            {"type": "UPDATE", "table": "doc", "key": {"id": 1}, "set": {"done": true, "note": null}},
            {"type": "DELETE", "table": "doc", "subset": "open", "key": {"id": 1}},
        ])
    );
    plain.converge(&db, "doc").await;
    patched.converge(&db, "doc").await;
}

#[tokio::test]
async fn the_log_has_a_long_value_once_and_filters_still_read_it() {
    let (db, mut wake) = read_only(DOC).await;
    let subsets = json!([{"table": "doc", "where": "body like 'c4ca%' and note <> 'gone'"}]);
    let mut replica = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;

    for n in 0..20 {
        db.run(&format!("update doc set note = '{n}' where id = 1")).await;
    }
    db.run("update doc set note = 'gone' where id = 2").await;
    let witness = wake.subscriber().await;
    wake.stop().await;
    wake.start().await;
    let copies = wake.metric("log_bytes").await.unwrap() / 51_200.0;
    assert!((21.0..25.0).contains(&copies), "{copies}");

    replica.resume().await;
    let expected = witness.rows("doc").into_iter().filter(|row| row["id"] != 2).collect();
    replica.converge_on("doc", expected).await;
    assert_eq!(replica.resets(), ["new"]);
}

#[tokio::test]
async fn new_columns_are_filled_in_only_where_their_values_are_certain() {
    let (db, wake) = read_only(
        "create type mood as enum ('calm', 'wild'); create domain positive as int check (value > 0);
         create table t (id int primary key, a int default 1); insert into t values (1), (2);
         create table p (id int primary key, a int) partition by range (id);
         create table p1 partition of p for values from (0) to (2);
         create table p2 partition of p for values from (2) to (1000); insert into p values (1), (2)",
    )
    .await;
    let mut replica =
        wake.visitor().await.subscribed(json!({"alter": true, "patches": true})).await;
    let migrations = [
        ("alter table $ add b int", true),
        ("alter table $ add c text not null default 'it''s', add d numeric(5,2) default 1", true),
        ("alter table $ add e timestamptz default now(), add f text[] default '{a,NULL}'", true),
        ("alter table $ add g int default 5; alter table $ alter g set default 6", true),
        (
            "alter table $ add h jsonb default '{\"k\": 1.50}'; update $ set h = null where id = 1",
            true,
        ),
        ("alter table $ add i mood default 'wild'", true),
        ("alter table $ alter a set default 2", true),
        ("alter table $ add j float8 default random()", false),
        ("alter table $ add k positive default 3", false),
        ("alter table $ add l int default 1; alter table $ alter l type int using l + id", false),
        (
            "alter table $ add m int default 1; update $ set m = 3; alter table $ drop m, add m int default 2",
            false,
        ),
        (
            "insert into $ (id) values (7); alter table $ add n int default 1; update $ set a = 4",
            false,
        ),
        ("alter table $ rename b to z", false),
    ];
    for (migration, keeps_rows) in migrations {
        for table in ["t", "p"] {
            let (sql, resets) = (migration.replace('$', table), replica.resets().len());
            db.run(&sql).await;
            replica.until("ALTER RESET").await;
            let truth = wake.subscriber().await.rows(table);
            replica.converge_on(table, truth).await;
            assert!(!keeps_rows || replica.resets().len() == resets, "{sql}");
        }
    }

    let renamed = "alter table t add o mood; update t set o = 'calm'; alter type mood rename value 'calm' to 'still'";
    db.run(renamed).await;
    replica.converge_on("t", wake.subscriber().await.rows("t")).await;
}

#[tokio::test]
async fn subsets_are_added_and_removed_one_at_a_time_within_the_limit() {
    let (db, wake) = unprivileged(NOTE, &["--max-subsets", "2"]).await;
    let note = |id: &str| json!({"id": id, "table": "note"});
    let mut replica = wake.visitor().await.subscribed(json!({"add": [note("a")]})).await;
    replica.subscribe(json!({"add": [note("a"), note("b"), note("c")]})).await;
    let named = |replica: &Replica| {
        Vec::from_iter(
            replica.all("READY").pop().unwrap()["handles"].as_object().unwrap().keys().cloned(),
        )
    };
    assert_eq!(
        (named(&replica), replica.errors()),
        (vec!["b".to_owned()], json!({"c": "too_large"}))
    );

    replica.subscribe(json!({"add": [note("c")], "remove": ["a", "never there"]})).await;
    assert_eq!(named(&replica), ["c"]);
    replica.subscribe(json!({"add": [note("c")], "remove": ["c"]})).await;
    assert_eq!(named(&replica), ["c"]);
    db.run("insert into note values (1, 'x')").await;
    let changes = replica.until("TXN").await["changes"].clone();
    let subsets = changes.as_array().unwrap().iter().map(|change| &change["subset"]);
    assert_eq!(Vec::from_iter(subsets), ["b", "c"]);

    replica.send("SUBSCRIBE", json!({"subsets": [], "remove": []})).await;
    assert_eq!(replica.farewell().await["code"], "invalid");
}

#[tokio::test]
async fn a_description_has_the_where_and_nothing_of_the_policies() {
    let (_db, wake) = read_only(
        "create table t (id int primary key, secret text, name text); alter table t enable row level security;
         create policy own on t using (secret = 'hidden')",
    )
    .await;
    let subsets = json!([{"table": "t", "where": "id > $1 and name like 'a%'", "params": [7]}, {"id": "all", "table": "t"}]);
    let replica =
        wake.visitor().await.subscribed(json!({"subsets": subsets, "conditions": true})).await;
    let parts = json!([{"op": "greater", "column": "id", "kind": "number", "value": "7"}, {"op": "unknown"}]);
    assert_eq!(replica.all("READY")[0]["conditions"], json!({"t": {"op": "and", "of": parts}}));
}

#[tokio::test]
async fn a_fill_tells_nothing_of_hidden_rows_and_does_not_undo_later_changes() {
    let (db, wake) = read_only(
        "create table t (id int primary key); insert into t values (1);
         create table hidden (id int primary key); insert into hidden values (1);
         alter table hidden enable row level security; create policy other on hidden using (id > 1)",
    )
    .await;
    let mut replica = wake.visitor().await.subscribed(json!({"alter": true})).await;
    let old_handles = replica.handles.clone();
    db.run("alter table hidden add key text default 'secret'; alter table hidden alter key drop default").await;
    replica.until("ALTER RESET").await;
    assert!(!replica.heard("secret"));

    db.run("alter table t add c int default 5; update t set c = 9").await;
    replica.converge(&db, "t").await;
    replica.resume_with(json!({"handles": old_handles})).await;
    assert_eq!(replica.rows("t"), [json!({"id": 1, "c": 9})]);
}
