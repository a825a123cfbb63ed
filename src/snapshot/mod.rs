//! What is read from Postgres for a subset: its rows at one moment, and its constants.
//!
//! A snapshot joins the log by [`Visibility`], not by LSN: a commit can be streamed before queries
//! see it, and seen before it is streamed. The caller folds in every transaction that it cannot see.

mod constants;
mod copy;

pub use constants::Compiler;
pub use copy::CopyDecoder;

use crate::access::{Identity, View};
use crate::catalog::{self, Column, Table};
use crate::filter::RangeId;
use crate::limits::Limits;
use crate::log::{Projection, Row};
use crate::offload::off_thread_if_large;
use crate::pool::{Lease, OVERSIZED_ROW, Pace, Pool};
use crate::postgres::value::{RowEncoder, RowError};
use crate::postgres::{ServerError, Session, Visibility, explain, sqlstate};
use crate::protocol::{Code, ProtocolError};
use crate::turns::User;
use anyhow::Result;
use bytes::Bytes;
use futures::TryStreamExt;
use postgres_protocol::escape::escape_identifier;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio_postgres::CopyOutStream;
use tokio_postgres::error::SqlState;

pub struct Snapshot {
    lease: Lease,
    pub visibility: Visibility,
    /// `None` for what the server reads for everyone.
    identity: Option<Arc<Identity>>,
    /// The role that it acts as, if it has read anything yet.
    acting: Option<String>,
    pub began: Instant,
    timeout: Duration,
    max_row_bytes: usize,
    last_query_began: Instant,
}

pub struct Rows {
    lines: Pin<Box<CopyOutStream>>,
    decoder: CopyDecoder,
    pace: Pace,
    last_bytes: usize,
}

impl Snapshot {
    pub async fn begin(
        pool: &Pool,
        limits: &Limits,
        identity: Option<&Arc<Identity>>,
        tables: impl IntoIterator<Item = &Arc<Table>>,
    ) -> Result<Snapshot> {
        let tables: BTreeMap<String, bool> =
            tables.into_iter().map(|table| (table.sql_rows(), table.restricts_server)).collect();
        // Planning a query locks the indexes too, so that no wait is left for after the first row.
        // It would also run policies, which are not meant for the server's role.
        let plans = tables.iter().filter(|(_, has_policies)| !**has_policies);
        let then = format!(
            "{} set local lock_timeout = {};",
            String::from_iter(plans.map(|(table, _)| format!("select from {table} limit 0;"))),
            (limits.snapshot_timeout / 3).min(Duration::from_secs(5)).as_millis(),
        );
        Snapshot::open(pool, limits, identity, tables.into_keys(), &then).await
    }

    /// For a few short queries as the user, which wait for no lock. It cannot [recover](Self::recover).
    pub async fn begin_briefly(
        pool: &Pool,
        limits: &Limits,
        identity: &Arc<Identity>,
        tables: impl Iterator<Item = &Arc<Table>>,
    ) -> Result<Snapshot> {
        let tables = BTreeSet::from_iter(tables.map(|table| table.sql_rows()));
        let then = Session::sql_to_act_as(&identity.role, &identity.claims);
        let snapshot =
            Snapshot::open(pool, limits, Some(identity), tables.into_iter(), &then).await?;
        Ok(Snapshot { acting: Some(identity.role.clone()), ..snapshot })
    }

    /// In one round trip. `then` runs once the tables are locked.
    async fn open(
        pool: &Pool,
        &Limits { snapshot_timeout: timeout, max_row_bytes, .. }: &Limits,
        identity: Option<&Arc<Identity>>,
        tables: impl Iterator<Item = String>,
        then: &str,
    ) -> Result<Snapshot> {
        let lease = pool.lease(identity.map_or(User::NOBODY, |identity| identity.user())).await?;
        // The lock comes before the first query, or a rewrite in between would empty the table.
        let begin = format!(
            "begin isolation level repeatable read read only; set local lock_timeout = '20ms';
             lock table {} in access share mode; {then} set local statement_timeout = {};
             select pg_catalog.pg_current_snapshot()",
            Vec::from_iter(tables).join(", "),
            timeout.as_millis(),
        );
        let visibility = match lease.last_value(&begin).await {
            Ok(text) => text.parse()?,
            Err(error) => {
                lease.run("rollback").await?;
                lease.release();
                return Err(error);
            }
        };
        let (identity, began) = (identity.cloned(), Instant::now());
        Ok(Snapshot {
            lease,
            visibility,
            identity,
            acting: None,
            began,
            timeout,
            max_row_bytes,
            last_query_began: began,
        })
    }

