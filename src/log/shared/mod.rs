//! The log in a JetStream stream, which one instance writes and all of them read.
//!
//! Nothing here counts on the stream to keep what it has acknowledged. Each message names its own
//! place, so a reader notices one that is missing or was replaced.

mod address;
mod index;
mod message;
mod publisher;
mod sender;
mod stream;
mod tail;

pub use address::Address;
pub use message::Newer;
pub use publisher::Publisher;
pub use stream::{Stream, Unanswered};
pub use tail::{Presence, Tail};

use super::in_use::InUse;
use super::{Block, Damaged, Expired, Label, Offset, one_read};
use crate::catalog::Catalog;
use crate::protocol::Lsn;
use anyhow::{Result, ensure};
use index::{Index, Segment, Stretch};
use message::{Ends, Header, Joiner, Opening, Record, SegmentName};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use stream::Lost;
use tokio::sync::Semaphore;

/// How often the publisher is heard at the least, and after how long it is missed.
const HEARTBEAT: Duration = Duration::from_millis(100);
const MISSED: Duration = Duration::from_millis(300);
/// After a deploy, many clients catch up on the same blocks.
const FETCHED_BYTES: u64 = 32 << 20;
/// An estimate, by which the cache is laid out.
const FETCHED_BLOCKS: usize = 64;
const PROBES: usize = 16 << 10;
const CONCURRENT_FETCHES: usize = 4;

pub struct SharedLog {
    pub label: Label,
    /// That of its newest segment.
    pub epoch: u64,
    /// As of its last block when it was opened.
    pub reflected: Lsn,
    stream: Arc<Stream>,
    index: Mutex<Index>,
    bytes: AtomicU64,
    fetched: Cache<Offset, Arc<Block>, ByMemory>,
    pub(super) in_use: InUse,
    probes: Cache<u64, Header>,
    fetches: Semaphore,
}

#[derive(Clone)]
struct ByMemory;

impl quick_cache::Weighter<Offset, Arc<Block>> for ByMemory {
    fn weight(&self, _: &Offset, block: &Arc<Block>) -> u64 {
        block.memory() as u64
    }
}

impl SharedLog {
    /// The log as of the message `last`, at least back to `needed` if it reaches that far. `None` if
    /// the stream holds no usable log.
    pub async fn open(
        stream: &Arc<Stream>,
        last: u64,
        needed: Lsn,
    ) -> Result<Option<Arc<SharedLog>>> {
        if last == 0 {
            return Ok(None);
        }
        unless_lost(SharedLog::read_back(stream, last, needed).await)
    }

    async fn read_back(stream: &Arc<Stream>, last: u64, needed: Lsn) -> Result<Arc<SharedLog>> {
        let mut end = stream.get(last).await?.header;
        if end.ends != Ends::Transaction {
            ensure!(end.whole > 0, Damaged);
            end = stream.get(end.whole - 1).await?.header;
            ensure!(end.ends == Ends::Transaction, Damaged);
        }
        let (Opening { label, epoch, mut previous }, mut oldest) =
            opening(stream, end.segment, None).await?;
        let mut block = oldest.opening.clone();
        if end.record != end.segment.sequence {
            block = record(stream, end.segment, end.record).await?.block(&block.catalog)?;
        }
        let (needed, mut later) = (needed.min(block.span.settled), Vec::new());
        while let Some(name) = previous.filter(|_| oldest.opening.span.after >= needed) {
            let earlier = opening(stream, name, Some(&oldest.opening.catalog)).await;
            let Some((opening, segment)) = unless_lost(earlier)? else { break };
            later.push(std::mem::replace(&mut oldest, segment));
            previous = opening.previous;
        }
        let mut index = Index::new(oldest);
        later.into_iter().rev().for_each(|segment| index.begin_segment(segment));
        index.add(block);
        Ok(Arc::new(SharedLog {
            label,
            epoch,
            reflected: end.reflected,
            stream: stream.clone(),
            index: Mutex::new(index),
            bytes: 0.into(),
            fetched: Cache::with_weighter(FETCHED_BLOCKS, FETCHED_BYTES, ByMemory),
            in_use: InUse::default(),
            probes: Cache::new(PROBES),
            fetches: Semaphore::new(CONCURRENT_FETCHES),
        }))
    }

    pub fn last(&self) -> Arc<Block> {
        self.index.lock().last.clone()
    }

