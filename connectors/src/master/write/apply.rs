//! Runs a write's changes in its open transaction.

use super::plan::Step;
use crate::master::cascade::{self, Search};
use crate::master::catalog::Catalog;
use crate::master::entry::Change;
use crate::master::ledger;
use crate::master::overlay::Overlay;
use crate::master::table::{Row, Table, bytes_of};
use crate::mysql::cascade::Cascade;
use crate::mysql::connection::{Connection, Refusal, quoted};
use crate::retry::retry_after;
use anyhow::{Result, bail, ensure};
use pgwake_protocol::{Code, RequestKind, TxnId};
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeMap;

/// Of the rows that a write names, which it holds for its checks.
const MAX_NAMED_BYTES: usize = 64 << 20;

pub struct Applier<'a> {
    pub connection: &'a mut Connection,
    pub catalog: &'a Catalog,
    pub id: TxnId,
    pub spent_on_cascades: usize,
    /// The place of the change that is under way.
    pub place: usize,
}

/// Those of its columns, as a JSON object.
pub fn object(
    table: &Table,
    row: &Row,
    places: impl IntoIterator<Item = usize>,
) -> Result<Box<RawValue>> {
    let field = |place: usize| {
        Ok((&table.columns[place].name, serde_json::from_str::<&RawValue>(&row[place])?))
    };
    Ok(to_raw_value(&places.into_iter().map(field).collect::<Result<BTreeMap<_, _>>>()?)?)
}

/// The newest version of the row that the step names. It stays locked.
pub async fn current(connection: &mut Connection, step: &Step<'_>) -> Result<Option<Row>> {
    let Some(target) = &step.target else { return Ok(None) };
    let sql = step.table.select_all("", &format!("{target} LIMIT 2 FOR UPDATE"));
    let mut rows = step.table.rows(connection, &sql).await?;
    ensure!(
        rows.len() < 2,
        Code::Invalid
            .because("several rows have these values, so `onConflict` names no unique key")
    );
    Ok(rows.pop())
}

fn count(bytes: &mut usize, row: &[String]) -> Result<()> {
    *bytes += bytes_of(row);
    let message = || format!("the rows of a write have at most {MAX_NAMED_BYTES} bytes; split it");
    ensure!(*bytes <= MAX_NAMED_BYTES, Code::TooLarge.because(message()));
    Ok(())
}

