//! From a bound tree to a typed one, by Postgres's rules for types and collations.
//!
//! Constants are Postgres's to work out. A pass that meets one with no answer yet notes a
//! [`Question`], and is run again once that has been answered.

mod collation;
mod constants;
mod operators;
mod queries;

use super::bind::located;
use super::expr::{Expr, Op, as_lists};
use super::kind::{Kind, Target};
use super::node::{Domain, Field, Form, Node};
use super::value::text::CaseMap;
use super::value::{Conversion, Value, casts_between};
use crate::catalog::{Collation, SchemaObjects};
use crate::protocol::{Code, ProtocolError};
use collation::Derivation;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

const MAX_REPEATED_NODES: usize = 50_000;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Question {
    /// Each of these is an expression in SQL, with the claims as `$1`.
    TypeOf(String),
    ValueOf(String),
    CaseMap(Collation),
}

#[derive(Default)]
pub struct Answers {
    /// A type's OID or a value's text.
    pub constants: HashMap<Question, Result<Option<String>, ProtocolError>>,
    pub case_maps: HashMap<u32, Arc<CaseMap>>,
    /// The rule is being checked for all users, so no claim may decide a branch.
    pub has_no_claims: bool,
    /// What `constants` takes.
    pub kept_bytes: usize,
    /// What the programs that were compiled with these answers take together.
    pub memory_bytes: usize,
}

pub enum Stop {
    Refused(ProtocolError),
    Asking,
}

impl From<ProtocolError> for Stop {
    fn from(refusal: ProtocolError) -> Stop {
        Stop::Refused(refusal)
    }
}

#[derive(Clone)]
struct Typed {
    expr: Expr,
    /// `None` for a literal that has yet to get its type.
    kind: Option<Kind>,
    collation: Derivation,
}

pub struct Typer<'a> {
    library: &'a SchemaObjects,
    answers: &'a Answers,
    pub questions: HashSet<Question>,
    /// Every answer that went into the result, in order.
    pub constants: Vec<Option<&'a str>>,
    place: Arc<str>,
    spare_steps: usize,
    spare_repeats: usize,
}

impl Typed {
    fn new(expr: Expr, kind: Kind) -> Typed {
        Typed { expr, kind: Some(kind), collation: Derivation::Default }
    }

    fn truth(expr: Expr) -> Typed {
        Typed::new(expr, Kind::Bool)
    }

    fn under(self, collation: Derivation) -> Typed {
        let is_collatable = self.kind.as_ref().is_none_or(|kind| kind.scalar().is_text());
        if is_collatable { Typed { collation, ..self } } else { self }
    }
}

