//! How a query reads a column, so that it gives the values that the binlog does. No I/O.

use super::catalog::Column;
use super::charset::{Charset, Charsets};
use super::connection::quoted;
use super::values::{self, decoder};
use crate::document::Node;
use crate::values::{Decoder, Kind, Value};
use anyhow::{Context, Result};

/// What to select, and how to read its text.
pub fn reading(
    Column { named, kind, data_type, charset, .. }: &Column,
    charsets: &Charsets,
) -> (String, Decoder) {
    fn parsed<T: std::str::FromStr>(bytes: &[u8]) -> Result<T> {
        str::from_utf8(bytes).ok().and_then(|text| text.parse().ok()).context("it is not a number")
    }
    let name = quoted(&named.name);
    match kind {
        Kind::Integer { .. } if data_type == "bit" => {
            (name, decoder(|bytes| Ok(Value::Integer(values::big_endian(bytes)))))
        }
        Kind::Integer { .. } => (name, decoder(|bytes| Ok(Value::Integer(parsed(bytes)?)))),
        // Or else it has only six digits.
        Kind::Float { bits: 32 } => (
            format!("CAST({name} AS DOUBLE)"),
            decoder(|bytes| Ok(values::float(parsed::<f64>(bytes)? as f32))),
        ),
        Kind::Float { .. } => (
            format!("CAST({name} AS DOUBLE)"),
            decoder(|bytes| Ok(values::float(parsed::<f64>(bytes)?))),
        ),
        // Without the zeros of ZEROFILL.
        Kind::Decimal(_) => (
            format!("{name} + 0"),
            decoder(|bytes| Ok(Value::Number(str::from_utf8(bytes)?.into()))),
        ),
        Kind::Date | Kind::Timestamp => {
            (name, decoder(|bytes| Ok(values::time(str::from_utf8(bytes)?.into()))))
        }
        Kind::Json => (
            name,
            decoder(|bytes| {
                Ok(values::json(Node::from_json(str::from_utf8(bytes)?).context("it is not JSON")?))
            }),
        ),
        Kind::Text if let Some(charset) = charset.as_ref().filter(|_| named.labels.is_none()) => {
            (format!("CAST({name} AS BINARY)"), values::text(charsets.named(charset), 0))
        }
        Kind::Text => (name, values::text(Charset::named("utf8mb4"), 0)),
        _ => (name, values::text(Charset::named("binary"), 0)),
    }
}
