//! Turns a transaction's events into its changes, with those of its cascades.
//!
//! Rows are read by today's catalog. That is right for every client that takes them: one whose table
//! had another definition at its position reloads, and so does one that comes to an `ALTER TABLE`.

use super::cascade::Cascaded;
use super::catalog::Catalog;
use super::database::Database;
use super::entry::{Change, Entry};
use super::ledger;
use super::snapshots::{Found, Snapshots};
use super::table::{Table, public_name};
use crate::mysql::binlog::{self, RowFormat, Rows};
use crate::mysql::layout;
use crate::values::{Action, Shape};
use anyhow::{Context, Result, bail};
use mysql_async::binlog::events::{Event, EventData, QueryEvent, RowsEventData, TableMapEvent};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

pub struct Assembler {
    database: Rc<Database>,
    found: Rc<RefCell<Found>>,
    /// Only the one that follows the binlog's end has them. It also keeps the catalog current.
    snapshots: Option<Snapshots>,
    pub catalog: Rc<Catalog>,
    /// By the ids that events have for tables.
    maps: HashMap<u64, Rc<Map>>,
    /// The tables of each XA transaction that was read up to its `PREPARE`.
    prepared: HashMap<String, BTreeSet<String>>,
}

struct Map {
    format: RowFormat,
    /// `None` for the ledger.
    name: Option<String>,
    /// If the catalog has the table as the binlog does.
    table: Option<(Rc<Table>, Rc<Shape>)>,
}

pub struct Transaction {
    /// Its `end` is still its start.
    entry: Entry,
    has_begun: bool,
    xa_id: Option<String>,
    /// The catalog may be out of date, for these tables or for any.
    suspects: Option<Vec<String>>,
    events: u32,
    /// From the ledger, for the next change.
    announced: Option<Cascaded>,
    spent_on_cascades: usize,
}

impl Assembler {
    pub fn new(
        database: Rc<Database>,
        found: Rc<RefCell<Found>>,
        snapshots: Option<Snapshots>,
    ) -> Assembler {
        let (catalog, (maps, prepared)) = (database.catalog(), Default::default());
        Assembler { database, found, snapshots, catalog, maps, prepared }
    }

    /// Call between transactions.
    pub fn take_newest_catalog(&mut self) {
        if !Rc::ptr_eq(&self.catalog, &self.database.catalog()) {
            self.catalog = self.database.catalog();
            self.forget_table_ids();
            self.snapshots.iter_mut().for_each(Snapshots::discard);
        }
    }

    pub fn forget_table_ids(&mut self) {
        self.maps.clear();
    }

    pub fn begin(&mut self, entry: Entry) -> Transaction {
        self.snapshots.iter_mut().for_each(|snapshots| snapshots.advance(entry.start));
        Transaction {
            entry,
            has_begun: false,
            xa_id: None,
            suspects: None,
            events: 0,
            announced: None,
            spent_on_cascades: 0,
        }
    }

    /// Returns whether it ends the transaction.
    pub async fn read(&mut self, event: &Event, open: &mut Transaction) -> Result<bool> {
        match event.read_data()? {
            Some(EventData::TableMapEvent(map)) => self.read_map(&map, event, open),
            Some(EventData::RowsEvent(rows)) => self.read_rows(&rows, event, open).await?,
            Some(EventData::QueryEvent(query)) => return Ok(self.read_statement(&query, open)),
            Some(EventData::XidEvent(_)) => return Ok(true),
            Some(EventData::XaPrepareLogEvent(data)) => {
                let is_one_phase = data.first() == Some(&1);
                if let Some(id) = open.xa_id.take().filter(|_| !is_one_phase) {
                    self.prepared.insert(id, open.entry.untold.clone());
                }
                return Ok(true);
            }
            Some(EventData::ExecuteLoadQueryEvent(_)) => self.doubt_all(&mut open.entry),
            Some(EventData::IncidentEvent(_)) => {
                self.doubt_all(&mut open.entry);
                return Ok(true);
            }
            Some(
                EventData::GtidEvent(_)
                | EventData::AnonymousGtidEvent(_)
                | EventData::RotateEvent(_),
            ) => {
                bail!("the binlog has a transaction without an end")
            }
            _ => {}
        }
        Ok(false)
    }

