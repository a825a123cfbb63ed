//! The pause between attempts, for everything in pgwake that tries again.

use backon::BackoffBuilder;
use backon::ExponentialBuilder;
use std::time::Duration;

/// After this many doublings, even a nanosecond is centuries.
const MAX_DOUBLINGS: u32 = 63;

/// It doubles with each failure. Its last quarter is random, so that those who failed together part.
pub fn backoff(first: Duration, failures: u32, most: Duration) -> Duration {
    let pauses = ExponentialBuilder::new().with_min_delay(first).with_max_delay(most.max(first));
    let doublings = failures.saturating_sub(1).min(MAX_DOUBLINGS);
    let pause = pauses.without_max_times().build().nth(doublings as usize).unwrap_or(most);
    pause.mul_f64(0.75 + fastrand::f64() / 4.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_doubles_up_to_its_limit() {
        let (first, most) = (Duration::from_secs(1), Duration::from_secs(60));
        for (failures, seconds) in [(0, 1.0), (1, 1.0), (2, 2.0), (6, 32.0), (u32::MAX, 60.0)] {
            let pause = backoff(first, failures, most).as_secs_f64();
            assert!((0.75 * seconds..=seconds).contains(&pause), "{failures}: {pause}");
        }
    }
}
