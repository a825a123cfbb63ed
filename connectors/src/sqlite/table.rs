//! What the file knows of one of the server's tables. It is stored, as JSON. No I/O.

use super::decimal;
use super::value::{Decoded, Form, Row, Value};
use crate::fields::Fields;
use crate::values::UNSIGNED_BIGINT;
use anyhow::{Context, Result, ensure};
use pgwake_protocol::{ColumnDefault, ForeignKey, Reset, TableName};
use serde::{Deserialize, Serialize};
use std::collections::HashSet;
use std::ops::Range;

pub const VERSION: &str = "curTxnId";
pub const PREVIOUS_VERSION: &str = "prvTxnId";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    pub columns: Vec<Column>,
    /// Places among the columns.
    pub key: Vec<usize>,
    pub writable: bool,
    pub foreign_keys: Vec<ForeignKey>,
    /// Where the server makes the key, SQLite numbers new rows from here until it has.
    pub provisional_from: Option<i64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub form: Form,
    pub nullable: bool,
    pub generated: bool,
    pub default: Option<DefaultValue>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DefaultValue {
    Uuid,
    Now {
        has_zone: bool,
    },
    Constant(Value),
    /// A new row has NULL until it has been sent.
    Server,
}

impl Column {
    /// Whether an edit of it is sent.
    pub fn is_data(&self) -> bool {
        !self.generated && ![VERSION, PREVIOUS_VERSION].contains(&self.name.as_str())
    }

    /// Whether SQLite refuses a NULL.
    pub fn is_required(&self) -> bool {
        !self.nullable && self.is_data() && self.default != Some(DefaultValue::Server)
    }

    /// Whether an insert leaves this value to the server.
    pub fn is_left_out(&self, value: &Value) -> bool {
        !self.is_data() || (self.default == Some(DefaultValue::Server) && *value == Value::Null)
    }

    /// Whether the server's value is the local one, which it may print with other zeros.
    pub fn agrees(&self, local: &Value, server: &Value) -> bool {
        local == server || (self.form == Form::Decimal && decimal::is_equal(local, server))
    }

    pub fn decode<'a>(&self, json: &'a str) -> Result<Decoded<'a>> {
        // The protocol has one null for SQL's and JSON's.
        if self.form == Form::Json && !self.nullable {
            return Ok(Decoded::Borrowed(json.into()));
        }
        self.form
            .decode(json)
            .with_context(|| format!("the server sent a bad value for \"{}\"", self.name))
    }
}

impl Table {
    pub fn described_by(reset: &Reset) -> Result<Table> {
        let (name, mut columns, mut seen) = (reset.table.clone(), Vec::new(), HashSet::new());
        let lowered = name.0.to_lowercase();
        ensure!(
            !lowered.starts_with("sqlite_") && !lowered.starts_with("pgwake_"),
            "names like it are reserved"
        );
        for info in &reset.columns {
            ensure!(
                seen.insert(info.name.to_ascii_lowercase()),
                "SQLite cannot tell its two columns \"{}\" apart by case",
                info.name
            );
            let type_name = info.base_type.as_ref().unwrap_or(&info.type_name);
            let mut keys = reset.foreign_keys.iter().map(|key| &key.columns).chain([&reset.key]);
            // MySQL's ids often have no foreign key.
            let is_id =
                info.type_name == UNSIGNED_BIGINT || keys.any(|names| names.contains(&info.name));
            let form = Form::of(type_name, is_id);
            let default = match &info.default {
                Some(ColumnDefault::Uuid) => Some(DefaultValue::Uuid),
                Some(ColumnDefault::Now) => {
                    Some(DefaultValue::Now { has_zone: type_name.ends_with("with time zone") })
                }
                Some(ColumnDefault::Constant(json)) if json.get() != "null" => {
                    Some(DefaultValue::Constant(form.decode(json.get())?.into()))
                }
                Some(_) => Some(DefaultValue::Server),
                None => None,
            };
            columns.push(Column {
                name: info.name.clone(),
                form,
                nullable: info.nullable,
                generated: info.generated,
                default,
            });
        }
        let (writable, foreign_keys) = (reset.writable, reset.foreign_keys.clone());
        let mut table = Table {
            name,
            columns,
            key: Vec::new(),
            writable,
            foreign_keys,
            provisional_from: None,
        };
        table.key = table
            .places(&reset.key)
            .context("the server sent a key that is not among its columns")?;
        if let [place] = table.key[..]
            && table.columns[place].default == Some(DefaultValue::Server)
        {
            // Each fits the type, and a JavaScript number.
            table.provisional_from = match reset.columns[place]
                .base_type
                .as_ref()
                .unwrap_or(&reset.columns[place].type_name)
                .as_str()
            {
                "smallint" => Some(30_000),
                "integer" => Some(2_000_000_000),
                "bigint" => Some(9_000_000_000_000_000),
                _ => None,
            };
        }
        Ok(table)
    }

