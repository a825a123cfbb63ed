//! Finds those whom a change concerns, in time that does not depend on how many others there are.

use super::index_keys::IndexKeys;
use super::parents::{Parents, Path, Route};
use super::value::Fuel;
use crate::catalog::TableOid;
use crate::log::Change;
use crate::protocol::ChangeKind;
use smallvec::SmallVec;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// With more values than this, keeping the index current would cost more than it saves.
pub const MAX_INDEXED_VALUES: usize = 10_000;

/// What probes may parse of one change for one connection. Past it, the change concerns anyone.
pub const MAX_PROBED_BYTES: usize = 256 << 10;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// Changes to one table that someone needs to see.
pub struct Interest {
    pub table: TableOid,
    /// Hashes of values. `None` for every change.
    pub(super) terms: Option<Vec<(Route, HashSet<u64>)>>,
    /// It is told of every change, though only some concern it.
    pub is_unindexed: bool,
}

pub struct Index<T>(HashMap<TableOid, Entries<T>>);

/// Most values concern one subset, which then takes no allocation.
type List<T> = SmallVec<[T; 1]>;

/// Lists have an item for each interest, so the same `T` may be in one several times.
struct Entries<T> {
    all: List<T>,
    of_every_change: List<T>,
    by_term: HashMap<Route, HashMap<u64, List<T>>>,
}

impl Interest {
    pub fn in_all_of(table: TableOid) -> Interest {
        Interest::new(table, IndexKeys::Everything)
    }

    pub fn new(table: TableOid, keys: IndexKeys) -> Interest {
        let is_everything = matches!(keys, IndexKeys::Everything);
        let terms = match keys {
            IndexKeys::Terms(terms)
                if terms.values().map(Vec::len).sum::<usize>() <= MAX_INDEXED_VALUES =>
            {
                let hashed = terms.into_iter().map(|(route, values)| {
                    let mut hashes =
                        HashSet::from_iter(values.iter().map(|value| HASHER.hash_one(value)));
                    hashes.shrink_to_fit();
                    (route, hashes)
                });
                Some(hashed.collect())
            }
            _ => None,
        };
        Interest { table, is_unindexed: terms.is_none() && !is_everything, terms }
    }

    /// Whether it takes a row's parents to tell if a change concerns it.
    pub fn needs_parents(&self) -> bool {
        self.terms.iter().flatten().any(|(route, _)| !route.path.is_empty())
    }

    pub fn values(&self) -> usize {
        self.terms.iter().flatten().map(|(_, hashes)| hashes.len()).sum()
    }

    pub fn joined(mut self, other: Option<&Interest>) -> Interest {
        let theirs = other.and_then(|other| other.terms.as_ref());
        if let Some((terms, theirs)) = self.terms.as_mut().zip(theirs) {
            for (route, hashes) in theirs {
                match terms.iter_mut().find(|(own, _)| own == route) {
                    Some((_, own)) => own.extend(hashes),
                    None => terms.push((route.clone(), hashes.clone())),
                }
            }
        }
        self
    }
}

impl<T> Default for Index<T> {
    fn default() -> Index<T> {
        Index(HashMap::new())
    }
}

impl<T: Copy + PartialEq> Index<T> {
    pub fn insert(&mut self, interest: &Interest, item: T) {
        let empty =
            || Entries { all: List::new(), of_every_change: List::new(), by_term: HashMap::new() };
        let entries = self.0.entry(interest.table).or_insert_with(empty);
        entries.all.push(item);
        entries.of_every_change.extend(interest.terms.is_none().then_some(item));
        for (route, hashes) in interest.terms.iter().flatten() {
            let by_value = entries.by_term.entry(route.clone()).or_default();
            hashes.iter().for_each(|hash| by_value.entry(*hash).or_default().push(item));
        }
    }

    pub fn remove(&mut self, interest: &Interest, item: T) {
        let Some(entries) = self.0.get_mut(&interest.table) else { return };
        let remove_from = |list: &mut List<T>| {
            list.iter().rposition(|other| *other == item).map(|place| list.swap_remove(place));
            list.is_empty()
        };
        if interest.terms.is_none() {
            remove_from(&mut entries.of_every_change);
        }
        for (route, hashes) in interest.terms.iter().flatten() {
            let Some(by_value) = entries.by_term.get_mut(route) else { continue };
            for hash in hashes {
                if by_value.get_mut(hash).is_some_and(remove_from) {
                    by_value.remove(hash);
                }
            }
            if by_value.is_empty() {
                entries.by_term.remove(route);
            }
        }
        if remove_from(&mut entries.all) {
            self.0.remove(&interest.table);
        }
    }

    /// The parents that it takes to tell whom a change of the table concerns.
    pub fn paths(&self, table: TableOid) -> HashSet<Path> {
        let routes = self.0.get(&table).into_iter().flat_map(|entries| entries.by_term.keys());
        routes.filter(|route| !route.path.is_empty()).map(|route| route.path.clone()).collect()
    }

    /// Everyone with an interest in the table.
    pub fn of_table(&self, table: TableOid) -> &[T] {
        self.0.get(&table).map_or(&[], |entries| &entries.all)
    }

    /// Whether it takes a look at a change to tell whom it concerns.
    pub fn is_selective(&self, table: TableOid) -> bool {
        self.0.get(&table).is_some_and(|entries| entries.all.len() > entries.of_every_change.len())
    }

    /// Calls `visit` with lists that together have everyone whom the change may concern. Returns the
    /// bytes that it parsed.
    pub fn concerned<'a>(
        &'a self,
        change: &Change<'_>,
        parents: &Parents,
        max_bytes: usize,
        mut visit: impl FnMut(&'a [T]),
    ) -> usize {
        let Some(entries) = self.0.get(&change.table) else { return 0 };
        if change.kind == ChangeKind::Truncate {
            visit(&entries.all);
            return 0;
        }
        visit(&entries.of_every_change);
        let bytes = Fuel::new(max_bytes);
        for (route, by_value) in &entries.by_term {
            let visit_value = |hash| by_value.get(&hash).into_iter().for_each(|list| visit(list));
            if each_hash(route, change, parents, &bytes, visit_value).is_none() {
                visit(&entries.all);
                break;
            }
        }
        max_bytes - bytes.left()
    }
}

/// Visits the route's values in both rows. `None` if the change may concern anyone.
pub(super) fn each_hash(
    route: &Route,
    change: &Change<'_>,
    parents: &Parents,
    bytes: &Fuel,
    mut visit: impl FnMut(u64),
) -> Option<()> {
    for row in [change.prior, change.post].into_iter().flatten() {
        route.read(row, parents, bytes, |value| visit(HASHER.hash_one(value))).ok()?;
    }
    (change.kind != ChangeKind::Truncate).then_some(())
}
