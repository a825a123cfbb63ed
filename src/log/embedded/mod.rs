//! The log in append-only files, for one instance. A block can be read as soon as it is appended,
//! and becomes durable a little later.

mod folder;
mod index;
mod read_cache;
mod recovery;
mod writer;

pub use folder::Folder;

use super::in_use::{InUse, LARGE_BLOCK_BYTES};
use super::{Block, BlockBuilder, Durable, Expired, Label, Offset, Retention, Span};
use super::{MIN_RETAINED_BYTES, SEGMENTS, one_read};
use crate::catalog::Catalog;
use crate::log::NoRoom;
use crate::protocol::Lsn;
use anyhow::{Result, anyhow, ensure};
use index::{Index, Mark};
use parking_lot::Mutex;
use read_cache::ReadCache;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant, SystemTime};
use tokio::sync::{MutexGuard, watch};

const MAX_SEGMENT_BYTES: u64 = 64 << 20;
/// Appending waits while the disk is further behind than this.
const MAX_UNWRITTEN_BYTES: u64 = 16 << 20;
/// Those who wait for room may hold large blocks themselves, so in the end they have to give up.
const ROOM_TIMEOUT: Duration = Duration::from_secs(10);
const ROOM_RETRY: Duration = Duration::from_millis(20);

pub struct EmbeddedLog {
    pub label: Label,
    state: Arc<State>,
    pub(super) in_use: InUse,
    /// Held while a large block is read, which those who wait then find in use.
    large_read: tokio::sync::Mutex<()>,
    writer: Thread,
    writer_end: Mutex<Option<JoinHandle<()>>>,
}

struct State {
    folder: Arc<Folder>,
    retention: Retention,
    /// Half of what the log and the free space on its disk come to.
    affordable_bytes: AtomicU64,
    index: Mutex<Index>,
    durable: watch::Sender<Durable>,
    closing: AtomicBool,
    read_cache: ReadCache,
}

impl State {
    fn retention(&self) -> Retention {
        let affordable = self.affordable_bytes.load(Ordering::Relaxed);
        Retention { bytes: self.retention.bytes.min(affordable), ..self.retention }
    }

    fn measure_disk(&self) -> std::io::Result<()> {
        let (free, stored) =
            (self.folder.scratch().free_bytes()?, self.index.lock().stored_bytes());
        let affordable = (free.saturating_add(stored) / 2).max(MIN_RETAINED_BYTES);
        self.affordable_bytes.store(affordable, Ordering::Relaxed);
        Ok(())
    }

    fn fail(&self, message: String) {
        self.durable
            .send_modify(|durable| durable.failure = durable.failure.take().or(Some(message)));
    }
}

impl EmbeddedLog {
    /// `None` if the folder holds no usable log. Blocks while it checks every segment.
    pub fn open(folder: Arc<Folder>, retention: Retention) -> Result<Option<EmbeddedLog>> {
        let Some(label) = folder.label()? else { return Ok(None) };
        let index = recovery::recover(&folder)?;
        index
            .last
            .is_some()
            .then(|| EmbeddedLog::start(folder, retention, label, index))
            .transpose()
    }

    /// Replaces whatever the folder holds with an empty log at `start`.
    pub fn create(
        folder: Arc<Folder>,
        retention: Retention,
        label: Label,
        start: Lsn,
        catalog: Arc<Catalog>,
    ) -> Result<EmbeddedLog> {
        folder.start_anew(label.clone())?;
        let mut index = Index::default();
        index.begin_segment(Span { after: start, end: start, settled: start }, catalog);
        EmbeddedLog::start(folder, retention, label, index)
    }

    fn start(
        folder: Arc<Folder>,
        retention: Retention,
        label: Label,
        index: Index,
    ) -> Result<EmbeddedLog> {
        let durable = watch::Sender::new(Durable { lsn: index.last().span.end, failure: None });
        let (index, closing) = (Mutex::new(index), AtomicBool::new(false));
        let state = Arc::new(State {
            folder,
            retention,
            affordable_bytes: 0.into(),
            index,
            durable,
            closing,
            read_cache: ReadCache::default(),
        });
        state.measure_disk()?;
        let for_writer = state.clone();
        let thread = std::thread::Builder::new()
            .name("log".into())
            .spawn(move || writer::run(&for_writer))?;
        Ok(EmbeddedLog {
            label,
            state,
            in_use: InUse::default(),

            large_read: Default::default(),
            writer: thread.thread().clone(),
            writer_end: Mutex::new(Some(thread)),
        })
    }

    pub fn last(&self) -> Arc<Block> {
        self.state.index.lock().last().clone()
    }

    /// The oldest position from which the log can be read.
    pub fn start_lsn(&self) -> Lsn {
        self.state.index.lock().marks[0].after
    }

    pub fn bytes(&self) -> u64 {
        self.state.index.lock().stored_bytes()
    }

    pub fn durable(&self) -> watch::Receiver<Durable> {
        self.state.durable.subscribe()
    }

