//! A subset's `groupBy` and `aggregates`, bound.

use super::clauses::{self, Clauses};
use super::link::Link;
use super::order::Term;
use super::plan::{Columns, within};
use crate::catalog::{Column, SchemaObjects};
use crate::filter::{Field, Kind};
use crate::postgres::value::Encoding;
use crate::protocol::{Code, ProtocolError};
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use tokio_postgres::types::Type;

const MAX_NAME_BYTES: usize = 63;

#[derive(Debug)]
pub struct Totals {
    /// The columns of `on`, then those of `groupBy`.
    pub key: Vec<Field>,
    /// Whether equal keys can be written in several ways, as `1.0` and `1.00` are.
    pub has_spellings: bool,
    pub calls: Vec<Call>,
    /// Those of the key, then one for each call.
    pub columns: Vec<Arc<Column>>,
}

#[derive(Debug, Hash)]
pub struct Call {
    pub function: Function,
    /// `None` for `count(*)`.
    pub argument: Option<Term>,
    pub method: Method,
    /// Of its result.
    pub output: Field,
}

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Function {
    Count,
    Sum,
    Avg,
    Min,
    Max,
}

/// How a result follows a change.
#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub enum Method {
    Count,
    /// A sum has as many decimals as the value with the most, so those are counted if they can vary.
    Sum {
        counts_scales: bool,
    },
    /// Postgres is asked when it leaves.
    Extreme {
        has_spellings: bool,
    },
    /// Postgres is asked at each change, since only it rounds as it does.
    Asked,
}

impl Hash for Totals {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (&self.key, &self.calls).hash(hasher);
    }
}

impl Totals {
    pub fn bind(own: Columns<'_>, clauses: &Clauses, link: &Link) -> Result<Totals, ProtocolError> {
        let mut key = link.own.clone();
        for name in &clauses.group_by {
            if !key.iter().any(|field| field.name == *name) {
                key.push(own.comparable(name).map_err(within("groupBy"))?);
            }
        }
        let mut columns = Vec::new();
        for field in &key {
            columns.push(result_column(&field.name, own.column(&field.name)?, None));
        }
        let mut calls = Vec::new();
        for (name, sql) in &clauses.aggregates {
            let (call, column) =
                Call::bind(own, name, sql, &columns).map_err(within("aggregates"))?;
            calls.push(call);
            columns.push(column);
        }
        let has_spellings = key.iter().any(|field| has_spellings(own, field));
        Ok(Totals { key, has_spellings, calls, columns })
    }

    /// Those that it reads of its table.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.key
            .iter()
            .chain(self.calls.iter().filter_map(|call| Some(&call.argument.as_ref()?.field)))
    }

    /// With the column of the table that it comes from, or else its own.
    pub fn output(
        &self,
        name: &str,
        library: &SchemaObjects,
    ) -> Result<(Field, Arc<Column>), ProtocolError> {
        let Some(position) = self.columns.iter().position(|column| column.name == name) else {
            let hint = self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name));
            let hint = hint.map(|own| format!("; write \"{}\", with the quotes", own.name));
            return Err(Code::Invalid.because(format!(
                "\"{name}\" is neither in `groupBy` nor in `aggregates`{}",
                hint.unwrap_or_default()
            )));
        };
        let (column, call) = (&self.columns[position], position.checked_sub(self.key.len()));
        let argument = call.and_then(|call| self.calls[call].argument.as_ref());
        let source = argument.map_or(column, |argument| &argument.source.1);
        Ok((Field::of(column, position, library), source.clone()))
    }

    pub fn is_repeatable(&self) -> bool {
        self.calls.iter().all(|call| match (call.method, &call.argument) {
            (Method::Asked, Some(argument)) => !argument.field.kind.is_float(),
            (method, _) => method != Method::Extreme { has_spellings: true },
        })
    }
}

impl Function {
    const ALL: [Function; 5] =
        [Function::Count, Function::Sum, Function::Avg, Function::Min, Function::Max];

    pub fn name(self) -> &'static str {
        ["count", "sum", "avg", "min", "max"][self as usize]
    }
}

