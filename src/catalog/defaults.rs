//! Tells from a default's printed text what a client can know of its value. Nothing is evaluated.
//!
//! Postgres does not print the cast to the column's type and length. So a literal counts as a
//! constant only where the result of that cast is known here.

use super::sources::qualified;
use super::{Column, DefaultValue, SchemaObjects, Table, TableOid};
use crate::postgres::Session;
use crate::postgres::value::{Encoding, to_json};
use anyhow::Result;
use serde::Deserialize;
use std::collections::HashMap;
use std::sync::Arc;
use tokio_postgres::types::Type;

const RANDOM_UUIDS: [&str; 3] = ["gen_random_uuid()", "uuidv4()", "uuid_generate_v4()"];
const CLOCKS: [&str; 6] = [
    "now()",
    "transaction_timestamp()",
    "statement_timestamp()",
    "clock_timestamp()",
    "CURRENT_TIMESTAMP",
    "LOCALTIMESTAMP",
];
/// A type modifier counts the header of a value as well.
const HEADER: i32 = 4;

pub struct Defaults(HashMap<TableOid, Vec<Entry>>);

#[derive(Deserialize)]
struct Entry {
    table: TableOid,
    column: String,
    is_from_type: bool,
    /// `None` unless it is a plain expression.
    printed: Option<String>,
    /// The OID and name of the type of its first literal.
    literal_type: Option<(u32, String)>,
}

impl Defaults {
    pub async fn read(session: &Session) -> Result<Defaults> {
        let rows = qualified(session, include_str!("defaults.sql"), &[]).await?;
        let json = rows.first().map(|row| row.try_get(0)).transpose()?.unwrap_or_default();
        let mut by_table: HashMap<_, Vec<_>> = HashMap::new();
        for entry in serde_json::from_str::<Vec<Entry>>(json)? {
            by_table.entry(entry.table).or_default().push(entry);
        }
        Ok(Defaults(by_table))
    }

    /// The columns must have their encodings.
    pub fn fill_in(&self, table: &mut Table, library: &SchemaObjects) {
        let Some(entries) = self.0.get(&table.oid) else { return };
        for column in table.columns.iter_mut().chain(&mut table.unstreamed_columns) {
            let Some(entry) = entries.iter().find(|entry| entry.column == column.name) else {
                continue;
            };
            let column = Arc::make_mut(column);
            column.default = entry.classify(column, library);
            // `ALTER DOMAIN` leaves the column's row alone, but clients must hear of it.
            if entry.is_from_type {
                column.revision += " default";
            }
        }
    }
}

impl Entry {
    fn classify(&self, column: &Column, library: &SchemaObjects) -> Option<DefaultValue> {
        let Some(printed) = &self.printed else { return Some(DefaultValue::Other) };
        if printed.starts_with("NULL::") {
            return None;
        }
        let (oid, modifier) = base_type(library, column.type_oid, column.type_modifier);
        Some(match Type::from_oid(oid) {
            Some(Type::UUID) if is_random_uuid(printed) => DefaultValue::Uuid,
            Some(Type::TIMESTAMP | Type::TIMESTAMPTZ) if is_now(printed) => DefaultValue::Now,
            _ => (self.stored_text(printed, &column.encoding, oid, modifier))
                .and_then(|text| json_of(&column.encoding, &text))
                .map_or(DefaultValue::Other, DefaultValue::Constant),
        })
    }

    /// Postgres's text for the value that a row would get, if the default is a literal.
    fn stored_text(
        &self,
        printed: &str,
        encoding: &Encoding,
        oid: u32,
        modifier: i32,
    ) -> Option<String> {
        let is_array = matches!(encoding, Encoding::Array { .. });
        if is_array && printed.starts_with("ARRAY[]::") {
            return Some("{}".into());
        }
        let (literal_oid, type_name) = self.literal_type.as_ref()?;
        let text = literal(printed, type_name)?;
        match is_array && text == "{}" {
            true => Some(text),
            false => with_modifier(cast(text, *literal_oid, oid)?, oid, modifier),
        }
    }
}

