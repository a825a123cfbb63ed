//! Connecting to Postgres, and turning its text into JSON and back.
//!
//! Query connections and the replication connection share [`Database::dial`], so a connection
//! string means the same for both and both run under the same pinned settings.

mod conninfo;
mod dial;
mod session;
mod tls;
pub mod value;
mod visibility;

pub use dial::{ChannelBinding, Database, Link, POOLER_HINT, STANDBY_REFUSAL, Stream};
pub use session::{Lease, Pool, Session, Text};
pub use visibility::Visibility;

use tokio_postgres::error::SqlState;

/// An error that Postgres reported. It leaves out DETAIL, which can hold row values.
#[derive(Debug, thiserror::Error)]
#[error("{message}{}", hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default())]
pub struct ServerError {
    pub code: SqlState,
    pub message: String,
    pub hint: Option<String>,
}

/// Gives errors from both kinds of connection one form, so that [`sqlstate`] can tell them apart.
pub fn explain(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(reported) => anyhow::Error::new(ServerError {
            code: reported.code().clone(),
            message: reported.message().to_owned(),
            hint: reported.hint().map(str::to_owned),
        }),
        None => error.into(),
    }
}

pub fn sqlstate(error: &anyhow::Error) -> Option<&SqlState> {
    error.downcast_ref::<ServerError>().map(|error| &error.code)
}
