//! Goes through the blocks at hand, each transaction in up to three passes, and stops anywhere.

use super::{BlockParents, Feed, Open, ParentsRequest, Pass, Pause};
use crate::filter::{Directory, Place};
use crate::log::{Block, Change, Part};
use crate::protocol::Lsn;
use crate::server::subset::subscriptions::Occasion;
use crate::server::transport::outbox::Outbox;
use std::collections::HashSet;
use std::sync::Arc;

/// A few milliseconds' worth.
const MAX_EFFORT: usize = 100_000;

/// Keeps what the directory said of the block at hand.
struct Listing<'a> {
    directory: &'a Directory,
    block: &'a Block,
    /// When `places` was looked up.
    edits: Option<u64>,
    places: Option<Vec<Place>>,
}

impl Listing<'_> {
    /// Those from `first` on. `None` if every change must be read.
    fn from(&mut self, first: Place, feed: &Feed) -> Option<&[Place]> {
        let Feed { subscriptions, parents, .. } = feed;
        if self.edits.replace(subscriptions.edits) != Some(subscriptions.edits) {
            self.places =
                subscriptions.interests.look_up(self.directory, self.block, &parents.found);
        }
        let places = self.places.as_ref()?;
        Some(&places[places.partition_point(|place| *place < first)..])
    }
}

impl Open {
    fn new(pass: Pass, block: &Arc<Block>, first_part: usize) -> Open {
        Open { pass, first_block: (pass != Pass::Delivering).then(|| block.clone()), first_part }
    }
}

impl Feed {
    /// Goes on until the blocks are used up, the outbox is full, a subset needs Postgres, or it is
    /// tired.
    pub fn pump(
        &mut self,
        directory: &Directory,
        ready_after: Option<Lsn>,
        out: &mut Outbox,
    ) -> Pause {
        self.ready_after = ready_after;
        (self.is_aside, self.pause) = (std::mem::take(&mut self.is_at_a_costly_row), None);
        self.pump_blocks(directory, out);
        self.flush_amendment(out);
        self.txn.rest();
        if self.blocks.is_empty() {
            self.parents = BlockParents::default();
        }
        self.pause.take().unwrap_or_else(|| {
            let is_tired = self.effort > MAX_EFFORT;
            self.effort = if is_tired { 0 } else { self.effort };
            if is_tired { Pause::Tired } else { Pause::Other }
        })
    }

    fn pump_blocks(&mut self, directory: &Directory, out: &mut Outbox) {
        if self.open.is_none() && self.subscriptions.needs().any() {
            return;
        }
        self.send_owed_readies(out);
        while let Some(block) = self.blocks.front().cloned() {
            let mut listing = Listing { directory, block: &block, edits: None, places: None };
            loop {
                if !self.has_parents_for(&block) {
                    return;
                }
                let Some(part) = self.next_concerning(&block, &mut listing) else { break };
                if !self.pump_part(&block, part, &mut listing, out) {
                    return;
                }
            }
            self.position = self.position.max(block.span.end);
            self.next_part = 0;
            self.blocks.pop_front();
        }
    }

    /// If not, it asks for them.
    fn has_parents_for(&mut self, block: &Arc<Block>) -> bool {
        let asked_at = self
            .subscriptions
            .fetches_parents()
            .then_some((block.offset, self.subscriptions.edits));
        if self.parents.asked_at == asked_at {
            return true;
        }
        self.parents = BlockParents { asked_at, ..BlockParents::default() };
        let paths = Vec::from_iter(self.subscriptions.paths_for(block, self.position));
        if paths.is_empty() {
            return true;
        }
        let is_committed = self.open.as_ref().is_some_and(|open| open.pass != Pass::Prescan);
        self.pause =
            Some(Pause::NeedsParents(ParentsRequest { block: block.clone(), paths, is_committed }));
        false
    }

