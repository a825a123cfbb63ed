//! Clients' transactions.

use crate::support::*;

const PERSON: &str = "create table person (id int primary key, name varchar(5) unique, visits int not null default 0 check (visits >= 0))";

async fn with_ann() -> (Postgres, Sidecar, Replica, Value) {
    let (db, wake) = writable(PERSON).await;
    let mut client = wake.subscriber().await;
    client.accepted(&[insert("person", json!({"id": 1, "name": "ann"}))]).await;
    let ann = client.rows("person").remove(0);
    (db, wake, client, ann)
}

pub fn by_columns(change: Value) -> Value {
    merged(&change, json!({"check": "columns"}))
}

#[tokio::test]
async fn a_write_is_answered_after_its_own_transaction_and_stamps_its_rows() {
    let (db, _wake, mut client, ann) = with_ann().await;
    let answer = client.accepted(&[update("person", &ann, json!({"id": 2}))]).await;
    let txn = client.all("TXN").pop().unwrap();
    assert!(["id", "xid", "lsn"].iter().all(|field| txn[field] == answer[field]));
    let moved =
        merged(&ann, json!({"id": 2, "curTxnId": answer["id"], "prvTxnId": ann["curTxnId"]}));
    assert_eq!(
        (db.rows("person").await, &answer["keys"]),
        (vec![moved.clone()], &json!([{"id": 2}]))
    );
    client.accepted(&[delete("person", &moved)]).await;
    assert_eq!(client.rows("person"), [] as [Value; 0]);
    client.accepted(&[]).await;
}

#[tokio::test]
async fn plain_sql_makes_older_versions_stale() {
    let (db, _wake, mut client, ann) = with_ann().await;
    db.run("update person set visits = 4; update person set visits = 5").await;
    let txn = client.until("TXN").await;
    let now =
        merged(&ann, json!({"visits": 5, "curTxnId": txn["id"], "prvTxnId": ann["curTxnId"]}));
    for stale in [
        update("person", &ann, json!({"name": "x"})),
        delete("person", &ann),
        insert("person", json!({"id": 1})),
    ] {
        let answer = client.write(&[stale]).await;
        assert_eq!((&answer["code"], &answer["current"]), (&json!("conflict"), &now));
    }
    let unchanging =
        json!({"id": txn["id"], "changes": [update("person", &now, json!({"visits": 6}))]});
    assert_eq!(client.write_as(unchanging).await["code"], "invalid");
    assert_eq!(db.rows("person").await, [now]);
}

#[tokio::test]
async fn one_bad_change_rejects_the_whole_write() {
    let (db, _wake, mut client, ann) = with_ann().await;
    let new = |fields| insert("person", merged(&json!({"id": 3}), fields));
    for (code, change) in [
        ("conflict", delete("person", &json!({"id": 9, "curTxnId": null}))),
        ("conflict", update("person", &json!({"id": 9, "curTxnId": null}), json!({"visits": 1}))),
        ("conflict", insert("person", json!({"id": 2}))),
        ("constraint", new(json!({"visits": -1}))),
        ("constraint", new(json!({"name": "ann"}))),
        ("invalid", new(json!({"name": "too long"}))),
        ("invalid", new(json!({"name": "\0"}))),
        ("invalid", new(json!({"name": {}}))),
        ("invalid", new(json!({"visits": 1.5}))),
        ("invalid", new(json!({"x\") values (1); drop table person; --": 1}))),
        ("invalid", json!({"type": "UPDATE", "table": "person", "post": {"id": 1, "visits": 9}})),
        (
            "invalid",
            json!({"type": "UPDATE", "table": "person", "prior": ann, "post": {"prvTxnId": new_id()}}),
        ),
        ("invalid", delete("person", &json!({"id": 1}))),
        ("invalid", json!({"type": "TRUNCATE", "table": "person"})),
        ("invalid", json!(7)),
        ("unsupported", merged(&new(json!({})), json!({"onlyIf": true}))),
    ] {
        let answer = client.write(&[insert("person", json!({"id": 2})), change.clone()]).await;
        assert_eq!(
            (&answer["code"], &answer["change"]),
            (&json!(code), &json!(1)),
            "{change}: {answer}"
        );
        assert_eq!(answer.get("current"), (code == "conflict").then_some(&Value::Null));
    }
    assert!(!client.heard("Key (name)"), "DETAIL was passed on");
    assert_eq!(
        client.write_as(json!({"id": new_id(), "changes": [], "dryRun": true})).await["code"],
        "unsupported"
    );
    assert_eq!(client.write(&vec![new(json!({})); 10_001]).await["code"], "too_large");
    assert_eq!(db.rows("person").await, [ann]);
    client
        .accepted(&(2..10_002).map(|id| insert("person", json!({"id": id}))).collect::<Vec<_>>())
        .await;
    assert_eq!(client.rows("person").len(), 10_001);
}

