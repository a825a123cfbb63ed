//! Errors which say that a server cannot serve just now, and how to tell them from refusals.

use super::sqlstate;
use anyhow::Error;
use std::io::{self, ErrorKind};
use tokio_postgres::error::SqlState;

#[derive(Debug, thiserror::Error)]
#[error("this server is a standby; connect to the primary")]
pub struct Standby;

/// Nothing answers at the address.
#[derive(Debug, thiserror::Error)]
#[error("{0}; check that it runs, and the host and port")]
pub(super) struct Unreachable(pub String);

/// Whether Postgres is down, starting, stopping or full, as opposed to refusing something.
pub fn is_away(error: &Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof};
    if let Some(state) = sqlstate(error) {
        return state.code().starts_with("57P") || *state == SqlState::TOO_MANY_CONNECTIONS;
    }
    // A forwarded port, such as Docker's, accepts and then hangs up.
    let hang_ups = [BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut, UnexpectedEof];
    error.chain().any(|cause| {
        cause.is::<Unreachable>()
            || cause.downcast_ref().is_some_and(tokio_postgres::Error::is_closed)
            || cause
                .downcast_ref::<io::Error>()
                .is_some_and(|error| hang_ups.contains(&error.kind()))
    })
}
