//! Tables that are enabled as writable but cannot take a write just now, and since when.
//!
//! Such a state is usually one step of a migration. A rejection is final, so the write waits.

use super::failure::Failure;
use crate::catalog::{Catalog, Table, TableOid, Watcher};
use crate::postgres::{Session, Text};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;
use tokio_util::task::AbortOnDropHandle;

/// It fails by dividing, so that a commit can be sent right behind it.
pub const REQUIRE_READY: &str = "
    select 1 / (cardinality($1::oid[]) = (select count(*) from pg_constraint
                                          where conrelid = any ($1) and contype = 'p')
            and cardinality($2::oid[]) = (select count(*) from pg_trigger
                                          where tgrelid = any ($2) and tgname = 'zz_pgwake_stamp'
                                            and tgenabled in ('A', 'O')))::int";
/// Longer than clients wait before they send a write again.
const RESENDING_TIME: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub struct Unready {
    pub table: Arc<Table>,
    pub change: Option<usize>,
    /// A clause that names the table.
    pub cause: String,
}

/// As far as the catalog tells, worded to follow the table's name. It cannot tell a table that has
/// lost its versions from one that was never writable.
pub fn hindrance(table: &Table) -> Option<&str> {
    let unstamped = "lacks its version columns, or their trigger zz_pgwake_stamp is off; \
                     `pgwake enable --writable` puts them back";
    table.obstacle.as_deref().or((!table.writable).then_some(unstamped))
}

/// The catalog can be a second old. Call once the write's statements have locked the tables.
pub async fn require_ready(session: &Session, tables: &[&Table]) -> Result<(), Failure> {
    let parts = tables.iter().flat_map(|table| {
        table.partitions.iter().map(|partition| partition.oid.0).chain([table.oid.0])
    });
    let oids = [Text::array(tables.iter().map(|table| table.oid.0)), Text::array(parts)];
    match session.rows(REQUIRE_READY, &oids).await {
        Err(error) if error.code() == Some(&SqlState::DIVISION_BY_ZERO) => Err(Failure::Outdated),
        outcome => Ok(outcome.map(drop)?),
    }
}

pub struct Migrations {
    timeout: Duration,
    /// Since when the catalog has shown a hindrance.
    hindered: Arc<Mutex<HashMap<TableOid, Instant>>>,
    /// States that only Postgres's errors show.
    failing: Mutex<HashMap<TableOid, Failing>>,
    _watching: AbortOnDropHandle<()>,
}

struct Failing {
    table: Arc<Table>,
    since: Instant,
    last: Instant,
}

impl Migrations {
    /// Writes alone would not tell where one migration ended and the next began.
    pub fn watch(watcher: &Watcher, timeout: Duration) -> Migrations {
        let hindered = Arc::<Mutex<HashMap<_, _>>>::default();
        let (mut readings, shared) = (watcher.readings(), hindered.clone());
        let watching = tokio::spawn(async move {
            let mut known = Arc::<Catalog>::default();
            loop {
                let catalog = readings.borrow_and_update().catalog.clone();
                if !Arc::ptr_eq(&known, &catalog) {
                    note(&catalog, &mut shared.lock());
                    known = catalog;
                }
                if readings.changed().await.is_err() {
                    return;
                }
            }
        });
        let _watching = AbortOnDropHandle::new(watching);
        Migrations { timeout, hindered, failing: Mutex::default(), _watching }
    }

    /// For a table that has just turned a write away.
    pub fn is_overdue(&self, table: &Arc<Table>) -> bool {
        if hindrance(table).is_some() {
            let hindered = self.hindered.lock();
            return hindered.get(&table.oid).is_some_and(|since| since.elapsed() >= self.timeout);
        }
        let (mut failing, now) = (self.failing.lock(), Instant::now());
        failing.retain(|_, state| state.last.elapsed() < RESENDING_TIME);
        let earlier = failing.remove(&table.oid).filter(|state| state.table == *table);
        let since = earlier.map_or(now, |state| state.since);
        failing.insert(table.oid, Failing { table: table.clone(), since, last: now });
        since.elapsed() >= self.timeout
    }
}

fn note(catalog: &Catalog, hindered: &mut HashMap<TableOid, Instant>) {
    let tables = catalog.tables().filter(|table| hindrance(table).is_some());
    let since = |oid| hindered.get(&oid).copied().unwrap_or_else(Instant::now);
    *hindered = tables.map(|table| (table.oid, since(table.oid))).collect();
}
