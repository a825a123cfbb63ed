//! A typed condition. Every implicit cast is spelled out, and every constant is a value.

use super::node::{Field, NODE_BYTES, RangeId, TableSource};
use super::value::{Conversion, Value};
use crate::protocol::ProtocolError;
use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Fewer comparisons than this are as quick as a lookup.
const MIN_LIST_LENGTH: usize = 4;

#[derive(Debug, Clone)]
pub struct Expr {
    pub op: Op,
    pub args: Vec<Expr>,
}

#[derive(Debug, Clone)]
pub enum Op {
    Value(Value),
    /// A constant on which Postgres raised an error. A constant guard may yet drop it.
    Failed(ProtocolError),
    /// A constant that would come from claims, where there are none to go by.
    Placeholder,
    Column(Arc<Field>),
    And,
    Or,
    Not,
    IsNull,
    IsTrue,
    IsDistinct,
    Coalesce,
    /// A value, and a test that makes it a fault by being false.
    Checked,
    /// Conditions and results in turn, then the default.
    Case,
    Conversion(Conversion),
    Test(Test),
    /// A value and an array.
    Any(Test),
    /// `= ANY` of a constant array, whose values are in order and each there once.
    Among(Arc<Vec<Value>>),
    Array,
    Concat,
    NullIfEmpty,
    /// The one value of a subquery's array, which has no other.
    Single,
    Overlaps,
    Contains,
    JsonGet,
    JsonPath,
    /// Some, or all, of the keys in an array.
    JsonHas {
        needs_all: bool,
    },
    JsonContains,
    /// Of rows, given only whether there are any. With its place, for messages.
    Count(Arc<str>),
    /// An output, then conditions. The planner turns it into lookups.
    Query(Query),
    /// An output, a condition, then the key. The first two see the row that was found.
    Lookup(Lookup),
}

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Test {
    /// Holds if the ordering is the one given, or, with `false`, if it is not.
    Compare(Ordering, bool),
    Like(bool),
}

#[derive(Debug, Clone)]
pub struct Query {
    pub ranges: Vec<(RangeId, TableSource)>,
    pub mode: Mode,
    /// For messages.
    pub place: Arc<str>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Exists,
    /// The output is a comparison; true if it is for some row, else null if it is for some.
    Any,
    /// An array of the outputs.
    Values,
}

#[derive(Debug, Clone, Copy)]
pub struct Lookup {
    pub set: usize,
    pub range: RangeId,
    pub gives_values: bool,
}

impl Test {
    pub const EQUAL: Test = Test::Compare(Ordering::Equal, true);

    pub fn of(operator: &str) -> Option<Test> {
        Some(match operator {
            "=" | "<>" => Test::Compare(Ordering::Equal, operator == "="),
            "<" | ">=" => Test::Compare(Ordering::Less, operator == "<"),
            ">" | "<=" => Test::Compare(Ordering::Greater, operator == ">"),
            "~~" | "~~*" => Test::Like(true),
            "!~~" | "!~~*" => Test::Like(false),
            _ => return None,
        })
    }

    pub fn opposite(self) -> Test {
        match self {
            Test::Compare(ordering, holds) => Test::Compare(ordering, !holds),
            Test::Like(holds) => Test::Like(!holds),
        }
    }
}

/// Once it is planned, all that decides its value, apart from the sets that it looks into.
impl Hash for Expr {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        for Expr { op, args } in self.all() {
            (std::mem::discriminant(op), args.len()).hash(hasher);
            match op {
                // Equal numbers can print differently.
                Op::Value(value) => format!("{value:?}").hash(hasher),
                Op::Column(field) => field.hash(hasher),
                Op::Conversion(step) => step.hash(hasher),
                Op::Test(test) | Op::Any(test) => test.hash(hasher),
                Op::Among(values) => values.hash(hasher),
                Op::JsonHas { needs_all } => needs_all.hash(hasher),
                Op::Lookup(lookup) => (lookup.range, lookup.gives_values).hash(hasher),
                _ => {}
            }
        }
    }
}

