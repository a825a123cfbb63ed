//! What one role gets of one table.

use crate::catalog::{
    CURRENT_VERSION, Catalog, Column, DefaultValue, PREVIOUS_VERSION, SchemaObjects, Table,
};
use crate::digest::short_digest_of;
use crate::filter::{Condition, MAX_NESTING, Rule, Texts};
use crate::limits::Limits;
use crate::offload::{JSON_BYTES_PER_BYTE, aside};
use crate::protocol::{Code, ForeignKey, ProtocolError, Subset, TableName};
use serde::Serialize;
use std::collections::HashSet;
use std::sync::Arc;

/// A selection without a `where` costs about as much as this much SQL.
const SELECTION_BYTES: usize = 16;

/// What a subset asks for, apart from its id and its position.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Selection {
    pub table: TableName,
    pub condition: Option<Condition>,
    pub columns: Option<Texts>,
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
    /// `None` for every row.
    pub rule: Option<Arc<Rule>>,
    /// Digests of the rule's two parts.
    pub policy: u64,
    condition: u64,
    catalog: Arc<Catalog>,
    role: String,
}

impl Selection {
    pub fn of(subset: &Subset, with_rows: bool) -> Result<Selection, ProtocolError> {
        let params: Texts = subset.params.iter().flatten().map(|json| json.get()).collect();
        let condition = match (subset.condition.clone(), params) {
            (Some(sql), params) => Some(Condition { sql, params, max_depth: MAX_NESTING }),
            (None, params) if params.is_empty() => None,
            (None, _) => {
                return Err(Code::Invalid.because("`params` needs a `where` that uses them"));
            }
        };
        Ok(Selection {
            table: subset.table.clone(),
            condition,
            columns: subset
                .columns
                .as_ref()
                .map(|names| names.iter().map(String::as_str).collect()),
            with_rows,
        })
    }

    /// Its depth is checked when it is parsed.
    pub fn within(mut self, limits: &Limits) -> Result<Selection, ProtocolError> {
        if let Some(condition) = &mut self.condition {
            if condition.sql.len() > limits.max_where_bytes {
                return Err(Code::TooLarge.because(format!(
                    "a `where` has at most {} bytes; pass long lists as `= any($1)`",
                    limits.max_where_bytes
                )));
            }
            condition.max_depth = limits.max_where_depth;
        }
        Ok(self)
    }

    /// What binding it is in proportion to, apart from the policies.
    pub fn text_bytes(&self) -> usize {
        let condition = self.condition.as_ref();
        SELECTION_BYTES
            + condition.map_or(0, |condition| condition.sql.len() + condition.params.bytes())
            + self
                .columns
                .as_ref()
                .map_or(0, |names| names.len() + names.bytes() / JSON_BYTES_PER_BYTE)
    }

    pub fn whole(table: TableName) -> Selection {
        Selection { table, condition: None, columns: None, with_rows: true }
    }
}

/// The table, if it is offered to clients and the role may use its schema.
pub fn enabled_table<'a>(
    catalog: &'a Catalog,
    name: &TableName,
    role: &str,
) -> Result<&'a Arc<Table>, ProtocolError> {
    let is_offered = |table: &&Arc<Table>| {
        table.exposed && table.grants.get(role).is_some_and(|grant| grant.may_use_schema)
    };
    catalog.named(name).filter(is_offered).ok_or_else(|| name.forbidden_to(role))
}

fn state_of(column: &Column) -> (&str, u32, &str) {
    (&column.name, column.type_oid, &column.revision)
}

