//! A program's own triggers fire for the server's changes too, as a search index needs. But they may
//! not write to a synced table then: whatever they write there, they wrote where the change was made.

use super::table::Table;
use anyhow::{Error, Result, anyhow, ensure};
use parking_lot::Mutex;
use pgwake_protocol::TableName;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use rusqlite::{Connection, ErrorCode, Params};
use std::collections::HashSet;
use std::sync::Arc;

#[derive(Default)]
struct Watch {
    tables: HashSet<String>,
    /// The last trigger that would have deleted, and from which table.
    denied: Option<(String, String)>,
}

pub struct Guard(Arc<Mutex<Watch>>);

impl Guard {
    pub fn install(db: &mut Connection) -> Result<Guard> {
        let shared = Arc::<Mutex<Watch>>::default();
        let guard = Guard(shared.clone());
        db.authorizer(Some(move |AuthContext { action, accessor, .. }: AuthContext<'_>| {
            let (Some(trigger), mut watch) = (accessor, shared.lock()) else {
                return Authorization::Allow;
            };
            match action {
                AuthAction::Insert { table_name } | AuthAction::Update { table_name, .. }
                    if watch.tables.contains(table_name) =>
                {
                    Authorization::Ignore
                }
                // SQLite has no way to pass over a DELETE.
                AuthAction::Delete { table_name } if watch.tables.contains(table_name) => {
                    watch.denied = Some((trigger.into(), table_name.into()));
                    Authorization::Deny
                }
                _ => Authorization::Allow,
            }
        }))?;
        Ok(guard)
    }

    pub fn cover(&self, table: &TableName) {
        self.0.lock().tables.insert(table.0.clone());
    }

    /// Names the program's triggers in an error that they have caused.
    pub fn blame(&self, db: &Connection, error: Error) -> Error {
        let denied = self.0.lock().denied.take();
        match (error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code), denied) {
            (Some(ErrorCode::AuthorizationForStatementDenied), Some((trigger, table))) => anyhow!(
                "your trigger \"{trigger}\" deletes from the synced table \"{table}\", which it would do for the server's changes too; drop it, and delete there in the program or by a foreign key"
            ),
            (Some(ErrorCode::ConstraintViolation), _) => {
                let sql = "SELECT group_concat(name, ', ') FROM sqlite_master
                           WHERE type = 'trigger' AND name NOT GLOB 'pgwake_*' AND tbl_name COLLATE NOCASE IN (SELECT name FROM pgwake_tables)";
                match db.query_row(sql, [], |row| row.get::<_, String>(0)) {
                    Ok(names) => error.context(format!(
                        "one of your triggers ({names}) fails on the server's change"
                    )),
                    Err(_) => error,
                }
            }
            _ => error,
        }
    }
}

/// SQLite reports no error for a change that a trigger has skipped.
pub fn require_obeyed(table: &Table, is_obeyed: bool) -> Result<()> {
    ensure!(
        is_obeyed,
        "a trigger of yours on \"{}\" skips the server's change with RAISE(IGNORE); change or drop it",
        table.name
    );
    Ok(())
}

/// `rows` is what follows `FROM`.
pub fn delete(
    db: &Connection,
    table: &Table,
    rows: &str,
    values: impl Params + Clone,
) -> Result<()> {
    db.prepare_cached(&format!("DELETE FROM {rows}"))?.execute(values.clone())?;
    require_obeyed(table, !db.prepare_cached(&format!("SELECT 1 FROM {rows}"))?.exists(values)?)
}
