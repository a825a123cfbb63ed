//! Functions of one value: casts, and the steps that make values comparable.

use super::number::{Float, Numeric};
use super::text::Folding;
use super::{Fault, Value, json, time};
use crate::filter::kind::{Enum, Kind, Target};
use std::sync::Arc;

const MAX_NAME_BYTES: usize = 63;
const MAX_CHAR_LENGTH: i32 = 10 << 20;

/// On an array, a step works on each element.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Conversion {
    Cast(Kind, Target),
    Lower(Folding),
    /// A label's place in its enum.
    Rank(Arc<Enum>),
    CanonicalJson,
    /// The second half of `->>`.
    JsonText,
}

impl Conversion {
    pub fn apply(&self, value: &Value) -> Result<Value, Fault> {
        match (self, value) {
            (_, Value::Null) => Ok(Value::Null),
            (_, Value::Array(elements)) => elements
                .iter()
                .map(|element| self.apply(element))
                .collect::<Result<_, _>>()
                .map(Value::Array),
            (Conversion::Cast(from, to), _) => fit(convert(value, from, &to.kind)?, to),
            (Conversion::Lower(folding), Value::Text(text)) => Ok(Value::Text(folding.lower(text))),
            (Conversion::Rank(enumeration), Value::Text(label)) => {
                let rank = enumeration.labels.iter().position(|other| other == label);
                rank.map(|rank| Value::Int(rank as i64)).ok_or(Fault)
            }
            (Conversion::CanonicalJson, Value::Json(text)) => {
                Ok(Value::Json(json::canonical(text)))
            }
            (Conversion::JsonText, Value::Json(text)) => json::text(text),
            _ => Err(Fault),
        }
    }

    pub fn can_fault(&self) -> bool {
        let Conversion::Cast(from, to) = self else { return matches!(self, Conversion::Rank(_)) };
        let widens =
            from.is_number() && to.kind >= *from && !(*from == Kind::Numeric && to.kind.is_float());
        let is_safe = (widens && to.kind.is_number() && to.modifiers.is_empty())
            || (to.kind.is_text() && to.kind != Kind::Name)
            || from.is_moment()
            || from.is_time();
        !is_safe
    }
}

/// Whether [`Conversion::Cast`] can do this cast. Neither is an array.
pub fn casts_between(from: &Kind, Target { kind: to, modifiers }: &Target) -> bool {
    let has_sound_modifiers = match to {
        Kind::Varchar | Kind::Char => matches!(modifiers[..], [] | [1..=MAX_CHAR_LENGTH]),
        _ => modifiers.is_empty() || *to == Kind::Numeric,
    };
    let is_possible = match (from, to) {
        _ if !from.is_readable() || !to.is_readable() => false,
        _ if from == to => true,
        (_, Kind::Name) => from.is_text(),
        (Kind::Float4 | Kind::Float8 | Kind::Timetz | Kind::Interval, _) if to.is_text() => false,
        _ if to.is_text() => true,
        _ if from.is_text() => !matches!(to, Kind::Jsonb | Kind::Interval),
        (Kind::Bool, Kind::Int4) | (Kind::Int4 | Kind::Jsonb, Kind::Bool) => true,
        (Kind::Timestamp | Kind::Timestamptz, Kind::Time) | (Kind::Timestamptz, Kind::Timetz) => {
            true
        }
        (Kind::Jsonb, _) => to.is_number(),
        _ => from.common(to).is_some(),
    };
    has_sound_modifiers && is_possible
}

