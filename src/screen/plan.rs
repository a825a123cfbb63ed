//! A subset's [`Clauses`], bound to a table for a role.

use super::aggregate::Totals;
use super::clauses::{Clauses, Sorting};
use super::link::{Link, Parent};
use super::order::Term;
use crate::catalog::{Catalog, Collation, Column, Grant, Table};
use crate::digest::{identity_of, short_digest_of};
use crate::filter::{Field, Kind, Target};
use crate::log::{Projection, Row, RowBuf};
use crate::postgres::value::Encoding;
use crate::protocol::{Code, ProtocolError};
use std::ops::Range;
use std::sync::Arc;

/// Of a window without a parent. Those of children are many, and seldom lose a row.
const MIN_SPARE_ROWS: usize = 16;

#[derive(Debug)]
pub struct Plan {
    /// The same for two plans that have the same rows in the same order, whatever their windows.
    pub identity: u128,
    /// What it reads of its table's rows.
    pub projection: Projection,
    pub link: Link,
    pub totals: Option<Totals>,
    /// Of the rows that its client gets.
    pub columns: Vec<Arc<Column>>,
    pub key: Vec<Field>,
    /// It ends with the key. Empty if no order was asked for.
    pub order: Vec<Term>,
    pub offset: usize,
    pub limit: Option<usize>,
}

/// A table as a role may name it.
#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub catalog: &'a Catalog,
    pub table: &'a Arc<Table>,
    pub role: &'a str,
    pub grant: &'a Grant,
}

impl<'a> Columns<'a> {
    /// The table must have a grant for the role.
    pub fn of(catalog: &'a Catalog, table: &'a Arc<Table>, role: &'a str) -> Columns<'a> {
        Columns { catalog, table, role, grant: &table.grants[role] }
    }

    pub fn column(&self, name: &str) -> Result<&'a Arc<Column>, ProtocolError> {
        let (table, column) = (self.table.name(), self.table.column(name));
        column.filter(|_| self.grant.may_read(name)).ok_or_else(|| match self.grant.readable {
            Some(_) => table.column_forbidden_to(name, self.role),
            None => {
                let mut names = self.table.columns.iter().map(|column| &column.name);
                let hint = names.find(|own| own.eq_ignore_ascii_case(name));
                let hint = hint.map(|own| format!("; write \"{own}\", in SQL with the quotes"));
                let hint = hint.unwrap_or_default();
                Code::Invalid
                    .because(format!("table \"{table}\" has no column \"{name:.80}\"{hint}"))
            }
        })
    }

    pub fn field(&self, name: &str) -> Result<Field, ProtocolError> {
        let position = self.table.columns.iter().position(|column| column.name == name);
        Ok(Field::of(self.column(name)?, position.unwrap_or(0), &self.catalog.library))
    }

    /// One of which pgwake can tell whether two values are equal.
    pub fn comparable(&self, name: &str) -> Result<Field, ProtocolError> {
        let field = self.field(name)?;
        let is_comparable = field.kind.is_readable()
            && !field.has_parts()
            && field.collation.as_ref().is_none_or(|collation| collation.is_deterministic)
            && (field.kind != Kind::Char || !self.modifiers(name).is_empty());
        is_comparable.then_some(field).ok_or_else(|| {
            Code::Unsupported.because(format!(
                "only Postgres can tell which values of \"{name}\" are equal, by its type or collation"
            ))
        })
    }

    /// Its length, or its precision and scale.
    pub fn modifiers(&self, name: &str) -> Vec<i32> {
        let target = |column: &Arc<Column>| {
            Target::of(column.type_oid, column.type_modifier, &self.catalog.library)
        };
        self.table.column(name).and_then(target).map_or(Vec::new(), |target| target.modifiers)
    }

    fn collation(
        &self,
        (schema, name): &(Option<String>, String),
    ) -> Result<Collation, ProtocolError> {
        let library = &self.catalog.library;
        let may_use =
            |schema| library.roles.get(self.role).is_some_and(|it| it.schemas.contains(schema));
        let found = library.collations.iter().filter(|collation| {
            collation.name == *name
                && may_use(&collation.schema)
                && schema.as_ref().is_none_or(|schema| *schema == collation.schema)
        });
        // The catalog leaves out Postgres's hundreds of languages. It will say if there is no such one.
        let built_in = || Collation::built_in(name);
        let found = found.min_by_key(|collation| collation.schema != "pg_catalog").cloned();
        found
            .or_else(|| schema.as_ref().is_none_or(|schema| schema == "pg_catalog").then(built_in))
            .ok_or_else(|| Code::Invalid.because(format!("there is no collation \"{name}\"")))
    }
}

