//! The write that is on its way. It is stored before it is sent, and sent again under the same id until
//! its answer has been stored. So it is neither lost nor applied twice.

use super::changes::Sent;
use super::conflicts::{self, Reason};
use super::dirty_rows::DirtyRows;
use super::file::Tables;
use super::value::Value;
use anyhow::{Context, Result};
use pgwake_protocol::{Accepted, Write};
use rusqlite::{Connection, OptionalExtension};

pub struct Outbox {
    pub write: Write,
    pub sent: Vec<Sent>,
}

impl Outbox {
    pub fn read(db: &Connection) -> Result<Option<Outbox>> {
        let stored = db
            .query_row("SELECT write, sent FROM pgwake_outbox", [], |row| row.try_into())
            .optional()?;
        let parse = |(write, sent): (String, String)| {
            Ok(Outbox { write: serde_json::from_str(&write)?, sent: serde_json::from_str(&sent)? })
        };
        stored.map(parse).transpose()
    }

    pub fn store(&self, db: &Connection) -> Result<()> {
        let row = (serde_json::to_string(&self.write)?, serde_json::to_string(&self.sent)?);
        Ok(db.execute("INSERT INTO pgwake_outbox VALUES (?, ?)", row).map(drop)?)
    }

    pub fn clear(db: &Connection) -> Result<()> {
        Ok(db.execute("DELETE FROM pgwake_outbox", []).map(drop)?)
    }
}

/// What was sent is now the base. Whatever a program has changed since is the next edit.
pub fn accept(db: &Connection, tables: &Tables, sent: &[Sent], accepted: &Accepted) -> Result<()> {
    let id = accepted.id.to_string();
    let mut known = Vec::new();
    for sent in sent {
        let Some(dirty_rows) = tables.get(&sent.table).map(|table| DirtyRows::of(db, table)) else {
            continue;
        };
        // First of all, since the server may give a row the key that another of these has here.
        let anchor = match sent.is_provisional {
            true => dirty_rows.make_new(dirty_rows.edit(sent.anchor)?.place)?,
            false => sent.anchor,
        };
        known.push((dirty_rows, anchor, sent));
    }
    for (dirty_rows, anchor, Sent { row, is_provisional, change, .. }) in known {
        let table = dirty_rows.table;
        let Some(row) = row else {
            dirty_rows.set_base(anchor, None)?;
            continue;
        };
        let key = serde_json::from_str(
            accepted.keys.get(*change).context("the server left out a key")?.get(),
        )?;
        // A policy can hide a new row from its own writer, who then does not learn its key.
        let key = Some(table.decode_key(&key)?).filter(|key| !key.contains(&Value::Null));
        let (key, local_key) = (key.unwrap_or_else(|| table.key_of(row)), table.key_of(row));
        if *is_provisional && key != local_key {
            let sql = "INSERT OR REPLACE INTO pgwake_keys VALUES (?, ?, ?)";
            db.prepare_cached(sql)?.execute((&table.name.0, &local_key[0], &key[0]))?;
        }
        dirty_rows.rebase(
            anchor,
            &key,
            &table.with_version(row.clone(), Value::Text(id.clone())),
        )?;
    }
    Ok(db.execute("INSERT OR IGNORE INTO pgwake_accepted VALUES (?)", [id]).map(drop)?)
}

/// Returns how many conflicts that makes.
pub fn give_up(db: &Connection, tables: &Tables, sent: &[Sent]) -> Result<usize> {
    let reason = Reason::new(
        "unknown",
        "it was sent so long ago that the server has forgotten whether it took it",
    );
    let known = sent.iter().filter_map(|sent| Some((tables.get(&sent.table)?, sent.anchor)));
    known.map(|(table, anchor)| conflicts::refuse(db, table, anchor, &reason)).sum()
}
