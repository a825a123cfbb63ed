//! MySQL's values, from the binlog and from a dump, which must come out the same. No I/O.

use super::charset::Charset;
use super::labels;
use super::statement::Labels;
use crate::document::Node;
use crate::values::{Decoder, Gap, Value};
use anyhow::{Result, bail};
use bigdecimal::BigDecimal;
use jiff::Timestamp;
use jiff::tz::Offset;
use mysql_common::binlog::decimal::Decimal;
use mysql_common::binlog::jsonb::{self, JsonContainer, JsonDom, JsonNumber, JsonScalar};
use mysql_common::binlog::misc::{
    datetime_from_packed, my_datetime_packed_from_binary, my_timestamp_from_binary,
};
use mysql_common::constants::ColumnType;
use mysql_common::io::ParseBuf;
use std::borrow::Cow;

pub fn decoder(decode: impl for<'a> Fn(&'a [u8]) -> Result<Value<'a>> + 'static) -> Decoder {
    Box::new(decode)
}

/// The binlog leaves out the zeros that fill a `BINARY` column up to its `width`.
pub fn text(charset: Charset, width: usize) -> Decoder {
    decoder(move |bytes| {
        Ok(match charset.name.as_str() {
            "binary" if bytes.len() < width => {
                Value::Bytes([bytes, &vec![0; width - bytes.len()]].concat().into())
            }
            "binary" => Value::Bytes(bytes.into()),
            // MySQL lets in some bytes that are not valid, and ClickHouse holds them as well.
            "utf8mb4" | "utf8mb3" | "ascii" => str::from_utf8(bytes)
                .map_or(Value::Bytes(bytes.into()), |text| Value::Text(text.into())),
            _ => Value::Text(charset.decode(bytes)?),
        })
    })
}

pub fn big_endian(bytes: &[u8]) -> i128 {
    bytes.iter().fold(0, |number, byte| number << 8 | i128::from(*byte))
}

fn little_endian(bytes: &[u8], is_signed: bool) -> i128 {
    let sign = if is_signed && bytes.last().is_some_and(|byte| *byte >= 0x80) { -1 } else { 0 };
    bytes.iter().rfold(sign, |number, byte| number << 8 | i128::from(*byte))
}

pub fn float(number: impl std::fmt::Debug) -> Value<'static> {
    Value::Number(format!("{number:?}").into())
}

/// The zero date stands for no date.
pub fn time(text: Cow<'_, str>) -> Value<'_> {
    if text.bytes().all(|byte| !matches!(byte, b'1'..=b'9')) {
        Value::Null
    } else {
        Value::Time(text)
    }
}

fn fraction(microseconds: u32, digits: u8) -> String {
    let mut text = if digits == 0 { String::new() } else { format!(".{microseconds:06}") };
    text.truncate(usize::from(digits) + 1);
    text
}

/// With its numbers written in one way, where that loses no digit.
pub fn json(mut node: Node) -> Value<'static> {
    node.visit(&|node| {
        if let Node::Literal(text) = node
            && text.contains(['.', 'e', 'E'])
            && let Some(number) = text.parse().ok().and_then(serde_json::Number::from_f64)
            && text.parse::<BigDecimal>().ok() == number.to_string().parse().ok()
        {
            *text = number.to_string();
        }
    });
    Value::Json(node.to_string().into())
}

fn node(dom: JsonDom) -> Node {
    match dom {
        JsonDom::Container(JsonContainer::Array(items)) => {
            Node::Array(items.into_iter().map(node).collect())
        }
        JsonDom::Container(JsonContainer::Object(fields)) => {
            Node::Object(fields.into_iter().map(|(key, value)| (key, node(value))).collect())
        }
        JsonDom::Scalar(JsonScalar::Number(JsonNumber::Decimal(number))) => {
            Node::Literal(number.to_string())
        }
        JsonDom::Scalar(scalar) => match scalar.into() {
            serde_json::Value::String(text) => Node::Text(text),
            other => Node::Literal(other.to_string()),
        },
    }
}

/// What the binlog, or else the names that go with it, say of a column.
pub struct Description<'a> {
    pub column_type: ColumnType,
    pub metadata: &'a [u8],
    pub is_signed: bool,
    pub charset: Charset,
    pub width: usize,
    pub labels: Option<Labels>,
}

