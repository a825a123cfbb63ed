//! What can be compiled of a rule that cannot be as a whole. Every row of the subset passes it.

use super::expression::{chain, unnested};
use super::scope::Scope;
use super::{Binder, Condition, Purpose, Rule};
use crate::catalog::{Catalog, Table};
use crate::filter::node::{Form, Node};
use crate::filter::with_stack;
use sqlparser::ast::{BinaryOperator, Expr};
use std::sync::Arc;

impl Rule {
    /// The tests are the operands of the outermost `AND`s and `OR`s. Those that `keeps` leaves out count
    /// as true, like those with a subquery and those that cannot be bound. Also returns their number.
    pub fn bind_loosely(
        catalog: &Catalog,
        (table, role): (&Arc<Table>, &str),
        condition: Option<&Condition>,
        keeps: &(dyn Fn(usize) -> bool + Sync),
    ) -> (Option<Rule>, usize) {
        let mut binder = Binder::new(catalog, role, Purpose::Loosening(keeps));
        let rule = Rule::bind_with(&mut binder, table, condition).ok().flatten();
        (rule.filter(|rule| !rule.is_pending), binder.tests)
    }
}

impl Binder<'_> {
    pub(super) fn loosely(
        &mut self,
        expr: &Expr,
        scope: &Scope<'_>,
        keeps: &dyn Fn(usize) -> bool,
    ) -> Node {
        let expr = unnested(expr);
        if let Expr::BinaryOp { op: op @ (BinaryOperator::And | BinaryOperator::Or), .. } = expr {
            let form = if *op == BinaryOperator::And { Form::And } else { Form::Or };
            let operands = chain(expr, op).into_iter();
            return form.of(Vec::from_iter(
                operands.map(|it| with_stack(|| self.loosely(it, scope, keeps))),
            ));
        }
        let (number, open) = (self.tests, self.open.len());
        self.tests += 1;
        let bound = keeps(number).then(|| self.exactly(expr, scope).ok()).flatten();
        self.open.truncate(open);
        let reads_a_table = |node: &Node| match &node.form {
            Form::Select(ranges) => ranges.iter().any(|range| range.source.is_some()),
            _ => false,
        };
        bound.filter(|test| !test.all().any(reads_a_table)).unwrap_or(Form::Bool(true).leaf())
    }
}
