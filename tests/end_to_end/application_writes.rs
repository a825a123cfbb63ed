//! Writes beside an application's own migrations, triggers and constraints.

use crate::support::*;
use crate::writes::by_columns;
use tokio::io::{AsyncBufReadExt, BufReader};

fn note(id: i32) -> Value {
    json!({"id": new_id(), "changes": [insert("note", json!({"id": id}))]})
}

/// Returns the message with which it is turned away.
async fn postponed(wake: &Sidecar, write: &Value) -> String {
    let mut client = wake.visitor().await;
    client.send("TXN", write.clone()).await;
    let answer = client.until("TXN_ACCEPTED TXN_REJECTED ERROR").await;
    assert_eq!(answer["code"], "unavailable", "{answer}");
    answer["message"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_write_outlasts_each_passing_state_of_a_migration() {
    let (db, wake) = writable(&format!("{NOTE}; insert into note values (0)")).await;
    let earlier = note(100);
    let accepted = wake.visitor().await.write_as(earlier.clone()).await;
    let states = [
        ("disable trigger all", "alter table note enable trigger all", "zz_pgwake_stamp"),
        ("drop constraint note_pkey", "alter table note add primary key (id)", "primary key"),
        (r#"drop "curTxnId" cascade"#, "select pgwake.enable('note', true)", "version columns"),
    ];
    for (id, (begin, end, cause)) in (1..).zip(states) {
        let write = note(id);
        db.run(&format!("alter table note {begin}")).await;
        assert_mentions(&postponed(&wake, &write).await, cause);
        assert_eq!(wake.visitor().await.write_as(earlier.clone()).await["xid"], accepted["xid"]);
        db.run(end).await;
        assert_eq!(wake.visitor().await.write_as(write).await["type"], "TXN_ACCEPTED");
    }

    // Only Postgres's error tells of this one.
    db.run("create publication other for table note (id)").await;
    let row = db.rows("note").await.remove(0);
    let write = json!({"id": new_id(), "changes": [update("note", &row, json!({"body": "b"}))]});
    assert_mentions(&postponed(&wake, &write).await, "cannot update");
    db.run("drop publication other").await;
    assert_eq!(wake.visitor().await.write_as(write).await["type"], "TXN_ACCEPTED");
}

#[tokio::test]
async fn a_row_without_a_partition_waits_only_if_one_was_just_detached() {
    let attach = "alter table note attach partition part for values in (1)";
    let (db, wake) = writable(&format!(
        "{NOTE} partition by list (id); create table part (like note); {attach}"
    ))
    .await;
    assert_eq!(wake.visitor().await.write_as(note(2)).await["code"], "constraint");
    let write = note(1);
    db.run("alter table note detach partition part").await;
    assert_mentions(&postponed(&wake, &write).await, "no partition");
    db.run(attach).await;
    assert_eq!(wake.visitor().await.write_as(write).await["type"], "TXN_ACCEPTED");
}

#[tokio::test]
async fn a_lasting_state_rejects_a_write_only_once_others_wait_behind_it() {
    let schema = format!("{NOTE}; create table other (id int primary key)");
    let (db, wake) = unprivileged(&schema, &["--migration-timeout", "100ms"]).await;
    db.run("alter table note drop constraint note_pkey").await;
    let (stuck, alone) = (note(1), note(2));
    let behind = json!({"id": new_id(), "changes": [insert("other", json!({"id": 1}))]});
    eventually("the write to give way", async || {
        let mut client = wake.visitor().await;
        client.send("TXN", stuck.clone()).await;
        client.send("TXN", behind.clone()).await;
        client.until("TXN_ACCEPTED ERROR").await["id"] == behind["id"]
    })
    .await;
    postponed(&wake, &alone).await;

    db.run("alter table note add primary key (id)").await;
    let mut client = wake.visitor().await;
    let rejected = client.write_as(stuck).await;
    assert_eq!(rejected["code"], "unsupported");
    assert_mentions(rejected["message"].as_str().unwrap(), "no primary key");
    assert_eq!(client.write_as(alone).await["type"], "TXN_ACCEPTED");
}

#[tokio::test]
async fn values_from_before_a_backfill_are_stale_under_the_same_version() {
    let (db, wake) = writable(
        "create table item (id int primary key, price numeric, name text, sold int);
         insert into item values (1, 5.5, 'old', 0)",
    )
    .await;
    let mut client = wake.visitor().await;
    client.accepted(&[insert("item", json!({"id": 2, "price": 5.5, "sold": 0}))]).await;
    for backfill in [
        "alter table item alter price type int using price * 100",
        "alter table item alter price type int using price * 100",
        "alter table item alter sold type boolean using sold > 0",
        "alter table item disable trigger user; update item set price = 1;
         alter table item enable always trigger zz_pgwake_stamp",
    ] {
        let before = wake.subscriber().await.rows("item");
        db.run(backfill).await;
        let after = wake.subscriber().await.rows("item");
        for (row, current) in before.iter().zip(&after) {
            for stale in [
                update("item", row, json!({"price": 6})),
                update("item", row, json!({"name": "new"})),
                delete("item", row),
            ] {
                let answer = client.write(&[stale]).await;
                assert_eq!((&answer["code"], &answer["current"]), (&json!("conflict"), current));
            }
        }
    }
    let rows = db.rows("item").await;
    client
        .accepted(&[update("item", &rows[0], json!({"price": 6})), delete("item", &rows[1])])
        .await;
}

#[tokio::test]
async fn prior_values_that_a_client_could_only_guess_are_no_conflict() {
    let (db, wake) = unprivileged(
        r#"create table list (id int primary key); insert into list values (1);
           create table item (id int primary key, name text, price numeric(6, 2), made timestamptz default now(),
                              doc jsonb, list int references list on update cascade, secret text default 's');
           create function tidy() returns trigger language plpgsql as
               $$ begin new.name := upper(new.name); return new; end $$;
           create trigger tidy before insert or update on item for each row execute function tidy();
           insert into item (id, doc, list) values (1, '[12345678901234567890123]', 1);
           revoke select on item from web; grant select (id, name, price, made, doc, list) on item to web"#,
        &[],
    )
    .await;
    let mut client = wake.subscriber().await;
    let (list, rounded) = (client.rows("list").remove(0), client.rows("item").remove(0));
    let foreseen = merged(&rounded, json!({"list": 2, "secret": "a guess"}));
    let changes =
        [update("list", &list, json!({"id": 2})), update("item", &foreseen, json!({"name": "a"}))];
    client.accepted(&changes).await;

    let mut row = json!({"id": 2, "name": "a", "price": 1.005});
    let mut answer = client.accepted(&[insert("item", row.clone())]).await;
    for guess in ["2020-01-01T00:00:00Z", "soon"] {
        row = merged(&row, json!({"made": guess, "curTxnId": answer["id"]}));
        answer = client.accepted(&[update("item", &row, json!({"name": guess}))]).await;
    }
    client.accepted(&[delete("item", &merged(&row, json!({"curTxnId": answer["id"]})))]).await;
    assert_eq!(db.value("select array_agg(name) from item").await, json!(["A"]));
}

#[tokio::test]
async fn a_change_is_accepted_if_a_trigger_or_rule_writes_something_in_its_place() {
    let keep = |statement: &str, event: &str| {
        format!(
            "create function keep() returns trigger language plpgsql security definer as
                 $$ begin if pg_trigger_depth() > 1 then return new; end if; {statement}; return null; end $$;
             create trigger keep before {event} on doc for each row execute function keep()"
        )
    };
    let rule = |statement: &str, event: &str| {
        format!("create rule keep as on {event} to doc do instead {statement}")
    };
    let (soften, draft) =
        ("update doc set removed = true where id = old.id", "insert into draft values (new.id)");
    let hide =
        "alter table doc enable row level security; create policy shown on doc using (not removed)";
    let (db, wake) = writable(
        "create table doc (id int primary key, removed boolean default false); create table draft (id int primary key)",
    )
    .await;
    let (row, other) = (json!({"id": 1, "curTxnId": null}), json!({"id": 2, "curTxnId": null}));
    let (removal, edit) = (delete("doc", &row), update("doc", &row, json!({"removed": true})));
    let (addition, stale) = (
        insert("doc", json!({"id": 3})),
        delete("doc", &merged(&row, json!({"curTxnId": new_id()}))),
    );
    let both = vec![removal.clone(), delete("doc", &other)];
    for (setup, changes, code, effects) in [
        (keep(soften, "delete"), both.clone(), None, 2),
        (rule(soften, "delete"), both.clone(), None, 2),
        (format!("{hide}; {}", keep(soften, "delete")), both, None, 2),
        (keep(draft, "update"), vec![edit.clone()], None, 1),
        (rule(draft, "update"), vec![edit], None, 1),
        (keep(draft, "insert"), vec![addition.clone()], None, 1),
        (rule(draft, "insert"), vec![addition], None, 1),
        (rule(soften, "delete"), vec![stale], Some("conflict"), 0),
        (rule("nothing", "delete"), vec![removal.clone()], Some("constraint"), 0),
        (keep("null", "delete"), vec![removal], Some("constraint"), 0),
    ] {
        db.run(&format!(
            "drop function if exists keep cascade; drop rule if exists keep on doc;
             drop policy if exists shown on doc; alter table doc disable row level security;
             truncate doc, draft; alter table doc disable trigger user; insert into doc values (1), (2);
             alter table doc enable always trigger zz_pgwake_stamp; {setup}"
        ))
        .await;
        let answer = wake.subscriber().await.write(&changes).await;
        assert_eq!(answer["code"], json!(code), "{setup}: {answer}");
        let count = "select count(*) + (select count(*) from draft) from doc where removed";
        assert_eq!(db.value(count).await, effects, "{setup}");
    }
}

#[tokio::test]
async fn deferrable_constraints_are_checked_at_the_end_of_a_write() {
    let (db, wake) = writable(
        "create table card (id int primary key, place int unique deferrable, span int4range,
                            parent int references card deferrable, exclude using gist (span with &&) deferrable);
         insert into card values (1, 1, '[1,2)'), (2, 2, '[2,3)')",
    )
    .await;
    let mut client = wake.subscriber().await;
    let rows = client.rows("card");
    let new = |fields| insert("card", fields);
    client
        .accepted(&[
            update("card", &rows[0], json!({"place": 2, "span": "[2,3)", "parent": 3})),
            update("card", &rows[1], json!({"place": 1, "span": "[1,2)"})),
            new(json!({"id": 3})),
        ])
        .await;
    let answer = client.write(&[new(json!({"id": 4, "place": 1})), new(json!({"id": 5}))]).await;
    assert_eq!(answer["constraint"], "card_place_key");
    assert_eq!(
        db.value("select array_agg(place order by id) from card").await,
        json!([2, 1, null])
    );
}

#[tokio::test]
async fn a_key_of_an_extensions_type_needs_no_right_to_its_schema() {
    let (db, wake) = writable(
        r#"create schema "Ext.s"; create extension citext schema "Ext.s"; create extension ltree schema "Ext.s";
           create table tag (name "Ext.s".citext, path "Ext.s".ltree, n int, primary key (name, path));
           insert into tag values ('Red', 'a.b', 0), ('Red', 'a.c', 0)"#,
    )
    .await;
    let mut client = wake.subscriber().await;
    let rows = client.rows("tag");
    let respelled = merged(&rows[0], json!({"name": "RED"}));
    let answer = client
        .accepted(&[update("tag", &respelled, json!({"n": 1})), delete("tag", &rows[1])])
        .await;
    assert_eq!(answer["keys"][0]["name"], "Red");
    assert_eq!(db.value("select array_agg(n) from tag").await, json!([1]));
}

#[tokio::test]
async fn setting_the_same_value_is_no_conflict_and_a_conflict_names_its_column() {
    let (db, wake) = writable(
        "create table item (id int primary key, done boolean, docs jsonb[], title text); insert into item values (1, false)",
    )
    .await;
    let mut client = wake.subscriber().await;
    let row = client.rows("item").remove(0);
    db.run(r#"update item set done = true, docs = array['{"a": 1}'::jsonb], title = 'theirs'"#)
        .await;
    let same = json!({"done": true, "docs": [{"a": 1}]});
    client.accepted(&[by_columns(update("item", &row, same.clone()))]).await;
    let mine = by_columns(update("item", &row, merged(&same, json!({"title": "mine"}))));
    let answer = client.write(&[mine]).await;
    assert_eq!(answer["code"], "conflict");
    assert_mentions(answer["message"].as_str().unwrap(), "\"title\"");
}

#[tokio::test]
async fn a_sqlite_replica_sends_its_edit_again_but_is_not_held_up_for_ever() {
    let schema =
        format!("{NOTE}; create table other (id int primary key); insert into note values (1)");
    let (db, mut wake) = unprivileged(&schema, &[]).await;
    let device = Device::synced(wake.port).await;
    let (hinder, mend) = ("create publication other for table note (id)", "drop publication other");
    db.run(hinder).await;
    device.run("update note set body = 'kept'");
    let mut sync = device.spawn(&["--follow"]);
    let mut warnings = BufReader::new(sync.stderr.take().unwrap()).lines();
    while !warnings.next_line().await.unwrap().unwrap().contains("cannot be written") {}
    db.run(mend).await;
    db.until("(select body = 'kept' from note)").await;
    sync.kill().await.unwrap();
    device.sync().await;

    wake.stop().await;
    wake.flags.extend(["--migration-timeout", "100ms"]);
    wake.start().await;
    db.run(hinder).await;
    device.run("update note set body = 'given up'; insert into other (id) values (1)");
    assert_mentions(&device.sync().await, "1 sent");
    assert_eq!(device.query("select code from pgwake_conflicts"), [json!(["unsupported"])]);
}
