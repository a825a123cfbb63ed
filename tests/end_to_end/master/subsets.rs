use super::{NONE, assert_equal};
use crate::support::*;

const SCHEMA: &str = "create table note (id int primary key, title text, body text); create table hidden (id int primary key);
                      insert into note values (1, 'a', 'x'), (2, 'b', 'y')";

#[tokio::test]
async fn it_serves_tables_and_columns_and_refuses_the_rest_by_name() {
    let (db, master) = mastered(WITHOUT_GTIDS, SCHEMA, "note").await;
    let newer = json!({"where": "id = 1", "orderBy": "id", "limit": 1, "offset": 1, "parent": "titles", "groupBy": ["id"],
                       "aggregates": {"n": "count(*)"}, "function": "f"});
    let mut subsets = Vec::from_iter(
        newer
            .as_object()
            .unwrap()
            .iter()
            .map(|(field, value)| json!({"id": field, "table": "note", field: value})),
    );
    subsets.extend([
        json!({"id": "titles", "table": "note", "columns": ["title"]}),
        json!({"id": "typo", "table": "note", "columns": ["titel"]}),
        json!({"table": "hidden"}),
    ]);
    let mut ann =
        master.member("ann").await.subscribed(json!({"subsets": subsets, "patches": true})).await;
    for field in newer.as_object().unwrap().keys() {
        assert_eq!(ann.error(field)["code"], "unsupported");
        assert_mentions(ann.error(field)["message"].as_str().unwrap(), &format!("`{field}`"));
    }
    assert_eq!(
        [&ann.error("typo")["code"], &ann.error("hidden")["code"]],
        ["invalid", "forbidden"]
    );
    db.run("update note set body = 'unseen'; insert into hidden values (1); update note set title = 'c', body = 'unseen too' where id = 1").await;
    assert_eq!(
        ann.until("TXN").await["changes"],
        json!([{"type": "UPDATE", "table": "note", "subset": "titles", "key": {"id": 1}, "set": {"title": "c"}}])
    );
    assert_eq!(
        ann.rows("titles"),
        [json!({"id": 1, "title": "c"}), json!({"id": 2, "title": "b"})]
    );
    assert!(!ann.heard("unseen"));
    ann.send("JOIN", json!({"id": "room", "table": "note", "key": {"id": 1}})).await;
    assert_eq!(ann.until("LEFT").await["code"], "unsupported");

    // Rows that it has kept from earlier are amended, while its other subset goes on.
    let cached = json!({"lsn": ann.lsn, "handle": ann.handles["titles"]});
    let (kept, titles) = (
        ann.live["titles"].clone(),
        json!({"id": "titles", "table": "note", "columns": ["title"]}),
    );
    ann.subscribe(json!({"add": [{"table": "note"}], "remove": ["titles"]})).await;
    db.run("update note set id = 3 where id = 1; update note set id = 1 where id = 2; insert into note values (2, 'd', ''); delete from note where id = 3").await;
    ann.converge_on("note", db.rows("note").await).await;
    ann.live.insert("titles".into(), kept);
    ann.messages.clear();
    ann.subscribe(json!({"add": [merged(&titles, json!({"from": cached}))]})).await;
    assert_eq!(
        ann.rows("titles"),
        [json!({"id": 1, "title": "b"}), json!({"id": 2, "title": "d"})]
    );
    assert_eq!((ann.resets(), ann.all("TXN")), (vec![], vec![]));
}