    /// Passes over parts that concern no subset.
    fn next_concerning<'b>(
        &mut self,
        block: &'b Block,
        listing: &mut Listing<'_>,
    ) -> Option<&'b Part> {
        if self.open.is_none()
            && self.subscriptions.may_skip_parts_of(block)
            && let Some(places) = listing.from(self.place(), self)
        {
            self.next_part = places.first().map_or(block.parts.len(), |place| place.part as usize);
            let passed = block.parts[..self.next_part].last();
            self.position = passed.map_or(self.position, |part| part.commit.lsn.max(self.position));
        }
        block.parts.get(self.next_part)
    }

    fn place(&self) -> Place {
        Place { part: self.next_part as u32, start: self.next_change as u32 }
    }

    /// Passes over the part's changes that concern no subset, unless those must be counted.
    fn skip_changes(&mut self, part_bytes: usize, listing: &mut Listing<'_>) {
        let here = self.place();
        if self.next_subset == 0
            && self.subscriptions.numbered_at.is_none()
            && let Some(places) = listing.from(here, self)
        {
            let next = places.first().filter(|place| place.part == here.part);
            self.next_change = next.map_or(part_bytes, |place| place.start as usize);
        }
    }

    /// Returns whether to go straight on to the next part.
    fn pump_part(
        &mut self,
        block: &Arc<Block>,
        part: &Part,
        listing: &mut Listing<'_>,
        out: &mut Outbox,
    ) -> bool {
        let Some(pass) =
            self.open.as_ref().map(|open| open.pass).or_else(|| self.begin(block, part, out))
        else {
            return false;
        };
        if !self.pump_changes(pass, block, part, listing, out) {
            return false;
        }
        self.next_part += 1;
        let Some(open) = self.open.take_if(|_| !part.more) else { return true };
        self.changes_before = 0;
        self.written = HashSet::with_hasher(self.written.hasher().clone());
        let next_pass = match pass {
            Pass::Prescan => {
                self.flush_amendment(out);
                let can_go_on = self.prescan.conclude(
                    &mut self.subscriptions,
                    (&part.commit, self.position),
                    out,
                );
                can_go_on.then(|| self.pass_after_prescan(part))
            }
            Pass::Amending => {
                self.flush_amendment(out);
                self.send_deltas(pass, (block, part), out);
                self.subscriptions.note_amended(part.commit.lsn);
                Some(Pass::Delivering)
            }
            Pass::Delivering => {
                self.send_deltas(pass, (block, part), out);
                self.txn.finish((block, part), out);
                self.position = self.position.max(part.commit.lsn);
                self.subscriptions.end_steps(part.commit.lsn);
                let can_go_on = self.prescan.conclude(
                    &mut self.subscriptions,
                    (&part.commit, self.position),
                    out,
                );
                // Last, since it may end a subset, and findings go by the subsets' places.
                self.subscriptions.advance_screens(&part.commit, out);
                return can_go_on;
            }
        };
        self.next_part = open.first_part;
        let first_block = open.first_block.expect("only the last pass goes without it");
        let is_in_this_block = Arc::ptr_eq(&first_block, block);
        if !is_in_this_block {
            self.accept(vec![first_block.clone()]);
        }
        self.open = next_pass.map(|pass| Open::new(pass, &first_block, open.first_part));
        self.open.is_some() && is_in_this_block
    }

    /// `None` if the transaction cannot be read yet.
    fn begin(&mut self, block: &Arc<Block>, part: &Part, out: &mut Outbox) -> Option<Pass> {
        self.review(&block.catalog, Occasion::Before(part), out);
        if self.subscriptions.needs().any() || self.pause.is_some() || out.is_full() {
            return None;
        }
        if self.ready_after.is_some_and(|lsn| part.commit.lsn > lsn.max(self.position)) {
            self.pause = Some(Pause::Exact);
            return None;
        }
        let pass = match self.subscriptions.needs_prescan(block, part) {
            true => {
                self.prescan.note_gaps(&self.subscriptions, part, self.position);
                Pass::Prescan
            }
            false => self.pass_after_prescan(part),
        };
        self.open = Some(Open::new(pass, block, self.next_part));
        Some(pass)
    }

    fn pass_after_prescan(&self, part: &Part) -> Pass {
        match self.subscriptions.any_loading_lacks(&part.commit, self.position) {
            true => Pass::Amending,
            false => Pass::Delivering,
        }
    }

    /// Returns whether the part is used up.
    fn pump_changes(
        &mut self,
        pass: Pass,
        block: &Arc<Block>,
        part: &Part,
        listing: &mut Listing<'_>,
        out: &mut Outbox,
    ) -> bool {
        let changes = block.changes(part);
        loop {
            self.skip_changes(changes.len(), listing);
            let mut rest = &changes[self.next_change..];
            let Ok(change) = Change::read(&mut rest) else { break };
            if self.effort > MAX_EFFORT {
                return false;
            }
            let probed_bytes = self.subscriptions.interests.concerned(
                &change,
                &self.parents.found,
                &mut self.concerned,
            );
            while let Some(&place) = self.concerned.get(self.next_subset) {
                if out.is_full() || self.effort > MAX_EFFORT {
                    return false;
                }
                let subscription = self.subscriptions.get(place);
                let filter = subscription.filter_state.filter();
                let cost = filter.map_or(0, |filter| filter.cost(change.row_bytes()));
                let is_lacking = subscription.lacks(&part.commit, self.position);
                if is_lacking && cost > MAX_EFFORT && !self.is_aside {
                    self.is_at_a_costly_row = true;
                    return false;
                }
                self.next_subset += 1;
                self.effort += cost;
                if is_lacking {
                    self.pump_change(pass, (block, part), place, &change, out);
                }
            }
            (self.next_change, self.next_subset) = (changes.len() - rest.len(), 0);
            self.changes_before += 1;
            self.effort += probed_bytes / 32;
        }
        self.next_change = 0;
        true
    }
}
