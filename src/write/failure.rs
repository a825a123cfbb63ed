//! Why an attempt at a write ended, and so what happens next. Decided by SQLSTATE alone.

use crate::postgres::explain;
use crate::protocol::{Code, Refusal, Rejected, TxnId};
use tokio_postgres::error::Severity;

#[derive(Debug)]
pub enum Failure {
    /// Final, once it is in the ledger.
    Rejected(Box<Rejected>),
    /// It lost a race with another transaction. Try again, and reject it if that keeps happening.
    Contended(Box<Rejected>),
    /// The ledger already has this id.
    Repeated,
    /// The ledger may once have had this id.
    Forgotten,
    /// The catalog has changed; plan again.
    Outdated,
    /// Says nothing of the write, which may even have committed.
    Unavailable(anyhow::Error),
}

impl Failure {
    pub fn refused(id: TxnId, change: Option<usize>, refusal: Refusal) -> Failure {
        Failure::Rejected(Box::new(Rejected::new(id, change, refusal)))
    }

    /// For an error in the user's own statements. One that would recur on every sending must be a
    /// rejection, or it would block the client's queue for good.
    pub fn of(id: TxnId, change: Option<usize>, error: tokio_postgres::Error) -> Failure {
        let reported = error
            .as_db_error()
            .filter(|reported| reported.parsed_severity() == Some(Severity::Error));
        let Some(reported) = reported else { return error.into() };
        let sqlstate = reported.code().code();
        let code = match (sqlstate, sqlstate.get(..2).unwrap_or_default()) {
            ("40001" | "40P01", _) => Code::Conflict,
            // The statement's time limit, or one of Postgres's own limits.
            ("57014", _) | (_, "54") => Code::TooLarge,
            // A value for a generated column, or bad data, for which some types have no better code.
            ("428C9" | "42601" | "XX000", _) | (_, "22") => Code::Invalid,
            // Connection, resources, shutdown, system, corruption, locked, read-only.
            (_, "08" | "53" | "57" | "58" | "XX") | ("55P03" | "25006", _) => return error.into(),
            ("42501", _) => Code::Forbidden,
            ("0A000", _) => Code::Unsupported,
            _ => Code::Constraint,
        };
        let rejected = Box::new(Rejected {
            sqlstate: Some(sqlstate.into()),
            constraint: reported.constraint().map(str::to_owned),
            ..Rejected::new(id, change, code.because(format!("{:.1000}", reported.message())))
        });
        if code == Code::Conflict {
            Failure::Contended(rejected)
        } else {
            Failure::Rejected(rejected)
        }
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
