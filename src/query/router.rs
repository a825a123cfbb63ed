//! Wakes the connections that a block concerns by its rows' parents.

use super::{Asker, Queries};
use crate::filter::Parents;
use crate::log::{Block, Offset};
use std::sync::Arc;

impl Queries {
    pub(super) async fn route(self: Arc<Queries>) {
        let fanout = &self.source.fanout;
        while let Some((start, head)) = fanout.unrouted().await {
            if self.route_blocks(start, head.offset).await.is_err() {
                // Each then meets the same trouble, and deals with it.
                fanout.route(None);
            }
            fanout.routed_to(head.offset, head.lsn());
        }
    }

    async fn route_blocks(&self, start: Offset, end: Offset) -> anyhow::Result<()> {
        let mut blocks = self.source.log.blocks(start, end);
        while let Some(block) = blocks.next().await? {
            let parents = self.parents_to_route(&block).await;
            self.source.fanout.route(Some((&block, &parents)));
        }
        Ok(())
    }

    /// A change whose parents are missing concerns anyone.
    async fn parents_to_route(&self, block: &Block) -> Parents {
        let (mut parents, paths) = (Parents::default(), self.source.fanout.paths_for(block));
        if let Some(first) = block.parts.first().filter(|_| !paths.is_empty()) {
            let asker = Asker::in_a_hurry(None, &first.commit, &self.watcher);
            let found = paths.iter().map(|path| self.parents_of_block(&asker, block, path));
            let found = futures::future::join_all(found).await;
            found.iter().flatten().for_each(|found| parents.extend(found));
        }
        parents
    }
}
