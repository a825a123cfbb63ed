//! The tables as MySQL has them today.

use super::connection::Connection;
use super::labels::WIDE_CHARSETS;
use super::statement::{Named, labels_of};
use crate::values::Kind;
use anyhow::Result;
use std::collections::BTreeMap;

#[derive(Clone)]
pub struct Column {
    pub named: Named,
    pub kind: Kind,
    pub nullable: bool,
    pub data_type: String,
    /// Its whole type, such as `int unsigned`.
    pub definition: String,
    pub charset: Option<String>,
    pub collation: Option<String>,
    pub default: Option<Vec<u8>>,
    /// Words such as `auto_increment` and `STORED GENERATED`.
    pub extra: String,
}

/// A condition for `information_schema`.
pub fn name_is(column: &str, name: &str) -> String {
    format!("{column} = _utf8mb3 x'{}'", hex::encode(name))
}

pub fn is_table(name: &str) -> String {
    name_is("table_name", name) + " COLLATE utf8mb3_bin"
}

/// Of one table, or of all.
pub async fn columns(
    connection: &mut Connection,
    table: Option<&str>,
) -> Result<BTreeMap<String, Vec<Column>>> {
    type Text = Option<String>;
    type Row = (
        String,
        String,
        String,
        String,
        bool,
        Option<i64>,
        Option<i64>,
        Text,
        Text,
        Option<Vec<u8>>,
        String,
    );
    let only = table.map_or("true".into(), is_table);
    let sql = &format!("SELECT table_name, column_name, data_type, column_type, is_nullable = 'YES', numeric_precision, numeric_scale,
                      character_set_name, collation_name, column_default, extra
               FROM information_schema.columns JOIN information_schema.tables USING (table_schema, table_name)
               WHERE table_schema = database() AND table_type = 'BASE TABLE' AND {only} ORDER BY ordinal_position");
    let mut tables = BTreeMap::<String, Vec<Column>>::new();
    for (
        table,
        name,
        data_type,
        definition,
        nullable,
        precision,
        scale,
        charset,
        collation,
        default,
        extra,
    ) in connection.rows::<Row>(sql).await?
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
        let mut named = Named { name, labels: labels_of(&definition) };
        if charset.as_deref().is_some_and(|charset| WIDE_CHARSETS.contains(&charset)) {
            named.doubt_labels();
        }
        let column = Column {
            named,
            kind,
            nullable,
            data_type,
            definition,
            charset,
            collation,
            default,
            extra,
        };
        tables.entry(table).or_default().push(column);
    }
    Ok(tables)
}

/// The columns of each table's primary key.
pub async fn keys(connection: &mut Connection) -> Result<BTreeMap<String, Vec<String>>> {
    let sql = "SELECT table_name, column_name FROM information_schema.statistics
               WHERE table_schema = database() AND index_name = 'PRIMARY' ORDER BY seq_in_index";
    let mut keys = BTreeMap::<String, Vec<String>>::new();
    for (table, column) in connection.rows(sql).await? {
        keys.entry(table).or_default().push(column);
    }
    Ok(keys)
}
