//! Brings subsets from a cut to a later position, with just the rows that they gain and lose.

use super::LoadContext;
use super::pipe::Pipe;
use crate::filter::Filter;
use crate::log::Cut;
use crate::protocol::ResetReason;
use crate::query::{Asker, QueryError};
use crate::server::close::{CloseReason, log_ended, refusal_for};
use crate::server::subset::filter_state::SetBudget;
use crate::server::subset::job::{Horizon, Outcome, Reached, Task};
use crate::server::subset::kind;
use crate::server::transport::frames::{Shape, SnapshotFrames};
use std::collections::HashSet;

pub async fn amend(
    context: LoadContext<'_>,
    tasks: Vec<(Task, Filter, Cut)>,
    horizon: Option<Horizon>,
    pipe: &mut Pipe,
) -> Result<(), CloseReason> {
    let source = &context.queries.source;
    let horizon = match horizon {
        Some(horizon) => horizon,
        None => context.queries.fresh_catalog().await?.as_ref().into(),
    };
    let head = source.fanout.reach(horizon.lsn).await.ok_or_else(log_ended)?;
    // A client can have come from an instance that is further on.
    let end = tasks.iter().map(|(_, _, from)| from.end()).fold(horizon.lsn, Ord::max);
    let horizon = horizon.max(Horizon::at(end));
    let offset = source.log.seek(end.min(head.lsn())).await?;
    let reached = Reached { cut: Cut::at(end), offset, horizon };

    let mut budget = SetBudget::default();
    for (task, filter, from) in tasks.into_iter().filter(|(task, ..)| task.ticket.take()) {
        let amending = amend_one(context, &task, &filter, [&from, &reached.cut], pipe);
        let amended = tokio::select! {
            biased;
            amended = amending => amended?,
            () = task.ticket.voided() => continue,
        };
        let outcome = match amended {
            Ok(filter) => match budget.take(&filter) {
                Ok(()) => Outcome::Amended(filter, reached.clone()),
                Err(refusal) => Outcome::Refused(refusal),
            },
            Err(QueryError::Locked) => Outcome::Locked,
            Err(error) => {
                refusal_for(error).map(|_| Outcome::NeedsLoad(reason_to_reload(context, &task)))?
            }
        };
        pipe.done(&task.ticket, outcome);
    }
    Ok(())
}

fn reason_to_reload(context: LoadContext<'_>, Task { view, selection, .. }: &Task) -> ResetReason {
    let today =
        view.under(&context.shared.watcher.latest().catalog, selection, &context.identity.role);
    today
        .ok()
        .and_then(|today| view.fingerprint.difference(today.fingerprint))
        .unwrap_or(ResetReason::Access)
}

/// Returns the filter at the second cut.
async fn amend_one(
    context: LoadContext<'_>,
    Task { ticket, id, selection, view }: &Task,
    before: &Filter,
    cuts: [&Cut; 2],
    pipe: &mut Pipe,
) -> Result<Result<Filter, QueryError>, CloseReason> {
    let (queries, asker) = (context.queries, Asker::patient(context.identity));
    if !view.holds_under(
        &context.shared.watcher.latest().catalog,
        selection,
        &context.identity.role,
    ) {
        return Ok(Err(QueryError::Altered));
    }
    let holds_rows = kind::of(selection).holds_rows();
    let transition = match queries.transition(&asker, before, cuts, holds_rows).await {
        Ok(transition) if holds_rows => transition,
        outcome => return Ok(outcome.map(|transition| transition.after)),
    };
    let mut amendment = match queries.amendment(&asker, view, &transition, cuts).await {
        Ok(amendment) => amendment,
        Err(error) => return Ok(Err(error)),
    };
    let (shape, mut frames) = (Shape::new(id, view), SnapshotFrames::new(id.clone()));
    // Whatever an earlier task has left unsent.
    pipe.out.take();
    loop {
        let batch = match amendment.next().await {
            Ok(Some(batch)) => batch,
            Ok(None) => break,
            Err(error) => return Ok(Err(error)),
        };
        let (gained, mut lost): (Vec<_>, Vec<_>) =
            batch.iter().partition(|change| change.is_gained);
        if !lost.is_empty() {
            let replaced: HashSet<_> =
                gained.iter().map(|change| shape.key(change.row.row())).collect();
            lost.retain(|change| !replaced.contains(&shape.key(change.row.row())));
        }
        for change in lost.into_iter().chain(gained) {
            frames.put_or_remove(&shape, change.row.row(), change.is_gained, &mut pipe.out);
            pipe.pass_on_if_full(ticket).await?;
        }
    }
    frames.flush(&mut pipe.out);
    pipe.pass_on(ticket).await?;
    Ok(Ok(transition.after.clone()))
}
