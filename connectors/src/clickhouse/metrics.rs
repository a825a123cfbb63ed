//! Progress and lag, for the terminal and for Prometheus.

use crate::listener;
use anyhow::Result;
use hyper::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use std::fmt;
use std::future::ready;
use std::sync::Arc;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type ByTable = Family<[(&'static str, String); 1], Counter>;

pub struct Metrics {
    changes: ByTable,
    dumped: ByTable,
    repeats: Counter,
    pub retries: Counter,
    /// Changes, then dumped rows.
    totals: [Counter; 2],
    complete_until: Mutex<Timestamp>,
}

fn label(table: &str) -> [(&'static str, String); 1] {
    [("table", table.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))]
}

impl Metrics {
    pub fn new() -> Metrics {
        let (changes, dumped, repeats, retries, totals) = Default::default();
        Metrics {
            changes,
            dumped,
            repeats,
            retries,
            totals,
            complete_until: Mutex::new(Timestamp::now()),
        }
    }

    pub fn count_changes(&self, table: &str, new: usize, repeated: usize) {
        self.changes.get_or_create(&label(table)).inc_by(new as u64);
        self.totals[0].inc_by(new as u64);
        self.repeats.inc_by(repeated as u64);
    }

    pub fn count_dumped(&self, table: &str, rows: u64) {
        self.dumped.get_or_create(&label(table)).inc_by(rows);
        self.totals[1].inc_by(rows);
    }

    pub fn changes(&self) -> u64 {
        self.totals[0].get()
    }

    pub fn complete_until(&self, time: Timestamp) {
        *self.complete_until.lock() = time;
    }

    pub fn lag(&self) -> f64 {
        Timestamp::now().duration_since(*self.complete_until.lock()).as_secs_f64().max(0.0)
    }

    fn report(&self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("pgwake_clickhouse"), String::new());
        registry.register("changes", "Rows written for changes", self.changes.clone());
        registry.register("dumped_rows", "Rows written by dumps", self.dumped.clone());
        registry.register("repeats", "Changes that were stored already", self.repeats.clone());
        registry.register("retries", "Attempts that an outage ended", self.retries.clone());
        registry.register(
            "lag_seconds",
            "How old the newest commit is up to which ClickHouse has all",
            ConstGauge::new(self.lag()),
        );
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }

    pub async fn serve(self: Arc<Self>, address: &str) -> Result<()> {
        listener::serve(address, move |_| {
            ready(listener::response(StatusCode::OK, OPEN_METRICS, self.report()))
        })
        .await
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [changes, dumped] = self.totals.each_ref().map(Counter::get);
        write!(
            out,
            "{changes} changes copied, {dumped} rows dumped, {} stored already",
            self.repeats.get()
        )
    }
}
