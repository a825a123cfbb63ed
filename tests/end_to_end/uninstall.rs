//! `pgwake uninstall` takes away what pgwake added, and nothing else.

use crate::support::*;

fn dump(db: &Postgres) -> String {
    dump_of(db, &db.url())
}

fn dump_of(db: &Postgres, url: &str) -> String {
    db.tool(pg_bin().join("pg_dump"), &format!("-f dump.sql {url}"));
    let dump = std::fs::read_to_string(db.home().join("dump.sql")).unwrap();
    // Those lines hold a random key.
    Vec::from_iter(dump.lines().filter(|line| !line.contains("restrict "))).join("\n")
}

async fn slots(db: &Postgres) -> Value {
    db.value("array(select slot_name from pg_replication_slots order by 1)").await
}

async fn identity(db: &Postgres, table: &str) -> Value {
    db.value(&format!("select relreplident from pg_class where oid = '{table}'::regclass")).await
}

#[tokio::test]
async fn a_dump_afterwards_is_the_same_as_before_init() {
    let (db, mut wake) = owned_by_app(&format!(
        r#"{NOTE}; insert into note values (1, 'mine'); grant select (id) on note to web;
           create table whole (id int primary key); alter table whole replica identity full;
           create table bare (id int primary key); alter table bare replica identity nothing;
           create schema "Odd; 'one'";
           create table "Odd; 'one'"."By ""code""" (id int primary key, code text not null constraint "A key" unique);
           alter table "Odd; 'one'"."By ""code""" replica identity using index "A key";
           create table adopted (id int primary key, "curTxnId" text, "prvTxnId" text);
           insert into adopted values (1, 'my own', 'values');
           grant select (id) on adopted to web; grant select (id, "curTxnId") on adopted to member;
           create table half (id int primary key, "curTxnId" uuid);
           create table retired (id int primary key);
           create table event (id int primary key) partition by range (id);
           create table event_1 partition of event for values from (0) to (10);
           create table event_2 partition of event for values from (10) to (20);
           alter table event_2 replica identity full"#
    ))
    .await;
    db.migrate("create table heir (extra text) inherits (note)").await;
    let before = dump(&db);
    db.migrate("drop table heir").await;
    wake.succeeds(&["init"]).await;
    assert_mentions(&wake.succeeds(&["enable", "--all", "--writable"]).await, "8 enabled");
    wake.succeeds(&["enable", "--all", "--writable"]).await;
    wake.succeeds(&["disable", "retired"]).await;
    db.migrate("create table heir (extra text) inherits (note)").await;
    wake.start().await;

    let installed = dump(&db);
    assert_mentions(&wake.fails(&["uninstall"]).await, "the slot \"pgwake\" is in use");
    assert_eq!(dump(&db), installed);
    wake.stop().await;

    // The record of what was added must outlast a restore.
    db.run("create database copy owner app").await;
    let copy = format!("{}?dbname=copy", db.url());
    db.tool(pg_bin().join("psql"), &format!("-v ON_ERROR_STOP=1 -f dump.sql {copy}"));
    Sidecar::new(&copy).succeeds(&["uninstall"]).await;
    assert_eq!(dump_of(&db, &copy), before);

    let printed = wake.succeeds(&["uninstall"]).await;
    assert_mentions(&printed, r#"kept "curTxnId" and "prvTxnId" of public.adopted"#);
    assert_eq!(dump(&db), before);
    assert_eq!(slots(&db).await, json!([]));
    assert_mentions(&wake.succeeds(&["uninstall"]).await, "Nothing");

    db.run("grant all on note to web; drop table heir").await;
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "note", "--writable"]).await;
    wake.start().await;
    wake.subscriber().await.accepted(&[insert("note", json!({"id": 2}))]).await;
}

