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
        let Resumption { lsn, receipt, today, may_alter, view_for, .. } = resumption;
        let receipt = match receipt {
            Ok(receipt) => receipt,
            Err(reason) => return Ok(Start::Load(today, reason)),
        };
        let Some(reason) = receipt.fingerprint.difference(today.fingerprint) else {
            return Ok(Start::Resume(today, receipt));
        };
        let at_position = view_for(receipt.fingerprint, lsn);
        let then = at_position.clone().or_else(|| view_for(receipt.fingerprint, receipt.loaded_at));
        if then.is_some_and(|then| then.is_equivalent_to(&today)) {
            let fingerprint = today.fingerprint;
            return Ok(Start::Resume(today, Receipt { fingerprint, ..receipt }));
        }
        Ok(match at_position {
            // It meets the migration in the log.
            Some(then) if may_alter && then.fill_for(&today).is_some() => {
                Start::Resume(then, receipt)
            }
            _ => Start::Load(today, reason),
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
