//! Drives a connection's feed, and says when its subsets are ready.

use super::Action;
use super::jobs::{Jobs, is_slow};
use crate::access::{Identity, Signer, View};
use crate::catalog::Catalog;
use crate::fanout::Head;
use crate::filter::Directory;
use crate::log::{Block, Commit, Cut, Offset};
use crate::offload::SMALL_BYTES;
use crate::protocol::{Lsn, ResetReason, SubsetId};
use crate::query::Freshness;
use crate::server::subset::feed::{Feed, Pause};
use crate::server::subset::filter_state::{FilterState, Quota};
use crate::server::subset::job::{Horizon, Report, Revalidated, Step, Steps, Ticket};
use crate::server::subset::screens;
use crate::server::subset::subscription::{Need, Owed, Phase, SLOW_TICKS, Subscription, Waiting};
use crate::server::subset::subscriptions::{Occasion, Subscriptions};
use crate::server::transport::frames::SnapshotFrames;
use crate::server::transport::outbox::Outbox;
use crate::turns::User;
use serde_json::value::RawValue;
use std::collections::HashMap;
use std::sync::Arc;

/// While subsets wait, further `SUBSCRIBE`s are taken only up to this many.
const MAX_UNANSWERED: usize = 4;
/// After this, a queried subset that holds up an answer is marked as loading instead.
const LATE_TICKS: u32 = 3;

pub struct Subscriber {
    pub feed: Feed,
    jobs: Jobs,
    /// What the feed is reading towards. It stays put until reached, so that it is reached.
    pub target: Head,
    pub has_subscribed: bool,
    /// With those, a position past their epoch's end would pass for one that a restore has undone.
    has_old_handles: bool,
    pub user: User,
    /// The blocks at hand come under a catalog for which this much text must be bound again.
    unbound_bytes: usize,
    /// What live queried subsets must have before an answer or a `READY`, and for how many ticks some lacked it.
    awaited: (Freshness, u32),
}

/// What a `SUBSCRIBE` comes to.
pub struct Admitted {
    pub subscriptions: Vec<Subscription>,
    /// Where those that resume need the log from.
    pub start: Option<Offset>,
    /// The client's position, if it resumes anything, and whether some handle is of an earlier epoch.
    pub resumed: Option<(Lsn, bool)>,
    /// `None` for a replay, which is answered where it starts.
    pub horizon: Option<Horizon>,
    pub reference: Option<Box<RawValue>>,
}

impl Subscriber {
    pub fn new(signer: Signer, head: Head, identity: &Identity, quota: Quota) -> Subscriber {
        let subscriptions = Subscriptions::new(identity.role.clone(), quota);
        Subscriber {
            feed: Feed::new(signer, subscriptions, head.offset, head.lsn()),
            jobs: Jobs::default(),
            target: head,
            has_subscribed: false,
            has_old_handles: false,
            user: identity.user(),
            unbound_bytes: 0,
            awaited: Default::default(),
        }
    }

    pub fn position(&self) -> Lsn {
        self.feed.position
    }

    /// Whether other messages may be sent now.
    pub fn is_between_transactions(&self) -> bool {
        !self.feed.is_in_transaction()
    }

    /// Whether all that is under way is a wait that can be overtaken, so that the subsets or the user
    /// may change.
    pub fn is_settled(&self) -> bool {
        self.is_between_transactions()
            && !self.feed.subscriptions.needs().any()
            && self.are_waits_overtaken()
            && !self.is_goal_due()
            && self.feed.owed_readies.is_empty()
    }

    pub fn has_room_for_a_request(&self) -> bool {
        self.feed.goal.as_ref().is_none_or(|goal| goal.references.len() < MAX_UNANSWERED)
    }

    /// Whether all that a write at `lsn` did to the subsets has been sent, or would take too long.
    pub fn has_shown(&self, lsn: Lsn) -> bool {
        let is_amended_by_it = |subscription: &Subscription| {
            subscription.amended_at == Some(lsn)
                && !subscription.waiting().is_some_and(Waiting::is_locked)
        };
        let subscriptions = &self.feed.subscriptions;
        let is_reload_near = subscriptions.iter().any(|subscription| subscription.is_reloading)
            && !subscriptions.waiting().any(|waiting| waiting.is_locked() || is_slow(waiting));
        let is_unsent = |subscription: &Subscription| match subscription.waiting() {
            Some(waiting) => waiting.ticks < SLOW_TICKS && self.is_stale(subscription),
            None => subscription.is_loading() || self.is_stale(subscription),
        };
        lsn <= self.position()
            && !is_reload_near
            && !subscriptions.iter().any(is_amended_by_it)
            && !subscriptions.queried().any(is_unsent)
    }

