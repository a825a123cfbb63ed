//! Finds the filter of a subset that is not being loaded: one that resumes, replays, or has new claims.
//!
//! It may be sent what its user could have seen live, so its constants must be the same as before. And
//! nothing is replayed of rows that the user has lost since.

use super::LoadContext;
use crate::filter::{Answers, Filter};
use crate::log::{Change, Cut};
use crate::protocol::{ChangeKind, Code, Lsn, ProtocolError, ResetReason, SubsetId};
use crate::query::{Asker, QueryError};
use crate::server::close::{CloseReason, refusal_for};
use crate::server::subset::feed::Feed;
use crate::server::subset::filter_state::{FilterState, SetBudget};
use crate::server::subset::job::Revalidated;
use crate::server::subset::kind::Interruption;
use crate::server::subset::subscription::Subscription;
use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

pub async fn revalidate(
    context: LoadContext<'_>,
    Feed { subscriptions, position, goal, .. }: &Feed,
) -> Result<HashMap<SubsetId, Revalidated>, CloseReason> {
    let (mut outcomes, mut answers, began) = (HashMap::new(), Answers::default(), Instant::now());
    let (mut resumed, mut budget) = (BTreeMap::<Lsn, Vec<_>>::new(), SetBudget::default());
    for subscription in
        subscriptions.iter().filter(|subscription| subscription.awaits_revalidation())
    {
        let at = subscription.holds_up_to(*position);
        let outcome = if began.elapsed() > context.shared.limits.snapshot_timeout {
            Err(Code::TooLarge
                .because("the subqueries of this connection's subsets take too long to read"))
        } else {
            find_filter(context, subscription, at, &mut answers).await?
        };
        let within_budget = |outcome: Revalidated| {
            outcome.filter.iter().try_for_each(|filter| budget.take(filter)).map(|()| outcome)
        };
        let outcome = outcome.and_then(within_budget).unwrap_or_else(unknown);
        if let Revalidated { filter: Some(filter), interruption: None } = &outcome
            && !filter.sets.is_empty()
        {
            resumed.entry(at).or_default().push((subscription, filter.clone()));
        }
        outcomes.insert(subscription.id.clone(), outcome);
    }

    for (at, resumed) in resumed {
        // That of a `SUBSCRIBE` was read when it came.
        let present = match goal.as_ref().filter(|goal| !goal.references.is_empty()) {
            Some(goal) => goal.horizon.lsn,
            None => context.queries.fresh_catalog().await?.lsn,
        };
        let cuts = [at, present.max(at)].map(Cut::at);
        let filters = Vec::from_iter(resumed.iter().map(|(_, filter)| filter));
        let touched = context.queries.are_touched(&filters, cuts.each_ref(), |_| true).await?;
        for ((subscription, filter), _) in
            resumed.iter().zip(touched).filter(|(_, is_touched)| *is_touched)
        {
            // A subset with rows is amended instead, which is also less to send.
            let may_replay = !subscription.kind.holds_rows()
                && match has_only_gained(context, filter, cuts.each_ref()).await {
                    Ok(has_only_gained) => has_only_gained,
                    Err(error) => refusal_for(error).map(|_| false)?,
                };
            if let Some(outcome) = outcomes.get_mut(&subscription.id).filter(|_| !may_replay) {
                outcome.interruption = Some(Interruption::Behind(overtaken(filter)));
            }
        }
    }
    Ok(outcomes)
}

/// Whether inserts alone have changed its sets, and those can only have let more rows pass.
async fn has_only_gained(
    LoadContext { queries, identity, .. }: LoadContext<'_>,
    filter: &Filter,
    cuts: [&Cut; 2],
) -> Result<bool, QueryError> {
    let transition = queries.transition(&Asker::patient(identity), filter, cuts, true).await?;
    let is_no_insert = |change: &Change<'_>| change.kind != ChangeKind::Insert;
    Ok(transition.only_widens()
        && queries.are_touched(&[filter, &transition.after], cuts, is_no_insert).await?
            == [false; 2])
}

async fn find_filter(
    context: LoadContext<'_>,
    subscription: &Subscription,
    at: Lsn,
    answers: &mut Answers,
) -> Result<Result<Revalidated, ProtocolError>, CloseReason> {
    let view = subscription.view();
    let Some(rule) = view.rule.as_ref().filter(|rule| !rule.is_pending) else {
        // The log has no other catalog for this position, so another try would end alike.
        return Ok(Err(
            Code::LsnUnavailable.because("at this position, a lock hid the table's policies")
        ));
    };
    if rule.inner_tables().any(|table| table.rules.is_withheld) {
        let message = "at this position, it is not known what the subset's subqueries would find";
        return Ok(Err(Code::LsnUnavailable.because(message)));
    }
    let program = match context.compile(view, rule, answers).await {
        Ok(program) => program,
        Err(error) => return Ok(Err(error.downcast()?)),
    };
    let interruption = match &subscription.filter_state {
        FilterState::Known(known) if known.filter.program.digest == program.digest => {
            return Ok(Ok(Revalidated { filter: None, interruption: None }));
        }
        FilterState::Known(_) => Some(Interruption::OtherClaims),
        FilterState::Unknown { expected: Some(digest) } if *digest != program.digest => {
            return Ok(Err(Code::LsnUnavailable
                .because("the changes since this position were for other claims")));
        }
        _ => None,
    };
    if interruption.is_some() && (subscription.kind.holds_rows() || !subscription.is_live()) {
        return Ok(Ok(Revalidated { filter: None, interruption }));
    }
    let max_parents = subscription.kind.max_parents(context.shared.limits.max_held_parents);
    let filter = Filter::without_sets(program, max_parents);
    match context.queries.filter_at(&Asker::patient(context.identity), filter, at).await {
        Ok(filter) => Ok(Ok(Revalidated { filter: Some(filter), interruption })),
        Err(error) => refusal_for(error).map(Err),
    }
}

fn unknown(refusal: ProtocolError) -> Revalidated {
    Revalidated {
        filter: None,
        interruption: Some(Interruption::Unknown(ResetReason::Access, refusal)),
    }
}

fn overtaken(filter: &Filter) -> ProtocolError {
    Code::LsnUnavailable.because(format!(
        "since this position, rows of {} that decide what the user sees have changed, and not only by inserts; subscribe again",
        filter.followed()
    ))
}
