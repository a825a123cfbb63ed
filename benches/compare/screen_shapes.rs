//! Screens at 50 times the viewers and 10 times the rows, and in shapes other than the tracker's.

use crate::database;
use crate::process::{cpu_seconds, resident_megabytes};
use crate::report::{Row, Target};
use crate::screens::tracker;
use crate::server::{pid, start_pgwake};
use crate::subscriber::{Subscriber, is_a};
use crate::support::*;
use futures::{StreamExt, stream};
use std::time::{Duration, Instant};

const TRANSACTIONS: usize = 500;
const TIMED_CHANGES: usize = 300;

fn tracker_screen(workspace: usize) -> Value {
    json!({"patches": true, "subsets": [
        {"table": "issue", "where": "workspace = $1 and is_open", "params": [workspace],
         "orderBy": "updated_at desc", "limit": 50},
        {"table": "person", "parent": "issue"},
        {"table": "comment", "parent": "issue", "orderBy": "created_at desc", "limit": 3},
    ]})
}

/// For each transaction, the server's CPU-ms and its reads of `comment`. Then its megabytes.
async fn steadily(db: &Postgres, issues: usize, viewers: usize) -> [f64; 3] {
    let wake = start_pgwake(db).await;
    let open = async |viewer: usize| {
        let mut subscriber =
            Subscriber::asking(wake.port, viewer % 1_000, tracker_screen(viewer % 100)).await;
        subscriber.until("READY").await;
        subscriber
    };
    let subscribers: Vec<_> = stream::iter(0..viewers).map(open).buffered(8).collect().await;
    let mark = new_id().to_string().replace('"', "");
    let listening = subscribers.into_iter().map(|mut subscriber| {
        let mark = mark.clone();
        tokio::spawn(async move {
            while !subscriber.frame().await.contains(&mark) {}
            subscriber
        })
    });
    let (listening, session) = (Vec::from_iter(listening), db.session().await);
    let reads = "(select coalesce(sum(calls), 0) from pg_stat_statements where query like 'select%comment% r0 %')";
    let counts = async || [1e3 * cpu_seconds(pid(&wake)), db.value(reads).await.as_f64().unwrap()];
    let (before, mut pace) = (counts().await, tokio::time::interval(Duration::from_millis(10)));
    for _ in 0..TRANSACTIONS {
        pace.tick().await;
        session.run(&format!("call work({issues})")).await.unwrap();
    }
    let last = format!(
        "update issue set updated_at = now(), is_open = true, title = '{mark}' where id < 100"
    );
    session.run(&last).await.unwrap();
    let _still_open = futures::future::try_join_all(listening).await.unwrap();
    let [cpu, reads] = counts().await;
    let each = |total: f64| total / TRANSACTIONS as f64;
    [each(cpu - before[0]), each(reads - before[1]), resident_megabytes(pid(&wake))]
}

async fn counting_statements(issues: usize) -> Postgres {
    let db = database::start(&tracker(issues)).await;
    // Each read has a text of its own, and a full table would forget their counts.
    db.restart_with(
        "shared_preload_libraries = pg_stat_statements\npg_stat_statements.max = 100000",
    );
    db.run("create extension pg_stat_statements").await;
    db
}

pub async fn at_scale() -> Vec<Row> {
    let units = ["CPU-ms per transaction", "queries per transaction", "MB"];
    let rows_for = |work: &str, baseline, targets: [f64; 3]| {
        Vec::from_iter(
            units
                .iter()
                .zip(targets)
                .map(|(unit, most)| Row::new(work, unit, baseline, Target::AtMost(most))),
        )
    };
    let mut rows = rows_for("5,000 viewers of 100 screens", "100 viewers", [10.0, 1.2, 10.0]);
    rows.extend(rows_for("100 screens of 1,000,000 issues", "100,000", [1.5, 1.3, 1.5]));
    let (small, large) = (counting_statements(100_000).await, counting_statements(1_000_000).await);
    for _ in 0..crate::rounds() {
        let usual = steadily(&small, 100_000, 100).await;
        let ours = [steadily(&small, 100_000, 5_000).await, steadily(&large, 1_000_000, 100).await];
        let figures = ours.into_iter().flatten().zip(usual.into_iter().cycle());
        rows.iter_mut().zip(figures).for_each(|(row, (ours, usual))| row.add(ours, usual));
    }
    rows
}

