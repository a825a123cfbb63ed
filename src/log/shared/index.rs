//! What an instance knows of the stream: its segments, and the newest blocks. No I/O.

use super::message::SegmentName;
use crate::catalog::Catalog;
use crate::log::recent::Recent;
use crate::log::{Block, Expired, Offset};
use crate::protocol::Lsn;
use std::collections::VecDeque;
use std::sync::Arc;

/// All of its blocks have one catalog.
#[derive(Clone)]
pub struct Segment {
    pub name: SegmentName,
    pub opening: Arc<Block>,
}

pub struct Index {
    /// Never empty.
    segments: VecDeque<Segment>,
    /// The first block that can be read.
    start: Arc<Block>,
    /// The last one that ends outside a transaction.
    pub last: Arc<Block>,
    pub(super) recent: Recent,
}

/// Part of a segment that is not in memory.
pub struct Stretch {
    pub segment: Segment,
    pub start: Offset,
    pub end: Offset,
}

impl Index {
    pub fn new(oldest: Segment) -> Index {
        let (start, last) = (oldest.opening.clone(), oldest.opening.clone());
        let mut index = Index { segments: [oldest].into(), start, last, recent: Recent::default() };
        index.add(index.last.clone());
        index
    }

    pub fn newest(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    pub fn start_lsn(&self) -> Lsn {
        self.start.span.after
    }

    /// Drops what the publisher before left unfinished.
    pub fn begin_segment(&mut self, segment: Segment) {
        self.recent.retain(|offset| offset < segment.opening.offset);
        self.add(segment.opening.clone());
        self.segments.push_back(segment);
    }

    /// Blocks before it may have been passed over, and are then read from the stream.
    pub fn add(&mut self, block: Arc<Block>) {
        if self.recent.iter().next_back().is_some_and(|last| last.next() != block.offset) {
            self.recent = Recent::default();
        }
        if !block.ends_inside_a_transaction() {
            self.last = block.clone();
        }
        self.recent.push(block.clone());
        self.recent.evict(block.offset);
    }

    /// The one in which `lsn` lies.
    pub fn stretch_at(&self, lsn: Lsn) -> Result<Stretch, Expired> {
        let following = self.segments.partition_point(|segment| segment.opening.span.after <= lsn);
        (lsn >= self.start_lsn()).then(|| self.stretch_before(following)).ok_or(Expired)
    }

    pub fn catalogs_at(&self, lsn: Lsn) -> Vec<Arc<Catalog>> {
        crate::log::catalogs_at(&self.segments, lsn, |Segment { opening, .. }| {
            (opening.span.after, &opening.catalog)
        })
    }

    pub fn stretch_of(&self, offset: Offset) -> Result<Stretch, Expired> {
        let following = self.segments.partition_point(|segment| segment.opening.offset <= offset);
        (offset >= self.start.offset).then(|| self.stretch_before(following)).ok_or(Expired)
    }

    fn stretch_before(&self, following: usize) -> Stretch {
        let segment = self.segments[following.saturating_sub(1)].clone();
        let end =
            self.segments.get(following).map_or(self.last.next(), |segment| segment.opening.offset);
        let in_memory = self.recent.iter().next().map_or(end, |block| block.offset);
        Stretch {
            start: segment.opening.offset.max(self.start.offset),
            end: end.min(in_memory),
            segment,
        }
    }

    /// The stream no longer has this message, so the log starts at the next block that is in memory.
    pub fn lose(&mut self, sequence: u64) {
        if sequence < self.start.offset.0 {
            return;
        }
        let is_later =
            |block: &&Arc<Block>| block.next().0 > sequence && block.offset <= self.last.offset;
        let opening = self.segments.iter().map(|segment| &segment.opening).find(is_later);
        let candidates = opening.into_iter().chain(self.recent.iter().find(is_later));
        let start = candidates.min_by_key(|block| block.offset).unwrap_or(&self.last).clone();
        while self.segments.get(1).is_some_and(|second| second.opening.offset <= start.offset) {
            self.segments.pop_front();
        }
        if start.offset > self.start.offset {
            self.recent.retain(|offset| offset >= start.offset);
            self.start = start;
        }
    }
}
