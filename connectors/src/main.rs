use clap::{Parser, Subcommand};
use pgwake_connect::sqlite;
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};

/// Connects other stores to pgwake, as one of its users.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Keep a SQLite file and the server's tables equal, both ways
    Sqlite(sqlite::Options),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Cli::parse().command).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(command: Command) -> anyhow::Result<()> {
    let Command::Sqlite(options) = command;
    if !options.follow {
        return sqlite::run(options).await;
    }
    // Stopping anywhere loses nothing, and is how following ends.
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        outcome = sqlite::run(options) => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
