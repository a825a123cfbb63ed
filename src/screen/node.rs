//! One subset of a screen at one position.

use super::link::key_of;
use super::list::{Item, List};
use super::order::Comparer;
use super::partition::Partition;
use super::plan::Plan;
use crate::filter::{Fault, IndexKeys, Interest, Key, MAX_INDEXED_VALUES, Value};
use crate::log::{Change, Row};
use crate::protocol::ChangeKind;
use rpds::HashTrieMapSync;
use std::collections::HashSet;
use std::sync::Arc;

/// What a partition takes besides its rows, and a group besides its row for each of its columns.
const PARTITION_BYTES: usize = 256;
const TOTAL_BYTES: usize = 96;
/// For each change of a transaction. In a longer list, a step looks once for them all.
const MAX_ROWS_TO_SEARCH: usize = 256;
/// Going through this much of a node takes about as long as binding one byte of SQL.
pub const BYTES_PER_SQL_BYTE: usize = 2 << 10;

#[derive(Clone)]
pub struct Node {
    pub plan: Arc<Plan>,
    /// By the values of `on`, for each that one of the parent's rows has.
    pub(super) partitions: HashTrieMapSync<Key, Partition>,
    /// All its rows in order, if its plan [merges](Plan::is_merged) them.
    pub(super) merged: Option<Arc<List>>,
    pub bytes: usize,
    pub(super) groups: usize,
    /// For a child. Together they have every partition, and perhaps some that are gone.
    interests: Option<(Arc<Interest>, Option<Arc<Interest>>)>,
}

impl Node {
    pub(super) fn empty(plan: Arc<Plan>) -> Node {
        Node {
            plan,
            merged: None,
            partitions: HashTrieMapSync::new_sync(),
            bytes: 0,
            groups: 0,
            interests: None,
        }
    }

    /// Going through its rows costs no more than binding this much SQL.
    pub fn cost_bytes(&self) -> usize {
        self.bytes / BYTES_PER_SQL_BYTE
    }

    /// Those that its client has, for each parent in order.
    pub fn rows(&self) -> impl Iterator<Item = &Arc<Item>> {
        self.partitions.values().flat_map(|partition| partition.list.visible(&self.plan))
    }

    /// Also those outside its windows.
    pub fn held_rows(&self) -> impl Iterator<Item = &Arc<Item>> {
        self.partitions.values().flat_map(|partition| &partition.list.items)
    }

    /// `None` if it has no parent, and so takes its filter's.
    pub fn interests(&self) -> Option<impl Iterator<Item = &Arc<Interest>> + Clone> {
        self.interests.as_ref().map(|(all, gained)| std::iter::once(all).chain(gained))
    }

    /// Whether the change may leave it other than it is. `passes` is its filter, where that can tell.
    pub fn is_touched_by(
        &self,
        change: &Change<'_>,
        passes: impl Fn(Row<'_>) -> Option<bool>,
    ) -> bool {
        let near = |row| Some(row).filter(|row| self.reaches(*row) != Ok(Some(false)));
        let judged = |row| Some((row, passes(row))).filter(|(_, passes)| *passes != Some(false));
        match [change.prior, change.post].map(|row| row.and_then(near).and_then(judged)) {
            [None, None] => change.kind == ChangeKind::Truncate,
            [Some((prior, Some(true))), Some((post, Some(true)))] => {
                self.is_rewritten(prior, post) != Ok(false)
            }
            _ => true,
        }
    }

    /// Whether such a row would be held. `None` if only Postgres knows its place.
    fn reaches(&self, row: Row<'_>) -> Result<Option<bool>, Fault> {
        let Some(list) = self.list_of(row)? else { return Ok(Some(false)) };
        let Some(frontier) = &list.frontier else { return Ok(Some(true)) };
        let (place, comparer) = (Item::place_of(&self.plan, row)?, Comparer::default());
        let is_within = comparer.rows(&self.plan.order, &place, &frontier.place).is_le();
        Ok((comparer.guesses() == 0).then_some(is_within))
    }

    /// For an update of a row that passes the filter before and after.
    fn is_rewritten(&self, prior: Row<'_>, post: Row<'_>) -> Result<bool, Fault> {
        let plan = &*self.plan;
        if plan.projection.of(prior).ok_or(Fault)? == plan.projection.of(post).ok_or(Fault)? {
            return Ok(false);
        } else if self.reaches(prior)?.is_some() {
            return Ok(true);
        }
        // A row that stays in its place is held only if it is now.
        let key = Item::key_of(plan, prior)?;
        Ok(Item::place_of(plan, prior)? != Item::place_of(plan, post)?
            || key_of(&plan.link.own, prior)? != key_of(&plan.link.own, post)?
            || self.list_of(prior)?.is_some_and(|List { items, .. }| {
                items.len() > MAX_ROWS_TO_SEARCH || items.iter().any(|item| item.key == key)
            }))
    }

    fn list_of(&self, row: Row<'_>) -> Result<Option<&List>, Fault> {
        Ok(self
            .partitions
            .get(&key_of(&self.plan.link.own, row)?)
            .map(|partition| &*partition.list))
    }

    /// Whether the row belongs to one of its parent's.
    pub fn may_have(&self, row: Row<'_>) -> bool {
        !matches!(self.list_of(row), Ok(None))
    }

    pub(super) fn set(&mut self, key: Key, partition: Option<Partition>) {
        let columns = self.plan.columns.len();
        let size = |partition: &Partition| {
            let groups = partition.groups.as_ref().map_or(0, HashTrieMapSync::size);
            (PARTITION_BYTES + partition.list.bytes + groups * (2 + columns) * TOTAL_BYTES, groups)
        };
        let [before, after] =
            [self.partitions.get(&key), partition.as_ref()].map(|it| it.map_or((0, 0), size));
        (self.bytes, self.groups) =
            (self.bytes + after.0 - before.0, self.groups + after.1 - before.1);
        match partition {
            Some(partition) => self.partitions.insert_mut(key, partition),
            None => drop(self.partitions.remove_mut(&key)),
        }
    }

    /// Each viewer indexes what is new here, so most of the time only a few keys are.
    pub(super) fn index(&mut self, gained: &[Key]) {
        let (plan, table) = (&*self.plan, self.plan.table().oid);
        if !plan.has_parent() || (gained.is_empty() && self.interests.is_some()) {
            return;
        }
        let interest = |keys: Vec<&Key>| {
            let values =
                |column: usize| HashSet::<&Value>::from_iter(keys.iter().map(|key| &key[column]));
            let columns = plan.link.own.iter().zip((0..).map(values));
            let widest = columns.max_by_key(|(_, values)| values.len());
            let (field, values) = widest.expect("a child has a column in `on`");
            Interest::new(table, IndexKeys::of_column(field, values.into_iter().cloned()))
        };
        if let Some((all, earlier)) = &mut self.interests {
            let more = interest(gained.iter().collect()).joined(earlier.as_deref());
            if (all.is_unindexed && self.partitions.size() > MAX_INDEXED_VALUES)
                || (!all.is_unindexed
                    && !more.is_unindexed
                    && more.values() <= all.values().isqrt())
            {
                *earlier = (!all.is_unindexed).then(|| more.into());
                return;
            }
        }
        self.interests = Some((interest(self.partitions.keys().collect()).into(), None));
    }
}
