//! Loads subsets from one snapshot.

use super::LoadContext;
use super::pipe::Pipe;
use crate::access::View;
use crate::catalog::{Table, TableOid};
use crate::failpoint;
use crate::filter::{Answers, Filter, Program};
use crate::log::Cut;
use crate::protocol::ProtocolError;
use crate::query::QueryError;
use crate::server::close::CloseReason;
use crate::server::subset::filter_state::{FilterState, Quota};
use crate::server::subset::job::{Outcome, Reached, Report, Task};
use crate::server::subset::kind;
use crate::server::transport::frames::SnapshotFrames;
use crate::snapshot::Snapshot;
use crate::turns::Turn;
use anyhow::anyhow;
use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// A migration can get between reading the catalog and locking the tables.
const RETRIES: usize = 3;
/// After this long, a snapshot lets go of its locks and its connection, and further subsets queue
/// for another.
const TURN: Duration = Duration::from_secs(2);

/// Why an attempt has stopped short.
enum Setback {
    /// A slow snapshot gave way to others.
    GaveWay,
    /// One of these is locked.
    Lock(Vec<Arc<Table>>),
    Query(QueryError),
    Close(CloseReason),
}

struct Loader<'a> {
    context: LoadContext<'a>,
    quota: &'a Quota,
    pipe: &'a mut Pipe,
    /// Those without an outcome, each with whether it has been begun.
    tasks: VecDeque<(Task, bool)>,
    locked: HashSet<TableOid>,
}

impl<E: Into<QueryError>> From<E> for Setback {
    fn from(error: E) -> Setback {
        Setback::Query(error.into())
    }
}

/// It may leave some without an outcome, for another job.
pub async fn load(
    context: LoadContext<'_>,
    tasks: Vec<Task>,
    quota: &Quota,
    pipe: &mut Pipe,
) -> Result<(), CloseReason> {
    let tasks = tasks.into_iter().map(|task| (task, false)).collect();
    let mut loader = Loader { context, quota, pipe, tasks, locked: HashSet::new() };
    let (mut failures, mut long_turn) = (0, None);
    loop {
        match loader.attempt(&mut long_turn).await {
            Ok(()) => return Ok(()),
            Err(Setback::GaveWay) => {
                long_turn =
                    Some(context.shared.snapshots.long_turn(context.identity.user()).await?);
            }
            Err(Setback::Lock(tables)) => loader.locked.extend(find_locked(context, tables).await?),
            Err(Setback::Close(reason)) => return Err(reason),
            Err(Setback::Query(error)) => match CloseReason::from(error) {
                CloseReason::Failed(_) if failures < RETRIES => {
                    failures += 1;
                    context.shared.watcher.fresh().await?;
                }
                reason => return Err(reason),
            },
        }
    }
}

/// By halves, among tables that could not be locked together. It always finds one, since a half that
/// is free leaves the blame to the other.
async fn find_locked(
    LoadContext { shared, identity, .. }: LoadContext<'_>,
    mut tables: Vec<Arc<Table>>,
) -> Result<Option<TableOid>, CloseReason> {
    tables.sort_by_key(|table| table.oid);
    tables.dedup_by_key(|table| table.oid);
    let mut suspects = &tables[..];
    while suspects.len() > 1 {
        let (first, rest) = suspects.split_at(suspects.len() / 2);
        let begun = Snapshot::begin(&shared.snapshots, &shared.limits, Some(identity), first).await;
        suspects = match begun.map_err(QueryError::from) {
            Ok(snapshot) => {
                snapshot.end().await;
                rest
            }
            Err(QueryError::Locked) => first,
            Err(error) => return Err(error.into()),
        };
    }
    Ok(suspects.first().map(|table| table.oid))
}

/// Returns only if a snapshot that began then has to end, so that others get a connection.
pub(super) async fn until_it_must_give_way(
    context: LoadContext<'_>,
    began: Instant,
    has_rows: &AtomicBool,
    long_turn: &mut Option<Turn>,
) {
    if long_turn.is_none() {
        *long_turn =
            context.shared.snapshots.extend_turn(context.identity.user(), began, has_rows).await;
    }
    if long_turn.is_some() {
        std::future::pending().await
    }
}

