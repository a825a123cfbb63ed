//! A client's value as its column would store it, so that it can be compared and put into SQL. No I/O.

use super::column::{Column, Form, length_of, without_trailing_zeros};
use anyhow::{Context, Result, ensure};
use bigdecimal::{BigDecimal, RoundingMode};
use jiff::SignedDuration;
use jiff::civil::DateTimeRound;
use jiff::fmt::temporal::Pieces;
use pgwake_serving::canonical::canonical;
use regex::{Captures, Regex};
use std::fmt;
use std::sync::LazyLock;

/// A double has fewer, on either side of its point.
const MAX_DIGITS: usize = 400;

#[derive(PartialEq)]
pub enum Literal {
    Null,
    Number(BigDecimal),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    Json(String),
}

/// As SQL. Text is in hex, so no mode or character set can make it anything else.
impl fmt::Display for Literal {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Literal::Null => out.write_str("NULL"),
            Literal::Number(number) => number.write_plain_string(out),
            Literal::Float(number) => write!(out, "{number:e}"),
            Literal::Text(text) | Literal::Json(text) => {
                write!(out, "_utf8mb4 x'{}'", hex::encode(text))
            }
            Literal::Bytes(bytes) => write!(out, "x'{}'", hex::encode(bytes)),
        }
    }
}

impl Column {
    /// MySQL judges whether it is within the type's range.
    pub fn parse(&self, json: &str) -> Result<Literal> {
        let text = || match json.starts_with('"') {
            true => serde_json::from_str(json).context("it is not valid Unicode"),
            false => Ok(json.to_owned()),
        };
        Ok(match self.form {
            // The protocol has one null for SQL's and JSON's.
            Form::Json if json != "null" || !self.source.nullable => Literal::Json(json.into()),
            _ if json == "null" => Literal::Null,
            Form::Decimal { scale, .. } if self.source.data_type == "decimal" => Literal::Number(
                number(&text()?)?.with_scale_round(scale.into(), RoundingMode::HalfUp),
            ),
            Form::Integer { .. } | Form::Decimal { .. } => {
                let number = number(&text()?)?;
                ensure!(number.is_integer(), "it is not a whole number");
                Literal::Number(number.with_scale(0))
            }
            Form::Float => float(text()?.trim().parse::<f32>().ok().map(f64::from))?,
            Form::Double => float(text()?.trim().parse().ok())?,
            Form::Date | Form::Timestamp { .. } => {
                let time = time(text()?.trim(), self.form);
                Literal::Text(time.context("it is not like 2024-01-31 or 2024-01-31T12:00:00")?)
            }
            Form::Bytes => {
                let bytes = text()?.strip_prefix("\\x").and_then(|digits| hex::decode(digits).ok());
                let mut bytes =
                    bytes.context("bytes are written as \\x and pairs of hex digits")?;
                let width = length_of(&self.source.definition)
                    .filter(|_| self.source.data_type == "binary");
                bytes.resize(bytes.len().max(width.unwrap_or_default().into()), 0);
                Literal::Bytes(bytes)
            }
            Form::Text | Form::Json => Literal::Text(self.stored_text(text()?)?),
        })
    }

    fn stored_text(&self, text: String) -> Result<String> {
        if let Some(labels) = &self.source.named.labels {
            let is_number = text.trim().parse::<u64>().is_ok();
            // MySQL would take it for a place among the labels.
            ensure!(!is_number || labels.contains(&Some(text.clone())), "it is none of the labels");
        }
        Ok(match self.source.data_type.as_str() {
            "char" => text.trim_end_matches(' ').into(),
            "time" => {
                // MySQL would take much else for zero.
                static TIME: LazyLock<Regex> = LazyLock::new(|| {
                    Regex::new(r"^-?[0-9]{1,3}(:[0-9]{1,2}){1,2}(\.[0-9]+)?$").expect("it is valid")
                });
                ensure!(TIME.is_match(&text), "it is not like 12:00:00");
                without_trailing_zeros(&text).into()
            }
            "set" => {
                let mut labels = Vec::from_iter(text.split(','));
                let all = self.source.named.labels.as_deref().unwrap_or_default();
                labels.sort_by_cached_key(|label| {
                    all.iter().position(|own| own.as_deref() == Some(label))
                });
                labels.join(",")
            }
            _ => text,
        })
    }

    /// Not under its collation, by which a change of letter case would go unnoticed.
    pub fn is_same(&self, one: &str, other: &str) -> bool {
        one == other
            || match (self.parse(one), self.parse(other)) {
                (Ok(Literal::Json(one)), Ok(Literal::Json(other))) => {
                    rounded(&one).is_some_and(|one| Some(one) == rounded(&other))
                }
                (Ok(one), Ok(other)) => one == other,
                _ => false,
            }
    }
}

