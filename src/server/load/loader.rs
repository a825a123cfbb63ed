//! Loads a connection's stale subsets from one snapshot.

use super::snapshot_range::{LoadContext, SnapshotRange};
use crate::catalog::{Reading, Table, TableOid};
use crate::failpoint;
use crate::filter::{Answers, Filter, Program};
use crate::postgres::{ServerError, sqlstate};
use crate::protocol::{Code, Lsn, Refusal, SubsetId};
use crate::server::close::CloseReason;
use crate::server::subset::feed::Feed;
use crate::server::subset::filter_state::FilterState;
use crate::server::subset::subscription::{Lacking, Phase, Subscription};
use crate::server::transport::frames::SnapshotFrames;
use crate::server::transport::outbox::Outbox;
use crate::server::transport::socket::Socket;
use crate::snapshot::{self, Snapshot};
use crate::turns::Turn;
use anyhow::anyhow;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;

/// A migration can get between reading the catalog and locking the tables.
const RETRIES: usize = 3;
/// After this long, a snapshot lets go of its locks and its connection, and further subsets queue
/// for another.
const TURN: Duration = Duration::from_secs(2);

pub type Outcomes<T> = HashMap<SubsetId, T>;

#[derive(Debug, thiserror::Error)]
#[error("a slow snapshot gave way to others")]
struct GaveWay;

/// After the snapshot had begun, as on an index. It has the subset's tables.
#[derive(Debug, thiserror::Error)]
#[error("a subset met a lock")]
struct MetALock(Vec<TableOid>);

/// Subsets that were left loading are exact once the log has passed this reading.
pub struct Loaded {
    pub reading: Arc<Reading>,
    /// Their rows include no transaction after this.
    pub horizon: Lsn,
}

impl From<Arc<Reading>> for Loaded {
    fn from(reading: Arc<Reading>) -> Loaded {
        Loaded { horizon: reading.lsn, reading }
    }
}

/// Subsets with a locked table are left waiting. `None` if that is all of them.
pub async fn load(
    context: LoadContext<'_>,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<Option<Loaded>, CloseReason> {
    let (mut failures, mut long_turn, mut locked) = (0, None, Locked::default());
    loop {
        match attempt(context, feed, &locked, &mut long_turn, socket).await {
            Err(CloseReason::Failed(error)) if error.is::<GaveWay>() => {
                long_turn =
                    Some(context.shared.snapshots.long_turn(context.identity.user()).await?);
            }
            Err(CloseReason::Failed(ref error))
                if let Some(MetALock(tables)) = error.downcast_ref() =>
            {
                locked.0.extend(tables);
            }
            Err(end) if is_locked(&end) => {
                let due = feed.subscriptions.iter().filter(|it| locked.is_due(it));
                let tables = Vec::from_iter(due.flat_map(|it| it.view().tables()).cloned());
                locked.search(context, tables).await?;
            }
            Err(CloseReason::Failed(_)) if failures < RETRIES => {
                failures += 1;
                context.shared.watcher.fresh().await?;
            }
            outcome => return outcome,
        }
    }
}

/// The tables that one load has found locked.
#[derive(Default)]
struct Locked(HashSet<TableOid>);

impl Locked {
    /// Whether it needs loading, and no lock keeps its rows or its policies from being read.
    fn is_due(&self, subscription: &Subscription) -> bool {
        let view = subscription.view();
        subscription.awaits_load().is_some()
            && !view.rule.as_ref().is_some_and(|rule| rule.is_pending)
            && !view.tables().any(|table| self.0.contains(&table.oid))
    }

    /// By halves, among tables that could not be locked together. It always finds one, since a half
    /// that is free leaves the blame to the other.
    async fn search(
        &mut self,
        context: LoadContext<'_>,
        mut tables: Vec<Arc<Table>>,
    ) -> Result<(), CloseReason> {
        tables.sort_by_key(|table| table.oid);
        tables.dedup_by_key(|table| table.oid);
        let (LoadContext { shared, identity, .. }, mut suspects) = (context, &tables[..]);
        while suspects.len() > 1 {
            let (first, rest) = suspects.split_at(suspects.len() / 2);
            let begun = Snapshot::begin(&shared.snapshots, &shared.limits, identity, first).await;
            suspects = match begun.map_err(CloseReason::from) {
                Ok(snapshot) => {
                    snapshot.end().await;
                    rest
                }
                Err(end) if is_locked(&end) => first,
                Err(end) => return Err(end),
            };
        }
        self.0.extend(suspects.iter().map(|table| table.oid));
        Ok(())
    }
}

