//! Going through a stretch of a log.

use super::{Block, Commit, Expired, Log, Offset};
use crate::protocol::Lsn;
use anyhow::Result;
use std::collections::VecDeque;
use std::sync::Arc;

pub struct Blocks {
    log: Log,
    from: Offset,
    until: Offset,
    read: VecDeque<Arc<Block>>,
}

/// It passes over what the log turns out not to have.
pub struct Commits {
    log: Log,
    until: Offset,
    start: Lsn,
    position: Lsn,
    blocks: Option<Blocks>,
    read: VecDeque<Commit>,
}

impl Log {
    pub fn blocks(&self, from: Offset, until: Offset) -> Blocks {
        Blocks { log: self.clone(), from, until, read: VecDeque::new() }
    }

    /// Up to the log's present end.
    pub fn commits_after(&self, lsn: Lsn) -> Commits {
        let (log, until) = (self.clone(), self.last().next());
        Commits { log, until, start: lsn, position: lsn, blocks: None, read: VecDeque::new() }
    }
}

impl Blocks {
    pub async fn next(&mut self) -> Result<Option<Arc<Block>>> {
        if self.read.is_empty() {
            tokio::task::coop::consume_budget().await;
            self.read = self.log.read(self.from, self.until).await?.into();
        }
        Ok(self.read.pop_front().inspect(|block| self.from = block.next()))
    }
}

impl Commits {
    /// None was passed over since this position.
    pub fn start(&self) -> Lsn {
        self.start
    }

    /// Each with the position before it.
    pub async fn next(&mut self) -> Result<Option<(Lsn, Commit)>> {
        while self.read.is_empty() {
            match self.next_block().await {
                Err(error) if error.is::<Expired>() => {
                    self.start = self.start.max(self.log.start_lsn());
                    (self.position, self.blocks) = (self.position.max(self.start), None);
                }
                Err(error) => return Err(error),
                Ok(None) => return Ok(None),
                Ok(Some(block)) => {
                    let whole = block
                        .parts
                        .iter()
                        .filter(|part| !part.more && part.commit.lsn > self.position);
                    self.read.extend(whole.map(|part| part.commit));
                }
            }
        }
        Ok(self
            .read
            .pop_front()
            .map(|commit| (std::mem::replace(&mut self.position, commit.lsn), commit)))
    }

    async fn next_block(&mut self) -> Result<Option<Arc<Block>>> {
        let blocks = match &mut self.blocks {
            Some(blocks) => blocks,
            None => {
                self.blocks.insert(self.log.blocks(self.log.seek(self.position).await?, self.until))
            }
        };
        blocks.next().await
    }
}
