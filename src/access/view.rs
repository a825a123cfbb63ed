//! What one role gets of one table.

use super::short_digest_of;
use crate::catalog::{CURRENT_VERSION, Catalog, Column, PREVIOUS_VERSION, Table};
use crate::protocol::{Code, Refusal, Subset, TableName};
use serde::Serialize;
use std::collections::HashSet;
use std::sync::Arc;

/// What a subset asks for, apart from its id and its position.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Selection {
    pub table: TableName,
    pub columns: Option<Vec<String>>,
    /// False for changes only.
    pub with_rows: bool,
}

/// While this stays the same, rows that a client holds stay valid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint {
    pub enrolment: u64,
    pub schema: u64,
    pub access: u64,
}

#[derive(Debug, Clone)]
pub struct View {
    pub table: Arc<Table>,
    pub fingerprint: Fingerprint,
    /// Positions in the table. `None` for whole rows, whatever columns they have.
    shown: Option<Vec<usize>>,
}

impl Selection {
    pub fn of(subset: &Subset, with_rows: bool) -> Result<Selection, Refusal> {
        if subset.condition.is_some()
            || subset.params.as_ref().is_some_and(|params| !params.is_empty())
        {
            return Err(Code::Unsupported
                .because("this server cannot filter rows; leave out `where` and `params`"));
        }
        Ok(Selection {
            columns: subset.columns.clone(),
            with_rows,
            ..Selection::whole(subset.table.clone())
        })
    }

    pub fn whole(table: TableName) -> Selection {
        Selection { table, columns: None, with_rows: true }
    }
}

/// One answer for every cause, so that no one learns which tables exist.
fn forbidden(table: &TableName, role: &str) -> Refusal {
    Code::Forbidden.because(format!(
        "table \"{table:.200}\" does not exist, is not enabled, or is not granted to role \"{role}\""
    ))
}

/// The table, if it is offered to clients and the role may use its schema.
pub fn enabled_table<'a>(
    catalog: &'a Catalog,
    name: &TableName,
    role: &str,
) -> Result<&'a Arc<Table>, Refusal> {
    let table =
        catalog.named(name).filter(|table| table.exposed && table.grants.contains_key(role));
    table.ok_or_else(|| forbidden(name, role))
}

impl Table {
    pub fn require_followable(&self) -> Result<(), Refusal> {
        let row_security = "is under row-level security, which this server cannot follow";
        match self.obstacle.as_deref().or(self.row_security.then_some(row_security)) {
            Some(obstacle) => {
                Err(Code::Unsupported.because(format!("table \"{}\" {obstacle}", self.name())))
            }
            None => Ok(()),
        }
    }
}

impl View {
    pub fn new(catalog: &Catalog, selection: &Selection, role: &str) -> Result<View, Refusal> {
        let table = enabled_table(catalog, &selection.table, role)?;
        let grant = &table.grants[role];
        if grant.readable.as_ref().is_some_and(Vec::is_empty) {
            return Err(forbidden(&selection.table, role));
        }
        table.require_followable()?;

        let named = selection.columns.iter().flatten();
        let is_missing = |name: &&String| table.column(name).is_none() || !grant.may_read(name);
        let missing_key = table.key.iter().find(|name| !grant.may_read(name));
        if let Some(column) = missing_key.or_else(|| named.clone().find(is_missing)) {
            let name = &selection.table;
            return Err(match grant.readable {
                None => Code::Invalid
                    .because(format!("table \"{name}\" has no column \"{column:.80}\"")),
                Some(_) => Code::Forbidden.because(format!(
                    "role \"{role}\" may not read column \"{column:.80}\" of table \"{name}\""
                )),
            });
        }

        let wanted: HashSet<&str> = named
            .chain(&table.key)
            .map(String::as_str)
            .chain([CURRENT_VERSION, PREVIOUS_VERSION])
            .collect();
        let is_wanted =
            |column: &Column| selection.columns.is_none() || wanted.contains(column.name.as_str());
        let (shown, withheld): (Vec<usize>, Vec<usize>) = (0..table.columns.len())
            .filter(|&index| is_wanted(&table.columns[index]))
            .partition(|&index| grant.may_read(&table.columns[index].name));
        let shape: Vec<_> =
            table.columns.iter().map(|column| (&column.name, column.type_oid)).collect();
        let fingerprint = Fingerprint {
            enrolment: short_digest_of(&table.enrolment),
            schema: short_digest_of(&(&table.revision, &table.key, shape)),
            access: short_digest_of(&(&withheld, grant.is_provisional && !withheld.is_empty())),
        };
        let is_whole = selection.columns.is_none() && grant.readable.is_none();
        Ok(View { table: table.clone(), fingerprint, shown: (!is_whole).then_some(shown) })
    }

    pub fn has_whole_rows(&self) -> bool {
        self.shown.is_none()
    }

    pub fn columns(&self) -> impl Iterator<Item = &Column> + Clone {
        let is_shown = |index: &usize| {
            self.shown.as_ref().is_none_or(|shown| shown.binary_search(index).is_ok())
        };
        (0..self.table.columns.len()).filter(is_shown).map(|index| &*self.table.columns[index])
    }
}
