//! A link on loopback that can be cut.

use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Default)]
struct State {
    cuts: u64,
    loses_replies: bool,
    is_closed: bool,
}

pub struct Proxy {
    pub port: u16,
    state: watch::Sender<State>,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server_port: u16) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, (state, seen)) =
            (listener.local_addr().unwrap().port(), watch::channel(State::default()));
        let accepting = tokio::spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                links.spawn(carry(client, server_port, seen.clone()));
                while links.try_join_next().is_some() {}
            }
        });
        Proxy { port, state, _accepting: AbortOnDropHandle::new(accepting) }
    }

    /// For the last moments requests still arrive, but their senders never learn of it.
    pub async fn cut_after_losing_replies(&self, period: Duration) {
        self.lose_replies();
        tokio::time::sleep(period).await;
        self.cut(false);
    }

    /// Until the next cut.
    pub fn lose_replies(&self) {
        self.state.send_modify(|state| state.loses_replies = true);
    }

    pub fn cut(&self, stays_closed: bool) {
        self.state.send_modify(|state| {
            *state = State { cuts: state.cuts + 1, loses_replies: false, is_closed: stays_closed }
        });
    }

    pub fn reopen(&self) {
        self.state.send_modify(|state| state.is_closed = false);
    }
}

async fn carry(
    mut client: TcpStream,
    server_port: u16,
    state: watch::Receiver<State>,
) -> std::io::Result<()> {
    let (cuts, mut changes) = (state.borrow().cuts, state.clone());
    if state.borrow().is_closed {
        return Ok(());
    }
    let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let replies = async {
        let (mut buffer, mut has_gap) = (vec![0; 64 << 10], false);
        while let length @ 1.. = from_server.read(&mut buffer).await? {
            has_gap |= state.borrow().loses_replies;
            if !has_gap {
                to_client.write_all(&buffer[..length]).await?;
            }
        }
        Ok(())
    };
    tokio::select! {
        outcome = tokio::io::copy(&mut from_client, &mut to_server) => outcome.map(drop),
        outcome = replies => outcome,
        _ = changes.wait_for(|state| state.cuts != cuts) => Ok(()),
    }
}
