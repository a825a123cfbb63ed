//! Turns subqueries into lookups in sets.
//!
//! A set holds the rows of one table that pass those of its conditions which need no other row,
//! under the key by which it is compared with the outer row. A join nests, starting from the table
//! that the outer row is compared with, so the other tables become part of that one's condition.

use super::bind::located;
use super::expr::{Expr, Lookup, Mode, Op, Query, Test};
use super::level::{Level, distinct};
use super::node::{RangeId, TableSource};
use super::probe::Probe;
use super::value::{Conversion, Value};
use crate::protocol::{Code, ProtocolError};
use std::cell::Cell;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

const MAX_SETS: usize = 64;
const MAX_BOUNDS: usize = 16;
const VISITS_PER_STEP: usize = 4;
/// What rewriting a subquery may copy, however short the condition is.
const MAX_COPIED_PARTS: usize = 10_000;

pub struct Planner {
    /// Each comes after those that it looks into.
    pub sets: Vec<Level>,
    /// Tests of the subset's own row against constants, which every one of its rows passes.
    bounds: Vec<(Probe, Expr)>,
    spare_steps: usize,
    /// A join walks all that is within it, and so does each join around that one.
    spare_visits: usize,
    /// Copies wait while the first of them is planned, so they are counted when they are made.
    spare_copies: usize,
}

type Ranges = Vec<(RangeId, TableSource)>;

impl Planner {
    pub fn new(spare_steps: usize) -> Planner {
        Planner {
            sets: Vec::new(),
            bounds: Vec::new(),
            spare_steps,
            spare_visits: VISITS_PER_STEP * spare_steps,
            spare_copies: MAX_COPIED_PARTS + spare_steps / 2,
        }
    }

    pub fn plan_main(&mut self, test: Expr) -> Result<Expr, ProtocolError> {
        let bound = |test: &Expr| match (&test.op, test.args.as_slice()) {
            (Op::Among(_), [value])
            | (Op::Test(Test::EQUAL), [value, Expr { op: Op::Value(_), .. }]) => {
                Some((Probe::of(value, RangeId::MAIN)?, test.clone()))
            }
            _ => None,
        };
        let tests = test.conjuncts();
        self.bounds = tests.iter().filter_map(bound).take(MAX_BOUNDS).collect();
        self.plan(Op::And.of(tests), true)
    }

    /// `is_test` says that null counts as false here, which spares the sets that tell them apart.
    fn plan(&mut self, expr: Expr, is_test: bool) -> Result<Expr, ProtocolError> {
        self.spare_steps =
            self.spare_steps.checked_sub(expr.weight()).ok_or_else(super::too_many_parts)?;
        if self.sets.len() > MAX_SETS {
            return Err(Code::TooLarge
                .because(format!("a subset's subqueries need more than {MAX_SETS} sets")));
        }
        let expr = simplified(expr, is_test);
        let (or_false, Expr { op, mut args }) = (expr.is_or_false(), expr);
        super::with_stack(|| match op {
            Op::Failed(refusal) => Err(refusal),
            Op::Count(place) => {
                Err(refused(&place, "count() can be followed only where it is compared with zero"))
            }
            Op::Query(query) => {
                let output = args.remove(0);
                match query.mode {
                    Mode::Any => {
                        let cases = three_valued(&query, output, args);
                        let spare = self.spare_copies.checked_sub(cases.size());
                        self.spare_copies = spare.ok_or_else(super::too_many_parts)?;
                        self.plan(cases, false)
                    }
                    Mode::Exists | Mode::Values => self.join(query, output, args),
                }
            }
            op => {
                let last = args.len().saturating_sub(1);
                let planned = args.into_iter().enumerate().map(|(index, arg)| {
                    self.plan(
                        arg,
                        match op {
                            Op::And | Op::Or => is_test,
                            Op::Case => is_test || (index % 2 == 0 && index < last),
                            _ => or_false,
                        },
                    )
                });
                let planned = planned.collect::<Result<Vec<_>, _>>()?;
                Ok(op.of(planned))
            }
        })
    }

