//! Makes sure that the latest reading of the catalog is no older than the rules of a transaction.
//!
//! Either a check that sees its commit finds the rules as they were before that reading, or a new
//! reading is taken. One check serves all that had committed by then, so a batch costs one query.
//! If nothing has committed since the last check but this transaction, and it ran no DDL, a bare
//! snapshot is proof enough.

use crate::catalog::{RuleCheck, Watcher};
use crate::postgres::{Database, Visibility, redacted};
use crate::protocol::Xid;
use anyhow::{Context, Result};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A commit is streamed a moment before queries see it. For longer, it is waiting for a standby.
const QUICK_TRIES: usize = 20;
const CHECK_TIMEOUT: Duration = Duration::from_secs(2);
const REOPEN_PAUSE: Duration = Duration::from_secs(1);
/// A commit record lists the catalog caches that its transaction made stale. Without that list it
/// takes 48 bytes of WAL, and with one entry 72.
const COMMIT_BYTES_WITHOUT_DDL: u64 = 48;
const MAX_COUNTED_MISSES: u32 = 5;

pub struct Vouching {
    watcher: Watcher,
    database: Arc<Database>,
    check: Option<RuleCheck>,
    failed_at: Option<Instant>,
    covered: Option<Visibility>,
    /// How often in a row a bare snapshot has not been enough, and how many tries to leave out for that.
    misses: u32,
    tries_to_skip: u32,
}

impl Vouching {
    pub fn new(watcher: Watcher, database: Arc<Database>) -> Vouching {
        Vouching {
            watcher,
            database,
            check: None,
            failed_at: None,
            covered: None,

            misses: 0,
            tries_to_skip: 0,
        }
    }

    pub fn covers(&self, xid: Xid) -> bool {
        self.covered.as_ref().is_some_and(|covered| covered.sees(xid))
    }

    pub fn may_be_alone(&self, xid: Xid) -> bool {
        self.tries_to_skip == 0 && !self.covers(xid)
    }

    /// Otherwise it leaves the transaction to [`Vouching::extend_to`].
    pub async fn extend_if_alone(&mut self, xid: Xid, commit_bytes: impl FnOnce() -> Option<u64>) {
        let Some(check) = self.check.take() else { return };
        let Ok(Ok(now)) = tokio::time::timeout(CHECK_TIMEOUT, check.visibility()).await else {
            return;
        };
        self.check = Some(check);
        // Only now, since the commit has had time to arrive.
        let lacks_ddl = commit_bytes().is_some_and(|bytes| bytes <= COMMIT_BYTES_WITHOUT_DDL);
        if lacks_ddl && self.covered.as_ref().is_some_and(|covered| now.adds_only(xid, covered)) {
            (self.covered, self.misses) = (Some(now), 0);
        } else {
            self.misses = MAX_COUNTED_MISSES.min(self.misses + 1);
            self.tries_to_skip = 1 << self.misses;
        }
    }

    pub async fn extend_to(&mut self, xid: Xid) -> Result<()> {
        self.tries_to_skip = self.tries_to_skip.saturating_sub(1);
        if self.failed_at.is_none_or(|moment| moment.elapsed() > REOPEN_PAUSE) {
            let checked = tokio::time::timeout(CHECK_TIMEOUT, self.check_until_seen(xid)).await;
            match checked.context("Postgres did not answer in time").flatten() {
                Ok(()) => self.failed_at = None,
                Err(error) if self.failed_at.replace(Instant::now()).is_none() => {
                    tracing::warn!("reading the whole catalog for now: {}", redacted(&error));
                }
                Err(_) => {}
            }
        }
        if !self.covers(xid) {
            self.watcher.seeing(xid).await?;
            self.covered = Some(self.watcher.latest().visibility.clone());
        }
        Ok(())
    }

    /// Leaves `xid` uncovered if it takes a reading.
    async fn check_until_seen(&mut self, xid: Xid) -> Result<()> {
        // Put back only after success, so that a connection in doubt is never used again.
        let mut check = match self.check.take().filter(|check| !check.is_closed()) {
            Some(check) => check,
            None => RuleCheck::open(&self.database).await?,
        };
        for _ in 0..QUICK_TRIES {
            let finding = check.run(&self.watcher.latest().catalog).await?;
            if finding.may_have_changed {
                break;
            }
            self.covered = Some(finding.visibility);
            if self.covers(xid) {
                break;
            }
        }
        self.check = Some(check);
        Ok(())
    }
}
