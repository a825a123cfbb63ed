//! Loads a connection's stale subsets from one snapshot.

use super::Shared;
use super::feed::Feed;
use super::frames::SnapshotFrames;
use super::socket::{End, Socket};
use super::subscription::{Lacking, Phase, Subscription};
use crate::access::{Identity, View};
use crate::catalog::Reading;
use crate::replication::Source;
use crate::snapshot::Snapshot;
use anyhow::anyhow;
use std::sync::Arc;
use std::time::Duration;

/// A migration can get between reading the catalog and locking the tables.
const ATTEMPTS: usize = 4;
/// An open snapshot holds a connection and locks, so a client that stops reading is dropped.
const STALL_LIMIT: Duration = Duration::from_secs(20);

/// Leaves them loading, and returns a reading that the log must pass before they are exact.
pub async fn load(
    shared: &Shared,
    source: &Source,
    identity: &Identity,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<Arc<Reading>, End> {
    for _ in 1..ATTEMPTS {
        match attempt(shared, source, identity, feed, socket).await {
            Err(End::Failed(_)) => drop(shared.watcher.fresh().await?),
            outcome => return outcome,
        }
    }
    attempt(shared, source, identity, feed, socket).await
}

async fn attempt(
    shared: &Shared,
    source: &Source,
    identity: &Identity,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<Arc<Reading>, End> {
    let catalog = shared.watcher.latest().catalog.clone();
    feed.subscriptions.retain(&mut socket.out, |subscription, role, _| {
        if subscription.is_stale() {
            subscription.set_view(View::new(&catalog, &subscription.selection, role)?);
        }
        Ok(())
    });
    let stale: Vec<&Subscription> =
        feed.subscriptions.iter().filter(|subscription| subscription.is_stale()).collect();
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
        if let Phase::Stale(reason) = subscription.phase {
            socket.out.push(&subscription.reset(reason));
        }
        if let Some(snapshot) = snapshot.as_ref().filter(|_| subscription.selection.with_rows) {
            send_rows(snapshot, subscription, socket).await?;
        }
    }

    let mut unseen = Lacking::Nothing;
    if let Some(snapshot) = snapshot {
        unseen = Lacking::Unseen(Arc::new(snapshot.visibility.clone()));
        snapshot.end().await?;
        feed.rewind(source.log.seek(settled).map_err(anyhow::Error::from)?.offset);
    }
    feed.subscriptions.edit(|all| {
        for subscription in all.iter_mut().filter(|subscription| subscription.is_stale()) {
            subscription.phase = Phase::Loading(if subscription.selection.with_rows {
                unseen.clone()
            } else {
                Lacking::Nothing
            });
        }
    });
    Ok(reading)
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
