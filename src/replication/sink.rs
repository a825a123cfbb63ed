//! Either log, for writing.

use super::LogSource;
use crate::access::Signer;
use crate::catalog::Catalog;
use crate::fanout::{Fanout, Head};
use crate::log::embedded::{EmbeddedLog, Folder};
use crate::log::shared::{Publisher, SharedLog, Stream};
use crate::log::{Block, BlockBuilder, Durable, Label, Log, Progress, Retention, Span};
use crate::protocol::{HistoryId, Lsn};
use anyhow::{Result, ensure};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// What is not stored by then, Postgres sends again.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the log is kept.
#[derive(Clone)]
pub enum Store {
    Embedded(Arc<Folder>, Retention),
    Shared(Arc<Stream>),
}

/// The stream's last sequence when it was looked at. What is built on that look fails if it has moved.
#[derive(Default, Clone, Copy)]
pub struct Fence {
    last: u64,
    history: Option<HistoryId>,
}

pub enum Sink {
    /// Connections are told of each block at once.
    Embedded {
        log: Arc<EmbeddedLog>,
        source: Option<Arc<LogSource>>,
        unannounced: Option<Arc<Block>>,
    },
    /// They hear of it from the stream, as on any other instance.
    Shared(Box<Publisher>),
}

impl Store {
    /// No sink if there is no usable log. `needed` is the oldest position that will be read.
    pub async fn open(&self, needed: Lsn) -> Result<(Option<Sink>, Fence)> {
        match self.clone() {
            Store::Embedded(folder, retention) => {
                let log = tokio::task::spawn_blocking(move || EmbeddedLog::open(folder, retention));
                Ok((log.await??.map(Sink::embedded), Fence::default()))
            }
            Store::Shared(stream) => {
                if stream.last_sequence().await? == 0 {
                    stream.configure().await?;
                }
                let last = stream.last_sequence().await?;
                let log = SharedLog::open(&stream, last, needed).await?;
                let fence = Fence { last, history: log.as_ref().map(|log| log.label.history) };
                Ok((log.map(|log| Sink::Shared(Publisher::continuing(log, last).into())), fence))
            }
        }
    }

    /// An empty log at `start`, in place of whatever there was.
    pub async fn create(
        &self,
        fence: Fence,
        label: Label,
        start: Lsn,
        catalog: Arc<Catalog>,
    ) -> Result<Sink> {
        match self {
            Store::Embedded(folder, retention) => {
                EmbeddedLog::create(folder.clone(), *retention, label, start, catalog)
                    .map(Sink::embedded)
            }
            Store::Shared(stream) => {
                let is_foreign = fence.history.is_some_and(|history| history != label.history);
                ensure!(
                    fence.last == 0 || !stream.has_a_publisher(is_foreign).await?,
                    "a pgwake on another database is writing to the stream \"{}\" in NATS; choose another --slot",
                    stream.name
                );
                Ok(Sink::Shared(Publisher::anew(stream, fence.last, label, start, catalog).into()))
            }
        }
    }
}

impl Sink {
    fn embedded(log: EmbeddedLog) -> Sink {
        Sink::Embedded { log: Arc::new(log), source: None, unannounced: None }
    }

    pub fn label(&self) -> &Label {
        match self {
            Sink::Embedded { log, .. } => &log.label,
            Sink::Shared(publisher) => &publisher.label,
        }
    }

    /// Has at least what was there when the sink was opened. `None` if nothing was.
    pub fn log(&self) -> Option<Log> {
        match self {
            Sink::Embedded { log, .. } => Some(Log::Embedded(log.clone())),
            Sink::Shared(publisher) => publisher.earlier.clone().map(Log::Shared),
        }
    }

    /// Those of the last block.
    pub fn tip(&self) -> (Span, Arc<Catalog>) {
        match self {
            Sink::Embedded { log, .. } => (log.last().span, log.last().catalog.clone()),
            Sink::Shared(publisher) => (publisher.span, publisher.catalog.clone()),
        }
    }

    pub fn source(&self) -> Option<Arc<LogSource>> {
        match self {
            Sink::Embedded { source, .. } => source.clone(),
            Sink::Shared(_) => None,
        }
    }

    /// Call once the log is known to describe the database, before anything is appended.
    pub fn begin(&mut self, signer: Signer, progress: Progress) -> Result<()> {
        match self {
            Sink::Embedded { log, source, .. } => {
                // The handles that connections hold do not reach into a new epoch.
                if let Some(ended) =
                    source.take_if(|source| source.signer.identity() != signer.identity())
                {
                    ended.fanout.close();
                }
                let fanout = || Fanout::new(Head::after(&log.last(), progress));
                source.get_or_insert_with(|| {
                    LogSource::new(Log::Embedded(log.clone()), fanout(), signer)
                });
                Ok(())
            }
            Sink::Shared(publisher) => publisher.begin(signer.epochs.current),
        }
    }

    pub fn append(&mut self, parts: BlockBuilder, span: Span, catalog: &Arc<Catalog>) {
        match self {
            Sink::Embedded { log, source, unannounced } => {
                let block = unannounced.insert(log.append(parts, span, catalog));
                source.iter().for_each(|source| source.fanout.note(block));
            }
            Sink::Shared(publisher) => publisher.append(parts, span, catalog),
        }
    }

    /// Call between transactions.
    pub fn announce(&mut self, progress: Progress) {
        match self {
            Sink::Embedded { log, source: Some(source), unannounced } => source
                .fanout
                .publish(Head::after(&log.last(), progress), unannounced.take().as_deref()),
            Sink::Embedded { source: None, .. } => {}
            Sink::Shared(publisher) => publisher.announce(progress),
        }
    }

    /// Waits until more may be appended.
    pub async fn room(&self) -> Result<()> {
        match self {
            Sink::Embedded { log, .. } => log.room().await,
            Sink::Shared(publisher) => publisher.room().await,
        }
    }

    pub fn rotate(&mut self) {
        match self {
            Sink::Embedded { log, .. } => log.rotate(),
            Sink::Shared(publisher) => publisher.rotate(),
        }
    }

    pub fn largest_transaction(&self) -> u64 {
        match self {
            Sink::Embedded { .. } => u64::MAX,
            Sink::Shared(publisher) => publisher.largest_transaction(),
        }
    }

    pub fn durable(&self) -> watch::Receiver<Durable> {
        match self {
            Sink::Embedded { log, .. } => log.durable(),
            Sink::Shared(publisher) => publisher.durable(),
        }
    }

    /// Makes durable what it can.
    pub async fn close(&self) {
        match self {
            Sink::Embedded { log, .. } => log.close(),
            Sink::Shared(publisher) => {
                drop(tokio::time::timeout(CLOSING_TIMEOUT, publisher.flush()).await)
            }
        }
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        if let Sink::Embedded { log, source, .. } = self {
            source.iter().for_each(|source| source.fanout.close());
            log.close();
        }
    }
}
