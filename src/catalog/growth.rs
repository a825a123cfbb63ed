//! How much longer a value gets when Postgres prints it. No I/O.
//!
//! `1e131071` prints as 131 kB, and `"a"` in a `char(n)` as `n` bytes. This finds such growth from
//! the text alone, so that Postgres never has to print it. All other growth is a few times at most,
//! and is left to [`crate::write`].

use crate::catalog::{Column, SchemaObjects};
use crate::postgres::value::{Encoding, exponents};
use tokio_postgres::types::{Kind, Type};

/// Extensions' types that hold only text, which may look like numbers.
const TEXT_TYPES: [&str; 3] = ["citext", "hstore", "ltree"];

#[derive(Clone, Copy, Default)]
pub struct Growth {
    numbers: Numbers,
    /// What the value, or each element, is filled up to.
    padding: usize,
    is_array: bool,
}

#[derive(Clone, Copy, Default)]
enum Numbers {
    #[default]
    Unchanged,
    InJson,
    /// As in a composite or a range, whose parts are not known.
    Anywhere,
}

impl Growth {
    pub fn of(column: &Column, library: &SchemaObjects) -> Growth {
        let name = column.base_type.as_ref().unwrap_or(&column.type_name);
        Growth::of_type((column.type_oid, column.type_modifier), name, &column.encoding, library)
    }

    pub fn of_type(
        (mut oid, mut modifier): (u32, i32),
        name: &str,
        encoding: &Encoding,
        library: &SchemaObjects,
    ) -> Growth {
        while let Some(known) =
            library.types.iter().find(|known| known.oid == oid || known.array_oid == oid)
        {
            // An enum.
            let Some(base) = known.base else { return Growth::default() };
            (oid, modifier) = base;
        }
        let element = Type::from_oid(oid).map(|builtin| match builtin.kind() {
            Kind::Array(element) => element.clone(),
            _ => builtin,
        });
        let name = name.trim_end_matches("[]");
        let length = usize::try_from(modifier - 4).unwrap_or_default();
        let (numbers, padding) = match element {
            Some(Type::JSONB) => (Numbers::InJson, 0),
            Some(Type::BPCHAR) => (Numbers::Unchanged, length),
            // The scale has eleven bits, with a sign.
            Some(Type::NUMERIC) => (Numbers::Anywhere, (length & 0x7ff) * (!length >> 10 & 1)),
            Some(Type::NUM_RANGE | Type::NUMMULTI_RANGE | Type::JSONPATH) => (Numbers::Anywhere, 0),
            None if !TEXT_TYPES.contains(&name.rsplit('.').next().unwrap_or(name)) => {
                (Numbers::Anywhere, 0)
            }
            _ => (Numbers::Unchanged, 0),
        };
        Growth { numbers, padding, is_array: matches!(encoding, Encoding::Array { .. }) }
    }

    /// In bytes, for a value that was sent as `json` and goes to Postgres as `text`.
    pub fn of_value(self, json: &str, text: &str) -> usize {
        let zeros = match self.numbers {
            Numbers::Unchanged => 0,
            Numbers::InJson => exponents(outside_strings(json)),
            // Quotes and backslashes can stand in the midst of a composite's number.
            Numbers::Anywhere => exponents(text.bytes().filter(|byte| !b"\"\\".contains(byte))),
        };
        if self.padding == 0 {
            return zeros;
        }
        // Each element but NULL is quoted.
        let count = match self.is_array {
            true => outside_strings(text).filter(|byte| *byte == b'"').count(),
            false => 1,
        };
        zeros + (count * self.padding).saturating_sub(text.len())
    }
}

/// Whether it has a number that a client may have rounded, by reading it as a double.
pub fn has_long_number(json: &str) -> bool {
    let mut digits = 0;
    outside_strings(json).filter(|byte| *byte != b'.').any(|byte| {
        digits = if byte.is_ascii_digit() { digits + 1 } else { 0 };
        digits > 15
    })
}

/// Of each string, only its closing quote is left.
fn outside_strings(json: &str) -> impl Iterator<Item = u8> {
    let (mut is_inside, mut is_escaped) = (false, false);
    json.bytes().filter(move |byte| {
        is_inside ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        !is_inside
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exponents_count_in_every_spelling_that_postgres_reads() {
        let anywhere = Growth { numbers: Numbers::Anywhere, ..Growth::default() };
        for (text, growth) in [
            ("1e100", 100),
            ("[1.E+0100,.5e-100]", 200),
            (r#"(1e"1"0\0,1e 100,1e1_00)"#, 300),
            ("e100 be100 1e100f 1e999999999999999999999", 0),
        ] {
            assert_eq!(anywhere.of_value("", text), growth, "{text}");
        }
        let in_json = Growth { numbers: Numbers::InJson, ..Growth::default() };
        assert_eq!(in_json.of_value(r#"{"1e5\"1e5\\": 1e100, "b": ["1e5", true]}"#, ""), 100);
    }
}
