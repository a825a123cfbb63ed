//! Windows, related rows and totals: what they cost, their limits, and migrations. Their rows are
//! compared with Postgres's in `differential`.

use crate::permissions::ME;
use crate::support::*;

fn schema() -> String {
    format!(
        "create table issue (id int primary key, team int default 1, rank int, weight float8, tags text[], doc json);
         create table comment (id int primary key, issue int references issue, body text);
         create table seat (person text, team int, primary key (person, team));
         alter table issue enable row level security;
         create policy seated on issue using (team in (select team from seat where person = {ME}));
         insert into seat values ('ann', 1), ('bob', 1), ('cam', 2);
         insert into issue (id, rank, weight) select n, n, 0.5 from generate_series(1, 100) n;
         insert into comment select n, n, 'on ' || n from generate_series(1, 100) n;
         alter role postgres set log_statement = 'all'"
    )
}

fn list(limit: usize) -> Value {
    json!({"table": "issue", "orderBy": "rank", "limit": limit, "columns": []})
}

fn screen() -> Value {
    json!({"subsets": [list(3), {"table": "comment", "parent": "issue"}]})
}

fn ids(rows: Vec<Value>) -> Value {
    rows.iter().map(|row| row["id"].clone()).collect()
}

fn reads(db: &Postgres, table: &str) -> usize {
    db.log().matches(&format!(r#" from only "public"."{table}" r0 "#)).count()
}

#[tokio::test]
async fn users_who_see_the_same_rows_share_each_query() {
    let (db, wake) = read_only(&schema()).await;
    let mut viewers = Vec::new();
    for name in ["ann", "bob", "ann", "bob"] {
        viewers.push(wake.member(name).await.subscribed(screen()).await);
    }
    let mut cam = wake.member("cam").await.subscribed(screen()).await;
    assert_eq!([reads(&db, "issue"), reads(&db, "comment")], [2, 1]);

    db.run("update issue set rank = 0 where id = 50").await;
    for viewer in &mut viewers {
        viewer.until_heard("on 50").await;
        viewer.subscribe(screen()).await;
        assert_eq!(ids(viewer.ordered("issue")), json!([50, 1, 2]));
    }
    cam.subscribe(screen()).await;
    assert_eq!((cam.rows("comment").len(), cam.all("TXN").len()), (0, 0));
    assert_eq!([reads(&db, "issue"), reads(&db, "comment")], [2, 2]);
}

#[tokio::test]
async fn a_read_leaves_out_what_was_committed_after_its_position() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(screen()).await;
    ann.keeps_a_trail = true;
    // Each state has one comment for each issue, which says the issue's rank.
    let change = "update issue set rank = -n where id = 4 + n % 90;
                  update comment set body = -n where id = 4 + n % 90";
    db.run("update comment set body = id").await;
    ann.subscribe(screen()).await;
    ann.trail.clear();
    db.run(&format!("do $$ begin for n in 1..300 loop {change}; commit; perform pg_sleep(0.001); end loop; end $$")).await;
    ann.subscribe(screen()).await;
    for state in ann.trail.iter().filter(|state| !state.is_empty()) {
        let ranks = state["issue"].iter().map(|row| json!([row["id"], row["rank"].to_string()]));
        let bodies = state["comment"].iter().map(|row| json!([row["issue"], row["body"]]));
        assert_eq!(in_order(ranks), in_order(bodies));
    }
    assert_eq!((ids(ann.ordered("issue")), ann.resets().len()), (json!([34, 33, 32]), 2));
}

#[tokio::test]
async fn children_join_follow_and_leave_a_parent_that_stays() {
    let (_db, wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(json!({"add": [list(1)]})).await;
    ann.subscribe(json!({"add": [{"table": "comment", "parent": "issue"}]})).await;
    ann.subscribe(json!({"add": [list(2)]})).await;
    assert_eq!((ids(ann.rows("comment")), ann.resets().len()), (json!([1, 2]), 2));
    ann.subscribe(json!({"add": [], "remove": ["issue"]})).await;
    assert_mentions(ann.error("comment")["message"].as_str().unwrap(), "has ended");
}

#[tokio::test]
async fn a_migration_reloads_only_the_subset_that_it_changes() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(screen()).await;
    db.run("alter table comment add votes int default 3").await;
    ann.until_heard("votes\":3").await;
    ann.subscribe(screen()).await;
    db.run(&format!("alter policy seated on issue using (id > 1 and {ME} = 'ann')")).await;
    ann.until_heard("on 4").await;
    ann.subscribe(screen()).await;
    let resets = ann.all("RESET").into_iter().map(|it| json!([it["subset"], it["reason"]]));
    assert_eq!(
        Value::from_iter(resets.skip(2)),
        json!([["comment", "schema"], ["issue", "access"]])
    );
    assert_eq!(ids(ann.rows("comment")), json!([2, 3, 4]));

    db.run("revoke select on comment from member; update issue set rank = 0 where id = 9").await;
    ann.subscribe(screen()).await;
    assert_eq!(
        (ann.error("comment")["code"].clone(), ann.heard("on 9")),
        (json!("forbidden"), false)
    );
    assert_eq!(ids(ann.ordered("issue")), json!([9, 2, 3]));
}

#[tokio::test]
async fn on_resuming_a_child_reloads_with_its_parent_but_no_parent_with_its_child() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(screen()).await;
    ann.reconnect().await;
    ann.messages.clear();
    db.run("truncate comment; insert into comment values (7, 2, 'later')").await;
    ann.resume().await;
    let resets = ann.all("RESET").into_iter().map(|it| json!([it["subset"], it["reason"]]));
    assert_eq!(Value::from_iter(resets), json!([["comment", "schema"]]));
    assert_eq!(
        (ids(ann.ordered("issue")), ids(ann.rows("comment"))),
        (json!([1, 2, 3]), json!([7]))
    );

    ann.reconnect().await;
    ann.messages.clear();
    db.run(&format!("alter policy seated on issue using (id > 1 and {ME} = 'ann')")).await;
    ann.resume().await;
    assert_eq!(ann.resets(), ["access", "access"]);
}

