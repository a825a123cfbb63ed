//! Makes this process the only one that writes, so that what it finds stored stays all that is.
//!
//! ClickHouse goes on with an insert whose sender has died, but runs one query of an id at a time. So
//! all writes have one id. Each also follows a recent look at who the owner is, and a new owner waits out
//! the writes that the last one may have begun on such a look.

use super::encode::push_string;
use super::server::{Refused, SAME_QUERY_ID, Server, TIMEOUT, text};
use crate::retry::interrupted;
use anyhow::{Result, ensure};
use hyper::body::Bytes;
use parking_lot::Mutex;
use std::time::{Duration, Instant};
use uuid::Uuid;

pub const STATE_TABLE: &str = "binlog_sync_state";
const TRUST: Duration = Duration::from_millis(500);
const HANDOVER: Duration = Duration::from_secs(2);
const BUSY_PAUSE: Duration = Duration::from_millis(50);

pub struct Lease {
    pub server: Server,
    process: Uuid,
    status: Mutex<Status>,
}

#[derive(Default)]
struct Status {
    owner: String,
    confirmed_at: Option<Instant>,
    /// A write of ours, or of the last owner's, may still take effect.
    is_in_doubt: bool,
    has_owned: bool,
}

impl Lease {
    pub fn new(server: Server) -> Lease {
        Lease { server, process: Uuid::new_v4(), status: Mutex::default() }
    }

    fn current_owner(&self) -> String {
        format!(
            "(SELECT any(value) FROM {} WHERE key = 'pgwake-owner')",
            self.server.table(STATE_TABLE)
        )
    }

    /// From whoever has it the first time, and later only if no other process has.
    pub async fn take(&self) -> Result<()> {
        let (owner, current) =
            (format!("{} {}", self.process, Uuid::new_v4()), self.current_owner());
        let Status { has_owned, is_in_doubt, .. } = *self.status.lock();
        let may_take = match has_owned {
            true => format!("{current} = '' OR startsWith({current}, '{}')", self.process),
            false => "1".into(),
        };
        *self.status.lock() =
            Status { owner: owner.clone(), confirmed_at: None, is_in_doubt: true, has_owned };
        let state = self.server.table(STATE_TABLE);
        let sql = format!(
            "INSERT INTO {state} SELECT pair.1, pair.2 FROM (SELECT arrayJoin([('pgwake-owner', '{owner}'), ('pgwake-last-owner', {current})]) AS pair) WHERE {may_take}"
        );
        while !self.attempt(&sql, Bytes::new(), TIMEOUT).await? {}
        self.status.lock().has_owned = true;
        let sql =
            format!("SELECT value FROM {state} WHERE key = 'pgwake-last-owner' AND value != ''");
        let is_done =
            |(last,): &(String,)| last.starts_with(&self.process.to_string()) && !is_in_doubt;
        if !self.server.rows(&sql).await?.iter().all(is_done) {
            tokio::time::sleep(HANDOVER).await;
        }
        self.write("SELECT 1", Bytes::new(), TIMEOUT).await
    }

    /// Spares the next owner its wait, if it can.
    pub async fn give_back(&self) {
        let is_clean = {
            let status = self.status.lock();
            !status.is_in_doubt && !status.owner.is_empty()
        };
        if is_clean {
            let sql = format!(
                "INSERT INTO {} SELECT 'pgwake-owner', '' WHERE {} = '{}'",
                self.server.table(STATE_TABLE),
                self.current_owner(),
                self.status.lock().owner
            );
            let _ = self.attempt(&sql, Bytes::new(), Some(HANDOVER)).await;
        }
    }

    pub async fn confirm(&self) -> Result<()> {
        if self.status.lock().confirmed_at.is_none_or(|time| time.elapsed() > TRUST) {
            let (asked_at, sql) = (Instant::now(), format!("SELECT {}", self.current_owner()));
            let owners: Vec<(String,)> = self.server.rows(&sql).await?;
            let mut status = self.status.lock();
            ensure!(
                owners == [(status.owner.clone(),)],
                "another pgwake-connect has taken over this database"
            );
            if asked_at.elapsed() > HANDOVER - TRUST {
                return Err(interrupted("ClickHouse took too long to say who may write"));
            }
            status.confirmed_at = Some(asked_at);
        }
        Ok(())
    }

    pub async fn write(&self, sql: &str, data: Bytes, timeout: Option<Duration>) -> Result<()> {
        loop {
            self.confirm().await?;
            self.status.lock().is_in_doubt = true;
            let outcome = self.attempt(sql, data.clone(), timeout).await;
            let is_answered =
                outcome.as_ref().map_or_else(|error| error.is::<Refused>(), |has_run| *has_run);
            self.status.lock().is_in_doubt = !is_answered;
            if outcome? {
                return Ok(());
            }
        }
    }

    /// In the state table, all or none.
    pub async fn save(&self, entries: &[(String, String)]) -> Result<()> {
        let mut data = Vec::new();
        for text in entries.iter().flat_map(|(key, value)| [key, value]) {
            push_string(text.as_bytes(), &mut data);
        }
        let sql =
            format!("INSERT INTO {} (key, value) FORMAT RowBinary", self.server.table(STATE_TABLE));
        self.write(&sql, data.into(), TIMEOUT).await
    }

    /// Returns false, after a pause, if another write is running.
    async fn attempt(&self, sql: &str, data: Bytes, timeout: Option<Duration>) -> Result<bool> {
        let id = format!("pgwake-connect {}", text(&self.server.database));
        let settings =
            [("query_id", id.as_str()), ("replace_running_query", "0"), ("async_insert", "0")];
        match self.server.send(sql, data, &settings, timeout).await {
            Err(error)
                if error
                    .downcast_ref()
                    .is_some_and(|refused: &Refused| refused.code == SAME_QUERY_ID) =>
            {
                tokio::time::sleep(BUSY_PAUSE).await;
                Ok(false)
            }
            outcome => outcome.map(|_| true),
        }
    }
}
