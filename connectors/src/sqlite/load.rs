//! Saves what the stream has completed, in one transaction with the position.

use super::apply::Applier;
use super::file::{self, Applying, Tables};
use super::guard::Guard;
use super::reshape;
use super::selection::Selection;
use super::stream::Load;
use super::syncer::Syncer;
use super::table::Table;
use super::tally::Tally;
use crate::fields::{Change, Message, Snapshot, Txn};
use crate::progress::Progress;
use crate::spool::Spool;
use anyhow::{Context, Result, ensure};
use pgwake_protocol::{Lsn, Ready, ResetReason, SubsetId, TableName};
use rusqlite::{Connection, OptionalExtension};
use std::collections::hash_map::{Entry, HashMap};

impl Syncer<'_> {
    pub fn save(
        &mut self,
        position: Option<Lsn>,
        ready: Option<(&Ready, &mut Progress)>,
    ) -> Result<()> {
        let (db, Some(stream)) = (&self.file.db, &mut self.stream) else { return Ok(()) };
        if position.is_none() && stream.transactions.is_none() {
            return Ok(());
        }
        let (applying, mut tally, mut tables) = (Applying::begin(db)?, Tally::default(), None);
        if let Some(spool) = stream.transactions.take() {
            tally.received += apply_transactions(db, &self.file.tables, spool)?;
        }
        for (name, load) in &stream.loads {
            file::forget_handle(db, name)?;
            if load.reset.as_ref().is_some_and(|reset| reset.reason == ResetReason::History) {
                db.execute("UPDATE pgwake_state SET last_lsn = NULL, last_time = NULL", [])?;
            }
        }
        if let Some((ready, progress)) = ready {
            let is_named = |name: &TableName, _: &mut Load| {
                ready.handles.contains_key(&SubsetId(name.0.clone()))
            };
            for (name, load) in stream.loads.extract_if(.., is_named) {
                let tables = tables.get_or_insert_with(|| self.file.tables.clone());
                let saving = Saving {
                    db,
                    guard: &self.file.guard,
                    tables,
                    selection: &self.selection,
                    tally: &mut tally,
                    progress,
                };
                saving
                    .load(&name, load)
                    .with_context(|| format!("cannot load table \"{name}\""))?;
            }
            let mut statement = db.prepare_cached(
                "UPDATE pgwake_tables SET handle = ?, parked_at = NULL WHERE name = ?",
            )?;
            ready
                .handles
                .iter()
                .try_for_each(|(name, handle)| statement.execute((&handle.0, &name.0)).map(drop))?;
        }
        if let Some(lsn) = position {
            let sql = "UPDATE pgwake_state SET lsn = ?, synced_at = unixepoch()";
            db.execute(sql, [lsn.0.cast_signed()])?;
        }
        applying.commit()?;
        self.file.tables = tables.unwrap_or_else(|| std::mem::take(&mut self.file.tables));
        self.tally.add(tally);
        Ok(())
    }
}

/// Returns how many changes came from others.
fn apply_transactions(db: &Connection, tables: &Tables, spool: Spool) -> Result<usize> {
    let (mut appliers, mut count) = (HashMap::new(), 0);
    let mut accepted = db.prepare_cached("SELECT rowid FROM pgwake_accepted WHERE id = ?")?;
    let mut advance =
        db.prepare_cached("UPDATE pgwake_state SET lsn = ?1, last_lsn = ?1, last_time = ?2")?;
    for frame in spool.frames()? {
        let frame = String::from_utf8(frame?)?;
        let Txn { id, lsn, time, changes, .. } =
            serde_json::from_str::<Message<_>>(&frame)?.payload;
        let own = accepted.query_row([id], |row| row.get(0)).optional()?;
        count += if own.is_some() { 0 } else { changes.len() };
        for Change { kind, table, prior, post, .. } in changes {
            let applier = match appliers.entry(table) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let table = tables
                        .get(new.key())
                        .context("the server sent a change to a table that is not loaded")?;
                    new.insert(Applier::new(db, table)?)
                }
            };
            applier.change(kind, prior.as_ref(), post.as_ref(), own)?;
        }
        advance.execute((lsn.0.cast_signed(), time))?;
    }
    Ok(count)
}

struct Saving<'a> {
    db: &'a Connection,
    tables: &'a mut Tables,
    guard: &'a Guard,
    selection: &'a Selection,
    tally: &'a mut Tally,
    progress: &'a mut Progress,
}

impl Saving<'_> {
    fn load(mut self, name: &TableName, Load { reset, frames, rows }: Load) -> Result<()> {
        let (db, known) = (self.db, self.tables.get(name).cloned());
        self.tally.received += rows;
        let Some(reset) = reset else {
            return self.fill(
                known.as_ref().context("the server amends it before loading it")?,
                frames,
                rows,
                false,
            );
        };
        let table = Table::described_by(&reset)?;
        let (definition, existing) = (
            table.definition(|key| self.selection.has_target_of(key)),
            file::definition_of(db, name)?,
        );
        ensure!(
            known.is_some() || existing.is_none(),
            "the file has something else of that name; rename that, or leave the table out"
        );
        self.tables.insert(name.clone(), table.clone());
        self.guard.cover(name);
        if existing.as_ref() == Some(&definition) {
            self.fill(&table, frames, rows, true)?;
        } else {
            let former = known.map(|known| reshape::drop_table(db, &known)).transpose()?;
            reshape::create_table(db, &table, &definition, former.as_ref())?;
            self.fill(&table, frames, rows, false)?;
            self.tally.conflicts +=
                former.map_or(Ok(0), |former| former.restore_edits(db, &table))?;
        }
        file::describe(db, &table)
    }

    fn fill(&mut self, table: &Table, frames: Spool, total: usize, replaces: bool) -> Result<()> {
        let (mut applier, mut done) = (Applier::new(self.db, table)?, 0);
        if replaces {
            applier.begin_reload()?;
        }
        for frame in frames.frames()? {
            let frame = String::from_utf8(frame?)?;
            let Snapshot { gone, rows } = serde_json::from_str::<Message<_>>(&frame)?.payload;
            gone.iter().try_for_each(|key| applier.remove(key))?;
            rows.iter().try_for_each(|row| applier.put(row))?;
            done += rows.len();
            self.progress
                .show(format_args!("loading {}: {done} of {total} rows written", table.name));
        }
        applier.finish()
    }
}
