//! What one role gets of one table.

use super::Selection;
use super::source::{as_queried, enabled_table, source, whole_source};
use crate::catalog::{
    CURRENT_VERSION, Catalog, Column, DefaultValue, PREVIOUS_VERSION, SchemaObjects, Table,
};
use crate::digest::short_digest_of;
use crate::filter::{Delegated, Rule, Texts, has_relative_time};
use crate::offload::aside;
use crate::protocol::{Code, ForeignKey, ProtocolError};
use crate::screen::{Clauses, Columns, Parent, Plan};
use std::collections::HashSet;
use std::sync::Arc;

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
    /// `None` for every row, and where it is queried.
    pub rule: Option<Arc<Rule>>,
    /// Its `where`, if it is queried.
    pub delegated: Option<Arc<Delegated>>,
    /// For a subset of a screen, and for one that is queried.
    pub plan: Option<Arc<Plan>>,
    /// Digests of the rule's two parts.
    pub policy: u64,
    condition: u64,
    catalog: Arc<Catalog>,
    role: String,
}

fn plan_of(
    own: Columns<'_>,
    (selection, clauses): (&Selection, &Clauses),
    shown: &[usize],
) -> Result<Arc<Plan>, ProtocolError> {
    let parent = selection.parents().and_then(|parent| Some((parent, parent.clauses.as_deref()?)));
    let table =
        parent.map(|(parent, _)| whole_source(own.catalog, parent, own.role)).transpose()?;
    let parent = parent.zip(table.as_ref()).map(|((_, clauses), table)| Parent {
        columns: Columns::of(own.catalog, table, own.role),
        clauses,
    });
    let shown = Vec::from_iter(shown.iter().map(|&index| own.table.columns[index].name.as_str()));
    Ok(Plan::bind(own, clauses, parent.as_ref(), &shown)?.into())
}

fn queriable(
    catalog: &Catalog,
    selection: &Selection,
    role: &str,
) -> Result<Arc<Table>, ProtocolError> {
    let table = whole_source(catalog, selection, role)?;
    // Any other obstacle is for the server or the table's owner to mend.
    if table.querying.is_none() {
        table.require_followable()?;
    }
    if let Some(name) = table.key.iter().find(|name| table.column(name).is_none()) {
        return Err(Code::Unsupported.because(format!(
            "\"{}\" has lost the column \"{name}\" of its key; enable it again with another",
            selection.table
        )));
    }
    Ok(table)
}

fn require_assumable(catalog: &Catalog, role: &str) -> Result<(), ProtocolError> {
    if catalog.library.roles.get(role).is_some_and(|role| !role.is_assumable) {
        return Err(Code::Forbidden.because(format!(
            "the role that pgwake logs in as may not act as \"{role}\"; grant it that role"
        )));
    }
    Ok(())
}

fn state_of(column: &Column) -> (&str, u32, &str) {
    (&column.name, column.type_oid, &column.revision)
}

impl View {
    /// Streamed if that may work, and else queried.
    pub fn any(
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        View::new(catalog, selection, role).or_else(|refusal| {
            let lacks_columns =
                source(catalog, selection, role).is_ok_and(|it| !it.unstreamed_columns.is_empty());
            match selection.with_rows && (refusal.code == Code::Unsupported || lacks_columns) {
                true => View::queried(catalog, selection, role),
                false => Err(refusal),
            }
        })
    }

    pub fn queried(
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        let table = queriable(catalog, selection, role)?;
        require_assumable(catalog, role)?;
        let bind = || Delegated::bind(catalog, &table, role, selection.condition.as_ref());
        let mut delegated = aside(selection.text_bytes(), bind)?;
        delegated.reads_the_clock |=
            selection.args.iter().flatten().any(|(_, json)| has_relative_time(json));
        let (table, plain) = (
            as_queried(table, (selection, role), &delegated, &catalog.library)?,
            Clauses::default(),
        );
        let clauses = selection.clauses.as_deref().unwrap_or(&plain);
        let mut view = View::of_table(catalog, &table, (selection, Some(clauses)), role)?;
        // After a change to any of this, it may be possible to stream it.
        let policies = table.grants[role].policies.iter().flatten().map(|it| (it.oid, &it.version));
        let is_bound =
            aside(selection.text_bytes(), || View::new(catalog, selection, role).is_ok());
        view.policy = short_digest_of(&(Vec::from_iter(policies), is_bound));
        view.fingerprint.access ^= view.policy;
        Ok(View { delegated: Some(delegated.into()), ..view })
    }

    /// Only the columns that the role gets of a table, a view or a function, however it is followed.
    pub fn described(
        catalog: &Arc<Catalog>,
        source: &Table,
        role: &str,
    ) -> Result<View, ProtocolError> {
        let selection = Selection::of_any(source);
        View::of_table(catalog, &queriable(catalog, &selection, role)?, (&selection, None), role)
    }