#[tokio::test]
async fn the_first_outcome_stands() {
    let (db, mut wake, mut client, ann) = with_ann().await;
    let accepted =
        json!({"id": new_id(), "changes": [update("person", &ann, json!({"visits": 1}))]});
    let rejected = json!({"id": new_id(), "changes": [insert("person", json!({"id": 1}))]});
    let mut other_tab = wake.visitor().await;
    let (first, twin) =
        tokio::join!(client.write_as(accepted.clone()), other_tab.write_as(accepted.clone()));
    assert!(first["xid"].is_u64() && first["xid"] == twin["xid"]);
    assert_eq!(client.write_as(rejected.clone()).await["code"], "conflict");
    db.run("delete from person").await;
    wake.kill().await;
    wake.start().await;

    let mut client = wake.subscriber().await;
    let again = client.write_as(accepted.clone()).await;
    assert_eq!((&again["xid"], &again["keys"]), (&first["xid"], &first["keys"]));
    assert_eq!(client.write_as(rejected.clone()).await["code"], "conflict");
    assert_eq!(
        client.write_as(merged(&rejected, json!({"id": accepted["id"]}))).await["code"],
        "invalid"
    );
    assert_eq!(wake.member("bob").await.write_as(accepted).await["code"], "invalid");
    assert_eq!(db.rows("person").await, [] as [Value; 0]);
}

#[tokio::test]
async fn a_write_older_than_the_ledger_is_unknown_and_not_applied() {
    let (db, mut wake, mut client, _) = with_ann().await;
    let write = json!({"id": new_id(), "since": client.lsn, "changes": [insert("person", json!({"id": 2}))]});
    client.write_as(write.clone()).await;
    db.run("delete from person; update pgwake.writes set received = now() - interval '31 days'")
        .await;
    wake.stop().await;
    wake.start().await;
    db.until("not exists (select from pgwake.writes)").await;
    let mut client = wake.subscriber().await;
    assert_eq!(client.write_as(write.clone()).await["type"], "TXN_UNKNOWN");
    assert_eq!(db.rows("person").await, [] as [Value; 0]);
    let recent = merged(&write, json!({"id": new_id(), "since": client.lsn}));
    assert_eq!(client.write_as(recent).await["type"], "TXN_ACCEPTED");
}

#[tokio::test]
async fn a_write_does_not_conflict_with_itself_but_its_triggers_hide_no_stale_version() {
    let (db, wake) = writable(
        "create table list (id int primary key, name text, size int default 0);
         create table entry (id serial primary key, list int references list on delete cascade on update cascade);
         create function grow() returns trigger language plpgsql as
             $$ begin update list set size = size + 1 where id = new.list; return null; end $$;
         create trigger grow after insert on entry for each row execute function grow();
         insert into list values (1)",
    )
    .await;
    let mut client = wake.subscriber().await;
    let before = client.rows("list").remove(0);
    let changes =
        [insert("entry", json!({"list": 1})), update("list", &before, json!({"name": "n"}))];
    assert_eq!(client.accepted(&changes).await["keys"], json!([{"id": 1}, {"id": 1}]));
    assert_eq!(client.write(&changes).await["code"], "conflict");

    let (list, entry) = (client.rows("list").remove(0), client.rows("entry").remove(0));
    let stale_entry = merged(&entry, json!({"curTxnId": new_id()}));
    assert_eq!(
        client.write(&[delete("list", &list), delete("entry", &stale_entry)]).await["code"],
        "conflict"
    );
    assert_eq!(
        client.write(&[update("list", &list, json!({"id": 7})), delete("list", &list)]).await["code"],
        "conflict"
    );
    let fresh = json!({"id": 2, "curTxnId": null});
    client
        .accepted(&[
            update("list", &list, json!({"name": "a"})),
            update("list", &list, json!({"name": "b"})),
            delete("list", &list),
            delete("entry", &entry),
            insert("list", json!({"id": 1})),
            update("list", &list, json!({"name": "reborn"})),
            insert("list", fresh.clone()),
            update("list", &fresh, json!({"name": "new"})),
            delete("list", &fresh),
            delete("list", &fresh),
        ])
        .await;
    assert_eq!(db.value("select array_agg(name) from list").await, json!(["reborn"]));
}