impl View {
    pub fn new(
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        let mut view = View::of_columns(catalog, selection, role)?;
        if catalog.library.roles.get(role).is_some_and(|role| !role.is_assumable) {
            return Err(Code::Forbidden.because(format!(
                "the role that pgwake logs in as may not act as \"{role}\"; grant it that role"
            )));
        }
        let bind = || Rule::bind(catalog, &view.table, role, selection.condition.as_ref());
        if let Some(rule) = aside(selection.text_bytes(), bind)? {
            (view.policy, view.condition) = (rule.policy_digest, rule.condition_digest);
            let read = rule.own_columns().filter_map(|name| view.table.column(name));
            let read = Vec::from_iter(read.map(|column| state_of(column)));
            let Fingerprint { schema, access, .. } = &mut view.fingerprint;
            *schema = short_digest_of(&(*schema, view.condition, read));
            *access ^= view.policy;
            view.rule = Some(Arc::new(rule));
        }
        Ok(view)
    }

    /// The same selection under a catalog and a role that may be others.
    pub fn under(
        &self,
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        match self.is_under(catalog, role) {
            true => Ok(self.clone()),
            false => View::new(catalog, selection, role),
        }
    }

    pub fn holds_under(&self, catalog: &Arc<Catalog>, selection: &Selection, role: &str) -> bool {
        self.is_under(catalog, role)
            || View::new(catalog, selection, role).is_ok_and(|now| now.is_equivalent_to(self))
    }

    pub fn is_under(&self, catalog: &Arc<Catalog>, role: &str) -> bool {
        Arc::ptr_eq(&self.catalog, catalog) && self.role == role
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.catalog
    }

    /// Leaves the choice of rows to Postgres.
    pub fn of_columns(
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        let table = enabled_table(catalog, &selection.table, role)?;
        let grant = &table.grants[role];
        if !grant.may_read_any() {
            return Err(selection.table.forbidden_to(role));
        }
        table.require_followable()?;

        let named = selection.columns.iter().flat_map(Texts::iter);
        let is_missing = |name: &&str| table.column(name).is_none() || !grant.may_read(name);
        let missing_key = table.key.iter().map(String::as_str).find(|name| !grant.may_read(name));
        if let Some(column) = missing_key.or_else(|| named.clone().find(is_missing)) {
            let name = &selection.table;
            return Err(match grant.readable {
                None => Code::Invalid
                    .because(format!("table \"{name}\" has no column \"{column:.80}\"")),
                Some(_) if Some(column) == missing_key => Code::Forbidden.because(format!(
                    "role \"{role}\" needs SELECT on the key column \"{column}\" \
                     of table \"{name}\""
                )),
                Some(_) => name.column_forbidden_to(column, role),
            });
        }

        let wanted: HashSet<&str> = named
            .chain(table.key.iter().map(String::as_str))
            .chain([CURRENT_VERSION, PREVIOUS_VERSION])
            .collect();
        let is_wanted =
            |column: &Column| selection.columns.is_none() || wanted.contains(column.name.as_str());
        let (shown, withheld): (Vec<usize>, Vec<usize>) = (0..table.columns.len())
            .filter(|&index| is_wanted(&table.columns[index]))
            .partition(|&index| grant.may_read(&table.columns[index].name));
        // By what is left, so that a new column which the role may not read changes nothing.
        let narrowed = (!withheld.is_empty()).then(|| {
            (
                Vec::from_iter(shown.iter().map(|&index| &table.columns[index].name)),
                grant.is_provisional,
            )
        });
        let shape = Vec::from_iter(shown.iter().map(|&index| state_of(&table.columns[index])));
        let fingerprint = Fingerprint {
            enrolment: short_digest_of(&table.enrolment),
            schema: short_digest_of(&(&table.revision, &table.key, shape)),
            access: short_digest_of(&narrowed),
        };
        let is_whole = selection.columns.is_none() && grant.readable.is_none();
        Ok(View {
            table: table.clone(),
            fingerprint,
            shown: (!is_whole).then_some(shown),
            rule: None,
            policy: 0,
            condition: 0,
            catalog: catalog.clone(),
            role: role.into(),
        })
    }

    /// Whether a client that has the rows of one has those of the other. The fingerprints may still
    /// differ, after DDL that changed nothing for this subset.
    pub fn is_equivalent_to(&self, other: &View) -> bool {
        let described =
            |column: &Column| Column { revision: String::new(), missing: None, ..column.clone() };
        self.fingerprint == other.fingerprint
            || (self.columns().map(described).eq(other.columns().map(described))
                && self.keeps_its_rows_in(other))
    }