#[tokio::test]
async fn it_goes_by_what_happened_since_enable() {
    let (db, mut wake) = writable(
        r#"create table event (id int primary key) partition by range (id);
           create table remade (id int primary key); create table gone (id int primary key);
           create table rebuilt (id int primary key, code int not null); create unique index code on rebuilt (code);
           alter table rebuilt replica identity using index code;
           create table shared (id int primary key); create table filtered (id int primary key, n int);
           create table keyless (id int primary key); create table later (id int primary key);
           create table narrowed (id int primary key, n int);
           create table renamed (id int primary key, code int not null constraint old_name unique);
           alter table renamed replica identity using index old_name;
           create publication older for table shared, keyless, filtered"#,
    )
    .await;
    db.run("create table event_1 partition of event for values from (0) to (10)").await;
    db.until("select relreplident = 'f' from pg_class where relname = 'event_1'").await;
    wake.stop().await;
    db.run("reindex index concurrently code").await;
    db.run(
        r#"drop table gone; alter table keyless drop constraint keyless_pkey;
           alter publication older set table shared, keyless, filtered where (n > 0);
           create publication newer for table later, narrowed (id); alter index old_name rename to new_name;
           create table alike (like later including all); create statistics mine on (id + 1) from alike;
           alter table remade drop "curTxnId" cascade, add "curTxnId" uuid; select pgwake.enable('remade', true)"#,
    )
    .await;

    let printed = wake.succeeds(&["uninstall"]).await;
    assert_mentions(
        &printed,
        "kept REPLICA IDENTITY FULL on public.later, for the publication newer",
    );
    for (table, expected) in [
        ("event_1", "d"),
        ("rebuilt", "i"),
        ("shared", "d"),
        ("filtered", "f"),
        ("keyless", "f"),
        ("later", "f"),
        ("narrowed", "d"),
        ("renamed", "i"),
    ] {
        assert_eq!(identity(&db, table).await, expected, "{table}");
        db.run(&format!("update {table} set id = id")).await;
    }
    db.run(r#"select "curTxnId" from remade"#).await;
    assert_eq!(db.value("array(select stxname from pg_statistic_ext)").await, json!(["mine"]));
}

#[tokio::test]
async fn whatever_stands_in_the_way_is_named_and_nothing_changes() {
    let (db, wake) = owned_by_app(NOTE).await;
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "note", "--writable"]).await;
    db.migrate("create table heir () inherits (note)").await;
    db.run("select pg_create_logical_replication_slot('pgwake', 'pgoutput')").await;
    let refuses = async |cause: &str| {
        let before = dump(&db);
        assert_mentions(&wake.fails(&["uninstall"]).await, cause);
        assert_eq!((dump(&db), slots(&db).await), (before, json!(["pgwake"])));
    };
    for (make, cause, undo) in [
        (
            "create view everything as table note",
            "view public.everything depends on column curTxnId of table public.note",
            "drop view everything",
        ),
        (r#"create index recent on heir ("prvTxnId")"#, "index public.recent", "drop index recent"),
        ("create view listed as table pgwake.enabled", "view public.listed", "drop view listed"),
        (
            "create trigger mine before insert on heir for each row execute function pgwake.stamp()",
            "trigger mine on table public.heir",
            "drop trigger mine on heir",
        ),
        // It has the name of one of the functions.
        ("create table pgwake.members ()", "table pgwake.members", "drop table pgwake.members"),
        ("alter table note owner to postgres", "as its owner", "alter table note owner to app"),
        ("alter role app noreplication", "REPLICATION", "alter role app replication"),
    ] {
        db.run(make).await;
        refuses(cause).await;
        db.run(undo).await;
    }
    let reader = db.session().await;
    reader.run("begin; table note").await.unwrap();
    refuses("held up by another transaction").await;
    reader.run("rollback").await.unwrap();
    wake.succeeds(&["uninstall"]).await;
}

#[tokio::test]
async fn the_slots_of_other_instances_go_and_those_of_other_tools_stay() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut second = Sidecar::new(&db.url());
    second.flags.extend(["--slot", "europe"]);
    second.start().await;
    db.run("select pg_create_logical_replication_slot('pgwake_lookalike', 'pgoutput')").await;
    db.run("select pg_create_physical_replication_slot('standby')").await;
    wake.stop().await;
    assert_mentions(&wake.fails(&["uninstall"]).await, "the slot \"europe\" is in use");
    second.stop().await;

    assert_mentions(&wake.succeeds(&["uninstall"]).await, "kept the slot \"pgwake_lookalike\"");
    wake.succeeds(&["uninstall", "--slot", "standby"]).await;
    assert_eq!(slots(&db).await, json!(["pgwake_lookalike", "standby"]));
}

#[tokio::test]
async fn it_finishes_what_was_begun_by_hand() {
    let (db, mut wake) = writable(NOTE).await;
    wake.stop().await;
    db.run("drop schema pgwake cascade; create schema pgwake; create table pgwake.writes ()").await;
    assert_mentions(&wake.succeeds(&["uninstall"]).await, "no record of adding");
    assert_eq!(slots(&db).await, json!([]));
    assert_eq!(db.value("select count(*) from pg_publication").await, 0);

    db.run("drop table pgwake.writes; drop schema pgwake").await;
    wake.succeeds(&["init"]).await;
    db.run("drop publication pgwake; drop table pgwake.enabled, pgwake.slots").await;
    assert_mentions(&wake.succeeds(&["uninstall"]).await, "dropped the schema");
}

#[tokio::test]
async fn enable_spares_a_table_whose_other_publication_rules_out_a_full_identity() {
    let (db, wake) =
        owned_by_app(&format!("{NOTE}; create publication ids for table note (id)")).await;
    wake.succeeds(&["init"]).await;
    assert_mentions(&wake.fails(&["enable", "note", "--writable"]).await, "publication ids");
    assert_mentions(&wake.succeeds(&["enable", "note"]).await, "queried");
    db.run("update note set body = 'still works'; alter table note replica identity full").await;
    assert!(db.session().await.run("update note set body = 'the reason'").await.is_err());
}
