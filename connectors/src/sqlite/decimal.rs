//! `numeric` and `money`, which SQLite must compare as numbers though its own hold fewer digits. No I/O.
//!
//! A wide column has the nearest number, and its **exact column** has the digits. Everywhere but in the
//! table itself the two are one value: the digits as text if there are any, and else the number.

use super::sql::{equal, list, quoted, text};
use super::table::{Column, Table};
use super::value::{Form, Value};

/// Any decimal of so many digits comes back from a double as it went in.
const DOUBLE_DIGITS: usize = 15;
/// From here on, not every whole number is a double.
const WHOLE_DOUBLES: f64 = (1u64 << 53) as f64;

/// Whether a double holds every value of a type such as `numeric(10,2)`.
pub fn is_narrow(type_name: &str) -> bool {
    let limits = type_name.strip_prefix("numeric(").and_then(|rest| rest.strip_suffix(')'));
    limits.and_then(|limits| limits.split_once(',')).is_some_and(|(precision, scale)| {
        precision.parse().is_ok_and(|precision: usize| precision <= DOUBLE_DIGITS)
            && scale.parse().is_ok_and(|scale: i16| (0..=290).contains(&scale))
    })
}

/// The server prints `money` as `-$1,234.50`.
pub fn without_currency(digits: &str) -> Option<String> {
    digits.contains('$').then(|| digits.replace(['$', ','], ""))
}

