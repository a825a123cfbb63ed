//! What a write to a table, or a call of a function, may read and run, as Postgres's catalog had it
//! at one moment. Each write confirms before its commit that no DDL has changed that since.

use super::failure::Failure;
use super::statement::Statement;
use super::step::Step;
use super::tactics::Tactic;
use crate::catalog::{Table, TableOid, Watcher};
use crate::digest::short_hash;
use crate::postgres::{Actor, Session, Text, pinned};
use crate::protocol::TxnId;
use parking_lot::Mutex;
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::Arc;
use tokio_postgres::error::SqlState;

pub struct Footprint {
    /// A table or a function.
    subject: Arc<Table>,
    /// SQL for whether it is still so. Run it as the server, once the write has locked its tables.
    pub holds: String,
    /// A plan that Postgres has kept may hold an earlier user's claims, since a function that is marked
    /// `IMMUTABLE` reads them.
    pub keeps_claims: bool,
    /// Likewise for a domain's constraint, which a session keeps for good.
    pub spoils_session: bool,
    /// It may change the role or a setting, or leave a lock or a temporary table.
    pub may_alter_session: bool,
    /// A rule or a trigger may act once a statement has returned its rows.
    pub acts_afterwards: bool,
    /// The table's policies, defaults or triggers may read it.
    pub reads_itself: bool,
    /// The tables that its triggers or its function may write.
    pub also_writes: Vec<u32>,
    /// The versions of the catalog's rows for the table's columns and its stamp triggers.
    columns: Vec<String>,
    stamps: Vec<String>,
}

/// Tells whether a migration may have changed a table's values and left their versions, which takes a
/// change to a column or to the stamp trigger.
///
/// A stored format: how many columns the table had, and a hash. So a new column does not count.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout(usize, u64);

impl Layout {
    pub fn columns(&self) -> usize {
        self.0
    }
}

/// Those of one write.
#[derive(Default)]
pub struct Footprints(Vec<Arc<Footprint>>);

/// By whether it is a function, and its OID.
type SubjectId = (bool, u32);

#[derive(Default)]
pub struct FootprintCache {
    cached: Mutex<Cached>,
    /// So that writes which need the same one read it once.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Cached {
    /// See [`crate::catalog::CatalogSnapshot::routines`].
    routines: u64,
    footprints: HashMap<SubjectId, Arc<Footprint>>,
}

fn id_of(subject: &Table) -> SubjectId {
    subject.function().map_or((false, subject.oid.0), |function| (true, function.oid))
}

fn is_same(one: &Arc<Table>, other: &Arc<Table>) -> bool {
    Arc::ptr_eq(one, other) || one == other
}

impl FootprintCache {
    /// Call outside a transaction. Fails as outdated unless the subjects are as the catalog has them now.
    pub async fn of(
        &self,
        session: &Session,
        watcher: &Watcher,
        subjects: &[Arc<Table>],
    ) -> Result<Footprints, Failure> {
        let routines = watcher.latest().routines;
        let (mut footprints, mut read) = (Vec::new(), Vec::new());
        let is_any_missing = subjects.iter().any(|subject| self.get(subject, routines).is_none());
        let _turn = if is_any_missing { Some(self.reading.lock().await) } else { None };
        for subject in subjects {
            match self.get(subject, routines) {
                Some(footprint) => footprints.push(footprint),
                None => read.push(Footprint::read(session, subject).await?),
            }
        }
        if !read.is_empty() {
            // Later than the footprints, so that while these hold, it does too.
            let reading = watcher.fresh().await?;
            for footprint in read.into_iter().map(Arc::new) {
                let Footprint { subject, .. } = &*footprint;
                let now = reading.catalog.source(&subject.name(), subject.function().is_some());
                if !now.is_some_and(|now| is_same(now, subject)) {
                    return Err(Failure::Outdated);
                }
                self.cached.lock().footprints.insert(id_of(subject), footprint.clone());
                footprints.push(footprint);
            }
        }
        footprints.sort_by_key(|footprint| id_of(&footprint.subject));
        Ok(Footprints(footprints))
    }

    pub fn clear(&self) {
        self.cached.lock().footprints.clear();
    }

