//! A program's own triggers fire for the server's changes too, as a search index needs. But they may
//! not write to a synced table then: whatever they write there, they wrote where the change was made.

use anyhow::Result;
use parking_lot::Mutex;
use pgwake::protocol::TableName;
use rusqlite::Connection;
use rusqlite::hooks::{AuthAction, AuthContext, Authorization};
use std::collections::HashSet;
use std::sync::Arc;

pub struct Guard(Arc<Mutex<HashSet<String>>>);

impl Guard {
    pub fn install(db: &mut Connection) -> Result<Guard> {
        let tables = Arc::<Mutex<HashSet<String>>>::default();
        let guard = Guard(tables.clone());
        let is_synced = move |name: &str| tables.lock().contains(name);
        db.authorizer(Some(
            move |AuthContext { action, accessor, .. }: AuthContext<'_>| match action {
                _ if accessor.is_none() => Authorization::Allow,
                AuthAction::Insert { table_name } | AuthAction::Update { table_name, .. }
                    if is_synced(table_name) =>
                {
                    Authorization::Ignore
                }
                // SQLite has no way to pass over a DELETE.
                AuthAction::Delete { table_name } if is_synced(table_name) => Authorization::Deny,
                _ => Authorization::Allow,
            },
        ))?;
        Ok(guard)
    }

    pub fn cover(&self, table: &TableName) {
        self.0.lock().insert(table.0.clone());
    }
}
