//! Decodes the messages of `pgoutput`, protocol version 1. No I/O, and no copy of row data.

use crate::catalog::TableOid;
use crate::protocol::Lsn;
use bytes::Buf;

/// From 1970 to 2000, where Postgres starts counting.
const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("Postgres sent a malformed replication message")]
pub struct Malformed;

impl From<bytes::TryGetError> for Malformed {
    fn from(_: bytes::TryGetError) -> Malformed {
        Malformed
    }
}

#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Begin {
        commit_start: Lsn,
        time: jiff::Timestamp,
        short_xid: u32,
    },
    Commit {
        end: Lsn,
    },
    Relation(Relation),
    Insert {
        table: TableOid,
        post: Tuple<'a>,
    },
    /// `prior` is absent unless Postgres labels it a whole row.
    Update {
        table: TableOid,
        prior: Option<Tuple<'a>>,
        post: Tuple<'a>,
    },
    Delete {
        table: TableOid,
        prior: Option<Tuple<'a>>,
    },
    Truncate {
        tables: Vec<TableOid>,
    },
    /// A type's name or a transaction's origin.
    Unneeded,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Relation {
    pub oid: TableOid,
    pub schema: String,
    pub name: String,
    pub identity_is_full: bool,
    /// Name, type OID and type modifier.
    pub columns: Vec<(String, u32, i32)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Datum<'a> {
    Null,
    /// A large value that the update left alone.
    Unchanged,
    Text(&'a [u8]),
}

/// Already checked, so iterating over it cannot fail.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Tuple<'a>(&'a [u8]);

impl Tuple<'_> {
    /// Of its values' text, and a few more for each.
    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

impl<'a> Iterator for Tuple<'a> {
    type Item = Datum<'a>;

    fn next(&mut self) -> Option<Datum<'a>> {
        datum(&mut self.0).ok()
    }
}

pub fn timestamp(micros: i64) -> Result<jiff::Timestamp, Malformed> {
    jiff::Timestamp::from_microsecond(micros.saturating_add(POSTGRES_EPOCH_MICROS))
        .map_err(|_| Malformed)
}

pub fn decode(mut bytes: &[u8]) -> Result<Message<'_>, Malformed> {
    let bytes = &mut bytes;
    let message = match bytes.try_get_u8()? {
        b'B' => Message::Begin {
            commit_start: Lsn(bytes.try_get_u64()?),
            time: timestamp(bytes.try_get_i64()?)?,
            short_xid: bytes.try_get_u32()?,
        },
        b'C' => {
            let (_flags, _start) = (bytes.try_get_u8()?, bytes.try_get_u64()?);
            let (end, _time) = (bytes.try_get_u64()?, bytes.try_get_i64()?);
            Message::Commit { end: Lsn(end) }
        }
        b'R' => Message::Relation(relation(bytes)?),
        b'I' => Message::Insert { table: table(bytes)?, post: post(bytes)? },
        b'U' => Message::Update {
            table: table(bytes)?,
            prior: if bytes.starts_with(b"N") { None } else { prior(bytes)? },
            post: post(bytes)?,
        },
        b'D' => Message::Delete { table: table(bytes)?, prior: prior(bytes)? },
        b'T' => {
            let (count, _options) = (bytes.try_get_u32()?, bytes.try_get_u8()?);
            Message::Truncate {
                tables: (0..count).map(|_| table(bytes)).collect::<Result<_, _>>()?,
            }
        }
        b'Y' | b'O' => return Ok(Message::Unneeded),
        _ => return Err(Malformed),
    };
    bytes.is_empty().then_some(message).ok_or(Malformed)
}

/// The table, if a message that starts with these bytes is a change to a row.
pub fn changed_table(mut start: &[u8]) -> Option<TableOid> {
    match start.try_get_u8().ok()? {
        b'I' | b'U' | b'D' => table(&mut start).ok(),
        _ => None,
    }
}

fn table(bytes: &mut &[u8]) -> Result<TableOid, Malformed> {
    Ok(TableOid(bytes.try_get_u32()?))
}

fn relation(bytes: &mut &[u8]) -> Result<Relation, Malformed> {
    let (oid, schema, name) = (table(bytes)?, string(bytes)?, string(bytes)?);
    let identity_is_full = bytes.try_get_u8()? == b'f';
    let columns = (0..bytes.try_get_u16()?).map(|_| {
        let _flags = bytes.try_get_u8()?;
        Ok((string(bytes)?, bytes.try_get_u32()?, bytes.try_get_i32()?))
    });
    Ok(Relation {
        oid,
        schema,
        name,
        identity_is_full,
        columns: columns.collect::<Result<_, Malformed>>()?,
    })
}

fn string(bytes: &mut &[u8]) -> Result<String, Malformed> {
    let text = std::ffi::CStr::from_bytes_until_nul(bytes).map_err(|_| Malformed)?;
    *bytes = &bytes[text.count_bytes() + 1..];
    Ok(text.to_str().map_err(|_| Malformed)?.to_owned())
}

fn prior<'a>(bytes: &mut &'a [u8]) -> Result<Option<Tuple<'a>>, Malformed> {
    match bytes.try_get_u8()? {
        b'O' => tuple(bytes).map(Some),
        b'K' => tuple(bytes).map(|_key_only| None),
        _ => Err(Malformed),
    }
}

fn post<'a>(bytes: &mut &'a [u8]) -> Result<Tuple<'a>, Malformed> {
    match bytes.try_get_u8()? {
        b'N' => tuple(bytes),
        _ => Err(Malformed),
    }
}

fn tuple<'a>(bytes: &mut &'a [u8]) -> Result<Tuple<'a>, Malformed> {
    let count = bytes.try_get_u16()?;
    let start = *bytes;
    for _ in 0..count {
        datum(bytes)?;
    }
    Ok(Tuple(&start[..start.len() - bytes.len()]))
}

fn datum<'a>(bytes: &mut &'a [u8]) -> Result<Datum<'a>, Malformed> {
    match bytes.try_get_u8()? {
        b'n' => Ok(Datum::Null),
        b'u' => Ok(Datum::Unchanged),
        b't' => {
            let length = bytes.try_get_u32()? as usize;
            bytes.split_off(..length).map(Datum::Text).ok_or(Malformed)
        }
        _ => Err(Malformed),
    }
}
