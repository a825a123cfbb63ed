//! Types subqueries. Each arm becomes a [`Query`], or a constant if it reads no table.

use super::collation::Derivation;
use super::operators::common_kind;
use super::{Stop, Typed, Typer, gather, unsupported};
use crate::filter::expr::{Expr, Mode, Op, Query};
use crate::filter::kind::Kind;
use crate::filter::node::{Form, Node, Range, RangeId, TableSource};
use crate::filter::value::Value;

const ARRAY_OF: Form = Form::ArrayOf { is_null_if_empty: false };

enum Arm {
    Join {
        ranges: Vec<(RangeId, TableSource)>,
        conditions: Vec<Expr>,
        outputs: Vec<Typed>,
    },
    /// An array of its outputs.
    Constant(Typed),
}

impl Typer<'_> {
    pub(super) fn subquery(&mut self, node: &Node) -> Result<Typed, Stop> {
        let is_comparing = matches!(node.form, Form::AnyOf(_));
        let (compared, selects) = node.args.split_at(is_comparing.into());
        let values = self.each(compared.iter().flat_map(|row| &row.args));
        let arms = gather(selects.iter().map(|select| self.arms(select)));
        let (mut arms, values) = (Vec::from_iter(arms?.into_iter().flatten()), values?);
        let mut exists = || {
            Op::Or.of(Vec::from_iter(
                arms.iter_mut().map(|arm| self.query(arm, Mode::Exists, true.into())),
            ))
        };
        Ok(match node.form {
            Form::Exists => Typed::truth(exists()),
            Form::Count => Typed::new(Op::Count(self.place.clone()).of([exists()]), Kind::Int8),
            Form::AnyOf(operator) => Typed::truth(self.any_of(operator, &values, &mut arms)?),
            _ => {
                let (kind, collation) = column(&arms, 0)?;
                let arrays = arms.iter_mut().map(|arm| self.values(arm, &kind));
                let mut arrays = arrays.collect::<Result<Vec<_>, _>>()?;
                let array =
                    if arrays.len() == 1 { arrays.remove(0) } else { Op::Concat.of(arrays) };
                let typed = match node.form {
                    Form::ArrayOf { .. } if kind.element().is_some() => {
                        return Err(unsupported("an array of arrays cannot be followed".into()));
                    }
                    Form::ArrayOf { is_null_if_empty: true } => {
                        Typed::new(Op::NullIfEmpty.of([array]), kind.array())
                    }
                    Form::ArrayOf { .. } => Typed::new(array, kind.array()),
                    _ => Typed::new(Op::Single.of([array]), kind),
                };
                typed.under(collation)
            }
        })
    }

    fn arms(&mut self, select: &Node) -> Result<Vec<Arm>, Stop> {
        let (Form::Select(ranges), [outputs, condition, policies @ ..]) =
            (&select.form, select.args.as_slice())
        else {
            return Err(unsupported("this subquery cannot be followed".into()));
        };
        match ranges.iter().position(|range| range.source.is_none()) {
            Some(_) if select.is_constant() && outputs.args.len() <= 1 => {
                let mut select = select.clone();
                select.args[0].args.resize(1, Form::Bool(true).leaf());
                Ok(vec![Arm::Constant(self.constant(&ARRAY_OF.of([select]))?)])
            }
            Some(place) => self.unrolled(select, ranges, place),
            None => {
                let ranges = ranges
                    .iter()
                    .filter_map(|range| Some((range.id, range.source.clone()?)))
                    .collect();
                // Policies come first, so that nothing is done with a row that they hide.
                let conditions = self.conditions(policies.iter().chain([condition]));
                let outputs = self.each(&outputs.args)?;
                Ok(vec![Arm::Join { ranges, conditions: conditions?, outputs }])
            }
        }
    }

    /// A function of constants, such as a list in the claims, gives an arm for each of its rows.
    fn unrolled(
        &mut self,
        select: &Node,
        ranges: &[Range],
        place: usize,
    ) -> Result<Vec<Arm>, Stop> {
        let (mut rest, mut others) = (select.clone(), ranges.to_vec());
        let (range, call) = (others.remove(place), rest.args.remove(2 + place));
        rest.form = Form::Select(others);
        if !call.is_constant() {
            return Err(unsupported(
                "a function that makes rows of a column cannot be followed; \
                 use `= ANY(array)`, && or @>"
                    .into(),
            ));
        }
        let (id, element) = (range.id, Form::Element(range.id).leaf());
        let selecting = |output| {
            Form::Select(vec![range.clone()]).of([
                Form::Row.of([output]),
                Form::And.leaf(),
                call.clone(),
            ])
        };
        let (sample, listed) = (
            Form::Scalar.of([selecting(element.clone())]),
            ARRAY_OF.of([selecting(element.cast(Kind::Text))]),
        );
        let (kind, texts) =
            (self.kind_of(&sample), self.constant(&listed.cast(Kind::Text.array()))?.expr);
        let kind = kind?;
        if let Kind::Other(_) = kind {
            return Err(unsupported("a function that returns records cannot be followed".into()));
        }
        let as_constant = |text: &Value| match text {
            Value::Text(text) => Form::Text(text.clone()).leaf().cast(kind.clone()),
            _ => Form::Null.leaf().cast(kind.clone()),
        };
        let (values, guard) = match (&texts.op, texts.value()) {
            (_, Some(Value::Array(texts))) if !texts.is_empty() => {
                (texts.iter().map(as_constant).collect(), true.into())
            }
            (Op::Placeholder, _) => (vec![sample], true.into()),
            // One arm that finds nothing still gives the outputs their types.
            (Op::Failed(_), _) => (vec![as_constant(&Value::Null)], texts),
            _ => (vec![as_constant(&Value::Null)], false.into()),
        };
        self.allow_repeats(&rest, values.len())?;
        let arms = gather(values.iter().map(|value| self.arms(&replaced(&rest, id, value))))?;
        let mut arms: Vec<Arm> = arms.into_iter().flatten().collect();
        for arm in &mut arms {
            match arm {
                Arm::Join { conditions, .. } => conditions.push(guard.clone()),
                Arm::Constant(array) => {
                    array.expr = Op::Case.of([
                        guard.clone(),
                        array.expr.clone(),
                        Value::Array(Vec::new()).into(),
                    ])
                }
            }
        }
        Ok(arms)
    }

    /// Takes the arm's conditions.
    fn query(&self, arm: &mut Arm, mode: Mode, output: Expr) -> Expr {
        match arm {
            Arm::Join { ranges, conditions, .. } => {
                let condition = Op::And.of(std::mem::take(conditions));
                if ranges.is_empty() && mode == Mode::Exists {
                    return Op::IsTrue.of([condition]);
                }
                let query = Query { ranges: ranges.clone(), mode, place: self.place.clone() };
                Op::Query(query)
                    .of(Vec::from_iter([output].into_iter().chain(condition.conjuncts())))
            }
            Arm::Constant(array) => {
                Op::IsNull.of([Op::NullIfEmpty.of([array.expr.clone()])]).negated()
            }
        }
    }

    fn values(&mut self, arm: &mut Arm, kind: &Kind) -> Result<Expr, Stop> {
        Ok(match arm {
            Arm::Constant(array) => self.cast(array.clone(), &kind.clone().array().into())?.expr,
            Arm::Join { outputs, .. } => {
                let output = self.cast(outputs.remove(0), &kind.clone().into())?;
                self.query(arm, Mode::Values, output.expr)
            }
        })
    }

    fn any_of(
        &mut self,
        operator: &'static str,
        values: &[Typed],
        arms: &mut [Arm],
    ) -> Result<Expr, Stop> {
        let columns =
            (0..values.len()).map(|index| column(arms, index)).collect::<Result<Vec<_>, _>>()?;
        let mut outcomes = Vec::new();
        for arm in arms {
            let mut tests = Vec::new();
            for (index, value) in values.iter().enumerate() {
                let ((kind, collation), value) = (columns[index].clone(), self.copy(value)?);
                tests.push(match arm {
                    Arm::Constant(_) => {
                        let array =
                            Typed::new(self.values(arm, &kind)?, kind.array()).under(collation);
                        self.quantified(operator, false, value, array)?
                    }
                    Arm::Join { outputs, .. } => {
                        let output =
                            self.cast(outputs[index].clone(), &kind.into())?.under(collation);
                        self.test(operator, value, output)?
                    }
                });
            }
            outcomes.push(match arm {
                Arm::Constant(_) => Op::And.of(tests),
                Arm::Join { .. } => self.query(arm, Mode::Any, Op::And.of(tests)),
            });
        }
        Ok(Op::Or.of(outcomes))
    }
}

/// The type and collation that a union gives to one of its columns.
fn column(arms: &[Arm], index: usize) -> Result<(Kind, Derivation), Stop> {
    let described = |arm: &Arm| {
        let (typed, kind) = match arm {
            Arm::Join { outputs, .. } => (&outputs[index], outputs[index].kind.clone()),
            Arm::Constant(array) => (array, array.kind.as_ref().map(|kind| kind.scalar().clone())),
        };
        Typed { expr: true.into(), kind, collation: typed.collation.clone().implicit() }
    };
    let outputs: Vec<Typed> = arms.iter().map(described).collect();
    Ok((common_kind(&outputs)?, Derivation::among(&outputs)))
}

fn replaced(node: &Node, range: RangeId, value: &Node) -> Node {
    match node.form {
        Form::Element(of) if of == range => value.clone(),
        _ => node
            .form
            .clone()
            .of(Vec::from_iter(node.args.iter().map(|arg| replaced(arg, range, value)))),
    }
}
