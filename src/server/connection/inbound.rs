//! Reads a connection's frames, keeps track of who is speaking, and passes requests on.

use super::channels::Memberships;
use super::state::Command;
use super::write_queue::{Budget, Next, Queued};
use crate::access::Identity;
use crate::offload::{JSON_BYTES_PER_BYTE, SMALL_BYTES, offload};
use crate::protocol::{Code, Request, Response};
use crate::server::Shared;
use crate::server::close::CloseReason;
use crate::server::transport::wire::Incoming;
use crate::turns::User;
use futures::SinkExt;
use futures::channel::mpsc;
use pgwake_serving::tokens;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, watch};

const RATE_PERIOD: Duration = Duration::from_secs(60);
const LARGE_SUBSCRIBE_BYTES: usize = 256 << 10;

pub struct Inbound<'a> {
    pub shared: &'a Arc<Shared>,
    /// The latest that was verified. The driver takes it up only in its turn.
    pub identity: watch::Sender<Option<Arc<Identity>>>,
    pub commands: mpsc::Sender<Command>,
    pub writes: mpsc::UnboundedSender<Next<Queued<'a>>>,
    pub room: &'a Budget,
    /// From the first request about a channel on.
    pub memberships: Option<Box<Memberships>>,
}

/// Counts the requests that can make Postgres work without a write.
struct Rate {
    since: Instant,
    count: usize,
}

impl Rate {
    fn count(&mut self, most: usize) -> Result<(), CloseReason> {
        if self.since.elapsed() >= RATE_PERIOD {
            *self = Rate { since: Instant::now(), count: 0 };
        }
        self.count += 1;
        if self.count <= most {
            return Ok(());
        }
        let message =
            format!("a connection may send {most} SUBSCRIBE, JOIN and AUTH messages a minute");
        let wait = RATE_PERIOD.saturating_sub(self.since.elapsed());
        Err(CloseReason::Throttled(Code::Unavailable.because(message), wait))
    }
}

impl Inbound<'_> {
    pub async fn run(mut self, incoming: &mut Incoming) -> Result<Infallible, CloseReason> {
        let (opened, allowed) = (Instant::now(), self.shared.limits.auth_timeout);
        let (mut rate, mut place) = (Rate { since: opened, count: 0 }, None);
        loop {
            let expiry = self.identity.borrow().as_ref().map(|identity| identity.time_left());
            let lifetime = match expiry {
                Some(left) => left.unwrap_or(Duration::MAX),
                None => allowed.saturating_sub(opened.elapsed()),
            };
            let lapsed = || match expiry {
                Some(_) => tokens::expired(),
                None => Code::Unauthorized.because(format!(
                    "this server needs a token; send AUTH within {}",
                    humantime::format_duration(allowed)
                )),
            };
            // Expiry comes first, so that a flood of frames cannot outrun it.
            let handled = match lifetime.is_zero() {
                true => None,
                false => tokio::time::timeout(
                    lifetime,
                    self.handle_frame(incoming, &mut rate, &mut place),
                )
                .await
                .ok(),
            };
            handled.ok_or_else(lapsed)??;
        }
    }

    fn user(&self) -> User {
        self.identity.borrow().as_ref().map_or(User::NOBODY, |identity| identity.user())
    }

    async fn parse(&self, frame: &str) -> Result<Request, CloseReason> {
        let (limits, bytes) = (&self.shared.limits, frame.len() / JSON_BYTES_PER_BYTE);
        let parse = || Request::parse(frame, limits.max_subsets);
        let request = if bytes < SMALL_BYTES {
            parse()
        } else {
            Box::pin(offload(self.user(), bytes, parse)).await
        };
        match request? {
            request if frame.len() <= limits.max_message_bytes => Ok(request),
            Request::Txn(mut write) => {
                write.refusal = Some(limits.oversized_message());
                Ok(Request::Txn(write))
            }
            _ => Err(limits.oversized_message().into()),
        }
    }

    async fn handle_frame(
        &mut self,
        incoming: &mut Incoming,
        rate: &mut Rate,
        place: &mut Option<Arc<Mutex<()>>>,
    ) -> Result<(), CloseReason> {
        let limits = &self.shared.limits;
        let (frame, turn) = self.shared.intake.next(incoming, limits, self.user()).await?;
        let (request, bytes) = (self.parse(&frame).await?, frame.len());
        drop((frame, turn));
        if matches!(request, Request::Auth(_) | Request::Subscribe(_) | Request::Join(_)) {
            rate.count(limits.max_subscribe_rate)?;
        }
        let identity = self.identity.borrow().clone();
        let command = match (request, identity) {
            (Request::Ping {}, _) => Command::Reply(Box::new(Response::Pong {})),
            (Request::Unknown(request), _) => {
                Command::Reply(Box::new(Response::Unsupported { request }))
            }
            (Request::Auth(auth), _) => {
                // Boxed, so that a connection carries the state of this wait only while it waits.
                let identity = Box::pin(self.shared.gate.verify(&auth.token)).await?;
                self.identity.send_replace(Some(identity.clone()));
                Command::Authenticated(identity)
            }
            (_, None) => {
                return Err(Code::Unauthorized
                    .because("this server needs a token; give the client one, which it sends first as AUTH")
                    .into());
            }
            (Request::Subscribe(request), _) if bytes < LARGE_SUBSCRIBE_BYTES => {
                Command::Subscribe(Box::new(request), None)
            }
            (Request::Subscribe(request), _) => {
                let (request, place) = (Box::new(request), place.get_or_insert_default().clone());
                Command::Subscribe(request, Some(Box::pin(place.lock_owned()).await))
            }
            (Request::Txn(write), Some(identity)) => {
                let queued = Box::pin(self.room.admit(limits, identity, write)).await;
                let is_refused = queued.is_err();
                // If the writer has stopped, the driver is about to say why.
                let _ = self.writes.unbounded_send(Box::new(queued));
                if is_refused {
                    // The driver says so once the earlier writes are answered.
                    return std::future::pending().await;
                }
                return Ok(());
            }
            (
                request @ (Request::Join(_)
                | Request::Presence(_)
                | Request::Broadcast(_)
                | Request::Leave(_)),
                _,
            ) => return Box::pin(self.handle_channel_request(request, bytes)).await,
        };
        self.commands.feed(command).await.map_err(|_| CloseReason::Gone)
    }

    async fn handle_channel_request(
        &mut self,
        request: Request,
        bytes: usize,
    ) -> Result<(), CloseReason> {
        let is_first = self.memberships.is_none();
        let memberships = self.memberships.get_or_insert_with(|| Memberships::new().into());
        if is_first {
            let command = Command::Deliver(memberships.mailbox.clone());
            self.commands.feed(command).await.map_err(|_| CloseReason::Gone)?;
        }
        memberships.pay_for(bytes).await;
        Ok(memberships.obey(self.shared, &self.identity, request)?)
    }
}
