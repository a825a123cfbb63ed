//! The sending side of a WebSocket.

use super::outbox::{self, Outbox};
use super::spool::{Spool, Spools};
use super::wire::{Incoming, Outgoing};
use crate::postgres::{redacted, sqlstate};
use crate::protocol::{Code, Response};
use crate::server::close::CloseReason;
use pgwake_serving::http::close_code;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;
use tokio::task::block_in_place;
use tokio_postgres::error::SqlState;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

/// Another instance can take a client at once.
const RETRY_ELSEWHERE_MILLIS: u64 = 100;
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// More than this of its own, such as a large row of a snapshot, waits for a client on disk.
pub const MAX_HELD_BYTES: usize = 2 << 20;

/// Frames leave from `outgoing`, then from `spool`, then from `out`.
pub struct Socket {
    pub out: Outbox,
    /// The client has agreed to `permessage-deflate`.
    pub may_compress: bool,
    outgoing: Outgoing,
    spool: Option<Box<Spool>>,
    spools: Arc<Spools>,
    /// What the connection and its jobs have on disk.
    spooled: Arc<AtomicU64>,
}

impl Socket {
    pub fn new(outgoing: Outgoing, out: Outbox, spools: Arc<Spools>, may_compress: bool) -> Socket {
        Socket { out, may_compress, outgoing, spool: None, spools, spooled: Arc::default() }
    }

    /// Frames that are ready together leave in one write.
    pub async fn flush(&mut self) -> Result<(), CloseReason> {
        self.send_backlog().await?;
        if !self.out.is_empty() {
            self.queue()?;
            self.send_backlog().await?;
        }
        Ok(())
    }

    /// Part of a batch that has waited on disk. Nothing else may be sent while it `is_continued`.
    pub async fn send_chunk(
        &mut self,
        chunk: Vec<u8>,
        is_continued: bool,
    ) -> Result<(), CloseReason> {
        self.flush().await?;
        self.outgoing.load(chunk.into(), is_continued);
        self.send_backlog().await
    }

    pub fn open_spool(&self) -> Spool {
        self.spools.open(self.spooled.clone())
    }

    fn queue(&mut self) -> Result<(), CloseReason> {
        let batch = self.out.take();
        if self.outgoing.is_idle() && self.spool.is_none() && batch.own.len() <= MAX_HELD_BYTES {
            self.outgoing.load(batch, false);
            return Ok(());
        }
        let mut spool = self.spool.take().unwrap_or_else(|| Box::new(self.open_spool()));
        block_in_place(|| spool.push_batch(batch))?;
        self.spool = Some(spool);
        Ok(())
    }

    /// Safe to cancel.
    async fn send_backlog(&mut self) -> Result<(), CloseReason> {
        loop {
            if !self.outgoing.is_idle() {
                outbox::recycle(self.outgoing.send().await.map_err(|_| CloseReason::Gone)?);
            }
            let Some(spool) = &mut self.spool else { return Ok(()) };
            match block_in_place(|| spool.pop())? {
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
        let code = code.unwrap_or(close_code(refusal.code));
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
