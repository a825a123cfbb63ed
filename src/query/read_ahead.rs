//! A bounded look at the log past the block in hand, so that one query can serve what comes next too.

use super::Queries;
use crate::log::{Block, Blocks, Offset};
use std::sync::Arc;

const MAX_BYTES: usize = 1 << 20;

pub struct ReadAhead {
    blocks: Blocks,
    bytes: usize,
}

impl Queries {
    pub(super) fn read_ahead(&self, from: Offset) -> ReadAhead {
        let blocks = self.source.log.blocks(from, self.source.fanout.head().offset);
        ReadAhead { blocks, bytes: 0 }
    }
}

impl ReadAhead {
    pub async fn next(&mut self) -> anyhow::Result<Option<Arc<Block>>> {
        if self.bytes >= MAX_BYTES {
            return Ok(None);
        }
        Ok(self.blocks.next().await?.inspect(|block| self.bytes += block.stored_bytes()))
    }
}
