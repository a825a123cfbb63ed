//! Which rows a condition can hold for, as equalities. They feed the index of subsets, and narrow
//! what is read from Postgres.

use super::evaluate::Scope;
use super::expr::{Expr, Op, Test};
use super::index::MAX_INDEXED_VALUES;
use super::kind::Kind;
use super::node::{Field, RangeId};
use super::parents::Route;
use super::probe::Probe;
use super::set::Key;
use super::value::{Fault, Value};
use std::collections::{HashMap, HashSet};

pub enum IndexKeys {
    /// In any row that passes, one of the routes has one of its values.
    Terms(HashMap<Route, Vec<Value>>),
    /// Any row may pass.
    Unindexed,
    /// Every row does.
    Everything,
}

pub struct Survey<'a> {
    pub range: RangeId,
    pub scope: Scope<'a>,
    /// Text that was written out, such as `'open'`, which many users' subsets will share.
    pub literals: &'a HashSet<Value>,
}

impl IndexKeys {
    pub fn nothing() -> IndexKeys {
        IndexKeys::Terms(HashMap::new())
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self, IndexKeys::Terms(terms) if terms.is_empty())
    }

    pub fn or(self, other: IndexKeys) -> IndexKeys {
        match (self, other) {
            (IndexKeys::Everything, _) | (_, IndexKeys::Everything) => IndexKeys::Everything,
            (IndexKeys::Terms(mut terms), IndexKeys::Terms(more)) => {
                more.into_iter()
                    .for_each(|(probe, values)| terms.entry(probe).or_default().extend(values));
                IndexKeys::Terms(terms)
            }
            _ => IndexKeys::Unindexed,
        }
    }

    /// The column, if it is just some values of one that an ordinary index can find.
    pub fn column(&self) -> Option<&str> {
        let IndexKeys::Terms(terms) = self else { return None };
        let (route, values) = terms.iter().next().filter(|_| terms.len() == 1)?;
        let fits = route.path.is_empty()
            && route.probe.fits_an_index()
            && values.len() <= MAX_INDEXED_VALUES;
        fits.then_some(&route.probe.field().name)
    }

    /// A condition that every row within it passes.
    pub fn sql(&self) -> String {
        let IndexKeys::Terms(terms) = self else { return "true".into() };
        let tests = terms.iter().map(|(route, values)| {
            route
                .probe
                .sql(values.iter())
                .filter(|_| route.path.is_empty())
                .unwrap_or("true".into())
        });
        tests.chain(["false".into()]).collect::<Vec<_>>().join(" or ")
    }

    pub fn of_column(field: &Field, values: impl Iterator<Item = Value>) -> IndexKeys {
        IndexKeys::of(Probe::of_column(field), values)
    }

    pub(super) fn of(probe: Probe, values: impl Iterator<Item = Value>) -> IndexKeys {
        let values: Vec<Value> = values.filter(|value| !value.is_null()).collect();
        IndexKeys::Terms(
            (!values.is_empty()).then_some((probe.into(), values)).into_iter().collect(),
        )
    }

    fn at_most(self) -> IndexKeys {
        if let IndexKeys::Everything = self { IndexKeys::Unindexed } else { self }
    }
}

