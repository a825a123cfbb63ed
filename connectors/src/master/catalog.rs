//! The tables that are served, and those from which changes cascade to them, as MySQL has them today.

use super::column::Column;
use super::options::Tables;
use super::table::{Table, public_name};
use crate::mysql::cascade::{Cascade, Cascades, reach};
use crate::mysql::connection::{Connection, quoted};
use crate::mysql::foreign_keys::{self, Reference};
use crate::mysql::statement::Scope;
use crate::mysql::{catalog, dump, labels};
use anyhow::Result;
use pgwake_protocol::{Code, ForeignKey, ProtocolError, TableName};
use pgwake_serving::digest::short_digest_of;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

pub struct Catalog {
    /// Its tables are all those of this database whose changes matter.
    pub scope: Scope,
    pub cascades: Cascades,
    /// Those of `scope` that can be read, by their names in MySQL.
    tables: BTreeMap<String, Rc<Table>>,
    /// Each table that was named, or why it cannot be served.
    pub served: BTreeMap<TableName, Result<Rc<Table>, ProtocolError>>,
    pub storage: Storage,
    /// Of all this.
    pub digest: u64,
    /// When it was first read so.
    pub since: Instant,
}

/// For each table of the database: its engine, when it was made, and whether its counter has passed the
/// signed numbers. The time tells of a restore that the binlog does not have.
pub type Storage = BTreeMap<String, (String, String, bool)>;

pub async fn storage(connection: &mut Connection, tables: &[String]) -> Result<Storage> {
    let names = Vec::from_iter(tables.iter().map(|name| catalog::name_is("table_name", name)));
    let sql = format!(
        "SELECT table_name, engine, CAST(coalesce(create_time, '') AS CHAR), coalesce(auto_increment, 0) > {}
         FROM information_schema.tables WHERE table_schema = database() AND table_type = 'BASE TABLE' AND ({})",
        1_u64 << 63,
        names.join(" OR ")
    );
    let rows = connection.rows::<(String, String, String, bool)>(&sql).await?;
    Ok(rows
        .into_iter()
        .map(|(name, engine, made, is_huge)| (name, (engine, made, is_huge)))
        .collect())
}

impl Catalog {
    pub async fn read(connection: &mut Connection, named: &Tables) -> Result<Catalog> {
        let mut scope = Scope::read(connection, Vec::new()).await?;
        let (mut columns, mut keys) =
            (catalog::columns(connection, None).await?, catalog::keys(connection).await?);
        let spelled = |name: &String| {
            columns.keys().find(|own| scope.is_same(own, name)).unwrap_or(name).clone()
        };
        let [served, writable] = [&named.all, &named.writable]
            .map(|names| BTreeSet::from_iter(names.iter().map(spelled)));
        let (references, cascades) = foreign_keys::read(connection).await?;
        let cascades = cascades.reaching(|table| served.contains(table));
        let parents = cascades.all.iter().map(|cascade| &cascade.parent);
        scope.tables = Vec::from_iter(BTreeSet::from_iter(served.iter().chain(parents).cloned()));
        let storage = storage(connection, &scope.tables).await?;
        columns.retain(|name, _| scope.tables.contains(name) && storage.contains_key(name));
        // Grants on some columns hide the others.
        columns.retain(|name, columns| {
            let mut keys = cascades
                .all
                .iter()
                .filter(|cascade| cascade.parent == *name)
                .flat_map(|cascade| cascade.places.iter().zip(&cascade.parent_columns));
            keys.all(|(place, name)| {
                columns.get(*place).is_some_and(|column| column.named.name == *name)
            })
        });
        learn_labels(connection, &mut columns).await?;

        let mut tables = BTreeMap::new();
        for (name, sources) in columns {
            let readings =
                sources.iter().map(|source| dump::reading(source, &scope.charsets)).collect();
            let columns = Vec::from_iter(
                sources.into_iter().map(|source| Column::new(source, storage[&name].2)),
            );
            let key = keys.remove(&name).unwrap_or_default();
            let table = Table {
                key: key
                    .iter()
                    .filter_map(|part| columns.iter().position(|column| column.name == *part))
                    .collect(),
                columns,
                readings,
                fingerprint: 0,
                foreign_keys: foreign_keys_of(&name, &references, &served),
                is_writable: writable.contains(&name),
                name: name.clone(),
            };
            tables.insert(name, table);
        }
        let definitions = BTreeMap::from_iter(
            tables.iter().map(|(name, table)| (name.clone(), definition(table, &storage))),
        );
        for (name, table) in &mut tables {
            let reaching = cascades.clone().reaching(|table| table == name).all;
            let parents = Vec::from_iter(
                reaching.iter().map(|cascade| (cascade, definitions.get(&cascade.parent))),
            );
            table.fingerprint = short_digest_of(&(definitions[name], parents));
        }
        let tables =
            BTreeMap::from_iter(tables.into_iter().map(|(name, table)| (name, Rc::new(table))));
        let details = tables.values().map(|table| {
            let labels = Vec::from_iter(table.columns.iter().map(|column| &column.source.named));
            (&table.name, table.fingerprint, &table.foreign_keys, labels)
        });
        let digest = short_digest_of(&(Vec::from_iter(details), &storage, cascades.are_logged));
        let served = served
            .iter()
            .map(|name| (public_name(name), servable(name, &tables, &storage, &cascades)))
            .collect();
        Ok(Catalog { scope, cascades, tables, served, storage, digest, since: Instant::now() })
    }

