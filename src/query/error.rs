//! Why a question about a position has no answer.

use crate::filter::Fault;
use crate::postgres::sqlstate;
use crate::protocol::ProtocolError;
use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
pub enum QueryError {
    #[error("a table that the subset depends on is locked")]
    Locked,
    /// Asking with more patience may work.
    #[error("Postgres or the stream did not answer in time")]
    Late,
    #[error("too many rows that the subset depends on have changed")]
    TooMuch,
    #[error("a table that the subset depends on was altered or truncated")]
    Altered,
    /// Row security hides from the server's role what it would take to tell.
    #[error("rows that decide what the user sees have changed again since")]
    Overtaken,
    #[error("the subset's conditions fail on a row")]
    Fault,
    #[error(transparent)]
    Refused(ProtocolError),
    #[error("the log has ended")]
    LogEnded,
    #[error(transparent)]
    Failed(anyhow::Error),
}

impl From<Fault> for QueryError {
    fn from(_: Fault) -> QueryError {
        QueryError::Fault
    }
}

impl From<anyhow::Error> for QueryError {
    fn from(error: anyhow::Error) -> QueryError {
        match sqlstate(&error) {
            Some(&SqlState::LOCK_NOT_AVAILABLE) => QueryError::Locked,
            _ => QueryError::Failed(error),
        }
    }
}
