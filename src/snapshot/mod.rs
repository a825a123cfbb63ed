//! A table's rows at one moment, streamed under the user's role.
//!
//! A snapshot joins the log by [`Visibility`], not by LSN: a commit can be streamed before queries
//! see it, and seen before it is streamed. The caller folds in every transaction that it cannot see.

mod copy;

pub use copy::CopyDecoder;

use crate::access::{Identity, View};
use crate::catalog;
use crate::postgres::{Lease, Pool, Visibility, explain};
use anyhow::Result;
use futures::TryStreamExt;
use postgres_protocol::escape::escape_identifier;
use std::pin::Pin;
use tokio_postgres::CopyOutStream;

pub struct Snapshot {
    lease: Lease,
    pub visibility: Visibility,
}

pub struct Rows {
    lines: Pin<Box<CopyOutStream>>,
    decoder: CopyDecoder,
}

impl Snapshot {
    pub async fn begin(pool: &Pool, identity: &Identity, views: &[&View]) -> Result<Snapshot> {
        let tables: Vec<String> = views.iter().map(|view| view.table.sql_rows()).collect();
        let lease = pool.lease().await?;
        // The lock comes before the first query, or a rewrite in between would empty the table.
        // With row_security off, a policy that appears meanwhile is an error, not fewer rows.
        // Planning a query locks the indexes too, so that no wait is left for after the first row.
        let plans: String =
            tables.iter().map(|table| format!("select from {table} limit 0;")).collect();
        let begin = format!(
            "begin isolation level repeatable read read only;
             set local lock_timeout = '20ms'; set local row_security = off;
             lock table {} in access share mode; {plans}
             set local lock_timeout = '5s'",
            tables.join(", ")
        );
        if let Err(error) = lease.run(&begin).await {
            lease.run("rollback").await?;
            lease.release();
            return Err(error);
        }
        lease.act_as(&identity.role, &identity.claims).await.map_err(explain)?;
        let visibility = lease
            .row("select pg_current_snapshot()::text", &[])
            .await?
            .try_get::<_, &str>(0)?
            .parse()?;
        Ok(Snapshot { lease, visibility })
    }

    pub async fn rows(&self, view: &View) -> Result<Rows> {
        let columns: Vec<String> =
            view.columns().map(|column| escape_identifier(&column.name)).collect();
        let copy = format!(
            "copy (select {} from {}) to stdout",
            columns.join(", "),
            view.table.sql_rows()
        );
        let lines = Box::pin(self.lease.copy_out(&copy).await.map_err(explain)?);
        Ok(Rows { lines, decoder: CopyDecoder::new(catalog::row_encoder(view.columns())) })
    }

    pub async fn end(self) -> Result<()> {
        self.lease.run("commit").await?;
        self.lease.release();
        Ok(())
    }
}

impl Rows {
    /// The next row's JSON.
    pub async fn next(&mut self) -> Result<Option<&[u8]>> {
        match self.lines.try_next().await.map_err(explain)? {
            Some(line) => Ok(Some(self.decoder.decode(&line)?)),
            None => Ok(None),
        }
    }
}
