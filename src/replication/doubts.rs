//! Access that may have been taken away and given back between two readings of the catalog. No I/O.
//!
//! All that is left of it is a row that was written again and says the same. A transaction that
//! may have committed before that writing is then kept from the role: its rows reload, and its
//! subsets of changes only end.

use super::interim;
use crate::catalog::{Catalog, Grant, Policy, Routine, RuleRow, Table, TableOid};
use crate::protocol::Xid;
use std::collections::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub struct Doubts {
    /// These concern a change to any table. The newest writer is last.
    general: Vec<(Xid, Dependency)>,
    /// These concern only changes to that table.
    of_table: HashMap<TableOid, Vec<DoubtedGrant>>,
}

enum Dependency {
    Routine(u32),
    InnerTable(TableOid),
}

struct DoubtedGrant {
    role: String,
    writer: Xid,
    /// Had it been taken away, the stream would have described the table again.
    is_announced: bool,
}

/// A change that is about to be logged.
#[derive(Clone, Copy)]
pub struct Moment {
    pub table: TableOid,
    pub xid: Xid,
    /// No reading followed its commit promptly.
    pub was_unwatched: bool,
    pub is_newly_described: bool,
}

impl Moment {
    /// The order of commits is not known. Over a short time, that of their xids stands in for it.
    fn may_precede(&self, writer: Xid) -> bool {
        self.was_unwatched || self.xid < writer
    }
}

impl Doubts {
    /// `recent` is any xid from about the time of `after`.
    pub fn add(&mut self, before: &Catalog, after: &Catalog, recent: Xid) {
        for old in &before.library.routines {
            let writers = after.library.routines.iter().filter_map(|new| routine_writer(old, new));
            let doubts = writers.map(|xid| (recent.nearest(xid), Dependency::Routine(old.oid)));
            self.general.extend(doubts);
        }
        for table in before.tables() {
            for (role, old) in &table.grants {
                let [old_role, new_role] = [before, after].map(|catalog| {
                    catalog.library.roles.get(role).map_or(&[][..], |role| &role.rule_rows)
                });
                let mut writers = Vec::from_iter(rewritten(old_role, new_role).map(|x| (x, false)));
                if let Some(new) = after.get(table.oid).and_then(|table| table.grants.get(role)) {
                    let own =
                        rewritten(&old.rule_rows, &new.rule_rows).chain(policy_writers(old, new));
                    writers.extend(own.map(|writer| (writer, !table.partitioned)));
                }
                for (writer, is_announced) in writers {
                    let writer = recent.nearest(writer);
                    self.general.push((writer, Dependency::InnerTable(table.oid)));
                    let doubt = DoubtedGrant { role: role.clone(), writer, is_announced };
                    self.of_table.entry(table.oid).or_default().push(doubt);
                }
            }
        }
        self.general.sort_by_key(|(writer, _)| *writer);
    }

    /// The catalog without what is in doubt for this change. `None` if nothing further is.
    pub fn apply(&mut self, in_force: &Catalog, moment: Moment) -> Option<Catalog> {
        let certain = self.general.partition_point(|(writer, _)| !moment.may_precede(*writer));
        let dependencies = self.general.split_off(certain);
        let is_due = |doubt: &mut DoubtedGrant| {
            moment.may_precede(doubt.writer) && (moment.is_newly_described || !doubt.is_announced)
        };
        let grants = self.of_table.get_mut(&moment.table);
        let grants = Vec::from_iter(grants.into_iter().flat_map(|all| all.extract_if(.., is_due)));
        if dependencies.is_empty() && grants.is_empty() {
            return None;
        }

        let mut tables: HashMap<TableOid, Arc<Table>> =
            in_force.tables().map(|table| (table.oid, table.clone())).collect();
        let mut library = in_force.library.clone();
        Arc::make_mut(&mut library).is_interim = true;
        for (_, dependency) in dependencies {
            match dependency {
                Dependency::Routine(oid) => {
                    let routines = Arc::make_mut(&mut library).routines.iter_mut();
                    routines.filter(|routine| routine.oid == oid).for_each(interim::withhold);
                }
                Dependency::InnerTable(oid) => {
                    tables.entry(oid).and_modify(interim::withhold_from_subqueries);
                }
            }
        }
        for DoubtedGrant { role, .. } in grants {
            tables.entry(moment.table).and_modify(|table| {
                Arc::make_mut(table).grants.remove(&role);
            });
        }
        Some(Catalog::new(tables.into_values(), library))
    }
}

