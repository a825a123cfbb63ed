//! Prints a [`Node`] as SQL. Names come from the catalog and literals are quoted, so none of a
//! client's text reaches Postgres as it was written.

use super::node::{Form, Node, Range, RangeId};
use crate::catalog::Collation;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use std::fmt;

impl fmt::Display for RangeId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "r{}", self.0)
    }
}

impl Collation {
    pub fn sql_name(&self) -> String {
        format!("{}.{}", escape_identifier(&self.schema), escape_identifier(&self.name))
    }
}

impl Node {
    /// The tables' own policies are left to Postgres. The claims are `$1`.
    pub fn sql(&self) -> String {
        Sql(self, "pg_catalog.").to_string()
    }

    /// Its operators are found along the search path, as those of `citext` must be.
    pub(super) fn sql_with_any_operators(&self) -> String {
        Sql(self, "").to_string()
    }

    fn write_sql(&self, schema: &'static str, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let arg = |index: usize| Sql(&self.args[index], schema);
        let list = |from: usize, separator| joined(&self.args[from..], schema, separator);
        match &self.form {
            Form::Null => out.write_str("null"),
            Form::Bool(value) => write!(out, "{value}"),
            Form::Number(digits) => write!(out, "({digits})"),
            Form::Text(text) => out.write_str(&escape_literal(text)),
            Form::Claims => out.write_str("($1::pg_catalog.text)"),
            Form::Setting { name, may_be_missing } => {
                write!(
                    out,
                    "pg_catalog.current_setting({}, {may_be_missing})",
                    escape_literal(name)
                )
            }
            Form::Column(field) => {
                write!(out, "{}.{}", field.range, escape_identifier(&field.name))
            }
            Form::Element(range) => write!(out, "{range}.element"),
            Form::And if self.args.is_empty() => out.write_str("true"),
            Form::Or if self.args.is_empty() => out.write_str("false"),
            Form::And => write!(out, "({})", list(0, " and ")),
            Form::Or => write!(out, "({})", list(0, " or ")),
            Form::Not => write!(out, "(not {})", arg(0)),
            Form::IsNull => write!(out, "({} is null)", arg(0)),
            Form::IsTrue => write!(out, "({} is true)", arg(0)),
            Form::IsFalse => write!(out, "({} is false)", arg(0)),
            Form::IsDistinct => write!(out, "({} is distinct from {})", arg(0), arg(1)),
            Form::Operator(operator) if self.args.len() == 1 => {
                write!(out, "(operator({schema}{operator}) {})", arg(0))
            }
            Form::Operator(operator) => {
                write!(out, "({} operator({schema}{operator}) {})", arg(0), arg(1))
            }
            Form::Quantified { operator, is_all } => {
                let quantifier = if *is_all { "all" } else { "any" };
                write!(out, "({} operator({schema}{operator}) {quantifier} ({}))", arg(0), arg(1))
            }
            Form::InList => write!(out, "({} in ({}))", arg(0), list(1, ", ")),
            Form::Array => write!(out, "array[{}]", list(0, ", ")),
            Form::Row => write!(out, "({})", list(0, ", ")),
            Form::Cast(target) => write!(out, "({}::{})", arg(0), target.sql()),
            Form::Checked(domain) if domain.is_met => write!(out, "{}", arg(0)),
            Form::Checked(domain) => {
                write!(out, "({}::{}::{})", arg(0), domain.sql_name, domain.base.sql())
            }
            Form::Collate { collation, .. } => {
                write!(out, "({} collate {})", arg(0), collation.sql_name())
            }
            Form::Coalesce => write!(out, "coalesce({})", list(0, ", ")),
            Form::NullIf => write!(out, "nullif({})", list(0, ", ")),
            Form::Case => {
                let (branches, default) = self.args.as_chunks();
                out.write_str("case ")?;
                for [when, then] in branches {
                    write!(out, "when {} then {} ", Sql(when, schema), Sql(then, schema))?;
                }
                write!(out, "else {} end", joined(default, schema, ""))
            }
            // These are syntax, not functions.
            Form::Call(name) if name == "greatest" || name == "least" => {
                write!(out, "{name}({})", list(0, ", "))
            }
            Form::Call(name) => {
                write!(out, "pg_catalog.{}({})", escape_identifier(name), list(0, ", "))
            }
            Form::Extension(name) => write!(out, "{name}({})", list(0, ", ")),
            Form::Select(ranges) => self.write_select(ranges, schema, out),
            Form::Exists => write!(out, "exists ({})", list(0, UNION)),
            Form::Count => {
                write!(out, "(select pg_catalog.count(*) from ({}) counted)", list(0, UNION))
            }
            Form::Scalar if self.is_constant() => write!(out, "({})", list(0, UNION)),
            Form::Scalar => write!(out, "(select distinct * from ({}) scalar)", list(0, UNION)),
            Form::ArrayOf { is_null_if_empty: false } => write!(out, "array({})", list(0, UNION)),
            Form::ArrayOf { .. } => write!(out, "nullif(array({}), '{{}}')", list(0, UNION)),
            Form::AnyOf(operator) => {
                write!(out, "({} operator({schema}{operator}) any ({}))", arg(0), list(1, UNION))
            }
            Form::Origin { .. } | Form::Aggregate { .. } => write!(out, "{}", list(0, ", ")),
        }
    }

    fn write_select(
        &self,
        ranges: &[Range],
        schema: &'static str,
        out: &mut fmt::Formatter<'_>,
    ) -> fmt::Result {
        write!(out, "select {}", joined(&self.args[0].args, schema, ", "))?;
        for (index, (Range { id, source }, call)) in ranges.iter().zip(&self.args[2..]).enumerate()
        {
            out.write_str(if index == 0 { " from " } else { ", " })?;
            match source {
                Some(source) => write!(out, "{} {id}", source.table.sql_rows())?,
                None => write!(out, "{} {id} (element)", Sql(call, schema))?,
            }
        }
        write!(out, " where {}", Sql(&self.args[1], schema))
    }
}

const UNION: &str = " union all ";

/// Writes straight to the output, so that no text is copied once for each level above it. The text goes
/// before each operator.
struct Sql<'a>(&'a Node, &'static str);

impl fmt::Display for Sql<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::with_stack(|| self.0.write_sql(self.1, out))
    }
}

fn joined<'a>(
    nodes: &'a [Node],
    schema: &'static str,
    separator: &'static str,
) -> impl fmt::Display + 'a {
    fmt::from_fn(move |out| {
        for (index, node) in nodes.iter().enumerate() {
            write!(out, "{}{}", if index == 0 { "" } else { separator }, Sql(node, schema))?;
        }
        Ok(())
    })
}
