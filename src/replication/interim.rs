//! The catalog for a transaction that is older than its latest reading. No I/O.
//!
//! What was true at that moment cannot be read any more. It lies between the definition in force
//! and the latest one, so a role gets only what both allow.

use crate::catalog::{Catalog, Column, Grant, Library, Routine, Table};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A version of a table's rules that no reading has.
const WITHHELD: i64 = 0;

/// `columns` are the stream's, where they are not those of `now`. `was_unwatched` says that no
/// reading followed the transaction promptly.
pub fn definition(
    before: Option<&Table>,
    now: &Table,
    columns: Option<Vec<Arc<Column>>>,
    was_unwatched: bool,
) -> Table {
    let mut table = now.clone();
    // A grant may have been taken away and given back around the transaction.
    let unknown_rules =
        before.map(|before| before.rules).filter(|rules| was_unwatched && *rules != now.rules);
    if columns.is_some() || unknown_rules.is_some() {
        table.revision = format!("before {}", now.whole_revision());
    }
    if before.is_some_and(|before| before.rules.version == WITHHELD) {
        table.rules.version = WITHHELD;
    }
    if let Some(rules) = unknown_rules {
        table.rules = rules;
        // If nothing came of the changes, one undid another. Then not even changes alone may go on.
        if rules.content == now.rules.content {
            table.enrolment = format!("before {}", now.enrolment);
        }
    }
    table.columns = columns.unwrap_or(table.columns);
    let Some(before) = before.filter(|before| before.enrolment.ends_with(&now.enrolment)) else {
        return table;
    };

    if !now.key.iter().all(|name| table.column(name).is_some()) {
        table.key.clone_from(&before.key);
    }
    table.grants = grants_of_both(&table, before, now);
    table
}

/// Takes in what changed from `before` to `now` without the stream describing any table again:
/// roles, routines, and the access to tables that subqueries read.
pub fn catalog(in_force: &Catalog, before: &Catalog, now: &Catalog) -> Catalog {
    let is_unchanged = |role: &str| before.library.roles.get(role) == now.library.roles.get(role);
    let narrowed = |held: &Arc<Table>| {
        let (mut table, later) = (held.clone(), now.get(held.oid));
        if !held.grants.keys().all(|role| is_unchanged(role)) {
            let mut both = later.map(|later| grants_of_both(held, held, later)).unwrap_or_default();
            Arc::make_mut(&mut table).grants.retain(|role, grant| {
                is_unchanged(role) || both.remove(role).map(|narrow| *grant = narrow).is_some()
            });
        }
        let reads = |table: &Table, role: &String| {
            let grant = table.grants.get(role)?;
            Some((grant.may_use_schema, grant.readable.clone(), grant.policies.clone()))
        };
        if let Some((earlier, later)) = before.get(held.oid).zip(later)
            && earlier.grants.keys().any(|role| reads(earlier, role) != reads(later, role))
        {
            withhold_from_subqueries(&mut table);
        }
        table
    };
    Catalog::new(in_force.tables().map(narrowed), library(&in_force.library, &now.library))
}

/// Subsets whose subqueries read it then reload or end.
pub fn withhold_from_subqueries(table: &mut Arc<Table>) {
    Arc::make_mut(table).rules.version = WITHHELD;
}

/// Subsets whose policies call it then reload or end.
pub fn withhold(routine: &mut Routine) {
    routine.executors.clear();
}

/// A new policy may need what is as new as itself. A routine that was replaced is kept in both forms.
pub fn library(before: &Arc<Library>, now: &Arc<Library>) -> Arc<Library> {
    let mut both = Library { roles: now.roles.clone(), ..Library::clone(before) };
    if both == **now {
        return now.clone();
    }
    both = Library { is_interim: true, ..Library::clone(now) };
    let is_namesake =
        |old: &Routine, new: &Routine| (&old.schema, &old.name) == (&new.schema, &new.name);
    both.routines.retain(|new| !before.routines.iter().any(|old| is_namesake(old, new)));
    let has_had_a_third_form = |new: &Routine| {
        before
            .later_routines
            .iter()
            .any(|later| later.oid == new.oid && later.version != new.version)
    };
    for mut old in before.routines.iter().cloned() {
        match now.routines.iter().find(|new| new.oid == old.oid) {
            Some(new) if has_had_a_third_form(new) => withhold(&mut old),
            Some(new) => old.executors.retain(|role| new.executors.contains(role)),
            // One that was dropped and made again may belong to the old policy or the new.
            None if now.routines.iter().any(|new| is_namesake(&old, new)) => withhold(&mut old),
            None => {}
        }
        both.routines.push(old);
    }
    let is_changed = |new: &&Routine| {
        let mut namesakes = before.routines.iter().filter(|old| is_namesake(old, new)).peekable();
        namesakes.peek().is_some()
            && namesakes.all(|old| (old.oid, &old.version) != (new.oid, &new.version))
    };
    let changed = Vec::from_iter(now.routines.iter().filter(is_changed));
    both.later_routines = now.routines.clone();
    both.later_routines.retain(|new| changed.iter().any(|other| is_namesake(other, new)));
    both.builtins.extend(before.builtins.clone());
    Arc::new(both)
}

/// For the columns of `table`.
fn grants_of_both(table: &Table, before: &Table, now: &Table) -> BTreeMap<String, Grant> {
    let of_both = |(role, grant): (&String, &Grant)| {
        let earlier = before.grants.get(role)?;
        let mut both = readable_by_both(table, (before, earlier), (now, grant));
        both.may_use_schema &= earlier.may_use_schema;
        let others = earlier.policies.iter().filter(|set| !grant.policies.contains(set));
        both.policies.extend(others.cloned());
        Some((role.clone(), both))
    };
    now.grants.iter().filter_map(of_both).collect()
}

fn readable_by_both(table: &Table, before: (&Table, &Grant), now: (&Table, &Grant)) -> Grant {
    if before.1.readable.is_none() && now.1.readable.is_none() {
        return now.1.clone();
    }
    let names = || table.columns.iter().map(|column| column.name.clone());
    let is_readable = |name: &String| {
        let verdicts =
            [before, now].map(|(table, grant)| table.column(name).map(|_| grant.may_read(name)));
        verdicts.contains(&Some(true)) && !verdicts.contains(&Some(false))
    };
    let readable: Vec<String> = names().filter(is_readable).collect();
    let is_narrowed = names().filter(|name| now.1.may_read(name)).ne(readable.iter().cloned());
    match now.1.readable.is_some() && !is_narrowed {
        true => now.1.clone(),
        false => Grant { readable: Some(readable), is_provisional: is_narrowed, ..now.1.clone() },
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn table(rules_version: i64) -> Table {
        serde_json::from_value(serde_json::json!({
            "oid": 1, "schema": "public", "relation": "t", "columns": [], "key": [],
            "key_operators": [], "key_constraints": [], "key_follows": [], "partitioned": false,
            "partitions": [], "whole_priors": true, "writable": false, "exposed": true,
            "has_heirs": false, "restricts_server": false, "enrolment": "e", "revision": "r",
            "grants": {"web": {"may_use_schema": true, "policies": []}},
            "rules": {"version": rules_version, "content": 0},
        }))
        .unwrap()
    }

    #[test]
    fn a_grant_that_changed_nothing_matters_only_if_no_one_was_watching() {
        let (before, now) = (table(1), table(2));
        assert_eq!(definition(Some(&before), &now, None, false), now);
        let unwatched = definition(Some(&before), &now, None, true);
        assert!(unwatched.revision != now.revision && unwatched.enrolment != now.enrolment);
    }
}
