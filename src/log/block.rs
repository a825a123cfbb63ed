//! A run of transactions under one catalog: the unit that is checksummed, stored and shared.
//!
//! ```text
//! block: length u32 | CRC-32 u32 | after u64 | end u64 | settled u64 | parts length u32
//!        | parts | catalog as JSON, where it changed or a segment starts
//! part:  xid u64 | id 16 | lsn u64 | time i64 | more u8 | gaps u32 | each a kind u8 and a table u32
//!        | changes length u32 | changes
//! ```

use super::in_use::LARGE_BLOCK_BYTES;
use super::{Change, Damaged, Offset, Progress};
use crate::catalog::{Catalog, TableOid};
use crate::protocol::{Lsn, TxnId, Xid};
use bytes::{Buf, BufMut, Bytes};
use std::io::Write;
use std::ops::Range;
use std::sync::Arc;
use uuid::Uuid;

const CHECKED_FROM: usize = 8;
const HEADER_BYTES: usize = CHECKED_FROM + 3 * 8 + 4;
/// With fewer than this, reading a block is as quick as looking it up.
const FEW_PARTS: usize = 4;
/// Reading this much of one transaction takes longer than a lookup.
const BYTES_PER_LOOKUP: usize = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Commit {
    pub xid: Xid,
    pub id: TxnId,
    pub lsn: Lsn,
    pub time: jiff::Timestamp,
}

impl Commit {
    /// The last position that does not include it.
    pub fn just_before(&self) -> Lsn {
        Lsn(self.lsn.0.saturating_sub(1))
    }

    /// As `to_json` writes a `timestamptz`.
    pub fn time_text(&self) -> impl std::fmt::Display {
        self.time.display_with_offset(jiff::tz::Offset::UTC)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// Reading on from this block gives every transaction after this position, whole.
    pub after: Lsn,
    /// The position once the block has been read.
    pub end: Lsn,
    /// Queries could see every transaction up to here when the block was written.
    pub settled: Lsn,
}

impl Span {
    pub fn progress(self, reflected: Lsn) -> Progress {
        Progress { lsn: self.end, settled: self.settled, reflected }
    }
}

/// A table whose changes in a transaction cannot be passed on exactly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gap {
    pub table: TableOid,
    pub kind: GapKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GapKind {
    /// Changes are missing. No subset can go on.
    Missing,
    /// Some changes have columns that the block's catalog lacks, so columns cannot be picked.
    Reshaped,
    /// Some changes are to rows that have left with their partition, so they make no replica.
    Departed,
    /// Some changes lack columns that the block's catalog has, so rows cannot be filled in before them.
    Widened,
}

const GAP_KINDS: [GapKind; 4] =
    [GapKind::Missing, GapKind::Reshaped, GapKind::Departed, GapKind::Widened];

impl Gap {
    /// Whether some changes cannot be read by the columns that their table had all along.
    pub fn hides_changes(&self) -> bool {
        self.kind != GapKind::Widened
    }
}

/// A transaction, or a piece of a large one.
pub struct Part {
    pub commit: Commit,
    pub more: bool,
    pub gaps: Vec<Gap>,
    changes: Range<usize>,
    opening: Range<usize>,
}

pub struct Block {
    pub offset: Offset,
    next: Offset,
    pub span: Span,
    pub catalog: Arc<Catalog>,
    pub parts: Vec<Part>,
    /// Those that its changes and gaps concern.
    pub tables: Vec<TableOid>,
    pub has_gaps: bool,
    pub(super) bytes: Bytes,
    openings: Vec<u8>,
}

pub struct BlockBuilder {
    bytes: Vec<u8>,
    pub(super) ends_inside_a_transaction: bool,
}

impl Default for BlockBuilder {
    fn default() -> BlockBuilder {
        BlockBuilder { bytes: vec![0; HEADER_BYTES], ends_inside_a_transaction: false }
    }
}

impl BlockBuilder {
    pub fn size(&self) -> usize {
        self.bytes.len() - HEADER_BYTES
    }

