//! Connections to MySQL, the settings that it needs, and which of its errors pass.

use super::charset::Learned;
use super::gtid::GtidSet;
use crate::retry::interrupted;
use crate::values::Cell;
use anyhow::{Context, Result, anyhow, ensure};
use futures::StreamExt;
use mysql_async::binlog::events::Event;
use mysql_async::prelude::{FromRow, Queryable};
use mysql_async::{
    BinlogStream, BinlogStreamRequest, Conn, DriverError, Error, IoError, Opts, OptsBuilder,
    ServerError,
};
use parking_lot::Mutex;
use pgwake_serving::secrets::read_text;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Many missed heartbeats.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// Too many connections, a shutdown, locks, the binlog's end, a killed query, and a table that was altered or dropped.
const PASSING_CODES: [u16; 11] = [1040, 1053, 1054, 1146, 1203, 1205, 1213, 1236, 1317, 1412, 3024];
const DENIED_CODES: [u16; 4] = [1044, 1142, 1143, 1227];
pub const DUPLICATE_KEY: u16 = 1062;
const SETUP: &str = "SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = '', net_write_timeout = 3600, max_execution_time = 0,
    sql_select_limit = DEFAULT, transaction_isolation = 'REPEATABLE-READ', @source_heartbeat_period = 5000000000, @master_heartbeat_period = 5000000000";
const REQUIRED: [Setting; 4] = [
    ("log_bin", "ON", "start mysqld without --skip-log-bin"),
    ("binlog_format", "ROW", "SET PERSIST binlog_format = ROW"),
    ("binlog_row_image", "FULL", "SET PERSIST binlog_row_image = FULL"),
    ("binlog_row_value_options", "", "SET PERSIST binlog_row_value_options = ''"),
];