    fn join(
        &mut self,
        mut query: Query,
        output: Expr,
        conditions: Vec<Expr>,
    ) -> Result<Expr, ProtocolError> {
        let size = conditions.iter().chain([&output]).map(Expr::size).sum();
        self.spare_visits =
            self.spare_visits.checked_sub(size).ok_or_else(super::too_many_parts)?;
        let mut conditions = flattened(&mut query.ranges, conditions);
        let gives_values = query.mode == Mode::Values;
        if query.ranges.is_empty()
            || conditions
                .iter()
                .any(|condition| condition.value().is_some_and(|value| !value.is_true()))
        {
            let holds = if query.ranges.is_empty() { Op::And.of(conditions) } else { false.into() };
            let values = [holds.clone(), Op::Array.of([output]), Value::Array(Vec::new()).into()];
            return self.plan(
                if gives_values { Op::Case.of(values) } else { Op::IsTrue.of([holds]) },
                false,
            );
        }
        let (range, source) = query.ranges.remove(root(&query, &output, &conditions)?);
        let mut tied = Vec::from_iter(conditions.drain(..).map(|test| (test.free_ranges(), test)));
        while !query.ranges.is_empty() {
            let (ranges, theirs) = take_component(&mut query.ranges, &mut tied);
            let nested = Query { ranges, mode: Mode::Exists, place: query.place.clone() };
            let is_local = |condition: &Expr| {
                condition.free_ranges().iter().all(|free| *free == range || nested.has(*free))
            };
            // Without the conditions on outer rows it still narrows this set, to the user's own part.
            if !theirs.iter().all(is_local) {
                conditions.push(exists(
                    &nested,
                    theirs.iter().filter(|condition| is_local(condition)).cloned(),
                ));
            }
            conditions.push(exists(&nested, theirs));
        }
        let conditions = tied.into_iter().map(|(_, test)| test).chain(conditions);

        let (mut filter, mut key, mut sought, mut rest) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for mut condition in conditions {
            if condition.free_ranges().iter().all(|free| *free == range) {
                filter.push(condition);
            } else if let Some(inner) = key_side(&condition, range, &[]) {
                let (inner, outer) = (condition.args.remove(inner), condition.args.remove(0));
                if key.len() < MAX_BOUNDS {
                    filter.extend(self.bound_for(&outer, &inner));
                }
                key.push(self.plan(inner, false)?);
                sought.push(self.plan(outer, false)?);
            } else {
                rest.push(condition);
            }
        }
        let filter = self.plan(Op::And.of(filter), true)?;
        let on_row = [self.plan(output, false)?, self.plan(Op::And.of(rest), true)?];
        let kept = distinct(on_row.iter().flat_map(|expr| expr.fields(range)));
        self.sets.push(Level::new(source, range, filter, key, kept, query.place));
        let lookup = Lookup { set: self.sets.len() - 1, range, gives_values };
        Ok(Op::Lookup(lookup).of(on_row.into_iter().chain(sought).collect::<Vec<_>>()))
    }

    /// With `where project = 7`, only the memberships of that project matter.
    fn bound_for(&self, outer: &Expr, inner: &Expr) -> Option<Expr> {
        let probe = Probe::of(outer, RangeId::MAIN)?;
        let mut test = self.bounds.iter().find(|(bounded, _)| *bounded == probe)?.1.clone();
        test.args[0] = inner.clone();
        Some(test)
    }
}

impl Query {
    fn has(&self, range: RangeId) -> bool {
        self.ranges.iter().any(|(own, _)| *own == range)
    }
}

fn refused(place: &str, why: &str) -> ProtocolError {
    located(place, Code::Unsupported.because(why))
}

fn exists(query: &Query, conditions: impl IntoIterator<Item = Expr>) -> Expr {
    let args = std::iter::once(true.into()).chain(conditions.into_iter().flat_map(Expr::conjuncts));
    Op::Query(Query { mode: Mode::Exists, ..query.clone() }).of(args.collect::<Vec<_>>())
}

