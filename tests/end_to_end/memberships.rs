//! Policies that read other tables, under load and across large transactions.

use crate::permissions::ME;
use crate::support::*;

fn schema() -> String {
    format!(
        "create table task (id int primary key, project int, body text); create index on task (project);
         create table seat (person text, project int, primary key (person, project));
         alter table task enable row level security;
         create policy seated on task using (project in (select project from seat where person = {ME}));
         insert into seat values ('ann', 1); insert into task values (1, 1, ''), (2, 2, '')"
    )
}

const ANNS: &str = "(select task.* from task join seat using (project) where person = 'ann')";

fn tasks() -> Value {
    json!({"subsets": [{"table": "task"}]})
}

#[tokio::test]
async fn changes_that_move_no_membership_of_the_user_take_no_query() {
    let (db, wake) =
        read_only(&format!("{}; alter role postgres set log_statement = 'all'", schema())).await;
    let mut ann = wake.member("ann").await.subscribed(tasks()).await;
    let snapshots = || db.log().matches("repeatable read").count();
    let before = snapshots();
    for id in 3..40 {
        db.run(&format!(
            "insert into task values ({id}, {}, ''); insert into seat values ('bob', {id})",
            id % 2
        ))
        .await;
    }
    ann.converge_on("task", db.rows(ANNS).await).await;
    assert_eq!((snapshots(), ann.all("TXN").len()), (before, 19));

    db.run("insert into seat values ('ann', 2)").await;
    assert_eq!(ann.until("SNAPSHOT").await["rows"], json!([{"id": 2, "project": 2, "body": ""}]));
    assert!(snapshots() > before);
}

#[tokio::test]
async fn a_membership_at_the_end_of_a_large_transaction_governs_all_of_it() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(json!({})).await;
    db.run(
        "insert into task select n, 1 + n % 2, repeat(case n % 2 when 0 then 's3cret' else 'public' end, 50)
         from generate_series(10, 8000) n;
         update seat set project = 2",
    )
    .await;
    ann.converge_on("task", db.rows(ANNS).await).await;
    ann.converge(&db, "seat").await;
    let gone = Vec::from_iter(ann.all("SNAPSHOT").iter().filter_map(|it| it.get("gone").cloned()));
    assert_eq!(gone, [json!([{"id": 1}])]);
    assert!(!ann.heard("s3cret") && ann.resets() == ["new", "new"]);
}

#[tokio::test]
async fn memberships_that_never_stop_changing_starve_no_one_and_leak_nothing() {
    let (db, wake) =
        read_only(&format!("{}; create table stop (id int primary key)", schema())).await;
    // A project's task is secret exactly while the seat is away.
    let churn = async |project: i32| {
        db.run(&format!("insert into task values ({project}, {project}, '')")).await;
        db.run(&format!(
            "do $$ begin while not exists (select from stop) loop
                 update task set body = random()::text where id = {project}; insert into seat values ('ann', {project}); commit;
                 perform pg_sleep(0.005);
                 delete from seat where project = {project}; commit;
                 update task set body = 's3cret' where id = {project}; commit;
                 perform pg_sleep(0.005);
             end loop; end $$"
        ))
        .await;
    };
    let watch = async {
        let request = json!({"subsets": [{"table": "task"}, {"table": "seat"}, {"id": "twin", "table": "task"}]});
        let mut ann = wake.member("ann").await;
        ann.invariant = |ann| {
            let projects =
                |subset| in_order(ann.rows(subset).iter().map(|row| row["project"].clone()));
            assert_eq!((projects("task"), projects("twin")), (projects("seat"), projects("seat")));
        };
        for round in 0..30 {
            ann.subscribe(request.clone()).await;
            if round % 10 == 9 {
                ann.resume().await;
            }
        }
        db.run("insert into stop values (1)").await;
        ann
    };
    let (mut ann, ..) = tokio::join!(watch, churn(3), churn(4), churn(5));
    ann.converge(&db, "seat").await;
    ann.converge_on("task", db.rows(ANNS).await).await;
    assert!(!ann.heard("s3cret"));
}

