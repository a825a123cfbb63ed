//! Writes beside an application's own migrations, triggers and constraints.

use crate::support::*;
use crate::writes::by_columns;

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

    // Postgres's error tells of this one, until the server has stepped aside.
    db.run("create publication other for table note (id)").await;
    let row = db.rows("note").await.remove(0);
    let write = json!({"id": new_id(), "changes": [update("note", &row, json!({"body": "b"}))]});
    assert_mentions(&postponed(&wake, &write).await, "table \"note\"");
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

/// Sets columns of an item, with just these values in `prior`.
fn edit(id: i32, version: &Value, prior: Value, post: Value) -> Value {
    let prior = merged(&prior, json!({"id": id, "curTxnId": version}));
    let post = merged(&post, json!({"prvTxnId": version}));
    json!({"type": "UPDATE", "table": "item", "prior": prior, "post": post})
}

#[tokio::test]
async fn a_stale_value_is_a_conflict_behind_other_edits_of_its_row() {
    let (db, wake) = writable(
        "create table item (id int primary key, name text, price int); insert into item values (1, 'a', 5), (2, 'a', 5);
         alter table item alter price type int using price * 100",
    )
    .await;
    let mut client = wake.visitor().await;
    let rename = |id, version: &Value| edit(id, version, json!({}), json!({"name": "b"}));
    let reprice = |id, version: &Value, from: Value, to: i32| {
        edit(id, version, json!({"price": from}), json!({"price": to}))
    };
    let mut version = Value::Null;
    let stale = reprice(1, &version, json!(5), 6);
    assert_eq!(client.write(&[rename(1, &version), stale]).await["code"], "conflict");
    let both = [rename(1, &version), reprice(2, &version, json!(500), 501)];
    version = client.accepted(&both).await["id"].clone();
    for from in [json!(5), json!(5.5), json!(true)] {
        assert_eq!(client.write(&[reprice(1, &version, from, 6)]).await["code"], "conflict");
        version = client.accepted(&[rename(1, &version)]).await["id"].clone();
    }

    for (id, migration) in (3..).zip([
        "alter table item drop price, add price int default 500",
        "alter table item add cents int default 500; alter table item rename price to old;
         alter table item rename cents to price",
        "alter table item alter price type int using price * 100",
    ]) {
        let made = client.accepted(&[insert("item", json!({"id": id, "price": 5}))]).await;
        db.run(migration).await;
        let stale = reprice(id, &made["id"], json!(5), 6);
        assert_eq!(client.write(&[stale]).await["code"], "conflict", "{migration}");
        let renamed = client.accepted(&[rename(id, &made["id"])]).await;
        let stale = reprice(id, &renamed["id"], json!(5), 6);
        assert_eq!(client.write(&[stale]).await["code"], "conflict", "{migration}");
    }
}

