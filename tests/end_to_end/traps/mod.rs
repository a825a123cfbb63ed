//! Things that Postgres does which break a simple reader of its stream.

mod heirs;
mod ordering;
mod retreats;
mod settings;
mod tables;
mod values;

use crate::support::*;

const SOMEONE_WAITS: &str = "exists (select from pg_locks where not granted)";

fn ids(client: &Replica, subset: &str) -> Value {
    client.rows(subset).iter().map(|row| row["id"].clone()).collect()
}

/// For each `TXN`, the ids of the rows that it put.
fn streamed_ids(client: &Replica) -> Vec<Value> {
    let put = |txn: &Value| {
        txn["changes"].as_array().unwrap().iter().map(|it| it["post"]["id"].clone()).collect()
    };
    client.all("TXN").iter().map(put).collect()
}
