//! A table's definition, its rows as JSON, and the SQL that reads them.

use super::column::Column;
use super::literal::Literal;
use crate::mysql::connection::{Connection, quoted};
use crate::values::{Cell, Decoder};
use anyhow::{Result, ensure};
use pgwake_protocol::{Code, ForeignKey, ProtocolError, TableName};
use std::rc::Rc;

/// As JSON.
pub const MAX_ROW_BYTES: usize = 32 << 20;

/// The JSON of each column.
pub type Row = Rc<[String]>;

pub struct Table {
    /// In MySQL.
    pub name: String,
    pub columns: Vec<Column>,
    /// Places among the columns.
    pub key: Vec<usize>,
    /// For each column, what to select and how to read that.
    pub readings: Vec<(String, Decoder)>,
    /// Of its definition, and those of the tables from which changes cascade to it.
    pub fingerprint: u64,
    pub foreign_keys: Vec<ForeignKey>,
    pub is_writable: bool,
}

/// In the protocol.
pub fn public_name(table: &str) -> TableName {
    TableName::new("public", table)
}

pub fn bytes_of(row: &[String]) -> usize {
    row.iter().map(|json| json.len() + size_of::<String>()).sum()
}

impl Table {
    pub fn place(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn require(&self, name: &str) -> Result<usize, ProtocolError> {
        let unknown = || format!("table \"{}\" has no column \"{name:.80}\"", self.name);
        self.place(name).ok_or_else(|| Code::Invalid.because(unknown()))
    }

    pub fn key_of(&self, row: &Row) -> Vec<String> {
        self.key.iter().map(|place| row[*place].clone()).collect()
    }

    pub fn require_small(&self, bytes: usize) -> Result<()> {
        let message = || {
            format!(
                "table \"{}\" has a row of over {MAX_ROW_BYTES} bytes; leave out its large columns",
                self.name
            )
        };
        ensure!(bytes <= MAX_ROW_BYTES, Code::TooLarge.because(message()));
        Ok(())
    }

    /// `decoders` are those of a query, or of the binlog.
    pub fn row(&self, cells: &[Cell<'_>], decoders: &[(String, Decoder)]) -> Result<Row> {
        let print = |((column, cell), (_, decode)): ((&Column, &Cell<'_>), &(String, Decoder))| {
            let mut json = Vec::new();
            column.print(*cell, decode, &mut json)?;
            Ok(String::from_utf8(json)?)
        };
        let row: Row =
            self.columns.iter().zip(cells).zip(decoders).map(print).collect::<Result<_>>()?;
        self.require_small(bytes_of(&row))?;
        Ok(row)
    }

    /// Up to its `FROM` and the table. `hint` is for the optimizer.
    pub fn select(&self, hint: &str, places: impl IntoIterator<Item = usize>) -> String {
        let expressions = Vec::from_iter(places.into_iter().map(|place| &*self.readings[place].0));
        format!("SELECT {hint} {} FROM {}", expressions.join(", "), quoted(&self.name))
    }

    pub fn select_all(&self, hint: &str, rest: &str) -> String {
        format!("{} WHERE {rest}", self.select(hint, 0..self.columns.len()))
    }

    /// MySQL compares under the column's collation.
    pub fn equals(&self, place: usize, value: &Literal) -> String {
        format!("{} = {value}", quoted(&self.columns[place].name))
    }

    /// The condition that these columns have these values, which are JSON.
    pub fn matching(&self, places: &[usize], values: &[String]) -> Result<String> {
        let term = |(place, json): (&usize, &String)| {
            Ok(self.equals(*place, &self.columns[*place].parse(json)?))
        };
        Ok(places.iter().zip(values).map(term).collect::<Result<Vec<_>>>()?.join(" AND "))
    }

    pub fn is_at(&self, row: &Row) -> Result<String> {
        self.matching(&self.key, &self.key_of(row))
    }

    /// Those that `sql` gives, whose query is from [`Table::select_all`].
    pub async fn rows(&self, connection: &mut Connection, sql: &str) -> Result<Vec<Row>> {
        let mut rows = Vec::new();
        connection
            .each_row(sql, async |cells| self.row(cells, &self.readings).map(|row| rows.push(row)))
            .await?;
        Ok(rows)
    }
}
