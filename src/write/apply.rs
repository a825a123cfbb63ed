//! Runs a write's steps inside its transaction, and judges each.
//!
//! Every row that the write names is probed and locked before anything changes. So versions are
//! checked as they stood before the write, whatever its own triggers and cascades then do.

use super::failure::Failure;
use super::plan::{Expected, Step};
use super::statement::Statement;
use crate::catalog::{self, Column, TableOid};
use crate::postgres::{Session, Text};
use crate::protocol::{ChangeKind, Code, TxnId};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use serde_json::value::RawValue;
use std::collections::{HashMap, HashSet};
use tokio_postgres::Row;

/// Statements sent ahead of their answers.
const PIPELINE_DEPTH: usize = 128;

type Key = Vec<Text>;

struct Probed {
    key: Key,
    version: Text,
    holds: Vec<bool>,
}

/// What earlier changes of the write have established about one row.
#[derive(Default)]
struct Known {
    is_checked: bool,
    written: HashSet<String>,
    has_moved_away: bool,
}

#[derive(Default)]
struct Judge(HashMap<(TableOid, Key), Known>);

/// Returns each change's key.
pub async fn apply(
    session: &Session,
    id: TxnId,
    steps: &[Step],
) -> Result<Vec<Box<RawValue>>, Failure> {
    let probe = |index: usize| {
        (steps[index].kind != ChangeKind::Insert).then(|| Statement::probe(&steps[index]))
    };
    let probes: Vec<Option<Row>> = pipeline(session, steps.len(), probe).try_collect().await?;
    let probes: Vec<Option<Probed>> =
        probes.iter().map(|row| row.as_ref().map(probed).transpose()).collect::<Result<_, _>>()?;

    let change = |index: usize| match &steps[index] {
        step if step.kind == ChangeKind::Insert => Some(Statement::insert(step)),
        step => {
            Some(Statement::modify(step, id, probes[index].as_ref().map(|probed| &probed.version)))
        }
    };
    let mut results = std::pin::pin!(pipeline(session, steps.len(), change));
    let (mut judge, mut keys) = (Judge::default(), Vec::new());
    for (index, (step, probed)) in steps.iter().zip(&probes).enumerate() {
        let at_fault = |code: Code, why: &str| Failure::refused(Some(index), code.because(why));
        if probed.as_ref().is_some_and(|probed| !judge.is_as_expected(step, probed)) {
            return Err(at_fault(
                Code::Conflict,
                "the row has changed since this write's version of it",
            ));
        }
        let result = results.try_next().await?.flatten();
        let key = result
            .as_ref()
            .map(|row| row.try_get::<_, Option<Vec<Option<String>>>>(0))
            .transpose()?;
        let key: Option<Key> = key.flatten().map(|key| key.into_iter().map(Text).collect());
        let is_skipped = match (&result, &key, step.kind) {
            (row, _, ChangeKind::Insert) => row.is_none(),
            (Some(row), None, _) => match (row.try_get(1)?, probed) {
                (true, Some(_)) if step.target.touchable.is_some() => true,
                (false, _)
                    if step.kind == ChangeKind::Delete && judge.removed(step, probed.as_ref()) =>
                {
                    false
                }
                (true, _) => {
                    return Err(at_fault(
                        Code::Conflict,
                        "the row has changed since this write's version of it",
                    ));
                }
                (false, _) => return Err(at_fault(Code::Conflict, "no row has this key")),
            },
            _ => false,
        };
        if is_skipped {
            return Err(at_fault(Code::Constraint, "a trigger skipped this change"));
        }
        let table = &step.target.table;
        keys.push(match &key {
            Some(key) => row_json(table.key.iter().filter_map(|name| table.column(name)), key)?,
            None => step.sent_key.clone(),
        });
        judge.note(step, probed.as_ref(), key);
    }
    Ok(keys)
}

impl Judge {
    fn known(&mut self, step: &Step, key: &Key) -> &mut Known {
        self.0.entry((step.target.table.oid, key.clone())).or_default()
    }

    fn is_as_expected(&mut self, step: &Step, probed: &Probed) -> bool {
        let known = self.known(step, &probed.key);
        match &step.expected {
            _ if known.is_checked => true,
            Expected::Columns(columns) => columns
                .iter()
                .zip(&probed.holds)
                .all(|((column, _), holds)| *holds || known.written.contains(&column.name)),
            _ => {
                known.is_checked = probed.holds == [true];
                known.is_checked
            }
        }
    }

    /// Whether a row that is not there was removed by this write.
    fn removed(&mut self, step: &Step, probed: Option<&Probed>) -> bool {
        let known = self.known(step, probed.map_or(&step.key, |probed| &probed.key));
        known.is_checked && !known.has_moved_away
    }

    fn note(&mut self, step: &Step, probed: Option<&Probed>, key_now: Option<Key>) {
        let Some(key_now) = key_now else { return };
        let key_before = probed.map_or(&step.key, |probed| &probed.key);
        if probed.is_some() && *key_before == key_now {
            let written = step.values.iter().map(|(column, _)| column.name.clone());
            return self.known(step, &key_now).written.extend(written);
        }
        // The row under this key is now the write's own. Its key may have been sent in another form.
        let has_moved_away = step.kind == ChangeKind::Update && probed.is_some();
        *self.known(step, key_before) =
            Known { is_checked: true, has_moved_away, ..Known::default() };
        *self.known(step, &key_now) = Known { is_checked: true, ..Known::default() };
    }
}

/// Runs the statement for each index, if there is one, and yields its row.
fn pipeline(
    session: &Session,
    count: usize,
    statement: impl Fn(usize) -> Option<Statement>,
) -> impl Stream<Item = Result<Option<Row>, Failure>> {
    let run = move |index: usize| {
        let statement = statement(index);
        async move {
            let Some(Statement { sql, parameters }) = statement else { return Ok(None) };
            let rows = session.rows(&sql, &parameters).await;
            Ok(rows.map_err(|error| Failure::of(Some(index), error))?.pop())
        }
    };
    stream::iter(0..count).map(run).buffered(PIPELINE_DEPTH)
}

fn probed(row: &Row) -> Result<Probed, Failure> {
    let key: Vec<Option<String>> = row.try_get(0)?;
    Ok(Probed {
        key: key.into_iter().map(Text).collect(),
        version: Text(row.try_get(1)?),
        holds: row.try_get(2)?,
    })
}

pub fn row_json<'a>(
    columns: impl IntoIterator<Item = &'a Column>,
    texts: &[Text],
) -> Result<Box<RawValue>, Failure> {
    let (encoder, mut json) = (catalog::row_encoder(columns), Vec::new());
    let encoded = (texts.iter().enumerate())
        .try_for_each(|(column, Text(text))| {
            encoder.push(column, text.as_deref().map(str::as_bytes), &mut json)
        })
        .and_then(|()| encoder.finish(texts.len(), &mut json));
    // Only a column that has just changed its type gives text that does not fit.
    encoded.ok().and_then(|()| serde_json::from_slice(&json).ok()).ok_or(Failure::Outdated)
}
