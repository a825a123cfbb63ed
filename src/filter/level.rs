//! One table's part of a planned condition: that of a subquery, or of the subset's own rows.

use super::expr::{Expr, Op, Test};
use super::kind::Kind;
use super::node::{Field, RangeId, TableSource};
use super::parents::{Join, KeyedRows};
use super::probe::{KeyProbes, Probe};
use super::value::Value;
use crate::digest::identity_of;
use crate::log::Projection;
use crate::protocol::{Code, ProtocolError};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

#[derive(Debug)]
pub struct Level {
    pub source: TableSource,
    pub range: RangeId,
    pub filter: Expr,
    pub key: Vec<Expr>,
    /// What lookups read of the rows that they find.
    pub kept: Vec<Arc<Field>>,
    /// For messages.
    pub place: Arc<str>,
    /// All that it reads of a row.
    pub projection: Projection,
    /// The sets that it looks into.
    pub inner: Vec<usize>,
    /// If its rows are looked up by their primary key, so that they need not be held.
    pub join: Option<Arc<Join>>,
    identity: OnceLock<u128>,
}

pub fn distinct<'f>(fields: impl Iterator<Item = &'f Arc<Field>>) -> Vec<Arc<Field>> {
    let mut seen = BTreeSet::new();
    fields.filter(|field| seen.insert(&field.name)).cloned().collect()
}

/// Gives a join to each set that `filter` looks into by a primary key, and likewise within those.
pub fn find_joins(sets: &mut [Level], filter: &Expr, range: RangeId) {
    for expr in filter.all() {
        let Op::Lookup(lookup) = expr.op else { continue };
        let (inner, [set, ..]) = sets.split_at_mut(lookup.set) else { continue };
        set.join = set.join_from(&expr.args[2..], range).map(Arc::new);
        if set.join.is_some() {
            find_joins(inner, &set.filter, set.range);
        }
    }
}

impl Level {
    pub fn new(
        source: TableSource,
        range: RangeId,
        filter: Expr,
        key: Vec<Expr>,
        kept: Vec<Arc<Field>>,
        place: Arc<str>,
    ) -> Level {
        let parts = || std::iter::once(&filter).chain(&key);
        let fields = parts().flat_map(|part| part.fields(range)).chain(&kept);
        let mut names = BTreeSet::from_iter(fields.map(|field| field.name.as_str()));
        if names.is_empty() {
            // A query needs some column.
            let may_read =
                |name: &&str| source.reader_grant().is_none_or(|grant| grant.may_read(name));
            let columns = source.table.columns.iter().map(|column| column.name.as_str());
            names.extend(columns.filter(may_read).take(1));
        }
        let projection = Projection::new(&source.table, names);
        let inner = parts().flat_map(Expr::sets).collect();
        let (join, identity) = (None, OnceLock::new());
        Level { source, range, filter, key, kept, place, projection, inner, join, identity }
    }

    /// The same for two levels that come out the same wherever their inner sets do.
    pub fn identity(&self) -> u128 {
        let Level { source, filter, key, kept, projection, .. } = self;
        *self.identity.get_or_init(|| identity_of(&(&source.reader, filter, key, kept, projection)))
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &Expr> {
        std::iter::once(&self.filter).chain(&self.key)
    }

    /// Among the columns that it reads.
    pub fn unreadable_column(&self) -> Option<&str> {
        let grant = self.source.reader_grant()?;
        self.projection
            .columns()
            .map(|column| column.name.as_str())
            .find(|name| !grant.may_read(name))
    }

    pub(super) fn require_readable(&self) -> Result<(), ProtocolError> {
        let Some(column) = self.unreadable_column() else { return Ok(()) };
        Err(Code::Unsupported.because(format!(
            "{}: row security hides rows of table \"{}\" from pgwake's own role, and the user's \
             may not read its column \"{column}\"; give pgwake's role BYPASSRLS",
            self.place,
            self.source.table.name(),
        )))
    }

    fn join_from(&self, sought: &[Expr], range: RangeId) -> Option<Join> {
        let (sought, key) = (KeyProbes::of(sought, range)?, KeyProbes::of(&self.key, self.range)?);
        let is_in_key = |name: &String| key.0.iter().any(|probe| probe.field().name == *name);
        let primary_key = &self.source.table.key;
        let is_unique = !primary_key.is_empty() && primary_key.iter().all(is_in_key);
        (is_unique && key.0.iter().all(Probe::fits_an_index))
            .then(|| Join { sought, parent: KeyedRows::new(self.projection.clone(), key) })
    }

    /// As SQL, those of its conditions that compare a column with a constant and that Postgres is
    /// sure to judge alike.
    pub fn comparisons(&self) -> impl Iterator<Item = String> {
        let is_and = matches!(self.filter.op, Op::And);
        let tests = if is_and { &self.filter.args[..] } else { std::slice::from_ref(&self.filter) };
        tests.iter().filter_map(comparison_sql)
    }
}

fn comparison_sql(test: &Expr) -> Option<String> {
    let (Op::Test(Test::Compare(ordering, holds)), [left, right]) = (&test.op, &test.args[..])
    else {
        return None;
    };
    let (field, ordering, value) = match (&left.op, &right.op) {
        (Op::Column(field), Op::Value(value)) => (field, *ordering, value),
        (Op::Value(value), Op::Column(field)) => (field, ordering.reverse(), value),
        _ => return None,
    };
    let (text, kind) = match value {
        // Its order depends on a collation, or it is an enum's label.
        Value::Text(_) => return None,
        Value::Moment(moment) => (moment.timestamptz()?, Kind::Timestamptz),
        other => other.sql()?,
    };
    let operator = match (ordering, holds) {
        (Ordering::Less, true) => "<",
        (Ordering::Less, false) => ">=",
        (Ordering::Equal, true) => "=",
        (Ordering::Equal, false) => "<>",
        (Ordering::Greater, true) => ">",
        (Ordering::Greater, false) => "<=",
    };
    let (column, literal) = (escape_identifier(&field.name), escape_literal(&text));
    field.kind.is_readable().then(|| format!("{column} {operator} {literal}::{}", kind.sql()))
}