impl Applier<'_> {
    /// Returns each change's key.
    pub async fn apply_all(&mut self, steps: &[Step<'_>]) -> Result<Vec<Box<RawValue>>> {
        // A write does not conflict with its own changes, triggers and cascades.
        let (mut originals, mut bytes) = (vec![None], 0);
        for (place, step) in steps.iter().enumerate().skip(1) {
            self.place = place;
            let is_checked = matches!(step.kind, RequestKind::Update | RequestKind::Delete);
            let row = if is_checked { current(self.connection, step).await? } else { None };
            count(&mut bytes, row.as_deref().unwrap_or_default())?;
            originals.push(row);
        }
        let (mut keys, mut bytes) = (Vec::new(), 0);
        for (place, (step, original)) in steps.iter().zip(originals).enumerate() {
            self.place = place;
            let row = self.apply(step, original).await?;
            count(&mut bytes, &row)?;
            keys.push(object(&step.table, &row, step.table.key.iter().copied())?);
        }
        Ok(keys)
    }

    /// Returns the row as the change leaves it, or as it was if that is deleted.
    async fn apply(&mut self, step: &Step<'_>, original: Option<Row>) -> Result<Row> {
        let row = if step.kind == RequestKind::Insert {
            None
        } else {
            current(self.connection, step).await?
        };
        if let Some(column) = step
            .mismatch(&Vec::from_iter(row.iter().chain(&original)))
            .filter(|_| row.is_some() || original.is_some())
        {
            bail!(Code::Conflict.because(format!("column \"{column}\" has changed meanwhile")));
        }
        match (step.kind, row, original) {
            (RequestKind::Insert | RequestKind::Upsert, None, _) => self.insert(step).await,
            (RequestKind::Delete, Some(row), _) => {
                self.announce(Change {
                    table: step.table.name.clone(),
                    prior: Some(row.clone()),
                    post: None,
                })
                .await?;
                self.connection
                    .run(&format!(
                        "DELETE FROM {} WHERE {}",
                        quoted(&step.table.name),
                        step.table.is_at(&row)?
                    ))
                    .await?;
                Ok(row)
            }
            (RequestKind::Delete, None, Some(removed)) => Ok(removed),
            (_, Some(row), _) => self.update(step, row).await,
            (_, None, _) => bail!(Code::Conflict.because("the row is not there")),
        }
    }

    async fn insert(&mut self, step: &Step<'_>) -> Result<Row> {
        let (table, result) = (&step.table, step.result()?);
        let names = Vec::from_iter(
            step.assignments.keys().map(|place| quoted(&table.columns[*place].name)),
        );
        let values = Vec::from_iter(step.assignments.values().map(String::as_str));
        let sql = format!(
            "DO last_insert_id(0); INSERT INTO {} ({}) VALUES ({})",
            quoted(&table.name),
            names.join(", "),
            values.join(", ")
        );
        match self.run_and_read(table, &sql, &result).await {
            Err(error) if error.downcast_ref().is_some_and(Refusal::is_duplicate_key) => {
                ensure!(
                    current(self.connection, step).await?.is_none(),
                    Code::Conflict.because("a row has this key already")
                );
                Err(error)
            }
            outcome => outcome,
        }
    }

    async fn update(&mut self, step: &Step<'_>, prior: Row) -> Result<Row> {
        let table = &step.table;
        // An upsert keeps the key of the row that it has found.
        let is_kept = |place: &usize| step.kind == RequestKind::Upsert && table.key.contains(place);
        let written = Vec::from_iter(step.assignments.iter().filter(|(place, _)| !is_kept(place)));
        if written.is_empty() {
            return Ok(prior);
        }
        let settings = Vec::from_iter(
            written
                .iter()
                .map(|(place, sql)| format!("{} = {sql}", quoted(&table.columns[**place].name))),
        );
        let old = table.is_at(&prior)?;
        let sql = format!("UPDATE {} SET {} WHERE {old}", quoted(&table.name), settings.join(", "));
        let result = if step.kind == RequestKind::Upsert { old } else { step.result()? };
        let is_referred_to = |cascade: &Cascade| {
            !cascade.is_on_delete && written.iter().any(|(place, _)| cascade.places.contains(place))
        };
        if !self.catalog.cascades.are_logged
            && self.catalog.cascades_from(&table.name).any(is_referred_to)
        {
            // The cascade copies the new key as MySQL stores it, which only a trial shows.
            let post =
                self.run_and_read(table, &format!("SAVEPOINT trial; {sql}"), &result).await?;
            self.connection.run("ROLLBACK TO trial").await?;
            self.announce(Change {
                table: table.name.clone(),
                prior: Some(prior),
                post: Some(post),
            })
            .await?;
        }
        self.run_and_read(table, &sql, &result).await
    }

    async fn run_and_read(&mut self, table: &Table, sql: &str, condition: &str) -> Result<Row> {
        let sql = format!("{sql}; {}", table.select_all("", &format!("{condition} FOR UPDATE")));
        let row = table.rows(self.connection, &sql).await?.pop();
        Ok(row.ok_or_else(|| {
            Code::Constraint.because(
                "a trigger or rounding has given the row another key, which MySQL does not tell",
            )
        })?)
    }

    /// Puts the change's cascades into the binlog. Without that, replicas still get them, or reload.
    async fn announce(&mut self, change: Change) -> Result<()> {
        let catalog = self.catalog;
        if catalog.cascades.are_logged || cascade::run_by(catalog, &change).next().is_none() {
            return Ok(());
        }
        let (overlay, spent) = (&mut Overlay::default(), &mut self.spent_on_cascades);
        match (Search { catalog, connection: self.connection, overlay, ending: "FOR SHARE", spent })
            .run(&change)
            .await
        {
            Ok(cascaded) => ledger::announce(self.connection, self.id, &cascaded).await,
            // MySQL may have ended the transaction, as it does at a deadlock.
            Err(error) if retry_after(&error).is_some() => Err(error),
            Err(error)
                if error.downcast_ref().is_some_and(|refusal: &Refusal| !refusal.is_denial()) =>
            {
                Err(error)
            }
            Err(_) => Ok(()),
        }
    }
}
