//! Inlines a call to a routine of the user's, as the role that it runs under.

use super::names::implying;
use super::rows::Rows;
use super::scope::{Arguments, Context, Scope};
use super::{Binder, Open, located};
use crate::catalog::{Collation, Parameter, Routine};
use crate::filter::kind::Kind;
use crate::filter::node::{Form, Node};
use crate::filter::plpgsql::Conflict;
use crate::filter::{parse, plpgsql};
use crate::protocol::{Code, ProtocolError};
use postgres_protocol::escape::escape_identifier;

/// With its name, if the call gives one.
pub type Argument = (Option<String>, Node);

pub struct Call<'a> {
    pub routine: &'a Routine,
    /// The one that its arguments bring, if it is not the default.
    collation: Option<Collation>,
}

/// A routine's body with the arguments put in.
struct Inlined<'a> {
    call: Call<'a>,
    rows: Rows,
    /// For a `STRICT` routine: true if it is not run at all.
    has_null_argument: Option<Node>,
}

impl<'a> Binder<'a> {
    pub(super) fn routine_value(
        &mut self,
        candidates: &[&'a Routine],
        args: Vec<Argument>,
        scope: &Scope<'_>,
    ) -> Result<Node, ProtocolError> {
        let Inlined { call, rows, has_null_argument } = self.inline(candidates, args, scope)?;
        let value = match call.routine.outputs.as_slice() {
            [output] => rows.into_scalar().and_then(|value| self.result(value, output, &call)),
            _ => Err(Code::Unsupported.because("it returns a record")),
        };
        let value = value.map_err(|refusal| located(&place(call.routine), refusal))?;
        Ok(match has_null_argument {
            Some(skips) => Form::Case.of([skips, Form::Null.leaf(), value]),
            None => value,
        })
    }

    pub(super) fn routine_rows(
        &mut self,
        candidates: &[&'a Routine],
        args: Vec<Argument>,
        scope: &Scope<'_>,
    ) -> Result<Rows, ProtocolError> {
        let Inlined { call, mut rows, has_null_argument } = self.inline(candidates, args, scope)?;
        let (declared, blame) =
            (&call.routine.outputs, |error| located(&place(call.routine), error));
        declared
            .iter()
            .try_for_each(|output| self.typed(Form::Null.leaf(), output, None).map(drop))
            .map_err(blame)?;
        rows.require_unlimited().and(rows.require_width(declared.len())).map_err(blame)?;
        rows.names = declared.iter().map(|output| output.name.clone()).collect();
        for (arm, outputs) in &mut rows.arms {
            let results = outputs
                .drain(..)
                .zip(declared)
                .map(|(value, output)| self.result(value, output, &call));
            *outputs = results.collect::<Result<_, _>>()?;
            arm.conditions.extend(has_null_argument.clone().map(|skips| skips.negated_if(true)));
        }
        Ok(rows)
    }

    fn inline(
        &mut self,
        candidates: &[&'a Routine],
        args: Vec<Argument>,
        scope: &Scope<'_>,
    ) -> Result<Inlined<'a>, ProtocolError> {
        let routine = self.overload(candidates, &args)?;
        let role = scope.context.role;
        if !routine.executors.iter().any(|executor| executor == role) {
            return Err(Code::Forbidden.because(format!(
                "role \"{role}\" may not call {}; grant EXECUTE on it to {}",
                place(routine),
                escape_identifier(role)
            )));
        }
        self.body(routine, args, scope.context).map_err(|refusal| located(&place(routine), refusal))
    }

    fn body(
        &mut self,
        routine: &'a Routine,
        args: Vec<Argument>,
        caller: &Context<'_>,
    ) -> Result<Inlined<'a>, ProtocolError> {
        let refuse = |why: &str| Code::Unsupported.because(why);
        if !["sql", "plpgsql"].contains(&routine.language.as_str()) {
            return Err(refuse("only functions in SQL or PL/pgSQL can be followed"));
        }
        if self.open.contains(&Open::Routine(routine.oid)) {
            return Err(refuse("it is called again from within itself"));
        }
        if args.iter().flat_map(|(_, value)| value.all()).any(Node::is_aggregate) {
            return Err(refuse("it is given an aggregate; put that in a subquery of its own"));
        }
        let call = Call { routine, collation: collation_among(&args)? };
        let values =
            self.values(routine, spread_into_array(routine, args), &call.collation, caller)?;
        let context = Context {
            role: routine.definer.as_deref().unwrap_or(caller.role),
            search_path: own_search_path(routine)?.unwrap_or(caller.search_path),
            is_parsed: routine.is_parsed,
            arguments: Arguments::Routine {
                name: &routine.name,
                values: &values,
                conflict: Conflict::Column,
            },
        };
        self.open.push(Open::Routine(routine.oid));
        let rows = match &routine.body {
            Some(body) => parse::with_stack_for(body, || match routine.language.as_str() {
                "sql" => self.query(&*parse::statement(body)?, &Scope::new(&context)),
                _ => self.block(&plpgsql::block(body)?, &call, values.clone(), &context),
            })?,
            None => Rows::of_one(vec![self.pending(); routine.outputs.len()]),
        };
        self.open.pop();
        let tests = values.into_iter().map(|(_, value)| Form::IsNull.of([value]));
        let has_null_argument = routine.is_strict.then(|| Form::Or.of(tests.collect::<Vec<_>>()));
        Ok(Inlined { call, rows, has_null_argument })
    }

    /// One for each parameter, of its type.
    fn values(
        &mut self,
        routine: &Routine,
        args: Vec<Argument>,
        collation: &Option<Collation>,
        caller: &Context<'_>,
    ) -> Result<Vec<Argument>, ProtocolError> {
        let printed = Context { is_parsed: true, arguments: Arguments::None, ..caller.clone() };
        let mut values = Vec::new();
        for (index, input) in routine.inputs.iter().enumerate() {
            let value = match given(&args, index, input) {
                Some(value) => self.copy(value)?,
                None => {
                    self.text(input.default.as_deref().unwrap_or("null"), &Scope::new(&printed))?
                }
            };
            values.push((input.name.clone(), self.typed(value, input, collation.as_ref())?));
        }
        Ok(values)
    }

    fn result(
        &mut self,
        value: Node,
        output: &Parameter,
        call: &Call<'_>,
    ) -> Result<Node, ProtocolError> {
        let value = self.typed(value, output, None)?;
        let value = self.collated(value, call);
        let (place, version) = (place(call.routine), call.routine.version.clone());
        Ok(Form::Origin { place, version }.of([value]))
    }

    /// The collation of a result or a variable comes from the arguments, and never from its value.
    pub(super) fn collated(&self, value: Node, call: &Call<'_>) -> Node {
        let has_own = collations_in(&value).next().is_some();
        let default = self.catalog.library.collation(Collation::DEFAULT).filter(|_| has_own);
        let is_text = value.evident_kind().is_some_and(|kind| kind.scalar().is_text());
        implying(call.collation.as_ref().or(default).filter(|_| is_text), value)
    }

    pub(super) fn typed(
        &mut self,
        value: Node,
        parameter: &Parameter,
        collation: Option<&Collation>,
    ) -> Result<Node, ProtocolError> {
        match self.kind_of(parameter) {
            Kind::Other(name) => {
                Err(Code::Unsupported.because(format!("it takes or returns the type {name}")))
            }
            kind => {
                let collation = collation.filter(|_| kind.scalar().is_text());
                let cast = |value: Node| value.cast(kind);
                Ok(implying(collation, self.checked(value, parameter.type_oid, cast)?))
            }
        }
    }

    fn kind_of(&self, parameter: &Parameter) -> Kind {
        Kind::of(parameter.type_oid, &parameter.type_name, &self.catalog.library)
    }

    /// Candidates come in the order of the search path. Where Postgres would weigh casts, it refuses.
    fn overload(
        &self,
        candidates: &[&'a Routine],
        args: &[Argument],
    ) -> Result<&'a Routine, ProtocolError> {
        let takes = |routine: &&Routine| {
            let (args, inputs) =
                (&spread_into_array(routine, args.to_vec()), routine.inputs.iter().enumerate());
            let (passed, left): (Vec<_>, Vec<_>) =
                inputs.partition(|(index, input)| given(args, *index, input).is_some());
            passed.len() == args.len() && left.iter().all(|(_, input)| input.default.is_some())
        };
        let fits_exactly = |routine: &&Routine| {
            let args = &spread_into_array(routine, args.to_vec());
            routine.inputs.iter().enumerate().all(|(index, input)| {
                given(args, index, input)
                    .is_none_or(|arg| arg.evident_kind() == Some(self.kind_of(input)))
            })
        };
        let possible: Vec<&Routine> = candidates.iter().copied().filter(takes).collect();
        let exact: Vec<&Routine> = possible.iter().copied().filter(fits_exactly).collect();
        let types = |routine: &Routine| {
            routine.inputs.iter().map(|input| input.type_oid).collect::<Vec<_>>()
        };
        let only = |routines: &[&'a Routine]| {
            let first = routines.first().copied()?;
            routines.iter().all(|other| types(other) == types(first)).then_some(first)
        };
        only(&possible).or_else(|| only(&exact)).ok_or_else(|| {
            let name = candidates.first().map(|routine| place(routine)).unwrap_or_default();
            Code::Unsupported.because(format!(
                "cannot tell which {name} is meant; cast each argument to the parameter's type"
            ))
        })
    }
}

fn place(routine: &Routine) -> String {
    format!("function {}.{}()", routine.schema, routine.name)
}

/// Gives a variadic routine its last arguments as one.
fn spread_into_array(routine: &Routine, mut args: Vec<Argument>) -> Vec<Argument> {
    let last = routine.inputs.len().saturating_sub(1);
    match args.get_mut(last).filter(|_| routine.is_variadic) {
        Some((named, _)) if named.as_deref() == Some(parse::VARIADIC) => *named = None,
        Some((None, _)) => {
            let elements = Vec::from_iter(args.drain(last..).map(|(_, value)| value));
            args.push((None, Form::Array.of(elements)));
        }
        _ => {}
    }
    args
}

fn given<'n>(args: &'n [Argument], index: usize, input: &Parameter) -> Option<&'n Node> {
    let by_place = args.get(index).filter(|(named, _)| named.is_none());
    let by_name = || args.iter().find(|(named, _)| named.is_some() && *named == input.name);
    by_place.or_else(by_name).map(|(_, value)| value)
}

