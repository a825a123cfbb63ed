//! Hands waiting subsets to jobs, and takes in what those report. Time passes in ticks.

use crate::access::Identity;
use crate::catalog::Catalog;
use crate::log::Cut;
use crate::protocol::{Lsn, MAX_SCREEN_BYTES, ProtocolError, ResetReason, SubsetId};
use crate::query::Freshness;
use crate::server::subset::feed::Feed;
use crate::server::subset::filter_state::Quota;
use crate::server::subset::job::{Horizon, Job, JobId, Outcome, Reached, ScreenTask, Ticket, Work};
use crate::server::subset::member::Held;
use crate::server::subset::screens;
use crate::server::subset::subscription::{Need, Phase, SLOW_TICKS, Subscription, Waiting};
use crate::server::subset::subscriptions::Subscriptions;
use crate::server::transport::outbox::Outbox;
use std::sync::Arc;
use std::time::Duration;

pub const TICK: Duration = Duration::from_millis(250);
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
    /// Of the answers that queried subsets wait for.
    pub wanted: Freshness,
}

struct Running {
    id: JobId,
    tickets: Vec<Ticket>,
    /// How many it had begun at the last tick.
    begun: usize,
    /// Then it only waits, and takes no connection to Postgres.
    is_queried: bool,
}

/// The kinds of [`Work`].
#[derive(Clone, Copy, PartialEq)]
enum Sort {
    Load,
    Amend,
    Screens,
    Queried,
}

/// That of the job which a screen, or another subset, wants.
fn sort_of(group: &[Subscription]) -> Option<Sort> {
    let waiting = group.iter().filter_map(Subscription::waiting).find(|it| it.wants_a_job())?;
    Some(match waiting.need {
        _ if group.iter().any(|it| it.view().is_queried()) => Sort::Queried,
        _ if group[0].member.is_some() => Sort::Screens,
        Need::Rows(_) => Sort::Load,
        Need::Difference { .. } => Sort::Amend,
    })
}

pub fn is_slow(waiting: &Waiting) -> bool {
    waiting.ticks >= SLOW_TICKS
}

impl Jobs {
    pub fn can_start(&self, subscriptions: &Subscriptions) -> bool {
        self.next_sort(subscriptions).is_some()
    }

    fn next_sort(&self, subscriptions: &Subscriptions) -> Option<Sort> {
        subscriptions.waiting().find(|waiting| waiting.wants_a_job())?;
        let has_room = self.loads() < MAX_JOBS;
        screens::groups(subscriptions.all())
            .filter_map(sort_of)
            .find(|sort| has_room || *sort == Sort::Queried)
    }

    fn loads(&self) -> usize {
        self.running.iter().filter(|job| !job.is_queried).count()
    }

    pub fn start_next(
        &mut self,
        subscriptions: &mut Subscriptions,
        identity: &Arc<Identity>,
    ) -> Option<Job> {
        let sort = self.next_sort(subscriptions)?;
        let quota = subscriptions.quota.clone();
        let work = subscriptions.edit(|all| {
            let due = all.iter_mut().filter(|it| sort_of(std::slice::from_ref(it)) == Some(sort));
            match sort {
                Sort::Load => {
                    Work::Load(due.take(MAX_TASKS).filter_map(Subscription::task).collect(), quota)
                }
                Sort::Amend => amendments(due.take(MAX_TASKS)),
                Sort::Screens => {
                    let (tasks, room) = screen_tasks(all, sort, MAX_TASKS);
                    Work::Screens(tasks, self.present.take(), room)
                }
                Sort::Queried => {
                    let (mut tasks, room) = screen_tasks(all, sort, 1);
                    Work::Queried(tasks.remove(0), self.wanted, room)
                }
            }
        });
        self.started += 1;
        let id = JobId(self.started);
        self.running.push(Running {
            id,
            tickets: work.tickets(),
            begun: 1,
            is_queried: sort == Sort::Queried,
        });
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
        let (may_split, mut taken_back) = (self.loads() < MAX_JOBS_TO_SPLIT, Vec::new());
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
            reached.extend(take_in(
                outcomes.swap_remove(place).2,
                subscription,
                (catalog, role),
                &quota,
            )?);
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

/// With the bytes that they may hold.
fn screen_tasks(all: &mut [Subscription], sort: Sort, most: usize) -> (Vec<ScreenTask>, usize) {
    let (mut tasks, mut others) = (Vec::new(), 0);
    for screen in screens::each_mut(all) {
        match sort_of(screen) == Some(sort) && tasks.len() < most {
            true => tasks.push(screens::task(screen)),
            false => others += screens::bytes(screen.iter()),
        }
    }
    (tasks, MAX_SCREEN_BYTES.saturating_sub(others))
}

/// Returns where the feed must take the subset up, if it now can.
fn take_in(
    outcome: Outcome,
    subscription: &mut Subscription,
    (catalog, role): (&Arc<Catalog>, &str),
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
        Outcome::Answered(view, watch) => {
            subscription.set_view(view);
            subscription.hold(watch.node.clone().map_or(Held::Nothing, Held::Node));
            subscription.phase = Phase::Loading(Cut::at(Lsn(0)));
            subscription.watch.replace(watch).into_iter().for_each(|earlier| earlier.discard());
            return Ok(None);
        }
        Outcome::Rebound(view) => {
            subscription.start_as(view);
            return Ok(None);
        }
        Outcome::Refused(refusal) => {
            return subscription.fall_back(catalog, role, refusal).map(|()| None);
        }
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
        let view = match subscription.view().under(catalog, &subscription.selection, role) {
            Ok(view) => view,
            Err(refusal) => subscription
                .fall_back(catalog, role, refusal)
                .map(|()| subscription.view().clone())?,
        };
        subscription.announce(view, out);
    }
    Ok(())
}