impl<'a> Typer<'a> {
    pub fn new(library: &'a SchemaObjects, answers: &'a Answers, spare_steps: usize) -> Typer<'a> {
        let (questions, constants) = Default::default();
        Typer {
            library,
            answers,
            questions,
            constants,
            place: "".into(),
            spare_steps,
            spare_repeats: MAX_REPEATED_NODES,
        }
    }

    pub fn conditions<'n>(
        &mut self,
        nodes: impl IntoIterator<Item = &'n Node>,
    ) -> Result<Vec<Expr>, Stop> {
        self.each(nodes)?.into_iter().map(|typed| self.truth(typed)).collect()
    }

    /// Goes on past a node that has a question, so that all of them are asked together.
    fn each<'n>(&mut self, nodes: impl IntoIterator<Item = &'n Node>) -> Result<Vec<Typed>, Stop> {
        gather(nodes.into_iter().map(|node| self.typed(node)))
    }

    fn typed(&mut self, node: &Node) -> Result<Typed, Stop> {
        self.spend(1)?;
        super::with_stack(|| self.any_form(node))
    }

    fn any_form(&mut self, node: &Node) -> Result<Typed, Stop> {
        let literal =
            |value: Value| Typed { expr: value.into(), kind: None, collation: Derivation::Default };
        Ok(match &node.form {
            Form::Null => literal(Value::Null),
            Form::Text(text) => literal(Value::Text(text.clone())),
            Form::Bool(truth) => Typed::truth((*truth).into()),
            Form::Number(digits) if let Ok(number) = digits.parse() => {
                Typed::new(Value::Int(number).into(), node.evident_kind().unwrap_or(Kind::Int8))
            }
            Form::Origin { place, .. } => self.within(place, &node.args[0])?,
            Form::Collate { collation, is_explicit } => {
                self.typed(&node.args[0])?.under(Derivation::of(collation, *is_explicit))
            }
            Form::And => Typed::truth(Op::And.of(self.conditions(&node.args)?)),
            Form::Or => Typed::truth(Op::Or.of(as_lists(self.conditions(&node.args)?))),
            Form::Checked(domain) if domain.is_met => self.typed(&node.args[0])?,
            _ if node.is_constant() => self.constant(node)?,
            Form::Column(field) => column(field),
            Form::Checked(domain) => self.checked(domain, &node.args)?,
            Form::Not => Typed::truth(Op::Not.of(self.conditions(&node.args)?)),
            Form::IsTrue => Typed::truth(Op::IsTrue.of(self.conditions(&node.args)?)),
            Form::IsFalse => {
                Typed::truth(Op::IsTrue.of([Op::Not.of(self.conditions(&node.args)?)]))
            }
            Form::IsNull => match self.typed(&node.args[0])?.expr {
                Expr { op: Op::Column(field), .. } if field.is_composite => {
                    return Err(unsupported(format!("\"{}\" is of a composite type", field.name)));
                }
                expr => Typed::truth(Op::IsNull.of([expr])),
            },
            Form::Cast(target) => {
                let value = self.typed(&node.args[0])?;
                self.cast(value, target)?
            }
            Form::Exists | Form::Count | Form::Scalar | Form::ArrayOf { .. } | Form::AnyOf(_) => {
                self.subquery(node)?
            }
            // This is how Postgres prints a policy's IN list, and an array of jsonb cannot be read.
            Form::Quantified { operator, is_all }
                if matches!(node.args[1].form, Form::Array)
                    && node.args[1]
                        .args
                        .iter()
                        .any(|arg| arg.evident_kind() == Some(Kind::Jsonb)) =>
            {
                let test =
                    |item: &Node| Form::Operator(operator).of([node.args[0].clone(), item.clone()]);
                let tests = gather(node.args[1].args.iter().map(|item| self.typed(&test(item))))?;
                let joiner = if *is_all { Op::And } else { Op::Or };
                Typed::truth(joiner.of(Vec::from_iter(tests.into_iter().map(|test| test.expr))))
            }
            Form::InList => self.in_list(&node.args)?,
            _ => {
                let args = self.each(&node.args)?;
                self.apply(&node.form, args)?
            }
        })
    }

    /// A row's value is a fault if it breaks a constraint, as Postgres then raises an error.
    fn checked(&mut self, domain: &Domain, args: &[Node]) -> Result<Typed, Stop> {
        let refused = || {
            unsupported(format!(
                "the constraints of the domain {} can be checked on constants, but not on a column; \
                 cast to its base type",
                domain.sql_name
            ))
        };
        let value = self.typed(&args[0])?;
        // The constants of a check decide no row, so they stay out of handles.
        let deciding = self.constants.len();
        let test = match self.conditions([args.get(1).ok_or_else(refused)?]) {
            Err(Stop::Refused(refusal)) if refusal.code != Code::TooLarge => return Err(refused()),
            outcome => Op::And.of(outcome?),
        };
        self.constants.truncate(deciding);
        Ok(Typed { expr: Op::Checked.of([value.expr, test]), ..value })
    }

    fn within(&mut self, place: &str, node: &Node) -> Result<Typed, Stop> {
        let inner =
            if self.place.is_empty() { place.into() } else { format!("{}: {place}", self.place) };
        let outer = std::mem::replace(&mut self.place, inner.into());
        let mut typed = self.typed(node);
        if outer.is_empty() {
            typed = typed.and_then(|typed| self.truth(typed)).map(Typed::truth);
        }
        self.place = outer;
        typed.map_err(|stop| match stop {
            Stop::Refused(refusal) => located(place, refusal).into(),
            asking => asking,
        })
    }

    /// A part that is repeated for each of a user's values may cost that much more, up to a point.
    fn allow_repeats(&mut self, part: &Node, times: usize) -> Result<(), ProtocolError> {
        let nodes = times * part.all().map(Node::weight).sum::<usize>();
        self.spare_repeats =
            self.spare_repeats.checked_sub(nodes).ok_or_else(super::too_many_parts)?;
        self.spare_steps += 4 * nodes;
        Ok(())
    }

    fn truth(&mut self, typed: Typed) -> Result<Expr, Stop> {
        match &typed.kind {
            None | Some(Kind::Bool) => Ok(self.cast(typed, &Kind::Bool.into())?.expr),
            Some(kind) => Err(Code::Invalid
                .because(format!("a condition must be boolean, not {kind}"))
                .into()),
        }
    }

    fn cast(
        &mut self,
        Typed { expr, kind, collation }: Typed,
        target: &Target,
    ) -> Result<Typed, Stop> {
        require_readable(&target.kind)?;
        if target.kind.scalar().is_text() && !target.modifiers.is_empty() {
            self.require_characters("a cast to a length")?;
        }
        let is_plain_text = matches!(target.kind, Kind::Text | Kind::Varchar | Kind::Char);
        let expr = match (kind, expr.value()) {
            (None, Some(Value::Text(text))) if !is_plain_text || !target.modifiers.is_empty() => {
                self.constant(&Form::Text(text.clone()).leaf().cast(target.clone()))?.expr
            }
            (None, _) => expr,
            (Some(kind), _) => convert(expr, &kind, target)?,
        };
        Ok(Typed::new(expr, target.kind.clone()).under(collation))
    }

    /// For an operand that is used more than once.
    fn copy(&mut self, typed: &Typed) -> Result<Typed, Stop> {
        self.spend(typed.expr.all().map(Expr::weight).sum())?;
        Ok(typed.clone())
    }

    fn spend(&mut self, steps: usize) -> Result<(), ProtocolError> {
        self.spare_steps = self.spare_steps.checked_sub(steps).ok_or_else(super::too_many_parts)?;
        Ok(())
    }
}

