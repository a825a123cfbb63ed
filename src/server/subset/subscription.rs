//! One subset on one connection.
//!
//! | phase | gets | becomes |
//! | --- | --- | --- |
//! | stale | nothing; the feed stands still | loading or waiting, at its `RESET` |
//! | waiting | nothing, while a table is locked; the feed goes on | loading |
//! | loading | `SNAPSHOT`s for what its rows lack | live at `READY`, or stale |
//! | live | `TXN`s | stale, when its rows turn void; loading, when its sets change |

use super::filter_state::{FilterState, faulted};
use crate::access::{Fingerprint, Receipt, Selection, Signer, View};
use crate::catalog::Catalog;
use crate::catalog::DefaultValue;
use crate::filter::Interest;
use crate::log::{Commit, Gap, GapKind};
use crate::postgres::Visibility;
use crate::protocol::{
    ColumnDefault, ColumnInfo, Handle, Lsn, Refusal, Reset, ResetReason, Response, SubsetId,
};
use crate::server::transport::frames::Shape;
use serde_json::value::RawValue;
use std::sync::Arc;

const MAX_FAULTS_A_MINUTE: usize = 10;

pub enum Phase {
    Stale(ResetReason),
    Waiting(ResetReason),
    Loading(Lacking),
    Live { loaded_at: Lsn },
}

/// The transactions that a loading subset's rows do not include.
#[derive(Clone)]
pub struct Lacking {
    pub after: Lsn,
    pub unseen_by: Option<Arc<Visibility>>,
}

pub struct Subscription {
    pub id: SubsetId,
    pub selection: Selection,
    pub phase: Phase,
    pub filter_state: FilterState,
    /// The view's, except just after resuming changes only, when it is still the client's.
    pub fingerprint: Fingerprint,
    /// When it was lately loaded again for a row that its filter could not judge.
    faults: Vec<jiff::Timestamp>,
    view: View,
    shape: Shape,
    /// Stands in for a filter's interests.
    whole_table: Arc<Interest>,
}

