//! One change as the log stores it: its rows are already the JSON that clients get.
//!
//! ```text
//! change: kind u8 | table u32 | prior row, if the kind has one | post row, likewise
//! row:    columns u16 | JSON length u32 | where each field ends, u32 each | JSON
//! ```
//!
//! The top bit of a field's end is set for SQL NULL, which JSON writes like a `json` null. An update
//! of the kind `SHARING` has long values that it left alone only once: in its prior row such a field is
//! just its name, and the next bit of its end is set.

use super::Damaged;
use crate::catalog::TableOid;
use crate::postgres::value::{RowEncoder, RowError, push_json_string, require_room_for};
use crate::protocol::ChangeKind;
use bytes::{Buf, BufMut};
use smallvec::SmallVec;

const KINDS: [ChangeKind; 4] =
    [ChangeKind::Insert, ChangeKind::Update, ChangeKind::Delete, ChangeKind::Truncate];
const SHARING: u8 = 4;
const ROW_HEADER_BYTES: usize = 6;
const SQL_NULL: u32 = 1 << 31;
const IN_POST: u32 = 1 << 30;
const FLAGS: u32 = SQL_NULL | IN_POST;
/// A shorter field is quicker to keep twice.
const MIN_SHARED_BYTES: usize = 256;

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub kind: ChangeKind,
    pub table: TableOid,
    pub prior: Option<Row<'a>>,
    pub post: Option<Row<'a>>,
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    json: &'a [u8],
    field_ends: &'a [u8],
    /// The stored post row, if some of this one's values are there.
    post: &'a [u8],
}

/// A [`Row`] that owns its bytes.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowBuf(Box<[u8]>);

impl RowBuf {
    /// From each field's label and JSON, which is `None` for SQL NULL.
    pub fn of<'l, 'v>(fields: impl Iterator<Item = (&'l [u8], Option<&'v [u8]>)>) -> RowBuf {
        let (mut json, mut ends) = (Vec::new(), Vec::new());
        for (label, value) in fields {
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend_from_slice(label);
            json.extend_from_slice(value.unwrap_or(b"null"));
            ends.put_u32_le(json.len() as u32 | if value.is_none() { SQL_NULL } else { 0 });
        }
        json.extend_from_slice(if json.is_empty() { b"{}" } else { b"}" });
        Row { json: &json, field_ends: &ends, post: &[] }.to_buf()
    }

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
        self.prior.iter().chain(&self.post).map(|row| row.json_bytes()).max().unwrap_or(0)
    }

    /// Follow with [`Row::write`] for the prior and the post row, where the kind has them.
    pub fn write(kind: ChangeKind, table: TableOid, out: &mut Vec<u8>) {
        out.put_u8(kind as u8);
        out.put_u32_le(table.0);
    }

    /// For the update that `out` ends with, from `start` on.
    pub fn share_long_values(out: &mut Vec<u8>, start: usize) {
        if out.len() - start < 2 * MIN_SHARED_BYTES {
            return;
        }
        let Ok(Change { prior: Some(prior), post: Some(post), .. }) =
            Change::read(&mut &out[start..])
        else {
            return;
        };
        let is_shared = |old: &[u8], new: &[u8]| old.len() >= MIN_SHARED_BYTES && old == new;
        if !prior.fields().zip(post.fields()).any(|(old, new)| is_shared(old, new)) {
            return;
        }
        let (mut json, mut ends) = (Vec::new(), Vec::new());
        for (index, (old, new)) in prior.fields().zip(post.fields()).enumerate() {
            let (kept, flags) = match is_shared(old, new) {
                true => (&old[..name_of(old).len() + 1], IN_POST),
                false => (old, prior.end(index).unwrap_or(0) & SQL_NULL),
            };
            json.push(if json.is_empty() { b'{' } else { b',' });
            json.extend_from_slice(kept);
            ends.put_u32_le(json.len() as u32 | flags);
        }
        json.push(b'}');
        let stored = |row: Row<'_>| ROW_HEADER_BYTES + row.field_ends.len() + row.json.len();
        let place = out.len() - stored(post) - stored(prior)..out.len() - stored(post);
        let short = Row { json: &json, field_ends: &ends, post: &[] }.to_buf();
        out.splice(place, short.0);
        out[start] = SHARING;
    }

    #[inline]
    pub fn read(bytes: &mut &'a [u8]) -> Result<Change<'a>, Damaged> {
        let code = bytes.try_get_u8()?;
        let kind = if code == SHARING {
            ChangeKind::Update
        } else {
            *KINDS.get(usize::from(code)).ok_or(Damaged)?
        };
        let table = TableOid(bytes.try_get_u32_le()?);
        let has_prior = matches!(kind, ChangeKind::Update | ChangeKind::Delete);
        let prior = has_prior.then(|| Row::read(bytes)).transpose()?;
        let prior = prior.map(|row| if code == SHARING { Row { post: bytes, ..row } } else { row });
        let has_post = matches!(kind, ChangeKind::Update | ChangeKind::Insert);
        let post = has_post.then(|| Row::read(bytes)).transpose()?;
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
        Ok(Row { field_ends, json: bytes.split_off(..length as usize).ok_or(Damaged)?, post: &[] })
    }

    /// Visits the pieces of its JSON.
    #[inline]
    pub fn visit_json(self, mut visit: impl FnMut(&'a [u8])) {
        if self.post.is_empty() { visit(self.json) } else { visit_object(self.fields(), visit) }
    }

    #[inline]
    pub fn json_bytes(self) -> usize {
        let mut bytes = 0;
        self.visit_json(|piece| bytes += piece.len());
        bytes
    }

    pub fn to_json(self) -> Vec<u8> {
        let mut json = Vec::new();
        self.visit_json(|piece| json.extend_from_slice(piece));
        json
    }

    #[inline]
    fn end(self, index: usize) -> Option<u32> {
        self.field_ends.as_chunks().0.get(index).map(|end| u32::from_le_bytes(*end))
    }

    /// Its `"name":value`, and whether that is SQL NULL.
    #[inline]
    fn field(self, index: usize) -> Option<(&'a [u8], bool)> {
        let end = self.end(index)?;
        if end & IN_POST != 0 {
            return self.field_of_post(index);
        }
        let start = if index == 0 { 1 } else { (self.end(index - 1)? & !FLAGS) + 1 };
        Some((self.json.get(start as usize..(end & !FLAGS) as usize)?, end & SQL_NULL != 0))
    }

    #[cold]
    fn field_of_post(mut self, index: usize) -> Option<(&'a [u8], bool)> {
        Row::read(&mut self.post).ok()?.field(index)
    }

    /// Each `"name":value`, without parsing the JSON.
    pub fn fields(self) -> impl Iterator<Item = &'a [u8]> {
        (0..).map_while(move |index| Some(self.field(index)?.0))
    }

    /// The JSON after `label`, which is `"name":`, or `Some(None)` for SQL NULL. `hint` is where
    /// the field usually is.
    pub fn value(self, label: &[u8], hint: usize) -> Option<Option<&'a [u8]>> {
        std::iter::once(hint).chain(0..self.field_ends.len() / 4).find_map(|index| {
            let (field, is_null) = self.field(index)?;
            let json = field.strip_prefix(label)?;
            Some((!is_null).then_some(json))
        })
    }

    pub fn to_buf(self) -> RowBuf {
        if !self.post.is_empty() {
            let labels = self.fields().map(|field| &field[..name_of(field).len() + 1]);
            return self.part(labels.zip(0..)).expect("they are its own fields");
        }
        let mut bytes =
            Vec::with_capacity(ROW_HEADER_BYTES + self.field_ends.len() + self.json.len());
        bytes.put_u16_le((self.field_ends.len() / 4) as u16);
        bytes.put_u32_le(self.json.len() as u32);
        bytes.put_slice(self.field_ends);
        bytes.put_slice(self.json);
        RowBuf(bytes.into())
    }

    /// Just these fields, each given as for [`Row::value`]. `None` if it lacks one.
    pub fn part<'l>(self, fields: impl Iterator<Item = (&'l [u8], usize)>) -> Option<RowBuf> {
        let fields = fields.map(|(label, hint)| Some((label, self.value(label, hint)?)));
        Some(RowBuf::of(fields.collect::<Option<SmallVec<[_; 16]>>>()?.into_iter()))
    }

    /// Each field's JSON, or `None` for SQL NULL.
    pub fn values(self) -> impl Iterator<Item = Option<&'a [u8]>> {
        let fields = (0..).map_while(move |index| self.field(index));
        fields.map(|(field, is_null)| (!is_null).then(|| &field[name_of(field).len() + 1..]))
    }
}

