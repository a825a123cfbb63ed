//! Listens to one room of a socket.io server, over a WebSocket.
//!
//! No library speaks both versions, and this needs only five kinds of packet.

use super::config::Broadcast;
use crate::retry::{Retries, interrupted};
use anyhow::{Context, Result, bail};
use futures::{SinkExt, StreamExt};
use serde::Deserialize;
use std::convert::Infallible;
use std::time::Duration;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_tungstenite::tungstenite::Message;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// In milliseconds.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Handshake {
    ping_interval: u32,
    ping_timeout: u32,
}

/// `due` is notified of each update, and of each new connection, since updates are not sent again.
pub async fn listen(broadcast: &Broadcast, due: &Notify) -> Result<Infallible> {
    let mut retries = Retries::new(true);
    loop {
        let Err(error) = connection(broadcast, due).await;
        retries
            .after(interrupted(format!(
                "the broadcast at {} is away, or has another `version`: {error}",
                broadcast.url
            )))
            .await?;
    }
}

async fn connection(
    Broadcast { url, is_version_2, room, .. }: &Broadcast,
    due: &Notify,
) -> Result<Infallible> {
    let base =
        url.as_str().trim_end_matches('/').trim_end_matches("/socket.io").replacen("http", "ws", 1);
    let url =
        format!("{base}/socket.io/?EIO={}&transport=websocket", if *is_version_2 { 3 } else { 4 });
    let connecting = timeout(CONNECT_TIMEOUT, tokio_tungstenite::connect_async(url))
        .await
        .context("no answer")?;
    let (mut socket, _) = connecting?;
    let (mut interval, mut patience) = (CONNECT_TIMEOUT, CONNECT_TIMEOUT);
    let (mut heard, mut pinged, mut has_joined) = (Instant::now(), Instant::now(), false);
    loop {
        let message = tokio::select! {
            message = socket.next() => message.context("it closed the connection")??,
            () = sleep_until(heard + patience) => bail!("it is silent"),
            // In version 4 the server asks.
            () = sleep_until(pinged + interval), if *is_version_2 => {
                pinged = Instant::now();
                socket.send(Message::text("2")).await?;
                continue;
            }
        };
        heard = Instant::now();
        match &message {
            Message::Pong(_) => due.notify_one(),
            Message::Text(packet) if let Some(json) = packet.strip_prefix('0') => {
                let Handshake { ping_interval, ping_timeout } = serde_json::from_str(json)?;
                interval = Duration::from_millis(ping_interval.into());
                patience = interval + Duration::from_millis(ping_timeout.into());
                if !is_version_2 {
                    socket.send(Message::text("40")).await?;
                }
            }
            Message::Text(packet) if *packet == "2" => socket.send(Message::text("3")).await?,
            Message::Text(packet)
                if packet.starts_with("40") && !std::mem::replace(&mut has_joined, true) =>
            {
                socket
                    .send(Message::text(format!("42{}", serde_json::json!(["join", room]))))
                    .await?;
                // A join has no answer. After this one's, the server has read it.
                socket.send(Message::Ping(Default::default())).await?;
            }
            Message::Text(packet) if packet.starts_with("42") && packet.contains("[\"update\"") => {
                due.notify_one()
            }
            Message::Text(packet)
                if ["1", "41", "44"].iter().any(|prefix| packet.starts_with(prefix)) =>
            {
                bail!("it sent us away: {packet:.200}")
            }
            _ => {}
        }
    }
}
