//! Clients' transactions: [`plan`] them, apply them, and keep their outcomes in the [`ledger`].
//!
//! Writes first go in a [`batch`], which settles the plain cases. Any other runs again as a
//! [`submission`], step by step. The first outcome in the ledger stands. A write that Postgres could not
//! judge has no outcome: the connection ends as `unavailable`, and the client sends it again.

mod apply;
mod batch;
mod failure;
mod footprint;
mod guesses;
mod json_size;
mod judge;
mod ledger;
mod locks;
mod migration;
mod operation;
mod plan;
mod printed;
mod probed;
mod rights;
mod size;
mod statement;
mod step;
mod submission;
mod tactics;
mod target;
mod values;

pub use batch::{Forecast, MAX_BATCH_WRITES, Then};
pub use printed::Returned;

use crate::access::Identity;
use crate::catalog::{Catalog, Watcher};
use crate::fanout::{Awaited, Fanout};
use crate::limits::Limits;
use crate::offload::offload;
use crate::pool::{Lease, Pool};
use crate::postgres::Session;
use crate::protocol::{Code, ProtocolError, Rejected, Response, TxnId, Write, Xid};
use crate::turns::User;
use anyhow::{Result, bail};
use failure::Failure;
use footprint::{FootprintCache, Footprints};
use guesses::Trailed;
use ledger::{Claim, Unrecorded};
use locks::{LockWait, Waits, no_turn};
use migration::Migrations;
use pgwake_serving::write_digest;
use plan::{Plan, Planner};
use quick_cache::sync::Cache;
use size::Sizes;
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};
use submission::Submission;
use tactics::{Tactic, Tactics};
use target::Targets;

/// For a write that loses races, or whose tables keep changing.
const ATTEMPTS: usize = 10;
const PREPARED: &[&str] = &[ledger::CLAIM, Session::ACT_AS, ledger::RECORD, rights::WRITABLE];
const KEPT_TRAILS: usize = 8_192;

pub struct Writer {
    pool: Pool,
    watcher: Watcher,
    limits: Limits,
    sizes: Sizes,
    targets: Targets,
    footprints: FootprintCache,
    /// Of the latest small writes, which spares those that build on them a look at the ledger.
    trails: Cache<TxnId, Arc<Trailed>>,
    migrations: Migrations,
    unrecorded: Unrecorded,
}

/// A write, and who sent it.
pub struct Received {
    identity: Arc<Identity>,
    user: User,
    write: Write,
    digest: OnceLock<String>,
}

impl Received {
    pub fn new(identity: Arc<Identity>, write: Write) -> Received {
        Received { user: identity.user(), identity, write, digest: OnceLock::new() }
    }

    fn bytes(&self) -> usize {
        self.write.changes.get().len()
    }

    fn digest(&self) -> &str {
        self.digest.get_or_init(|| {
            write_digest::of(&self.identity.role, &self.identity.subject, &self.write)
        })
    }
}

pub enum Answer {
    Final(Response),
    /// Its `lsn` is known only when the commit comes back through the stream.
    Committed {
        id: TxnId,
        xid: Xid,
        returned: Returned,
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

struct Attempt<'a> {
    tactics: &'a Tactics,
    waits: Waits,
    is_last: bool,
    holds_up_others: bool,
}

/// Gives a session back once `unfinished` has run, and with nothing left in it of the write. That needs no waiting.
fn hand_back(lease: Lease, footprints: &Footprints, unfinished: Option<&'static str>) {
    if footprints.spoil_session() {
        return lease.close();
    }
    let reset = lease.reset.iter().filter(|_| footprints.may_alter_session());
    let statements =
        Vec::from_iter(unfinished.into_iter().chain(reset.map(String::as_str))).join("; ");
    if statements.is_empty() {
        return lease.release();
    }
    tokio::spawn(async move { lease.run(&statements).await.map(|()| lease.release()) });
}

impl Writer {
    pub fn new(pool: Pool, watcher: Watcher, limits: &Limits) -> Writer {
        Writer {
            migrations: Migrations::watch(watcher.clone(), limits.migration_timeout),
            pool,
            watcher,
            limits: limits.clone(),
            sizes: Sizes::new(limits),
            targets: Targets::default(),
            footprints: FootprintCache::default(),
            trails: Cache::new(KEPT_TRAILS),
            unrecorded: Unrecorded::default(),
        }
    }

