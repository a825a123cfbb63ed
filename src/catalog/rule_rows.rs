//! The signs that access leaves behind when it is taken away and given back.

use super::{SchemaObjects, Table, TableOid};
use crate::postgres::{Session, Text};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;

/// A catalog row that gives a role access. If it has been written again and says the same, it may
/// have said something else in between.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RuleRow {
    /// A hash of what it says.
    pub content: i64,
    /// The low 32 bits of the xid that last wrote it.
    pub writer: u32,
    /// For a table's own row, a hash of what migrations change in it.
    #[serde(default)]
    pub shape: i64,
    /// One of that table's columns, indexes or triggers was written no earlier.
    #[serde(default)]
    pub has_newer_parts: bool,
}

impl RuleRow {
    /// Whether a migration can account for its having been written again since `earlier`.
    pub fn was_migrated_since(&self, earlier: &RuleRow) -> bool {
        self.shape != earlier.shape && self.has_newer_parts
    }
}

/// By role.
#[derive(Deserialize)]
pub struct RuleRows(HashMap<String, OfRole>);

#[derive(Deserialize)]
struct OfRole {
    groups: Vec<u32>,
    own: Vec<RuleRow>,
    tables: HashMap<TableOid, Vec<RuleRow>>,
}

impl RuleRows {
    pub async fn read(session: &Session, library: &SchemaObjects) -> Result<RuleRows> {
        let roles = [Text::array(library.roles.keys())];
        Ok(serde_json::from_str(
            session.row(include_str!("rule_rows.sql"), &roles).await?.try_get(0)?,
        )?)
    }

    pub fn move_to_table(&mut self, table: &mut Table) {
        for (role, grant) in &mut table.grants {
            let rule_rows = self.0.get_mut(role).and_then(|found| found.tables.remove(&table.oid));
            grant.rule_rows = rule_rows.unwrap_or_default();
        }
    }

    pub fn move_to_roles(self, library: &mut SchemaObjects) {
        for (name, OfRole { groups, own, .. }) in self.0 {
            if let Some(role) = library.roles.get_mut(&name) {
                (role.groups, role.rule_rows) = (groups, own);
            }
        }
    }
}
