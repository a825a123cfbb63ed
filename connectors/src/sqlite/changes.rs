//! Turns edits into the changes of a write.

use super::conflicts::Reason;
use super::dirty_rows::{DirtyRowId, DirtyRows, Edit};
use super::keys::{Keys, Meaning};
use super::options::Winner;
use super::order::OrderedEdit;
use super::table::{PREVIOUS_VERSION, Table, VERSION};
use super::value::{Form, Row, Value};
use anyhow::Result;
use pgwake_protocol::{self as protocol, ChangeRequest, RequestKind, TableName};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

/// Longer values would halve the size of the rows that a write can hold.
const MAX_PRIOR_BYTES: usize = 64 << 10;

/// What an edit's base becomes if the write is accepted. It is stored in the outbox.
#[derive(Serialize, Deserialize)]
pub struct Sent {
    pub table: TableName,
    pub anchor: DirtyRowId,
    pub row: Option<Row>,
    pub is_provisional: bool,
    /// The place of the change whose key is the row's.
    pub change: usize,
    /// The write only uses up the edit's identity.
    #[serde(default)]
    pub is_marker: bool,
}

#[derive(Default)]
pub struct Changes {
    pub json: Vec<Box<RawValue>>,
    /// For each of those, the place of its step.
    pub steps: Vec<usize>,
    pub sent: Vec<Sent>,
    /// The steps that no version keeps from applying twice, each with the holder of its identity.
    pub identified: Vec<(usize, DirtyRowId)>,
}

/// The place of a step that cannot be put into JSON, and why.
pub type Unsendable = (usize, Reason);

pub struct Encoder<'a> {
    pub keys: Keys<'a>,
    pub winner: Winner,
}

struct Move<'a> {
    step: usize,
    table: &'a Table,
    /// The server's key before it.
    key: Row,
    from: Option<Row>,
    to: Option<Row>,
    is_provisional: bool,
}

impl Encoder<'_> {
    /// Reads the edits as they are now. In a circle, references are lifted first and put in last.
    pub fn changes(&self, steps: &[OrderedEdit]) -> Result<Result<Changes, Unsendable>> {
        let (mut lifts, mut mains, mut fills, mut sent) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut identified = Vec::new();
        for (step, OrderedEdit { table: name, anchor, blanks, parked }) in steps.iter().enumerate()
        {
            let Some(table) = self.keys.tables.get(name) else { continue };
            let edit = DirtyRows::of(self.keys.db, table).edit(*anchor)?;
            if !edit.is_due(table) {
                continue;
            }
            let blanked = |row: &Option<Row>| {
                let mut row = row.clone()?;
                blanks.iter().for_each(|place| row[*place] = Value::Null);
                Some(row)
            };
            let (mut from, to) = (blanked(&edit.base), blanked(&edit.local));
            if let Some(from) = &mut from {
                parked.iter().for_each(|(place, value)| from[*place] = value.clone());
            }
            if edit.base.is_none() || !table.has_versions() || self.winner == Winner::Local {
                identified.push((step, edit.place.unwrap_or(edit.anchor)));
            }
            let moving = |key: &Row, from: &Option<Row>, to: &Option<Row>| Move {
                step,
                table,
                key: key.clone(),
                from: from.clone(),
                to: to.clone(),
                is_provisional: edit.is_provisional,
            };
            lifts.extend((from != edit.base).then(|| moving(&edit.key, &edit.base, &from)));
            let mut row = to.clone();
            if let Some(local) = edit.local.as_ref().filter(|_| steps.len() > 1 && to != edit.local)
            {
                row = Some(local.clone());
                fills.push(moving(&table.key_of(&self.keys.translated(table, local)?), &to, &row));
            }
            let Edit { anchor, is_provisional, .. } = edit;
            sent.push(Sent {
                table: name.clone(),
                anchor,
                row,
                is_provisional,
                change: mains.len(),
                is_marker: false,
            });
            mains.push(moving(&edit.key, &from, &to));
        }
        sent.iter_mut().for_each(|sent| sent.change += lifts.len());
        let mut changes = Changes { sent, identified, ..Changes::default() };
        for next in lifts.iter().chain(&mains).chain(&fills) {
            if self.must_wait(next, steps)? {
                return Ok(Ok(Changes::default()));
            }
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
    fn change(
        &self,
        Move { table, key, from, to, is_provisional, .. }: &Move<'_>,
    ) -> Result<ChangeRequest> {
        let version = from.as_ref().filter(|_| table.has_versions());
        let version = version.map(|from| Form::Text.encode(&table.version_of(from))).transpose()?;
        let mut prior = self.fields(table, table.key.iter().copied().zip(key))?;
        prior.extend(version.clone().map(|version| (VERSION.into(), version)));
        let (kind, places) = match (from, to) {
            (Some(from), Some(to)) => (RequestKind::Update, table.edited(from, to)),
            (None, Some(to)) => {
                let is_sent = |place: &usize| match table.key.contains(place) {
                    true => !is_provisional,
                    false => !table.columns[*place].is_left_out(&to[*place]),
                };
                (RequestKind::Insert, (0..to.len()).filter(is_sent).collect())
            }
            (_, None) => (RequestKind::Delete, Vec::new()),
        };
        // A backfill can change values and keep the version.
        let known = from.as_ref().map(|from| self.keys.translated(table, from)).transpose()?;
        let compared = from.iter().zip(&known).flat_map(|(from, known)| {
            table.compared(from, to.as_ref()).into_iter().map(|place| (place, &known[place]))
        });
        let is_needed = |json: &RawValue| {
            json.get().len() <= MAX_PRIOR_BYTES || (!table.has_versions() && to.is_some())
        };
        for (name, json) in
            self.fields(table, compared)?.into_iter().filter(|(_, json)| is_needed(json))
        {
            prior.entry(name).or_insert(json);
        }
        let to = to.as_ref().map(|to| self.keys.translated(table, to)).transpose()?;
        let mut post = to
            .as_ref()
            .map(|to| self.fields(table, places.iter().map(|place| (*place, &to[*place]))))
            .transpose()?;
        post.iter_mut().for_each(|post| {
            post.extend(version.clone().map(|version| (PREVIOUS_VERSION.into(), version)))
        });
        Ok(ChangeRequest {
            kind,
            table: table.name.clone(),
            prior: from.as_ref().map(|_| prior),
            post,
            ..ChangeRequest::default()
        })
    }

    fn fields<'v>(
        &self,
        table: &Table,
        values: impl Iterator<Item = (usize, &'v Value)>,
    ) -> Result<protocol::Row> {
        let field = |(place, value): (usize, &Value)| {
            let column = &table.columns[place];
            let json = column.form.encode(value);
            Ok((
                column.name.clone(),
                json.map_err(|error| error.context(format!("column \"{}\"", column.name)))?,
            ))
        };
        values.map(field).collect()
    }

    /// Whether it refers to a new row that other steps have yet to get a key for.
    fn must_wait(&self, Move { table, to, .. }: &Move<'_>, steps: &[OrderedEdit]) -> Result<bool> {
        for (place, value) in to.iter().flatten().enumerate() {
            if let Meaning::Awaited(name, anchor) = self.keys.meaning(table, place, value)?
                && !steps.iter().any(|step| (&step.table, step.anchor) == (name, anchor))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
