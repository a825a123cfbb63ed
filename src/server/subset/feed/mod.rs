//! A connection's place in the log: blocks in, frames out. No I/O.

mod change;
mod pump;

use super::job::Horizon;
use super::prescan::Prescan;
use super::subscription::{Owed, Phase};
use super::subscriptions::{Occasion, Subscriptions};
use crate::access::Signer;
use crate::catalog::{Catalog, TableOid};
use crate::fanout::Head;
use crate::filter::{Parents, Path};
use crate::log::{Block, Offset};
use crate::protocol::{Lsn, ProtocolError};
use crate::server::transport::frames::{SnapshotFrames, TxnFrame};
use crate::server::transport::outbox::Outbox;
use serde_json::value::RawValue;
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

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
                subscription.told = None;
                (subscription.amended_at, subscription.setbacks) = (None, 0);
                subscription.is_reloading = false;
            }
        });
        out.push(&self.subscriptions.ready(&self.signer, self.position, reference));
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
}
