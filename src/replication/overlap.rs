//! The stretch that is both in the log and sent again by the slot. The two must agree on it.

use crate::log::{Commit, Commits, Log};
use crate::protocol::Lsn;
use anyhow::Result;

pub struct Overlap {
    pub end: Lsn,
    logged: Commits,
    /// The next one in the log.
    due: Option<Commit>,
}

impl Overlap {
    pub fn new(log: &Log, confirmed: Lsn) -> Option<Overlap> {
        let end = log.last().span.end;
        (confirmed < end).then(|| Overlap { end, logged: log.commits_after(confirmed), due: None })
    }

    /// Takes the stream's next position, with the commit that ends there if there is one.
    pub async fn agrees(&mut self, lsn: Lsn, resent: Option<&Commit>) -> Result<bool> {
        if self.due.is_none() {
            self.due = self.logged.next().await?.map(|(_, commit)| commit);
        }
        let logged = self.due.take_if(|logged| logged.lsn <= lsn);
        let is_covered = self.logged.start() < lsn && lsn <= self.end;
        Ok(logged.as_ref() == resent.filter(|_| is_covered))
    }
}
