//! Reads the catalog from Postgres.

use super::{Catalog, Column, Table};
use crate::postgres::value::Encoding;
use crate::postgres::{Session, Text, Visibility, explain};
use crate::protocol::Lsn;
use anyhow::Result;
use serde::Deserialize;
use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;
use tokio_postgres::Statement;
use tokio_postgres::types::Type;

pub struct Reader {
    pub session: Session,
    tables: Statement,
    types: Statement,
}

pub struct Observation {
    pub catalog: Catalog,
    pub visibility: Visibility,
    pub flushed: Lsn,
    pub inserted: Lsn,
    /// Statements that new partitions and column grants call for.
    pub upkeep: Vec<String>,
}

impl Reader {
    pub async fn new(session: Session) -> Result<Reader> {
        session
            .run("set synchronous_commit = local; set plan_cache_mode = force_generic_plan")
            .await?;
        let tables = session.prepare(include_str!("tables.sql")).await.map_err(explain)?;
        let types = session.prepare(TYPES).await.map_err(explain)?;
        Ok(Reader { session, tables, types })
    }

    pub async fn read(&self, roles: &[String]) -> Result<Observation> {
        #[derive(Deserialize)]
        struct Entry {
            #[serde(flatten)]
            table: Table,
            upkeep: Vec<String>,
        }

        let row = self.session.query_one(&self.tables, &[&roles]).await.map_err(explain)?;
        let entries: Vec<Entry> = serde_json::from_str(row.try_get(3)?)?;
        let columns = entries.iter().flat_map(|entry| &entry.table.columns);
        let oids: Vec<u32> = columns.map(|column| column.type_oid).collect();
        let types = self.session.query_one(&self.types, &[&oids]).await.map_err(explain)?;
        let types = Types(serde_json::from_str(types.try_get(0)?)?);

        let (mut tables, mut all_upkeep) = (Vec::new(), Vec::new());
        for Entry { mut table, upkeep } in entries {
            for column in &mut table.columns {
                column.encoding = types.encoding(column.type_oid);
                types.push_revision(column.type_oid, &mut table.revision);
            }
            tables.push(Arc::new(table));
            all_upkeep.extend(upkeep);
        }
        Ok(Observation {
            catalog: tables.into(),
            visibility: row.try_get::<_, &str>(0)?.parse()?,
            flushed: row.try_get::<_, &str>(1)?.parse()?,
            inserted: row.try_get::<_, &str>(2)?.parse()?,
            upkeep: all_upkeep,
        })
    }
}

/// Describes columns that a table no longer has, from their names, type OIDs and modifiers.
pub async fn describe_columns(
    session: &Session,
    columns: &[(String, u32, i32)],
) -> Result<Vec<Column>> {
    let parameters = [
        Text::array(columns.iter().map(|(_, oid, _)| oid)),
        Text::array(columns.iter().map(|(_, _, modifier)| modifier)),
    ];
    let types =
        Types(serde_json::from_str(session.row(TYPES, &parameters[..1]).await?.try_get(0)?)?);
    let sql =
        "select array(select format_type(t, m) from unnest($1::oid[], $2::integer[]) u (t, m))";
    let type_names: Vec<String> = session.row(sql, &parameters).await?.try_get(0)?;
    let described =
        columns.iter().zip(type_names).map(|((name, oid, modifier), type_name)| Column {
            name: name.clone(),
            type_oid: *oid,
            type_modifier: *modifier,
            type_name,
            encoding: types.encoding(*oid),
            nullable: true,
            generated: false,
        });
    Ok(described.collect())
}

const TYPES: &str = include_str!("types.sql");

struct Types(HashMap<u32, TypeEntry>);

#[derive(Deserialize)]
struct TypeEntry {
    base: Option<u32>,
    element: Option<u32>,
    delimiter: u8,
    /// A composite's attribute types, or a range's subtype.
    members: Vec<u32>,
    labels: Option<String>,
}

impl Types {
    fn encoding(&self, oid: u32) -> Encoding {
        match self.0.get(&oid) {
            Some(TypeEntry { base: Some(base), .. }) => self.encoding(*base),
            Some(TypeEntry { element: Some(element), .. }) => Encoding::Array {
                element: Box::new(self.encoding(*element)),
                delimiter: self.0.get(element).map_or(b',', |entry| entry.delimiter),
            },
            _ => match Type::from_oid(oid) {
                Some(Type::BOOL) => Encoding::Boolean,
                Some(Type::INT2 | Type::INT4 | Type::FLOAT4 | Type::FLOAT8) => Encoding::Number,
                Some(Type::INT8 | Type::NUMERIC) => Encoding::Decimal,
                Some(Type::JSON | Type::JSONB) => Encoding::Json,
                Some(Type::TIMESTAMP | Type::TIMESTAMPTZ) => Encoding::Timestamp,
                _ => Encoding::Text,
            },
        }
    }

    /// Appends all that `ALTER TYPE` can change about the text of this type's values.
    fn push_revision(&self, oid: u32, revision: &mut String) {
        let Some(entry) = self.0.get(&oid) else { return };
        if entry.labels.is_some() || !entry.members.is_empty() {
            let _ = write!(
                revision,
                " {}{:?}",
                entry.labels.as_deref().unwrap_or_default(),
                entry.members
            );
        }
        for part in entry.base.iter().chain(&entry.element).chain(&entry.members) {
            self.push_revision(*part, revision);
        }
    }
}
