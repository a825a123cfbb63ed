//! What the stream waits for: a block's parents, and what one transaction does to subsets' sets.
//!
//! A subset with rows waits only briefly, since it can fall behind and be amended beside the stream.

use super::{LoadContext, screen_step};
use crate::filter::{Filter, Parents};
use crate::log::{Commit, Cut};
use crate::protocol::ProtocolError;
use crate::query::{Asker, MAX_LAG, QueryError};
use crate::server::close::{CloseReason, refusal_for};
use crate::server::subset::feed::ParentsRequest;
use crate::server::subset::filter_state::SetBudget;
use crate::server::subset::job::{Step, Steps};
use crate::server::subset::screens;
use crate::server::subset::subscription::Subscription;
use crate::server::subset::subscriptions::Subscriptions;
use std::time::{Duration, Instant};

/// For a subset that has no other way to go on.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LOCK_RETRY: Duration = Duration::from_millis(200);
/// Further behind, one amendment for all that has happened since is quicker than one for each step.
const MAX_LAG_TO_AMEND: Duration = Duration::from_millis(500);
/// Of the rows that one transaction changes in a connection's screens. More are sent beside the stream.
const MAX_DELTA_BYTES: usize = 4 << 20;

/// With why some are missing, if they are.
pub async fn parents(
    context: LoadContext<'_>,
    ParentsRequest { block, paths, is_committed }: &ParentsRequest,
) -> Result<(Parents, Option<ProtocolError>), CloseReason> {
    let (mut parents, mut failure) = (Parents::default(), None);
    let Some(first) = block.parts.first() else { return Ok((parents, failure)) };
    let askers = Askers::at(context, &first.commit);
    for (path, must_wait) in paths {
        let ask = |asker| context.queries.parents_of_block(asker, block, path);
        match askers.ask(*must_wait || *is_committed, ask).await? {
            Ok(found) => parents.extend(&found),
            Err(refusal) if *is_committed => {
                return Err(crate::protocol::Code::Unavailable.because(refusal.message).into());
            }
            Err(refusal) => failure = Some(refusal),
        }
    }
    Ok((parents, failure))
}

pub async fn steps(
    context: LoadContext<'_>,
    subscriptions: &Subscriptions,
    commit: &Commit,
) -> Result<Steps, CloseReason> {
    let mut budget = SetBudget::default();
    let (askers, mut steps) = (Askers::at(context, commit), Steps::default());
    let mut room = MAX_DELTA_BYTES;
    let is_awaiting =
        |it: &Subscription| it.waiting().is_none() && it.awaited_step() == Some(*commit);
    for group in screens::groups(subscriptions.all()).filter(|group| group.iter().any(is_awaiting))
    {
        let (first, id) = (&group[0], group[0].id.clone());
        let outcome = if first.member.is_some() {
            // One that keeps falling behind has to get to its `READY`.
            let ask = |asker| screen_step::step(context, asker, group, commit, room);
            askers.ask(first.setbacks > 1, ask).await?.map(|(nexts, bytes)| {
                room -= bytes;
                steps.of_screens.insert(id, nexts);
            })
        } else {
            let Some(filter) = first.filter_state.filter() else { continue };
            let ask = |asker| step(context, asker, first, filter, commit);
            let step = askers.ask(!first.kind.holds_rows(), ask).await?;
            let step = step.and_then(|step| budget.take(&step.transition.after).map(|()| step));
            step.map(|step| drop(steps.of_sets.insert(id, step)))
        };
        steps.failures.extend(outcome.err().map(|refusal| (first.id.clone(), refusal)));
    }
    Ok(steps)
}

async fn step(
    context: LoadContext<'_>,
    asker: &Asker,
    subscription: &Subscription,
    before: &Filter,
    commit: &Commit,
) -> Result<Step, QueryError> {
    if asker.lag > MAX_LAG {
        return Err(QueryError::Late);
    }
    let queries = context.queries;
    let (cuts, holds_rows) =
        ([commit.just_before(), commit.lsn].map(Cut::at), subscription.kind.holds_rows());
    let transition = queries.transition(asker, before, cuts.each_ref(), holds_rows).await?;
    let mut memberships = None;
    if holds_rows {
        let found =
            queries.memberships(asker, subscription.view(), &transition, cuts.each_ref()).await?;
        memberships = (!found.is_empty() || transition.changes_a_membership()).then_some(found);
    }
    if memberships.is_some() {
        if asker.lag > MAX_LAG_TO_AMEND {
            return Err(QueryError::Late);
        }
        context.require_its_view(subscription, commit).await?;
    }
    Ok(Step { transition, memberships })
}

struct Askers {
    hurried: Asker,
    patient: Asker,
    began: Instant,
}

impl Askers {
    fn at(LoadContext { shared, identity, .. }: LoadContext<'_>, commit: &Commit) -> Askers {
        let hurried = Asker::in_a_hurry(Some(identity), commit, &shared.watcher);
        Askers { hurried, patient: Asker::patient(identity), began: Instant::now() }
    }

    async fn ask<'a, T, F: Future<Output = Result<T, QueryError>>>(
        &'a self,
        must_wait: bool,
        ask: impl Fn(&'a Asker) -> F,
    ) -> Result<Result<T, ProtocolError>, CloseReason> {
        loop {
            match ask(if must_wait { &self.patient } else { &self.hurried }).await {
                Ok(answer) => return Ok(Ok(answer)),
                Err(QueryError::Locked) if must_wait && self.began.elapsed() < LOCK_TIMEOUT => {
                    tokio::time::sleep(LOCK_RETRY).await;
                }
                Err(error) => return refusal_for(error).map(Err),
            }
        }
    }
}
