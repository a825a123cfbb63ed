//! What a screen asks of Postgres.
//!
//! Postgres answers for its snapshot, which may be past the position that is wanted. So a query
//! leaves out the rows gained since, and for totals takes in those lost since. No type is named,
//! since the role may not be allowed its schema.

use super::aggregate::{Call, Function, Method, Totals};
use super::draft::Reading;
use super::group::{Accumulator, Group};
use super::link::{Spelling, key_of, spelling_of};
use super::list::ITEM_BYTES;
use super::order::Term;
use super::plan::Plan;
use crate::catalog::{Column, Table, row_encoder};
use crate::filter::{Fault, Field, Key, RangeId};
use crate::log::RowBuf;
use crate::postgres::value::{Encoding, RowEncoder, from_json};
use crate::protocol::MAX_SCREEN_BYTES;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde_json::value::RawValue;
use std::collections::HashMap;

pub struct Query {
    pub sql: String,
    pub encoder: RowEncoder,
    pub has_groups: bool,
    /// The rows after so many are spare ones, and may be left out.
    pub needed_rows: Option<usize>,
}

#[derive(Default)]
pub struct Answer {
    pub rows: Vec<RowBuf>,
    /// Spare rows were left out.
    pub is_cut: bool,
}

/// The rows that a snapshot has and the position lacks, and the other way round.
#[derive(Default)]
pub struct Since {
    pub gained: Vec<RowBuf>,
    pub lost: Vec<RowBuf>,
}

impl Since {
    pub fn is_empty(&self) -> bool {
        self.gained.is_empty() && self.lost.is_empty()
    }
}

/// For each parent. Without a limit, more than may be held.
pub(super) fn rows_to_read(plan: &Plan) -> usize {
    plan.end().map_or(MAX_SCREEN_BYTES / ITEM_BYTES + 1, |end| end + plan.spare_rows())
}

/// `condition` is the subset's `where`.
pub fn reading(
    plan: &Plan,
    condition: &str,
    reading: &Reading,
    since: &Since,
) -> Result<Query, Fault> {
    let table = plan.table();
    let select = selecting_from(plan, condition) + &without(table, &since.gained)?;
    if let Some(totals) = &plan.totals {
        let mut rows = format!("{select} and ({})", selecting(plan, reading)?);
        if !since.lost.is_empty() {
            let columns = Vec::from_iter(plan.projection.columns());
            rows += &format!(" union all {}", values_of(table, &columns, &since.lost)?);
        }
        return Ok(totalling(totals, &rows));
    }

    let order = joined(plan.order.iter().map(|term| term.sql(&own(&term.field))), ", ");
    let order = if order.is_empty() { order } else { format!(" order by {order}") };
    let limit = rows_to_read(plan);
    let sql = if plan.has_parent() && plan.limit.is_some() {
        let keys = keys(table, &plan.link.own, reading.partitions.values())?;
        let tests = plan
            .link
            .own
            .iter()
            .zip(1..)
            .map(|(field, at)| format!(" and {} = p.column{at}", own(field)));
        format!(
            "select r.* from {keys} p, lateral ({select}{}{order} limit {limit}) r",
            String::from_iter(tests)
        )
    } else {
        format!("{select} and ({}){order} limit {limit}", selecting(plan, reading)?)
    };
    let (encoder, needed_rows) =
        (row_encoder(plan.projection.columns()), plan.needed_rows().filter(|_| !plan.has_parent()));
    Ok(Query { sql, encoder, has_groups: false, needed_rows })
}

/// Gives at least the rows with these keys that pass `condition`, wherever they are in the order.
pub fn rereading(plan: &Plan, condition: &str, keys: &[RowBuf]) -> Result<Query, Fault> {
    let table = plan.table();
    let tests = plan.key.iter().map(|field| {
        let values = keys.iter().map(|key| key_literal(table, field, field.json(key.row())?));
        Ok(format!(
            " and {} in ({})",
            own(field),
            values.collect::<Result<Vec<_>, _>>()?.join(", ")
        ))
    });
    let tests = tests.collect::<Result<String, Fault>>()?;
    let sql = selecting_from(plan, condition) + &tests;
    let encoder = row_encoder(plan.projection.columns());
    Ok(Query { sql, encoder, has_groups: false, needed_rows: None })
}

fn selecting_from(plan: &Plan, condition: &str) -> String {
    let names =
        joined(plan.projection.columns().map(|column| escape_identifier(&column.name)), ", ");
    format!("select {names} from {} {} where ({condition})", plan.table().sql_rows(), RangeId::MAIN)
}

/// Gives a rank for each of the values, in their order.
pub fn ranking(term: &Term, values: &[String]) -> Result<String, Fault> {
    let (table, column) = &term.source;
    let rows = values
        .iter()
        .zip(0..)
        .map(|(json, at)| Ok(format!("{at}, {}", literal(column, Some(json))?)));
    let rows = list(&format!("0, {}", null_of(table, column)), rows)?;
    let value = term.collated("column2");
    Ok(format!(
        "select pg_catalog.dense_rank() over (order by {value}) from {rows} v order by column1"
    ))
}

