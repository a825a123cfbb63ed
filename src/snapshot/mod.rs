//! What is read from Postgres for a subset: its rows at one moment, and its constants.
//!
//! A snapshot joins the log by [`Visibility`], not by LSN: a commit can be streamed before queries
//! see it, and seen before it is streamed. The caller folds in every transaction that it cannot see.

mod constants;
mod copy;
mod queried;
mod rows;

pub use constants::Compiler;
pub use copy::CopyDecoder;
pub use rows::{JsonRows, Rows};

use crate::access::{Identity, View};
use crate::catalog::{self, Column, Table, TableOid};
use crate::filter::RangeId;
use crate::limits::Limits;
use crate::log::Projection;
use crate::pool::{Lease, OVERSIZED_ROW, Pool};
use crate::postgres::value::{RowEncoder, RowError};
use crate::postgres::{Actor, ServerError, Visibility, sqlstate};
use crate::protocol::{Code, ProtocolError};
use crate::turns::User;
use anyhow::Result;
use postgres_protocol::escape::escape_identifier;
use rows::Preamble;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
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
        Snapshot::open(pool, limits, identity, &opening(limits, tables.into_keys(), &then)).await
    }

    /// For a few short queries, which wait for no lock.
    pub async fn begin_briefly(
        pool: &Pool,
        limits: &Limits,
        identity: &Arc<Identity>,
        tables: impl Iterator<Item = &Arc<Table>>,
    ) -> Result<Snapshot> {
        let tables = BTreeSet::from_iter(tables.map(|table| table.sql_rows()));
        Snapshot::open(pool, limits, Some(identity), &opening(limits, tables, "")).await
    }

    /// For queried subsets. It cannot lock views or functions, so it gets the tables behind them.
    pub async fn begin_to_query(
        pool: &Pool,
        limits: &Limits,
        identity: &Arc<Identity>,
        tables: impl Iterator<Item = &Arc<Table>>,
    ) -> Result<Snapshot> {
        let limits = &Limits { snapshot_timeout: limits.query_timeout, ..limits.clone() };
        let tables = BTreeSet::from_iter(tables.map(|table| format!("only {}", table.sql_name())));
        // One query takes one process, and compiling it cannot be interrupted.
        let then = "set local max_parallel_workers_per_gather = 0; set local jit = off;";
        Snapshot::open(pool, limits, Some(identity), &opening(limits, tables, then)).await
    }

    /// The application's tables that it has read so far, also through dynamic SQL.
    pub async fn tables_read(&self) -> Result<Vec<TableOid>> {
        let sql = "select distinct c.oid from pg_catalog.pg_locks join pg_catalog.pg_class c on c.oid = relation
                   where pid = pg_catalog.pg_backend_pid() and c.oid >= 16384 and not relispartition
                     and relkind in ('r', 'p', 'm', 'f')";
        let rows = self.lease.rows(sql, &[]).await.map_err(crate::postgres::explain)?;
        rows.iter().map(|row| Ok(TableOid(row.try_get(0)?))).collect()
    }

    /// One such query as the user, from beginning to end in one round trip. `read` must take all its rows.
    pub async fn once<T, E: From<anyhow::Error>>(
        (pool, limits): (&Pool, &Limits),
        identity: &Identity,
        tables: impl Iterator<Item = &Arc<Table>>,
        (sql, encoder): (&str, RowEncoder),
        read: impl AsyncFnOnce(Rows) -> Result<T, E>,
    ) -> Result<(T, Visibility), E> {
        let lease = pool.lease(identity.user()).await?;
        let tables = BTreeSet::from_iter(tables.map(|table| table.sql_rows()));
        let acting = identity.actor().sql();
        let statements = format!("{}, {acting}; {sql}; rollback", opening(limits, tables, ""));
        let preamble = match Preamble::of(&lease, &statements, 1).await {
            Ok(preamble) => preamble,
            Err(error) => return Err(roll_back(lease).await.err().unwrap_or(error).into()),
        };
        let visibility = preamble.value()?.parse()?;
        let found = read(preamble.rows(&lease, encoder, limits.max_row_bytes)).await?;
        lease.release();
        Ok((found, visibility))
    }

    async fn open(
        pool: &Pool,
        &Limits { snapshot_timeout: timeout, max_row_bytes, .. }: &Limits,
        identity: Option<&Arc<Identity>>,
        opening: &str,
    ) -> Result<Snapshot> {
        let lease = pool.lease(identity.map_or(User::NOBODY, |identity| identity.user())).await?;
        let visibility = match lease.last_value(opening).await {
            Ok(text) => text.parse()?,
            Err(error) => return roll_back(lease).await.and(Err(error)),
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
            Some(_) if view.is_queried() => {
                match reported.and_then(|error| queried::refusal(error, view)) {
                    Some(refusal) => refusal,
                    None => return Err(error),
                }
            }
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
    pub async fn rows(&mut self, view: &View) -> Result<JsonRows> {
        let sql = selecting(&view.table, view.columns(), &view.condition_sql());
        let decoder = CopyDecoder::new(catalog::row_encoder(view.columns()));
        if let Some(acting) = self.switch_to(view.role()) {
            self.lease.run(&acting).await?;
        }
        JsonRows::of(&self.lease, &sql, decoder.within(self.max_row_bytes)).await
    }

    /// As the role `reader`, or else as the server's own. `condition` may end in a `LIMIT`.
    pub async fn scan(
        &mut self,
        projection: &Projection,
        reader: Option<&str>,
        condition: &str,
    ) -> Result<Rows> {
        let sql = selecting(&projection.table, projection.columns(), condition);
        self.select(reader.unwrap_or("none"), &sql, catalog::row_encoder(projection.columns()))
            .await
    }

    /// After an error, makes the snapshot usable again.
    pub async fn recover(&mut self) -> Result<()> {
        self.acting = None;
        self.lease.run("rollback to begun").await
    }

    /// What it has read stands, even if its connection is lost now.
    pub async fn end(self) {
        let _ = roll_back(self.lease).await;
    }

    pub async fn select(&mut self, role: &str, sql: &str, encoder: RowEncoder) -> Result<Rows> {
        let acting = self.switch_to(role);
        let selects = usize::from(acting.is_some());
        let preamble =
            Preamble::of(&self.lease, &(acting.unwrap_or_default() + sql), selects).await?;
        Ok(preamble.rows(&self.lease, encoder, self.max_row_bytes))
    }

    /// The statements that must come before a query as this role.
    fn switch_to(&mut self, role: &str) -> Option<String> {
        self.last_query_began = Instant::now();
        let nobody = Actor { role, claims: "{}", settings: &[] };
        let actor = self.identity.as_ref().map_or(nobody, |it| Actor { role, ..it.actor() });
        (self.acting.replace(role.into()).as_deref() != Some(role))
            .then(|| format!("select {};", actor.sql()))
    }
}

/// It ends in a `SELECT` of the snapshot. `then` runs once the tables are locked.
fn opening(limits: &Limits, tables: impl IntoIterator<Item = String>, then: &str) -> String {
    // The lock comes before the first query, or a rewrite in between would empty the table.
    let tables = Vec::from_iter(tables).join(", ");
    let lock = if tables.is_empty() {
        tables
    } else {
        format!("lock table {tables} in access share mode;")
    };
    // A plan that a function has kept may hold the last user's claims, if one marked IMMUTABLE reads them.
    // DISCARD takes the snapshot as a query does.
    format!(
        "begin isolation level repeatable read read only; set local lock_timeout = '20ms';
         {lock} discard plans; {then} set local statement_timeout = {};
         savepoint begun; select pg_catalog.pg_current_snapshot()",
        limits.snapshot_timeout.as_millis(),
    )
}

fn selecting<'c>(table: &Table, columns: impl Iterator<Item = &'c Column>, test: &str) -> String {
    let names = Vec::from_iter(columns.map(|column| escape_identifier(&column.name))).join(", ");
    format!("select {names} from {} {} where {test}", table.sql_rows(), RangeId::MAIN)
}

async fn roll_back(lease: Lease) -> Result<()> {
    lease.run("rollback").await.map(|()| lease.release())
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