    /// Queried subsets that are loaded from now on must be so fresh, and with `is_for_all` the live ones too.
    pub fn want(&mut self, freshness: Freshness, is_for_all: bool) {
        self.jobs.wanted = self.jobs.wanted.max(freshness);
        if is_for_all {
            self.awaited = (self.awaited.0.max(freshness), 0);
        }
    }

    fn is_stale(&self, subscription: &Subscription) -> bool {
        subscription.watch.as_ref().is_some_and(|watch| !watch.freshness.meets(self.awaited.0))
    }

    /// Whether a queried subset passes for current, and may lack what is awaited.
    pub fn awaits_a_query(&self) -> bool {
        self.feed.subscriptions.queried().any(|it| it.waiting().is_none() && self.is_stale(it))
    }

    /// Before its first `READY`, only if it resumed something, and in the same epoch.
    pub fn may_hear_progress(&self) -> bool {
        let is_any_live = || self.feed.subscriptions.iter().any(Subscription::is_live);
        let is_awaited = self.feed.goal.is_some() || self.wants_ticks();
        !self.feed.subscriptions.needs().job
            && (!is_awaited || (!self.has_old_handles && is_any_live()))
    }

    pub fn wants_ticks(&self) -> bool {
        self.feed.subscriptions.waiting().next().is_some()
    }

    pub fn set_identity(&mut self, earlier: &Identity, identity: &Identity, out: &mut Outbox) {
        (self.user, self.jobs.have_old_claims) = (identity.user(), self.wants_ticks());
        self.jobs.present = None;
        self.feed.subscriptions.set_identity(earlier, identity, out);
    }

    /// For claims that take effect before their position: changes go on only if they stay the same.
    pub fn pin_changes_only(&mut self) {
        self.feed.subscriptions.edit(|all| {
            for Subscription { filter_state, kind, .. } in all {
                if !kind.holds_rows() && filter_state.known().is_some_and(|known| known.is_doubted)
                {
                    *filter_state = FilterState::Unknown { expected: Some(filter_state.digest()) };
                }
            }
        });
    }

    pub fn admit(&mut self, admitted: Admitted, out: &mut Outbox) {
        let Admitted { subscriptions, start, resumed, horizon, reference } = admitted;
        start.into_iter().for_each(|start| self.feed.rewind(start));
        if let Some(resumed) = resumed {
            (self.feed.position, self.has_old_handles) = resumed;
        }
        self.feed.subscriptions.edit(|all| {
            *all = subscriptions;
            // Those of a screen that resumes. Until they are told, they would hold the feed.
            for subscription in all.iter_mut() {
                if let Some(Waiting {
                    need: Need::Difference { from, .. }, is_trusted: true, ..
                }) = subscription.waiting()
                {
                    subscription.await_difference(from.clone(), out);
                }
            }
            screens::align(all, out);
        });
        let has_screens_due =
            self.feed.subscriptions.iter().any(|it| it.member.is_some() && it.waiting().is_some());
        self.jobs.present = horizon.filter(|_| has_screens_due);
        match horizon {
            Some(horizon) => self.feed.aim_at(horizon).references.push(reference),
            None => {
                let subscriptions = self.feed.subscriptions.iter();
                subscriptions
                    .for_each(|subscription| out.push(&subscription.reset(ResetReason::New)));
                self.feed.owed_readies.push(reference);
            }
        }
    }

    pub fn accept(&mut self, blocks: Vec<Arc<Block>>) {
        let unbound =
            blocks.iter().map(|block| self.feed.subscriptions.unbound_bytes(&block.catalog));
        self.unbound_bytes = unbound.max().unwrap_or(0);
        self.feed.accept(blocks);
    }

    /// The next [`Subscriber::advance`] costs no more than binding this much SQL.
    pub fn cost_bytes(&self, head: &Head) -> usize {
        let subscriptions = &self.feed.subscriptions;
        match self.feed.wants_blocks_from() {
            Some(cursor) if cursor < head.offset => 0,
            Some(_) => subscriptions.unbound_bytes(&head.catalog),
            None if self.feed.is_at_a_costly_row => SMALL_BYTES,
            None => self.unbound_bytes.max(subscriptions.filter_bytes()),
        }
    }

