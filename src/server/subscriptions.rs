//! A connection's subsets, and what a change of catalog or a gap in the stream means for them.

use super::frames::Outbox;
use super::subscription::{Phase, Subscription};
use crate::access::{Signer, View};
use crate::catalog::{Catalog, TableOid};
use crate::log::{Commit, Part};
use crate::protocol::{Code, Lsn, Ready, Refusal, ResetReason, Response};
use serde_json::value::RawValue;
use std::collections::HashMap;
use std::sync::Arc;

pub struct Subscriptions {
    role: String,
    all: Vec<Subscription>,
    by_table: HashMap<TableOid, Vec<usize>>,
    /// Every view is known to hold under this catalog.
    valid_under: Option<Arc<Catalog>>,
    has_stale: bool,
    are_all_live: bool,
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
    pub fn new(role: String) -> Subscriptions {
        Subscriptions {
            role,
            all: Vec::new(),
            by_table: HashMap::new(),
            valid_under: None,
            has_stale: false,
            are_all_live: true,
        }
    }

    pub fn set_role(&mut self, role: &str) {
        self.role = role.to_owned();
        self.valid_under = None;
    }

    pub fn iter(&self) -> impl Iterator<Item = &Subscription> {
        self.all.iter()
    }

    pub fn of_table(&self, table: TableOid) -> impl Iterator<Item = &Subscription> {
        self.by_table.get(&table).into_iter().flatten().map(|index| &self.all[*index])
    }

    pub fn tables(&self) -> Vec<TableOid> {
        self.by_table.keys().copied().collect()
    }

    pub fn has_stale(&self) -> bool {
        self.has_stale
    }

    pub fn any_loading_lacks(&self, commit: &Commit, position: Lsn) -> bool {
        !self.are_all_live
            && self
                .iter()
                .any(|subscription| !subscription.is_live() && subscription.lacks(commit, position))
    }

    pub fn edit<T>(&mut self, change: impl FnOnce(&mut Vec<Subscription>) -> T) -> T {
        let outcome = change(&mut self.all);
        self.by_table.clear();
        for (index, subscription) in self.all.iter().enumerate() {
            self.by_table.entry(subscription.view().table.oid).or_default().push(index);
        }
        self.has_stale = self.all.iter().any(Subscription::is_stale);
        self.are_all_live = self.all.iter().all(Subscription::is_live);
        self.valid_under = None;
        outcome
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
            handles: handles.collect(),
            reference,
        })
    }

    pub fn needs_review(
        &self,
        catalog: &Arc<Catalog>,
        occasion: Occasion<'_>,
        position: Lsn,
    ) -> bool {
        let is_valid = self.valid_under.as_ref().is_some_and(|valid| Arc::ptr_eq(valid, catalog));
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
            let held = subscription.view().fingerprint;
            let now = View::new(catalog, &subscription.selection, role);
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
                subscription.phase = Phase::Stale(reason);
                return Ok(());
            }
            let view = now?;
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
        self.valid_under = (all_valid && !self.has_stale).then(|| catalog.clone());
        owes_ready
    }
}
