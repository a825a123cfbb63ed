//! Describes a client's `where` in terms that the client can test its pending rows by.
//!
//! The description only tells true from not true, so nulls need no logic of their own. Any part that
//! it has no form for is `unknown`.

use super::expr::{Expr, Op, Test};
use super::kind::{Enum, Kind};
use super::value::{Conversion, Value};
use crate::protocol::{Condition, ValueKind};
use std::cmp::Ordering;

const MAX_DEPTH: usize = 32;
/// Of values and parts together, roughly as JSON.
const MAX_BYTES: usize = 64 << 10;
const PART_BYTES: usize = 48;

pub fn describe(condition: &Expr) -> Condition {
    Describer { bytes_left: MAX_BYTES }.is(condition, true, 0)
}

struct Describer {
    bytes_left: usize,
}

/// A column, under casts that change no value.
#[derive(Clone, Copy)]
struct Operand<'a> {
    column: &'a str,
    kind: ValueKind,
    /// It is compared by its label's place in this.
    ranked_by: Option<&'a Enum>,
}

impl Describer {
    /// Holds for the rows for which the expression has this value, and so is not null.
    fn is(&mut self, expr: &Expr, truth: bool, depth: usize) -> Condition {
        let is_affordable = depth < MAX_DEPTH && self.spend(PART_BYTES).is_some();
        is_affordable
            .then(|| self.part(expr, truth, depth + 1))
            .flatten()
            .unwrap_or(Condition::Unknown)
    }

    fn spend(&mut self, bytes: usize) -> Option<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes)?;
        Some(())
    }

    fn part(&mut self, expr: &Expr, truth: bool, depth: usize) -> Option<Condition> {
        let two_valued = |condition| if truth { condition } else { not(condition) };
        Some(match (&expr.op, expr.args.as_slice()) {
            (Op::Value(value), _) => constant(*value == Value::Bool(truth)),
            (Op::And | Op::Or, parts) => {
                self.spend(parts.len() * PART_BYTES)?;
                let of = parts.iter().map(|part| self.is(part, truth, depth)).collect();
                if matches!(expr.op, Op::And) == truth {
                    Condition::And { of }
                } else {
                    Condition::Or { of }
                }
            }
            (Op::Not, [part]) => self.is(part, !truth, depth),
            (_, [part, ..]) if expr.is_or_false() => two_valued(self.is(part, true, depth)),
            (Op::IsNull, [Expr { op: Op::Column(field), .. }])
                if !field.is_composite && !is_json(&field.kind) =>
            {
                two_valued(Condition::Null { column: field.name.clone() })
            }
            (Op::Column(_), _) => self.among(operand(expr)?, &[Value::Bool(truth)], true)?,
            (Op::IsDistinct, pair) => {
                let (operand, value, _) = column_and_value(pair)?;
                let is_same = match value {
                    Value::Null => Condition::Null { column: operand.column.into() },
                    value => self.among(operand, std::slice::from_ref(value), true)?,
                };
                if truth { not(is_same) } else { is_same }
            }
            (Op::Test(Test::Compare(ordering, holds)), pair) => {
                let (operand, value, is_swapped) = column_and_value(pair)?;
                let ordering = if is_swapped { ordering.reverse() } else { *ordering };
                self.comparison(operand, ordering, value, *holds == truth)?
            }
            (Op::Among(values), [part, ..]) => self.among(operand(part)?, values, truth)?,
            (Op::Any(Test::EQUAL), [left, right]) => match (left.value(), right.value()) {
                (None, Some(list @ Value::Array(_))) => {
                    self.among(operand(left)?, list.elements(), truth)?
                }
                (Some(value), None) if truth => {
                    self.among(elements(right)?, value.elements(), true)?
                }
                _ => return None,
            },
            (Op::Overlaps, [left, right]) if truth => {
                let (array, list) =
                    if left.value().is_some() { (right, left) } else { (left, right) };
                self.among(elements(array)?, list.value()?.elements(), true)?
            }
            (Op::Contains, [array, list]) if truth && !list.value()?.elements().is_empty() => {
                let array = elements(array)?;
                let each =
                    list.value()?.elements().chunks(1).map(|one| self.among(array, one, true));
                Condition::And { of: each.collect::<Option<_>>()? }
            }
            _ => return None,
        })
    }

    /// The column is not null, and its order against the value is, or is not, this one.
    fn comparison(
        &mut self,
        operand: Operand<'_>,
        ordering: Ordering,
        value: &Value,
        holds: bool,
    ) -> Option<Condition> {
        if ordering == Ordering::Equal || value.is_null() {
            return self.among(operand, std::slice::from_ref(value), holds);
        }
        if let Some(enumeration) = operand.ranked_by {
            let ranks = (0..enumeration.labels.len() as i64).map(Value::Int);
            let ranks = Vec::from_iter(ranks.filter(|rank| rank.cmp(value) == ordering));
            return self.among(operand, &ranks, holds);
        }
        let (column, kind, value) =
            (operand.column.to_owned(), operand.kind, self.text(operand, value)?);
        let test = match ordering {
            Ordering::Less => Condition::Less { column, kind, value },
            _ => Condition::Greater { column, kind, value },
        };
        Some(if holds { test } else { fails(operand, test) })
    }

    /// As `IN`, or if it is not to hold, `NOT IN`.
    fn among(&mut self, operand: Operand<'_>, values: &[Value], holds: bool) -> Option<Condition> {
        if !holds && values.iter().any(Value::is_null) {
            return Some(constant(false));
        }
        if values.is_empty() && operand.ranked_by.is_none() {
            return Some(constant(!holds));
        }
        self.spend(PART_BYTES)?;
        let texts =
            values.iter().filter(|value| !value.is_null()).map(|value| self.text(operand, value));
        let values = texts.collect::<Option<_>>()?;
        let test = Condition::In { column: operand.column.into(), kind: operand.kind, values };
        Some(if holds { test } else { fails(operand, test) })
    }

    fn text(&mut self, operand: Operand<'_>, value: &Value) -> Option<String> {
        // First, since a value can be long.
        self.spend(PART_BYTES / 2 + value.text_len())?;
        match (value, operand.ranked_by) {
            (Value::Int(rank), Some(enumeration)) => {
                enumeration.labels.get(*rank as usize).cloned()
            }
            (Value::Float(number), _) => number.0.is_finite().then(|| format!("{:e}", number.0)),
            (Value::Moment(moment), _) => moment.iso(),
            // A `numeric` can be long too.
            _ => value
                .sql()
                .map(|(text, _)| text)
                .filter(|text| text.len() <= value.text_len() + PART_BYTES),
        }
    }
}