impl Plan {
    /// Unless its rows are totals, they have the `shown` columns and those that its clauses name.
    pub fn bind(
        own: Columns<'_>,
        clauses: &Clauses,
        parent: Option<&Parent<'_>>,
        shown: &[&str],
    ) -> Result<Plan, ProtocolError> {
        let link = parent.map(|parent| Link::bind(own, clauses.on.as_ref(), parent));
        let link = link.transpose()?.unwrap_or_default();
        let totals = clauses.has_totals().then(|| Totals::bind(own, clauses, &link)).transpose()?;
        let primary_key = own.table.key.iter().map(|name| own.field(name));
        let primary_key = primary_key.collect::<Result<Vec<_>, _>>()?;
        let key = totals.as_ref().map_or(&primary_key, |totals| &totals.key).clone();

        let mut sortings = clauses.sortings().map_err(within("orderBy"))?;
        if !sortings.is_empty() || clauses.limit.is_some() || clauses.offset > 0 {
            let by_key = |field: &Field| Sorting {
                column: field.name.clone(),
                is_descending: false,
                has_nulls_first: false,
                collation: None,
            };
            // The columns of `on` are the same throughout one parent's rows.
            let is_open = |field: &&Field| !link.own.iter().any(|own| own.name == field.name);
            let ties = key
                .iter()
                .filter(is_open)
                .chain(key.first().filter(|_| key.len() == link.own.len()));
            sortings.extend(ties.map(by_key));
        }
        let order = sortings.iter().map(|sorting| term(own, totals.as_ref(), sorting));
        let order = order.collect::<Result<Vec<_>, _>>().map_err(within("orderBy"))?;

        let (projection, columns) = match &totals {
            Some(totals) => {
                let read = totals.fields().chain(&primary_key).map(|field| field.name.as_str());
                (Projection::new(own.table, read), totals.columns.clone())
            }
            None => {
                let named = link.own.iter().chain(order.iter().map(|term| &term.field));
                let names = named.map(|field| field.name.as_str()).chain(shown.iter().copied());
                let projection = Projection::new(own.table, names);
                let columns =
                    projection.positions().map(|at| own.table.columns[at].clone()).collect();
                (projection, columns)
            }
        };
        let identity = identity_of(&(&projection, &link, &totals, &order));
        let Clauses { offset, limit, .. } = *clauses;
        Ok(Plan { identity, projection, link, totals, columns, key, order, offset, limit })
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.projection.table
    }

    pub fn has_parent(&self) -> bool {
        !self.link.own.is_empty()
    }

    /// The columns of the row that make its key. `None` if it lacks one.
    pub fn key_in(&self, row: Row<'_>) -> Option<RowBuf> {
        row.part(self.key.iter().map(|field| (field.label.as_slice(), field.position)))
    }

    /// What clients' rows depend on besides their columns. It is the same on every instance.
    pub fn digest(&self) -> u64 {
        let order = self.order.iter().map(|term| (&term.field.collation, &term.collation));
        short_digest_of(&(Vec::from_iter(order), self.is_single()))
    }

    /// Whether a parent has at most one of its rows.
    pub fn is_single(&self) -> bool {
        let is_linked = |field: &Field| self.link.own.iter().any(|own| own.name == field.name);
        self.has_parent() && (self.key.iter().all(is_linked) || self.link.is_referenced)
    }

    /// Then its order is that of all its rows, since each parent has at most one. So a client can order
    /// the rows that it reaches through a join table.
    pub fn is_merged(&self) -> bool {
        self.is_single() && !self.order.is_empty()
    }

    /// Whether asking Postgres again for the same position is sure to give the very same rows.
    pub fn is_repeatable(&self) -> bool {
        self.totals.as_ref().is_none_or(Totals::is_repeatable)
    }

    /// The places in its order that its client has, of so many.
    pub(super) fn window(&self, rows: usize) -> Range<usize> {
        self.offset.min(rows)..self.end().map_or(rows, |end| end.min(rows))
    }

    pub(super) fn end(&self) -> Option<usize> {
        self.limit.map(|limit| self.offset + limit)
    }

    /// At least one, which marks how far a list is known.
    pub(super) fn needed_rows(&self) -> Option<usize> {
        self.end().map(|end| end.max(1))
    }

    /// Rows that are held behind the window, so that it can lose some without a query.
    pub(super) fn spare_rows(&self) -> usize {
        self.limit.unwrap_or(0) / 4 + if self.has_parent() { 1 } else { MIN_SPARE_ROWS }
    }
}

fn term(
    own: Columns<'_>,
    totals: Option<&Totals>,
    sorting: &Sorting,
) -> Result<Term, ProtocolError> {
    let (field, source) = match totals {
        Some(totals) => totals.output(&sorting.column, &own.catalog.library)?,
        None => (own.field(&sorting.column)?, own.column(&sorting.column)?.clone()),
    };
    let collation = sorting.collation.as_ref().map(|name| own.collation(name)).transpose()?;
    if collation.is_some() && field.collation.is_none() {
        return Err(Code::Invalid
            .because(format!("\"{}\" is not text, so it takes no COLLATE", field.name)));
    }
    // Arrays also go by their lower bounds, which their JSON lacks.
    if totals.is_none() && matches!(source.encoding, Encoding::Array { .. }) {
        return Err(Code::Unsupported.because(format!("\"{}\" is an array", field.name)));
    }
    let term = Term::new(own, field, source, collation);
    Ok(Term {
        is_descending: sorting.is_descending,
        has_nulls_first: sorting.has_nulls_first,
        ..term
    })
}

/// Puts the subset's field in front of the message.
pub(super) fn within(clause: &str) -> impl Fn(ProtocolError) -> ProtocolError {
    move |ProtocolError { code, message }| code.because(format!("`{clause}`: {message}"))
}
