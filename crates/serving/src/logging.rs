//! The log on standard error.

use anyhow::{Context, Result};
use std::io::IsTerminal;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    pub fn start(self) -> Result<()> {
        let level = std::env::var("PGWAKE_LOG").ok().filter(|level| !level.is_empty());
        let level = level.map_or(Some(LevelFilter::INFO), |level| level.trim().parse().ok());
        // Only our own events: libraries would log queries and frames with their values.
        let ours = Targets::new().with_target("pgwake", level.unwrap_or(LevelFilter::ERROR));
        let lines =
            tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        // It would report a full disk to that same disk, and panic.
        let lines = lines.log_internal_errors(false);
        let lines = match self {
            Format::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(ours).init();
        level.map(drop).context(
            "PGWAKE_LOG must be error, warn, info or debug; the variable for --log is PGWAKE_LOG_URL",
        )
    }

    /// For the error with which the program ends.
    pub fn report_last(self, error: &anyhow::Error) {
        match self {
            Format::Text => eprintln!("error: {error:#}"),
            Format::Json => tracing::error!("{error:#}"),
        }
    }
}
