//! The newest blocks, in memory.

use super::{Block, Offset};
use crate::protocol::Lsn;
use std::collections::VecDeque;
use std::sync::Arc;

/// Enough that a connection which is merely busy reads from here.
const MAX_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Recent {
    blocks: VecDeque<Arc<Block>>,
    bytes: usize,
}

impl Recent {
    pub fn push(&mut self, block: Arc<Block>) {
        self.bytes += block.memory();
        self.blocks.push_back(block);
    }

    /// Blocks from `stored` on stay, since they can be read from nowhere else.
    pub fn evict(&mut self, stored: Offset) {
        while let Some(block) =
            self.blocks.pop_front_if(|block| self.bytes > MAX_BYTES && block.next() <= stored)
        {
            self.bytes -= block.memory();
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(Offset) -> bool) {
        self.blocks.retain(|block| is_kept(block.offset));
        self.bytes = self.blocks.iter().map(|block| block.memory()).sum();
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<Block>> {
        self.blocks.iter()
    }

    /// Empty if the block at `offset` is not here.
    pub fn from(&self, offset: Offset) -> impl Iterator<Item = Arc<Block>> {
        let first = self.blocks.binary_search_by_key(&offset, |block| block.offset);
        self.blocks.range(first.unwrap_or(self.blocks.len())..).cloned()
    }

    /// The last place here from which every transaction after `lsn` follows.
    pub fn seek(&self, lsn: Lsn) -> Option<Offset> {
        let place = self.blocks.partition_point(|block| block.span.after <= lsn).checked_sub(1)?;
        Some(self.blocks[place].offset)
    }
}
