//! Binds a function call. Postgres's own functions pass only if they read no table and no clock.

use super::Binder;
use super::names::OWN_SCHEMA;
use super::routine::Argument;
use super::scope::Scope;
use crate::catalog::{Builtin, Routine};
use crate::filter::kind::Kind;
use crate::filter::node::{Aggregate, Form, Node};
use crate::filter::parse::{VARIADIC, name, qualified_name, unsupported};
use crate::protocol::{Code, ProtocolError};
use sqlparser::ast::{
    DataType, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, ObjectName,
    TrimWhereField,
};

/// Marked STABLE for the sake of settings that the server pins, or of types with odd output.
const PURE_THOUGH_STABLE: [&str; 15] = [
    "array_to_json",
    "array_to_string",
    "concat",
    "concat_ws",
    "current_database",
    "format",
    "json_build_array",
    "json_build_object",
    "jsonb_build_array",
    "jsonb_build_object",
    "length",
    "session_user",
    "to_json",
    "to_jsonb",
    "to_timestamp",
];
/// All that a `where` may call. They take time and space in step with their arguments.
const FOR_CLIENTS: [&str; 6] = ["btrim", "concat", "length", "lower", "to_timestamp", "upper"];
pub const CLOCKS: [&str; 11] = [
    "age",
    "clock_timestamp",
    "current_date",
    "current_time",
    "current_timestamp",
    "localtime",
    "localtimestamp",
    "now",
    "statement_timestamp",
    "timeofday",
    "transaction_timestamp",
];

pub enum Callee<'a> {
    Builtin(String, Option<Builtin>),
    Routines(Vec<&'a Routine>),
}

impl Callee<'_> {
    pub fn returns_set(&self) -> bool {
        match self {
            Callee::Builtin(_, builtin) => builtin.is_some_and(|builtin| builtin.returns_set),
            Callee::Routines(routines) => routines.iter().all(|routine| routine.returns_set),
        }
    }
}

pub fn reads_the_clock(part: &str) -> ProtocolError {
    Code::Unsupported.because(format!(
        "{part:.80} reads the clock, so rows would come and go with no change to tell of it; \
         test a column that a job keeps current, or pass the time as a parameter"
    ))
}

