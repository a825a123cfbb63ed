//! Which rows a condition can hold for, as equalities. They feed the index of subsets, and narrow
//! what is read from Postgres.

use super::expr::{Expr, Op, Test};
use super::kind::Kind;
use super::node::{Field, RangeId};
use super::plan::is_or_false;
use super::set::{Key, Set};
use super::value::{Fault, Fuel, Step, Value};
use crate::log::Row;
use crate::postgres::Text;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// Each distinct probe is tried on every change, so their variety is kept small.
const MAX_PROBE_STEPS: usize = 2;

/// A column, or a simple function of one. An array stands for each of its elements.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Probe {
    field: Arc<Field>,
    steps: Vec<Step>,
}

pub enum Reach {
    /// In any row that passes, one of the probes has one of its values.
    Terms(HashMap<Probe, Vec<Value>>),
    /// Any row may pass.
    Unindexed,
    /// Every row does.
    Everything,
}

pub struct Survey<'a> {
    pub range: RangeId,
    pub sets: &'a [Set],
    /// Text that was written out, such as `'open'`, which many users' subsets will share.
    pub literals: &'a HashSet<Value>,
}

impl Probe {
    pub fn of(mut expr: &Expr, range: RangeId) -> Option<Probe> {
        let mut steps = Vec::new();
        loop {
            match &expr.op {
                Op::Column(field) if field.range == range => {
                    let field = Arc::new(Field { range: RangeId::MAIN, ..Field::clone(field) });
                    return Some(Probe { field, steps });
                }
                Op::Step(Step::Cast(_, to)) if !to.modifiers.is_empty() => return None,
                Op::Step(step) if steps.len() < MAX_PROBE_STEPS && !step.can_fault() => {
                    steps.insert(0, step.clone())
                }
                _ => return None,
            }
            expr = &expr.args[0];
        }
    }

    /// Visits its value, or an array's elements.
    pub fn read(&self, row: Row<'_>, bytes: &Fuel, visit: impl FnMut(Value)) -> Result<(), Fault> {
        let json = self.field.json(row)?;
        bytes.burn(json.map_or(0, str::len))?;
        self.field.each_value(json, self.steps.iter(), visit)
    }

    fn sql(&self, values: &[Value]) -> Option<String> {
        let mut sql = escape_identifier(&self.field.name);
        for step in &self.steps {
            sql = match step {
                Step::Cast(from, to) => format!("{sql}::{}::{}", from.sql(), to.sql()),
                Step::Lower(it) => format!(
                    "pg_catalog.lower({sql}::pg_catalog.text collate {})",
                    it.collation.sql_name()
                ),
                _ => return None,
            };
        }
        let (texts, kinds): (Vec<String>, Vec<Kind>) =
            values.iter().map(Value::sql).collect::<Option<_>>()?;
        let (kind, Text(array)) = (kinds.first()?, Text::array(texts));
        let array = format!("{}::{}[]", escape_literal(&array?), kind.sql());
        match self.field.kind.element() {
            Some(_) if self.steps.is_empty() => Some(format!("{sql}::{}[] && {array}", kind.sql())),
            Some(_) => None,
            None if *kind == Kind::Text => Some(format!("{sql}::pg_catalog.text = any ({array})")),
            None => Some(format!("{sql} = any ({array})")),
        }
    }
}

impl Reach {
    pub fn nothing() -> Reach {
        Reach::Terms(HashMap::new())
    }

    pub fn is_nothing(&self) -> bool {
        matches!(self, Reach::Terms(terms) if terms.is_empty())
    }

    pub fn or(self, other: Reach) -> Reach {
        match (self, other) {
            (Reach::Everything, _) | (_, Reach::Everything) => Reach::Everything,
            (Reach::Terms(mut terms), Reach::Terms(more)) => {
                more.into_iter()
                    .for_each(|(probe, values)| terms.entry(probe).or_default().extend(values));
                Reach::Terms(terms)
            }
            _ => Reach::Unindexed,
        }
    }

    /// A condition that every row within it passes.
    pub fn sql(&self) -> String {
        let Reach::Terms(terms) = self else { return "true".into() };
        let tests = terms.iter().map(|(probe, values)| probe.sql(values).unwrap_or("true".into()));
        tests.chain(["false".into()]).collect::<Vec<_>>().join(" or ")
    }

    fn of(probe: Probe, values: impl Iterator<Item = Value>) -> Reach {
        let values: Vec<Value> = values.filter(|value| !value.is_null()).collect();
        Reach::Terms((!values.is_empty()).then_some((probe, values)).into_iter().collect())
    }

    fn at_most(self) -> Reach {
        if let Reach::Everything = self { Reach::Unindexed } else { self }
    }
}

