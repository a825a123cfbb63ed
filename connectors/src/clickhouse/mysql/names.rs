//! The names of columns where the binlog has only their places, as it does with minimal row metadata.
//!
//! To take today's names for an older row could put a masked value into a column that is not. So names
//! are kept with the position and follow each `ALTER TABLE`. Where they are not known, today's are led
//! back through the rest of the binlog.

use crate::mysql::catalog;
use crate::mysql::connection::Address;
use crate::mysql::gtid::{GtidSet, server_of};
use crate::mysql::labels;
use crate::mysql::statement::{Edit, Effect, Named, Scope, Spot};
use crate::retry::interrupted;
use anyhow::Result;
use mysql_async::binlog::EventType;
use mysql_async::binlog::events::EventData;
use std::collections::BTreeMap;

pub type Names = BTreeMap<String, Vec<Named>>;

/// What is yet to come in the binlog, and where that leads.
pub struct Outlook {
    /// It has every statement of these.
    pub seen: GtidSet,
    effects: Vec<(String, u64, String, Effect)>,
    today: Names,
}

fn place(columns: &[Named], name: &str) -> Option<usize> {
    columns.iter().position(|column| column.name.to_lowercase() == name.to_lowercase())
}

/// `None` if they cannot be told.
pub fn after(effect: &Effect, columns: Option<Vec<Named>>) -> Option<Vec<Named>> {
    let edits = match effect {
        Effect::Altered(edits) => edits,
        Effect::Replaced(columns) => return columns.clone(),
        _ => return columns,
    };
    // As MySQL does: first what names the old columns, all at once, and then each new place.
    let before = columns?;
    let mut kept = Vec::from_iter(before.iter().cloned().map(Some));
    for edit in edits {
        match edit {
            Edit::Drop(old) => kept[place(&before, old)?] = None,
            Edit::Rename(old, new) => kept[place(&before, old)?].as_mut()?.name.clone_from(new),
            Edit::Redefine(old, new, _) => kept[place(&before, old)?] = Some(new.clone()),
            Edit::Add(..) => {}
        }
    }
    let mut columns = Vec::from_iter(kept.into_iter().flatten());
    for edit in edits {
        let (column, spot) = match edit {
            Edit::Add(column, spot) => (column.clone(), spot),
            Edit::Redefine(_, new, spot @ (Spot::First | Spot::After(_))) => {
                (columns.remove(place(&columns, &new.name)?), spot)
            }
            _ => continue,
        };
        let index = match spot {
            Spot::Unsaid => columns.len(),
            Spot::First => 0,
            Spot::After(other) => place(&columns, other)? + 1,
        };
        columns.insert(index, column);
    }
    Some(columns)
}

fn before(effect: &Effect, after: Vec<Named>) -> Option<Vec<Named>> {
    let edits = match effect {
        Effect::Altered(edits) => edits,
        Effect::Replaced(_) => return None,
        _ => return Some(after),
    };
    let mut kept = Vec::from_iter(after.iter().cloned().map(Some));
    for edit in edits {
        match edit {
            Edit::Add(new, _) => kept[place(&after, &new.name)?] = None,
            Edit::Rename(old, new) => kept[place(&after, new)?].as_mut()?.name.clone_from(old),
            Edit::Redefine(old, new, Spot::Unsaid) => {
                kept[place(&after, &new.name)?] = Some(Named { name: old.clone(), labels: None })
            }
            Edit::Drop(_) | Edit::Redefine(..) => return None,
        }
    }
    Some(kept.into_iter().flatten().collect())
}

/// Takes unknown labels from other names for the same moment. Returns whether it found any.
pub fn fill_labels(names: &mut Names, other: impl Fn(&str) -> Option<Vec<Named>>) -> bool {
    let mut has_found = false;
    for (table, columns) in names {
        for (column, other) in columns.iter_mut().zip(other(table).unwrap_or_default()) {
            let pairs = column.labels.iter_mut().flatten().zip(other.labels.into_iter().flatten());
            for (label, found) in
                pairs.filter(|(label, _)| label.is_none() && column.name == other.name)
            {
                has_found |= found.is_some();
                *label = found;
            }
        }
    }
    has_found
}

impl Outlook {
    pub async fn read(address: &Address, scope: &Scope, position: &GtidSet) -> Result<Outlook> {
        let mut connection = address.connect().await?;
        let (executed, tables) = (
            connection.gtids("gtid_executed").await?,
            catalog::columns(&mut connection, None).await?,
        );
        let mut today = Names::new();
        for (table, mut columns) in
            tables.into_iter().filter(|(table, _)| scope.tables.contains(table))
        {
            for column in columns.iter_mut().filter(|column| column.named.has_unknown_labels()) {
                labels::read(&mut connection, &table, &mut column.named, column.data_type == "set")
                    .await?;
            }
            today.insert(table, columns.into_iter().map(|column| column.named).collect());
        }
        let mut outlook = Outlook { seen: position.clone(), effects: Vec::new(), today };
        let (mut binlog, mut server, mut number) =
            (address.binlog(position, true).await?, String::new(), 0);
        while let Some(event) = address.event_in_time(&mut binlog).await? {
            use EventType::{GTID_EVENT, GTID_TAGGED_LOG_EVENT, QUERY_EVENT};
            if !matches!(
                event.header().event_type(),
                Ok(GTID_EVENT | GTID_TAGGED_LOG_EVENT | QUERY_EVENT)
            ) {
                continue;
            }
            match event.read_data()? {
                Some(EventData::GtidEvent(gtid)) => {
                    (server, number) = (server_of(&gtid), gtid.gno());
                    outlook.seen.add(&server, number, number);
                }
                Some(EventData::QueryEvent(query)) if query.query_raw() != b"BEGIN" => {
                    for (table, effect) in scope.effects_of(&query) {
                        if matches!(effect, Effect::Altered(_) | Effect::Replaced(_))
                            && !executed.has(&server, number, number)
                        {
                            return Err(interrupted(format!("table \"{table}\" is being altered")));
                        }
                        outlook.effects.push((server.clone(), number, table, effect));
                    }
                }
                _ => {}
            }
        }
        // A server that shuts down ends the stream in the same way.
        match outlook.seen.includes(&executed) {
            true => Ok(outlook),
            false => Err(interrupted("MySQL ended its binlog early")),
        }
    }

    /// The table's columns once the transactions for which `has_passed` holds are in.
    pub fn columns(
        &self,
        table: &str,
        has_passed: impl Fn(&str, u64) -> bool,
    ) -> Option<Vec<Named>> {
        let mut coming = self
            .effects
            .iter()
            .filter(|(server, number, name, _)| name == table && !has_passed(server, *number));
        coming.try_rfold(self.today.get(table)?.clone(), |columns, (.., effect)| {
            before(effect, columns)
        })
    }
}