/// Besides a row for each group, it gives rows that count a variant within one: a spelling of its
/// key, or a scale of one call's values.
fn totalling(totals: &Totals, rows: &str) -> Query {
    let name = |field: &Field| escape_identifier(&field.name);
    let key = Vec::from_iter(totals.key.iter().map(name));
    let spelling =
        totals.has_spellings.then(|| format!("row({})::pg_catalog.text", key.join(", ")));
    let scale =
        |(_, term): (_, &Term)| format!("coalesce(pg_catalog.scale({}), -1)", name(&term.field));
    let scales = Vec::from_iter(with_scales(totals).map(scale));
    let mut variants = Vec::from_iter(spelling.iter().chain(&scales));
    variants.sort();
    variants.dedup();
    let sets = String::from_iter(variants.iter().map(|variant| format!(", ({variant})")));
    let sets = (!sets.is_empty() || key.is_empty()).then(|| format!("grouping sets ((){sets})"));

    let text = |sql: String| (sql, &Encoding::Text);
    let mut outputs =
        Vec::from_iter(key.iter().cloned().zip(totals.columns.iter().map(|it| &it.encoding)));
    outputs.push(text("pg_catalog.count(*)".into()));
    outputs.extend(
        [spelling.clone().unwrap_or("null".into())].into_iter().chain(scales.clone()).map(text),
    );
    for (call, column) in totals.calls.iter().zip(&totals.columns[key.len()..]) {
        let argument = call.argument.as_ref().map_or("*".into(), |term| name(&term.field));
        let function =
            if let Method::Sum { .. } = call.method { Function::Sum } else { call.function };
        outputs.push(text(format!("pg_catalog.count({argument})")));
        outputs.push((format!("pg_catalog.{}({argument})", function.name()), &column.encoding));
    }
    let sql = format!(
        "select {} from ({rows}) r group by {}",
        joined(outputs.iter().map(|(sql, _)| sql.clone()), ", "),
        joined(key.into_iter().chain(sets), ", ")
    );
    let names = totals.key.iter().map(|field| field.name.as_str()).chain(std::iter::repeat(""));
    Query {
        sql,
        encoder: RowEncoder::new(names.zip(outputs.iter().map(|(_, encoding)| *encoding))),
        has_groups: true,
        needed_rows: None,
    }
}

/// Reads the answer to [`totalling`].
pub(super) fn groups_in(totals: &Totals, answer: &[RowBuf]) -> Result<HashMap<Key, Group>, Fault> {
    let number = |json: Option<&str>| {
        json.map(|json| json.trim_matches('"').parse::<i64>().map_err(|_| Fault))
    };
    let mut groups = HashMap::new();
    for row in answer {
        let values =
            row.row().values().map(|json| json.map(str::from_utf8).transpose().map_err(|_| Fault));
        let mut values = values.skip(totals.key.len()).collect::<Result<Vec<_>, _>>()?.into_iter();
        let mut next = || values.next().flatten();
        let group =
            groups.entry(key_of(&totals.key, row.row())?).or_insert_with(|| Group::empty(totals));
        let (rows, is_a_spelling) = (number(next()).ok_or(Fault)??, next().is_some());
        let mut is_a_variant = is_a_spelling;
        for (call, _) in with_scales(totals) {
            if let Some(scale) = number(next()).transpose()? {
                is_a_variant = true;
                group.accumulators[call].scales.extend((scale >= 0).then_some((scale, rows)));
            }
        }
        if rows > 0 && (is_a_spelling || !(is_a_variant || totals.has_spellings)) {
            group.spellings.insert(spelling_of(&totals.key, row.row())?, rows);
        }
        for Accumulator { count, value, .. } in
            group.accumulators.iter_mut().filter(|_| !is_a_variant)
        {
            (*count, *value) = (number(next()).ok_or(Fault)??, next().map(String::from));
        }
    }
    Ok(groups)
}

/// Each with its place among the calls.
fn with_scales(totals: &Totals) -> impl Iterator<Item = (usize, &Term)> {
    totals.calls.iter().enumerate().filter_map(|(at, Call { method, argument, .. })| {
        Some((at, argument.as_ref().filter(|_| *method == Method::Sum { counts_scales: true })?))
    })
}

/// A condition for the rows that the reading covers, which an index can serve.
fn selecting(plan: &Plan, Reading { partitions, groups }: &Reading) -> Result<String, Fault> {
    let (table, link, mut choices) = (plan.table(), &plan.link.own, Vec::new());
    if !partitions.is_empty() {
        let mut tests = vec!["true".to_owned()];
        for (at, field) in link.iter().enumerate() {
            let values =
                partitions.values().map(|key| key_literal(table, field, key[at].as_deref()));
            tests.push(format!(
                "{} in ({})",
                own(field),
                values.collect::<Result<Vec<_>, _>>()?.join(", ")
            ));
        }
        if link.len() > 1 {
            let keys = keys(table, link, partitions.values())?;
            tests.push(format!("({}) in {keys}", joined(link.iter().map(own), ", ")));
        }
        choices.push(tests.join(" and "));
    }
    for spelling in groups.values() {
        let fields = plan.totals.iter().flat_map(|totals| &totals.key);
        let tests = fields.zip(spelling).map(|(field, json)| match json {
            Some(json) => {
                Ok(format!(" and {} = {}", own(field), key_literal(table, field, Some(json))?))
            }
            None => Ok(format!(" and {} is null", own(field))),
        });
        choices.push(format!("true{}", tests.collect::<Result<String, Fault>>()?));
    }
    Ok(choices.join(" or "))
}