impl From<Value> for Expr {
    fn from(value: Value) -> Expr {
        Expr { op: Op::Value(value), args: Vec::new() }
    }
}

impl From<bool> for Expr {
    fn from(truth: bool) -> Expr {
        Value::Bool(truth).into()
    }
}

impl Op {
    /// Works out at once whatever constants decide.
    pub fn of(self, args: impl Into<Vec<Expr>>) -> Expr {
        let expr = Expr { op: self, args: args.into() };
        let is_constant =
            !expr.args.is_empty() && expr.args.iter().all(|arg| arg.value().is_some());
        match &expr.op {
            Op::And => expr.junction(false),
            Op::Or => expr.junction(true),
            Op::Case => expr.case(),
            Op::Count(_) | Op::Query(_) | Op::Lookup(_) => expr,
            // Moved rather than copied, since a list can be long.
            Op::Array if is_constant => {
                let values = expr.args.into_iter().filter_map(Expr::into_value);
                Value::Array(values.collect()).into()
            }
            _ if is_constant => {
                expr.constant().map(|value| value.into_owned().into()).unwrap_or(expr)
            }
            Op::Any(Test::EQUAL) if matches!(expr.args[1].value(), Some(Value::Array(_))) => {
                expr.among()
            }
            _ => expr,
        }
    }
}

impl Expr {
    pub fn value(&self) -> Option<&Value> {
        if let Op::Value(value) = &self.op { Some(value) } else { None }
    }

    fn into_value(self) -> Option<Value> {
        if let Op::Value(value) = self.op { Some(value) } else { None }
    }

    /// Its weight with that of its arguments.
    pub fn size(&self) -> usize {
        self.all().map(Expr::weight).sum()
    }

    /// What a copy of it costs, without its arguments.
    pub fn weight(&self) -> usize {
        1 + self.value().map_or(0, |value| {
            value.elements().iter().map(|element| 1 + element.text_len()).sum::<usize>()
                / NODE_BYTES
        })
    }

    pub fn then(self, step: Conversion) -> Expr {
        Op::Conversion(step).of([self])
    }

    pub fn negated(self) -> Expr {
        Op::Not.of([self])
    }

    /// Whether it is its first argument, with false for null.
    pub fn is_or_false(&self) -> bool {
        match (&self.op, self.args.as_slice()) {
            (Op::Coalesce, [_, default]) => default.value() == Some(&Value::Bool(false)),
            (op, _) => matches!(op, Op::IsTrue),
        }
    }

    pub fn conjuncts(self) -> Vec<Expr> {
        if matches!(self.op, Op::And) { self.args } else { vec![self] }
    }

    /// Itself and every expression below it.
    pub fn all(&self) -> impl Iterator<Item = &Expr> {
        let mut pending = vec![self];
        std::iter::from_fn(move || {
            let expr = pending.pop()?;
            pending.extend(&expr.args);
            Some(expr)
        })
    }

    pub fn fields(&self, range: RangeId) -> impl Iterator<Item = &Arc<Field>> {
        self.all().filter_map(move |expr| match &expr.op {
            Op::Column(field) if field.range == range => Some(field),
            _ => None,
        })
    }

    pub fn mentions(&self, range: RangeId) -> bool {
        self.fields(range).next().is_some()
    }

    /// The sets that it looks into.
    pub fn sets(&self) -> impl Iterator<Item = usize> {
        self.all().filter_map(|expr| {
            if let Op::Lookup(lookup) = expr.op { Some(lookup.set) } else { None }
        })
    }

    /// The ranges whose rows it needs from outside.
    pub fn free_ranges(&self) -> BTreeSet<RangeId> {
        let mut ranges = BTreeSet::new();
        self.add_free_ranges(&mut ranges);
        ranges
    }

