//! Checks a write's changes against the catalog and turns their values into text. No I/O.

use super::failure::{Failure, Unready};
use super::migration;
use super::request;
use super::size::{self, Sizes};
use super::step::{Expected, Key, PlannedChange};
use super::tactics::Tactics;
use super::target::{Target, text};
use super::values::Values;
use crate::access;
use crate::catalog::growth::has_long_number;
use crate::catalog::{CURRENT_VERSION, Catalog, Column, PREVIOUS_VERSION, Table, TableOid};
use crate::postgres::Text;
use crate::postgres::value::Encoding;
use crate::protocol::{
    Action, ChangeKind, ChangeRequest, Check, Code, ProtocolError, Row, TableName, TxnId, Write,
};
use serde_json::value::RawValue;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<PlannedChange>,
    /// Each row is measured exactly.
    pub measures: bool,
    /// The steps run one at a time, and the rows that their triggers and rules write are counted.
    pub observes: bool,
    /// Constraints that can wait are checked at the end.
    pub defers: bool,
}

impl Plan {
    pub fn tables(&self) -> Vec<&Table> {
        let tables = self.steps.iter().map(|step| (step.target.table.oid, &*step.target.table));
        let mut distinct = BTreeMap::new();
        distinct.extend(tables);
        distinct.into_values().collect()
    }
}

pub struct Planner<'a> {
    catalog: &'a Arc<Catalog>,
    role: &'a str,
    sizes: Sizes,
    tactics: &'a Tactics,
    /// The tables that earlier changes updated or deleted from.
    modified: HashSet<TableOid>,
    /// What printing adds to the values so far.
    growth: usize,
}

