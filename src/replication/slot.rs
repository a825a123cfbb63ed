//! The replication slot, and logging in to read it.

use super::wire::{Connection, SENDER_TIMEOUT};
use crate::failpoint;
use crate::postgres::{Database, POOLER_HINT, Session, Text, sqlstate};
use crate::protocol::Lsn;
use anyhow::{Context, Result, anyhow, bail, ensure};
use postgres_protocol::escape::escape_identifier;
use std::time::Duration;
use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
#[error(
    "another process is reading the slot \"{0}\"; waiting for it to stop (a second pgwake needs its own --slot, or a shared --log)"
)]
pub struct Busy(pub String);

pub struct Slot {
    pub confirmed: Lsn,
    /// Then it says nothing of what happened before `confirmed`.
    pub is_new: bool,
}

pub struct System {
    pub id: String,
    pub timeline: String,
    pub flushed: Lsn,
}

pub async fn check_login(database: &Database) -> Result<()> {
    connect(database, SENDER_TIMEOUT).await?.0.sender.terminate().await
}

pub async fn connect(database: &Database, timeout: Duration) -> Result<(Connection, System)> {
    let mut connection =
        Connection::open(database, timeout).await.map_err(|error| match sqlstate(&error) {
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => {
                let role = escape_identifier(&database.user);
                anyhow!(
                    "role {role} lacks the REPLICATION right; run `ALTER ROLE {role} REPLICATION` \
                 (on Amazon RDS, `GRANT rds_replication TO {role}`)"
                )
            }
            Some(&SqlState::TOO_MANY_CONNECTIONS) => {
                anyhow!("{error:#}; raise max_wal_senders and restart Postgres")
            }
            _ => error,
        })?;
    let fields =
        connection.command("IDENTIFY_SYSTEM").await.map_err(|error| match sqlstate(&error) {
            Some(&SqlState::SYNTAX_ERROR) => {
                anyhow!("the server does not take replication commands; {POOLER_HINT}")
            }
            _ => error,
        })?;
    let [system, timeline, flushed, ..] = fields.as_slice() else {
        bail!("IDENTIFY_SYSTEM returned no row")
    };
    Ok((
        connection,
        System { id: system.clone(), timeline: timeline.clone(), flushed: flushed.parse()? },
    ))
}

/// `None` if it is missing, or has lost its WAL and is now dropped.
pub async fn find(
    session: &Session,
    connection: &mut Connection,
    name: &str,
) -> Result<Option<Slot>> {
    let sql = "select active, wal_status is not distinct from 'lost', confirmed_flush_lsn::text,
                      plugin is not distinct from 'pgoutput' and database = current_database(),
                      to_jsonb(slot) ->> 'failover' is not distinct from 'false'
               from pg_replication_slots slot where slot_name = $1";
    let Some(row) = session.optional_row(sql, &[Text::of(name)]).await? else { return Ok(None) };
    let (is_active, is_lost, is_ours): (bool, bool, bool) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(3)?);
    ensure!(
        is_ours,
        "the slot \"{name}\" belongs to another database or tool; choose another --slot"
    );
    ensure!(!is_active, Busy(name.into()));
    if is_lost {
        tracing::warn!("Postgres has given up the slot \"{name}\"; making it anew");
        return remove(session, name).await.map(|()| None);
    }
    if row.try_get(4)? {
        let command = format!("ALTER_REPLICATION_SLOT \"{name}\" (FAILOVER true)");
        connection.command(&command).await?;
    }
    Ok(Some(Slot { confirmed: row.try_get::<_, &str>(2)?.parse()?, is_new: false }))
}

pub async fn create(session: &Session, connection: &mut Connection, name: &str) -> Result<Slot> {
    let failover = if session.major_version().await? >= 17 { ", FAILOVER true" } else { "" };
    let command = format!(
        "CREATE_REPLICATION_SLOT \"{name}\" LOGICAL pgoutput (SNAPSHOT 'nothing'{failover})"
    );
    let fields = once_transactions_end(connection.command(&command)).await.map_err(|error| match sqlstate(&error) {
        Some(&SqlState::CONFIGURATION_LIMIT_EXCEEDED) => anyhow!(
            "Postgres has no free replication slot; raise max_replication_slots and restart it, \
             or drop an unused slot (see pg_replication_slots) with pg_drop_replication_slot"
        ),
        Some(&SqlState::DUPLICATE_OBJECT) => Busy(name.into()).into(),
        _ => error,
    })?;
    failpoint::visit("slot-created");
    Ok(Slot {
        confirmed: fields.get(1).context("the new slot has no position")?.parse()?,
        is_new: true,
    })
}

pub async fn confirmed(session: &Session, name: &str) -> Result<Option<Lsn>> {
    let sql =
        "select (select confirmed_flush_lsn::text from pg_replication_slots where slot_name = $1)";
    let row = session.row(sql, &[Text::of(name)]).await?;
    Ok(row.try_get::<_, Option<&str>>(0)?.map(str::parse).transpose()?)
}

/// Without decoding what it passes.
pub async fn advance(session: &Session, name: &str, to: Lsn) -> Result<()> {
    let sql = "select pg_replication_slot_advance(slot_name, $2::pg_lsn)::text
               from pg_replication_slots where slot_name = $1 and confirmed_flush_lsn < $2::pg_lsn";
    session.optional_row(sql, &[Text::of(name), Text::of(to.to_postgres())]).await.map(drop)
}

pub async fn remove(session: &Session, name: &str) -> Result<()> {
    session.row("select pg_drop_replication_slot($1)::text", &[Text::of(name)]).await.map(drop)
}

/// Awaits something that waits for open transactions, and says so if that takes long.
pub async fn once_transactions_end<T>(work: impl Future<Output = T>) -> T {
    tokio::pin!(work);
    if let Ok(outcome) = tokio::time::timeout(Duration::from_secs(3), &mut work).await {
        return outcome;
    }
    tracing::warn!(
        "waiting for open transactions to end; pg_stat_activity shows them with a backend_xid"
    );
    work.await
}
