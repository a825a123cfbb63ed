//! A connection's subsets, and what a change of catalog or a gap in the stream means for them.

use super::filter_state::{Quota, cost_bytes};
use super::interests::InterestIndex;
use super::job::Ticket;
use super::kind::Interruption;
use super::member::{Held, MemberStep, Next};
use super::subscription::{Circumstances, Owed, Phase, SLOW_TICKS, Subscription, Waiting};
use super::{screens, watch};
use crate::access::{Identity, Signer};
use crate::catalog::{Catalog, TableOid};
use crate::filter::Path;
use crate::log::{Block, Commit, Part};
use crate::offload::{JSON_BYTES_PER_BYTE, aside};
use crate::protocol::{Code, Lsn, MAX_SCREEN_BYTES, ProtocolError, Ready, Response, SubsetId};
use crate::query::Freshness;
use crate::screen::Delta;
use crate::server::transport::outbox::Outbox;
use jiff::tz::Offset;
use serde_json::value::RawValue;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

pub struct Subscriptions {
    /// Counts up.
    pub edits: u64,
    pub quota: Quota,
    /// Postgres's time at the last `SUBSCRIBE`, if that asked for numbers.
    pub numbered_at: Option<jiff::Timestamp>,
    pub options: Options,
    role: String,
    all: Vec<Subscription>,
    pub interests: InterestIndex,
    /// The tables whose changes some filter must see before they are sent.
    prescanned: HashSet<TableOid>,
    /// The parents that filters need for changes to each table, with the subset's place.
    paths: Vec<((TableOid, Path), usize)>,
    /// Every view is known to hold under this catalog.
    valid_under: Option<Arc<Catalog>>,
    needs: Needs,
    are_all_live: bool,
    is_any_in_a_step: bool,
    has_screens: bool,
    has_queried: bool,
    /// The catalog that every view was bound under, for this role.
    bound_under: Option<Arc<Catalog>>,
    /// Of all subsets together.
    text_bytes: usize,
    /// [`cost_bytes`] of the costliest filter.
    filter_bytes: usize,
}

/// What the last `SUBSCRIBE` asked for.
#[derive(Default, Clone, Copy)]
pub struct Options {
    pub patches: bool,
    pub alter: bool,
    pub conditions: bool,
    /// A `READY` leaves out the subsets of which it has nothing new to say.
    pub is_incremental: bool,
}

/// What must happen before the feed can go on.
#[derive(Default, Clone, Copy, PartialEq)]
pub struct Needs {
    /// A waiting subset holds it.
    pub job: bool,
    pub revalidation: bool,
    pub step: Option<Commit>,
}

impl Needs {
    pub fn any(self) -> bool {
        self != Needs::default()
    }
}

/// The moment for which subsets are reviewed.
#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    Before(&'a Part),
    /// The end of the log, where loading subsets are not yet due.
    Head,
    Ready,
}

impl Subscriptions {
    pub fn new(role: String, quota: Quota) -> Subscriptions {
        Subscriptions {
            edits: 0,
            quota,
            numbered_at: None,
            options: Options::default(),
            role,
            all: Vec::new(),
            interests: InterestIndex::default(),
            prescanned: HashSet::new(),
            valid_under: None,
            needs: Needs::default(),
            are_all_live: true,
            is_any_in_a_step: false,
            has_screens: false,
            has_queried: false,
            paths: Vec::new(),
            bound_under: None,
            text_bytes: 0,
            filter_bytes: 0,
        }
    }

    pub fn set_identity(&mut self, earlier: &Identity, identity: &Identity, out: &mut Outbox) {
        self.role = identity.role.clone();
        self.numbered_at.take_if(|_| !identity.may_replay);
        let (is_same_user, is_renewal) =
            (earlier.user() == identity.user(), identity.renews(earlier));
        self.edit(|all| {
            for subscription in all {
                subscription.doubt_claims();
                if !is_same_user || (subscription.reads_claims() && !is_renewal) {
                    subscription.leave_job();
                }
                if subscription.view().is_queried() && earlier.actor() != identity.actor() {
                    subscription.leave_job();
                    watch::await_answer(std::slice::from_mut(subscription), out);
                }
            }
        });
    }

