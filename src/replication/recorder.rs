//! Appends whole transactions to the log and announces them. The embedded log's outlives a reconnect.

use super::sink::Sink;
use super::transaction::{PART_BYTES, Transaction};
use crate::catalog::Catalog;
use crate::failpoint;
use crate::log::{BlockBuilder, Progress, Span};
use crate::protocol::Lsn;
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
}

impl Recorder {
    pub fn new(sink: Sink) -> Recorder {
        let (span, catalog) = sink.tip();
        Recorder {
            sink,
            position: span.end,
            catalog,
            reflected: Lsn(0),
            logged: span.end,
            pending: BlockBuilder::default(),
        }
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
            // A crash takes an unfinished transaction's parts away, so they must bring no new position.
            self.checkpoint();
            self.pending.push(&commit, true, &transaction.gaps, &part);
            self.append();
            self.logged = commit.lsn;
            self.sink.room().await?;
            failpoint::visit("part-logged");
        }
        let is_continued = self.logged == commit.lsn;
        self.pending.push(&commit, false, &transaction.gaps, &transaction.changes);
        self.position = commit.lsn;
        if is_continued || self.pending.size() >= PART_BYTES {
            self.append_and_announce();
        }
        Ok(())
    }

    /// Shows connections all that was recorded.
    pub fn publish(&mut self) {
        if self.pending.size() > 0 {
            self.append();
        }
        self.sink.announce(self.progress());
    }

    /// Before a wait, which what has arrived whole need not share.
    pub fn publish_pending(&mut self) {
        if self.pending.size() > 0 {
            self.append_and_announce();
        }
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

    /// No change is recorded before queries see it, so all is settled.
    pub fn progress(&self) -> Progress {
        Progress { lsn: self.position, settled: self.position, reflected: self.reflected }
    }

    fn append(&mut self) {
        let span = Span { after: self.logged, end: self.position, settled: self.position };
        self.logged = self.position;
        self.sink.append(std::mem::take(&mut self.pending), span, &self.catalog);
    }

    fn append_and_announce(&mut self) {
        self.append();
        self.sink.announce(self.progress());
    }
}
