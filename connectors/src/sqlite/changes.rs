//! Turns edits into the changes of a write.

use super::claims::{ClaimId, Claims};
use super::conflicts::Reason;
use super::file::Tables;
use super::order::Step;
use super::table::{PREVIOUS_VERSION, Table, VERSION};
use super::value::{Form, Row, Value};
use anyhow::Result;
use pgwake::protocol::{self, ChangeKind, ChangeRequest, TableName};
use rusqlite::{Connection, OptionalExtension};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

/// What an edit's base becomes if the write is accepted. It is stored in the outbox.
#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub table: TableName,
    pub anchor: ClaimId,
    pub row: Option<Row>,
    /// The place of the change whose key is the row's.
    pub change: usize,
}

#[derive(Default)]
pub struct Changes {
    pub json: Vec<Box<RawValue>>,
    /// For each of those, the place of its step.
    pub steps: Vec<usize>,
    pub sent: Vec<Sent>,
}

/// The place of a step that cannot be put into JSON, and why.
pub type Unsendable = (usize, Reason);

pub struct Encoder<'a> {
    pub db: &'a Connection,
    pub tables: &'a Tables,
}

struct Move<'a> {
    step: usize,
    table: &'a Table,
    /// The server's key before it.
    key: Row,
    from: Option<Row>,
    to: Option<Row>,
}

impl Encoder<'_> {
    /// Reads the edits as they are now. In a circle, references are lifted first and put in last.
    pub fn changes(&self, steps: &[Step]) -> Result<Result<Changes, Unsendable>> {
        let (mut lifts, mut mains, mut fills, mut sent) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (step, Step { table: name, anchor, blanks }) in steps.iter().enumerate() {
            let Some(table) = self.tables.get(name) else { continue };
            let edit = Claims::of(self.db, table).edit(*anchor)?;
            if !edit.is_due(table) {
                continue;
            }
            let blanked = |row: &Option<Row>| {
                let mut row = row.clone()?;
                blanks.iter().for_each(|place| row[*place] = Value::Null);
                Some(row)
            };
            let (from, to) = (blanked(&edit.base), blanked(&edit.local));
            let moving = |key: &Row, from: &Option<Row>, to: &Option<Row>| Move {
                step,
                table,
                key: key.clone(),
                from: from.clone(),
                to: to.clone(),
            };
            lifts.extend((from != edit.base).then(|| moving(&edit.key, &edit.base, &from)));
            let mut row = to.clone();
            if let Some(local) = edit.local.as_ref().filter(|_| steps.len() > 1 && to != edit.local)
            {
                row = Some(local.clone());
                fills.push(moving(&table.key_of(local), &to, &row));
            }
            sent.push(Sent { table: name.clone(), anchor: *anchor, row, change: mains.len() });
            mains.push(moving(&edit.key, &from, &to));
        }
        sent.iter_mut().for_each(|sent| sent.change += lifts.len());
        let mut changes = Changes { sent, ..Changes::default() };
        for next in lifts.iter().chain(&mains).chain(&fills) {
            match self.change(next) {
                Ok(change) => changes.json.push(to_raw_value(&change)?),
                Err(error) if error.is::<rusqlite::Error>() => return Err(error),
                Err(error) => {
                    return Ok(Err((next.step, Reason::new("invalid", format!("{error:#}")))));
                }
            }
            changes.steps.push(next.step);
        }
        Ok(Ok(changes))
    }

    /// Only the columns that differ, so that the role needs no right to the others.
    fn change(&self, Move { table, key, from, to, .. }: &Move<'_>) -> Result<ChangeRequest> {
        let version =
            from.as_ref().map(|from| Form::Text.encode(&table.version_of(from))).transpose()?;
        let mut prior = self.fields(table, table.key.iter().copied().zip(key))?;
        prior.extend(version.clone().map(|version| (VERSION.into(), version)));
        let (kind, places) = match (from, to) {
            (Some(from), Some(to)) => (ChangeKind::Update, table.differences(from, to)),
            (None, Some(to)) => {
                let is_sent = |place: &usize| match table.key.contains(place) {
                    true => !table.is_provisional(to),
                    false => !table.columns[*place].is_left_out(&to[*place]),
                };
                (ChangeKind::Insert, (0..to.len()).filter(is_sent).collect())
            }
            (_, None) => (ChangeKind::Delete, Vec::new()),
        };
        let mut post = to
            .as_ref()
            .map(|to| self.fields(table, places.iter().map(|it| (*it, &to[*it]))))
            .transpose()?;
        post.iter_mut()
            .for_each(|post| post.extend(version.clone().map(|it| (PREVIOUS_VERSION.into(), it))));
        Ok(ChangeRequest {
            kind,
            table: table.name.clone(),
            prior: from.as_ref().map(|_| prior),
            post,
            check: None,
        })
    }

    fn fields<'v>(
        &self,
        table: &Table,
        values: impl Iterator<Item = (usize, &'v Value)>,
    ) -> Result<protocol::Row> {
        let field = |(place, value): (usize, &Value)| {
            let column = &table.columns[place];
            let assigned = self.assigned(table, &column.name, value)?;
            let json = column.form.encode(assigned.as_ref().unwrap_or(value));
            Ok((
                column.name.clone(),
                json.map_err(|error| error.context(format!("column \"{}\"", column.name)))?,
            ))
        };
        values.map(field).collect()
    }

    /// The key that the server made, if this column holds or refers to a provisional one.
    fn assigned(&self, table: &Table, column: &str, value: &Value) -> Result<Option<Value>> {
        let (mut due, mut seen) = (vec![(table, column)], Vec::new());
        while let (Some((table, column)), Value::Integer(number)) = (due.pop(), value) {
            if seen.contains(&(&table.name, column)) {
                continue;
            }
            seen.push((&table.name, column));
            if table.provisional_from.is_some_and(|first| *number >= first)
                && table.key_names() == [column]
            {
                let sql =
                    "SELECT assigned FROM pgwake_keys WHERE table_name = ? AND provisional = ?";
                return Ok(self
                    .db
                    .prepare_cached(sql)?
                    .query_row((&table.name.0, number), |row| row.get(0))
                    .optional()?);
            }
            for key in &table.foreign_keys {
                let referenced = key
                    .columns
                    .iter()
                    .position(|it| it == column)
                    .map(|it| key.references[it].as_str());
                due.extend(self.tables.get(&key.table).zip(referenced));
            }
        }
        Ok(None)
    }
}
