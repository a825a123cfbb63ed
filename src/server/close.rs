//! The ways in which a connection ends.

use crate::log::shared::Unanswered;
use crate::log::{Expired, NoRoom};
use crate::pool::Crowded;
use crate::postgres::ServerError;
use crate::protocol::{Code, ProtocolError};
use crate::query::QueryError;
use crate::snapshot;
use std::time::Duration;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

#[derive(Debug)]
pub enum CloseReason {
    /// No one is left to tell.
    Gone,
    Refused(ProtocolError),
    /// Of the WebSocket's own rules.
    Violation(ProtocolError, CloseCode),
    /// The server is stopping.
    SentAway,
    /// With the time after which the client may come back.
    Throttled(ProtocolError, Duration),
    /// The cause is for the operator; the client hears only `unavailable`.
    Failed(anyhow::Error),
}

impl From<ProtocolError> for CloseReason {
    fn from(refusal: ProtocolError) -> CloseReason {
        CloseReason::Refused(refusal)
    }
}

impl From<anyhow::Error> for CloseReason {
    fn from(error: anyhow::Error) -> CloseReason {
        let cause = match &error {
            error if error.is::<Expired>() => "this connection has fallen behind the log",
            error if error.is::<Crowded>() => "the server stayed too busy for its --queue-timeout",
            error if error.is::<Unanswered>() => "the log cannot be read just now",
            error if error.is::<NoRoom>() => "the server has no room for more large rows just now",
            _ => return CloseReason::Failed(error),
        };
        Code::Unavailable.because(format!("{cause}; connect again")).into()
    }
}

impl From<std::io::Error> for CloseReason {
    fn from(error: std::io::Error) -> CloseReason {
        CloseReason::Failed(error.into())
    }
}

impl From<QueryError> for CloseReason {
    fn from(error: QueryError) -> CloseReason {
        match error {
            QueryError::LogEnded => log_ended().into(),
            QueryError::Failed(error) => error.into(),
            other => CloseReason::Failed(other.into()),
        }
    }
}

/// What a subset is told, unless the error is one that ends its connection.
pub fn refusal_for(error: QueryError) -> Result<ProtocolError, CloseReason> {
    // Postgres's own words could quote a value that the user may not read.
    let lies_in_the_query =
        |error: &ServerError| snapshot::refusal(error).is_some() || error.code.code() == "57014";
    let code = match &error {
        QueryError::Refused(refusal) => return Ok(refusal.clone()),
        QueryError::Locked | QueryError::Late => Code::Unavailable,
        QueryError::TooMuch | QueryError::Altered | QueryError::Overtaken => Code::LsnUnavailable,
        QueryError::Fault => Code::Unsupported,
        QueryError::Failed(error)
            if snapshot::is_oversized(error)
                || error.downcast_ref().is_some_and(lies_in_the_query) =>
        {
            return Ok(
                Code::LsnUnavailable.because("rows that the subset depends on cannot be read")
            );
        }
        QueryError::LogEnded | QueryError::Failed(_) => return Err(error.into()),
    };
    Ok(code.because(error.to_string()))
}

pub fn log_ended() -> ProtocolError {
    Code::Unavailable.because("Postgres or the server's log has started anew; connect again")
}

pub fn not_following() -> ProtocolError {
    Code::Unavailable.because("the server is not following Postgres just now; connect again")
}