#[tokio::test]
async fn a_load_joins_the_binlog_exactly_among_busy_writers() {
    let schema = "create table account (id int primary key, balance int); create table other like account;
        insert into account with recursive n (id) as (select 1 union all select id + 1 from n where id < 1000) select id, 0 from n;
        insert into other select * from account where id <= 8;
        delimiter //
        create procedure shift(own int) loop
            begin declare continue handler for sqlexception rollback; set @other = 9 + floor(rand() * 990);
                start transaction; update account set balance = balance + 1 where id = @other;
                update other set balance = balance - 1 where id = own; commit;
            end;
        end loop//";
    for flags in [WITHOUT_GTIDS, ""] {
        // A transaction is then in the binlog for 20 ms before queries see it.
        let (db, master) = mastered(
            &format!("{flags} --binlog-group-commit-sync-delay=20000"),
            schema,
            "account other",
        )
        .await;
        let shift = |own: u8| {
            db.client("mysql").args(["shop", "-e", &format!("call shift({own})")]).spawn().unwrap()
        };
        let _writers = Vec::from_iter((1..=8).map(shift));
        for _ in 0..10 {
            let mut ann = master.member("ann").await;
            ann.invariant = |ann| {
                let rows = ann.live.values().flat_map(|rows| rows.values());
                assert_eq!(rows.map(|row| row["balance"].as_i64().unwrap()).sum::<i64>(), 0);
            };
            ann.subscribe(json!({})).await;
            for _ in 0..10 {
                ann.until("TXN").await;
            }
        }
    }
}

#[tokio::test]
async fn what_the_binlog_does_not_tell_in_rows_reloads_its_table() {
    let schema = "create table note (id int primary key, title text, doc json); create table other (id int primary key);
        create table part (id int primary key) partition by hash (id) partitions 2; create table plain (id int) engine = MyISAM;
        create table source (id int); create trigger copy after insert on source for each row insert into other values (new.id);
        insert into note values (1, 'a', '{\"a\": 1, \"b\": \"some longer text\"}'); insert into part values (1), (2)";
    let (db, master) = mastered(WITHOUT_GTIDS, schema, "note other part").await;
    let (mut live, mut away) = (master.subscriber().await, master.subscriber().await);
    let all = ["note schema", "other schema", "part schema"];
    for (sql, reloaded) in [
        (
            "set binlog_transaction_compression = on; update note set title = repeat('b', 5000)",
            &NONE[..],
        ),
        (
            "begin; savepoint s; insert into other values (1); rollback to s; insert into other values (2); commit",
            &NONE,
        ),
        (
            "xa start 'x'; insert into plain values (1); insert into source select 1 where false; xa end 'x'; xa prepare 'x'; xa commit 'x'",
            &NONE,
        ),
        ("create table unrelated (id int); analyze table note; flush binary logs", &NONE),
        ("set binlog_row_image = minimal; update note set title = 'c'", &all[..1]),
        (
            "set binlog_row_value_options = partial_json; update note set doc = json_set(doc, '$.a', 2)",
            &all[..1],
        ),
        ("set binlog_format = statement; insert into source values (3)", &all),
        (
            "xa start 'y'; insert into other values (4); xa end 'y'; xa prepare 'y'; xa rollback 'y'",
            &all[1..2],
        ),
        (
            "xa start 'z'; insert into other values (5); xa end 'z'; xa prepare 'z'; do sleep(0.2); xa commit 'z'",
            &all[1..2],
        ),
        (
            "begin; savepoint s; insert into other values (6); insert into plain values (2); rollback to s; commit",
            &NONE,
        ),
        ("truncate other", &all[1..2]),
        ("alter table part truncate partition p1", &all[2..]),
        (
            "create table next like other; insert into next values (7); rename table other to former, next to other",
            &all[1..2],
        ),
        ("alter table note add extra int default 5 first; update note set extra = 6", &all[..1]),
    ] {
        db.run(sql).await;
        assert_eq!(assert_equal(&mut live, &db, "note other part").await, reloaded, "{sql}");
        away.resume().await;
        assert_eq!(assert_equal(&mut away, &db, "note other part").await, reloaded, "{sql}");
    }
    db.run("drop table other").await;
    assert_eq!(live.until("ERROR").await["code"], "forbidden");
    db.run("set sql_log_bin = 0; create table other (id int primary key); insert into other values (8)").await;
    assert_equal(&mut live, &db, "other").await;
}
