//! The connections to one run of one MySQL server, and its catalog.

use super::catalog::{self, Catalog};
use super::coalesced::Coalesced;
use super::options::Tables;
use super::position::{self, file_and_offset, stem_and_number};
use crate::mysql::connection::{Address, Connection, quoted};
use crate::retry::interrupted;
use anyhow::{Context, Result, ensure};
use mysql_async::{BinlogStream, Row};
use pgwake_protocol::Lsn;
use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::timeout;
use uuid::Uuid;

const CONTROL_TIMEOUT: Duration = Duration::from_secs(10);
/// For a query that others wait for. It covers the wait for locks.
pub const BRIEFLY: &str = "/*+ MAX_EXECUTION_TIME(1000) */";
/// Strict, except that zero dates and a key of 0 can be written back.
const SETUP: &str = "SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ERROR_FOR_DIVISION_BY_ZERO', autocommit = 1, completion_type = NO_CHAIN,
    sql_safe_updates = 0, lock_wait_timeout = 10, innodb_lock_wait_timeout = 10, wait_timeout = 31536000, information_schema_stats_expiry = 0";

pub struct Database {
    pub address: Address,
    pub server: Uuid,
    tables: Rc<Tables>,
    /// Of the binlog's files.
    stem: String,
    /// For short questions. It is never replaced, so while it answers, the server is the same.
    control: Mutex<Connection>,
    idle: RefCell<Vec<Connection>>,
    catalog: RefCell<Rc<Catalog>>,
    /// How many statements the binlog has had that may have changed the catalog.
    pub statements: Cell<u64>,
    ends: Coalesced<Lsn>,
    commits: Coalesced<u64>,
    checks: Coalesced<()>,
    readings: Coalesced<()>,
}

/// A connection that is killed unless it is released. The driver would go on reading its rows.
pub struct Lease {
    connection: Option<Connection>,
    database: Rc<Database>,
}

pub async fn connect(address: &Address) -> Result<Connection> {
    let mut connection = address.connect().await?;
    connection.run(SETUP).await?;
    Ok(connection)
}

/// The file, the offset, and the databases to which the binlog is limited and which it leaves out.
pub async fn binlog_status(connection: &mut Connection) -> Result<(String, u64, String, String)> {
    let name = if connection.inner.server_version() < (8, 2, 0) { "MASTER" } else { "BINARY LOG" };
    let row = connection.rows::<Row>(&format!("SHOW {name} STATUS")).await?.pop();
    let read = |row: Row| Some((row.get(0)?, row.get(1)?, row.get(2)?, row.get(3)?));
    row.and_then(read).context("MySQL has no binlog")
}

/// A transaction is there a moment before queries see it.
pub async fn binlog_end(connection: &mut Connection) -> Result<Lsn> {
    let (file, offset, ..) = binlog_status(connection).await?;
    Ok(position::lsn(stem_and_number(&file)?.1, offset))
}

impl Database {
    /// Also returns a place in the binlog that is no later than its catalog.
    pub async fn open(mut control: Connection, tables: Rc<Tables>) -> Result<(Rc<Database>, Lsn)> {
        let (file, offset, ..) = binlog_status(&mut control).await?;
        let (stem, number) = stem_and_number(&file)?;
        let database = Database {
            address: control.address.clone(),
            server: control.value("SELECT @@server_uuid").await?.parse()?,
            stem: stem.into(),
            catalog: Rc::new(Catalog::read(&mut control, &tables).await?).into(),
            tables,
            control: control.into(),
            idle: RefCell::default(),
            statements: Cell::new(0),
            ends: Coalesced::default(),
            commits: Coalesced::default(),
            checks: Coalesced::default(),
            readings: Coalesced::default(),
        };
        Ok((database.into(), position::lsn(number, offset)))
    }

