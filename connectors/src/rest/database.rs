//! Postgres, for the connectors that write to it directly.

use super::config::Postgres;
use crate::retry::{interrupted, retry_after};
use anyhow::{Context, Error, Result};
use pgwake_postgres::{Database, Session, Text, sqlstate};
use pgwake_protocol::TableName;
use serde::Deserialize;
use std::sync::Arc;
use tokio_postgres::error::SqlState;

pub use postgres_protocol::escape::{escape_identifier as quoted, escape_literal as literal};

pub const CLOCK: &str = "(extract(epoch from clock_timestamp()) * 1000)::bigint";

#[derive(Deserialize)]
pub struct Table {
    pub oid: u32,
    /// As SQL has them, with the schema.
    pub sql: String,
    pub schema: String,
    bare_schema: String,
    pub name: String,
    /// From this login, by policies.
    pub hides_rows: bool,
    pub columns: Vec<Column>,
}

#[derive(Deserialize)]
pub struct Column {
    pub name: String,
    pub type_name: String,
    pub is_key: bool,
    pub is_text: bool,
}

pub fn configured(database: Option<Postgres>) -> Result<Arc<Database>> {
    let from_the_environment = || {
        let url =
            std::env::var("DATABASE_URL").ok().context("give `database`, or set DATABASE_URL")?;
        Ok(Database::parse(&url).context("cannot use DATABASE_URL")?.into())
    };
    database.map_or_else(from_the_environment, |given| Ok(given.0))
}

/// Whether Postgres is away, as opposed to refusing something.
pub fn is_outage(error: &Error) -> bool {
    match sqlstate(error) {
        Some(state) => ["08", "53", "57P"].iter().any(|class| state.code().starts_with(class)),
        None => {
            retry_after(error).is_some() || error.downcast_ref::<tokio_postgres::Error>().is_some()
        }
    }
}

/// Also a deadlock, a lock that lasts, and a query that was cancelled.
pub fn may_pass(error: &Error) -> bool {
    is_outage(error)
        || sqlstate(error).is_some_and(|state| {
            ["40", "55", "57"].iter().any(|class| state.code().starts_with(class))
        })
}

pub async fn connect(database: &Database) -> Result<Session> {
    Session::open(database).await.map_err(|error| {
        if sqlstate(&error).is_none() || is_outage(&error) { interrupted(error) } else { error }
    })
}

impl Table {
    /// `name` is as in SQL.
    pub async fn read(session: &Session, name: &str) -> Result<Option<Table>> {
        let sql = "select json_build_object('oid', c.oid::bigint, 'sql', format('%I.%I', nspname, relname), 'schema', quote_ident(nspname), 'bare_schema', nspname, 'name', relname, 'hides_rows', row_security_active(c.oid),
                       'columns', (select coalesce(json_agg(json_build_object('name', attname, 'type_name', format_type(atttypid, atttypmod), 'is_text', typcategory = 'S',
                                       'is_key', exists (select from pg_constraint where conrelid = c.oid and contype = 'p' and attnum = any (conkey))) order by attnum), '[]')
                                   from pg_attribute join pg_type t on t.oid = atttypid where attrelid = c.oid and attnum > 0 and not attisdropped))::text
                   from pg_class c join pg_namespace n on n.oid = relnamespace where c.oid = to_regclass($1)";
        let row = match session.optional_row(sql, &[Text::of(name)]).await {
            Err(error) if sqlstate(&error) == Some(&SqlState::INVALID_NAME) => None,
            row => row?,
        };
        row.map(|row| Ok(serde_json::from_str(row.try_get(0)?)?)).transpose()
    }

    pub fn as_pgwake_names_it(&self) -> String {
        TableName::new(&self.bare_schema, &self.name).0
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }
}
