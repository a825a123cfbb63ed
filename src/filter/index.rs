//! Finds those whom a change concerns, in time that does not depend on how many others there are.

use super::reach::{Probe, Reach};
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
    pub(super) terms: Option<Vec<(Probe, HashSet<u64>)>>,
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
    by_term: HashMap<Probe, HashMap<u64, List<T>>>,
}

impl Interest {
    pub fn in_all_of(table: TableOid) -> Interest {
        Interest::new(table, Reach::Everything)
    }

    pub(super) fn new(table: TableOid, reach: Reach) -> Interest {
        let is_everything = matches!(reach, Reach::Everything);
        let terms = match reach {
            Reach::Terms(terms)
                if terms.values().map(Vec::len).sum::<usize>() <= MAX_INDEXED_VALUES =>
            {
                let hashed = terms.into_iter().map(|(probe, values)| {
                    let mut hashes =
                        HashSet::from_iter(values.iter().map(|value| HASHER.hash_one(value)));
                    hashes.shrink_to_fit();
                    (probe, hashes)
                });
                Some(hashed.collect())
            }
            _ => None,
        };
        Interest { table, is_unindexed: terms.is_none() && !is_everything, terms }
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
        for (probe, hashes) in interest.terms.iter().flatten() {
            let by_value = entries.by_term.entry(probe.clone()).or_default();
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
        for (probe, hashes) in interest.terms.iter().flatten() {
            let Some(by_value) = entries.by_term.get_mut(probe) else { continue };
            for hash in hashes {
                if by_value.get_mut(hash).is_some_and(remove_from) {
                    by_value.remove(hash);
                }
            }
            if by_value.is_empty() {
                entries.by_term.remove(probe);
            }
        }
        if remove_from(&mut entries.all) {
            self.0.remove(&interest.table);
        }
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
        for (probe, by_value) in &entries.by_term {
            let visit_value = |hash| by_value.get(&hash).into_iter().for_each(|list| visit(list));
            if each_hash(probe, change, &bytes, visit_value).is_none() {
                visit(&entries.all);
                break;
            }
        }
        max_bytes - bytes.left()
    }
}

/// Visits the probe's values in both rows. `None` if the change may concern anyone.
pub(super) fn each_hash(
    probe: &Probe,
    change: &Change<'_>,
    bytes: &Fuel,
    mut visit: impl FnMut(u64),
) -> Option<()> {
    for row in [change.prior, change.post].into_iter().flatten() {
        probe.read(row, bytes, |value| visit(HASHER.hash_one(value))).ok()?;
    }
    (change.kind != ChangeKind::Truncate).then_some(())
}
