//! Evaluates an [`Expr`] on a row, with SQL's three truth values.

use super::expr::{Expr, Lookup, Op, Test};
use super::kind::Kind;
use super::node::{Field, RangeId};
use super::set::Set;
use super::value::{Fault, Fuel, Value, json, text};
use crate::log::Row;
use std::borrow::Cow;
use std::collections::HashSet;

/// The current row of a range, and those of the ranges around it.
pub struct Frame<'a> {
    pub range: RangeId,
    pub row: Row<'a>,
    pub outer: Option<&'a Frame<'a>>,
}

type Truth = Result<Option<bool>, Fault>;

/// An array or a jsonb with more parts would take many times its size once it is parsed.
const MAX_PARTS: usize = 500_000;
/// Each mention of a column parses it again, so one evaluation may read only so many large values.
pub const MAX_LARGE_READS: usize = 64;
const LARGE_VALUE_BYTES: usize = 256 << 10;

impl Field {
    /// `burn` hears of the value's size before it is parsed.
    pub fn read(
        &self,
        row: Row<'_>,
        burn: impl FnOnce(usize) -> Result<(), Fault>,
    ) -> Result<Value, Fault> {
        let Some(json) = row.value(&self.label, self.position).ok_or(Fault)? else {
            return Ok(Value::Null);
        };
        burn(json.len())?;
        if json.len() > MAX_PARTS
            && self.has_parts()
            && memchr::memchr_iter(b',', json).count() > MAX_PARTS
        {
            return Err(Fault);
        }
        Value::from_json(std::str::from_utf8(json).map_err(|_| Fault)?, &self.kind)
    }

    pub fn has_parts(&self) -> bool {
        matches!(self.kind, Kind::Array(_) | Kind::Jsonb)
    }
}

/// One evaluation.
struct Run<'a> {
    sets: &'a [Set],
    fuel: Fuel,
    large_reads: Fuel,
}

impl Expr {
    pub fn holds(&self, frame: Option<&Frame<'_>>, sets: &[Set]) -> Result<bool, Fault> {
        Ok(self.evaluate(frame, sets)?.is_true())
    }

    pub fn evaluate(
        &self,
        frame: Option<&Frame<'_>>,
        sets: &[Set],
    ) -> Result<Cow<'_, Value>, Fault> {
        let entries: usize = sets.iter().map(|set| set.size().entries).sum();
        let fuel = Fuel::for_input(entries + frame.map_or(0, |frame| frame.row.json.len()));
        self.value_in(frame, &Run { sets, fuel, large_reads: Fuel::new(MAX_LARGE_READS) })
    }

    fn value_in(&self, frame: Option<&Frame<'_>>, run: &Run<'_>) -> Result<Cow<'_, Value>, Fault> {
        match &self.op {
            Op::Value(value) => Ok(Cow::Borrowed(value)),
            Op::Column(field) => {
                let mut frames = std::iter::successors(frame, |frame| frame.outer);
                let row = frames.find(|it| it.range == field.range).ok_or(Fault)?.row;
                // Within a lookup, each row of the set has paid already.
                let is_counted = frame.is_some_and(|frame| frame.outer.is_none());
                let burn =
                    |bytes| run.large_reads.burn((is_counted && bytes > LARGE_VALUE_BYTES).into());
                field.read(row, burn).map(Cow::Owned)
            }
            _ => super::with_stack(|| self.compute(frame, run)).map(Cow::Owned),
        }
    }

    fn compute(&self, frame: Option<&Frame<'_>>, run: &Run<'_>) -> Result<Value, Fault> {
        let arg = |index: usize| self.args[index].value_in(frame, run);
        let args = || (0..self.args.len()).map(arg);
        let truths = || args().map(|value| value.map(|value| truth_of(&value)));
        let opposite = |truth: Truth| truth.map(|truth| truth.map(|truth| !truth));
        Ok(match &self.op {
            Op::Or => Value::truth(any(truths())?),
            Op::And => Value::truth(opposite(any(truths().map(opposite)))?),
            Op::Not => Value::truth(truth_of(&*arg(0)?).map(|truth| !truth)),
            Op::IsNull => Value::Bool(arg(0)?.is_null()),
            Op::IsTrue => Value::Bool(arg(0)?.is_true()),
            Op::IsDistinct => Value::Bool(arg(0)? != arg(1)?),
            Op::Coalesce => {
                let found = args().find(|value| !value.as_ref().is_ok_and(|value| value.is_null()));
                found.transpose()?.map_or(Value::Null, Cow::into_owned)
            }
            Op::Checked if *arg(1)? == Value::Bool(false) => return Err(Fault),
            Op::Checked => arg(0)?.into_owned(),
            Op::Case => {
                let mut place = 0;
                while place + 1 < self.args.len() && !arg(place)?.is_true() {
                    place += 2;
                }
                arg((place + 1).min(self.args.len() - 1))?.into_owned()
            }
            Op::Step(step) => step.apply(&*arg(0)?)?,
            Op::Test(test) => Value::truth(test.apply(&*arg(0)?, &*arg(1)?, &run.fuel)?),
            Op::Any(test) => match (arg(0)?, &*arg(1)?) {
                (value, Value::Array(array)) => {
                    run.fuel.burn(array.len() / 8)?;
                    Value::truth(any(array.iter().map(|it| test.apply(&value, it, &run.fuel)))?)
                }
                _ => Value::Null,
            },
            Op::Among(values) => match arg(0)? {
                _ if values.is_empty() => Value::Bool(false),
                value if value.is_null() => Value::Null,
                value if values.binary_search(&value).is_ok() => Value::Bool(true),
                // Null sorts first.
                _ => Value::truth((!values[0].is_null()).then_some(false)),
            },
            Op::Array => {
                Value::Array(args().map(|it| it.map(Cow::into_owned)).collect::<Result<_, _>>()?)
            }
            Op::Concat => {
                let arrays = args().collect::<Result<Vec<_>, _>>()?;
                Value::Array(arrays.iter().flat_map(|array| array.elements()).cloned().collect())
            }
            Op::NullIfEmpty => Some(arg(0)?.into_owned())
                .filter(|it| !it.elements().is_empty())
                .unwrap_or(Value::Null),
            Op::Single => match arg(0)?.elements() {
                [] => Value::Null,
                [first, rest @ ..] if rest.iter().all(|other| other == first) => first.clone(),
                _ => return Err(Fault),
            },
            Op::Failed(_) | Op::Placeholder | Op::Count(_) | Op::Query(_) => return Err(Fault),
            Op::Lookup(lookup) => self.look_up(*lookup, frame, run)?,
            op => strict(op, &*arg(0)?, &*arg(1)?, &run.fuel)?,
        })
    }

    fn look_up(
        &self,
        lookup: Lookup,
        frame: Option<&Frame<'_>>,
        run: &Run<'_>,
    ) -> Result<Value, Fault> {
        let [output, condition, key @ ..] = self.args.as_slice() else { return Err(Fault) };
        let key = key.iter().map(|part| part.value_in(frame, run).map(Cow::into_owned));
        let key: Vec<Value> = key.collect::<Result<_, _>>()?;
        let (mut values, mut outcome, cost) =
            (Vec::new(), Ok(Value::Bool(false)), condition.all().count());
        for row in run.sets.get(lookup.set).ok_or(Fault)?.rows(&key) {
            run.fuel.burn(cost - 1)?;
            let frame = Some(&Frame { range: lookup.range, row, outer: frame });
            match (condition.value_in(frame, run).map(|it| it.is_true()), lookup.gives_values) {
                (Ok(true), false) => return Ok(Value::Bool(true)),
                (Ok(true), true) => values.push(output.value_in(frame, run)?.into_owned()),
                (Ok(false), _) => {}
                (Err(fault), _) => outcome = Err(fault),
            }
        }
        outcome.map(|none| if lookup.gives_values { Value::Array(values) } else { none })
    }
}

