//! Finds the table, view or function that a subset names, and writes its place in a query.

use super::Selection;
use crate::catalog::growth::Growth;
use crate::catalog::{Catalog, Function, Querying, SchemaObjects, SourceKind, Table};
use crate::filter::{Delegated, RangeId};
use crate::postgres::value::from_json;
use crate::protocol::{Code, ProtocolError, TableName};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What printing may add to a function's arguments, as to `1e99999`.
const MAX_GROWTH_BYTES: usize = 1 << 20;

fn is_offered(table: &Table, role: &str) -> bool {
    table.exposed && table.grants.get(role).is_some_and(|grant| grant.may_use_schema)
}

/// The table, if it is offered to clients and the role may use its schema.
pub fn enabled_table<'a>(
    catalog: &'a Catalog,
    name: &TableName,
    role: &str,
) -> Result<&'a Arc<Table>, ProtocolError> {
    catalog
        .named(name)
        .filter(|table| is_offered(table, role))
        .ok_or_else(|| name.forbidden_to(role))
}

/// As the catalog has it, if the role may read some of it.
pub(super) fn source<'a>(
    catalog: &'a Catalog,
    Selection { table: name, args, .. }: &Selection,
    role: &str,
) -> Result<&'a Arc<Table>, ProtocolError> {
    let is_readable =
        |table: &&Arc<Table>| is_offered(table, role) && table.grants[role].may_read_any();
    let noun = if args.is_some() { "function" } else { "table" };
    catalog
        .source(name, args.is_some())
        .filter(is_readable)
        .ok_or_else(|| name.forbidden_as(noun, role))
}

/// Likewise, as a query has it.
pub fn whole_source(
    catalog: &Catalog,
    selection: &Selection,
    role: &str,
) -> Result<Arc<Table>, ProtocolError> {
    source(catalog, selection, role).map(Table::whole)
}

/// A copy whose `sql_rows` has the subset's arguments, and lets its `where` see only rows that it gives.
pub(super) fn as_queried(
    table: Arc<Table>,
    (selection, role): (&Selection, &str),
    condition: &Delegated,
    library: &SchemaObjects,
) -> Result<Arc<Table>, ProtocolError> {
    let Some(querying) = table
        .querying
        .as_ref()
        .filter(|it| matches!(it.kind, SourceKind::View | SourceKind::Function))
    else {
        return Ok(table);
    };
    let mut from = table.sql_name();
    if let Some((function, args)) = querying.function.as_ref().zip(selection.args.as_ref()) {
        from = format!("(select * from {from}({}))", arguments(function, args, library)?);
    }
    if let Some(harmless) = &condition.harmless {
        let readable =
            table.columns.iter().filter(|column| table.grants[role].may_read(&column.name));
        let names =
            Vec::from_iter(readable.map(|column| escape_identifier(&column.name))).join(", ");
        from = format!("(select {names} from {from} {} where {harmless} offset 0)", RangeId::MAIN);
    }
    let querying = Some(Querying { from: Some(from), ..querying.clone() });
    Ok(Table { querying, ..Table::clone(&table) }.into())
}

fn arguments(
    function: &Function,
    args: &BTreeMap<String, String>,
    library: &SchemaObjects,
) -> Result<String, ProtocolError> {
    let invalid = |problem: String| Code::Invalid.because(format!("`args`: {problem}"));
    let parameters = Vec::from_iter(function.named_parameters());
    if let Some(stray) = args.keys().find(|name| parameters.iter().all(|(known, _)| known != *name))
    {
        let names = Vec::from_iter(parameters.iter().map(|(name, _)| name.as_str())).join(", ");
        return Err(invalid(format!(
            "the function has no argument \"{stray:.80}\"; it takes ({names})"
        )));
    }
    // Those up to the last one without a name go by their places.
    let last_unnamed = parameters
        .iter()
        .rposition(|(name, input)| input.name.is_none() && args.contains_key(name));
    let (mut written, mut growth) = (Vec::new(), 0);
    for (place, (name, input)) in parameters.iter().enumerate() {
        let is_positional = last_unnamed.is_some_and(|last| place <= last);
        let Some(json) = args.get(name) else {
            if is_positional || !input.has_default {
                return Err(invalid(format!("\"{name}\" is missing")));
            }
            continue;
        };
        let text =
            serde_json::from_str(json).ok().and_then(|json| from_json(&input.encoding, json).ok());
        let text = text.filter(|text| !text.as_ref().is_some_and(|text| text.contains('\0')));
        let text =
            text.ok_or_else(|| invalid(format!("\"{name}\" is no value of {}", input.type_name)))?;
        let of_type =
            Growth::of_type((input.type_oid, -1), &input.type_name, &input.encoding, library);
        growth += text.as_ref().map_or(0, |text| of_type.of_value(json, text));
        if growth > MAX_GROWTH_BYTES {
            return Err(Code::TooLarge.because("`args`: written out, its numbers have over 1 MiB"));
        }
        written.push(format!(
            "{}{}{}::{}",
            if input.is_variadic { "variadic " } else { "" },
            if is_positional { String::new() } else { format!("{} => ", escape_identifier(name)) },
            text.map_or("null".into(), |text| escape_literal(&text)),
            input.type_sql
        ));
    }
    Ok(written.join(", "))
}
