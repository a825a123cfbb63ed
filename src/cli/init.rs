use super::{DatabaseOption, say};
use crate::catalog::install;
use crate::postgres::Session;
use crate::replication;
use anyhow::Result;
use clap::builder::BoolishValueParser;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseOption,
    /// Print the SQL for your own migrations, and run nothing
    #[arg(long, env = "PGWAKE_PRINT", value_parser = BoolishValueParser::new())]
    print: bool,
}

pub async fn run(options: Options) -> Result<()> {
    if options.print {
        say(install::script());
        return Ok(());
    }
    let session = Session::open(&options.database.parse()?).await?;
    match install::install(&session).await? {
        true => say("Installed the schema pgwake. Next: pgwake enable TABLE"),
        false => say("The schema pgwake is up to date."),
    }
    if let Err(error) = replication::check_settings(&session).await {
        eprintln!("Before `pgwake serve` can start: {error}");
    }
    Ok(())
}