fn trimmed(digits: &str) -> &str {
    let is_fraction = digits.contains('.') && !digits.contains(['e', 'E']);
    if is_fraction { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
}

/// `None` for what is no number. So NaN stays text, which is above all numbers as it is in Postgres.
/// Whole numbers are reals where they can be, or SQLite would divide them as integers.
pub fn nearest(digits: &str) -> Option<Value> {
    let number = digits.trim().parse::<f64>().ok().filter(|number| !number.is_nan())?;
    let whole = if number.abs() < WHOLE_DOUBLES { None } else { trimmed(digits).parse().ok() };
    Some(whole.map_or(Value::Real(number.to_bits()), Value::Integer))
}

/// The number, if it has all of these digits.
pub fn short(digits: &str) -> Option<Value> {
    let count = trimmed(digits).trim_start_matches(['-', '0', '.']).replace('.', "").len();
    nearest(digits).filter(|number| match number {
        Value::Real(bits) => {
            let number = f64::from_bits(*bits);
            count <= DOUBLE_DIGITS && (count == 0 || number.abs() >= f64::MIN_POSITIVE)
        }
        _ => true,
    })
}

/// Keys that round to one number must stay apart, so those are their digits, in a blob that no affinity converts.
pub fn key(digits: &str) -> Value {
    match (trimmed(digits).parse(), short(digits), nearest(digits)) {
        (Ok(whole), ..) => Value::Integer(whole),
        (_, Some(number), _) => number,
        (_, _, Some(_)) => Value::Blob(trimmed(digits).into()),
        (_, _, None) => Value::Text(digits.into()),
    }
}

/// SQLite's parser and its arithmetic can miss a short decimal by the last bit, which nobody typed.
pub fn printed(number: f64) -> String {
    let rounded = format!("{number:.*e}", DOUBLE_DIGITS - 1).parse().unwrap_or(number);
    let is_noise = number.fract() != 0.0 && rounded.to_bits().abs_diff(number.to_bits()) <= 1;
    if is_noise { rounded } else { number }.to_string()
}

/// Whether a program has the number that these digits round to.
pub fn rounds_to(digits: &Value, number: &Value) -> bool {
    let (Value::Text(digits), Value::Real(_) | Value::Integer(_)) = (digits, number) else {
        return false;
    };
    nearest(digits).is_some_and(|nearest| nearest.normalized() == number.normalized())
}

pub fn is_equal(one: &Value, other: &Value) -> bool {
    let digits = |value: &Value| match value {
        Value::Integer(number) => Some(number.to_string()),
        Value::Real(bits) => Some(printed(f64::from_bits(*bits))),
        Value::Text(digits) => Some(trimmed(digits).to_owned()),
        _ => None,
    };
    digits(one).is_some_and(|one| Some(one) == digits(other))
}

impl Column {
    /// The name of its exact column, quoted.
    pub fn exact(&self) -> Option<String> {
        (self.form == Form::Decimal).then(|| quoted(&format!("pgwake_exact_{}", self.name)))
    }
}

impl Table {
    /// A trigger's statement, that makes numbers of what a program wrote and drops digits that no longer apply.
    pub fn keeping_digits(&self, is_update: bool) -> Option<String> {
        let (mut settings, mut conditions) = (Vec::new(), Vec::new());
        for column in self.columns.iter().filter(|column| !column.generated) {
            let (name, Some(exact)) = (quoted(&column.name), column.exact()) else { continue };
            let real = format!("cast({name} AS REAL)");
            let is_typed = format!(
                "typeof({name}) = 'text' AND (cast({name} AS NUMERIC) = {name} OR {name} IN ('Infinity', '-Infinity'))"
            );
            let is_small = format!("abs({real}) < {WHOLE_DOUBLES}");
            let is_whole = format!("typeof({name}) = 'integer' AND {is_small}");
            let mut is_stale = format!(
                "NOT (typeof({name}) IN ('real', 'integer') AND ({real} = cast({exact} AS REAL) \
                 OR abs({real} / cast({exact} AS REAL) - 1) < 1e-15) IS 1)"
            );
            if is_update {
                // Text that has become a number is this very statement's work.
                is_stale = format!(
                    "(NEW.{name} IS NOT OLD.{name} OR {exact} IS NOT OLD.{exact}) AND ({is_stale} \
                     OR ({exact} IS OLD.{exact} AND 'text' NOT IN (typeof(OLD.{name}), typeof(NEW.{name}))))"
                );
            }
            settings.push(format!(
                "{exact} = CASE WHEN {is_typed} THEN {name} WHEN {is_stale} THEN NULL ELSE {exact} END, \
                 {name} = CASE WHEN NOT ({is_typed} OR {is_whole}) THEN {name} WHEN {name} = 'Infinity' THEN 9e999 \
                 WHEN {name} = '-Infinity' THEN -9e999 WHEN {is_small} THEN {real} ELSE cast({name} AS NUMERIC) END"
            ));
            conditions.push(format!("{is_typed} OR {is_whole} OR {exact} NOT NULL AND {is_stale}"));
        }
        (!settings.is_empty()).then(|| {
            format!(
                "UPDATE {} SET {} WHERE {} AND ({})",
                quoted(&self.name.0),
                list(settings),
                equal(self.key_columns(""), self.key_columns("NEW.")),
                conditions.join(" OR "),
            )
        })
    }

    /// A trigger's statements, that refuse a key which SQLite has rounded.
    pub fn refusing_rounded_keys(&self) -> Vec<String> {
        let refusal = |Column { name, .. }: &Column| {
            let message = text(&format!(
                "column \"{name}\" would lose digits; write it as cast('…' as blob)"
            ));
            let new = format!("NEW.{}", quoted(name));
            format!(
                "SELECT RAISE(ABORT, {message}) WHERE typeof({new}) = 'real' AND abs({new}) < 9e999 \
                 AND (abs({new}) >= 1e15 OR abs(printf('%.15g', {new}) / {new} - 1) > 3e-16)"
            )
        };
        self.columns.iter().filter(|column| column.form == Form::DecimalKey).map(refusal).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_a_number_only_if_that_has_all_its_digits() {
        let real = |number: f64| Value::Real(number.to_bits());
        let tiny = format!("0.{}1", "0".repeat(400));
        for (digits, expected) in [
            ("100.00", Value::Integer(100)),
            ("-9223372036854775808", Value::Integer(i64::MIN)),
            ("9223372036854775808", Value::Blob(b"9223372036854775808".into())),
            ("0.000123456789012345", real(0.000123456789012345)),
            ("1.0000000000000000010", Value::Blob(b"1.000000000000000001".into())),
            (&tiny, Value::Blob(tiny.clone().into())),
            ("-Infinity", real(f64::NEG_INFINITY)),
            ("NaN", Value::Text("NaN".into())),
        ] {
            assert_eq!(key(digits), expected, "{digits}");
        }
    }

    #[test]
    fn a_real_is_sent_with_its_digits_and_without_noise() {
        assert_eq!(printed(0.1 + 0.2), "0.3");
        assert_eq!(printed(1.0 / 3.0), "0.3333333333333333");
        assert_eq!(printed(9007199254740991.0), "9007199254740991");
        assert_eq!(printed(-1e-7), "-0.0000001");
    }
}
