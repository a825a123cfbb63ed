//! Which failures pass, and how long to wait for that.

use anyhow::{Error, Result};
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LAST_PAUSE: Duration = Duration::from_secs(5);
/// For a command that is to end, enough to sit out a deploy.
const ATTEMPTS: usize = 5;

/// Another attempt may do better.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct Interrupted {
    pub cause: String,
    pub retry_after: Duration,
}

pub fn interrupted(cause: impl std::fmt::Display) -> Error {
    Interrupted { cause: format!("{cause:#}"), retry_after: Duration::ZERO }.into()
}

pub struct Retries {
    is_endless: bool,
    attempts: usize,
    began: Instant,
    pause: Duration,
    reported: String,
}

impl Retries {
    pub fn new(is_endless: bool) -> Retries {
        let (began, reported) = (Instant::now(), String::new());
        Retries { is_endless, attempts: 0, began, pause: FIRST_PAUSE, reported }
    }

    /// Waits until the next attempt is due, or gives the error back.
    pub async fn after(&mut self, error: Error) -> Result<()> {
        self.attempts += 1;
        let retry_after = match error.downcast_ref::<Interrupted>() {
            Some(it) if self.is_endless || self.attempts < ATTEMPTS => it.retry_after,
            _ => return Err(error),
        };
        if self.began.elapsed() > LAST_PAUSE {
            (self.pause, self.reported) = (FIRST_PAUSE, String::new());
        }
        let earlier = std::mem::replace(&mut self.reported, format!("{error:#}"));
        if self.is_endless && earlier != self.reported {
            eprintln!("warning: {}; trying again", self.reported);
        }
        tokio::time::sleep(self.pause.max(retry_after)).await;
        (self.pause, self.began) = (LAST_PAUSE.min(2 * self.pause), Instant::now());
        Ok(())
    }
}
