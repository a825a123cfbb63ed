//! A window, related rows or totals. The server holds its rows too, and sends what they come to.

use super::rows::Rows;
use super::{Interruption, Kind, Recovery, Resumption, Start};
use crate::protocol::ProtocolError;

pub struct Screen {
    pub has_parent: bool,
}

impl Kind for Screen {
    fn holds_rows(&self) -> bool {
        true
    }

    /// A child's few rows name few of them.
    fn max_parents(&self, configured: usize) -> usize {
        if self.has_parent { 0 } else { configured }
    }

    fn resume(&self, resumption: Resumption<'_>) -> Result<Start, ProtocolError> {
        Ok(match Rows.resume(Resumption { may_alter: false, ..resumption })? {
            Start::Resume(view, receipt) => Start::Amend(view, receipt),
            start => start,
        })
    }

    fn recover(&self, interruption: Interruption) -> Recovery {
        Rows.recover(interruption)
    }
}