#[tokio::test]
async fn resuming_sends_the_difference_and_replays_nothing_that_was_lost() {
    let (db, wake) = read_only(&schema()).await;
    let mut replica = wake.member("ann").await.subscribed(tasks()).await;
    let mut changes =
        wake.member("ann").await.subscribed(merged(&tasks(), json!({"snapshot": false}))).await;
    db.run("insert into seat values ('bob', 1); update task set body = 'missed'").await;
    for client in [&mut replica, &mut changes] {
        client.resume().await;
        assert_eq!(client.all("TXN").len(), 1);
    }

    for step in [
        "update task set body = 's3cret' where id = 2",
        "update task set body = '' where id = 2",
        "insert into seat values ('ann', 2)",
        "update task set body = 'gained' where id = 2",
    ] {
        db.run(step).await;
    }
    let before = replica.all("SNAPSHOT").len();
    replica.resume().await;
    changes.resume().await;
    let sent = replica.all("SNAPSHOT").split_off(before).into_iter();
    let sent = Vec::from_iter(sent.flat_map(|frame| frame["rows"].as_array().unwrap().clone()));
    assert_eq!(sent, [json!({"id": 2, "project": 2, "body": "gained"})]);
    assert_eq!(replica.rows("task"), db.rows(ANNS).await);
    assert!(changes.heard("gained") && changes.errors() == json!({}));

    db.run("insert into seat values ('ann', 3); insert into task values (3, 3, 's3cret')").await;
    db.run("delete from seat where project = 3").await;
    let replay = merged(&tasks(), json!({"from": {"lsn": replica.lsn}}));
    let replay = wake.member("ann").await.subscribed(replay).await;
    replica.resume().await;
    changes.resume().await;
    assert_eq!((replica.resets(), replica.rows("task")), (vec!["new".into()], db.rows(ANNS).await));
    assert_eq!(
        [changes.errors(), replay.errors()],
        [(); 2].map(|()| json!({"task": "lsn_unavailable"}))
    );
    assert!(![replica, changes, replay].iter().any(|client| client.heard("s3cret")));
}

#[tokio::test]
async fn a_membership_brings_no_row_that_a_policy_hid_just_before() {
    let (db, wake) =
        read_only(&format!("{}; update task set body = 's3cret' where id = 2", schema())).await;
    let (mut ann, session) =
        (wake.member("ann").await.subscribed(tasks()).await, db.session().await);
    session.run("create policy plain on task as restrictive using (body = '')").await.unwrap();
    session.run("insert into seat values ('ann', 2)").await.unwrap();
    ann.subscribe(tasks()).await;
    assert!(!ann.heard("s3cret") && ann.rows("task").len() == 1);
}

#[tokio::test]
async fn changes_alone_follow_a_membership() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann =
        wake.member("ann").await.subscribed(merged(&tasks(), json!({"snapshot": false}))).await;
    db.run("update task set body = 's3cret' where id = 2").await;
    db.run("update task set body = 'welcome' where id = 2; update seat set project = 2").await;
    db.run("update task set body = case id when 1 then 's3cret' else 'last' end").await;
    ann.until_heard("last").await;
    let kinds = Vec::from_iter(ann.all("TXN").iter().map(|txn| txn["changes"][0]["type"].clone()));
    assert_eq!(kinds, ["INSERT", "UPDATE"]);
    assert!(!ann.heard("s3cret"));
}

#[tokio::test]
async fn what_happens_to_the_inner_table_reaches_the_outer_one() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(tasks()).await;
    for (ddl, visible) in [
        ("alter table seat rename to chair; update chair set project = 2", "id = 2"),
        ("truncate chair", "false"),
        ("insert into chair values ('ann', 1)", "id = 1"),
        ("alter table chair alter project type int using 2", "id = 2"),
        ("alter table chair enable row level security", "false"),
    ] {
        // Postgres retypes no column that a policy uses.
        let policy = format!(
            "create policy seated on task using (project in (select project from chair where person = {ME}))"
        );
        db.run(&if ddl.contains(" type ") {
            format!("drop policy seated on task; {ddl}; {policy}")
        } else {
            ddl.into()
        })
        .await;
        ann.converge_on("task", db.rows(&format!("(select * from task where {visible})")).await)
            .await;
    }
    db.run("select pgwake.disable('chair'); alter table chair disable row level security").await;
    ann.converge_on("task", db.rows("(select * from task where id = 2)").await).await;
    assert_eq!(ann.all("RESET").pop().unwrap()["follow"], "queried");
}