impl<'a> Binder<'a> {
    pub(super) fn call(
        &mut self,
        function: &Function,
        scope: &Scope<'_>,
    ) -> Result<Node, ProtocolError> {
        let args = plain_arguments(function)?;
        let word = qualified_name(&function.name)?;
        let is_star = matches!(args, [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)]);
        let is_bare = matches!(function.args, FunctionArguments::None);
        let is_distinct = match &function.args {
            FunctionArguments::List(list) => list.duplicate_treatment.is_some(),
            _ => false,
        };
        let aggregate = |aggregate| Form::Aggregate { aggregate, is_distinct };
        let may_aggregate = !scope.context.is_clients();
        let form = match (word.0, word.1.as_str(), args.len()) {
            (None, "current_user" | "user", 0) if is_bare => return self.current_user(scope),
            (None, clock, _) if is_bare && CLOCKS.contains(&clock) => {
                return self.clock(clock).ok_or_else(|| reads_the_clock(clock));
            }
            (None, name, _) if let Some(form) = self.delegated_function(name) => form,
            (None, "coalesce", 1..) => Form::Coalesce,
            (None, "nullif", 2) => Form::NullIf,
            (None, "greatest" | "least", 1..) => Form::Call(word.1),
            (None, "date", 1) => Form::Cast(Kind::Date.into()),
            (None, "count", 1) if is_star && may_aggregate => {
                return Ok(aggregate(Aggregate::Count).of([Form::Bool(true).leaf()]));
            }
            (None, "count", 1) if may_aggregate => aggregate(Aggregate::Count),
            (None, "array_agg", 1) if may_aggregate => aggregate(Aggregate::Array),
            _ => {
                let callee = self.callee(&function.name, scope)?;
                if callee.returns_set() {
                    return Err(unsupported(function));
                }
                let args = self.arguments(args, scope)?;
                return match callee {
                    Callee::Builtin(name, builtin) => self.builtin(name, builtin, args, scope),
                    Callee::Routines(routines) => self.routine_value(&routines, args, scope),
                };
            }
        };
        Ok(form.of(positional(self.arguments(args, scope)?)?))
    }

    /// Functions with a syntax of their own, for constants.
    pub(super) fn keyword_call(
        &mut self,
        expr: &Expr,
        scope: &Scope<'_>,
    ) -> Result<Node, ProtocolError> {
        let (name, args) = match expr {
            Expr::Trim { trim_where, trim_what, expr, trim_characters: None } => {
                let name = match trim_where {
                    Some(TrimWhereField::Leading) => "ltrim",
                    Some(TrimWhereField::Trailing) => "rtrim",
                    Some(TrimWhereField::Both) | None => "btrim",
                };
                (name, [Some(expr), trim_what.as_ref(), None])
            }
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. }
                if !scope.context.is_clients() =>
            {
                ("substring", [Some(expr), Some(from), substring_for.as_ref()])
            }
            Expr::Position { expr, r#in } if !scope.context.is_clients() || self.delegates() => {
                ("position", [Some(r#in), Some(expr), None])
            }
            _ if self.delegates() => return self.delegated_syntax(expr, scope),
            _ => return Err(unsupported(expr)),
        };
        let args = self.each(args.into_iter().flatten().map(Box::as_ref), scope)?;
        Ok(Form::Call(name.into()).of(args))
    }

    pub(super) fn current_user(&mut self, scope: &Scope<'_>) -> Result<Node, ProtocolError> {
        let name = DataType::Custom(vec!["name".into()].into(), Vec::new());
        self.cast(Form::Text(scope.context.role.into()).leaf(), &name, scope.context)
    }

    pub(super) fn callee(
        &self,
        function: &ObjectName,
        scope: &Scope<'_>,
    ) -> Result<Callee<'a>, ProtocolError> {
        let (qualifier, name) = qualified_name(function)?;
        let is_own = qualifier.as_deref().is_none_or(|schema| schema == OWN_SCHEMA);
        if is_own && CLOCKS.contains(&name.as_str()) {
            return Err(reads_the_clock(&format!("{name}()")));
        }
        if scope.context.is_clients() {
            let pure = Builtin { is_immutable: true, returns_set: false };
            return match is_own && FOR_CLIENTS.contains(&name.as_str()) {
                true => Ok(Callee::Builtin(name, Some(pure))),
                false => Err(Code::Unsupported.because(format!(
                    "it may not call {:.80}(); pass its value in `params`, or call it in a view",
                    function.to_string()
                ))),
            };
        }
        let library = &self.catalog.library;
        let builtin = library.builtins.get(&name).copied().filter(|_| is_own);
        let in_schema = |schema: String| {
            let name = &name;
            let is_meant =
                move |routine: &&Routine| routine.schema == schema && routine.name == *name;
            let is_replaced = library.later_routines.iter().any(|later| is_meant(&later));
            self.has_met_a_replacement.update(|has_met| has_met || is_replaced);
            let takes_later = is_replaced && self.takes_later_routines;
            if takes_later { &library.later_routines } else { &library.routines }
                .iter()
                .filter(is_meant)
        };
        let schemas = self.schemas(qualifier, scope.context);
        let routines: Vec<&Routine> = schemas.into_iter().flat_map(in_schema).collect();
        match (routines.is_empty(), builtin) {
            (true, _) if is_own => Ok(Callee::Builtin(name, builtin)),
            (true, _) => Err(no_function(function, scope)),
            (false, None) => Ok(Callee::Routines(routines)),
            (false, Some(_)) => Err(Code::Unsupported.because(format!(
                "{name}() is both Postgres's function and yours; write its schema before it"
            ))),
        }
    }

    pub(super) fn arguments(
        &mut self,
        args: &[FunctionArg],
        scope: &Scope<'_>,
    ) -> Result<Vec<Argument>, ProtocolError> {
        let argument = |arg: &FunctionArg| {
            let (named, value) = match arg {
                FunctionArg::Unnamed(value) => (None, value),
                FunctionArg::Named { name: named, arg: value, .. }
                | FunctionArg::ExprNamed { name: Expr::Identifier(named), arg: value, .. } => {
                    (Some(name(named)), value)
                }
                FunctionArg::ExprNamed { .. } => return Err(unsupported(arg)),
            };
            let FunctionArgExpr::Expr(value) = value else { return Err(unsupported(arg)) };
            Ok((named, self.expression(value, scope)?))
        };
        args.iter().map(argument).collect()
    }

    pub(super) fn builtin(
        &mut self,
        name: String,
        builtin: Option<Builtin>,
        args: Vec<Argument>,
        scope: &Scope<'_>,
    ) -> Result<Node, ProtocolError> {
        let args = positional(args)?;
        match builtin {
            _ if name == "current_setting" => self.setting(args),
            _ if PURE_THOUGH_STABLE.contains(&name.as_str()) => Ok(Form::Call(name).of(args)),
            Some(Builtin { is_immutable: true, .. }) => Ok(Form::Call(name).of(args)),
            Some(_) => Err(Code::Unsupported.because(format!(
                "{name}() cannot be followed: it is an aggregate, or not immutable"
            ))),
            None => Err(no_function(name, scope)),
        }
    }

    fn setting(&mut self, args: Vec<Node>) -> Result<Node, ProtocolError> {
        let mut named = args.first();
        while let Some(Node { form: Form::Cast(_) | Form::Checked(_), args }) = named {
            named = args.first();
        }
        let Some(Form::Text(setting)) = named.map(|node| &node.form) else {
            return Err(Code::Unsupported.because("current_setting() needs its name as a literal"));
        };
        let may_be_missing = matches!(args.get(1).map(|arg| &arg.form), Some(Form::Bool(true)));
        match setting.to_ascii_lowercase().as_str() {
            "request.jwt.claims" => Ok(Form::Claims.leaf()),
            "role" => Ok(Form::Text(self.users_role.into()).leaf().cast(Kind::Text)),
            custom if custom.contains('.') => {
                Ok(Form::Setting { name: custom.into(), may_be_missing }.leaf().cast(Kind::Text))
            }
            _ => Err(Code::Unsupported.because(format!(
                "it needs the setting \"{setting}\"; read a claim from request.jwt.claims, or a table"
            ))),
        }
    }
}