/// A further test, which these rows fail.
fn without(table: &Table, rows: &[RowBuf]) -> Result<String, Fault> {
    if rows.is_empty() {
        return Ok(String::new());
    }
    let key = Vec::from_iter(table.key.iter().filter_map(|name| Some(&**table.column(name)?)));
    // The `=` of an extension's type may be out of the role's reach.
    let comparable =
        |sql: String, column: &Column| match tokio_postgres::types::Type::from_oid(column.type_oid)
        {
            Some(_) => sql,
            None => format!("pg_catalog.format('%s', {sql}) collate pg_catalog.\"C\""),
        };
    let named = |column: &&Column| {
        comparable(format!("{}.{}", RangeId::MAIN, escape_identifier(&column.name)), column)
    };
    let given = key.iter().zip(1..).map(|(column, at)| comparable(format!("column{at}"), column));
    let (own, given) = (joined(key.iter().map(named), ", "), joined(given, ", "));
    Ok(format!(" and ({own}) not in (select {given} from {} v)", values_of(table, &key, rows)?))
}

fn values_of(table: &Table, columns: &[&Column], rows: &[RowBuf]) -> Result<String, Fault> {
    let labels = Vec::from_iter(columns.iter().map(|column| crate::log::label_of(&column.name)));
    let rows = rows.iter().map(|row| {
        let values = columns.iter().zip(&labels).map(|(column, label)| {
            let json = row.row().value(label, 0).ok_or(Fault)?;
            literal(column, json.map(str::from_utf8).transpose().map_err(|_| Fault)?)
        });
        Ok(values.collect::<Result<Vec<_>, _>>()?.join(", "))
    });
    list(&joined(columns.iter().map(|column| null_of(table, column)), ", "), rows)
}

fn keys<'k>(
    table: &Table,
    fields: &[Field],
    keys: impl Iterator<Item = &'k Spelling>,
) -> Result<String, Fault> {
    let rows = keys.map(|key| {
        let values =
            fields.iter().zip(key).map(|(field, json)| key_literal(table, field, json.as_deref()));
        Ok(values.collect::<Result<Vec<_>, _>>()?.join(", "))
    });
    list(
        &joined(fields.iter().map(|field| null_of(table, &table.columns[field.position])), ", "),
        rows,
    )
}

/// `types` is a row that only gives the others theirs.
fn list(types: &str, rows: impl Iterator<Item = Result<String, Fault>>) -> Result<String, Fault> {
    let rows = rows.map(|row| Ok(format!(", ({})", row?))).collect::<Result<String, Fault>>()?;
    Ok(format!("(values ({types}){rows} offset 1)"))
}

fn null_of(table: &Table, column: &Column) -> String {
    let name = escape_identifier(&column.name);
    match table.function() {
        Some(_) => format!("(select {name} from {} {} limit 0)", table.sql_rows(), RangeId::MAIN),
        None => format!("(null::{}).{name}", table.sql_name()),
    }
}

/// A parent's integer can be too large for the child's type, so it keeps one of its own.
fn key_literal(table: &Table, field: &Field, json: Option<&str>) -> Result<String, Fault> {
    match json.filter(|_| field.kind.is_integer()) {
        Some(json) => Ok(json.trim_matches('"').parse::<i64>().map_err(|_| Fault)?.to_string()),
        None => literal(&table.columns[field.position], json),
    }
}

fn literal(column: &Column, json: Option<&str>) -> Result<String, Fault> {
    let text = match json {
        Some(json) if column.encoding != Encoding::Json => {
            let value: &RawValue = serde_json::from_str(json).map_err(|_| Fault)?;
            from_json(&column.encoding, value).map_err(|_| Fault)?
        }
        json => json.map(String::from),
    };
    Ok(text.map_or("null".into(), |text| escape_literal(&text)))
}

fn own(field: &Field) -> String {
    format!("{}.{}", RangeId::MAIN, escape_identifier(&field.name))
}

impl Term {
    fn collated(&self, value: &str) -> String {
        self.collation
            .as_ref()
            .map_or(value.into(), |it| format!("{value} collate {}", it.sql_name()))
    }

    /// As an entry of `ORDER BY`, or of an index.
    pub fn sql(&self, value: &str) -> String {
        let rest = match (self.is_descending, self.has_nulls_first) {
            (false, false) => "",
            (false, true) => " nulls first",
            (true, true) => " desc",
            (true, false) => " desc nulls last",
        };
        self.collated(value) + rest
    }
}

fn joined(parts: impl Iterator<Item = String>, separator: &str) -> String {
    Vec::from_iter(parts).join(separator)
}
