//! When to leave the stream unread for a moment. No I/O.
//!
//! Postgres writes each message on its own, and most of that cost is in waking a reader. So where
//! commits reach us late anyway, they are left to pile up.

use jiff::{SignedDuration, Timestamp};
use std::time::Duration;

const LATE: SignedDuration = SignedDuration::from_millis(100);
const PAUSE: Duration = Duration::from_millis(20);
/// After a smaller read, little more is waiting.
const BATCH_BYTES: usize = 48 << 10;

#[derive(Default)]
pub struct Pacer {
    /// Of the latest transaction and of the latest message, by Postgres's clock.
    pub committed: Option<Timestamp>,
    pub sent: Option<Timestamp>,
    last_read: usize,
    has_paused: bool,
    /// A pause brought little. Either the link holds no more, as with a Unix socket, and pauses
    /// would throttle it, or there is little to gain.
    is_futile: bool,
}

impl Pacer {
    pub fn pause(&mut self) -> Option<Duration> {
        let (sent, committed) = self.sent.take().zip(self.committed)?;
        self.has_paused = sent.duration_since(committed) > LATE
            && self.last_read < BATCH_BYTES
            && !self.is_futile;
        self.has_paused.then_some(PAUSE)
    }

    pub fn note_read(&mut self, bytes: usize) {
        self.is_futile |= std::mem::take(&mut self.has_paused) && bytes < BATCH_BYTES;
        self.last_read = bytes;
    }

    /// Call each second.
    pub fn reconsider(&mut self) {
        self.is_futile = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses_after(pacer: &mut Pacer, bytes: usize, lag: SignedDuration) -> bool {
        pacer.note_read(bytes);
        (pacer.committed, pacer.sent) =
            (Some(Timestamp::UNIX_EPOCH), Timestamp::from_duration(lag).ok());
        pacer.pause().is_some()
    }

    #[test]
    fn it_pauses_only_when_late_and_only_while_that_gathers_a_batch() {
        let (pacer, late) = (&mut Pacer::default(), 2 * LATE);
        assert!(!pauses_after(pacer, 100, LATE / 2));
        let reads = [100, BATCH_BYTES, 100, 100, 100];
        assert_eq!(
            reads.map(|bytes| pauses_after(pacer, bytes, late)),
            [true, false, true, false, false]
        );
        pacer.reconsider();
        assert!(pauses_after(pacer, 100, late));
    }
}