    pub fn queried(&self) -> impl Iterator<Item = &Subscription> {
        let all = if self.has_queried { self.all.as_slice() } else { &[] };
        all.iter().filter(|subscription| subscription.view().is_queried())
    }

    /// Has each queried screen wait whose answer is another. So does each whose rows are not as fresh as
    /// is wanted, if it `is_late`, and then without holding anything up.
    pub fn poll_queried(&mut self, wanted: Freshness, is_late: bool, out: &mut Outbox) {
        if !self.has_queried {
            return;
        }
        let mut is_edited = false;
        for screen in screens::each_mut(&mut self.all) {
            let is_stale = |it: &Subscription| {
                it.is_live() && it.watch.as_ref().is_some_and(|it| !it.freshness.meets(wanted))
            };
            let has_news = watch::has_news(screen, wanted);
            if has_news || (is_late && screen.iter().any(is_stale)) {
                watch::await_answer(screen, out);
                let waiting =
                    screen.iter_mut().filter_map(Subscription::waiting_mut).filter(|_| !has_news);
                waiting.for_each(|waiting| waiting.ticks = SLOW_TICKS);
                is_edited = true;
            }
        }
        if is_edited {
            self.edit(|_| {});
        }
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Waiting> {
        let all = if self.are_all_live { &[] } else { self.all.as_slice() };
        all.iter().filter_map(Subscription::waiting)
    }

    /// For what concerns only waiting subsets, and so no index. Returns false if the ticket is void.
    pub fn with_ticket(&mut self, ticket: &Ticket, change: impl FnMut(&mut Subscription)) -> bool {
        let holders =
            self.all.iter_mut().filter(|subscription| subscription.ticket() == Some(ticket));
        let is_held = holders.map(change).count() > 0;
        self.needs.job = self.needs.job && self.all.iter().any(Subscription::holds_the_feed);
        is_held
    }

    /// The parents that it takes to pass the block on, each with whether its subset can wait for them.
    pub fn paths_for(&self, block: &Block, position: Lsn) -> HashMap<(TableOid, Path), bool> {
        let mut paths = HashMap::new();
        for (path, place) in self.paths.iter().filter(|(path, _)| block.tables.contains(&path.0)) {
            let subscription = self.get(*place);
            if block.parts.last().is_some_and(|last| subscription.lacks(&last.commit, position)) {
                *paths.entry(path.clone()).or_default() |= !subscription.kind.holds_rows();
            }
        }
        paths
    }

    pub fn fetches_parents(&self) -> bool {
        !self.paths.is_empty()
    }

    /// These cannot follow the transaction within the stream, each for its reason. If that has happened
    /// to one before, all with sets go along, so that they are next exact at the same position.
    pub fn fall_behind(
        &mut self,
        mut causes: HashMap<SubsetId, ProtocolError>,
        commit: &Commit,
        position: Lsn,
        out: &mut Outbox,
    ) {
        if causes.is_empty() {
            return;
        }
        let is_again = self
            .iter()
            .any(|subscription| subscription.setbacks > 0 && causes.contains_key(&subscription.id));
        self.retain(out, |subscription, _, out| {
            let goes_along = is_again
                && subscription.kind.holds_rows()
                && subscription.member.is_none()
                && subscription.waiting().is_none()
                && subscription
                    .filter_state
                    .yet_to_step(commit)
                    .is_some_and(|filter| !filter.sets.is_empty());
            let along =
                || goes_along.then(|| Code::Unavailable.because("another subset fell behind"));
            // One that goes along may be anywhere, since the feed can have gone back for it.
            let reached =
                if causes.contains_key(&subscription.id) { commit.just_before() } else { Lsn(0) };
            let Some(cause) = causes.remove(&subscription.id).or_else(along) else { return Ok(()) };
            if subscription.lacks(commit, position) {
                subscription.note_amendment_at(commit);
            }
            let position = subscription.holds_up_to(position).max(reached);
            subscription.interrupt(Interruption::Behind(cause), position, out).map(drop)
        });
    }

    /// Once all up to `lsn` has been sent.
    pub fn end_steps(&mut self, lsn: Lsn) {
        if self.is_any_in_a_step {
            self.edit(|all| {
                all.iter_mut().for_each(|subscription| subscription.filter_state.end_step(lsn))
            });
        }
    }

    /// Each member is given by its place, and with whether the transaction touches its sets.
    pub fn await_screens(&mut self, commit: Commit, members: impl Iterator<Item = (usize, bool)>) {
        for (place, touches_sets) in members {
            if let Some(member) = &mut self.all[place].member {
                member.step = MemberStep::Awaited { commit, touches_sets };
            }
        }
        screens::drop_partial_work(&mut self.all);
        self.note_awaited_step();
    }

    /// For each screen, by the id of its first member.
    pub fn note_next(&mut self, mut found: HashMap<SubsetId, Vec<Next>>) {
        for screen in screens::each_mut(&mut self.all) {
            let nexts = found.remove(&screen[0].id).into_iter().flatten();
            for (member, next) in screen.iter_mut().flat_map(|it| &mut it.member).zip(nexts) {
                member.step = MemberStep::Found(next.into());
            }
        }
        self.note_awaited_step();
    }

    fn note_awaited_step(&mut self) {
        let mut fed = self.all.iter().filter(|subscription| subscription.waiting().is_none());
        self.needs.step = fed.find_map(Subscription::awaited_step);
    }

    /// Those members that the transaction changes, each with how.
    pub fn deltas(&self, commit: &Commit) -> impl Iterator<Item = (&Subscription, &Delta)> {
        let all = if self.has_screens { self.all.as_slice() } else { &[] };
        all.iter().filter_map(|subscription| match &subscription.member.as_ref()?.step {
            MemberStep::Found(next)
                if next.lsn == commit.lsn && subscription.waiting().is_none() =>
            {
                (!next.delta.is_empty()).then_some((subscription, &*next.delta))
            }
            _ => None,
        })
    }

    /// Once the transaction's deltas have been sent. Few of them need more than the index mended.
    pub fn advance_screens(&mut self, commit: &Commit, out: &mut Outbox) {
        if !self.has_screens {
            return;
        }
        let (mut transitions, mut is_any_found) = (HashMap::new(), false);
        for subscription in
            self.all.iter_mut().filter(|it| it.has_found(commit) && it.waiting().is_none())
        {
            let step = subscription.member.as_mut().map(|member| std::mem::take(&mut member.step));
            let Some(MemberStep::Found(next)) = step else { continue };
            subscription.hold(Held::Node(next.node));
            transitions
                .extend(next.transition.map(|transition| (subscription.id.clone(), transition)));
            is_any_found = true;
        }
        if !is_any_found {
            return;
        } else if transitions.is_empty() && screens::bytes(self.iter()) <= MAX_SCREEN_BYTES {
            self.edits += 1;
            return self.interests.update(&self.all);
        }
        let quota = self.quota.clone();
        self.retain(out, |subscription, _, _| {
            let Some(transition) = transitions.remove(&subscription.id) else { return Ok(()) };
            subscription.filter_state.step(transition, commit.lsn, &quota)?;
            subscription.filter_state.end_step(commit.lsn);
            Ok(())
        });
    }

    pub fn all(&self) -> &[Subscription] {
        &self.all
    }

    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.all.iter()
    }

