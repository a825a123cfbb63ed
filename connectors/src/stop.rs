//! Ending a command that would run for ever.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Succeeds at SIGTERM or Ctrl-C. Every connector may be stopped anywhere, and loses nothing.
pub async fn at_a_signal(work: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        outcome = work => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