/// Writes `IN`, `= ANY` of an array of rows, and `count(*) > 0` as `EXISTS`, where that is the same.
fn simplified(expr: Expr, is_test: bool) -> Expr {
    if is_test && let Op::Query(query @ Query { mode: Mode::Any, .. }) = &expr.op {
        return exists(query, expr.args);
    }
    let rewritten = match (&expr.op, expr.args.as_slice()) {
        (Op::Any(test), [value, array]) if is_test => {
            let (size, copied) = (value.size(), Cell::new(0));
            among_rows(array, &|output| {
                let is_affordable = copied.replace(copied.get() + size) <= MAX_COPIED_PARTS;
                is_affordable.then(|| Op::Test(*test).of([value.clone(), output]))
            })
        }
        (Op::Test(Test::Compare(ordering, holds)), [left, right]) => {
            counting(left, *ordering, *holds, right)
                .or_else(|| counting(right, ordering.reverse(), *holds, left))
        }
        _ => None,
    };
    rewritten.or_else(|| is_test.then(|| through_key(&expr))?).unwrap_or(expr)
}

/// A test of a value that is looked up by a primary key is a join, whose other conditions then
/// narrow the set.
fn through_key(test: &Expr) -> Option<Expr> {
    matches!(test.op, Op::Test(_) | Op::Among(_)).then_some(())?;
    test.args.iter().enumerate().find_map(|(place, operand)| {
        let (mut steps, mut operand) = (Vec::new(), operand);
        while let Op::Conversion(step) = &operand.op {
            steps.push(step.clone());
            operand = &operand.args[0];
        }
        let found = operand.args.first().filter(|_| matches!(operand.op, Op::Single))?;
        let (Op::Query(query), [output, conditions @ ..]) = (&found.op, found.args.as_slice())
        else {
            return None;
        };
        let [(range, source)] = query.ranges.as_slice() else { return None };
        let is_fixed = |name: &String| {
            let mut sides = conditions.iter().filter_map(|condition| {
                Some(&condition.args[key_side(condition, *range, &[])?].op)
            });
            sides.any(|side| matches!(side, Op::Column(field) if field.name == *name))
        };
        source.table.key.iter().all(is_fixed).then_some(())?;
        let mut test = test.clone();
        test.args[place] = steps.into_iter().rfold(output.clone(), Expr::then);
        Some(exists(query, conditions.iter().cloned().chain([test])))
    })
}

fn counting(count: &Expr, ordering: Ordering, holds: bool, limit: &Expr) -> Option<Expr> {
    let is_some = match (ordering, limit.value()?) {
        (Ordering::Greater, Value::Int(0)) => holds,
        (Ordering::Equal, Value::Int(0)) | (Ordering::Less, Value::Int(1)) => !holds,
        _ => return None,
    };
    match (&count.op, count.args.first()?) {
        (Op::Conversion(Conversion::Cast(_, to)), count) if to.kind.is_integer() => {
            counting(count, ordering, holds, limit)
        }
        (Op::Count(_), exists) => {
            Some(if is_some { exists.clone() } else { exists.clone().negated() })
        }
        _ => None,
    }
}

fn among_rows(array: &Expr, test: &dyn Fn(Expr) -> Option<Expr>) -> Option<Expr> {
    match (&array.op, array.args.as_slice()) {
        (Op::Query(query), [output, conditions @ ..]) if query.mode == Mode::Values => {
            Some(exists(query, conditions.iter().cloned().chain([test(output.clone())?])))
        }
        (Op::Conversion(step), [inner]) => {
            among_rows(inner, &|output| test(output.then(step.clone())))
        }
        (Op::NullIfEmpty, [inner]) => among_rows(inner, test),
        (Op::Coalesce, [inner, default])
            if default.value().is_some_and(|value| value.elements().is_empty()) =>
        {
            among_rows(inner, test)
        }
        (Op::Concat, arms) => Some(
            Op::Or.of(arms.iter().map(|arm| among_rows(arm, test)).collect::<Option<Vec<_>>>()?),
        ),
        _ => None,
    }
}

