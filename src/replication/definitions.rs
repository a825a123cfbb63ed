//! Which definition of each table is in force at each point of the stream.
//!
//! Readings of the catalog tell of now, and the stream may be behind. A reading takes effect when
//! the stream reaches it, or earlier for a table that the stream hints has changed. So a revoked
//! grant may count too early, but never too late.

use super::pgoutput::Relation;
use crate::catalog::{self, Catalog, Column, Reading, Table, TableOid, Watcher};
use crate::postgres::value::RowEncoder;
use crate::postgres::{Database, Session};
use crate::protocol::{Lsn, Xid};
use anyhow::Result;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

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
}

pub struct Definitions {
    pub in_force: Arc<Catalog>,
    /// The number of the newest reading that `in_force` reflects.
    pub reflected: u64,
    pub latest: Arc<Reading>,
    readings: watch::Receiver<Arc<Reading>>,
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
            in_force,
            reflected: 0,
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
        if lsn >= self.latest.catalog_lsn {
            self.reflected = self.latest.number;
            if !Arc::ptr_eq(&self.in_force, &self.latest.catalog) {
                self.in_force = self.latest.catalog.clone();
                self.check_all_again();
            }
        }
    }

    /// Postgres describes a table again after DDL or a change of grants, even if it reads the same.
    pub fn describe(&mut self, relation: Relation) {
        self.described
            .insert(relation.oid, Described { relation, layout: None, checked_for: None });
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

    /// A commit is streamed a little before queries see it, or long before if it awaits a standby.
    pub async fn wait_until_seen(&mut self, xid: Xid) -> Result<()> {
        let mut pause = Duration::ZERO;
        while !self.has_seen(xid) {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            self.watcher.fresh().await?;
            pause = (pause * 2).clamp(Duration::from_millis(1), Duration::from_millis(200));
        }
        Ok(())
    }

    /// Puts the latest definition in force, with the columns that the stream has at this point.
    pub async fn check(&mut self, oid: TableOid, xid: Xid) -> Result<()> {
        let Some(described) = self.described.get(&oid) else { return Ok(()) };
        let table = match self.latest.catalog.get(oid) {
            Some(table) if has_columns(table, &described.relation) => Some(table.clone()),
            Some(table) => Some(Arc::new(self.as_it_was(table, &described.relation).await?)),
            None => None,
        };
        self.put_in_force(oid, table.clone());
        if let Some(described) = self.described.get_mut(&oid) {
            described.checked_for = Some(xid);
            if described.layout.as_ref().map(|layout| &layout.table) != table.as_ref() {
                described.layout = table
                    .map(|table| Layout { encoder: catalog::row_encoder(&table.columns), table });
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
        let adopted = Catalog::from(tables);
        if adopted != *old {
            self.in_force = Arc::new(adopted);
            self.check_all_again();
        }
    }

    pub fn observe(&mut self) {
        if self.readings.has_changed().unwrap_or(false) {
            self.latest = self.readings.borrow_and_update().clone();
        }
    }

    fn check_all_again(&mut self) {
        self.described.values_mut().for_each(|described| described.checked_for = None);
    }

    fn put_in_force(&mut self, oid: TableOid, table: Option<Arc<Table>>) {
        if self.in_force.get(oid) != table.as_ref() {
            self.in_force = Arc::new(self.in_force.with(oid, table));
        }
    }

    /// The table before a migration that the stream has yet to reach, under today's grants.
    async fn as_it_was(&self, now: &Table, relation: &Relation) -> Result<Table> {
        let revision = format!("before {}", now.revision);
        if let Some(before) =
            self.in_force.get(now.oid).filter(|before| has_columns(before, relation))
        {
            return Ok(Table {
                columns: before.columns.clone(),
                key: before.key.clone(),
                revision,
                ..now.clone()
            });
        }
        let described =
            catalog::describe_columns(&Session::open(&self.database).await?, &relation.columns)
                .await?;
        let columns = described.into_iter().map(|column| Column {
            nullable: now.column(&column.name).is_none_or(|same| same.nullable),
            ..column
        });
        Ok(Table { columns: columns.collect(), revision, ..now.clone() })
    }
}

fn has_columns(table: &Table, relation: &Relation) -> bool {
    let defined =
        table.columns.iter().map(|column| (&column.name, column.type_oid, column.type_modifier));
    defined.eq(relation.columns.iter().map(|(name, oid, modifier)| (name, *oid, *modifier)))
}
