//! The transaction that is arriving, encoded change by change.
//!
//! Its LSN is known only at its end, so a large one waits in a file, in parts. One that the disk
//! or the log cannot hold becomes a gap.

use super::definitions::Layout;
use super::pgoutput::{Datum, Tuple};
use crate::catalog::{Column, Table, TableOid};
use crate::log::{Change, Commit, Gap, GapKind, Overflow, Row, Scratch, is_disk_full};
use crate::offload::off_thread_if_large;
use crate::postgres::value::RowError;
use crate::protocol::{ChangeKind, Lsn, TxnId, Xid};
use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

pub const PART_BYTES: usize = 256 << 10;
/// With less than this free, the disk is full for any transaction, and the stream waits.
const SPARE_BYTES: u64 = 1 << 20;

pub struct Transaction {
    /// Its `lsn` is where the commit record starts, until the commit arrives.
    pub commit: Commit,
    pub gaps: Vec<Gap>,
    /// The changes since the last part that was set aside.
    pub changes: Vec<u8>,
    spool: Option<Spool>,
}

struct Spool {
    /// `None` once they have been given up.
    parts: Option<Overflow>,
    bytes: u64,
    tables: BTreeSet<TableOid>,
}

impl Transaction {
    /// `buffer` is only for its capacity.
    pub fn begin(
        xid: Xid,
        commit_start: Lsn,
        time: jiff::Timestamp,
        mut buffer: Vec<u8>,
    ) -> Transaction {
        buffer.clear();
        buffer.shrink_to(2 * PART_BYTES);
        let commit = Commit { xid, id: TxnId::derived_from(xid), lsn: commit_start, time };
        Transaction { commit, gaps: Vec::new(), changes: buffer, spool: None }
    }

    /// A transaction is logged under its last definition, by which subsets pick their columns.
    pub fn note_redefinition(&mut self, before: &Table, after: &Table) {
        let has_changes = !self.changes.is_empty() || self.spool.is_some();
        let is_kept = |column: &Arc<Column>| {
            after.column(&column.name).is_some_and(|same| same.type_oid == column.type_oid)
        };
        if has_changes && !before.columns.iter().all(is_kept) {
            self.note_gap(after.oid, GapKind::Reshaped);
        } else if has_changes && after.columns.len() > before.columns.len() {
            self.note_gap(after.oid, GapKind::Widened);
        }
    }

    pub fn note_gap(&mut self, table: TableOid, kind: GapKind) {
        let gap = Gap { table, kind };
        if !self.gaps.contains(&gap) {
            self.gaps.push(gap);
        }
    }

    /// A change that cannot be told whole becomes a gap, and the stream goes on.
    pub fn push(
        &mut self,
        layout: &Layout,
        kind: ChangeKind,
        prior: Option<Tuple<'_>>,
        post: Option<Tuple<'_>>,
        max_row_bytes: usize,
    ) {
        let start = self.changes.len();
        let needs_prior = matches!(kind, ChangeKind::Update | ChangeKind::Delete);
        let is_whole = prior.is_some() == needs_prior
            && !prior.or(post).is_some_and(|mut row| row.any(|datum| datum == Datum::Unchanged));
        if !is_whole {
            return self.note_gap(layout.table.oid, GapKind::Missing);
        }
        let bytes = prior.iter().chain(&post).map(Tuple::bytes).sum();
        let encode = || encode(layout, kind, prior, post, max_row_bytes, &mut self.changes);
        if let Err(error) = off_thread_if_large(bytes, encode) {
            self.changes.truncate(start);
            match error {
                RowError::TooLarge => self.note_oversized(&layout.table),
                RowError::Mismatch(_) => self.note_gap(layout.table.oid, GapKind::Missing),
            }
        }
    }