    /// A streamed one.
    pub fn new(
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        let mut view = View::of_columns(catalog, selection, role)?;
        require_assumable(catalog, role)?;
        let has_all = selection.with_rows && selection.columns.is_none() && !view.has_totals();
        let mut lacking = view.table.unstreamed_columns.iter().filter(|_| has_all);
        if let Some(column) = lacking.find(|column| view.table.grants[role].may_read(&column.name))
        {
            return Err(Code::Unsupported.because(format!(
                "table \"{}\" has the generated column \"{}\", which Postgres streams only from \
                 version 18; leave it out with `columns`",
                selection.table, column.name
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
            false => self.alike(catalog, selection, role),
        }
    }

    /// Another view, which is queried if this one is.
    pub fn alike(
        &self,
        catalog: &Arc<Catalog>,
        selection: &Selection,
        role: &str,
    ) -> Result<View, ProtocolError> {
        match self.is_queried() {
            true => View::queried(catalog, selection, role),
            false => View::new(catalog, selection, role),
        }
    }

    /// Of the client's `where` and `args`.
    pub fn memory_bytes(&self) -> usize {
        match &self.delegated {
            Some(delegated) => delegated.sql.len() + self.table.sql_rows().len(),
            None => self.rule.as_ref().map_or(0, |rule| rule.memory_bytes()),
        }
    }

    pub fn is_queried(&self) -> bool {
        self.delegated.is_some()
    }

    pub fn holds_under(&self, catalog: &Arc<Catalog>, selection: &Selection, role: &str) -> bool {
        self.is_under(catalog, role)
            || self.alike(catalog, selection, role).is_ok_and(|now| now.is_equivalent_to(self))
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
        let table = source(catalog, selection, role)?;
        table.require_followable()?;
        View::of_table(catalog, table, (selection, selection.clauses.as_deref()), role)
    }

    fn of_table(
        catalog: &Arc<Catalog>,
        table: &Arc<Table>,
        (selection, clauses): (&Selection, Option<&Clauses>),
        role: &str,
    ) -> Result<View, ProtocolError> {
        let own @ Columns { grant, .. } = Columns::of(catalog, table, role);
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
        let (mut shown, withheld): (Vec<usize>, Vec<usize>) = (0..table.columns.len())
            .filter(|&index| is_wanted(&table.columns[index]))
            .partition(|&index| grant.may_read(&table.columns[index].name));
        let plan = clauses.map(|clauses| plan_of(own, (selection, clauses), &shown)).transpose()?;
        if let Some(plan) = &plan {
            shown = plan.projection.positions().collect();
        }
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
            schema: short_digest_of(&(&table.revision, &table.key, shape))
                ^ plan.as_ref().map_or(0, |plan| plan.digest()),
            access: short_digest_of(&narrowed),
        };
        let is_whole = selection.columns.is_none() && grant.readable.is_none() && plan.is_none();
        Ok(View {
            table: table.clone(),
            fingerprint,
            shown: (!is_whole).then_some(shown),
            rule: None,
            delegated: None,
            plan,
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
            && self.plan.as_ref().map(|plan| plan.digest())
                == other.plan.as_ref().map(|plan| plan.digest())
            && self.table.has_the_values_of(&other.table, names)
            && self.has_the_rule_of(other)
    }

    pub fn has_the_rule_of(&self, other: &View) -> bool {
        let rules = self.rule.as_ref().zip(other.rule.as_ref());
        (self.policy, self.condition) == (other.policy, other.condition)
            || rules.is_some_and(|(own, theirs)| own.is_equivalent_to(theirs))
    }

    /// Its `where`, for a query under its role.
    pub fn condition_sql(&self) -> String {
        let condition = self.rule.as_ref().and_then(|rule| rule.condition.as_ref());
        match &self.delegated {
            Some(delegated) => delegated.sql.clone(),
            None => condition.map_or("true".into(), |condition| condition.sql()),
        }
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
        !self.has_totals()
            && self.table.writable
            && self.table.obstacle.is_none()
            && self.table.grants[&self.role].may_write
    }

    /// Those of which the role can see both ends.
    pub fn foreign_keys(&self) -> impl Iterator<Item = ForeignKey> {
        self.table.foreign_keys.iter().filter(|_| !self.has_totals()).filter_map(|key| {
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

    pub fn has_totals(&self) -> bool {
        self.plan.as_ref().is_some_and(|plan| plan.totals.is_some())
    }

    /// That of the rows which its client gets.
    pub fn key(&self) -> Vec<String> {
        let of_plan = |plan: &Arc<Plan>| plan.key.iter().map(|field| field.name.clone()).collect();
        self.plan.as_ref().map_or_else(|| self.table.key.clone(), of_plan)
    }

    pub fn has_whole_rows(&self) -> bool {
        self.shown.is_none()
    }

    /// Those that it reads of its table. Its client gets them, unless it gets totals.
    pub fn columns(&self) -> impl Iterator<Item = &Column> + Clone {
        let is_shown = |index: &usize| {
            self.shown.as_ref().is_none_or(|shown| shown.binary_search(index).is_ok())
        };
        (0..self.table.columns.len()).filter(is_shown).map(|index| &*self.table.columns[index])
    }
}