impl Test {
    fn apply(self, left: &Value, right: &Value, fuel: &Fuel) -> Truth {
        Ok(match (self, left, right) {
            (_, Value::Null, _) | (_, _, Value::Null) => None,
            (Test::Compare(ordering, holds), ..) => Some((left.cmp(right) == ordering) == holds),
            (Test::Like(holds), Value::Text(value), Value::Text(pattern)) => {
                Some(text::like(value, pattern, fuel)? == holds)
            }
            (Test::Like(_), ..) => return Err(Fault),
        })
    }
}

/// Operators of two operands, whose result is null if either is.
fn strict(op: &Op, left: &Value, right: &Value, fuel: &Fuel) -> Result<Value, Fault> {
    Ok(match (op, left, right) {
        (_, Value::Null, _) | (_, _, Value::Null) => Value::Null,
        (Op::Overlaps | Op::Contains, Value::Array(held), Value::Array(wanted)) => {
            let held: HashSet<&Value> = held.iter().filter(|it| !it.is_null()).collect();
            let mut found = wanted.iter().map(|it| held.contains(it));
            Value::Bool(if matches!(op, Op::Overlaps) {
                found.any(|it| it)
            } else {
                found.all(|it| it)
            })
        }
        (Op::JsonGet, Value::Json(whole), key) => json::get(whole, key)?,
        (Op::JsonPath, Value::Json(whole), path) => json::at_path(whole, path.elements())?,
        (Op::JsonHas { needs_all }, Value::Json(whole), names) => {
            let held = json::keys(whole)?;
            let names = names.elements().iter().filter(|name| !name.is_null());
            let mut found =
                names.map(|name| matches!(name, Value::Text(name) if held.contains(name)));
            Value::Bool(if *needs_all { found.all(|it| it) } else { found.any(|it| it) })
        }
        (Op::JsonContains, Value::Json(whole), Value::Json(part)) => {
            Value::Bool(json::contains(whole, part, fuel)?)
        }
        _ => return Err(Fault),
    })
}

fn truth_of(value: &Value) -> Option<bool> {
    if let Value::Bool(truth) = value { Some(*truth) } else { None }
}

/// One true operand outweighs a fault in another. Postgres evaluates them in an order of its own,
/// and a row that a policy hides must not show itself by making a `where` fail.
fn any(truths: impl Iterator<Item = Truth>) -> Truth {
    let mut outcome = Ok(Some(false));
    for truth in truths {
        match truth {
            Ok(Some(true)) => return truth,
            Ok(Some(false)) => {}
            _ => outcome = outcome.and(truth),
        }
    }
    outcome
}
