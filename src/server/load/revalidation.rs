//! Finds the filter of a subset that is not being loaded: one that resumes, replays, or has new claims.
//!
//! It may be sent what its user could have seen live, so its constants must be the same as before. And
//! nothing is replayed of rows that the user has lost since.

use super::LoadContext;
use crate::filter::{Answers, Filter};
use crate::log::Cut;
use crate::protocol::{
    Code, Lsn, MAX_SET_ROWS_PER_CONNECTION, ProtocolError, ResetReason, SubsetId,
};
use crate::query::Asker;
use crate::server::close::{CloseReason, refusal_for};
use crate::server::subset::filter_state::{FilterState, too_many_set_rows};
use crate::server::subset::job::Revalidated;
use crate::server::subset::kind::Interruption;
use crate::server::subset::subscription::Subscription;
use crate::server::subset::subscriptions::Subscriptions;
use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

pub async fn revalidate(
    context: LoadContext<'_>,
    subscriptions: &Subscriptions,
    position: Lsn,
) -> Result<HashMap<SubsetId, Revalidated>, CloseReason> {
    let (mut outcomes, mut answers, began) = (HashMap::new(), Answers::default(), Instant::now());
    let (mut resumed, mut set_rows) = (BTreeMap::<Lsn, Vec<(&Subscription, Filter)>>::new(), 0);
    for subscription in
        subscriptions.iter().filter(|subscription| subscription.awaits_revalidation())
    {
        let at = subscription.holds_up_to(position);
        let outcome = if set_rows > MAX_SET_ROWS_PER_CONNECTION {
            unknown(too_many_set_rows())
        } else if began.elapsed() > context.shared.limits.snapshot_timeout {
            unknown(
                Code::TooLarge
                    .because("the subqueries of this connection's subsets take too long to read"),
            )
        } else {
            find_filter(context, subscription, at, &mut answers).await?.unwrap_or_else(unknown)
        };
        set_rows += outcome.filter.as_ref().map_or(0, |filter| filter.size().weight());
        if let Revalidated { filter: Some(filter), interruption: None } = &outcome
            && !filter.sets.is_empty()
        {
            resumed.entry(at).or_default().push((subscription, filter.clone()));
        }
        outcomes.insert(subscription.id.clone(), outcome);
    }

    let (queries, asker) = (context.queries, Asker::patient(context.identity));
    for (at, resumed) in resumed {
        let cuts = [at, queries.source.fanout.head().lsn().max(at)].map(Cut::at);
        let filters = Vec::from_iter(resumed.iter().map(|(_, filter)| filter));
        let touched = match queries.are_touched(&filters, cuts.each_ref()).await {
            Ok(touched) => touched,
            Err(error) => return Err(refusal_for(error)?.into()),
        };
        for ((subscription, filter), _) in
            resumed.iter().zip(touched).filter(|(_, is_touched)| *is_touched)
        {
            // A subset with rows is amended instead, which is also less to send.
            let may_replay = !subscription.kind.holds_rows()
                && match queries.transition(&asker, filter, cuts.each_ref(), true).await {
                    Ok(transition) => transition.only_widens(),
                    Err(error) => refusal_for(error).map(|_| false)?,
                };
            if let Some(outcome) = outcomes.get_mut(&subscription.id).filter(|_| !may_replay) {
                outcome.interruption = Some(Interruption::Behind(overtaken(filter)));
            }
        }
    }
    Ok(outcomes)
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
    match context.queries.filter_at(&Asker::patient(context.identity), &program, at).await {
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
        "since this position, rows of {} have changed so that the user may see less; subscribe again",
        filter.followed()
    ))
}
