//! What a connection does next. No I/O and no clock: events come in as calls, frames go to an outbox,
//! and whatever takes a wait is returned as an [`Action`] for the driver.

mod jobs;
mod subscriber;
#[cfg(test)]
mod tests;

pub use jobs::TICK;
pub use subscriber::{Admitted, Subscriber};

use crate::access::Identity;
use crate::channel::Mailbox;
use crate::log::{Commit, Offset};
use crate::protocol::{AuthOk, Lsn, ProtocolError, Response, Subscribe};
use crate::query::Freshness;
use crate::server::subset::feed::ParentsRequest;
use crate::server::subset::job::Job;
use crate::server::transport::outbox::Outbox;
use pgwake_serving::tokens;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::OwnedMutexGuard;

pub enum Command {
    Authenticated(Arc<Identity>),
    /// A large one holds the connection's one place for those until it has been obeyed.
    Subscribe(Box<Subscribe>, Option<OwnedMutexGuard<()>>),
    /// It needs nothing but its turn.
    Reply(Box<Response>),
    /// From now on, the frames of channels come from here.
    Deliver(Arc<Mailbox>),
}

/// Each of the first few is answered by a call of the [`Subscriber`] or its feed.
pub enum Action {
    /// `accept`
    Read(Range<Offset>),
    /// `accept_parents`
    FindParents(Box<ParentsRequest>),
    /// `stepped`
    Step(Box<Commit>),
    /// `revalidated`
    Revalidate,
    /// `admit`
    Subscribe(Box<Subscribe>, Option<OwnedMutexGuard<()>>),
    /// `report` and `takes_frames`, as the job goes on.
    Start(Box<Job>),
    /// The driver is to send what comes into it.
    Deliver(Arc<Mailbox>),
    /// There is more to do once the outbox has been sent.
    Continue,
    /// Likewise, after other tasks have had a turn.
    Yield,
    /// The feed has caught up with the log.
    Park { wants_every_head: bool },
    /// Nothing can be done until the next event, whatever comes in the log.
    Hold,
}

pub struct Connection {
    pub identity: Option<Arc<Identity>>,
    pub subscriber: Option<Box<Subscriber>>,
    /// Each of these waits for the feed, and holds back the next of its kind.
    command: Option<Command>,
    answer: Option<Box<Response>>,
    /// Where Postgres was when the `AUTH` came. A new identity must not apply to what was there before.
    command_lsn: Lsn,
    owes_heartbeat: bool,
}

impl Connection {
    pub fn new(identity: Option<Arc<Identity>>) -> Connection {
        let (command, answer) = (None, None);
        Connection {
            identity,
            subscriber: None,
            command,
            answer,
            command_lsn: Lsn(0),
            owes_heartbeat: false,
        }
    }

    /// Whether it has room for a command, and for an answer.
    pub fn takes(&self) -> (bool, bool) {
        (self.command.is_none(), self.answer.is_none())
    }

    /// An `AUTH` waits until the feed has reached `present`.
    pub fn on_command(&mut self, command: Command, present: Lsn) {
        (self.command, self.command_lsn) = (Some(command), present);
    }

    pub fn on_answer(&mut self, answer: Box<Response>, now: Instant) {
        if let (Response::TxnAccepted(accepted), Some(subscriber)) =
            (&*answer, &mut self.subscriber)
        {
            subscriber.want(Freshness { lsn: accepted.lsn, moment: Some(now) }, true);
        }
        self.answer = Some(answer);
    }

    pub fn on_heartbeat(&mut self) {
        self.owes_heartbeat = self.subscriber.is_some();
    }

    pub fn awaits_a_position(&self) -> bool {
        self.answer.is_some() || matches!(self.command, Some(Command::Authenticated(_)))
    }

    pub fn is_between_transactions(&self) -> bool {
        self.subscriber.as_deref().is_none_or(Subscriber::is_between_transactions)
    }

    /// A client can keep an `AUTH` waiting, but not so as to go on as the user that it replaces.
    pub fn replace_expired_identity(
        &mut self,
        newest: impl FnOnce() -> Option<Arc<Identity>>,
        out: &mut Outbox,
    ) -> Result<(), ProtocolError> {
        let is_between = self.is_between_transactions();
        let Some(expired) =
            self.identity.as_ref().filter(|identity| is_between && identity.has_expired())
        else {
            return Ok(());
        };
        let is_renewal =
            |newest: &Arc<Identity>| newest.user() == expired.user() && !newest.has_expired();
        self.act_as(newest().filter(is_renewal).ok_or_else(tokens::expired)?, out);
        self.subscriber.iter_mut().for_each(|subscriber| subscriber.pin_changes_only());
        Ok(())
    }

    /// Sends what is due besides the feed's frames. Returns an action if it has taken up a command.
    pub fn respond(&mut self, out: &mut Outbox) -> Option<Action> {
        let subscriber = self.subscriber.as_deref();
        if !self.is_between_transactions() {
            return None;
        }
        if let Some(subscriber) = subscriber.filter(|_| std::mem::take(&mut self.owes_heartbeat))
            && subscriber.may_hear_progress()
        {
            out.push(&Response::Progress { lsn: subscriber.position() });
        }
        let is_due = |answer: &mut Box<Response>| match (&**answer, subscriber) {
            (Response::TxnAccepted(accepted), Some(subscriber)) => {
                subscriber.has_shown(accepted.lsn)
            }
            _ => true,
        };
        if let Some(answer) = self.answer.take_if(is_due) {
            out.push(&answer);
        }

        let can_obey = |command: &mut Command| match (command, subscriber) {
            (Command::Reply(_) | Command::Deliver(_), _) | (_, None) => true,
            (Command::Subscribe(..), Some(subscriber)) => {
                subscriber.is_settled() && subscriber.has_room_for_a_request()
            }
            (Command::Authenticated(_), Some(subscriber)) => {
                subscriber.is_settled() && subscriber.position() >= self.command_lsn
            }
        };
        match self.command.take_if(can_obey)? {
            Command::Reply(response) => out.push(&response),
            Command::Deliver(mailbox) => return Some(Action::Deliver(mailbox)),
            Command::Authenticated(identity) => {
                let expires_in = identity.time_left().map(|left| left.as_millis() as u64);
                out.push(&Response::AuthOk(AuthOk { role: identity.role.clone(), expires_in }));
                self.act_as(identity, out);
            }
            Command::Subscribe(request, place) => return Some(Action::Subscribe(request, place)),
        }
        Some(Action::Continue)
    }

    fn act_as(&mut self, identity: Arc<Identity>, out: &mut Outbox) {
        if let Some((subscriber, earlier)) = self.subscriber.as_mut().zip(self.identity.as_ref()) {
            subscriber.set_identity(earlier, &identity, out);
        }
        self.identity = Some(identity);
    }
}
