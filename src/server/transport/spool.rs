//! Batches of frames that wait on disk for a slow client, so that its snapshot can end without it.

use super::batch::Batch;
use super::outbox::{self, BATCH_BYTES};
use crate::log::{Overflow, Scratch};
use crate::protocol::Code;
use crate::server::close::CloseReason;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// So that a few connections cannot take all of the room.
const SHARES: u64 = 4;

pub struct Spools {
    scratch: Scratch,
    limit: u64,
    used: AtomicU64,
}

/// Two files, so that the room of what the client has taken comes back while more arrives.
pub struct Spool {
    all: Arc<Spools>,
    /// Of all the spools of its connection.
    own_bytes: Arc<AtomicU64>,
    leaving: Option<Pile>,
    arriving: Option<Pile>,
    /// For each batch, whether its last frame goes on in the next.
    continued: VecDeque<bool>,
}

struct Pile {
    all: Arc<Spools>,
    own_bytes: Arc<AtomicU64>,
    batches: Overflow,
    bytes: u64,
}

impl Spools {
    pub fn new(scratch: Scratch, limit: u64) -> Arc<Spools> {
        Arc::new(Spools { scratch, limit, used: AtomicU64::new(0) })
    }

    pub fn bytes(&self) -> u64 {
        self.used.load(Ordering::Relaxed)
    }

    pub fn open(self: &Arc<Spools>, own_bytes: Arc<AtomicU64>) -> Spool {
        Spool {
            all: self.clone(),
            own_bytes,
            leaving: None,
            arriving: None,
            continued: VecDeque::new(),
        }
    }
}

impl Spool {
    /// It comes back in chunks, so that a large row is not in memory while the client takes it.
    pub fn push_batch(&mut self, batch: Batch) -> Result<(), CloseReason> {
        let chunks = Vec::from_iter(batch.pieces().flat_map(|piece| piece.chunks(2 * BATCH_BYTES)));
        for (index, chunk) in chunks.iter().enumerate() {
            self.push(chunk, index + 1 < chunks.len())?;
        }
        outbox::recycle(batch);
        Ok(())
    }

    fn push(&mut self, batch: &[u8], is_continued: bool) -> Result<(), CloseReason> {
        let (all, bytes) = (&self.all, batch.len() as u64);
        let pile = match &mut self.arriving {
            Some(pile) => pile,
            None => {
                let batches = all.scratch.overflow().map_err(|_| no_room())?;
                self.arriving.insert(Pile {
                    all: all.clone(),
                    own_bytes: self.own_bytes.clone(),
                    batches,
                    bytes: 0,
                })
            }
        };
        pile.bytes += bytes;
        let own = self.own_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
        let in_all = all.used.fetch_add(bytes, Ordering::Relaxed) + bytes;
        // Half of the disk's free space is left to the log.
        let room = all.limit.min(all.scratch.free_bytes().unwrap_or(0));
        if in_all > room || own > all.limit / SHARES {
            return Err(no_room());
        }
        self.continued.push_back(is_continued);
        pile.batches.push(batch).map_err(|_| no_room())
    }

    pub fn pop(&mut self) -> std::io::Result<Option<(Vec<u8>, bool)>> {
        let next =
            |pile: &mut Option<Pile>| pile.as_mut().map_or(Ok(None), |pile| pile.batches.pop());
        let mut batch = next(&mut self.leaving)?;
        if batch.is_none() {
            self.leaving = self.arriving.take();
            batch = next(&mut self.leaving)?;
        }
        Ok(batch.zip(self.continued.pop_front()))
    }
}

impl Drop for Pile {
    fn drop(&mut self) {
        self.all.used.fetch_sub(self.bytes, Ordering::Relaxed);
        self.own_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

fn no_room() -> CloseReason {
    let message = "this connection reads its snapshot more slowly than Postgres sends it, and the \
                   server has no room for the rest; see --max-spool-bytes";
    Code::Unavailable.because(message).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_still_waits_counts_against_the_limit() {
        let home = tempfile::tempdir().unwrap();
        let spools = Spools::new(Scratch { path: home.path().into() }, SHARES * 1_000);
        let mut spool = spools.open(Arc::default());
        for number in 0..=255 {
            spool.push(&[number; 100], number == 7).unwrap();
            if let Some(due) = number.checked_sub(3) {
                assert_eq!(spool.pop().unwrap(), Some((vec![due; 100], due == 7)));
            }
        }
        assert!(spool.push(&[0; 1_000], false).is_err());
        drop(spool);
        assert_eq!(spools.bytes(), 0);
    }
}