    /// By its name in MySQL. It has a key.
    pub fn table(&self, name: &str) -> Option<&Rc<Table>> {
        self.tables.get(name).filter(|table| !table.key.is_empty())
    }

    pub fn served(&self, name: &TableName) -> Result<Rc<Table>, ProtocolError> {
        let unknown =
            || Err(Code::Forbidden.because(format!("table \"{name:.200}\" is not served")));
        self.served.get(name).cloned().unwrap_or_else(unknown)
    }

    pub fn has(&self, table: &Table) -> bool {
        self.table(&table.name).is_some_and(|own| own.fingerprint == table.fingerprint)
    }

    /// Its name here, if its changes matter.
    pub fn watched(&self, database: &str, table: &str) -> Option<&String> {
        let name = self.scope.qualified(database, table);
        self.scope.tables.iter().find(|own| self.scope.is_same(own, &name))
    }

    pub fn cascades_from(&self, table: &str) -> impl Iterator<Item = &Cascade> {
        self.cascades.all.iter().filter(move |cascade| cascade.parent == table)
    }

    /// The tables that a change to this one may cascade to.
    pub fn below(&self, table: &str) -> BTreeSet<&String> {
        reach(&self.cascades.all, self.cascades_from(table))
    }
}

fn definition(table: &Table, storage: &Storage) -> u64 {
    let columns = table
        .columns
        .iter()
        .map(|column| (column.describe(), &column.source.definition, &column.source.collation));
    short_digest_of(&(&table.name, Vec::from_iter(columns), &table.key, &storage[&table.name]))
}

/// The binlog has only a label's number, unless it has full metadata.
async fn learn_labels(
    connection: &mut Connection,
    tables: &mut BTreeMap<String, Vec<catalog::Column>>,
) -> Result<()> {
    if connection.value("SELECT @@GLOBAL.binlog_row_metadata").await? != "FULL" {
        for (table, columns) in tables {
            for column in columns.iter_mut().filter(|column| column.named.has_unknown_labels()) {
                // Without them, a change to such a row only costs a reload.
                let _ =
                    labels::read(connection, table, &mut column.named, column.data_type == "set")
                        .await;
            }
        }
    }
    Ok(())
}

fn foreign_keys_of(
    table: &str,
    references: &[Reference],
    served: &BTreeSet<String>,
) -> Vec<ForeignKey> {
    let own = references.iter().filter(|key| key.child == table && served.contains(&key.parent));
    let describe = |key: &Reference| ForeignKey {
        columns: key.columns.clone(),
        table: public_name(&key.parent),
        references: key.parent_columns.clone(),
        on_update: key.on_update,
        on_delete: key.on_delete,
    };
    own.map(describe).collect()
}

fn servable(
    name: &str,
    tables: &BTreeMap<String, Rc<Table>>,
    storage: &Storage,
    cascades: &Cascades,
) -> Result<Rc<Table>, ProtocolError> {
    let Some(table) = tables.get(name) else {
        let message = format!(
            "table \"{name}\" does not exist, is a view, or is not granted to MySQL's user"
        );
        return Err(Code::Forbidden.because(message));
    };
    let visible = cascades.clone().reaching(|table| table == name).require_visible();
    visible.map_err(|error| Code::Unsupported.because(error.to_string()))?;
    let fault = if table.key.is_empty() {
        format!(
            "has no primary key: ALTER TABLE {} ADD row_id bigint AUTO_INCREMENT PRIMARY KEY INVISIBLE",
            quoted(name)
        )
    } else if storage[name].0 != "InnoDB" {
        format!("has no transactions: ALTER TABLE {} ENGINE = InnoDB", quoted(name))
    } else if table.place("curTxnId").or(table.place("prvTxnId")).is_some() {
        "has a column \"curTxnId\" or \"prvTxnId\", which clients would take for a version: rename it".into()
    } else {
        return Ok(table.clone());
    };
    Err(Code::Unsupported.because(format!("table \"{name}\" {fault}")))
}