/// `"name":`, with which a row's JSON starts that column's field.
pub fn label_of(name: &str) -> Vec<u8> {
    let mut label = Vec::new();
    push_json_string(name, &mut label);
    label.push(b':');
    label
}

/// The `"name"` that a field starts with.
pub fn name_of(field: &[u8]) -> &[u8] {
    let mut end = 1;
    while let Some(byte) = field.get(end).filter(|byte| **byte != b'"') {
        end += if *byte == b'\\' { 2 } else { 1 };
    }
    field.get(..=end).unwrap_or_default()
}

/// Visits the pieces of the JSON object that has these fields.
pub fn visit_object<'r>(fields: impl Iterator<Item = &'r [u8]>, mut visit: impl FnMut(&'r [u8])) {
    visit(b"{");
    for (index, field) in fields.enumerate() {
        if index > 0 {
            visit(b",");
        }
        visit(field);
    }
    visit(b"}");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::postgres::value::Encoding;

    #[test]
    fn an_update_reads_the_same_with_its_long_values_stored_once() {
        let encoder = RowEncoder::new(["a", "b\"", "c", "d"].map(|name| (name, &Encoding::Text)));
        let (long, other) = ("x".repeat(5_000), "y".repeat(300));
        let mut plain = b"earlier".to_vec();
        Change::write(ChangeKind::Update, TableOid(1), &mut plain);
        for row in [
            [None, Some(&*long), Some(&other), Some(&other)],
            [Some("1"), Some(&long), None, Some(&other)],
        ] {
            Row::write(&encoder, row.map(|value| value.map(str::as_bytes)), &mut plain).unwrap();
        }
        let mut shared = plain.clone();
        Change::share_long_values(&mut shared, 7);
        assert_eq!(plain.len() - shared.len(), long.len() + other.len() + 4);

        let read = |bytes: &[u8]| {
            let mut rest = &bytes[7..];
            let change = Change::read(&mut rest).unwrap();
            let rows = change.signed_rows().map(|(row, _)| {
                let values =
                    [&br#""a":"#[..], br#""b\"":"#, br#""d":"#].map(|label| row.value(label, 0));
                (row.to_json(), row.json_bytes(), row.to_buf().0, format!("{values:?}"))
            });
            (change.kind, rest.len(), Vec::from_iter(rows))
        };
        assert_eq!(read(&shared), read(&plain));
    }
}
