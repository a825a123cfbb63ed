//! The tables in ClickHouse that take a history.

use super::server::{Server, text};
use super::types::{ALL_DAYS, Type, USUAL_DAYS};
use anyhow::{Result, ensure};

pub const ACTION: &str = "changelog_action";
pub const TIME: &str = "changelog_event_created_at";
pub const SERVER: &str = "changelog_gtid_server_id";
pub const TRANSACTION: &str = "changelog_gtid_transaction_id";
pub const EVENT: &str = "changelog_gtid_transaction_event_number";
/// The action and the server of a row that a dump wrote.
pub const DUMP: &str = "dump";

/// In the order in which they are written.
pub const CHANGELOG: [(&str, &str); 6] = [
    (ACTION, "LowCardinality(String)"),
    (TIME, "DateTime64(9)"),
    (SERVER, "LowCardinality(String)"),
    (TRANSACTION, "UInt64"),
    (EVENT, "UInt32"),
    ("changelog_updated_columns", "Array(LowCardinality(String))"),
];

/// Each column that can be inserted: its table, that table's id, its name, its type, and whether it has a default
/// and is in the sorting key.
type Listed = (String, String, String, String, bool, bool);
pub type Listing = Vec<Listed>;

#[derive(Clone)]
pub struct Target {
    pub name: String,
    pub id: String,
    /// Without the `changelog_` ones.
    pub columns: Vec<TargetColumn>,
}

#[derive(Clone)]
pub struct TargetColumn {
    pub name: String,
    pub type_name: String,
    pub has_default: bool,
    pub is_sorted_by: bool,
    /// `None` if it is not supported.
    pub parsed: Option<Type>,
}

pub async fn listing(server: &Server) -> Result<Listing> {
    let database = text(&server.database);
    let sql = format!(
        "SELECT c.table, toString(t.uuid), c.name, c.type, toBool(c.default_kind != ''), toBool(c.is_in_sorting_key)
         FROM (SELECT table, name, type, position, default_kind, is_in_sorting_key FROM system.columns WHERE database = {database} AND default_kind IN ('', 'DEFAULT')) c
         JOIN (SELECT name, uuid FROM system.tables WHERE database = {database} AND engine NOT LIKE '%View' AND NOT startsWith(name, 'pgwake_')) t ON t.name = c.table
         ORDER BY c.table, c.position"
    );
    server.rows(&sql).await
}

/// Those that are wanted. Also whether another has the columns of a history.
pub async fn targets(
    server: &Server,
    listing: &Listing,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(Vec<Target>, bool)> {
    let sql = "SELECT toString(toDate32OrZero('0001-01-01')) = '0001-01-01' AND startsWith(toString(toDateTime64OrZero('9999-12-31 00:00:00', 0, 'UTC')), '9999')";
    let days = if server.rows::<(u8,)>(sql).await? == [(1,)] { ALL_DAYS } else { USUAL_DAYS };
    let (mut targets, mut has_others) = (Vec::new(), false);
    for rows in listing.chunk_by(|one, other| one.0 == other.0) {
        let (name, id, ..) = &rows[0];
        let column = |(_, _, name, type_name, has_default, is_sorted_by): &Listed| TargetColumn {
            name: name.clone(),
            type_name: type_name.clone(),
            has_default: *has_default,
            is_sorted_by: *is_sorted_by,
            parsed: Type::parse(type_name, &days),
        };
        let (own, columns): (Vec<_>, Vec<_>) = rows
            .iter()
            .map(column)
            .partition(|column| CHANGELOG.iter().any(|(name, _)| *name == column.name));
        if !is_wanted(name) {
            has_others |= own.len() == CHANGELOG.len();
            continue;
        }
        for (wanted, type_name) in CHANGELOG {
            let is_there = own.iter().any(|column| {
                column.name == wanted && column.parsed == Type::parse(type_name, &days)
            });
            ensure!(
                is_there,
                "ClickHouse's table \"{name}\" needs the column {wanted} {type_name}; see --print-schema"
            );
        }
        targets.push(Target { name: name.clone(), id: id.clone(), columns });
    }
    Ok((targets, has_others))
}
