//! Some of a table's columns. A row of them has the same bytes from the log as from a query.

use super::{Row, RowBuf, label_of};
use crate::catalog::{Catalog, Column, Table};
use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

#[derive(Debug, Clone)]
pub struct Projection {
    pub table: Arc<Table>,
    /// Each column's `"name":` and its position.
    fields: Vec<(Vec<u8>, usize)>,
}

impl Projection {
    pub fn new<'a>(table: &Arc<Table>, names: impl IntoIterator<Item = &'a str>) -> Projection {
        let names: HashSet<&str> = names.into_iter().collect();
        let columns = table.columns.iter().enumerate();
        let columns = columns.filter(|(_, column)| names.contains(column.name.as_str()));
        let fields = columns.map(|(position, column)| (label_of(&column.name), position));
        Projection { table: table.clone(), fields: fields.collect() }
    }

    pub fn columns(&self) -> impl Iterator<Item = &Column> + Clone {
        self.fields.iter().map(|(_, position)| &*self.table.columns[*position])
    }

    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.fields.iter().map(|(_, position)| *position)
    }

    /// `None` if the row was written under other columns.
    pub fn of(&self, row: Row<'_>) -> Option<RowBuf> {
        row.part(self.fields.iter().map(|(label, position)| (label.as_slice(), *position)))
    }

    /// Whether no DDL has come between that changes its rows.
    pub fn holds_under(&self, catalog: &Catalog) -> bool {
        let names = self.columns().map(|column| column.name.as_str());
        catalog.get(self.table.oid).is_some_and(|now| self.table.has_the_values_of(now, names))
    }
}

impl Hash for Projection {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.table.oid, &self.table.enrolment, &self.table.revision, &self.fields).hash(hasher);
        self.columns().for_each(|column| column.revision.hash(hasher));
    }
}
