//! Checks that the database is still the one that the log describes.
//!
//! Postgres reports no gap after a restore. On any doubt a new history starts, which voids every
//! handle and position.

use super::slot::System;
use super::wire::Connection;
use crate::access::{Epochs, Signer};
use crate::postgres::{Session, Text, explain, sqlstate};
use crate::protocol::{HistoryId, Lsn};
use anyhow::Result;
use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
#[error(
    "the database no longer has transactions that the log has, as after a restore; clients will reload"
)]
pub struct Diverged(pub HistoryId);

/// The history in force. It outlasts a failover only if some instance's slot has come along.
pub async fn current(
    session: &Session,
    connection: &mut Connection,
    system: &System,
) -> Result<Signer> {
    let sql = "select history, lineage, d.oid,
                      exists (select from pg_replication_slots join pgwake.slots on name = slot_name
                              where database = datname and wal_status is distinct from 'lost')
               from pgwake.installation, pg_database d where datname = current_database()";
    // Made here, since a database that was built from a dump of the schema alone lacks it.
    let first_row = "insert into pgwake.installation
                     select where not exists (select from pgwake.installation) on conflict do nothing";
    session.run(first_row).await?;
    loop {
        let row = session.row(sql, &[]).await?;
        let (history, database) = (HistoryId(row.try_get(0)?), row.try_get::<_, u32>(2)?);
        let lineage_at = |timeline: &str| format!("{}/{timeline}/{database}", system.id);
        let (stored, lineage) = (row.try_get::<_, Option<&str>>(1)?, lineage_at(&system.timeline));
        if stored == Some(&lineage) {
            begin_era(session, &lineage, end_of_checkpoint(session).await?).await?;
            return signer(session).await;
        }
        let has_slot: bool = row.try_get(3)?;
        let ancestors = ancestors(connection, system).await?;
        match ancestors.iter().find(|(timeline, _)| stored == Some(&lineage_at(timeline))) {
            Some(&(_, fork)) if has_slot => {
                tracing::info!("a standby was promoted at LSN {fork}, and has the slot");
                begin_era(session, &lineage, Some(fork)).await?;
                let sql = "update pgwake.installation set lineage = $2 where history = $1";
                session.optional_row(sql, &[Text::of(history), Text::of(&lineage)]).await?;
            }
            _ => replace(session, history, Some(&lineage)).await?,
        }
    }
}

/// Each earlier timeline, and where this one's line of descent left it.
async fn ancestors(connection: &mut Connection, system: &System) -> Result<Vec<(String, Lsn)>> {
    if system.timeline == "1" {
        return Ok(Vec::new());
    }
    let fields = match connection.command(&format!("TIMELINE_HISTORY {}", system.timeline)).await {
        // After pg_resetwal there is no such file, and then no ancestor is known.
        Err(error) if sqlstate(&error).is_some() => {
            return connection.recover().await.map(|()| Vec::new());
        }
        fields => fields?,
    };
    let forks = fields.last().into_iter().flat_map(|file| file.lines()).filter_map(|line| {
        let mut words = line.split_whitespace();
        Some((words.next()?.to_owned(), words.next()?.parse().ok()?))
    });
    Ok(forks.collect())
}

/// A shutdown or a recovery ends with a checkpoint, so the epoch before ended no later than this.
async fn end_of_checkpoint(session: &Session) -> Result<Option<Lsn>> {
    // The record's length, with the header of a new WAL segment.
    let sql = "select (nullif(checkpoint_lsn, '0/0') + 160)::text from pg_control_checkpoint()";
    match session.row(sql, &[]).await {
        Err(error) if sqlstate(&error) == Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Ok(None),
        row => Ok(row?.try_get::<_, Option<&str>>(0)?.map(str::parse).transpose()?),
    }
}

/// If this epoch is new, the one before has ended by `bound`, and at the latest where the WAL is now.
async fn begin_era(session: &Session, lineage: &str, bound: Option<Lsn>) -> Result<()> {
    let sql = "with began as (insert into pgwake.eras (id) select pgwake.era($1) on conflict do nothing returning 1)
               update pgwake.eras set ended = least($2::pg_lsn, pg_current_wal_flush_lsn())
               where ended is null and exists (table began)";
    session
        .optional_row(sql, &[Text::of(lineage), Text(bound.map(Lsn::to_postgres))])
        .await
        .map(drop)
}

/// As some instance's [`current`] has left it.
pub async fn signer(session: &Session) -> Result<Signer> {
    let sql = "select history, pgwake.era(lineage), handle_key from pgwake.installation";
    let row = session.row(sql, &[]).await?;
    let rows = session.rows("select id, ended::text from pgwake.eras where ended is not null", &[]);
    let ended = rows.await.map_err(explain)?.into_iter().map(|row| {
        Ok((row.try_get::<_, i64>(0)?.cast_unsigned(), row.try_get::<_, &str>(1)?.parse()?))
    });
    let current = row.try_get::<_, i64>(1)?.cast_unsigned();
    let epochs = Epochs { current, ended: ended.collect::<Result<_>>()? };
    Ok(Signer::new(HistoryId(row.try_get(0)?), epochs, row.try_get(2)?))
}

/// Does nothing if another instance has already replaced `old`.
pub async fn replace(session: &Session, old: HistoryId, lineage: Option<&str>) -> Result<()> {
    // The ledger's positions must be comparable with those of the new history.
    let sql = "with renewed as (
                   update pgwake.installation
                   set history = gen_random_uuid(), lineage = coalesce($2, lineage),
                       forgotten_lsn = case when forgotten_lsn is not null
                                       then least(forgotten_lsn, pg_current_wal_flush_lsn()) end
                   where history = $1 returning 1)
               update pgwake.writes set lsn = pg_current_wal_flush_lsn()
               where lsn > pg_current_wal_insert_lsn() and exists (select from renewed)";
    session.optional_row(sql, &[Text::of(old), Text(lineage.map(str::to_owned))]).await.map(drop)
}
