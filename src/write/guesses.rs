//! Which values in `prior` a client may only have guessed.
//!
//! A client that queues writes cannot know what defaults, triggers and types made of its earlier
//! ones. So each accepted write leaves a [`Trail`] in the ledger: for each row, the columns that
//! clients have written in an unbroken chain. A migration since then voids it.

use super::footprint::{Footprint, Footprints, Layout};
use super::plan::Plan;
use super::probed::{Columns, Guesses, Probed};
use super::step::{Expected, Key, RowChange, Step};
use crate::catalog::TableOid;
use crate::digest::short_hash;
use crate::postgres::{Session, Text};
use crate::protocol::{ChangeKind, TxnId};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

/// For all that one write reads. A trail that is cut short counts as none.
const MAX_TRAIL_BYTES: usize = 32 << 20;

/// A hash of the key.
type RowId = u64;

/// A stored format.
#[derive(Default, Serialize, Deserialize)]
pub struct Trail {
    tables: Vec<TableTrail>,
    /// The write has changed rows that are not listed, whatever others had made of them. So no value in
    /// a row that is not listed passes for a guess.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_partial: bool,
}

#[derive(Serialize, Deserialize)]
pub struct TableTrail {
    table: TableOid,
    layout: Layout,
    /// Unless the trail is partial, other rows that have this write's version are new, or the work of its triggers.
    updated: Vec<(Columns, Vec<RowId>)>,
}

/// An accepted write's trail, ready to be asked.
#[derive(Default)]
pub struct Trailed {
    tables: HashMap<TableOid, (Layout, HashMap<RowId, Guesses>)>,
    is_partial: bool,
    /// Its short xid, if it was read from the ledger.
    xid: Option<String>,
}

/// The writes that others build on, by their ids.
#[derive(Default)]
pub struct Earlier(pub HashMap<TxnId, Arc<Trailed>>);

pub fn built_on(steps: &[Step]) -> impl Iterator<Item = TxnId> {
    steps.iter().filter_map(|step| step.row()?.builds_on)
}

impl Trailed {
    pub fn new(trail: Trail, xid: Option<String>) -> Trailed {
        let tables = trail.tables.into_iter().map(|TableTrail { table, layout, updated }| {
            let rows = updated.into_iter().flat_map(|(columns, ids)| {
                let guesses = Guesses::Only(Arc::new(columns));
                ids.into_iter().map(move |id| (id, guesses.clone()))
            });
            (table, (layout, rows.collect()))
        });
        Trailed { tables: tables.collect(), is_partial: trail.is_partial, xid }
    }

    pub fn rows(&self) -> usize {
        self.tables.values().map(|(_, rows)| rows.len()).sum()
    }
}

impl Earlier {
    /// Call under the server's role. It sends its statement at once.
    pub async fn read(
        session: &Session,
        ids: impl Iterator<Item = TxnId>,
    ) -> Result<Earlier, tokio_postgres::Error> {
        let (ids, mut earlier) = (BTreeSet::from_iter(ids.map(|id| id.0)), Earlier::default());
        if ids.is_empty() {
            return Ok(earlier);
        }
        // As text, since json's operators fail on some keys. Not prepared: see `ledger::RECORD`.
        let sql = r#"select id, xid::xid::text, left(split_part(outcome::text, '"keys":', 1), $2)
                     from pgwake.writes where id = any ($1) and outcome is not null"#;
        let parameters = [Text::array(&ids), Text::of(MAX_TRAIL_BYTES / ids.len())];
        for entry in session.rows(sql, &parameters).await? {
            let trail = trail_in(entry.try_get(2)?).unwrap_or_default();
            earlier
                .0
                .insert(TxnId(entry.try_get(0)?), Trailed::new(trail, entry.try_get(1)?).into());
        }
        Ok(earlier)
    }

    fn of(&self, version: &Text) -> Option<&Trailed> {
        Some(self.0.get(&TxnId(version.0.as_ref()?.parse().ok()?))?)
    }