pub fn of_binlog(
    Description { column_type, metadata, is_signed, charset, width, labels }: Description<'_>,
) -> Decoder {
    use ColumnType::*;
    let [digits, scale] = [0, 1].map(|place| metadata.get(place).copied().unwrap_or_default());
    match column_type {
        MYSQL_TYPE_TINY | MYSQL_TYPE_SHORT | MYSQL_TYPE_INT24 | MYSQL_TYPE_LONG
        | MYSQL_TYPE_LONGLONG => {
            decoder(move |bytes| Ok(Value::Integer(little_endian(bytes, is_signed))))
        }
        MYSQL_TYPE_BIT => decoder(|bytes| Ok(Value::Integer(big_endian(bytes)))),
        MYSQL_TYPE_YEAR => decoder(|bytes| {
            Ok(Value::Integer(if bytes == [0] { 0 } else { 1900 + big_endian(bytes) }))
        }),
        MYSQL_TYPE_FLOAT => decoder(|bytes| Ok(float(f32::from_le_bytes(bytes.try_into()?)))),
        MYSQL_TYPE_DOUBLE => decoder(|bytes| Ok(float(f64::from_le_bytes(bytes.try_into()?)))),
        MYSQL_TYPE_NEWDECIMAL => decoder(move |bytes| {
            Ok(Value::Number(
                Decimal::read_bin(bytes, digits.into(), scale.into(), false)?.to_string().into(),
            ))
        }),
        MYSQL_TYPE_NEWDATE => decoder(|bytes| {
            let packed = little_endian(bytes, false) as u32;
            Ok(time(
                format!("{:04}-{:02}-{:02}", packed >> 9, packed >> 5 & 15, packed & 31).into(),
            ))
        }),
        MYSQL_TYPE_DATETIME2 => decoder(move |bytes| {
            let packed = my_datetime_packed_from_binary(bytes, digits.into())?;
            let mysql_common::Value::Date(year, month, day, hour, minute, second, micros) =
                datetime_from_packed(packed)
            else {
                bail!("it is not a time");
            };
            Ok(time(
                format!(
                    "{year:04}-{month:02}-{day:02} {hour:02}:{minute:02}:{second:02}{}",
                    fraction(micros, digits)
                )
                .into(),
            ))
        }),
        MYSQL_TYPE_TIMESTAMP2 => decoder(move |bytes| {
            let (seconds, micros) = my_timestamp_from_binary(bytes, digits)?;
            let whole =
                Offset::UTC.to_datetime(Timestamp::from_second(seconds.cast_unsigned().into())?);
            let text = format!(
                "{} {}{}",
                whole.date(),
                whole.time(),
                fraction(micros.cast_unsigned(), digits)
            );
            Ok(if seconds == 0 { Value::Null } else { Value::Time(text.into()) })
        }),
        MYSQL_TYPE_TIME2 => decoder(move |bytes| {
            let (signed, bits) =
                (big_endian(bytes) - (1 << (8 * bytes.len() - 1)), 8 * (bytes.len() as u32 - 3));
            let (whole, micros) =
                (signed.abs() >> bits, signed.abs() % (1 << bits) * 100_i128.pow(3 - bits / 8));
            let (sign, fraction) =
                (if signed < 0 { "-" } else { "" }, fraction(micros as u32, digits));
            Ok(Value::Text(
                format!(
                    "{sign}{:02}:{:02}:{:02}{fraction}",
                    whole >> 12,
                    whole >> 6 & 63,
                    whole & 63
                )
                .into(),
            ))
        }),
        MYSQL_TYPE_JSON => decoder(|bytes| match bytes {
            [] => Ok(Value::Json("null".into())),
            _ => Ok(json(node(ParseBuf(bytes).parse::<jsonb::Value<'_>>(())?.parse()?))),
        }),
        MYSQL_TYPE_ENUM | MYSQL_TYPE_SET => decoder(move |bytes| {
            let label = |place: usize| {
                match labels.as_ref().and_then(|labels| labels.get(place)) {
                    Some(Some(label)) => Ok(label.as_str()),
                    Some(None) => Err(Gap("it has a label that MySQL's catalog shows with a ?, as it does an emoji, and no row has it any longer; SET PERSIST binlog_row_metadata = FULL to have labels logged".into())),
                    None => Err(Gap("its labels were changed since, and binlog_row_metadata was not FULL".into())),
                }
            };
            let places =
                labels::places(column_type == MYSQL_TYPE_SET, little_endian(bytes, false) as u64);
            Ok(Value::Text(
                places.into_iter().map(label).collect::<Result<Vec<_>, _>>()?.join(",").into(),
            ))
        }),
        MYSQL_TYPE_GEOMETRY | MYSQL_TYPE_VECTOR => text(Charset::named("binary"), 0),
        _ => text(charset, width),
    }
}
