//! When a query may run again. The first few changes are answered at once, and a burst at intervals.

use std::time::{Duration, Instant};

/// Between runs in the long term: for a whole subset, and for some of its rows.
pub const WHOLE_INTERVAL: Duration = Duration::from_millis(200);
pub const ROWS_INTERVAL: Duration = Duration::from_millis(25);
/// How far it may get ahead of those.
const CREDIT: Duration = Duration::from_millis(400);

pub struct Pace {
    /// When it will have all its credit again.
    repaid_at: Instant,
    rested_at: Instant,
}

impl Pace {
    pub fn new(now: Instant) -> Pace {
        Pace { repaid_at: now, rested_at: now }
    }

    pub fn due(&self) -> Instant {
        self.repaid_at.checked_sub(CREDIT).unwrap_or(self.rested_at).max(self.rested_at)
    }

    /// It rests for as long as it ran, so that it takes at most half of one connection.
    pub fn note(&mut self, ended: Instant, took: Duration, interval: Duration) {
        self.repaid_at = self.repaid_at.max(ended - took) + interval;
        self.rested_at = ended + took;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn starts(took: u64, runs: usize) -> Vec<u128> {
        let (start, took) = (Instant::now(), Duration::from_millis(took));
        let mut pace = Pace::new(start);
        let run = || {
            let due = pace.due();
            pace.note(due + took, took, WHOLE_INTERVAL);
            (due - start).as_millis()
        };
        std::iter::repeat_with(run).take(runs).collect()
    }

    #[test]
    fn a_burst_starts_at_once_and_goes_on_at_intervals() {
        assert_eq!(starts(1, 6), [0, 2, 4, 200, 400, 600]);
    }

    #[test]
    fn a_slow_query_rests_as_long_as_it_runs() {
        assert_eq!(starts(1_000, 3), [0, 2_000, 4_000]);
    }
}
