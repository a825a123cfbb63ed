//! Binds literals and parameters.

use super::Binder;
use super::expression::{Bound, unnested};
use super::scope::{Arguments, Scope};
use crate::filter::kind::Kind;
use crate::filter::node::{COMPARISONS, Form, NODE_BYTES, Node};
use crate::filter::parse::unsupported;
use crate::postgres::value::{Encoding, from_json};
use crate::protocol::{Code, ProtocolError};
use serde_json::value::RawValue;
use sqlparser::ast::{Expr, Value};

impl Binder<'_> {
    pub(super) fn operands(
        &mut self,
        left: &Expr,
        operator: &str,
        right: &Expr,
        scope: &Scope<'_>,
    ) -> Result<[Node; 2], ProtocolError> {
        let takes_json = |other: &Node| {
            other.evident_kind() == Some(Kind::Jsonb)
                && (COMPARISONS.contains(&operator) || ["@>", "<@"].contains(&operator))
        };
        if placeholder(left).is_some() {
            let right = self.expression(right, scope)?;
            return Ok([self.operand(left, takes_json(&right), scope)?, right]);
        }
        let left = self.expression(left, scope)?;
        let mut value = self.operand(right, takes_json(&left), scope)?;
        // A number picks an array's element, and a string an object's member.
        if let (Form::Text(index), Some(json), "->" | "->>") =
            (&value.form, placeholder(right).and_then(|param| client_param(param, scope)), operator)
            && json.parse::<i32>().is_ok()
        {
            value = Form::Number(index.clone()).leaf();
        }
        Ok([left, value])
    }

    /// Where jsonb is wanted, a parameter is the JSON value itself.
    pub(super) fn operand(&mut self, expr: &Expr, is_json: bool, scope: &Scope<'_>) -> Bound {
        match placeholder(expr) {
            Some(value) => self.literal(value, is_json, scope),
            None => self.expression(expr, scope),
        }
    }

    pub(super) fn literal(&mut self, value: &Value, is_json: bool, scope: &Scope<'_>) -> Bound {
        let is_decimal =
            |digits: &str| digits.bytes().all(|byte| b"0123456789._eE+-".contains(&byte));
        let form = match value {
            Value::Null => Form::Null,
            Value::Boolean(value) => Form::Bool(*value),
            Value::Number(digits, _)
                if digits
                    .split_once(['e', 'E'])
                    .is_some_and(|(_, power)| power.trim_matches(['+', '-']).len() > 3) =>
            {
                return Err(Code::TooLarge.because("a number's exponent has at most 3 digits"));
            }
            Value::Number(digits, false) if is_decimal(digits) => Form::Number(digits.clone()),
            Value::SingleQuotedString(text) => Form::Text(text.clone()),
            Value::DollarQuotedString(text) => Form::Text(text.value.clone()),
            Value::Placeholder(written) => return self.parameter(value, written, is_json, scope),
            other => return Err(unsupported(other)),
        };
        self.counted(form.leaf())
    }

    fn counted(&mut self, literal: Node) -> Bound {
        self.spend(literal.weight()).map(|()| literal)
    }

    fn parameter(
        &mut self,
        value: &Value,
        written: &str,
        is_json: bool,
        scope: &Scope<'_>,
    ) -> Bound {
        let invalid = |problem: &str| Code::Invalid.because(format!("{written:.20} {problem}"));
        let number =
            number_of(value).ok_or_else(|| invalid("is no parameter; write $1, $2 and so on"))?;
        if let Arguments::Routine { values, .. } = scope.context.arguments {
            return self.copy(&values.get(number - 1).ok_or_else(|| invalid("is no argument"))?.1);
        }
        let json = client_param(value, scope).ok_or_else(|| invalid("has no value in `params`"))?;
        // Each use reads all of it, though it may come to less, as an array of spaces does.
        if !self.used_params.insert(number) {
            self.spend(json.len() / NODE_BYTES / 4)?;
        }
        match param_text(json, is_json).map_err(|problem| invalid(&problem))? {
            Some(text) if text.contains('\0') => Err(invalid("holds the character U+0000")),
            Some(text) => self.counted(Form::Text(text).leaf()),
            None => Ok(Form::Null.leaf()),
        }
    }
}

fn placeholder(expr: &Expr) -> Option<&Value> {
    let Expr::Value(value) = unnested(expr) else { return None };
    matches!(value.value, Value::Placeholder(_)).then_some(&value.value)
}

fn number_of(value: &Value) -> Option<usize> {
    let Value::Placeholder(written) = value else { return None };
    written.strip_prefix('$')?.parse().ok().filter(|number| *number > 0)
}

fn client_param<'s>(value: &Value, scope: &Scope<'s>) -> Option<&'s str> {
    let Arguments::Client(params) = scope.context.arguments else { return None };
    params.get(number_of(value)? - 1)
}

/// Postgres's text for a parameter, whose type then follows from its place, as a literal's does.
fn param_text(json: &str, is_json: bool) -> Result<Option<String>, String> {
    let value: &RawValue = serde_json::from_str(json).map_err(|error| error.to_string())?;
    let array_of = |element| Encoding::Array { element: Box::new(element), delimiter: b',' };
    let text = match json.bytes().next() {
        Some(b'[') if !is_json => from_json(&array_of(Encoding::Decimal), value)
            .or_else(|_| from_json(&array_of(Encoding::Boolean), value)),
        Some(b'"') if !is_json => from_json(&Encoding::Text, value),
        _ => from_json(&Encoding::Json, value),
    };
    text.map_err(|_| "is neither valid text nor an array of strings, numbers or booleans".into())
}
