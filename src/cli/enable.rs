use super::{DatabaseOption, say};
use crate::postgres::{Session, Text, explain, sqlstate};
use anyhow::{Result, anyhow, bail, ensure};
use clap::builder::BoolishValueParser;
use tokio_postgres::error::SqlState;

/// The application's tables: not partitions, Postgres's own, or those of an extension.
const ALL_TABLES: &str = "
    select c.oid::regclass::text from pg_class c join pg_namespace n on n.oid = c.relnamespace
    where c.relkind in ('r', 'p') and not c.relispartition and c.relpersistence <> 't'
      and n.nspname not in ('pg_catalog', 'information_schema', 'pgwake', 'pgwake_bridge')
      and not exists (select from pg_depend
                      where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e')
    order by n.nspname, c.relname";

#[derive(clap::Args)]
#[command(after_help = "Clients get only what Postgres grants to their role.\n\
    In a migration, the same is: SELECT pgwake.enable('todo', writable => true)")]
pub struct Options {
    /// Tables, such as todo or sales.Order
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// Every table in the database; lists those that it has to skip
    #[arg(long, env = "PGWAKE_ALL", value_parser = BoolishValueParser::new())]
    all: bool,
    /// Let clients write; adds the columns "curTxnId" and "prvTxnId" and a trigger that keeps them
    #[arg(long, env = "PGWAKE_WRITABLE", value_parser = BoolishValueParser::new())]
    writable: bool,
    /// Follow the tables without offering them to clients
    #[arg(long, env = "PGWAKE_HIDDEN", value_parser = BoolishValueParser::new())]
    hidden: bool,
    #[command(flatten)]
    database: DatabaseOption,
}

pub async fn run(options: Options) -> Result<()> {
    ensure!(
        options.all == options.tables.is_empty(),
        "either name the tables to enable, or give --all"
    );
    let session = options.database.open_installed().await?;
    if options.all {
        return enable_all(&session, &options).await;
    }
    // All of the named tables, or none.
    session.run("begin").await?;
    let mut reports = Vec::new();
    for name in &options.tables {
        reports.push(
            enable(&session, &resolve(&session, name).await?, options.writable, options.hidden)
                .await?,
        );
    }
    session.run("commit").await?;
    reports.iter().for_each(say);
    Ok(())
}

/// A transaction for each table, so that no lock is held while waiting for the next.
async fn enable_all(session: &Session, options: &Options) -> Result<()> {
    let (mut enabled, mut skipped) = (0, 0);
    for row in session.rows(ALL_TABLES, &[]).await.map_err(explain)? {
        let table: &str = row.try_get(0)?;
        // A table keeps what it was given by name.
        let sql = "select writable, not exposed from pgwake.enabled
                   where mark = (select pgwake.mark_of($1::regclass))";
        let before = session.optional_row(sql, &[Text::of(table)]).await;
        let had = |column| {
            before.as_ref().is_ok_and(|row| row.as_ref().is_some_and(|row| row.get(column)))
        };
        match enable(session, table, options.writable || had(0), options.hidden || had(1)).await {
            Ok(report) => {
                say(report);
                enabled += 1;
            }
            Err(error) if !session.is_closed() => {
                say(format_args!("skipped {table}: {error}"));
                skipped += 1;
            }
            Err(error) => return Err(error),
        }
    }
    say(format_args!("{enabled} enabled, {skipped} skipped"));
    Ok(())
}

async fn enable(session: &Session, table: &str, writable: bool, hidden: bool) -> Result<String> {
    let sql = "select (select relrowsecurity from pg_class where oid = $1::regclass)
               from pgwake.enable($1::regclass, $2, $3)";
    let row = session.row(sql, &[Text::of(table), Text::of(writable), Text::of(!hidden)]).await;
    let row = row.map_err(|error| match sqlstate(&error) {
        Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            anyhow!("table {table} is in use by a long transaction; try again when that ends")
        }
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => anyhow!("{error}; connect as the table's owner"),
        _ => error,
    })?;
    let mode = if hidden {
        "hidden"
    } else if writable {
        "writable"
    } else {
        "read-only"
    };
    let caveat = if row.try_get(0)? {
        "; `pgwake doctor` checks that its policies can be followed"
    } else {
        ""
    };
    Ok(format!("enabled {table} ({mode}){caveat}"))
}

/// Takes a name as clients write it, with its letter case, or else as in SQL. Returns the latter.
pub async fn resolve(session: &Session, name: &str) -> Result<String> {
    let as_clients_write =
        "select c.oid::regclass::text from pg_class c join pg_namespace n on n.oid = c.relnamespace
                            where concat(nspname, '.', relname) in ($1::text, 'public.' || $1::text)
                            order by nspname = 'public' limit 1";
    let found = match session.optional_row(as_clients_write, &[Text::of(name)]).await? {
        Some(row) => Some(row),
        None => session
            .optional_row("select $1::regclass::text", &[Text::of(name)])
            .await
            .ok()
            .flatten(),
    };
    match found {
        Some(row) => Ok(row.try_get(0)?),
        None => {
            bail!(
                "there is no table \"{name}\"; check its letter case, and outside the schema public write schema.table"
            )
        }
    }
}
