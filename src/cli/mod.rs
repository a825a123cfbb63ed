//! The commands, one to a file. Results go to standard output, and the log to standard error.

mod dev;
mod disable;
mod doctor;
mod enable;
mod init;
mod serve;
mod store;
mod tail;
mod token;
mod types;
mod uninstall;

use crate::catalog::install;
use crate::postgres::{Database, Session};
use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use pgwake_serving::{logging, secrets};
use std::io::Write;
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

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
    /// How the log on standard error is written
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        env = "PGWAKE_LOG_FORMAT",
        default_value = "text",
        ignore_case = true,
        help_heading = "Logging"
    )]
    log_format: logging::Format,
}

#[derive(Subcommand)]
enum Command {
    /// Start a private Postgres with a demo schema, and serve it
    Dev(Box<dev::Options>),
    /// Install or upgrade the schema `pgwake` in your database; safe to repeat
    Init(init::Options),
    /// Offer tables, views and functions to clients
    Enable(enable::Options),
    /// Stop offering them; their data stays
    Disable(disable::Options),
    /// Serve what is enabled on a WebSocket
    Serve(Box<serve::Options>),
    /// Check the set-up, and what each role gets of all that is enabled
    Doctor(doctor::Options),
    /// Print each transaction as it commits, as one line of JSON
    Tail(tail::Options),
    /// Print a token for development, signed with the server's secret
    Token(token::Options),
    /// Write TypeScript types for what is enabled
    Types(types::Options),
    /// Remove the slots and all that `init` and `enable` added; your data stays
    Uninstall(uninstall::Options),
}

#[derive(Args)]
struct DatabaseOption {
    /// postgres://user:password@host/dbname, or host=… dbname=…; DATABASE_URL works too
    #[arg(long, value_name = "URL", env = "PGWAKE_DATABASE_URL", hide_env_values = true)]
    database_url: Option<String>,
    /// A file that holds the connection string, on one line
    #[arg(long, value_name = "FILE", env = "PGWAKE_DATABASE_URL_FILE", hide_env_values = true)]
    database_url_file: Option<String>,
}

impl DatabaseOption {
    fn parse(&self) -> Result<Database> {
        let url =
            secrets::value_or_file("--database-url", &self.database_url, &self.database_url_file)?;
        match url.or_else(|| std::env::var("DATABASE_URL").ok()) {
            Some(url) => Database::parse(&url),
            None => anyhow::bail!(
                "name the database with --database-url, --database-url-file or DATABASE_URL"
            ),
        }
    }

    async fn open_installed(&self) -> Result<Session> {
        let session = Session::open(&self.parse()?).await?;
        install::require_installed(&session).await?;
        Ok(session)
    }
}

pub fn main() -> ExitCode {
    if has_stray_connection_string(std::env::args_os().map(|word| word.to_string_lossy().into())) {
        eprintln!(
            "error: give the connection string as --database-url '…', in quotes, or in DATABASE_URL"
        );
        return ExitCode::from(2);
    }
    let Cli { command, log_format } = Cli::parse();
    match log_format.start().and_then(|()| run(command)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_format.report_last(&error);
            ExitCode::FAILURE
        }
    }
}

/// Any other error about such a word would repeat it, password and all.
fn has_stray_connection_string(words: impl Iterator<Item = String>) -> bool {
    let words: Vec<String> = words.collect();
    words.windows(2).any(|pair| {
        let is_in_place = pair[0] == "--database-url" || pair[1].starts_with("--database-url=");
        !is_in_place
            && ["postgres://", "postgresql://", "password="]
                .iter()
                .any(|sign| pair[1].contains(sign))
    })
}

/// Unlike `println!`, it lets the command finish if its reader has gone, as after `| head`.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

fn run(command: Command) -> Result<()> {
    let threads = match &command {
        Command::Serve(options) => options.threads,
        _ => None,
    };
    // A fan-out on every core starves the log's thread, and a proxy or Postgres on this machine.
    let all_but_one =
        || std::thread::available_parallelism().map_or(1, |cores| (cores.get() - 1).max(1));
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(threads.map_or_else(all_but_one, usize::from)).enable_all();
    runtime.build()?.block_on(dispatch(command))
}

async fn dispatch(command: Command) -> Result<()> {
    match command {
        Command::Dev(options) => dev::run(*options).await,
        Command::Init(options) => init::run(options).await,
        Command::Enable(options) => enable::run(options).await,
        Command::Disable(options) => disable::run(options).await,
        Command::Serve(options) => serve::run(*options).await,
        Command::Doctor(options) => doctor::run(options).await,
        Command::Tail(options) => tail::run(options).await,
        Command::Token(options) => token::run(options),
        Command::Types(options) => types::run(options).await,
        Command::Uninstall(options) => uninstall::run(options).await,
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
