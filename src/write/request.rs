//! Reads a write's changes one at a time, since a parsed change is many times the size of its text.

use crate::protocol::{ChangeRequest, Code, ProtocolError, TableName, Write, parse_strictly};
use serde::Deserialize;
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::collections::HashSet;

/// Postgres's own limit.
const MAX_COLUMNS: usize = 1_600;

pub fn parse(change: &RawValue) -> Result<ChangeRequest, ProtocolError> {
    // A field takes at least five bytes.
    if change.get().len() > 5 * MAX_COLUMNS && widest_row(change) > MAX_COLUMNS {
        return Err(Code::Invalid.because(format!("a row has at most {MAX_COLUMNS} columns")));
    }
    parse_strictly(change.get(), "change")
}

/// Also in changes that are at fault otherwise. `None` if there are too many changes to look.
pub fn named_tables(write: &Write, max_changes: usize) -> Option<HashSet<TableName>> {
    #[derive(Deserialize)]
    struct Named {
        table: TableName,
    }

    let changes = match write.each_change(max_changes) {
        Err(refusal) if refusal.code == Code::TooLarge => return None,
        changes => changes.unwrap_or_default(),
    };
    let named = changes.iter().filter_map(|json| serde_json::from_str::<Named>(json.get()).ok());
    Some(named.map(|named| named.table).collect())
}

/// Counts up to any fault, which is as far as parsing would get.
fn widest_row(change: &RawValue) -> usize {
    let mut widest = 0;
    let _ = for_each_field(change, |row| {
        let mut count = 0;
        let _ = for_each_field(row, |_| count += 1);
        widest = widest.max(count);
    });
    widest
}

fn for_each_field(object: &RawValue, take: impl FnMut(&RawValue)) -> serde_json::Result<()> {
    struct Fields<F>(F);

    impl<'a, F: FnMut(&RawValue)> Visitor<'a> for Fields<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<M: MapAccess<'a>>(mut self, mut fields: M) -> Result<(), M::Error> {
            while let Some((IgnoredAny, value)) = fields.next_entry()? {
                self.0(value);
            }
            Ok(())
        }
    }

    if !object.get().starts_with('{') {
        return Ok(());
    }
    object.deserialize_map(Fields(take))
}
