//! A [`Rule`] compiled for one user's claims.

use super::bind::Rule;
use super::describe::describe;
use super::evaluate::MAX_LARGE_READS;
use super::expr::{Expr, Op};
use super::index::MAX_INDEXED_VALUES;
use super::level::{Level, find_joins};
use super::node::{Form, Node, RangeId};
use super::packed::Packed;
use super::plan::Planner;
use super::typing::{Answers, Question, Stop, Typer};
use super::value::Value;
use crate::catalog::SchemaObjects;
use crate::protocol::{Code, MAX_FILTER_BYTES_PER_CONNECTION, ProtocolError};
use serde_json::value::{RawValue, to_raw_value};
use std::collections::HashSet;
use std::sync::Arc;

/// What the indexes of the server and of the connection take for one value.
const INDEX_BYTES: usize = 128;
/// They only help to choose an index, so a long list need not be kept twice.
const MAX_LITERALS: usize = 1_000;
/// What the allocator adds to a short string.
const ALLOCATION_BYTES: usize = 24;

#[derive(Debug)]
pub struct Program {
    pub main: Level,
    /// Each comes after those that it looks into.
    pub sets: Vec<Level>,
    /// Of the constants. With the rule, they decide which rows pass.
    pub digest: u64,
    pub can_fault: bool,
    /// Its parts, and the elements of its arrays.
    pub size: usize,
    /// How often it reads an array or a jsonb.
    pub reads_of_parts: usize,
    /// Roughly, and only for the client's `where`.
    pub memory_bytes: usize,
    /// Of the client's `where`, as JSON.
    pub description: Option<Box<RawValue>>,
    pub(super) literals: HashSet<Value>,
}

pub enum Compiled {
    Done(Arc<Program>),
    Asking(HashSet<Question>),
}

impl Program {
    pub fn compile(
        rule: &Rule,
        library: &SchemaObjects,
        answers: &Answers,
    ) -> Result<Compiled, ProtocolError> {
        // Both passes repeat parts of the tree, which nesting must not multiply without end.
        let spare_steps = |size: usize| 2_000 + 16 * size;
        let trees = Vec::from_iter(rule.parts().map(Packed::unpack));
        let size = trees.iter().flat_map(Node::all).map(Node::weight).sum();
        let mut typer = Typer::new(library, answers, spare_steps(size));
        let tests = match typer.conditions(&trees) {
            Err(Stop::Refused(refusal)) => return Err(refusal),
            Ok(tests) if typer.questions.is_empty() => tests,
            _ => return Ok(Compiled::Asking(typer.questions)),
        };
        let literals = trees.iter().flat_map(Node::all).filter_map(|node| match &node.form {
            Form::Text(text) if text.len() < 64 => Some(Value::Text(text.clone())),
            _ => None,
        });
        let literals = HashSet::from_iter(literals.take(MAX_LITERALS));
        drop(trees);
        let policys_bytes: usize =
            rule.policy.iter().flat_map(|_| tests[0].all()).map(memory_bytes).sum();
        let description = rule.condition.as_ref().and(tests.last()).map(describe);
        let description = description.and_then(|condition| to_raw_value(&condition).ok());
        let mut planner = Planner::new(spare_steps(tests.iter().map(Expr::size).sum()));
        let test = planner.plan_main(Op::And.of(tests))?;
        planner.sets.iter().try_for_each(Level::require_readable)?;
        // Parents are fetched for everyone at once, which takes a role that sees every row.
        if rule.source.reader.is_none()
            && planner.sets.iter().all(|set| set.source.reader.is_none())
        {
            find_joins(&mut planner.sets, &test, RangeId::MAIN);
        }
        let parts =
            || planner.sets.iter().flat_map(Level::parts).chain([&test]).flat_map(Expr::all);
        let size = parts().map(|part| part.value().map_or(1, |value| value.elements().len())).sum();
        let bytes = parts().map(memory_bytes).sum::<usize>().saturating_sub(policys_bytes)
            + literals.iter().map(|text| size_of::<Value>() + heap_bytes(text)).sum::<usize>()
            + description.as_ref().map_or(0, |json| json.get().len())
            + rule.memory_bytes();
        let reads = || test.fields(RangeId::MAIN);
        let reads_of_parts = reads().filter(|field| field.has_parts()).count();
        let can_fault = test.can_fault()
            || reads().any(|field| field.kind.element().is_some())
            || reads().count() > MAX_LARGE_READS;
        let (source, places) = (rule.source.clone(), rule.places().into());
        Ok(Compiled::Done(Arc::new(Program {
            main: Level::new(source, RangeId::MAIN, test, Vec::new(), Vec::new(), places),
            can_fault,
            size,
            reads_of_parts,
            memory_bytes: if rule.condition.is_some() { bytes } else { 0 },
            sets: planner.sets,
            digest: crate::digest::short_digest_of(&typer.constants),
            description,
            literals,
        })))
    }

    /// That of a set, or after the last one the subset's own.
    pub fn level(&self, index: usize) -> &Level {
        self.sets.get(index).unwrap_or(&self.main)
    }
}

pub fn too_much_memory() -> ProtocolError {
    Code::TooLarge.because(format!(
        "the conditions of a connection's subsets may take at most {} MiB once they are compiled; \
         use fewer values, or a subquery in place of a long list",
        MAX_FILTER_BYTES_PER_CONNECTION >> 20
    ))
}

/// Without its arguments.
fn memory_bytes(part: &Expr) -> usize {
    size_of::<Expr>()
        + match &part.op {
            Op::Among(values) => list_bytes(values),
            Op::Value(Value::Array(values)) => list_bytes(values),
            Op::Value(value) => heap_bytes(value),
            _ => 0,
        }
}

fn list_bytes(values: &[Value]) -> usize {
    let indexed = if values.len() > MAX_INDEXED_VALUES { 0 } else { INDEX_BYTES };
    values.iter().map(|value| size_of::<Value>() + heap_bytes(value) + indexed).sum()
}

fn heap_bytes(value: &Value) -> usize {
    match value {
        Value::Text(text) | Value::Json(text) => ALLOCATION_BYTES + text.len(),
        Value::Numeric(number) => ALLOCATION_BYTES + number.heap_bytes(),
        _ => 0,
    }
}