    /// It works out the write's digest too, which takes about as long.
    async fn plan(
        &self,
        catalog: &Arc<Catalog>,
        received: &Received,
        tactics: &Tactics,
    ) -> Result<Plan, Failure> {
        let planner =
            Planner::new((catalog, &self.targets), &received.identity.role, &self.limits, tactics);
        let work = || {
            received.digest();
            planner.plan(&received.write)
        };
        offload(received.user, received.bytes(), work).await
    }

    /// Runs a write step by step. If it `holds_up_others`, one
    /// that would be postponed as overdue is rejected instead.
    pub async fn submit(
        &self,
        fanout: &Fanout,
        received: &Received,
        was_slow: bool,
        holds_up_others: bool,
    ) -> Result<Answer> {
        let id = received.write.id;
        // Such an id could equal a row's version, and the write would then leave that unchanged.
        if id.is_derived() {
            let refusal =
                Code::Invalid.because("this id is reserved for plain SQL; use a random UUID");
            return Ok(Answer::Final(Response::TxnRejected(Rejected::new(id, None, refusal))));
        }
        let mut locks = LockWait::new(&self.pool, received.user, self.limits.statement_timeout);
        if was_slow {
            locks.wait(no_turn()).await?;
        }
        let (mut tactics, mut attempts_left) = (Tactics::default(), ATTEMPTS);
        while attempts_left > 0 {
            let attempt = Attempt {
                tactics: &tactics,
                waits: locks.waits(),
                is_last: attempts_left == 1,
                holds_up_others,
            };
            match self.attempt(fanout, received, attempt).await {
                Ok(answer) => {
                    if matches!(answer, Answer::Committed { .. }) {
                        self.unrecorded.note_accepted(received.user);
                    }
                    return Ok(answer);
                }
                Err(Failure::Unavailable(error)) => return Err(error),
                Err(Failure::Locked(error)) => locks.wait(error).await?,
                Err(failure @ (Failure::Outdated | Failure::Needs(Tactic::ConfirmFirst(_)))) => {
                    if let Failure::Needs(tactic) = failure {
                        tactics.adopt(tactic);
                    }
                    self.footprints.clear();
                    self.watcher.fresh().await?;
                    attempts_left -= 1;
                }
                Err(Failure::Needs(tactic)) => tactics.adopt(tactic),
                Err(_) => attempts_left -= 1,
            }
        }
        bail!("the catalog changed {ATTEMPTS} times during one write")
    }

    async fn attempt(
        &self,
        fanout: &Fanout,
        received @ Received { identity, user, write, .. }: &Received,
        Attempt { tactics, waits, is_last, holds_up_others }: Attempt<'_>,
    ) -> Result<Answer, Failure> {
        let catalog = self.watcher.latest().catalog.clone();
        let plan = self.plan(&catalog, received, tactics).await;
        let lease = self.pool.lease(*user).await?;
        lease.keep_prepared(PREPARED).await?;
        let subjects = plan.as_ref().map(Plan::with_read_tables).unwrap_or_default();
        let footprints = match self.footprints.of(&lease, &self.watcher, &subjects).await {
            Err(Failure::Outdated) => {
                lease.release();
                return Err(Failure::Outdated);
            }
            footprints => footprints?,
        };
        let claim = Claim {
            session: &lease,
            id: write.id,
            digest: received.digest(),
            since: write.since,
            statement_timeout: self.limits.statement_timeout,
            lock_timeout: waits.brief_timeout.unwrap_or(waits.patience),
        };
        let submission = Submission {
            writer: self,
            identity,
            write,
            catalog: &catalog,
            footprints: &footprints,
            confirms_first: tactics
                .unconfirmed
                .as_ref()
                .is_some_and(|sql| *sql == footprints.hold()),
            claim,
            is_last,
            brief_timeout: waits.brief_timeout,
            holds_up_others,
        };
        let running = submission.run(fanout, plan);
        let outcome = match waits.brief_timeout {
            Some(_) => self.pool.unless_overtaken(*user, running).await,
            None => Some(running.await),
        };
        match outcome.ok_or_else(|| Failure::Locked(no_turn()))? {
            lost @ Err(Failure::Unavailable(_)) => lost,
            outcome => {
                hand_back(lease, &footprints, None);
                outcome
            }
        }
    }

    pub async fn prune_ledger(&self) -> Infallible {
        ledger::prune_forever(&self.pool).await
    }
}