    pub fn get(&self, place: usize) -> &Subscription {
        &self.all[place]
    }

    /// Whether a transaction of this block means nothing to the subsets but by its changes.
    pub fn may_skip_parts_of(&self, block: &Block) -> bool {
        let is_plain = !block.has_gaps && !block.ends_inside_a_transaction();
        is_plain && self.is_valid_under(&block.catalog) && !self.needs.any()
    }

    fn is_valid_under(&self, catalog: &Arc<Catalog>) -> bool {
        self.valid_under.as_ref().is_some_and(|valid| Arc::ptr_eq(valid, catalog))
    }

    /// Indexing them, or signing their handles, costs no more than binding this much SQL.
    pub fn upkeep_bytes(&self) -> usize {
        self.text_bytes / JSON_BYTES_PER_BYTE
    }

    pub fn filter_bytes(&self) -> usize {
        self.filter_bytes
    }

    /// What a review under this catalog would have to bind again.
    pub fn unbound_bytes(&self, catalog: &Arc<Catalog>) -> usize {
        let is_bound = self.bound_under.as_ref().is_some_and(|bound| Arc::ptr_eq(bound, catalog));
        if is_bound { 0 } else { self.text_bytes }
    }

    pub fn any_is_loading(&self) -> bool {
        !self.are_all_live && self.iter().any(Subscription::is_loading)
    }

