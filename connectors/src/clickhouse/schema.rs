//! The tables that `--print-schema` suggests. No I/O.

use super::destination::{CHANGELOG, TIME, TRANSACTION};
use super::model::{Column, Kind, Table};
use super::rules::Rules;
use super::server::{list, quoted};

/// `name` is quoted.
pub fn definition(name: &str, table: &Table, rules: &Rules) -> String {
    let column = |column: &Column| {
        let treatment = rules.treatment(&table.name, &column.name, Some(column), None);
        let is_text = rules.hashes(&treatment, &column.kind) || treatment.is_yaml;
        let element = if is_text { "String".into() } else { type_name(column.kind.element()) };
        let type_name = match (&column.kind, column.nullable) {
            // ClickHouse has no array that is NULL, so that is kept as JSON.
            (Kind::List(_), true) => "Nullable(String)".into(),
            (Kind::List(_), false) => format!("Array(Nullable({element}))"),
            (_, true) => format!("Nullable({element})"),
            (_, false) => element,
        };
        format!("{} {type_name}", quoted(&column.name))
    };
    let is_wanted = |column: &&Column| !["curTxnId", "prvTxnId"].contains(&column.name.as_str());
    let lines = table.columns.iter().filter(is_wanted).map(column);
    let lines = lines.chain(CHANGELOG.map(|(name, type_name)| format!("{name} {type_name}")));
    let index = format!("INDEX changelog_transaction {TRANSACTION} TYPE minmax GRANULARITY 1");
    let is_sortable = |name: &&String| {
        table.columns.iter().any(|column| {
            column.name == **name && !column.nullable && !matches!(column.kind, Kind::List(_))
        })
    };
    format!(
        "CREATE TABLE {name} (\n  {}\n) ENGINE = MergeTree PARTITION BY toYYYYMM({TIME}) ORDER BY ({})\n  SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;",
        Vec::from_iter(lines.chain([index])).join(",\n  "),
        list(table.key.iter().filter(is_sortable).map(|name| quoted(name)).chain([TIME.into()])),
    )
}

fn type_name(kind: &Kind) -> String {
    match kind {
        Kind::Boolean => "Bool".into(),
        Kind::Integer { bits, is_signed } => {
            format!("{}Int{bits}", if *is_signed { "" } else { "U" })
        }
        Kind::Float { bits } => format!("Float{bits}"),
        Kind::Decimal(Some((precision, scale))) => format!("Decimal({precision}, {scale})"),
        Kind::Date => "Date32".into(),
        Kind::Timestamp => "DateTime64(6, 'UTC')".into(),
        Kind::Uuid => "UUID".into(),
        Kind::Decimal(None) | Kind::Text | Kind::Bytes | Kind::Json | Kind::List(_) => {
            "String".into()
        }
    }
}
