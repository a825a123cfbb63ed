//! The syncs of one connection. It has two sockets, and reads the stream only while no write awaits
//! its answer, so a write's changes never come before it is known to be ours.

use super::apply::Applier;
use super::dirty_rows::DirtyRows;
use super::file::{self, Applying, File};
use super::keys::Keys;
use super::options::{Settings, Winner};
use super::selection::{Fit, Selection};
use super::stream::Stream;
use super::tally::Tally;
use crate::link::subject;
use anyhow::{Result, bail};
use pgwake_client::{Connection, Login};
use pgwake_protocol::Code;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// New tables, grants to write and foreign keys cause no `RESET`.
const DESCRIBE_INTERVAL: Duration = Duration::from_secs(30);
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Syncer<'a> {
    pub file: &'a mut File,
    pub tally: &'a mut Tally,
    pub winner: Winner,
    pub login: Login,
    pub writer: Connection,
    pub stream: Option<Stream>,
    pub selection: Selection,
    /// An earlier connection left writes without an answer.
    pub is_resending: bool,
    settings: &'a Settings,
}

impl<'a> Syncer<'a> {
    pub async fn open(
        file: &'a mut File,
        settings: &'a Settings,
        login: Login,
        tally: &'a mut Tally,
    ) -> Result<Syncer<'a>> {
        file.check_schema()?;
        file.require_owner(subject(&login)?)?;
        let (writer, selection) = (Connection::open(&login).await?, Selection::default());
        let mut syncer = Syncer {
            file,
            tally,
            winner: settings.winner,
            login,
            writer,
            stream: None,
            selection,
            is_resending: false,
            settings,
        };
        syncer.finish_earlier_writes().await?;
        syncer.describe().await?;
        Ok(syncer)
    }

    /// Returns how many edits were made meanwhile, or are in tables that this sync leaves out.
    pub async fn sync(&mut self) -> Result<usize> {
        self.mark_undone_edits().await?;
        let fit = self.selection.fit(&mut self.writer, &self.file.tables).await?;
        if self.stream.is_none() {
            // The server sees no cause to load a table that only the file must keep in another form.
            for table in self.selection.differing(&self.file.tables) {
                let sql = "UPDATE pgwake_tables SET handle = NULL WHERE name = ?";
                self.file.db.execute(sql, [&table.name.0])?;
            }
        }
        // Edits must fit the columns that the server has now.
        if fit == Fit::Migrated {
            self.catch_up().await?;
        }
        self.push(fit == Fit::Same).await?;
        self.catch_up().await?;
        let (db, tables) = (&self.file.db, &self.file.tables);
        let (applying, mut unsent) = (Applying::begin(db)?, 0);
        let is_renumbered = Keys { db, tables }.renumber()?;
        for table in tables.values() {
            let dirty_rows = DirtyRows::of(db, table);
            if is_renumbered && self.selection.subsets.contains_key(&table.name) {
                dirty_rows.release()?;
            }
            unsent += dirty_rows.count_due()?;
        }
        applying.commit()?;
        self.file.use_a_write_ahead_log();
        Ok(unsent)
    }

    pub async fn follow(&mut self, report: impl Fn(&mut Tally)) -> Result<Infallible> {
        let (mut polls, mut seen) = (tokio::time::interval(POLL_INTERVAL), None);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut described, mut reported) = (Instant::now(), Instant::now());
        loop {
            tokio::select! {
                biased;
                _ = polls.tick() => {}
                frame = self.stream()?.frame() => {
                    self.receive_all(&frame?)?;
                    continue;
                }
            }
            if described.elapsed() > DESCRIBE_INTERVAL {
                self.file.check_schema()?;
                self.describe().await?;
                described = Instant::now();
            }
            let version = Some(self.file.version("data_version")?);
            if (std::mem::replace(&mut seen, version) != version && self.has_dirty_rows()?)
                || self.stream.is_none()
            {
                self.sync().await?;
            }
            if reported.elapsed() > REPORT_INTERVAL {
                report(self.tally);
                reported = Instant::now();
            }
        }
    }

    fn has_dirty_rows(&self) -> Result<bool> {
        let mut selected = self
            .file
            .tables
            .values()
            .filter(|table| self.selection.subsets.contains_key(&table.name));
        selected.try_fold(false, |any, table| {
            Ok(any || !DirtyRows::of(&self.file.db, table).is_empty()?)
        })
    }

    async fn describe(&mut self) -> Result<()> {
        let selection =
            Selection::ask(&mut self.writer, self.settings, self.file.tables.keys()).await?;
        for (flag, name) in &self.settings.narrowed {
            if let Some(refusal) = selection.refused.get(name)
                && !self.file.tables.contains_key(name)
            {
                let form = if refusal.code == Code::Forbidden {
                    format!("{flag} takes TABLE=…, and ")
                } else {
                    String::new()
                };
                bail!("{form}table \"{name}\" cannot be synced: {refusal}");
            }
        }
        let is_loaded = selection.subsets.keys().all(|name| self.file.tables.contains_key(name));
        if !is_loaded || !selection.subsets.keys().eq(self.selection.subsets.keys()) {
            self.stream = None;
        }
        let earlier = std::mem::replace(&mut self.selection, selection);
        for (name, refusal) in
            self.selection.refused.iter().filter(|(name, _)| !earlier.refused.contains_key(name))
        {
            let is_left = refusal.code == Code::Forbidden && self.file.tables.contains_key(name);
            let advice = if is_left { "; if that is for good, drop it from the file" } else { "" };
            eprintln!("warning: table \"{name}\" is not synced: {refusal}{advice}");
        }
        let applying = Applying::begin(&self.file.db)?;
        let mut tables = self.file.tables.clone();
        for (known, (_, now)) in tables
            .iter_mut()
            .filter_map(|(name, table)| Some((table, self.selection.subsets.get(name)?)))
        {
            if (known.writable, &known.foreign_keys) != (now.writable, &now.foreign_keys) {
                (known.writable, known.foreign_keys) = (now.writable, now.foreign_keys.clone());
                file::describe(&self.file.db, known)?;
            }
        }
        applying.commit()?;
        self.file.tables = tables;
        self.drop_forbidden_rows()
    }

    /// Edits stay, and are sent if the user gets the table back.
    pub fn drop_forbidden_rows(&self) -> Result<()> {
        let (db, applying) = (&self.file.db, Applying::begin(&self.file.db)?);
        let forbidden =
            self.selection.refused.iter().filter(|(_, refusal)| refusal.code == Code::Forbidden);
        for table in forbidden.filter_map(|(name, _)| self.file.tables.get(name)) {
            Applier::new(db, table)?.remove_all_but(None)?;
            DirtyRows::of(db, table).release()?;
            db.execute(
                "UPDATE pgwake_tables SET parked_at = NULL WHERE name = ?",
                [&table.name.0],
            )?;
            file::forget_handle(db, &table.name)?;
        }
        applying.commit()
    }
}
