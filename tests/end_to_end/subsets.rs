//! `where` and `params`: what is refused, and the limits. `differential` checks their meaning.

use crate::support::*;

const TASK: &str =
    "create table task (id int primary key, owner text, \"dueAt\" date, doc jsonb, raw json)";

fn subset(id: impl ToString, condition: &str, params: Value) -> Value {
    json!({"id": id.to_string(), "table": "task", "where": condition, "params": params})
}

fn ids(client: &Replica, subset: &str) -> Value {
    client.rows(subset).iter().map(|row| row["id"].clone()).collect()
}

#[tokio::test]
async fn a_refused_condition_says_which_part_and_why() {
    let (db, wake) = read_only(&format!(
        "{TASK}; create table hidden (id int primary key); create table person (id int primary key, pay int);
         revoke all on person from web; grant select (id) on person to web;
         create collation blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
         create collation turkish (provider = icu, locale = 'tr'); insert into task values (1, 'x')"
    ))
    .await;
    db.run("select pgwake.enable('hidden', exposed => false)").await;
    let nested_betweens =
        (0..40).fold("id".to_owned(), |it, _| format!("({it} between 0 and 1)::int"));
    let nested_nullifs = (0..40).fold("id".to_owned(), |it, _| format!("nullif({it}, 1)"));
    let (casts, long) = ("::int".repeat(240), "a".repeat(5000));
    let laterals = String::from_iter(
        (1..=30).map(|n| format!(", lateral (select d{}.a{casts} a) d{n}", n - 1)),
    );
    let refused = [
        ("", "invalid", "empty"),
        ("where id = 1", "invalid", "WHERE itself"),
        ("id == 1", "invalid", "=="),
        ("true; drop table task", "invalid", "unexpected ;"),
        ("owner = \"ann\"", "invalid", "single quotes"),
        ("owner = ‘ann’", "invalid", "single quotes"),
        ("dueAt is null", "invalid", "\"dueAt\" in double quotes"),
        ("id = 'abc'", "invalid", "abc"),
        ("owner = 1", "invalid", "text = int4"),
        ("id", "invalid", "boolean"),
        ("id = $1", "invalid", "$1 has no value"),
        ("owner::int = 1", "invalid", "integer"),
        ("id in (select id from hidden)", "forbidden", "hidden"),
        ("id in (select oid::int from pg_authid)", "forbidden", "pg_authid"),
        ("id in (select id from person where pay > 1)", "forbidden", "pay"),
        ("exists (select * from person)", "forbidden", "column \"*\""),
        (
            &format!("exists (select from lower(1{}))", "+1".repeat(30_000)),
            "too_large",
            "levels of nesting",
        ),
        (
            &format!("exists (select from (select id a) d0{laterals} where d30.a = 1)"),
            "too_large",
            "levels of nesting",
        ),
        (
            &format!("(case when true then '{long}{long}' else owner end) like '%{long}b'"),
            "too_large",
            "one side",
        ),
        (
            &format!("id in ({}'x')", String::from_iter((1..70).map(|n| format!("'{n}',")))),
            "invalid",
            "\"x\"",
        ),
        ("pg_sleep(30) is null", "unsupported", "pg_sleep"),
        ("id in (select id from person limit 1)", "unsupported", "LIMIT"),
        (&format!("{}true{}", "(".repeat(65), ")".repeat(65)), "too_large", "64 levels"),
        (&format!("{}true", "not ".repeat(5000)), "too_large", "levels of nesting"),
        (&format!("id = 1{}", "+1".repeat(30_000)), "too_large", "levels of nesting"),
        (&format!("id = 1{}", " ".repeat(65_536)), "too_large", "65536 bytes"),
        (&format!("{nested_betweens} = 1"), "too_large", "too many parts"),
        (&format!("{nested_nullifs} = 1"), "too_large", "too many parts"),
        ("id::numeric = '1e1001'", "too_large", "1000 digits"),
        ("id::numeric = 1e99999", "too_large", "exponent"),
        ("id::numeric = any('{1e99999,1e99999,1e99999}')", "too_large", "constants are too large"),
    ];
    let mut subsets =
        Vec::from_iter((0..).zip(&refused).map(|(id, it)| subset(id, it.0, json!([]))));
    subsets.push(subset("neighbour", "id = '1'", json!([])));
    subsets.push(subset("unused", "owner = '$1'", json!(["ann"])));
    subsets.push(subset(
        "deep",
        &format!("{}id = 1{}", "(true and ".repeat(64), ")".repeat(64)),
        json!([]),
    ));
    subsets.push(subset(
        "long",
        &Vec::from_iter((0..5000).map(|id| format!("id={id}"))).join(" or "),
        json!([]),
    ));
    let client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    for (id, (condition, code, part)) in refused.iter().enumerate() {
        let error = client.error(&id.to_string());
        assert_eq!(error["code"], *code, "{condition:.80}: {error}");
        assert_mentions(error["message"].as_str().unwrap(), part);
    }
    assert_eq!(
        (&client.errors()["unused"], ids(&client, "neighbour")),
        (&json!("invalid"), json!([1]))
    );
    assert_eq!((ids(&client, "deep"), ids(&client, "long")), (json!([1]), json!([1])));

    let only_queried = [
        ("\"dueAt\" < ('to' || 'day')::date", "clock"),
        ("\"dueAt\" < current_date", "clock"),
        ("\"dueAt\" < 'Today'", "clock"),
        ("id + 1 = 2", "operator +"),
        ("raw ->> 'k' = 'v'", "json"),
        ("owner collate \"und-x-icu\" < 'b'", "ordering text under the collation \"und-x-icu\""),
        ("owner collate blind = 'X'", "not deterministic"),
        ("owner collate turkish ilike 'i'", "folding case"),
    ];
    let request = json!({"subsets": Vec::from_iter(only_queried.map(|(sql, _)| subset(sql, sql, json!([]))))});
    let changes =
        wake.visitor().await.subscribed(merged(&request, json!({"snapshot": false}))).await;
    let rows = wake.visitor().await.subscribed(request).await;
    for (sql, part) in only_queried {
        assert_mentions(changes.error(sql)["message"].as_str().unwrap(), part);
        assert_eq!(
            ids(&rows, sql),
            db.value(&format!("array(select id from task where {sql})")).await,
            "{sql}"
        );
    }
}

