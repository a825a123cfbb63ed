//! A node on its way to another position. It takes in its parent's rows and its own that came and
//! went, says what it must then read from Postgres, and takes in the answer.

use super::aggregate::Totals;
use super::delta::Delta;
use super::group::Group;
use super::link::{Spelling, key_of, spelling_of};
use super::list::{Item, List};
use super::node::Node;
use super::order::Comparer;
use super::partition::Partition;
use super::plan::Plan;
use super::{sql, too_many_bytes, too_many_groups};
use crate::filter::{Fault, Field, Key};
use crate::log::{Row, RowBuf};
use crate::protocol::{MAX_GROUPS, MAX_SCREEN_BYTES, ProtocolError};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// With more, their partitions are read whole.
const MAX_STALE_GROUPS: usize = 100;

/// Rows of a plan's projection that came, with 1, or went, with -1.
pub type SignedRows = Vec<(RowBuf, i64)>;

#[derive(Clone)]
pub struct Draft {
    node: Node,
    touched: HashSet<Key>,
    gained: Vec<Key>,
    has_another_window: bool,
    pub reading: Reading,
}

/// What only Postgres can tell.
#[derive(Default, Clone)]
pub struct Reading {
    /// By the values of `on`, each with their JSON.
    pub(super) partitions: HashMap<Key, Spelling>,
    /// By the values of `on` and `groupBy`, likewise.
    pub(super) groups: HashMap<Key, Spelling>,
}

impl Reading {
    pub fn keys(&self) -> usize {
        self.partitions.len() + self.groups.len()
    }

    pub fn is_empty(&self) -> bool {
        self.partitions.is_empty() && self.groups.is_empty()
    }

    /// Whether a row of the table bears on it.
    pub fn covers(&self, plan: &Plan, row: Row<'_>) -> bool {
        let is_in_a_group = |totals: &Totals| {
            key_of(&totals.key, row).map_or(true, |key| self.groups.contains_key(&key))
        };
        key_of(&plan.link.own, row).map_or(true, |key| self.partitions.contains_key(&key))
            || (!self.groups.is_empty() && plan.totals.as_ref().is_some_and(is_in_a_group))
    }
}

impl Draft {
    /// `parents` are the parent's rows that came and went since `base`, or without one, all that it has.
    pub fn new<'p>(
        plan: &Arc<Plan>,
        base: Option<&Node>,
        parents: impl Iterator<Item = (&'p Arc<Item>, i64)>,
    ) -> Result<Draft, Fault> {
        let mut node = base.map_or_else(|| Node::empty(plan.clone()), Node::clone);
        let has_another_window = (node.plan.offset, node.plan.limit) != (plan.offset, plan.limit);
        let touched = node.partitions.keys().take_while(|_| has_another_window).cloned().collect();
        node.plan = plan.clone();
        let mut draft = Draft {
            node,
            touched,
            gained: Vec::new(),
            has_another_window,
            reading: Reading::default(),
        };

        let mut counts = HashMap::<Key, (i64, Spelling)>::new();
        if base.is_none() && !plan.has_parent() {
            counts.insert(Key::default(), (1, Spelling::new()));
        }
        for (parent, sign) in parents {
            if let Some(key) = plan.link.of_parent(parent.row.row())? {
                let spelling = spelling_of(&plan.link.parents, parent.row.row())?;
                counts.entry(key).or_insert((0, spelling)).0 += sign;
            }
        }
        for (key, (more, spelling)) in counts.into_iter().filter(|(_, (more, _))| *more != 0) {
            let mut partition = draft.node.partitions.get(&key).cloned().unwrap_or_else(|| {
                draft.gained.push(key.clone());
                draft.reading.partitions.insert(key.clone(), spelling.clone());
                Partition { spelling: spelling.into(), ..Partition::default() }
            });
            partition.parents = partition.parents.saturating_add_signed(more as isize);
            draft.touched.insert(key.clone());
            draft.node.set(key, Some(partition).filter(|partition| partition.parents > 0));
        }
        Ok(draft)
    }

    /// Whether it can make use of a row that came or went.
    pub fn takes(&self, row: Row<'_>) -> bool {
        self.node.may_have(row)
    }

    pub fn with_changes(&self, changes: &SignedRows, comparer: &Comparer) -> Result<Draft, Fault> {
        let (mut draft, plan) = (self.clone(), &*self.node.plan);
        for (key, rows) in by_key(&plan.link.own, changes.iter().map(|(row, sign)| (row, *sign)))? {
            let partition = self.node.partitions.get(&key);
            let Some(partition) = partition.filter(|_| !self.reading.partitions.contains_key(&key))
            else {
                continue;
            };
            let partition = match &plan.totals {
                None => partition.with_rows(plan, rows.into_iter(), comparer)?,
                Some(totals) => {
                    let mut groups = Vec::new();
                    for (key, rows) in by_key(&totals.key, rows.into_iter())? {
                        let held =
                            partition.group(&key).cloned().unwrap_or_else(|| Group::empty(totals));
                        match held.with(totals, &rows, comparer)? {
                            Some(group) => groups.push((key, Some(group))),
                            None => drop(
                                draft
                                    .reading
                                    .groups
                                    .insert(key, spelling_of(&totals.key, rows[0].0.row())?),
                            ),
                        }
                    }
                    partition.with_groups(plan, totals, groups, comparer)?
                }
            };
            draft.touched.insert(key.clone());
            draft.node.set(key, Some(partition));
        }

        let Draft { node, touched, reading, .. } = &mut draft;
        let stale = std::mem::take(&mut reading.groups);
        let are_many = stale.len() > MAX_STALE_GROUPS;
        let with_stale =
            HashSet::<&[_]>::from_iter(stale.keys().map(|key| &key[..plan.link.own.len()]));
        for (key, partition) in touched.iter().filter_map(|key| node.partitions.get_key_value(key))
        {
            if partition.list.is_short(plan) || (are_many && with_stale.contains(&**key)) {
                reading.partitions.insert(key.clone(), partition.spelling.to_vec());
            }
        }
        reading.groups = if are_many { HashMap::new() } else { stale };
        Ok(draft)
    }

