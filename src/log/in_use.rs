//! Large blocks that some connection still holds, so that others need no copy of their own.

use super::{Block, Offset};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

/// Only a large row makes a block larger than this.
pub const LARGE_BLOCK_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct InUse(Mutex<HashMap<Offset, Weak<Block>>>);

impl InUse {
    pub fn get(&self, offset: Offset) -> Option<Arc<Block>> {
        self.0.lock().get(&offset)?.upgrade()
    }

    pub fn bytes(&self) -> usize {
        self.0.lock().values().filter_map(Weak::upgrade).map(|block| block.bytes.len()).sum()
    }

    pub fn note(&self, block: &Arc<Block>) {
        if block.is_large() {
            let mut blocks = self.0.lock();
            blocks.retain(|_, block| block.strong_count() > 0);
            blocks.insert(block.offset, Arc::downgrade(block));
        }
    }
}
