//! Tables and changes, in the one form that every source gives them.

pub use crate::values::{Action, Cell, Decoder, Gap, Kind, Shape, Value};

use jiff::Timestamp;
use std::rc::Rc;
use std::sync::Arc;

pub struct Table {
    pub name: String,
    pub columns: Vec<Column>,
    /// Empty if it has none.
    pub key: Vec<String>,
}

pub struct Column {
    pub name: String,
    pub kind: Kind,
    pub nullable: bool,
}

/// A change's identity, and its commit time.
#[derive(Clone, Default)]
pub struct Place {
    pub server: Arc<str>,
    pub transaction: u64,
    pub number: u32,
    /// What dolosse took for the number: it counts MySQL's events, which may have several rows.
    pub event: u32,
    pub time: Timestamp,
}

pub struct Change<'a> {
    pub action: Action,
    pub shape: &'a Rc<Shape>,
    pub prior: &'a [Cell<'a>],
    pub post: &'a [Cell<'a>],
}

impl std::fmt::Display for Place {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "change {} of transaction {}:{}", self.number, self.server, self.transaction)
    }
}