    pub fn place(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn places(&self, names: &[String]) -> Option<Vec<usize>> {
        names.iter().map(|name| self.place(name)).collect()
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key.iter().map(|place| self.columns[*place].name.clone()).collect()
    }

    pub fn key_of(&self, row: &Row) -> Row {
        self.key.iter().map(|place| row[*place].clone()).collect()
    }

    /// Among all tables' rows.
    pub fn row_name(&self, key: &Row) -> Result<String> {
        Ok(serde_json::to_string(&(&self.name, key))?)
    }

    pub fn has_versions(&self) -> bool {
        self.place(VERSION).is_some()
    }

    pub fn version_of(&self, row: &Row) -> Value {
        self.place(VERSION).map_or(Value::Null, |place| row[place].clone())
    }

    pub fn with_version(&self, mut row: Row, version: Value) -> Row {
        self.place(VERSION).into_iter().for_each(|place| row[place] = version.clone());
        row
    }

    pub fn has_a_rowid_key(&self) -> bool {
        matches!(self.key[..], [place] if self.columns[place].form == Form::Integer)
    }

    pub fn provisional_keys(&self) -> Option<Range<i64>> {
        self.provisional_from.map(|first| first..first + (1 << 40))
    }

    /// The places that an update sends. A REPLACE leaves NULL where only the server knows the default.
    pub fn edited(&self, base: &Row, local: &Row) -> Vec<usize> {
        let mut places = self.differences(base, local);
        places.retain(|place| {
            self.columns[*place].nullable || !self.columns[*place].is_left_out(&local[*place])
        });
        places
    }

    /// The places in which the server's row must still be as `base` has it. `local` is `None` for a delete.
    pub fn compared(&self, base: &Row, local: Option<&Row>) -> Vec<usize> {
        match local {
            Some(local) => self.edited(base, local),
            None if self.has_versions() => Vec::new(),
            None => {
                (0..base.len()).filter(|at| !self.columns[*at].is_left_out(&base[*at])).collect()
            }
        }
    }

    /// The places of the data that differ.
    pub fn differences(&self, one: &Row, other: &Row) -> Vec<usize> {
        (0..self.columns.len())
            .filter(|place| self.columns[*place].is_data() && one[*place] != other[*place])
            .collect()
    }

    pub fn decode<'a>(&self, fields: &Fields<'a>, place: usize) -> Result<Decoded<'a>> {
        let column = &self.columns[place];
        let json = fields.get(&column.name, place);
        column.decode(json.with_context(|| {
            format!("the server sent a row of \"{}\" without \"{}\"", self.name, column.name)
        })?)
    }

    pub fn decode_row(&self, fields: &Fields<'_>) -> Result<Row> {
        (0..self.columns.len()).map(|place| Ok(self.decode(fields, place)?.into())).collect()
    }

    pub fn decode_key(&self, fields: &Fields<'_>) -> Result<Row> {
        self.key.iter().map(|place| Ok(self.decode(fields, *place)?.into())).collect()
    }
}
