//! A WebSocket's bytes. tungstenite reads them; frames are written in batches, straight to the socket.
//!
//! Sending through tungstenite would copy each frame, and leave each connection with a buffer as
//! large as its largest batch.

use super::batch::Batch;
use parking_lot::Mutex;
use std::future::poll_fn;
use std::io::{self, ErrorKind::WouldBlock};
use std::sync::Arc;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig, WebSocketContext};
use tokio_tungstenite::tungstenite::{Error, Message};

/// Every connection keeps this much, and clients say little.
const READ_BYTES: usize = 1 << 10;
/// Of pongs that a client asks for and does not read.
const MAX_REPLY_BYTES: usize = 1 << 10;

struct Wire {
    stream: TcpStream,
    turn: Mutex<Turn>,
}

#[derive(Default)]
struct Turn {
    is_inside_a_batch: bool,
    /// Control frames, which go out between batches.
    replies: Vec<u8>,
}

pub struct Incoming {
    wire: Arc<Wire>,
    context: WebSocketContext,
}

pub struct Outgoing {
    wire: Arc<Wire>,
    /// Frames, of which `sent` bytes have left.
    batch: Batch,
    sent: usize,
    /// Its last frame goes on in the next batch.
    is_continued: bool,
}

pub fn split(stream: TcpStream, already_read: Vec<u8>, max_message: usize) -> (Outgoing, Incoming) {
    let config = WebSocketConfig::default()
        .read_buffer_size(READ_BYTES)
        .max_message_size(Some(max_message))
        .max_frame_size(Some(max_message));
    let context = WebSocketContext::from_partially_read(already_read, Role::Server, Some(config));
    let wire = Arc::new(Wire { stream, turn: Mutex::default() });
    let outgoing =
        Outgoing { wire: wire.clone(), batch: Batch::default(), sent: 0, is_continued: false };
    (outgoing, Incoming { wire, context })
}

impl Wire {
    fn send_replies(&self, turn: &mut Turn) -> io::Result<()> {
        while !turn.is_inside_a_batch && !turn.replies.is_empty() {
            let count = self.stream.try_write(&turn.replies)?;
            turn.replies.drain(..count);
        }
        Ok(())
    }
}

/// Allows one read. tungstenite reads until a message is whole, which a client can put off for good.
struct Visit<'a> {
    wire: &'a Wire,
    has_read: bool,
}

impl io::Read for Visit<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match std::mem::replace(&mut self.has_read, true) {
            true => Err(WouldBlock.into()),
            false => self.wire.stream.try_read(buffer),
        }
    }
}

impl io::Write for Visit<'_> {
    fn write(&mut self, frames: &[u8]) -> io::Result<usize> {
        let turn = &mut *self.wire.turn.lock();
        if turn.replies.len() < MAX_REPLY_BYTES {
            turn.replies.extend_from_slice(frames);
        }
        // What cannot leave now goes with the next batch.
        let _ = self.wire.send_replies(turn);
        Ok(frames.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Incoming {
    /// Safe to cancel. It answers pings and closes itself.
    pub async fn next(&mut self) -> Result<Message, Error> {
        tokio::task::coop::consume_budget().await;
        loop {
            let visit = &mut Visit { wire: &self.wire, has_read: false };
            match self.context.read(visit) {
                Err(Error::Io(error)) if error.kind() == WouldBlock => {
                    poll_fn(|context| self.wire.stream.poll_read_ready(context)).await?;
                }
                Ok(message @ (Message::Ping(_) | Message::Close(_))) => {
                    return self.context.flush(visit).map(|()| message);
                }
                outcome => return outcome,
            }
        }
    }
}

impl Outgoing {
    pub fn is_idle(&self) -> bool {
        self.batch.is_empty()
    }

    /// Call only while idle.
    pub fn load(&mut self, batch: Batch, is_continued: bool) {
        (self.batch, self.is_continued) = (batch, is_continued);
    }

    pub fn is_continued(&self) -> bool {
        self.is_continued
    }

    /// Safe to cancel. Returns the batch's buffer.
    pub async fn send(&mut self) -> io::Result<Batch> {
        loop {
            match self.try_send() {
                Err(error) if error.kind() == WouldBlock => {
                    // The buffer may be a large spare one, and the wait long.
                    self.batch.own.shrink_to(2 * self.batch.own.len());
                    poll_fn(|context| self.wire.stream.poll_write_ready(context)).await?;
                }
                outcome => return outcome.map(|()| std::mem::take(&mut self.batch)),
            }
        }
    }

    fn try_send(&mut self) -> io::Result<()> {
        let turn = &mut *self.wire.turn.lock();
        self.wire.send_replies(turn)?;
        while self.sent < self.batch.len() {
            self.sent += self.wire.stream.try_write(self.batch.piece_from(self.sent))?;
            turn.is_inside_a_batch = true;
        }
        (self.sent, turn.is_inside_a_batch) = (0, self.is_continued);
        let _ = self.wire.send_replies(turn);
        Ok(())
    }

    /// Closing with unread input would reset the connection, and could lose what was sent last.
    pub async fn finish(self, incoming: Incoming) -> io::Result<()> {
        drop(incoming);
        let Some(Wire { mut stream, .. }) = Arc::into_inner(self.wire) else { return Ok(()) };
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
    }
}
