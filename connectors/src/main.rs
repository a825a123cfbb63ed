use clap::{Parser, Subcommand};
use pgwake_connect::{clickhouse, sqlite, stop};
use std::process::ExitCode;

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
    /// Keep every change of pgwake's or MySQL's tables in ClickHouse
    Clickhouse(Box<clickhouse::Options>),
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
    match command {
        Command::Sqlite(options) if options.follow => stop::at_a_signal(sqlite::run(options)).await,
        Command::Sqlite(options) => sqlite::run(options).await,
        Command::Clickhouse(options) => clickhouse::run(*options).await,
    }
}