    /// For an error that concerns this view alone, and that would come again. Any other is returned.
    pub fn refusal_of(&self, error: anyhow::Error, view: &View) -> Result<ProtocolError> {
        // A cancelling that comes sooner is an operator's doing.
        let is_late = self.last_query_began.elapsed() >= self.timeout
            && sqlstate(&error) == Some(&SqlState::QUERY_CANCELED);
        let reported = error.downcast_ref::<ServerError>();
        Ok(match reported.map(|error| (error.code.code(), refusal(error))) {
            _ if is_late => Code::TooLarge.because(format!(
                "reading its rows takes more than {}; narrow it with `where`, or add an index",
                humantime::format_duration(self.timeout)
            )),
            _ if is_oversized(&error) => Code::TooLarge.because(format!(
                "one of its rows has more than the {} bytes of --max-row-bytes; \
                 leave that out with `columns` or `where`",
                self.max_row_bytes
            )),
            Some(("22021" | "22P05", _)) => Code::Unsupported.because(format!(
                "table \"{}\" or the subset's `where` holds text that is not valid in both UTF-8 \
                 and the database's encoding",
                view.table.name()
            )),
            // Such a message can quote a value that a policy reads and the user may not.
            Some((sqlstate, Some(ProtocolError { code, .. })))
                if view.is_under_policies() && !sqlstate.starts_with("42") =>
            {
                let places = view.rule.as_ref().map(|rule| rule.places()).unwrap_or_default();
                code.because(format!("{places}: it fails on a row, with SQLSTATE {sqlstate}"))
            }
            Some((_, Some(refusal))) if view.rule.is_some() || view.plan.is_some() => refusal,
            _ => error.downcast()?,
        })
    }

    /// Under the user's role, so that Postgres itself applies the policies and the `where`.
    pub async fn rows(&mut self, view: &View) -> Result<Rows> {
        self.copy(view.role(), &view.table, view.columns().collect(), &view.condition_sql()).await
    }

    /// As the role `reader`, or else as the server's own. `condition` may end in a `LIMIT`.
    pub async fn scan(
        &mut self,
        projection: &Projection,
        reader: Option<&str>,
        condition: &str,
    ) -> Result<Rows> {
        let role = reader.unwrap_or("none");
        self.copy(role, &projection.table, projection.columns().collect(), condition).await
    }

    /// After an error, makes the snapshot usable again.
    pub async fn recover(&mut self) -> Result<()> {
        match self.acting {
            Some(_) => self.lease.run("rollback to acting").await,
            None => Ok(()),
        }
    }

    /// What it has read stands, even if its connection is lost now.
    pub async fn end(self) {
        if self.lease.run("rollback").await.is_ok() {
            self.lease.release();
        }
    }

    async fn copy(
        &mut self,
        role: &str,
        table: &Table,
        columns: Vec<&Column>,
        condition: &str,
    ) -> Result<Rows> {
        let names: Vec<String> =
            columns.iter().map(|column| escape_identifier(&column.name)).collect();
        let (names, table, alias) = (names.join(", "), table.sql_rows(), RangeId::MAIN);
        let select = format!("select {names} from {table} {alias} where {condition}");
        self.select(role, &select, catalog::row_encoder(columns)).await
    }

    pub async fn select(&mut self, role: &str, sql: &str, encoder: RowEncoder) -> Result<Rows> {
        if self.acting.as_deref() != Some(role) {
            let claims = self.identity.as_ref().map_or("{}", |identity| &identity.claims);
            let (acting, saved) =
                futures::join!(self.lease.act_as(role, claims), self.lease.run("savepoint acting"));
            acting.map_err(explain).and(saved)?;
            self.acting = Some(role.into());
        }
        let copy = format!("copy ({sql}) to stdout");
        self.last_query_began = Instant::now();
        let lines = Box::pin(self.lease.copy_out(&copy).await.map_err(explain)?);
        // Only now are the rows of an unfinished earlier `COPY` out of the way.
        let pace = self.lease.pace();
        let decoder = CopyDecoder::new(encoder).within(self.max_row_bytes);
        Ok(Rows { lines, decoder, pace, last_bytes: 0 })
    }
}

impl Rows {
    async fn next_line(&mut self) -> Result<Option<Bytes>> {
        self.pace.used(std::mem::take(&mut self.last_bytes));
        let line = self.lines.try_next().await.map_err(explain)?;
        self.last_bytes = line.as_ref().map_or(0, Bytes::len);
        Ok(line)
    }

    /// The next row's JSON.
    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        let line = self.next_line().await?;
        let Some(line) = line else { return Ok(None) };
        let decoder = &mut self.decoder;
        Ok(Some(off_thread_if_large(line.len(), move || decoder.decode(&line))?))
    }

    pub async fn next_row(&mut self) -> Result<Option<Row<'_>>> {
        let line = self.next_line().await?;
        line.map(|line| self.decoder.decode_row(&line)).transpose()
    }
}

/// For an error that lies in the query or the data, and so would come again.
pub fn refusal(error: &ServerError) -> Option<ProtocolError> {
    let code = match (error.code.code(), error.code.code().get(..2)?) {
        ("42501", _) => Code::Forbidden,
        ("22021" | "22P05" | "0A000", _) => Code::Unsupported,
        (_, "54") => Code::TooLarge,
        (_, "21" | "22" | "23" | "2F" | "3F" | "42" | "P0") => Code::Invalid,
        _ => return None,
    };
    Some(code.because(format!("{:.200}", error.message)))
}

/// Of a row past our limit, or past what Postgres can print.
pub fn is_oversized(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<ServerError>() {
        Some(ServerError { code, message, .. }) => {
            code.code() == OVERSIZED_ROW
                    || *code == SqlState::PROGRAM_LIMIT_EXCEEDED
                    // This has no code of its own, and is never translated.
                    || message.starts_with("invalid memory alloc request size")
        }
        None => matches!(error.downcast_ref(), Some(RowError::TooLarge)),
    }
}
