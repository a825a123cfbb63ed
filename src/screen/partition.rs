//! What a node holds for one value of its `on`.

use super::aggregate::Totals;
use super::group::Group;
use super::list::{Item, List};
use super::order::Comparer;
use super::plan::Plan;
use crate::filter::{Fault, Key};
use crate::log::RowBuf;
use rpds::HashTrieMapSync;
use std::sync::Arc;

#[derive(Default, Clone)]
pub struct Partition {
    /// The rows of the parent that name it.
    pub parents: usize,
    /// The JSON of its key.
    pub spelling: Arc<[Option<String>]>,
    pub list: Arc<List>,
    /// Each with its row, which is in the list.
    pub groups: Option<HashTrieMapSync<Key, (Group, Arc<Item>)>>,
}

impl Partition {
    pub fn group(&self, key: &Key) -> Option<&Group> {
        Some(&self.groups.as_ref()?.get(key)?.0)
    }

    pub fn with_rows<'r>(
        &self,
        plan: &Plan,
        rows: impl Iterator<Item = (&'r RowBuf, i64)>,
        comparer: &Comparer,
    ) -> Result<Partition, Fault> {
        let (mut removed, mut added) = (Vec::new(), Vec::new());
        for (row, sign) in rows {
            if sign < 0 { &mut removed } else { &mut added }.push(Item::new(plan, row.clone())?);
        }
        let mut list = self.list.with(plan, [&removed, &added], comparer);
        list.trim(plan);
        Ok(Partition { list: list.into(), ..self.clone() })
    }

    /// `None` for a group that is gone.
    pub fn with_groups(
        &self,
        plan: &Plan,
        totals: &Totals,
        updates: Vec<(Key, Option<Group>)>,
        comparer: &Comparer,
    ) -> Result<Partition, Fault> {
        let (mut groups, mut removed, mut added) =
            (self.groups.clone().unwrap_or_default(), Vec::new(), Vec::new());
        for (key, group) in updates {
            removed.extend(groups.get(&key).map(|(_, item)| item.clone()));
            match group.and_then(|group| Some((group.row(totals)?, group))) {
                Some((row, group)) => {
                    let item = Item::new(plan, row)?;
                    added.push(item.clone());
                    groups.insert_mut(key, (group, item));
                }
                None => drop(groups.remove_mut(&key)),
            }
        }
        let list = self.list.with(plan, [&removed, &added], comparer).into();
        Ok(Partition { list, groups: Some(groups), ..self.clone() })
    }
}
