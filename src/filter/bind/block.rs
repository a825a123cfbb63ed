//! Turns a PL/pgSQL block into one value: each variable is replaced by what it holds, and each `IF`
//! by a `CASE` whose branches go on to the end.

use super::Binder;
use super::routine::{Argument, Call};
use super::rows::Rows;
use super::scope::{Arguments, Context, Scope};
use crate::filter::kind::{Kind, Target};
use crate::filter::node::{Form, Node};
use crate::filter::plpgsql::{Block, Conflict, Statement};
use crate::protocol::{Code, ProtocolError};
use sqlparser::ast::Query;

const FOUND: &str = "found";

#[derive(Clone, Copy)]
struct Frame<'f> {
    block: &'f Block,
    call: &'f Call<'f>,
    context: &'f Context<'f>,
}

impl Binder<'_> {
    pub(super) fn block(
        &mut self,
        block: &Block,
        call: &Call<'_>,
        mut values: Vec<Argument>,
        context: &Context<'_>,
    ) -> Result<Rows, ProtocolError> {
        let frame = Frame { block, call, context };
        let has_named_outputs = call.routine.outputs.iter().any(|output| output.name.is_some());
        if has_named_outputs && block.conflict == Conflict::Variable {
            return Err(refuse("with use_variable, the names of its outputs hide columns"));
        }
        values.extend(block.reads_found.then(|| (Some(FOUND.into()), Form::Bool(false).leaf())));
        for (name, data_type, start) in &block.variables {
            if values.iter().any(|(taken, _)| taken.as_ref() == Some(name)) {
                return Err(refuse(&format!("the variable \"{name}\" hides another")));
            }
            let start = start.as_ref().map(|query| self.rows(query, &values, frame)?.into_scalar());
            let value = self.cast(start.unwrap_or(Ok(Form::Null.leaf()))?, data_type, context)?;
            // An assignment fails where a cast would cut the text short.
            if target_of(&value).is_some_and(|target| {
                target.kind.scalar().is_text() && !target.modifiers.is_empty()
            }) {
                return Err(refuse(&format!("declare \"{name}\" as text, with no length")));
            }
            values.push((Some(name.clone()), self.collated(value, call)));
        }
        self.run(Vec::from_iter(block.statements.iter().rev()), values, frame)
    }

    /// `pending` has the next statement last.
    fn run(
        &mut self,
        mut pending: Vec<&Statement>,
        mut values: Vec<Argument>,
        frame: Frame<'_>,
    ) -> Result<Rows, ProtocolError> {
        let returns_set = frame.call.routine.returns_set;
        while let Some(statement) = pending.pop() {
            match statement {
                Statement::Assign(name, query) => {
                    let value = self.rows(query, &values, frame)?.into_scalar()?;
                    self.assign(name, value, &mut values, frame)?;
                }
                Statement::Fetch(name, query) => {
                    let found = frame.block.reads_found.then(|| self.rows(query, &values, frame));
                    let found = found.transpose()?.map(Rows::into_exists);
                    match name {
                        Some(name) => {
                            let value = self.rows(query, &values, frame)?.into_scalar()?;
                            self.assign(name, value, &mut values, frame)?;
                        }
                        None if found.is_none() => {
                            return Err(refuse("it calls something for its effect"));
                        }
                        None => {}
                    }
                    found.map_or(Ok(()), |found| self.assign(FOUND, found, &mut values, frame))?;
                }
                Statement::If(condition, then, otherwise) if !returns_set => {
                    let condition = self.rows(condition, &values, frame)?.into_scalar()?;
                    let mut args = vec![condition];
                    for branch in [then, otherwise] {
                        values.iter().try_for_each(|(_, value)| self.spend_on(value))?;
                        let pending = pending.iter().copied().chain(branch.iter().rev()).collect();
                        args.push(
                            self.nested(|binder| binder.run(pending, values.clone(), frame))?
                                .into_scalar()?,
                        );
                    }
                    return Ok(Rows::of_one(vec![Form::Case.of(args)]));
                }
                Statement::Return(query) if !returns_set => {
                    let value = self.rows(query, &values, frame)?.into_scalar()?;
                    return Ok(Rows::of_one(vec![self.typed(
                        value,
                        &frame.call.routine.outputs[0],
                        None,
                    )?]));
                }
                Statement::ReturnQuery(query) if matches!(pending[..], [] | [Statement::Leave]) => {
                    return self.rows(query, &values, frame);
                }
                _ => break,
            }
        }
        Err(refuse(match returns_set {
            true => "it must have one RETURN QUERY, at its end, and no IF",
            false => "it can reach its end without returning a value",
        }))
    }

    fn rows(
        &mut self,
        query: &Query,
        values: &[Argument],
        frame: Frame<'_>,
    ) -> Result<Rows, ProtocolError> {
        let (name, conflict) = (frame.call.routine.name.as_str(), frame.block.conflict);
        let arguments = Arguments::Routine { name, values, conflict };
        self.query(query, &Scope::new(&Context { arguments, ..frame.context.clone() }))
    }

    /// The variable keeps the type of what it held, which is a cast.
    fn assign(
        &mut self,
        name: &str,
        value: Node,
        values: &mut [Argument],
        frame: Frame<'_>,
    ) -> Result<(), ProtocolError> {
        let held = values.iter_mut().find(|(known, _)| known.as_deref() == Some(name));
        let (_, held) =
            held.ok_or_else(|| refuse(&format!("it sets \"{name}\", which it does not declare")))?;
        let target = target_of(held).filter(|_| name != FOUND).unwrap_or(Kind::Bool.into());
        let value = self.checked(value, domain_of(held), |value| value.cast(target))?;
        *held = self.collated(value, frame.call);
        Ok(())
    }
}

fn target_of(variable: &Node) -> Option<Target> {
    variable.all().find_map(|node| match &node.form {
        Form::Cast(target) => Some(target.clone()),
        _ => None,
    })
}

/// Its OID, or 0 if the variable's type has no constraints.
fn domain_of(variable: &Node) -> u32 {
    match &variable.form {
        Form::Checked(domain) => domain.oid,
        Form::Collate { .. } => domain_of(&variable.args[0]),
        _ => 0,
    }
}

fn refuse(why: &str) -> ProtocolError {
    Code::Unsupported.because(why)
}
