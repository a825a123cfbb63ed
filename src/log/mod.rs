//! Transactions by LSN: append, read from, trim.
//!
//! A log is a sequence of [`Block`]s, in [`embedded`] files or in a [`shared`] JetStream stream. Either
//! is divided into segments. A transaction never spans two, and each starts by restating the
//! catalog, so old ones can simply be deleted.

mod block;
mod change;
mod cursor;
mod cut;
pub mod embedded;
mod in_use;
mod projection;
mod recent;
mod scratch;
pub mod shared;

pub use block::{Block, BlockBuilder, Commit, Gap, GapKind, Part, Span};
pub use change::{Change, Row, RowBuf, label_of, name_of, visit_object};
pub use cursor::{Blocks, Commits};
pub use cut::Cut;
pub use projection::Projection;
pub use scratch::{Overflow, Scratch, is_disk_full};

use crate::catalog::Catalog;
use crate::protocol::{HistoryId, Lsn};
use anyhow::Result;
use embedded::EmbeddedLog;
use in_use::InUse;
use serde::{Deserialize, Serialize};
use shared::SharedLog;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// Retention overshoots by at most one segment.
const SEGMENTS: u32 = 16;
/// About what one read returns.
const READ_BYTES: u64 = 128 << 10;
pub const MIN_RETAINED_BYTES: u64 = 1_000_000;

/// A block's place. It counts bytes in the embedded log, and messages in the shared one.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub u64);

/// What a log is a log of.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub history: HistoryId,
    pub slot: String,
}

/// A transaction is kept until it is older than `age`, or `bytes` have been logged after it.
#[derive(Debug, Clone, Copy)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
}

#[derive(Debug, Clone)]
pub struct Durable {
    pub lsn: Lsn,
    /// Once set, the log must be opened again.
    pub failure: Option<String>,
}

/// How far a log reaches. It can be ahead of the last block, by WAL that has no transaction for it.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    pub lsn: Lsn,
    /// Queries can see every transaction up to here.
    pub settled: Lsn,
    /// No catalog that was announced up to here is newer than the log's.
    pub reflected: Lsn,
}

impl Progress {
    pub fn joined(self, other: Progress) -> Progress {
        Progress {
            lsn: self.lsn.max(other.lsn),
            settled: self.settled.max(other.settled),
            reflected: self.reflected.max(other.reflected),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the log is damaged")]
pub struct Damaged;

impl From<bytes::TryGetError> for Damaged {
    fn from(_: bytes::TryGetError) -> Damaged {
        Damaged
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the log no longer reaches back that far")]
pub struct Expired;

#[derive(Debug, thiserror::Error)]
#[error("too many large rows stayed in memory to read another")]
pub struct NoRoom;

/// Either log, for reading.
#[derive(Clone)]
pub enum Log {
    Embedded(Arc<EmbeddedLog>),
    Shared(Arc<SharedLog>),
}

impl Log {
    pub fn last(&self) -> Arc<Block> {
        match self {
            Log::Embedded(log) => log.last(),
            Log::Shared(log) => log.last(),
        }
    }

    /// The oldest position from which the log can be read.
    pub fn start_lsn(&self) -> Lsn {
        match self {
            Log::Embedded(log) => log.start_lsn(),
            Log::Shared(log) => log.start_lsn(),
        }
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Log::Embedded(log) => log.bytes(),
            Log::Shared(log) => log.bytes(),
        }
    }

    pub fn in_use(&self) -> &InUse {
        match self {
            Log::Embedded(log) => &log.in_use,
            Log::Shared(log) => &log.in_use,
        }
    }

    pub fn catalog_at(&self, lsn: Lsn) -> Result<Arc<Catalog>, Expired> {
        match self {
            Log::Embedded(log) => Ok(log.seek(lsn)?.catalog),
            Log::Shared(log) => log.catalog_at(lsn),
        }
    }

    /// Each that was in force at this position, the latest first. Migrations that write no rows can follow
    /// one another at one position.
    pub fn catalogs_at(&self, lsn: Lsn) -> Vec<Arc<Catalog>> {
        match self {
            Log::Embedded(log) => log.catalogs_at(lsn),
            Log::Shared(log) => log.catalogs_at(lsn),
        }
    }

    /// A place from which every transaction after `lsn` follows, perhaps after some earlier ones.
    pub async fn seek(&self, lsn: Lsn) -> Result<Offset> {
        match self {
            Log::Embedded(log) => Ok(log.seek(lsn)?.offset),
            Log::Shared(log) => Box::pin(log.seek(lsn)).await,
        }
    }

    /// The next few blocks in `from..until`; at least one, unless that is empty.
    pub async fn read(&self, from: Offset, until: Offset) -> Result<Vec<Arc<Block>>> {
        match self {
            Log::Embedded(log) => log.read(from, until).await,
            Log::Shared(log) => log.read(from, until).await,
        }
    }
}

/// `starts` are in the log's order, and `start` gives the position after which one's catalog is in force.
fn catalogs_at<T>(
    starts: &VecDeque<T>,
    lsn: Lsn,
    start: impl Fn(&T) -> (Lsn, &Arc<Catalog>),
) -> Vec<Arc<Catalog>> {
    let first = starts.partition_point(|it| start(it).0 < lsn).saturating_sub(1);
    let end = starts.partition_point(|it| start(it).0 <= lsn);
    starts.range(first.min(end)..end).rev().map(|it| start(it).1.clone()).collect()
}

/// As many of these as one read returns.
fn one_read(blocks: impl Iterator<Item = Arc<Block>>, until: Offset) -> Vec<Arc<Block>> {
    let mut bytes = 0;
    let fits = |block: &Arc<Block>| {
        let before = bytes;
        bytes += block.bytes.len() as u64;
        block.offset < until && before < READ_BYTES
    };
    blocks.take_while(fits).collect()
}
