//! What the log knows in memory: its segments, signposts into them, and the newest blocks.

use crate::catalog::Catalog;
use crate::log::recent::Recent;
use crate::log::{Block, BlockBuilder, Offset, READ_BYTES, Retention, Span};
use crate::protocol::Lsn;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

/// The most that a search scans.
const MARK_SPACING: u64 = READ_BYTES;

/// There is one at each segment and each change of catalog, so blocks between two marks share both.
#[derive(Clone)]
pub struct Mark {
    pub offset: Offset,
    pub after: Lsn,
    pub catalog: Arc<Catalog>,
}

pub struct Segment {
    pub start: Offset,
    pub began: SystemTime,
    /// Leaves out its first block, which only restates the catalog.
    pub payload_bytes: u64,
}

/// Holds at least one segment and mark once a block has been added.
#[derive(Default)]
pub struct Index {
    pub segments: VecDeque<Segment>,
    pub marks: VecDeque<Mark>,
    pub last: Option<Arc<Block>>,
    /// Every block from here on is in `recent`.
    pub written: Offset,
    pub(super) recent: Recent,
}

impl Index {
    pub fn end(&self) -> Offset {
        self.last.as_ref().map_or(Offset(0), |block| block.next())
    }

    pub fn last(&self) -> &Arc<Block> {
        self.last.as_ref().expect("an open log has a block")
    }

    pub fn unwritten_bytes(&self) -> u64 {
        self.end().0 - self.written.0
    }

    pub fn stored_bytes(&self) -> u64 {
        self.segments.front().map_or(0, |oldest| self.written.0.saturating_sub(oldest.start.0))
    }

    pub fn segment_of(&self, offset: Offset) -> Option<Offset> {
        let following = self.segments.partition_point(|segment| segment.start <= offset);
        Some(self.segments[following.checked_sub(1)?].start)
    }

    pub fn begin_segment(&mut self, span: Span, catalog: Arc<Catalog>) {
        let block =
            Block::decode(BlockBuilder::default().seal(span, Some(&catalog)), self.end(), catalog);
        self.add(
            Arc::new(block.expect("a block that was just sealed is whole")),
            Some(SystemTime::now()),
        );
    }

    pub fn add(&mut self, block: Arc<Block>, new_segment: Option<SystemTime>) {
        match (new_segment, self.segments.back_mut()) {
            (Some(began), _) => {
                self.segments.push_back(Segment { start: block.offset, began, payload_bytes: 0 })
            }
            (None, Some(segment)) => segment.payload_bytes += block.bytes.len() as u64,
            (None, None) => {}
        }
        let is_covered = self.marks.back().is_some_and(|mark| {
            Arc::ptr_eq(&mark.catalog, &block.catalog)
                && block.offset.0 - mark.offset.0 < MARK_SPACING
        });
        if new_segment.is_some() || !is_covered {
            let catalog = block.catalog.clone();
            self.marks.push_back(Mark { offset: block.offset, after: block.span.after, catalog });
        }
        self.recent.push(block.clone());
        self.last = Some(block);
        self.evict();
    }

    pub fn evict(&mut self) {
        self.recent.evict(self.written);
    }

    /// The last place from which every transaction after `lsn` follows.
    pub fn seek(&self, lsn: Lsn) -> Option<Mark> {
        let mark =
            self.marks.get(self.marks.partition_point(|mark| mark.after <= lsn).checked_sub(1)?)?;
        Some(Mark { offset: self.recent.seek(lsn).unwrap_or(mark.offset), ..mark.clone() })
    }

    pub fn catalogs_at(&self, lsn: Lsn) -> Vec<Arc<Catalog>> {
        crate::log::catalogs_at(&self.marks, lsn, |mark| (mark.after, &mark.catalog))
    }

    /// The segment, catalog and end of the stored stretch that `offset` lies in.
    pub fn stretch(&self, offset: Offset) -> Option<(Offset, Arc<Catalog>, Offset)> {
        let next_mark = self.marks.partition_point(|mark| mark.offset <= offset);
        let catalog = self.marks.get(next_mark.checked_sub(1)?)?.catalog.clone();
        let end =
            self.marks.get(next_mark).map_or(self.written, |mark| mark.offset.min(self.written));
        Some((self.segment_of(offset)?, catalog, end))
    }

    /// Forgets the oldest segment if the others satisfy either limit, and returns its start.
    pub fn trim_one(&mut self, retention: Retention, now: SystemTime) -> Option<Offset> {
        let second = self.segments.get(1).filter(|second| second.start < self.written)?;
        let is_old = now.duration_since(second.began).is_ok_and(|age| age >= retention.age);
        if !is_old && self.end().0 - second.start.0 < retention.bytes {
            return None;
        }
        let start = second.start;
        self.marks.retain(|mark| mark.offset >= start);
        self.recent.retain(|offset| offset >= start);
        self.segments.pop_front().map(|segment| segment.start)
    }
}
