//! Clients' transactions: [`plan`] them, claim their id in the [`ledger`], [`apply`] them.
//!
//! The first outcome in the ledger stands. A write that Postgres could not judge has no outcome:
//! the connection ends as `unavailable`, and the client sends it again.

mod apply;
mod canonical;
mod digest;
mod failure;
mod guesses;
mod json_size;
mod judge;
mod layout;
mod ledger;
mod locks;
mod migration;
mod plan;
mod probed;
mod request;
mod rights;
mod size;
mod statement;
mod step;
mod submission;
mod tactics;
mod target;
mod values;

use crate::access::Identity;
use crate::catalog::Watcher;
use crate::fanout::{Awaited, Fanout};
use crate::limits::Limits;
use crate::offload::offload;
use crate::pool::Pool;
use crate::postgres::Session;
use crate::protocol::{Code, ProtocolError, Rejected, Response, TxnId, Write, Xid};
use anyhow::{Result, bail};
use failure::Failure;
use ledger::{Claim, Unrecorded};
use locks::LockWait;
use migration::Migrations;
use plan::Planner;
use serde_json::value::RawValue;
use size::Sizes;
use std::convert::Infallible;
use std::time::Duration;
use submission::Submission;
use tactics::Tactics;

/// For a write that loses races, or whose tables keep changing.
const ATTEMPTS: usize = 10;
/// `benches/compare/write.sql` has those of an accepted write too, for pgbench.
const PREPARED: &[&str] = &[
    ledger::CLAIM,
    ledger::CONTEXT,
    layout::VERSIONS,
    Session::ACT_AS,
    migration::REQUIRE_READY,
    ledger::RECORD,
    rights::WRITABLE,
];

pub struct Writer {
    pool: Pool,
    watcher: Watcher,
    max_changes: usize,
    sizes: Sizes,
    statement_timeout: Duration,
    migrations: Migrations,
    unrecorded: Unrecorded,
}

pub enum Answer {
    Final(Response),
    /// Its `lsn` is known only when the commit comes back through the stream.
    Committed {
        id: TxnId,
        xid: Xid,
        keys: Vec<Box<RawValue>>,
        commit: Awaited,
    },
    /// It has no changes, and is accepted without a transaction.
    Empty(TxnId),
    /// No outcome yet, because a table is in the midst of a migration.
    Postponed {
        refusal: ProtocolError,
        /// The migration has lasted too long to hold up other writes.
        is_overdue: bool,
    },
}

impl Answer {
    pub fn is_outcome(&self) -> bool {
        !matches!(self, Answer::Postponed { .. })
    }
}

impl Writer {
    pub fn new(pool: Pool, watcher: Watcher, limits: &Limits) -> Writer {
        Writer {
            migrations: Migrations::watch(watcher.clone(), limits.migration_timeout),
            pool,
            watcher,
            max_changes: limits.max_changes,
            sizes: Sizes::new(limits),
            statement_timeout: limits.statement_timeout,
            unrecorded: Unrecorded::default(),
        }
    }

    /// If it `holds_up_others`, a write that would be postponed as overdue is rejected instead.
    pub async fn submit(
        &self,
        fanout: &Fanout,
        identity: &Identity,
        write: &Write,
        holds_up_others: bool,
    ) -> Result<Answer> {
        let (id, user, bytes) = (write.id, identity.user(), write.changes.get().len());
        // Such an id could equal a row's version, and the write would then leave that unchanged.
        if id.is_derived() {
            let refusal =
                Code::Invalid.because("this id is reserved for plain SQL; use a random UUID");
            return Ok(Answer::Final(Response::TxnRejected(Rejected::new(id, None, refusal))));
        }
        let digest = offload(user, bytes, || digest::of(identity, write)).await;
        let mut locks = LockWait::new(&self.pool, user, self.statement_timeout);
        let (mut tactics, mut attempts_left) = (Tactics::default(), ATTEMPTS);
        while attempts_left > 0 {
            let catalog = self.watcher.latest().catalog.clone();
            let planner = Planner::new(&catalog, &identity.role, self.sizes, &tactics);
            let plan = offload(user, bytes, || planner.plan(write, self.max_changes)).await;
            let lease = self.pool.lease(user).await?;
            lease.keep_prepared(PREPARED).await?;
            let claim = Claim {
                session: &lease,
                id,
                digest: &digest,
                since: write.since,
                statement_timeout: self.statement_timeout,
                lock_timeout: locks.brief_timeout().unwrap_or(locks.patience),
            };
            let submission = Submission {
                writer: self,
                identity,
                write,
                catalog: &catalog,
                claim,
                is_last: attempts_left == 1,
                brief_timeout: locks.brief_timeout(),
                holds_up_others,
            };
            let outcome = submission.run(fanout, plan).await;
            if let Err(Failure::Unavailable(error)) = outcome {
                return Err(error);
            }
            lease.release();
            match outcome {
                Ok(answer) => {
                    if matches!(answer, Answer::Committed { .. }) {
                        self.unrecorded.note_accepted(user);
                    }
                    return Ok(answer);
                }
                Err(Failure::Locked(error)) => locks.wait(error).await?,
                Err(Failure::Needs(tactic)) => tactics.adopt(tactic),
                Err(Failure::Outdated) => {
                    self.watcher.fresh().await?;
                    attempts_left -= 1;
                }
                Err(_) => attempts_left -= 1,
            }
        }
        bail!("the catalog changed {ATTEMPTS} times during one write")
    }

    pub async fn prune_ledger(&self) -> Infallible {
        ledger::prune_forever(&self.pool).await
    }
}
