//! Which transactions a query can see.

use anyhow::{Context, Result};
use pgwake_protocol::Xid;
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

    /// Whether every transaction that had ended for `other` has ended for this one.
    pub fn covers(&self, other: &Visibility) -> bool {
        self.first_unseen >= other.first_unseen && !self.running.iter().any(|xid| other.sees(*xid))
    }

    /// How many transactions have ended in between. `None` unless it covers `earlier`.
    pub fn ended_since(&self, earlier: &Visibility) -> Option<u64> {
        let ended = |snapshot: &Visibility| snapshot.first_unseen.0 - snapshot.running.len() as u64;
        self.covers(earlier).then(|| ended(self) - ended(earlier))
    }

    /// Whether that transaction, and no other, has ended since `earlier`.
    pub fn adds_only(&self, xid: Xid, earlier: &Visibility) -> bool {
        self.sees(xid) && !earlier.sees(xid) && self.ended_since(earlier) == Some(1)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_other_transaction_that_ends_is_noticed() {
        let earlier: Visibility = "5:10:5,7".parse().unwrap();
        for (later, xid, is_alone) in [
            ("5:11:5,7", 10, true),
            ("5:13:5,7,10,11", 12, true),
            ("5:10:5", 7, true),
            ("5:11:5", 10, false),
            ("5:12:5,7", 10, false),
            ("5:12:5,7,10", 10, false),
            ("5:11:5,7", 9, false),
        ] {
            let visibility: Visibility = later.parse().unwrap();
            assert_eq!(visibility.adds_only(Xid(xid), &earlier), is_alone, "{later}");
        }
    }
}
