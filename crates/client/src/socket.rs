//! A WebSocket that carries the protocol's messages, and judges none of them.

use crate::Frame;
use anyhow::{Context, Result, bail};
use futures::{SinkExt, StreamExt};
use pgwake_protocol::{Auth, Request, Response};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Socket {
    stream: WebSocketStream<MaybeTlsStream<TcpStream>>,
}

impl Socket {
    /// `url` is like `ws://127.0.0.1:7070/sync`.
    pub async fn connect(url: &str, token: Option<&str>) -> Result<Socket> {
        // One row can be as large as Postgres allows.
        let config = WebSocketConfig::default().max_message_size(None).max_frame_size(None);
        let connecting = tokio_tungstenite::connect_async_with_config(url, Some(config), true);
        let (stream, _) =
            tokio::time::timeout(CONNECT_TIMEOUT, connecting).await.context("no answer")??;
        let mut socket = Socket { stream };
        if let Some(token) = token {
            socket.send(&Request::Auth(Auth { token: token.into() })).await?;
        }
        Ok(socket)
    }

    pub async fn send(&mut self, request: &Request) -> Result<()> {
        self.send_frame(request.to_frame()).await
    }

    pub async fn send_frame(&mut self, frame: String) -> Result<()> {
        Ok(self.stream.send(Message::text(frame)).await?)
    }

    /// The next message of a type that this version knows, with its frame. Safe to cancel.
    pub async fn receive(&mut self) -> Result<(Response, Frame)> {
        loop {
            let frame = self.receive_frame().await?;
            if let Some(response) = Response::parse(&frame)? {
                return Ok((response, frame));
            }
        }
    }

    pub async fn receive_frame(&mut self) -> Result<Frame> {
        loop {
            match self.stream.next().await.transpose()? {
                Some(Message::Text(frame)) => return Ok(frame),
                Some(Message::Close(_)) | None => bail!("the server closed the connection"),
                Some(_) => {}
            }
        }
    }
}