    pub fn needs(&self) -> Needs {
        self.needs
    }

    pub fn needs_prescan(&self, block: &Block, part: &Part) -> bool {
        !self.prescanned.is_empty()
            && (part.more || block.tables.iter().any(|table| self.prescanned.contains(table)))
    }

    /// Loading subsets have had all that they lacked up to here, which no rewinding must repeat.
    pub fn note_amended(&mut self, lsn: Lsn) {
        for subscription in &mut self.all {
            if let Phase::Loading(cut) = &mut subscription.phase {
                cut.extend_to(lsn);
            }
        }
    }

    pub fn any_loading_lacks(&self, commit: &Commit, position: Lsn) -> bool {
        !self.are_all_live
            && self
                .iter()
                .any(|subscription| !subscription.is_live() && subscription.lacks(commit, position))
    }

    pub fn edit<T>(&mut self, change: impl FnOnce(&mut Vec<Subscription>) -> T) -> T {
        // The change may free every subset, or bind it again.
        let outcome = aside(self.upkeep_bytes(), || change(&mut self.all));
        self.all.shrink_to_fit();
        screens::drop_partial_work(&mut self.all);
        self.has_screens = self.all.iter().any(|subscription| subscription.member.is_some());
        self.has_queried = self.all.iter().any(|subscription| subscription.view().is_queried());
        self.edits += 1;
        self.text_bytes = self.iter().map(Subscription::text_bytes).sum();
        let filters = self.iter().filter_map(|subscription| subscription.filter_state.filter());
        self.filter_bytes = filters.map(cost_bytes).max().unwrap_or(0);
        let all = &self.all;
        let fed = || all.iter().enumerate().filter(|(_, subscription)| subscription.is_fed());
        self.bound_under =
            fed().next().map(|(_, first)| first.view().catalog().clone()).filter(|catalog| {
                fed().all(|(_, subscription)| subscription.view().is_under(catalog, &self.role))
            });
        (self.prescanned, self.paths) = Default::default();
        for (place, subscription) in fed() {
            if subscription.member.is_some() {
                self.prescanned.extend(subscription.view().tables().map(|table| table.oid));
                continue;
            }
            let Some(filter) = subscription.filter_state.filter() else { continue };
            let own = (filter.program.can_fault || filter.fetches_parents())
                .then_some(&filter.program.main);
            let levels = filter.program.sets.iter().chain(own);
            self.prescanned.extend(levels.map(|level| level.source.table.oid));
            self.paths.extend(filter.all_paths().map(|path| (path, place)));
        }
        self.needs = Needs {
            job: self.all.iter().any(Subscription::holds_the_feed),
            revalidation: self.all.iter().any(Subscription::awaits_revalidation),
            step: fed().find_map(|(_, subscription)| subscription.awaited_step()),
        };
        self.is_any_in_a_step =
            all.iter().any(|subscription| subscription.filter_state.is_in_a_step());
        self.are_all_live = self.all.iter().all(Subscription::is_live);
        self.valid_under = None;
        aside(self.upkeep_bytes(), || self.interests.update(&self.all));
        outcome
    }