pub fn is_locked(end: &CloseReason) -> bool {
    matches!(end, CloseReason::Failed(error) if sqlstate(error) == Some(&SqlState::LOCK_NOT_AVAILABLE))
}

fn defer(subscription: &mut Subscription, out: &mut Outbox) {
    if let Phase::Stale(reason) = subscription.phase {
        out.push(&subscription.reset(reason));
        subscription.phase = Phase::Waiting(reason);
    }
}

/// Returns only if a snapshot that began then has to end, so that others get a connection.
async fn until_it_must_give_way(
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

async fn attempt(
    context: LoadContext<'_>,
    feed: &mut Feed,
    locked: &Locked,
    long_turn: &mut Option<Turn>,
    socket: &mut Socket,
) -> Result<Option<Loaded>, CloseReason> {
    let mut programs = compile(context, feed, locked, socket).await?;
    let stale = || feed.subscriptions.iter().filter(|it| locked.is_due(it));
    if stale().next().is_none() && feed.subscriptions.any_is_waiting() {
        return Ok(None);
    }
    let reads = |it: &&Subscription| it.selection.with_rows || it.view().tables().count() > 1;
    let tables: Vec<_> = stale().filter(reads).flat_map(|it| it.view().tables()).collect();
    let (mut snapshot, range) = match tables.is_empty() {
        true => (None, None),
        false => Some(SnapshotRange::open(context, tables).await?).unzip(),
    };
    let reading = match &range {
        Some(range) => range.reading.clone(),
        None => context.shared.watcher.fresh().await?,
    };
    for subscription in stale() {
        if !subscription.keeps_its_view_under(&reading.catalog, &context.identity.role) {
            return Err(anyhow!("table \"{}\" keeps changing", subscription.selection.table).into());
        }
    }

    let (mut outcomes, has_rows) = (Outcomes::default(), AtomicBool::new(false));
    for subscription in stale() {
        if !outcomes.is_empty() && snapshot.as_ref().is_some_and(|it| it.began.elapsed() > TURN) {
            break;
        }
        let (program, mut filter_state) =
            (programs.remove(&subscription.id), FilterState::Everything);
        let began = snapshot.as_ref().map_or_else(Instant::now, |snapshot| snapshot.began);
        let loading = async {
            if let Some(program) = program {
                let filter = match &mut snapshot {
                    Some(snapshot) => snapshot.filter(&program).await?,
                    None => Filter { program, sets: Vec::new() },
                };
                filter_state
                    .set(filter, None, &feed.subscriptions.quota)
                    .map_err(anyhow::Error::from)?;
            }
            subscription
                .awaits_load()
                .into_iter()
                .for_each(|it| socket.out.push(&subscription.reset(it)));
            match snapshot.as_mut().filter(|_| subscription.selection.with_rows) {
                Some(snapshot) => send_rows(snapshot, subscription, &has_rows, socket).await,
                None => Ok(()),
            }
        };
        let loaded = tokio::select! {
            biased;
            loaded = loading => loaded,
            () = until_it_must_give_way(context, began, &has_rows, long_turn) => return Err(anyhow!(GaveWay).into()),
        };
        let outcome = match (loaded, &mut snapshot) {
            (Err(end), _) if is_locked(&end) => {
                let tables = subscription.view().tables().map(|table| table.oid);
                return Err(anyhow!(MetALock(tables.collect())).into());
            }
            (Err(CloseReason::Failed(error)), Some(snapshot)) => {
                Err(refusal_of(error, snapshot, subscription).await?)
            }
            (Err(CloseReason::Failed(error)), None) => Err(error.downcast()?),
            (outcome, _) => Ok(outcome.map(|()| filter_state)?),
        };
        outcomes.insert(subscription.id.clone(), outcome);
    }

    let mut lacking = Lacking { after: reading.lsn, unseen_by: None };
    if let Some((snapshot, range)) = snapshot.zip(range) {
        snapshot.end().await;
        failpoint::visit("snapshot-read");
        feed.rewind(range.start);
        lacking = Lacking { after: Lsn(0), unseen_by: Some(range.visibility) };
    }
    feed.subscriptions.retain(&mut socket.out, |subscription, _, _| {
        if let Some(outcome) = outcomes.remove(&subscription.id) {
            (subscription.filter_state, subscription.phase) =
                (outcome?, Phase::Loading(lacking.clone()));
        } else if let Some(reason) = subscription.awaits_load()
            && locked.is_due(subscription)
        {
            subscription.phase = Phase::Stale(reason);
        }
        Ok(())
    });
    Ok(Some(reading.into()))
}

/// Gives each stale subset its view of today, ends those that are refused, and defers the locked.
async fn compile(
    context: LoadContext<'_>,
    feed: &mut Feed,
    locked: &Locked,
    socket: &mut Socket,
) -> Result<Outcomes<Arc<Program>>, CloseReason> {
    let catalog = context.shared.watcher.latest().catalog.clone();
    feed.subscriptions.retain(&mut socket.out, |subscription, role, out| {
        if subscription.awaits_load().is_some() {
            subscription.set_view(subscription.view().under(
                &catalog,
                &subscription.selection,
                role,
            )?);
        }
        if !locked.is_due(subscription) {
            defer(subscription, out);
        }
        Ok(())
    });
    let (mut programs, mut refusals) = (Outcomes::default(), Outcomes::<Refusal>::default());
    let mut answers = Answers::default();
    for subscription in feed.subscriptions.iter().filter(|it| locked.is_due(it)) {
        let (Some(rule), id) = (&subscription.view().rule, subscription.id.clone()) else {
            continue;
        };
        match context
            .shared
            .compiler
            .compile(
                rule,
                &catalog.library,
                (context.identity.user(), &context.identity.claims),
                &mut answers,
            )
            .await
        {
            Ok(program) => drop(programs.insert(id, program)),
            Err(error) => drop(refusals.insert(id, error.downcast()?)),
        }
    }
    feed.subscriptions
        .retain(&mut socket.out, |it, _, _| refusals.remove(&it.id).map_or(Ok(()), Err));
    Ok(programs)
}

/// For an error that concerns this subset alone, after which the snapshot can go on.
pub async fn refusal_of(
    error: anyhow::Error,
    snapshot: &mut Snapshot,
    subscription: &Subscription,
) -> Result<Refusal, CloseReason> {
    let (view, table) = (subscription.view(), &subscription.selection.table);
    let reported = error.downcast_ref::<ServerError>();
    let refusal = match reported.map(|error| (error.code.code(), snapshot::refusal(error))) {
        _ if let Some(refusal) = snapshot.overtime(&error) => refusal,
        _ if let Some(refusal) = snapshot.oversize(&error) => refusal,
        Some(("22021" | "22P05", _)) => Code::Unsupported.because(format!(
            "table \"{table}\" or the subset's `where` holds text that is not valid in both UTF-8 \
             and the database's encoding"
        )),
        // Such a message can quote a value that a policy reads and the user may not.
        Some((sqlstate, Some(Refusal { code, .. })))
            if view.is_under_policies() && !sqlstate.starts_with("42") =>
        {
            let places = view.rule.as_ref().map(|rule| rule.places()).unwrap_or_default();
            code.because(format!("{places}: it fails on a row, with SQLSTATE {sqlstate}"))
        }
        Some((_, Some(refusal))) if view.rule.is_some() => refusal,
        _ => error.downcast()?,
    };
    snapshot.recover().await?;
    Ok(refusal)
}

async fn send_rows(
    snapshot: &mut Snapshot,
    subscription: &Subscription,
    has_rows: &AtomicBool,
    socket: &mut Socket,
) -> Result<(), CloseReason> {
    let mut frames = SnapshotFrames::new(subscription.id.clone());
    let mut rows = snapshot.rows(subscription.view()).await?;
    while let Some(row) = rows.next().await? {
        has_rows.store(true, Ordering::Relaxed);
        frames.put(row, &mut socket.out);
        socket.offer().await?;
    }
    frames.flush(&mut socket.out);
    Ok(())
}
