//! The commands, one to a file. Results go to standard output, and the log to standard error.

mod dev;
mod disable;
mod enable;
mod init;
mod serve;
mod tail;

use crate::catalog::install;
use crate::postgres::{Database, Session};
use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use std::io::IsTerminal;
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;
use tracing_subscriber::EnvFilter;

const GETTING_STARTED: &str = "\
To try it, with no set-up:
  pgwake dev

With your own database:
  export DATABASE_URL=postgres://user:password@host/dbname
  pgwake init
  pgwake enable todo --writable
  pgwake serve --data-dir ./pgwake-data --anon-role web
  pgwake tail";

/// Makes Postgres live in the browser: transactions over WebSockets, replay and optimistic writes.
#[derive(Parser)]
#[command(version, after_help = GETTING_STARTED)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a private Postgres with a demo schema, and serve it
    Dev(dev::Options),
    /// Install or upgrade the schema `pgwake` in your database; safe to repeat
    Init(init::Options),
    /// Offer tables to clients
    Enable(enable::Options),
    /// Stop offering tables; their data stays
    Disable(disable::Options),
    /// Serve the enabled tables on a WebSocket
    Serve(serve::Options),
    /// Print each transaction as it commits, as one line of JSON
    Tail(tail::Options),
}

#[derive(Args)]
struct DatabaseOption {
    /// postgres://user:password@host/dbname, or host=… dbname=…; DATABASE_URL works too
    #[arg(long, value_name = "URL", env = "PGWAKE_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
}

impl DatabaseOption {
    fn parse(&self) -> Result<Database> {
        match self.database_url.clone().or_else(|| std::env::var("DATABASE_URL").ok()) {
            Some(url) => Database::parse(&url),
            None => anyhow::bail!("name the database with --database-url or DATABASE_URL"),
        }
    }

    async fn open_installed(&self) -> Result<Session> {
        let session = Session::open(&self.parse()?).await?;
        install::require_installed(&session).await?;
        Ok(session)
    }
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Only our own events: at debug level, libraries log queries and frames with their values.
    let level = std::env::var("PGWAKE_LOG").unwrap_or_else(|_| "info".into());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("pgwake={level}")))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

#[tokio::main]
async fn run(command: Command) -> Result<()> {
    match command {
        Command::Dev(options) => dev::run(options).await,
        Command::Init(options) => init::run(options).await,
        Command::Enable(options) => enable::run(options).await,
        Command::Disable(options) => disable::run(options).await,
        Command::Serve(options) => serve::run(options).await,
        Command::Tail(options) => tail::run(options).await,
    }
}

fn stop_on_signal() -> Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            stop.cancel();
        });
    }
    Ok(stop)
}
