//! A connection's place in the log: blocks in, frames out. No I/O.

use super::job::Horizon;
use super::prescan::{Finding, Prescan};
use super::subscription::{Owed, Phase, Subscription};
use super::subscriptions::{Occasion, Subscriptions};
use crate::access::Signer;
use crate::catalog::{Catalog, TableOid};
use crate::fanout::Head;
use crate::filter::{Directory, Parents, ParentsAt, Path, Place};
use crate::log::{Block, Change, Cut, Offset, Part, Row};
use crate::protocol::{ChangeKind, Lsn, ProtocolError, ResetReason};
use crate::server::transport::frames::{SnapshotFrames, TxnFrame};
use crate::server::transport::outbox::Outbox;
use serde_json::value::RawValue;
use std::collections::{HashSet, VecDeque};
use std::hash::BuildHasher;
use std::sync::Arc;

/// A few milliseconds' worth.
const MAX_EFFORT: usize = 100_000;

pub enum Pause {
    /// Its filters have had the thread for long enough.
    Tired,
    NeedsParents(ParentsRequest),
    /// Loading subsets are exact here, before a transaction that is past the goal.
    Exact,
    Other,
}

pub struct ParentsRequest {
    pub block: Arc<Block>,
    /// Each with whether its subset has no other way to go on.
    pub paths: Vec<((TableOid, Path), bool)>,
    /// Part of a transaction may have been sent, so there is no other way for any.
    pub is_committed: bool,
}

/// A `READY` is owed once the log has passed a horizon.
pub struct Goal {
    pub horizon: Horizon,
    /// One for each `SUBSCRIBE` that awaits its answer.
    pub references: Vec<Option<Box<RawValue>>>,
}

/// Those for the block at hand.
#[derive(Default)]
struct BlockParents {
    /// The block's offset, and the subsets' edits, when they were asked for.
    asked_at: Option<(Offset, u64)>,
    found: Parents,
    failure: Option<ProtocolError>,
}

/// A transaction is read up to three times. Loading subsets come before live ones, so that no
/// `SNAPSHOT` gets between its parts.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Prescan,
    Amending,
    Delivering,
}

/// The transaction that is being read.
struct Open {
    pass: Pass,
    /// For as long as a further pass may need it.
    first_block: Option<Arc<Block>>,
    first_part: usize,
}

/// Keeps what [`Subscriptions::look_up`] said of the block at hand.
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
            self.places = subscriptions.look_up(self.directory, self.block, &parents.found);
        }
        let places = self.places.as_ref()?;
        Some(&places[places.partition_point(|place| *place < first)..])
    }
}

pub struct Feed {
    pub subscriptions: Subscriptions,
    /// Live subsets have had everything up to here. Reading may be further back, for loading ones.
    pub position: Lsn,
    /// The `ref` of each `READY` that is due as soon as every filter is known.
    pub owed_readies: Vec<Option<Box<RawValue>>>,
    pub goal: Option<Goal>,
    /// While it pumps, the position past which a `READY` is due.
    ready_after: Option<Lsn>,
    pub txn: TxnFrame,
    /// Where reading goes on after `blocks`.
    cursor: Offset,
    blocks: VecDeque<Arc<Block>>,
    /// In the first of `blocks`.
    next_part: usize,
    /// In bytes, within that part.
    next_change: usize,
    /// Of the transaction's changes to any table, those before that one.
    changes_before: u32,
    /// Among `concerned`, the subsets that that change may concern.
    next_subset: usize,
    concerned: Vec<usize>,
    open: Option<Open>,
    prescan: Prescan,
    /// The rows that this transaction has written for subsets whose sets it changes, as hashes.
    written: HashSet<u64>,
    parents: BlockParents,
    pause: Option<Pause>,
    /// What filters have cost since other tasks last had a turn.
    effort: usize,
    /// It stands at a row that is costly to filter, so the next pump must be off the shared threads.
    pub is_at_a_costly_row: bool,
    is_aside: bool,
    amendment: Option<SnapshotFrames>,
    signer: Signer,
}

impl Open {
    fn new(pass: Pass, block: &Arc<Block>, first_part: usize) -> Open {
        Open { pass, first_block: (pass != Pass::Delivering).then(|| block.clone()), first_part }
    }
}

