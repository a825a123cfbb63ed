//! A subset's `where`, as far as a client can test a row by it.

use serde::{Deserialize, Serialize};

/// Each is true or false for a row, or unknown. No test but `null` holds for a null.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(tag = "op", rename_all = "lowercase")]
pub enum Condition {
    And { of: Vec<Condition> },
    Or { of: Vec<Condition> },
    Not { of: Box<Condition> },
    Null { column: String },
    In { column: String, kind: ValueKind, values: Vec<String> },
    Less { column: String, kind: ValueKind, value: String },
    Greater { column: String, kind: ValueKind, value: String },
    Unknown,
}

/// How a column's values compare.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum ValueKind {
    Boolean,
    Number,
    Text,
    Uuid,
    Date,
    Timestamp,
    Timestamptz,
}