/// `IN` where null matters, as under `NOT`.
fn three_valued(query: &Query, test: Expr, conditions: Vec<Expr>) -> Expr {
    let with = |more: Expr| exists(query, conditions.iter().cloned().chain([more]));
    let is_null = |expr: &Expr| Op::IsNull.of([expr.clone()]);
    let is_unknown = match (&test.op, test.args.as_slice()) {
        (Op::Test(_), [value, output]) => {
            Op::Or.of([Op::And.of([is_null(value), with(true.into())]), with(is_null(output))])
        }
        _ => with(is_null(&test)),
    };
    Op::Case.of([with(test), true.into(), is_unknown, Value::Null.into(), false.into()])
}

/// Pulls into the join each nested `EXISTS` that reaches past it, so that a key can be found there.
fn flattened(ranges: &mut Ranges, mut pending: Vec<Expr>) -> Vec<Expr> {
    let mut conditions = Vec::new();
    pending.reverse();
    while let Some(condition) = pending.pop() {
        let condition = simplified(condition, true);
        let is_own = |range: &RangeId| ranges.iter().any(|(own, _)| own == range);
        match &condition.op {
            Op::Query(nested)
                if nested.mode == Mode::Exists
                    && !condition.free_ranges().iter().all(is_own)
                    && !nested.ranges.iter().any(|(range, _)| is_own(range)) =>
            {
                ranges.extend(nested.ranges.iter().cloned());
                pending.extend(condition.args.into_iter().rev());
            }
            Op::Value(Value::Bool(true)) => {}
            _ => conditions.push(condition),
        }
    }
    conditions
}

/// The place of the range that has the output, or else best one that an outer row is compared with.
fn root(query: &Query, output: &Expr, conditions: &[Expr]) -> Result<usize, ProtocolError> {
    let (ranges, shown) = (&query.ranges, output.free_ranges());
    let mut showing = (0..ranges.len()).filter(|index| shown.contains(&ranges[*index].0));
    // For each range that a condition ties to an outer row, whether one does so by a key.
    let mut ties = BTreeMap::<RangeId, bool>::new();
    for condition in conditions {
        let free = condition.free_ranges();
        let own = Vec::from_iter(free.iter().copied().filter(|range| query.has(*range)));
        if own.len() < free.len() {
            let is_key = matches!(own[..], [only] if key_side(condition, only, ranges).is_some());
            own.into_iter().for_each(|range| *ties.entry(range).or_default() |= is_key);
        }
    }
    let rank = |index: &usize| ties.get(&ranges[*index].0);
    match (showing.next(), showing.next()) {
        (Some(index), None) => Ok(index),
        (Some(_), Some(_)) => {
            Err(refused(&query.place, "a subquery's value must come from one of its tables"))
        }
        _ => Ok((0..ranges.len()).rev().max_by_key(rank).unwrap_or_default()),
    }
}

/// Of an equality between this range alone and ranges that are not `inner`: this range's side.
fn key_side(condition: &Expr, range: RangeId, inner: &[(RangeId, TableSource)]) -> Option<usize> {
    let (Op::Test(Test::EQUAL), [left, right]) = (&condition.op, condition.args.as_slice()) else {
        return None;
    };
    let sides = [left.free_ranges(), right.free_ranges()];
    let is_outer = |free: &RangeId| *free != range && inner.iter().all(|(own, _)| own != free);
    (0..2).find(|side| {
        sides[*side] == BTreeSet::from([range]) && sides[1 - side].iter().all(is_outer)
    })
}

/// Takes a range, all that conditions connect with it, and those conditions. Each comes with
/// its free ranges.
fn take_component(
    ranges: &mut Ranges,
    conditions: &mut Vec<(BTreeSet<RangeId>, Expr)>,
) -> (Ranges, Vec<Expr>) {
    let (mut taken, mut theirs, mut next) = (vec![ranges.remove(0)], Vec::<Expr>::new(), 0);
    while let Some((range, _)) = taken.get(next) {
        let (free, found): (Vec<_>, Vec<_>) =
            conditions.extract_if(.., |(free, _)| free.contains(range)).unzip();
        let joined: BTreeSet<RangeId> = free.into_iter().flatten().collect();
        taken.extend(ranges.extract_if(.., |(range, _)| joined.contains(range)));
        theirs.extend(found);
        next += 1;
    }
    (taken, theirs)
}
