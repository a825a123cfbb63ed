use clap::{Parser, Subcommand};
use pgwake_connect::{bridge, clickhouse, master, pull, sqlite, stop};
use std::process::ExitCode;

/// Connects other stores and APIs to Postgres and pgwake.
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
    /// Serve MySQL's tables to SQLite replicas and browsers
    MysqlMaster(Box<master::Options>),
    /// Mirror REST APIs into Postgres tables
    Pull(pull::Options),
    /// Keep Postgres tables and REST resources equal, both ways
    Bridge(bridge::Options),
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
        Command::MysqlMaster(options) => stop::at_a_signal(master::run(*options)).await,
        Command::Pull(options) => pull::run(options).await,
        Command::Bridge(options) => stop::at_a_signal(bridge::run(options)).await,
    }
}
