//! Which definition of each table is in force at each point of the stream.
//!
//! Readings of the catalog tell of now, and the stream may be behind. A reading takes effect when
//! the stream reaches it. No change is logged until a check of the rules has seen its commit. If
//! they may have changed by then, it gets an [`interim`] catalog, less what is in [`Doubts`].

use super::doubts::{Doubts, Moment};
use super::interim;
use super::pgoutput::Relation;
use super::vouching::Vouching;
use crate::catalog::{self, Catalog, CatalogSnapshot, Column, Table, TableOid, Watcher};
use crate::log::Commit;
use crate::postgres::value::RowEncoder;
use crate::postgres::{Database, Session};
use crate::protocol::{Lsn, Xid};
use anyhow::Result;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use tokio::sync::watch;

/// A reading this soon after a commit is taken to show the grants of its time.
const PROMPT: jiff::SignedDuration = jiff::SignedDuration::from_secs(2);

/// How to encode a table's rows.
pub struct Layout {
    pub table: Arc<Table>,
    pub encoder: RowEncoder,
}

struct Described {
    relation: Relation,
    layout: Option<Layout>,
    /// The transaction for which `layout` was last checked against the catalog.
    checked_for: Option<Xid>,
    /// No change has been logged since the stream described it.
    is_new: bool,
}

pub struct Definitions {
    pub in_force: Arc<Catalog>,
    /// No catalog that was announced up to here is newer than `in_force`.
    pub reflected: Lsn,
    pub latest: Arc<CatalogSnapshot>,
    /// The last reading's catalog that took effect, from which `in_force` derives.
    adopted: Arc<Catalog>,
    pub vouching: Vouching,
    /// Readings yet to take effect, whose rules the vouched transactions may have had. Oldest first.
    possible: Vec<Arc<CatalogSnapshot>>,
    /// How many of those `in_force` and `doubts` have taken in.
    taken_in: usize,
    doubts: Doubts,
    reached: Lsn,
    /// Catalogs before the latest that the stream has yet to reach, oldest first.
    superseded: VecDeque<Arc<CatalogSnapshot>>,
    /// Where the WAL stood when this stream began.
    watched_from: Lsn,
    readings: watch::Receiver<Arc<CatalogSnapshot>>,
    described: HashMap<TableOid, Described>,
    watcher: Watcher,
    database: Arc<Database>,
}

impl Definitions {
    pub async fn new(
        in_force: Arc<Catalog>,
        watcher: Watcher,
        database: Arc<Database>,
    ) -> Result<Definitions> {
        let (latest, readings) = (watcher.fresh().await?, watcher.readings());
        Ok(Definitions {
            adopted: in_force.clone(),
            in_force,
            vouching: Vouching::new(watcher.clone(), database.clone()),
            possible: Vec::new(),
            taken_in: 0,
            doubts: Doubts::default(),
            reflected: Lsn(0),
            reached: Lsn(0),
            superseded: VecDeque::new(),
            watched_from: latest.lsn,
            latest,
            readings,
            described: HashMap::new(),
            watcher,
            database,
        })
    }

    /// Call between transactions.
    pub fn reach(&mut self, lsn: Lsn) {
        self.observe();
        let mut reached = None;
        self.reached = lsn;
        while let Some(reading) = self.superseded.pop_front_if(|reading| lsn >= reading.catalog_lsn)
        {
            reached = Some(reading);
        }
        if let Some(reading) =
            (lsn >= self.latest.catalog_lsn).then(|| self.latest.clone()).or(reached)
        {
            self.adopt(&reading, reading.began);
        }
    }

    /// Some instance had read the catalog with this digest by `lsn`. Call between transactions.
    pub async fn announced(&mut self, lsn: Lsn, digest: u64) -> Result<()> {
        self.observe();
        if self.latest.digest != digest && self.latest.began < lsn {
            self.watcher.fresh().await?;
            self.observe();
        }
        // Only the next in turn. A later one can have the same digest, if a change was undone.
        let next = self.superseded.front().unwrap_or(&self.latest).clone();
        if next.digest == digest {
            self.superseded.pop_front();
            self.adopt(&next, lsn);
        }
        Ok(())
    }

