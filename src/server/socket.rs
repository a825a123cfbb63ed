//! The sending side of a WebSocket, and the ways in which a connection ends.

use super::frames::Outbox;
use crate::log::Expired;
use crate::protocol::{Code, MAX_MESSAGE_BYTES, Refusal, Response};
use futures::stream::{SplitSink, SplitStream};
use futures::{SinkExt, StreamExt};
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

const GOODBYE_TIMEOUT: Duration = Duration::from_secs(1);

pub type Incoming = SplitStream<WebSocketStream<TcpStream>>;

#[derive(Debug)]
pub enum End {
    /// No one is left to tell.
    Gone,
    Refused(Refusal),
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
        match error.is::<Expired>() {
            true => Code::Unavailable
                .because("this connection has fallen behind the log; connect again")
                .into(),
            false => End::Failed(error),
        }
    }
}

pub struct Socket {
    pub out: Outbox,
    sink: SplitSink<WebSocketStream<TcpStream>, Message>,
}

impl Socket {
    pub async fn accept(stream: TcpStream, already_read: Vec<u8>) -> (Socket, Incoming) {
        let config = WebSocketConfig::default()
            .read_buffer_size(4 << 10)
            .max_message_size(Some(MAX_MESSAGE_BYTES))
            .max_frame_size(Some(MAX_MESSAGE_BYTES));
        let (sink, incoming) =
            WebSocketStream::from_partially_read(stream, already_read, Role::Server, Some(config))
                .await
                .split();
        (Socket { out: Outbox::default(), sink }, incoming)
    }

    /// Frames that are ready together leave in as few writes as their size allows.
    pub async fn flush(&mut self) -> Result<(), End> {
        let frames = self.out.take();
        if frames.is_empty() {
            return Ok(());
        }
        for frame in frames {
            let text = tungstenite::Utf8Bytes::try_from(frame).map_err(anyhow::Error::from)?;
            self.sink.feed(Message::Text(text)).await.map_err(|_| End::Gone)?;
        }
        self.sink.flush().await.map_err(|_| End::Gone)
    }

    pub async fn close(mut self, incoming: Incoming, end: End) {
        let refusal = match end {
            End::Gone => {
                return drop(tokio::time::timeout(GOODBYE_TIMEOUT, self.sink.close()).await);
            }
            End::Refused(refusal) => refusal,
            End::Failed(error) => {
                tracing::warn!("closing a connection: {error:#}");
                Code::Unavailable.because("Postgres is not available just now; connect again")
            }
        };
        let code = match refusal.code {
            Code::TooLarge => CloseCode::Size,
            Code::Unavailable => CloseCode::Again,
            _ => CloseCode::Policy,
        };
        // A flush may have been cut short, and what was to follow it would then leave a gap.
        self.out.take();
        self.out.push(&Response::error(None, refusal));
        let goodbye = async {
            self.flush().await.ok()?;
            self.sink
                .send(Message::Close(Some(CloseFrame { code, reason: "".into() })))
                .await
                .ok()?;
            // Closing with unread input would reset the connection, and could lose the error.
            let mut stream = self.sink.reunite(incoming).ok()?.into_inner();
            stream.shutdown().await.ok()?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.ok()
        };
        let _ = tokio::time::timeout(GOODBYE_TIMEOUT, goodbye).await;
    }
}
