//! Clients' writes: each gets one outcome, which the ledger stores in the write's own transaction.

mod apply;
mod plan;

use super::catalog::Catalog;
use super::database::binlog_end;
use super::feed::{Feed, turn};
use super::ledger::{self, Claim, Outcome};
use super::literal::Literal;
use crate::mysql::connection::{Connection, DUPLICATE_KEY, Refusal};
use crate::retry::{interrupted, retry_after};
use anyhow::{Result, bail, ensure};
use apply::Applier;
use pgwake_client::backoff;
use pgwake_protocol::{Accepted, Code, Lsn, ProtocolError, Rejected, Response, TxnId, Write, Xid};
use pgwake_serving::digest::short_digest_of;
use pgwake_serving::tokens::claim_text;
use pgwake_serving::turns::{Turns, User};
use pgwake_serving::write_digest;
use plan::Step;
use serde_json::value::RawValue;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep, timeout};

/// Each takes a connection to MySQL.
const MAX_WRITERS: usize = 16;
const MAX_CHANGES: usize = 10_000;
const FEW_CHANGES: usize = 100;
/// For so long, a write waits for a table that is gone or has no key.
const MIGRATION_TIME: Duration = Duration::from_secs(300);
const TIMEOUT: Duration = Duration::from_secs(30);
/// For so long, a write is run again after a deadlock or the like.
const RETRY_TIME: Duration = Duration::from_secs(5);

/// A token's `sub`.
pub struct Author(pub Option<serde_json::Value>);

pub struct Writers {
    turns: Turns,
    /// Only a server with writable tables has one.
    has_ledger: bool,
}

impl Author {
    pub fn user(&self) -> User {
        User(short_digest_of(&self.0))
    }

    fn name(&self) -> Literal {
        self.0.as_ref().map_or(Literal::Null, |claim| Literal::Text(claim_text(claim)))
    }
}

impl Writers {
    pub fn new(has_ledger: bool) -> Writers {
        Writers { turns: Turns::new(MAX_WRITERS), has_ledger }
    }

    /// Also returns a place in the binlog after its commit.
    pub async fn submit(
        &self,
        feed: &Feed,
        author: &Author,
        write: &Write,
    ) -> Result<(Response, Lsn)> {
        if write.id.is_derived() {
            let refusal = Code::Invalid.because("a write's id must be a random UUID");
            return Ok((Response::TxnRejected(Rejected::new(write.id, None, refusal)), Lsn(0)));
        }
        let _turn = turn(&self.turns, author.user()).await?;
        let (digest, began) = (write_digest::of("", &author.0, write), Instant::now());
        let (mut failures, mut has_timed_out) = (0, false);
        loop {
            let attempt = attempt(feed, author, (write, &digest), self.has_ledger, has_timed_out);
            match timeout(TIMEOUT, attempt).await {
                Ok(Err(error)) if retry_after(&error).is_some() && began.elapsed() < RETRY_TIME => {
                    failures += 1
                }
                Ok(Err(error)) if retry_after(&error).is_some() => {
                    tracing::warn!("a write has no outcome: {error:#}");
                    bail!(stalled());
                }
                Ok(outcome) => return outcome,
                // A small one has been waiting for locks.
                Err(_) if has_timed_out || write.each_change(FEW_CHANGES).is_ok() => {
                    bail!(stalled());
                }
                Err(_) => has_timed_out = true,
            }
            sleep(backoff(Duration::from_millis(2), failures.max(1), RETRY_TIME / 10)).await;
        }
    }
}

fn stalled() -> ProtocolError {
    Code::Unavailable.because("a write has waited too long for a lock, or for MySQL; send it again")
}

/// With `has_timed_out`, it only stores the rejection, unless the earlier attempt has committed after all.
async fn attempt(
    feed: &Feed,
    author: &Author,
    (write, digest): (&Write, &str),
    has_ledger: bool,
    has_timed_out: bool,
) -> Result<(Response, Lsn)> {
    let (id, catalog, mut lease) =
        (write.id, feed.database.catalog(), feed.database.lease().await?);
    let rejection = |refusal| Outcome::Rejected(Rejected::new(id, None, refusal).into());
    let claim = match has_ledger {
        true => ledger::claim(&mut lease, id, digest, &author.name()).await?,
        // An earlier start may have had one.
        false => {
            (ledger::look_up(&mut lease, id, digest).await.ok().flatten()).unwrap_or_else(|| {
                Claim::Known(rejection(
                    Code::Forbidden.because("no table is named with --writable"),
                ))
            })
        }
    };
    let outcome = match claim {
        Claim::Known(outcome) => outcome,
        Claim::Taken => rejection(
            Code::Invalid.because("this id was used for other changes, or by another user"),
        ),
        Claim::New => {
            let outcome =
                match has_timed_out {
                    true => rejection(Code::TooLarge.because(format!(
                        "a write takes at most {} s; split it",
                        TIMEOUT.as_secs()
                    ))),
                    false => run(&mut lease, &catalog, write).await?,
                };
            if let Outcome::Rejected(_) = outcome {
                ledger::undo(&mut lease).await?;
                // A rejection is final, so it must not come from an old definition.
                feed.present_with_catalog().await?;
                ensure!(
                    Rc::ptr_eq(&catalog, &feed.database.catalog()),
                    interrupted("a table was altered")
                );
            }
            ledger::commit(&mut lease, id, &outcome).await?;
            outcome
        }
    };
    let (answer, lsn) = match outcome {
        Outcome::Accepted { keys } => {
            let lsn = binlog_end(&mut lease).await?;
            (
                Response::TxnAccepted(Accepted { id, xid: Xid(0), lsn, keys, results: Vec::new() }),
                lsn,
            )
        }
        Outcome::Rejected(rejected) if rejected.code == Code::Conflict => {
            let current = Some(current(&mut lease, &catalog, write, rejected.change).await?);
            (Response::TxnRejected(Rejected { current, ..*rejected }), Lsn(0))
        }
        Outcome::Rejected(rejected) => (Response::TxnRejected(*rejected), Lsn(0)),
    };
    lease.release();
    Ok((answer, lsn))
}

