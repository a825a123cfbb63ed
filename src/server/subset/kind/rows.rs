//! A subset whose client keeps its rows. They can always be loaded again.

use super::{Interruption, Kind, Recovery, Resumption, Start};
use crate::access::Receipt;
use crate::protocol::{ProtocolError, ResetReason};

pub struct Rows;

impl Kind for Rows {
    fn holds_rows(&self) -> bool {
        true
    }

    fn max_parents(&self, configured: usize) -> usize {
        configured
    }

    fn resume(&self, resumption: Resumption<'_>) -> Result<Start, ProtocolError> {
        let Resumption { lsn, receipt, today, view_at, .. } = resumption;
        let receipt = match receipt {
            Ok(receipt) => receipt,
            Err(reason) => return Ok(Start::Load(today, reason)),
        };
        let is_unchanged_since = |lsn| {
            let then = view_at(lsn);
            then.is_ok_and(|then| {
                then.fingerprint == receipt.fingerprint && then.is_equivalent_to(&today)
            })
        };
        let fingerprint = today.fingerprint;
        Ok(match receipt.fingerprint.difference(fingerprint) {
            Some(reason) if ![lsn, receipt.loaded_at].into_iter().any(is_unchanged_since) => {
                Start::Load(today, reason)
            }
            _ => Start::Resume(today, Receipt { fingerprint, ..receipt }),
        })
    }

    fn recover(&self, interruption: Interruption) -> Recovery {
        match interruption {
            Interruption::Migration(reason, _) | Interruption::Unknown(reason, _) => {
                Recovery::Reload(reason)
            }
            Interruption::OtherClaims => Recovery::Reload(ResetReason::Access),
            Interruption::Behind(_) => Recovery::Amend,
        }
    }
}
