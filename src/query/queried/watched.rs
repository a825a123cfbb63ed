//! One subset of a live query, and what the log has made stale of it. No I/O.

use super::Shown;
use super::reach::Reach;
use crate::access::View;
use crate::catalog::TableOid;
use crate::filter::{Filter, Interest, Interests};
use crate::log::{Change, Row, RowBuf};
use crate::protocol::ChangeKind;
use std::collections::HashSet;
use std::sync::Arc;

/// With more, reading the whole subset is likely to be as quick.
const MAX_STALE_KEYS: usize = 1_000;

pub struct Watched {
    pub view: View,
    pub reach: Arc<Reach>,
    /// Every row of the subset passes it.
    filter: Option<Filter>,
    of_filter: Vec<Arc<Interest>>,
    of_reach: Vec<Arc<Interest>>,
    pub shown: Option<Shown>,
    /// The keys of the rows that may have changed. `None` if any may have.
    pub stale: Option<HashSet<RowBuf>>,
}

impl Watched {
    pub fn new(view: View, reach: Arc<Reach>, filter: Option<Filter>) -> Watched {
        let of_filter = match filter.as_ref().and_then(|filter| Interests::of(filter, true).ok()) {
            Some(interests) => interests.iter().cloned().collect(),
            None => vec![Interest::in_all_of(view.table.oid).into()],
        };
        let of_reach =
            reach.tables.iter().map(|table| Interest::in_all_of(*table).into()).collect();
        Watched { view, reach, filter, of_filter, of_reach, shown: None, stale: None }
    }

    /// A run has read these, though the definitions do not name them. So the next may read yet others.
    pub fn learn(&mut self, tables: &[TableOid]) {
        let reach = Arc::make_mut(&mut self.reach);
        for table in tables.iter().filter(|table| reach.tables.insert(**table)) {
            self.of_reach.push(Interest::in_all_of(*table).into());
        }
        (reach.needs_timer, reach.is_dynamic) = (true, true);
    }

    pub fn own_table(&self) -> Option<TableOid> {
        self.view.table.is_logged().then_some(self.view.table.oid)
    }

    pub fn reads(&self, table: TableOid) -> bool {
        self.own_table() == Some(table) || self.reach.tables.contains(&table)
    }

    pub fn interests(&self) -> impl Iterator<Item = &Arc<Interest>> {
        let by_parent = self.shown.as_ref().and_then(|shown| shown.node.interests());
        let own = by_parent.map_or_else(|| Vec::from_iter(&self.of_filter), Vec::from_iter);
        own.into_iter().filter(|_| self.own_table().is_some()).chain(&self.of_reach)
    }

    pub fn is_current(&self) -> bool {
        self.stale.as_ref().is_some_and(HashSet::is_empty)
    }

    /// Returns whether the change may concern it.
    pub fn note(&mut self, change: &Change<'_>) -> bool {
        if !self.reads(change.table) {
            return false;
        } else if self.reach.tables.contains(&change.table) || change.kind == ChangeKind::Truncate {
            self.stale = None;
            return true;
        }
        let may_belong = |row: &Row<'_>| {
            self.filter.as_ref().is_none_or(|filter| filter.may_pass(0, *row))
                && self.shown.as_ref().is_none_or(|shown| shown.node.may_have(*row))
        };
        let rows = [change.prior, change.post].map(|row| row.filter(may_belong));
        let has_keys = self.view.table.has_unique_key() && !self.view.has_totals();
        for row in rows.into_iter().flatten() {
            let key =
                self.view.plan.as_ref().filter(|_| has_keys).and_then(|plan| plan.key_in(row));
            match (&mut self.stale, key) {
                (Some(keys), Some(key)) if keys.len() < MAX_STALE_KEYS => drop(keys.insert(key)),
                _ => self.stale = None,
            }
        }
        rows.iter().any(Option::is_some)
    }
}
