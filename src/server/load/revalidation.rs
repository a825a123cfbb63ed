//! Finds the filter of a subset that is not being loaded: one that resumes, replays, has new claims,
//! or wants changes only and has met a change to its sets that the log cannot settle.
//!
//! It may go on only if it gets what its user could have seen live. So its constants must be the
//! same as before, and nothing may have touched its sets between its position and the snapshot from
//! which they are read.

use super::loader::{Outcomes, is_locked, refusal_of};
use super::snapshot_range::{LoadContext, SnapshotRange};
use crate::catalog::{Catalog, Table};
use crate::filter::{Answers, Filter, Program, Room};
use crate::protocol::{Code, Refusal, ResetReason};
use crate::server::close::CloseReason;
use crate::server::subset::feed::Feed;
use crate::server::subset::filter_state::{FilterState, too_many_set_rows};
use crate::server::subset::subscription::{Phase, Subscription};
use crate::server::transport::socket::Socket;
use std::sync::Arc;

type Wanted<'a> = (&'a Subscription, Arc<Program>);

pub async fn revalidate(
    context: LoadContext<'_>,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<(), CloseReason> {
    let (mut outcomes, mut with_sets) = (Outcomes::default(), Vec::new());
    let mut answers = Answers::default();
    for subscription in feed.subscriptions.iter().filter(|it| it.awaits_revalidation()) {
        let held = subscription.filter_state.filter().filter(|_| {
            subscription.selection.with_rows || subscription.membership_change().is_none()
        });
        let outcome = match (program_of(context, subscription, &mut answers).await, held) {
            (Err(error), _) => Err(error.downcast()?),
            (Ok(program), Some(held)) if program.digest == held.program.digest => Ok(None),
            (Ok(program), _) if !may_change_to(subscription, &program) => Err(Code::LsnUnavailable
                .because("the changes since this position were for other claims")),
            (Ok(program), _) if program.sets.is_empty() => {
                Ok(Some(Filter { program, sets: Vec::new() }))
            }
            (Ok(program), _) => {
                with_sets.push((subscription, program));
                continue;
            }
        };
        outcomes.insert(subscription.id.clone(), outcome);
    }
    let filters = match load_sets(context, feed, &with_sets).await {
        Err(end) if is_locked(&end) => {
            vec![
                Err(Code::Unavailable.because("a table that the subset depends on is locked"));
                with_sets.len()
            ]
        }
        outcome => outcome?,
    };
    outcomes.extend(
        with_sets.iter().zip(filters).map(|((it, _), filter)| (it.id.clone(), filter.map(Some))),
    );

    let (quota, position) = (feed.subscriptions.quota.clone(), feed.position);
    let mut owes_ready = false;
    feed.subscriptions.retain(&mut socket.out, |subscription, _, out| {
        match (outcomes.remove(&subscription.id), subscription.filter_state.known_mut()) {
            (Some(Ok(None)), Some(known)) => known.is_doubted = false,
            (Some(Ok(Some(filter))), known) => {
                let has_other_claims =
                    known.is_some_and(|it| it.filter.program.digest != filter.program.digest);
                subscription.filter_state.set(filter, subscription.membership_change(), &quota)?;
                if has_other_claims && subscription.is_live() {
                    subscription.phase = Phase::Live { loaded_at: position };
                    out.push(&subscription.reset(ResetReason::Access));
                    owes_ready = true;
                }
            }
            (Some(Err(refusal)), _) => subscription.void(ResetReason::Access, refusal)?,
            _ => {}
        }
        Ok(())
    });
    feed.owed_readies.extend(owes_ready.then_some(None));
    Ok(())
}

/// The error may be a [`Refusal`].
async fn program_of(
    context: LoadContext<'_>,
    subscription: &Subscription,
    answers: &mut Answers,
) -> anyhow::Result<Arc<Program>> {
    let view = subscription.view();
    let rule = view.rule.as_ref().filter(|rule| !rule.is_pending);
    let rule = rule.ok_or_else(|| {
        // The log has no other catalog for this position, so another try would end alike.
        Code::LsnUnavailable.because("at this position, a lock hid the table's policies")
    })?;
    context
        .shared
        .compiler
        .compile(rule, view.library(), (context.identity.user(), &context.identity.claims), answers)
        .await
}

