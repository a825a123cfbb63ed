//! One client's WebSocket: its token, and the loops that read requests, run writes and send rows.

use super::feed::Feed;
use super::load::Loads;
use super::socket::{Sender, WebSocket};
use super::subscriptions::{Job, MAX_SUBSETS, Subscriptions};
use super::write::{Author, Writers};
use anyhow::{Result, bail};
use futures::{SinkExt, Stream, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use pgwake_protocol::{
    AuthOk, Code, DEFAULT_MESSAGE_BYTES, Left, ProtocolError, Request, Response, Write,
};
use pgwake_serving::connection_limit::ConnectionLimit;
use pgwake_serving::http::close_code;
use pgwake_serving::tokens::{self, Token, Verifier};
use std::rc::Rc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Semaphore, SemaphorePermit, mpsc, watch};
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

pub const AUTH_TIMEOUT: Duration = Duration::from_secs(10);
/// What anyone may make the server hold.
const MAX_BYTES_BEFORE_AUTH: u64 = 64 << 10;
/// With more, the socket is not read. A write counts as at least 1,000 bytes.
const MAX_WAITING_WRITE_BYTES: usize = 2 * DEFAULT_MESSAGE_BYTES;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// Tokens have no roles here, but `AUTH_OK` names one.
const ROLE: &str = "replica";

/// What all sessions share.
pub struct Server {
    pub verifier: Verifier,
    pub connections: ConnectionLimit,
    /// `None` while MySQL is away.
    pub feed: watch::Sender<Option<Rc<Feed>>>,
    pub loads: Loads,
    pub writers: Writers,
}

struct Session<'a> {
    server: &'a Server,
    socket: &'a Sender,
    token: watch::Sender<Token>,
    room_for_writes: Semaphore,
}

type Waiting<'a> = (Write, Author, SemaphorePermit<'a>);

impl Server {
    pub async fn serve(&self, upgraded: Upgraded) {
        let (input, output) = tokio::io::split(TokioIo::new(upgraded));
        let most = Some(DEFAULT_MESSAGE_BYTES);
        let config = WebSocketConfig::default()
            .read_buffer_size(16 << 10)
            .max_message_size(most)
            .max_frame_size(most);
        let stream = tokio::io::join(input.take(MAX_BYTES_BEFORE_AUTH), output);
        let mut socket = WebSocket::from_raw_socket(stream, Role::Server, Some(config)).await;
        let token = timeout(AUTH_TIMEOUT, self.sign_in(&mut socket)).await;
        let token = token
            .unwrap_or_else(|_| Err(Code::Unauthorized.because("no AUTH came in time").into()));
        if token.is_ok() {
            socket.get_mut().reader_mut().set_limit(u64::MAX);
        }
        let (sink, mut requests) = socket.split();
        let socket = Sender(sink.into());
        let outcome = async {
            let (token, _place) = (watch::Sender::new(token?), self.connections.take()?);
            let room_for_writes = Semaphore::new(MAX_WAITING_WRITE_BYTES);
            Session { server: self, socket: &socket, token, room_for_writes }
                .run(&mut requests)
                .await
        };
        let report = outcome.await.err().and_then(report);
        let closing = async {
            let mut frame = None;
            if let Some(report) = report {
                frame = Some(CloseFrame { code: close_code(report.code), reason: "".into() });
                socket.send(&Response::error(None, report)).await?;
            }
            let mut socket = requests.reunite(socket.0.into_inner())?;
            socket.send(Message::Close(frame)).await?;
            socket.get_mut().shutdown().await?;
            // To close with bytes unread would reset the connection, and lose the report.
            tokio::io::copy(socket.get_mut(), &mut tokio::io::sink()).await?;
            anyhow::Ok(())
        };
        let _ = timeout(CLOSE_TIMEOUT, closing).await;
    }

    async fn sign_in(&self, socket: &mut WebSocket) -> Result<Token> {
        match next_request(socket).await? {
            (Request::Auth(auth), _) => Ok(self.verifier.verify(&auth.token).await?),
            _ => bail!(Code::Unauthorized.because("this server needs a token; send AUTH first")),
        }
    }
}

