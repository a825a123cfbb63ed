//! Why an attempt at a write ended, and so what happens next. Decided by SQLSTATE alone.

use crate::postgres::explain;
use crate::protocol::{Code, Refusal, Rejected, TxnId};
use uuid::Uuid;

#[derive(Debug)]
pub enum Failure {
    /// Final, once it is in the ledger. Its `id` is yet to be filled in.
    Rejected(Box<Rejected>),
    /// The ledger already has this id.
    Repeated,
    /// The ledger may once have had this id.
    Forgotten,
    /// It lost a race with another transaction; try again.
    Contended,
    /// The catalog has changed; plan again.
    Outdated,
    /// Says nothing of the write, which may even have committed.
    Unavailable(anyhow::Error),
}

impl Failure {
    pub fn refused(change: Option<usize>, refusal: Refusal) -> Failure {
        Failure::Rejected(Box::new(Rejected::new(TxnId(Uuid::nil()), change, refusal)))
    }

    /// For an error in the user's own statements.
    pub fn of(change: Option<usize>, error: tokio_postgres::Error) -> Failure {
        let Some(reported) = error.as_db_error() else { return error.into() };
        let sqlstate = reported.code().code();
        let code = match (sqlstate, sqlstate.get(..2).unwrap_or_default()) {
            ("40001" | "40P01", _) => return Failure::Contended,
            // Connection, resources, shutdown or time-out, system, internal, locked, read-only.
            (_, "08" | "53" | "57" | "58" | "XX") | ("55P03" | "25006", _) => return error.into(),
            ("42501", _) => Code::Forbidden,
            // A value for a generated column; text that tsquery and its kind cannot read; bad data.
            ("428C9" | "42601", _) | (_, "22") => Code::Invalid,
            (_, "54") => Code::TooLarge,
            _ => Code::Constraint,
        };
        Failure::Rejected(Box::new(Rejected {
            sqlstate: Some(sqlstate.into()),
            constraint: reported.constraint().map(str::to_owned),
            ..Rejected::new(
                TxnId(Uuid::nil()),
                change,
                code.because(format!("{:.1000}", reported.message())),
            )
        }))
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Failure {
        Failure::Unavailable(explain(error))
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        Failure::Unavailable(error)
    }
}