#[tokio::test]
async fn it_resumes_with_the_difference_after_a_change_of_access_that_names_no_rows() {
    let (db, wake) = read_only(&schema()).await;
    let is_seated = format!("exists (select from seat where person = {ME})");
    db.run(&format!("alter policy seated on issue using (id > 1 and {is_seated} or id > 2)")).await;
    let mut ann = wake.member("ann").await.subscribed(screen()).await;
    ann.reconnect().await;
    ann.messages.clear();
    db.run("delete from seat where person = 'ann'").await;
    ann.resume().await;
    assert_eq!((ids(ann.ordered("issue")), ann.resets().len()), (json!([3, 4, 5]), 0));
    let sent = ann.all("SNAPSHOT").into_iter().filter(|it| it["rows"] != json!([]));
    let sent = sent.map(|it| json!([it["gone"], it["rows"][0]["id"]]));
    assert_eq!(Value::from_iter(sent), json!([[[{"id": 2}], 5], [[{"id": 2}], 5]]));
}

#[tokio::test]
async fn a_locked_child_holds_up_neither_the_connection_nor_later_changes() {
    let (db, wake) = read_only(&schema()).await;
    let request =
        json!({"subsets": [list(1), {"table": "comment", "parent": "issue"}, {"table": "seat"}]});
    let mut ann = wake.member("ann").await.subscribed(request.clone()).await;
    let locker = db.session().await;
    locker.run("begin; lock comment").await.unwrap();
    db.run("update issue set rank = 0 where id = 50").await;
    db.run("insert into seat values ('dan', 1)").await;
    ann.until_heard("dan").await;
    assert!(!ann.handles.contains_key("issue"));
    locker.run("rollback").await.unwrap();
    ann.subscribe(request).await;
    assert_eq!((ids(ann.rows("comment")), ann.resets().len()), (json!([50]), 3));
}