impl Survey<'_> {
    /// Fails if a part that depends on no row does.
    pub fn reach(&self, test: &Expr) -> Result<Reach, Fault> {
        super::with_stack(|| self.any_form(test))
    }

    /// The rows for which a lookup uses one of these keys.
    pub fn looking_for<'k>(
        &self,
        lookup: &Expr,
        keys: impl Iterator<Item = &'k Key> + Clone,
    ) -> Reach {
        let parts = lookup.args[2..].iter().enumerate();
        let reaches = parts.filter_map(|(index, part)| {
            Some(Reach::of(
                Probe::of(part, self.range)?,
                keys.clone().map(|key| key[index].clone()),
            ))
        });
        let unkeyed =
            || if keys.clone().next().is_none() { Reach::nothing() } else { Reach::Unindexed };
        self.narrowest(reaches).unwrap_or_else(unkeyed)
    }

    /// Goes by the column that is likely to be shared most widely, and then by the number of values.
    pub fn narrowest(&self, reaches: impl Iterator<Item = Reach>) -> Option<Reach> {
        let breadth = |(probe, values): (&Probe, &Vec<Value>)| match probe.field.kind.scalar() {
            Kind::Bool => 3,
            Kind::Enum(_) => 2,
            _ => usize::from(values.iter().any(|value| self.literals.contains(value))),
        };
        reaches.min_by_key(|reach| match reach {
            Reach::Terms(terms) => {
                (terms.iter().map(breadth).max(), terms.values().map(Vec::len).sum())
            }
            Reach::Unindexed => (Some(usize::MAX), 0),
            Reach::Everything => (Some(usize::MAX), 1),
        })
    }

    fn any_form(&self, test: &Expr) -> Result<Reach, Fault> {
        if let Some(value) = self.fixed(test)? {
            return Ok(if value.is_true() { Reach::Everything } else { Reach::nothing() });
        }
        let args = || test.args.iter().map(|arg| self.reach(arg));
        let equal_to = |expr: &Expr, value: Value| {
            Probe::of(expr, self.range)
                .map(|probe| Reach::of(probe, value.elements().iter().cloned()))
        };
        let reach = match (&test.op, test.args.as_slice()) {
            (Op::And, _) => self.narrowest(args().collect::<Result<Vec<_>, _>>()?.into_iter()),
            (Op::Or, _) => Some(args().try_fold(Reach::nothing(), |all, next| Ok(all.or(next?)))?),
            (Op::Case, args) => Some(self.case(args)?),
            (op, [inner, ..]) if is_or_false(op, &test.args) => Some(self.reach(inner)?),
            (Op::Column(_), _) => equal_to(test, Value::Bool(true)),
            (Op::Not, [inner]) if matches!(inner.op, Op::Column(_)) => {
                equal_to(inner, Value::Bool(false))
            }
            (Op::Among(values), [inner]) => {
                Probe::of(inner, self.range).map(|probe| Reach::of(probe, values.iter().cloned()))
            }
            (
                Op::Test(Test::EQUAL) | Op::Any(Test::EQUAL) | Op::Overlaps | Op::Contains,
                [left, right],
            ) => {
                let is_containing = matches!(test.op, Op::Contains);
                match (self.fixed(left)?, self.fixed(right)?) {
                    (_, Some(value)) if !(is_containing && value.elements().is_empty()) => {
                        equal_to(left, value)
                    }
                    (Some(value), _) if !is_containing => equal_to(right, value),
                    _ => None,
                }
            }
            _ => None,
        };
        Ok(reach.or_else(|| self.needing_a_row(test, true)).unwrap_or(Reach::Unindexed))
    }

    fn case(&self, args: &[Expr]) -> Result<Reach, Fault> {
        let ((branches, default), mut reach) = (args.as_chunks::<2>(), Reach::nothing());
        let mut is_first = true;
        for [condition, result] in branches {
            match self.fixed(condition)? {
                Some(value) if value.is_true() && is_first => return self.reach(result),
                Some(value) if !value.is_true() => {}
                _ => {
                    let both = [self.reach(condition)?, self.reach(result)?];
                    reach = reach.or(self.narrowest(both.into_iter()).unwrap_or(Reach::Unindexed));
                    is_first = false;
                }
            }
        }
        let reach = reach.or(default.first().map_or(Ok(Reach::nothing()), |it| self.reach(it))?);
        Ok(if is_first { reach } else { reach.at_most() })
    }

    /// For an expression that is null, or as a test false, unless some lookup finds a row.
    fn needing_a_row(&self, expr: &Expr, is_test: bool) -> Option<Reach> {
        let keys_of =
            |lookup: &Expr, set: usize| Some(self.looking_for(lookup, self.sets.get(set)?.keys()));
        match (&expr.op, expr.args.as_slice()) {
            (Op::Lookup(lookup), _) if is_test => keys_of(expr, lookup.set),
            (Op::Single, [found @ Expr { op: Op::Lookup(lookup), .. }]) => {
                keys_of(found, lookup.set)
            }
            (Op::Not, [Expr { op: Op::IsNull, args }]) if is_test => {
                self.needing_a_row(&args[0], false)
            }
            (Op::Among(_), [value]) if is_test => self.needing_a_row(value, false),
            (Op::Test(_) | Op::Step(_), args) => {
                args.iter().find_map(|arg| self.needing_a_row(arg, false))
            }
            _ => None,
        }
    }

    /// The value of an expression that does not depend on the row.
    fn fixed(&self, expr: &Expr) -> Result<Option<Value>, Fault> {
        let value = (!expr.mentions(self.range)).then(|| expr.evaluate(None, self.sets));
        Ok(value.transpose()?.map(|value| value.into_owned()))
    }
}
