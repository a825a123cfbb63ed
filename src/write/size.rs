//! Keeps a write from leaving a row that is too large for the stream.
//!
//! Defaults, triggers and earlier writes all add to a row, so only Postgres can tell its size. An
//! ordinary write passes a rough check that is sent along with its commit. One that fails it runs
//! again, and has each row measured as the protocol's JSON.

use super::json_size::{label_bytes, row_bytes};
use super::statement::Statement;
use super::step::Key;
use super::target::Target;
use crate::catalog::{CURRENT_VERSION, Column, PREVIOUS_VERSION, Table};
use crate::limits::Limits;
use crate::postgres::Text;
use crate::postgres::value::Encoding;
use crate::protocol::{Code, ProtocolError, TxnId};
use postgres_protocol::escape::escape_identifier as quoted;
use tokio_postgres::types::Type;

/// Keys are stored in the ledger. Postgres's own limit is 2.7 kB after compression.
const MAX_KEY_BYTES: usize = 16 << 10;
/// What the database may add to a write's keys, for each change.
const MADE_KEY_BYTES: usize = 1 << 10;
/// A control character takes six bytes in JSON.
const WORST_ESCAPE: usize = 6;
/// No value of a fixed size takes more.
const FIXED_BYTES: usize = 48;
/// The rows with higher keys that others may commit during a write.
const RIVAL_INSERTS: usize = 64;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub row: usize,
    /// What printing may add to the values of one write.
    growth: usize,
    /// The rows that one write leaves, counted for each change.
    write: usize,
}

impl Sizes {
    pub fn new(limits: &Limits) -> Sizes {
        let growth = limits.max_row_bytes.max(limits.readable_bytes());
        Sizes { row: limits.max_row_bytes, growth, write: 8 * growth }
    }

    pub fn check_growth(&self, bytes: usize) -> Result<(), ProtocolError> {
        require(bytes, self.growth, "printing a write's numbers and padding may add")
    }

    pub fn check_row(&self, bytes: usize, table: &Table) -> Result<(), ProtocolError> {
        if bytes > self.row {
            return Err(Code::TooLarge.because(format!(
                "a row of table \"{}\", as JSON, has at most {} bytes, as set by --max-row-bytes",
                table.name(),
                self.row
            )));
        }
        Ok(())
    }

    pub fn check_write(&self, bytes: usize) -> Result<(), ProtocolError> {
        require(bytes, self.write, "the rows of one write, as JSON, have")
    }

    /// Whether values of this length would fail the rough check anyway.
    pub fn needs_measuring(&self, bytes: usize) -> bool {
        WORST_ESCAPE * bytes > self.row
    }

    /// What `part` of a write's `whole` rows may take, if the write has `spent` some already.
    pub fn share(&self, part: usize, whole: usize, spent: usize) -> usize {
        self.row.min(self.write.saturating_sub(spent) / whole * part)
    }
}

pub fn check_key(bytes: usize) -> Result<(), ProtocolError> {
    require(bytes, MAX_KEY_BYTES, "a key, as JSON, has")
}

pub fn check_keys(bytes: usize, sent_bytes: usize, changes: usize) -> Result<(), ProtocolError> {
    let most = sent_bytes + MAX_KEY_BYTES + changes * MADE_KEY_BYTES;
    require(bytes, most, "the keys of this write, as JSON, may have")
}

fn require(bytes: usize, most: usize, subject: &str) -> Result<(), ProtocolError> {
    if bytes > most {
        return Err(Code::TooLarge.because(format!("{subject} at most {most} bytes")));
    }
    Ok(())
}

fn can_grow(column: &Column) -> bool {
    let is_fixed =
        matches!(column.encoding, Encoding::Boolean | Encoding::Number | Encoding::Timestamp)
            || [Type::UUID, Type::INT8, Type::DATE]
                .iter()
                .any(|fixed| fixed.oid() == column.type_oid);
    !is_fixed && ![CURRENT_VERSION, PREVIOUS_VERSION].contains(&column.name.as_str())
}

impl Target {
    /// A row's JSON without the values that can grow, at most.
    fn frame_bytes(&self) -> usize {
        let columns = self.table.columns.iter();
        columns.map(|column| label_bytes(column) + FIXED_BYTES).sum()
    }

    /// Whether these rows are too small to need any check.
    pub fn always_fits(&self, rows: usize, most: usize) -> bool {
        !self.table.columns.iter().any(|column| can_grow(column))
            && rows * self.frame_bytes() <= most
    }
}

/// Where to look for the rows of an insert whose key was neither sent nor returned.
#[derive(Clone, Copy)]
pub struct Newest {
    pub id: TxnId,
    pub changes: usize,
}

pub fn is_unknown(key: &Key) -> bool {
    key.contains(&Text(None))
}

impl Statement {
    /// Divides by zero unless these rows together surely have at most `most` bytes. The sum is a
    /// running one, so that it prints no more rows than it takes to fail.
    pub fn require_small(target: &Target, keys: &[&Key], newest: Newest, most: usize) -> Statement {
        let mut statement = Statement::default();
        let rows = Vec::from_iter(keys.iter().map(|key| statement.finds(target, key, newest)));
        let columns = target.table.columns.iter().filter(|column| can_grow(column));
        let names = Vec::from_iter(columns.map(|column| quoted(&column.name))).join(", ");
        let most = most.saturating_sub(keys.len() * target.frame_bytes()) / WORST_ESCAPE;
        let mut bytes = format!("octet_length(row({names})::text)");
        if keys.len() > 1 || keys.iter().any(|key| is_unknown(key)) {
            bytes = format!("sum({bytes}) over (rows unbounded preceding)");
        }
        let (most, table) = (statement.bind(&Text::of(most)), target.table.sql_rows());
        statement.with(format!(
            "select 1 / ({bytes} <= {most})::int from {table} where {}",
            rows.join(" or ")
        ))
    }

    /// Returns the bytes of JSON in the largest row that it finds, and in all.
    pub fn size(target: &Target, key: &Key, newest: Newest) -> Statement {
        let mut statement = Statement::default();
        let bytes = row_bytes(target, target.table.columns.iter().map(|column| &**column));
        let (table, found) = (target.table.sql_rows(), statement.finds(target, key, newest));
        statement.with(format!(
            "select coalesce(max(bytes), 0), coalesce(sum(bytes), 0)::bigint
             from (select {bytes} as bytes from {table} where {found} offset 0) sizes"
        ))
    }

    /// No index finds a row by its version, but most keys that the database makes are rising ones.
    fn finds(&mut self, target: &Target, key: &Key, Newest { id, changes }: Newest) -> String {
        if !is_unknown(key) {
            return self.matches_key(target, key);
        }
        let order = target.table.key.iter().map(|name| format!("{} desc", quoted(name)));
        format!(
            "ctid = any (array(select ctid from {} order by {} limit {})) and \"curTxnId\" = {}",
            target.table.sql_rows(),
            Vec::from_iter(order).join(", "),
            changes + RIVAL_INSERTS,
            self.bind(&Text::of(id))
        )
    }
}
