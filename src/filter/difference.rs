//! What follows for a filter's levels when some of its sets change.

use super::expr::{Expr, Op};
use super::index::{Interest, MAX_INDEXED_VALUES};
use super::index_keys::IndexKeys;
use super::live::Filter;
use super::probe::{KeyProbes, Probe};
use super::set::{ChangedKeys, Key};
use super::value::Fault;
use crate::log::Row;
use std::collections::HashSet;
use std::sync::Arc;

/// An interest with no more values than this is made anew at each change.
const FEW_VALUES: usize = 32;

/// A filter at two moments.
pub struct Transition {
    pub before: Filter,
    /// While it is being worked out, it has only the first few sets.
    pub after: Filter,
    /// For each of those. `None` where it is not known.
    pub changes: Vec<Option<Arc<ChangedKeys>>>,
}

/// The rows of a level that may come out differently: those that have one of these keys.
pub struct Difference(pub Vec<(KeyProbes, HashSet<Key>)>);

/// For each level, one as it was last made, and one for the keys that have changed since. So a change
/// of a large set costs little more than its own keys.
#[derive(Clone)]
pub struct Interests(Vec<(Arc<Interest>, Option<Arc<Interest>>)>);

impl Transition {
    pub fn starting_at(before: &Filter) -> Transition {
        let after = Filter::without_sets(before.program.clone(), before.max_parents);
        Transition { before: before.clone(), after, changes: Vec::new() }
    }

    /// Between two moments at which its sets are the same.
    pub fn without_change(filter: &Filter) -> Transition {
        let changes = vec![Some(Arc::default()); filter.sets.len()];
        Transition { before: filter.clone(), after: filter.clone(), changes }
    }

    /// `None` if it may be any row.
    pub fn difference(&self, level: usize) -> Option<Difference> {
        let range = self.before.program.level(level).range;
        let sought = |(lookup, set): (&Expr, usize)| {
            let keys = &self.changes[set].as_ref()?.keys;
            let usable = lookup.args[2..].iter().enumerate().filter_map(|(index, part)| {
                let probe = Probe::of_scalar(part, range)?;
                probe.operands([&keys[0][index]].into_iter()).map(|_| (index, probe))
            });
            let (places, probes): (Vec<usize>, Vec<Probe>) = usable.unzip();
            let keys = keys.iter().map(|key| places.iter().map(|at| key[*at].clone()).collect());
            (!probes.is_empty()).then(|| (KeyProbes(probes), keys.collect()))
        };
        self.changed_lookups(level).map(sought).collect::<Option<_>>().map(Difference)
    }

    /// Whether it is certain that the subset loses no row.
    pub fn only_widens(&self) -> bool {
        let is_same = |expr: &Expr| !expr.sets().any(|set| self.has_changed(set));
        let mut pending = vec![&self.before.program.main.filter];
        while let Some(expr) = pending.pop() {
            match expr.op {
                Op::And | Op::Or | Op::IsTrue => pending.extend(&expr.args),
                Op::Lookup(lookup)
                    if expr.args.iter().all(is_same)
                        && self.changes[lookup.set].as_ref().is_some_and(|set| !set.has_losses) => {
                }
                _ if is_same(expr) => {}
                _ => return false,
            }
        }
        true
    }

    /// Whether the subset's own test looks into a set that has changed, and that is neither one of
    /// parents nor one of a whole table: the user's seats, say.
    pub fn changes_a_membership(&self) -> bool {
        self.changed_lookups(self.changes.len()).any(|(_, set)| {
            self.after.program.sets[set].join.is_none()
                && matches!(self.after.index_keys(set), Ok(IndexKeys::Terms(_)))
        })
    }

    fn has_changed(&self, set: usize) -> bool {
        self.changes[set].as_ref().is_none_or(|changed| !changed.keys.is_empty())
    }

    fn changed_lookups(&self, level: usize) -> impl Iterator<Item = (&Expr, usize)> {
        let exprs = self.before.program.level(level).parts().flat_map(Expr::all);
        exprs.filter_map(|expr| match expr.op {
            Op::Lookup(lookup) if self.has_changed(lookup.set) => Some((expr, lookup.set)),
            _ => None,
        })
    }

    /// Whether the rows that can pass a level are indexed by other values than before.
    fn moves_the_index_of(&self, level: usize) -> bool {
        self.before.program.level(level).inner.iter().any(|&set| {
            match (&self.before.sets[set], &self.after.sets[set]) {
                (None, None) => self.moves_the_index_of(set),
                (Some(_), Some(_)) => self.has_changed(set),
                _ => true,
            }
        })
    }

    /// `None` if the level's interest must be made anew.
    fn gained_keys(&self, level: usize) -> Option<IndexKeys> {
        let survey = self.after.survey(level);
        let mut gained = IndexKeys::nothing();
        for (lookup, set) in self.changed_lookups(level) {
            gained = gained.or(survey.looking_for(lookup, &self.changes[set].as_ref()?.keys));
        }
        (matches!(gained, IndexKeys::Terms(_)) && self.after.paths(level).is_empty())
            .then_some(gained)
    }
}

impl Difference {
    /// The first of its terms that the row meets.
    pub fn term_of(&self, row: Row<'_>) -> Result<Option<usize>, Fault> {
        for (place, (probes, keys)) in self.0.iter().enumerate() {
            if probes.read(row)?.is_some_and(|key| keys.contains(&key)) {
                return Ok(Some(place));
            }
        }
        Ok(None)
    }

    pub fn sql(&self) -> String {
        let tests = self.0.iter().map(|(probes, keys)| probes.sql(keys.iter()));
        Vec::from_iter(tests.chain(["false".into()])).join(" or ")
    }
}

impl Interests {
    /// Without `has_main`, only those of its sets.
    pub fn of(filter: &Filter, has_main: bool) -> Result<Interests, Fault> {
        let levels = 0..filter.sets.len() + usize::from(has_main);
        let levels = levels.map(|level| Ok((filter.interest(level)?, None)));
        levels.collect::<Result<_, _>>().map(Interests)
    }

    pub fn after(&self, transition: &Transition) -> Result<Interests, Fault> {
        let is_too_large_to_index = transition.after.size().entries > MAX_INDEXED_VALUES;
        let levels = self.0.iter().enumerate().map(|(level, (base, gained))| {
            if !transition.moves_the_index_of(level) || (base.is_unindexed && is_too_large_to_index)
            {
                return Ok((base.clone(), gained.clone()));
            }
            if base.values() > FEW_VALUES
                && let Some(keys) = transition.gained_keys(level)
                && let more = Interest::new(base.table, keys).joined(gained.as_deref())
                && !more.is_unindexed
                && more.values() <= base.values().isqrt()
            {
                return Ok((base.clone(), Some(Arc::new(more))));
            }
            Ok((transition.after.interest(level)?, None))
        });
        levels.collect::<Result<_, _>>().map(Interests)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Interest>> + Clone {
        self.0.iter().flat_map(|(base, gained)| std::iter::once(base).chain(gained))
    }
}

impl Filter {
    /// So that a large transaction is not read whole for each who has a few rows in it.
    pub fn interest(&self, level: usize) -> Result<Arc<Interest>, Fault> {
        Ok(Interest::new(self.program.level(level).source.table.oid, self.index_keys(level)?)
            .into())
    }
}
