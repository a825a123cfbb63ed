//! Keeps an identity provider's public keys up to date.
//!
//! One task does all the fetching and pauses between fetches, so no number of tokens can hurry it,
//! and a connection that leaves cancels nothing.

mod endpoint;
mod key_set;

pub use key_set::KeySet;

use anyhow::Result;
use endpoint::Endpoint;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

/// The least time between fetches that tokens ask for, and so how long a new key's first user waits.
const FETCH_PAUSE: Duration = Duration::from_secs(5);
/// After a failure, when no token asks for a fetch.
const RETRY_PAUSE: Duration = Duration::from_secs(30);

/// How things stand after a fetch.
#[derive(Clone, Default)]
pub struct Fetch {
    /// From the last fetch that succeeded.
    pub keys: Arc<KeySet>,
    /// `None` until the first fetch has ended.
    pub began: Option<Instant>,
    pub has_failed: bool,
}

pub struct Jwks {
    latest: watch::Receiver<Fetch>,
    wanted: Arc<Notify>,
    _fetcher: AbortOnDropHandle<()>,
}

impl Jwks {
    /// Does not wait for the provider, whose absence must not keep other clients out.
    pub fn start(url: &str, refresh: Duration) -> Result<Jwks> {
        let (fetches, latest) = watch::channel(Fetch::default());
        let wanted = Arc::new(Notify::new());
        let fetcher = keep_fetching(Endpoint::new(url)?, refresh, fetches, wanted.clone());
        Ok(Jwks { latest, wanted, _fetcher: AbortOnDropHandle::new(tokio::spawn(fetcher)) })
    }

    pub(super) fn latest(&self) -> Fetch {
        self.latest.borrow().clone()
    }

    /// Asks for a fetch, and waits for a newer one than `seen`.
    pub(super) async fn after(&self, seen: &Fetch) -> Option<Fetch> {
        self.wanted.notify_one();
        let mut latest = self.latest.clone();
        latest.wait_for(|fetch| fetch.began > seen.began).await.ok().map(|fetch| fetch.clone())
    }
}

async fn keep_fetching(
    endpoint: Endpoint,
    refresh: Duration,
    fetches: watch::Sender<Fetch>,
    wanted: Arc<Notify>,
) {
    let (mut keys, mut last_report) = (Arc::<KeySet>::default(), String::new());
    loop {
        let began = Instant::now();
        let outcome = endpoint.fetch().await.map(|fetched| keys = Arc::new(fetched));
        let has_failed = outcome.is_err();
        fetches.send_replace(Fetch { keys: keys.clone(), began: Some(began), has_failed });

        let report = match outcome {
            Ok(()) => format!("{endpoint} has {keys}"),
            Err(error) if keys.is_empty() => {
                format!("cannot fetch keys from {endpoint}: {error:#}")
            }
            Err(error) => {
                format!("cannot fetch keys from {endpoint}, so the last ones stay: {error:#}")
            }
        };
        if report != last_report {
            match has_failed || keys.is_empty() {
                true => tracing::warn!("{report}"),
                false => tracing::info!("{report}"),
            }
            last_report = report;
        }

        let asked_for = async {
            sleep_until(began + FETCH_PAUSE).await;
            wanted.notified().await;
        };
        let period = if has_failed { refresh.min(RETRY_PAUSE) } else { refresh };
        let _ = tokio::time::timeout(period, asked_for).await;
    }
}
