//! What one change comes to for one subset, in each pass.

use super::{Feed, Pass};
use crate::filter::ParentsAt;
use crate::log::{Block, Change, Cut, Part, Row};
use crate::protocol::{ChangeKind, ResetReason};
use crate::server::subset::prescan::Finding;
use crate::server::subset::subscription::Subscription;
use crate::server::transport::frames::{SnapshotFrames, Style};
use crate::server::transport::outbox::Outbox;
use std::hash::BuildHasher;
use std::sync::Arc;

impl Feed {
    /// For one subset that lacks it.
    #[inline]
    pub(super) fn pump_change(
        &mut self,
        pass: Pass,
        (block, part): (&Arc<Block>, &Part),
        place: usize,
        change: &Change<'_>,
        out: &mut Outbox,
    ) {
        let is_member = self.subscriptions.get(place).member.is_some();
        let is_due = match pass {
            Pass::Prescan if is_member => return self.prescan_member(part, place, change),
            _ if is_member => false,
            Pass::Prescan => self.prescan_change(part, place, change),
            Pass::Amending => {
                let subscription = self.subscriptions.get(place);
                !subscription.is_live() && subscription.kind.holds_rows()
            }
            Pass::Delivering => self.subscriptions.get(place).is_live(),
        };
        let subscription = self.subscriptions.get(place);
        if !is_due || change.table != subscription.view().table.oid {
            return;
        }
        let name =
            |row: Row<'_>| self.written.hasher().hash_one((place, Vec::from_iter(row.fields())));
        let was_written = |row| self.written.contains(&name(row));
        let seen = subscription.filter_state.pass(
            change,
            (&part.commit, &self.parents.found),
            was_written,
        );
        if let Some(post) = change.post.filter(|_| subscription.filter_state.is_in_a_step()) {
            self.written.insert(name(post));
        }
        match (seen, pass) {
            (Err(_), _) => self.prescan.note(place, Finding::Fault),
            (Ok(None), _) | (_, Pass::Prescan) => {}
            (Ok(Some(seen)), Pass::Amending) => {
                amend(&mut self.amendment, subscription, &seen, out)
            }
            (Ok(Some(seen)), Pass::Delivering) => {
                let number = self.subscriptions.numbered_at.map(|_| self.changes_before + 1);
                let style =
                    Style { number, is_patch: self.subscriptions.options.patches, held: None };
                self.txn.push((block, part), subscription.shape(), &seen, style, out)
            }
        }
    }

    /// Returns whether the subset's filter must yet be tried on it, since that can fail.
    fn prescan_change(&mut self, part: &Part, place: usize, change: &Change<'_>) -> bool {
        let filter_state = &self.subscriptions.get(place).filter_state;
        let Some(filter) = filter_state.filter() else { return false };
        if let Some(failure) = self.parents.failure.as_ref().filter(|_| filter.fetches_parents()) {
            self.prescan.note(place, Finding::Behind(failure.clone()));
        }
        let before = Cut::at(part.commit.just_before());
        if !self.prescan.has_settled(place)
            && filter_state.yet_to_step(&part.commit).is_some()
            && filter.is_touched_by(change, ParentsAt(&self.parents.found, &before))
        {
            self.prescan.note(place, Finding::Step);
        }
        (filter.program.can_fault || filter.fetches_parents()) && !self.prescan.has_settled(place)
    }

    /// Without its rows' parents, a filter errs towards a step, which then has them.
    fn prescan_member(&mut self, part: &Part, place: usize, change: &Change<'_>) {
        let subscription = self.subscriptions.get(place);
        if self.prescan.has_settled(place) || subscription.has_found(&part.commit) {
            return;
        }
        let filter = subscription.filter_state.filter();
        let passes =
            |row: Row<'_>| filter.map_or(Some(true), |it| it.admits(row, ParentsAt::none()).ok());
        if filter.is_some_and(|filter| filter.is_touched_by(change, ParentsAt::none())) {
            self.prescan.note(place, Finding::Step);
        } else if change.table == subscription.view().table.oid
            && !self.prescan.has_a_finding(place)
            && subscription.node().is_some_and(|node| node.is_touched_by(change, passes))
        {
            self.prescan.note(place, Finding::Rows);
        }
    }

    /// What the transaction does to the screens that are live, or else to those that are loading.
    pub(super) fn send_deltas(
        &mut self,
        pass: Pass,
        (block, part): (&Arc<Block>, &Part),
        out: &mut Outbox,
    ) {
        for (subscription, delta) in self.subscriptions.deltas(&part.commit) {
            let shape = subscription.shape();
            match (pass, subscription.is_live()) {
                (Pass::Delivering, true) => {
                    let (table, is_patch) =
                        (subscription.view().table.oid, self.subscriptions.options.patches);
                    self.txn.push_delta((block, part), (table, shape), delta, is_patch, out);
                }
                (Pass::Amending, false) => {
                    let mut frames = SnapshotFrames::new(subscription.id.clone());
                    delta.gone.iter().for_each(|item| frames.remove(&item.key, out));
                    delta.puts.iter().for_each(|put| frames.place(shape, put, out));
                    frames.flush(out);
                }
                _ => {}
            }
        }
    }

    pub(super) fn flush_amendment(&mut self, out: &mut Outbox) {
        self.amendment.take().iter_mut().for_each(|frames| frames.flush(out));
    }
}

/// Folds a change into a loading subset's rows.
fn amend(
    amendment: &mut Option<SnapshotFrames>,
    subscription: &Subscription,
    change: &Change<'_>,
    out: &mut Outbox,
) {
    if let Some(mut other) = amendment.take_if(|frames| frames.subset != subscription.id) {
        other.flush(out);
    }
    let frames = amendment.get_or_insert_with(|| SnapshotFrames::new(subscription.id.clone()));
    let shape = subscription.shape();
    if change.kind == ChangeKind::Truncate {
        frames.flush(out);
        out.push(&subscription.reset(ResetReason::New));
    }
    if let Some(key) = change.prior.map(|row| shape.key(row))
        && change.post.is_none_or(|row| shape.key(row) != key)
    {
        frames.remove(&key, out);
    }
    if let Some(row) = change.post {
        frames.put(&shape.row(row), out);
    }
}