fn convert(value: &Value, from: &Kind, to: &Kind) -> Result<Value, Fault> {
    Ok(match value {
        _ if from == to => value.clone(),
        Value::Text(text) if to.is_text() && *from == Kind::Char => {
            Value::Text(text.trim_end_matches(' ').into())
        }
        Value::Text(_) if to.is_text() => value.clone(),
        Value::Text(text) => read(text, to)?,
        Value::Moment(moment) if to.is_text() => Value::Text(moment.text(from)),
        Value::Span(micros) if to.is_text() => Value::Text(time::clock_text(*micros)),
        Value::Json(json) if to.is_text() => Value::Text(json.clone()),
        _ if to.is_text() => Value::Text(value.sql().ok_or(Fault)?.0),

        Value::Json(json) if *to == Kind::Bool => Value::Bool(json.parse().map_err(|_| Fault)?),
        Value::Json(json) => convert(&Value::Numeric(Numeric::parse(json)?), &Kind::Numeric, to)?,
        Value::Bool(truth) => Value::Int((*truth).into()),
        Value::Int(number) => match to {
            Kind::Bool => Value::Bool(*number != 0),
            Kind::Numeric => Value::Numeric(Numeric::from_int(*number)),
            Kind::Float4 => Value::Float(Float((*number as f32).into())),
            Kind::Float8 => Value::Float(Float(*number as f64)),
            _ => value.clone(),
        },
        Value::Numeric(number) if to.is_float() => {
            Value::Float(Float::parse(&number.to_string(), to)?)
        }
        Value::Numeric(number) => Value::Int(number.to_int()?),
        Value::Float(number) => match to {
            Kind::Numeric => Value::Numeric(Numeric::from_float(*number, from)?),
            Kind::Float4 => Value::Float(number.narrowed()?),
            Kind::Float8 => value.clone(),
            _ => Value::Int(number.to_int()?),
        },
        Value::Moment(moment) => match to {
            Kind::Date => Value::Moment(moment.date()),
            Kind::Time => moment.time().map_or(Value::Null, Value::Span),
            Kind::Timetz => moment
                .time()
                .map_or(Value::Null, |time_of_day| Value::Span(time::with_zone(time_of_day, 0))),
            _ => value.clone(),
        },
        Value::Span(micros) if *to == Kind::Timetz => Value::Span(time::with_zone(*micros, 0)),
        Value::Span(zoned) => Value::Span(time::without_zone(*zoned)),
        _ => return Err(Fault),
    })
}

/// Text in the usual notations. Postgres reads more of them, and any other is a fault.
fn read(text: &str, kind: &Kind) -> Result<Value, Fault> {
    let trimmed = text.trim_ascii();
    match kind {
        Kind::Enum(enumeration) if enumeration.labels.iter().any(|label| label == text) => {
            Ok(Value::Text(text.into()))
        }
        Kind::Uuid if !text.starts_with("urn") => text.parse().map(Value::Uuid).map_err(|_| Fault),
        Kind::Enum(_) | Kind::Uuid => Err(Fault),
        Kind::Bool => match trimmed.to_ascii_lowercase().as_str() {
            "t" | "true" | "y" | "yes" | "on" | "1" => Ok(Value::Bool(true)),
            "f" | "false" | "n" | "no" | "off" | "0" => Ok(Value::Bool(false)),
            _ => Err(Fault),
        },
        _ if trimmed.contains('"') => Err(Fault),
        _ => Value::from_json(trimmed, kind),
    }
}

/// Applies the target's range, length or scale.
fn fit(value: Value, Target { kind, modifiers }: &Target) -> Result<Value, Fault> {
    match (value, kind, modifiers.first()) {
        (Value::Int(number), Kind::Int2, _) if i16::try_from(number).is_err() => Err(Fault),
        (Value::Int(number), Kind::Int4, _) if i32::try_from(number).is_err() => Err(Fault),
        (Value::Numeric(number), ..) => number.fit(modifiers).map(Value::Numeric),
        (Value::Text(text), Kind::Name, _) if text.len() > MAX_NAME_BYTES => Err(Fault),
        (Value::Text(text), _, Some(length)) => {
            let padding = std::iter::repeat(' ').take_while(|_| *kind == Kind::Char);
            Ok(Value::Text(text.chars().chain(padding).take(*length as usize).collect()))
        }
        (value, ..) => Ok(value),
    }
}