impl Call {
    fn bind(
        own: Columns<'_>,
        name: &str,
        sql: &str,
        earlier: &[Arc<Column>],
    ) -> Result<(Call, Arc<Column>), ProtocolError> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Code::Invalid.because(format!("a name has 1 to {MAX_NAME_BYTES} bytes")));
        } else if earlier.iter().any(|column| column.name == name) {
            return Err(
                Code::Invalid.because(format!("\"{name}\" is also the name of a group's column"))
            );
        }
        let (function, argument) = clauses::call(sql)?;
        let function = Function::ALL.into_iter().find(|known| known.name() == function);
        let function =
            function.filter(|function| argument.is_some() || *function == Function::Count);
        let function = function.ok_or_else(|| clauses::not_a_call(sql))?;
        // Any column will do as the pattern of a count's.
        let source =
            own.column(argument.as_ref().or(own.table.key.first()).map_or("", String::as_str))?;
        let field = own.field(&source.name)?;
        let (method, result) = method_of(own, function, &field).ok_or_else(|| {
            let (function, kind) = (function.name(), &source.type_name);
            Code::Invalid
                .because(format!("there is no {function} of \"{}\", which is {kind}", field.name))
        })?;
        let mut column = result_column(name, source, result);
        Arc::make_mut(&mut column).nullable = function != Function::Count;
        let output = Field::of(&column, earlier.len(), &own.catalog.library);
        let argument = argument.map(|_| Term::new(own, field, source.clone(), None));
        Ok((Call { function, argument, method, output }, column))
    }
}

/// With the type of the result, unless that is the argument's.
fn method_of(
    own: Columns<'_>,
    function: Function,
    field: &Field,
) -> Option<(Method, Option<Type>)> {
    let (kind, is_money) = (&field.kind, field.type_oid == Type::MONEY.oid());
    let counts_scales = *kind == Kind::Numeric && has_spellings(own, field);
    Some(match (function, kind) {
        (Function::Count, _) => (Method::Count, Some(Type::INT8)),
        (Function::Sum, Kind::Int2 | Kind::Int4) => {
            (Method::Sum { counts_scales }, Some(Type::INT8))
        }
        (Function::Sum | Function::Avg, Kind::Int2 | Kind::Int4 | Kind::Int8 | Kind::Numeric) => {
            (Method::Sum { counts_scales }, Some(Type::NUMERIC))
        }
        (Function::Avg, Kind::Float4) => (Method::Asked, Some(Type::FLOAT8)),
        (Function::Sum | Function::Avg, Kind::Float4 | Kind::Float8 | Kind::Interval) => {
            (Method::Asked, None)
        }
        (Function::Sum, _) if is_money => (Method::Asked, None),
        (Function::Sum | Function::Avg, _) | (_, Kind::Bool | Kind::Uuid) => return None,
        _ if is_money || (kind.is_readable() && !field.has_parts()) => {
            (Method::Extreme { has_spellings: has_spellings(own, field) }, None)
        }
        _ => return None,
    })
}

fn has_spellings(own: Columns<'_>, field: &Field) -> bool {
    match field.kind {
        Kind::Numeric | Kind::Char => own.modifiers(&field.name).is_empty(),
        Kind::Float4 | Kind::Float8 | Kind::Interval => true,
        _ => field.collation.as_ref().is_some_and(|collation| !collation.is_deterministic),
    }
}

fn result_column(name: &str, source: &Column, result: Option<Type>) -> Arc<Column> {
    let column = Column {
        name: name.into(),
        generated: false,
        default: None,
        missing: None,
        ..source.clone()
    };
    let Some(result) = result else { return Arc::new(column) };
    let (type_name, encoding) = match result {
        Type::INT8 => ("bigint", Encoding::Decimal),
        Type::NUMERIC => ("numeric", Encoding::Decimal),
        _ => ("double precision", Encoding::Number),
    };
    Arc::new(Column {
        type_oid: result.oid(),
        type_modifier: -1,
        type_name: type_name.into(),
        base_type: None,
        encoding,
        collation: 0,
        is_composite: false,
        ..column
    })
}