impl Loader<'_> {
    async fn attempt(&mut self, long_turn: &mut Option<Turn>) -> Result<(), Setback> {
        let (context, programs) = (self.context, self.compile().await?);
        if self.tasks.is_empty() {
            return Ok(());
        }
        let (mut snapshot, reached) = self.open().await?;
        let (has_rows, began) = (AtomicBool::new(false), Instant::now());
        for program in programs {
            let Some((task, is_begun)) = self.tasks.front_mut() else { break };
            *is_begun = *is_begun || task.ticket.take();
            if *is_begun && !task.ticket.is_void() {
                let began = snapshot.as_ref().map_or(began, |snapshot| snapshot.began);
                let loading = Loading { context, task, quota: self.quota, has_rows: &has_rows };
                let loaded = tokio::select! {
                    biased;
                    loaded = loading.run(program, snapshot.as_mut(), self.pipe) => loaded,
                    () = task.ticket.voided() => return Ok(()),
                    () = until_it_must_give_way(context, began, &has_rows, long_turn) => return Err(Setback::GaveWay),
                };
                let outcome = match (loaded, &mut snapshot) {
                    (Ok(filter_state), _) => Outcome::Loaded(filter_state, reached.clone()),
                    // On an index, say, so that no search would find it.
                    (Err(Setback::Query(QueryError::Locked)), Some(snapshot)) => {
                        snapshot.recover().await?;
                        Outcome::Locked
                    }
                    (Err(Setback::Query(QueryError::Refused(refusal))), None) => {
                        Outcome::Refused(refusal)
                    }
                    (Err(Setback::Query(error)), Some(snapshot)) => {
                        Outcome::Refused(refusal_of(error, snapshot, &task.view).await?)
                    }
                    (Err(setback), _) => return Err(setback),
                };
                self.pipe.done(&task.ticket, outcome);
            }
            self.tasks.pop_front();
            if began.elapsed() > TURN {
                break;
            }
        }
        if let Some(snapshot) = snapshot {
            snapshot.end().await;
            failpoint::visit("snapshot-read");
        }
        Ok(())
    }

    /// Gives each task its view of today, and settles those that are refused or locked. Returns a
    /// program for each that is left, if it has a rule.
    async fn compile(&mut self) -> Result<Vec<Option<Arc<Program>>>, Setback> {
        let (context, catalog) =
            (self.context, self.context.shared.watcher.latest().catalog.clone());
        let (mut programs, mut answers) = (Vec::new(), Answers::default());
        while let Some((task, _)) = self.tasks.get_mut(programs.len()) {
            let compiled = match task.view.under(&catalog, &task.selection, &context.identity.role)
            {
                Err(refusal) => Err(Outcome::Refused(refusal)),
                Ok(view) => {
                    task.view = view;
                    let is_locked =
                        task.view.tables().any(|table| self.locked.contains(&table.oid));
                    match &task.view.rule {
                        rule if is_locked || rule.as_ref().is_some_and(|rule| rule.is_pending) => {
                            Err(Outcome::Locked)
                        }
                        None => Ok(None),
                        Some(rule) => match context.compile(&task.view, rule, &mut answers).await {
                            Ok(program) => Ok(Some(program)),
                            Err(error) => Err(Outcome::Refused(error.downcast()?)),
                        },
                    }
                }
            };
            match compiled {
                Ok(program) => programs.push(program),
                Err(outcome) => {
                    self.pipe.done(&task.ticket, outcome);
                    self.tasks.remove(programs.len());
                }
            }
        }
        Ok(programs)
    }

    /// Subsets of changes only need no snapshot, unless they have sets.
    async fn open(&self) -> Result<(Option<Snapshot>, Reached), Setback> {
        let LoadContext { queries, identity, .. } = self.context;
        let tasks = || self.tasks.iter().map(|(task, _)| task);
        let reads =
            |task: &&Task| kind::of(&task.selection).holds_rows() || task.view.tables().count() > 1;
        let tables = Vec::from_iter(tasks().filter(reads).flat_map(|task| task.view.tables()));
        let (snapshot, cut, reading) = if tables.is_empty() {
            let reading = queries.fresh_catalog().await?;
            (None, Cut::at(reading.lsn), reading)
        } else {
            match queries.snapshot(identity, tables.clone()).await {
                Err(QueryError::Locked) => {
                    return Err(Setback::Lock(tables.into_iter().cloned().collect()));
                }
                opened => opened.map(|(snapshot, cut, reading)| (Some(snapshot), cut, reading))?,
            }
        };
        for Task { view, selection, .. } in tasks() {
            if !view.holds_under(&reading.catalog, selection, &identity.role) {
                return Err(anyhow!("table \"{}\" keeps changing", selection.table).into());
            }
        }
        let offset =
            queries.source.log.seek(cut.start().min(queries.source.fanout.head().lsn())).await?;
        Ok((snapshot, Reached { cut, offset, horizon: reading.as_ref().into() }))
    }
}

struct Loading<'a> {
    context: LoadContext<'a>,
    task: &'a Task,
    quota: &'a Quota,
    has_rows: &'a AtomicBool,
}

impl Loading<'_> {
    async fn run(
        self,
        program: Option<Arc<Program>>,
        mut snapshot: Option<&mut Snapshot>,
        pipe: &mut Pipe,
    ) -> Result<FilterState, Setback> {
        let (Task { ticket, id, selection, view }, mut filter_state) =
            (self.task, FilterState::Everything);
        if let Some(program) = program {
            let max_parents =
                kind::of(selection).max_parents(self.context.shared.limits.max_held_parents);
            let mut filter = Filter::without_sets(program, max_parents);
            if let Some(snapshot) = &mut snapshot {
                filter = self.context.queries.filter_in(snapshot, filter).await?;
            }
            filter_state.set(filter, view, self.quota).map_err(QueryError::Refused)?;
        }
        pipe.report(Report::Started(ticket.clone(), Box::new(view.clone())));
        if let Some(snapshot) = snapshot.filter(|_| kind::of(selection).holds_rows()) {
            let (mut frames, mut rows) =
                (SnapshotFrames::new(id.clone()), snapshot.rows(view).await?);
            while let Some(row) = rows.next().await? {
                self.has_rows.store(true, Ordering::Relaxed);
                frames.put(row, &mut pipe.out);
                pipe.pass_on_if_full(ticket).await.map_err(Setback::Close)?;
            }
            frames.flush(&mut pipe.out);
            pipe.pass_on(ticket).await.map_err(Setback::Close)?;
        }
        Ok(filter_state)
    }
}

/// For an error that concerns this subset alone, after which the snapshot can go on.
async fn refusal_of(
    error: QueryError,
    snapshot: &mut Snapshot,
    view: &View,
) -> Result<ProtocolError, QueryError> {
    let refusal = match error {
        QueryError::Refused(refusal) => refusal,
        QueryError::Failed(error) => snapshot.refusal_of(error, view)?,
        other => return Err(other),
    };
    snapshot.recover().await?;
    Ok(refusal)
}