async fn run(connection: &mut Connection, catalog: &Catalog, write: &Write) -> Result<Outcome> {
    let (id, mut steps) = (write.id, Vec::new());
    let changes = match write.changes(MAX_CHANGES) {
        Ok(changes) => changes,
        Err(rejected) => return Ok(Outcome::Rejected(rejected)),
    };
    for (place, change) in changes.iter().enumerate() {
        match Step::of(catalog, change) {
            Ok(step) => steps.push(step),
            Err(refusal)
                if catalog.served.get(&change.table).is_some_and(Result::is_err)
                    && catalog.since.elapsed() < MIGRATION_TIME =>
            {
                bail!(Code::Unavailable.because(refusal.message))
            }
            Err(refusal) => {
                return Ok(Outcome::Rejected(Rejected::new(id, Some(place), refusal).into()));
            }
        }
    }
    let mut applier = Applier { connection, catalog, id, spent_on_cascades: 0, place: 0 };
    match applier.apply_all(&steps).await {
        Ok(keys) => Ok(Outcome::Accepted { keys }),
        Err(error) => Ok(Outcome::Rejected(rejection(id, applier.place, error)?.into())),
    }
}

/// The row that a conflict was about, as it is now, or JSON null.
async fn current(
    connection: &mut Connection,
    catalog: &Catalog,
    write: &Write,
    place: Option<usize>,
) -> Result<Box<RawValue>> {
    let changes = write.changes(MAX_CHANGES).unwrap_or_default();
    let step = place.and_then(|place| Step::of(catalog, changes.get(place)?).ok());
    let Some(step) = step else { return Ok(RawValue::NULL.to_owned()) };
    match apply::current(connection, &step).await {
        Ok(Some(row)) => apply::object(&step.table, &row, 0..row.len()),
        Err(error) if retry_after(&error).is_some() => Err(error),
        _ => Ok(RawValue::NULL.to_owned()),
    }
}

/// Fails if the error is not the write's own fault. SQLSTATEs are Postgres's, which clients go by.
fn rejection(id: TxnId, place: usize, error: anyhow::Error) -> Result<Rejected> {
    let rejected = |refusal: ProtocolError| Rejected::new(id, Some(place), refusal);
    let Some(refusal) = error.downcast_ref::<Refusal>() else {
        return match error.downcast() {
            Ok(refusal) => Ok(rejected(refusal)),
            Err(error) if retry_after(&error).is_some() => Err(error),
            Err(error) => Ok(rejected(Code::Invalid.because(format!("{error:#}")))),
        };
    };
    let (message, state) = (&refusal.error.message, refusal.error.state.as_str());
    let (code, sqlstate) = match refusal.error.code {
        _ if refusal.is_denial() => (Code::Forbidden, "42501"),
        DUPLICATE_KEY | 1761 | 1762 => (Code::Constraint, "23505"),
        1216 | 1217 | 1451 | 1452 => (Code::Constraint, "23503"),
        1048 | 1364 => (Code::Constraint, "23502"),
        3819 => (Code::Constraint, "23514"),
        1118 | 1153 | 1197 | 1301 => (Code::TooLarge, "54000"),
        // Text that is none of the labels, or that the character set or a JSON column cannot hold.
        1265 | 1267 | 1366 | 1416 | 3157 | 3854 | 3988 => (Code::Invalid, "22000"),
        _ if state.starts_with("22") => (Code::Invalid, state),
        // A full disk, a failing engine, too little memory, or a server that is read-only.
        1021 | 1026 | 1030 | 1037 | 1038 | 1041 | 1114 | 1180 | 1206 | 1290 | 1598 | 1637
        | 1792 | 1836 | 3100 => return Err(error),
        _ => (Code::Constraint, state),
    };
    let constraint = message
        .rsplit_once(" for key '")
        .filter(|_| sqlstate == "23505")
        .map(|(_, name)| name.trim_end_matches('\'').into());
    Ok(Rejected { sqlstate: Some(sqlstate.into()), constraint, ..rejected(code.because(message)) })
}
