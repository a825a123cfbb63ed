//! Loads a connection's stale subsets from one snapshot.

use super::Shared;
use super::feed::Feed;
use super::frames::SnapshotFrames;
use super::socket::{End, Socket};
use super::subscription::{Lacking, Phase, Subscription};
use crate::access::{Identity, View};
use crate::catalog::Reading;
use crate::postgres::sqlstate;
use crate::protocol::{Code, Response};
use crate::replication::Source;
use crate::snapshot::Snapshot;
use anyhow::anyhow;
use std::sync::Arc;
use std::time::Duration;
use tokio_postgres::error::SqlState;

/// A migration can get between reading the catalog and locking the tables.
const RETRIES: usize = 3;
/// An open snapshot holds a connection and locks, so a client that stops reading is dropped.
const STALL_LIMIT: Duration = Duration::from_secs(20);

/// Leaves them loading, and returns a reading that the log must pass before they are exact. If a
/// table is locked, it leaves them waiting and returns `None`.
pub async fn load(
    shared: &Shared,
    source: &Source,
    identity: &Identity,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<Option<Arc<Reading>>, End> {
    let mut failures = 0;
    loop {
        match attempt(shared, source, identity, feed, socket).await {
            Ok(None) => {}
            Err(End::Failed(error)) if sqlstate(&error) == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                feed.subscriptions.edit(|all| {
                    all.iter_mut().for_each(|subscription| defer(subscription, socket))
                });
                return Ok(None);
            }
            Err(End::Failed(_)) if failures < RETRIES => {
                failures += 1;
                shared.watcher.fresh().await?;
            }
            outcome => return outcome,
        }
    }
}

fn defer(subscription: &mut Subscription, socket: &mut Socket) {
    if let Phase::Stale(reason) = subscription.phase {
        socket.out.push(&subscription.reset(reason));
        subscription.phase = Phase::Waiting(reason);
    }
}

/// `None` if a subset had to be ended, which leaves the others to be loaded again.
async fn attempt(
    shared: &Shared,
    source: &Source,
    identity: &Identity,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<Option<Arc<Reading>>, End> {
    let catalog = shared.watcher.latest().catalog.clone();
    feed.subscriptions.retain(&mut socket.out, |subscription, role, _| {
        if subscription.awaits_load().is_some() {
            subscription.set_view(View::new(&catalog, &subscription.selection, role)?);
        }
        Ok(())
    });
    let stale: Vec<&Subscription> = feed
        .subscriptions
        .iter()
        .filter(|subscription| subscription.awaits_load().is_some())
        .collect();
    let with_rows = stale.iter().filter(|subscription| subscription.selection.with_rows);
    let views: Vec<&View> = with_rows.map(|subscription| subscription.view()).collect();

    // Read before the snapshot begins, which therefore sees everything up to here.
    let settled = source.fanout.head().settled;
    let snapshot = match views.is_empty() {
        true => None,
        false => Some(Snapshot::begin(&shared.snapshots, identity, &views).await?),
    };
    let reading = shared.watcher.fresh().await?;
    for subscription in &stale {
        let now = View::new(&reading.catalog, &subscription.selection, &identity.role);
        if !now.is_ok_and(|view| view.fingerprint == subscription.view().fingerprint) {
            return Err(anyhow!("table \"{}\" keeps changing", subscription.selection.table).into());
        }
    }

    for subscription in stale {
        if let Some(reason) = subscription.awaits_load() {
            socket.out.push(&subscription.reset(reason));
        }
        let Some(snapshot) = snapshot.as_ref().filter(|_| subscription.selection.with_rows) else {
            continue;
        };
        match send_rows(snapshot, subscription, socket).await {
            Err(End::Failed(error)) if is_bad_text(&error) => {
                let (id, table) = (subscription.id.clone(), &subscription.selection.table);
                let refusal = Code::Unsupported
                    .because(format!("table \"{table}\" holds text that is not valid UTF-8"));
                feed.subscriptions.edit(|all| all.retain(|other| other.id != id));
                socket.out.push(&Response::error(Some(id), refusal));
                return Ok(None);
            }
            outcome => outcome?,
        }
    }

    let mut unseen = Lacking::Nothing;
    if let Some(snapshot) = snapshot {
        unseen = Lacking::Unseen(Arc::new(snapshot.visibility.clone()));
        snapshot.end().await?;
        feed.rewind(source.log.seek(settled).map_err(anyhow::Error::from)?.offset);
    }
    feed.subscriptions.edit(|all| {
        for subscription in
            all.iter_mut().filter(|subscription| subscription.awaits_load().is_some())
        {
            subscription.phase = Phase::Loading(if subscription.selection.with_rows {
                unseen.clone()
            } else {
                Lacking::Nothing
            });
        }
    });
    Ok(Some(reading))
}

fn is_bad_text(error: &anyhow::Error) -> bool {
    matches!(
        sqlstate(error),
        Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE | &SqlState::UNTRANSLATABLE_CHARACTER)
    )
}

async fn send_rows(
    snapshot: &Snapshot,
    subscription: &Subscription,
    socket: &mut Socket,
) -> Result<(), End> {
    let mut frames = SnapshotFrames::new(subscription.id.clone());
    let mut rows = snapshot.rows(subscription.view()).await?;
    while let Some(row) = rows.next().await? {
        frames.put(row, &mut socket.out);
        if socket.out.is_full() {
            tokio::time::timeout(STALL_LIMIT, socket.flush()).await.map_err(|_| End::Gone)??;
        }
    }
    frames.flush(&mut socket.out);
    Ok(())
}
