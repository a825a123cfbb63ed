//! Feeds an instance's connections from the shared log, whichever instance writes it.

use super::{LogSource, history};
use crate::catalog::Watcher;
use crate::fanout::{Fanout, Head};
use crate::log::Log;
use crate::log::shared::{Newer, Presence, SharedLog, Stream, Tail};
use crate::postgres::{Database, Session, redacted};
use crate::protocol::Lsn;
use anyhow::{Result, ensure};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// Longer than a take-over or an election in NATS, which connections sit out.
pub const MAX_SILENCE: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_millis(200);

pub struct Reader {
    pub database: Arc<Database>,
    pub stream: Arc<Stream>,
    pub watcher: Watcher,
    pub following: watch::Sender<Option<Arc<LogSource>>>,
    pub presence: watch::Sender<Presence>,
}

impl Reader {
    /// Fails only on a log that this version cannot read.
    pub async fn run(self) -> Result<Infallible> {
        let mut reported = String::new();
        loop {
            let outcome = self.read().await;
            if self.following.send_if_modified(|source| source.take().is_some()) {
                reported.clear();
            }
            match outcome {
                Err(error) if error.is::<Newer>() => return Err(error),
                Err(error) if redacted(&error) != reported => {
                    reported = redacted(&error);
                    tracing::warn!("not following the log: {reported}");
                }
                _ => {}
            }
            tokio::time::sleep(RETRY).await;
        }
    }

    /// Returns at once if there is no log yet.
    async fn read(&self) -> Result<()> {
        let broadcasts = self.stream.listen().await?;
        let last = self.stream.last_sequence().await?;
        let Some(log) = SharedLog::open(&self.stream, last, Lsn(0)).await? else { return Ok(()) };
        let block = log.last();
        let fanout = Fanout::new(Head::after(&block, block.span.progress(log.reflected)));
        let tail = Tail::new(log.clone(), last, broadcasts, &self.presence);
        let Err(error) = tokio::select! {
            ended = self.relay(tail, &log, &fanout) => ended,
            ended = self.vouch(&log, &fanout) => ended,
        };
        fanout.close();
        Err(error)
    }

    async fn relay(
        &self,
        mut tail: Tail<'_>,
        log: &SharedLog,
        fanout: &Fanout,
    ) -> Result<Infallible> {
        let (mut reached, mut catalog) = (fanout.head().progress, fanout.head().catalog);
        let mut is_inside_a_transaction = false;
        loop {
            let (block, progress) = tail.next().await?;
            if let Some(block) = &block {
                fanout.note(block);
                is_inside_a_transaction = block.ends_inside_a_transaction();
                // Subsets are loaded by this instance's reading, which must not be older than the log.
                if !Arc::ptr_eq(&catalog, &block.catalog) {
                    catalog = block.catalog.clone();
                    let _ = self.watcher.fresh().await;
                }
            }
            // Not even for a note: the fanout would forget whom the parts so far concern.
            if is_inside_a_transaction {
                continue;
            }
            // A publisher starts from what is stored, and the one before may have said more.
            reached = reached.joined(progress);
            fanout.publish(Head::after(&log.last(), reached), block.as_deref());
        }
    }

    /// Offers the log to connections while it describes the database, and someone keeps it current.
    async fn vouch(&self, log: &Arc<SharedLog>, fanout: &Fanout) -> Result<Infallible> {
        let source = self.once_it_describes_the_database(log, fanout).await?;
        let (mut readings, mut presence) = (self.watcher.readings(), self.presence.subscribe());
        loop {
            // The publisher is the first to know if Postgres has gone.
            let is_present = presence.borrow_and_update().is_present();
            let is_readable = if is_present {
                !self.watcher.is_failing()
            } else {
                self.watcher.fresh().await.is_ok()
            };
            ensure!(source.describes(&readings.borrow_and_update()), "Postgres has started anew");
            let is_heard = presence.borrow().was_heard_within(MAX_SILENCE);
            let is_current = is_heard && is_readable;
            if is_current != self.following.borrow().is_some() {
                match (is_current, is_heard) {
                    (true, _) => {
                        tracing::info!("following the log in NATS from LSN {}", fanout.head().lsn())
                    }
                    (_, true) => {
                        tracing::warn!("not following the log: the catalog cannot be read")
                    }
                    _ => {
                        tracing::warn!(
                            "not following the log: its publisher is not heard, so that or NATS is down"
                        )
                    }
                }
                self.following.send_replace(is_current.then(|| source.clone()));
            }
            tokio::select! {
                changed = readings.changed() => changed?,
                changed = presence.changed() => changed?,
                () = tokio::time::sleep(RETRY) => {}
            }
        }
    }

    async fn once_it_describes_the_database(
        &self,
        log: &Arc<SharedLog>,
        fanout: &Fanout,
    ) -> Result<Arc<LogSource>> {
        let (identity, mut readings) = ((log.label.history, log.epoch), self.watcher.readings());
        self.watcher.fresh().await?;
        readings.wait_for(|reading| reading.server.identity == Some(identity)).await?;
        let signer = history::signer(&Session::open(&self.database).await?).await?;
        ensure!(signer.identity() == identity, "Postgres has started anew");
        Ok(LogSource::new(Log::Shared(log.clone()), fanout.clone(), signer))
    }
}
