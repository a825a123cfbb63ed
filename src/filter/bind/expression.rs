//! Binds each form of expression.

use super::call::plain_arguments;
use super::scope::Scope;
use super::{Binder, delegate};
use crate::filter::kind::Kind;
use crate::filter::node::{COMPARISONS, Form, Node};
use crate::filter::parse::{name, unsupported};
use crate::protocol::{Code, ProtocolError};
use sqlparser::ast::{
    BinaryOperator, CaseWhen, CastKind, DataType, Expr, FunctionArg, FunctionArgExpr,
    FunctionArguments, InTarget, Interval, TypedString, UnaryOperator,
};

const OPERATORS: [&str; 18] = [
    "~~", "~~*", "!~~", "!~~*", "&&", "@>", "<@", "->", "->>", "#>", "#>>", "?", "?|", "?&", "||",
    "+", "-", "^@",
];
/// They can keep Postgres busy in ways that no time limit interrupts, so clients get only a few.
pub const COSTLY_OPERATORS: [&str; 7] = ["*", "/", "%", "~", "~*", "!~", "!~*"];

const MAX_SHORT_OPERAND_BYTES: usize = 1024;

pub type Bound = Result<Node, ProtocolError>;

impl Binder<'_> {
    pub(super) fn expression(&mut self, expr: &Expr, scope: &Scope<'_>) -> Bound {
        self.nested(|binder| binder.any_form(expr, scope))
    }

    pub(super) fn each<'e>(
        &mut self,
        exprs: impl IntoIterator<Item = &'e Expr>,
        scope: &Scope<'_>,
    ) -> Result<Vec<Node>, ProtocolError> {
        exprs.into_iter().map(|expr| self.expression(expr, scope)).collect()
    }

    fn any_form(&mut self, expr: &Expr, scope: &Scope<'_>) -> Bound {
        let mut unary = |form: Form, operand: &Expr, is_negated: bool| {
            Ok(form.of([self.expression(operand, scope)?]).negated_if(is_negated))
        };
        match expr {
            Expr::IsNull(operand) | Expr::IsUnknown(operand) => unary(Form::IsNull, operand, false),
            Expr::IsNotNull(operand) | Expr::IsNotUnknown(operand) => {
                unary(Form::IsNull, operand, true)
            }
            Expr::IsTrue(operand) => unary(Form::IsTrue, operand, false),
            Expr::IsNotTrue(operand) => unary(Form::IsTrue, operand, true),
            Expr::IsFalse(operand) => unary(Form::IsFalse, operand, false),
            Expr::IsNotFalse(operand) => unary(Form::IsFalse, operand, true),
            Expr::UnaryOp { op: UnaryOperator::Not, expr } => unary(Form::Not, expr, false),
            Expr::UnaryOp { op: UnaryOperator::Plus, expr } => {
                unary(Form::Operator("+"), expr, false)
            }
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => {
                Ok(negative(self.expression(expr, scope)?))
            }
            Expr::Nested(inner) => self.expression(inner, scope),
            Expr::Value(value) => self.literal(&value.value, false, scope),
            Expr::Identifier(word)
                if word.quote_style.is_none() && name(word) == "current_role" =>
            {
                self.current_user(scope)
            }
            Expr::Identifier(column) => self.column(None, &name(column), scope),
            Expr::CompoundIdentifier(parts) if let [.., table, column] = parts.as_slice() => {
                self.column(Some(&name(table)), &name(column), scope)
            }
            Expr::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } => {
                let form = if *op == BinaryOperator::And { Form::And } else { Form::Or };
                Ok(form.of(self.each(chain(expr, op), scope)?))
            }
            Expr::BinaryOp { left, op, right } => {
                let operator = self.operator(op, scope)?;
                Ok(Form::Operator(operator).of(self.operands(left, operator, right, scope)?))
            }
            Expr::IsDistinctFrom(left, right) | Expr::IsNotDistinctFrom(left, right) => {
                let test = Form::IsDistinct.of(self.operands(left, "=", right, scope)?);
                Ok(test.negated_if(matches!(expr, Expr::IsNotDistinctFrom(..))))
            }
            Expr::Between { expr, negated, low, high } => {
                let lower = Form::Operator(">=").of(self.operands(expr, ">=", low, scope)?);
                let upper = Form::Operator("<=").of(self.operands(expr, "<=", high, scope)?);
                Ok(Form::And.of([lower, upper]).negated_if(*negated))
            }
            Expr::In { expr, target: InTarget::List(list), negated, global: false } => {
                let value = self.expression(expr, scope)?;
                let is_json = value.evident_kind() == Some(Kind::Jsonb);
                let list = list.iter().map(|item| self.operand(item, is_json, scope));
                let args = std::iter::once(Ok(value)).chain(list).collect::<Result<Vec<_>, _>>()?;
                Ok(Form::InList.of(args).negated_if(*negated))
            }
            Expr::In { expr, target: InTarget::Subquery(query), negated, global: false } => {
                Ok(self.any_of(expr, "=", query, scope)?.negated_if(*negated))
            }
            Expr::AnyOp { left, compare_op, right, .. } => {
                self.quantified(left, self.operator(compare_op, scope)?, false, right, scope)
            }
            Expr::AllOp { left, compare_op, right } => {
                self.quantified(left, self.operator(compare_op, scope)?, true, right, scope)
            }
            Expr::Like { .. } | Expr::ILike { .. } => self.like(expr, scope),
            Expr::Cast {
                kind: CastKind::Cast | CastKind::DoubleColon,
                expr,
                data_type,
                format: None,
            } => {
                let is_json = matches!(data_type, DataType::JSONB | DataType::JSON);
                let value = self.operand(expr, is_json, scope)?;
                self.cast(value, data_type, scope.context)
            }
            // `char 'ab'` keeps its length, unlike a cast.
            Expr::TypedString(TypedString { data_type, value, uses_odbc_syntax: false })
                if !matches!(data_type, DataType::Char(None) | DataType::Character(None)) =>
            {
                let value = self.literal(&value.value, false, scope)?;
                self.cast(value, data_type, scope.context)
            }
            Expr::Interval(Interval {
                value,
                leading_field: None,
                leading_precision: None,
                ..
            }) if matches!(**value, Expr::Value(_)) => {
                Ok(self.expression(value, scope)?.cast(Kind::Interval))
            }
            Expr::Collate { expr, collation } => {
                let collation = self.collation(collation, scope.context)?;
                Ok(Form::Collate { collation, is_explicit: true }
                    .of([self.expression(expr, scope)?]))
            }
            Expr::Array(array) => Ok(Form::Array.of(self.each(&array.elem, scope)?)),
            Expr::Case { operand, conditions, else_result, .. } => {
                self.case(operand.as_deref(), conditions, else_result.as_deref(), scope)
            }
            Expr::Exists { subquery, negated } => {
                Ok(self.query(subquery, scope)?.into_exists().negated_if(*negated))
            }
            Expr::Subquery(query) => {
                let rows = self.query(query, scope)?;
                rows.into_scalar()
            }
            Expr::Function(function) => match &function.args {
                FunctionArguments::Subquery(query)
                    if function.name.to_string().eq_ignore_ascii_case("array") =>
                {
                    self.query(query, scope)?.into_array()
                }
                _ => self.call(function, scope),
            },
            other => self.keyword_call(other, scope),
        }
    }

    fn operator(
        &self,
        op: &BinaryOperator,
        scope: &Scope<'_>,
    ) -> Result<&'static str, ProtocolError> {
        let written = op.to_string();
        let costly = COSTLY_OPERATORS
            .into_iter()
            .filter(|_| !scope.context.is_clients() || self.delegates());
        let delegated = delegate::OPERATORS.into_iter().filter(|_| self.delegates());
        let mut known = COMPARISONS.into_iter().chain(OPERATORS).chain(costly).chain(delegated);
        known.find(|known| *known == written).ok_or_else(|| {
            let why = match op {
                _ if self.delegates() => "is not allowed; use it in a view",
                BinaryOperator::PGCustomBinaryOperator(_) => {
                    "cannot be followed, as it is not one of Postgres's own"
                }
                _ => "cannot be followed",
            };
            Code::Unsupported.because(format!("the operator {written:.40} {why}"))
        })
    }

    fn quantified(
        &mut self,
        left: &Expr,
        operator: &'static str,
        is_all: bool,
        right: &Expr,
        scope: &Scope<'_>,
    ) -> Bound {
        let Expr::Subquery(query) = unnested(right) else {
            return Ok(Form::Quantified { operator, is_all }.of(self.each([left, right], scope)?));
        };
        if !is_all {
            return self.any_of(left, operator, query, scope);
        }
        let opposite = COMPARISONS.iter().zip(["<>", "=", ">=", ">", "<=", "<"]);
        let opposite = opposite.into_iter().find(|(known, _)| **known == operator);
        let (_, opposite) = opposite.ok_or_else(|| unsupported(format_args!("{operator} ALL")))?;
        Ok(self.any_of(left, opposite, query, scope)?.negated_if(true))
    }

    fn like(&mut self, like: &Expr, scope: &Scope<'_>) -> Bound {
        let (Expr::Like { negated, any, expr, pattern, escape_char }
        | Expr::ILike { negated, any, expr, pattern, escape_char }) = like
        else {
            return Err(unsupported(like));
        };
        let operator = match (matches!(like, Expr::ILike { .. }), negated) {
            (false, false) => "~~",
            (false, true) => "!~~",
            (true, false) => "~~*",
            (true, true) => "!~~*",
        };
        if *any && escape_char.is_none() {
            return self.quantified(expr, operator, false, pattern, scope);
        }
        // The parser takes `LIKE ALL (…)` for a call.
        if let Expr::Function(call) = &**pattern
            && call.name.to_string().eq_ignore_ascii_case("all")
            && let ([FunctionArg::Unnamed(FunctionArgExpr::Expr(patterns))], None) =
                (plain_arguments(call)?, escape_char)
        {
            return self.quantified(expr, operator, true, patterns, scope);
        }
        let value = self.expression(expr, scope)?;
        let pattern = match escape_char {
            Some(escape) if !any => {
                Form::Call("like_escape".into()).of(self.each([&**pattern, escape], scope)?)
            }
            Some(_) => return Err(unsupported(like)),
            None => self.expression(pattern, scope)?,
        };
        Ok(Form::Operator(operator).of([value, pattern]))
    }

    fn case(
        &mut self,
        operand: Option<&Expr>,
        branches: &[CaseWhen],
        default: Option<&Expr>,
        scope: &Scope<'_>,
    ) -> Bound {
        let mut args = Vec::new();
        for CaseWhen { condition, result } in branches {
            args.push(match operand {
                Some(operand) => Form::Operator("=").of(self.each([operand, condition], scope)?),
                None => self.expression(condition, scope)?,
            });
            args.push(self.expression(result, scope)?);
        }
        args.push(
            default.map_or(Ok(Form::Null.leaf()), |default| self.expression(default, scope))?,
        );
        Ok(Form::Case.of(args))
    }
}

