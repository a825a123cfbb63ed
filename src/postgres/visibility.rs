//! Which transactions a query can see.

use crate::protocol::Xid;
use anyhow::{Context, Result};
use std::str::FromStr;

/// The value of `pg_current_snapshot()`.
#[derive(Debug, Clone)]
pub struct Visibility {
    /// Every earlier transaction has ended.
    pub oldest_running: Xid,
    /// No transaction from here on had ended.
    pub first_unseen: Xid,
    /// In order.
    running: Vec<Xid>,
}

impl Visibility {
    pub fn sees(&self, committed: Xid) -> bool {
        committed < self.first_unseen && self.running.binary_search(&committed).is_err()
    }
}

impl FromStr for Visibility {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Visibility> {
        let numbers = text.split([':', ',']).filter(|number| !number.is_empty());
        let xids =
            numbers.map(|number| number.parse().map(Xid)).collect::<Result<Vec<Xid>, _>>()?;
        let (&[oldest_running, first_unseen], running) =
            xids.split_first_chunk().context("malformed pg_snapshot")?;
        Ok(Visibility { oldest_running, first_unseen, running: running.to_vec() })
    }
}
