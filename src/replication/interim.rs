//! The catalog for a transaction that is older than its latest reading. No I/O.
//!
//! What was true at that moment cannot be read any more. It lies between the definition in force
//! and the latest one, so a role gets only what both allow. It keeps the earlier rule rows, so that
//! a stream which starts again from it comes to the same doubts.

use crate::catalog::{Catalog, Column, Grant, Routine, SchemaObjects, Table};
use std::collections::BTreeMap;
use std::sync::Arc;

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
    table.rules.is_withheld = before.is_some_and(|before| before.rules.is_withheld);
    let unknown_rules =
        before.map(|before| before.rules).filter(|rules| was_unwatched && *rules != table.rules);
    if columns.is_some() || unknown_rules.is_some() {
        table.revision = format!("before {}", now.whole_revision());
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
/// roles, routines, and the tables that subqueries read, with the access to them.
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
        if let Some(earlier) = before.get(held.oid)
            && later.is_none_or(|later| {
                !earlier
                    .has_the_values_of(later, earlier.columns.iter().map(|column| &*column.name))
                    || earlier.grants.keys().any(|role| reads(earlier, role) != reads(later, role))
            })
        {
            withhold_from_subqueries(&mut table);
        }
        table
    };
    let mut library = library(&in_force.library, &now.library);
    note_replacements(&mut library, &now.library);
    Catalog::new(in_force.tables().map(narrowed), Arc::new(library))
}

/// Subsets whose subqueries read it then reload or end.
pub fn withhold_from_subqueries(table: &mut Arc<Table>) {
    Arc::make_mut(table).rules.is_withheld = true;
}

/// Subsets whose policies call it then reload or end.
pub fn withhold(routine: &mut Routine) {
    routine.executors.clear();
}

/// A new policy may need what is as new as itself. Routines that there were before stay as they were.
pub fn library(before: &SchemaObjects, now: &SchemaObjects) -> SchemaObjects {
    let mut both = now.clone();
    both.is_interim = SchemaObjects { roles: now.roles.clone(), ..before.clone() } != *now;
    for (name, role) in &mut both.roles {
        if let Some(earlier) = before.roles.get(name) {
            role.rule_rows.clone_from(&earlier.rule_rows);
        }
    }
    both.routines.retain(|new| !before.routines.iter().any(|old| is_namesake(old, new)));
    both.routines.extend(before.routines.iter().cloned());
    both.later_routines.clone_from(&before.later_routines);
    both.builtins.extend(before.builtins.clone());
    both
}

/// A routine that was replaced is kept in both forms.
fn note_replacements(both: &mut SchemaObjects, now: &SchemaObjects) {
    let SchemaObjects { routines, later_routines, .. } = both;
    for old in routines.iter_mut() {
        let has_had_a_third_form = |new: &Routine| {
            later_routines.iter().any(|later| later.oid == new.oid && later.version != new.version)
        };
        match now.routines.iter().find(|new| new.oid == old.oid) {
            Some(new) if has_had_a_third_form(new) => withhold(old),
            Some(new) => old.executors.retain(|role| new.executors.contains(role)),
            // One that was dropped and made again may belong to the old policy or the new.
            None if now.routines.iter().any(|new| is_namesake(old, new)) => withhold(old),
            None => {}
        }
    }
    let is_changed = |new: &&Routine| {
        routines.iter().all(|old| (old.oid, &old.version) != (new.oid, &new.version))
    };
    let changed = Vec::from_iter(now.routines.iter().filter(is_changed));
    later_routines.clone_from(&now.routines);
    later_routines.retain(|new| changed.iter().any(|other| is_namesake(other, new)));
}

fn is_namesake(one: &Routine, other: &Routine) -> bool {
    (&one.schema, &one.name) == (&other.schema, &other.name)
}

/// For the columns of `table`.
fn grants_of_both(table: &Table, before: &Table, now: &Table) -> BTreeMap<String, Grant> {
    let of_both = |(role, grant): (&String, &Grant)| {
        let earlier = before.grants.get(role)?;
        let mut both = readable_by_both(table, (before, earlier), (now, grant));
        both.rule_rows.clone_from(&earlier.rule_rows);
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
    fn a_table_that_is_withheld_from_subqueries_goes_on_for_its_own_subsets() {
        let mut before = Arc::new(table(1));
        withhold_from_subqueries(&mut before);
        assert_eq!(definition(Some(&before), &table(1), None, true), *before);
    }

    #[test]
    fn a_grant_that_changed_nothing_matters_only_if_no_one_was_watching() {
        let (before, now) = (table(1), table(2));
        assert_eq!(definition(Some(&before), &now, None, false), now);
        let unwatched = definition(Some(&before), &now, None, true);
        assert!(unwatched.revision != now.revision && unwatched.enrolment != now.enrolment);
    }
}
