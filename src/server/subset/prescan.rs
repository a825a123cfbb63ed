//! Looks through a transaction before any of it is sent, for what a filter cannot simply pass on: a
//! change to its sets, or a row on which it fails. No I/O.

use super::subscription::Subscription;
use super::subscriptions::Subscriptions;
use crate::filter::{Filter, Room, SetDeltas};
use crate::log::{Change, Commit, Part};
use crate::protocol::Lsn;
use crate::server::transport::outbox::Outbox;
use std::collections::HashMap;

pub struct Prescan {
    /// By each subset's place among the connection's.
    findings: HashMap<usize, Finding>,
    room: Room,
}

enum Finding {
    SetDeltas(SetDeltas),
    Fault,
}

enum Verdict {
    GoOn(Filter),
    /// It takes Postgres to tell which rows come and go, or what the sets are now.
    MembershipChange,
    Fault,
}

impl Default for Prescan {
    fn default() -> Prescan {
        Prescan { findings: HashMap::new(), room: Room::for_deltas() }
    }
}

impl Prescan {
    pub fn note_gaps(&mut self, subscriptions: &Subscriptions, part: &Part, position: Lsn) {
        for gap in &part.gaps {
            for (place, subscription) in subscriptions.iter().enumerate() {
                if let Some(filter) = subscription.filter_state.yet_to_note(&part.commit)
                    && subscription.lacks(&part.commit, position)
                    && let Some(deltas) = deltas_of(&mut self.findings, place, filter)
                {
                    filter.note_gap(deltas, gap.table);
                }
            }
        }
    }

    pub fn note(
        &mut self,
        place: usize,
        subscription: &Subscription,
        change: &Change<'_>,
        commit: &Commit,
    ) {
        let (filter_state, is_own) =
            (&subscription.filter_state, change.table == subscription.view().table.oid);
        if matches!(self.findings.get(&place), Some(Finding::Fault)) {
            return;
        }
        if is_own
            && filter_state.filter().is_some_and(|it| it.program.can_fault)
            && filter_state.pass(change, commit, |_| true).is_err()
        {
            self.note_fault(place);
        } else if let Some(filter) =
            filter_state.yet_to_note(commit).filter(|it| it.reads(change.table))
            && let Some(deltas) = deltas_of(&mut self.findings, place, filter)
        {
            filter.note(deltas, change, &mut self.room);
        }
    }

    pub fn note_fault(&mut self, place: usize) {
        self.findings.insert(place, Finding::Fault);
    }

    /// Returns whether the transaction can be sent. If not, it must be prescanned again, so no set has
    /// taken it in.
    pub fn conclude(
        &mut self,
        subscriptions: &mut Subscriptions,
        commit: &Commit,
        out: &mut Outbox,
    ) -> bool {
        if self.findings.is_empty() {
            return true;
        }
        let findings = std::mem::take(self).findings.into_iter();
        let verdicts = findings
            .filter_map(|(place, it)| Some((place, verdict(subscriptions.get(place), it)?)));
        let mut verdicts: HashMap<usize, Verdict> = verdicts.collect();
        if verdicts.is_empty() {
            return true;
        }
        let can_go_on = verdicts.values().all(|verdict| matches!(verdict, Verdict::GoOn(_)));
        let (quota, mut places) = (subscriptions.quota.clone(), 0..);
        subscriptions.retain(out, |subscription, _, _| {
            let changes_only = (!subscription.selection.with_rows).then_some(*commit);
            match (
                places.next().and_then(|place| verdicts.remove(&place)),
                subscription.filter_state.known_mut(),
            ) {
                (Some(Verdict::GoOn(filter)), _) if can_go_on => {
                    subscription.filter_state.set(filter, changes_only, &quota)?
                }
                (Some(Verdict::MembershipChange), Some(known)) => {
                    known.membership_change = Some(*commit)
                }
                (Some(Verdict::Fault), _) => subscription.leave_to_postgres(commit)?,
                _ => {}
            }
            Ok(())
        });
        can_go_on
    }
}

fn deltas_of<'f>(
    findings: &'f mut HashMap<usize, Finding>,
    place: usize,
    filter: &Filter,
) -> Option<&'f mut SetDeltas> {
    match findings.entry(place).or_insert_with(|| Finding::SetDeltas(filter.no_deltas())) {
        Finding::SetDeltas(deltas) => Some(deltas),
        Finding::Fault => None,
    }
}

fn verdict(subscription: &Subscription, finding: Finding) -> Option<Verdict> {
    let (filter, with_rows) =
        (subscription.filter_state.filter()?, subscription.selection.with_rows);
    Some(match finding {
        Finding::Fault => Verdict::Fault,
        Finding::SetDeltas(deltas) if deltas.is_empty() => return None,
        Finding::SetDeltas(deltas) => match filter.after(&deltas) {
            Some(later) if !with_rows || later.looks_like(filter) => Verdict::GoOn(later),
            _ => Verdict::MembershipChange,
        },
    })
}
