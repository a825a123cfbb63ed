//! Looks through a transaction before any of it is sent, for what a filter cannot simply pass on: a
//! change to its sets or to a screen, or a row on which it fails. No I/O.

use super::subscriptions::Subscriptions;
use crate::log::{Commit, Part};
use crate::protocol::{Lsn, ProtocolError};
use crate::server::transport::outbox::Outbox;
use std::collections::HashMap;

/// Findings by each subset's place among the connection's.
#[derive(Default)]
pub struct Prescan(HashMap<usize, Finding>);

/// `Step` outweighs those before it, and `Behind` all others.
pub enum Finding {
    Fault,
    /// It is a screen's member, whose rows may change.
    Rows,
    /// Its sets may change.
    Step,
    /// The parents that it needs could not be had, for this reason.
    Behind(ProtocolError),
}

impl Prescan {
    pub fn note_gaps(&mut self, subscriptions: &Subscriptions, part: &Part, position: Lsn) {
        for gap in part.gaps.iter().filter(|gap| gap.hides_changes()) {
            for (place, subscription) in subscriptions.iter().enumerate() {
                let filter = subscription.yet_to_step(&part.commit);
                if filter.is_some_and(|filter| filter.reads(gap.table))
                    && subscription.lacks(&part.commit, position)
                {
                    self.note(place, Finding::Step);
                }
            }
        }
    }

    /// Whether there is nothing more to learn of this subset's rows.
    pub fn has_settled(&self, place: usize) -> bool {
        matches!(self.0.get(&place), Some(Finding::Step | Finding::Behind(_)))
    }

    pub fn has_a_finding(&self, place: usize) -> bool {
        self.0.contains_key(&place)
    }

    pub fn note(&mut self, place: usize, finding: Finding) {
        if !self.has_settled(place) || matches!(finding, Finding::Behind(_)) {
            self.0.insert(place, finding);
        }
    }

    /// Returns whether the transaction can be sent. If not, it must be prescanned again.
    pub fn conclude(
        &mut self,
        subscriptions: &mut Subscriptions,
        (commit, position): (&Commit, Lsn),
        out: &mut Outbox,
    ) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let mut findings = std::mem::take(&mut self.0);
        let of_members = findings.extract_if(|place, _| subscriptions.get(*place).member.is_some());
        let of_members = Vec::from_iter(
            of_members.map(|(place, found)| (place, matches!(found, Finding::Step))),
        );
        subscriptions.await_screens(*commit, of_members.into_iter());
        if findings.is_empty() {
            return false;
        }
        let (mut places, mut behind) = (0.., HashMap::new());
        subscriptions.retain(out, |subscription, _, out| {
            match places.next().and_then(|place| findings.remove(&place)) {
                Some(Finding::Fault) => subscription.leave_to_postgres(commit, out)?,
                Some(Finding::Step) => subscription.filter_state.await_step(*commit),
                Some(Finding::Behind(refusal)) => {
                    drop(behind.insert(subscription.id.clone(), refusal))
                }
                Some(Finding::Rows) | None => {}
            }
            Ok(())
        });
        subscriptions.fall_behind(behind, commit, position, out);
        false
    }
}