fn base_type(library: &SchemaObjects, oid: u32, modifier: i32) -> (u32, i32) {
    match library
        .types
        .iter()
        .find(|user_type| user_type.oid == oid)
        .and_then(|user_type| user_type.base)
    {
        Some((base, modifier)) => base_type(library, base, modifier),
        None => (oid, modifier),
    }
}

fn is_random_uuid(printed: &str) -> bool {
    printed.rsplit('.').next().is_some_and(|call| RANDOM_UUIDS.contains(&call))
}

/// Writes run in UTC, so a conversion to that zone changes nothing.
fn is_now(printed: &str) -> bool {
    let text = printed.replace("'UTC'", "'utc'");
    let between = |start, end| text.strip_prefix(start)?.strip_suffix(end);
    let clock = between("timezone('utc'::text, ", ")")
        .or_else(|| between("(", " AT TIME ZONE 'utc'::text)"))
        .unwrap_or(&text);
    let without_precision = clock.split_once('(').map(|(name, _)| name);
    [Some(clock), without_precision].iter().flatten().any(|name| CLOCKS.contains(name))
}

/// The text of an expression that is one literal and no more.
fn literal(printed: &str, type_name: &str) -> Option<String> {
    match printed {
        "true" => Some("t".into()),
        "false" => Some("f".into()),
        _ if printed.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') => {
            Some(printed.into())
        }
        _ => {
            let quoted = printed.strip_prefix('\'')?.strip_suffix(type_name)?;
            Some(quoted.strip_suffix("'::")?.replace("''", "'"))
        }
    }
}

fn cast(text: String, from: u32, to: u32) -> Option<String> {
    if from == to {
        return Some(text);
    }
    match (Type::from_oid(from)?, Type::from_oid(to)?) {
        (Type::TEXT | Type::VARCHAR, Type::TEXT | Type::VARCHAR) => Some(text),
        (Type::INT2 | Type::INT4 | Type::INT8 | Type::NUMERIC, to) => match to {
            Type::INT2 => reprinted::<i16>(&text),
            Type::INT4 => reprinted::<i32>(&text),
            Type::INT8 => reprinted::<i64>(&text),
            Type::FLOAT4 => reprinted::<f32>(&text),
            Type::FLOAT8 => reprinted::<f64>(&text),
            Type::NUMERIC => Some(text),
            _ => None,
        },
        _ => None,
    }
}

fn reprinted<Number: std::str::FromStr + ToString>(text: &str) -> Option<String> {
    text.parse::<Number>().ok().map(|number| number.to_string())
}

/// Pads a value to its column's length or scale. `None` where it might be cut or rounded.
fn with_modifier(text: String, oid: u32, modifier: i32) -> Option<String> {
    if modifier < 0 {
        return Some(text);
    }
    let size = usize::try_from(modifier - HEADER).ok()?;
    match Type::from_oid(oid)? {
        Type::VARCHAR if text.chars().count() <= size => Some(text),
        Type::BPCHAR if text.is_ascii() && text.len() <= size => Some(format!("{text:size$}")),
        Type::NUMERIC if text.ends_with(|last: char| last.is_ascii_digit()) => {
            let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
            // The low 11 bits are the scale, with its sign.
            match size & 0x7ff {
                scale if scale >= 0x400 || scale < fraction.len() => None,
                0 => Some(text),
                scale => Some(format!("{whole}.{fraction:0<scale$}")),
            }
        }
        _ => None,
    }
}

/// From Postgres's text to the protocol's JSON. The column must have its encoding.
pub fn encode_missing(column: &mut Column) {
    if let Some(DefaultValue::Constant(text)) = &column.missing {
        let json = json_of(&column.encoding, text);
        column.missing = Some(json.map_or(DefaultValue::Other, DefaultValue::Constant));
    }
}

fn json_of(encoding: &Encoding, text: &str) -> Option<String> {
    let mut json = Vec::new();
    to_json(encoding, Some(text.as_bytes()), &mut json).ok()?;
    String::from_utf8(json).ok()
}
