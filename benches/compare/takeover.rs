//! How long commits are held up for a subscriber on another instance when something fails.

use crate::database::{self, EVENT, insert_rows};
use crate::report::{Row, Target};
use crate::server::{Kind, Server};
use crate::subscriber::Subscriber;
use crate::{rounds, support::*};
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

const FAULTS: [&str; 4] = [
    "the publisher is stopped",
    "the publisher is killed",
    "the publisher freezes",
    "the stream's leader is killed",
];

pub async fn run() -> Vec<Row> {
    let (db, mut rows) = (database::start(EVENT).await, Vec::new());
    for (place, fault) in FAULTS.into_iter().enumerate() {
        let mut row =
            Row::new(format!("longest delay when {fault}"), "ms", "no fault", Target::None);
        for _ in 0..rounds() {
            db.run("truncate event").await;
            let server = Server::start(Kind::Shared, &db).await;
            let mut subscriber = server.subscribers(1).await.remove(0);
            let Server::Shared { publisher, nats, .. } = &server else { unreachable!() };
            let leader = nats.leader().await;
            let calm = longest_delay(&db, &mut subscriber, 0).await;
            match place {
                3 => nats.kill(leader).await,
                _ => publisher.signal([Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP][place]),
            }
            row.add(longest_delay(&db, &mut subscriber, 1).await, calm);
        }
        rows.push(row);
    }
    rows
}

/// Of 50 commits, each made 10 ms after the one before has arrived.
async fn longest_delay(db: &Postgres, subscriber: &mut Subscriber, turn: usize) -> f64 {
    let (session, mut longest) = (db.session().await, Duration::ZERO);
    for number in 50 * turn..50 * (turn + 1) {
        let began = Instant::now();
        session.run(&insert_rows(&number.to_string(), &number.to_string())).await.unwrap();
        subscriber.expect(number..number + 1).await;
        longest = longest.max(began.elapsed());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    longest.as_secs_f64() * 1e3
}
