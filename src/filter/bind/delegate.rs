//! A `where` that is left to Postgres: what it may have besides the forms that can be compiled.
//!
//! Nothing here can sleep, write, change a setting or allocate without bound.

use super::call::CLOCKS;
use super::cost::{is_concatenation, require_bounded};
use super::expression::Bound;
use super::scope::{Context, Scope};
use super::{Binder, CLIENTS_PLACE, Condition, Purpose, located};
use crate::catalog::{Catalog, Table, TableOid};
use crate::filter::kind::Kind;
use crate::filter::node::{COMPARISONS, Form, Node};
use crate::filter::parse::unsupported;
use crate::protocol::ProtocolError;
use postgres_protocol::escape::escape_identifier;
use sqlparser::ast::{CeilFloorKind, DataType, DateTimeField, Expr};
use std::collections::BTreeSet;
use std::sync::Arc;

/// Of text search, ranges and trigrams.
pub const OPERATORS: [&str; 11] =
    ["@@", "<<", ">>", "&<", "&>", "-|-", "<%", "%>", "<<%", "%>>", "<->"];
const FUNCTIONS: [&str; 36] = [
    "abs",
    "age",
    "array_length",
    "cardinality",
    "char_length",
    "date_bin",
    "date_part",
    "date_trunc",
    "daterange",
    "int4range",
    "int8range",
    "isempty",
    "jsonb_array_length",
    "jsonb_typeof",
    "left",
    "lower_inf",
    "make_date",
    "mod",
    "now",
    "numrange",
    "phraseto_tsquery",
    "plainto_tsquery",
    "right",
    "round",
    "sign",
    "starts_with",
    "statement_timestamp",
    "strpos",
    "timezone",
    "to_tsquery",
    "to_tsvector",
    "trunc",
    "tsrange",
    "tstzrange",
    "upper_inf",
    "websearch_to_tsquery",
];
/// Each with its extension.
const EXTENSION_FUNCTIONS: [(&str, &str); 4] = [
    ("similarity", "pg_trgm"),
    ("strict_word_similarity", "pg_trgm"),
    ("word_similarity", "pg_trgm"),
    ("unaccent", "unaccent"),
];
const TYPES: [&str; 9] = [
    "daterange",
    "int4range",
    "int8range",
    "numrange",
    "regconfig",
    "tsquery",
    "tsrange",
    "tstzrange",
    "tsvector",
];

#[derive(Debug, Default)]
pub struct Delegated {
    pub sql: String,
    /// Unless no part of it can fail on a row: the parts that cannot. A view may test those on rows that it
    /// then hides, but an error from the others would tell of them.
    pub harmless: Option<String>,
    /// Those that its subqueries read.
    pub tables: BTreeSet<TableOid>,
    pub reads_the_clock: bool,
}

impl Delegated {
    pub fn bind(
        catalog: &Catalog,
        table: &Arc<Table>,
        role: &str,
        condition: Option<&Condition>,
    ) -> Result<Delegated, ProtocolError> {
        let Some(condition) = condition else {
            return Ok(Delegated { sql: "true".into(), ..Delegated::default() });
        };
        let mut binder = Binder::new(catalog, role, Purpose::Delegating);
        let tree = binder
            .condition(table, condition, &Context::new(&catalog.library, role))?
            .args
            .remove(0);
        require_bounded(&tree).map_err(|refusal| located(CLIENTS_PLACE, refusal))?;

        let ranges = tree
            .all()
            .flat_map(|node| if let Form::Select(ranges) = &node.form { &ranges[..] } else { &[] });
        let reads_the_clock = tree.all().any(|node| match &node.form {
            Form::Call(name) => CLOCKS.contains(&name.as_str()),
            Form::Text(text) => has_relative_time(text),
            // Such a word may be put together.
            Form::Cast(to) if to.kind.is_moment() || to.kind.is_time() => {
                node.all().any(is_concatenation)
            }
            _ => false,
        });
        let tests =
            if tree.form == Form::And { &tree.args[..] } else { std::slice::from_ref(&tree) };
        let (mut harmless, mut constants) = (Vec::new(), Vec::new());
        harmless.extend(tests.iter().filter(|test| is_harmless(test, &mut constants)).cloned());
        let is_all_harmless = harmless.len() == tests.len() && constants.is_empty();
        // This has the constants worked out before any row is read, so that they fail whatever the rows.
        let checks = constants.into_iter().map(|constant| {
            let nulls = Form::Call("num_nulls".into()).of([constant.clone()]);
            Form::Operator(">=").of([nulls, Form::Number("0".into()).leaf()])
        });
        harmless.extend(checks);
        Ok(Delegated {
            sql: tree.sql_with_any_operators(),
            harmless: (!is_all_harmless).then(|| Form::And.of(harmless).sql_with_any_operators()),
            tables: ranges.filter_map(|range| Some(range.source.as_ref()?.table.oid)).collect(),
            reads_the_clock,
        })
    }
}

