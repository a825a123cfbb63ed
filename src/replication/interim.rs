//! The definition of a table for a transaction that is older than the catalog reading. No I/O.
//!
//! What was true at that moment cannot be read any more. It lies between the definition in force
//! and the latest one, so a role gets only what both allow.

use crate::catalog::{Column, Grant, Table};
use crate::protocol::Xid;
use std::sync::Arc;

/// `columns` are the stream's, where they are not those of `now`.
pub fn definition(
    before: Option<&Table>,
    now: &Table,
    columns: Option<Vec<Arc<Column>>>,
    xid: Xid,
) -> Table {
    let mut table = now.clone();
    // A later transaction changed the table's own catalog row, and not by a TRUNCATE or VACUUM FULL.
    // It may have given back a grant that was gone at this point.
    let unknown_rules = before.filter(|before| {
        let (then, now) = (before.class_row, now.class_row);
        then.xmin != now.xmin && then.file == now.file && xid.nearest(now.xmin) > xid
    });
    if columns.is_some() || unknown_rules.is_some() {
        table.revision = format!("before {}", now.revision);
        table.class_row = unknown_rules.unwrap_or(now).class_row;
    }
    // If nothing came of that change, it undid another. Then not even changes alone may be sent.
    if unknown_rules.is_some_and(|before| before.class_row.content == now.class_row.content) {
        table.enrolment = format!("before {}", now.enrolment);
    }
    table.columns = columns.unwrap_or(table.columns);
    let Some(before) = before.filter(|before| before.enrolment.ends_with(&now.enrolment)) else {
        return table;
    };

    if !now.key.iter().all(|name| table.column(name).is_some()) {
        table.key.clone_from(&before.key);
    }
    table.row_security |= before.row_security;
    table.grants = (now.grants.iter())
        .filter_map(|(role, grant)| {
            let earlier = before.grants.get(role)?;
            Some((role.clone(), allowed_by_both(&table, (before, earlier), (now, grant))))
        })
        .collect();
    table
}

fn allowed_by_both(table: &Table, before: (&Table, &Grant), now: (&Table, &Grant)) -> Grant {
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