#[tokio::test]
async fn a_guess_outlasts_other_edits_a_subtransaction_a_new_column_and_an_upgrade() {
    let (db, wake) = writable(
        "create table item (id int primary key, name text, price numeric(6, 2)); insert into item values (1);
         create function tidy() returns trigger language plpgsql as
             $$ begin update item set name = lower(name) where id = new.id; return null;
                exception when unique_violation then return null; end $$;
         create trigger tidy after insert on item for each row execute function tidy()",
    )
    .await;
    let mut client = wake.visitor().await;
    let first = [
        edit(1, &Value::Null, json!({}), json!({"price": 1.005})),
        insert("item", json!({"id": 2, "name": "ABC"})),
    ];
    let version = client.accepted(&first).await["id"].clone();
    db.run("alter table item add extra int").await;
    let second = [
        by_columns(edit(1, &version, json!({"name": null}), json!({"name": "a"}))),
        edit(2, &version, json!({"name": "ABC"}), json!({"name": "b"})),
    ];
    let mut version = client.accepted(&second).await["id"].clone();
    let reprice = |version: &Value| edit(1, version, json!({"price": 1.005}), json!({"price": 2}));
    version = client.accepted(&[reprice(&version)]).await["id"].clone();
    db.run(r#"update pgwake.writes set outcome = '{"accepted":{"keys":[]}}'"#).await;
    client.accepted(&[reprice(&version)]).await;
}

#[tokio::test]
async fn prior_values_that_javascript_cannot_hold_are_no_conflict() {
    let (db, wake) = writable(
        r#"create table item (id int primary key, doc jsonb, docs jsonb[], raw json, floats real[]);
           insert into item values (1, '{"a": 0.99999999999999999999}', '{0.99999999999999999999}', '["\u0000", 1]', '{-0,1}'),
                                   (2, '["12345678901234567890", 1]', null, null, '{-0.5}')"#,
    )
    .await;
    let mut client = wake.visitor().await;
    let sent = json!({"doc": {"a": 1}, "docs": [1], "raw": ["\0", 1], "floats": [0, 1]});
    client.accepted(&[edit(1, &Value::Null, sent, json!({}))]).await;
    for stale in [json!({"doc": ["12345678901234567890", 2]}), json!({"floats": [0.5]})] {
        let answer = client.write(&[edit(2, &Value::Null, stale, json!({}))]).await;
        assert_eq!(answer["code"], "conflict");
    }
    assert_eq!(db.value(r#"select count("curTxnId") from item"#).await, 1);
}

#[tokio::test]
async fn a_user_may_delete_the_row_that_their_policy_needs() {
    let (db, wake) = writable(
        "create table member (id text primary key, team int); insert into member values ('ann', 1), ('bob', 1);
         create function my_team() returns int language plpgsql stable security definer as
             $$ declare own int; begin select team into strict own from member where id = 'ann'; return own; end $$;
         alter table member enable row level security; create policy own on member using (team = my_team())",
    )
    .await;
    let leave = |id| delete("member", &json!({"id": id, "curTxnId": null}));
    wake.visitor().await.accepted(&[leave("bob"), leave("ann")]).await;
    assert_eq!(db.value("select count(*) from member").await, 0);
}

#[tokio::test]
async fn a_trigger_that_catches_every_error_still_waits_for_its_lock() {
    let (db, wake) = writable(&format!(
        "{NOTE}; create table counter (id int primary key, n int); insert into counter values (1, 0);
         create sequence attempts; grant all on attempts to public;
         create function bump() returns trigger language plpgsql as
             $$ begin perform nextval('attempts'); update counter set n = n + 1; return null;
                exception when others then return null; end $$;
         create trigger bump after insert on note for each row execute function bump()"
    ))
    .await;
    let (holder, mut client) = (db.session().await, wake.visitor().await);
    holder.run("begin; update counter set n = n + 1").await.unwrap();
    client.send("TXN", note(1)).await;
    db.until("(select last_value > 1 from attempts) or exists (select from note)").await;
    holder.run("commit").await.unwrap();
    assert_eq!(client.answer().await["type"], "TXN_ACCEPTED");
    assert_eq!(db.value("select n from counter").await, 2);
}

#[tokio::test]
async fn a_triggers_own_error_is_not_taken_for_a_migration() {
    let (db, wake) = writable(&format!(
        "{NOTE} partition by list (id); create table kept partition of note for values in (1, 2);
         create table gone partition of note for values in (3)"
    ))
    .await;
    wake.subscriber().await;
    db.run(
        "create table history (n int); create publication other for table history; drop table gone;
         create function refuse() returns trigger language plpgsql security definer as
             $$ begin if new.id = 1 then raise check_violation; end if; update history set n = 1; return new; end $$;
         create trigger refuse before insert on note for each row execute function refuse()",
    )
    .await;
    for id in [1, 2] {
        assert_eq!(wake.visitor().await.write_as(note(id)).await["code"], "constraint");
    }
}

#[tokio::test]
async fn a_soft_delete_needs_no_statistics() {
    let (db, wake) = writable(&format!(
        "{NOTE}; insert into note values (1), (2);
         create function soften() returns trigger language plpgsql as
             $$ begin update note set body = 'gone' where id = old.id and id = 1; return null; end $$;
         create trigger soften before delete on note for each row execute function soften();
         do $$ begin execute format('alter database %I set track_counts = off', current_database()); end $$"
    ))
    .await;
    let remove = |id| [delete("note", &json!({"id": id, "curTxnId": null}))];
    let mut client = wake.visitor().await;
    client.accepted(&remove(1)).await;
    assert_eq!(client.write(&remove(2)).await["code"], "constraint");
    assert_eq!(db.value("select body from note where id = 1").await, "gone");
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
    let audit =
        "create trigger audit after insert or update or delete on doc execute function audit()";
    let (db, wake) = writable(
        "create table doc (id int primary key, removed boolean default false); create table draft (id int primary key);
         create function audit() returns trigger language plpgsql security definer as
             $$ begin insert into journal.entry values (tg_op); return null; end $$;
         create schema journal; create table journal.entry (event text)",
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
        (rule(draft, "update"), vec![edit.clone()], None, 1),
        (keep(draft, "insert"), vec![addition.clone()], None, 1),
        (rule(draft, "insert"), vec![addition.clone()], None, 1),
        (format!("{audit}; {}", keep(soften, "delete")), vec![removal.clone()], None, 1),
        (format!("{audit}; {}", keep(draft, "insert")), vec![addition.clone()], None, 1),
        (
            format!("{audit}; {}", keep("null", "delete")),
            vec![removal.clone()],
            Some("constraint"),
            0,
        ),
        (format!("{audit}; {}", keep("null", "update")), vec![edit], Some("constraint"), 0),
        (format!("{audit}; {}", keep("null", "insert")), vec![addition], Some("constraint"), 0),
        (rule(soften, "delete"), vec![stale], Some("conflict"), 0),
        (rule("nothing", "delete"), vec![removal.clone()], Some("constraint"), 0),
        (keep("null", "delete"), vec![removal], Some("constraint"), 0),
    ] {
        db.run(&format!(
            "drop function if exists keep cascade; drop rule if exists keep on doc;
             drop trigger if exists audit on doc;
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
    db.run(
        "create function adopt() returns trigger language plpgsql as
             $$ begin insert into lane values (new.id); return null; end $$;
         create constraint trigger adopt after insert on card deferrable for each row execute function adopt();
         create table lane (id int primary key); grant all on lane to web; alter table card add lane int references lane",
    )
    .await;
    let needs_the_trigger = [new(json!({"id": 6})), new(json!({"id": 7, "lane": 6}))];
    client.accepted(&needs_the_trigger).await;
    let answer = client.write(&[new(json!({"id": 4, "place": 1})), new(json!({"id": 5}))]).await;
    assert_eq!(answer["constraint"], "card_place_key");
    assert_eq!(
        db.value("select array_agg(place order by id) from card").await,
        json!([2, 1, null, null, null])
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
    let (db, wake) = unprivileged(&schema, &["--migration-timeout", "100ms"]).await;
    let device = Device::synced(wake.port).await;
    let hinder = "alter table note disable trigger user";
    let mend = "alter table note enable always trigger zz_pgwake_stamp";
    db.run(hinder).await;
    device.run("update note set body = 'kept'; insert into other (id) values (1)");
    let mut sync = device.spawn(&["--follow"]);
    db.until("exists (select from other)").await;
    // Nothing waits behind the edit now, so it is sent again and again.
    let rejections = "select count(*) from pgwake.writes where outcome -> 'rejected' is not null";
    let before = db.value(rejections).await;
    sync.kill().await.unwrap();
    assert!(!device.spawn(&[]).wait().await.unwrap().success());
    assert_eq!(db.value(rejections).await, before);
    db.run(mend).await;
    device.sync().await;
    assert_eq!(db.value("select body from note").await, "kept");
    assert_eq!(device.query("select count(*) from pgwake_conflicts"), [json!([0])]);
}
