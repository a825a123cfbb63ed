//! Evaluates an [`Expr`] on a row, with SQL's three truth values.

use super::expr::{Expr, Lookup, Op, Test};
use super::kind::Kind;
use super::level::Level;
use super::node::{Field, RangeId};
use super::parents::ParentsAt;
use super::set::Set;
use super::value::{Conversion, Fault, Fuel, Value, each_element, json, text};
use crate::log::Row;
use std::borrow::Cow;
use std::cmp::Ordering;
use std::collections::HashSet;

/// The current row of a range, and those of the ranges around it.
pub struct Frame<'a> {
    pub range: RangeId,
    pub row: Row<'a>,
    pub outer: Option<&'a Frame<'a>>,
}

/// What lookups find their rows in.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub plans: &'a [Level],
    pub sets: &'a [Option<Set>],
    pub parents: ParentsAt<'a>,
}

type Truth = Result<Option<bool>, Fault>;

/// Each mention of a column parses it again, so one evaluation may read only so many large values.
pub const MAX_LARGE_READS: usize = 64;
const LARGE_VALUE_BYTES: usize = 256 << 10;

impl Field {
    /// `None` for SQL's null.
    pub fn json<'r>(&self, row: Row<'r>) -> Result<Option<&'r str>, Fault> {
        let json = row.value(&self.label, self.position).ok_or(Fault)?;
        json.map(|json| std::str::from_utf8(json).map_err(|_| Fault)).transpose()
    }

    pub fn parse(&self, json: Option<&str>) -> Result<Value, Fault> {
        json.map_or(Ok(Value::Null), |json| Value::from_json(json, &self.kind))
    }

    /// Visits the value after `steps`, or each element if it is an array, and keeps none of them.
    pub fn each_value<'s>(
        &self,
        json: Option<&str>,
        steps: impl Iterator<Item = &'s Conversion> + Clone,
        mut visit: impl FnMut(Value),
    ) -> Result<(), Fault> {
        let mut visit = |value: Value| {
            steps.clone().try_fold(value, |value, step| step.apply(&value)).map(&mut visit)
        };
        match (json, self.kind.element()) {
            (Some(array), Some(kind)) if self.kind.is_readable() => {
                each_element(array, kind, &mut visit)
            }
            _ => visit(self.parse(json)?),
        }
    }

    pub fn has_parts(&self) -> bool {
        matches!(self.kind, Kind::Array(_) | Kind::Jsonb)
    }
}

impl<'a> Frame<'a> {
    fn row_of(&self, field: &Field) -> Option<Row<'a>> {
        let mut frames = std::iter::successors(Some(self), |frame| frame.outer);
        Some(frames.find(|frame| frame.range == field.range)?.row)
    }
}

/// One evaluation.
struct Run<'a> {
    scope: Scope<'a>,
    fuel: Fuel,
    large_reads: Fuel,
}

impl<'a> Run<'a> {
    /// Those with this key that a set would have, if it were held.
    fn parents(&self, set: usize, key: &[Value]) -> Result<Vec<Row<'a>>, Fault> {
        let (plan, mut rows) = (&self.scope.plans[set], Vec::new());
        for row in self.scope.parents.rows(plan.join.as_ref().ok_or(Fault)?, key)? {
            let frame = Frame { range: plan.range, row, outer: None };
            if plan.filter.value_in(Some(&frame), self)?.is_true() {
                rows.push(row);
            }
        }
        Ok(rows)
    }

    fn read<'r>(&self, field: &Field, frame: Option<&Frame<'r>>) -> Result<Option<&'r str>, Fault> {
        let frame = frame.ok_or(Fault)?;
        let json = field.json(frame.row_of(field).ok_or(Fault)?)?;
        // Within a lookup, each row of the set has paid already.
        if frame.outer.is_none() && json.is_some_and(|json| json.len() > LARGE_VALUE_BYTES) {
            self.large_reads.burn(1)?;
        }
        Ok(json)
    }
}

impl Expr {
    pub fn holds(&self, frame: Option<&Frame<'_>>, scope: Scope<'_>) -> Result<bool, Fault> {
        Ok(self.evaluate(frame, scope)?.is_true())
    }

