//! What is in the stream. No I/O.
//!
//! A **record** is a block, cut into as many messages as NATS needs. A segment's first record has an
//! [`Opening`] before its block, and the catalog in it.
//!
//! ```text
//! message: "pgwake" | format u8 | CRC-32 u32 | sequence u64 | segment id u64 | segment's sequence u64
//!          | record's sequence u64 | whole u64 | after u64 | reflected u64 | ends u8 | piece of the record
//! opening: length u32 | JSON
//! ```

use crate::catalog::Catalog;
use crate::log::{Block, BlockBuilder, Damaged, Label, Offset, Progress};
use crate::protocol::Lsn;
use anyhow::{Result, ensure};
use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

const MAGIC: &[u8] = b"pgwake";
/// Format 1 had no update that stores a value once for both its rows, and no gap of the kind `Widened`.
const FORMAT: u8 = 2;
const CHECKED_FROM: usize = MAGIC.len() + 1 + 4;

#[derive(Debug, thiserror::Error)]
#[error("the log in NATS is from a newer pgwake; upgrade this one")]
pub struct Newer;

/// One publisher writes all of a segment, and never two messages for one sequence. So the id and a
/// sequence name one message, even if the stream has lost some and used their sequences again.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct SegmentName {
    pub id: u64,
    /// Of its first message.
    pub sequence: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub label: Label,
    #[serde(rename = "era")]
    pub epoch: u64,
    /// `None` where the log starts anew.
    pub previous: Option<SegmentName>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ends {
    Nothing,
    Record,
    /// A record too.
    Transaction,
}

#[derive(Debug, Clone, Copy)]
pub struct Header {
    pub sequence: u64,
    pub segment: SegmentName,
    /// The sequence of the record's first message.
    pub record: u64,
    /// Where the last whole transaction before this record ends, or zero in a new log. What a
    /// publisher left unfinished lies between here and the next one's opening.
    pub whole: u64,
    /// As in the block's span.
    pub after: Lsn,
    pub reflected: Lsn,
    pub ends: Ends,
}

pub struct Message {
    pub header: Header,
    pub piece: Bytes,
}

/// The publisher's sign of life, which is not stored. It also spares the stream a message for each
/// position that no transaction reached.
#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Note {
    pub segment: SegmentName,
    /// `progress` holds for one who has every message before this. They are all stored.
    pub next: u64,
    pub progress: Progress,
    /// The oldest sequence that the stream still has, and its size.
    pub oldest: u64,
    pub bytes: u64,
}

impl Message {
    pub fn encode(&self) -> Bytes {
        let Header { sequence, segment, record, whole, after, reflected, ends } = self.header;
        let mut bytes = [MAGIC, &[FORMAT], &[0; 4]].concat();
        for field in [sequence, segment.id, segment.sequence, record, whole, after.0, reflected.0] {
            bytes.put_u64_le(field);
        }
        bytes.put_u8(ends as u8);
        bytes.put_slice(&self.piece);
        let checksum = crc32fast::hash(&bytes[CHECKED_FROM..]);
        bytes[CHECKED_FROM - 4..CHECKED_FROM].copy_from_slice(&checksum.to_le_bytes());
        bytes.into()
    }

    /// `None` if it is damaged, or not ours.
    pub fn decode(mut bytes: Bytes) -> Result<Option<Message>, Newer> {
        match bytes.strip_prefix(MAGIC) {
            Some([format, ..]) if *format > FORMAT => Err(Newer),
            Some([1..=FORMAT, ..]) => {
                bytes.advance(MAGIC.len() + 1);
                Ok(Message::decode_checked(bytes).ok())
            }
            _ => Ok(None),
        }
    }

    fn decode_checked(mut bytes: Bytes) -> Result<Message, Damaged> {
        if bytes.try_get_u32_le()? != crc32fast::hash(&bytes) {
            return Err(Damaged);
        }
        let mut field = || bytes.try_get_u64_le();
        let header = Header {
            sequence: field()?,
            segment: SegmentName { id: field()?, sequence: field()? },
            record: field()?,
            whole: field()?,
            after: Lsn(field()?),
            reflected: Lsn(field()?),
            ends: *[Ends::Nothing, Ends::Record, Ends::Transaction]
                .get(usize::from(bytes.try_get_u8()?))
                .ok_or(Damaged)?,
        };
        Ok(Message { header, piece: bytes })
    }
}

impl Opening {
    pub fn before(&self, block: &[u8]) -> Bytes {
        let json = serde_json::to_vec(self).expect("an opening has only string keys");
        [&(json.len() as u32).to_le_bytes(), &json[..], block].concat().into()
    }
}

pub struct Record {
    /// Its last message's.
    pub header: Header,
    bytes: Bytes,
}

impl Record {
    pub fn is_opening(&self) -> bool {
        self.header.record == self.header.segment.sequence
    }

    pub fn next(&self) -> Offset {
        Offset(self.header.sequence + 1)
    }

    pub fn block(self, catalog: &Arc<Catalog>) -> Result<Arc<Block>, Damaged> {
        let (offset, next) = (Offset(self.header.record), self.next());
        Ok(Arc::new(Block::decode(self.bytes, offset, catalog.clone())?.followed_at(next)))
    }

    /// The block starts where the segment before ends, and so covers whatever was left unfinished.
    pub fn opening(mut self, nearby: Option<&Arc<Catalog>>) -> Result<(Opening, Arc<Block>)> {
        let length = self.bytes.try_get_u32_le()? as usize;
        ensure!(length <= self.bytes.len(), Damaged);
        let opening: Opening = serde_json::from_slice(&self.bytes.split_to(length))?;
        let catalog = Block::catalog(Block::verify(&self.bytes)?.ok_or(Damaged)?, nearby)?;
        let offset = opening.previous.map_or(self.header.record, |_| self.header.whole);
        let (offset, next) = (Offset(offset), self.next());
        let span = Block::decode(self.bytes, offset, catalog.clone())?.span;
        // It stays in memory, which the catalog's JSON need not.
        let block = Block::decode(BlockBuilder::default().seal(span, None), offset, catalog)?;
        Ok((opening, Arc::new(block.followed_at(next))))
    }
}

/// Joins messages, which must come in sequence, into records.
#[derive(Default)]
pub struct Joiner {
    /// The last message's header, and the pieces so far.
    partial: Option<(Header, Vec<u8>)>,
}

impl Joiner {
    /// A record that another one interrupts is dropped.
    pub fn push(&mut self, Message { header, piece }: Message) -> Result<Option<Record>, Damaged> {
        let (partial, is_last) = (self.partial.take(), header.ends != Ends::Nothing);
        let mut bytes = match partial {
            _ if header.record == header.sequence && is_last => {
                // A copy, or a small block would keep all of a network buffer alive.
                return Ok(Some(Record { header, bytes: Bytes::copy_from_slice(&piece) }));
            }
            _ if header.record == header.sequence => Vec::new(),
            Some((last, bytes))
                if (last.segment, last.record) == (header.segment, header.record) =>
            {
                bytes
            }
            _ => return Err(Damaged),
        };
        bytes.extend_from_slice(&piece);
        if is_last {
            return Ok(Some(Record { header, bytes: bytes.into_boxed_slice().into() }));
        }
        self.partial = Some((header, bytes));
        Ok(None)
    }
}
