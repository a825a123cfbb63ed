//! Bounds the time and memory that a delegated `where` takes Postgres, which cannot interrupt most functions.

use super::delegate::OPERATORS;
use super::expression::{COSTLY_OPERATORS, is_search};
use crate::filter::kind::Kind;
use crate::filter::node::{Form, Node};
use crate::postgres::value::exponents;
use crate::protocol::{Code, ProtocolError};

/// Each may take long, or give a value as large as its operands together.
const MAX_COSTLY_PARTS: usize = 64;
const MAX_PATTERN_BYTES: usize = 256;
/// The product of a pattern's counts, such as `{3}`, by which compiling it multiplies its size.
const MAX_REPEATS: u64 = 10_000;
/// Of the numbers in a `where` that multiplies or divides.
const MAX_DIGITS: usize = 10_000;
/// Of the constants that functions work on, as Postgres prints them.
const MAX_COMPUTED_BYTES: usize = 16 << 10;
/// Rounding fills a number up to its places.
const MAX_PLACES: u32 = 100;

pub(super) fn require_bounded(tree: &Node) -> Result<(), ProtocolError> {
    let (mut costly, mut multiplies) = (0, false);
    for node in tree.all() {
        require_modest(node)?;
        match &node.form {
            Form::Operator(operator)
            | Form::Quantified { operator, .. }
            | Form::AnyOf(operator) => {
                let is_costly = COSTLY_OPERATORS.contains(operator) || OPERATORS.contains(operator);
                costly += usize::from(is_costly || *operator == "||");
                multiplies |= ["*", "/", "%"].contains(operator);
                if ["~", "~*", "!~", "!~*"].contains(operator) {
                    require_plain_pattern(node)?;
                } else if *operator == "@@" && !node.args.iter().any(is_of_text_search) {
                    return Err(
                        Code::Unsupported.because("@@ needs a tsvector or a tsquery on one side")
                    );
                }
            }
            Form::Call(name) | Form::Extension(name) => {
                costly += if name == "concat" { node.args.len() } else { 1 };
                multiplies |= name == "mod";
            }
            // Printing an array within an array doubles its quotes, at each level.
            Form::Array | Form::ArrayOf { .. } => {
                if node
                    .all()
                    .skip(1)
                    .any(|inner| matches!(inner.form, Form::Array | Form::ArrayOf { .. }))
                {
                    return Err(Code::Unsupported.because("it may have no array within an array"));
                }
                costly += node.args.iter().filter(|element| !element.is_constant()).count();
            }
            _ => {}
        }
    }
    let digits = tree.all().map(|node| match &node.form {
        Form::Text(text) | Form::Number(text) if text.trim().parse::<f64>().is_ok() => {
            text.len() + exponents(text.bytes())
        }
        _ => 0,
    });
    if costly > MAX_COSTLY_PARTS {
        Err(Code::TooLarge.because(format!(
            "it has at most {MAX_COSTLY_PARTS} calls, products, patterns and concatenations"
        )))
    } else if multiplies && digits.sum::<usize>() > MAX_DIGITS {
        Err(Code::TooLarge
            .because(format!("with * or /, its numbers have at most {MAX_DIGITS} digits together")))
    } else if computed_bytes(tree, false) > MAX_COMPUTED_BYTES {
        Err(Code::TooLarge.because(format!(
            "the constants of its calls and concatenations have at most {MAX_COMPUTED_BYTES} bytes together"
        )))
    } else {
        Ok(())
    }
}

fn is_of_text_search(operand: &Node) -> bool {
    let is_its_type = |name: &str| name.ends_with("tsvector") || name.ends_with("tsquery");
    match &operand.form {
        Form::Call(name) => is_its_type(name),
        _ => operand.evident_kind().is_some_and(|kind| is_its_type(&kind.to_string())),
    }
}

fn require_plain_pattern(test: &Node) -> Result<(), ProtocolError> {
    let (Form::Operator(_), [_, Node { form: Form::Text(pattern), .. }]) =
        (&test.form, &test.args[..])
    else {
        return Err(
            Code::Unsupported.because("a regular expression must be one literal or one parameter")
        );
    };
    let counts = pattern.split('{').skip(1).filter_map(|rest| {
        rest.split_once('}')?
            .0
            .split(',')
            .filter_map(|count| count.trim().parse::<u64>().ok())
            .max()
    });
    let mut escaped = pattern.split("\\\\").flat_map(|part| part.split('\\').skip(1));
    // Options at its start could give all this another meaning.
    let has_options = pattern.starts_with("***")
        || pattern
            .strip_prefix("(?")
            .is_some_and(|rest| !rest.starts_with([':', '=', '!', '<']) && !rest.starts_with("i)"));
    if has_options || escaped.any(|rest| rest.starts_with(|first| ('1'..='9').contains(&first))) {
        Err(Code::Unsupported
            .because("a regular expression may have no back reference, and no option but (?i)"))
    } else if pattern.len() > MAX_PATTERN_BYTES
        || counts.fold(1, |all: u64, count| all.saturating_mul(count.max(1))) > MAX_REPEATS
    {
        Err(Code::TooLarge.because(format!(
            "a regular expression has at most {MAX_PATTERN_BYTES} bytes, and its counts multiply to at most {MAX_REPEATS}"
        )))
    } else {
        Ok(())
    }
}

/// The bytes of the constants under a call, a concatenation, a cast to text or a search for words.
fn computed_bytes(node: &Node, is_operand: bool) -> usize {
    let computes = match &node.form {
        Form::Text(text) | Form::Number(text) if is_operand => {
            return text.len() + exponents(text.bytes());
        }
        Form::Call(_) | Form::Extension(_) => true,
        Form::Operator(operator) => OPERATORS.contains(operator) || ["||", "%"].contains(operator),
        Form::Cast(to) => to.kind.is_text() && node.args.iter().any(|it| !it.args.is_empty()),
        _ => false,
    };
    let bytes =
        |operand| crate::filter::with_stack(|| computed_bytes(operand, is_operand || computes));
    node.args.iter().map(bytes).sum()
}

/// Refuses what could make much of little.
fn require_modest(node: &Node) -> Result<(), ProtocolError> {
    let has_few_places = |places: &Node| match &places.form {
        Form::Number(text) | Form::Text(text) => {
            text.parse().is_ok_and(|places: i32| places.unsigned_abs() <= MAX_PLACES)
        }
        _ => false,
    };
    let reads_numbers = |kind: &Kind| {
        matches!(kind, Kind::Numeric | Kind::Jsonb | Kind::Array(_) | Kind::Opaque("numrange"))
    };
    let problem = match (&node.form, &node.args[..]) {
        (_, operands) if is_search(node) && !operands.iter().any(Node::is_constant) => {
            "trim, position and strpos need a constant on one side".into()
        }
        (Form::Call(name), [_, places])
            if ["round", "trunc"].contains(&name.as_str()) && !has_few_places(places) =>
        {
            format!("{name} takes a number of places that is written out, up to {MAX_PLACES}")
        }
        // '1e' || '99999'
        (Form::Cast(to), _) if reads_numbers(&to.kind) && node.all().any(is_concatenation) => {
            format!("a concatenation cannot be cast to {}", to.kind)
        }
        _ => return Ok(()),
    };
    Err(Code::Unsupported.because(problem))
}

pub(super) fn is_concatenation(node: &Node) -> bool {
    node.form == Form::Operator("||") || matches!(&node.form, Form::Call(name) if name == "concat")
}
