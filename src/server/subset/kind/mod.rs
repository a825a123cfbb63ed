//! The kinds of subset. A kind decides how a subset resumes, and what becomes of it when it cannot
//! simply go on.

mod changes;
mod rows;
mod screen;

use crate::access::{Fingerprint, Receipt, Selection, View};
use crate::log::{Gap, GapKind};
use crate::protocol::{Lsn, ProtocolError, ResetReason};

pub trait Kind: Sync {
    /// Whether the client keeps the rows, and so is sent those that no transaction writes.
    fn holds_rows(&self) -> bool;

    /// Of one subquery, given `--max-held-parents`.
    fn max_parents(&self, configured: usize) -> usize;

    fn resume(&self, resumption: Resumption<'_>) -> Result<Start, ProtocolError>;

    /// For a subset that is live.
    fn recover(&self, interruption: Interruption) -> Recovery;
}

/// A subset that comes with a handle.
pub struct Resumption<'a> {
    pub lsn: Lsn,
    /// The position is the subset's own, not the connection's.
    pub is_cached: bool,
    /// Or why the handle does not hold.
    pub receipt: Result<Receipt, ResetReason>,
    pub today: View,
    /// The client takes an `ALTER`.
    pub may_alter: bool,
    /// The view at an earlier position, provided that it shows nothing which is hidden today.
    pub view_at: &'a dyn Fn(Lsn) -> Result<View, ProtocolError>,
    /// Likewise, the one with this fingerprint among those that were in force at a position.
    pub view_for: &'a dyn Fn(Fingerprint, Lsn) -> Option<View>,
}

pub enum Start {
    Load(View, ResetReason),
    /// The receipt says what the client has.
    Resume(View, Receipt),
    /// Likewise, and it gets the difference to the present in place of the transactions.
    Amend(View, Receipt),
}

pub enum Interruption {
    /// Its columns or rules are others. The refusal says why changes would be missed, if they would.
    Migration(ResetReason, Option<ProtocolError>),
    /// New claims give it other rows.
    OtherClaims,
    /// Its sets change in a way that cannot be followed within the stream.
    Behind(ProtocolError),
    /// Only Postgres can tell which rows it has.
    Unknown(ResetReason, ProtocolError),
}

pub enum Recovery {
    Reload(ResetReason),
    /// By the difference between the client's rows and those of a later position.
    Amend,
    /// It goes on, after a `RESET` and a `READY` that mark the place.
    Mark(ResetReason),
    End(ProtocolError),
}

/// For resuming: the server holds its rows, as it does a screen's.
pub const QUERIED: &dyn Kind = &screen::Screen { has_parent: false };

pub fn of(selection: &Selection) -> &'static dyn Kind {
    match selection {
        Selection { parent: Some(_), .. } => &screen::Screen { has_parent: true },
        Selection { clauses: Some(_), .. } => &screen::Screen { has_parent: false },
        Selection { with_rows: true, .. } => &rows::Rows,
        Selection { with_rows: false, .. } => &changes::Changes,
    }
}

/// For a subset that has yet to be live. Whatever its kind, it has nothing to lose by starting again.
pub fn recover_while_loading(kind: &dyn Kind, interruption: Interruption) -> Recovery {
    match rows::Rows.recover(interruption) {
        Recovery::Amend if !kind.holds_rows() => Recovery::Reload(ResetReason::Access),
        recovery => recovery,
    }
}

pub fn falls_into(kind: &dyn Kind, view: &View, gap: &Gap) -> bool {
    gap.table == view.table.oid
        && match gap.kind {
            GapKind::Missing => true,
            GapKind::Reshaped => !view.has_whole_rows() || view.rule.is_some(),
            GapKind::Departed => kind.holds_rows(),
            GapKind::Widened => false,
        }
}