fn own_search_path(routine: &Routine) -> Result<Option<&str>, ProtocolError> {
    let mut search_path = None;
    for setting in &routine.settings {
        match setting.split_once('=').unwrap_or_default() {
            ("search_path", value) => search_path = Some(value),
            // With this off, Postgres fails where it would otherwise apply a policy.
            ("row_security" | "statement_timeout" | "lock_timeout" | "work_mem" | "jit", _) => {}
            (name, _) => {
                return Err(
                    Code::Unsupported.because(format!("it sets {name}; remove that clause"))
                );
            }
        }
    }
    Ok(search_path)
}

fn collations_in(node: &Node) -> impl Iterator<Item = &Collation> {
    let collations = node.all().filter_map(|node| match &node.form {
        Form::Column(field) => field.collation.as_ref(),
        Form::Collate { collation, .. } => Some(collation),
        _ => None,
    });
    collations.filter(|collation| collation.oid != Collation::DEFAULT)
}

fn collation_among(args: &[Argument]) -> Result<Option<Collation>, ProtocolError> {
    let is_text = |value: &&Node| value.evident_kind().is_none_or(|kind| kind.scalar().is_text());
    let mut collations =
        args.iter().map(|(_, value)| value).filter(is_text).flat_map(collations_in);
    let first = collations.next();
    match collations.all(|other| Some(other) == first) {
        true => Ok(first.cloned()),
        false => Err(Code::Unsupported.because("its arguments have different collations")),
    }
}