    /// Does one batch of work.
    pub fn advance(
        &mut self,
        (head, directory): (&Head, &Directory),
        identity: &Arc<Identity>,
        out: &mut Outbox,
    ) -> Action {
        if self.is_between_transactions() {
            let (wanted, ticks) = self.awaited;
            self.feed.subscriptions.poll_queried(wanted, ticks >= LATE_TICKS, out);
            if let Some(action) = self.next_need(identity) {
                return action;
            }
        }
        if let Some(cursor) = self.feed.wants_blocks_from() {
            if cursor >= self.target.offset || self.target.lsn() < self.position() {
                self.target = head.clone();
            }
            if cursor < self.target.offset {
                return Action::Read(cursor..self.target.offset);
            }
        }
        let due_after =
            self.feed.goal.as_ref().filter(|_| self.is_goal_due()).map(|goal| goal.horizon.lsn);
        match self.feed.pump(directory, due_after, out) {
            Pause::Tired => return Action::Yield,
            Pause::NeedsParents(request) => return Action::FindParents(Box::new(request)),
            Pause::Exact if self.is_goal_due() => self.send_readies(out),
            Pause::Exact | Pause::Other => {}
        }
        if self.feed.wants_blocks_from() != Some(self.target.offset)
            || self.feed.subscriptions.needs().any()
        {
            return Action::Continue;
        }

        let has_passed = |horizon: Horizon| {
            self.target.lsn() >= horizon.lsn && self.target.progress.reflected >= horizon.announced
        };
        let is_ready = self.is_goal_due()
            && self.feed.goal.as_ref().is_some_and(|goal| has_passed(goal.horizon));
        let occasion = if is_ready { Occasion::Ready } else { Occasion::Head };
        let occasion = (self.target.lsn() >= self.position()).then_some(occasion);
        let (was_due, was_loading) = (self.is_goal_due(), self.feed.subscriptions.any_is_loading());
        self.feed.arrive(&self.target, occasion, out);
        if matches!(occasion, Some(Occasion::Ready))
            && self.is_goal_due()
            && !self.feed.subscriptions.needs().any()
        {
            self.send_readies(out);
        }
        // An answer that came while its subset was loading has woken no one since.
        let subscriptions = &self.feed.subscriptions;
        let must_poll = was_loading
            && !subscriptions.any_is_loading()
            && subscriptions.queried().next().is_some();
        let is_done = !must_poll
            && !subscriptions.needs().any()
            && !self.jobs.can_start(&self.feed.subscriptions)
            && (was_due || !self.is_goal_due());
        if is_done {
            Action::Park { wants_every_head: self.is_goal_due() }
        } else {
            Action::Continue
        }
    }

    fn next_need(&mut self, identity: &Arc<Identity>) -> Option<Action> {
        let needs = self.feed.subscriptions.needs();
        if needs.revalidation {
            Some(Action::Revalidate)
        } else if let Some(job) = self.jobs.start_next(&mut self.feed.subscriptions, identity) {
            Some(Action::Start(Box::new(job)))
        } else if needs.job {
            Some(Action::Hold)
        } else {
            needs.step.map(|commit| Action::Step(Box::new(commit)))
        }
    }

    pub fn revalidated(&mut self, mut outcomes: HashMap<SubsetId, Revalidated>, out: &mut Outbox) {
        let (quota, position) = (self.feed.subscriptions.quota.clone(), self.position());
        let mut owed = Owed::Nothing;
        self.feed.subscriptions.retain(out, |subscription, _, out| {
            let Some(Revalidated { filter, interruption }) = outcomes.remove(&subscription.id)
            else {
                return Ok(());
            };
            match (filter, subscription.filter_state.known_mut()) {
                (Some(filter), _) => subscription.set_filter(filter, &quota)?,
                (None, Some(known)) => known.is_doubted = false,
                (None, None) => {}
            }
            if let Some(interruption) = interruption {
                let position = subscription.holds_up_to(position);
                owed = owed.max(subscription.interrupt(interruption, position, out)?);
            }
            Ok(())
        });
        self.feed.owe(owed);
    }

