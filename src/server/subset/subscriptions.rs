//! A connection's subsets, and what a change of catalog or a gap in the stream means for them.

use super::filter_state::{Quota, cost_bytes};
use super::subscription::{Phase, Subscription};
use crate::access::Signer;
use crate::catalog::{Catalog, TableOid};
use crate::filter::{Directory, Filter, Index, Interest, MAX_PROBED_BYTES, Place};
use crate::log::{Block, Change, Commit, Part};
use crate::offload::{JSON_BYTES_PER_BYTE, aside};
use crate::protocol::{Code, Lsn, Ready, Refusal, ResetReason, Response};
use crate::server::transport::outbox::Outbox;
use jiff::tz::Offset;
use serde_json::value::RawValue;
use std::collections::HashSet;
use std::sync::Arc;

/// With no more interests than this, trying each subset is as quick as an index.
const FEW_INTERESTS: usize = 4;
/// With fewer than this, reading a block is as quick as looking it up.
const FEW_PARTS: usize = 4;
/// Reading this much of one transaction takes longer than a lookup.
const BYTES_PER_LOOKUP: usize = 4 << 10;

pub struct Subscriptions {
    /// Counts up.
    pub edits: u64,
    pub quota: Quota,
    /// Postgres's time at the last `SUBSCRIBE`, if that asked for numbers.
    pub numbered_at: Option<jiff::Timestamp>,
    role: String,
    all: Vec<Subscription>,
    /// Every subset's, with its place in `all`.
    interests: Vec<(Arc<Interest>, usize)>,
    /// `None` while there are few interests, and `tables` has the table of each.
    index: Option<Box<Index<usize>>>,
    tables: Vec<(TableOid, usize)>,
    have_interests_changed: bool,
    /// The tables whose changes some filter must see before they are sent.
    prescanned: HashSet<TableOid>,
    /// Every view is known to hold under this catalog.
    valid_under: Option<Arc<Catalog>>,
    needs: Needs,
    are_all_live: bool,
    /// The catalog that every view was bound under, for this role.
    bound_under: Option<Arc<Catalog>>,
    /// Of all subsets together.
    text_bytes: usize,
    /// [`cost_bytes`] of the costliest filter.
    filter_bytes: usize,
}