#[tokio::test]
async fn parameters_stay_values() {
    let (db, wake) = read_only(TASK).await;
    let odd = "x\\' or true; -- $2";
    let subsets = [
        subset(1, "owner = $1", json!([odd])),
        subset(2, "owner = any($1) and id = any($2)", json!([["a,\"b\"", null], [2, 3]])),
        subset(3, "doc @> $1 and doc -> $2 -> $3 = $4", json!([{"k": ["v"]}, "k", 0, "v"])),
        subset(
            4,
            "owner is not distinct from $1 and doc is null and raw is not null",
            json!([null]),
        ),
    ];
    let mut early = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    db.run(&format!(
        "insert into task values (1, $q${odd}$q$, null, null, null), (2, 'a,\"b\"', null, null, null),
         (3, null, null, '{{\"k\": [\"v\"]}}', 'null'), (4, null, null, null, 'null'), (5, null, null, 'null', '1')"
    ))
    .await;
    early.until("TXN").await;
    for client in [early, wake.visitor().await.subscribed(json!({"subsets": subsets})).await] {
        (1..=4).for_each(|id| assert_eq!(ids(&client, &id.to_string()), json!([id])));
    }
}

#[tokio::test]
async fn a_row_that_cannot_be_judged_is_left_to_postgres() {
    let (db, wake) = read_only(TASK).await;
    let subsets =
        json!([subset("due", "owner::date < '2024-02-01'", json!([])), {"table": "task"}]);
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    let mut changes =
        wake.visitor().await.subscribed(json!({"subsets": subsets, "snapshot": false})).await;
    db.run("insert into task values (1, '2024-01-01'), (2, 'Jan 5 2024')").await;
    client.until("READY").await;
    assert_eq!(ids(&client, "due"), json!([1, 2]));
    assert_eq!(changes.until("ERROR").await["code"], "unsupported");

    let mut busy = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    // After too many reloads, it is queried instead.
    let is_queried =
        |it: &Replica| it.all("RESET").iter().any(|reset| reset["follow"] == "queried");
    while !is_queried(&busy) {
        assert!(busy.resets().len() < 20, "it is reloaded without end");
        db.run("update task set doc = to_jsonb(random()) where id = 2").await;
        busy.until("READY").await;
    }
    assert_eq!((busy.errors(), busy.rows("due")), (json!({}), db.rows("task").await));
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;

    db.run("insert into task values (3, 'never')").await;
    client.until("ERROR").await;
    client.converge(&db, "task").await;
    assert_eq!(client.errors(), json!({"due": "invalid"}));
}