impl Survey<'_> {
    /// Fails if a part that depends on no row does.
    pub fn keys(&self, test: &Expr) -> Result<IndexKeys, Fault> {
        super::with_stack(|| self.any_form(test))
    }

    /// The rows for which a lookup uses one of these keys.
    pub fn looking_for(&self, lookup: &Expr, keys: &[impl std::borrow::Borrow<Key>]) -> IndexKeys {
        let parts = lookup.args[2..].iter().enumerate();
        let choices = parts.filter_map(|(index, part)| {
            let values = keys.iter().map(|key| key.borrow()[index].clone());
            Some(IndexKeys::of(Probe::of_scalar(part, self.range)?, values))
        });
        let unkeyed = || if keys.is_empty() { IndexKeys::nothing() } else { IndexKeys::Unindexed };
        self.narrowest(choices).unwrap_or_else(unkeyed)
    }

    /// Goes by the column that is likely to be shared most widely, and then by the number of values.
    pub fn narrowest(&self, choices: impl Iterator<Item = IndexKeys>) -> Option<IndexKeys> {
        let breadth =
            |(route, values): (&Route, &Vec<Value>)| match route.probe.field().kind.scalar() {
                Kind::Bool => 3,
                Kind::Enum(_) => 2,
                _ => usize::from(values.iter().any(|value| self.literals.contains(value))),
            };
        choices.min_by_key(|keys| match keys {
            IndexKeys::Terms(terms) => {
                (terms.iter().map(breadth).max(), terms.values().map(Vec::len).sum())
            }
            IndexKeys::Unindexed => (Some(usize::MAX), 0),
            IndexKeys::Everything => (Some(usize::MAX), 1),
        })
    }

    fn any_form(&self, test: &Expr) -> Result<IndexKeys, Fault> {
        if let Some(value) = self.fixed(test)? {
            return Ok(if value.is_true() { IndexKeys::Everything } else { IndexKeys::nothing() });
        }
        let args = || test.args.iter().map(|arg| self.keys(arg));
        let equal_to = |expr: &Expr, value: Value| {
            Probe::of(expr, self.range)
                .map(|probe| IndexKeys::of(probe, value.elements().iter().cloned()))
        };
        let keys = match (&test.op, test.args.as_slice()) {
            (Op::And, _) => self.narrowest(args().collect::<Result<Vec<_>, _>>()?.into_iter()),
            (Op::Or, _) => {
                Some(args().try_fold(IndexKeys::nothing(), |all, next| Ok(all.or(next?)))?)
            }
            (Op::Case, args) => Some(self.case(args)?),
            (_, [inner, ..]) if test.is_or_false() => Some(self.keys(inner)?),
            (Op::Column(_), _) => equal_to(test, Value::Bool(true)),
            (Op::Not, [inner]) if matches!(inner.op, Op::Column(_)) => {
                equal_to(inner, Value::Bool(false))
            }
            (Op::Among(values), [inner]) => Probe::of(inner, self.range)
                .map(|probe| IndexKeys::of(probe, values.iter().cloned())),
            (
                Op::Test(Test::EQUAL) | Op::Any(Test::EQUAL) | Op::Overlaps | Op::Contains,
                [left, right],
            ) => {
                let is_containing = matches!(test.op, Op::Contains);
                match (self.fixed(left)?, self.fixed(right)?) {
                    (_, Some(value)) if !(is_containing && value.elements().is_empty()) => {
                        equal_to(left, value)
                    }
                    (Some(value), _) if !is_containing => equal_to(right, value),
                    _ => None,
                }
            }
            _ => None,
        };
        Ok(keys.or_else(|| self.needing_a_row(test, true)).unwrap_or(IndexKeys::Unindexed))
    }

    fn case(&self, args: &[Expr]) -> Result<IndexKeys, Fault> {
        let ((branches, default), mut keys) = (args.as_chunks::<2>(), IndexKeys::nothing());
        let mut is_first = true;
        for [condition, result] in branches {
            match self.fixed(condition)? {
                Some(value) if value.is_true() && is_first => return self.keys(result),
                Some(value) if !value.is_true() => {}
                _ => {
                    let both = [self.keys(condition)?, self.keys(result)?];
                    keys =
                        keys.or(self.narrowest(both.into_iter()).unwrap_or(IndexKeys::Unindexed));
                    is_first = false;
                }
            }
        }
        let keys = keys
            .or(default.first().map_or(Ok(IndexKeys::nothing()), |default| self.keys(default))?);
        Ok(if is_first { keys } else { keys.at_most() })
    }

    /// For an expression that is null, or as a test false, unless some lookup finds a row.
    fn needing_a_row(&self, expr: &Expr, is_test: bool) -> Option<IndexKeys> {
        let keys_of = |lookup: &Expr, set: usize| match self.scope.sets.get(set)? {
            Some(set) => Some(self.looking_for(lookup, &Vec::from_iter(set.keys()))),
            None => self.through_parent(set),
        };
        match (&expr.op, expr.args.as_slice()) {
            (Op::Lookup(lookup), _) if is_test => keys_of(expr, lookup.set),
            (Op::Single, [found @ Expr { op: Op::Lookup(lookup), .. }]) => {
                keys_of(found, lookup.set)
            }
            (Op::Not, [Expr { op: Op::IsNull, args }]) if is_test => {
                self.needing_a_row(&args[0], false)
            }
            (Op::Among(_), [value]) if is_test => self.needing_a_row(value, false),
            (Op::Test(_) | Op::Conversion(_), args) => {
                args.iter().find_map(|arg| self.needing_a_row(arg, false))
            }
            _ => None,
        }
    }

    /// The rows whose parent can be in a set that is not held.
    fn through_parent(&self, set: usize) -> Option<IndexKeys> {
        let plan = &self.scope.plans[set];
        let (join, survey) = (plan.join.as_ref()?, Survey { range: plan.range, ..*self });
        let IndexKeys::Terms(terms) = survey.keys(&plan.filter).ok()? else { return None };
        let terms = terms.into_iter().map(|(mut route, values)| {
            route.path.insert(0, join.clone());
            (route, values)
        });
        Some(IndexKeys::Terms(terms.collect()))
    }

    /// The value of an expression that does not depend on the row.
    fn fixed(&self, expr: &Expr) -> Result<Option<Value>, Fault> {
        let value = (!expr.mentions(self.range)).then(|| expr.evaluate(None, self.scope));
        Ok(value.transpose()?.map(|value| value.into_owned()))
    }
}
