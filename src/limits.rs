//! What clients may ask of a server. `docs/limits.md` says what happens past each limit.

use crate::protocol::{Code, DEFAULT_MESSAGE_BYTES, ProtocolError};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use pgwake_serving::http::Timeouts;
use std::time::Duration;

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Limits")]
pub struct Limits {
    /// WebSockets that are open at once
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_CONNECTIONS", default_value = "50000", value_parser = count)]
    pub max_connections: usize,
    /// To send the HTTP request, and then again to send AUTH where a token is needed
    #[arg(long, value_name = "TIME", env = "PGWAKE_AUTH_TIMEOUT", default_value = "10s", value_parser = time)]
    pub auth_timeout: Duration,
    /// How long a client may take none of what is sent to it
    #[arg(long, value_name = "TIME", env = "PGWAKE_STALL_TIMEOUT", default_value = "2m", value_parser = time)]
    pub stall_timeout: Duration,
    /// One message from a client
    #[arg(long, value_name = "SIZE", env = "PGWAKE_MAX_MESSAGE_BYTES", default_value = "8MiB", value_parser = message_size)]
    pub max_message_bytes: usize,
    /// One row, as JSON; at most 256MiB
    #[arg(long, value_name = "SIZE", env = "PGWAKE_MAX_ROW_BYTES", default_value = "32MiB", value_parser = row_size)]
    pub max_row_bytes: usize,
    /// Changes in one write
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_CHANGES", default_value = "10000", value_parser = count)]
    pub max_changes: usize,
    /// A connection's writes that await their answer
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_WRITES_IN_FLIGHT", default_value = "10000", value_parser = count)]
    pub max_writes_in_flight: usize,
    /// Writes that run at once, each on a connection to Postgres
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_WRITERS", default_value = "16", value_parser = count)]
    pub max_writers: usize,
    /// One statement of a write
    #[arg(long, value_name = "TIME", env = "PGWAKE_STATEMENT_TIMEOUT", default_value = "30s", value_parser = time)]
    pub statement_timeout: Duration,
    /// How long a write to a table in the midst of a migration may hold up its connection's other writes
    #[arg(long, value_name = "TIME", env = "PGWAKE_MIGRATION_TIMEOUT", default_value = "5m", value_parser = time)]
    pub migration_timeout: Duration,
    /// Subsets on one connection
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_SUBSETS", default_value = "1000", value_parser = count)]
    pub max_subsets: usize,
    /// SUBSCRIBE, JOIN and AUTH messages that a connection may send in a minute
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_SUBSCRIBE_RATE", default_value = "6000", value_parser = count)]
    pub max_subscribe_rate: usize,
    /// A subset's `where`
    #[arg(long, value_name = "SIZE", env = "PGWAKE_MAX_WHERE_BYTES", default_value = "64KiB", value_parser = message_size)]
    pub max_where_bytes: usize,
    /// Levels of nesting in a `where`; at most 128
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_WHERE_DEPTH", default_value = "64", value_parser = depth)]
    pub max_where_depth: usize,
    /// Subsets with a filter that no index serves; each is tried on every change to its table
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_UNINDEXED", default_value = "10000")]
    pub max_unindexed: u32,
    /// Rows that a subquery on a primary key keeps in memory; with more, it looks each up when needed
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_HELD_PARENTS", default_value = "1000", value_parser = count)]
    pub max_held_parents: usize,
    /// Snapshots that are read at once, each on a connection to Postgres
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_SNAPSHOTS", default_value = "8", value_parser = count)]
    pub max_snapshots: usize,
    /// Reading one subset's rows from Postgres
    #[arg(long, value_name = "TIME", env = "PGWAKE_SNAPSHOT_TIMEOUT", default_value = "1m", value_parser = time)]
    pub snapshot_timeout: Duration,
    /// Queries of views, functions and other queried subsets that run at once, each on a connection to Postgres
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_QUERIES", default_value = "4", value_parser = count)]
    pub max_queries: usize,
    /// One such query
    #[arg(long, value_name = "TIME", env = "PGWAKE_QUERY_TIMEOUT", default_value = "10s", value_parser = time)]
    pub query_timeout: Duration,
    /// Rows that one such query gives
    #[arg(long, value_name = "COUNT", env = "PGWAKE_MAX_QUERIED_ROWS", default_value = "100000", value_parser = count)]
    pub max_queried_rows: usize,
    /// Waiting for a turn to write, or to read a snapshot
    #[arg(long, value_name = "TIME", env = "PGWAKE_QUEUE_TIMEOUT", default_value = "20s", value_parser = time)]
    pub queue_timeout: Duration,
    /// Rows that wait in the data folder for slow clients; one connection gets a quarter
    #[arg(long, value_name = "SIZE", env = "PGWAKE_MAX_SPOOL_BYTES", default_value = "4GiB", value_parser = size)]
    pub max_spool_bytes: u64,
}

impl Limits {
    pub fn timeouts(&self) -> Timeouts {
        Timeouts { request: self.auth_timeout, stall: self.stall_timeout }
    }

    /// A client cannot know of a lower limit, so a write that passes it is still read, and rejected.
    pub fn readable_bytes(&self) -> usize {
        self.max_message_bytes.max(DEFAULT_MESSAGE_BYTES)
    }

    pub fn oversized_message(&self) -> ProtocolError {
        Code::TooLarge.because(format!("a message has at most {} bytes", self.max_message_bytes))
    }
}

fn count(text: &str) -> Result<usize> {
    let count = text.trim().parse().ok().filter(|count| (1..=10_000_000).contains(count));
    count.ok_or_else(|| anyhow::anyhow!("give a whole number from 1 to 10000000"))
}

fn depth(text: &str) -> Result<usize> {
    let (depth, most) = (count(text)?, crate::filter::MAX_NESTING);
    ensure!(depth <= most, "give at most {most}");
    Ok(depth)
}

fn time(text: &str) -> Result<Duration> {
    let time = humantime::parse_duration(text.trim())?;
    ensure!(
        (100..=86_400_000).contains(&time.as_millis()),
        "give a time from 100ms to 24h; minutes are a small m"
    );
    Ok(time)
}

fn size(text: &str) -> Result<u64> {
    let bytes = text.trim().parse::<ByteSize>().map_err(anyhow::Error::msg)?.as_u64();
    let has_unit = text.trim().ends_with(char::is_alphabetic);
    ensure!(bytes >= 1_000 && has_unit, "give at least 1kB, with a unit such as KiB or MB");
    Ok(bytes)
}

fn message_size(text: &str) -> Result<usize> {
    let bytes = size(text)?;
    ensure!(bytes <= 1 << 30, "give at most 1GiB");
    Ok(bytes as usize)
}

/// Postgres prints an update's two rows into one message, which cannot pass 1 GB.
fn row_size(text: &str) -> Result<usize> {
    let bytes = size(text)?;
    ensure!(bytes <= 256 << 20, "give at most 256MiB");
    Ok(bytes as usize)
}
