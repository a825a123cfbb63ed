//! One change as the log stores it: its rows are already the JSON that clients get.
//!
//! ```text
//! change: kind u8 | table u32 | prior row, if the kind has one | post row, likewise
//! row:    columns u16 | JSON length u32 | where each field ends, u32 each | JSON
//! ```
//!
//! The top bit of a field's end is set for SQL NULL, which JSON writes like a `json` null.

use super::Damaged;
use crate::catalog::TableOid;
use crate::postgres::value::{RowEncoder, RowError, require_room_for};
use crate::protocol::ChangeKind;
use bytes::{Buf, BufMut};

const KINDS: [ChangeKind; 4] =
    [ChangeKind::Insert, ChangeKind::Update, ChangeKind::Delete, ChangeKind::Truncate];
const SQL_NULL: u32 = 1 << 31;

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub kind: ChangeKind,
    pub table: TableOid,
    pub prior: Option<Row<'a>>,
    pub post: Option<Row<'a>>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub json: &'a [u8],
    field_ends: &'a [u8],
}

/// A [`Row`] that owns its bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowBuf(Box<[u8]>);

impl RowBuf {
    pub fn row(&self) -> Row<'_> {
        Row::read(&mut &*self.0).expect("it was written as a row")
    }

    /// With what a collection takes to keep it.
    pub fn memory(&self) -> usize {
        self.0.len() + 64
    }
}

impl<'a> Change<'a> {
    /// The row that it takes away, with -1, and the one that it adds, with 1.
    pub fn signed_rows(&self) -> impl Iterator<Item = (Row<'a>, i64)> + use<'a> {
        [self.prior.map(|row| (row, -1)), self.post.map(|row| (row, 1))].into_iter().flatten()
    }

    /// Of the larger of its rows.
    pub fn row_bytes(&self) -> usize {
        self.prior.iter().chain(&self.post).map(|row| row.json.len()).max().unwrap_or(0)
    }

    /// Follow with [`Row::write`] for the prior and the post row, where the kind has them.
    pub fn write(kind: ChangeKind, table: TableOid, out: &mut Vec<u8>) {
        out.put_u8(kind as u8);
        out.put_u32_le(table.0);
    }

    pub fn read(bytes: &mut &'a [u8]) -> Result<Change<'a>, Damaged> {
        let kind = *KINDS.get(usize::from(bytes.try_get_u8()?)).ok_or(Damaged)?;
        let table = TableOid(bytes.try_get_u32_le()?);
        let mut row_if = |present: bool| present.then(|| Row::read(bytes)).transpose();
        let prior = row_if(matches!(kind, ChangeKind::Update | ChangeKind::Delete))?;
        let post = row_if(matches!(kind, ChangeKind::Update | ChangeKind::Insert))?;
        Ok(Change { kind, table, prior, post })
    }
}

impl<'a> Row<'a> {
    pub fn write<'v>(
        encoder: &RowEncoder,
        values: impl IntoIterator<Item = Option<&'v [u8]>>,
        out: &mut Vec<u8>,
    ) -> Result<(), RowError> {
        Row::write_within(usize::MAX, encoder, values, out)
    }

    /// `max_bytes` is for its JSON.
    pub fn write_within<'v>(
        max_bytes: usize,
        encoder: &RowEncoder,
        values: impl IntoIterator<Item = Option<&'v [u8]>>,
        out: &mut Vec<u8>,
    ) -> Result<(), RowError> {
        out.put_u16_le(encoder.width() as u16);
        let lengths = out.len();
        out.put_bytes(0, 4 * (1 + encoder.width()));
        let json = out.len();
        let note_length = |out: &mut Vec<u8>, slot: usize, flags: u32| {
            let length = (out.len() - json) as u32 | flags;
            out[lengths + 4 * slot..][..4].copy_from_slice(&length.to_le_bytes());
        };
        let mut pushed = 0;
        for value in values {
            let room = max_bytes.saturating_sub(out.len() - json);
            require_room_for(value.unwrap_or_default(), room)?;
            encoder.push(pushed, value, out)?;
            pushed += 1;
            note_length(out, pushed, if value.is_none() { SQL_NULL } else { 0 });
        }
        encoder.finish(pushed, out)?;
        note_length(out, 0, 0);
        if out.len() - json <= max_bytes { Ok(()) } else { Err(RowError::TooLarge) }
    }

    pub fn read(bytes: &mut &'a [u8]) -> Result<Row<'a>, Damaged> {
        let (columns, length) = (bytes.try_get_u16_le()?, bytes.try_get_u32_le()?);
        let field_ends = bytes.split_off(..4 * usize::from(columns)).ok_or(Damaged)?;
        Ok(Row { field_ends, json: bytes.split_off(..length as usize).ok_or(Damaged)? })
    }

    /// Each `"name":value`, without parsing the JSON.
    pub fn fields(self) -> impl Iterator<Item = &'a [u8]> {
        let mut start = 1;
        self.field_ends.as_chunks().0.iter().map_while(move |end| {
            let end = (u32::from_le_bytes(*end) & !SQL_NULL) as usize;
            self.json.get(std::mem::replace(&mut start, end + 1)..end)
        })
    }

    /// The JSON after `label`, which is `"name":`, or `Some(None)` for SQL NULL. `hint` is where
    /// the field usually is.
    pub fn value(self, label: &[u8], hint: usize) -> Option<Option<&'a [u8]>> {
        let ends = self.field_ends.as_chunks().0;
        let end = |index: usize| ends.get(index).map(|end| u32::from_le_bytes(*end));
        std::iter::once(hint).chain(0..ends.len()).find_map(|index| {
            let start = if index == 0 { 1 } else { (end(index - 1)? & !SQL_NULL) + 1 };
            let field = self.json.get(start as usize..(end(index)? & !SQL_NULL) as usize)?;
            let json = field.strip_prefix(label)?;
            Some((end(index)? & SQL_NULL == 0).then_some(json))
        })
    }

    pub fn to_buf(self) -> RowBuf {
        let mut bytes = Vec::with_capacity(6 + self.field_ends.len() + self.json.len());
        bytes.put_u16_le((self.field_ends.len() / 4) as u16);
        bytes.put_u32_le(self.json.len() as u32);
        bytes.put_slice(self.field_ends);
        bytes.put_slice(self.json);
        RowBuf(bytes.into())
    }

    /// Just these fields, each given as for [`Row::value`]. `None` if it lacks one.
    pub fn part<'l>(self, fields: impl Iterator<Item = (&'l [u8], usize)>) -> Option<RowBuf> {
        let (mut json, mut ends) = (Vec::new(), Vec::new());
        for (label, hint) in fields {
            let value = self.value(label, hint)?;
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend_from_slice(label);
            json.extend_from_slice(value.unwrap_or(b"null"));
            ends.put_u32_le(json.len() as u32 | if value.is_none() { SQL_NULL } else { 0 });
        }
        json.push(b'}');
        Some(Row { json: &json, field_ends: &ends }.to_buf())
    }
}
