//! Tells whether a migration may have changed a table's values and left their versions.
//!
//! That takes a change to a column, or to the stamp trigger, and so to their rows in Postgres's
//! catalog. Our own reading of it can be a second old.

use super::digest::short_hash;
use super::failure::Failure;
use super::step::PlannedChange;
use crate::catalog::TableOid;
use crate::postgres::{Session, Text};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

/// The subqueries hide how short the arrays are, or Postgres would plan it anew each time.
pub const VERSIONS: &str = "
    select target, array(select xmin::text from pg_attribute
                         where attrelid = target and attnum > 0 order by attnum),
           array(select xmin::text from pg_trigger
                 where tgrelid = any ((select $2::oid[])::oid[]) and tgname = 'zz_pgwake_stamp'
                   and coalesce(pg_partition_root(tgrelid)::oid, tgrelid) = target order by tgrelid)
    from unnest((select $1::oid[])) target";

/// A stored format: how many columns the table had, and a hash. So a new column does not count.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Layout(usize, u64);

#[derive(PartialEq)]
pub struct Layouts(HashMap<TableOid, Versions>);

#[derive(PartialEq)]
struct Versions {
    columns: Vec<String>,
    stamps: Vec<String>,
}

impl Layouts {
    pub async fn read(session: &Session, steps: &[PlannedChange]) -> Result<Layouts, Failure> {
        let mut tables = BTreeMap::new();
        tables.extend(steps.iter().map(|step| (step.target.table.oid.0, &step.target.table)));
        let parts = tables.values().flat_map(|table| {
            table.partitions.iter().map(|partition| partition.oid.0).chain([table.oid.0])
        });
        let oids = [Text::array(tables.keys()), Text::array(parts)];
        let mut layouts = HashMap::new();
        for row in session.rows(VERSIONS, &oids).await? {
            let versions = Versions { columns: row.try_get(1)?, stamps: row.try_get(2)? };
            layouts.insert(TableOid(row.try_get(0)?), versions);
        }
        Ok(Layouts(layouts))
    }

    pub fn of(&self, table: TableOid) -> Option<Layout> {
        self.up_to(table, self.0.get(&table)?.columns.len())
    }

    pub fn still_has(&self, table: TableOid, earlier: &Layout) -> bool {
        self.up_to(table, earlier.0).as_ref() == Some(earlier)
    }

    fn up_to(&self, table: TableOid, count: usize) -> Option<Layout> {
        let Versions { columns, stamps } = self.0.get(&table)?;
        Some(Layout(count, short_hash(&(columns.get(..count)?, stamps))))
    }
}
