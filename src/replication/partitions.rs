//! How far a change to a partitioned table can be believed. No I/O.
//!
//! Changes arrive under the root's name. Only before a partition's first change does Postgres
//! describe the root and then that partition, and so give away which it was.

use super::pgoutput::Relation;
use crate::catalog::{Table, TableOid};
use crate::protocol::Lsn;
use std::collections::HashMap;

#[derive(PartialEq)]
pub enum Trust {
    Whole,
    /// A partition may lack its replica identity. Its prior rows are labelled whole, but are not.
    NotThePrior,
    /// It is from a partition that has left the table, which the stream does not report.
    Nothing,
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

    /// Call for every change. `table` is from the catalog reading at `read_at`, which saw the change.
    pub fn trust(&mut self, table: Option<&Table>, commit: Lsn, read_at: Lsn) -> Trust {
        let described = std::mem::take(&mut self.described);
        let Some(table) = table.filter(|table| table.partitioned) else { return Trust::Whole };
        let mut has_left = false;
        if let [.., (root, _), (partition, is_full)] = described[..]
            && root == table.oid
        {
            has_left = !table.partitions.contains(&partition);
            if !is_full {
                self.doubts.insert(root, None);
            }
        }
        let is_doubtful = self.doubts.get_mut(&table.oid).is_some_and(|until| {
            *until = until.or(table.whole_priors.then_some(read_at));
            until.is_none_or(|until| commit <= until)
        });
        match (has_left, is_doubtful) {
            (true, _) => Trust::Nothing,
            (_, true) => Trust::NotThePrior,
            _ => Trust::Whole,
        }
    }
}
