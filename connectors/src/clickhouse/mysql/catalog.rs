//! The tables as MySQL has them today.

use super::connection::Connection;
use super::statement::{Named, labels_of};
use crate::clickhouse::model::{self, Kind, Table};
use anyhow::Result;
use std::collections::BTreeMap;

pub struct Column {
    pub named: Named,
    pub kind: Kind,
    pub nullable: bool,
    pub data_type: String,
    pub charset: Option<String>,
}

/// A condition for `information_schema`.
pub fn is_table(name: &str) -> String {
    format!("table_name = CONVERT(x'{}' USING utf8mb3) COLLATE utf8mb3_bin", hex::encode(name))
}

/// Of one table, or of all.
pub async fn columns(
    connection: &mut Connection,
    table: Option<&str>,
) -> Result<BTreeMap<String, Vec<Column>>> {
    type Row = (String, String, String, String, bool, Option<i64>, Option<i64>, Option<String>);
    let only = table.map_or("true".into(), is_table);
    let sql = &format!("SELECT table_name, column_name, data_type, column_type, is_nullable = 'YES', numeric_precision, numeric_scale, character_set_name
               FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
               WHERE table_schema = database() AND table_type = 'BASE TABLE' AND {only} ORDER BY ordinal_position");
    let mut tables = BTreeMap::<String, Vec<Column>>::new();
    for (table, name, data_type, definition, nullable, precision, scale, charset) in
        connection.rows::<Row>(sql).await?
    {
        let integer = |bits| Kind::Integer { bits, is_signed: !definition.contains("unsigned") };
        let kind = match data_type.as_str() {
            "tinyint" => integer(8),
            "smallint" | "year" => integer(16),
            "mediumint" | "int" => integer(32),
            "bigint" => integer(64),
            "bit" => Kind::Integer { bits: 64, is_signed: false },
            "float" => Kind::Float { bits: 32 },
            "double" => Kind::Float { bits: 64 },
            "decimal" => Kind::decimal(precision.unwrap_or_default(), scale.unwrap_or_default()),
            "date" => Kind::Date,
            "datetime" | "timestamp" => Kind::Timestamp,
            "json" => Kind::Json,
            "time" | "enum" | "set" => Kind::Text,
            _ if charset.as_ref().is_some_and(|charset| charset != "binary") => Kind::Text,
            _ => Kind::Bytes,
        };
        let named = Named { name, labels: labels_of(&definition) };
        tables.entry(table).or_default().push(Column { named, kind, nullable, data_type, charset });
    }
    Ok(tables)
}

pub async fn tables(connection: &mut Connection) -> Result<Vec<Table>> {
    let sql = "SELECT table_name, column_name FROM information_schema.statistics
               WHERE table_schema = database() AND index_name = 'PRIMARY' ORDER BY seq_in_index";
    let keys: Vec<(String, String)> = connection.rows(sql).await?;
    let sql = "SELECT table_name, constraint_name FROM information_schema.referential_constraints
               WHERE constraint_schema = database() AND (update_rule IN ('CASCADE', 'SET NULL') OR delete_rule IN ('CASCADE', 'SET NULL'))";
    let cascades: Vec<(String, String)> = connection.rows(sql).await?;
    let table = |(name, columns): (String, Vec<Column>)| {
        let of_this = |pairs: &[(String, String)]| {
            Vec::from_iter(pairs.iter().filter(|pair| pair.0 == name).map(|pair| pair.1.clone()))
        };
        let warning = |key: &String| {
            format!(
                "MySQL leaves out of its binlog what the foreign key \"{key}\" does to table \"{name}\"; only --force-dump finds those changes"
            )
        };
        let column = |column: Column| model::Column {
            name: column.named.name,
            kind: column.kind,
            nullable: column.nullable,
        };
        let (key, warnings) = (of_this(&keys), of_this(&cascades).iter().map(warning).collect());
        Table { name, columns: columns.into_iter().map(column).collect(), key, warnings }
    };
    Ok(columns(connection, None).await?.into_iter().map(table).collect())
}