    /// `None` unless the row is just as a client's write left it, and no migration has touched its table since.
    pub fn guesses(
        &self,
        step: &RowChange,
        probed: &Probed,
        footprints: &Footprints,
    ) -> Option<Guesses> {
        let table = step.target.table.oid;
        let write = self.of(&probed.version)?;
        let (layout, rows) = write.tables.get(&table)?;
        // A write that took one round trip knew the key only as it was sent.
        let listed = rows.get(&row_id(&probed.key)).or_else(|| rows.get(&row_id(&step.key)));
        let guesses = listed.cloned().or((!write.is_partial).then_some(Guesses::All));
        guesses.filter(|_| footprints.of_table(table).is_some_and(|it| it.still_has(layout)))
    }

    /// If the version's write left no trail for the table: it reached the row by a cascade or a
    /// trigger, or an older release stored it. Then only the row's `xmin` tells.
    pub fn xid_if_untrailed(&self, table: TableOid, version: &Text) -> Option<&str> {
        self.of(version)
            .filter(|write| !write.is_partial && !write.tables.contains_key(&table))?
            .xid
            .as_deref()
    }
}

/// The trail of the write that is under way.
pub struct Tracker {
    tables: BTreeMap<TableOid, HashMap<RowId, Guesses>>,
    is_partial: bool,
}

impl Tracker {
    pub fn new(plan: &Plan) -> Tracker {
        let is_unchecked =
            |step: &Step| step.row().is_none_or(|it| matches!(it.expected, Expected::Anything));
        Tracker { tables: BTreeMap::new(), is_partial: plan.steps.iter().any(is_unchecked) }
    }

    pub fn note(&mut self, step: &RowChange, probed: Option<&Probed>, key_after: &Key) {
        if !step.target.has_versions() {
            return;
        }
        let rows = self.tables.entry(step.target.table.oid).or_default();
        if step.is_plain_insert() && rows.is_empty() && !self.is_partial {
            return;
        }
        let own = rows.remove(&row_id(probed.map_or(&step.key, |probed| &probed.key)));
        let mut guesses = match own.or_else(|| probed?.guesses.clone()) {
            _ if step.kind == ChangeKind::Delete => return,
            _ if step.is_plain_insert() => Guesses::All,
            Some(chain) => chain,
            // It may have passed over others' edits, which a write that names its version must not.
            None if matches!(step.expected, Expected::Anything) => return,
            None if probed.is_some() => Guesses::Only(Arc::default()),
            None => Guesses::All,
        };
        if let Guesses::Only(columns) = &mut guesses {
            // A sum that others may have added to is no mere guess.
            let is_merged = matches!(step.expected, Expected::Columns | Expected::Values);
            let written = step.values.iter().chain(step.added.iter().filter(|_| !is_merged));
            let written = written.filter_map(|(column, _)| step.target.place(&column.name));
            Arc::make_mut(columns).extend(written);
        }
        rows.insert(row_id(key_after), guesses);
    }

    pub fn finish(self, footprints: &Footprints) -> Trail {
        let mut tables = Vec::new();
        for (table, rows) in self.tables {
            let Some(layout) = footprints.of_table(table).map(Footprint::layout) else { continue };
            let mut updated = BTreeMap::<Columns, Vec<RowId>>::new();
            for (id, guesses) in rows {
                let columns = match guesses {
                    Guesses::Only(columns) => Arc::unwrap_or_clone(columns),
                    Guesses::All if self.is_partial => (0..layout.columns()).collect(),
                    Guesses::All => continue,
                };
                updated.entry(columns).or_default().push(id);
            }
            tables.push(TableTrail { table, layout, updated: updated.into_iter().collect() });
        }
        Trail { tables, is_partial: self.is_partial }
    }
}

/// `head` is a stored outcome up to its keys, which can be long.
fn trail_in(head: &str) -> Option<Trail> {
    serde_json::from_str(head.strip_prefix(r#"{"accepted":{"trail":"#)?.strip_suffix(',')?).ok()
}

fn row_id(key: &Key) -> RowId {
    short_hash(&Vec::from_iter(key.iter().map(|Text(text)| text)))
}
