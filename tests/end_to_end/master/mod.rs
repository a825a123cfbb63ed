//! `pgwake-connect mysql-master`. The SQLite connector's model test runs against it too.

mod cascades;
mod limits;
mod resuming;
mod starting;
mod subsets;
mod values;
mod writes;

use crate::support::*;

/// Catches up, and returns the subsets that were loaded again since the last call, each with the reason.
async fn assert_equal(replica: &mut Replica, db: &MySql, tables: &str) -> Vec<String> {
    replica.subscribe(json!({})).await;
    for table in tables.split(' ') {
        assert_eq!(replica.rows(table), db.rows(table).await, "{table}");
    }
    let resets = replica.all("RESET").into_iter().filter(|it| it["reason"] != "new");
    let resets = resets
        .map(|it| format!("{} {}", it["subset"].as_str().unwrap(), it["reason"].as_str().unwrap()));
    let resets = std::collections::BTreeSet::from_iter(resets);
    replica.messages.clear();
    resets.into_iter().collect()
}

const NONE: [&str; 0] = [];
