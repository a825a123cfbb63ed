//! Which transactions a state of the database includes.

use super::Commit;
use crate::postgres::Visibility;
use crate::protocol::Lsn;
use std::sync::Arc;

/// A position, or a snapshot. No LSN marks what a snapshot has, since queries can see commits in
/// another order than the stream has them.
#[derive(Clone)]
pub struct Cut {
    /// It has every transaction up to here.
    start: Lsn,
    /// Also those that the snapshot sees, of which none is past this LSN.
    snapshot: Option<(Arc<Visibility>, Lsn)>,
}

impl Cut {
    pub const fn at(lsn: Lsn) -> Cut {
        Cut { start: lsn, snapshot: None }
    }

    /// Queries saw all up to `start` before the snapshot began, and `end` was read after that.
    pub fn of_snapshot(start: Lsn, visibility: Visibility, end: Lsn) -> Cut {
        Cut { start, snapshot: Some((Arc::new(visibility), end)) }
    }

    pub fn start(&self) -> Lsn {
        self.start
    }

    /// It has no transaction after this.
    pub fn end(&self) -> Lsn {
        self.snapshot.as_ref().map_or(self.start, |(_, end)| self.start.max(*end))
    }

    /// The stretch of the log in which both cuts lie.
    pub fn span_to(&self, other: &Cut) -> [Lsn; 2] {
        [other.start.min(self.start), other.end().max(self.end())]
    }

    /// `None` for a snapshot.
    pub fn position(&self) -> Option<Lsn> {
        (self.end() == self.start).then_some(self.start)
    }

    pub fn includes(&self, commit: &Commit) -> bool {
        let sees = |(visibility, end): &(Arc<Visibility>, Lsn)| {
            commit.lsn <= *end && visibility.sees(commit.xid)
        };
        commit.lsn <= self.start || self.snapshot.as_ref().is_some_and(sees)
    }

    pub fn extend_to(&mut self, lsn: Lsn) {
        self.start = self.start.max(lsn);
    }
}
