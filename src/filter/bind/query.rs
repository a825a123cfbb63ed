//! Binds a subquery. Unions and outer joins become several arms, each a plain inner join.

use super::Binder;
use super::call::plain_arguments;
use super::expression::unnested;
use super::rows::{Arm, Outputs, Rows, exact};
use super::scope::Scope;
use crate::filter::kind::Kind;
use crate::filter::node::{Aggregate, Form, NODE_BYTES, Node};
use crate::filter::parse::{name, unsupported};
use crate::protocol::{Code, ProtocolError};
use sqlparser::ast::{
    CastKind, Distinct, Expr, GroupByExpr, LimitClause, OrderByKind, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, SetOperator, SetQuantifier,
};

impl Binder<'_> {
    pub(super) fn any_of(
        &mut self,
        left: &Expr,
        operator: &'static str,
        query: &Query,
        scope: &Scope<'_>,
    ) -> Result<Node, ProtocolError> {
        let values = match unnested(left) {
            Expr::Tuple(values) if operator == "=" => self.each(values, scope)?,
            value => vec![self.expression(value, scope)?],
        };
        let rows = self.query(query, scope)?;
        if let ([value], [(arm, outputs)], false) =
            (values.as_slice(), rows.arms.as_slice(), rows.is_limited)
            && let Some(array) = arm.unnested(outputs).filter(|array| !array.is_constant())
        {
            let array = Form::Coalesce.of([array.clone(), Form::Text("{}".into()).leaf()]);
            return Ok(Form::Quantified { operator, is_all: false }.of([value.clone(), array]));
        }
        let arms = rows.into_arms(values.len())?;
        Ok(Form::AnyOf(operator).of(Vec::from_iter([Form::Row.of(values)].into_iter().chain(arms))))
    }

    pub(super) fn query(
        &mut self,
        query: &Query,
        scope: &Scope<'_>,
    ) -> Result<Rows, ProtocolError> {
        let Query {
            with,
            body,
            order_by,
            limit_clause,
            fetch,
            locks,
            for_clause,
            settings,
            format_clause,
            pipe_operators,
        } = query;
        let has_plain_limit = match limit_clause {
            Some(LimitClause::LimitOffset { limit: Some(limit), offset: None, limit_by }) => {
                let limit = limit.to_string();
                self.spend(limit.len() / NODE_BYTES)?;
                limit_by.is_empty() && limit.parse::<u32>().is_ok_and(|rows| rows > 0)
            }
            other => other.is_none(),
        };
        let is_plain = (with, fetch, for_clause, settings, format_clause)
            == (&None, &None, &None, &None, &None)
            && locks.is_empty()
            && pipe_operators.is_empty();
        if let Some(OrderByKind::Expressions(keys)) = order_by.as_ref().map(|order| &order.kind) {
            self.spend(keys.len())?;
        }
        // An aggregate there would turn the query into one row.
        let has_plain_order = order_by.as_ref().is_none_or(|order| match &order.kind {
            OrderByKind::Expressions(keys) => keys.iter().all(|key| {
                matches!(
                    key.expr,
                    Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::Value(_)
                )
            }),
            _ => false,
        });
        if !is_plain || !has_plain_limit || !has_plain_order {
            return Err(unsupported(query));
        }
        let mut rows = self.set_expression(body, scope)?;
        rows.is_limited |= limit_clause.is_some();
        if order_by.is_some() {
            rows.is_ordered = true;
            rows.loosen();
        }
        Ok(rows)
    }

    fn set_expression(&mut self, body: &SetExpr, scope: &Scope<'_>) -> Result<Rows, ProtocolError> {
        self.nested(|binder| match body {
            SetExpr::Select(select) if is_plain(select) => binder.select(select, scope),
            SetExpr::Query(query) => binder.query(query, scope),
            SetExpr::SetOperation { left, op: SetOperator::Union, set_quantifier, right }
                if matches!(
                    set_quantifier,
                    SetQuantifier::None | SetQuantifier::All | SetQuantifier::Distinct
                ) =>
            {
                let mut rows = binder.set_expression(left, scope)?;
                let more = binder.set_expression(right, scope)?;
                rows.require_unlimited().and(more.require_unlimited())?;
                more.require_width(rows.names.len()).and(rows.require_width(rows.names.len()))?;
                rows.arms.extend(more.arms);
                if *set_quantifier != SetQuantifier::All {
                    rows.loosen();
                }
                Ok(rows)
            }
            other => Err(unsupported(other)),
        })
    }

    fn select(&mut self, select: &Select, scope: &Scope<'_>) -> Result<Rows, ProtocolError> {
        let mut rows = Rows::default();
        for mut arm in self.from(&select.from, scope)? {
            let items = std::mem::take(&mut arm.items);
            let scope = scope.with(&items);
            arm.conditions.extend(self.each(&select.selection, &scope)?);
            if let [SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. }] =
                select.projection.as_slice()
                && let Some(arms) = self.set_returning(expr, &scope)?
            {
                rows.names = vec![output_name(&select.projection[0])];
                for (more, outputs) in arms {
                    rows.arms.push((self.joined(&arm, more)?, outputs));
                }
                continue;
            }
            let (mut names, mut outputs) = (Vec::new(), Vec::new());
            let has_merged = items.iter().any(|item| !item.merged.is_empty());
            for item in &select.projection {
                let qualifier = match item {
                    SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => {
                        names.push(output_name(item));
                        outputs.push(as_output(self.expression(expr, &scope)?));
                        continue;
                    }
                    SelectItem::Wildcard(_) => None,
                    SelectItem::QualifiedWildcard(
                        SelectItemQualifiedWildcardKind::ObjectName(object),
                        _,
                    ) => Some(crate::filter::parse::qualified_name(object)?.1),
                    other => return Err(unsupported(other)),
                };
                self.spend(items.len())?;
                for item in
                    items.iter().filter(|item| qualifier.as_ref().is_none_or(|q| *q == item.alias))
                {
                    rows.has_star |= item.is_unordered || has_merged;
                    for column in item.names() {
                        item.require_readable(column, "*")?;
                        self.spend(1)?;
                        if qualifier.is_none() && item.merged.contains(column) {
                            continue;
                        }
                        names.push(Some(column.into()));
                        outputs.push(self.column_of(item, column)?);
                    }
                }
            }
            rows.names = names;
            rows.arms.push((arm, outputs));
        }
        let mut rows = self.aggregated(rows)?;
        if matches!(select.distinct, Some(Distinct::Distinct)) {
            rows.loosen();
        }
        Ok(rows)
    }

    /// `SELECT f()::type`, for an `f` that returns a set.
    fn set_returning(
        &mut self,
        expr: &Expr,
        scope: &Scope<'_>,
    ) -> Result<Option<Outputs>, ProtocolError> {
        match unnested(expr) {
            Expr::Cast {
                kind: CastKind::Cast | CastKind::DoubleColon,
                expr,
                data_type,
                format: None,
            } => {
                let mut arms = self.nested(|binder| binder.set_returning(expr, scope))?;
                for output in arms.iter_mut().flatten().flat_map(|(_, outputs)| outputs) {
                    *output = self.cast(output.clone(), data_type, scope.context)?;
                }
                Ok(arms)
            }
            // A `where` may call nothing that returns a set.
            Expr::Function(function)
                if !scope.context.is_clients()
                    && self
                        .callee(&function.name, scope)
                        .is_ok_and(|callee| callee.returns_set()) =>
            {
                let args = self.arguments(plain_arguments(function)?, scope)?;
                Ok(Some(self.function_rows(&function.name, args, scope)?.arms))
            }
            _ => Ok(None),
        }
    }

    /// A query with aggregates has one row, in which each of them is a subquery.
    fn aggregated(&mut self, mut rows: Rows) -> Result<Rows, ProtocolError> {
        let outputs = rows.arms.iter().flat_map(|(_, outputs)| outputs).flat_map(Node::all);
        if !outputs.into_iter().any(Node::is_aggregate) {
            return Ok(rows);
        }
        let [(arm, outputs)] = rows.arms.as_mut_slice() else {
            return Err(Code::Unsupported
                .because("an aggregate over an outer join or a union cannot be followed"));
        };
        outputs.iter_mut().try_for_each(|output| self.replace_aggregates(output, arm))?;
        *arm = Arm::default();
        Ok(rows)
    }

    fn replace_aggregates(&mut self, node: &mut Node, arm: &Arm) -> Result<(), ProtocolError> {
        let Form::Aggregate { aggregate, is_distinct } = node.form else {
            return node.args.iter_mut().try_for_each(|arg| self.replace_aggregates(arg, arm));
        };
        let (mut arm, values) = (self.joined(arm, Arm::default())?, std::mem::take(&mut node.args));
        let mut read = values.iter().flat_map(Node::all).filter_map(Node::range).peekable();
        if read.peek().is_some() && !read.any(|range| arm.has(range)) {
            return Err(Code::Unsupported
                .because("an aggregate of an outer query's columns cannot be followed"));
        }
        drop(read);
        let is_loose = arm.is_loose || is_distinct;
        let subquery = match aggregate {
            Aggregate::Array => Form::ArrayOf { is_null_if_empty: true }.of([arm.select(values)]),
            Aggregate::Count => {
                arm.conditions.push(Form::IsNull.of(values).negated_if(true));
                Form::Count.of([arm.select(Vec::new())])
            }
        };
        *node = exact(subquery, is_loose)?;
        Ok(())
    }
}

