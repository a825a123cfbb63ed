//! Which failures pass, and how long to wait for that.

use anyhow::{Error, Result};
use pgwake_client::Error::Interrupted;
use pgwake_client::backoff;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LAST_PAUSE: Duration = Duration::from_secs(5);
/// For a command that is to end, enough to sit out a deploy.
const ATTEMPTS: usize = 5;

/// For a failure of any service, after which another attempt may do better.
pub fn interrupted(cause: impl std::fmt::Display) -> Error {
    Interrupted { cause: format!("{cause:#}"), retry_after: Duration::ZERO }.into()
}

/// The least wait before another attempt, if one may do better.
pub fn retry_after(error: &Error) -> Option<Duration> {
    match error.downcast_ref()? {
        Interrupted { retry_after, .. } => Some(*retry_after),
        _ => None,
    }
}

pub struct Retries {
    is_endless: bool,
    attempts: usize,
    began: Instant,
    /// Since an attempt last went on for a while.
    failures: u32,
    reported: String,
}

impl Retries {
    pub fn new(is_endless: bool) -> Retries {
        let (began, reported) = (Instant::now(), String::new());
        Retries { is_endless, attempts: 0, began, failures: 0, reported }
    }

    /// Waits until the next attempt is due, or gives the error back.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        self.attempts += 1;
        let retry_after = match retry_after(&error) {
            Some(least) if self.is_endless || self.attempts < ATTEMPTS => least,
            _ => return Err(error),
        };
        if self.began.elapsed() > LAST_PAUSE {
            (self.failures, self.reported) = (0, String::new());
        }
        let earlier = std::mem::replace(&mut self.reported, format!("{error:#}"));
        if self.is_endless && earlier != self.reported {
            eprintln!("warning: {}; trying again", self.reported);
        }
        self.failures += 1;
        tokio::time::sleep(backoff(FIRST_PAUSE, self.failures, LAST_PAUSE).max(retry_after)).await;
        self.began = Instant::now();
        Ok(())
    }
}