#[tokio::test]
async fn changes_alone_follow_a_nested_membership() {
    let (db, wake) = read_only(&format!(
        "{}; create table crew (person text primary key); alter table seat enable row level security;
         create policy active on seat using (person in (select person from crew))",
        schema()
    ))
    .await;
    let mut ann =
        wake.member("ann").await.subscribed(merged(&tasks(), json!({"snapshot": false}))).await;
    db.run("update task set body = 's3cret'").await;
    db.run("insert into crew values ('ann'); update task set body = 'welcome'").await;
    ann.until_heard("welcome").await;
    db.run("update seat set project = 2; update task set body = case id when 1 then 's3cret' else 'last' end").await;
    ann.until_heard("last").await;
    assert!(!ann.heard("s3cret") && ann.errors() == json!({}));
}

#[tokio::test]
async fn rules_of_an_inner_table_that_were_put_back_open_no_past() {
    let (db, mut wake) = read_only(&schema()).await;
    let mut ann = wake.member("ann").await.subscribed(tasks()).await;
    wake.stop().await;
    db.run("alter table seat enable row level security").await;
    db.run("insert into task values (3, 1, 's3cret'); delete from task where id = 3").await;
    db.run("alter table seat disable row level security").await;
    wake.start().await;
    ann.resume().await;
    assert!(!ann.heard("s3cret") && ann.resets() == ["new", "access"]);
}

#[tokio::test]
async fn a_subset_that_waits_for_a_lock_holds_up_no_membership() {
    let (db, wake) = read_only(&format!("{}; {NOTE}", schema())).await;
    let (mut ann, migration) =
        (wake.member("ann").await.subscribed(tasks()).await, db.session().await);
    migration.run("begin; lock table note").await.unwrap();
    ann.send("SUBSCRIBE", json!({"subsets": [{"table": "task"}, {"table": "note"}], "ref": 1}))
        .await;
    ann.until("RESET").await;
    db.run("update seat set project = 2").await;
    ann.converge_on("task", db.rows(ANNS).await).await;
    migration.run("commit").await.unwrap();
    while ann.until("READY").await["ref"] != 1 {}
    assert_eq!(ann.handles.len(), 2);
}

#[tokio::test]
async fn a_row_that_a_write_hides_from_itself_is_not_taken_for_deleted() {
    let (db, wake) = writable(&format!(
        "{}; create table step (id int primary key, task int references task on delete cascade);
         alter table step enable row level security; create policy any_step on step using (true);
         insert into step values (1, 1)",
        schema()
    ))
    .await;
    let mut ann = wake.member("ann").await.subscribed(json!({})).await;
    let [seat, task, step] =
        ["seat", "task", "step"].map(|table| delete(table, &ann.rows(table)[0]));
    let answer = ann.write(&[seat.clone(), task.clone()]).await;
    assert_eq!((&answer["code"], &answer["change"]), (&json!("forbidden"), &json!(1)));
    ann.accepted(&[task, step, seat]).await;
    assert_eq!(db.value("select array_agg(id) from task").await, json!([2]));
}

#[tokio::test]
async fn changes_alone_stay_consistent_in_the_transaction_that_gives_access() {
    let (db, wake) = read_only(&schema()).await;
    let mut ann =
        wake.member("ann").await.subscribed(merged(&tasks(), json!({"snapshot": false}))).await;
    db.run(
        "insert into seat values ('ann', 2); insert into task values (5, 2, ''), (6, 2, '');
         update task set body = 'new' where id = 5; delete from task where id = 6",
    )
    .await;
    let txn = ann.until("TXN").await;
    let kinds =
        Vec::from_iter(txn["changes"].as_array().unwrap().iter().map(|it| it["type"].clone()));
    assert_eq!(kinds, ["INSERT", "INSERT", "UPDATE", "DELETE"]);
}
