//! What is copied in which order: the changes since the position, the history of new tables, dumps, and
//! then each change as it comes, with repairs in between. Every step can be repeated.

use super::batch::Pairs;
use super::copier::Copier;
use super::destination::{self, Target};
use super::lease::Lease;
use super::metrics::Metrics;
use super::model::{Gap, Table};
use super::options::{Options, Orders};
use super::plan::Pair;
use super::repair::Repairs;
use super::repair::pace::Pace;
use super::rules::Rules;
use super::settings::Settings;
use super::source::{Position, Source};
use super::state::{self, SETTINGS_KEY, State};
use super::writer::Outdated;
use crate::progress::Progress;
use crate::retry::{Retries, interrupted};
use anyhow::{Context, Result, anyhow, ensure};
use std::cmp::Reverse;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

pub struct Scheduler<'a, S: Source> {
    copier: Copier<'a, S>,
    orders: Orders,
    /// Tables that `--start-from` has spared their dump.
    spared: HashSet<String>,
    warned: HashSet<String>,
}

impl<'a, S: Source> Scheduler<'a, S> {
    pub fn new(
        source: S,
        options: &'a Options,
        rules: Rules,
        lease: Arc<Lease>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (pairs, listing, known, progress) =
            (Pairs::new(), Vec::new(), None, Progress::default());
        let copier = Copier {
            source,
            options,
            rules: Rc::new(rules),
            lease,
            metrics,
            pairs,
            listing,
            known,
            progress,
            repairs: Repairs::default(),
            pace: Pace::default(),
        };
        Scheduler {
            copier,
            orders: options.orders.clone(),
            spared: HashSet::new(),
            warned: HashSet::new(),
        }
    }

    pub async fn run(&mut self) -> Result<()> {
        let mut retries = Retries::new(!self.copier.options.once);
        loop {
            let error = match self.attempt().await {
                Ok(()) => return Ok(()),
                Err(error) if error.is::<Gap>() => {
                    self.meet_gap(error).await.unwrap_or_else(|error| error)
                }
                Err(error) => error,
            };
            self.copier.progress = Progress::default();
            if !error.is::<Outdated>() {
                retries.after(error).await?;
                self.copier.metrics.retries.inc();
            }
        }
    }

    /// All tables count as new, and so get their history and a dump.
    async fn meet_gap(&mut self, gap: anyhow::Error) -> Result<anyhow::Error> {
        let lease = &self.copier.lease;
        if !self.orders.accept_gap {
            return Ok(anyhow!(
                "changes are missing that were never copied: {gap:#}. To go on without them, and dump the tables again, run once with --accept-gap"
            ));
        }
        let mut state = State::read(&lease.server).await?;
        if state.covered.is_empty() {
            return Ok(interrupted(gap));
        }
        eprintln!("warning: going on without the changes that are missing: {gap:#}");
        self.spared.clear();
        state.covered.clear();
        state.save(lease, Vec::new()).await?;
        Ok(Outdated.into())
    }

    async fn attempt(&mut self) -> Result<()> {
        let (mut state, mut position) = self.prepare().await?;
        let all = Vec::from_iter(self.copier.pairs.keys().cloned());
        let is_in_source = |name: &&String| !self.copier.pairs[*name].columns.is_empty();
        let present = Vec::from_iter(all.iter().filter(is_in_source).cloned());
        let lacking =
            present.iter().filter(|name| state.is_rewinding || !state.covered.contains_key(*name));
        let lacking = Vec::from_iter(lacking.cloned());
        if !lacking.is_empty() {
            position = self.add_histories(&lacking, &mut state, position).await?;
        }
        // Before any dump, so that one which keeps failing does not hold up the changes.
        let now = self.copier.source.now().await?;
        position = self.copier.advance(&all, &position, Some(&now)).await?;
        position = self.repair_rows(&all, position).await?;
        position = self.dump_tables(present, &all, &mut state, position).await?;
        self.orders.accept_gap = false;
        if self.copier.options.once {
            return Ok(());
        }
        if self.warned.insert(all.join(", ")) {
            eprintln!("following {}", all.join(", "));
        }
        loop {
            position = self.copier.advance(&all, &position, None).await?;
            position = self.repair_rows(&all, position).await?;
            // A whole dump goes by the table as it is now.
            let Copier { repairs, pace, .. } = &self.copier;
            ensure!(!repairs.stale.iter().any(|table| pace.allows_dump(table)), Outdated);
        }
    }

