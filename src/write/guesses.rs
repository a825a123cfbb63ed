//! Which values in `prior` a client may only have guessed.
//!
//! A client that queues writes cannot know what defaults, triggers and types made of its earlier
//! ones. So each accepted write leaves a [`Trail`] in the ledger: for each row, the columns that
//! clients have written in an unbroken chain. A migration since then voids it.

use super::digest::short_hash;
use super::failure::Failure;
use super::layout::{Layout, Layouts};
use super::probed::{Columns, Guesses, Probed};
use super::step::{Key, PlannedChange};
use crate::catalog::TableOid;
use crate::postgres::{Session, Text};
use crate::protocol::ChangeKind;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

/// For all that one write reads. A trail that is cut short counts as none.
const MAX_TRAIL_BYTES: usize = 32 << 20;

/// A hash of the key.
type RowId = u64;

/// A stored format.
pub type Trail = Vec<TableTrail>;

#[derive(Serialize, Deserialize)]
pub struct TableTrail {
    table: TableOid,
    layout: Layout,
    /// Other rows that have this write's version are new, or the work of its triggers.
    updated: Vec<(Columns, Vec<RowId>)>,
}

/// What the ledger has of the writes that a write builds on.
pub struct Earlier {
    pub layouts: Layouts,
    /// By a write's id and a table that no migration has touched since.
    updated: HashMap<(String, TableOid), HashMap<RowId, Guesses>>,
    /// Each write's short xid, and the tables in its trail.
    writes: HashMap<String, (String, Vec<TableOid>)>,
}

impl Earlier {
    /// Call under the server's role. It sends its statements at once.
    pub async fn read(session: &Session, steps: &[PlannedChange]) -> Result<Earlier, Failure> {
        let ids = BTreeSet::from_iter(steps.iter().filter_map(|step| Some(step.builds_on?.0)));
        let entries = async {
            if ids.is_empty() {
                return Ok(Vec::new());
            }
            // As text, since json's operators fail on some keys. Not prepared: see `ledger::RECORD`.
            let sql = r#"select id::text, xid::xid::text, left(split_part(outcome::text, '"keys":', 1), $2)
                         from pgwake.writes where id = any ($1) and outcome is not null"#;
            session.rows(sql, &[Text::array(&ids), Text::of(MAX_TRAIL_BYTES / ids.len())]).await
        };
        let (layouts, entries) = futures::join!(Layouts::read(session, steps), entries);
        let mut earlier =
            Earlier { layouts: layouts?, updated: HashMap::new(), writes: HashMap::new() };
        for entry in entries? {
            let (id, head): (String, &str) = (entry.try_get(0)?, entry.try_get(2)?);
            let trail = trail_in(head).unwrap_or_default();
            let tables = trail.iter().map(|entry| entry.table).collect();
            earlier.add(&id, trail);
            earlier.writes.insert(id, (entry.try_get(1)?, tables));
        }
        Ok(earlier)
    }

    fn add(&mut self, id: &str, trail: Trail) {
        for TableTrail { table, layout, updated } in trail {
            if !self.layouts.still_has(table, &layout) {
                continue;
            }
            let rows = self.updated.entry((id.into(), table)).or_default();
            for (columns, ids) in updated {
                let guesses = Guesses::Only(Arc::new(columns));
                rows.extend(ids.into_iter().map(|id| (id, guesses.clone())));
            }
        }
    }

    /// `None` unless the row is just as a client's write left it.
    pub fn guesses(&self, table: TableOid, probed: &Probed) -> Option<Guesses> {
        let rows = self.updated.get(&(probed.version.0.clone()?, table))?;
        Some(rows.get(&row_id(&probed.key)).cloned().unwrap_or(Guesses::All))
    }

    /// If the version's write left no trail for the table: it reached the row by a cascade or a
    /// trigger, or an older release stored it. Then only the row's `xmin` tells.
    pub fn xid_if_untrailed(&self, table: TableOid, version: &Text) -> Option<&str> {
        let (xid, tables) = self.writes.get(version.0.as_ref()?)?;
        if tables.contains(&table) { None } else { Some(xid) }
    }
}

/// The trail of the write that is under way.
#[derive(Default)]
pub struct Tracker {
    tables: BTreeMap<TableOid, HashMap<RowId, Guesses>>,
}

impl Tracker {
    pub fn note(&mut self, step: &PlannedChange, probed: Option<&Probed>, key_after: &Key) {
        let rows = self.tables.entry(step.target.table.oid).or_default();
        let own = rows.remove(&row_id(probed.map_or(&step.key, |probed| &probed.key)));
        let mut guesses = match (step.kind, own, probed) {
            (ChangeKind::Delete, ..) => return,
            (ChangeKind::Update, Some(own), _) => own,
            (ChangeKind::Update, None, Some(probed)) => {
                probed.guesses.clone().unwrap_or(Guesses::Only(Arc::default()))
            }
            _ => Guesses::All,
        };
        if let Guesses::Only(columns) = &mut guesses {
            let written =
                step.values.iter().filter_map(|(column, _)| step.target.place(&column.name));
            Arc::make_mut(columns).extend(written);
        }
        rows.insert(row_id(key_after), guesses);
    }

    pub fn finish(self, layouts: &Layouts) -> Trail {
        let mut trail = Trail::new();
        for (table, rows) in self.tables {
            let Some(layout) = layouts.of(table) else { continue };
            let mut updated = BTreeMap::<Columns, Vec<RowId>>::new();
            for (id, guesses) in rows {
                if let Guesses::Only(columns) = guesses {
                    updated.entry(Arc::unwrap_or_clone(columns)).or_default().push(id);
                }
            }
            trail.push(TableTrail { table, layout, updated: updated.into_iter().collect() });
        }
        trail
    }
}

/// `head` is a stored outcome up to its keys, which can be long.
fn trail_in(head: &str) -> Option<Trail> {
    serde_json::from_str(head.strip_prefix(r#"{"accepted":{"trail":"#)?.strip_suffix(',')?).ok()
}

fn row_id(key: &Key) -> RowId {
    short_hash(&Vec::from_iter(key.iter().map(|Text(text)| text)))
}
