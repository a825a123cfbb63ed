//! What was last read from disk. Readers that are behind find it here, so they catch up with the
//! first of them and then share each read.

use crate::log::{Block, Offset};
use anyhow::Result;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::OnceCell;

const MAX_BYTES: u64 = 32 << 20;
const MAX_AGE: Duration = Duration::from_secs(30);

type Blocks = Vec<Arc<Block>>;

/// The oldest is first.
#[derive(Default)]
pub struct ReadCache(Mutex<VecDeque<Read>>);

struct Read {
    from: Offset,
    bytes: u64,
    began: Instant,
    blocks: Arc<OnceCell<Blocks>>,
}

impl ReadCache {
    /// `read`, which brings `bytes`, runs only if no one else has the blocks at `from` or is getting them.
    pub async fn get(
        &self,
        from: Offset,
        bytes: u64,
        read: impl Future<Output = Result<Blocks>>,
    ) -> Result<Blocks> {
        self.entry(from, bytes).get_or_try_init(|| read).await.cloned()
    }

    pub fn drop_old(&self) {
        self.0.lock().retain(|read| read.began.elapsed() < MAX_AGE);
    }

    fn entry(&self, from: Offset, bytes: u64) -> Arc<OnceCell<Blocks>> {
        let mut reads = self.0.lock();
        if let Some(read) = reads.iter().find(|read| read.from == from) {
            return read.blocks.clone();
        }
        let mut total = bytes + reads.iter().map(|read| read.bytes).sum::<u64>();
        while let Some(oldest) = reads.pop_front_if(|_| total > MAX_BYTES) {
            total -= oldest.bytes;
        }
        let blocks = Arc::new(OnceCell::new());
        reads.push_back(Read { from, bytes, began: Instant::now(), blocks: blocks.clone() });
        blocks
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    #[tokio::test]
    async fn readers_share_a_read_unless_it_failed_or_is_long_past() {
        let (cache, reads, bytes) = (ReadCache::default(), Cell::new(0), MAX_BYTES / 2);
        let read = async || {
            reads.set(reads.get() + 1);
            tokio::task::yield_now().await;
            Ok(Vec::new())
        };
        assert!(cache.get(Offset(0), bytes, async { anyhow::bail!("lost") }).await.is_err());
        let readers = (0..30).map(|_| cache.get(Offset(0), bytes, read()));
        futures::future::try_join_all(readers).await.unwrap();
        assert_eq!(reads.get(), 1);

        for (offset, expected) in [(1, 2), (0, 2), (2, 3), (0, 4)] {
            cache.get(Offset(offset), bytes, read()).await.unwrap();
            assert_eq!(reads.get(), expected);
        }
    }
}