impl<'a> Planner<'a> {
    pub fn new(
        catalog: &'a Arc<Catalog>,
        role: &'a str,
        sizes: Sizes,
        tactics: &'a Tactics,
    ) -> Planner<'a> {
        Planner { catalog, role, sizes, tactics, modified: HashSet::new(), growth: 0 }
    }

    pub fn plan(mut self, write: &Write, max_changes: usize) -> Result<Plan, Failure> {
        let changes = write.refusal.clone().map_or_else(|| write.each_change(max_changes), Err);
        let changes = changes.map_err(|refusal| Failure::refused(write.id, None, refusal))?;
        let mut targets: HashMap<TableName, Arc<Target>> = HashMap::new();
        let (count, &Tactics { measures, observes, defers, .. }) = (changes.len(), self.tactics);
        let mut plan = Plan { steps: Vec::with_capacity(count), measures, observes, defers };
        for (index, json) in changes.into_iter().enumerate() {
            let at_fault = |refusal| Failure::refused(write.id, Some(index), refusal);
            let change = request::parse(json).map_err(at_fault)?;
            if !targets.contains_key(&change.table) {
                let table = self.table(&change.table).map_err(at_fault)?;
                if let Some(cause) = migration::hindrance(table) {
                    let unready = Unready { table: table.clone(), change: Some(index), cause };
                    return Err(Failure::Unready(Box::new(unready)));
                }
                let target = Target::new(self.catalog, table, self.role);
                targets.insert(change.table.clone(), Arc::new(target));
            }
            let grown = self.growth;
            let mut step = self.step(&targets[&change.table], &change).map_err(at_fault)?;
            self.sizes.check_growth(self.growth).map_err(at_fault)?;
            plan.measures |= self.sizes.needs_measuring(step.values.bytes() + self.growth - grown);
            step.may_defer = !defers && index + 1 < count;
            self.tactics.apply_to(index, &mut step);
            if step.kind != ChangeKind::Insert {
                self.modified.insert(step.target.table.oid);
            }
            plan.steps.push(step);
        }
        Ok(plan)
    }

    fn table(&self, name: &TableName) -> Result<&'a Arc<Table>, ProtocolError> {
        match access::enabled_table(self.catalog, name, self.role) {
            Ok(table) if table.grants[self.role].may_write => Ok(table),
            _ => Err(not_writable(name, self.role)),
        }
    }

    fn step(
        &mut self,
        target: &Arc<Target>,
        change: &ChangeRequest,
    ) -> Result<PlannedChange, ProtocolError> {
        let (prior, post) = (change.prior.as_ref(), change.post.as_ref());
        if change.check.is_some() && change.kind != ChangeKind::Update {
            return Err(invalid("only an UPDATE takes `check`"));
        }
        if change.kind != ChangeKind::Insert && target.view.is_none() {
            let message = format!(
                "updating or deleting in table \"{}\" needs the right to read its key",
                change.table
            );
            return Err(Code::Forbidden.because(message));
        }
        for name in prior
            .into_iter()
            .chain(post)
            .flat_map(Row::keys)
            .filter(|name| !target.is_unstreamed(name))
        {
            target.column(name)?;
        }
        let (keyed, values, expected) = match (change.kind, prior, post) {
            (ChangeKind::Insert, None, Some(post)) => {
                (post, self.written(target, change, post)?, Expected::Absent)
            }
            (ChangeKind::Update, _, Some(post)) => {
                let values = self.written(target, change, post)?;
                let expected = match change.check {
                    Some(Check::Columns) => Expected::Columns,
                    None => Expected::Version(base_version(target, prior, post)?),
                };
                (prior.unwrap_or(post), values, expected)
            }
            (ChangeKind::Delete, Some(prior), None) => {
                let version = target
                    .value(prior, CURRENT_VERSION)?
                    .ok_or_else(|| invalid("a DELETE needs prior.curTxnId"))?;
                (prior, Values::default(), Expected::Version(version))
            }
            _ => {
                return Err(invalid(
                    "a change is an INSERT with `post`, an UPDATE with `post`, or a DELETE with `prior`",
                ));
            }
        };
        let (priors, unfit_priors) = match (&expected, prior) {
            (Expected::Columns, _) => (self.replaced(target, prior, &values)?, Vec::new()),
            (_, Some(prior)) => self.seen(target, prior),
            (_, None) => (Values::default(), Vec::new()),
        };
        let base = prior.and_then(|prior| prior.get(CURRENT_VERSION));
        let base = base.or_else(|| post?.get(PREVIOUS_VERSION));
        let builds_on = base.and_then(|json| serde_json::from_str::<TxnId>(json.get()).ok());
        let (key, sent_key) = key(target, change.kind, keyed)?;
        Ok(PlannedChange {
            kind: change.kind,
            target: target.clone(),
            key,
            sent_key,
            values,
            expected,
            priors,
            unfit_priors,
            builds_on: builds_on.filter(|id| !id.is_derived()),
            may_be_read: true,
            returns: true,
            may_defer: false,
        })
    }

    /// Generated columns are left out, so that a row can be written back as it came. A generated key
    /// in an INSERT is left for Postgres to refuse, since other rows may refer to the one that was sent.
    fn written(
        &mut self,
        target: &Target,
        change: &ChangeRequest,
        post: &Row,
    ) -> Result<Values, ProtocolError> {
        let mut values = Values::default();
        for (name, json) in post.iter().filter(|(name, _)| !is_version(name)) {
            let before = change.prior.as_ref().map(|prior| prior.get(name));
            let is_same = before.flatten().map(|before| before.get() == json.get());
            match (is_same, target.is_unstreamed(name)) {
                (Some(true), _) | (None, true) => continue,
                (Some(false), true) => {
                    return Err(invalid(format!("column \"{name}\" is generated")));
                }
                _ => {}
            }
            let (column, is_key) = (target.column(name)?, target.table.key.contains(name));
            let after = text(column, json)?;
            let is_written = match before {
                Some(Some(before)) => text(column, before).ok().as_ref() != Some(&after),
                Some(None) => !column.generated,
                None if change.kind == ChangeKind::Insert => !column.generated || is_key,
                None => !column.generated && !is_key,
            };
            if is_written {
                self.push(&mut values, target, column, json, after);
            }
        }
        Ok(values.packed())
    }

    /// For `"check": "columns"`: the prior value of each column that is written, in the same order.
    fn replaced(
        &mut self,
        target: &Target,
        prior: Option<&Row>,
        written: &Values,
    ) -> Result<Values, ProtocolError> {
        let prior = prior.ok_or_else(|| invalid("\"check\": \"columns\" needs `prior`"))?;
        let mut values = Values::default();
        for (Column { name, .. }, _) in written.iter() {
            let json = prior.get(name).ok_or_else(|| {
                invalid(format!("\"check\": \"columns\" needs column \"{name}\" in `prior`"))
            })?;
            let column = target.column(name)?;
            self.push(&mut values, target, column, json, text(column, json)?);
        }
        Ok(values.packed())
    }

    /// The values of `prior` that the user can have seen in the row, and the columns of those that do not fit.
    fn seen(&mut self, target: &Target, prior: &Row) -> (Values, Vec<Arc<Column>>) {
        let (table, mut values, mut unfit) = (&target.table, Values::default(), Vec::new());
        let grant = &table.grants[self.role];
        // The client may have foreseen what the write's earlier changes do to these.
        let cascading = table.foreign_keys.iter().filter(|key| {
            let acts = |action| !matches!(action, Action::NoAction | Action::Restrict);
            self.modified.contains(&key.table) && (acts(key.on_update) || acts(key.on_delete))
        });
        let foreseen = Vec::from_iter(cascading.flat_map(|key| &key.columns).chain(&table.key));
        for (name, json) in prior {
            let Ok(column) = target.column(name) else { continue };
            let may_be_rounded = column.encoding != Encoding::Number && has_long_number(json.get());
            if is_version(name)
                || foreseen.contains(&name)
                || !grant.may_read(name)
                || may_be_rounded
            {
                continue;
            }
            match text(column, json) {
                Ok(text) => self.push(&mut values, target, column, json, text),
                Err(_) => unfit.push(column.clone()),
            }
        }
        (values.packed(), unfit)
    }

    fn push(
        &mut self,
        values: &mut Values,
        target: &Target,
        column: &Arc<Column>,
        json: &RawValue,
        Text(text): Text,
    ) {
        self.growth += target.growth(&column.name, json, text.as_deref());
        values.push(column, text.as_deref());
    }
}

