//! A connection's writes, from their arrival to their answers, in order.

use crate::access::Identity;
use crate::limits::Limits;
use crate::protocol::{Accepted, Code, Response, Write, Xid};
use crate::server::Shared;
use crate::server::close::CloseReason;
use crate::write::Answer;
use futures::channel::mpsc;
use futures::stream::Peekable;
use futures::{SinkExt, StreamExt};
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Semaphore, SemaphorePermit};

/// If a commit has not come back through the stream by then, the client sends the write again.
const ECHO_TIMEOUT: Duration = Duration::from_secs(30);
/// A client sends its unanswered writes together, so those behind one arrive within this time.
const BURST_TIME: Duration = Duration::from_secs(1);

/// What a connection's writes may still take.
pub struct Budget {
    unanswered: Semaphore,
    /// While these are used up the socket is not read, which holds the client back.
    unapplied_bytes: Semaphore,
}

pub struct Queued<'a> {
    identity: Arc<Identity>,
    write: Write,
    place: SemaphorePermit<'a>,
    _bytes: SemaphorePermit<'a>,
}

pub struct Applied<'a> {
    answer: Answer,
    _place: SemaphorePermit<'a>,
}

/// Boxed, so that idle connections have no room set aside for one.
pub type Next<T> = Box<Result<T, CloseReason>>;

impl Budget {
    pub fn new(limits: &Limits) -> Budget {
        Budget {
            unanswered: Semaphore::new(limits.max_writes_in_flight),
            unapplied_bytes: Semaphore::new(limits.readable_bytes()),
        }
    }

    pub async fn admit(
        &self,
        limits: &Limits,
        identity: Arc<Identity>,
        write: Write,
    ) -> Result<Queued<'_>, CloseReason> {
        let place = self.unanswered.try_acquire().map_err(|_| {
            Code::Unavailable.because(format!(
                "a connection has at most {} writes in flight; connect again, and send those \
                 that have no answer",
                limits.max_writes_in_flight
            ))
        })?;
        let bytes = self.unapplied_bytes.acquire_many(write.changes.get().len() as u32).await;
        Ok(Queued { identity, write, place, _bytes: bytes.map_err(|_| CloseReason::Gone)? })
    }
}

/// Stops at a write without an outcome, since later ones may build on it.
pub async fn apply_in_order<'a>(
    shared: &Shared,
    writes: mpsc::UnboundedReceiver<Next<Queued<'a>>>,
    mut answers: mpsc::Sender<Next<Applied<'a>>>,
) {
    let mut writes = writes.peekable();
    while let Some(queued) = writes.next().await {
        let apply = async { apply(shared, (*queued)?, &mut writes).await };
        // Boxed, so that connections which never write do not carry its state.
        let applied = Box::pin(apply).await;
        let has_outcome = applied.as_ref().is_ok_and(|applied| applied.answer.is_outcome());
        let _ = answers.feed(Box::new(applied)).await;
        if !has_outcome {
            return;
        }
    }
}

async fn apply<'a>(
    shared: &Shared,
    Queued { identity, write, place, _bytes }: Queued<'a>,
    later: &mut Peekable<mpsc::UnboundedReceiver<Next<Queued<'a>>>>,
) -> Result<Applied<'a>, CloseReason> {
    let source = shared.source().await?;
    let submit = |holds_up_others| {
        let answer = shared.writer.submit(&source.fanout, &identity, &write, holds_up_others);
        shared.unless_outage(async { Ok(answer.await?) })
    };
    let mut answer = submit(false).await?;
    if let Answer::Postponed { is_overdue: true, .. } = answer {
        // Or the next write may find no room.
        drop(_bytes);
        if let Ok(Some(_)) = tokio::time::timeout(BURST_TIME, Pin::new(later).peek()).await {
            answer = submit(true).await?;
        }
    }
    Ok(Applied { answer, _place: place })
}

pub async fn answer(shared: &Shared, applied: Next<Applied<'_>>) -> Result<Response, CloseReason> {
    let Applied { answer, _place } = (*applied)?;
    let (id, xid, keys, commit) = match answer {
        Answer::Final(response) => return Ok(response),
        Answer::Postponed { refusal, .. } => return Err(refusal.into()),
        Answer::Empty(id) => {
            let lsn = shared.source().await?.fanout.head().lsn();
            return Ok(Response::TxnAccepted(Accepted { lsn, id, xid: Xid(0), keys: Vec::new() }));
        }
        Answer::Committed { id, xid, keys, commit } => (id, xid, keys, commit),
    };
    let mut following = shared.following.clone();
    let lsn = tokio::select! {
        biased;
        lsn = tokio::time::timeout(ECHO_TIMEOUT, commit.lsn()) => lsn.ok().flatten(),
        _ = following.wait_for(Option::is_none) => None,
    };
    let lsn = lsn.ok_or_else(crate::server::close::not_following)?;
    Ok(Response::TxnAccepted(Accepted { lsn, id, xid, keys }))
}
