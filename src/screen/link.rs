//! How a subset's rows belong to its parent's.

use super::clauses::Clauses;
use super::plan::{Columns, within};
use crate::catalog::Table;
use crate::filter::{Fault, Field, Key, Kind, Value};
use crate::log::Row;
use crate::protocol::{Code, ProtocolError};
use std::collections::BTreeMap;

/// The JSON of each of a key's columns.
pub type Spelling = Vec<Option<String>>;

/// What a child knows of its parent.
pub struct Parent<'a> {
    pub columns: Columns<'a>,
    pub clauses: &'a Clauses,
}

/// Without columns for a subset that has no parent. All its rows then have the one empty key.
#[derive(Debug, Default, Hash)]
pub struct Link {
    pub own: Vec<Field>,
    pub parents: Vec<Field>,
    /// A foreign key of the parent's leads to its own columns, which are therefore unique.
    pub is_referenced: bool,
}

impl Parent<'_> {
    /// Totals have only their key of the table's columns.
    fn shows(&self, name: &String) -> bool {
        let Clauses { group_by, on, .. } = self.clauses;
        !self.clauses.has_totals()
            || group_by.contains(name)
            || on.as_ref().is_some_and(|on| on.contains_key(name))
    }
}

impl Link {
    pub fn bind(
        own: Columns<'_>,
        on: Option<&BTreeMap<String, String>>,
        parent: &Parent<'_>,
    ) -> Result<Link, ProtocolError> {
        let on = on.map_or_else(|| by_foreign_key(own, parent), |on| Ok(on.clone()));
        on.and_then(|on| Link::by(own, &on, parent)).map_err(within("on"))
    }

    fn by(
        own: Columns<'_>,
        on: &BTreeMap<String, String>,
        parent: &Parent<'_>,
    ) -> Result<Link, ProtocolError> {
        if on.is_empty() {
            return Err(Code::Invalid.because("it needs a column"));
        }
        let is_referenced = parent.columns.table.foreign_keys.iter().any(|key| {
            key.table == own.table.oid && key.references.iter().all(|name| on.contains_key(name))
        });
        let mut link = Link { is_referenced, ..Link::default() };
        for (name, parents_name) in on {
            let (field, parents) =
                (own.comparable(name)?, parent.columns.comparable(parents_name)?);
            if !parent.shows(parents_name) {
                return Err(Code::Invalid
                    .because(format!("the parent is not grouped by \"{parents_name}\"")));
            }
            let is_varying = |kind: &Kind| matches!(kind, Kind::Text | Kind::Varchar);
            let both = |test: fn(&Kind) -> bool| test(&field.kind) && test(&parents.kind);
            let is_padded_alike = field.kind != Kind::Char
                || own.modifiers(name) == parent.columns.modifiers(parents_name);
            if !((field.kind == parents.kind && is_padded_alike)
                || both(Kind::is_integer)
                || both(is_varying))
            {
                return Err(Code::Invalid.because(format!(
                    "\"{name}\" and the parent's \"{parents_name}\" have different types"
                )));
            }
            link.own.push(field);
            link.parents.push(parents);
        }
        Ok(link)
    }

    pub fn on(&self) -> BTreeMap<String, String> {
        let pairs = self.own.iter().zip(&self.parents);
        pairs.map(|(own, parents)| (own.name.clone(), parents.name.clone())).collect()
    }

    /// `None` for a row that has a null there, and so no children.
    pub fn of_parent(&self, row: Row<'_>) -> Result<Option<Key>, Fault> {
        Ok(Some(key_of(&self.parents, row)?).filter(|key| !key.contains(&Value::Null)))
    }
}

pub fn key_of(fields: &[Field], row: Row<'_>) -> Result<Key, Fault> {
    fields.iter().map(|field| field.parse(field.json(row)?)).collect()
}

pub fn spelling_of(fields: &[Field], row: Row<'_>) -> Result<Spelling, Fault> {
    fields.iter().map(|field| Ok(field.json(row)?.map(String::from))).collect()
}

/// Among the keys of which the role can read both ends, so that it learns of no others.
fn by_foreign_key(
    own: Columns<'_>,
    parent: &Parent<'_>,
) -> Result<BTreeMap<String, String>, ProtocolError> {
    let keys = |from: &Table, to: &Table| {
        let keys = from.foreign_keys.iter().filter(|key| key.table == to.oid);
        Vec::from_iter(keys.map(|key| (key.columns.clone(), key.references.clone())))
    };
    let (table, parents_table) = (own.table, parent.columns.table);
    let inward = keys(parents_table, table).into_iter().map(|(from, to)| (to, from));
    let mut found = Vec::from_iter(keys(table, parents_table).into_iter().chain(inward));
    found.retain(|(names, parents)| {
        names.iter().all(|name| own.grant.may_read(name))
            && parents.iter().all(|name| parent.columns.grant.may_read(name) && parent.shows(name))
    });
    found.sort();
    found.dedup();
    match <[_; 1]>::try_from(found) {
        Ok([(names, parents)]) => Ok(names.into_iter().zip(parents).collect()),
        Err(found) => Err(Code::Invalid.because(format!(
            "it is needed, since {} from table \"{}\" to \"{}\" or back; \
             give it as {{\"its column\": \"the parent's column\"}}",
            if found.is_empty() { "no foreign key leads" } else { "several foreign keys lead" },
            table.name(),
            parents_table.name()
        ))),
    }
}