    pub fn stepped(
        &mut self,
        commit: &Commit,
        Steps { mut of_sets, of_screens, failures }: Steps,
        out: &mut Outbox,
    ) {
        self.feed.subscriptions.note_next(of_screens);
        self.feed.subscriptions.fall_behind(failures, commit, self.feed.position, out);
        if of_sets.is_empty() {
            return;
        }
        let (quota, mut is_amended) = (self.feed.subscriptions.quota.clone(), false);
        self.feed.subscriptions.retain(out, |subscription, _, out| {
            let step =
                of_sets.remove(&subscription.id).filter(|_| subscription.waiting().is_none());
            let Some(Step { transition, memberships }) = step else { return Ok(()) };
            subscription.filter_state.step(transition, commit.lsn, &quota)?;
            if let Some(memberships) = &memberships {
                let mut frames = SnapshotFrames::announced(subscription.id.clone());
                for change in memberships.iter() {
                    frames.put_or_remove(
                        subscription.shape(),
                        change.row.row(),
                        change.is_gained,
                        out,
                    );
                }
                frames.flush(out);
            }
            if memberships.is_some() || !subscription.is_live() {
                subscription.note_amendment_at(commit);
                (subscription.phase, is_amended) =
                    (Phase::Loading(Cut::at(commit.just_before())), true);
            }
            Ok(())
        });
        if is_amended {
            self.feed.aim_at(Horizon::at(commit.lsn));
        }
    }

    /// Call between transactions, like [`Subscriber::report`]. `catalog` is the latest.
    pub fn tick(&mut self, catalog: &Arc<Catalog>, out: &mut Outbox) {
        self.awaited.1 += u32::from(self.awaits_a_query());
        self.jobs.tick(&mut self.feed, catalog, out);
    }

    pub fn report(&mut self, report: Report, catalog: &Arc<Catalog>, out: &mut Outbox) {
        let subscriptions = &mut self.feed.subscriptions;
        match report {
            Report::Started(ticket, view) => {
                subscriptions.with_ticket(&ticket, |own| own.announce(View::clone(&view), out));
            }
            Report::MemberStarted(ticket, id, view, reason) => {
                subscriptions.with_ticket(&ticket, |member| {
                    if member.id == id {
                        member.start_over(reason);
                        member.announce(View::clone(&view), out);
                    }
                });
            }
            Report::Done(ticket, outcome) => self.jobs.note_outcome(ticket, None, *outcome),
            Report::ScreenDone(ticket, outcomes) => {
                for (id, outcome) in outcomes {
                    self.jobs.note_outcome(ticket.clone(), Some(id), outcome);
                }
            }
            Report::Ended(id) => self.jobs.end(id, &mut self.feed, catalog, out),
        }
    }

    /// Whether frames that a job has made are still to be sent.
    pub fn takes_frames(&mut self, ticket: &Ticket) -> bool {
        let note =
            |own: &mut Subscription| own.waiting_mut().into_iter().for_each(Waiting::note_frames);
        self.feed.subscriptions.with_ticket(ticket, note)
    }

    /// A client that sends no `ref` would take any `READY` for its answer, so only a lock is reason
    /// enough to send it one early.
    fn are_waits_overtaken(&self) -> bool {
        let references = || self.feed.goal.iter().flat_map(|goal| &goal.references);
        let mut waiting = self.feed.subscriptions.waiting();
        waiting.all(|waiting| {
            waiting.is_locked() || (is_slow(waiting) && references().all(Option::is_some))
        })
    }

    fn is_goal_due(&self) -> bool {
        self.feed.goal.is_some()
            && self.are_waits_overtaken()
            && (self.can_answer() || self.feed.subscriptions.any_is_loading())
    }

    /// Whether every subset has, or is about to have, all that was committed before the `SUBSCRIBE`s.
    fn can_answer(&self) -> bool {
        let is_asked = || self.feed.goal.as_ref().is_some_and(|goal| !goal.references.is_empty());
        !(self.wants_ticks() || (self.awaits_a_query() && is_asked()))
    }

    /// While subsets wait, the others get a `READY` that answers no `SUBSCRIBE`.
    fn send_readies(&mut self, out: &mut Outbox) {
        let horizon = self.feed.goal.as_ref().map_or(Lsn(0), |goal| goal.horizon.lsn);
        (self.feed.position, self.has_old_handles) = (self.position().max(horizon), false);
        let is_answer = self.can_answer();
        let references =
            self.feed.goal.take_if(|_| is_answer).map(|goal| goal.references).unwrap_or_default();
        let unasked = references.is_empty().then_some(None);
        references
            .into_iter()
            .chain(unasked)
            .for_each(|reference| self.feed.send_ready(reference, out));
    }
}
