//! A MySQL column as the protocol has it: under the name of the Postgres type that holds all its
//! values, and with that type's JSON. No I/O.

use crate::mysql::catalog;
use crate::values::{Cell, Decoder, Kind, UNSIGNED_BIGINT, Value};
use anyhow::{Context, Result, bail, ensure};
use pgwake_protocol::{ColumnDefault, ColumnInfo};
use serde::Serialize;
use serde_json::value::RawValue;
use std::io::Write;

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Form {
    /// Signed.
    Integer {
        bits: u8,
    },
    Decimal {
        precision: u8,
        scale: u8,
    },
    Float,
    Double,
    Date,
    Timestamp {
        digits: u8,
        has_zone: bool,
    },
    Text,
    Bytes,
    Json,
}

pub struct Column {
    pub name: String,
    pub form: Form,
    pub source: catalog::Column,
}

/// The number in a type such as `datetime(3)`.
pub fn length_of(definition: &str) -> Option<u8> {
    definition.split(['(', ')']).nth(1)?.parse().ok()
}

impl Column {
    /// `has_huge_counter` says that the table's `AUTO_INCREMENT` has passed the signed numbers.
    pub fn new(source: catalog::Column, has_huge_counter: bool) -> Column {
        let length = length_of(&source.definition).unwrap_or_default();
        let form = match source.kind {
            Kind::Integer { bits, is_signed } => {
                let bits = match source.data_type.as_str() {
                    "bit" => length,
                    "mediumint" => 24,
                    _ => bits,
                };
                // Replicas number new rows only in an integer key.
                let is_counted = source.extra.contains("auto_increment") && !has_huge_counter;
                match bits + u8::from(!is_signed) {
                    ..=16 => Form::Integer { bits: 16 },
                    17..=32 => Form::Integer { bits: 32 },
                    65 if !is_counted => Form::Decimal { precision: 20, scale: 0 },
                    _ => Form::Integer { bits: 64 },
                }
            }
            Kind::Decimal(Some((precision, scale))) => Form::Decimal { precision, scale },
            Kind::Float { bits: 32 } => Form::Float,
            Kind::Float { .. } => Form::Double,
            Kind::Date => Form::Date,
            Kind::Timestamp => {
                Form::Timestamp { digits: length, has_zone: source.data_type == "timestamp" }
            }
            Kind::Json => Form::Json,
            Kind::Bytes => Form::Bytes,
            _ => Form::Text,
        };
        Column { name: source.named.name.clone(), form, source }
    }

    fn is_wide_integer(&self) -> bool {
        matches!((self.form, &self.source.kind), (Form::Decimal { .. }, Kind::Integer { .. }))
    }

    pub fn is_generated(&self) -> bool {
        self.source.extra.contains(" GENERATED")
    }

    pub fn is_counted(&self) -> bool {
        self.source.extra.contains("auto_increment")
    }

    pub fn has_a_constant_default(&self) -> bool {
        self.source.default.is_some() && !self.source.extra.contains("DEFAULT_GENERATED")
    }

    pub fn describe(&self) -> ColumnInfo {
        let type_name = match self.form {
            Form::Integer { bits: 16 } => "smallint",
            Form::Integer { bits: 32 } => "integer",
            Form::Integer { .. } => "bigint",
            Form::Decimal { precision, scale } => &format!("numeric({precision},{scale})"),
            Form::Float => "real",
            Form::Double => "double precision",
            Form::Date => "date",
            Form::Timestamp { has_zone: true, .. } => "timestamp with time zone",
            Form::Timestamp { .. } => "timestamp without time zone",
            Form::Text => "text",
            Form::Bytes => "bytea",
            Form::Json => "jsonb",
        };
        // As a domain, so that a replica can keep it as a whole number.
        let domain = self.is_wide_integer().then_some(UNSIGNED_BIGINT);
        ColumnInfo {
            name: self.name.clone(),
            type_name: domain.unwrap_or(type_name).into(),
            base_type: domain.map(|_| type_name.into()),
            nullable: self.source.nullable,
            generated: self.is_generated(),
            default: self.default(),
        }
    }

    fn default(&self) -> Option<ColumnDefault> {
        if self.is_counted() || self.is_generated() {
            return Some(ColumnDefault::Other);
        }
        let text = String::from_utf8_lossy(self.source.default.as_ref()?);
        let constant = match self.form {
            _ if !self.has_a_constant_default() => None,
            Form::Integer { .. } => text.parse().ok().map(Value::Integer),
            Form::Decimal { .. } if self.source.data_type != "bit" => {
                Some(Value::Number(text.clone()))
            }
            Form::Date | Form::Timestamp { .. } => Some(Value::Time(text.clone())),
            // The catalog shows some characters so.
            Form::Text if !text.contains('?') => Some(Value::Text(text.clone())),
            // It shows floats with fewer digits, and bytes cut short.
            _ => None,
        };
        let mut json = Vec::new();
        if let Some(value) = constant
            && self.print_value(value, &mut json).is_ok()
            && let Ok(json) = serde_json::from_slice::<Box<RawValue>>(&json)
        {
            return Some(ColumnDefault::Constant(json));
        }
        Some(match self.form {
            Form::Timestamp { .. } if text.starts_with("CURRENT_TIMESTAMP") => ColumnDefault::Now,
            Form::Text if text == "uuid()" => ColumnDefault::Uuid,
            _ => ColumnDefault::Other,
        })
    }

    pub fn print(&self, cell: Cell<'_>, decode: &Decoder, out: &mut Vec<u8>) -> Result<()> {
        let Some(bytes) = cell else { return Ok(out.write_all(b"null")?) };
        let printed = decode(bytes).and_then(|value| self.print_value(value, out));
        printed.with_context(|| format!("cannot read a value of column \"{}\"", self.name))
    }

    fn print_value(&self, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        match (self.form, value) {
            (Form::Integer { bits: ..64 }, Value::Integer(number)) => write!(out, "{number}")?,
            (form, Value::Integer(number)) => {
                let fits = i64::try_from(number).is_ok() || matches!(form, Form::Decimal { .. });
                ensure!(fits, "it is over {}", i64::MAX);
                write!(out, "\"{number}\"")?
            }
            (Form::Decimal { .. }, Value::Number(digits)) => write!(out, "\"{digits}\"")?,
            (_, Value::Number(json) | Value::Json(json)) => out.extend(json.as_bytes()),
            // A cell that is not NULL has this only as a zero date.
            (Form::Date, Value::Null) => out.extend(b"\"0000-00-00\""),
            (_, Value::Null) => self.print_value(Value::Time("0000-00-00 00:00:00".into()), out)?,
            (form, Value::Time(text)) => {
                let Some((date, time)) = text.split_once(' ') else {
                    return Ok(write!(out, "\"{text}\"")?);
                };
                let zone = if matches!(form, Form::Timestamp { has_zone: true, .. }) {
                    "+00:00"
                } else {
                    ""
                };
                write!(out, "\"{date}T{}{zone}\"", without_trailing_zeros(time))?
            }
            (_, Value::Text(text)) => serde_json::to_writer(out, &text)?,
            (Form::Bytes, Value::Bytes(bytes)) => write!(out, "\"\\\\x{}\"", hex::encode(bytes))?,
            _ => bail!("it is not valid {}", self.source.charset.as_deref().unwrap_or("there")),
        }
        Ok(())
    }
}

pub fn without_trailing_zeros(time: &str) -> &str {
    if time.contains('.') { time.trim_end_matches('0').trim_end_matches('.') } else { time }
}
