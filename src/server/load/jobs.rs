//! A connection's jobs, each in a task of its own.

use super::pipe::{Item, Pipe};
use super::{LoadContext, amender, loader, queried, screen_loader};
use crate::notify::Notify;
use crate::server::close::CloseReason;
use crate::server::subset::job::{Job, Report, Ticket, Work};
use crate::server::transport::outbox::Outbox;
use crate::server::transport::socket::Socket;
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::stream::SelectAll;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::task::JoinSet;

/// Dropping it stops them.
#[derive(Default)]
pub struct RunningJobs {
    pipes: SelectAll<UnboundedReceiver<Item>>,
    tasks: JoinSet<()>,
}

impl RunningJobs {
    pub fn start(
        &mut self,
        context: LoadContext<'_>,
        Job { id, identity, work }: Job,
        socket: &Socket,
        (failures, notify): (UnboundedSender<CloseReason>, Arc<Notify>),
    ) {
        let (shared, queries) = (context.shared.clone(), context.queries.clone());
        let (items, receiver) = mpsc::unbounded();
        let out = Outbox::compressing_if(socket.may_compress, shared.metrics.clone());
        let mut pipe = Pipe::new(out, items, socket.open_spool());
        self.pipes.push(receiver);
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn(async move {
            let context = LoadContext { shared: &shared, queries: &queries, identity: &identity };

            let tickets = work.tickets();
            let run = async {
                match work {
                    Work::Load(tasks, quota) => loader::load(context, tasks, &quota, &mut pipe).await,
                    Work::Amend(tasks, horizon) => amender::amend(context, tasks, horizon, &mut pipe).await,
                    Work::Screens(tasks, horizon, room) => screen_loader::load(context, tasks, horizon, room, &mut pipe).await,
                    Work::Queried(task, wanted, room) => queried::load(context, task, (wanted, room), &notify, &mut pipe).await,
                }
            };
            let run = std::panic::AssertUnwindSafe(shared.unless_outage(run));
            let outcome = tokio::select! {
                biased;
                outcome = futures::FutureExt::catch_unwind(run) => outcome.unwrap_or(Err(CloseReason::Gone)),
                _ = futures::future::join_all(tickets.iter().map(Ticket::voided)) => Ok(()),
            };
            match outcome {
                Ok(()) => pipe.report(Report::Ended(id)),
                Err(reason) => drop(failures.unbounded_send(reason)),
            }
        });
    }

    pub fn is_empty(&self) -> bool {
        self.pipes.is_empty()
    }

    /// The jobs take turns.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Item> {
        match self.pipes.poll_next_unpin(context) {
            Poll::Ready(Some(item)) => Poll::Ready(item),
            _ => Poll::Pending,
        }
    }
}