fn gather<T>(outcomes: impl Iterator<Item = Result<T, Stop>>) -> Result<Vec<T>, Stop> {
    let (mut all, mut is_asking) = (Vec::with_capacity(outcomes.size_hint().0), false);
    for outcome in outcomes {
        match outcome {
            Err(Stop::Asking) => is_asking = true,
            outcome => all.push(outcome?),
        }
    }
    if is_asking { Err(Stop::Asking) } else { Ok(all) }
}

fn column(field: &Arc<Field>) -> Typed {
    let collation = field.collation.as_ref().map(|collation| Derivation::of(collation, false));
    Typed::new(Op::Column(field.clone()).of([]), field.kind.clone())
        .under(collation.unwrap_or(Derivation::Default))
}

fn convert(expr: Expr, kind: &Kind, target: &Target) -> Result<Expr, Stop> {
    let (from, to) =
        (kind.scalar(), Target { kind: target.kind.scalar().clone(), ..target.clone() });
    let is_alike = kind.element().is_some() == target.kind.element().is_some();
    let keeps_values = from == &to.kind
        || (from.is_integer() && to.kind.is_integer() && to.kind > *from)
        || (matches!(from, Kind::Text | Kind::Varchar | Kind::Name)
            && matches!(to.kind, Kind::Text | Kind::Varchar | Kind::Char));
    match &expr.op {
        _ if is_alike && keeps_values && to.modifiers.is_empty() => Ok(expr),
        _ if is_alike && casts_between(from, &to) && (kind == from || to.modifiers.is_empty()) => {
            Ok(expr.then(Conversion::Cast(from.clone(), to)))
        }
        // The row has the very text that Postgres prints for these.
        Op::Column(field)
            if target.kind.is_text()
                && (kind.is_float() || matches!(kind, Kind::Timetz | Kind::Interval)) =>
        {
            let printed = Arc::new(Field { kind: Kind::Text, ..Field::clone(field) });
            convert(Op::Column(printed).of([]), &Kind::Text, target)
        }
        _ => Err(unsupported(format!(
            "a cast from {kind} to {} cannot be followed here",
            target.kind
        ))),
    }
}

fn require_readable(kind: &Kind) -> Result<(), Stop> {
    match kind.is_readable() {
        true => Ok(()),
        false => Err(unsupported(format!("values of {kind} cannot be compared exactly"))),
    }
}

fn unsupported(why: String) -> Stop {
    Code::Unsupported.because(why).into()
}