#[tokio::test]
async fn triggers_and_deferred_constraints_refuse_as_the_user() {
    let (db, wake) = writable(
        "create table item (id int primary key, parent int references item deferrable initially deferred);
         create function judge() returns trigger language plpgsql as $$ begin
             if new.id = 1 and tg_when = 'AFTER' then raise 'not for %', current_user using detail = 's3cret'; end if;
             if new.id = 2 then return null; end if;
             return new; end $$;
         create trigger early before insert on item for each row execute function judge();
         create constraint trigger late after insert on item deferrable initially deferred for each row execute function judge()",
    )
    .await;
    let mut client = wake.visitor().await;
    for (row, message) in [
        (json!({"id": 1}), "not for web"),
        (json!({"id": 2}), "skipped"),
        (json!({"id": 3, "parent": 4}), "item_parent_fkey"),
    ] {
        let answer = client.write(&[insert("item", row)]).await;
        assert_eq!(answer["code"], "constraint");
        assert_mentions(answer["message"].as_str().unwrap(), message);
    }
    client
        .accepted(&[
            insert("item", json!({"id": 3, "parent": 4})),
            insert("item", json!({"id": 4})),
        ])
        .await;
    assert!(!client.heard("s3cret") && db.rows("item").await.len() == 2);
}

#[tokio::test]
async fn edits_to_different_columns_merge() {
    let (db, _wake, mut client, ann) = with_ann().await;
    db.run("update person set visits = 5").await;
    let (visit, rename) = (
        by_columns(update("person", &ann, json!({"visits": 1}))),
        by_columns(update("person", &ann, json!({"name": "kay"}))),
    );
    assert_eq!(client.write(&[rename.clone(), visit]).await["change"], 1);
    client.accepted(&[rename]).await;
    assert_eq!(db.value("select name || visits from person").await, "kay5");
}

#[tokio::test]
async fn each_grant_allows_just_its_own_kind_of_change() {
    let (db, _wake, mut client, ann) = with_ann().await;
    db.run("revoke all on person from web; grant insert on person to web").await;
    assert_eq!(
        client.accepted(&[insert("person", json!({"id": 2}))]).await["keys"],
        json!([{"id": 2}])
    );
    let conflict = client.write(&[insert("person", json!({"id": 1}))]).await;
    assert_eq!((&conflict["code"], &conflict["current"]), (&json!("conflict"), &Value::Null));
    assert_eq!(client.write(&[delete("person", &ann)]).await["code"], "forbidden");
    db.run("grant select, delete on person to web").await;
    assert_eq!(
        client.write(&[update("person", &ann, json!({"visits": 1}))]).await["code"],
        "forbidden"
    );
    client.accepted(&[delete("person", &ann)]).await;
    db.run("select pgwake.enable('person', writable => false)").await;
    assert_eq!(client.write(&[insert("person", json!({"id": 3}))]).await["code"], "forbidden");
}