    /// For one caller at a time. `catalog` is stored if it is not the `Arc` of the block before.
    pub fn append(&self, parts: BlockBuilder, span: Span, catalog: &Arc<Catalog>) -> Arc<Block> {
        let last = self.last();
        let new_catalog = (!Arc::ptr_eq(&last.catalog, catalog)).then_some(&**catalog);
        let block = Block::decode(parts.seal(span, new_catalog), last.next(), catalog.clone());
        let block = Arc::new(block.expect("a block that was just sealed is whole"));
        debug_assert!(
            !block.ends_inside_a_transaction() || span.end == last.span.end,
            "the slot would be confirmed beyond what a crash leaves"
        );
        self.in_use.note(&block);
        self.state.index.lock().add(block.clone(), None);
        self.rotate();
        block
    }

    /// Starts a new segment if the current one is full or old. For the caller of `append`.
    pub fn rotate(&self) {
        let Retention { age, bytes } = self.state.retention();
        let mut index = self.state.index.lock();
        let last = index.last().clone();
        let is_due = index.segments.back().is_some_and(|segment| {
            let is_old = || {
                SystemTime::now()
                    .duration_since(segment.began)
                    .is_ok_and(|open| open >= age / SEGMENTS)
            };
            let capacity = (bytes / u64::from(SEGMENTS)).min(MAX_SEGMENT_BYTES);
            segment.payload_bytes > capacity || (segment.payload_bytes > 0 && is_old())
        });
        if is_due && !last.ends_inside_a_transaction() {
            index.begin_segment(Span { after: last.span.end, ..last.span }, last.catalog.clone());
        }
    }

    /// Waits until the disk has caught up enough for more to be appended.
    pub async fn room(&self) -> Result<()> {
        let mut durable = self.durable();
        loop {
            if let Some(failure) = &durable.borrow_and_update().failure {
                return Err(anyhow!("{failure}"));
            }
            let unwritten = self.state.index.lock().unwritten_bytes();
            let most =
                MAX_UNWRITTEN_BYTES.min(self.state.affordable_bytes.load(Ordering::Relaxed) / 2);
            if unwritten > most / 4 {
                self.writer.unpark();
            }
            if unwritten <= most {
                return Ok(());
            }
            durable.changed().await?;
        }
    }

    pub fn seek(&self, lsn: Lsn) -> Result<Mark, Expired> {
        self.state.index.lock().seek(lsn).ok_or(Expired)
    }

    pub fn catalogs_at(&self, lsn: Lsn) -> Vec<Arc<Catalog>> {
        self.state.index.lock().catalogs_at(lsn)
    }

    pub async fn read(&self, from: Offset, until: Offset) -> Result<Vec<Arc<Block>>> {
        let (segment, catalog, end) = {
            let index = self.state.index.lock();
            let recent = one_read(index.recent.from(from), until);
            if !recent.is_empty() || from >= until {
                return Ok(recent);
            }
            index.stretch(from).ok_or(Expired)?
        };
        // Boxed, so that idle connections do not carry its state.
        let reading = Box::pin(self.read_stored(segment, from, end, catalog));
        // A failure here comes again in the read, which knows what it means.
        let is_large = || self.state.folder.is_large_block(segment, from).unwrap_or(false);
        let blocks = if end.0.saturating_sub(from.0) > LARGE_BLOCK_BYTES as u64 && is_large() {
            let _turn = Box::pin(self.turn_to_read(from)).await?;
            match self.in_use.get(from) {
                Some(block) => vec![block],
                None => reading.await?,
            }
        } else {
            let bytes = end.0.saturating_sub(from.0).min(LARGE_BLOCK_BYTES as u64);
            Box::pin(self.state.read_cache.get(from, bytes, reading)).await?
        };
        Ok(blocks.into_iter().take_while(|block| block.offset < until).collect())
    }

    async fn read_stored(
        &self,
        segment: Offset,
        from: Offset,
        end: Offset,
        catalog: Arc<Catalog>,
    ) -> Result<Vec<Arc<Block>>> {
        let folder = self.state.folder.clone();
        let read = move || folder.read_blocks(segment, from, end, &catalog);
        let blocks = tokio::task::spawn_blocking(read).await?.map_err(|error| {
            if self.state.index.lock().segment_of(from).is_none() {
                return Expired.into();
            }
            self.state.fail(format!("cannot read the log: {error:#}"));
            error
        })?;
        blocks.iter().for_each(|block| self.in_use.note(block));
        Ok(blocks)
    }

    /// Comes once there is room for the large block at `offset`, or it needs none.
    async fn turn_to_read(&self, offset: Offset) -> Result<MutexGuard<'_, ()>> {
        let began = Instant::now();
        loop {
            let turn = self.large_read.lock().await;
            if self.in_use.get(offset).is_some() || self.in_use.has_room() {
                return Ok(turn);
            }
            drop(turn);
            ensure!(began.elapsed() < ROOM_TIMEOUT, NoRoom);
            tokio::time::sleep(ROOM_RETRY).await;
        }
    }

    /// Blocks until all that was appended is durable, or writing has failed.
    pub fn close(&self) {
        self.state.closing.store(true, Ordering::Release);
        self.writer.unpark();
        if let Some(thread) = self.writer_end.lock().take() {
            let _ = thread.join();
        }
    }
}

impl Drop for EmbeddedLog {
    fn drop(&mut self) {
        self.close();
    }
}
