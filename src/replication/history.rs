//! Checks that the database is still the one that the log describes.
//!
//! Postgres reports no gap after a restore. On any doubt a new history starts, which voids every
//! handle and position.

use crate::access::Signer;
use crate::log::{Commit, Log, Offset};
use crate::postgres::{Session, Text};
use crate::protocol::{HistoryId, Lsn};
use anyhow::{Result, ensure};
use std::collections::VecDeque;

#[derive(Debug, thiserror::Error)]
#[error(
    "the database no longer has transactions that the log has, as after a restore; clients will reload"
)]
pub struct Diverged;

/// The history in force, which is a new one if the database now lives in another system.
pub async fn current(session: &Session, system: &str) -> Result<Signer> {
    let sql = "select history, handle_key, lineage, concat($1::text, '/', d.oid)
               from pgwake.installation, pg_database d where datname = current_database()";
    // Made here, since a database that was built from a dump of the schema alone lacks it.
    let first_row = "insert into pgwake.installation
                     select where not exists (select from pgwake.installation) on conflict do nothing";
    session.run(first_row).await?;
    loop {
        let row = session.row(sql, &[Text::of(system)]).await?;
        let (history, lineage) = (HistoryId(row.try_get(0)?), row.try_get::<_, &str>(3)?);
        if row.try_get::<_, Option<&str>>(2)? == Some(lineage) {
            return Ok(Signer::new(history, row.try_get(1)?));
        }
        replace(session, history, Some(lineage)).await?;
    }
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

/// The stretch that is both in the log and sent again by the slot. The two must agree on it.
pub struct Overlap {
    after: Lsn,
    end: Lsn,
    cursor: Offset,
    end_offset: Offset,
    logged: VecDeque<Commit>,
}

impl Overlap {
    pub fn new(log: &Log, confirmed: Lsn) -> Result<Option<Overlap>> {
        let (last, after) = (log.last(), confirmed.max(log.start_lsn()));
        let (end, end_offset) = (last.span.end, last.next());
        let overlap = Overlap {
            after,
            end,
            end_offset,
            cursor: log.seek(after)?.offset,
            logged: VecDeque::new(),
        };
        Ok((confirmed < end).then_some(overlap))
    }

    /// Takes the stream's next position, with the commit that ends there if there is one. Returns
    /// whether the overlap is over.
    pub async fn check(&mut self, log: &Log, lsn: Lsn, resent: Option<&Commit>) -> Result<bool> {
        while self.logged.is_empty() && self.cursor < self.end_offset {
            for block in log.read(self.cursor, self.end_offset).await? {
                let whole =
                    block.parts.iter().filter(|part| !part.more && part.commit.lsn > self.after);
                self.logged.extend(whole.map(|part| part.commit));
                self.cursor = block.next();
            }
        }
        let logged = self.logged.pop_front_if(|logged| logged.lsn <= lsn);
        ensure!(
            logged.as_ref() == resent.filter(|_| self.after < lsn && lsn <= self.end),
            Diverged
        );
        Ok(lsn >= self.end)
    }
}