    /// Ends, with an `ERROR`, each subset for which `visit` fails.
    pub fn retain(
        &mut self,
        out: &mut Outbox,
        mut visit: impl FnMut(&mut Subscription, &str, &mut Outbox) -> Result<(), ProtocolError>,
    ) {
        let role = self.role.clone();
        self.edit(|all| {
            all.retain_mut(|subscription| {
                let outcome = visit(subscription, &role, out);
                outcome
                    .map_err(|refusal| {
                        out.push(&Response::error(Some(subscription.id.clone()), refusal))
                    })
                    .is_ok()
            });
            screens::align(all, out);
        });
    }

    pub fn ready(
        &mut self,
        signer: &Signer,
        lsn: Lsn,
        reference: Option<Box<RawValue>>,
    ) -> Response {
        let (mut handles, mut conditions, mut covers) =
            (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        aside(self.upkeep_bytes(), || {
            for subscription in &mut self.all {
                let Some(receipt) = subscription.receipt(&self.role) else { continue };
                if let Some(watch) =
                    subscription.watch.as_mut().filter(|it| it.told < it.freshness.lsn)
                {
                    watch.told = watch.freshness.lsn;
                    covers.insert(subscription.id.clone(), watch.told);
                }
                if subscription.told.replace(receipt) != Some(receipt)
                    || !self.options.is_incremental
                {
                    handles.insert(
                        subscription.id.clone(),
                        signer.sign(&subscription.selection, receipt),
                    );
                    let condition =
                        self.options.conditions.then(|| subscription.take_description());
                    conditions
                        .extend(condition.flatten().map(|json| (subscription.id.clone(), json)));
                }
            }
        });
        Response::Ready(Ready {
            lsn,
            history: signer.history,
            handles,
            conditions,
            covers,
            time: self.numbered_at.map(|time| time.display_with_offset(Offset::UTC).to_string()),
            reference,
        })
    }

    pub fn needs_review(
        &self,
        catalog: &Arc<Catalog>,
        occasion: Occasion<'_>,
        position: Lsn,
    ) -> bool {
        let is_valid = self.is_valid_under(catalog);
        match occasion {
            Occasion::Before(part) if is_valid && part.gaps.is_empty() => false,
            Occasion::Before(part) => {
                self.iter().any(|subscription| subscription.lacks(&part.commit, position))
            }
            Occasion::Head | Occasion::Ready => !is_valid,
        }
    }

    /// Takes each subset up under this catalog, if that is due for it on this occasion.
    pub fn review(
        &mut self,
        catalog: &Arc<Catalog>,
        occasion: Occasion<'_>,
        position: Lsn,
        out: &mut Outbox,
    ) -> Owed {
        let (mut owed, mut all_valid, may_alter) = (Owed::Nothing, true, self.options.alter);
        self.retain(out, |subscription, role, out| {
            let part = if let Occasion::Before(part) = occasion { Some(part) } else { None };
            let gaps = || part.iter().flat_map(|part| &part.gaps);
            let circumstances = Circumstances {
                is_due: match occasion {
                    _ if !subscription.is_fed() => return Ok(()),
                    Occasion::Before(part) => subscription.lacks(&part.commit, position),
                    Occasion::Head => subscription.is_live(),
                    Occasion::Ready => true,
                },
                has_gap: gaps().any(|gap| subscription.falls_into(gap)),
                may_alter: may_alter
                    && gaps().all(|gap| gap.table != subscription.view().table.oid),
                is_before_changes: part.is_some(),
            };
            match subscription.review((catalog, role), circumstances, position, out)? {
                Some(its_own) => owed = owed.max(its_own),
                None => all_valid = false,
            }
            Ok(())
        });
        self.valid_under = all_valid.then(|| catalog.clone());
        owed
    }
}
