//! All that a query may read, found by following its definitions through the catalog.

use super::mentions::Mentions;
use crate::access::View;
use crate::catalog::{CatalogSnapshot, SourceKind, TableOid};
use crate::digest::identity_of;
use crate::postgres::{Session, Text, explain};
use crate::query::Queries;
use crate::turns::User;
use anyhow::Result;
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Debug, Default, Clone, PartialEq)]
pub struct Reach {
    /// Any change to these may change any row. The subset's own table is here only if that is so for it.
    pub tables: BTreeSet<TableOid>,
    /// The answer can change with nothing in the log to tell of it.
    pub needs_timer: bool,
    /// Its tables are known only by their names in a function's text.
    pub is_guessed: bool,
    /// It may read other tables at each run.
    pub is_dynamic: bool,
    /// Changes with the definition of anything that it reads.
    version: u128,
}

impl Queries {
    pub(super) async fn reach_of(
        &self,
        view: &View,
        reading: &CatalogSnapshot,
    ) -> Result<Arc<Reach>> {
        let (table, mut start, mut own) = (&view.table, Mentions::default(), None);
        match table.function() {
            Some(function) => drop(start.functions.insert(function.oid)),
            None if table.kind() == SourceKind::Table && table.is_logged() => {
                own = Some(table.oid.0)
            }
            None => drop(start.relations.insert(table.oid.0)),
        }
        if let Some(condition) = &view.delegated {
            start.relations.extend(condition.tables.iter().map(|table| table.0));
            start.reads_the_clock = condition.reads_the_clock;
        }
        let policies =
            Vec::from_iter(table.grants[view.role()].policies.iter().flatten().map(|it| it.oid));
        let question = (own, &policies, &start.relations, &start.functions, start.reads_the_clock);
        let question = identity_of(&(reading.ddl, reading.digest, question));
        let find = async {
            let lease = self.lookups.lease(User::NOBODY).await?;
            let mut reach = follow(&lease, start, own, &policies).await?;
            lease.release();
            let is_logged =
                |oid: &TableOid| reading.catalog.get(*oid).is_some_and(|table| table.is_logged());
            reach.needs_timer |= !reach.tables.iter().all(is_logged);
            Ok(reach.into())
        };
        self.queried.reaches.get_or_insert_async(&question, find).await
    }
}

/// Of the table `own`, only `policies` count, unless something else leads to it.
async fn follow(
    session: &Session,
    mut found: Mentions,
    own: Option<u32>,
    policies: &[u32],
) -> Result<Reach> {
    let (mut reach, mut seen) = (Reach::default(), BTreeSet::new());
    // Each round asks about all that is known so far, until it finds nothing new.
    loop {
        let is_reached = |own: &u32| reach.tables.contains(&TableOid(*own));
        let parameters = [
            Text::array(&found.relations),
            Text::array(&found.functions),
            Text::array(&found.relation_names),
            Text::array(&found.function_names),
            Text::array(policies),
            Text::array(own.filter(|own| !is_reached(own))),
        ];
        let before = (seen.len(), reach.tables.len());
        for row in session.rows(include_str!("reach.sql"), &parameters).await.map_err(explain)? {
            let (kind, oid): (String, u32) = (row.try_get(0)?, row.try_get(1)?);
            if kind == "table" && Some(oid) != own {
                reach.tables.insert(TableOid(oid));
            }
            if !seen.insert((kind, oid, row.try_get::<_, String>(2)?)) {
                continue;
            }
            row.try_get::<_, Option<&str>>(3)?.into_iter().for_each(|tree| found.add_tree(tree));
            if let Some(body) = row.try_get::<_, Option<&str>>(4)?.filter(|body| !body.is_empty()) {
                found.add_body(body);
                reach.is_guessed = true;
            }
            found.relations.extend(row.try_get::<_, Vec<u32>>(5)?);
            reach.needs_timer |= row.try_get::<_, bool>(6)?;
        }
        if let Some(own) = own {
            let sql = "select from pg_class where oid = $1::oid and (oid = any ($2::oid[]) or relname = any ($3::name[]))";
            let names =
                [Text::of(own), Text::array(&found.relations), Text::array(&found.relation_names)];
            reach.tables.extend(session.optional_row(sql, &names).await?.map(|_| TableOid(own)));
        }
        if before == (seen.len(), reach.tables.len()) {
            let needs_timer = reach.needs_timer || found.reads_the_clock || found.is_dynamic;
            return Ok(Reach {
                needs_timer,
                is_dynamic: found.is_dynamic,
                version: identity_of(&seen),
                ..reach
            });
        }
    }
}
