//! Picks the operator that Postgres would, and converts the operands for it.

use super::collation::Derivation;
use super::{Stop, Typed, Typer, require_readable, unsupported};
use crate::filter::expr::{Expr, Op, Test};
use crate::filter::kind::Kind;
use crate::filter::node::{Form, Node};
use crate::filter::value::{Conversion, Value};
use crate::protocol::Code;
use std::cmp::Ordering;

impl Typer<'_> {
    pub(super) fn apply(&mut self, form: &Form, mut args: Vec<Typed>) -> Result<Typed, Stop> {
        match form {
            Form::Coalesce => self.alike(args, |args| Op::Coalesce.of(args)),
            Form::Array => match self.alike(args, |args| Op::Array.of(args))? {
                Typed { kind: Some(Kind::Array(_)), .. } => {
                    Err(unsupported("an array of arrays cannot be followed".into()))
                }
                array => Ok(Typed { kind: array.kind.map(Kind::array), ..array }),
            },
            Form::Case => self.case(args),
            Form::Call(name) if name == "lower" && args.len() == 1 => {
                let text = self.text(args.remove(0), "lower")?;
                let lowered = text.expr.then(Conversion::Lower(self.folding(&text.collation)?));
                Ok(Typed { expr: lowered, ..text })
            }
            _ => match <[Typed; 2]>::try_from(args) {
                Ok([left, right]) => self.binary(form, left, right),
                Err(_) => Err(not_on_columns(form)),
            },
        }
    }

    fn binary(&mut self, form: &Form, left: Typed, right: Typed) -> Result<Typed, Stop> {
        let is_json = |operand: &Typed| operand.kind == Some(Kind::Jsonb);
        let expr = match *form {
            Form::Operator(operator) if Test::of(operator).is_some() => {
                self.test(operator, left, right)?
            }
            Form::IsDistinct => Op::IsDistinct.of(self.operands("=", left, right, false)?),
            Form::Quantified { operator, is_all } => {
                self.quantified(operator, is_all, left, right)?
            }
            Form::NullIf => return self.null_if(left, right),
            Form::Operator("<@") => return self.binary(&Form::Operator("@>"), right, left),
            Form::Operator("@>") if is_json(&left) || is_json(&right) => Op::JsonContains.of([
                self.exactly(left, Kind::Jsonb, "@>")?,
                self.exactly(right, Kind::Jsonb, "@>")?,
            ]),
            Form::Operator("@>") => Op::Contains.of(self.arrays("@>", left, right)?),
            Form::Operator("&&") => Op::Overlaps.of(self.arrays("&&", left, right)?),
            Form::Operator(operator @ ("?" | "?|" | "?&")) => {
                let keys = match operator {
                    "?" => self.text(right, operator)?.expr,
                    _ => self.exactly(right, Kind::Text.array(), operator)?,
                };
                Op::JsonHas { needs_all: operator == "?&" }
                    .of([self.exactly(left, Kind::Jsonb, operator)?, keys])
            }
            Form::Operator(operator @ ("->" | "->>" | "#>" | "#>>")) => {
                let collation = right.collation.clone();
                let (get, key) = match right.kind {
                    _ if operator.starts_with('#') => {
                        (Op::JsonPath, self.exactly(right, Kind::Text.array(), operator)?)
                    }
                    Some(Kind::Int2 | Kind::Int4) => (Op::JsonGet, right.expr),
                    _ => (Op::JsonGet, self.text(right, operator)?.expr),
                };
                let found = get.of([self.exactly(left, Kind::Jsonb, operator)?, key]);
                return Ok(match operator {
                    "->" | "#>" => Typed::new(found, Kind::Jsonb),
                    _ => Typed::new(found.then(Conversion::JsonText), Kind::Text).under(collation),
                });
            }
            _ => return Err(not_on_columns(form)),
        };
        Ok(Typed::truth(expr))
    }

    pub(super) fn test(
        &mut self,
        operator: &'static str,
        left: Typed,
        right: Typed,
    ) -> Result<Expr, Stop> {
        let test = Test::of(operator).ok_or_else(|| not_on_columns(&Form::Operator(operator)))?;
        Ok(Op::Test(test).of(self.operands(operator, left, right, false)?))
    }

    pub(super) fn quantified(
        &mut self,
        operator: &'static str,
        is_all: bool,
        value: Typed,
        array: Typed,
    ) -> Result<Expr, Stop> {
        let test = Test::of(operator).ok_or_else(|| not_on_columns(&Form::Operator(operator)))?;
        let operands = self.operands(operator, value, array, true)?;
        Ok(if is_all {
            Op::Any(test.opposite()).of(operands).negated()
        } else {
            Op::Any(test).of(operands)
        })
    }

    /// Postgres gives two or more constants one type together with the value, and compares with
    /// every other item by itself. For `real` and `char(n)` the two ways differ.
    pub(super) fn in_list(&mut self, args: &[Node]) -> Result<Typed, Stop> {
        let mut constants = self.each(args)?;
        let value = constants.remove(0);
        let mut are_constant = args[1..].iter().map(Node::is_constant);
        let mut singles =
            Vec::from_iter(constants.extract_if(.., |_| are_constant.next() == Some(false)));
        let mut tests = Vec::new();
        let kind = common_kind(std::iter::once(&value).chain(&constants));
        match kind
            .ok()
            .filter(|kind| constants.len() > 1 && kind.element().is_none() && *kind != Kind::Jsonb)
        {
            Some(kind) => {
                let collation = Derivation::among(&constants);
                let cast = |typed| Ok(self.cast(typed, &kind.clone().into())?.expr);
                let array = Op::Array
                    .of(constants.into_iter().map(cast).collect::<Result<Vec<_>, Stop>>()?);
                let (value, array) =
                    (self.copy(&value)?, Typed::new(array, kind.array()).under(collation));
                tests.push(self.quantified("=", false, value, array)?);
            }
            None => singles.extend(constants),
        }
        for item in singles {
            let value = self.copy(&value)?;
            tests.push(self.test("=", value, item)?);
        }
        Ok(Typed::truth(Op::Or.of(tests)))
    }

    /// Brings both sides to one variant of [`Value`]. With `is_array`, the right is an array of them.
    fn operands(
        &mut self,
        operator: &str,
        left: Typed,
        right: Typed,
        is_array: bool,
    ) -> Result<[Expr; 2], Stop> {
        let right_kind = match (&right.kind, is_array) {
            (Some(Kind::Array(element)), true) => Some(Kind::clone(element)),
            (Some(kind), true) => {
                return Err(invalid(format!("ANY and ALL need an array, not {kind}")));
            }
            (kind, _) => kind.clone(),
        };
        let is_like = operator.contains('~');
        let for_literal = |other: &Option<Kind>| match other {
            Some(kind) if !is_like && *kind != Kind::Varchar => kind.clone(),
            _ => Kind::Text,
        };
        let kinds = [
            left.kind.clone().unwrap_or_else(|| for_literal(&right_kind)),
            right_kind.unwrap_or_else(|| for_literal(&left.kind)),
        ];
        kinds.iter().try_for_each(require_readable)?;
        let collation = Derivation::among([&left, &right]);
        let right_kind = if is_array { kinds[1].clone().array() } else { kinds[1].clone() };
        let [left, right] =
            [self.cast(left, &kinds[0].clone().into())?, self.cast(right, &right_kind.into())?];
        let [left_steps, right_steps] = match is_like {
            true => self.steps_for_like(operator, &kinds, &collation)?,
            false => self.steps_for_comparing(operator, &kinds, &collation)?,
        };
        Ok([
            left_steps.into_iter().fold(left.expr, Expr::then),
            right_steps.into_iter().fold(right.expr, Expr::then),
        ])
    }

    fn steps_for_comparing(
        &self,
        operator: &str,
        kinds: &[Kind; 2],
        collation: &Derivation,
    ) -> Result<[Vec<Conversion>; 2], Stop> {
        let orders = !matches!(Test::of(operator), Some(Test::Compare(Ordering::Equal, _)) | None);
        let common = kinds[0].common(&kinds[1]).ok_or_else(|| no_operator(operator, kinds))?;
        let is_padded = kinds.contains(&Kind::Char) && kinds.contains(&Kind::Varchar);
        match &common {
            _ if common.is_text() && orders => self.require_order(collation)?,
            _ if common.is_text() => drop(self.require_equality(collation)?),
            Kind::Jsonb if orders => {
                return Err(unsupported(
                    "ordering jsonb cannot be followed; cast the result of ->>".into(),
                ));
            }
            Kind::Array(_) => {
                return Err(unsupported(
                    "comparing whole arrays cannot be followed; use @>, <@ or &&, \
                     as in `tags <@ '{}'` for an empty one"
                        .into(),
                ));
            }
            _ => {}
        }
        let cast = |from: &Kind, to: Kind| Some(Conversion::Cast(from.clone(), to.into()));
        Ok(kinds.each_ref().map(|kind| {
            Vec::from_iter(match kind {
                _ if *kind == Kind::Char || is_padded => cast(&Kind::Char, Kind::Text),
                Kind::Enum(enumeration) if orders => Some(Conversion::Rank(enumeration.clone())),
                Kind::Jsonb => Some(Conversion::CanonicalJson),
                _ if common.is_float() && !kind.is_float() => cast(kind, Kind::Float8),
                _ if *kind != common && matches!(common, Kind::Numeric | Kind::Timetz) => {
                    cast(kind, common.clone())
                }
                _ => None,
            })
        }))
    }

    /// `char(n)` keeps its padding as the value, and loses it as the pattern.
    fn steps_for_like(
        &mut self,
        operator: &str,
        kinds: &[Kind; 2],
        collation: &Derivation,
    ) -> Result<[Vec<Conversion>; 2], Stop> {
        if !kinds.iter().all(Kind::is_text) {
            return Err(no_operator(if operator.ends_with('*') { "ILIKE" } else { "LIKE" }, kinds));
        }
        self.require_characters("LIKE")?;
        self.require_equality(collation)?;
        let lower = operator
            .ends_with('*')
            .then(|| self.folding(collation))
            .transpose()?
            .map(Conversion::Lower);
        let trim =
            (kinds[1] == Kind::Char).then(|| Conversion::Cast(Kind::Char, Kind::Text.into()));
        Ok([Vec::from_iter(lower.clone()), trim.into_iter().chain(lower).collect()])
    }

    fn arrays(&mut self, operator: &str, left: Typed, right: Typed) -> Result<[Expr; 2], Stop> {
        let kind = left.kind.clone().or(right.kind.clone()).unwrap_or(Kind::Text);
        require_readable(&kind)?;
        let element = kind
            .element()
            .ok_or_else(|| invalid(format!("{operator} takes arrays here, not {kind}")))?;
        let collation = Derivation::among([&left, &right]);
        let [steps, _] =
            self.steps_for_comparing("=", &[element.clone(), element.clone()], &collation)?;
        let arrays = [
            self.exactly(left, kind.clone(), operator)?,
            self.exactly(right, kind.clone(), operator)?,
        ];
        Ok(arrays.map(|array| steps.iter().cloned().fold(array, Expr::then)))
    }

    /// Its result has the type that the comparison gave the first operand.
    fn null_if(&mut self, value: Typed, other: Typed) -> Result<Typed, Stop> {
        let collation = Derivation::among([&value, &other]);
        let kind = match (value.kind.clone(), other.kind.clone()) {
            (Some(own), Some(other)) if own.is_number() && !own.is_float() && other.is_float() => {
                Kind::Float8
            }
            (Some(own), Some(Kind::Numeric)) if own.is_integer() => Kind::Numeric,
            (Some(Kind::Varchar), Some(Kind::Char)) => Kind::Char,
            (Some(Kind::Time), Some(Kind::Timetz)) => Kind::Timetz,
            (Some(Kind::Varchar), _)
            | (Some(Kind::Char), Some(Kind::Text | Kind::Name))
            | (None, Some(Kind::Varchar)) => Kind::Text,
            (own, other) => own.or(other).unwrap_or(Kind::Text),
        };
        let compared = self.copy(&value)?;
        let args = [
            self.test("=", compared, other)?,
            Value::Null.into(),
            self.cast(value, &kind.clone().into())?.expr,
        ];
        Ok(Typed::new(Op::Case.of(args), kind).under(collation))
    }

    /// The default comes first in choosing the type.
    fn case(&mut self, mut args: Vec<Typed>) -> Result<Typed, Stop> {
        let (mut conditions, mut results) = (Vec::new(), Vec::from_iter(args.pop()));
        for (index, arg) in args.into_iter().enumerate() {
            if index % 2 == 0 { conditions.push(self.truth(arg)?) } else { results.push(arg) }
        }
        self.alike(results, |mut results| {
            let default = results.remove(0);
            let branches = conditions.into_iter().zip(results).flat_map(<[Expr; 2]>::from);
            Op::Case.of(branches.chain([default]).collect::<Vec<_>>())
        })
    }

    /// Gives the operands one type, which is also the result's.
    pub(super) fn alike(
        &mut self,
        operands: Vec<Typed>,
        combine: impl FnOnce(Vec<Expr>) -> Expr,
    ) -> Result<Typed, Stop> {
        let (kind, collation) = (common_kind(&operands)?, Derivation::among(&operands));
        let cast = |operand| Ok(self.cast(operand, &kind.clone().into())?.expr);
        let exprs = operands.into_iter().map(cast).collect::<Result<_, Stop>>()?;
        Ok(Typed::new(combine(exprs), kind).under(collation))
    }

    fn text(&mut self, operand: Typed, taker: &str) -> Result<Typed, Stop> {
        match &operand.kind {
            Some(kind) if !kind.is_text() => {
                require_readable(kind).and(Err(invalid(format!("{taker} takes text, not {kind}"))))
            }
            _ => self.cast(operand, &Kind::Text.into()),
        }
    }

    fn exactly(&mut self, operand: Typed, kind: Kind, operator: &str) -> Result<Expr, Stop> {
        match &operand.kind {
            Some(other) if *other != kind => require_readable(other)
                .and(Err(invalid(format!("{operator} takes {kind} here, not {other}")))),
            _ => Ok(self.cast(operand, &kind.into())?.expr),
        }
    }
}

pub(super) fn common_kind<'t>(operands: impl IntoIterator<Item = &'t Typed>) -> Result<Kind, Stop> {
    let mut kinds = operands.into_iter().filter_map(|operand| operand.kind.as_ref());
    let first = kinds.next().cloned().unwrap_or(Kind::Text);
    kinds.try_fold(first, |held, next| {
        held.common(next)
            .ok_or_else(|| invalid(format!("the types {held} and {next} do not go together")))
    })
}

fn no_operator(operator: &str, [left, right]: &[Kind; 2]) -> Stop {
    invalid(format!("there is no operator {left} {operator} {right}; add a cast"))
}

fn not_on_columns(form: &Form) -> Stop {
    let what = match form {
        Form::Operator(operator) | Form::Quantified { operator, .. } => {
            format!("the operator {operator}")
        }
        Form::Call(name) => format!("{name}()"),
        _ => "this use of a function".into(),
    };
    unsupported(format!(
        "{what} can be followed on constants, but not on a column; keep its result in a column"
    ))
}

fn invalid(why: String) -> Stop {
    Code::Invalid.because(why).into()
}
