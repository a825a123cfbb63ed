use crate::support::*;

const SCHEMA: &str = "
    create table note (id int auto_increment primary key, title varchar(20) unique, votes int check (votes < 100), author text);
    create table fixed (id int primary key); create table `odd ``name` (`a'b` int primary key);
    delimiter //
    create trigger sign before insert on note for each row begin
        if new.title = 'rude' then signal sqlstate '45000' set message_text = 'be kind'; end if;
        set new.author = @pgwake_sub;
    end//";
const TABLES: &str = "fixed --writable note";

#[tokio::test]
async fn a_write_applies_once_and_its_first_outcome_stands() {
    let (db, mut master) = mastered(WITHOUT_GTIDS, SCHEMA, TABLES).await;
    let (mut ann, mut twin) = (master.subscriber().await, master.member("ann").await);
    // The binlog leaves out the zeros at the end of this id.
    let write = json!({"id": "0b8f4c1e-5d0a-4f6b-9a53-7c2e1d940000", "changes": [insert("note", json!({"votes": 1})), insert("note", json!({}))]});
    let (first, second) = tokio::join!(ann.write_as(write.clone()), twin.write_as(write.clone()));
    assert_eq!([&first["keys"], &second["keys"]], [&json!([{"id": 1}, {"id": 2}]); 2]);
    assert_eq!(ann.all("TXN")[0]["id"], write["id"]);
    let row = json!({"id": 1, "title": null, "votes": 1, "author": "ann"});
    let stale = json!({"id": new_id(), "changes": [insert("note", json!({})), update("note", &merged(&row, json!({"votes": 7})), json!({"votes": 8}))]});
    let rejected = ann.write_as(stale.clone()).await;
    assert_eq!(
        [&rejected["code"], &rejected["change"], &rejected["current"]],
        [&json!("conflict"), &json!(1), &row]
    );

    db.run("update note set votes = 7 where id = 1").await;
    master.start().await;
    let mut ann = master.member("ann").await;
    assert_eq!(ann.write_as(write.clone()).await["keys"], first["keys"]);
    assert_eq!(ann.write_as(stale).await["current"]["votes"], 7);
    assert_eq!(ann.write_as(merged(&write, json!({"changes": []}))).await["code"], "invalid");
    assert_eq!(master.member("bob").await.write_as(write).await["code"], "invalid");
    assert_eq!(db.run("select count(*) from note").await, "2");
}

