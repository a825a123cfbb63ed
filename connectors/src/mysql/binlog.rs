//! What the binlog's events say of transactions and rows. No I/O.

use super::layout::{self, Extent};
use crate::values::{Action, Cell};
use anyhow::{Result, ensure};
use jiff::Timestamp;
use mysql_async::binlog::events::{Event, GtidEvent, RowsEventData, TableMapEvent};

const NO_FOREIGN_KEY_CHECKS: u8 = 0x02;
/// From MySQL 9.6: the statement's cascades have events of their own.
const USE_SQL_FOREIGN_KEY: u8 = 0x10;

/// How a table's rows lie in the events that follow its map.
pub struct RowFormat {
    event: Vec<u8>,
    extents: Vec<Extent>,
    json_columns: usize,
}

/// The changes in one event.
pub struct Rows<'a> {
    pub action: Action,
    /// The row before the present change, and the row after it.
    pub cells: [Vec<Cell<'a>>; 2],
    pub lacks_columns: bool,
    present: [Option<Vec<Extent>>; 2],
    json_bitmap: Option<usize>,
    data: &'a [u8],
}

pub fn commit_time(gtid: &GtidEvent, event: &Event) -> Result<Timestamp> {
    // Transactions that come from MySQL 5.7 have only the one of their arrival.
    let times = [gtid.original_commit_timestamp(), gtid.immediate_commit_timestamp()];
    let time = times
        .into_iter()
        .find(|time| *time > 0)
        .unwrap_or(u64::from(event.header().timestamp()) * 1_000_000);
    Ok(Timestamp::from_microsecond(time.cast_signed())?)
}

/// Of an event with rows, whose flags follow the six bytes of its table's id.
pub fn may_hide_cascades(event: &Event) -> bool {
    event
        .data()
        .get(6)
        .is_some_and(|flags| flags & (NO_FOREIGN_KEY_CHECKS | USE_SQL_FOREIGN_KEY) == 0)
}

impl RowFormat {
    pub fn of(map: &TableMapEvent<'_>, event: &Event) -> Result<RowFormat> {
        let (extents, json_columns) = (layout::extents(map)?, map.json_column_count());
        Ok(RowFormat { event: event.data().into(), extents, json_columns })
    }

    /// Whether this map says the same.
    pub fn is_of(&self, event: &Event) -> bool {
        self.event == event.data()
    }

    pub fn rows<'a>(&self, rows: &'a RowsEventData<'_>) -> Rows<'a> {
        let is_partial = matches!(rows, RowsEventData::PartialUpdateRowsEvent(_));
        let present = [rows.columns_before_image(), rows.columns_after_image()].map(|image| {
            Some(Vec::from_iter(
                image?.iter_ones().filter_map(|place| self.extents.get(place).copied()),
            ))
        });
        Rows {
            action: match present {
                [None, _] => Action::Insert,
                [_, None] => Action::Delete,
                _ => Action::Update,
            },
            cells: Default::default(),
            lacks_columns: present.iter().flatten().any(|image| image.len() < self.extents.len()),
            present,
            json_bitmap: is_partial.then_some(self.json_columns.div_ceil(8)),
            data: rows.rows_data(),
        }
    }
}

impl Rows<'_> {
    /// How they were written, if they are not whole.
    pub fn fault(&self) -> Option<&'static str> {
        match self.lacks_columns {
            true => Some("with binlog_row_image other than FULL"),
            false => self.json_bitmap.map(|_| "with binlog_row_value_options = PARTIAL_JSON"),
        }
    }

    /// Puts the next change in `cells`. Returns false if there is none.
    pub fn advance(&mut self) -> Result<bool> {
        let before = self.data.len();
        if before == 0 {
            return Ok(false);
        }
        let is_whole =
            layout::cut(&self.present, self.json_bitmap, &mut self.data, &mut self.cells).is_some();
        ensure!(is_whole && self.data.len() < before, "the binlog has a damaged row");
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mysql::layout::tests::event;

    #[test]
    fn only_a_delete_whose_cascades_innodb_ran_hides_them() {
        let of_8_4 =
            "70f1386b200100000028000000ba01000000007400000000000100020001ff0001000000a9c539ed";
        let of_8_4_without_checks = "70f1386b2001000000300000003c05000000007600000000000300020003ff000300000002000000050000000854fc24";
        let of_9_6 =
            "70f1386b2001000000280000007702000000007300000000001100020001ff000100000058f3edcf";
        let hides =
            [of_8_4, of_8_4_without_checks, of_9_6].map(|text| may_hide_cascades(&event(text)));
        assert_eq!(hides, [true, false, false]);
    }
}