pub fn not_writable(name: &TableName, role: &str) -> ProtocolError {
    Code::Forbidden.because(format!(
        "table \"{name:.200}\" does not exist, is not enabled as writable, or is not granted to role \"{role}\""
    ))
}

fn is_version(name: &str) -> bool {
    [CURRENT_VERSION, PREVIOUS_VERSION].contains(&name)
}

/// For Postgres, and as it was sent.
fn key(
    target: &Target,
    kind: ChangeKind,
    row: &Row,
) -> Result<(Key, Box<RawValue>), ProtocolError> {
    let (mut key, mut sent, mut growth) = (Vec::new(), BTreeMap::new(), 0);
    for name in &target.table.key {
        let text = match target.value(row, name)? {
            Some(text) => text,
            None if kind == ChangeKind::Insert => Text(None),
            None => return Err(invalid(format!("the row lacks its key column \"{name}\""))),
        };
        growth += row.get(name).map_or(0, |json| target.growth(name, json, text.0.as_deref()));
        key.push(text);
        sent.insert(name, row.get(name));
    }
    let sent =
        serde_json::value::to_raw_value(&sent).map_err(|error| invalid(error.to_string()))?;
    size::check_key(sent.get().len() + growth)?;
    Ok((key, sent))
}

fn base_version(target: &Target, prior: Option<&Row>, post: &Row) -> Result<Text, ProtocolError> {
    let base = target.value(post, PREVIOUS_VERSION)?.ok_or_else(|| {
        invalid("an UPDATE needs post.prvTxnId: the curTxnId of the row that it changes")
    })?;
    match prior.map(|prior| target.value(prior, CURRENT_VERSION)).transpose()?.flatten() {
        Some(current) if current != base => {
            Err(invalid("post.prvTxnId differs from prior.curTxnId"))
        }
        _ => Ok(base),
    }
}

fn invalid(message: impl Into<String>) -> ProtocolError {
    Code::Invalid.because(message)
}
