//! The sending side of a WebSocket.

use super::outbox::{self, BATCH_BYTES, Outbox};
use super::spool::{Spool, Spools};
use super::wire::{Incoming, Outgoing};
use crate::postgres::{redacted, sqlstate};
use crate::protocol::{Code, Response};
use crate::server::close::CloseReason;
use futures::FutureExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::task::block_in_place;
use tokio_postgres::error::SqlState;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

/// Another instance can take a client at once.
const RETRY_ELSEWHERE_MILLIS: u64 = 100;
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// All that an open snapshot waits for its client.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_millis(250);
/// More than this of its own, such as a large row of a snapshot, waits for a client on disk.
const MAX_HELD_BYTES: usize = 2 << 20;

/// Frames leave from `outgoing`, then from `spool`, then from `out`.
pub struct Socket {
    pub out: Outbox,
    outgoing: Outgoing,
    spool: Option<Box<Spool>>,
    spools: Arc<Spools>,
    time_left: Duration,
}

impl Socket {
    pub fn new(outgoing: Outgoing, out: Outbox, spools: Arc<Spools>) -> Socket {
        Socket { out, outgoing, spool: None, spools, time_left: SNAPSHOT_TIMEOUT }
    }

    /// Frames that are ready together leave in one write.
    pub async fn flush(&mut self) -> Result<(), CloseReason> {
        self.time_left = SNAPSHOT_TIMEOUT;
        self.send_backlog().await?;
        if !self.out.is_empty() {
            self.queue()?;
            self.send_backlog().await?;
        }
        Ok(())
    }

    /// In place of a flush while a snapshot is open: what the client is slow to take goes to disk.
    pub async fn offer(&mut self) -> Result<(), CloseReason> {
        if !self.out.is_full() {
            return Ok(());
        }
        self.queue()?;
        let began = Instant::now();
        let sent = match self.time_left {
            Duration::ZERO => self.send_backlog().now_or_never(),
            time_left => tokio::time::timeout(time_left, self.send_backlog()).await.ok(),
        };
        self.time_left = self.time_left.saturating_sub(began.elapsed());
        sent.unwrap_or(Ok(()))
    }

    fn queue(&mut self) -> Result<(), CloseReason> {
        let batch = self.out.take();
        if self.outgoing.is_idle() && self.spool.is_none() && batch.own.len() <= MAX_HELD_BYTES {
            self.outgoing.load(batch, false);
            return Ok(());
        }
        let spool = self.spool.get_or_insert_with(|| Box::new(self.spools.open()));
        block_in_place(|| {
            let mut chunks =
                batch.pieces().flat_map(|piece| piece.chunks(2 * BATCH_BYTES)).peekable();
            while let Some(chunk) = chunks.next() {
                spool.push(chunk, chunks.peek().is_some())?;
            }
            Ok::<_, CloseReason>(())
        })?;
        outbox::recycle(batch);
        Ok(())
    }

    /// Safe to cancel.
    async fn send_backlog(&mut self) -> Result<(), CloseReason> {
        loop {
            if !self.outgoing.is_idle() {
                outbox::recycle(self.outgoing.send().await.map_err(|_| CloseReason::Gone)?);
            }
            let Some(spool) = &mut self.spool else { return Ok(()) };
            match block_in_place(|| spool.pop()).map_err(anyhow::Error::from)? {
                Some((chunk, is_continued)) => self.outgoing.load(chunk.into(), is_continued),
                None => self.spool = None,
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    pub async fn close(mut self, incoming: Incoming, end: CloseReason) {
        // An unfinished message has lost its turn, so it is freed before any wait.
        drop(incoming);
        // A flush may have been cut short, and what was to follow it would then leave a gap.
        self.spool = None;
        self.out.take();
        if self.outgoing.is_continued() {
            return;
        }
        let (mut retry_after, mut code) = (None, None);
        let refusal = match end {
            CloseReason::Gone => return,
            CloseReason::Refused(refusal) => refusal,
            CloseReason::Violation(refusal, close_code) => {
                code = Some(close_code);
                refusal
            }
            CloseReason::SentAway => {
                (code, retry_after) = (Some(CloseCode::Away), Some(RETRY_ELSEWHERE_MILLIS));
                Code::Unavailable.because("the server is shutting down; connect again")
            }
            CloseReason::Throttled(refusal, wait) => {
                retry_after = Some(wait.as_millis() as u64 + 1);
                refusal
            }
            CloseReason::Failed(error) => {
                tracing::warn!("closing a connection: {}", redacted(&error));
                Code::Unavailable.because(match sqlstate(&error) {
                    Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                        "the wait for a lock ran out; connect again"
                    }
                    _ => "Postgres is not available just now; connect again",
                })
            }
        };
        let code = code.unwrap_or(match refusal.code {
            Code::TooLarge => CloseCode::Size,
            Code::Unavailable => CloseCode::Again,
            _ => CloseCode::Policy,
        });
        let mut error = Response::error(None, refusal);
        if let Response::Error(report) = &mut error {
            report.retry_after = retry_after.or(report.retry_after);
        }
        self.out.push(&error);
        self.out.push_close(code);
        let goodbye = async {
            self.flush().await.ok()?;
            self.outgoing.finish().await.ok()
        };
        let _ = tokio::time::timeout(GOODBYE_TIMEOUT, goodbye).await;
    }
}