/// A literal that a query returns is text.
fn as_output(node: Node) -> Node {
    if matches!(node.form, Form::Text(_)) { node.cast(Kind::Text) } else { node }
}

fn output_name(item: &SelectItem) -> Option<String> {
    let mut expr = match item {
        SelectItem::ExprWithAlias { alias, .. } => return Some(name(alias)),
        SelectItem::UnnamedExpr(expr) => expr,
        _ => return None,
    };
    loop {
        expr = match expr {
            Expr::Nested(inner) | Expr::Cast { expr: inner, .. } => inner,
            Expr::Identifier(column) => return Some(name(column)),
            Expr::CompoundIdentifier(parts) => return parts.last().map(name),
            Expr::Function(function) => return function.name.0.last()?.as_ident().map(name),
            _ => return None,
        };
    }
}

/// Names every field, so that a clause which sqlparser gains cannot be ignored.
fn is_plain(select: &Select) -> bool {
    let Select {
        select_token: _,
        projection: _,
        from: _,
        selection: _,
        top_before_distinct: _,
        window_before_qualify: _,
        flavor: _,
        optimizer_hints: _,
        distinct,
        select_modifiers,
        top,
        exclude,
        into,
        lateral_views,
        prewhere,
        connect_by,
        group_by,
        cluster_by,
        distribute_by,
        sort_by,
        having,
        named_window,
        qualify,
        value_table_mode,
    } = select;
    !matches!(distinct, Some(Distinct::On(_)))
        && *group_by == GroupByExpr::Expressions(Vec::new(), Vec::new())
        && (select_modifiers, top, exclude, into) == (&None, &None, &None, &None)
        && (prewhere, having, qualify, value_table_mode) == (&None, &None, &None, &None)
        && lateral_views.is_empty()
        && connect_by.is_empty()
        && cluster_by.is_empty()
        && distribute_by.is_empty()
        && sort_by.is_empty()
        && named_window.is_empty()
}