/// With its size.
async fn next_request(
    messages: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
) -> Result<(Request, usize)> {
    loop {
        match messages.next().await.unwrap_or(Err(tungstenite::Error::ConnectionClosed))? {
            Message::Text(frame) => return Ok((Request::parse(&frame, MAX_SUBSETS)?, frame.len())),
            Message::Binary(_) => bail!(Code::Invalid.because("a frame must be text")),
            _ => {}
        }
    }
}

/// What the client is told of the error that ends its connection.
fn report(error: anyhow::Error) -> Option<ProtocolError> {
    match error.downcast_ref() {
        Some(tungstenite::Error::Capacity(_)) => {
            return Some(
                Code::TooLarge
                    .because(format!("a message has at most {DEFAULT_MESSAGE_BYTES} bytes")),
            );
        }
        Some(error @ (tungstenite::Error::Utf8(_) | tungstenite::Error::Protocol(_))) => {
            return Some(Code::Invalid.because(error.to_string()));
        }
        Some(_) => return None,
        None => {}
    }
    Some(error.downcast().unwrap_or_else(|error| {
        tracing::warn!("a client is sent away: {error:#}");
        Code::Unavailable
            .because("MySQL cannot be used just now, and the server's log says why; connect again")
    }))
}

impl Session<'_> {
    async fn run(
        &self,
        requests: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
    ) -> Result<()> {
        let away = || {
            Code::Unavailable.because("the server is not following MySQL just now; connect again")
        };
        let mut feeds = self.server.feed.subscribe();
        let feed = feeds.borrow_and_update().clone().ok_or_else(away)?;
        self.confirm().await?;
        let ((jobs, due_jobs), (writes, mut due_writes)) =
            (mpsc::channel(1), mpsc::unbounded_channel::<Waiting<'_>>());
        let writing = async {
            while let Some((write, author, _room)) = due_writes.recv().await {
                let (answer, lsn) = self.server.writers.submit(&feed, &author, &write).await?;
                jobs.send(Job::Answer(answer, lsn)).await?;
            }
            Ok(())
        };
        tokio::select! {
            outcome = self.receive(requests, &jobs, writes) => outcome,
            outcome = writing => outcome,
            outcome = Subscriptions::new(feed.clone(), &self.server.loads, self.socket).run(due_jobs) => outcome,
            () = self.expiry() => bail!(tokens::expired()),
            _ = feeds.changed() => bail!(away()),
        }
    }

    async fn receive<'a>(
        &'a self,
        requests: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
        jobs: &mpsc::Sender<Job>,
        writes: mpsc::UnboundedSender<Waiting<'a>>,
    ) -> Result<()> {
        let author = || Author(self.token.borrow().subject.clone());
        loop {
            match next_request(requests).await? {
                (Request::Auth(auth), _) => {
                    self.token.send_replace(self.server.verifier.verify(&auth.token).await?);
                    self.confirm().await?;
                }
                (Request::Subscribe(request), _) => {
                    jobs.send(Job::Subscribe(request, author().user())).await?
                }
                (Request::Txn(write), bytes) => {
                    let room = self.room_for_writes.acquire_many(bytes.max(1_000) as u32).await?;
                    let _ = writes.send((write, author(), room));
                }
                (Request::Join(join), _) => {
                    let message = "a MySQL master has no channels".into();
                    self.socket
                        .send(&Response::Left(Left {
                            id: join.id,
                            code: Code::Unsupported,
                            message,
                        }))
                        .await?;
                }
                (Request::Ping {}, _) => self.socket.send(&Response::Pong {}).await?,
                (Request::Unknown(request), _) => {
                    self.socket.send(&Response::Unsupported { request }).await?
                }
                (Request::Presence(_) | Request::Broadcast(_) | Request::Leave(_), _) => {}
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn time_left(&self) -> Option<Duration> {
        self.token.borrow().expires.map(tokens::time_until)
    }

    async fn confirm(&self) -> Result<()> {
        let expires_in = self.time_left().map(|time| time.as_millis() as u64);
        self.socket.send(&Response::AuthOk(AuthOk { role: ROLE.into(), expires_in })).await
    }

    async fn expiry(&self) {
        let mut tokens = self.token.subscribe();
        while timeout(self.time_left().unwrap_or(Duration::MAX), tokens.changed()).await.is_ok() {}
    }
}
