//! Waiting for a turn to publish. Postgres gives the slot to one instance, and that is all the election.

use super::reader::MAX_SILENCE;
use crate::catalog::Watcher;
use crate::log::shared::{Presence, Stream};
use std::time::{Duration, Instant};
use tokio::sync::watch;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The catalog's reading tells each second. While the publisher is silent, Postgres is asked more often.
pub async fn until_slot_is_free(
    stream: &Stream,
    watcher: &Watcher,
    presence: &mut watch::Receiver<Presence>,
) {
    let (slot, mut readings, mut present_at) = (&stream.name, watcher.readings(), Instant::now());
    let mut has_warned = false;
    let _ = watcher.fresh().await;
    loop {
        let reading = readings.borrow_and_update().clone();
        if !reading.server.active_slots.iter().any(|active| active == slot) && !watcher.is_failing()
        {
            return;
        }
        if presence.borrow_and_update().is_present() {
            (present_at, has_warned) = (Instant::now(), false);
        } else if present_at.elapsed() < MAX_SILENCE {
            tokio::time::sleep(POLL_INTERVAL).await;
            let _ = watcher.fresh().await;
            continue;
        } else if !watcher.is_failing()
            && !std::mem::replace(&mut has_warned, true)
            && stream.info().await.is_ok()
        {
            tracing::warn!(
                "another process is reading the slot \"{slot}\", and is not heard in NATS; \
                 all instances on a slot need the same --log"
            );
        }
        tokio::select! {
            Ok(()) = readings.changed() => {}
            Ok(()) = presence.changed() => {}
            () = tokio::time::sleep(2 * POLL_INTERVAL) => {}
        }
    }
}