#[tokio::test]
async fn a_filter_on_changes_outlasts_a_migration() {
    let (db, wake) = read_only(TASK).await;
    let request = json!({"subsets": [subset("few", "id < 3 and owner::int > 1", json!([]))], "snapshot": false});
    let mut client = wake.visitor().await.subscribed(request).await;
    db.run("alter table task drop doc, alter owner type bigint using 0").await;
    db.run("insert into task values (1, 1), (2, 2), (3, 3)").await;
    let changes = client.until("TXN").await["changes"].clone();
    assert_eq!((changes.as_array().unwrap().len(), &changes[0]["post"]["id"]), (1, &json!(2)));

    db.run("update task set owner = 5 where id = 1").await;
    client.resume().await;
    client.until_heard("\"owner\":\"5\"").await;
    assert_eq!(client.errors(), json!({}));
}

#[tokio::test]
async fn unindexed_filters_and_large_subqueries_are_capped() {
    let (db, mut wake) = read_only(&format!(
        "{TASK}; create table big (id int primary key, n int); insert into big select g, g from generate_series(0, 100000) g"
    ))
    .await;
    wake.stop().await;
    wake.flags.extend(["--max-unindexed", "101"]);
    wake.start().await;
    let unindexed = |count| Vec::from_iter((0..count).map(|id| subset(id, "id > $1", json!([id]))));
    let indexed =
        (0..300).map(|id| subset(format!("i{id}"), "id = $1 and owner like '%'", json!([id])));
    let mut first = wake.visitor().await;
    first.subscribe(json!({"subsets": Vec::from_iter(indexed.chain(unindexed(101)))})).await;
    assert_eq!(first.errors(), json!({"100": "too_large"}));
    let second = wake.visitor().await.subscribed(json!({"subsets": unindexed(2)})).await;
    assert_mentions(second.error("1")["message"].as_str().unwrap(), "--max-unindexed");

    let all = subset("all", "id in (select n from big)", json!([]));
    let one = subset("one", "id = 7 and id in (select n from big)", json!([]));
    first.subscribe(json!({"subsets": [all, one, unindexed(2)[1]]})).await;
    db.run("insert into task values (7)").await;
    first.until("TXN").await;
    assert_eq!(first.errors(), json!({"100": "too_large", "all": "too_large"}));
    assert_eq!((ids(&first, "one"), ids(&first, "1")), (json!([7]), json!([7])));
}

#[tokio::test]
async fn a_query_ends_when_its_client_leaves() {
    let (db, wake) =
        read_only(&format!("{TASK}; insert into task select n, n from generate_series(1, 3000) n"))
            .await;
    let slow = "exists (select from task a, task b, task c where a.id < task.id and b.id < a.id and c.id < b.id and (c.owner = b.owner or c.owner = task.owner))";
    let mut client = wake.visitor().await;
    client.send("SUBSCRIBE", json!({"subsets": [subset(1, slow, json!([]))]})).await;
    let running = "(select count(*) from pg_stat_activity where state = 'active' and query like 'copy%exists%')";
    db.until(&format!("{running} = 1")).await;
    drop(client);
    db.until(&format!("{running} = 0")).await;
}