/// A variable, the value that it must have, and how to set that.
pub type Setting = (&'static str, &'static str, &'static str);

#[derive(Clone)]
pub struct Address {
    options: Opts,
    pub database: String,
    /// The option that gave it.
    flag: &'static str,
    /// What its user needs on the database.
    grants: &'static str,
    pub(super) charsets: Arc<Mutex<Learned>>,
}

/// An error of the server's that another attempt would get too.
#[derive(Debug, thiserror::Error)]
#[error("MySQL says: {}{advice}", error.message)]
pub struct Refusal {
    pub error: ServerError,
    advice: String,
}

impl Refusal {
    pub fn is_denial(&self) -> bool {
        DENIED_CODES.contains(&self.error.code)
    }

    pub fn is_duplicate_key(&self) -> bool {
        self.error.code == DUPLICATE_KEY
    }
}

pub struct Connection {
    pub inner: Conn,
    pub address: Address,
}

pub fn quoted(name: &str) -> String {
    format!("`{}`", name.replace('`', "``"))
}

fn reader<'a>() -> BinlogStreamRequest<'a> {
    // MySQL drops a reader when another comes with its id.
    BinlogStreamRequest::new(uuid::Uuid::new_v4().as_fields().0 | 1 << 31)
}

/// For one that the driver does not know. Also returns its value.
fn without_parameter(url: &str, name: &str) -> (String, Option<String>) {
    let Some((start, query)) = url.rsplit_once('?') else { return (url.into(), None) };
    let (found, others): (Vec<_>, Vec<_>) =
        query.split('&').partition(|pair| pair.split('=').next() == Some(name));
    let value = found.last().and_then(|pair| form_urlencoded::parse(pair.as_bytes()).next());
    (format!("{start}?{}", others.join("&")), value.map(|(_, value)| value.into()))
}

impl Address {
    pub fn new(url: &str, flag: &'static str, grants: &'static str) -> Result<Address> {
        let form = || {
            format!(
                "{flag} must be like mysql://USER:PASSWORD@HOST:3306/DATABASE, with any @, /, ? or # in the password percent-encoded"
            )
        };
        let (url, authority) = without_parameter(url, "ssl_ca");
        let options = match Opts::from_url(&url) {
            Err(error @ mysql_async::UrlError::UnknownParameter { .. })
                if !url.contains('#') && url.rfind('@') < url.find('?') =>
            {
                return Err(error)
                    .context(format!("cannot use {flag}, which takes parameters such as require_ssl=true and ssl_ca=FILE"));
            }
            // Its message may quote a piece of the password.
            outcome => outcome.ok().with_context(form)?,
        };
        let database =
            options.db_name().filter(|name| !name.contains('@')).with_context(form)?.to_owned();
        let mut tls = options.ssl_opts().cloned();
        if let Some(file) = authority {
            let fault = || format!("cannot use {file}, the ssl_ca of {flag}");
            let pem = read_text(file.as_ref()).with_context(fault)?.into_bytes();
            tls = Some(
                tls.unwrap_or_default()
                    .with_root_certs(vec![pem.into()])
                    .with_disable_built_in_roots(true),
            );
        }
        let options = OptsBuilder::from_opts(options)
            .ssl_opts(tls)
            .prefer_socket(false)
            .tcp_keepalive(Some(SILENCE_LIMIT));
        let options = options.max_allowed_packet(Some(1 << 30)).into();
        Ok(Address { options, database, flag, grants, charsets: Arc::default() })
    }

    pub async fn connect(&self) -> Result<Connection> {
        let connecting = timeout(CONNECT_TIMEOUT, Conn::new(self.options.clone())).await;
        let inner = connecting
            .map_err(|_| self.unreachable("no answer"))?
            .map_err(|error| self.failure(error))?;
        let mut connection = Connection { inner, address: self.clone() };
        let version = connection.inner.server_version();
        ensure!(
            version >= (8, 0, 22)
                && !connection.value("SELECT version()").await?.contains("MariaDB"),
            "the source must be MySQL 8.0.22 or later"
        );
        connection.run(SETUP).await?;
        Ok(connection)
    }

    fn unreachable(&self, cause: impl std::fmt::Display) -> anyhow::Error {
        interrupted(format!(
            "cannot reach MySQL at {}:{}: {cause}",
            self.options.ip_or_hostname(),
            self.options.tcp_port()
        ))
    }

    pub fn failure(&self, error: Error) -> anyhow::Error {
        match error {
            Error::Server(error) if PASSING_CODES.contains(&error.code) => {
                interrupted(format!("MySQL says: {}", error.message))
            }
            Error::Server(error) => {
                let mut refusal = Refusal { error, advice: String::new() };
                if refusal.is_denial() {
                    let (user, database) =
                        (self.options.user().unwrap_or_default(), quoted(&self.database));
                    refusal.advice = format!(
                        ". Check that name. The user needs: GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {0}; GRANT {1} ON {database}.* TO {0}",
                        quoted(user),
                        self.grants
                    );
                }
                refusal.into()
            }
            Error::Io(error) if error.to_string().contains("certificate") => {
                anyhow!(
                    "{error}; name its authority with &ssl_ca=FILE, or to encrypt without checking it, add &verify_ca=false&verify_identity=false to {}",
                    self.flag
                )
            }
            Error::Io(IoError::Io(error)) => self.unreachable(error),
            Error::Driver(error @ DriverError::ConnectionClosed) => self.unreachable(error),
            // It has the packet, with its rows.
            Error::Driver(DriverError::UnexpectedPacket { .. }) => {
                self.unreachable("it sent an unexpected packet")
            }
            other => anyhow!("cannot use MySQL: {other}"),
        }
    }

    /// With the transactions that are not in `after`. If it `ends`, that is where the binlog does.
    pub async fn binlog(&self, after: &GtidSet, ends: bool) -> Result<BinlogStream> {
        self.stream(reader().with_gtid().with_gtid_set(after.to_sids()?), ends).await
    }

    /// From an event's offset in a file.
    pub async fn binlog_at(&self, file: &str, offset: u64, ends: bool) -> Result<BinlogStream> {
        self.stream(reader().with_filename(file.as_bytes()).with_pos(offset), ends).await
    }

    async fn stream(&self, request: BinlogStreamRequest<'_>, ends: bool) -> Result<BinlogStream> {
        let request = if ends { request.with_non_blocking() } else { request };
        self.connect()
            .await?
            .inner
            .get_binlog_stream(request)
            .await
            .map_err(|error| self.failure(error))
    }

    pub async fn event_in_time(&self, binlog: &mut BinlogStream) -> Result<Option<Event>> {
        timeout(SILENCE_LIMIT, self.next_event(binlog))
            .await
            .map_err(|_| interrupted("MySQL is silent"))?
    }

    /// Safe to cancel.
    pub async fn next_event(&self, binlog: &mut BinlogStream) -> Result<Option<Event>> {
        binlog.next().await.transpose().map_err(|error| self.failure(error))
    }
}

impl Connection {
    pub async fn run(&mut self, sql: &str) -> Result<()> {
        self.inner.query_drop(sql).await.map_err(|error| self.address.failure(error))
    }

    pub async fn rows<T: FromRow + Send + 'static>(&mut self, sql: &str) -> Result<Vec<T>> {
        self.inner.query(sql).await.map_err(|error| self.address.failure(error))
    }

    /// Hands on the text of each row as it arrives, from any number of statements.
    pub async fn each_row(
        &mut self,
        sql: &str,
        mut visit: impl AsyncFnMut(&[Cell<'_>]) -> Result<()>,
    ) -> Result<()> {
        let failure = |error| self.address.failure(error);
        let mut results = self.inner.query_iter(sql).await.map_err(failure)?;
        while !results.is_empty() {
            while let Some(row) = results.next().await.map_err(failure)? {
                let cell = |place| match &row[place] {
                    mysql_async::Value::Bytes(bytes) => Some(&bytes[..]),
                    _ => None,
                };
                visit(&Vec::from_iter((0..row.len()).map(cell))).await?;
            }
        }
        // The error of a later statement waits there.
        results.drop_result().await.map_err(failure)
    }

    pub async fn ignores_case(&mut self) -> Result<bool> {
        Ok(self.value("SELECT @@lower_case_table_names").await? != "0")
    }

    pub async fn value(&mut self, sql: &str) -> Result<String> {
        self.rows(sql).await?.pop().context("MySQL gave no answer")
    }

    /// `gtid_executed` or `gtid_purged`.
    pub async fn gtids(&mut self, variable: &str) -> Result<GtidSet> {
        self.value(&format!("SELECT @@GLOBAL.{variable}")).await?.parse()
    }

    /// Whether MySQL has these transactions. One is in the binlog a moment before it counts as executed.
    pub async fn awaits(&mut self, gtids: &str) -> Result<bool> {
        Ok(self.value(&format!("SELECT WAIT_FOR_EXECUTED_GTID_SET('{gtids}', 3)")).await? == "0")
    }

    /// A line for each that keeps the binlog from telling every change, with its fix.
    pub async fn unfit_settings(&mut self, more: &[Setting]) -> Result<Vec<String>> {
        let required = [&REQUIRED, more].concat();
        let names =
            Vec::from_iter(required.iter().map(|(name, ..)| format!("'{name}'"))).join(", ");
        let rows =
            self.rows(&format!("SHOW GLOBAL VARIABLES WHERE variable_name IN ({names})")).await?;
        let values: HashMap<String, String> = rows.into_iter().collect();
        let fault = |(name, wanted, fix): &Setting| {
            let value = values.get(*name).filter(|value| value != wanted)?;
            Some(format!("{name} is {value}: {fix}"))
        };
        Ok(required.iter().filter_map(fault).collect())
    }
}
