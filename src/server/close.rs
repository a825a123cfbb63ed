//! The ways in which a connection ends.

use crate::log::shared::Unanswered;
use crate::log::{Expired, NoRoom};
use crate::pool::Crowded;
use crate::protocol::{Code, Refusal};
use std::time::Duration;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

#[derive(Debug)]
pub enum CloseReason {
    /// No one is left to tell.
    Gone,
    Refused(Refusal),
    /// Of the WebSocket's own rules.
    Violation(Refusal, CloseCode),
    /// The server is stopping.
    SentAway,
    /// With the time after which the client may come back.
    Throttled(Refusal, Duration),
    /// The cause is for the operator; the client hears only `unavailable`.
    Failed(anyhow::Error),
}

impl From<Refusal> for CloseReason {
    fn from(refusal: Refusal) -> CloseReason {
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

pub fn log_ended() -> Refusal {
    Code::Unavailable.because("Postgres or the server's log has started anew; connect again")
}

pub fn not_following() -> Refusal {
    Code::Unavailable.because("the server is not following Postgres just now; connect again")
}
