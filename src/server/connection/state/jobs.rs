//! Hands waiting subsets to jobs, and takes in what those report. Time passes in ticks.

use crate::access::Identity;
use crate::catalog::Catalog;
use crate::protocol::{MAX_SCREEN_BYTES, ProtocolError, ResetReason, SubsetId};
use crate::server::subset::feed::Feed;
use crate::server::subset::filter_state::Quota;
use crate::server::subset::job::{Horizon, Job, JobId, Outcome, Reached, Ticket, Work};
use crate::server::subset::member::Held;
use crate::server::subset::screens;
use crate::server::subset::subscription::{Need, Phase, Subscription, Waiting};
use crate::server::subset::subscriptions::Subscriptions;
use crate::server::transport::outbox::Outbox;
use std::sync::Arc;
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(250);
/// After this, a subset's wait no longer holds up the others' `READY`.
const SLOW_TICKS: u32 = 2;
const LOCK_RETRY_TICKS: u32 = 4;
const MAX_JOBS: usize = 4;
/// Subsets that are stuck behind a slow one get another job only while there are fewer than this,
/// which leaves room for new requests.
const MAX_JOBS_TO_SPLIT: usize = 2;
const MAX_TASKS: usize = 250;

#[derive(Default)]
pub struct Jobs {
    running: Vec<Running>,
    started: u64,
    /// They are taken in together, since each time the feed goes back in the log.
    outcomes: Vec<(Ticket, Option<SubsetId>, Outcome)>,
    /// The connection's claims have changed since a running job started.
    pub have_old_claims: bool,
    /// As a `SUBSCRIBE` has just read it, which spares its screens another reading.
    pub present: Option<Horizon>,
}

struct Running {
    id: JobId,
    tickets: Vec<Ticket>,
    /// How many it had begun at the last tick.
    begun: usize,
}

/// The kinds of [`Work`].
#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Load,
    Amend,
    Screens,
}

fn wants_a_job(subscription: &Subscription) -> bool {
    subscription.waiting().is_some_and(Waiting::wants_a_job)
}

fn sort_of(subscription: &Subscription) -> Sort {
    match subscription.waiting().map(|waiting| &waiting.need) {
        _ if subscription.member.is_some() => Sort::Screens,
        Some(Need::Rows(_)) => Sort::Load,
        _ => Sort::Amend,
    }
}

pub fn is_slow(waiting: &Waiting) -> bool {
    waiting.ticks >= SLOW_TICKS
}

impl Jobs {
    pub fn can_start(&self, subscriptions: &Subscriptions) -> bool {
        subscriptions.waiting().any(Waiting::wants_a_job) && self.running.len() < MAX_JOBS
    }

    pub fn start_next(
        &mut self,
        subscriptions: &mut Subscriptions,
        identity: &Arc<Identity>,
    ) -> Option<Job> {
        if !self.can_start(subscriptions) {
            return None;
        }
        let sort = sort_of(subscriptions.iter().find(|it| wants_a_job(it))?);
        let quota = subscriptions.quota.clone();
        let work = subscriptions.edit(|all| {
            let due = all.iter_mut().filter(|it| wants_a_job(it) && sort_of(it) == sort);
            match sort {
                Sort::Load => {
                    Work::Load(due.take(MAX_TASKS).filter_map(Subscription::task).collect(), quota)
                }
                Sort::Amend => amendments(due.take(MAX_TASKS)),
                Sort::Screens => screen_tasks(all, self.present.take()),
            }
        });
        self.started += 1;
        let id = JobId(self.started);
        self.running.push(Running { id, tickets: work.tickets(), begun: 1 });
        Some(Job { id, identity: identity.clone(), work })
    }

    /// The members of a screen, which share a ticket, are told apart by `id`.
    pub fn note_outcome(&mut self, ticket: Ticket, id: Option<SubsetId>, outcome: Outcome) {
        self.outcomes.push((ticket, id, outcome));
    }

    /// What it has left undone goes to another.
    pub fn end(&mut self, id: JobId, feed: &mut Feed, catalog: &Arc<Catalog>, out: &mut Outbox) {
        let ended =
            self.running.extract_if(.., |job| job.id == id).flat_map(|job| job.tickets).collect();
        self.settle(ended, feed, catalog, out);
        self.have_old_claims &= !self.running.is_empty();
    }

    pub fn tick(&mut self, feed: &mut Feed, catalog: &Arc<Catalog>, out: &mut Outbox) {
        self.present = None;
        let (may_split, mut taken_back) = (self.running.len() < MAX_JOBS_TO_SPLIT, Vec::new());
        for job in &mut self.running {
            let begun = job.tickets.iter().filter(|ticket| ticket.is_taken()).count();
            if std::mem::replace(&mut job.begun, begun.max(1)) == begun && may_split {
                taken_back.extend(job.tickets.extract_if(.., |ticket| ticket.take()));
            }
        }
        self.settle(taken_back, feed, catalog, out);
        feed.subscriptions.retain(out, |subscription, role, out| {
            let Some(waiting) = subscription.waiting_mut() else { return Ok(()) };
            waiting.ticks += 1;
            let is_due = waiting.is_trusted || is_slow(waiting);
            if is_due { announce(subscription, (catalog, role), out) } else { Ok(()) }
        });
    }