const DOMAINS: &str = "
    create domain positive as int check (value > 0); create domain digit as positive check (value < 10);
    create domain known as text not null; create domain plain as int;
    create domain word as text check (value ~ '^[a-z]+$');
    create function is_odd(int) returns bool language sql immutable return $1 % 2 = 1;
    create domain odd as int check (is_odd(value));
    create table task (id int primary key, n int, owner text, tag word, parity odd);
    insert into task values (1, 1, 'ann', 'a', 1), (2, 20, null, 'b', 3)";

#[tokio::test]
async fn a_cast_to_a_domain_checks_its_constraints_or_is_refused() {
    let (_db, wake) = read_only(DOMAINS).await;
    let cases = [
        ("id = 1::positive", Ok(json!([1]))),
        ("id = (-1)::plain or n::plain = 20", Ok(json!([2]))),
        ("n::positive = 20", Ok(json!([2]))),
        ("owner = 'ann'::word", Ok(json!([1]))),
        ("id = any('{1,2}'::digit[])", Ok(json!([1, 2]))),
        ("tag::word = 'b' and parity::odd = 3", Ok(json!([2]))),
        ("id > 0::positive", Err(("invalid", "positive_check"))),
        ("id > 0::digit", Err(("invalid", "positive_check"))),
        ("id = 1 + 10::digit", Err(("invalid", "digit_check"))),
        ("id = any('{1,0}'::positive[])", Err(("invalid", "positive_check"))),
        ("owner = null::known", Err(("invalid", "known"))),
        ("owner = word 'Ann'", Err(("invalid", "word_check"))),
        ("n::digit = 1", Err(("invalid", "digit_check"))),
        ("owner::known = 'ann'", Err(("invalid", "known"))),
        ("owner::word = 'ann'", Ok(json!([1]))),
        ("id = 1::odd", Err(("unsupported", "\"odd\""))),
    ];
    let subsets = Vec::from_iter(cases.iter().map(|(sql, _)| subset(sql, sql, json!([]))));
    let client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    for (sql, expected) in cases {
        match expected {
            Ok(rows) => {
                assert_eq!(client.errors()[sql], Value::Null, "{sql}");
                assert_eq!(ids(&client, sql), rows, "{sql}");
            }
            Err((code, part)) => {
                assert_eq!(client.errors()[sql], code, "{sql}");
                assert_mentions(client.error(sql)["message"].as_str().unwrap(), part);
            }
        }
    }
}

#[tokio::test]
async fn a_later_row_or_constraint_that_breaks_a_cast_ends_the_subset() {
    let (db, wake) = read_only(DOMAINS).await;
    let subsets = [
        subset("row", "n::positive < 5", json!([])),
        subset("constant", "id = 1::plain", json!([])),
    ];
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    db.run("insert into task values (3, -1)").await;
    assert_eq!(client.until("ERROR").await["subset"], "row");
    db.run("alter domain plain add check (value > 1)").await;
    assert_eq!(client.until("ERROR").await["subset"], "constant");
    assert_eq!(client.errors(), json!({"row": "invalid", "constant": "invalid"}));
}

#[tokio::test]
async fn policies_and_their_functions_check_domains_too() {
    let (db, wake) = read_only(&format!(
        "{DOMAINS}; alter table task enable row level security;
         create function me() returns word language sql stable
             return current_setting('request.jwt.claims', true)::jsonb ->> 'sub';
         create function is_small(n positive, tag word) returns bool language sql return n < 5 and tag <> '';
         create policy own on task using (owner = me() and is_small(n, tag) and parity = 1::odd)"
    ))
    .await;
    let request = json!({"subsets": [{"table": "task"}]});
    let stranger = wake.member("Ann").await.subscribed(request.clone()).await;
    assert_mentions(stranger.error("task")["message"].as_str().unwrap(), "word_check");

    let mut ann = wake.member("ann").await.subscribed(request).await;
    assert_eq!((ann.errors(), ids(&ann, "task")), (json!({}), json!([1])));
    db.run("insert into task values (3, -1, 'ann', 'c', 1)").await;
    assert_mentions(ann.until("ERROR").await["message"].as_str().unwrap(), "23514");
}