    fn adopt(&mut self, reading: &CatalogSnapshot, reflected: Lsn) {
        self.reflected = self.reflected.max(reflected);
        if !Arc::ptr_eq(&self.in_force, &reading.catalog) {
            (self.in_force, self.adopted) = (reading.catalog.clone(), reading.catalog.clone());
            self.possible.retain(|later| later.catalog_lsn > reading.catalog_lsn);
            (self.taken_in, self.doubts) = (0, Doubts::default());
            self.check_all_again();
        }
    }

    /// Postgres describes a table again after DDL or a change of grants, even if it reads the same.
    pub fn describe(&mut self, relation: Relation) {
        let described = Described { relation, layout: None, checked_for: None, is_new: true };
        self.described.insert(described.relation.oid, described);
    }

    /// Whether [`Definitions::vouch_for`] must come before a change is logged.
    pub fn needs_vouching(&self, table: TableOid, xid: Xid) -> bool {
        !self.vouching.covers(xid) && self.described.contains_key(&table)
    }

    /// Learns which rules this transaction may have had, and so for all that committed meanwhile.
    pub async fn vouch_for(&mut self, xid: Xid) -> Result<()> {
        self.vouching.extend_to(xid).await?;
        self.observe();
        for reading in self.superseded.iter().chain([&self.latest]) {
            let is_known = |catalog: &Arc<Catalog>| Arc::ptr_eq(catalog, &reading.catalog);
            if !is_known(&self.adopted) && !self.possible.iter().any(|old| is_known(&old.catalog)) {
                self.possible.push(reading.clone());
            }
        }
        Ok(())
    }

    /// Leaves in force only the access that this change is known to have had at its commit.
    pub fn narrow_for(&mut self, table: TableOid, commit: &Commit) {
        let Some(described) = self.described.get_mut(&table) else { return };
        let is_newly_described = std::mem::take(&mut described.is_new);
        // A reading that saw the commit tells all about it, and later ones nothing more.
        let first_after = self.possible.iter().position(|later| later.visibility.sees(commit.xid));
        let Some(last) = first_after.or(self.possible.len().checked_sub(1)) else { return };
        let was_unwatched = self.was_unwatched(commit, &self.possible[last]);

        while self.taken_in <= last {
            let reading = self.possible[self.taken_in].clone();
            let before = self.possible[..self.taken_in].last().map(|earlier| &earlier.catalog);
            let (before, now) = (before.unwrap_or(&self.adopted).clone(), &reading.catalog);
            self.doubts.add(&before, now, reading.visibility.first_unseen);
            self.replace(interim::catalog(&self.in_force, &before, now));
            // An enum's labels are part of its tables' policies.
            if before.library.types != now.library.types {
                self.check_all_again();
            }
            self.taken_in += 1;
        }
        let moment = Moment { table, xid: commit.xid, was_unwatched, is_newly_described };
        if let Some(catalog) = self.doubts.apply(&self.in_force, moment) {
            self.replace(catalog);
        }
    }

    fn was_unwatched(&self, commit: &Commit, reading: &CatalogSnapshot) -> bool {
        commit.lsn < self.watched_from || reading.time.duration_since(commit.time) > PROMPT
    }

    /// Connections review their subsets whenever it is another `Arc`.
    fn replace(&mut self, catalog: Catalog) -> bool {
        let is_other = catalog != *self.in_force;
        if is_other {
            self.in_force = Arc::new(catalog);
        }
        is_other
    }

    /// Whether [`Definitions::check`] must come before [`Definitions::layout`].
    pub fn needs_check(&self, table: TableOid, xid: Xid) -> bool {
        self.described.get(&table).is_some_and(|described| {
            // Postgres gives no sign when the root of a partitioned table changes.
            let is_silent =
                described.layout.as_ref().is_some_and(|layout| layout.table.partitioned);
            described.checked_for.is_none_or(|checked| is_silent && checked != xid)
        })
    }

    /// `None` for a table that is not enabled.
    pub fn layout(&self, table: TableOid) -> Option<&Layout> {
        self.described.get(&table)?.layout.as_ref()
    }

