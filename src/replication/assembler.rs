//! Turns `pgoutput` messages into recorded transactions.

use super::definitions::Definitions;
use super::history::Diverged;
use super::overlap::Overlap;
use super::partitions::Partitions;
use super::pgoutput::{Datum, Malformed, Message, Relation, Tuple};
use super::recorder::Recorder;
use super::transaction::Transaction;
use crate::access::Signer;
use crate::catalog::TableOid;
use crate::log::{Commit, GapKind, Scratch};
use crate::protocol::{ChangeKind, Lsn, TxnId, Xid};
use anyhow::{Result, ensure};
use uuid::Uuid;

/// The place of `enrolment` among the columns of `pgwake.enabled`.
const ENROLMENT_COLUMN: usize = 3;
/// Likewise, of `digest` in `pgwake.announcement`.
const DIGEST_COLUMN: usize = 1;
/// Headers, and the length of each of up to 1,600 columns.
const CHANGE_OVERHEAD: usize = 32 << 10;

pub struct Assembler<'a> {
    pub recorder: &'a mut Recorder,
    definitions: Definitions,
    /// Until this is `None`, the log is not known to describe this database.
    overlap: Option<Overlap>,
    signer: Signer,
    open: Option<Transaction>,
    spare_buffer: Vec<u8>,
    scratch: &'a Scratch,
    max_row_bytes: usize,
    ledger: Option<TableOid>,
    registry: Option<TableOid>,
    announcement: Option<TableOid>,
    partitions: Partitions,
    /// The enrolments that the open transaction began, if it called `enable` or `disable`.
    enrolments: Option<Vec<Uuid>>,
    /// The digest of the catalog that it announces.
    announced: Option<u64>,
}

impl<'a> Assembler<'a> {
    pub fn new(
        recorder: &'a mut Recorder,
        definitions: Definitions,
        overlap: Option<Overlap>,
        signer: Signer,
        scratch: &'a Scratch,
        max_row_bytes: usize,
    ) -> Result<Self> {
        if overlap.is_none() {
            recorder.sink.begin(signer.clone(), recorder.progress())?;
        }
        Ok(Assembler {
            recorder,
            signer,
            definitions,
            overlap,
            open: None,
            spare_buffer: Vec::new(),
            scratch,
            max_row_bytes,
            ledger: None,
            registry: None,
            announcement: None,
            partitions: Partitions::default(),
            enrolments: None,
            announced: None,
        })
    }

    pub fn is_verified(&self) -> bool {
        self.overlap.is_none()
    }

    /// For a transaction that is about to begin.
    pub async fn vouch_if_alone(
        &mut self,
        short_xid: u32,
        commit_bytes: impl FnOnce() -> Option<u64>,
    ) {
        let xid = self.definitions.latest.visibility.first_unseen.nearest(short_xid);
        if self.definitions.vouching.may_be_alone(xid) {
            self.recorder.publish_pending();
            self.definitions.vouching.extend_if_alone(xid, commit_bytes).await;
        }
    }

    pub async fn message(&mut self, message: Message<'_>) -> Result<()> {
        use ChangeKind::{Delete, Insert, Truncate, Update};
        match message {
            Message::Begin { commit_start, time, short_xid } => {
                self.reach(commit_start);
                let xid = self.definitions.latest.visibility.first_unseen.nearest(short_xid);
                self.open = Some(Transaction::begin(
                    xid,
                    commit_start,
                    time,
                    std::mem::take(&mut self.spare_buffer),
                ));
            }
            Message::Relation(relation) => self.describe(relation),
            Message::Insert { table, post } => self.change(table, Insert, None, Some(post)).await?,
            Message::Update { table, prior, post } => {
                self.change(table, Update, prior, Some(post)).await?
            }
            Message::Delete { table, prior } => self.change(table, Delete, prior, None).await?,
            Message::Truncate { tables } => {
                for table in tables {
                    self.change(table, Truncate, None, None).await?;
                }
            }
            Message::Commit { end } => self.commit(end).await?,
            Message::Unneeded => {}
        }
        Ok(())
    }

    /// A longer message cannot be a change between two rows within the limit.
    pub fn max_change_bytes(&self) -> usize {
        2 * self.max_row_bytes + CHANGE_OVERHEAD
    }

    pub async fn oversized(&mut self, table: TableOid) -> Result<()> {
        self.prepare_for(table).await?;
        let transaction = self.open.as_mut().ok_or(Malformed)?;
        if let Some(layout) = self.definitions.layout(table) {
            // It still tells which partition lacks its identity.
            let read_at = self.definitions.latest.catalog_lsn;
            self.partitions.trust(Some(&layout.table), &transaction.commit, read_at);
            transaction.note_oversized(&layout.table);
        }
        Ok(())
    }

    pub fn open_xid(&self) -> Option<Xid> {
        self.open.as_ref().map(|transaction| transaction.commit.xid)
    }

    /// Logs the open transaction as a gap, and returns a position from which the slot leaves it out.
    /// What it changed after the point at which Postgres failed is not known, so it may be anything.
    pub async fn skip_open_transaction(&mut self) -> Result<Option<Lsn>> {
        let Some(Transaction { commit, .. }) = self.open.take() else { return Ok(None) };
        self.wait_until_seen(commit.xid).await?;
        let mut gap = Transaction::begin(commit.xid, commit.lsn, commit.time, Vec::new());
        gap.commit.id = commit.id;
        for table in self.definitions.in_force.tables() {
            gap.note_gap(table.oid, GapKind::Missing);
        }
        let past_its_start = Lsn(commit.lsn.0 + 1);
        self.open = Some(gap);
        self.commit(past_its_start).await?;
        self.recorder.publish();
        Ok(Some(past_its_start))
    }

