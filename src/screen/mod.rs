//! Screens: windows, related rows and totals, kept exact from the rows that come and go. No I/O.
//!
//! ```text
//! Clauses ─► Plan ─► Node ─► Draft, with changes and then with Postgres's answer ─► Node and Delta
//! ```
//!
//! A [`Node`] is one subset's rows at one position. It is immutable, so all its viewers share it.

mod aggregate;
mod clauses;
mod delta;
mod draft;
mod group;
mod link;
mod list;
mod node;
mod numeric;
mod order;
mod partition;
mod plan;
pub mod sql;

pub use clauses::Clauses;
pub use delta::{Delta, Put};
pub use draft::{Draft, Reading, SignedRows};
pub use link::{Link, Parent};
pub use list::{ITEM_BYTES, Item, MAX_SPARE_BYTES};
pub use node::{BYTES_PER_SQL_BYTE, Node};
pub use order::{Comparer, Term};
pub use plan::{Columns, Plan};

use crate::protocol::{Code, MAX_GROUPS, MAX_SCREEN_BYTES, ProtocolError};

pub fn too_many_bytes() -> ProtocolError {
    Code::TooLarge.because(format!(
        "the windows, related rows and totals of a connection may hold at most {} MiB; \
         give a `limit`, or fewer `columns`",
        MAX_SCREEN_BYTES >> 20
    ))
}

pub fn too_many_groups() -> ProtocolError {
    Code::TooLarge.because(format!(
        "a subset has at most {MAX_GROUPS} groups, also beyond its `limit`; narrow it with `where`"
    ))
}
