//! One subset on one connection.
//!
//! | phase | gets | becomes |
//! | --- | --- | --- |
//! | stale | nothing; the feed stands still | loading or waiting, at its `RESET` |
//! | waiting | nothing, while a table is locked; the feed goes on | loading |
//! | loading | `SNAPSHOT`s for what its rows lack | live at `READY`, or stale |
//! | live | `TXN`s | stale, when its rows turn void |

use super::frames::Shape;
use crate::access::{Receipt, Selection, Signer, View};
use crate::log::{Commit, Gap, GapKind};
use crate::postgres::Visibility;
use crate::protocol::{ColumnInfo, Handle, Lsn, Reset, ResetReason, Response, SubsetId};
use std::sync::Arc;

pub enum Phase {
    Stale(ResetReason),
    Waiting(ResetReason),
    Loading(Lacking),
    Live { loaded_at: Lsn },
}

/// The transactions that a loading subset's rows do not include.
#[derive(Clone)]
pub enum Lacking {
    Unseen(Arc<Visibility>),
    After(Lsn),
    /// It asked for changes only.
    Nothing,
}

pub struct Subscription {
    pub id: SubsetId,
    pub selection: Selection,
    pub phase: Phase,
    view: View,
    shape: Shape,
}

impl Subscription {
    pub fn new(id: SubsetId, selection: Selection, view: View, phase: Phase) -> Subscription {
        Subscription { shape: Shape::new(&id, &view), id, selection, phase, view }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn set_view(&mut self, view: View) {
        self.shape = Shape::new(&self.id, &view);
        self.view = view;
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
            Phase::Loading(Lacking::Unseen(visibility)) => !visibility.sees(commit.xid),
            Phase::Loading(Lacking::After(lsn)) => commit.lsn > *lsn,
            Phase::Loading(Lacking::Nothing) | Phase::Stale(_) | Phase::Waiting(_) => false,
        }
    }

    pub fn falls_into(&self, gap: &Gap) -> bool {
        gap.table == self.view.table.oid
            && match gap.kind {
                GapKind::Missing => true,
                GapKind::Reshaped => !self.view.has_whole_rows(),
                GapKind::Departed => self.selection.with_rows,
            }
    }

    pub fn handle(&self, signer: &Signer, role: &str) -> Option<Handle> {
        let Phase::Live { loaded_at } = self.phase else { return None };
        Some(signer.sign(&self.selection, Receipt::new(loaded_at, self.view.fingerprint, role)))
    }

    pub fn reset(&self, reason: ResetReason) -> Response {
        let columns = self.view.columns().map(|column| ColumnInfo {
            name: column.name.clone(),
            type_name: column.type_name.clone(),
            nullable: column.nullable,
        });
        let table = &self.view.table;
        Response::Reset(Reset {
            subset: self.id.clone(),
            table: table.name(),
            key: table.key.clone(),
            columns: columns.collect(),
            reason,
        })
    }
}
