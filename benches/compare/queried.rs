//! What queried subsets cost Postgres: beside polling, while idle, and with many visitors on one view.

use crate::database::{self, ME};
use crate::process::cpu_seconds;
use crate::report::{Row, Target, percentile};
use crate::server::start_pgwake;
use crate::subscriber::{Subscriber, numbers};
use crate::{rounds, support::*};
use futures::{StreamExt, stream};
use std::time::{Duration, Instant};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

const USERS: usize = 1_000;
const TENANTS: usize = 100;
const CHANGES_A_SECOND: u32 = 100;
const SECONDS: u32 = 5;

/// User N is of tenant N % 100. `EXCEPTION` keeps the policy from being compiled.
fn schema() -> String {
    format!(
        "create table item (id int primary key, tenant int, n int default 0, body text);
         insert into item select g, g % {TENANTS}, 0, md5(g::text) from generate_series(0, 99999) g;
         create index on item (tenant);
         create function my_tenant() returns int language plpgsql stable as $$
             begin return {ME} % {TENANTS}; exception when others then return null; end $$;
         alter table item enable row level security;
         create policy own on item using (tenant = (select my_tenant()));
         create view latest as select id, n from item where tenant = 0 order by n desc, id limit 10;
         analyze item"
    )
}

/// Of all its processes but the one that writes the changes.
async fn postgres_seconds(db: &Postgres) -> f64 {
    let processes = db.value("array(select pid from pg_stat_activity where application_name <> 'writer' and pid <> pg_backend_pid())").await;
    processes.as_array().unwrap().iter().map(|pid| cpu_seconds(pid.as_u64().unwrap() as u32)).sum()
}

/// Tells of each number that a subscriber is sent, once its `READY` has come.
fn listen(
    subscribers: Vec<Subscriber>,
) -> (JoinSet<()>, mpsc::UnboundedReceiver<(usize, Instant)>) {
    let (mut tasks, (sender, heard)) = (JoinSet::new(), mpsc::unbounded_channel());
    for mut subscriber in subscribers {
        let sender = sender.clone();
        tasks.spawn(async move {
            loop {
                let found = Vec::from_iter(numbers(&subscriber.until("SNAPSHOT").await));
                if !found.is_empty() {
                    subscriber.until("READY").await;
                    found
                        .into_iter()
                        .for_each(|number| sender.send((number, Instant::now())).unwrap_or(()));
                }
            }
        });
    }
    (tasks, heard)
}

/// Change N gives a row of some tenant the number N. Returns when each was sent, and Postgres's CPU-ms a second.
async fn change(db: &Postgres, first: usize) -> (Vec<Instant>, f64) {
    let session = db.session().await;
    session.run("set application_name = writer").await.unwrap();
    let update =
        session.prepare("update item set n = $1 where id = $1 * 37 % 100000").await.unwrap();
    let (before, mut sent) = (postgres_seconds(db).await, Vec::new());
    let mut pace = tokio::time::interval(Duration::from_secs(1) / CHANGES_A_SECOND);
    for number in (first..).take((SECONDS * CHANGES_A_SECOND) as usize) {
        pace.tick().await;
        sent.push(Instant::now());
        session.execute(&update, &[&(number as i32)]).await.unwrap();
    }
    tokio::time::sleep(Duration::from_millis(500)).await;
    (sent, (postgres_seconds(db).await - before) * 1e3 / f64::from(SECONDS))
}

/// Postgres's CPU-ms for running each user's query once, prepared, with the role and claims set beside it.
async fn poll(db: &Postgres) -> f64 {
    let session = db.session().await;
    let pid: i32 = session.row("select pg_backend_pid()", &[]).await.unwrap().get(0);
    session
        .run("set role member; prepare poll (int) as select * from item where tenant = $1")
        .await
        .unwrap();
    let before = cpu_seconds(pid as u32);
    for user in 0..USERS {
        let claims = json!({"sub": user.to_string()});
        let sql = format!(
            "select set_config('request.jwt.claims', '{claims}', true); execute poll({})",
            user % TENANTS
        );
        assert!(session.simple_query(&sql).await.unwrap().len() > 1_000);
    }
    (cpu_seconds(pid as u32) - before) * 1e3
}

async fn runs(wake: &Sidecar) -> f64 {
    let count = async |reads| wake.metric(&format!("query_runs_total{{reads=\"{reads}\"}}")).await;
    count("all").await.unwrap() + count("rows").await.unwrap()
}

pub async fn run() -> Vec<Row> {
    let db = database::start(&schema()).await;
    db.run("select pgwake.enable('latest', key => '{id}')").await;
    let wake = start_pgwake(&db).await;
    let work = "1,000 users under a policy that is queried";
    let mut cpu = Row::new(
        format!("{work}, Postgres"),
        "CPU-ms a second",
        "polling each second",
        Target::AtMost(0.1),
    );
    let mut latency = Row::new(format!("{work}, p50"), "ms", "the target", Target::AtMost(1.0));
    let mut shared = Row::new(
        "1,000 visitors on a view, Postgres",
        "CPU-ms a second",
        "one visitor",
        Target::AtMost(1.2),
    );
    let mut firsts = (1..).step_by((SECONDS * CHANGES_A_SECOND) as usize);

    let subscribe = async |user| {
        let subset = json!({"table": "item", "where": "tenant = $1", "params": [user % TENANTS]});
        let mut subscriber =
            Subscriber::asking(wake.port, user, json!({"subsets": [subset]})).await;
        subscriber.until("READY").await;
        subscriber
    };
    let (users, mut heard) =
        listen(stream::iter(0..USERS).map(subscribe).buffered(16).collect().await);
    for first in firsts.by_ref().take(rounds()) {
        let (sent, ours) = change(&db, first).await;
        let mut delays = Vec::new();
        while delays.len() < sent.len() * USERS / TENANTS {
            let (number, at) = heard.recv().await.unwrap();
            delays.push((at - sent[number - first]).as_secs_f64() * 1e3);
        }
        let before = runs(&wake).await;
        cpu.add(ours, poll(&db).await);
        latency.add(percentile(&delays, 0.5), 50.0);
        tokio::time::sleep(Duration::from_secs(3)).await;
        assert_eq!(runs(&wake).await, before, "a query ran with no write");
    }
    drop(users);

    for (count, costs) in [(USERS, &mut shared.ours), (1, &mut shared.theirs)] {
        let visit = async |_| {
            let mut visitor = Subscriber::connect(wake.port).await;
            visitor.send("SUBSCRIBE", json!({"subsets": [{"table": "latest"}]})).await;
            visitor.until("READY").await;
            visitor
        };
        let (_visitors, mut heard) =
            listen(stream::iter(0..count).map(visit).buffered(16).collect().await);
        for first in firsts.by_ref().take(rounds()) {
            costs.push(change(&db, first).await.1);
            assert!(std::iter::from_fn(|| heard.try_recv().ok()).count() >= count);
        }
    }
    vec![cpu, latency, shared]
}