fn number(text: &str) -> Result<BigDecimal> {
    let digits = match text.trim() {
        "true" => "1",
        "false" => "0",
        digits => digits,
    };
    ensure!(digits.len() <= MAX_DIGITS, "it is too long for a number");
    let number: BigDecimal = digits.parse().ok().context("it is not a number")?;
    ensure!(
        number.fractional_digit_count().unsigned_abs() <= MAX_DIGITS as u64,
        "it is out of range"
    );
    Ok(number)
}

fn float(number: Option<f64>) -> Result<Literal> {
    number
        .filter(|number| number.is_finite())
        .map(Literal::Float)
        .context("it is not a finite number")
}

/// In UTC. A date may be one that only MySQL has, such as the zero date.
fn time(text: &str, form: Form) -> Option<String> {
    const STAND_IN: &str = "2000-01-01";
    let (date, rest) = text.split_at_checked(STAND_IN.len())?;
    let is_odd = Pieces::parse(text).is_err();
    let usual = if is_odd { &format!("{STAND_IN}{rest}") } else { text };
    let pieces = Pieces::parse(usual).ok()?;
    let mut moment = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    let mut clock = String::new();
    if let Form::Timestamp { digits, .. } = form {
        let offset = pieces.to_numeric_offset().map_or(0, |offset| offset.seconds());
        moment = moment.checked_sub(SignedDuration::from_secs(offset.into())).ok()?;
        let rounding = match digits {
            0 => DateTimeRound::from(jiff::Unit::Second),
            1..=3 => (jiff::Unit::Millisecond, 10_i64.pow(3 - u32::from(digits))).into(),
            _ => (jiff::Unit::Microsecond, 10_i64.pow(6 - u32::from(digits))).into(),
        };
        moment = moment.round(rounding).ok()?;
        clock = format!(" {}", moment.time());
    }
    let is_a_date = date
        .bytes()
        .zip(STAND_IN.bytes())
        .all(|(one, other)| one == other || (one.is_ascii_digit() && other != b'-'));
    is_a_date.then(|| {
        if is_odd { format!("{date}{clock}") } else { format!("{}{clock}", moment.date()) }
    })
}

/// In one spelling, with numbers as JavaScript keeps them. It builds no tree, which can be a hundred times as large.
fn rounded(json: &str) -> Option<String> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|-?[0-9][-+.0-9eE]*"#).expect("it is valid")
    });
    let round = |token: &Captures<'_>| {
        token[0].parse::<f64>().map_or_else(|_| token[0].into(), |number| format!("{number:e}"))
    };
    Some(TOKEN.replace_all(str::from_utf8(&canonical(json).ok()?).ok()?, round).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_put_in_utc_and_rounded_as_its_column_would() {
        let with = |digits| Form::Timestamp { digits, has_zone: false };
        for (text, form, expected) in [
            ("2024-01-01", with(0), Some("2024-01-01 00:00:00")),
            ("2024-01-01T01:30:00+02:00", with(0), Some("2023-12-31 23:30:00")),
            ("2024-12-31 23:59:59.5", with(0), Some("2025-01-01 00:00:00")),
            ("2024-01-01T12:00:00.126Z", with(2), Some("2024-01-01 12:00:00.13")),
            ("9999-12-31T23:59:59.999999", with(6), Some("9999-12-31 23:59:59.999999")),
            ("0000-00-00T00:00:00+00:00", with(3), Some("0000-00-00 00:00:00")),
            ("2024-00-00", Form::Date, Some("2024-00-00")),
            ("2024-01-01T23:00:00-05:00", Form::Date, Some("2024-01-01")),
            ("2024-01-01T25:00:00", with(0), None),
            ("01/02/2024", Form::Date, None),
            ("now", with(0), None),
        ] {
            assert_eq!(time(text, form).as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn json_is_compared_as_javascript_would_give_it_back() {
        let stored = rounded(r#"{"b": [1.0, 9007199254740993], "a": "1.0 \" 2"}"#);
        assert_eq!(stored, rounded(r#"{"a":"1.0 \u0022 2","b":[1,9007199254740992]}"#));
        assert_ne!(stored, rounded(r#"{"a":"1 \" 2","b":[1,9007199254740992]}"#));
        assert_ne!(stored, rounded(r#"{"a":"1.0 \" 2","b":[2,9007199254740992]}"#));
    }

    #[test]
    fn a_number_that_would_take_long_to_spell_out_is_refused() {
        for text in
            ["1e999999999", "1e-999999999", &"9".repeat(1_000), "NaN", "1; drop table t", ""]
        {
            assert!(number(text).is_err(), "{text}");
        }
    }
}
