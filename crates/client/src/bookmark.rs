//! What a client of changes only must remember in order to resume. Its handles stay good across a
//! `RESET`, and to drop them would skip changes.

use pgwake_protocol::{Handle, LastTxn, Lsn, Response, Resume, SubsetId};
use std::collections::BTreeMap;

#[derive(Debug, Default)]
pub struct Bookmark {
    /// `None` before the first `READY`.
    pub position: Option<Lsn>,
    pub handles: BTreeMap<SubsetId, Handle>,
    pub(crate) last: Option<LastTxn>,
}

impl Bookmark {
    /// Call with every message, once it has been acted on.
    pub fn note(&mut self, response: &Response) {
        match response {
            Response::Ready(ready) => {
                (self.position, self.handles) = (Some(ready.lsn), ready.handles.clone())
            }
            Response::Progress { lsn } => self.position = Some(*lsn),
            Response::Txn(txn) if !txn.more => {
                self.position = Some(txn.lsn);
                self.last = Some(LastTxn { lsn: txn.lsn, time: txn.time.clone() });
            }
            Response::Error(failure) => {
                drop(failure.subset.as_ref().map(|subset| self.handles.remove(subset)))
            }
            _ => {}
        }
    }

    /// The `from` of the next connection's first `SUBSCRIBE`.
    pub fn resume(&self) -> Option<Resume> {
        Some(Resume {
            or_later: None,
            lsn: self.position?,
            handles: Some(self.handles.clone()),
            history: None,
            last: self.last.clone(),
        })
    }
}
