//! ClickHouse's types, from their names.

use regex::Regex;
use std::collections::HashMap;
use std::ops::RangeInclusive;

/// 1900 to 2299, in days since 1970.
pub const USUAL_DAYS: RangeInclusive<i64> = -25_567..=120_529;
/// The years 1 to 9999, which recent versions have.
pub const ALL_DAYS: RangeInclusive<i64> = -719_162..=2_932_896;
pub const DAY_NANOSECONDS: i128 = 86_400_000_000_000;

#[derive(Clone, PartialEq)]
pub enum Type {
    Nullable(Box<Type>),
    Array(Box<Type>),
    Bool,
    Integer {
        bytes: usize,
        is_signed: bool,
    },
    Decimal {
        precision: u64,
        scale: i64,
    },
    Float32,
    Float64,
    /// Counts steps of so many nanoseconds since 1970.
    Time {
        bytes: usize,
        step: i128,
        range: RangeInclusive<i128>,
    },
    String,
    FixedString(usize),
    Json,
    Uuid,
    Ipv4,
    Ipv6,
    Enum {
        bytes: usize,
        numbers: HashMap<Vec<u8>, i16>,
    },
}

impl Type {
    /// `days` are those that this server's `Date32` and `DateTime64` have.
    pub fn parse(name: &str, days: &RangeInclusive<i64>) -> Option<Type> {
        let (head, rest) = name.split_once('(').unwrap_or((name, ")"));
        let inner = rest.strip_suffix(')')?;
        let number = |place: usize| inner.split(',').nth(place)?.trim().parse::<u8>().ok();
        let stepping = |bytes, step: i128| {
            let [first, end] =
                [*days.start(), days.end() + 1].map(|day| i128::from(day) * DAY_NANOSECONDS / step);
            Type::Time {
                bytes,
                step,
                range: first.max(i64::MIN.into())..=(end - 1).min(i64::MAX.into()),
            }
        };
        Some(match head {
            "LowCardinality" => Type::parse(inner, days)?,
            "Nullable" => Type::Nullable(Box::new(Type::parse(inner, days)?)),
            "Array" => Type::Array(Box::new(Type::parse(inner, days)?)),
            "Bool" => Type::Bool,
            "Decimal" => Type::Decimal { precision: number(0)?.into(), scale: number(1)?.into() },
            "Float32" => Type::Float32,
            "Float64" => Type::Float64,
            "Date" => Type::Time { bytes: 2, step: DAY_NANOSECONDS, range: 0..=u16::MAX.into() },
            "DateTime" => Type::Time { bytes: 4, step: 1_000_000_000, range: 0..=u32::MAX.into() },
            "Date32" => stepping(4, DAY_NANOSECONDS),
            "DateTime64" => stepping(8, 10_i128.pow(9_u8.checked_sub(number(0)?)?.into())),
            "String" => Type::String,
            "FixedString" => Type::FixedString(inner.parse().ok()?),
            "JSON" => Type::Json,
            "UUID" => Type::Uuid,
            "IPv4" => Type::Ipv4,
            "IPv6" => Type::Ipv6,
            "Enum8" => Type::Enum { bytes: 1, numbers: enum_numbers(inner)? },
            "Enum16" => Type::Enum { bytes: 2, numbers: enum_numbers(inner)? },
            _ => {
                let bits: usize = head.trim_start_matches('U').strip_prefix("Int")?.parse().ok()?;
                Type::Integer { bytes: bits / 8, is_signed: !head.starts_with('U') }
            }
        })
    }

    /// Without `Nullable` and `Array`.
    pub fn innermost(&self) -> &Type {
        if let Type::Nullable(inner) | Type::Array(inner) = self { inner.innermost() } else { self }
    }

    pub fn is_uint64(&self) -> bool {
        *self.innermost() == Type::Integer { bytes: 8, is_signed: false }
    }
}

fn enum_numbers(list: &str) -> Option<HashMap<Vec<u8>, i16>> {
    let (item, escape) =
        (Regex::new(r"'((?:[^'\\]|\\.)*)' = (-?\d+)").ok()?, Regex::new(r"\\(['\\])").ok()?);
    let pair = |found: regex::Captures<'_>| {
        Some((escape.replace_all(&found[1], "$1").as_bytes().to_vec(), found[2].parse().ok()?))
    };
    item.captures_iter(list).map(pair).collect()
}
