//! The sending half of a client's WebSocket, which its loops share.

use anyhow::Result;
use futures::stream::SplitSink;
use futures::{FutureExt, SinkExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use pgwake_protocol::Response;
use tokio::io::{Join, ReadHalf, Take, WriteHalf};
use tokio::sync::{Mutex, MutexGuard};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

/// After a larger frame, other clients get a turn on the thread.
const SMALL_FRAME_BYTES: usize = 16 << 10;

/// Only so much can be read from it until the client has signed in.
pub type WebSocket =
    WebSocketStream<Join<Take<ReadHalf<TokioIo<Upgraded>>>, WriteHalf<TokioIo<Upgraded>>>>;

pub struct Sender(pub Mutex<SplitSink<WebSocket, Message>>);

/// While it lasts, no other loop's message comes in between.
pub struct Series<'a>(MutexGuard<'a, SplitSink<WebSocket, Message>>);

impl Series<'_> {
    pub async fn send(&mut self, frame: Option<Vec<u8>>) -> Result<()> {
        let Some(frame) = frame else { return Ok(()) };
        let is_large = frame.len() > SMALL_FRAME_BYTES;
        self.0.send(Message::text(String::from_utf8(frame)?)).await?;
        if is_large {
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

impl Sender {
    pub async fn series(&self) -> Series<'_> {
        Series(self.0.lock().await)
    }

    pub async fn send(&self, response: &Response) -> Result<()> {
        self.send_frame(response.to_frame().into_bytes()).await
    }

    pub async fn send_frame(&self, frame: Vec<u8>) -> Result<()> {
        self.series().await.send(Some(frame)).await
    }

    /// Sends the frame if the client has taken all before it, and does not wait for that.
    pub fn offer(&self, frame: impl FnOnce() -> Result<Vec<u8>>) -> Result<bool> {
        let Ok(mut sink) = self.0.try_lock() else { return Ok(false) };
        if sink.flush().now_or_never().transpose()?.is_none() {
            return Ok(false);
        }
        sink.start_send_unpin(Message::text(String::from_utf8(frame()?)?))?;
        sink.flush().now_or_never().transpose()?;
        Ok(true)
    }
}
