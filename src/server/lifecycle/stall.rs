//! Tells a stream that is stuck from one that is idle, or behind but moving. No I/O.

use crate::protocol::Lsn;
use std::time::{Duration, Instant};

const STUCK_AFTER: Duration = Duration::from_secs(8);
const NUDGE_AFTER: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Stall {
    /// It outlasts a reconnect, since a stream can fail at the same place again and again.
    position: Lsn,
    waiting_since: Option<Instant>,
    is_nudged: bool,
}

impl Stall {
    /// `position` is the log's, if it is being followed, and `flushed` is Postgres's. Returns
    /// whether the stream is stuck.
    pub fn note(&mut self, position: Option<Lsn>, flushed: Lsn, now: Instant) -> bool {
        let position = position.unwrap_or(self.position);
        if position != self.position || position >= flushed {
            *self = Stall { position, ..Stall::default() };
            return false;
        }
        now - *self.waiting_since.get_or_insert(now) >= STUCK_AFTER
    }

    /// True once for each wait. Postgres flushes whole pages, so its position can lie inside a
    /// record of an open transaction, which the stream reaches only after a further flush.
    pub fn wants_a_flush(&mut self, now: Instant) -> bool {
        self.waiting_since.is_some_and(|since| now - since >= NUDGE_AFTER)
            && !std::mem::replace(&mut self.is_nudged, true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stream_that_stands_still_behind_postgres_is_stuck() {
        let (mut stall, mut now) = (Stall::default(), Instant::now());
        for (position, flushed, is_stuck) in [
            (Some(5), 5, false),
            (Some(5), 5, false),
            (Some(5), 5, false),
            (Some(6), 90, false),
            (Some(7), 90, false),
            (Some(7), 90, false),
            (None, 90, true),
            (Some(7), 90, true),
            (Some(8), 90, false),
        ] {
            now += STUCK_AFTER;
            assert_eq!(stall.note(position.map(Lsn), Lsn(flushed), now), is_stuck, "{position:?}");
        }
    }

    #[test]
    fn a_wait_asks_for_one_flush_before_it_counts_as_stuck() {
        let (mut stall, began) = (Stall::default(), Instant::now());
        let asks = [Duration::ZERO, NUDGE_AFTER, 2 * NUDGE_AFTER].map(|waited| {
            assert!(!stall.note(Some(Lsn(0)), Lsn(9), began + waited));
            stall.wants_a_flush(began + waited)
        });
        assert_eq!(asks, [false, true, false]);
    }
}