pub fn unnested(mut expr: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

/// The operands of `a AND b AND …`, found without recursion.
pub fn chain<'e>(mut expr: &'e Expr, joiner: &BinaryOperator) -> Vec<&'e Expr> {
    let mut operands = Vec::new();
    while let Expr::BinaryOp { left, op, right } = expr
        && op == joiner
    {
        operands.push(&**right);
        expr = left;
    }
    operands.push(expr);
    operands.reverse();
    operands
}

/// Matches take Postgres the product of their operands' sizes. Returns the bytes of its constants.
pub fn require_cheap(node: &Node) -> Result<usize, ProtocolError> {
    let text_bytes = |node: &Node| if let Form::Text(text) = &node.form { text.len() } else { 0 };
    // A policy is not the client's text.
    if let Form::Origin { .. } = node.form {
        return Ok(node.all().map(text_bytes).sum());
    }
    let (mut bytes, mut shortest) = (text_bytes(node), usize::MAX);
    for operand in &node.args {
        let length = crate::filter::with_stack(|| require_cheap(operand))?;
        (bytes, shortest) = (bytes + length, shortest.min(length));
    }
    let is_match = match node.form {
        Form::Operator(operator) | Form::Quantified { operator, .. } => {
            operator.contains(['~', '@', '&', '?'])
        }
        _ => is_search(node),
    };
    if is_match && shortest > MAX_SHORT_OPERAND_BYTES {
        return Err(Code::TooLarge.because(format!(
            "one side of a match must have at most {MAX_SHORT_OPERAND_BYTES} bytes of constants"
        )));
    }
    Ok(bytes)
}

/// A call that looks for one text in another, and cannot be interrupted.
pub(super) fn is_search(node: &Node) -> bool {
    let searches = ["btrim", "ltrim", "rtrim", "position", "strpos"];
    matches!(&node.form, Form::Call(name) if node.args.len() == 2 && searches.contains(&name.as_str()))
}

/// The sign is part of the literal, which decides whether it fits a type.
fn negative(operand: Node) -> Node {
    match &operand.form {
        Form::Number(digits) if !digits.starts_with('-') => {
            Form::Number(format!("-{digits}")).leaf()
        }
        _ => Form::Operator("-").of([operand]),
    }
}
