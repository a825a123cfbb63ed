//! Makes sure that the latest reading of the catalog is no older than the rules of a transaction.
//!
//! Either a check that sees its commit finds the rules as they were before that reading, or a new
//! reading is taken. One check serves all that had committed by then, so a batch costs one query.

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

pub struct Vouching {
    watcher: Watcher,
    database: Arc<Database>,
    check: Option<RuleCheck>,
    failed_at: Option<Instant>,
    covered: Option<Visibility>,
}

impl Vouching {
    pub fn new(watcher: Watcher, database: Arc<Database>) -> Vouching {
        Vouching { watcher, database, check: None, failed_at: None, covered: None }
    }

    pub fn covers(&self, xid: Xid) -> bool {
        self.covered.as_ref().is_some_and(|covered| covered.sees(xid))
    }

    pub async fn extend_to(&mut self, xid: Xid) -> Result<()> {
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