    /// The columns that `later` shows besides these, each with the JSON that every row has in it.
    /// `None` unless that is all that a client needs to go on with its rows.
    pub fn fill_for<'a>(&self, later: &'a View) -> Option<Vec<(&'a Column, &'a str)>> {
        let added = self.table.columns_added_in(&later.table)?;
        let is_shown_in =
            |view: &View, name: &str| view.columns().any(|column| column.name == name);
        if !self.columns().all(|own| is_shown_in(later, &own.name))
            || !self.keeps_its_rows_in(later)
        {
            return None;
        }
        // A policy may hide every row that has the value, while the description shows only the default.
        let may_tell =
            |column: &Column| column.default == column.missing || !later.is_under_policies();
        let fill =
            later.columns().filter(|column| !is_shown_in(self, &column.name)).map(|column| {
                let is_new = !column.generated && added.iter().any(|new| new.name == column.name);
                match &column.missing {
                    None if is_new => Some((column, "null")),
                    Some(DefaultValue::Constant(json)) if is_new && may_tell(column) => {
                        Some((column, json.as_str()))
                    }
                    _ => None,
                }
            });
        fill.collect()
    }

    /// Whether the other has the same rows, with the same values in this one's columns.
    fn keeps_its_rows_in(&self, other: &View) -> bool {
        let tested = self.rule.iter().flat_map(|rule| rule.own_columns());
        let names = self.columns().map(|column| column.name.as_str()).chain(tested);
        self.fingerprint.access ^ self.policy == other.fingerprint.access ^ other.policy
            && self.table.key == other.table.key
            && self.table.has_the_values_of(&other.table, names)
            && self.has_the_rule_of(other)
    }

    pub fn has_the_rule_of(&self, other: &View) -> bool {
        let rules = self.rule.as_ref().zip(other.rule.as_ref());
        (self.policy, self.condition) == (other.policy, other.condition)
            || rules.is_some_and(|(own, theirs)| own.is_equivalent_to(theirs))
    }

    pub fn role(&self) -> &str {
        &self.role
    }

    /// A filter that was compiled under other constraints of a domain must be compiled again.
    pub fn has_the_constraints_of(&self, other: &View) -> bool {
        self.rule.as_ref().map(|rule| &rule.constraints)
            == other.rule.as_ref().map(|rule| &rule.constraints)
    }

    pub fn library(&self) -> &SchemaObjects {
        &self.catalog.library
    }

    /// Its own, then those that its subqueries read.
    pub fn tables(&self) -> impl Iterator<Item = &Arc<Table>> {
        std::iter::once(&self.table).chain(self.rule.iter().flat_map(|rule| rule.inner_tables()))
    }

    pub fn is_under_policies(&self) -> bool {
        self.tables().any(|table| {
            table.grants.get(&self.role).is_some_and(|grant| !grant.policies.is_empty())
        })
    }

    pub fn is_writable(&self) -> bool {
        self.table.writable && self.table.grants[&self.role].may_write
    }

    /// Those of which the role can see both ends.
    pub fn foreign_keys(&self) -> impl Iterator<Item = ForeignKey> {
        self.table.foreign_keys.iter().filter_map(|key| {
            let table = self.catalog.get(key.table)?.name();
            let grant = &enabled_table(&self.catalog, &table, &self.role).ok()?.grants[&self.role];
            let is_shown = |name: &String| self.columns().any(|column| column.name == *name);
            let is_visible = key.columns.iter().all(is_shown)
                && key.references.iter().all(|name| grant.may_read(name));
            is_visible.then(|| ForeignKey {
                columns: key.columns.clone(),
                table,
                references: key.references.clone(),
                on_update: key.on_update,
                on_delete: key.on_delete,
            })
        })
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