    async fn repair_rows(&mut self, all: &[String], position: S::Position) -> Result<S::Position> {
        let copier = &mut self.copier;
        if !copier.repairs.has_keys() || !(copier.options.once || copier.pace.allows_keys()) {
            return Ok(position);
        }
        let began = Instant::now();
        let outcome = copier.repair_rows(all, position).await;
        // Also after a failure, since an attempt to lock a table holds up its writers.
        copier.pace.rest_keys(began);
        outcome
    }

    /// Those that were never dumped, are to be dumped again, or are stale.
    async fn dump_tables(
        &mut self,
        mut tables: Vec<String>,
        all: &[String],
        state: &mut State,
        mut position: S::Position,
    ) -> Result<S::Position> {
        let (copier, began, mut repaired) = (&mut self.copier, Instant::now(), Vec::new());
        tables.retain(|name| state.is_dumped(name) || !self.spared.contains(name));
        // A cascade through a table that awaits its dump makes those below it stale again.
        tables.sort_by_cached_key(|name| Reverse(copier.repairs.descendants(name)));
        for name in &tables {
            if state.is_dumped(name) {
                if !copier.repairs.stale.contains(name)
                    || !(copier.options.once || copier.pace.allows_dump(name))
                {
                    continue;
                }
                if self.warned.insert(format!("repairing {name}")) {
                    eprintln!(
                        "dumping table \"{name}\" again, since it may have changed without a record in the binlog"
                    );
                }
                self.spared.remove(name);
                state.set_dumped(name, false);
                state.save(&copier.lease, Vec::new()).await?;
                repaired.push(name.clone());
            }
            let dumped = copier.dump(name, all, &position).await;
            position = dumped.with_context(|| format!("cannot dump table \"{name}\""))?;
            state.set_dumped(name, true);
            state.save(&copier.lease, vec![copier.repairs.entry()?]).await?;
        }
        copier.pace.rest_dumps(repaired, began);
        Ok(position)
    }

    /// Up to now, after the other tables have got there.
    async fn add_histories(
        &mut self,
        tables: &[String],
        state: &mut State,
        from: S::Position,
    ) -> Result<S::Position> {
        let (copier, covered) = (&mut self.copier, Vec::from_iter(state.covered.keys().cloned()));
        let mut position = copier.source.now().await?;
        if !covered.is_empty() {
            position = copier.advance(&covered, &from, Some(&position)).await?;
        }
        for tables in tables.chunks(if S::HAS_A_START_PER_TABLE { 1 } else { usize::MAX }) {
            let before = copier.metrics.changes();
            // A hole may hide a row's end, and what is added may sort after a dump's row.
            if !copier.add_history(tables, &mut position).await?
                || copier.metrics.changes() > before
            {
                tables.iter().for_each(|name| state.set_dumped(name, false));
            }
        }
        state.covered = copier
            .pairs
            .iter()
            .map(|(name, pair)| (name.clone(), pair.target.id.clone()))
            .collect();
        state.is_rewinding = false;
        state.save(&copier.lease, position.entries()?).await?;
        Ok(position)
    }