    pub fn start_lsn(&self) -> Lsn {
        self.index.lock().start_lsn()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    pub fn catalog_at(&self, lsn: Lsn) -> Result<Arc<Catalog>, Expired> {
        Ok(self.index.lock().stretch_at(lsn)?.segment.opening.catalog.clone())
    }

    pub fn catalogs_at(&self, lsn: Lsn) -> Vec<Arc<Catalog>> {
        self.index.lock().catalogs_at(lsn)
    }

    /// JetStream finds messages only by sequence, so this is a binary search.
    pub async fn seek(&self, lsn: Lsn) -> Result<Offset> {
        let Stretch { segment, start, end } = {
            let index = self.index.lock();
            if let Some(offset) = index.recent.seek(lsn) {
                return Ok(offset);
            }
            index.stretch_at(lsn)?
        };
        let (mut found, mut low) = (start, start.0.max(segment.opening.next().0 - 1));
        // Steps that do not depend on the end, so that searches share their first probes.
        for step in (0..u64::BITS - 1).rev().map(|bit| 1 << bit) {
            let sequence = low + step;
            if sequence < end.0 {
                let probe =
                    async { Ok::<_, anyhow::Error>(self.stream.get(sequence).await?.header) };
                let probed = Box::pin(self.probes.get_or_insert_async(&sequence, probe)).await;
                let header =
                    self.unless_expired(probed.and_then(|header| within(segment.name, header)))?;
                if header.after <= lsn {
                    (found, low) = (Offset(header.record), sequence);
                }
            }
        }
        Ok(found)
    }

    pub async fn read(&self, from: Offset, until: Offset) -> Result<Vec<Arc<Block>>> {
        let stretch = {
            let index = self.index.lock();
            let recent = one_read(index.recent.from(from), until);
            if !recent.is_empty() || from >= until {
                return Ok(recent);
            }
            index.stretch_of(from)?
        };
        if from == stretch.segment.opening.offset {
            return Ok(vec![stretch.segment.opening]);
        }
        // Boxed, so that idle connections do not carry its state.
        let blocks = Box::pin(self.fetch(&stretch, from)).await;
        Ok(one_read(self.unless_expired(blocks)?.into_iter(), until))
    }

    async fn fetch(
        &self,
        Stretch { segment, end, .. }: &Stretch,
        from: Offset,
    ) -> Result<Vec<Arc<Block>>> {
        let cached = || {
            let at = |offset| self.fetched.get(&offset).or_else(|| self.in_use.get(offset));
            let blocks = one_read(std::iter::successors(at(from), |block| at(block.next())), *end);
            Some(blocks).filter(|blocks| !blocks.is_empty())
        };
        if let Some(blocks) = cached() {
            return Ok(blocks);
        }
        let _turn = self.fetches.acquire().await?;
        if let Some(blocks) = cached() {
            return Ok(blocks);
        }
        let mut blocks = Vec::new();
        for record in records(&self.stream, segment.name, from.0..end.0).await? {
            let block = record.block(&segment.opening.catalog)?;
            let block = self.in_use.get(block.offset).unwrap_or(block);
            self.in_use.note(&block);
            self.fetched.insert(block.offset, block.clone());
            blocks.push(block);
        }
        Ok(blocks)
    }

    /// Nobody reads past a message that is missing: the log then starts after it.
    fn unless_expired<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error.downcast_ref() {
            Some(Lost(sequence)) => {
                self.index.lock().lose(*sequence);
                Expired.into()
            }
            None => error,
        })
    }
}

fn unless_lost<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.is::<Lost>() || error.is::<Damaged>() => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn within(segment: SegmentName, header: Header) -> Result<Header> {
    ensure!(header.segment == segment, Lost(header.sequence));
    Ok(header)
}

/// The first few records among these messages; at least one.
async fn records(
    stream: &Stream,
    segment: SegmentName,
    mut sequences: std::ops::Range<u64>,
) -> Result<Vec<Record>> {
    let (mut joiner, mut records) = (Joiner::default(), Vec::new());
    while records.is_empty() {
        ensure!(!sequences.is_empty(), Lost(sequences.start - 1));
        for message in stream.run(sequences.clone()).await? {
            let sequence = within(segment, message.header)?.sequence;
            records.extend(joiner.push(message).map_err(|Damaged| Lost(sequence))?);
            sequences.start += 1;
        }
    }
    Ok(records)
}

async fn record(stream: &Stream, segment: SegmentName, mut sequence: u64) -> Result<Record> {
    let mut joiner = Joiner::default();
    loop {
        let message = stream.get(sequence).await?;
        within(segment, message.header)?;
        if let Some(record) = joiner.push(message)? {
            return Ok(record);
        }
        sequence += 1;
    }
}

async fn opening(
    stream: &Stream,
    name: SegmentName,
    nearby: Option<&Arc<Catalog>>,
) -> Result<(Opening, Segment)> {
    let (opening, block) = record(stream, name, name.sequence).await?.opening(nearby)?;
    Ok((opening, Segment { name, opening: block }))
}
