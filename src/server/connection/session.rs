//! Decides what a connection is sent next: the feed's frames, answers and signs of life.

use super::inbound::Command;
use super::subscriber::Subscriber;
use crate::access::Identity;
use crate::bell::only_when_woken;
use crate::protocol::{Lsn, Refusal, Response};
use crate::server::Shared;
use crate::server::close::CloseReason;
use crate::server::transport::socket::Socket;
use futures::channel::mpsc;
use futures::{Stream, StreamExt};
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior};

/// The protocol promises a `PROGRESS` every 15 s.
const HEARTBEAT: Duration = Duration::from_secs(10);

enum Event {
    Command(Command),
    Answer(Box<Response>),
    Heartbeat,
    Dismissal,
}

pub struct Session<'a> {
    shared: &'a Shared,
    socket: &'a mut Socket,
    identity: Option<Arc<Identity>>,
    /// Its `AUTH` may still be waiting behind other commands.
    newest_identity: watch::Receiver<Option<Arc<Identity>>>,
    subscriber: Option<Box<Subscriber>>,
    /// Each of these waits for the feed, and holds back the next of its kind.
    command: Option<Command>,
    answer: Option<Box<Response>>,
    /// Where Postgres was when the `AUTH` came. A new identity must not apply to what was there before.
    command_lsn: Lsn,
    owes_heartbeat: bool,
}

