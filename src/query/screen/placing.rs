//! Finds where in the log a snapshot lies.
//!
//! In general that takes a reading of the catalog, and a wait for the stream. But often every transaction
//! that has ended since the last snapshot is in the log already, which a count of them shows.

use crate::catalog::Catalog;
use crate::log::{Cut, Log};
use crate::postgres::Visibility;
use crate::protocol::Lsn;
use crate::query::scan::STREAM_TIMEOUT;
use crate::query::{Queries, QueryError};
use std::sync::Arc;
use tokio::time::timeout;

/// With more, some are likely to have been rolled back or to be of other tables.
const MAX_COUNTED: u64 = 64;
const MAX_WAL_BYTES: u64 = 4 << 20;

/// A snapshot whose transactions are all in the log, and were covered by a reading of the catalog.
#[derive(Clone)]
pub struct Placed {
    visibility: Visibility,
    /// It sees all up to here.
    settled: Lsn,
}

impl Queries {
    /// With a catalog that is no older. The log has reached the end of the cut. Queries saw all up to
    /// `settled` before the snapshot began. The log does not tell when a view or a function is disabled.
    pub(super) async fn place(
        &self,
        settled: Lsn,
        visibility: &Visibility,
        is_of_logged_tables: bool,
    ) -> Result<(Cut, Arc<Catalog>), QueryError> {
        let (head, earlier) = (self.source.fanout.head().lsn(), self.screens.placed.lock().clone());
        let (latest, earlier) = (self.watcher.latest(), earlier.filter(|_| is_of_logged_tables));
        let is_covered = latest.visibility.covers(visibility) && latest.lsn <= head;
        let (end, reading) = if is_covered || self.are_all_logged(earlier, visibility, head).await {
            (head, Some(latest).filter(|it| self.source.describes(it)).ok_or(QueryError::LogEnded)?)
        } else {
            let reading = self.fresh_catalog().await?;
            let reach = timeout(STREAM_TIMEOUT, self.source.fanout.reach(reading.lsn)).await;
            reach.map_err(|_| QueryError::Late)?.ok_or(QueryError::LogEnded)?;
            (reading.lsn, reading)
        };
        *self.screens.placed.lock() = Some(Placed { visibility: visibility.clone(), settled });
        Ok((Cut::of_snapshot(settled, visibility.clone(), end), reading.catalog.clone()))
    }

    /// Only the instance that logs a transaction has read the catalog if that changed any rule.
    async fn are_all_logged(&self, earlier: Option<Placed>, now: &Visibility, head: Lsn) -> bool {
        let is_own = matches!(self.source.log, Log::Embedded(_));
        let Some(Placed { visibility, settled }) =
            earlier.filter(|it| is_own && head.0 < it.settled.0 + MAX_WAL_BYTES)
        else {
            return false;
        };
        let ended = now.ended_since(&visibility).filter(|count| *count <= MAX_COUNTED);
        let (Some(ended), mut logged) = (ended, 0) else { return false };
        let cuts = [settled, head].map(Cut::at);
        let counting = self.each_block(cuts.each_ref(), |block| {
            let commits = block.parts.iter().filter(|part| !part.more && part.commit.lsn <= head);
            logged += commits
                .filter(|it| now.sees(it.commit.xid) && !visibility.sees(it.commit.xid))
                .count();
            Ok(())
        });
        counting.await.is_ok() && logged as u64 == ended
    }
}
