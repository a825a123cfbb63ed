//! `pgwake uninstall`: removes what pgwake added to a database, and nothing of the user's.
//!
//! It is one transaction without CASCADE. Dropping a slot cannot be rolled back, so that comes after
//! all else has worked; but before the commit, which takes away the record of the slots.

mod plan;
mod slots;

use super::serve::SlotOption;
use super::{DatabaseOption, say};
use crate::catalog::install;
use crate::postgres::{Session, explain, sqlstate};
use anyhow::{Result, anyhow, bail};
use plan::{Plan, Removal};
use slots::Slots;
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;

/// For all locks together, since the application waits behind those that are already held.
const LOCK_TIMEOUT: Duration = Duration::from_secs(5);
const LEAST_LOCK_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(after_help = "Stop every pgwake on this database first. Safe to repeat.")]
pub struct Options {
    #[command(flatten)]
    database: DatabaseOption,
    #[command(flatten)]
    slot: SlotOption,
}

pub async fn run(options: Options) -> Result<()> {
    let session = Session::open(&options.database.parse()?).await?;
    // With only pg_catalog on the path, Postgres spells each name with its schema.
    session.run("set search_path = pg_catalog; set synchronous_commit = local").await?;
    let slots = Slots::find_unread(&session, &options.slot.slot).await.map_err(unchanged)?;
    session.run("begin").await?;
    let plan = remove_objects(&session).await.map_err(unchanged)?;
    slots.drop_ours(&session).await?;
    session.run("commit").await?;

    plan.steps().filter_map(|step| step.report.as_ref()).for_each(say);
    plan::leftovers(&session).await?.iter().for_each(say);
    slots.report_others();
    say(match plan.steps().next().is_none() && slots.ours.is_empty() {
        true => "Nothing of pgwake's was found to remove.",
        false => "Uninstalled. Delete each instance's data folder too: its log holds your rows.",
    });
    Ok(())
}

fn unchanged(error: anyhow::Error) -> anyhow::Error {
    error.context("nothing was changed")
}

async fn remove_objects(session: &Session) -> Result<Plan> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let run = async |steps: &[Removal]| {
        for statement in steps.iter().filter_map(|step| step.statement.as_ref()) {
            execute(session, statement, deadline).await?;
        }
        anyhow::Ok(())
    };
    execute(session, "select pg_advisory_xact_lock(hashtext('pgwake init'))", deadline).await?;
    if plan::has_table(session, "enabled").await? {
        // Keeps `enable` from adding what the plan would miss.
        execute(session, "lock table pgwake.enabled in exclusive mode", deadline).await?;
    }
    if plan::is_installed(session).await? {
        upgrade_records(session, deadline).await?;
    }
    let plan = Plan::read(session).await?;
    // That locks the tables, so nothing can come to depend on a column after the check.
    run(&plan.triggers).await?;
    let dependents = plan.column_dependents(session).await?;
    if !dependents.is_empty() {
        bail!(in_the_way(&dependents.join("\n")));
    }
    run(&plan.rest).await?;
    Ok(plan)
}

/// The upgrade weeds out an older schema's records of dropped tables.
async fn upgrade_records(session: &Session, deadline: Instant) -> Result<()> {
    let sql = format!("savepoint upgrade; {}", within(deadline, &install::schema_script()));
    match session.run(&sql).await {
        // Part of the schema was dropped by hand. The rest can still go.
        Err(error) if sqlstate(&error) == Some(&SqlState::UNDEFINED_TABLE) => {
            session.run("rollback to upgrade").await
        }
        outcome => outcome,
    }
}

fn within(deadline: Instant, statement: &str) -> String {
    let patience = deadline.saturating_duration_since(Instant::now()).max(LEAST_LOCK_TIMEOUT);
    format!("set local lock_timeout = {}; {statement}", patience.as_millis())
}

async fn execute(session: &Session, statement: &str, deadline: Instant) -> Result<()> {
    let Err(error) = session.batch_execute(&within(deadline, statement)).await else {
        return Ok(());
    };
    let Some(reported) = error.as_db_error() else { return Err(explain(error)) };
    Err(match *reported.code() {
        SqlState::DEPENDENT_OBJECTS_STILL_EXIST => {
            anyhow!(in_the_way(reported.detail().unwrap_or(reported.message())))
        }
        SqlState::LOCK_NOT_AVAILABLE | SqlState::T_R_DEADLOCK_DETECTED => {
            anyhow!("`{statement}` is held up by another transaction; try again when that ends")
        }
        SqlState::INSUFFICIENT_PRIVILEGE => {
            anyhow!("{}; connect as its owner, or as a member of that role", reported.message())
        }
        _ => explain(error).context(format!("`{statement}` failed")),
    })
}

fn in_the_way(dependencies: &str) -> String {
    format!("drop, move or change these first:\n  {}", dependencies.replace('\n', "\n  "))
}