    pub fn has_seen(&mut self, xid: Xid) -> bool {
        self.observe();
        self.latest.visibility.sees(xid)
    }

    pub async fn wait_until_seen(&mut self, xid: Xid) -> Result<()> {
        self.watcher.seeing(xid).await?;
        self.observe();
        Ok(())
    }

    /// Puts a definition in force that fits this point of the stream. The reading must have seen it.
    pub async fn check(&mut self, oid: TableOid, commit: &Commit) -> Result<()> {
        let was_unwatched = self.was_unwatched(commit, &self.latest);
        let Some(described) = self.described.get(&oid) else { return Ok(()) };
        let table = match self.latest.catalog.get(oid) {
            Some(now) => {
                let before = self.in_force.get(oid).map(Arc::as_ref);
                let columns = match before {
                    _ if has_columns(now, &described.relation) => None,
                    Some(before) if has_columns(before, &described.relation) => {
                        Some(before.columns.clone())
                    }
                    _ => Some(self.former_columns(now, &described.relation).await?),
                };
                match columns {
                    None if before == Some(now) => Some(now.clone()),
                    columns => {
                        Some(Arc::new(interim::definition(before, now, columns, was_unwatched)))
                    }
                }
            }
            None => None,
        };
        self.put_in_force(oid, table.clone());
        if let Some(described) = self.described.get_mut(&oid) {
            described.checked_for = Some(commit.xid);
            if described.layout.as_ref().map(|layout| &layout.table) != table.as_ref() {
                described.layout = table.map(|table| Layout {
                    encoder: catalog::row_encoder(table.columns.iter().map(Arc::as_ref)),
                    table,
                });
            }
        }
        Ok(())
    }

    /// For a transaction that called `enable` or `disable`.
    pub fn adopt_enrolments(&mut self) {
        let offer = |catalog: &Catalog, oid| {
            catalog.get(oid).map(|table| (table.enrolment.clone(), table.exposed))
        };
        let (old, new) = (self.in_force.clone(), self.latest.catalog.clone());
        let is_same = |table: &&Arc<Table>| offer(&old, table.oid) == offer(&new, table.oid);
        let changed = new.tables().filter(|table| !is_same(table));
        let tables: Vec<Arc<Table>> =
            old.tables().filter(is_same).chain(changed).cloned().collect();
        if self.replace(Catalog::new(tables, old.library.clone())) {
            self.check_all_again();
        }
    }

    pub fn observe(&mut self) {
        if self.readings.has_changed().unwrap_or(false) {
            let earlier =
                std::mem::replace(&mut self.latest, self.readings.borrow_and_update().clone());
            let is_unreached = earlier.catalog_lsn > self.reached
                && !Arc::ptr_eq(&earlier.catalog, &self.in_force);
            self.superseded.extend(
                (is_unreached && !Arc::ptr_eq(&earlier.catalog, &self.latest.catalog))
                    .then_some(earlier),
            );
        }
    }

    fn check_all_again(&mut self) {
        self.described.values_mut().for_each(|described| described.checked_for = None);
    }

    fn put_in_force(&mut self, oid: TableOid, table: Option<Arc<Table>>) {
        if self.in_force.get(oid) != table.as_ref() {
            let mut catalog = self.in_force.with(oid, table);
            catalog.library =
                interim::library(&catalog.library, &self.latest.catalog.library).into();
            self.in_force = Arc::new(catalog);
        }
    }

    async fn former_columns(&self, now: &Table, relation: &Relation) -> Result<Vec<Arc<Column>>> {
        let session = Session::open(&self.database).await?;
        let described = catalog::describe_columns(&session, &relation.columns).await?;
        let columns = described.into_iter().map(|column| Column {
            nullable: now.column(&column.name).is_none_or(|same| same.nullable),
            collation: now.column(&column.name).map_or(0, |same| same.collation),
            ..column
        });
        Ok(columns.map(Arc::new).collect())
    }
}

fn has_columns(table: &Table, relation: &Relation) -> bool {
    let defined =
        table.columns.iter().map(|column| (&column.name, column.type_oid, column.type_modifier));
    defined.eq(relation.columns.iter().map(|(name, oid, modifier)| (name, *oid, *modifier)))
}