    fn add_free_ranges(&self, ranges: &mut BTreeSet<RangeId>) {
        let add_those_of_args = |ranges: &mut BTreeSet<RangeId>| {
            super::with_stack(|| self.args.iter().for_each(|arg| arg.add_free_ranges(ranges)));
        };
        match &self.op {
            Op::Column(field) => drop(ranges.insert(field.range)),
            Op::Query(query) => {
                let mut inner = BTreeSet::new();
                add_those_of_args(&mut inner);
                for (own, _) in &query.ranges {
                    inner.remove(own);
                }
                ranges.extend(inner);
            }
            _ => add_those_of_args(ranges),
        }
    }

    pub fn can_fault(&self) -> bool {
        self.all().any(|expr| match &expr.op {
            Op::Conversion(step) => step.can_fault(),
            // These can run out of fuel.
            Op::Lookup(_) => expr.args[1].value().is_none(),
            op => matches!(
                op,
                Op::Test(Test::Like(_))
                    | Op::Any(_)
                    | Op::Checked
                    | Op::Single
                    | Op::JsonContains
                    | Op::JsonPath
            ),
        })
    }

    /// `AND` or `OR`, which one operand with the value `deciding` settles.
    fn junction(self, deciding: bool) -> Expr {
        let Expr { op, args } = self;
        let mut operands = Vec::new();
        for arg in args {
            match &arg.op {
                Op::Value(Value::Bool(truth)) if *truth == deciding => return arg,
                Op::Value(Value::Bool(_)) => {}
                Op::And if !deciding => operands.extend(arg.args),
                Op::Or if deciding => operands.extend(arg.args),
                _ => operands.push(arg),
            }
        }
        match operands.len() {
            0 | 1 => operands.pop().unwrap_or((!deciding).into()),
            _ => {
                operands.shrink_to_fit();
                Expr { op, args: operands }
            }
        }
    }

    fn case(self) -> Expr {
        let (mut rest, mut args) = (self.args.into_iter(), Vec::new());
        while let Some(first) = rest.next() {
            match (rest.next(), first.value()) {
                (None, _) => args.push(first),
                (Some(result), None) => args.extend([first, result]),
                (Some(result), Some(Value::Bool(true))) => {
                    args.push(result);
                    break;
                }
                (Some(_), Some(_)) => {}
            }
        }
        if args.len() == 1 { args.remove(0) } else { Expr { op: Op::Case, args } }
    }

    fn among(mut self) -> Expr {
        let Some(Value::Array(mut values)) = self.args.pop().and_then(Expr::into_value) else {
            unreachable!("its caller has seen the array");
        };
        values.sort_unstable();
        values.dedup();
        values.shrink_to_fit();
        Expr { op: Op::Among(Arc::new(values)), ..self }
    }
}

/// Among the operands of an `OR`, turns each long run of `a = 1`, `a = 2`, … into one list.
pub fn as_lists(tests: Vec<Expr>) -> Vec<Expr> {
    fn compared(test: &Expr) -> Option<&Arc<Field>> {
        match (&test.op, test.args.as_slice()) {
            (Op::Test(Test::EQUAL), [Expr { op: Op::Column(field), .. }, other]) => {
                other.value().and(Some(field))
            }
            _ => None,
        }
    }
    let is_alike =
        |left: &Expr, right: &Expr| compared(left).is_some() && compared(left) == compared(right);
    let lengths = Vec::from_iter(tests.chunk_by(is_alike).map(<[Expr]>::len));
    let (mut tests, mut merged) = (tests.into_iter(), Vec::new());
    for length in lengths {
        let mut run = Vec::from_iter(tests.by_ref().take(length));
        if length >= MIN_LIST_LENGTH {
            let values = Vec::from_iter(run.iter_mut().filter_map(|test| test.args.pop()));
            run = vec![Op::Any(Test::EQUAL).of([run[0].args.remove(0), Op::Array.of(values)])];
        }
        merged.extend(run);
    }
    merged
}