impl Subscription {
    /// `constants` are those of the handle with which it resumes.
    pub fn new(
        id: SubsetId,
        selection: Selection,
        view: View,
        phase: Phase,
        constants: Option<u64>,
    ) -> Subscription {
        Subscription {
            shape: Shape::new(&id, &view),
            fingerprint: view.fingerprint,
            faults: Vec::new(),
            filter_state: unfiltered_or_unknown(&view, constants),
            whole_table: Arc::new(Interest::in_all_of(view.table.oid)),
            id,
            selection,
            phase,
            view,
        }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// What binding it again, or signing its handle, is in proportion to.
    pub fn text_bytes(&self) -> usize {
        let bound = self.view.rule.as_ref().map_or(0, |rule| rule.text_bytes());
        self.selection.text_bytes().max(bound)
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn keeps_its_view_under(&self, catalog: &Arc<Catalog>, role: &str) -> bool {
        let now = self.view.under(catalog, &self.selection, role);
        now.is_ok_and(|now| now.fingerprint == self.view.fingerprint)
    }

    pub fn set_view(&mut self, view: View) {
        self.shape = Shape::new(&self.id, &view);
        if !view.has_the_rule_of(&self.view) || !view.has_the_constraints_of(&self.view) {
            self.filter_state = unfiltered_or_unknown(&view, None);
        }
        if view.table.oid != self.whole_table.table {
            self.whole_table = Arc::new(Interest::in_all_of(view.table.oid));
        }
        (self.fingerprint, self.view) = (view.fingerprint, view);
    }

    pub fn interests(&self) -> &[Arc<Interest>] {
        self.filter_state
            .known()
            .map_or(std::slice::from_ref(&self.whole_table), |known| &known.interests)
    }

    pub fn turn_stale(&mut self, reason: ResetReason) {
        (self.phase, self.filter_state) =
            (Phase::Stale(reason), unfiltered_or_unknown(&self.view, None));
    }

    /// It cannot go on from where it is. Rows can be loaded again, but changes would be skipped.
    pub fn void(&mut self, reason: ResetReason, refusal: Refusal) -> Result<(), Refusal> {
        if !self.selection.with_rows && self.is_live() {
            return Err(refusal);
        }
        self.turn_stale(reason);
        Ok(())
    }

    /// After a fault. Postgres either picks the rows after all, or says what is wrong.
    pub fn leave_to_postgres(&mut self, commit: &Commit) -> Result<(), Refusal> {
        let Some(refusal) = self.filter_state.filter().map(faulted) else { return Ok(()) };
        self.faults.retain(|time| commit.time.duration_since(*time).as_mins() < 1);
        self.faults.push(commit.time);
        if self.faults.len() > MAX_FAULTS_A_MINUTE {
            return Err(refusal);
        }
        self.void(ResetReason::Schema, refusal)
    }

    pub fn awaits_revalidation(&self) -> bool {
        self.awaits_load().is_none()
            && match &self.filter_state {
                FilterState::Everything => false,
                FilterState::Unknown { .. } => true,
                FilterState::Known(known) => {
                    known.is_doubted
                        || (known.membership_change.is_some() && !self.selection.with_rows)
                }
            }
    }

    pub fn membership_change(&self) -> Option<Commit> {
        self.filter_state.known()?.membership_change
    }

    /// Its rows include every transaction up to here.
    pub fn holds_up_to(&self, position: Lsn) -> Lsn {
        if let Phase::Loading(lacking) = &self.phase { lacking.after } else { position }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Live { .. })
    }

    pub fn is_stale(&self) -> bool {
        matches!(self.phase, Phase::Stale(_))
    }

    /// The reason for its `RESET`, if it has yet to be loaded.
    pub fn awaits_load(&self) -> Option<ResetReason> {
        match self.phase {
            Phase::Stale(reason) | Phase::Waiting(reason) => Some(reason),
            Phase::Loading(_) | Phase::Live { .. } => None,
        }
    }

    /// Whether the client, at `position`, has yet to hear of this transaction.
    pub fn lacks(&self, commit: &Commit, position: Lsn) -> bool {
        match &self.phase {
            Phase::Live { .. } => commit.lsn > position,
            Phase::Loading(Lacking { after, unseen_by }) => {
                commit.lsn > *after && !unseen_by.as_ref().is_some_and(|it| it.sees(commit.xid))
            }
            Phase::Stale(_) | Phase::Waiting(_) => false,
        }
    }

    pub fn falls_into(&self, gap: &Gap) -> bool {
        falls_into(&self.view, self.selection.with_rows, gap)
    }

    pub fn handle(&self, signer: &Signer, role: &str) -> Option<Handle> {
        let Phase::Live { loaded_at } = self.phase else { return None };
        let receipt = Receipt::new(loaded_at, self.fingerprint, self.filter_state.digest(), role);
        Some(signer.sign(&self.selection, receipt))
    }

    pub fn reset(&self, reason: ResetReason) -> Response {
        let columns = self.view.columns().map(|column| ColumnInfo {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            base_type: column.base_type.clone(),
            nullable: column.nullable,
            generated: column.generated,
            default: column.default.as_ref().map(described),
        });
        let table = &self.view.table;
        Response::Reset(Reset {
            subset: self.id.clone(),
            table: table.name(),
            key: table.key.clone(),
            columns: columns.collect(),
            reason,
            writable: self.view.is_writable(),
            foreign_keys: self.view.foreign_keys().collect(),
        })
    }
}

pub fn falls_into(view: &View, with_rows: bool, gap: &Gap) -> bool {
    gap.table == view.table.oid
        && match gap.kind {
            GapKind::Missing => true,
            GapKind::Reshaped => !view.has_whole_rows() || view.rule.is_some(),
            GapKind::Departed => with_rows,
        }
}

fn described(default: &DefaultValue) -> ColumnDefault {
    match default {
        DefaultValue::Uuid => ColumnDefault::Uuid,
        DefaultValue::Now => ColumnDefault::Now,
        DefaultValue::Constant(json) => RawValue::from_string(json.clone())
            .map_or(ColumnDefault::Other, ColumnDefault::Constant),
        DefaultValue::Other => ColumnDefault::Other,
    }
}

fn unfiltered_or_unknown(view: &View, expected: Option<u64>) -> FilterState {
    if view.rule.is_some() { FilterState::Unknown { expected } } else { FilterState::Everything }
}