    pub async fn keepalive(&mut self, lsn: Lsn) -> Result<()> {
        if self.open.is_none() {
            self.verify(lsn, None).await?;
            self.recorder.position = self.recorder.position.max(lsn);
        }
        Ok(())
    }

    /// Shows connections all that has arrived whole, and what the latest reading found.
    pub fn publish(&mut self) {
        if self.open.is_none() {
            self.reach(self.recorder.position);
        }
        self.recorder.publish();
    }

    fn reach(&mut self, lsn: Lsn) {
        if self.is_verified() {
            self.definitions.reach(lsn);
            self.recorder.use_catalog(&self.definitions.in_force);
            self.recorder.reflected = self.definitions.reflected;
        }
    }

    fn describe(&mut self, relation: Relation) {
        match (relation.schema.as_str(), relation.name.as_str()) {
            ("pgwake", "writes") => self.ledger = Some(relation.oid),
            ("pgwake", "enabled") => self.registry = Some(relation.oid),
            ("pgwake", "announcement") => self.announcement = Some(relation.oid),
            _ => {
                self.partitions.describe(&relation);
                self.definitions.describe(relation);
            }
        }
    }

    /// Puts in force the rules and the definition that the open transaction had for this table.
    async fn prepare_for(&mut self, table: TableOid) -> Result<()> {
        let commit = self.open.as_ref().ok_or(Malformed)?.commit;
        let is_logged_already = commit.lsn < self.recorder.position;
        if !is_logged_already {
            if self.definitions.needs_vouching(table, commit.xid) {
                self.recorder.publish_pending();
                self.definitions.vouch_for(commit.xid).await?;
            }
            self.definitions.narrow_for(table, &commit);
        }
        if self.definitions.needs_check(table, commit.xid) {
            self.wait_until_seen(commit.xid).await?;
            let before = self.definitions.in_force.get(table).cloned();
            self.definitions.check(table, &commit).await?;
            if let (Some(open), Some(before), Some(after)) =
                (&mut self.open, before, self.definitions.in_force.get(table))
            {
                open.note_redefinition(&before, after);
            }
        }
        Ok(())
    }

    async fn change(
        &mut self,
        table: TableOid,
        kind: ChangeKind,
        prior: Option<Tuple<'_>>,
        post: Option<Tuple<'_>>,
    ) -> Result<()> {
        self.prepare_for(table).await?;
        let transaction = self.open.as_mut().ok_or(Malformed)?;
        let (layout, read_at) =
            (self.definitions.layout(table), self.definitions.latest.catalog_lsn);
        let definition =
            layout.filter(|_| kind != ChangeKind::Truncate).map(|layout| &*layout.table);
        let trust = self.partitions.trust(definition, &transaction.commit, read_at);
        let inserted_uuid = |column| {
            post.filter(|_| kind == ChangeKind::Insert).and_then(|row| parsed::<Uuid>(row, column))
        };
        if Some(table) == self.ledger {
            transaction.commit.id = inserted_uuid(0).map_or(transaction.commit.id, TxnId);
        } else if Some(table) == self.registry {
            self.enrolments.get_or_insert_default().extend(inserted_uuid(ENROLMENT_COLUMN));
        } else if Some(table) == self.announcement {
            self.announced = post.and_then(|row| parsed(row, DIGEST_COLUMN));
        } else if let Some(layout) = layout {
            if trust.has_left {
                transaction.note_gap(table, GapKind::Departed);
            }
            let prior = prior.filter(|_| !trust.doubts_prior);
            transaction.push(layout, kind, prior, post, self.max_row_bytes);
            transaction
                .set_aside_if_large(self.scratch, self.recorder.sink.largest_transaction())?;
        }
        Ok(())
    }

    async fn commit(&mut self, end: Lsn) -> Result<()> {
        let mut transaction = self.open.take().ok_or(Malformed)?;
        transaction.commit.lsn = end;
        if let Some(enrolments) = self.enrolments.take() {
            self.wait_until_seen(transaction.commit.xid).await?;
            self.definitions.adopt_enrolments();
            let began: Vec<String> = enrolments.iter().map(Uuid::to_string).collect();
            for table in self.definitions.in_force.tables() {
                // Whatever the log said of it before, it was out of the stream until now.
                if began.iter().any(|enrolment| table.enrolment.starts_with(enrolment)) {
                    transaction.note_gap(table.oid, GapKind::Missing);
                }
            }
        }
        self.verify(end, Some(&transaction.commit)).await?;
        if end > self.recorder.position {
            self.recorder.use_catalog(&self.definitions.in_force);
            self.recorder.record(&mut transaction).await?;
        }
        self.spare_buffer = transaction.changes;
        if let Some(digest) = self.announced.take().filter(|_| self.is_verified()) {
            self.definitions.announced(end, digest).await?;
            self.reach(end);
        }
        Ok(())
    }

    async fn wait_until_seen(&mut self, xid: Xid) -> Result<()> {
        if !self.definitions.has_seen(xid) {
            self.recorder.publish_pending();
            self.definitions.wait_until_seen(xid).await?;
        }
        Ok(())
    }

    async fn verify(&mut self, lsn: Lsn, commit: Option<&Commit>) -> Result<()> {
        let Some(overlap) = &mut self.overlap else { return Ok(()) };
        ensure!(overlap.agrees(lsn, commit).await?, Diverged(self.signer.history));
        if lsn >= overlap.end {
            self.overlap = None;
            self.recorder.sink.begin(self.signer.clone(), self.recorder.progress())?;
        }
        Ok(())
    }
}

fn parsed<T: std::str::FromStr>(mut row: Tuple<'_>, column: usize) -> Option<T> {
    match row.nth(column)? {
        Datum::Text(text) => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}
