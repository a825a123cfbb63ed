//! Binds `FROM`: tables with their policies, joins, derived tables and functions.

use super::Binder;
use super::call::Callee;
use super::routine::Argument;
use super::rows::{Arm, Rows};
use super::scope::{Arguments, Context, Item, Scope};
use crate::filter::node::{Form, Node, Range};
use crate::filter::parse::{name, qualified_name, unsupported};
use crate::protocol::ProtocolError;
use sqlparser::ast::{
    Join, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins,
};
use std::sync::Arc;

type Arms = Result<Vec<Arm>, ProtocolError>;

impl Binder<'_> {
    pub(super) fn from(&mut self, list: &[TableWithJoins], scope: &Scope<'_>) -> Arms {
        let mut arms = vec![Arm::default()];
        for entry in list {
            for before in std::mem::take(&mut arms) {
                for arm in self.joins(entry, &scope.with(&before.items), scope)? {
                    arms.push(self.joined(&before, arm)?);
                }
            }
        }
        Ok(arms)
    }

    pub(super) fn joined(&mut self, left: &Arm, right: Arm) -> Result<Arm, ProtocolError> {
        let nodes = left.conditions.iter().chain(left.ranges.iter().map(|(_, extra)| extra));
        nodes.into_iter().try_for_each(|node| self.spend_on(node))?;
        self.spend(1 + left.items.len())?;
        let mut arm = left.clone();
        arm.ranges.extend(right.ranges);
        arm.conditions.extend(right.conditions);
        arm.items.extend(right.items);
        arm.is_loose |= right.is_loose;
        Ok(arm)
    }

    /// `lateral` also has the entries that come before this one.
    fn joins(&mut self, entry: &TableWithJoins, lateral: &Scope<'_>, scope: &Scope<'_>) -> Arms {
        let mut arms = self.nested(|binder| binder.factor(&entry.relation, lateral, scope))?;
        for join in &entry.joins {
            for left in std::mem::take(&mut arms) {
                arms.extend(self.join(&left, join, lateral, scope)?);
            }
        }
        Ok(arms)
    }

    fn join(&mut self, left: &Arm, join: &Join, lateral: &Scope<'_>, scope: &Scope<'_>) -> Arms {
        use JoinOperator::{CrossJoin, Inner, Left, LeftOuter};
        let (constraint, keeps_left) = match &join.join_operator {
            JoinOperator::Join(on) | Inner(on) | CrossJoin(on) if !join.global => (on, false),
            Left(on) | LeftOuter(on) if !join.global => (on, true),
            _ => return Err(unsupported(join)),
        };
        let lateral = lateral.with(&left.items);
        let (mut arms, mut matches, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for mut right in self.nested(|binder| binder.factor(&join.relation, &lateral, scope))? {
            match constraint {
                JoinConstraint::None => {}
                JoinConstraint::On(condition) => {
                    let items = [left.items.as_slice(), &right.items].concat();
                    right.conditions.push(self.expression(condition, &scope.with(&items))?);
                }
                JoinConstraint::Using(columns) => {
                    for column in columns {
                        self.equate(&qualified_name(column)?.1, left, &mut right, scope)?;
                    }
                }
                _ => return Err(unsupported(join)),
            }
            if keeps_left {
                missing.clone_from(&right.items);
                matches.push(self.joined(&right, Arm::default())?.select(Vec::new()));
            }
            arms.push(self.joined(left, right)?);
        }
        if keeps_left {
            missing.iter_mut().for_each(|item| item.is_null = true);
            let conditions = vec![Form::Exists.of(matches).negated_if(true)];
            arms.push(self.joined(left, Arm { conditions, items: missing, ..Arm::default() })?);
        }
        Ok(arms)
    }

    fn equate(
        &mut self,
        column: &str,
        left: &Arm,
        right: &mut Arm,
        scope: &Scope<'_>,
    ) -> Result<(), ProtocolError> {
        let context = Context { arguments: Arguments::None, ..scope.context.clone() };
        let alone = Scope::new(&context);
        let sides = [
            self.column(None, column, &alone.with(&left.items))?,
            self.column(None, column, &alone.with(&right.items))?,
        ];
        right.conditions.push(Form::Operator("=").of(sides));
        self.spend(right.items.len())?;
        for item in &mut right.items {
            Arc::make_mut(&mut item.merged).insert(column.into());
        }
        Ok(())
    }

    fn factor(&mut self, factor: &TableFactor, lateral: &Scope<'_>, scope: &Scope<'_>) -> Arms {
        let (function, args, alias) = match factor {
            TableFactor::Table {
                name: object,
                alias,
                args,
                with_hints,
                version: None,
                with_ordinality: false,
                partitions,
                json_path: None,
                sample: None,
                index_directives,
                inheritance: _,
            } if with_hints.is_empty() && partitions.is_empty() && index_directives.is_empty() => {
                let Some(args) = args else {
                    return Ok(vec![self.table_arm(object, alias.as_ref(), scope)?]);
                };
                (object.clone(), self.arguments(&args.args, lateral)?, alias)
            }
            TableFactor::Function { name, args, with_ordinality: false, alias, lateral: _ } => {
                (name.clone(), self.arguments(args, lateral)?, alias)
            }
            TableFactor::UNNEST {
                alias,
                array_exprs,
                with_offset: false,
                with_ordinality: false,
                ..
            } => {
                let args = self.each(array_exprs, lateral)?.into_iter().map(|arg| (None, arg));
                (vec!["unnest".into()].into(), args.collect(), alias)
            }
            TableFactor::Derived { lateral: is_lateral, subquery, alias, sample: None } => {
                let rows = self.query(subquery, if *is_lateral { lateral } else { scope })?;
                rows.require_unlimited()?;
                if alias.as_ref().is_some_and(|alias| !alias.columns.is_empty()) {
                    rows.require_width(rows.names.len())?;
                }
                return Ok(derived(rows, alias.as_ref(), ""));
            }
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.joins(table_with_joins, lateral, scope);
            }
            other => return Err(unsupported(other)),
        };
        let rows = self.function_rows(&function, args, lateral)?;
        Ok(derived(rows, alias.as_ref(), &qualified_name(&function)?.1))
    }

    fn table_arm(
        &mut self,
        object: &ObjectName,
        alias: Option<&TableAlias>,
        scope: &Scope<'_>,
    ) -> Result<Arm, ProtocolError> {
        let (source, id) = (self.source(object, scope.context)?, self.new_range()?);
        let mut item = Item::table(&source.table, id, scope.context.role);
        match alias {
            Some(alias) if !alias.columns.is_empty() => return Err(unsupported(alias)),
            Some(alias) => item.alias = name(&alias.name),
            None => {}
        }
        let policy = self.policies(&source.table, id, scope.context)?;
        let range = (Range { id, source: Some(source) }, policy.unwrap_or(Form::Bool(true).leaf()));
        Ok(Arm { ranges: vec![range], items: vec![item], ..Arm::default() })
    }

    pub(super) fn function_rows(
        &mut self,
        function: &ObjectName,
        args: Vec<Argument>,
        scope: &Scope<'_>,
    ) -> Result<Rows, ProtocolError> {
        let callee = self.callee(function, scope)?;
        let returns_set = callee.returns_set();
        match callee {
            Callee::Routines(routines) if returns_set => self.routine_rows(&routines, args, scope),
            Callee::Routines(routines) => {
                Ok(Rows::of_one(vec![self.routine_value(&routines, args, scope)?]))
            }
            Callee::Builtin(name, builtin) => {
                let column = name.contains("_array_elements").then(|| "value".to_owned());
                let (id, call) = (self.new_range()?, self.builtin(name, builtin, args, scope)?);
                let arm =
                    Arm { ranges: vec![(Range { id, source: None }, call)], ..Arm::default() };
                Ok(Rows::new(vec![column], vec![(arm, vec![Form::Element(id).leaf()])]))
            }
        }
    }
}

fn derived(rows: Rows, alias: Option<&TableAlias>, function: &str) -> Vec<Arm> {
    let entry = alias.map_or(function.into(), |alias| name(&alias.name));
    let renamed = |index: usize| Some(name(&alias?.columns.get(index)?.name));
    let Rows { names, arms, has_star, .. } = rows;
    let with_item = |(mut arm, outputs): (Arm, Vec<Node>)| {
        let named = names.iter().enumerate().map(|(index, name)| renamed(index).or(name.clone()));
        let columns = named.map(|name| name.unwrap_or(entry.clone())).zip(outputs).collect();
        let mut item = Item::derived(&entry, columns);
        item.is_function = !function.is_empty() && names.len() == 1;
        item.is_unordered = has_star;
        arm.items = vec![item];
        arm
    };
    arms.into_iter().map(with_item).collect()
}