    /// Checks all that it can before it takes over from a connector that may be running.
    async fn prepare(&mut self) -> Result<(State, S::Position)> {
        let (tables, lease) = (self.copier.source.tables().await?, self.copier.lease.clone());
        let (server, now) = (&lease.server, self.copier.source.now().await?);
        server.check_version().await?;
        let (state, settings) = (
            State::read(server).await?,
            Settings::new(self.copier.source.name(), &self.copier.rules.masks),
        );
        self.copier.listing = destination::listing(server).await?;
        let is_wanted = |name: &str| {
            tables.iter().any(|table| table.name == name) || state.covered.contains_key(name)
        };
        let (targets, has_others) =
            destination::targets(server, &self.copier.listing, is_wanted).await?;
        self.check(&tables, &targets)?;
        if let Some(earlier) = state.json(SETTINGS_KEY)? {
            settings.require_source_of(&earlier).context("cannot use ClickHouse's database")?;
            if !self.orders.accept_masks {
                settings.require_masks_of(&earlier)?;
            }
        }
        let start = self.start(&targets, &now).await.context("cannot use --start-from")?;
        let cascades = self.copier.source.cascades().await?;
        let cascades = cascades.reaching(|name| targets.iter().any(|target| target.name == *name));
        cascades.require_visible()?;

        state::create(server).await?;
        lease.take().await?;
        let mut state = State::read(server).await?;
        let stored = if start.is_none() { self.copier.source.stored(&state).await? } else { None };
        state.adopt(server, &targets).await?;
        if start.is_some() {
            state.covered =
                targets.iter().map(|target| (target.name.clone(), target.id.clone())).collect();
            self.spared = state.covered.keys().cloned().collect();
        } else if stored.is_none() {
            state.covered.clear();
        }
        let is_named = |name: &String| {
            self.orders
                .force_dump
                .as_ref()
                .is_some_and(|names| names.is_empty() || names.contains(name))
        };
        // A rewind that was cut off may have added rows.
        let was_rewinding = state.is_rewinding;
        for Target { name, .. } in
            targets.iter().filter(|target| was_rewinding || is_named(&target.name))
        {
            state.set_dumped(name, false);
            self.spared.remove(name);
        }
        state.is_rewinding |= self.orders.rewind;
        let position = start.or(stored).unwrap_or(now);
        let settings = (SETTINGS_KEY.into(), serde_json::to_string(&settings)?);
        self.copier.known =
            has_others.then(|| tables.iter().map(|table| table.name.clone()).collect());
        let pairs = paired(tables, targets, &state);
        let repairs = Repairs::read(&state, cascades, &pairs, &self.copier.rules, &self.spared)?;
        state
            .save(&lease, [position.entries()?, vec![settings, repairs.entry()?]].concat())
            .await?;
        self.orders = Orders { accept_gap: self.orders.accept_gap, ..Orders::default() };
        (self.copier.pairs, self.copier.repairs) = (pairs, repairs);
        Ok((state, position))
    }

    async fn start(
        &mut self,
        targets: &[Target],
        now: &S::Position,
    ) -> Result<Option<S::Position>> {
        let start = match self.orders.start_from.as_deref().map(str::trim) {
            None => return Ok(None),
            Some("now") => now.clone(),
            Some(text) => self.copier.source.position(text).await?,
        };
        let probed = self
            .copier
            .probe(&Vec::from_iter(targets.iter().map(|target| target.name.clone())), &start)
            .await;
        // It is no gap to accept, and the stored position stays.
        probed
            .map(|()| Some(start))
            .map_err(|error| if error.is::<Gap>() { anyhow!("{error:#}") } else { error })
    }

    fn check(&mut self, tables: &[Table], targets: &[Target]) -> Result<()> {
        let (rules, database) = (&self.copier.rules, &self.copier.lease.server.database);
        rules.check_patterns(tables, &self.copier.listing)?;
        ensure!(
            !targets.is_empty(),
            "ClickHouse's database \"{database}\" is missing, or has no table with the name of one that the source lets this user read; --print-schema suggests some"
        );
        for name in self.orders.force_dump.iter().flatten() {
            ensure!(
                targets.iter().any(|target| target.name == *name),
                "--force-dump names \"{name}\", which is not a table on both sides"
            );
        }
        for target in targets {
            let warnings = match tables.iter().find(|table| table.name == target.name) {
                Some(table) => rules.check_columns(table, target)?,
                None => vec![format!("the source no longer has table \"{}\"", target.name)],
            };
            for warning in
                warnings.into_iter().filter(|warning| self.warned.insert(warning.clone()))
            {
                eprintln!("warning: {warning}");
            }
        }
        Ok(())
    }
}

fn paired(mut tables: Vec<Table>, targets: Vec<Target>, state: &State) -> Pairs {
    let pair = |target: Target| {
        let table = tables.extract_if(.., |table| table.name == target.name).next();
        let (columns, mut key) = table.map(|table| (table.columns, table.key)).unwrap_or_default();
        if !key.iter().all(|name| target.columns.iter().any(|column| column.name == *name)) {
            key.clear();
        }
        let inherited = state.inherited.get(&target.name).cloned().unwrap_or_default();
        (target.name.clone(), Rc::new(Pair { target, columns, key, inherited }))
    };
    targets.into_iter().map(pair).collect()
}
