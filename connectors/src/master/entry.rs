//! One transaction of the binlog, as clients need it.

use super::catalog::Catalog;
use super::position::Position;
use super::scratch::Scratch;
use super::table::{Row, Table, bytes_of};
use anyhow::Result;
use jiff::Timestamp;
use pgwake_protocol::{Lsn, TxnId};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

const IN_MEMORY_BYTES: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    /// Its name in MySQL.
    pub table: String,
    pub prior: Option<Row>,
    pub post: Option<Row>,
}

/// The start of a file is one too, without changes.
pub struct Entry {
    /// The end of the one before.
    pub start: Lsn,
    pub end: Position,
    /// That of the client's write which it is.
    pub id: Option<TxnId>,
    pub time: Timestamp,
    /// By which its rows were read.
    pub catalog: Rc<Catalog>,
    pub changes: Changes,
    /// The tables that it has changed in ways that `changes` does not tell.
    pub untold: BTreeSet<String>,
}

/// They are sent only once the transaction is whole, since its end may show that they are not all.
#[derive(Default)]
pub struct Changes {
    pub tables: BTreeSet<String>,
    scratch: Scratch,
    earlier: Vec<Range<u64>>,
    last: Vec<Change>,
    last_bytes: usize,
}

impl Change {
    pub fn bytes(&self) -> usize {
        size_of::<Change>()
            + self.prior.iter().chain(&self.post).map(|row| bytes_of(row)).sum::<usize>()
    }
}

impl Entry {
    /// Whether its changes are all that it did to the table, and in the form of that definition.
    pub fn tells_all_of(&self, table: &Table) -> bool {
        !self.untold.contains(&table.name) && self.catalog.has(table)
    }

    /// Its memory, in which an open file and the bytes on disk count for something.
    pub fn weight(&self) -> usize {
        let Changes { scratch, earlier, last_bytes, .. } = &self.changes;
        let on_disk =
            if earlier.is_empty() { 0 } else { IN_MEMORY_BYTES + scratch.bytes as usize / 32 };
        size_of::<Entry>() + last_bytes + on_disk
    }
}

impl Changes {
    pub fn push(&mut self, change: Change) -> Result<()> {
        if !self.tables.contains(&change.table) {
            self.tables.insert(change.table.clone());
        }
        self.last_bytes += change.bytes();
        self.last.push(change);
        if self.last_bytes > IN_MEMORY_BYTES {
            self.earlier.push(self.scratch.push(&serde_json::to_vec(&self.last)?)?);
            (self.last, self.last_bytes) = Default::default();
        }
        Ok(())
    }

    pub fn parts(&self) -> impl Iterator<Item = Result<Cow<'_, [Change]>>> {
        let read = |range| Ok(Cow::Owned(serde_json::from_slice(&self.scratch.read(range)?)?));
        self.earlier.iter().map(read).chain([Ok(Cow::Borrowed(&self.last[..]))])
    }
}