const ITEMS: &str = "
    create table item (id int primary key, parent int, rank int, name text collate \"en-x-icu\", points int);
    insert into item select n, n / 5, n, md5(n::text), 1 from generate_series(0, 199999) n;
    create index on item (rank, id); create index on item (name, id); create index on item (parent, rank, id);
    analyze";

/// SQL, for a number that counts up.
type Change = fn(usize) -> String;

/// Each with a change that shows in it.
fn shapes() -> Vec<(&'static str, Value, Change)> {
    let window =
        |order: &str, limit: usize| json!({"table": "item", "orderBy": order, "limit": limit});
    let child = |id: &str, parent: &str| {
        merged(&window("rank", 3), json!({"id": id, "parent": parent, "on": {"parent": "id"}}))
    };
    let groups = json!({"table": "item", "where": "parent < 10000", "groupBy": ["parent"],
                        "aggregates": {"n": "count(*)", "points": "sum(points)"}});
    vec![
        ("a window in collated order", json!([window("name", 50)]), |n| {
            format!(
                "update item set name = '0000 ' || {} where id = 100000 + {n} % 50000",
                9_999_999 - n
            )
        }),
        ("a window that is emptied like a queue", json!([window("rank desc", 50)]), |_| {
            "delete from item where id = (select id from item order by rank desc limit 1)".into()
        }),
        ("a window of 5,000", json!([window("rank", 5_000)]), |n| {
            format!("update item set rank = -{n} - 1 where id = 50000 + {n}")
        }),
        ("10,000 groups", json!([groups]), |n| {
            format!("update item set points = points + 1 where id = {n} * 7 % 50000")
        }),
        (
            "three levels of children",
            json!([window("rank", 20), child("a", "item"), child("b", "a"), child("c", "b")]),
            |n| format!("update item set rank = -{n} - 1000000 where id = 100 + {n} % 1500"),
        ),
    ]
}

/// The mean milliseconds from a statement to its effect. Most changes may be quick and some slow.
async fn time(
    db: &Postgres,
    wake: &Sidecar,
    subsets: &Value,
    changes: impl Iterator<Item = String>,
) -> f64 {
    let session = db.session().await;
    let mut subscriber =
        Subscriber::asking(wake.port, 0, json!({"subsets": subsets, "patches": true})).await;
    subscriber.until("READY").await;
    let (began, ends) = (Instant::now(), |frame: &str| is_a("TXN", frame) || is_a("READY", frame));
    for change in changes.take(TIMED_CHANGES) {
        session.run(&change).await.unwrap();
        while !ends(&subscriber.frame().await) {}
    }
    1e3 * began.elapsed().as_secs_f64() / TIMED_CHANGES as f64
}

pub async fn other_shapes() -> Vec<Row> {
    let db = database::start(ITEMS).await;
    let (wake, mut rows, mut numbers) = (start_pgwake(&db).await, Vec::new(), 0..);
    for (shape, subsets, change) in shapes() {
        let mut row = Row::new(
            format!("a change to {shape}"),
            "ms",
            "to the whole table",
            Target::AtMost(5.0),
        );
        for _ in 0..crate::rounds() {
            let ours = time(&db, &wake, &subsets, numbers.by_ref().map(change)).await;
            row.add(
                ours,
                time(&db, &wake, &json!([{"table": "item"}]), numbers.by_ref().map(change)).await,
            );
        }
        rows.push(row);
    }
    rows
}
