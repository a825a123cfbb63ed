//! Repairs after changes that the stream lacks, such as MySQL's cascades.
//!
//! The stream notes the keys of parent rows that were deleted or changed: the *causes*. `trace` finds
//! the rows that ever referred to them in the history: the *suspects*. A dump of only those rows puts
//! them right. Where that cannot be done, the table is *stale*, and is dumped whole.
//!
//! This file has what is yet to be done, which is stored with each position. It does no I/O.

pub mod keys;
pub mod pace;
pub mod trace;

use super::batch::Pairs;
use super::plan::Pair;
use super::rules::Rules;
use super::state::{REPAIRS_KEY, State};
use crate::mysql::cascade::{Cascade, Cascades, Outcome, reach};
use anyhow::Result;
use keys::{Key, KeyColumn, Selection};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashSet};

/// For one cascade or one table. They are held in memory, and in one row of the state table.
const MAX_KEYS: usize = 250_000;
/// Keeps a query with UUIDs to a few megabytes.
const KEYS_A_QUERY: usize = 25_000;

#[derive(Default, Serialize, Deserialize)]
pub struct Repairs {
    /// Those that reach a copied table.
    pub cascades: Vec<Cascade>,
    /// By places in `cascades`.
    causes: BTreeMap<usize, BTreeSet<Key>>,
    suspects: BTreeMap<String, BTreeSet<Key>>,
    pub stale: BTreeSet<String>,
    indexes: BTreeMap<String, Index>,
    /// Those that this run may dump.
    #[serde(skip)]
    tables: BTreeSet<String>,
    /// Cascades whose keys are masked in the parent, and so must not be stored.
    #[serde(skip)]
    secret: BTreeSet<usize>,
    /// Cascades whose tables are all stale already.
    #[serde(skip)]
    given_up: BTreeSet<usize>,
    /// The stream is on its way to a whole dump of this table, which has all that it notes.
    #[serde(skip)]
    dumping: Option<String>,
}

/// Since a whole dump, the history has each of the table's rows with its true values in these columns.
#[derive(Serialize, Deserialize)]
struct Index {
    key: Vec<String>,
    columns: Vec<String>,
}

impl Repairs {
    /// As they were stored, and brought in line with today's tables and foreign keys.
    pub fn read(
        state: &State,
        today: Cascades,
        pairs: &Pairs,
        rules: &Rules,
        spared: &HashSet<String>,
    ) -> Result<Repairs> {
        let mut repairs: Repairs = state.json(REPAIRS_KEY)?.unwrap_or_default();
        repairs.tables = pairs
            .keys()
            .filter(|table| state.is_dumped(table) || !spared.contains(*table))
            .cloned()
            .collect();
        repairs.indexes.retain(|table, Index { key, columns }| {
            let Some(pair) = pairs.get(table) else { return false };
            columns.retain(|name| KeyColumn::of(pair, rules, name).is_some());
            state.is_dumped(table)
                && pair.key == *key
                && key.iter().all(|name| columns.contains(name))
        });
        let lost = repairs.suspects.extract_if(.., |table, keys| {
            !repairs.indexes.contains_key(table)
                || Selection::of(
                    &pairs[table],
                    rules,
                    &pairs[table].key,
                    keys.iter().cloned().collect(),
                )
                .is_none()
        });
        repairs.stale.extend(lost.map(|(table, _)| table));

        repairs.replace_cascades(today.all, today.are_logged);
        for (place, Cascade { parent, parent_columns, .. }) in repairs.cascades.iter().enumerate() {
            if parent_columns.iter().any(|name| rules.treatment(parent, name, None, None).is_masked)
            {
                repairs.secret.insert(place);
            }
        }
        repairs
            .stale
            .retain(|table| repairs.tables.contains(table) && !pairs[table].columns.is_empty());
        Ok(repairs)
    }

    /// Nothing tells when a foreign key came, went or changed, nor what it did meanwhile.
    fn replace_cascades(&mut self, new: Vec<Cascade>, are_logged: bool) {
        let mut causes = BTreeMap::new();
        for place in 0..self.cascades.len() {
            let keys = self.causes.remove(&place);
            match new.iter().position(|cascade| *cascade == self.cascades[place]) {
                Some(moved) => causes.extend(keys.map(|keys| (moved, keys))),
                None if are_logged && keys.is_none() => {}
                None => self.give_up(place),
            }
        }
        let old = std::mem::replace(&mut self.cascades, new);
        (self.causes, self.given_up) = (causes, BTreeSet::new());
        for place in 0..self.cascades.len() {
            if !are_logged && !old.contains(&self.cascades[place]) {
                self.give_up(place);
            }
        }
    }