    pub fn push(&mut self, commit: &Commit, more: bool, gaps: &[Gap], changes: &[u8]) {
        self.ends_inside_a_transaction = more;
        let out = &mut self.bytes;
        out.put_u64_le(commit.xid.0);
        out.put_u128(commit.id.0.as_u128());
        out.put_u64_le(commit.lsn.0);
        out.put_i64_le(commit.time.as_microsecond());
        out.put_u8(more.into());
        out.put_u32_le(gaps.len() as u32);
        for gap in gaps {
            out.put_u8(gap.kind as u8);
            out.put_u32_le(gap.table.0);
        }
        out.put_u32_le(changes.len() as u32);
        out.put_slice(changes);
    }

    #[cfg(test)]
    pub fn build(self, span: Span, offset: Offset, catalog: Arc<Catalog>) -> Arc<Block> {
        Arc::new(Block::decode(self.seal(span, None), offset, catalog).unwrap())
    }

    pub(super) fn seal(self, span: Span, new_catalog: Option<&Catalog>) -> Bytes {
        let parts_length = self.size() as u32;
        let mut bytes = self.bytes;
        if let Some(catalog) = new_catalog {
            serde_json::to_writer(&mut bytes, catalog).expect("a catalog has only string keys");
        }
        let mut header = &mut bytes[CHECKED_FROM..];
        [span.after, span.end, span.settled].iter().for_each(|lsn| header.put_u64_le(lsn.0));
        header.put_u32_le(parts_length);
        let (mut frame, checked) = bytes.split_at_mut(CHECKED_FROM);
        frame.put_u32_le(checked.len() as u32);
        frame.put_u32_le(crc32fast::hash(checked));
        bytes.into_boxed_slice().into()
    }
}

impl Block {
    /// The size of the block that starts with these four bytes.
    pub(super) fn stored_size(mut start: &[u8]) -> Result<usize, Damaged> {
        Ok(CHECKED_FROM + start.try_get_u32_le()? as usize)
    }

    /// Checks a block, and returns the catalog that it brings, if any.
    pub(super) fn verify(bytes: &[u8]) -> Result<Option<&[u8]>, Damaged> {
        let (mut frame, checked) = bytes.split_at_checked(CHECKED_FROM).ok_or(Damaged)?;
        if (frame.get_u32_le() as usize, frame.get_u32_le())
            != (checked.len(), crc32fast::hash(checked))
        {
            return Err(Damaged);
        }
        let mut rest = bytes.get(HEADER_BYTES - 4..).ok_or(Damaged)?;
        let parts_length = rest.try_get_u32_le()? as usize;
        Ok(Some(rest.get(parts_length..).ok_or(Damaged)?).filter(|json| !json.is_empty()))
    }

    /// Shares what it can with the catalog of a block nearby, which it is if the two are equal.
    pub(super) fn catalog(
        json: &[u8],
        nearby: Option<&Arc<Catalog>>,
    ) -> Result<Arc<Catalog>, Damaged> {
        let catalog: Catalog = serde_json::from_slice(json).map_err(|_| Damaged)?;
        Ok(match nearby {
            Some(nearby) if **nearby == catalog => nearby.clone(),
            Some(nearby) => Arc::new(catalog.sharing(nearby)),
            None => Arc::new(catalog),
        })
    }

