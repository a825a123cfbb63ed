//! A table's rows at a known set of transactions.

use crate::clickhouse::dump::Staging;
use crate::clickhouse::model::Shape;
use crate::clickhouse::repair::keys::{Form, Key, KeyColumn, Selection};
use crate::clickhouse::server::list;
use crate::mysql::catalog;
use crate::mysql::charset::Charsets;
use crate::mysql::connection::{Address, quoted};
use crate::mysql::dump::reading;
use crate::mysql::gtid::GtidSet;
use crate::retry::interrupted;
use anyhow::Result;
use std::rc::Rc;

/// The table's writers wait for as long as we wait for its lock.
const BRIEF_LOCK_WAIT: &str = "SET lock_wait_timeout = 1";
/// With many more, MySQL gives up on the index.
const KEYS_A_QUERY: usize = 1000;

pub async fn dump(address: &Address, table: &str, staging: &mut Staging<'_>) -> Result<GtidSet> {
    let (mut locker, mut reader, name) =
        (address.connect().await?, address.connect().await?, quoted(table));
    // MySQL tells no snapshot's position. While the table is locked, no transaction on it is under way.
    locker.run(&format!("{BRIEF_LOCK_WAIT}; LOCK TABLES {name} READ")).await?;
    reader.run(&format!("{BRIEF_LOCK_WAIT}; START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY; SELECT 1 FROM {name} LIMIT 1")).await?;
    let position = locker.gtids("gtid_executed").await?;
    let sql = format!(
        "SELECT engine FROM information_schema.tables WHERE table_schema = database() AND {}",
        catalog::is_table(table)
    );
    // Other engines have no snapshots, and stay locked.
    if reader.value(&sql).await? == "InnoDB" {
        locker.run("UNLOCK TABLES").await?;
    }

    let columns = catalog::columns(&mut reader, Some(table))
        .await?
        .remove(table)
        .ok_or_else(|| interrupted("it has gone"))?;
    let charsets = Charsets::read(&mut reader).await?;
    let copied = Vec::from_iter(columns.iter().filter(|column| staging.copies(&column.named.name)));
    let (expressions, decoders): (Vec<_>, Vec<_>) =
        copied.iter().map(|column| reading(column, &charsets)).unzip();
    let columns = copied.iter().map(|column| column.named.name.clone()).zip(decoders).collect();
    staging.begin(Rc::new(Shape { table: table.into(), columns })).await?;
    for condition in staging.selection.map_or(vec!["true".into()], conditions) {
        let sql = format!("SELECT {} FROM {name} WHERE {condition}", expressions.join(", "));
        // Two keys that its collation takes for the same find a row twice.
        reader
            .each_row(&sql, async |cells| {
                staging.put(staging.selection.map(|_| cells), Some(cells)).await
            })
            .await?;
    }
    Ok(position)
}

fn conditions(Selection { columns, keys }: &Selection) -> Vec<String> {
    let literal = |(column, part): (&KeyColumn, &String)| match column.form {
        Form::Integer { .. } => part.clone(),
        Form::Text => format!("_utf8mb4 x'{part}'"),
        Form::Bytes => format!("x'{part}'"),
    };
    let names = list(columns.iter().map(|column| quoted(&column.name)));
    let row = |key: &Key| format!("({})", list(columns.iter().zip(key).map(literal)));
    keys.chunks(KEYS_A_QUERY)
        .map(|keys| format!("({names}) IN ({})", list(keys.iter().map(row))))
        .collect()
}
