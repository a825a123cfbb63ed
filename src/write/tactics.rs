//! Slower ways to run a write, each taken up once an attempt has shown the need for it.
//!
//! No attempt asks for one that it already has, so they cannot make a write go round for ever.

use super::plan::Step;
use crate::catalog::TableOid;
use crate::protocol::ChangeKind;

/// After so many inserts that a policy hid from their writer, no others are read back either.
const MAX_UNREADABLE: usize = 4;

#[derive(Debug)]
pub enum Tactic {
    /// Do not read this insert's key: that needs the right to read the row, which inserting does not.
    Unreadable(usize),
    /// A rule takes the place of these statements, and refuses `RETURNING`.
    NoReturning(TableOid, ChangeKind),
    /// A statement left its row alone. See whether a trigger or a rule wrote something instead.
    Observe,
    /// This change's `prior` has a value that its column cannot hold.
    UnfitPrior(usize),
    /// A row may be too large. Measure each exactly.
    Measure,
}

#[derive(Default)]
pub struct Tactics {
    unreadable: Vec<usize>,
    no_returning: Vec<(TableOid, ChangeKind)>,
    observes: bool,
    first_unfit_prior: Option<usize>,
    pub measures: bool,
}

impl Tactics {
    pub fn adopt(&mut self, tactic: Tactic) {
        match tactic {
            Tactic::Unreadable(index) => self.unreadable.push(index),
            Tactic::NoReturning(table, kind) => {
                self.no_returning.push((table, kind));
                self.observes = true;
            }
            Tactic::Observe => self.observes = true,
            Tactic::UnfitPrior(index) => self.first_unfit_prior = Some(index),
            Tactic::Measure => self.measures = true,
        }
    }

    pub fn apply_to(&self, index: usize, step: &mut Step) {
        if step.kind == ChangeKind::Insert && step.target.has_policies {
            step.may_be_read =
                self.unreadable.len() < MAX_UNREADABLE && !self.unreadable.contains(&index);
        }
        step.returns = !self.no_returning.contains(&(step.target.table.oid, step.kind));
        step.is_observed = self.observes;
        // The later ones too, or each could cost an attempt.
        if self.first_unfit_prior.is_some_and(|first| first <= index) && step.has_extra_priors() {
            (step.priors, step.has_unfit_prior) = (Default::default(), true);
        }
    }
}