fn constant(holds: bool) -> Condition {
    if holds { Condition::And { of: Vec::new() } } else { Condition::Or { of: Vec::new() } }
}

fn not(condition: Condition) -> Condition {
    Condition::Not { of: Box::new(condition) }
}

/// A test that is false, and not null.
fn fails(operand: Operand<'_>, test: Condition) -> Condition {
    not(Condition::Or { of: vec![Condition::Null { column: operand.column.into() }, test] })
}

/// With whether the value comes first.
fn column_and_value(pair: &[Expr]) -> Option<(Operand<'_>, &Value, bool)> {
    let [left, right] = pair else { return None };
    match left.value() {
        Some(value) => Some((operand(right)?, value, true)),
        None => Some((operand(left)?, right.value()?, false)),
    }
}

fn operand(expr: &Expr) -> Option<Operand<'_>> {
    column_under_casts(expr, Some)
}

fn elements(expr: &Expr) -> Option<Operand<'_>> {
    column_under_casts(expr, Kind::element)
}

fn column_under_casts<'a>(
    mut expr: &'a Expr,
    compared: fn(&'a Kind) -> Option<&'a Kind>,
) -> Option<Operand<'a>> {
    let mut ranked_by = None;
    loop {
        match &expr.op {
            Op::Column(field) => {
                let kind = value_kind(compared(&field.kind)?)?;
                return Some(Operand { column: &field.name, kind, ranked_by });
            }
            Op::Conversion(Conversion::Rank(enumeration)) => ranked_by = Some(&**enumeration),
            Op::Conversion(Conversion::Cast(from, to))
                if to.modifiers.is_empty() && widens(from, &to.kind) => {}
            _ => return None,
        }
        expr = expr.args.first()?;
    }
}

/// A client cannot tell its null from SQL's.
fn is_json(kind: &Kind) -> bool {
    match kind {
        Kind::Opaque(name) => name.contains("json"),
        Kind::Other(name) => name.contains("json"),
        kind => *kind == Kind::Jsonb,
    }
}

fn widens(from: &Kind, to: &Kind) -> bool {
    match to {
        Kind::Text | Kind::Varchar => matches!(from, Kind::Text | Kind::Varchar | Kind::Enum(_)),
        Kind::Float4 => false,
        Kind::Float8 => matches!(from, Kind::Int2 | Kind::Int4 | Kind::Float8),
        _ => {
            to >= from
                && ((from.is_number() && to.is_number()) || (from.is_moment() && to.is_moment()))
        }
    }
}

/// A `real` is rounded and a `char` is padded, which a client would not foresee.
fn value_kind(kind: &Kind) -> Option<ValueKind> {
    Some(match kind {
        Kind::Bool => ValueKind::Boolean,
        Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Numeric | Kind::Float8 => ValueKind::Number,
        Kind::Text | Kind::Varchar | Kind::Enum(_) => ValueKind::Text,
        Kind::Uuid => ValueKind::Uuid,
        Kind::Date => ValueKind::Date,
        Kind::Timestamp => ValueKind::Timestamp,
        Kind::Timestamptz => ValueKind::Timestamptz,
        _ => return None,
    })
}
