//! A subset of changes only. It goes on where it misses none, and otherwise ends.

use super::{Interruption, Kind, Recovery, Resumption, Start};
use crate::protocol::{Code, MAX_SET_ROWS, ProtocolError, ResetReason};

pub struct Changes;

impl Kind for Changes {
    fn holds_rows(&self) -> bool {
        false
    }

    /// It cannot fall behind, so its connection would wait whenever a parent could not be fetched.
    fn max_parents(&self, configured: usize) -> usize {
        configured.max(MAX_SET_ROWS * 9 / 10)
    }

    fn resume(&self, resumption: Resumption<'_>) -> Result<Start, ProtocolError> {
        let Resumption { lsn, is_cached, receipt, view_at, .. } = resumption;
        if is_cached {
            let message = "a subset's own `from` amends rows, so it needs `snapshot`";
            return Err(Code::Unsupported.because(message));
        }
        let receipt = receipt.map_err(|reason| {
            Code::LsnUnavailable.because(match reason {
                ResetReason::Expired => {
                    format!("this server's log does not reach back to LSN {lsn}")
                }
                ResetReason::History => "the database has been restored or replaced".into(),
                _ => "the handle was not issued for this subset at this position".into(),
            })
        })?;
        // The feed then marks any migration since, in its place.
        let view = view_at(lsn)?;
        if view.fingerprint.access != receipt.fingerprint.access
            && !receipt.was_issued_to(view.role())
        {
            return Err(
                Code::LsnUnavailable.because("the handle was issued to a role with other grants")
            );
        }
        Ok(Start::Resume(view, receipt))
    }

    fn recover(&self, interruption: Interruption) -> Recovery {
        match interruption {
            Interruption::Migration(reason, None) => Recovery::Mark(reason),
            Interruption::OtherClaims => Recovery::Mark(ResetReason::Access),
            Interruption::Migration(_, Some(refusal))
            | Interruption::Behind(refusal)
            | Interruption::Unknown(_, refusal) => Recovery::End(refusal),
        }
    }
}