#[tokio::test]
async fn changes_are_checked_by_their_values_and_refused_with_their_cause() {
    let (db, mut master) = mastered(
        "",
        &format!("{SCHEMA} insert into note (title, votes) values ('a', 1), ('b', 2)//"),
        TABLES,
    )
    .await;
    master.arguments.extend(["--writable".into(), "odd `name".into()]);
    master.start().await;
    let mut ann = master.subscriber().await;
    let edit = |prior: Value, post: Value, more: Value| {
        merged(&json!({"type": "UPDATE", "table": "note", "prior": prior, "post": post}), more)
    };
    let (one, none) = (json!({"id": 1, "title": "a", "votes": 1}), json!({"check": "none"}));
    for (change, code, sqlstate) in [
        (edit(json!({"id": 1, "title": "A"}), json!({"title": "c"}), json!({})), "conflict", None),
        (
            edit(json!({"id": 1, "votes": 0}), json!({"votes": 1}), json!({"check": "values"})),
            "conflict",
            None,
        ),
        (edit(json!({"id": 9}), json!({"votes": 1}), none.clone()), "conflict", None),
        (delete("note", &merged(&one, json!({"votes": 0}))), "conflict", None),
        (insert("note", json!({"id": 1})), "conflict", None),
        (insert("note", json!({"title": "B"})), "constraint", Some("23505")),
        (edit(one.clone(), json!({"id": 2}), json!({})), "constraint", Some("23505")),
        (insert("note", json!({"votes": 100})), "constraint", Some("23514")),
        (insert("note", json!({"title": "rude"})), "constraint", Some("45000")),
        (insert("note", json!({"titel": "c"})), "invalid", None),
        (edit(json!({"id": 1}), json!({"title": "c"}), json!({})), "invalid", None),
        (edit(json!({"title": "a"}), json!({"title": "c"}), json!({})), "invalid", None),
        (json!({"type": "DELETE", "table": "note"}), "invalid", None),
        (insert("fixed", json!({"id": 1})), "forbidden", None),
        (insert("pgwake_writes", json!({})), "forbidden", None),
        (call("f", json!({})), "unsupported", None),
        (json!({"type": "DELETE", "table": "note", "where": "true"}), "unsupported", None),
    ] {
        let answer =
            ann.write(&[insert("note", json!({"title": "with it"})), change.clone()]).await;
        assert_eq!(
            (&answer["code"], &answer["change"], answer["sqlstate"].as_str()),
            (&json!(code), &json!(1), sqlstate),
            "{change}: {answer}"
        );
    }
    assert_eq!(db.run("select count(*) from note").await, "2");

    db.run("update note set votes = 5 where id = 1").await;
    let text = "'); drop table x";
    ann.accepted(&[
        edit(one.clone(), merged(&one, json!({"title": text})), json!({})),
        edit(one, json!({"votes": 5}), json!({})),
        edit(json!({"id": 1}), json!({}), json!({"check": "none", "add": {"votes": 2}})),
        json!({"type": "UPSERT", "table": "note", "post": {"title": "B", "votes": 3}, "onConflict": ["title"]}),
        json!({"type": "UPSERT", "table": "note", "post": {"id": 0, "title": "new"}}),
        insert("odd `name", json!({"a'b": 1})),
    ])
    .await;
    assert_eq!(
        db.run("select group_concat(id, title, ifnull(votes, '') order by id) from note").await,
        format!("0new,1{text}7,2B3")
    );
    assert_eq!(ann.rows("note"), db.rows("note").await);

    // Nothing is lost to deadlocks.
    let add =
        |id: u8| edit(json!({"id": id}), json!({}), json!({"check": "none", "add": {"votes": 1}}));
    let vote = async |ids: [u8; 2]| {
        let mut voter = master.member("bob").await;
        for _ in 0..10 {
            voter.accepted(&ids.map(add)).await;
        }
    };
    futures::future::join_all([[1, 2], [2, 1], [1, 2], [2, 1]].map(vote)).await;
    assert_eq!(db.run("select group_concat(votes order by id) from note").await, "47,43");

    db.run("alter table note add extra int").await;
    ann.accepted(&[insert("note", json!({"extra": 1}))]).await;
    db.run("set global super_read_only = on").await;
    let write = json!({"id": new_id(), "changes": [insert("note", json!({}))]});
    ann.send("TXN", write.clone()).await;
    assert_eq!(ann.farewell().await["code"], "unavailable");
    db.run("set global read_only = off").await;
    assert_eq!(master.member("ann").await.write_as(write).await["type"], "TXN_ACCEPTED");
}

#[tokio::test]
async fn a_write_gets_no_wrong_key_and_no_outcome_during_a_migration() {
    let schema = "create table note (id int auto_increment primary key); create table moved like note; insert into moved values (1);
                  create trigger move before insert on moved for each row set new.id = 500;
                  create table flags (id set('z', 'a') primary key, n int); insert into flags values ('z,a', 1)";
    let (db, mut master) = mastered("", schema, "--writable note,moved,flags").await;
    let mut ann = master.member("ann").await;
    assert_eq!(
        ann.write(&[insert("note", json!({})), insert("moved", json!({}))]).await["code"],
        "constraint"
    );

    db.run("drop table pgwake_writes").await;
    ann.accepted(&[insert("note", json!({}))]).await;

    db.run("alter table flags drop primary key").await;
    master.subscriber().await;
    let write = json!({"id": new_id(), "changes": [update("flags", &json!({"id": "z,a", "n": 1}), json!({"n": 2}))]});
    ann.send("TXN", write.clone()).await;
    assert_eq!(ann.farewell().await["code"], "unavailable");
    db.run("alter table flags add primary key (id)").await;
    assert_eq!(master.subscriber().await.write_as(write.clone()).await["type"], "TXN_ACCEPTED");

    master.arguments = vec!["flags".into()];
    master.start().await;
    assert_eq!(master.member("ann").await.write_as(write).await["type"], "TXN_ACCEPTED");
}
