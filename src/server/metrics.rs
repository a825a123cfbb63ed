//! What `/metrics` reports. `docs/operations.md` lists it, with alerts.

use super::Shared;
use crate::pool::Pool;
use crate::postgres::Text;
use crate::protocol::{Code, Lsn, ResetReason, Response};
use crate::query::Usage;
use crate::turns::User;
use anyhow::Result;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use serde::Serialize;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// A scrape must answer even when Postgres does not.
const SLOT_TIMEOUT: Duration = Duration::from_secs(2);
/// An hour's worth. With a longer lag, its figure falls in coarser steps.
const MAX_UNREACHED: usize = 3_600;

type Counters = Family<[(&'static str, String); 1], Counter>;

pub struct Metrics {
    resets: Counters,
    writes: Counters,
    errors: Counters,
    pub queried: Usage,
    lag: Mutex<Lag>,
}

struct Lag {
    /// The log has everything that Postgres had flushed by then.
    caught_up_at: Instant,
    unreached: VecDeque<(Instant, Lsn)>,
}

impl Metrics {
    pub fn new() -> Metrics {
        use {Code::*, ResetReason::*};
        let metrics = Metrics {
            resets: Counters::default(),
            writes: Counters::default(),
            errors: Counters::default(),
            queried: Usage::default(),
            lag: Mutex::new(Lag { caught_up_at: Instant::now(), unreached: VecDeque::new() }),
        };
        // A series that starts at its first event would hide that event from `increase()`.
        for reason in [New, Expired, Schema, Access, History] {
            add(&metrics.resets, "reason", reason, 0);
        }
        for outcome in ["accepted", "unknown"] {
            add(&metrics.writes, "outcome", outcome, 0);
        }
        for code in [Conflict, Constraint, Forbidden, Invalid, Unsupported, TooLarge] {
            add(&metrics.writes, "outcome", code, 0);
        }
        for code in
            [Invalid, Unauthorized, Forbidden, Unsupported, LsnUnavailable, TooLarge, Unavailable]
        {
            add(&metrics.errors, "code", code, 0);
        }
        for reads in ["all", "rows"] {
            metrics.queried.runs.get_or_create(&[("reads", reads)]).inc_by(0);
        }
        metrics
    }

    pub fn count(&self, sent: &Response) {
        match sent {
            Response::Reset(reset) => add(&self.resets, "reason", reset.reason, 1),
            Response::TxnAccepted(_) => add(&self.writes, "outcome", "accepted", 1),
            Response::TxnUnknown { .. } => add(&self.writes, "outcome", "unknown", 1),
            Response::TxnRejected(rejected) => add(&self.writes, "outcome", rejected.code, 1),
            Response::Error(error) => add(&self.errors, "code", error.code, 1),
            _ => {}
        }
    }
}

/// The label's value is the word that the protocol uses.
fn add(counters: &Counters, label: &'static str, value: impl Serialize, count: u64) {
    let word = serde_json::to_value(value).unwrap_or_default();
    counters.get_or_create(&[(label, word.as_str().unwrap_or_default().into())]).inc_by(count);
}

impl Lag {
    fn reach(&mut self, position: Option<Lsn>) {
        while let Some((time, _)) = self.unreached.pop_front_if(|(_, lsn)| Some(*lsn) <= position) {
            self.caught_up_at = time;
        }
    }
}

/// Notes when the WAL stood where. Commit times would not do, since idle tables have none.
pub async fn sample_lag(shared: &Shared) -> Infallible {
    let mut readings = shared.watcher.readings();
    while readings.changed().await.is_ok() {
        {
            let mut lag = shared.metrics.lag.lock();
            lag.unreached.truncate(MAX_UNREACHED);
            lag.unreached.push_back((Instant::now(), readings.borrow_and_update().flushed));
            lag.reach(shared.position());
        }
        tokio::time::sleep(Duration::from_millis(900)).await;
    }
    std::future::pending().await
}

/// The slot's figures are left out if there is no slot, or Postgres does not answer.
pub async fn report(shared: &Shared, pool: &Pool, slot: &str) -> String {
    let slot = tokio::time::timeout(SLOT_TIMEOUT, slot_figures(pool, slot)).await;
    let [lag_bytes, retained, wal_limit] =
        slot.ok().and_then(|slot| slot.ok()?).unwrap_or_default();
    let (Metrics { resets, writes, errors, queried, lag }, position) =
        (&*shared.metrics, shared.position());
    let lag_seconds = {
        let mut lag = lag.lock();
        lag.reach(position);
        lag.caught_up_at.elapsed().as_secs_f64()
    };
    let log_bytes = shared.following.borrow().as_ref().map(|source| source.log.bytes() as f64);
    let holds_slot = shared.holds_slot.load(Ordering::Relaxed);
    let gauges = [
        ("following", "1 while the stream is followed", Some(position.is_some().into())),
        ("holds_slot", "1 on the instance that reads the slot", Some(holds_slot.into())),
        ("lag_bytes", "WAL that pgwake has yet to confirm", lag_bytes),
        ("lag_seconds", "Since the log last had all that Postgres had", Some(lag_seconds)),
        ("wal_retained_bytes", "WAL that Postgres keeps for the slot", retained),
        ("wal_limit_bytes", "max_slot_wal_keep_size", wal_limit),
        ("connections", "Open WebSockets", Some(shared.connection_limit.taken() as f64)),
        ("log_bytes", "The log's size", log_bytes),
        (
            "spool_bytes",
            "Rows that wait on disk for slow clients",
            Some(shared.spools.bytes() as f64),
        ),
    ];

    let mut registry = Registry::with_prefix("pgwake");
    for (name, help, value) in gauges {
        value.into_iter().for_each(|value| registry.register(name, help, ConstGauge::new(value)));
    }
    registry.register("resets", "RESET messages sent", resets.clone());
    registry.register("writes", "Answers to writes", writes.clone());
    registry.register("errors", "ERROR messages sent", errors.clone());
    registry.register(
        "live_queries",
        "Distinct queries that queried subsets share",
        queried.live.clone(),
    );
    registry.register("due_queries", "Those of them that run, or wait to", queried.due.clone());
    registry.register("query_runs", "Their runs, by what each reads", queried.runs.clone());
    registry.register("query_seconds", "The time that those took", queried.seconds.clone());
    let mut text = String::new();
    let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
    text
}

async fn slot_figures(pool: &Pool, slot: &str) -> Result<Option<[Option<f64>; 3]>> {
    let sql = "select (pg_current_wal_flush_lsn() - confirmed_flush_lsn)::float8,
                      (pg_current_wal_flush_lsn() - restart_lsn)::float8,
                      nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1)::float8
               from pg_replication_slots where slot_name = $1";
    let lease = pool.lease(User::NOBODY).await?;
    let row = lease.optional_row(sql, &[Text::of(slot)]).await?;
    lease.release();
    row.map(|row| Ok([row.try_get(0)?, row.try_get(1)?, row.try_get(2)?])).transpose()
}
