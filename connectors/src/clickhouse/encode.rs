//! Values in ClickHouse's RowBinary format. ClickHouse wraps, cuts and zeroes text that does not fit, so
//! everything is judged here. No message quotes a value.

use super::model::Value;
use super::types::Type;
use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, RoundingMode};
use jiff::civil::{self, DateTime};
use jiff::fmt::temporal::Pieces;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;

/// More than Postgres has. It keeps `1e999999999` from being multiplied out.
const MAX_EXPONENT: i64 = 200_000;
const EPOCH: DateTime = civil::date(1970, 1, 1).at(0, 0, 0, 0);

#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum Misfit {
    #[error("is NULL")]
    Null,
    #[error("is out of range")]
    Range,
    #[error("has more digits after the point")]
    Fraction,
    #[error("is of another kind, or not valid for it")]
    Kind,
}

pub fn push_length(mut length: usize, out: &mut Vec<u8>) {
    while length >= 0x80 {
        out.push(length as u8 | 0x80);
        length >>= 7;
    }
    out.push(length as u8);
}

pub fn push_string(bytes: &[u8], out: &mut Vec<u8>) {
    push_length(bytes.len(), out);
    out.extend_from_slice(bytes);
}

/// `is_lossy` converts as dolosse does.
pub fn encode(
    target: &Type,
    value: &Value<'_>,
    is_lossy: bool,
    out: &mut Vec<u8>,
) -> Result<(), Misfit> {
    match (target, value) {
        (Type::Nullable(_), Value::Null) => out.push(1),
        (Type::Nullable(inner), _) => {
            out.push(0);
            encode(inner, value, is_lossy, out)?;
        }
        (_, Value::Null) if is_lossy => push_zero(target, out),
        (_, Value::Null) => return Err(Misfit::Null),
        (Type::Array(inner), Value::List(items)) => {
            push_length(items.len(), out);
            items.iter().try_for_each(|item| encode(inner, item, is_lossy, out))?;
        }
        (Type::String, _) => push_string(&value.bytes(), out),
        (Type::Json, Value::Json(json)) if json.trim_start().starts_with('{') => {
            push_string(json.as_bytes(), out)
        }
        (Type::Array(_) | Type::Json, _) | (_, Value::List(_)) => return Err(Misfit::Kind),
        (Type::FixedString(length), _) => {
            let bytes = value.bytes();
            let padding = length.checked_sub(bytes.len()).ok_or(Misfit::Range)?;
            out.extend(bytes.iter().copied().chain(std::iter::repeat_n(0, padding)));
        }
        (Type::Bool | Type::Integer { .. }, Value::Boolean(truth)) => {
            encode(target, &Value::Integer((*truth).into()), is_lossy, out)?
        }
        (Type::Bool, Value::Integer(number @ 0..=1)) => out.push(*number as u8),
        (Type::Bool, _) => return Err(Misfit::Range),
        (&Type::Integer { bytes: bytes @ ..=8, is_signed }, Value::Integer(number)) => {
            let lowest = if is_signed { -(1 << (8 * bytes - 1)) } else { 0 };
            if !(lowest..lowest + (1 << (8 * bytes))).contains(number) {
                return Err(Misfit::Range);
            }
            out.extend_from_slice(&number.to_le_bytes()[..bytes]);
        }
        (&Type::Integer { bytes, is_signed }, _) => {
            let number = decimal(value)?;
            let scale = if is_lossy { number.fractional_digit_count().max(0) } else { 0 };
            push_big(
                &scaled(&number, scale, false)?.into_bigint_and_scale().0,
                bytes,
                is_signed,
                out,
            )?;
        }
        (&Type::Decimal { precision, scale }, _) => {
            let number = scaled(&decimal(value)?, scale, is_lossy)?;
            if number.digits() > precision {
                return Err(Misfit::Range);
            }
            push_big(&number.into_bigint_and_scale().0, decimal_bytes(precision), true, out)?;
        }
        (Type::Float32, _) => out.extend(float::<f32>(value)?.to_le_bytes()),
        (Type::Float64, _) => out.extend(float::<f64>(value)?.to_le_bytes()),
        (Type::Time { bytes, step, range }, _) => {
            let nanoseconds = nanoseconds(&value.bytes())?;
            let steps = nanoseconds.div_euclid(*step);
            let kept = steps.clamp(*range.start(), *range.end());
            if !is_lossy && kept * step != nanoseconds {
                return Err(if kept == steps { Misfit::Fraction } else { Misfit::Range });
            }
            out.extend_from_slice(&kept.to_le_bytes()[..*bytes]);
        }
        (Type::Uuid, _) => {
            let uuid = match value {
                Value::Bytes(bytes) => uuid::Uuid::from_slice(bytes).map_err(|_| Misfit::Kind)?,
                _ => parsed(value)?,
            };
            out.extend(<[u64; 2]>::from(uuid.as_u64_pair()).map(u64::to_le_bytes).as_flattened());
        }
        (Type::Ipv4, _) => out.extend(parsed::<Ipv4Addr>(value)?.to_bits().to_le_bytes()),
        (Type::Ipv6, _) => out.extend(match parsed(value)? {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        }),
        (Type::Enum { bytes, numbers }, _) => out.extend_from_slice(
            &numbers.get(&*value.bytes()).ok_or(Misfit::Range)?.to_le_bytes()[..*bytes],
        ),
    }
    Ok(())
}

