use super::{DatabaseOption, say};
use crate::catalog::install::{self, Found};
use crate::postgres::Session;
use crate::replication;
use anyhow::Result;
use clap::builder::BoolishValueParser;

/// In any version of the schema.
const ENTRIES: &str = "
    select array(select distinct format('%s (%s)', relation, case
                     when not exposed then 'hidden' when writable then 'writable' else 'read-only' end)
                 from pgwake.enabled join pg_class c on c.oid = relation and relkind in ('r', 'p') order by 1)";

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
    // There may be no schema yet, and `install` explains any other failure.
    let before = entries(&session).await.unwrap_or_default();
    match install::install(&session).await? {
        Found::Nothing => say("Installed the schema pgwake. Next: pgwake enable TABLE"),
        Found::OlderSchema => report_upgrade(&before, &entries(&session).await?),
        Found::CurrentSchema => say("The schema pgwake is up to date."),
    }
    if let Err(error) = replication::check_settings(&session).await {
        eprintln!("Before `pgwake serve` can start: {error}");
    }
    Ok(())
}

async fn entries(session: &Session) -> Result<Vec<String>> {
    Ok(session.row(ENTRIES, &[]).await?.try_get(0)?)
}

/// A table that an earlier version enabled by mistake looks like any other, so a person must check.
fn report_upgrade(before: &[String], after: &[String]) {
    say("Upgraded the schema pgwake.");
    for entry in before.iter().filter(|entry| !after.contains(entry)) {
        say(format_args!(
            "removed the entry for {entry}, which may have been a dropped table's; \
             if you want it, run `pgwake enable`"
        ));
    }
    if !after.is_empty() {
        say(format_args!(
            "These tables are enabled. If this database was ever restored from a dump, \
             disable any that you did not enable:\n  {}",
            after.join("\n  ")
        ));
    }
}
