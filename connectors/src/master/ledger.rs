//! The table that keeps each write's first outcome. It is a stored format.
//!
//! A write's row comes first in its transaction. That makes a second sending wait, and carries the
//! write's id through the binlog.

use super::cascade::Cascaded;
use super::literal::Literal;
use crate::mysql::connection::{Connection, Refusal};
use crate::values::Cell;
use anyhow::{Context, Result};
use pgwake_protocol::{Rejected, TxnId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

pub const TABLE: &str = "pgwake_writes";
/// `cascaded` is set only within a transaction, for the sake of the binlog.
const DEFINITION: &str = "CREATE TABLE pgwake_writes (id binary(16) PRIMARY KEY, digest binary(32) NOT NULL, outcome longblob, \
    cascaded longblob, received timestamp NOT NULL DEFAULT CURRENT_TIMESTAMP) ENGINE = InnoDB COMMENT 'pgwake format 1'";
const COMMENT: &str = "pgwake format 1";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Accepted {
        keys: Vec<Box<RawValue>>,
    },
    /// Without `current`, which may be large.
    Rejected(Box<Rejected>),
}

pub enum Claim {
    /// Its transaction is open.
    New,
    /// Another write has this id.
    Taken,
    Known(Outcome),
}

fn is_row(TxnId(id): TxnId) -> String {
    format!("id = x'{}'", id.simple())
}

/// Makes it if it is missing. Returns false if a table of its name has another format.
pub async fn provide(connection: &mut Connection) -> Result<bool> {
    let sql = format!(
        "SELECT table_comment FROM information_schema.tables WHERE table_schema = database() AND table_name = '{TABLE}'"
    );
    match connection.rows::<String>(&sql).await?.pop() {
        Some(comment) => Ok(comment == COMMENT),
        None => connection.run(DEFINITION).await.map(|()| true),
    }
}

/// `digest` is in hex. Triggers find `subject` in `@pgwake_sub`.
pub async fn claim(
    connection: &mut Connection,
    id: TxnId,
    digest: &str,
    subject: &Literal,
) -> Result<Claim> {
    let sql = format!(
        "SET @pgwake_sub = {subject}; BEGIN; INSERT INTO {TABLE} SET {}, digest = x'{digest}'; SAVEPOINT claimed",
        is_row(id)
    );
    match connection.run(&sql).await {
        Err(error) if error.downcast_ref().is_some_and(Refusal::is_duplicate_key) => {}
        Ok(()) => return Ok(Claim::New),
        // It may have been dropped with all the other tables. Then the next attempt succeeds.
        Err(error) => return provide(connection).await.and(Err(error)),
    }
    connection.run("ROLLBACK").await?;
    look_up(connection, id, digest).await?.context("a write has just been deleted from the ledger")
}

pub async fn look_up(
    connection: &mut Connection,
    id: TxnId,
    digest: &str,
) -> Result<Option<Claim>> {
    let sql = format!("SELECT digest = x'{digest}', outcome FROM {TABLE} WHERE {}", is_row(id));
    let row = connection.rows::<(bool, Option<Vec<u8>>)>(&sql).await?.pop();
    Ok(match row {
        Some((true, outcome)) => {
            Some(Claim::Known(serde_json::from_slice(&outcome.unwrap_or_default())?))
        }
        other => other.map(|_| Claim::Taken),
    })
}

/// Undoes all but the claim.
pub async fn undo(connection: &mut Connection) -> Result<()> {
    connection.run("ROLLBACK TO claimed").await
}

/// For the change that comes next.
pub async fn announce(connection: &mut Connection, id: TxnId, cascaded: &Cascaded) -> Result<()> {
    let json = hex::encode(serde_json::to_vec(cascaded)?);
    connection.run(&format!("UPDATE {TABLE} SET cascaded = x'{json}' WHERE {}", is_row(id))).await
}

pub async fn commit(connection: &mut Connection, id: TxnId, outcome: &Outcome) -> Result<()> {
    let json = hex::encode(serde_json::to_vec(outcome)?);
    connection
        .run(&format!(
            "UPDATE {TABLE} SET outcome = x'{json}', cascaded = NULL WHERE {}; COMMIT",
            is_row(id)
        ))
        .await
}

/// From the binlog, which leaves out the zeros at the end of an id.
pub fn read_row(cells: &[Cell<'_>]) -> (Option<TxnId>, Option<Cascaded>) {
    let cell = |place: usize| cells.get(place).copied().flatten();
    let id = cell(0).map(|bytes| {
        TxnId(Uuid::from_bytes(std::array::from_fn(|place| bytes.get(place).copied().unwrap_or(0))))
    });
    (id, cell(3).and_then(|json| serde_json::from_slice(json).ok()))
}