    /// In a task of its own, since a caller that goes away must not leave half an answer behind.
    async fn ask<T: 'static>(
        self: &Rc<Self>,
        question: impl AsyncFnOnce(&mut Connection) -> Result<T> + 'static,
    ) -> Result<T> {
        let database = self.clone();
        let asking =
            spawn_local(async move { question(&mut *database.control.lock().await).await });
        timeout(CONTROL_TIMEOUT, asking).await.map_err(|_| interrupted("MySQL is silent"))??
    }

    pub async fn binlog_end(self: &Rc<Self>) -> Result<Lsn> {
        self.ends.get(self.ask(binlog_end)).await
    }

    /// No fewer than the transactions that are in the binlog and that queries do not see yet.
    pub async fn committing(self: &Rc<Self>) -> Result<u64> {
        let asking = self.ask(async |connection| {
            let sql = "SHOW GLOBAL STATUS LIKE 'Ongoing_anonymous_transaction_count'";
            let (_, anonymous) = connection
                .rows::<(String, u64)>(sql)
                .await?
                .pop()
                .context("MySQL gave no answer")?;
            let owned = connection.value("SELECT @@GLOBAL.gtid_owned").await?;
            Ok(anonymous + owned.matches('#').count() as u64)
        });
        self.commits.get(asking).await
    }

    pub async fn binlog(&self, start: Lsn, ends: bool) -> Result<BinlogStream> {
        let (number, offset) = file_and_offset(start);
        self.address.binlog_at(&format!("{}.{number:06}", self.stem), offset, ends).await
    }

    pub async fn lease(self: &Rc<Self>) -> Result<Lease> {
        let idle = self.idle.borrow_mut().pop();
        let connection = match idle {
            Some(connection) => connection,
            None => {
                let mut connection = connect(&self.address).await?;
                let is_same =
                    connection.value("SELECT @@server_uuid").await?.parse() == Ok(self.server);
                ensure!(is_same, interrupted("another MySQL server has answered"));
                connection
            }
        };
        Ok(Lease { connection: Some(connection), database: self.clone() })
    }

    pub fn catalog(&self) -> Rc<Catalog> {
        self.catalog.borrow().clone()
    }

    /// Waits a little for a statement on these tables that is in the binlog and is yet to commit.
    pub async fn await_locks(self: &Rc<Self>, tables: &[String]) -> Result<()> {
        let mut lease = self.lease().await?;
        for table in tables {
            // It may have been dropped.
            let _ = lease.run(&format!("SELECT {BRIEFLY} 1 FROM {} LIMIT 0", quoted(table))).await;
        }
        lease.release();
        Ok(())
    }

    pub async fn read_catalog(self: &Rc<Self>) -> Result<()> {
        let reading = async {
            let mut lease = self.lease().await?;
            let catalog = Catalog::read(&mut lease, &self.tables).await?;
            lease.release();
            if catalog.digest != self.catalog().digest {
                let earlier = self.catalog.replace(catalog.into());
                for (name, now) in &self.catalog().served {
                    if let (Ok(_), Err(refusal)) = (earlier.served(name), now) {
                        tracing::warn!("{refusal}");
                    }
                }
            }
            Ok(())
        };
        self.readings.get(reading).await
    }

    /// Reads it if a table has been made anew.
    pub async fn check_catalog(self: &Rc<Self>) -> Result<()> {
        let checking = async {
            let known = self.catalog();
            let tables = known.scope.tables.clone();
            let storage = self
                .ask(async move |connection| catalog::storage(connection, &tables).await)
                .await?;
            if storage == known.storage { Ok(()) } else { self.read_catalog().await }
        };
        self.checks.get(checking).await
    }
}

impl Lease {
    /// It must be in no transaction.
    pub fn release(mut self) {
        self.database.idle.borrow_mut().extend(self.connection.take());
    }

    pub async fn roll_back(mut self) {
        if self.run("ROLLBACK").await.is_ok() {
            self.release();
        }
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.connection.as_ref().expect("it is not released")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("it is not released")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(connection) = self.connection.take() {
            let (database, sql) =
                (self.database.clone(), format!("KILL {}", connection.inner.id()));
            spawn_local(
                async move { database.ask(async move |control| control.run(&sql).await).await },
            );
        }
    }
}
