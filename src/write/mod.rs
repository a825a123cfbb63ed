//! Clients' transactions: [`plan`] them, claim their id in the [`ledger`], [`apply`] them.
//!
//! The first outcome in the ledger stands. A write that Postgres could not judge has no outcome:
//! the connection ends as `unavailable`, and the client sends it again.

mod apply;
mod digest;
mod failure;
mod judge;
mod ledger;
mod plan;
mod statement;

use crate::access::Identity;
use crate::catalog::{Catalog, Table, Watcher};
use crate::failpoint;
use crate::fanout::{Awaited, Fanout};
use crate::limits::Limits;
use crate::postgres::{Pool, Session};
use crate::protocol::{
    Accepted, ChangeKind, ChangeRequest, Code, Rejected, Response, TxnId, Write, Xid,
};
use anyhow::{Result, bail};
use failure::Failure;
use ledger::{Claim, Outcome};
use plan::Step;
use serde_json::value::RawValue;
use statement::Statement;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;

const ATTEMPTS: usize = 10;
/// After so many inserts that a policy hid from their writer, no others are read back either.
const MAX_UNREADABLE_RETRIES: usize = 4;

pub struct Writer {
    pub pool: Pool,
    pub watcher: Watcher,
    pub max_changes: usize,
    pub max_row_bytes: usize,
    pub statement_timeout: Duration,
    pub migration_timeout: Duration,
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
}

/// One sending of a write.
struct Submission<'a> {
    session: &'a Session,
    watcher: &'a Watcher,
    identity: &'a Identity,
    changes: Result<Vec<ChangeRequest>, Box<Rejected>>,
    claim: Claim,
}

impl Writer {
    pub fn new(pool: Pool, watcher: Watcher, limits: &Limits) -> Writer {
        let Limits { max_changes, max_row_bytes, statement_timeout, migration_timeout, .. } =
            *limits;
        Writer { pool, watcher, max_changes, max_row_bytes, statement_timeout, migration_timeout }
    }

    pub async fn submit(
        &self,
        fanout: &Fanout,
        identity: &Identity,
        write: &Write,
    ) -> Result<Answer> {
        let id = write.id;
        // Such an id could equal a row's version, and the write would then leave that unchanged.
        if id.is_derived() {
            let refusal =
                Code::Invalid.because("this id is reserved for plain SQL; use a random UUID");
            return Ok(Answer::Final(Response::TxnRejected(Rejected::new(id, None, refusal))));
        }
        let (digest, statement_timeout) = (digest::of(identity, write), self.statement_timeout);
        let claim = Claim { id, digest, since: write.since, statement_timeout };
        let changes = write.changes(self.max_changes);
        let lease = self.pool.lease(identity.user()).await?;
        lease.keep_prepared(ledger::STATEMENTS).await?;
        let answer =
            Submission { session: &lease, watcher: &self.watcher, identity, changes, claim }
                .run(fanout)
                .await?;
        lease.release();
        Ok(answer)
    }

    pub async fn prune_ledger(&self) -> Infallible {
        ledger::prune_forever(&self.pool).await
    }
}