    fn get(&self, subject: &Arc<Table>, routines: u64) -> Option<Arc<Footprint>> {
        let mut cached = self.cached.lock();
        // A word in a function's text may have come to name another.
        if std::mem::replace(&mut cached.routines, routines) != routines {
            cached.footprints.clear();
        }
        cached.footprints.get(&id_of(subject)).filter(|it| is_same(&it.subject, subject)).cloned()
    }
}

impl Footprint {
    async fn read(session: &Session, subject: &Arc<Table>) -> Result<Footprint, Failure> {
        let (is_function, oid) = id_of(subject);
        let parameters = [Text::of(oid), Text::of(is_function)];
        let row = session.row(include_str!("footprint.sql"), &parameters).await?;
        // Postgres notes that a plan depends on a table only for a constant of this type.
        let list = |oids: Vec<u32>| {
            let constants = Vec::from_iter(oids.iter().map(|oid| format!("'{oid}'::oid")));
            format!("array[{}]::oid[]", constants.join(", "))
        };
        let (version, routines): (i64, Vec<u32>) = (row.try_get(1)?, row.try_get(2)?);
        let mut holds = format!("pgwake.version_of({}) = {version}", list(row.try_get(0)?));
        if !routines.is_empty() {
            holds += &format!(
                " and array(select xmin from pg_proc where oid = any ({}) order by oid)::text = {}",
                list(routines),
                escape_literal(row.try_get(3)?)
            );
        }
        Ok(Footprint {
            subject: subject.clone(),
            holds,
            keeps_claims: row.try_get(4)?,
            may_alter_session: row.try_get(5)?,
            spoils_session: row.try_get(11)?,
            acts_afterwards: row.try_get(6)?,
            reads_itself: row.try_get(7)?,
            columns: row.try_get(8)?,
            stamps: row.try_get(9)?,
            also_writes: row.try_get(10)?,
        })
    }

    pub fn layout(&self) -> Layout {
        self.layout_up_to(self.columns.len())
    }

    pub fn still_has(&self, earlier: &Layout) -> bool {
        self.layout_up_to(earlier.0.min(self.columns.len())) == *earlier
    }

    fn layout_up_to(&self, count: usize) -> Layout {
        Layout(count, short_hash(&(&self.columns[..count], &self.stamps)))
    }
}

impl Footprints {
    pub fn of(&self, subject: &Table) -> Option<&Footprint> {
        self.find(id_of(subject))
    }

    pub fn of_table(&self, table: TableOid) -> Option<&Footprint> {
        self.find((false, table.0))
    }

    fn find(&self, id: SubjectId) -> Option<&Footprint> {
        Some(&self.0[self.0.binary_search_by_key(&id, |it| id_of(&it.subject)).ok()?])
    }

    pub fn keep_claims(&self) -> bool {
        self.0.iter().any(|footprint| footprint.keeps_claims)
    }

    pub fn spoil_session(&self) -> bool {
        self.0.iter().any(|footprint| footprint.spoils_session)
    }

    pub fn may_alter_session(&self) -> bool {
        self.0.iter().any(|footprint| footprint.may_alter_session)
    }

    /// For after a step that others follow: SQL that takes back what its code may have set, as by `RESET ROLE`.
    pub fn restoring(&self, step: &Step, write: TxnId, actor: Actor<'_>) -> Option<Statement> {
        self.of(step.subject()).filter(|footprint| footprint.may_alter_session)?;
        let mut statement = Statement::default();
        let id = statement.bind_owned(Text::of(write));
        let mut list = format!(
            "pg_catalog.set_config('pgwake.txn_id', {id}, true), {}",
            statement.acting(actor)
        );
        if step.subject().function().is_some() {
            list = format!("{}, {list}", pinned::again());
        }
        Some(statement.with(format!("select {list}")))
    }

    /// As SQL.
    pub fn hold(&self) -> String {
        Vec::from_iter(self.0.iter().map(|footprint| footprint.holds.as_str())).join(" and ")
    }

    /// It fails by dividing, so that a commit can be sent right behind it.
    pub async fn confirm(&self, session: &Session) -> Result<(), Failure> {
        match session.rows(&format!("select 1 / ({})::int", self.hold()), &[]).await {
            Err(error) if error.code() == Some(&SqlState::DIVISION_BY_ZERO) => {
                Err(Failure::Needs(Tactic::ConfirmFirst(self.hold())))
            }
            outcome => Ok(outcome.map(drop)?),
        }
    }
}
