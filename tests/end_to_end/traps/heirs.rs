//! A `SELECT` gives the rows of a table's `INHERITS` children, and its stream does not.

use super::*;

#[tokio::test]
async fn a_table_is_queried_for_as_long_as_it_has_children() {
    let (db, wake) = writable(&format!(
        "{NOTE}; insert into note values (1, 'own');
         create table reply (id int primary key); insert into reply values (1), (2);
         create table guarded (id int primary key); insert into guarded values (1), (2);
         alter table guarded enable row level security;
         create policy noted on guarded using (id in (select id from note))"
    ))
    .await;
    let request = json!({"subsets": [
        {"table": "note"}, {"table": "guarded"}, {"table": "reply"},
        {"id": "noted", "table": "reply", "where": "id in (select id from note)"},
    ]});
    let mut live = wake.visitor().await.subscribed(request.clone()).await;
    let mut away = wake.visitor().await.subscribed(request.clone()).await;
    db.run(
        "create table heir () inherits (note); insert into heir values (2, 'heir');
         create table second (like note); alter table second inherit note",
    )
    .await;
    let mut late = wake.visitor().await.subscribed(request.clone()).await;
    for client in [&mut live, &mut late] {
        client.converge(&db, "note").await;
        client.converge(&db, "guarded").await;
        client.converge_on("noted", db.rows("reply").await).await;
    }
    let changes = json!({"subsets": [{"table": "note"}], "snapshot": false});
    let error = wake.visitor().await.subscribed(changes.clone()).await.error("note");
    assert_mentions(&error.to_string(), "has INHERITS children, such as public.heir");
    let mut writer = wake.visitor().await;
    writer
        .send("TXN", json!({"id": new_id(), "changes": [insert("note", json!({"id": 3}))]}))
        .await;
    assert_mentions(&writer.until("TXN_ACCEPTED TXN_REJECTED ERROR").await.to_string(), "INHERITS");
    assert_mentions(&wake.fails(&["enable", "note", "--writable"]).await, "has INHERITS children");

    db.run("drop table heir; update note set body = 'meanwhile'").await;
    assert_mentions(
        &wake.visitor().await.subscribed(changes).await.error("note").to_string(),
        "such as public.second",
    );
    db.run("alter table second no inherit note").await;
    live.subscribe(request.clone()).await;
    live.accepted(&[insert("note", json!({"id": 2}))]).await;
    live.converge(&db, "note").await;
    live.converge(&db, "guarded").await;
    away.resume().await;
    away.subscribe(request).await;
    assert_eq!(away.rows("note"), db.rows("note").await);
}

#[tokio::test]
async fn a_child_itself_is_served_and_so_is_the_parent_of_a_temporary_one() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; create table base (id int); create table heir (primary key (id)) inherits (base)"
    ))
    .await;
    let other = db.session().await;
    other.run("create temporary table scratch () inherits (note)").await.unwrap();
    let mut client = wake.subscriber().await;
    db.run("insert into heir values (1); insert into note values (1); update base set id = 2")
        .await;
    client.converge(&db, "heir").await;
    client.converge(&db, "note").await;
}