/// Who last wrote each row that says the same as before.
fn rewritten<'a>(before: &'a [RuleRow], after: &'a [RuleRow]) -> impl Iterator<Item = u32> {
    let is_rewritten = |new: &&RuleRow| {
        let mut alike = before.iter().filter(|old| old.content == new.content).peekable();
        alike.peek().is_some()
            && alike.all(|old| old.writer != new.writer && !new.was_migrated_since(old))
    };
    after.iter().filter(is_rewritten).map(|row| row.writer)
}

/// Likewise. A policy may have come back under another name, but to rename one is harmless.
fn policy_writers<'a>(before: &'a Grant, after: &'a Grant) -> impl Iterator<Item = u32> {
    let [old, new] = [before, after].map(|grant| grant.policies.iter().flatten());
    let replaces = |new: &Policy, old: &Policy| {
        let is_gone = after.policies.iter().flatten().all(|policy| policy.oid != old.oid);
        (old.is_permissive, &old.condition) == (new.is_permissive, &new.condition)
            && old.version != new.version
            && (old.name == new.name || is_gone)
    };
    let rewritten = new.filter(move |new| old.clone().any(|old| replaces(new, old)));
    rewritten.filter_map(|policy| policy.version.parse().ok())
}

fn routine_writer(old: &Routine, new: &Routine) -> Option<u32> {
    let is_rewritten = old.oid == new.oid
        && old.version != new.version
        && *old == Routine { version: old.version.clone(), ..new.clone() };
    if is_rewritten { new.version.parse().ok() } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::replication::interim::tests::table;

    const CHANGE: Moment = Moment {
        table: TableOid(1),
        xid: Xid(100),
        was_unwatched: false,
        is_newly_described: true,
    };

    const GRANT: RuleRow = RuleRow { content: 7, writer: 50, shape: 1, has_newer_parts: true };

    fn catalog(row: RuleRow) -> Catalog {
        let mut table = table(1);
        table.grants.values_mut().for_each(|grant| grant.rule_rows = vec![row]);
        Catalog::new([Arc::new(table)], Arc::default())
    }

    fn keeps_its_grant(after: RuleRow, moment: Moment) -> bool {
        let (before, mut doubts) = (catalog(GRANT), Doubts::default());
        doubts.add(&before, &catalog(after), Xid(200));
        let in_force = doubts.apply(&before, moment).unwrap_or(before);
        in_force.get(TableOid(1)).unwrap().grants.contains_key("web")
    }

    #[test]
    fn a_grant_is_withheld_only_if_it_may_have_been_away_at_the_change() {
        let regrant = RuleRow { writer: 101, ..GRANT };
        assert!(!keeps_its_grant(regrant, CHANGE));
        assert!(keeps_its_grant(RuleRow { writer: 50, ..regrant }, CHANGE));
        assert!(keeps_its_grant(RuleRow { content: 8, ..regrant }, CHANGE));
        assert!(keeps_its_grant(RuleRow { shape: 2, ..regrant }, CHANGE));
        assert!(!keeps_its_grant(RuleRow { shape: 2, has_newer_parts: false, ..regrant }, CHANGE));
        assert!(keeps_its_grant(regrant, Moment { is_newly_described: false, ..CHANGE }));
        assert!(keeps_its_grant(regrant, Moment { table: TableOid(2), ..CHANGE }));

        let earlier = RuleRow { writer: 99, ..regrant };
        assert!(keeps_its_grant(earlier, CHANGE));
        assert!(!keeps_its_grant(earlier, Moment { was_unwatched: true, ..CHANGE }));
    }
}
