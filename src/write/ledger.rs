//! The table `pgwake.writes`: the first outcome of each write.
//!
//! A write claims its id before anything else, in its own transaction. That makes a second sending
//! wait for the first, and it carries the id through the stream even if no row changes.

use super::failure::Failure;
use crate::catalog::Table;
use crate::postgres::{Pool, Session, Text, redacted};
use crate::protocol::{Lsn, Rejected, TxnId, Xid};
use crate::turns::User;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::convert::Infallible;
use std::time::Duration;

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

const CLAIM: &str = "insert into pgwake.writes (id, digest) values ($1, decode($2, 'hex'))
                     on conflict do nothing returning xid::text";
/// After the claim, so that it sees a pruning which the claim had to wait for.
const CONTEXT: &str = "select coalesce(forgotten_lsn >= $1::pg_lsn, false),
                              cardinality($2::text[]) = (
                                  select count(*) from pgwake.enabled
                                  where writable and exposed and relation = any ($3::oid[]) and relation =
                                      to_regclass(($2::text[])[array_position($3::oid[], relation::oid)])),
                              set_config('pgwake.txn_id', $4, true),
                              case current_setting('synchronous_commit')
                                  when 'off' then set_config('synchronous_commit', 'local', true) end
                       from pgwake.installation";
/// It always finds the claim. An UPDATE that was planned for a small ledger would scan a large one.
const RECORD: &str = "insert into pgwake.writes (id, digest, outcome) values ($1, '', $2)
                      on conflict (id) do update set outcome = excluded.outcome";
/// `benches/compare/write.sql` has them too, for pgbench.
pub const STATEMENTS: &[&str] = &[CLAIM, CONTEXT, RECORD, Session::ACT_AS];

/// A stored format.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Accepted {
        keys: Vec<Box<RawValue>>,
    },
    /// Without `current`, which the user may since have lost the right to read.
    Rejected(Box<Rejected>),
}

pub struct Claim {
    pub id: TxnId,
    /// Of the author and the changes, in hex.
    pub digest: String,
    pub since: Option<Lsn>,
    pub statement_timeout: Duration,
}

pub struct Recorded {
    pub xid: Xid,
    pub is_same_write: bool,
    pub outcome: Outcome,
}

impl Claim {
    /// Begins the write's transaction, and confirms that these tables are still writable.
    pub async fn begin(&self, session: &Session, tables: &[&Table]) -> Result<Xid, Failure> {
        // Waiting for a lock must run out first, since that is no reason to reject a write.
        let begin = format!(
            "begin isolation level read committed read write;
             set local lock_timeout = {}; set local statement_timeout = {}",
            LOCK_TIMEOUT.min(self.statement_timeout / 3).as_millis(),
            self.statement_timeout.as_millis()
        );
        let identity = [Text::of(self.id), Text::of(&self.digest)];
        let planned = [
            Text(self.since.map(Lsn::to_postgres)),
            Text::array(tables.iter().map(|table| table.sql_name())),
            Text::array(tables.iter().map(|table| table.oid.0)),
            Text::of(self.id),
        ];
        let (begun, claimed, context) = futures::join!(
            session.run(&begin),
            session.optional_row(CLAIM, &identity),
            session.row(CONTEXT, &planned)
        );
        begun?;
        let claimed = claimed?.ok_or(Failure::Repeated)?;
        let context = context?;
        match (context.try_get(0)?, context.try_get(1)?) {
            (true, _) => Err(Failure::Forgotten),
            (_, false) => Err(Failure::Outdated),
            _ => Ok(xid(claimed.try_get(0)?)?),
        }
    }

    pub async fn commit(&self, session: &Session, outcome: &Outcome) -> Result<(), Failure> {
        let record = [
            Text::of(self.id),
            Text::ascii_json(&serde_json::to_string(outcome).map_err(anyhow::Error::from)?),
        ];
        // Deferred triggers must fire while the role is still the user's.
        let (checked, recorded, committed) = futures::join!(
            session.batch_execute("set constraints all immediate; set local role to default"),
            session.rows(RECORD, &record),
            session.batch_execute("commit"),
        );
        checked.map_err(|error| Failure::of(self.id, None, error))?;
        Ok(recorded.and(committed)?)
    }

    pub async fn recorded(&self, session: &Session) -> Result<Recorded> {
        let sql = "select xid::text, digest = decode($2, 'hex'), outcome::text from pgwake.writes where id = $1";
        let row = session.row(sql, &[Text::of(self.id), Text::of(&self.digest)]).await?;
        Ok(Recorded {
            xid: xid(row.try_get(0)?)?,
            is_same_write: row.try_get(1)?,
            outcome: serde_json::from_str(row.try_get(2)?)?,
        })
    }
}

fn xid(text: &str) -> Result<Xid> {
    Ok(Xid(text.parse()?))
}

/// Drops outcomes after 30 days, and notes up to where it has.
pub async fn prune_forever(pool: &Pool) -> Infallible {
    loop {
        if let Err(error) = prune(pool).await {
            tracing::warn!("cannot prune pgwake.writes: {}", redacted(&error));
        }
        tokio::time::sleep(PRUNE_INTERVAL).await;
    }
}

async fn prune(pool: &Pool) -> Result<()> {
    let batch = "with dropped as (
                     delete from pgwake.writes where id = any (array(
                         select id from pgwake.writes where received < now() - interval '30 days' limit 10000))
                     returning lsn)
                 update pgwake.installation set forgotten_lsn = greatest(forgotten_lsn, (select max(lsn) from dropped))
                 where exists (select from dropped) returning true";
    let lease = pool.lease(User::NOBODY).await?;
    while lease.optional_row(batch, &[]).await?.is_some() {}
    lease.release();
    Ok(())
}