#[tokio::test]
async fn existing_text_versions_are_adopted() {
    let (_db, wake) = writable(r#"create table old (id int primary key, n int, "curTxnId" text, "prvTxnId" text); insert into old values (1, 0, 'legacy')"#).await;
    let mut client = wake.subscriber().await;
    let change = [update("old", &client.rows("old")[0], json!({"n": 1}))];
    let id = client.accepted(&change).await["id"].clone();
    assert_eq!(
        client.rows("old"),
        [json!({"id": 1, "n": 1, "curTxnId": id, "prvTxnId": "legacy"})]
    );
    assert_eq!(client.write(&change).await["code"], "conflict");
}

#[tokio::test]
async fn queued_writes_apply_in_order_and_racing_ones_lose_no_update() {
    let (db, wake, mut client, mut row) = with_ann().await;
    let ids: Vec<Value> = (0..100).map(|_| new_id()).collect();
    for (visits, id) in (1..).zip(&ids) {
        client
            .send(
                "TXN",
                json!({"id": id, "changes": [update("person", &row, json!({"visits": visits}))]}),
            )
            .await;
        row = merged(&row, json!({"visits": visits, "curTxnId": id}));
    }
    for id in ids {
        let answer = client.answer().await;
        assert_eq!((&answer["type"], &answer["id"]), (&json!("TXN_ACCEPTED"), &id));
    }

    let add_ten = async |mut row: Value| {
        let (mut racer, mut added) = (wake.visitor().await, 0);
        while added < 10 {
            let visits = row["visits"].as_i64().unwrap() + 1;
            let answer = racer.write(&[update("person", &row, json!({"visits": visits}))]).await;
            added += i32::from(answer["type"] == "TXN_ACCEPTED");
            row = answer
                .get("current")
                .cloned()
                .unwrap_or(merged(&row, json!({"visits": visits, "curTxnId": answer["id"]})));
        }
    };
    futures::future::join_all(vec![row; 5].into_iter().map(&add_ten)).await;
    assert_eq!(db.value("select visits from person").await, 150);
}

#[tokio::test]
async fn sigterm_answers_the_write_in_flight_before_it_closes() {
    let (db, mut wake, mut client, ann) = with_ann().await;
    let blocker = db.session().await;
    blocker.run("begin; select from person for update").await.unwrap();
    client
        .send(
            "TXN",
            json!({"id": new_id(), "changes": [update("person", &ann, json!({"visits": 1}))]}),
        )
        .await;
    db.until("exists (select from pg_locks where not granted)").await;
    let port = wake.port;
    let release = async {
        eventually("the server to stop listening", async || {
            http_status(port, "/readyz", "").await != Some(200)
        })
        .await;
        blocker.run("commit").await.unwrap();
        (client.answer().await, client.until("ERROR").await)
    };
    let ((answer, goodbye), ()) = tokio::join!(release, wake.stop());
    assert_eq!(
        (&answer["type"], &goodbye["code"]),
        (&json!("TXN_ACCEPTED"), &json!("unavailable"))
    );
}

#[tokio::test]
async fn a_key_that_moves_within_a_write_hides_no_stale_value_and_no_surviving_row() {
    let (db, wake) = writable(
        "create table list (id int primary key, n int);
         create table item (list int references list on update cascade on delete cascade, place int, primary key (list, place));
         insert into list values (1, 0), (2, 0); insert into item values (1, 1)",
    )
    .await;
    let mut client = wake.subscriber().await;
    let ([one, two], item) =
        (<[Value; 2]>::try_from(client.rows("list")).unwrap(), client.rows("item").remove(0));
    let moved = |row: &Value, id: i32| merged(row, json!({"id": id}));
    assert_eq!(
        client.write(&[update("list", &one, json!({"id": 3})), delete("item", &item)]).await["code"],
        "conflict"
    );

    db.run("update list set n = 100 where id = 2").await;
    let stale = [
        by_columns(update("list", &two, json!({"id": 4}))),
        by_columns(update("list", &moved(&two, 4), json!({"n": 1}))),
    ];
    assert_eq!(client.write(&stale).await["change"], 1);
    let id = new_id();
    let chained = update("list", &merged(&two, json!({"id": 4, "curTxnId": id})), json!({"n": 1}));
    assert_eq!(
        client.write_as(json!({"id": id, "changes": [stale[0], chained]})).await["code"],
        "conflict"
    );
    let two = db.rows("(select * from list where id = 2)").await.remove(0);
    let swap = [
        update("list", &one, json!({"id": 9})),
        update("list", &two, json!({"id": 1})),
        update("list", &moved(&one, 9), json!({"id": 2})),
        by_columns(update("list", &moved(&two, 1), json!({"n": 101}))),
    ];
    client.accepted(&swap).await;
    assert_eq!(db.value("select array_agg(n order by id) from list").await, json!([101, 0]));
}

#[tokio::test]
async fn versions_are_kept_while_a_table_is_disabled_or_read_only() {
    let (db, wake, mut client, _) = with_ann().await;
    for pause in ["disable", "enable"] {
        let held = db.rows("person").await.remove(0);
        wake.succeeds(&[pause, "person"]).await;
        db.run("update person set visits = visits + 1").await;
        wake.succeeds(&["enable", "person", "--writable"]).await;
        assert_eq!(
            client.write(&[update("person", &held, json!({"visits": 9}))]).await["code"],
            "conflict"
        );
    }
    assert!(db.session().await.run(r#"alter table person drop "prvTxnId""#).await.is_err());
    db.run(r#"alter table person drop "prvTxnId" cascade; insert into person (id) values (2)"#)
        .await;
}

#[tokio::test]
async fn unusual_keys_rules_and_triggers_take_writes() {
    let (db, wake) = writable(
        "create schema extensions; grant usage on schema extensions to web; create extension ltree schema extensions;
         create type mood as enum ('ok'); create domain feeling as mood; create type pair as (a int, b int);
         create table odd (a extensions.ltree, b feeling, c pair, d varchar(2), n int, primary key (a, b, c, d));
         create table audit (n int); create rule audited as on update to odd do also insert into audit values (new.n);
         create trigger quiet before update on odd for each row execute function suppress_redundant_updates_trigger();
         insert into odd values ('a.b', 'ok', '(1,2)', 'x', 0)",
    )
    .await;
    let mut client = wake.subscriber().await;
    for changed in [json!({"n": 1}), json!({})] {
        client.accepted(&[update("odd", &client.rows("odd")[0], changed)]).await;
    }
    client.accepted(&[delete("odd", &client.rows("odd")[0])]).await;
    assert_eq!(db.value("select count(*) from audit").await, 2);
}

#[tokio::test]
async fn a_partition_has_the_same_conflicts_and_takes_no_write_without_its_stamp() {
    let (db, wake) = writable("create table item (id int primary key) partition by list (id); create table part partition of item default").await;
    let (mut client, row) = (wake.visitor().await, [insert("item", json!({"id": 1}))]);
    assert_eq!(client.write(&[row[0].clone(), row[0].clone()]).await["code"], "conflict");
    db.run("alter table part disable trigger user").await;
    client.subscribe(json!({})).await;
    client.send("TXN", json!({"id": new_id(), "changes": row})).await;
    assert_eq!(client.farewell().await["code"], "unavailable");
    db.run("alter table part enable trigger user").await;
    db.until("select bool_and(tgenabled = 'A') from pg_trigger").await;
    wake.visitor().await.accepted(&row).await;
}

#[tokio::test]
async fn a_lost_race_is_tried_again_and_every_lasting_error_is_an_outcome() {
    let (_db, wake) = writable(
        "create table item (id int primary key, query tsquery); create sequence tries;
         create function race() returns trigger language plpgsql as $$ begin
             if nextval('tries') < new.id then raise serialization_failure; end if; return new; end $$;
         create trigger race before insert on item for each row execute function race()",
    )
    .await;
    let mut client = wake.visitor().await;
    client.accepted(&[insert("item", json!({"id": 3}))]).await;
    assert_eq!(client.write(&[insert("item", json!({"id": 1000}))]).await["code"], "conflict");
    assert_eq!(
        client.write(&[insert("item", json!({"id": 1, "query": "!".repeat(40) + "a"}))]).await["code"],
        "invalid"
    );
}

#[tokio::test]
async fn a_temporal_key_names_one_row_and_not_all_that_overlap() {
    let (db, wake) = writable("create extension btree_gist").await;
    let table = "create table booking (room int, during int4range, primary key (room, during without overlaps))";
    let table = match db.is_at_least(18).await {
        true => table.to_owned(),
        false => table.replace(" without overlaps", ""),
    };
    db.run(&format!("{table}; insert into booking values (1, '[1,3)'), (1, '[3,5)'); select pgwake.enable('booking', true)")).await;
    let mut client = wake.subscriber().await;
    let row = client.rows("booking").remove(0);
    assert_eq!(
        client.write(&[delete("booking", &merged(&row, json!({"during": "[2,4)"})))]).await["code"],
        "conflict"
    );
    client.accepted(&[delete("booking", &row)]).await;
    assert_eq!(db.rows("booking").await.len(), 1);
}
