//! Policies that look up a parent by its key, with more parents than pgwake holds.

use crate::permissions::ME;
use crate::support::*;

/// A comment is visible if its issue is, and an issue if its project is.
fn schema() -> String {
    format!(
        "create table seat (person text, org int, primary key (person, org));
         create table project (id int primary key, org int, is_open bool default true);
         create table issue (id int primary key, project int, title text);
         create table comment (id int primary key, issue int, body text default '');
         create table clock (step int primary key);
         alter table project enable row level security; alter table issue enable row level security;
         alter table comment enable row level security;
         create policy seated on project using (is_open and org in (select org from seat where person = {ME}));
         create policy parent on issue using (exists (select from project p where p.id = issue.project));
         create policy parent on comment using (exists (select from issue i where i.id = comment.issue));
         insert into seat values ('ann', 1), ('bob', 2);
         insert into project select g, 1 + g % 2 from generate_series(0, 5) g;
         insert into issue select g, g % 6 from generate_series(0, 11) g;
         insert into comment select g, g % 12 from generate_series(0, 23) g"
    )
}

async fn holding(parents: &'static str) -> (Postgres, Sidecar) {
    let (db, mut wake) = read_only(&schema()).await;
    wake.stop().await;
    wake.flags.extend(["--max-held-parents", parents]);
    wake.start().await;
    (db, wake)
}

fn comments() -> Value {
    json!({"subsets": [{"table": "comment"}]})
}

async fn visible_to(db: &Postgres, person: &str) -> Vec<Value> {
    db.rows(&format!(
        "(select c.* from comment c join issue i on i.id = c.issue join project p on p.id = i.project
          join seat using (org) where is_open and person = '{person}')"
    ))
    .await
}

#[tokio::test]
async fn a_parent_that_brings_no_row_causes_no_message() {
    for held in ["1", "1000"] {
        let (db, wake) = holding(held).await;
        let mut ann = wake.member("ann").await.subscribed(comments()).await;
        let before = ann.messages.len();
        db.run("insert into issue values (20, 0), (21, 1)").await;
        db.run(
            "update issue set title = 'renamed'; update project set is_open = false where id = 1",
        )
        .await;
        db.run("insert into comment values (31, 21, 's3cret')").await;
        db.run("insert into issue values (22, 0); insert into comment values (30, 20), (32, 22)")
            .await;
        ann.converge_on("comment", visible_to(&db, "ann").await).await;
        let kinds = Vec::from_iter(ann.messages[before..].iter().map(|message| &message["type"]));
        assert_eq!(kinds, ["TXN"], "{held}");
    }
}

#[tokio::test]
async fn a_new_parent_takes_the_same_queries_for_any_number_of_users() {
    let (db, wake) = holding("1").await;
    db.run("insert into seat select 'u' || g, 1 from generate_series(1, 20) g").await;
    let mut users = Vec::new();
    for user in 1..=20 {
        users.push(wake.member(&format!("u{user}")).await.subscribed(comments()).await);
    }
    db.set("log_statement", "all").await;
    db.run("insert into issue values (20, 0); insert into comment values (30, 20, 'first')").await;
    for user in &mut users {
        user.until_heard("first").await;
    }
    // The comments of that issue, the issue itself, and its project.
    assert!((1..=3).contains(&db.log().matches(" r0 where ").count()), "{}", db.log());
}

#[tokio::test]
async fn a_locked_parent_table_holds_up_no_other_subset() {
    let (db, wake) = holding("1").await;
    let request = json!({"subsets": [{"table": "comment"}, {"table": "clock"}]});
    let (mut ann, migration) =
        (wake.member("ann").await.subscribed(request).await, db.session().await);
    migration.run("begin; lock table issue").await.unwrap();
    db.run("insert into comment values (30, 0, 'during'), (31, 1, 's3cret')").await;
    db.run("insert into clock values (1)").await;
    ann.converge(&db, "clock").await;
    assert!(!ann.handles.contains_key("comment"), "it is not told that its comments are behind");
    migration.run("commit").await.unwrap();
    ann.converge_on("comment", visible_to(&db, "ann").await).await;
    assert!(!ann.heard("s3cret") && ann.resets() == ["new", "new"]);
}