fn may_change_to(subscription: &Subscription, program: &Program) -> bool {
    match subscription.filter_state {
        FilterState::Unknown { expected } => expected.is_none_or(|digest| digest == program.digest),
        _ => !subscription.selection.with_rows,
    }
}

/// Returns an outcome for each, in order.
async fn load_sets(
    context: LoadContext<'_>,
    feed: &Feed,
    wanted: &[Wanted<'_>],
) -> Result<Vec<Result<Filter, Refusal>>, CloseReason> {
    let catalog = context.shared.watcher.latest().catalog.clone();
    let current = wanted.iter().filter(|(_, program)| is_current(program, &catalog));
    let tables =
        Vec::from_iter(current.flat_map(|(_, it)| it.sets.iter().map(|plan| &plan.source.table)));
    let migrated =
        || Code::LsnUnavailable.because("a table that the subset depends on was altered");
    if tables.is_empty() {
        return Ok(vec![Err(migrated()); wanted.len()]);
    }
    if let Some(commit) =
        wanted.iter().find_map(|(subscription, _)| subscription.membership_change())
    {
        context.until_seen(commit.xid).await?;
    }
    let (mut snapshot, range) = SnapshotRange::open(context, tables).await?;
    let (mut outcomes, mut room) = (Vec::new(), Room::for_sets());
    for (subscription, program) in wanted {
        if !is_current(program, &catalog) || !is_current(program, &range.reading.catalog) {
            outcomes.push(Err(migrated()));
            continue;
        }
        if snapshot.began.elapsed() > context.shared.limits.snapshot_timeout {
            let message = "the subqueries of this connection's subsets take too long to read";
            outcomes.push(Err(Code::TooLarge.because(message)));
            continue;
        }
        outcomes.push(match snapshot.filter(program).await {
            Ok(filter) if room.take(filter.size().weight()) => Ok((filter.no_deltas(), filter)),
            Ok(_) => Err(too_many_set_rows()),
            Err(error) => Err(refusal_of(error, &mut snapshot, subscription).await?),
        });
    }
    snapshot.end().await;

    let (end, mut room) = (range.end().await?, Room::for_deltas());
    range
        .each_block(feed.unread(), end, |block| {
            for ((subscription, _), outcome) in wanted.iter().zip(&mut outcomes) {
                let Ok((deltas, filter)) = outcome else { continue };
                if deltas.is_empty() && !block.tables.iter().any(|table| filter.reads(*table)) {
                    continue;
                }
                let is_overtaken = block.parts.iter().any(|part| {
                    let belongs = !subscription.lacks(&part.commit, feed.position)
                        || subscription.membership_change() == Some(part.commit);
                    // The snapshot has it and the sets should not, or the other way round.
                    if belongs != range.visibility.sees(part.commit.xid) {
                        filter.note_part(deltas, block, part, &mut room);
                    }
                    !part.more && !deltas.is_empty()
                });
                if is_overtaken {
                    *outcome = Err(overtaken(filter));
                }
            }
        })
        .await?;
    Ok(outcomes.into_iter().map(|outcome| outcome.map(|(_, filter)| filter)).collect())
}

/// Whether its inner tables are still as it knows them.
fn is_current(program: &Program, catalog: &Catalog) -> bool {
    let identity = |it: &Table| (it.name(), it.enrolment.clone(), it.whole_revision(), it.rules);
    let mut tables = program.sets.iter().map(|plan| &plan.source.table);
    tables.all(|then| catalog.get(then.oid).is_some_and(|now| identity(now) == identity(then)))
}

fn overtaken(filter: &Filter) -> Refusal {
    Code::LsnUnavailable.because(format!(
        "rows of {} that decide what the user sees have changed since this position, so its changes \
         cannot be told exactly; subscribe again",
        filter.followed()
    ))
}