/// What must be fetched from Postgres before the feed can go on.
#[derive(Default, Clone, Copy, PartialEq)]
pub struct Needs {
    pub load: bool,
    pub revalidation: bool,
    pub membership_change: Option<Commit>,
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
            role,
            all: Vec::new(),
            interests: Vec::new(),
            index: None,
            tables: Vec::new(),
            have_interests_changed: false,
            prescanned: HashSet::new(),
            valid_under: None,
            needs: Needs::default(),
            are_all_live: true,
            bound_under: None,
            text_bytes: 0,
            filter_bytes: 0,
        }
    }

    pub fn set_identity(&mut self, role: &str, may_replay: bool) {
        self.role = role.to_owned();
        self.numbered_at.take_if(|_| !may_replay);
        self.edit(|all| {
            for subscription in all {
                let reads_claims =
                    subscription.view().rule.as_ref().is_some_and(|rule| rule.reads_claims());
                if let Some(known) = subscription.filter_state.known_mut() {
                    known.is_doubted = reads_claims;
                }
            }
        });
    }

    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.all.iter()
    }

    pub fn get(&self, place: usize) -> &Subscription {
        &self.all[place]
    }

    /// Fills `places` with those of the subsets that the change may concern, in order. Returns the
    /// bytes that it parsed.
    pub fn concerned(&self, change: &Change<'_>, places: &mut Vec<usize>) -> usize {
        places.clear();
        let index = self.index.as_ref();
        let bytes = index.map_or(0, |index| {
            index.concerned(change, MAX_PROBED_BYTES, |list| places.extend(list))
        });
        places.sort_unstable();
        places.extend(self.tables.iter().filter(|it| it.0 == change.table).map(|it| it.1));
        places.dedup();
        bytes
    }

    /// The places of the block's changes that may concern a subset, for as long as
    /// [`Subscriptions::edits`] stays the same. `None` if every change must be read.
    pub fn look_up(&self, directory: &Directory, block: &Block) -> Option<Vec<Place>> {
        let about_changes = block.parts.len().max(block.stored_bytes() / BYTES_PER_LOOKUP);
        if block.is_large() || about_changes < FEW_PARTS.max(self.interests.len()) {
            return None;
        }
        directory.look_up(block, self.interests.iter().map(|(interest, _)| &**interest))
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

    /// `None` if they are as at the last call.
    pub fn changed_interests(&mut self) -> Option<Vec<Arc<Interest>>> {
        let all = || self.interests.iter().map(|(interest, _)| interest.clone()).collect();
        std::mem::take(&mut self.have_interests_changed).then(all)
    }

    pub fn any_is_waiting(&self) -> bool {
        self.iter().any(|subscription| matches!(subscription.phase, Phase::Waiting(_)))
    }

    pub fn any_is_loading(&self) -> bool {
        !self.are_all_live && self.iter().any(|it| matches!(it.phase, Phase::Loading(_)))
    }

    pub fn needs(&self) -> Needs {
        self.needs
    }

    pub fn needs_prescan(&self, block: &Block, part: &Part) -> bool {
        !self.prescanned.is_empty()
            && (part.more || block.tables.iter().any(|it| self.prescanned.contains(it)))
    }

    /// Loading subsets have had all that they lacked up to here, which no rewinding must repeat.
    pub fn note_amended(&mut self, lsn: Lsn) {
        for subscription in &mut self.all {
            if let Phase::Loading(lacking) = &mut subscription.phase {
                lacking.after = lacking.after.max(lsn);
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
        self.edits += 1;
        self.text_bytes = self.iter().map(Subscription::text_bytes).sum();
        let filters = self.iter().filter_map(|subscription| subscription.filter_state.filter());
        self.filter_bytes = filters.map(cost_bytes).max().unwrap_or(0);
        self.bound_under =
            self.all.first().map(|first| first.view().catalog().clone()).filter(|catalog| {
                self.iter().all(|subscription| subscription.view().is_under(catalog, &self.role))
            });
        aside(self.upkeep_bytes(), || self.reindex());
        let filters = self.all.iter().filter_map(|subscription| subscription.filter_state.filter());
        let prescanned = filters.flat_map(|Filter { program, .. }| {
            program
                .sets
                .iter()
                .map(|plan| &plan.source)
                .chain(program.can_fault.then_some(&program.source))
        });
        self.prescanned = prescanned.map(|source| source.table.oid).collect();
        self.needs = Needs {
            load: self.all.iter().any(Subscription::is_stale),
            revalidation: self.all.iter().any(Subscription::awaits_revalidation),
            membership_change: self
                .all
                .iter()
                .filter(|it| it.selection.with_rows)
                .find_map(Subscription::membership_change),
        };
        self.are_all_live = self.all.iter().all(Subscription::is_live);
        self.valid_under = None;
        outcome
    }

    fn reindex(&mut self) {
        let placed = self.all.iter().enumerate();
        let placed = placed
            .flat_map(|(place, it)| it.interests().iter().map(move |interest| (interest, place)));
        let held = self.interests.iter().map(|(interest, place)| (Arc::as_ptr(interest), *place));
        if held.eq(placed.clone().map(|(interest, place)| (Arc::as_ptr(interest), place))) {
            return;
        }
        self.interests = placed.map(|(interest, place)| (interest.clone(), place)).collect();
        (self.index, self.tables, self.have_interests_changed) = (None, Vec::new(), true);
        for (interest, place) in &self.interests {
            match self.interests.len() > FEW_INTERESTS {
                true => self.index.get_or_insert_default().insert(interest, *place),
                false => self.tables.push((interest.table, *place)),
            }
        }
    }

    /// Ends, with an `ERROR`, each subset for which `visit` fails.
    pub fn retain(
        &mut self,
        out: &mut Outbox,
        mut visit: impl FnMut(&mut Subscription, &str, &mut Outbox) -> Result<(), Refusal>,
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
        });
    }

    pub fn ready(&self, signer: &Signer, lsn: Lsn, reference: Option<Box<RawValue>>) -> Response {
        let handles = self.iter().filter_map(|subscription| {
            Some((subscription.id.clone(), subscription.handle(signer, &self.role)?))
        });
        Response::Ready(Ready {
            lsn,
            history: signer.history,
            handles: aside(self.upkeep_bytes(), || handles.collect()),
            time: self.numbered_at.map(|it| it.display_with_offset(Offset::UTC).to_string()),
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

    /// Subsets with rows turn stale. Those with changes only go on after a `RESET`, or end. Returns
    /// whether a `READY` must follow.
    pub fn review(
        &mut self,
        catalog: &Arc<Catalog>,
        occasion: Occasion<'_>,
        position: Lsn,
        out: &mut Outbox,
    ) -> bool {
        let (mut owes_ready, mut all_valid) = (false, true);
        self.retain(out, |subscription, role, out| {
            let held = subscription.fingerprint;
            let now = subscription.view().under(catalog, &subscription.selection, role);
            let (is_due, has_gap) = match occasion {
                Occasion::Before(part) => (
                    subscription.lacks(&part.commit, position),
                    part.gaps.iter().any(|gap| subscription.falls_into(gap)),
                ),
                Occasion::Head => (subscription.is_live(), false),
                Occasion::Ready => (true, false),
            };
            let difference = now
                .as_ref()
                .map_or(Some(ResetReason::Access), |view| held.difference(view.fingerprint));
            let Some(reason) =
                difference.or(has_gap.then_some(ResetReason::Schema)).filter(|_| is_due)
            else {
                all_valid &= difference.is_none();
                // The same columns, but a role with column grants gets no others that turn up.
                if let (Ok(view), None) = (now, difference) {
                    subscription.set_view(view);
                }
                return Ok(());
            };
            if subscription.selection.with_rows || !subscription.is_live() {
                subscription.turn_stale(reason);
                return Ok(());
            }
            let view = now.map_err(|refusal| match catalog.library.is_interim {
                true => Code::LsnUnavailable.because(
                    "a migration changed the subset's rules in a way that cannot be placed",
                ),
                false => refusal,
            })?;
            if has_gap || view.fingerprint.enrolment != held.enrolment {
                let table = view.table.name();
                return Err(Code::LsnUnavailable.because(format!(
                    "some changes to table \"{table}\" are missing, \
                     or were made under unknown grants"
                )));
            }
            if reason == ResetReason::Access {
                subscription.phase = Phase::Live { loaded_at: position };
            }
            subscription.set_view(view);
            out.push(&subscription.reset(reason));
            owes_ready = true;
            Ok(())
        });
        self.valid_under = (all_valid && !self.needs.load).then(|| catalog.clone());
        owes_ready
    }
}
