//! What a client is told of an error in a queried subset's query.

use crate::access::View;
use crate::catalog::SourceKind;
use crate::postgres::ServerError;
use crate::protocol::{Code, ProtocolError};

/// `None` for one that may be gone at the next try.
pub fn refusal(error: &ServerError, view: &View) -> Option<ProtocolError> {
    let sqlstate = error.code.code();
    let is_among = |starts: &[&str]| starts.iter().any(|start| sqlstate.starts_with(start));
    if is_among(&["53200", "53400"]) {
        return Some(
            Code::TooLarge.because("its query needs more memory or disk than Postgres allows"),
        );
    }
    if is_among(&["08", "25P03", "40", "53", "55P03", "57", "58"]) {
        return None;
    }
    let lacks_setting = sqlstate == "42704" && error.message.contains("configuration parameter");
    // Other messages can quote a value that a view, a function or a policy reads and the user may not.
    let may_be_told = error.has_position
        || lacks_setting
        || is_among(&["0A", "21", "22012", "2201B", "22025", "25", "42501", "55"])
        || (is_among(&["P0"]) && view.table.kind() == SourceKind::Function);
    let mut message = match may_be_told {
        true => format!("{:.200}", error.message),
        false => {
            format!("its query fails with SQLSTATE {sqlstate}; Postgres's log has the message")
        }
    };
    if lacks_setting {
        message += "; start pgwake with --claim-setting SETTING=CLAIM";
    }
    Some(super::refusal(error).map_or(Code::Invalid, |refusal| refusal.code).because(message))
}