#[tokio::test]
async fn sums_of_floats_are_postgres_own() {
    let (db, wake) = read_only(&schema()).await;
    let totals =
        json!({"table": "issue", "aggregates": {"sum": "sum(weight)", "mean": "avg(weight)"}});
    let mut ann = wake.member("ann").await.subscribed(json!({"subsets": [totals]})).await;
    db.run("update issue set weight = 1e300 where id = 1").await;
    db.run("update issue set weight = 50.5 where id = 1").await;
    ann.until_heard("\"sum\":100").await;
    ann.converge_on("issue", vec![json!({"sum": 100, "mean": 1})]).await;
}

#[tokio::test]
async fn a_window_of_large_rows_holds_few_spare_ones() {
    let large = "create table large (id int primary key, body text);
        insert into large select n, repeat('x', 4 << 20) from generate_series(1, 17) n";
    let (db, wake) = read_only(&format!("{large}; {}", schema())).await;
    let window = json!({"subsets": [{"table": "large", "limit": 1}]});
    let mut ann = wake.member("ann").await.subscribed(window).await;
    assert_eq!((ann.errors(), ids(ann.rows("large"))), (json!({}), json!([1])));
    db.run("update large set body = 'second' where id = 2; delete from large where id = 1").await;
    ann.until_heard("second").await;
    assert_eq!(ids(ann.rows("large")), json!([2]));
}

#[tokio::test]
async fn bad_and_oversized_screens_are_refused_by_name() {
    let wide = "create table wide (id int primary key, n int, body text);
        insert into wide select n, 1, repeat('x', 500) from generate_series(1, 100001) n";
    let (_db, wake) = read_only(&format!("{wide}; {}", schema())).await;
    let mut ann = wake.member("ann").await;
    for (fields, code, words) in [
        (json!({"table": 5}), "invalid", "malformed subset"),
        (json!({"limit": 100_000, "offset": 1}), "too_large", "100000"),
        (json!({"table": "wide", "orderBy": "n"}), "too_large", "64 MiB"),
        (json!({"table": "wide", "groupBy": ["id"], "limit": 1}), "too_large", "groups"),
        (json!({"groupBy": vec!["id"; 33]}), "too_large", "32"),
        (json!({"orderBy": "order by rank"}), "invalid", "ORDER BY"),
        (json!({"orderBy": "Rank + 1"}), "unsupported", "takes columns"),
        (json!({"orderBy": "tags"}), "unsupported", "array"),
        (json!({"orderBy": "doc"}), "invalid", "ordering operator"),
        (json!({"table": "comment", "orderBy": "body collate \"no such\""}), "invalid", "no such"),
        (json!({"aggregates": {"n": "count(distinct id)"}}), "unsupported", "count(*)"),
        (json!({"aggregates": {"n": "sum(tags)"}}), "invalid", "no sum"),
        (json!({"groupBy": ["doc"]}), "unsupported", "equal"),
        (json!({"parent": "bad"}), "invalid", "descendants"),
        (json!({"parent": "good"}), "invalid", "no foreign key"),
        (json!({"parent": "good", "on": {"weight": "id"}}), "invalid", "different types"),
    ] {
        ann.messages.clear();
        let bad = merged(&json!({"id": "bad", "table": "issue"}), fields);
        ann.subscribe(json!({"subsets": [merged(&list(1), json!({"id": "good"})), bad]})).await;
        assert_eq!(ann.errors(), json!({"bad": code}), "{bad}");
        assert_mentions(ann.error("bad")["message"].as_str().unwrap(), words);
    }

    let level = |depth: usize| json!({"id": depth.to_string(), "table": "issue", "parent": (depth - 1).to_string(), "on": {"id": "id"}});
    let first = merged(&list(1), json!({"id": "1"}));
    ann.messages.clear();
    ann.subscribe(
        json!({"subsets": Vec::from_iter([first].into_iter().chain((2..=9).map(level)))}),
    )
    .await;
    assert_eq!((ann.errors(), ids(ann.rows("8"))), (json!({"9": "too_large"}), json!([1])));

    ann.subscribe(json!({"subsets": [list(1)], "snapshot": false})).await;
    assert_eq!(ann.error("issue")["code"], "unsupported");
}
