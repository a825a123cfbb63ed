//! The writes that are on their way. They are stored before they are sent, and sent again under the same ids until
//! their answers have been stored. So none is lost or applied twice.

use super::changes::Sent;
use super::conflicts::{self, Reason};
use super::dirty_rows::DirtyRows;
use super::file::Tables;
use super::table::Table;
use super::tally::Tally;
use super::value::Value;
use anyhow::{Context, Result};
use pgwake_protocol::{Accepted, Code, Rejected, Response, TxnId, Write};
use rusqlite::Connection;

pub struct Outbox {
    pub write: Write,
    pub sent: Vec<Sent>,
}

pub enum Answer {
    Accepted(Accepted),
    /// It has done nothing.
    Rejected(Rejected),
    /// It may have been applied before, so its edits must not be sent again.
    Doubtful(Reason),
}

impl Answer {
    pub fn of(response: Response) -> Option<(TxnId, Answer)> {
        Some(match response {
            Response::TxnAccepted(accepted) => (accepted.id, Answer::Accepted(accepted)),
            // With no change at fault and no error from Postgres, it is the id that is invalid.
            Response::TxnRejected(Rejected {
                id,
                code: Code::Invalid,
                change: None,
                sqlstate: None,
                ..
            }) => (id, Answer::Doubtful(Reason::copied())),
            Response::TxnRejected(rejected) => (rejected.id, Answer::Rejected(rejected)),
            Response::TxnUnknown { id } => {
                let message = "it is so old that the server has forgotten whether it took it, from this file or a copy";
                (id, Answer::Doubtful(Reason::new("unknown", message)))
            }
            _ => return None,
        })
    }
}

impl Outbox {
    pub fn read(db: &Connection) -> Result<Vec<Outbox>> {
        let mut statement = db.prepare("SELECT write, sent FROM pgwake_outbox ORDER BY rowid")?;
        let parse = |stored: rusqlite::Result<(String, String)>| {
            let (write, sent) = stored?;
            Ok(Outbox { write: serde_json::from_str(&write)?, sent: serde_json::from_str(&sent)? })
        };
        statement.query_map([], |row| row.try_into())?.map(parse).collect()
    }

    pub fn store(&self, db: &Connection) -> Result<()> {
        let row = (serde_json::to_string(&self.write)?, serde_json::to_string(&self.sent)?);
        Ok(db.prepare_cached("INSERT INTO pgwake_outbox VALUES (?, ?)")?.execute(row).map(drop)?)
    }
}

/// Stores the answer to each write, and empties the outbox.
pub fn settle(
    db: &Connection,
    tables: &Tables,
    sent: &[Vec<Sent>],
    answers: &[Answer],
) -> Result<Tally> {
    let (mut tally, mut accepted) = (Tally::default(), Vec::new());
    for (sent, answer) in sent.iter().zip(answers) {
        for sent in sent {
            let Some(table) = tables.get(&sent.table) else { continue };
            match answer {
                Answer::Accepted(answer) if !sent.is_marker => accepted.push((table, sent, answer)),
                Answer::Doubtful(reason) => tally.conflicts += give_up(db, table, sent, reason)?,
                _ => {}
            }
        }
    }
    tally.sent = accepted.len();
    tally.conflicts += accept(db, &accepted)?;
    db.execute("DELETE FROM pgwake_outbox", [])?;
    Ok(tally)
}

/// What was sent is now the base. Whatever a program has changed since is the next edit. Returns how many conflicts it recorded.
fn accept(db: &Connection, all: &[(&Table, &Sent, &Accepted)]) -> Result<usize> {
    let (mut known, mut count) = (Vec::new(), 0);
    for &(table, sent, accepted) in all {
        let dirty_rows = DirtyRows::of(db, table);
        // First of all, since the server may give a row the key that another of these has here.
        let anchor = match sent.is_provisional {
            true => dirty_rows.make_new(dirty_rows.edit(sent.anchor)?.place)?,
            false => sent.anchor,
        };
        known.push((dirty_rows, anchor, sent, accepted));
    }
    for (dirty_rows, anchor, Sent { row, is_provisional, change, .. }, accepted) in known {
        let id = accepted.id.to_string();
        db.prepare_cached("INSERT OR IGNORE INTO pgwake_accepted VALUES (?)")?.execute([&id])?;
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
        if key != local_key && dirty_rows.edit(anchor)?.base.is_none() {
            // A copy of the file has sent it, and the stream has brought it here under the server's key.
            let twin = dirty_rows.mark_dirty(&key)?;
            if dirty_rows.edit(twin)?.base.is_some() {
                count += conflicts::refuse(db, table, twin, &Reason::copied())?;
                dirty_rows.vacate(twin)?;
            }
        }
        if !table.has_versions() {
            let sql = "INSERT OR REPLACE INTO pgwake_accepted VALUES (?)";
            db.prepare_cached(sql)?.execute([table.row_name(&key)?])?;
        }
        dirty_rows.rebase(anchor, &key, &table.with_version(row.clone(), Value::Text(id)))?;
    }
    Ok(count)
}

/// Returns how many conflicts that makes.
fn give_up(db: &Connection, table: &Table, sent: &Sent, reason: &Reason) -> Result<usize> {
    let edit = DirtyRows::of(db, table).edit(sent.anchor)?;
    // The row was made and deleted here, and the server may have it.
    if sent.is_marker && edit.base.is_none() && edit.local.is_none() {
        return conflicts::record(db, table, &edit, reason).map(|()| 1);
    }
    conflicts::refuse(db, table, sent.anchor, reason)
}
