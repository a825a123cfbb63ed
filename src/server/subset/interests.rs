//! Which of a connection's subsets a change may concern. Each is named by its place among them.

use super::subscription::Subscription;
use crate::catalog::TableOid;
use crate::filter::{Directory, Index, Interest, MAX_PROBED_BYTES, Parents, Place};
use crate::log::{Block, Change};
use std::collections::HashSet;
use std::sync::Arc;

/// With no more interests than this, trying each subset is as quick as an index.
const FEW_INTERESTS: usize = 4;

#[derive(Default)]
pub struct InterestIndex {
    interests: Vec<(Arc<Interest>, usize)>,
    /// `None` while there have been few interests, and `tables` has the table of each.
    index: Option<Box<Index<usize>>>,
    tables: Vec<(TableOid, usize)>,
    have_interests_changed: bool,
}

impl InterestIndex {
    /// Fills `places` with those of the subsets that the change may concern, in order. Returns the
    /// bytes that it parsed.
    pub fn concerned(
        &self,
        change: &Change<'_>,
        parents: &Parents,
        places: &mut Vec<usize>,
    ) -> usize {
        places.clear();
        let index = self.index.as_ref();
        let bytes = index.map_or(0, |index| {
            index.concerned(change, parents, MAX_PROBED_BYTES, |list| places.extend(list))
        });
        places.sort_unstable();
        places.extend(
            self.tables.iter().filter(|entry| entry.0 == change.table).map(|entry| entry.1),
        );
        places.dedup();
        bytes
    }

    /// The places of the block's changes that may concern a subset, until the next update.
    /// `None` if every change must be read.
    pub fn look_up(
        &self,
        directory: &Directory,
        block: &Block,
        parents: &Parents,
    ) -> Option<Vec<Place>> {
        let interests = self.interests.iter().map(|(interest, _)| &**interest);
        let look_up = || directory.look_up(block, parents, interests);
        block.is_worth_looking_up(self.interests.len()).then(look_up)?
    }

    /// `None` if they are as at the last call.
    pub fn take_if_changed(&mut self) -> Option<Vec<Arc<Interest>>> {
        let all = || self.interests.iter().map(|(interest, _)| interest.clone()).collect();
        std::mem::take(&mut self.have_interests_changed).then(all)
    }

    /// Touches only the interests that have come or gone.
    pub fn update(&mut self, all: &[Subscription]) {
        let placed = all.iter().enumerate().flat_map(|(place, subscription)| {
            subscription.interests().map(move |interest| (interest.clone(), place))
        });
        let name = |(interest, place): &(Arc<Interest>, usize)| (Arc::as_ptr(interest), *place);
        let mut names = HashSet::new();
        let now = Vec::from_iter(placed.filter(|placed| names.insert(name(placed))));
        if now.iter().map(name).eq(self.interests.iter().map(name)) {
            return;
        }
        let before = std::mem::replace(&mut self.interests, now);
        self.have_interests_changed = true;
        if self.interests.len() <= FEW_INTERESTS && self.index.is_none() {
            self.tables =
                self.interests.iter().map(|(interest, place)| (interest.table, *place)).collect();
            return;
        }
        let indexed = if self.index.is_some() { before } else { Vec::new() };
        let index = self.index.get_or_insert_default();
        for placed @ (interest, place) in &indexed {
            if !names.remove(&name(placed)) {
                index.remove(interest, *place);
            }
        }
        for (interest, place) in
            self.interests.iter().filter(|placed| names.contains(&name(placed)))
        {
            index.insert(interest, *place);
        }
        self.tables = Vec::new();
    }
}
