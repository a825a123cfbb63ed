//! Appends whole transactions to the log and announces them. The embedded log's outlives a reconnect.

use super::sink::Sink;
use super::transaction::{PART_BYTES, Transaction};
use crate::catalog::Catalog;
use crate::failpoint;
use crate::log::{BlockBuilder, Progress, Span};
use crate::postgres::Visibility;
use crate::protocol::{Lsn, Xid};
use anyhow::Result;
use std::sync::Arc;

pub struct Recorder {
    pub sink: Sink,
    /// Every commit up to here has been recorded.
    pub position: Lsn,
    pub catalog: Arc<Catalog>,
    /// For [`Progress::reflected`].
    pub reflected: Lsn,
    /// The position at the end of the log.
    logged: Lsn,
    pending: BlockBuilder,
    /// Transactions that queries may not see yet, each with the position before it.
    unsettled: Vec<(Xid, Lsn)>,
}

impl Recorder {
    pub async fn new(sink: Sink) -> Result<Recorder> {
        let ((span, catalog), mut unsettled) = (sink.tip(), Vec::new());
        if let Some(log) = sink.log() {
            let mut commits = log.commits_after(span.settled);
            while let Some((before, commit)) = commits.next().await? {
                unsettled.push((commit.xid, before));
            }
        }
        Ok(Recorder {
            sink,
            position: span.end,
            catalog,
            reflected: Lsn(0),
            logged: span.end,
            pending: BlockBuilder::default(),
            unsettled,
        })
    }

    /// What was recorded so far keeps the catalog that it had.
    pub fn use_catalog(&mut self, catalog: &Arc<Catalog>) {
        if !Arc::ptr_eq(&self.catalog, catalog) {
            self.checkpoint();
            self.catalog = catalog.clone();
            self.append_and_announce();
        }
    }

    /// After a failure the log may end inside the transaction, and must be opened again.
    pub async fn record(&mut self, transaction: &mut Transaction) -> Result<()> {
        let commit = transaction.commit;
        while let Some(part) = transaction.take_part()? {
            if self.pending.size() > 0 {
                self.append_and_announce();
            }
            self.pending.push(&commit, true, &transaction.gaps, &part);
            self.append();
            self.logged = commit.lsn;
            self.sink.room().await?;
            failpoint::visit("part-logged");
        }
        let is_continued = self.logged == commit.lsn;
        self.pending.push(&commit, false, &transaction.gaps, &transaction.changes);
        self.unsettled.push((commit.xid, self.position));
        self.position = commit.lsn;
        if is_continued || self.pending.size() >= PART_BYTES {
            self.append_and_announce();
        }
        Ok(())
    }

    pub fn settle(&mut self, visibility: &Visibility) {
        self.unsettled.retain(|(xid, _)| !visibility.sees(*xid));
    }

    /// Shows connections all that was recorded.
    pub fn publish(&mut self) {
        if self.pending.size() > 0 {
            self.append();
        }
        self.sink.announce(self.progress());
    }

    /// Also logs a position that no transaction reached, so that the slot can be confirmed there.
    pub fn checkpoint(&mut self) {
        if self.position > self.logged {
            self.append_and_announce();
        }
    }

    /// Whether the log ends inside a transaction.
    pub fn is_torn(&self) -> bool {
        self.logged > self.position
    }

    pub fn progress(&self) -> Progress {
        let settled = self.unsettled.first().map_or(self.position, |(_, before)| *before);
        Progress { lsn: self.position, settled, reflected: self.reflected }
    }

    fn append(&mut self) {
        let span =
            Span { after: self.logged, end: self.position, settled: self.progress().settled };
        self.logged = self.position;
        self.sink.append(std::mem::take(&mut self.pending), span, &self.catalog);
    }

    fn append_and_announce(&mut self) {
        self.append();
        self.sink.announce(self.progress());
    }
}
