//! A connection's place in the log: blocks in, frames out. No I/O.

use super::frames::{Outbox, SnapshotFrames, TxnFrame};
use super::subscription::{Phase, Subscription};
use super::subscriptions::{Occasion, Subscriptions};
use crate::access::Signer;
use crate::catalog::Catalog;
use crate::fanout::Head;
use crate::log::{Block, Change, Offset, Part};
use crate::protocol::{ChangeKind, Lsn, ResetReason};
use serde_json::value::RawValue;
use std::collections::VecDeque;
use std::sync::Arc;

/// A transaction is read for loading subsets first, so that no `SNAPSHOT` gets between its parts.
enum Pass {
    Between,
    Amending { first_block: Arc<Block>, first_part: usize },
    Delivering,
}

pub struct Feed {
    pub subscriptions: Subscriptions,
    /// Live subsets have had everything up to here. Reading may be further back, for loading ones.
    pub position: Lsn,
    /// Where reading goes on after `blocks`.
    cursor: Offset,
    blocks: VecDeque<Arc<Block>>,
    /// In the first of `blocks`.
    next_part: usize,
    /// In bytes, within that part.
    next_change: usize,
    /// Among the subsets of that change's table.
    next_subset: usize,
    pass: Pass,
    txn: TxnFrame,
    amendment: Option<SnapshotFrames>,
    signer: Signer,
}

impl Feed {
    pub fn new(signer: Signer, role: String, cursor: Offset, position: Lsn) -> Feed {
        Feed {
            subscriptions: Subscriptions::new(role),
            position,
            cursor,
            blocks: VecDeque::new(),
            next_part: 0,
            next_change: 0,
            next_subset: 0,
            pass: Pass::Between,
            txn: TxnFrame::default(),
            amendment: None,
            signer,
        }
    }

    /// Subsets may be changed only while this is false.
    pub fn is_in_transaction(&self) -> bool {
        !matches!(self.pass, Pass::Between)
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
        (self.cursor, self.position) = (offset, self.position.max(lsn));
    }

    /// Makes sure that everything from `offset` on is yet to be read.
    pub fn rewind(&mut self, offset: Offset) {
        self.cursor = offset.min(self.blocks.front().map_or(self.cursor, |block| block.offset));
        self.blocks.clear();
        self.next_part = 0;
    }

    /// Goes on until the blocks are used up, the outbox is full or a subset turns stale.
    pub fn pump(&mut self, out: &mut Outbox) {
        while let Some(block) = self.blocks.front().cloned() {
            while let Some(part) = block.parts.get(self.next_part) {
                if !self.pump_part(&block, part, out) {
                    return self.flush_amendment(out);
                }
            }
            self.position = self.position.max(block.span.end);
            self.next_part = 0;
            self.blocks.pop_front();
        }
        self.flush_amendment(out);
    }

    /// Call when every block before `head` has been pumped.
    pub fn arrive(&mut self, head: &Head, occasion: Option<Occasion<'_>>, out: &mut Outbox) {
        self.position = self.position.max(head.lsn);
        if let Some(occasion) = occasion {
            self.review(&head.catalog, occasion, out);
        }
    }

    /// Loading subsets become live at the current position.
    pub fn send_ready(&mut self, reference: Option<Box<RawValue>>, out: &mut Outbox) {
        self.subscriptions.edit(|all| {
            for subscription in all
                .iter_mut()
                .filter(|subscription| matches!(subscription.phase, Phase::Loading(_)))
            {
                subscription.phase = Phase::Live { loaded_at: self.position };
            }
        });
        out.push(&self.subscriptions.ready(&self.signer, self.position, reference));
    }

    /// Returns whether to go straight on to the next part.
    fn pump_part(&mut self, block: &Arc<Block>, part: &Part, out: &mut Outbox) -> bool {
        if let Pass::Between = self.pass {
            self.review(&block.catalog, Occasion::Before(part), out);
            if self.subscriptions.has_stale() || out.is_full() {
                return false;
            }
            self.pass = match self.subscriptions.any_loading_lacks(&part.commit, self.position) {
                true => Pass::Amending { first_block: block.clone(), first_part: self.next_part },
                false => Pass::Delivering,
            };
        }
        if !self.pump_changes(block, part, out) {
            return false;
        }
        self.next_part += 1;
        if part.more {
            return true;
        }
        let Pass::Amending { first_block, first_part } =
            std::mem::replace(&mut self.pass, Pass::Between)
        else {
            self.txn.finish(out);
            self.position = self.position.max(part.commit.lsn);
            return true;
        };
        self.flush_amendment(out);
        (self.pass, self.next_part) = (Pass::Delivering, first_part);
        let is_in_this_block = Arc::ptr_eq(&first_block, block);
        if !is_in_this_block {
            self.accept(vec![first_block]);
        }
        is_in_this_block
    }

    /// Returns whether the part is used up.
    fn pump_changes(&mut self, block: &Block, part: &Part, out: &mut Outbox) -> bool {
        let (changes, is_for_live) = (block.changes(part), matches!(self.pass, Pass::Delivering));
        let mut rest = &changes[self.next_change..];
        while let Ok(change) = Change::read(&mut rest) {
            for subscription in self.subscriptions.of_table(change.table).skip(self.next_subset) {
                if out.is_full() {
                    return false;
                }
                self.next_subset += 1;
                match is_for_live {
                    _ if subscription.is_live() != is_for_live
                        || !subscription.lacks(&part.commit, self.position) => {}
                    true => self.txn.push(block.opening(part), subscription.shape(), &change, out),
                    false => amend(&mut self.amendment, subscription, &change, out),
                }
            }
            (self.next_change, self.next_subset) = (changes.len() - rest.len(), 0);
        }
        self.next_change = 0;
        true
    }

    fn review(&mut self, catalog: &Arc<Catalog>, occasion: Occasion<'_>, out: &mut Outbox) {
        if self.subscriptions.needs_review(catalog, occasion, self.position) {
            self.flush_amendment(out);
            if self.subscriptions.review(catalog, occasion, self.position, out) {
                out.push(&self.subscriptions.ready(&self.signer, self.position, None));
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
