//! Places in the binlog as LSNs, and the handles with which clients resume from them. No I/O.

use anyhow::{Context, Result};
use pgwake_protocol::{Handle, Lsn};
use uuid::Uuid;

/// With more, an LSN would not fit a JavaScript number.
const MAX_FILES: u64 = 1 << 21;

/// Between two transactions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    /// The file's number, and in the lower half the offset.
    pub lsn: Lsn,
    /// When the file was begun. A server that was restored or reset uses the same numbers again.
    pub file_time: u32,
}

/// Events name no offset past 4 GiB, which only a huge transaction at a file's end reaches.
pub fn lsn(file: u64, offset: u64) -> Lsn {
    Lsn(file << 32 | offset.min(u32::MAX.into()))
}

pub fn file_and_offset(Lsn(number): Lsn) -> (u64, u64) {
    (number >> 32, number & u64::from(u32::MAX))
}

/// Of one such as `binlog.000007`.
pub fn stem_and_number(file: &str) -> Result<(&str, u64)> {
    let parts = file.rsplit_once('.').and_then(|(stem, number)| Some((stem, number.parse().ok()?)));
    parts
        .filter(|(_, number)| *number < MAX_FILES)
        .with_context(|| format!("the binlog file {file} has no number below {MAX_FILES}"))
}

/// What a handle says. It is not signed, since every token may read every table.
#[derive(Debug, PartialEq)]
pub struct Receipt {
    pub server: Uuid,
    pub file_time: u32,
    /// Of the table and the columns.
    pub definition: u64,
}

impl Receipt {
    pub fn handle(&self) -> Handle {
        Handle(format!("{}.{}.{}", self.server.simple(), self.file_time, self.definition))
    }

    pub fn read(Handle(text): &Handle) -> Option<Receipt> {
        let mut parts = text.splitn(3, '.');
        Some(Receipt {
            server: parts.next()?.parse().ok()?,
            file_time: parts.next()?.parse().ok()?,
            definition: parts.next()?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_file_comes_after_any_offset() {
        assert!(lsn(7, 5 << 30) < lsn(8, 4) && lsn(7, 5 << 30) > lsn(7, 1 << 30));
        assert_eq!(file_and_offset(lsn(7, 157)), (7, 157));
        assert_eq!(stem_and_number("db.1-bin.1000000").unwrap(), ("db.1-bin", 1_000_000));
        assert!(stem_and_number("binlog.2097152").is_err());
    }

    #[test]
    fn only_a_whole_handle_is_read() {
        let receipt =
            Receipt { server: Uuid::new_v4(), file_time: 1_700_000_000, definition: u64::MAX };
        let Handle(text) = receipt.handle();
        assert_eq!(Receipt::read(&Handle(text.clone())), Some(receipt));
        for other in ["", "one of Postgres's", &text[..34], &format!("{text}.1")] {
            assert_eq!(Receipt::read(&Handle(other.into())), None);
        }
    }
}
