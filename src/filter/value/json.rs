//! jsonb's operators, on the text that Postgres prints. Only the levels that are needed are parsed.

use super::{Fault, Fuel, Value};
use serde::Deserialize;
use serde::de::{Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use std::collections::{HashMap, HashSet};
use std::fmt;

const MAX_DEPTH: usize = 64;
/// `@>` keeps the names or scalars of the shorter of its two sides.
const MAX_KEPT_BYTES: usize = 1 << 20;

/// `->`. To Postgres, a scalar is also an array of itself.
pub fn get(json: &str, key: &Value) -> Result<Value, Fault> {
    let found = match key {
        Value::Text(name) if is_object(json) => member(json, name)?,
        Value::Int(index) if !is_object(json) => element(json, *index)?,
        _ => None,
    };
    Ok(found.map_or(Value::Null, |json| Value::Json(json.into())))
}

fn member<'a>(object: &'a str, wanted: &str) -> Result<Option<&'a str>, Fault> {
    let mut found = None;
    each_part(object, |name, value| {
        if name == Some(wanted) {
            found = Some(value);
        }
        Ok(())
    })?;
    Ok(found)
}

/// A negative index counts from the end.
fn element(array: &str, index: i64) -> Result<Option<&str>, Fault> {
    let (mut count, mut found) = (0, None);
    each_part(array, |_, value| {
        if count == index {
            found = Some(value);
        }
        count += 1;
        Ok(())
    })?;
    if (-count..0).contains(&index) { element(array, index + count) } else { Ok(found) }
}

/// What `->>` makes of the result of `->`.
pub fn text(json: &str) -> Result<Value, Fault> {
    Ok(match json {
        "null" => Value::Null,
        _ if json.starts_with('"') => Value::Text(parse(json)?),
        _ => Value::Text(json.into()),
    })
}

/// `#>`. A step into an array is an index in text.
pub fn at_path(json: &str, path: &[Value]) -> Result<Value, Fault> {
    let mut found = Value::Json(json.into());
    for (depth, step) in path.iter().enumerate() {
        found = match (&found, step) {
            _ if depth > MAX_DEPTH => return Err(Fault),
            (Value::Json(json), Value::Text(_)) if is_object(json) => get(json, step)?,
            (Value::Json(json), Value::Text(index)) if is_array(json) => {
                let index = index
                    .trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r'])
                    .parse::<i32>();
                index.map_or(Ok(Value::Null), |index| get(json, &Value::Int(index.into())))?
            }
            _ => return Ok(Value::Null),
        };
    }
    Ok(found)
}

/// `?|` and `?&`, which look among an object's keys, or the strings in an array.
pub fn has(json: &str, mut names: HashSet<&str>, needs_all: bool) -> Result<bool, Fault> {
    let count = names.len();
    each_part(json, |name, value| {
        match name {
            Some(name) => drop(names.remove(name)),
            None if value.starts_with('"') => drop(names.remove(parse::<String>(value)?.as_str())),
            None => {}
        }
        Ok(())
    })?;
    Ok(if needs_all { names.is_empty() } else { names.len() < count })
}

/// `@>`. Only at the top does an array contain a bare scalar.
pub fn contains(whole: &str, part: &str, fuel: &Fuel) -> Result<bool, Fault> {
    match is_array(whole) && is_scalar(part) {
        true => contains_within(whole, &format!("[{part}]"), 0, fuel),
        false => contains_within(whole, part, 0, fuel),
    }
}

fn contains_within(whole: &str, part: &str, depth: usize, fuel: &Fuel) -> Result<bool, Fault> {
    fuel.burn(4 + (whole.len() + part.len()) / 16)?;
    if depth > MAX_DEPTH {
        return Err(Fault);
    }
    if is_object(whole) && is_object(part) {
        // Only names that both have are kept, and the shorter one has few.
        let mut held = HashMap::new();
        each_part(shorter(whole, part)?, |name, _| {
            held.insert(name.unwrap_or_default().to_owned(), None);
            Ok(())
        })?;
        each_part(whole, |name, value| {
            if let Some(slot) = held.get_mut(name.unwrap_or_default()) {
                *slot = Some(value);
            }
            Ok(())
        })?;
        return all_parts(part, |name, wanted| match held.get(name.unwrap_or_default()) {
            Some(Some(value)) => contains_within(value, wanted, depth + 1, fuel),
            _ => Ok(false),
        });
    }
    if !is_array(whole) || !is_array(part) {
        return Ok(is_scalar(whole) && canonical(whole) == canonical(part));
    }
    let candidates = scalars(shorter(whole, part)?, |_| true)?;
    let held = scalars(whole, |scalar| candidates.contains(scalar))?;
    all_parts(part, |_, wanted| {
        if is_scalar(wanted) {
            return Ok(held.contains(&canonical(wanted)));
        }
        fuel.burn(whole.len() / 16)?;
        let is_lacking = all_parts(whole, |_, held| {
            Ok(is_scalar(held) || !contains_within(held, wanted, depth + 1, fuel)?)
        });
        Ok(!is_lacking?)
    })
}