impl Feed {
    pub fn new(
        signer: Signer,
        subscriptions: Subscriptions,
        cursor: Offset,
        position: Lsn,
    ) -> Feed {
        Feed {
            subscriptions,
            owed_readies: Vec::new(),
            position,
            cursor,
            blocks: VecDeque::new(),
            next_part: 0,
            next_change: 0,
            changes_before: 0,
            next_subset: 0,
            concerned: Vec::new(),
            open: None,
            prescan: Prescan::default(),
            written: HashSet::new(),
            parents: BlockParents::default(),
            pause: None,
            goal: None,
            ready_after: None,
            effort: 0,
            is_at_a_costly_row: false,
            is_aside: false,
            txn: TxnFrame::default(),
            amendment: None,
            signer,
        }
    }

    /// Subsets may be changed only while this is false.
    pub fn is_in_transaction(&self) -> bool {
        self.open.is_some()
    }

    pub fn holds_a_large_block(&self) -> bool {
        let first = self.open.iter().flat_map(|open| &open.first_block);
        self.txn.has_shared_rows() || self.blocks.iter().chain(first).any(|block| block.is_large())
    }

    /// `None` while there are blocks to work through.
    pub fn wants_blocks_from(&self) -> Option<Offset> {
        self.blocks.is_empty().then_some(self.cursor)
    }

    pub fn accept(&mut self, blocks: Vec<Arc<Block>>) {
        self.cursor = blocks.last().map_or(self.cursor, |block| block.next());
        self.blocks = blocks.into();
    }

    /// Over blocks that concern none of the subsets.
    pub fn skip_to(&mut self, offset: Offset, lsn: Lsn) {
        (self.cursor, self.position) = (self.cursor.max(offset), self.position.max(lsn));
    }

    pub fn aim_at(&mut self, horizon: Horizon) -> &mut Goal {
        let goal = self.goal.get_or_insert(Goal { horizon, references: Vec::new() });
        goal.horizon = goal.horizon.max(horizon);
        goal
    }

    pub fn owe(&mut self, owed: Owed) {
        match owed {
            Owed::Nothing => {}
            Owed::Soon => {
                self.aim_at(Horizon::at(self.position));
                self.pause = Some(Pause::Other);
            }
            Owed::Now => self.owed_readies.push(None),
        }
    }

    /// With why some are missing, if they are.
    pub fn accept_parents(&mut self, found: Parents, failure: Option<ProtocolError>) {
        (self.parents.found, self.parents.failure) = (found, failure);
    }

    /// Makes sure that everything from `offset` on is yet to be read.
    pub fn rewind(&mut self, offset: Offset) {
        let unread = self.blocks.front().map_or(self.cursor, |block| block.offset);
        self.cursor = offset.min(unread);
        self.blocks.clear();
        self.next_part = 0;
    }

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

    /// Call when every block before `head` has been pumped.
    pub fn arrive(&mut self, head: &Head, occasion: Option<Occasion<'_>>, out: &mut Outbox) {
        self.position = self.position.max(head.lsn());
        if let Some(occasion) = occasion {
            self.review(&head.catalog, occasion, out);
        }
    }