    /// `answer` is to the query of [`sql::reading`], which was given the `lost` rows too.
    pub fn with_answer(
        &self,
        sql::Answer { rows: answer, is_cut }: &sql::Answer,
        lost: &[RowBuf],
        comparer: &Comparer,
    ) -> Result<Draft, Fault> {
        let (mut draft, plan) = (self.clone(), &*self.node.plan);
        let Reading { partitions, groups: stale } = std::mem::take(&mut draft.reading);
        let emptied = |key: &Key| {
            let held = self.node.partitions.get(key).ok_or(Fault)?.clone();
            let is_read = partitions.contains_key(key);
            Ok(if is_read {
                Partition { list: Arc::default(), groups: None, ..held }
            } else {
                held
            })
        };
        let Some(totals) = &plan.totals else {
            let sorted = |rows| by_key(&plan.link.own, <[RowBuf]>::iter(rows).map(|row| (row, 1)));
            let (mut answer, mut lost) = (sorted(answer)?, sorted(lost)?);
            for key in partitions.keys() {
                let rows = answer.remove(key).unwrap_or_default();
                let mut added = lost.remove(key).unwrap_or_default();
                let mut partition = emptied(key)?;
                if plan.order.is_empty() {
                    added.extend(rows);
                } else {
                    let is_whole = !is_cut && rows.len() < sql::rows_to_read(plan);
                    let items = rows.into_iter().map(|(row, _)| Item::new(plan, row.clone()));
                    partition.list = List::of(items.collect::<Result<_, _>>()?, is_whole).into();
                }
                draft.node.set(
                    key.clone(),
                    Some(partition.with_rows(plan, added.into_iter(), comparer)?),
                );
            }
            return Ok(draft);
        };

        let mut groups =
            HashMap::<Key, Option<Group>>::from_iter(stale.into_keys().map(|key| (key, None)));
        groups.extend(
            sql::groups_in(totals, answer)?.into_iter().map(|(key, group)| (key, Some(group))),
        );
        let mut updates = HashMap::<Key, Vec<_>>::from_iter(
            partitions.keys().map(|key| (key.clone(), Vec::new())),
        );
        for (key, group) in groups {
            updates.entry(key[..plan.link.own.len()].into()).or_default().push((key, group));
        }
        for (key, groups) in updates {
            let partition = emptied(&key)?.with_groups(plan, totals, groups, comparer)?;
            draft.node.set(key, Some(partition));
        }
        Ok(draft)
    }

    /// The last stage for a plan that merges its rows.
    pub fn merged(&self, base: Option<&Node>, comparer: &Comparer) -> Draft {
        let rows = |node: &Node| {
            let partitions = self.touched.iter().filter_map(|key| node.partitions.get(key));
            Vec::from_iter(partitions.flat_map(|it| it.list.visible(&node.plan)).cloned())
        };
        let (removed, added) = (base.map(rows).unwrap_or_default(), rows(&self.node));
        let list = self.node.merged.clone().unwrap_or_default();
        let mut draft = self.clone();
        draft.node.merged = Some(list.with(&self.node.plan, [&removed, &added], comparer).into());
        draft
    }

    /// Going through it costs no more than binding this much SQL.
    pub fn cost_bytes(&self) -> usize {
        self.node.cost_bytes() + self.touched.len()
    }

    /// Whether Postgres must be asked for more of its parents' rows than are known already.
    pub fn is_mostly_new(&self) -> bool {
        2 * self.gained.len() > self.node.partitions.size()
    }

    /// Whether it is just its base so far.
    pub fn is_untouched(&self) -> bool {
        self.touched.is_empty() && !self.has_another_window
    }

    /// With what takes a client there from the `base` that it was made from.
    pub fn finish(mut self, base: Option<&Node>) -> Result<(Node, Option<Delta>), ProtocolError> {
        if self.node.groups > MAX_GROUPS {
            return Err(too_many_groups());
        } else if self.node.bytes > MAX_SCREEN_BYTES {
            return Err(too_many_bytes());
        }
        self.node.index(&self.gained);
        let delta = base.map(|base| Delta::within(Some(base), &self.node, self.touched.iter()));
        Ok((self.node, delta))
    }
}

type RowsByKey<'r> = HashMap<Key, Vec<(&'r RowBuf, i64)>>;

fn by_key<'r>(
    fields: &[Field],
    rows: impl Iterator<Item = (&'r RowBuf, i64)>,
) -> Result<RowsByKey<'r>, Fault> {
    let mut sorted = HashMap::<_, Vec<_>>::new();
    for (row, sign) in rows {
        sorted.entry(key_of(fields, row.row())?).or_default().push((row, sign));
    }
    Ok(sorted)
}
