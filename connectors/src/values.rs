//! Values and rows, in the one form that MySQL's and pgwake's both take.

use anyhow::Result;
use std::borrow::Cow;
use std::rc::Rc;

/// The name under which a MySQL master serves the type, as a domain over `numeric`.
pub const UNSIGNED_BIGINT: &str = "bigint unsigned";

#[derive(Clone, PartialEq)]
pub enum Kind {
    Boolean,
    Integer {
        bits: u8,
        is_signed: bool,
    },
    Float {
        bits: u8,
    },
    /// With its precision and scale, if it has limits that ClickHouse can have too.
    Decimal(Option<(u8, u8)>),
    Date,
    Timestamp,
    Uuid,
    Text,
    Bytes,
    Json,
    List(Box<Kind>),
}

pub enum Value<'a> {
    Null,
    Boolean(bool),
    Integer(i128),
    Number(Cow<'a, str>),
    /// A date, perhaps with a time and an offset.
    Time(Cow<'a, str>),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    Json(Cow<'a, str>),
    List(Vec<Value<'a>>),
}

/// A value as its source writes it. Equal bytes are equal values, and `None` is NULL.
pub type Cell<'a> = Option<&'a [u8]>;
pub type Decoder = Box<dyn for<'a> Fn(&'a [u8]) -> Result<Value<'a>>>;

/// The cells that some rows of a table have.
pub struct Shape {
    pub table: String,
    pub columns: Vec<(String, Decoder)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Insert,
    Update,
    Delete,
    Truncate,
}

/// The source cannot tell some changes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Gap(pub String);

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Action::Insert => "insert",
            Action::Update => "update",
            Action::Delete => "delete",
            Action::Truncate => "truncate",
        }
    }
}

impl Shape {
    pub fn without_cells(table: &str) -> Rc<Shape> {
        Rc::new(Shape { table: table.into(), columns: Vec::new() })
    }
}

impl Kind {
    pub fn decimal(precision: i64, scale: i64) -> Kind {
        let fits = precision <= 76 && (0..=precision).contains(&scale);
        Kind::Decimal(fits.then_some((precision as u8, scale as u8)))
    }

    pub fn element(&self) -> &Kind {
        if let Kind::List(element) = self { element } else { self }
    }
}

impl Value<'_> {
    /// What a `String` column gets, and what is hashed.
    pub fn bytes(&self) -> Cow<'_, [u8]> {
        match self {
            Value::Number(text) | Value::Time(text) | Value::Text(text) | Value::Json(text) => {
                text.as_bytes().into()
            }
            Value::Bytes(bytes) => bytes[..].into(),
            other => other.to_json().into_bytes().into(),
        }
    }

    fn to_json(&self) -> String {
        let quoted = |text: &str| serde_json::Value::from(text).to_string();
        match self {
            Value::Null => "null".into(),
            Value::Boolean(truth) => truth.to_string(),
            Value::Integer(number) => number.to_string(),
            Value::Number(text) if !text.ends_with(|last: char| last.is_ascii_digit()) => {
                quoted(text)
            }
            Value::Number(json) | Value::Json(json) => json.to_string(),
            Value::Time(text) | Value::Text(text) => quoted(text),
            Value::Bytes(bytes) => quoted(&format!("\\x{}", hex::encode(bytes))),
            Value::List(all) => {
                format!("[{}]", Vec::from_iter(all.iter().map(Value::to_json)).join(","))
            }
        }
    }
}