    /// For the state table.
    pub fn entry(&self) -> Result<(String, String)> {
        Ok((REPAIRS_KEY.into(), serde_json::to_string(self)?))
    }

    pub fn has_keys(&self) -> bool {
        !self.causes.is_empty() || !self.suspects.is_empty()
    }

    /// The cascade has run for a parent row, whose key is `None` if it cannot be sought.
    pub fn note(&mut self, cascade: usize, key: Option<Key>) {
        if self.given_up.contains(&cascade) {
            return;
        }
        match key {
            Some(key)
                if self
                    .causes
                    .get(&cascade)
                    .map_or_else(|| self.can_trace(cascade), |keys| keys.len() < MAX_KEYS) =>
            {
                self.causes.entry(cascade).or_default().insert(key);
            }
            _ => self.give_up(cascade),
        }
    }

    fn can_trace(&self, place: usize) -> bool {
        let cascade = &self.cascades[place];
        let Some(Index { key, columns }) = self.indexes.get(&cascade.child) else { return false };
        // The history then lacks the rows' new keys, or the values that a later cause is sought by.
        let hides_rows = cascade.outcome == Outcome::Updated
            && (cascade.changes_any(key)
                || self.cascades.iter().any(|next| next.parent == cascade.child));
        let next = self.cascades.iter().filter(|next| cascade.leads_to(next));
        let mut needed = cascade.columns.iter().chain(next.flat_map(|next| &next.parent_columns));
        !hides_rows && !self.secret.contains(&place) && needed.all(|name| columns.contains(name))
    }

    fn give_up(&mut self, cascade: usize) {
        let tables =
            Vec::from_iter(reach(&self.cascades, [&self.cascades[cascade]]).into_iter().cloned());
        tables.iter().for_each(|table| self.note_table(table));
        self.causes.remove(&cascade);
        self.given_up.insert(cascade);
    }

    /// Any of its rows may have changed.
    pub fn note_table(&mut self, table: &str) {
        if self.tables.contains(table) && self.dumping.as_deref() != Some(table) {
            self.forget(table);
            self.stale.insert(table.into());
        }
    }

    /// And so may those that refer to them.
    pub fn note_family(&mut self, table: &str) {
        self.note_table(table);
        for place in 0..self.cascades.len() {
            if self.cascades[place].parent == table {
                self.give_up(place);
            }
        }
    }

    fn forget(&mut self, table: &str) {
        self.indexes.remove(table);
        self.suspects.remove(table);
    }

    /// More for a parent than for its children.
    pub fn descendants(&self, table: &str) -> usize {
        reach(&self.cascades, self.cascades.iter().filter(|cascade| cascade.parent == table)).len()
    }

    /// Call once it is stored that the table needs a whole dump.
    pub fn begin_dump(&mut self, table: &str) {
        self.forget(table);
        self.stale.remove(table);
        self.given_up.clear();
        self.dumping = Some(table.into());
    }

    /// Call once no cause is left from before the dump's position.
    pub fn end_dump(&mut self, pair: &Pair, rules: &Rules) {
        self.given_up.clear();
        self.dumping = None;
        let (table, key) = (pair.target.name.clone(), pair.key.clone());
        let is_child = self.cascades.iter().any(|cascade| cascade.child == table);
        if is_child && !key.is_empty() && KeyColumn::all(pair, rules, &key).is_some() {
            let columns =
                pair.columns.iter().filter_map(|column| KeyColumn::of(pair, rules, &column.name));
            self.indexes
                .insert(table, Index { key, columns: columns.map(|column| column.name).collect() });
        }
    }

    /// A table, and as many of its suspects as one dump takes.
    pub fn next_suspects(&self, pairs: &Pairs, rules: &Rules) -> Option<(String, Selection)> {
        let (table, keys) = self.suspects.first_key_value()?;
        let keys = keys.iter().take(KEYS_A_QUERY).cloned().collect();
        Some((table.clone(), Selection::of(&pairs[table], rules, &pairs[table].key, keys)?))
    }

    pub fn clear_suspects(&mut self, table: &str, repaired: &Selection) {
        if let Some(keys) = self.suspects.get_mut(table) {
            for key in &repaired.keys {
                keys.remove(key);
            }
        }
        self.suspects.retain(|_, keys| !keys.is_empty());
    }
}
