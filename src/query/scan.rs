//! A table's rows as they were at a position of the log.
//!
//! Postgres can only say what is there now. But the log has every change since, with whole prior rows,
//! so those changes can be taken back out of its answer.

use super::changes::{NetChange, Selector};
use super::{Asker, Queries, QueryError};
use crate::access::Identity;
use crate::catalog::{CatalogSnapshot, Table};
use crate::filter::Filter;
use crate::log::{Cut, RowBuf};
use crate::pool::Pool;
use crate::protocol::Lsn;
use crate::snapshot::{Rows, Snapshot};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// An open snapshot waits this long for the stream, and is taken again once that has caught up.
pub(super) const STREAM_TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 3;
/// For one who is further behind, each answer would mean reading all the log since.
pub const MAX_LAG: Duration = Duration::from_secs(5);

pub struct ScanRequest<'a> {
    pub selector: Selector<'a>,
    /// SQL that every wanted row passes.
    pub condition: String,
    /// With more rows from Postgres, the scan ends as [`QueryError::TooMuch`].
    pub limit: Option<usize>,
    /// Where the server's role must act as the user's: that role, and the sets that its policies read.
    pub reader: Option<(&'a str, &'a Filter)>,
    pub at: Lsn,
}

/// It may also give rows that are not wanted.
pub struct Scan {
    rows: Option<Rows>,
    snapshot: Option<Snapshot>,
    left: usize,
    /// What Postgres's answer has more of than the position had.
    surplus: NetChange,
    removed_since: Vec<RowBuf>,
}

pub fn with_limit(condition: &str, limit: Option<usize>) -> String {
    limit.map_or(condition.into(), |limit| format!("{condition} limit {}", limit + 1))
}

impl Queries {
    /// With its cut, and a reading of the catalog from after it began.
    pub async fn snapshot(
        &self,
        identity: &Arc<Identity>,
        tables: Vec<&Arc<Table>>,
    ) -> Result<(Snapshot, Cut, Arc<CatalogSnapshot>), QueryError> {
        self.snapshot_from(&self.snapshots, Some(identity), tables).await
    }

    /// It is read after this call, from the database that the log is of.
    pub async fn fresh_catalog(&self) -> Result<Arc<CatalogSnapshot>, QueryError> {
        let reading = self.watcher.fresh().await?;
        self.source.describes(&reading).then_some(reading).ok_or(QueryError::LogEnded)
    }

    async fn snapshot_from(
        &self,
        pool: &Pool,
        identity: Option<&Arc<Identity>>,
        tables: Vec<&Arc<Table>>,
    ) -> Result<(Snapshot, Cut, Arc<CatalogSnapshot>), QueryError> {
        let settled = self.source.fanout.head().progress.settled;
        let snapshot = Snapshot::begin(pool, &self.limits, identity, tables).await?;
        let reading = self.fresh_catalog().await?;
        let cut = Cut::of_snapshot(settled, snapshot.visibility.clone(), reading.lsn);
        Ok((snapshot, cut, reading))
    }

    pub(super) async fn scan(
        &self,
        pool: &Pool,
        asker: &Asker,
        request: ScanRequest<'_>,
    ) -> Result<Scan, QueryError> {
        let ScanRequest { selector, condition, limit, reader, at } = request;
        let (table, fanout) = (&selector.projection.table, &self.source.fanout);
        let (mut surplus, mut noted) = (NetChange::default(), Cut::at(at));
        for _ in (0..ATTEMPTS).filter(|_| asker.lag < MAX_LAG) {
            // The long part of the way is gone before there is a snapshot to keep waiting.
            let head = Cut::at(fanout.reach(at).await.ok_or(QueryError::LogEnded)?.lsn());
            self.add_net_change(&mut surplus, &selector, [&noted, &head]).await?;
            noted = head;

            let (mut snapshot, cut, reading) =
                self.snapshot_from(pool, asker.identity.as_ref(), vec![table]).await?;
            if timeout(STREAM_TIMEOUT, fanout.reach(reading.lsn)).await.is_err() {
                snapshot.end().await;
                fanout.reach(reading.lsn).await;
                continue;
            }
            let check = async {
                let has_its_rules =
                    reading.catalog.get(table.oid).is_some_and(|now| now.rules == table.rules);
                if !selector.projection.holds_under(&reading.catalog)
                    || (reader.is_some() && !has_its_rules)
                {
                    return Err(QueryError::Altered);
                }
                // The user's role no longer finds the rows that it has lost since.
                if let Some((_, filter)) = reader
                    && self.are_touched(&[filter], [&Cut::at(at), &cut], |_| true).await? == [true]
                {
                    return Err(QueryError::Overtaken);
                }
                self.add_net_change(&mut surplus, &selector, [&noted, &cut]).await
            };
            if let Err(error) = check.await {
                snapshot.end().await;
                return Err(error);
            }
            let (role, condition) = (reader.map(|(role, _)| role), with_limit(&condition, limit));
            let rows = snapshot.scan(selector.projection, role, &condition).await?;
            return Ok(Scan { snapshot: Some(snapshot), surplus, ..Scan::of(rows, limit) });
        }
        Err(QueryError::Late)
    }
}

impl Scan {
    /// Just what Postgres gives.
    pub fn of(rows: Rows, limit: Option<usize>) -> Scan {
        let (left, surplus) = (limit.unwrap_or(usize::MAX), NetChange::default());
        Scan { rows: Some(rows), snapshot: None, left, surplus, removed_since: Vec::new() }
    }

    pub async fn next(&mut self) -> Result<Option<RowBuf>, QueryError> {
        while let Some(rows) = &mut self.rows {
            let Some(row) = rows.next().await?.map(|row| row.to_buf()) else {
                self.finish().await;
                break;
            };
            let Some(left) = self.left.checked_sub(1) else {
                // It was the last, so this leaves the connection fit for use.
                rows.next().await?;
                self.finish().await;
                return Err(QueryError::TooMuch);
            };
            self.left = left;
            match self.surplus.counts.get_mut(&row).filter(|count| **count > 0) {
                Some(count) => *count -= 1,
                None => return Ok(Some(row)),
            }
        }
        Ok(self.removed_since.pop())
    }

    async fn finish(&mut self) {
        self.rows = None;
        for (row, count) in self.surplus.counts.drain().filter(|(_, count)| *count < 0) {
            self.removed_since.extend(std::iter::repeat_n(row, count.unsigned_abs() as usize));
        }
        if let Some(snapshot) = self.snapshot.take() {
            snapshot.end().await;
        }
    }
}
