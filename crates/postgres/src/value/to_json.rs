//! Postgres's text to JSON.

use super::{Encoding, MAX_DIMENSIONS, Mismatch};
use serde::de::IgnoredAny;

/// Appends one JSON value to `out`. It never holds a line break.
pub fn to_json(
    encoding: &Encoding,
    text: Option<&[u8]>,
    out: &mut Vec<u8>,
) -> Result<(), Mismatch> {
    let Some(text) = text else {
        out.extend_from_slice(b"null");
        return Ok(());
    };
    let text = std::str::from_utf8(text).map_err(|_| Mismatch("UTF-8"))?;
    match encoding {
        Encoding::Boolean => match text {
            "t" => out.extend_from_slice(b"true"),
            "f" => out.extend_from_slice(b"false"),
            _ => return Err(Mismatch("a boolean")),
        },
        Encoding::Number if matches!(text, "NaN" | "Infinity" | "-Infinity") => {
            push_json_string(text, out)
        }
        Encoding::Number if !matches!(text.as_bytes().first(), Some(b'-' | b'0'..=b'9')) => {
            return Err(Mismatch("a number"));
        }
        Encoding::Number | Encoding::Json => push_verbatim(text, out)?,
        Encoding::Decimal | Encoding::Text => push_json_string(text, out),
        Encoding::Timestamp => push_timestamp(text, out)?,
        Encoding::Array { element, delimiter } => {
            // Bounds such as `[0:1]=` have no place in JSON.
            let literal = if text.starts_with('[') {
                text.split_once('=').map_or(text, |(_, rest)| rest)
            } else {
                text
            };
            let mut array = ArrayText { rest: literal.as_bytes(), element, delimiter: *delimiter };
            array.push_dimension(1, out)?;
            if !array.rest.is_empty() {
                return Err(NOT_AN_ARRAY);
            }
        }
    }
    Ok(())
}

pub fn push_json_string(text: &str, out: &mut Vec<u8>) {
    serde_json::to_writer(out, text).expect("a string can be written to memory");
}

/// Skipping over JSON accepts all that Postgres does: any depth, huge numbers, lone surrogates.
fn push_verbatim(json: &str, out: &mut Vec<u8>) -> Result<(), Mismatch> {
    serde_json::from_str::<IgnoredAny>(json).map_err(|_| Mismatch("JSON"))?;
    // In valid JSON a raw line break can only be white space.
    out.extend(json.bytes().map(|byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte }));
    Ok(())
}

/// `2024-01-01 12:00:00.5+00` becomes `"2024-01-01T12:00:00.5+00:00"`.
fn push_timestamp(text: &str, out: &mut Vec<u8>) -> Result<(), Mismatch> {
    if matches!(text, "infinity" | "-infinity") {
        push_json_string(text, out);
        return Ok(());
    }
    let (moment, era) = text.strip_suffix(" BC").map_or((text, ""), |moment| (moment, " BC"));
    let (date, time) = moment
        .split_once(' ')
        .filter(|_| {
            moment
                .bytes()
                .all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b':' | b'.' | b'+' | b' '))
        })
        .ok_or(Mismatch("a timestamp"))?;
    let zone_minutes = if time.ends_with("+00") { ":00" } else { "" };
    for piece in ["\"", date, "T", time, zone_minutes, era, "\""] {
        out.extend_from_slice(piece.as_bytes());
    }
    Ok(())
}

const NOT_AN_ARRAY: Mismatch = Mismatch("an array");

struct ArrayText<'a> {
    rest: &'a [u8],
    element: &'a Encoding,
    delimiter: u8,
}

impl ArrayText<'_> {
    fn take(&mut self, expected: u8) -> bool {
        let found = self.rest.first() == Some(&expected);
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn push_dimension(&mut self, dimension: usize, out: &mut Vec<u8>) -> Result<(), Mismatch> {
        if dimension > MAX_DIMENSIONS || !self.take(b'{') {
            return Err(NOT_AN_ARRAY);
        }
        out.push(b'[');
        let mut is_first = true;
        while !self.take(b'}') {
            if !std::mem::take(&mut is_first) {
                if !self.take(self.delimiter) {
                    return Err(NOT_AN_ARRAY);
                }
                out.push(b',');
            }
            if self.rest.starts_with(b"{") {
                self.push_dimension(dimension + 1, out)?;
            } else if self.take(b'"') {
                to_json(self.element, Some(&self.unquote()?), out)?;
            } else {
                let end = memchr::memchr2(self.delimiter, b'}', self.rest).ok_or(NOT_AN_ARRAY)?;
                let (bare, rest) = self.rest.split_at(end);
                self.rest = rest;
                to_json(self.element, Some(bare).filter(|bare| bare != b"NULL"), out)?;
            }
        }
        out.push(b']');
        Ok(())
    }

    fn unquote(&mut self) -> Result<Vec<u8>, Mismatch> {
        let mut text = Vec::new();
        loop {
            let special = memchr::memchr2(b'"', b'\\', self.rest).ok_or(NOT_AN_ARRAY)?;
            text.extend_from_slice(&self.rest[..special]);
            self.rest = &self.rest[special..];
            if self.take(b'"') {
                return Ok(text);
            }
            text.push(*self.rest.get(1).ok_or(NOT_AN_ARRAY)?);
            self.rest = &self.rest[2..];
        }
    }
}