fn push_zero(target: &Type, out: &mut Vec<u8>) {
    let bytes = match target {
        Type::Json => return push_string(b"{}", out),
        Type::Enum { bytes, numbers } => {
            return out.extend(&numbers.values().min().unwrap_or(&0).to_le_bytes()[..*bytes]);
        }
        Type::Nullable(_) | Type::Array(_) | Type::Bool | Type::String => 1,
        Type::Integer { bytes, .. } | Type::Time { bytes, .. } | Type::FixedString(bytes) => *bytes,
        Type::Decimal { precision, .. } => decimal_bytes(*precision),
        Type::Float32 | Type::Ipv4 => 4,
        Type::Float64 => 8,
        Type::Uuid | Type::Ipv6 => 16,
    };
    out.resize(out.len() + bytes, 0);
}

fn decimal_bytes(precision: u64) -> usize {
    match precision {
        ..=9 => 4,
        10..=18 => 8,
        19..=38 => 16,
        _ => 32,
    }
}

fn parsed<T: FromStr>(value: &Value<'_>) -> Result<T, Misfit> {
    str::from_utf8(&value.bytes()).ok().and_then(|text| text.parse().ok()).ok_or(Misfit::Kind)
}

fn decimal(value: &Value<'_>) -> Result<BigDecimal, Misfit> {
    let number: BigDecimal = parsed(value)?;
    (number.fractional_digit_count().abs() < MAX_EXPONENT).then_some(number).ok_or(Misfit::Range)
}

fn scaled(number: &BigDecimal, scale: i64, may_cut: bool) -> Result<BigDecimal, Misfit> {
    let kept = number.with_scale_round(scale, RoundingMode::Down);
    (may_cut || kept == *number).then_some(kept).ok_or(Misfit::Fraction)
}

fn push_big(
    number: &BigInt,
    length: usize,
    is_signed: bool,
    out: &mut Vec<u8>,
) -> Result<(), Misfit> {
    let is_negative = number.sign() == Sign::Minus;
    let mut bytes = if is_signed { number.to_signed_bytes_le() } else { number.to_bytes_le().1 };
    if bytes.len() > length || (is_negative && !is_signed) {
        return Err(Misfit::Range);
    }
    bytes.resize(length, if is_negative { 0xff } else { 0 });
    out.extend(bytes);
    Ok(())
}

/// A fraction is rounded, as floats are. A whole number is not, and none becomes zero or infinite.
fn float<T: FromStr + Into<f64> + Copy>(value: &Value<'_>) -> Result<T, Misfit> {
    let number: T = parsed(value)?;
    let (wide, text) = (number.into(), value.bytes());
    let mut digits = text.iter().take_while(|byte| !matches!(byte, b'e' | b'E'));
    let is_lost = match value {
        Value::Integer(exact) => wide as i128 != *exact,
        _ => (wide == 0.0 || wide.is_infinite()) && digits.any(|byte| matches!(byte, b'1'..=b'9')),
    };
    if is_lost { Err(Misfit::Range) } else { Ok(number) }
}

/// Since 1970. A time without an offset is in UTC.
fn nanoseconds(text: &[u8]) -> Result<i128, Misfit> {
    let pieces = match Pieces::parse(text) {
        Ok(pieces) => pieces,
        Err(_) if text == b"infinity" => return Ok(i128::MAX / 2),
        Err(_) if text == b"-infinity" || text.ends_with(b" BC") => return Ok(i128::MIN / 2),
        Err(_) => return Err(Misfit::Kind),
    };
    let offset = pieces.to_numeric_offset().map_or(0, |offset| i128::from(offset.seconds()));
    let time = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    Ok(time.duration_since(EPOCH).as_nanos() - offset * 1_000_000_000)
}
