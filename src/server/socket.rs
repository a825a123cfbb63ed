//! The sending side of a WebSocket, and the ways in which a connection ends.

use super::Shared;
use super::outbox::{self, BATCH_BYTES, Outbox};
use super::spool::{Spool, Spools};
use super::wire::{self, Incoming, Outgoing};
use crate::log::shared::Unanswered;
use crate::log::{Expired, NoRoom};
use crate::pool::Crowded;
use crate::postgres::{redacted, sqlstate};
use crate::protocol::{Code, Refusal, Response};
use futures::FutureExt;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::net::TcpStream;
use tokio::task::block_in_place;
use tokio_postgres::error::SqlState;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

/// Another instance can take a client at once.
const RETRY_ELSEWHERE_MILLIS: u64 = 100;
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);
/// All that an open snapshot waits for its client.
const SNAPSHOT_PATIENCE: Duration = Duration::from_millis(250);
/// More than this of its own, such as a large row of a snapshot, waits for a client on disk.
const MAX_HELD_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub enum End {
    /// No one is left to tell.
    Gone,
    Refused(Refusal),
    /// Of the WebSocket's own rules.
    Violation(Refusal, CloseCode),
    /// The server is stopping.
    SentAway,
    /// With the time after which the client may come back.
    Throttled(Refusal, Duration),
    /// The cause is for the operator; the client hears only `unavailable`.
    Failed(anyhow::Error),
}

impl From<Refusal> for End {
    fn from(refusal: Refusal) -> End {
        End::Refused(refusal)
    }
}

impl From<anyhow::Error> for End {
    fn from(error: anyhow::Error) -> End {
        let cause = match &error {
            error if error.is::<Expired>() => "this connection has fallen behind the log",
            error if error.is::<Crowded>() => "the server stayed too busy for its --queue-timeout",
            error if error.is::<Unanswered>() => "the log cannot be read just now",
            error if error.is::<NoRoom>() => "the server has no room for more large rows just now",
            _ => return End::Failed(error),
        };
        Code::Unavailable.because(format!("{cause}; connect again")).into()
    }
}

/// Frames leave from `outgoing`, then from `spool`, then from `out`.
pub struct Socket {
    pub out: Outbox,
    outgoing: Outgoing,
    spool: Option<Box<Spool>>,
    spools: Arc<Spools>,
    patience: Duration,
}

impl Socket {
    pub fn accept(shared: &Shared, stream: TcpStream, already_read: Vec<u8>) -> (Socket, Incoming) {
        let (outgoing, incoming) =
            wire::split(stream, already_read, shared.limits.readable_bytes());
        let socket = Socket {
            out: Outbox::new(shared.metrics.clone()),
            outgoing,
            spool: None,
            spools: shared.spools.clone(),
            patience: SNAPSHOT_PATIENCE,
        };
        (socket, incoming)
    }

    /// Frames that are ready together leave in one write.
    pub async fn flush(&mut self) -> Result<(), End> {
        self.patience = SNAPSHOT_PATIENCE;
        self.send_backlog().await?;
        if !self.out.is_empty() {
            self.queue()?;
            self.send_backlog().await?;
        }
        Ok(())
    }

    /// In place of a flush while a snapshot is open: what the client is slow to take goes to disk.
    pub async fn offer(&mut self) -> Result<(), End> {
        if !self.out.is_full() {
            return Ok(());
        }
        self.queue()?;
        let began = Instant::now();
        let sent = match self.patience {
            Duration::ZERO => self.send_backlog().now_or_never(),
            patience => tokio::time::timeout(patience, self.send_backlog()).await.ok(),
        };
        self.patience = self.patience.saturating_sub(began.elapsed());
        sent.unwrap_or(Ok(()))
    }

    fn queue(&mut self) -> Result<(), End> {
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
            Ok::<_, End>(())
        })?;
        outbox::recycle(batch);
        Ok(())
    }

    /// Safe to cancel.
    async fn send_backlog(&mut self) -> Result<(), End> {
        loop {
            if !self.outgoing.is_idle() {
                outbox::recycle(self.outgoing.send().await.map_err(|_| End::Gone)?);
            }
            let Some(spool) = &mut self.spool else { return Ok(()) };
            match block_in_place(|| spool.pop()).map_err(anyhow::Error::from)? {
                Some((chunk, is_continued)) => self.outgoing.load(chunk.into(), is_continued),
                None => self.spool = None,
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    pub async fn close(mut self, incoming: Incoming, end: End) {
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
            End::Gone => return,
            End::Refused(refusal) => refusal,
            End::Violation(refusal, close_code) => {
                code = Some(close_code);
                refusal
            }
            End::SentAway => {
                (code, retry_after) = (Some(CloseCode::Away), Some(RETRY_ELSEWHERE_MILLIS));
                Code::Unavailable.because("the server is shutting down; connect again")
            }
            End::Throttled(refusal, wait) => {
                retry_after = Some(wait.as_millis() as u64 + 1);
                refusal
            }
            End::Failed(error) => {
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