#[tokio::test]
async fn changes_only_wait_for_no_lock_until_their_parents_are_very_many() {
    let (db, wake) = holding("1").await;
    let request = merged(&comments(), json!({"snapshot": false}));
    let (mut ann, migration) =
        (wake.member("ann").await.subscribed(request).await, db.session().await);
    migration.run("begin; lock table issue").await.unwrap();
    db.run("insert into comment values (30, 0, 'during')").await;
    ann.until_heard("during").await;
    migration
        .run("insert into issue select g, 0 from generate_series(100, 100200) g; commit")
        .await
        .unwrap();

    db.run("insert into comment values (31, 1, 's3cret'), (32, 100200, 'fetched')").await;
    db.run("update issue set project = 1 where id = 0; update comment set body = 's3cret' where id = 30").await;
    db.run("insert into comment values (33, 2, 'last')").await;
    ann.until_heard("last").await;
    assert!(ann.heard("fetched") && !ann.heard("s3cret"));
}

fn random_change(rng: &mut fastrand::Rng, step: usize) -> String {
    let (project, issue, comment, org) = (rng.u8(..8), rng.u8(..16), rng.u8(..32), rng.u8(1..4));
    let person = rng.choice(["ann", "bob"]).unwrap();
    match rng.u8(..12) {
        0 => format!("insert into seat values ('{person}', {org}) on conflict do nothing"),
        1 => format!("delete from seat where person = '{person}' and org = {org}"),
        2 => format!(
            "insert into project values ({project}, {org}) on conflict (id) do update set org = {org}"
        ),
        3 => format!("update project set is_open = not is_open where id = {project}"),
        4..6 => format!(
            "insert into issue values ({issue}, {project}) on conflict (id) do update set project = {project}"
        ),
        6 => format!("delete from issue where id = {issue}"),
        7 => format!("delete from comment where id = {comment}"),
        8 => format!("update comment set body = '{step}' where issue = {issue}"),
        _ => format!(
            "insert into comment values ({comment}, {issue}, '{step}') on conflict (id) do update set issue = {issue}, body = '{step}'"
        ),
    }
}

/// With each number of held parents, sets are fetched from the start, from some step on, or never.
#[tokio::test]
async fn every_position_is_exact_as_parents_move_and_clients_come_and_go() {
    let rng = &mut fastrand::Rng::with_seed(setting("PGWAKE_TEST_SEED").unwrap_or(1));
    let steps = setting("PGWAKE_TEST_CASES").unwrap_or(120) as usize;
    for held in ["1", "6", "1000"] {
        let (db, wake) = holding(held).await;
        let request = json!({"subsets": [{"table": "comment"}, {"table": "clock"}]});
        let mut users = Vec::new();
        for person in ["ann", "bob"] {
            let mut user = wake.member(person).await;
            user.keeps_a_trail = true;
            users.push((
                person,
                user.subscribed(request.clone()).await,
                vec![visible_to(&db, person).await],
            ));
        }
        let session = db.session().await;
        for step in 1..=steps {
            let changes = Vec::from_iter((0..rng.usize(1..4)).map(|_| random_change(rng, step)));
            session
                .run(&format!("{}; insert into clock values ({step})", changes.join(";")))
                .await
                .unwrap();
            for (person, user, truths) in &mut users {
                truths.push(visible_to(&db, person).await);
                match rng.u8(..12) {
                    0 => user.resume().await,
                    1..5 => user.subscribe(request.clone()).await,
                    _ => {}
                }
            }
        }
        for (person, mut user, truths) in users {
            user.subscribe(request.clone()).await;
            assert_eq!(user.resets(), ["new", "new"]);
            for live in user.trail.iter().filter(|live| live.len() == 2) {
                let step = live["clock"].len();
                assert_eq!(
                    live["comment"], truths[step],
                    "{person} at step {step}, holding {held}"
                );
            }
            assert!(user.trail.len() > steps / 2);
        }
    }
}
