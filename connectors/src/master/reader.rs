//! Reads the binlog as entries, each with its position.

use super::assembler::Assembler;
use super::database::Database;
use super::entry::{Changes, Entry};
use super::position::{self, Position, file_and_offset, stem_and_number};
use super::snapshots::{Found, Snapshots};
use crate::mysql::binlog;
use crate::retry::interrupted;
use anyhow::Result;
use jiff::Timestamp;
use mysql_async::BinlogStream;
use mysql_async::binlog::EventType;
use mysql_async::binlog::events::{Event, EventData};
use pgwake_protocol::Lsn;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

pub struct Reader {
    database: Rc<Database>,
    assembler: Assembler,
    events: BinlogStream,
    /// The end of the last entry.
    position: Position,
}

async fn event(database: &Database, events: &mut BinlogStream) -> Result<Event> {
    let event = database.address.event_in_time(events).await?;
    event.ok_or_else(|| interrupted("MySQL has ended its binlog"))
}

/// A stream begins with its file's first event, wherever it starts.
async fn file_time(database: &Database, events: &mut BinlogStream) -> Result<u32> {
    loop {
        let header = event(database, events).await?.header();
        if header.event_type() == Ok(EventType::FORMAT_DESCRIPTION_EVENT) {
            return Ok(header.timestamp());
        }
    }
}

/// `None` unless MySQL has that place, between two transactions. It must be before the binlog's end.
pub async fn locate(database: &Database, lsn: Lsn) -> Result<Option<Position>> {
    use EventType::*;
    let mut events = database.binlog(lsn, true).await?;
    let Ok(file_time) = file_time(database, &mut events).await else { return Ok(None) };
    let is_boundary = matches!(
        event(database, &mut events).await.map(|event| event.header().event_type()),
        Ok(Ok(GTID_EVENT
            | ANONYMOUS_GTID_EVENT
            | GTID_TAGGED_LOG_EVENT
            | ROTATE_EVENT
            | STOP_EVENT))
    );
    Ok(is_boundary.then_some(Position { lsn, file_time }))
}

impl Reader {
    pub async fn open(
        database: Rc<Database>,
        found: Rc<RefCell<Found>>,
        snapshots: Option<Snapshots>,
        lsn: Lsn,
    ) -> Result<Reader> {
        // MySQL lets go of a reader that waits for more only when it next has something to send.
        let mut events = database.binlog(lsn, snapshots.is_none()).await?;
        let position = Position { lsn, file_time: file_time(&database, &mut events).await? };
        let assembler = Assembler::new(database.clone(), found, snapshots);
        Ok(Reader { database, assembler, events, position })
    }

    /// One without changes.
    pub fn entry(&self, time: Timestamp) -> Entry {
        let (start, end, catalog) =
            (self.position.lsn, self.position, self.assembler.catalog.clone());
        Entry {
            start,
            end,
            id: None,
            time,
            catalog,
            changes: Changes::default(),
            untold: BTreeSet::new(),
        }
    }

    pub async fn next(&mut self) -> Result<Entry> {
        let (mut file, mut file_time) =
            (file_and_offset(self.position.lsn).0, self.position.file_time);
        let mut is_past_4_gib = false;
        loop {
            let event = event(&self.database, &mut self.events).await?;
            self.assembler.take_newest_catalog();
            let (mut entry, offset) = match event.read_data()? {
                Some(EventData::GtidEvent(gtid)) => {
                    self.transaction(binlog::commit_time(&gtid, &event)?).await?
                }
                Some(EventData::AnonymousGtidEvent(gtid)) => {
                    self.transaction(binlog::commit_time(&gtid.0, &event)?).await?
                }
                Some(EventData::RotateEvent(rotate)) => {
                    file = stem_and_number(&rotate.name())?.1;
                    self.assembler.forget_table_ids();
                    continue;
                }
                Some(EventData::FormatDescriptionEvent(_)) => {
                    file_time = event.header().timestamp();
                    continue;
                }
                Some(EventData::PreviousGtidsEvent(_)) => {
                    (self.entry(Timestamp::now()), event.header().log_pos().into())
                }
                _ => continue,
            };
            // No LSN can name such a transaction, so the next file's start stands for it.
            is_past_4_gib |= offset > u32::MAX.into();
            if is_past_4_gib && file == file_and_offset(self.position.lsn).0 {
                continue;
            } else if is_past_4_gib {
                self.assembler.doubt_all(&mut entry);
            }
            self.position = Position { lsn: position::lsn(file, offset), file_time };
            return Ok(Entry { end: self.position, ..entry });
        }
    }

    /// Reads from its GTID on. Also returns the offset of its end.
    async fn transaction(&mut self, time: Timestamp) -> Result<(Entry, u64)> {
        let mut open = self.assembler.begin(self.entry(time));
        let (mut offset, mut is_compressed) = (file_and_offset(self.position.lsn).1, false);
        loop {
            let event = event(&self.database, &mut self.events).await?;
            let (header, kind) = (event.header(), event.header().event_type());
            // The events inside a compressed one have no offsets. The others' wrap around.
            if !is_compressed && kind != Ok(EventType::HEARTBEAT_EVENT) {
                offset += u64::from(header.log_pos().wrapping_sub(offset as u32));
            }
            if kind == Ok(EventType::TRANSACTION_PAYLOAD_EVENT) {
                is_compressed = true;
            } else if self.assembler.read(&event, &mut open).await? {
                return Ok((self.assembler.finish(open).await?, offset));
            }
        }
    }
}
