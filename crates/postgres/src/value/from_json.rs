//! A client's JSON to text for Postgres, which then judges whether the value fits its type.

use super::{Encoding, MAX_DIMENSIONS, Mismatch};
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// `None` is SQL NULL.
pub fn from_json(encoding: &Encoding, value: &RawValue) -> Result<Option<String>, Mismatch> {
    let json = value.get();
    let text = match (encoding, json.as_bytes().first()) {
        (_, Some(b'n')) => return Ok(None),
        (Encoding::Json, _)
        | (Encoding::Boolean, Some(b't' | b'f'))
        | (Encoding::Number | Encoding::Decimal, Some(b'-' | b'0'..=b'9')) => json.to_owned(),
        (Encoding::Boolean, _) => return Err(Mismatch("true or false")),
        (Encoding::Array { element, delimiter }, _) => array_literal(element, *delimiter, json, 1)?,
        (_, Some(b'"')) => {
            serde_json::from_str(json).map_err(|_| Mismatch("a string of whole characters"))?
        }
        (Encoding::Number | Encoding::Decimal, _) => return Err(Mismatch("a number")),
        (Encoding::Text | Encoding::Timestamp, _) => return Err(Mismatch("a string")),
    };
    Ok(Some(text))
}

fn array_literal(
    element: &Encoding,
    delimiter: u8,
    json: &str,
    dimension: usize,
) -> Result<String, Mismatch> {
    if dimension > MAX_DIMENSIONS {
        return Err(Mismatch("an array of at most 6 dimensions"));
    }
    // Where an element can itself be an array, taking it as one gives the same JSON back.
    let nests = !matches!(element, Encoding::Json | Encoding::Array { .. });
    let mut literal = String::from("{");
    for_each_element(json, |value| {
        if literal.len() > 1 {
            literal.push(delimiter.into());
        }
        literal += &if nests && value.get().starts_with('[') {
            array_literal(element, delimiter, value.get(), dimension + 1)?
        } else {
            from_json(element, value)?.map_or_else(|| "NULL".into(), |text| quote_element(&text))
        };
        Ok(())
    })?;
    Ok(literal + "}")
}

/// Without a list of them, which can be eight times the size of the text.
fn for_each_element(
    json: &str,
    take: impl FnMut(&RawValue) -> Result<(), Mismatch>,
) -> Result<(), Mismatch> {
    struct Elements<F>(F);

    impl<'a, F: FnMut(&RawValue) -> Result<(), Mismatch>> Visitor<'a> for Elements<F> {
        type Value = Result<(), Mismatch>;

        fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            formatter.write_str("an array")
        }

        fn visit_seq<S: SeqAccess<'a>>(mut self, mut elements: S) -> Result<Self::Value, S::Error> {
            let mut outcome = Ok(());
            while let Some(element) = elements.next_element()? {
                outcome = outcome.and_then(|()| self.0(element));
            }
            Ok(outcome)
        }
    }

    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_seq(Elements(take)).map_err(|_| Mismatch("an array"))?
}

pub fn quote_element(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