    pub async fn finish(&mut self, open: Transaction) -> Result<Entry> {
        if let Some(suspects) = open.suspects.filter(|_| self.snapshots.is_some()) {
            self.database.await_locks(&suspects).await?;
            self.database.read_catalog().await?;
        }
        Ok(open.entry)
    }

    fn doubt<'a>(&mut self, entry: &mut Entry, tables: impl IntoIterator<Item = &'a String>) {
        for table in tables {
            let below = entry.catalog.below(table);
            let has_cascades = !below.is_empty()
                || entry.catalog.cascades.all.iter().any(|cascade| cascade.child == *table);
            self.snapshots.iter_mut().filter(|_| has_cascades).for_each(Snapshots::discard);
            entry.untold.extend(below.into_iter().chain([table]).cloned());
        }
    }

    pub fn doubt_all(&mut self, entry: &mut Entry) {
        self.doubt(entry, &self.catalog.clone().scope.tables);
    }

    /// Returns whether it ends the transaction.
    fn read_statement(&mut self, query: &QueryEvent<'_>, open: &mut Transaction) -> bool {
        let (sql, catalog) = (query.query(), self.catalog.clone());
        let starts = |words: &[&str]| words.iter().any(|word| sql.starts_with(word));
        if starts(&["BEGIN", "XA START "]) {
            (open.has_begun, open.xa_id) = (true, sql.strip_prefix("XA START ").map(String::from));
        } else if let Some(id) = sql.strip_prefix("XA COMMIT ") {
            let tables = self.prepared.remove(id);
            self.doubt(
                &mut open.entry,
                &tables.unwrap_or_else(|| catalog.scope.tables.iter().cloned().collect()),
            );
        } else if let Some(id) = sql.strip_prefix("XA ROLLBACK ") {
            self.prepared.remove(id);
        } else if starts(&["ROLLBACK"]) {
            // Rows were logged, and some have been undone.
            let tables = open.entry.changes.tables.clone();
            self.doubt(&mut open.entry, &tables);
        } else if !starts(&["COMMIT", "SAVEPOINT", "XA END "]) {
            let (lowered, effects) = (sql.to_lowercase(), catalog.scope.effects_of(query));
            let is_named = |name: &String| lowered.contains(&name.to_lowercase());
            self.doubt(&mut open.entry, effects.iter().map(|(table, _)| table));
            if !open.has_begun || starts(&["CREATE"]) {
                let named = Vec::from_iter(
                    catalog.scope.tables.iter().filter(|name| is_named(name)).cloned(),
                );
                // One of another database is `DATABASE.TABLE`, and has no effects.
                let is_foreign = |name: &&String| {
                    name.rsplit_once('.').is_some_and(|(_, table)| is_named(&table.into()))
                };
                self.doubt(&mut open.entry, catalog.scope.tables.iter().filter(is_foreign));
                self.database
                    .statements
                    .update(|count| count + u64::from(self.snapshots.is_some()));
                open.suspects = (!named.is_empty() || !effects.is_empty()).then_some(named);
            } else if catalog.scope.is_same(&query.schema(), &catalog.scope.database)
                || is_named(&catalog.scope.database)
            {
                // It was logged in the place of its rows, and its triggers may have written anywhere.
                self.doubt_all(&mut open.entry);
            }
        }
        !open.has_begun || sql == "COMMIT" || sql == "ROLLBACK"
    }

    fn read_map(&mut self, map: &TableMapEvent<'_>, event: &Event, open: &mut Transaction) {
        if self.maps.get(&map.table_id()).is_some_and(|known| known.format.is_of(event)) {
            return;
        }
        self.maps.remove(&map.table_id());
        let (catalog, database, table) =
            (self.catalog.clone(), map.database_name(), map.table_name());
        let name = catalog.watched(&database, &table);
        if name.is_none() && catalog.scope.qualified(&database, &table) != ledger::TABLE {
            return;
        }
        let Ok(format) = RowFormat::of(map, event) else {
            return self.doubt(&mut open.entry, name);
        };
        let table = name.and_then(|name| {
            let table = catalog.table(name)?;
            let known =
                Vec::from_iter(table.columns.iter().map(|column| column.source.named.clone()));
            let shape = layout::shape(name, map, Some(&known), &catalog.scope.charsets).ok()?;
            let names = shape.columns.iter().map(|(name, _)| name);
            names
                .eq(known.iter().map(|column| &column.name))
                .then(|| (table.clone(), shape.clone()))
        });
        self.maps.insert(map.table_id(), Map { format, name: name.cloned(), table }.into());
    }

    async fn read_rows(
        &mut self,
        rows: &RowsEventData<'_>,
        event: &Event,
        open: &mut Transaction,
    ) -> Result<()> {
        open.events += 1;
        let Some(map) = self.maps.get(&rows.table_id()).cloned() else { return Ok(()) };
        let (mut rows, catalog, mut number) = (map.format.rows(rows), self.catalog.clone(), 0);
        let Some(name) = &map.name else {
            while rows.fault().is_none() && rows.action != Action::Delete && rows.advance()? {
                let (id, announced) = ledger::read_row(&rows.cells[1]);
                (open.entry.id, open.announced) = (open.entry.id.or(id), announced);
            }
            return Ok(());
        };
        if rows.fault().is_some() || open.xa_id.is_some() {
            self.doubt(&mut open.entry, [name]);
            return Ok(());
        }
        let hides_cascades = rows.action != Action::Insert && binlog::may_hide_cascades(event);
        while rows.advance()? {
            number += 1;
            let announced = open.announced.take();
            let Ok(change) = change(&map, &rows) else {
                // A parent in another database, or without a key, matters only for its cascades.
                if catalog.served.contains_key(&public_name(name)) || catalog.table(name).is_some()
                {
                    open.suspects.get_or_insert_default();
                    self.doubt(&mut open.entry, [name]);
                } else if hides_cascades && cascades(&catalog, name, &rows) {
                    self.doubt(&mut open.entry, [name]);
                }
                continue;
            };
            self.record(&mut open.entry, &change)?;
            if !hides_cascades || !cascades(&catalog, name, &rows) {
                continue;
            }
            match self.cascaded(&change, announced, number, open).await {
                Ok(cascaded) => cascaded
                    .changes
                    .iter()
                    .try_for_each(|change| self.record(&mut open.entry, change))?,
                Err(error) => {
                    let below = catalog.below(name);
                    if self.snapshots.is_some()
                        && !below.iter().all(|table| open.entry.untold.contains(*table))
                    {
                        tracing::info!(
                            "cannot follow a cascade from table \"{name}\", so the tables below it reload: {error:#}"
                        );
                    }
                    self.doubt(&mut open.entry, below);
                }
            }
        }
        Ok(())
    }

    async fn cascaded(
        &mut self,
        cause: &Change,
        announced: Option<Cascaded>,
        number: u32,
        open: &mut Transaction,
    ) -> Result<Rc<Cascaded>> {
        let place = (open.entry.end, open.events, number);
        let known = announced.map(Rc::new).into_iter().chain(self.found.borrow().get(place));
        if let Some(cascaded) = { known }.find(|cascaded| cascaded.is_of(cause, &self.catalog)) {
            return Ok(cascaded);
        }
        let snapshots = self.snapshots.as_mut().context("it was not followed at the time")?;
        let cascaded =
            Rc::new(snapshots.search(&self.catalog, cause, &mut open.spent_on_cascades).await?);
        self.found.borrow_mut().insert(place, cascaded.clone());
        Ok(cascaded)
    }

    fn record(&mut self, entry: &mut Entry, change: &Change) -> Result<()> {
        self.snapshots.iter_mut().for_each(|snapshots| snapshots.apply(&self.catalog, change));
        entry.changes.push(change.clone())
    }
}

fn change(map: &Map, rows: &Rows<'_>) -> Result<Change> {
    let (table, shape) = map.table.as_ref().context("the table is not as the catalog has it")?;
    let row = |place: usize, absent: Action| {
        (rows.action != absent).then(|| table.row(&rows.cells[place], &shape.columns)).transpose()
    };
    Ok(Change {
        table: table.name.clone(),
        prior: row(0, Action::Insert)?,
        post: row(1, Action::Delete)?,
    })
}

/// Whether the present change runs any.
fn cascades(catalog: &Catalog, table: &str, rows: &Rows<'_>) -> bool {
    let [prior, post] = &rows.cells;
    catalog.cascades_from(table).any(|cascade| {
        cascade.places.is_empty()
            || cascade.places.iter().any(|place| *place >= prior.len())
            || cascade.is_run_by(prior, (rows.action == Action::Update).then_some(post), &None)
    })
}
