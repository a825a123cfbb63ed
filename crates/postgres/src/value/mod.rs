//! Values between Postgres's text and the protocol's JSON.
//!
//! The stream, snapshots and conflict answers all encode with [`to_json`], so they cannot differ.
//! It reads text printed under the pinned settings and builds no tree of values.

mod exponents;
mod from_json;
mod row;
mod to_json;

pub use exponents::exponents;
pub use from_json::{from_json, quote_element};
pub use row::{RowEncoder, RowError, require_room_for};
pub use to_json::{push_json_string, to_json};

use serde::{Deserialize, Serialize};

/// How the values of a type are written in JSON. A domain has its base type's.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    Boolean,
    /// Numbers that JavaScript holds exactly.
    Number,
    /// Numbers that travel as strings.
    Decimal,
    Json,
    Timestamp,
    Text,
    Array {
        element: Box<Encoding>,
        delimiter: u8,
    },
}

/// Says nothing of the value, which may be private.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {0}")]
pub struct Mismatch(&'static str);

/// Postgres's own limit.
pub const MAX_DIMENSIONS: usize = 6;

impl Encoding {
    /// Several Postgres values of such a type can have the same JSON.
    pub fn is_array_of_json(&self) -> bool {
        matches!(self, Encoding::Array { element, .. } if **element == Encoding::Json)
    }
}