    /// Takes in the outcomes. Subsets that have none, and one of the `released` tickets, wait again.
    fn settle(
        &mut self,
        released: Vec<Ticket>,
        feed: &mut Feed,
        catalog: &Arc<Catalog>,
        out: &mut Outbox,
    ) {
        let (quota, mut reached) = (feed.subscriptions.quota.clone(), Vec::new());
        let mut outcomes = std::mem::take(&mut self.outcomes);
        let has_outcomes = !outcomes.is_empty();
        feed.subscriptions.retain(out, |subscription, role, out| {
            let Some(ticket) = subscription.ticket() else { return Ok(()) };
            let Some(place) = outcomes.iter().position(|(its_ticket, id, _)| {
                its_ticket == ticket && id.as_ref().is_none_or(|id| *id == subscription.id)
            }) else {
                if released.contains(ticket) {
                    subscription.leave_job();
                }
                return Ok(());
            };
            reached.extend(take_in(outcomes.swap_remove(place).2, subscription, &quota)?);
            if self.have_old_claims {
                subscription.doubt_claims();
            }
            let is_locked = subscription.waiting().is_some_and(Waiting::is_locked);
            if is_locked { announce(subscription, (catalog, role), out) } else { Ok(()) }
        });
        if has_outcomes {
            // Even if all were refused, a `READY` says which subsets are left.
            feed.aim_at(Horizon::default());
        }
        for Reached { offset, horizon, .. } in reached {
            feed.rewind(offset);
            feed.aim_at(horizon);
        }
    }
}

fn amendments<'a>(due: impl Iterator<Item = &'a mut Subscription>) -> Work {
    let (mut tasks, mut horizon) = (Vec::new(), Some(Horizon::default()));
    for subscription in due {
        let need = subscription.waiting().map(|waiting| &waiting.need);
        let (Some(Need::Difference { from, to }), Some(filter)) =
            (need, subscription.filter_state.filter())
        else {
            subscription.reload(ResetReason::Access);
            continue;
        };
        horizon = horizon.zip(*to).map(|(others, own)| others.max(own));
        let (filter, from) = (filter.clone(), from.clone());
        tasks.extend(subscription.task().map(|task| (task, filter, from)));
    }
    Work::Amend(tasks, horizon)
}

fn screen_tasks(all: &mut [Subscription], horizon: Option<Horizon>) -> Work {
    let is_due = |screen: &[Subscription]| screen.iter().any(wants_a_job);
    let others = screens::each(all).filter(|screen| !is_due(screen)).flatten();
    let room = MAX_SCREEN_BYTES.saturating_sub(screens::bytes(others));
    let due = screens::each_mut(all).filter(|screen| is_due(screen)).take(MAX_TASKS);
    Work::Screens(due.map(screens::task).collect(), horizon, room)
}

/// Returns where the feed must take the subset up, if it now can.
fn take_in(
    outcome: Outcome,
    subscription: &mut Subscription,
    quota: &Quota,
) -> Result<Option<Reached>, ProtocolError> {
    let reached = match outcome {
        Outcome::Loaded(filter_state, reached) => {
            subscription.filter_state = filter_state;
            // The feed follows sets from a position, which a snapshot is not.
            if subscription.filter_state.filter().is_some_and(|filter| !filter.sets.is_empty()) {
                let need = Need::Difference { from: reached.cut, to: Some(reached.horizon) };
                subscription.phase = Phase::waiting_for(need, false);
                return Ok(None);
            }
            reached
        }
        Outcome::Amended(filter, reached) => {
            subscription.set_filter(filter, quota)?;
            reached
        }
        Outcome::Shown(view, filter, node, reached) => {
            subscription.set_view(view);
            filter.map(|filter| subscription.set_filter(filter, quota)).transpose()?;
            subscription.hold(Held::Node(node));
            reached
        }
        Outcome::Refused(refusal) => return Err(refusal),
        Outcome::NeedsLoad(reason) => {
            subscription.reload(reason);
            return Ok(None);
        }
        Outcome::Locked => {
            subscription.leave_job();
            if let Some(waiting) = subscription.waiting_mut() {
                waiting.retry_at = Some(waiting.ticks + LOCK_RETRY_TICKS);
            }
            return Ok(None);
        }
    };
    subscription.phase = Phase::Loading(reached.cut.clone());
    Ok(Some(reached))
}

fn announce(
    subscription: &mut Subscription,
    (catalog, role): (&Arc<Catalog>, &str),
    out: &mut Outbox,
) -> Result<(), ProtocolError> {
    if subscription.is_unannounced() {
        subscription
            .announce(subscription.view().under(catalog, &subscription.selection, role)?, out);
    }
    Ok(())
}
