//! Sending clients away one by one, so that the other instances do not get them all at once.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub struct Drain {
    time: Duration,
    begun: CancellationToken,
    /// When the first connection leaves, and the time from each to the next.
    schedule: OnceLock<(Instant, Duration)>,
    turns_taken: AtomicU32,
}

impl Drain {
    pub fn new(time: Duration) -> Drain {
        Drain {
            time,
            begun: CancellationToken::new(),
            schedule: OnceLock::new(),
            turns_taken: 0.into(),
        }
    }

    pub fn begin(&self, connections: usize) {
        self.schedule.get_or_init(|| (Instant::now(), self.time / connections.max(1) as u32));
        self.begun.cancel();
    }

    pub fn has_begun(&self) -> bool {
        self.schedule.get().is_some()
    }

    /// Until then a connection is served as ever.
    pub async fn turn_to_leave(&self) {
        self.begun.cancelled().await;
        if let Some((first, spacing)) = self.schedule.get() {
            let wait = *spacing * self.turns_taken.fetch_add(1, Ordering::Relaxed);
            // Boxed, so that idle connections do not carry its state.
            Box::pin(tokio::time::sleep_until(*first + wait.min(self.time))).await;
        }
    }
}