/// Whether Postgres may take it for a time such as `now`, also within a range or an array.
pub fn has_relative_time(text: &str) -> bool {
    let mut words = text.split(',').flat_map(|part| {
        part.split(|letter: char| !letter.is_alphabetic()).filter(|word| !word.is_empty()).take(2)
    });
    let clocks = ["now", "today", "tomorrow", "yesterday"];
    words.any(|word| clocks.iter().any(|clock| clock.eq_ignore_ascii_case(word)))
}

/// Whether it only compares columns with constants. Adds those that are more than a literal to `constants`.
fn is_harmless<'n>(test: &'n Node, constants: &mut Vec<&'n Node>) -> bool {
    let is_literal = |node: &Node| node.args.is_empty() && node.is_constant();
    let compares = match test.form {
        Form::And | Form::Or | Form::Not | Form::IsTrue | Form::IsFalse => {
            return test
                .args
                .iter()
                .all(|test| crate::filter::with_stack(|| is_harmless(test, constants)));
        }
        Form::Operator(operator) | Form::Quantified { operator, .. } => {
            COMPARISONS.contains(&operator) || ["@@", "@>", "<@", "&&", "?"].contains(&operator)
        }
        Form::Column(_) | Form::Bool(_) | Form::IsNull | Form::InList => true,
        _ => false,
    };
    let operands = test.args.iter().filter(|operand| !matches!(operand.form, Form::Column(_)));
    // Next to a float, a numeric is cast to one, and may overflow.
    let is_numeric = |node: &Node| node.evident_kind() == Some(Kind::Numeric);
    let may_overflow = test.args.iter().any(|node| is_numeric(node) && !node.is_constant())
        && !test.args.iter().all(|node| is_numeric(node) || is_literal(node));
    let is_harmless = compares && !may_overflow && operands.clone().all(Node::is_constant);
    constants.extend(operands.filter(|operand| is_harmless && !is_literal(operand)));
    is_harmless
}

impl Binder<'_> {
    /// For a word such as `current_date`.
    pub(super) fn clock(&self, word: &str) -> Option<Node> {
        let kind = match word {
            "current_date" => Kind::Date,
            "current_time" => Kind::Timetz,
            "localtime" => Kind::Time,
            "localtimestamp" => Kind::Timestamp,
            _ => Kind::Timestamptz,
        };
        self.delegates().then(|| Form::Call("now".into()).leaf().cast(kind))
    }

    pub(super) fn delegated_function(&self, name: &str) -> Option<Form> {
        let of_extension = EXTENSION_FUNCTIONS.iter().find(|(known, _)| *known == name);
        match of_extension {
            _ if !self.delegates() => None,
            Some((name, extension)) => self.of_extension(extension, name),
            None => FUNCTIONS.contains(&name).then(|| Form::Call(name.into())),
        }
    }

    pub(super) fn delegated_cast(&self, data_type: &DataType) -> Option<Form> {
        let name = self.delegates().then(|| data_type.to_string().to_ascii_lowercase())?;
        match TYPES.into_iter().find(|known| *known == name) {
            Some(known) => Some(Form::Cast(Kind::Opaque(known).into())),
            // Called like a function, a type is a cast.
            None => self.of_extension("citext", "citext").filter(|_| name == "citext"),
        }
    }

    fn of_extension(&self, extension: &str, name: &str) -> Option<Form> {
        let schema = self.catalog.library.extensions.get(extension)?;
        Some(Form::Extension(format!("{}.{name}", escape_identifier(schema))))
    }

    pub(super) fn delegated_syntax(&mut self, expr: &Expr, scope: &Scope<'_>) -> Bound {
        let is_plain = |field: &CeilFloorKind| {
            matches!(field, CeilFloorKind::DateTimeField(DateTimeField::NoDateTime))
        };
        let (name, args) = match expr {
            Expr::Extract { field, expr, .. } => {
                let field = Form::Text(field.to_string().trim_matches('\'').into()).leaf();
                ("extract", vec![field, self.expression(expr, scope)?])
            }
            Expr::AtTimeZone { timestamp, time_zone } => {
                ("timezone", self.each([&**time_zone, timestamp], scope)?)
            }
            Expr::Ceil { expr, field } if is_plain(field) => ("ceil", self.each([&**expr], scope)?),
            Expr::Floor { expr, field } if is_plain(field) => {
                ("floor", self.each([&**expr], scope)?)
            }
            // Unlike `substring`, this takes no pattern.
            Expr::Substring { expr, substring_from: Some(from), substring_for, .. } => (
                "substr",
                self.each([expr, from].into_iter().chain(substring_for).map(Box::as_ref), scope)?,
            ),
            _ => return Err(unsupported(expr)),
        };
        Ok(Form::Call(name.into()).of(args))
    }
}
