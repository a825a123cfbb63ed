//! `numeric` and floats. In both, NaN equals itself and is greater than all else.

use super::Fault;
use crate::filter::kind::Kind;
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

/// Postgres prints no exponent, so only text that is being cast can have one.
const MAX_EXPONENT: u32 = 1000;
/// Of `numeric`, before and after the point.
const MAX_DIGITS: usize = 131_072 + 16_383;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Numeric {
    NegativeInfinity,
    Finite(Box<BigDecimal>),
    Infinity,
    NotANumber,
}

/// A `real` is held widened, as Postgres compares it.
#[derive(Debug, Clone, Copy)]
pub struct Float(pub f64);

impl Numeric {
    pub fn parse(text: &str) -> Result<Numeric, Fault> {
        let approximate: f64 = text.parse().map_err(|_| Fault)?;
        if !text.bytes().any(|byte| byte.is_ascii_digit()) {
            return Numeric::from_float(Float(approximate), &Kind::Float8);
        }
        let exponent = text.split_once(['e', 'E']).map_or(Ok(0), |(_, power)| power.parse::<i32>());
        if text.len() > MAX_DIGITS + 2
            || !exponent.is_ok_and(|exponent| exponent.unsigned_abs() <= MAX_EXPONENT)
        {
            return Err(Fault);
        }
        Ok(Numeric::finite(text.parse().map_err(|_| Fault)?))
    }

    pub fn heap_bytes(&self) -> usize {
        let Numeric::Finite(value) = self else { return 0 };
        size_of::<BigDecimal>() + value.as_bigint_and_scale().0.bits() as usize / 8
    }

    pub fn from_int(value: i64) -> Numeric {
        Numeric::finite(value.into())
    }

    /// Keeps only the digits that the float's type can vouch for.
    pub fn from_float(Float(value): Float, kind: &Kind) -> Result<Numeric, Fault> {
        let decimals = if *kind == Kind::Float4 { 5 } else { 14 };
        Ok(match value {
            f64::INFINITY => Numeric::Infinity,
            f64::NEG_INFINITY => Numeric::NegativeInfinity,
            _ if value.is_nan() => Numeric::NotANumber,
            _ => {
                let rounded: BigDecimal =
                    format!("{value:.decimals$e}").parse().map_err(|_| Fault)?;
                Numeric::finite(rounded.normalized())
            }
        })
    }

    pub fn to_int(&self) -> Result<i64, Fault> {
        let Numeric::Finite(value) = self else { return Err(Fault) };
        value.with_scale_round(0, RoundingMode::HalfUp).to_i64().ok_or(Fault)
    }

    /// To `numeric(precision, scale)`.
    pub fn fit(self, modifiers: &[i32]) -> Result<Numeric, Fault> {
        let (precision, scale) = match modifiers {
            [] => return Ok(self),
            [precision] => (*precision, 0),
            [precision, scale, ..] => (*precision, *scale),
        };
        let is_legal = (1..=1000).contains(&precision) && (-1000..=1000).contains(&scale);
        match self {
            Numeric::NotANumber => Ok(self),
            Numeric::Finite(value) if is_legal => {
                let rounded = value.with_scale_round(scale.into(), RoundingMode::HalfUp);
                let limit = BigDecimal::new(1.into(), (scale - precision).into());
                (rounded.abs() < limit).then(|| Numeric::finite(rounded)).ok_or(Fault)
            }
            _ => Err(Fault),
        }
    }

    /// The scale is kept, since it shows in the number's text.
    fn finite(value: BigDecimal) -> Numeric {
        let scale = value.fractional_digit_count();
        Numeric::Finite(Box::new(if scale < 0 { value.with_scale(0) } else { value }))
    }
}

impl fmt::Display for Numeric {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Numeric::NegativeInfinity => out.write_str("-Infinity"),
            Numeric::Finite(value) => value.write_plain_string(out),
            Numeric::Infinity => out.write_str("Infinity"),
            Numeric::NotANumber => out.write_str("NaN"),
        }
    }
}

impl Float {
    /// As in Postgres, a number that is too large or too small for the type is an error.
    pub fn parse(text: &str, kind: &Kind) -> Result<Float, Fault> {
        let value = match kind {
            Kind::Float4 => text.parse::<f32>().map(f64::from),
            _ => text.parse(),
        };
        let value = value.map_err(|_| Fault)?;
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        let is_lost = (value == 0.0 || value.is_infinite())
            && mantissa.bytes().any(|byte| matches!(byte, b'1'..=b'9'));
        if is_lost { Err(Fault) } else { Ok(Float(value)) }
    }

    pub fn narrowed(self) -> Result<Float, Fault> {
        let narrow = f64::from(self.0 as f32);
        let is_lost = (narrow == 0.0 || narrow.is_infinite()) && narrow != self.0;
        if is_lost { Err(Fault) } else { Ok(Float(narrow)) }
    }

    pub fn to_int(self) -> Result<i64, Fault> {
        self.0.round_ties_even().to_i64().ok_or(Fault)
    }

    /// With one zero and one NaN.
    fn canonical(self) -> f64 {
        if self.0.is_nan() { f64::NAN.abs() } else { self.0 + 0.0 }
    }
}

impl Ord for Float {
    fn cmp(&self, other: &Float) -> Ordering {
        self.canonical().total_cmp(&other.canonical())
    }
}

impl PartialOrd for Float {
    fn partial_cmp(&self, other: &Float) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Float {
    fn eq(&self, other: &Float) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Float {}

impl Hash for Float {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.canonical().to_bits().hash(state);
    }
}
