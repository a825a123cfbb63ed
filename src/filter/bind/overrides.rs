//! Refuses what a cast or an operator of the user's own may have given another meaning.

use crate::catalog::SchemaObjects;
use crate::filter::kind::Kind;
use crate::filter::node::{Form, Node};
use crate::protocol::{Code, ProtocolError};

pub fn require_builtin_meaning(tree: &Node, library: &SchemaObjects) -> Result<(), ProtocolError> {
    if library.casts.is_empty() && library.operators.is_empty() {
        return Ok(());
    }
    let kind = |oid: &u32| Kind::of(*oid, "", library);
    let refuse = |what| Err(Code::Unsupported.because(format!("it may use your own {what}")));
    for node in tree.all() {
        if let (Form::Cast(target), [operand]) = (&node.form, node.args.as_slice()) {
            for (from, to) in library.casts.iter().map(|(from, to)| (kind(from), kind(to))) {
                let is_source =
                    operand.evident_kind().is_none_or(|kind| kind.scalar() == from.scalar());
                if to.scalar() == target.kind.scalar() && is_source && !is_literal(operand) {
                    return refuse(format!("cast from {from} to {to}"));
                }
            }
        }
        for (operator, operands) in applications(node) {
            for (_, left, right) in library.operators.iter().filter(|(name, ..)| name == operator) {
                let taken = [kind(left), kind(right)];
                if may_pick(&taken, operands) {
                    return refuse(format!("operator {} {operator} {}", taken[0], taken[1]));
                }
            }
        }
    }
    Ok(())
}

fn applications(node: &Node) -> Vec<(&str, [&Node; 2])> {
    let Some((first, rest)) = node.args.split_first() else { return Vec::new() };
    let with_each = |operator| rest.iter().map(|other| (operator, [first, other])).collect();
    match node.form {
        Form::Operator(operator) | Form::Quantified { operator, .. } => with_each(operator),
        Form::InList | Form::NullIf | Form::IsDistinct => with_each("="),
        Form::AnyOf(operator) => {
            let pairs = rest.iter().flat_map(|select| first.args.iter().zip(&select.args[0].args));
            pairs.map(|pair| (operator, pair.into())).collect()
        }
        _ => Vec::new(),
    }
}

fn may_pick(taken: &[Kind; 2], [left, right]: [&Node; 2]) -> bool {
    // A literal is first tried with the other operand's type.
    let known = [(left, right), (right, left)]
        .map(|(own, other)| if is_literal(own) { other } else { own }.evident_kind());
    let known = known.each_ref().map(|kind| kind.as_ref().map(Kind::scalar));
    match known {
        // Postgres has an exact match of its own for every type but varchar.
        [Some(left), Some(right)] if left == right && *left != Kind::Varchar => {
            taken.iter().all(|kind| kind.scalar() == left)
        }
        _ => known
            .iter()
            .zip(taken)
            .all(|(known, taken)| known.is_none_or(|kind| kind.common(taken.scalar()).is_some())),
    }
}

fn is_literal(node: &Node) -> bool {
    matches!(node.form, Form::Text(_) | Form::Null)
}
