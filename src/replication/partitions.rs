//! How far a change to a partitioned table can be believed. No I/O.
//!
//! Changes arrive under the root's name. Only before a partition's first change does Postgres
//! describe the root and then that partition, and so give away which it was.

use super::pgoutput::Relation;
use crate::catalog::{Table, TableOid};
use crate::log::Commit;
use crate::protocol::Lsn;
use std::collections::HashMap;

/// How far the xid of a transaction's savepoint is taken to lie after its own.
const SAVEPOINT_REACH: u32 = 1_000_000;

#[derive(Default)]
pub struct Trust {
    /// A partition may lack its replica identity. Its prior rows are labelled whole, but are not.
    pub doubts_prior: bool,
    /// The change is from a partition that has since left the table, or that its own transaction may
    /// have made. That one can truncate it without a trace.
    pub has_left: bool,
}

#[derive(Default)]
pub struct Partitions {
    /// Since the last change: each table, and whether its identity is full.
    described: Vec<(TableOid, bool)>,
    /// For each root, the position after which every partition has its identity, once that is known.
    doubts: HashMap<TableOid, Option<Lsn>>,
}

impl Partitions {
    pub fn describe(&mut self, relation: &Relation) {
        self.described.push((relation.oid, relation.identity_is_full));
    }

    /// Call for every change. `table` is from a catalog that saw the change, first read at `read_at`.
    pub fn trust(&mut self, table: Option<&Table>, commit: &Commit, read_at: Lsn) -> Trust {
        let described = std::mem::take(&mut self.described);
        let Some(table) = table.filter(|table| table.partitioned) else { return Trust::default() };
        let mut has_left = false;
        if let [.., (root, _), (partition, is_full)] = described[..]
            && root == table.oid
        {
            let known = table.partitions.iter().find(|known| known.oid == partition);
            has_left = known.is_none_or(|known| {
                known.joined_by.wrapping_sub(commit.xid.0 as u32) < SAVEPOINT_REACH
            });
            if !is_full {
                self.doubts.insert(root, None);
            }
        }
        let is_doubtful = self.doubts.get_mut(&table.oid).is_some_and(|until| {
            *until = until.or(table.whole_priors.then_some(read_at));
            until.is_none_or(|until| commit.lsn <= until)
        });
        Trust { doubts_prior: is_doubtful, has_left }
    }
}
