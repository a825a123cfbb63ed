//! Values that compare, and hash, as Postgres's do. Only values of one variant ever meet.

mod cast;
pub mod json;
mod number;
pub mod text;
mod time;

pub use cast::{Conversion, casts_between};

use super::kind::Kind;
use number::{Float, Numeric};
use std::cell::Cell;
use time::Moment;
use uuid::Uuid;

/// A longer array would take many times the size of its row. It is more than `params` can hold.
pub const MAX_ELEMENTS: usize = 600_000;

/// Postgres would raise an error here, or might give a result that cannot be matched exactly.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Fault;

/// For operators whose work is the product of two sizes. Running out of it is a [`Fault`].
pub struct Fuel(Cell<usize>);

impl Fuel {
    pub fn new(steps: usize) -> Fuel {
        Fuel(Cell::new(steps))
    }

    pub fn for_input(size: usize) -> Fuel {
        Fuel::new(100_000 + 64 * size)
    }

    pub fn left(&self) -> usize {
        self.0.get()
    }

    pub fn burn(&self, steps: usize) -> Result<(), Fault> {
        let left = self.0.get().checked_sub(steps);
        self.0.set(left.unwrap_or(0));
        left.map(drop).ok_or(Fault)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Value {
    Null,
    Bool(bool),
    Int(i64),
    Numeric(Numeric),
    Float(Float),
    /// Also an enum's label, and `char(n)` with its padding.
    Text(String),
    Uuid(Uuid),
    Moment(Moment),
    /// A time of day or an interval, as a number that sorts like it.
    Span(i128),
    /// As Postgres prints jsonb.
    Json(String),
    /// Without dimensions, which no supported operator looks at.
    Array(Vec<Value>),
}

impl Value {
    /// From the protocol's JSON for a value that is not SQL NULL.
    pub fn from_json(json: &str, kind: &Kind) -> Result<Value, Fault> {
        let bare = json.trim_matches('"');
        Ok(match kind {
            _ if !kind.is_readable() => Value::Bool(true),
            Kind::Bool => Value::Bool(json.parse().map_err(|_| Fault)?),
            Kind::Int2 | Kind::Int4 | Kind::Int8 => Value::Int(bare.parse().map_err(|_| Fault)?),
            Kind::Numeric => Value::Numeric(Numeric::parse(bare)?),
            Kind::Float4 | Kind::Float8 => Value::Float(Float::parse(bare, kind)?),
            Kind::Uuid => Value::Uuid(bare.parse().map_err(|_| Fault)?),
            Kind::Date | Kind::Timestamp | Kind::Timestamptz => {
                Value::Moment(Moment::parse(bare, kind)?)
            }
            Kind::Time | Kind::Timetz => Value::Span(time::time_of_day(bare, kind)?),
            Kind::Interval => Value::Span(time::interval(bare)?),
            Kind::Jsonb => Value::Json(json.into()),
            Kind::Array(element) => {
                let mut elements = Vec::new();
                each_element(json, element, &mut |value| {
                    elements.push(value);
                    if elements.len() > MAX_ELEMENTS { Err(Fault) } else { Ok(()) }
                })?;
                Value::Array(elements)
            }
            _ if json.starts_with('"') => {
                Value::Text(serde_json::from_str(json).map_err(|_| Fault)?)
            }
            _ => Value::Text(json.into()),
        })
    }

    pub fn truth(truth: Option<bool>) -> Value {
        truth.map_or(Value::Null, Value::Bool)
    }

    pub fn is_true(&self) -> bool {
        *self == Value::Bool(true)
    }

    pub fn is_null(&self) -> bool {
        *self == Value::Null
    }

    /// In bytes, and 0 for anything but text and jsonb.
    pub fn text_len(&self) -> usize {
        match self {
            Value::Text(text) | Value::Json(text) => text.len(),
            _ => 0,
        }
    }

    /// An array's, or just itself.
    pub fn elements(&self) -> &[Value] {
        match self {
            Value::Array(elements) => elements,
            other => std::slice::from_ref(other),
        }
    }

    /// Its text and its type in SQL, for the types that are worth an index in Postgres.
    pub fn sql(&self) -> Option<(String, Kind)> {
        Some(match self {
            Value::Bool(value) => (value.to_string(), Kind::Bool),
            Value::Int(value) => (value.to_string(), Kind::Int8),
            Value::Numeric(value) => (value.to_string(), Kind::Numeric),
            Value::Text(value) => (value.clone(), Kind::Text),
            Value::Uuid(value) => (value.to_string(), Kind::Uuid),
            _ => return None,
        })
    }
}

/// Of an array with any number of dimensions.
pub fn each_element(
    array: &str,
    kind: &Kind,
    visit: &mut dyn FnMut(Value) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if !array.starts_with('[') {
        return Err(Fault);
    }
    json::each_part(array, |_, element| match element {
        nested if nested.starts_with('[') => each_element(nested, kind, visit),
        "null" => visit(Value::Null),
        json => visit(Value::from_json(json, kind)?),
    })
}