pub fn plain_arguments(function: &Function) -> Result<&[FunctionArg], ProtocolError> {
    let Function {
        uses_odbc_syntax,
        parameters,
        within_group,
        filter,
        null_treatment,
        over,
        args,
        ..
    } = function;
    let is_plain = !uses_odbc_syntax
        && *parameters == FunctionArguments::None
        && within_group.is_empty()
        && (filter, null_treatment, over) == (&None, &None, &None);
    match args {
        FunctionArguments::None if is_plain => Ok(&[]),
        FunctionArguments::List(list) if is_plain && list.clauses.is_empty() => Ok(&list.args),
        _ => Err(unsupported(function)),
    }
}

fn positional(args: Vec<Argument>) -> Result<Vec<Node>, ProtocolError> {
    let mut values = Vec::new();
    for (named, value) in args {
        match (named.as_deref(), &value.form) {
            (None, _) => values.push(value),
            (Some(VARIADIC), Form::Array) => values.extend(value.args),
            (Some(VARIADIC), _) => return Err(unsupported("VARIADIC")),
            (Some(named), _) => return Err(unsupported(format_args!("{named} =>"))),
        }
    }
    Ok(values)
}

fn no_function(name: impl std::fmt::Display, scope: &Scope<'_>) -> ProtocolError {
    let role = scope.context.role;
    Code::Unsupported.because(format!(
        "role \"{role}\" finds no function {name}(); check its schema, and the role's USAGE on that"
    ))
}
