//! Waits for the database, and checks it before anything is served.

use crate::catalog::{Watcher, install};
use crate::postgres::{Database, Session, Text, is_away, redacted, sqlstate};
use crate::replication;
use anyhow::Result;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;

const RETRY: Duration = Duration::from_millis(250);
/// A usual start takes less. Its first clients then wait in the backlog, and are not turned away.
const QUICK_START: Duration = Duration::from_millis(500);
/// On its first start, the official Postgres image makes the database and its roles through a
/// temporary server. That one is not on TCP, but it answers on the socket.
const SET_UP_TIME: Duration = Duration::from_secs(30);

/// Fails only on what needs a person. `meanwhile` runs while this takes long, and must not end.
pub async fn prepare(
    database: &Arc<Database>,
    roles: Vec<String>,
    meanwhile: impl Future,
) -> Result<Watcher> {
    let standing_by = async {
        tokio::time::sleep(QUICK_START).await;
        meanwhile.await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = check_once_up(database, &roles) => outcome,
        never = standing_by => never,
    }
}

async fn check_once_up(database: &Arc<Database>, roles: &[String]) -> Result<Watcher> {
    let (mut last_away, mut reported) = (None, String::new());
    loop {
        let error = match check(database, roles.to_vec()).await {
            Ok(watcher) => return Ok(watcher),
            Err(error) => error,
        };
        let may_be_setting_up = database.is_on_a_socket()
            && last_away.is_some_and(|time: Instant| time.elapsed() < SET_UP_TIME)
            && sqlstate(&error) != Some(&SqlState::INVALID_PASSWORD);
        if is_away(&error) {
            last_away = Some(Instant::now());
        } else if !may_be_setting_up {
            return Err(error);
        }
        let message = redacted(&error);
        if message != reported {
            tracing::warn!("waiting: {message}");
            reported = message;
        }
        tokio::time::sleep(RETRY).await;
    }
}

async fn check(database: &Arc<Database>, roles: Vec<String>) -> Result<Watcher> {
    let session = Session::open(database).await?;
    replication::check_settings(&session).await?;
    install::require_installed_or_mend(&session).await?;
    for role in &roles {
        session.require_role(role, &database.user).await?;
    }
    let sql = "select rolname::text from pg_roles
               where rolname = any ($1::name[]) and has_table_privilege(oid, 'pgwake.installation', 'select')";
    if let Some(row) = session.optional_row(sql, &[Text::array(&roles)]).await? {
        let role: &str = row.try_get(0)?;
        tracing::warn!(
            "role \"{role}\" is an owner or administrator; clients are safer with a role of their own"
        );
    }
    let watcher = Watcher::start(database.clone(), roles).await?;
    if watcher.latest().catalog.tables().next().is_none() {
        tracing::warn!("no table is enabled yet; run `pgwake enable TABLE`");
    }
    Ok(watcher)
}