impl Submission<'_> {
    /// Leaves no transaction open, unless it fails.
    async fn run(&self, fanout: &Fanout) -> Result<Answer> {
        let id = self.claim.id;
        let mut catalog = self.watcher.latest().catalog.clone();
        let mut unreadable = Vec::new();
        let mut attempts_left = ATTEMPTS;
        while attempts_left > 0 {
            attempts_left -= 1;
            let (commit, began) = (fanout.expect(id), Instant::now());
            let (steps, attempt) = match self.plan(&catalog) {
                Ok(mut steps) => {
                    let is_guessing = unreadable.len() >= MAX_UNREADABLE_RETRIES;
                    for (index, step) in
                        steps.iter_mut().enumerate().filter(|(_, it)| it.target.has_policies)
                    {
                        step.may_be_read = !is_guessing && !unreadable.contains(&index);
                    }
                    let attempt = self.attempt(&steps).await;
                    (steps, self.rolled_back_on_failure(attempt).await)
                }
                Err(failure) => (Vec::new(), Err(failure)),
            };
            let failure = match attempt {
                Ok((xid, keys)) => {
                    return Ok(Answer::Committed { id, xid, keys, commit });
                }
                // Too soon for the time limit, so an operator cancelled it.
                Err(Failure::Rejected(rejected))
                    if rejected.sqlstate.as_deref() == Some(SqlState::QUERY_CANCELED.code())
                        && began.elapsed() < self.claim.statement_timeout =>
                {
                    bail!("a write was cancelled");
                }
                Err(Failure::Rejected(rejected))
                    if let Some(index) = hides_its_insert(&rejected, &steps) =>
                {
                    unreadable.push(index);
                    attempts_left += 1;
                    continue;
                }
                // A rejection is final, so it must not come from a catalog that is a second old.
                Err(Failure::Rejected(rejected))
                    if rejected.code != Code::Conflict && self.refresh(&mut catalog).await? =>
                {
                    continue;
                }
                Err(Failure::Contended(_)) if attempts_left > 0 => continue,
                Err(Failure::Rejected(rejected) | Failure::Contended(rejected)) => {
                    match self.reject(*rejected, &steps).await {
                        Ok(rejected) => return Ok(Answer::Final(Response::TxnRejected(rejected))),
                        Err(failure) => failure,
                    }
                }
                Err(failure) => failure,
            };
            match failure {
                Failure::Repeated => return self.repeat(&steps).await.map(Answer::Final),
                Failure::Forgotten => return Ok(Answer::Final(Response::TxnUnknown { id })),
                Failure::Unavailable(error) => return Err(error),
                Failure::Outdated => drop(self.refresh(&mut catalog).await?),
                Failure::Contended(_) | Failure::Rejected(_) => {}
            }
        }
        bail!("the catalog changed {ATTEMPTS} times during one write")
    }

    /// Returns whether the catalog has changed.
    async fn refresh(&self, catalog: &mut Arc<Catalog>) -> Result<bool> {
        let earlier = std::mem::replace(catalog, self.watcher.fresh().await?.catalog.clone());
        Ok(!Arc::ptr_eq(&earlier, catalog))
    }

    fn plan(&self, catalog: &Arc<Catalog>) -> Result<Vec<Step>, Failure> {
        let changes =
            self.changes.as_ref().map_err(|rejected| Failure::Rejected(rejected.clone()))?;
        plan::plan(catalog, &self.identity.role, changes)
            .map_err(|(index, refusal)| Failure::refused(self.claim.id, Some(index), refusal))
    }

    async fn attempt(&self, steps: &[Step]) -> Result<(Xid, Vec<Box<RawValue>>), Failure> {
        let tables: BTreeMap<_, &Table> =
            steps.iter().map(|step| (step.target.table.oid, &*step.target.table)).collect();
        let tables: Vec<&Table> = tables.into_values().collect();
        let run = apply::Run::new(self.session, &self.identity.role, self.claim.id, steps);
        // If either of the first two fails, all that the probes have done is to lock rows.
        let (xid, acting, probes) = futures::join!(
            self.claim.begin(self.session, &tables),
            self.session.act_as(&self.identity.role, &self.identity.claims),
            run.probe_all(),
        );
        let (xid, (), probes) = (xid?, acting?, probes?);
        let keys = run.change_all(&probes).await?;
        failpoint::visit("write-applied");
        self.claim.commit(self.session, &Outcome::Accepted { keys: keys.clone() }).await?;
        failpoint::visit("write-committed");
        Ok((xid, keys))
    }

    async fn rolled_back_on_failure<T>(&self, outcome: Result<T, Failure>) -> Result<T, Failure> {
        if !matches!(outcome, Ok(_) | Err(Failure::Unavailable(_))) {
            self.session.run("rollback").await?;
        }
        outcome
    }

    async fn reject(&self, mut rejected: Rejected, steps: &[Step]) -> Result<Rejected, Failure> {
        let is_duplicate = rejected.sqlstate.as_deref() == Some(SqlState::UNIQUE_VIOLATION.code());
        let mut current = None;
        if let Some((step, earlier)) =
            rejected.change.and_then(|index| steps.get(..=index)?.split_last())
            && (rejected.code == Code::Conflict
                || (is_duplicate && step.kind == ChangeKind::Insert))
        {
            current = self.current(step).await?;
            // Another unique index may have been hit before the key's.
            let table = &step.target.table;
            let may_have_left = earlier.iter().any(|other| {
                other.kind != ChangeKind::Insert && other.target.table.oid == table.oid
            });
            if is_duplicate
                && (rejected
                    .constraint
                    .as_ref()
                    .is_some_and(|name| table.key_constraints.contains(name))
                    || (current.is_some() && !may_have_left))
            {
                (rejected.code, rejected.message) =
                    (Code::Conflict, "a row with this key already exists".into());
            }
        }
        let outcome = Outcome::Rejected(Box::new(rejected.clone()));
        let recording = async {
            self.claim.begin(self.session, &[]).await?;
            self.claim.commit(self.session, &outcome).await
        };
        failpoint::visit("rejection-unrecorded");
        self.rolled_back_on_failure(recording.await).await?;
        failpoint::visit("rejection-recorded");
        Ok(with_current(rejected, current))
    }

    async fn repeat(&self, steps: &[Step]) -> Result<Response> {
        let (id, recorded) = (self.claim.id, self.claim.recorded(self.session).await?);
        Ok(match recorded.outcome {
            _ if !recorded.is_same_write => {
                let refusal = Code::Invalid
                    .because("this id was already used for other changes, or by another user");
                Response::TxnRejected(Rejected::new(id, None, refusal))
            }
            Outcome::Accepted { keys } => Response::TxnAccepted(Accepted {
                id,
                xid: recorded.xid,
                lsn: self.watcher.fresh().await?.lsn,
                keys,
            }),
            Outcome::Rejected(rejected) => {
                let current = match rejected.change.and_then(|index| steps.get(index)) {
                    Some(step) if rejected.code == Code::Conflict => self.current(step).await?,
                    _ => None,
                };
                Response::TxnRejected(with_current(*rejected, current))
            }
        })
    }

    /// The step's row as the user may read it now.
    async fn current(&self, step: &Step) -> Result<Option<Box<RawValue>>> {
        let Some(view) = &step.target.view else { return Ok(None) };
        let Statement { sql, parameters } = Statement::current(step, view);
        let time = self.claim.statement_timeout.as_millis();
        let begin = format!(
            "begin read only; set local lock_timeout = '10s'; set local statement_timeout = {time}"
        );
        let (_, _, rows, ended) = futures::join!(
            self.session.batch_execute(&begin),
            self.session.act_as(&self.identity.role, &self.identity.claims),
            self.session.rows(&sql, &parameters),
            self.session.run("rollback"),
        );
        ended?;
        let Some(row) = rows.ok().and_then(|mut rows| rows.pop()) else { return Ok(None) };
        let texts = apply::texts(&row)?.unwrap_or_default();
        Ok(apply::row_json(view.columns(), &texts).ok())
    }
}

/// Returning a new row's key needs the right to read the row, which inserting it does not.
fn hides_its_insert(rejected: &Rejected, steps: &[Step]) -> Option<usize> {
    let step = steps.get(rejected.change.filter(|_| rejected.code == Code::Forbidden)?)?;
    let was_read = step.kind == ChangeKind::Insert && step.may_be_read;
    (was_read && step.target.has_policies).then_some(rejected.change?)
}

fn with_current(rejected: Rejected, row: Option<Box<RawValue>>) -> Rejected {
    let current =
        (rejected.code == Code::Conflict).then(|| row.unwrap_or_else(|| RawValue::NULL.to_owned()));
    Rejected { current, ..rejected }
}
