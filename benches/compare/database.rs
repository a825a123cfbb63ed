//! The database of a benchmark, and its rows.

use crate::support::*;

/// So that no checkpoint or vacuum falls into one contender's turn.
pub const SETTINGS: &str =
    "shared_buffers = 1GB\nmax_wal_size = 16GB\ncheckpoint_timeout = 1h\nautovacuum = off";
pub const EVENT: &str =
    "create table event (id uuid primary key, n int, body text, at timestamptz, done boolean)";
pub const ANY_KEY: &str = "gen_random_uuid()";
pub const ME: &str = "(current_setting('request.jwt.claims')::jsonb ->> 'sub')::int";

pub async fn start(schema: &str) -> Postgres {
    let db = Postgres::start_with(SETTINGS).await;
    db.run(schema).await;
    let setup = Sidecar::new(&db.url());
    setup.succeeds(&["init"]).await;
    setup.succeeds(&["enable", "--all"]).await;
    db
}

pub fn key(number: &str) -> String {
    format!("lpad(to_hex({number}), 32, '0')::uuid")
}

/// About 200 bytes of JSON.
pub fn values(key: &str, number: &str) -> String {
    format!("{key}, {number}, repeat(md5({number}::text), 3), now(), {number} % 2 = 0")
}

/// Rows `first..=last` of `event`.
pub fn insert_rows(first: &str, last: &str) -> String {
    format!(
        "insert into event select {} from generate_series({first}, {last}) g",
        values(&key("g"), "g")
    )
}