    pub fn note_oversized(&mut self, table: &Table) {
        if !self.gaps.contains(&Gap { table: table.oid, kind: GapKind::Missing }) {
            let name = table.name();
            tracing::warn!(
                "a row of table \"{name}\" is past --max-row-bytes; its subsets reload or end"
            );
            self.note_gap(table.oid, GapKind::Missing);
        }
    }

    pub fn set_aside_if_large(&mut self, scratch: &Scratch, limit: u64) -> io::Result<()> {
        let is_given_up = self.spool.as_ref().is_some_and(|spool| spool.parts.is_none());
        if self.changes.len() < PART_BYTES && !is_given_up {
            return Ok(());
        }
        let spool = match &mut self.spool {
            Some(spool) => spool,
            None => {
                require_spare_room(scratch)?;
                let parts = Some(scratch.overflow()?);
                self.spool.insert(Spool { parts, bytes: 0, tables: BTreeSet::new() })
            }
        };
        let mut rest = self.changes.as_slice();
        spool.tables.extend(std::iter::from_fn(|| Some(Change::read(&mut rest).ok()?.table)));
        let has_room = spool.push(&self.changes, scratch, limit)?;
        self.changes.clear();
        self.changes.shrink_to(2 * PART_BYTES);
        if !has_room {
            for table in std::mem::take(&mut spool.tables) {
                self.note_gap(table, GapKind::Missing);
            }
        }
        Ok(())
    }

    /// The parts that were set aside, in order. They come before `changes`.
    pub fn take_part(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.spool.as_mut().and_then(|spool| spool.parts.as_mut()).map_or(Ok(None), Overflow::pop)
    }
}

pub fn require_spare_room(scratch: &Scratch) -> io::Result<()> {
    match scratch.free_bytes() {
        Ok(free) if free < SPARE_BYTES => {
            let message = format!("the disk of {} has no space left", scratch.path.display());
            Err(io::Error::new(io::ErrorKind::StorageFull, message))
        }
        // A folder that is gone is made again.
        _ => Ok(()),
    }
}

impl Spool {
    /// Returns whether there is still room for it, and for as much again in the log.
    fn push(&mut self, part: &[u8], scratch: &Scratch, limit: u64) -> io::Result<bool> {
        let Some(parts) = &mut self.parts else { return Ok(false) };
        self.bytes += part.len() as u64;
        if self.bytes > limit {
            tracing::warn!(
                "a transaction takes over half of --retain-bytes; clients will reload its tables"
            );
            self.parts = None;
            return Ok(false);
        }
        let has_room = match parts.push(part) {
            Err(error) if is_disk_full(&error) => false,
            outcome => outcome.and_then(|()| scratch.free_bytes())? >= self.bytes + SPARE_BYTES,
        };
        if !has_room {
            tracing::warn!(
                "the disk of {} has no room for a large transaction; clients will reload its tables",
                scratch.path.display()
            );
            self.parts = None;
        }
        Ok(has_room)
    }
}

fn encode(
    layout: &Layout,
    kind: ChangeKind,
    prior: Option<Tuple<'_>>,
    post: Option<Tuple<'_>>,
    max_row_bytes: usize,
    out: &mut Vec<u8>,
) -> Result<(), RowError> {
    let start = out.len();
    Change::write(kind, layout.table.oid, out);
    if let Some(prior) = prior {
        Row::write_within(max_row_bytes, &layout.encoder, prior.map(text), out)?;
    }
    if let Some(post) = post {
        let mut before = prior.into_iter().flatten();
        let values = post.map(|datum| match (datum, before.next()) {
            (Datum::Unchanged, Some(kept)) => text(kept),
            _ => text(datum),
        });
        Row::write_within(max_row_bytes, &layout.encoder, values, out)?;
    }
    if kind == ChangeKind::Update {
        Change::share_long_values(out, start);
    }
    Ok(())
}

fn text(datum: Datum<'_>) -> Option<&[u8]> {
    match datum {
        Datum::Text(text) => Some(text),
        Datum::Null | Datum::Unchanged => None,
    }
}
