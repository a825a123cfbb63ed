//! Large blocks that some connection still holds, so that others need no copy of their own.

use super::{Block, Offset};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

/// Only a large row makes a block larger than this.
pub const LARGE_BLOCK_BYTES: usize = 1 << 20;

/// What all connections together may keep in memory, in rows of the largest size.
const HELD_ROWS: usize = 4;
/// More than the log keeps by itself.
const MIN_BUDGET_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct InUse {
    blocks: Mutex<HashMap<Offset, Weak<Block>>>,
    max_row_bytes: AtomicUsize,
}

impl InUse {
    pub fn get(&self, offset: Offset) -> Option<Arc<Block>> {
        self.blocks.lock().get(&offset)?.upgrade()
    }

    fn bytes(&self) -> usize {
        self.blocks.lock().values().filter_map(Weak::upgrade).map(|block| block.bytes.len()).sum()
    }

    pub fn fit_to_rows_of(&self, bytes: usize) {
        self.max_row_bytes.store(bytes, Ordering::Relaxed);
    }

    /// Whether one more may be read.
    pub fn has_room(&self) -> bool {
        let budget = HELD_ROWS * self.max_row_bytes.load(Ordering::Relaxed);
        self.bytes() <= budget.max(MIN_BUDGET_BYTES)
    }

    pub fn note(&self, block: &Arc<Block>) {
        if block.is_large() {
            crate::offload::return_large_blocks();
            let mut blocks = self.blocks.lock();
            blocks.retain(|_, block| block.strong_count() > 0);
            blocks.insert(block.offset, Arc::downgrade(block));
        }
    }
}