    pub(super) fn decode(
        bytes: Bytes,
        offset: Offset,
        catalog: Arc<Catalog>,
    ) -> Result<Block, Damaged> {
        let mut rest = bytes.get(CHECKED_FROM..).ok_or(Damaged)?;
        let mut lsn = || rest.try_get_u64_le().map(Lsn);
        let span = Span { after: lsn()?, end: lsn()?, settled: lsn()? };
        let parts_length = rest.try_get_u32_le()? as usize;
        rest = rest.get(..parts_length).ok_or(Damaged)?;

        let (mut parts, mut tables, mut openings) = (Vec::new(), Vec::new(), Vec::new());
        while !rest.is_empty() {
            let commit = Commit {
                xid: Xid(rest.try_get_u64_le()?),
                id: TxnId(Uuid::from_u128(rest.try_get_u128()?)),
                lsn: Lsn(rest.try_get_u64_le()?),
                time: jiff::Timestamp::from_microsecond(rest.try_get_i64_le()?)
                    .map_err(|_| Damaged)?,
            };
            let more = rest.try_get_u8()? != 0;
            let gaps = (0..rest.try_get_u32_le()?).map(|_| {
                Ok(Gap {
                    kind: *GAP_KINDS.get(usize::from(rest.try_get_u8()?)).ok_or(Damaged)?,
                    table: TableOid(rest.try_get_u32_le()?),
                })
            });
            let gaps: Vec<Gap> = gaps.collect::<Result<_, Damaged>>()?;
            tables.extend(gaps.iter().map(|gap| gap.table));

            let length = rest.try_get_u32_le()? as usize;
            let start = HEADER_BYTES + parts_length - rest.len();
            let mut changes = rest.split_off(..length).ok_or(Damaged)?;
            while !changes.is_empty() {
                let table = Change::read(&mut changes)?.table;
                if tables.last() != Some(&table) {
                    tables.push(table);
                }
            }
            let opening = push_opening(&commit, &mut openings);
            parts.push(Part { commit, more, gaps, changes: start..start + length, opening });
        }
        tables.sort_unstable();
        tables.dedup();
        let has_gaps = parts.iter().any(|part| !part.gaps.is_empty());
        let next = Offset(offset.0 + bytes.len() as u64);
        Ok(Block { offset, next, span, catalog, parts, tables, has_gaps, bytes, openings })
    }

    /// Where the following block starts.
    pub fn next(&self) -> Offset {
        self.next
    }

    /// For a log whose offsets do not count bytes.
    pub(super) fn followed_at(self, next: Offset) -> Block {
        Block { next, ..self }
    }

    pub fn ends_inside_a_transaction(&self) -> bool {
        self.parts.last().is_some_and(|part| part.more)
    }

    /// For [`Change::read`].
    pub fn changes(&self, part: &Part) -> &[u8] {
        &self.bytes[part.changes.clone()]
    }

    pub fn stored_bytes(&self) -> usize {
        self.bytes.len()
    }

    /// Whether so many lookups in a directory are quicker than reading each change.
    pub fn is_worth_looking_up(&self, lookups: usize) -> bool {
        let about_changes = self.parts.len().max(self.stored_bytes() / BYTES_PER_LOOKUP);
        !self.is_large() && about_changes >= FEW_PARTS.max(lookups)
    }

    pub fn is_large(&self) -> bool {
        self.bytes.len() > LARGE_BLOCK_BYTES
    }

    /// Some of its bytes, which keep it in memory.
    pub fn share(self: &Arc<Block>, bytes: &[u8]) -> Bytes {
        struct Owner(Arc<Block>);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                &self.0.bytes
            }
        }
        Bytes::from_owner(Owner(self.clone())).slice_ref(bytes)
    }

    pub fn each_change(&self, part: &Part) -> impl Iterator<Item = Change<'_>> {
        let mut rest = self.changes(part);
        std::iter::from_fn(move || Change::read(&mut rest).ok())
    }

    /// A `TXN` frame up to its first change, written once for all subscribers.
    pub fn opening(&self, part: &Part) -> &[u8] {
        &self.openings[part.opening.clone()]
    }

    pub(super) fn memory(&self) -> usize {
        size_of::<Block>()
            + self.bytes.len()
            + self.openings.capacity()
            + size_of::<Part>() * self.parts.capacity()
    }
}

fn push_opening(commit: &Commit, out: &mut Vec<u8>) -> Range<usize> {
    let Commit { xid, id, lsn, .. } = commit;
    let (start, time) = (out.len(), commit.time_text());
    let _ = write!(
        out,
        r#"{{"type":"TXN","payload":{{"xid":{xid},"id":"{id}","lsn":{lsn},"time":"{time}","changes":["#
    );
    start..out.len()
}
