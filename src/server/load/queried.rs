//! Brings a queried screen to its query's latest answer, with just what its client lacks of that.

use super::LoadContext;
use super::pipe::Pipe;
use super::screen_loader::{remove_member, send_difference};
use crate::access::View;
use crate::notify::Notify;
use crate::protocol::{Lsn, ResetReason, SubsetId};
use crate::query::{Freshness, Shown};
use crate::screen::{Node, too_many_bytes};
use crate::server::close::CloseReason;
use crate::server::subset::job::{MemberTask, Outcome, Report, ScreenTask};
use crate::server::subset::member::Held;
use crate::server::subset::watch::Watch;
use std::sync::Arc;
use std::time::Instant;

pub async fn load(
    context: LoadContext<'_>,
    ScreenTask { ticket, mut members, mut viewer, .. }: ScreenTask,
    (mut wanted, room): (Freshness, usize),
    notify: &Arc<Notify>,
    pipe: &mut Pipe,
) -> Result<(), CloseReason> {
    let mut outcomes = Vec::new();
    if !ticket.take() {
        return Ok(());
    }
    let (viewer, shown, freshness) = loop {
        if members.is_empty() {
            pipe.report(Report::ScreenDone(ticket, outcomes));
            return Ok(());
        }
        let parent =
            |member: &MemberTask| member.selection.parent_among(members.iter().map(|it| &it.id));
        let subsets =
            members.iter().map(|member| (member.selection.clone(), parent(member))).collect();
        let earlier = viewer.take();
        let viewer =
            context.queries.view_queried(context.identity, subsets, (earlier.clone(), notify));
        // The client may have had newer rows from elsewhere than this query's present answer.
        if earlier.is_none_or(|earlier| !Arc::ptr_eq(&earlier, &viewer)) {
            let lsn = context.queries.source.fanout.head().lsn();
            wanted = wanted.max(Freshness { lsn, moment: Some(Instant::now()) });
        }
        let (answer, freshness) = viewer.answer(wanted).await;
        let within_room = |shown: Arc<[Shown]>| {
            let mut totals = shown.iter().scan(0, |total, shown| {
                *total += shown.node.bytes;
                Some(*total)
            });
            totals
                .position(|total| total > room)
                .map_or(Ok(shown.clone()), |place| Err((place, too_many_bytes())))
        };
        match answer.and_then(within_room) {
            Ok(shown) => break (viewer, shown, freshness),
            Err((place, refusal)) => {
                outcomes.push((remove_member(&mut members, place), Outcome::Refused(refusal)))
            }
        }
    };
    if let Some(streamed) = streamed_again(&members, &shown) {
        outcomes.extend(streamed);
        pipe.report(Report::ScreenDone(ticket, outcomes));
        return Ok(());
    }

    let held = Vec::from_iter(
        members.iter().zip(&*shown).map(|(member, shown)| held(context, member, shown)),
    );
    for ((member, shown), held) in members.iter().zip(&*shown).zip(&held) {
        if let Err(reason) = held {
            pipe.report(Report::MemberStarted(
                ticket.clone(),
                member.id.clone(),
                shown.view.clone().into(),
                *reason,
            ));
        }
    }
    for (place, (member, held)) in members.into_iter().zip(held).enumerate() {
        let Shown { view, node, digest } = shown[place].clone();
        send_difference(context, (&member.id, &view), held.as_ref().ok(), &node, (&ticket, pipe))
            .await?;
        let watch = Watch {
            viewer: viewer.clone(),
            place,
            node: Some(node),
            digest,
            freshness,
            told: Lsn(0),
        };
        outcomes.push((member.id, Outcome::Answered(view, watch.into())));
    }
    pipe.pass_on(&ticket).await?;
    pipe.report(Report::ScreenDone(ticket, outcomes));
    Ok(())
}

/// After a migration that makes it load again anyway, a screen tries the stream first.
fn streamed_again(members: &[MemberTask], shown: &[Shown]) -> Option<Vec<(SubsetId, Outcome)>> {
    let pairs = || members.iter().zip(shown);
    pairs().find(|(member, shown)| {
        member.view.is_queried() && member.view.policy != shown.view.policy
    })?;
    let rebound = pairs().map(|(member, Shown { view, .. })| {
        let view = View::new(view.catalog(), &member.selection, view.role()).ok()?;
        Some((member.id.clone(), Outcome::Rebound(view)))
    });
    rebound.collect()
}

/// What its client has, or why that is of no use.
fn held(
    context: LoadContext<'_>,
    member: &MemberTask,
    shown: &Shown,
) -> Result<Arc<Node>, ResetReason> {
    let changed = member.view.fingerprint.difference(shown.view.fingerprint);
    match (&member.held, changed.filter(|_| !member.view.is_equivalent_to(&shown.view))) {
        (Held::Nothing, _) => Err(member.reason),
        (_, Some(reason)) => Err(reason),
        (Held::Node(node), None) => Ok(node.clone()),
        (Held::AsOf(_, digest), None) if *digest == shown.digest => Ok(shown.node.clone()),
        (Held::AsOf(_, digest), None) => {
            let left = context.queries.rows_left(context.identity.user(), *digest);
            left.filter(|node| node.plan.identity == shown.node.plan.identity)
                .ok_or(ResetReason::Expired)
        }
    }
}