    pub fn constant(&self) -> Result<Cow<'_, Value>, Fault> {
        self.evaluate(None, Scope { plans: &[], sets: &[], parents: ParentsAt::none() })
    }

    pub fn evaluate(
        &self,
        frame: Option<&Frame<'_>>,
        scope: Scope<'_>,
    ) -> Result<Cow<'_, Value>, Fault> {
        let entries: usize = scope.sets.iter().flatten().map(|set| set.size().entries).sum();
        let fuel = Fuel::for_input(entries + frame.map_or(0, |frame| frame.row.json_bytes()));
        self.value_in(frame, &Run { scope, fuel, large_reads: Fuel::new(MAX_LARGE_READS) })
    }

    fn value_in(&self, frame: Option<&Frame<'_>>, run: &Run<'_>) -> Result<Cow<'_, Value>, Fault> {
        match &self.op {
            Op::Value(value) => Ok(Cow::Borrowed(value)),
            Op::Column(field) => field.parse(run.read(field, frame)?).map(Cow::Owned),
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
            Op::Conversion(step) => step.apply(&*arg(0)?)?,
            Op::Test(test) => Value::truth(test.apply(&*arg(0)?, &*arg(1)?, &run.fuel)?),
            Op::Any(test) => match &self.operands(frame, run)?.each_ref().map(Cow::as_ref) {
                [value, Value::Array(array)] => {
                    run.fuel.burn(array.len() / 8)?;
                    Value::truth(any(array
                        .iter()
                        .map(|element| test.apply(value, element, &run.fuel)))?)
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
                Value::Array(args().map(|arg| arg.map(Cow::into_owned)).collect::<Result<_, _>>()?)
            }
            Op::Concat => {
                let arrays = args().collect::<Result<Vec<_>, _>>()?;
                Value::Array(arrays.iter().flat_map(|array| array.elements()).cloned().collect())
            }
            Op::NullIfEmpty => Some(arg(0)?.into_owned())
                .filter(|array| !array.elements().is_empty())
                .unwrap_or(Value::Null),
            Op::Single => match arg(0)?.elements() {
                [] => Value::Null,
                [first, rest @ ..] if rest.iter().all(|other| other == first) => first.clone(),
                _ => return Err(Fault),
            },
            Op::Failed(_) | Op::Placeholder | Op::Count(_) | Op::Query(_) => return Err(Fault),
            Op::Lookup(lookup) => self.look_up(*lookup, frame, run)?,
            op => {
                let [left, right] = self.operands(frame, run)?;
                strict(op, &left, &right, &run.fuel)?
            }
        })
    }

    /// An operator that only asks which elements are equal gets a long array cut down.
    fn operands(
        &self,
        frame: Option<&Frame<'_>>,
        run: &Run<'_>,
    ) -> Result<[Cow<'_, Value>; 2], Fault> {
        let [left, right] = self.args.as_slice() else { return Err(Fault) };
        let asks_equality = matches!(
            self.op,
            Op::Overlaps | Op::Contains | Op::Any(Test::Compare(Ordering::Equal, _))
        );
        if asks_equality && let Some(array) = left.long_array(frame) {
            let right = right.value_in(frame, run)?;
            return Ok([Cow::Owned(array.cut_down_to(&right, frame, run)?), right]);
        }
        let left = left.value_in(frame, run)?;
        let right = match right.long_array(frame) {
            Some(array) if asks_equality => Cow::Owned(array.cut_down_to(&left, frame, run)?),
            _ => right.value_in(frame, run)?,
        };
        Ok([left, right])
    }

    fn long_array(&self, frame: Option<&Frame<'_>>) -> Option<LongArray<'_>> {
        match &self.op {
            Op::Conversion(step) => {
                let mut array = self.args[0].long_array(frame)?;
                array.steps.push(step);
                Some(array)
            }
            Op::Column(field) if field.kind.element().is_some() => {
                let json = frame?.row_of(field)?.value(&field.label, field.position)??;
                (json.len() > LARGE_VALUE_BYTES).then(|| LongArray { field, steps: Vec::new() })
            }
            _ => None,
        }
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
        let held = run.scope.sets.get(lookup.set).ok_or(Fault)?;
        let fetched = if held.is_none() { run.parents(lookup.set, &key)? } else { Vec::new() };
        for row in held.iter().flat_map(|set| set.rows(&key)).chain(fetched) {
            run.fuel.burn(cost - 1)?;
            let frame = Some(&Frame { range: lookup.range, row, outer: frame });
            match (condition.value_in(frame, run).map(|value| value.is_true()), lookup.gives_values)
            {
                (Ok(true), false) => return Ok(Value::Bool(true)),
                (Ok(true), true) => values.push(output.value_in(frame, run)?.into_owned()),
                (Ok(false), _) => {}
                (Err(fault), _) => outcome = Err(fault),
            }
        }
        outcome.map(|none| if lookup.gives_values { Value::Array(values) } else { none })
    }
}

/// A column, and the steps that each of its elements takes.
struct LongArray<'e> {
    field: &'e Field,
    steps: Vec<&'e Conversion>,
}

impl LongArray<'_> {
    /// Keeps what `other` has too, a null, and one element to stand for all the rest.
    fn cut_down_to(
        &self,
        other: &Value,
        frame: Option<&Frame<'_>>,
        run: &Run<'_>,
    ) -> Result<Value, Fault> {
        let mut wanted: HashSet<&Value> = other.elements().iter().chain([&Value::Null]).collect();
        let (mut kept, mut stand_in) = (HashSet::new(), None);
        let json = run.read(self.field, frame)?;
        self.field.each_value(json, self.steps.iter().copied(), |value| {
            if wanted.remove(&value) {
                kept.insert(value);
            } else if stand_in.is_none() && !kept.contains(&value) {
                stand_in = Some(value);
            }
        })?;
        Ok(Value::Array(kept.into_iter().chain(stand_in).collect()))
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
            let held: HashSet<&Value> = held.iter().filter(|element| !element.is_null()).collect();
            let mut found = wanted.iter().map(|element| held.contains(element));
            Value::Bool(if matches!(op, Op::Overlaps) {
                found.any(|is_found| is_found)
            } else {
                found.all(|is_found| is_found)
            })
        }
        (Op::JsonGet, Value::Json(whole), key) => json::get(whole, key)?,
        (Op::JsonPath, Value::Json(whole), path) => json::at_path(whole, path.elements())?,
        (Op::JsonHas { needs_all }, Value::Json(whole), names) => {
            let names = names.elements().iter().filter_map(|name| match name {
                Value::Text(name) => Some(name.as_str()),
                _ => None,
            });
            Value::Bool(json::has(whole, names.collect(), *needs_all)?)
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