    /// Loading subsets become live at the current position.
    pub fn send_ready(&mut self, reference: Option<Box<RawValue>>, out: &mut Outbox) {
        self.subscriptions.edit(|all| {
            for subscription in all.iter_mut().filter(|subscription| subscription.is_loading()) {
                subscription.phase = Phase::Live { loaded_at: self.position };
                (subscription.amended_at, subscription.setbacks) = (None, 0);
            }
        });
        out.push(&self.subscriptions.ready(&self.signer, self.position, reference));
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
                self.subscriptions.note_amended(part.commit.lsn);
                Some(Pass::Delivering)
            }
            Pass::Delivering => {
                self.txn.finish((block, part), out);
                self.position = self.position.max(part.commit.lsn);
                self.subscriptions.end_steps(part.commit.lsn);
                return self.prescan.conclude(
                    &mut self.subscriptions,
                    (&part.commit, self.position),
                    out,
                );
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
            let probed_bytes =
                self.subscriptions.concerned(&change, &self.parents.found, &mut self.concerned);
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

    /// For one subset that lacks it.
    #[inline]
    fn pump_change(
        &mut self,
        pass: Pass,
        (block, part): (&Arc<Block>, &Part),
        place: usize,
        change: &Change<'_>,
        out: &mut Outbox,
    ) {
        let is_due = match pass {
            Pass::Prescan => self.prescan_change(part, place, change),
            Pass::Amending => {
                let subscription = self.subscriptions.get(place);
                !subscription.is_live() && subscription.kind.holds_rows()
            }
            Pass::Delivering => self.subscriptions.get(place).is_live(),
        };
        let subscription = self.subscriptions.get(place);
        if !is_due || change.table != subscription.view().table.oid {
            return;
        }
        let name = |row: Row<'_>| self.written.hasher().hash_one((place, row.json));
        let was_written = |row| self.written.contains(&name(row));
        let seen = subscription.filter_state.pass(
            change,
            (&part.commit, &self.parents.found),
            was_written,
        );
        if let Some(post) = change.post.filter(|_| subscription.filter_state.is_in_a_step()) {
            self.written.insert(name(post));
        }
        match (seen, pass) {
            (Err(_), _) => self.prescan.note(place, Finding::Fault),
            (Ok(None), _) | (_, Pass::Prescan) => {}
            (Ok(Some(seen)), Pass::Amending) => {
                amend(&mut self.amendment, subscription, &seen, out)
            }
            (Ok(Some(seen)), Pass::Delivering) => {
                let number = self.subscriptions.numbered_at.map(|_| self.changes_before + 1);
                self.txn.push((block, part), subscription.shape(), &seen, number, out)
            }
        }
    }

    /// Returns whether the subset's filter must yet be tried on it, since that can fail.
    fn prescan_change(&mut self, part: &Part, place: usize, change: &Change<'_>) -> bool {
        let filter_state = &self.subscriptions.get(place).filter_state;
        let Some(filter) = filter_state.filter() else { return false };
        if let Some(failure) = self.parents.failure.as_ref().filter(|_| filter.fetches_parents()) {
            self.prescan.note(place, Finding::Behind(failure.clone()));
        }
        let before = Cut::at(part.commit.just_before());
        if !self.prescan.has_settled(place)
            && filter_state.yet_to_step(&part.commit).is_some()
            && filter.is_touched_by(change, ParentsAt(&self.parents.found, &before))
        {
            self.prescan.note(place, Finding::Step);
        }
        (filter.program.can_fault || filter.fetches_parents()) && !self.prescan.has_settled(place)
    }

    fn review(&mut self, catalog: &Arc<Catalog>, occasion: Occasion<'_>, out: &mut Outbox) {
        if self.subscriptions.needs_review(catalog, occasion, self.position) {
            self.flush_amendment(out);
            let owed = self.subscriptions.review(catalog, occasion, self.position, out);
            self.owe(owed);
            self.send_owed_readies(out);
        }
    }

    fn send_owed_readies(&mut self, out: &mut Outbox) {
        if !self.subscriptions.needs().revalidation {
            for reference in self.owed_readies.drain(..) {
                out.push(&self.subscriptions.ready(&self.signer, self.position, reference));
            }
        }
    }

    fn flush_amendment(&mut self, out: &mut Outbox) {
        self.amendment.take().iter_mut().for_each(|frames| frames.flush(out));
    }
}

/// Folds a change into a loading subset's rows.
fn amend(
    amendment: &mut Option<SnapshotFrames>,
    subscription: &Subscription,
    change: &Change<'_>,
    out: &mut Outbox,
) {
    if let Some(mut other) = amendment.take_if(|frames| frames.subset != subscription.id) {
        other.flush(out);
    }
    let frames = amendment.get_or_insert_with(|| SnapshotFrames::new(subscription.id.clone()));
    let shape = subscription.shape();
    if change.kind == ChangeKind::Truncate {
        frames.flush(out);
        out.push(&subscription.reset(ResetReason::New));
    }
    if let Some(key) = change.prior.map(|row| shape.key(row))
        && change.post.is_none_or(|row| shape.key(row) != key)
    {
        frames.remove(&key, out);
    }
    if let Some(row) = change.post {
        frames.put(&shape.row(row), out);
    }
}
