//! Runs the statements that keep enabled tables fit to be followed, and pgwake's settings out of
//! the application's way.
//!
//! They run within a reading of the catalog, for which every `SUBSCRIBE` waits. And while one waits
//! for its lock, the application's own queries wait behind it. So they are rationed.

use super::TableOid;
use crate::client::backoff;
use crate::postgres::{Session, sqlstate};
use anyhow::Result;
use serde::Deserialize;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;

/// Instances take turns.
const PREAMBLE: &str =
    "set local lock_timeout = '200ms'; select pg_advisory_xact_lock(hashtext('pgwake repairs'))";
/// No further repair begins this long after the reading's first did.
const BUDGET: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(8);

#[derive(Deserialize)]
pub struct Repair {
    pub sql: String,
    /// The table that it locks, or of which it locks a partition.
    pub locks: Option<TableOid>,
    /// What someone undid, if this puts that back.
    pub damage: Option<String>,
    /// Otherwise, what to log once it is done.
    pub report: Option<String>,
}

#[derive(Default)]
pub struct Repairs {
    failed: HashMap<Hindrance, Failed>,
    last_failure: Option<Instant>,
}

#[derive(PartialEq, Eq, Hash)]
enum Hindrance {
    /// It holds back every repair of that table.
    Lock(TableOid),
    Statement(String),
}

struct Failed {
    count: u32,
    pause: Duration,
    at: Instant,
}

impl Repair {
    /// Those that come with no enabled table's description. They go first.
    pub async fn beyond_tables(session: &Session) -> Result<Vec<Repair>> {
        let row = session.row(include_str!("repairs.sql"), &[]).await?;
        Ok(serde_json::from_str(row.try_get(0)?)?)
    }

    fn hindrances(&self) -> impl Iterator<Item = Hindrance> {
        self.locks.map(Hindrance::Lock).into_iter().chain([Hindrance::Statement(self.sql.clone())])
    }
}

impl Repairs {
    /// Returns whether any was done.
    pub async fn run(
        &mut self,
        session: &Session,
        repairs: &[Repair],
        began: Instant,
        retries: bool,
    ) -> bool {
        let possible = repairs.iter().flat_map(Repair::hindrances);
        self.failed =
            possible.filter_map(|hindrance| self.failed.remove_entry(&hindrance)).collect();
        let mut queue = Vec::from_iter(repairs);
        queue.sort_by_cached_key(|repair| self.failure_of(repair).map(|failed| failed.at));
        let mut has_done_any = false;
        for repair in queue {
            let is_resting = self.failure_of(repair).is_some_and(|failed| {
                !retries
                    || failed.at.elapsed() < failed.pause
                    || self.last_failure.is_some_and(|at| at.elapsed() < FIRST_RETRY)
            });
            if !is_resting && began.elapsed() < BUDGET {
                has_done_any |= self.attempt(session, repair).await;
            }
        }
        has_done_any
    }

    fn failure_of(&self, repair: &Repair) -> Option<&Failed> {
        repair
            .hindrances()
            .filter_map(|hindrance| self.failed.get(&hindrance))
            .max_by_key(|failed| failed.at)
    }

    async fn attempt(&mut self, session: &Session, repair: &Repair) -> bool {
        let Repair { sql, locks, damage, report } = repair;
        let Err(error) = session.run(&format!("{PREAMBLE}; {sql}")).await else {
            for hindrance in repair.hindrances() {
                self.failed.remove(&hindrance);
            }
            if let Some(damage) = damage {
                tracing::warn!(
                    "{damage}; pgwake has put that right (to stop following a table, run `pgwake disable`)"
                );
            }
            if let Some(report) = report {
                tracing::warn!("{report}");
            }
            return true;
        };
        let hindrance = match (locks, sqlstate(&error)) {
            (Some(table), Some(&SqlState::LOCK_NOT_AVAILABLE)) => Hindrance::Lock(*table),
            _ => Hindrance::Statement(sql.clone()),
        };
        let count = 1 + self.failed.get(&hindrance).map_or(0, |failed| failed.count);
        if count == 1 {
            let task = damage
                .as_ref()
                .map_or(format!("`{sql}`"), |damage| format!("{damage}; mending it"));
            // Repairs read no rows, so the message can quote none.
            tracing::warn!("{task} failed, and will be tried again: {error:#}");
        }
        let at = *self.last_failure.insert(Instant::now());
        let pause = backoff(FIRST_RETRY, count, LAST_RETRY);
        self.failed.insert(hindrance, Failed { count, pause, at });
        false
    }
}