impl<'a> Session<'a> {
    pub fn new(
        shared: &'a Shared,
        socket: &'a mut Socket,
        newest_identity: watch::Receiver<Option<Arc<Identity>>>,
    ) -> Session<'a> {
        let identity = shared.gate.anonymous();
        Session {
            shared,
            socket,
            identity,
            newest_identity,
            subscriber: None,
            command: None,
            answer: None,
            command_lsn: Lsn(0),
            owes_heartbeat: false,
        }
    }

    /// `answers` ends when the server stops taking writes.
    pub async fn run(
        &mut self,
        mut commands: mpsc::Receiver<Command>,
        mut answers: impl Stream<Item = Result<Response, CloseReason>> + Unpin,
    ) -> Result<Infallible, CloseReason> {
        let mut heartbeat = tokio::time::interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut following = self.shared.following.clone();
        following.mark_unchanged();
        loop {
            let takes @ (takes_command, takes_answer) = self.takes();
            let event = pin!(async {
                Ok(tokio::select! {
                    biased;
                    Some(command) = commands.next(), if takes_command => Event::Command(command),
                    answer = answers.next(), if takes_answer => match answer {
                        Some(answer) => Event::Answer(Box::new(answer?)),
                        None => Event::Dismissal,
                    },
                    _ = heartbeat.tick() => Event::Heartbeat,
                    Ok(()) = following.changed() => Event::Heartbeat,
                })
            });
            match self.work_until(only_when_woken(event), takes).await? {
                Some(Event::Command(command)) => {
                    if let (Command::Authenticated(_), Some(subscriber)) =
                        (&command, &self.subscriber)
                    {
                        self.command_lsn = Box::pin(subscriber.present(self.shared)).await?;
                    }
                    self.command = Some(command);
                }
                Some(Event::Answer(answer)) => self.answer = Some(answer),
                Some(Event::Heartbeat) => self.owes_heartbeat |= self.subscriber.is_some(),
                Some(Event::Dismissal) => return Box::pin(self.dismiss()).await,
                None => {}
            }
        }
    }

    /// With its latest position, since the log of the instance that it goes to may be very young.
    async fn dismiss(&mut self) -> Result<Infallible, CloseReason> {
        self.owes_heartbeat = self.shared.following.borrow().is_some();
        self.work().await?;
        self.socket.flush().await?;
        Err(CloseReason::SentAway)
    }

    /// Whether it has room for a command, and for an answer.
    fn takes(&self) -> (bool, bool) {
        (self.command.is_none(), self.answer.is_none())
    }

    /// Returns `None` once it has room for something that `event` does not wait for.
    async fn work_until(
        &mut self,
        mut event: impl Future<Output = Result<Event, CloseReason>> + Unpin,
        took: (bool, bool),
    ) -> Result<Option<Event>, CloseReason> {
        loop {
            let is_idle = self.work().await?;
            match &self.subscriber {
                Some(subscriber) => subscriber.flush(self.socket).await?,
                None => self.socket.flush().await?,
            }
            if self.takes() != took {
                return Ok(None);
            }
            let awaits_position =
                self.answer.is_some() || matches!(self.command, Some(Command::Authenticated(_)));
            let is_parked =
                is_idle && self.subscriber.as_mut().is_none_or(|it| it.park(awaits_position));
            let more_work = async {
                match &self.subscriber {
                    _ if !is_parked => tokio::task::coop::consume_budget().await,
                    Some(subscriber) => subscriber.woken().await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                event = &mut event => return event.map(Some),
                () = more_work => {}
            }
        }
    }

    /// Returns whether nothing more can be done until something happens.
    async fn work(&mut self) -> Result<bool, CloseReason> {
        self.replace_expired_identity()?;
        let mut is_idle = true;
        if let (Some(subscriber), Some(identity)) = (&mut self.subscriber, &self.identity) {
            subscriber.unpark()?;
            is_idle = subscriber.advance(self.shared, identity, self.socket).await?;
        }
        let subscriber = self.subscriber.as_deref();
        if !subscriber.is_none_or(Subscriber::is_between_transactions) {
            return Ok(is_idle);
        }
        if let Some(subscriber) = subscriber.filter(|_| std::mem::take(&mut self.owes_heartbeat)) {
            // Otherwise the client would take rows that are growing old for current ones.
            Box::pin(self.shared.source()).await?;
            if subscriber.may_hear_progress() {
                self.socket.out.push(&Response::Progress { lsn: subscriber.position() });
            }
        }

        let is_settled = subscriber.is_none_or(Subscriber::is_settled);
        let position = subscriber.map_or(Lsn(u64::MAX), Subscriber::position);
        let can_obey = |command: &mut Command| match command {
            Command::Reply(_) => true,
            Command::Subscribe(..) => {
                is_settled && subscriber.is_none_or(Subscriber::has_room_for_a_request)
            }
            Command::Authenticated(_) => is_settled && position >= self.command_lsn,
        };
        if let Some(command) = self.command.take_if(can_obey) {
            // Boxed, so that idle connections do not carry its state.
            Box::pin(self.obey(command)).await?;
            return Ok(false);
        }
        // A write's `TXN` comes before its answer.
        let is_due = |answer: &Response| match answer {
            Response::TxnAccepted(accepted) => accepted.lsn <= position,
            _ => true,
        };
        if let Some(answer) = self.answer.take_if(|answer| is_settled && is_due(answer)) {
            self.socket.out.push(&answer);
        }
        Ok(is_idle)
    }

    /// A client can keep an `AUTH` waiting, but not so as to go on as the user that it replaces.
    fn replace_expired_identity(&mut self) -> Result<(), Refusal> {
        let is_between = self.subscriber.as_deref().is_none_or(Subscriber::is_between_transactions);
        let Some(expired) = self.identity.as_ref().filter(|it| is_between && it.has_expired())
        else {
            return Ok(());
        };
        let is_renewal = |it: &Arc<Identity>| {
            (&it.role, &it.subject) == (&expired.role, &expired.subject) && !it.has_expired()
        };
        let renewed = self.newest_identity.borrow().clone().filter(is_renewal);
        self.act_as(renewed.ok_or_else(Identity::expiry)?);
        self.subscriber.iter_mut().for_each(|subscriber| subscriber.pin_changes_only());
        Ok(())
    }

    fn act_as(&mut self, identity: Arc<Identity>) {
        self.subscriber.iter_mut().for_each(|subscriber| subscriber.set_identity(&identity));
        self.identity = Some(identity);
    }

    async fn obey(&mut self, command: Command) -> Result<(), CloseReason> {
        match command {
            Command::Reply(response) => self.socket.out.push(&response),
            Command::Authenticated(identity) => {
                self.socket.out.push(&Response::AuthOk { role: identity.role.clone() });
                self.act_as(identity);
            }
            Command::Subscribe(request, _place) => {
                let identity = self.identity.as_ref().ok_or(CloseReason::Gone)?;
                let source = self.shared.source().await?;
                let subscriber = self.subscriber.get_or_insert_with(|| {
                    Box::new(Subscriber::new(self.shared, source, identity))
                });
                subscriber.subscribe(self.shared, identity, *request, &mut self.socket.out).await?;
            }
        }
        Ok(())
    }
}
