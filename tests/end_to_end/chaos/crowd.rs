//! The clients and the plain SQL of a run.

use super::client::{Actor, Cue, Journal};
use super::model::USERS;
use super::oracle::flushed;
use super::traffic::{self, Seats};
use crate::support::*;
use fastrand::Rng;
use parking_lot::Mutex;
use std::sync::Arc;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

const SQL_WRITERS: usize = 2;

pub struct Remote {
    pub link: Proxy,
    pub journal: Arc<Mutex<Journal>>,
}

#[derive(Default)]
pub struct Crowd {
    pub remotes: Vec<Remote>,
    cues: watch::Sender<Cue>,
    clients: JoinSet<()>,
    sql_writers: JoinSet<()>,
    stop_sql: CancellationToken,
}

impl Crowd {
    pub async fn gather(db: &Postgres, port: u16, seats: Seats, rng: &mut Rng) -> Crowd {
        let mut crowd = Crowd::default();
        for user in &USERS {
            let (link, journal) = (Proxy::to(port).await, Arc::default());
            let actor = Actor::new(user, rng.u64(..), crowd.cues.subscribe(), Arc::clone(&journal));
            crowd.clients.spawn(actor.run(link.port));
            crowd.remotes.push(Remote { link, journal });
        }
        for _ in 0..SQL_WRITERS {
            crowd.sql_writers.spawn(traffic::write_sql(
                db.url(),
                seats,
                rng.fork(),
                crowd.stop_sql.clone(),
            ));
        }
        crowd
    }

    /// Returns once every client has all of its subsets, and has caught up with the present.
    pub async fn catch_up(&mut self, db: &Postgres) {
        let barrier = flushed(db).await;
        self.cues.send_modify(|cue| cue.barrier = barrier);
        self.until_all("the clients to catch up", |journal| journal.passed_barrier >= barrier)
            .await;
    }

    /// Returns once every write has its outcome, and every client has seen the last of them.
    pub async fn come_to_rest(&mut self, db: &Postgres) {
        self.stop_sql.cancel();
        std::mem::take(&mut self.sql_writers).join_all().await;
        self.cues.send_modify(|cue| cue.stops_writing = true);
        self.until_all("the last outcomes", |journal| journal.has_stopped_writing).await;
        // It flushes the commits that did not wait for that.
        db.run("update seat set amount = amount + 1; checkpoint").await;
        self.catch_up(db).await;
    }

    pub fn assert_is_well(&mut self) {
        if let Some(Err(error)) = self.clients.try_join_next().or(self.sql_writers.try_join_next())
        {
            std::panic::resume_unwind(error.into_panic());
        }
    }

    async fn until_all(&mut self, what: &str, holds: impl Fn(&Journal) -> bool) {
        eventually(what, async || {
            self.assert_is_well();
            self.remotes.iter().all(|remote| holds(&remote.journal.lock()))
        })
        .await;
    }
}