fn shorter<'a>(one: &'a str, other: &'a str) -> Result<&'a str, Fault> {
    let shorter = if one.len() < other.len() { one } else { other };
    if shorter.len() > MAX_KEPT_BYTES { Err(Fault) } else { Ok(shorter) }
}

fn scalars(array: &str, is_kept: impl Fn(&str) -> bool) -> Result<HashSet<String>, Fault> {
    let mut kept = HashSet::new();
    each_part(array, |_, value| {
        kept.extend(is_scalar(value).then(|| canonical(value)).filter(|scalar| is_kept(scalar)));
        Ok(())
    })?;
    Ok(kept)
}

/// The same text for equal values, which can differ only in their numbers' trailing zeros.
pub fn canonical(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    let (mut is_in_string, mut is_escaped, mut is_in_fraction) = (false, false, false);
    for next in json.chars().chain([' ']) {
        if is_in_fraction && !next.is_ascii_digit() {
            out.truncate(out.trim_end_matches('0').trim_end_matches('.').len());
            is_in_fraction = false;
        }
        is_in_fraction |= next == '.' && !is_in_string;
        is_in_string ^= next == '"' && !is_escaped;
        is_escaped = next == '\\' && !is_escaped;
        out.push(next);
    }
    out
}

fn all_parts(
    json: &str,
    mut test: impl FnMut(Option<&str>, &str) -> Result<bool, Fault>,
) -> Result<bool, Fault> {
    let mut holds = true;
    each_part(json, |name, value| {
        holds = holds && test(name, value)?;
        Ok(())
    })?;
    Ok(holds)
}

/// An object's members with their names, an array's elements, or a scalar itself. They come one by
/// one, since a list of them would take many times the size of the text.
pub fn each_part<'a>(
    json: &'a str,
    mut visit: impl FnMut(Option<&str>, &'a str) -> Result<(), Fault>,
) -> Result<(), Fault> {
    if is_scalar(json) {
        return visit(None, json);
    }
    let mut parser = serde_json::Deserializer::from_str(json);
    parser.deserialize_any(Parts(visit)).and_then(|()| parser.end()).map_err(|_| Fault)
}

struct Parts<F>(F);

impl<'a, F: FnMut(Option<&str>, &'a str) -> Result<(), Fault>> Visitor<'a> for Parts<F> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an array or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut array: A) -> Result<(), A::Error> {
        while let Some(value) = array.next_element::<&RawValue>()? {
            self.0(None, value.get()).map_err(|Fault| A::Error::custom("a fault"))?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<(), A::Error> {
        while let Some((name, value)) = object.next_entry::<String, &RawValue>()? {
            self.0(Some(&name), value.get()).map_err(|Fault| A::Error::custom("a fault"))?;
        }
        Ok(())
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T, Fault> {
    serde_json::from_str(json).map_err(|_| Fault)
}

fn is_object(json: &str) -> bool {
    json.starts_with('{')
}

fn is_array(json: &str) -> bool {
    json.starts_with('[')
}

fn is_scalar(json: &str) -> bool {
    !is_object(json) && !is_array(json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_object_is_searched_within_the_fuel_of_a_small_row() {
        let object = |count| {
            let members = Vec::from_iter((0..count).map(|key| format!("\"key {key}\": {key}")));
            format!("{{{}}}", members.join(", "))
        };
        let (large, small) = (object(10_000), object(20));
        assert_eq!(contains(&large, &small, &Fuel::for_input(small.len())), Ok(true));
        assert_eq!(contains(&small, &large, &Fuel::for_input(small.len())), Ok(false));
    }
}
