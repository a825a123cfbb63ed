//! Keeps the subsets of each screen in step: all wait, load or are live together, at one position.
//!
//! Among a connection's subsets, those of a screen are side by side, and parents come first.

use super::job::{MemberTask, ScreenTask, Stub, Ticket};
use super::member::MemberStep;
use super::subscription::{Need, Subscription};
use crate::log::Cut;
use crate::protocol::{Code, Lsn, MAX_SCREEN_BYTES, ResetReason, Response};
use crate::screen::too_many_bytes;
use crate::server::transport::outbox::Outbox;
use std::collections::HashSet;

/// For members of a screen that must be read anew.
const NOWHERE: Lsn = Lsn(0);

/// That of a waiting member's node and filter.
fn position_of(member: &Subscription) -> Option<Lsn> {
    let Need::Difference { from, .. } = &member.waiting()?.need else { return None };
    from.position().filter(|lsn| *lsn != NOWHERE && member.node().is_some())
}

fn are_together(_: &Subscription, next: &Subscription) -> bool {
    next.selection.parent.is_some()
}

/// Each screen, and each other subset by itself.
pub fn groups(all: &[Subscription]) -> impl Iterator<Item = &[Subscription]> {
    all.chunk_by(are_together)
}

pub fn each_mut(all: &mut [Subscription]) -> impl Iterator<Item = &mut [Subscription]> {
    all.chunk_by_mut(are_together).filter(|group| group[0].member.is_some())
}

pub fn bytes<'a>(subscriptions: impl Iterator<Item = &'a Subscription>) -> usize {
    subscriptions.filter_map(Subscription::node).map(|node| node.bytes).sum()
}

/// Ends the members that have lost their parent or have no room, and has those wait whose fellows do.
pub fn align(all: &mut Vec<Subscription>, out: &mut Outbox) {
    let (mut ids, mut bytes) = (HashSet::new(), 0);
    all.retain(|subscription| {
        if subscription.member.is_none() {
            return true;
        }
        let (parent, own) =
            (&subscription.selection.parent, subscription.node().map_or(0, |node| node.bytes));
        let refusal = match parent {
            Some(parent) if !ids.contains(&parent.id) => {
                Code::Invalid.because(format!("its parent, \"{:.80}\", has ended", parent.id))
            }
            _ if bytes + own > MAX_SCREEN_BYTES => too_many_bytes(),
            _ => {
                bytes += own;
                return ids.insert(subscription.id.clone());
            }
        };
        out.push(&Response::error(Some(subscription.id.clone()), refusal));
        false
    });
    for screen in each_mut(all) {
        if screen.iter().all(|member| member.waiting().is_none()) {
            continue;
        }
        // Only one that has fallen behind was where the others are.
        let from = screen.iter().find_map(position_of).unwrap_or(NOWHERE);
        let fed = screen.iter_mut().filter(|member| member.waiting().is_none());
        fed.for_each(|member| member.await_difference(Cut::at(from), out));
    }
}

/// A job's work for a screen, like a step's, is of use only to all its members.
pub fn drop_partial_work(all: &mut [Subscription]) {
    for screen in each_mut(all) {
        let ticket = screen[0].ticket().filter(|ticket| !ticket.is_void()).cloned();
        if screen.iter().any(|member| member.ticket() != ticket.as_ref()) {
            screen.iter_mut().for_each(Subscription::leave_job);
        }
        let found_at = |member: &Subscription| member.member.as_ref()?.step.found_at();
        if screen.iter().any(|member| found_at(member) != found_at(&screen[0])) {
            forget_steps(screen);
        }
    }
}

pub fn forget_steps(screen: &mut [Subscription]) {
    let members = screen.iter_mut().filter_map(|subscription| subscription.member.as_mut());
    members.for_each(|member| member.step = MemberStep::None);
}

/// Hands a screen that waits to a job.
pub fn task(screen: &mut [Subscription]) -> ScreenTask {
    let members = screen.iter().map(|member| {
        let known = member.filter_state.known().filter(|known| !known.is_doubted);
        MemberTask {
            id: member.id.clone(),
            selection: member.selection.clone(),
            view: member.view().clone(),
            filter: known.map(|known| known.filter.clone()),
            held: member.member.as_ref().map(|member| member.held.clone()).unwrap_or_default(),
            reason: match member.waiting().map(|waiting| &waiting.need) {
                Some(Need::Rows(reason)) => *reason,
                _ => ResetReason::New,
            },
        }
    });
    let task = ScreenTask {
        ticket: Ticket::default(),
        from: position_of(&screen[0])
            .filter(|lsn| screen.iter().all(|it| position_of(it) == Some(*lsn))),
        members: members.collect(),
        viewer: screen[0].watch.as_ref().map(|watch| watch.viewer.clone()),
    };
    let waiting = screen.iter_mut().filter_map(Subscription::waiting_mut);
    waiting.for_each(|waiting| waiting.stub = Some(Stub::of(&task.ticket)));
    task
}
