//! Work follows the job. These count what is done; the benchmarks time it.

use crate::support::*;

#[tokio::test]
async fn a_subquery_reads_only_the_rows_in_its_range() {
    let (db, wake) = read_only(
        "create table issue (id int primary key, workspace int, day date);
         insert into issue select g, 1, date '2000-01-01' + g from generate_series(1, 5000) g;
         create index on issue (workspace, day); analyze issue;
         create table comment (id int primary key, issue int);
         insert into comment select g, g from generate_series(1, 100) g",
    )
    .await;
    db.set("log_statement", "all").await;
    let condition = "issue in (select id from issue
                     where workspace = 1 and day >= '2000-01-11' and '2000-01-20 12:00+00'::timestamptz > day and id <> 12)";
    let request = json!({"subsets": [{"table": "comment", "where": condition}]});
    let mut client = wake.visitor().await.subscribed(request).await;
    let log = db.log();
    let scan = log.lines().find(|line| line.contains(r#" from only "public"."issue" r0 "#));
    let query = scan.unwrap().rsplit_once(" from only ").unwrap().1;
    assert_eq!(db.value(&format!("select count(*) from {query}")).await, 9);

    db.run("update issue set day = '2000-01-20' where id = 50; delete from issue where id = 10")
        .await;
    let expected = db.rows(&format!("(select * from comment where {condition})")).await;
    client.converge_on("comment", expected).await;
}

#[tokio::test]
async fn a_temporary_table_does_not_have_the_catalog_read_again() {
    let (db, wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    db.set("log_statement", "all").await;
    let readings = || db.log().matches("the roles whose grants are wanted").count();
    client.subscribe(json!({})).await;
    let (before, session) = (readings(), db.session().await);
    session.run("create temporary table note (id int primary key)").await.unwrap();
    client.subscribe(json!({})).await;
    assert_eq!(readings(), before);
    db.run("alter table note add more int").await;
    client.subscribe(json!({})).await;
    assert!(readings() > before);
}

#[tokio::test]
async fn subsets_load_beside_those_whose_tables_are_locked() {
    let names = ["a", "b", "c", "d", "e"];
    let schema = names.map(|name| format!("create table {name} (id int primary key)")).join(";");
    let (db, wake) = read_only(&schema).await;
    let migration = db.session().await;
    migration.run("begin; lock table b, e; insert into e values (1)").await.unwrap();
    let mut client = wake.visitor().await;
    client.send("SUBSCRIBE", json!({"ref": "all"})).await;
    let ready = client.until("READY").await;
    assert_eq!(Vec::from_iter(ready["handles"].as_object().unwrap().keys()), ["a", "c", "d"]);
    assert_eq!(ready["ref"], Value::Null);

    migration.run("commit").await.unwrap();
    while client.until("READY").await["ref"] != "all" {}
    assert_eq!((client.live.len(), client.rows("e").len()), (5, 1));
}

#[tokio::test]
async fn each_user_gets_just_their_part_of_a_bulk_update() {
    let (db, wake) = read_only(
        "create table task (id int primary key, owner int, body text);
         insert into task select g, g % 7, repeat('x', 200) from generate_series(1, 3000) g",
    )
    .await;
    let mut clients = Vec::new();
    for owner in 0..3 {
        let request = json!({"subsets": [{"table": "task", "where": format!("owner = {owner}")}]});
        clients.push(wake.visitor().await.subscribed(request).await);
    }
    db.run("update task set owner = id % 11; delete from task where id % 5 = 0").await;
    for (owner, client) in clients.iter_mut().enumerate() {
        let expected = db.rows(&format!("(select * from task where owner = {owner})")).await;
        client.converge_on("task", expected).await;
        assert_eq!(client.resets(), ["new"]);
    }
}
