//! Work whose cost must follow the change and not the rest, each at two sizes ten times apart.

use crate::database::{self, ME};
use crate::process::{bytes_read, cpu_seconds};
use crate::report::{Row, Target};
use crate::server::{pid, start_pgwake};
use crate::subscriber::{Subscriber, is_a, payload};
use crate::{rounds, support::*};
use futures::future::join_all;
use futures::{StreamExt, stream};
use std::time::Instant;

const FLAT: Target = Target::AtMost(2.0);
const ISSUES_A_ROUND: usize = 20;

/// `measure` gives a figure for each round.
async fn compare(
    (work, unit): (&str, &'static str),
    (baseline, small): (&'static str, usize),
    target: Target,
    measure: impl AsyncFn(usize) -> Vec<f64>,
) -> Row {
    let mut row = Row::new(work, unit, baseline, target);
    (row.theirs, row.ours) = (measure(small).await, measure(10 * small).await);
    row
}

pub async fn run() -> Vec<Row> {
    let (cpu, queries) = ("CPU-ms", "statements");
    let among = async |issues| new_issue(issues, 200).await.0;
    vec![
        compare(("New issue, 200 users", queries), ("20 users", 20), FLAT, async |users| {
            new_issue(10_000, users).await.1
        })
        .await,
        compare(("New issue among 800", cpu), ("80", 80), FLAT, among).await,
        compare(("New issue among 1,000,000", cpu), ("100,000", 100_000), FLAT, among).await,
        compare(
            ("Load beside others' 100,000 parents", "ms"),
            ("10,000", 10_000),
            FLAT,
            others_parents,
        )
        .await,
        compare(
            ("Load and resume 50 of 100,000 by a subquery", "ms"),
            ("10,000", 10_000),
            FLAT,
            narrow_subquery,
        )
        .await,
        compare(
            ("Update 100 rows for each of 400 users", cpu),
            ("40 users", 40),
            Target::AtMost(15.0),
            bulk_update,
        )
        .await,
        compare(
            ("Resume 20,000 rows after a new membership", "bytes"),
            ("2,000", 2_000),
            FLAT,
            resume_difference,
        )
        .await,
        compare(("30 resume behind 45 MB", "MB read"), ("3", 3), FLAT, resume_together).await,
        compare(
            ("Three idle migrations, 10,000 rows", "bytes"),
            ("1,000", 1_000),
            FLAT,
            idle_migrations,
        )
        .await,
        compare(
            ("Subscribe after a temporary table, 300 tables", "ms"),
            ("30", 30),
            Target::AtMost(5.0),
            temporary_table,
        )
        .await,
        compare(
            ("Write during a load of 1,000,000 rows", "ms"),
            ("100,000", 100_000),
            FLAT,
            write_during_a_load,
        )
        .await,
    ]
}

/// Users 0 to 999 are members of organisation 1. Comments are visible if their issue is.
async fn tracker(issues: usize, more: &str) -> (Postgres, Sidecar) {
    let db = database::start(&format!(
        "create table member (person int, org int, primary key (person, org));
         create table issue (id int primary key, org int, at int); create index on issue (org, at);
         create table comment (id int primary key, issue int, n int, body text); create index on comment (issue);
         insert into member select g, 1 from generate_series(0, 999) g;
         insert into issue select g, 1, g from generate_series(1, {issues}) g;
         insert into comment select g, g, g, repeat('c', 100) from generate_series(1, 50) g;
         alter table issue enable row level security; alter table comment enable row level security;
         create policy members on issue using (org in (select org from member where person = {ME}));
         create policy parent on comment using (exists (select from issue where issue.id = comment.issue));
         {more}; analyze"
    ))
    .await;
    let wake = start_pgwake(&db).await;
    (db, wake)
}

fn asking_for(table: &str) -> Value {
    json!({"subsets": [{"table": table}]})
}

/// Each with the request by which it would resume.
async fn users(wake: &Sidecar, count: usize, request: &Value) -> Vec<(Subscriber, Value)> {
    let subscribe = async |user| {
        let mut subscriber = Subscriber::asking(wake.port, user, request.clone()).await;
        let ready = payload(&subscriber.until("READY").await);
        let from = json!({"lsn": ready["lsn"], "handles": ready["handles"]});
        (subscriber, merged(request, json!({"from": from})))
    };
    stream::iter(0..count).map(subscribe).buffered(16).collect().await
}

/// All that comes before the answer to a `SUBSCRIBE` with a `ref`.
async fn bytes_until_answered(subscriber: &mut Subscriber) -> usize {
    let mut bytes = 0;
    loop {
        let frame = subscriber.frame().await;
        bytes += frame.len();
        if is_a("READY", &frame) && !payload(&frame)["ref"].is_null() {
            return bytes;
        }
    }
}

fn millis_since(began: Instant) -> f64 {
    began.elapsed().as_secs_f64() * 1e3
}

async fn each_round(mut measure: impl AsyncFnMut(usize) -> f64) -> Vec<f64> {
    let mut figures = Vec::new();
    for round in 0..rounds() {
        figures.push(measure(round).await);
    }
    figures
}

/// The CPU and the statements for one issue and its first comment.
async fn new_issue(issues: usize, count: usize) -> (Vec<f64>, Vec<f64>) {
    let (db, wake) = tracker(issues, "").await;
    let (mut clients, session) =
        (users(&wake, count, &asking_for("comment")).await, db.session().await);
    session.run("set log_statement = none").await.unwrap();
    db.set("log_statement", "all").await;
    let statements = || {
        ["LOG:  statement", "LOG:  execute"]
            .map(|mark| db.log().matches(mark).count())
            .iter()
            .sum::<usize>()
    };
    let mut counts = Vec::new();
    let cpu = each_round(async |round| {
        let (cpu, before) = (cpu_seconds(pid(&wake)), statements());
        for id in (0..ISSUES_A_ROUND).map(|index| 2_000_000 + round * ISSUES_A_ROUND + index) {
            session.run(&format!("insert into issue values ({id}, 1)")).await.unwrap();
            session.run(&format!("insert into comment values ({id}, {id}, {id})")).await.unwrap();
            join_all(clients.iter_mut().map(|(client, _)| client.expect(id..id + 1))).await;
        }
        counts.push((statements() - before) as f64 / ISSUES_A_ROUND as f64);
        (cpu_seconds(pid(&wake)) - cpu) * 1e3 / ISSUES_A_ROUND as f64
    });
    (cpu.await, counts)
}

async fn others_parents(issues: usize) -> Vec<f64> {
    let policy = format!(
        "alter table issue disable row level security; update issue set org = 2 where id > 50;
         alter policy parent on comment using (
             (select org from issue where issue.id = comment.issue) in (select org from member where person = {ME}))"
    );
    let (db, wake) = tracker(issues, &policy).await;
    each_round(async |round| {
        let began = Instant::now();
        let (mut client, _) = users(&wake, 1, &asking_for("comment")).await.remove(0);
        let millis = millis_since(began);
        db.run(&format!("delete from issue where id = {}", 100 + round)).await;
        db.run(&format!("update comment set n = {round} where id = 1")).await;
        assert!(is_a("TXN", &client.frame().await), "another tenant's change caused a message");
        millis
    })
    .await
}

async fn narrow_subquery(issues: usize) -> Vec<f64> {
    let (_db, wake) = tracker(issues, "alter table comment disable row level security").await;
    let condition = "issue in (select id from issue where org = $1 and at >= $2 and at < $3)";
    each_round(async |round| {
        let subset =
            json!({"table": "comment", "where": condition, "params": [1, round, round + 50]});
        let began = Instant::now();
        let (_, again) = users(&wake, 1, &json!({"subsets": [subset]})).await.remove(0);
        users(&wake, 1, &again).await;
        millis_since(began)
    })
    .await
}

async fn bulk_update(count: usize) -> Vec<f64> {
    let db = database::start(&format!(
        "create table task (id int primary key, owner int, n int, body text); create index on task (owner);
         alter table task enable row level security; create policy own on task using (owner = {ME});
         insert into task select g, g / 100, 0, repeat('x', 100) from generate_series(0, {count} * 100 - 1) g"
    ))
    .await;
    let wake = start_pgwake(&db).await;
    let mut clients = users(&wake, count, &asking_for("task")).await;
    each_round(async |_| {
        let before = cpu_seconds(pid(&wake));
        db.run("update task set n = n + 1").await;
        join_all(clients.iter_mut().map(|(client, _)| client.until("TXN"))).await;
        (cpu_seconds(pid(&wake)) - before) * 1e3
    })
    .await
}

fn comments(count: usize) -> String {
    format!(
        "insert into comment select g, 1 + g % 50, g, repeat('c', 100) from generate_series(51, {count}) g"
    )
}

async fn resume_difference(rows: usize) -> Vec<f64> {
    let (db, wake) = tracker(50, &comments(rows)).await;
    each_round(async |round| {
        let (_, again) = users(&wake, 1, &asking_for("comment")).await.remove(0);
        let id = 1_000_000 + round;
        let gained = format!(
            "insert into issue values ({id}, {id}); insert into comment values ({id}, {id})"
        );
        db.run(&gained).await;
        db.run(&format!("insert into member values (0, {id})")).await;
        let mut client = Subscriber::asking(wake.port, 0, merged(&again, json!({"ref": 1}))).await;
        bytes_until_answered(&mut client).await as f64
    })
    .await
}

async fn resume_together(count: usize) -> Vec<f64> {
    let (db, wake) = tracker(50, "").await;
    each_round(async |round| {
        let requests = Vec::from_iter(users(&wake, count, &asking_for("comment")).await.into_iter().map(|(_, again)| again));
        db.run(&format!(
            "do $$ begin for n in 1..450 loop
                 insert into comment select ({round} * 1000 + n) * 100 + g, 0, 0, repeat('y', 900) from generate_series(0, 99) g;
                 commit;
             end loop; end $$"
        ))
        .await;
        users(&wake, 1, &asking_for("issue")).await;
        let before = bytes_read(pid(&wake));
        let resume = async |(user, again)| Subscriber::asking(wake.port, user, again).await.until("READY").await;
        join_all(requests.into_iter().enumerate().map(resume)).await;
        (bytes_read(pid(&wake)) - before) / 1e6
    })
    .await
}

async fn idle_migrations(rows: usize) -> Vec<f64> {
    let (db, wake) = tracker(50, &comments(rows)).await;
    let (mut client, _) = users(&wake, 1, &asking_for("comment")).await.remove(0);
    each_round(async |round| {
        db.run(&format!("create role r{round}; grant select on member to r{round}")).await;
        db.run(&format!("alter table comment alter body set statistics {}", 200 + round)).await;
        db.run(&format!("alter table member add c{round} date")).await;
        client.send("SUBSCRIBE", merged(&asking_for("comment"), json!({"ref": 1}))).await;
        bytes_until_answered(&mut client).await as f64
    })
    .await
}

async fn temporary_table(tables: usize) -> Vec<f64> {
    let tables = (0..tables)
        .map(|number| format!("create table t{number} (id int primary key, body text);"));
    let db = database::start(&String::from_iter(tables)).await;
    let (wake, session) = (start_pgwake(&db).await, db.session().await);
    session.run("create temporary table first (id int)").await.unwrap();
    users(&wake, 1, &asking_for("t0")).await;
    each_round(async |round| {
        session.run(&format!("create temporary table scratch{round} (id int)")).await.unwrap();
        let began = Instant::now();
        users(&wake, 1, &asking_for("t0")).await;
        millis_since(began)
    })
    .await
}

/// From sending a write to its answer, once the rows have begun to come, while another table is locked.
async fn write_during_a_load(rows: usize) -> Vec<f64> {
    let db = database::start(&format!(
        "create table small (id int primary key); create table locked (like small including all);
         create table big (id int primary key, body text);
         insert into big select g, repeat('x', 100) from generate_series(1, {rows}) g"
    ))
    .await;
    Sidecar::new(&db.url()).succeeds(&["enable", "small", "--writable"]).await;
    let (wake, holder) = (start_pgwake(&db).await, db.session().await);
    holder.run("begin; lock table locked").await.unwrap();
    each_round(async |round| {
        let (mut client, _) = users(&wake, 1, &asking_for("small")).await.remove(0);
        let subsets = ["small", "locked", "big"].map(|table| json!({"table": table}));
        client.send("SUBSCRIBE", json!({"subsets": subsets})).await;
        client.until("SNAPSHOT").await;
        let began = Instant::now();
        client
            .send(
                "TXN",
                json!({"id": new_id(), "changes": [insert("small", json!({"id": round}))]}),
            )
            .await;
        client.until("TXN_ACCEPTED").await;
        millis_since(began)
    })
    .await
}
