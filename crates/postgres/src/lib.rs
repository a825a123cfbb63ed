//! Connecting to Postgres, and turning its text into JSON and back.
//!
//! Query connections and the replication connection share [`Database::dial`], so a connection
//! string means the same for both and both run under the same pinned settings.

mod actor;
mod address;
mod conninfo;
mod dial;
mod outage;
mod passfile;
pub mod pinned;
mod require_auth;
mod session;
mod ssl_mode;
pub mod tcp;
mod tls;
pub mod value;
mod visibility;

pub use actor::{Actor, Setting};
pub use address::Stream;
pub use dial::{ChannelBinding, Database, Link, POOLER_HINT};
pub use outage::{Standby, is_away};
pub use session::{Session, Text};
pub use visibility::Visibility;

use tokio_postgres::error::{ErrorPosition, SqlState};

/// An error that Postgres reported. It leaves out DETAIL, which can hold row values.
#[derive(Debug, thiserror::Error)]
#[error("{message}{}", hint.as_ref().map(|hint| format!("; {hint}")).unwrap_or_default())]
pub struct ServerError {
    pub code: SqlState,
    pub message: String,
    pub hint: Option<String>,
    /// It arose within a function, which may have chosen its words and its code.
    pub is_raised: bool,
    /// It arose as Postgres read the statement, before it read any row.
    pub has_position: bool,
}

impl ServerError {
    /// Connections, logins, locks, resources, shutdown, the system, and missing rights or objects.
    fn quotes_no_value(&self) -> bool {
        let code = self.code.code();
        let is_operational = ["08", "25", "28", "3D", "40", "53", "55", "57", "58"]
            .iter()
            .any(|class| code.starts_with(class));
        !self.is_raised && (is_operational || ["42501", "42P01", "42703", "42704"].contains(&code))
    }
}

/// An error as the log may show it: without any message of Postgres's that could quote a row.
pub fn redacted(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| match cause.downcast_ref::<ServerError>() {
        Some(reported) if !reported.quotes_no_value() => {
            format!("SQLSTATE {}; Postgres's log has the message", reported.code.code())
        }
        _ => cause.to_string(),
    });
    Vec::from_iter(causes).join(": ")
}

/// Gives errors from both kinds of connection one form, so that [`sqlstate`] can tell them apart.
pub fn explain(error: tokio_postgres::Error) -> anyhow::Error {
    match error.as_db_error() {
        Some(reported) => anyhow::Error::new(ServerError {
            code: reported.code().clone(),
            message: reported.message().to_owned(),
            hint: reported.hint().map(str::to_owned),
            is_raised: reported.where_().is_some(),
            has_position: matches!(reported.position(), Some(ErrorPosition::Original(_))),
        }),
        None => error.into(),
    }
}

pub fn sqlstate(error: &anyhow::Error) -> Option<&SqlState> {
    error.downcast_ref::<ServerError>().map(|error| &error.code)
}
