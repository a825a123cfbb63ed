//! MySQL as a source. A change is named by its GTID, and its number among the transaction's rows.

mod cascades;
mod dump;
mod names;
mod parent;
mod stream;

use super::dump::Staging;
use super::model::{Column, Gap, Table};
use super::source::{self, Source, Stretch};
use super::state::{GTID_KEY, State};
use crate::mysql::cascade::Cascades;
use crate::mysql::catalog;
use crate::mysql::connection::{Address, Setting};
use crate::mysql::gtid::{GtidSet, server_of};
use crate::mysql::statement::Named;
use crate::retry::interrupted;
use anyhow::{Result, ensure};
use cascades::ForeignKeys;
use jiff::{SignedDuration, Timestamp};
use mysql_async::binlog::events::EventData;
use names::Names;
use stream::Binlog;

const LAST_KEY: &str = "pgwake-last";
const NAMES_KEY: &str = "pgwake-columns";
const GTID_MODE: Setting =
    ("gtid_mode", "ON", "start mysqld with --gtid-mode=ON --enforce-gtid-consistency=ON");
const GRANTS: &str = "SELECT, LOCK TABLES";

pub struct MySql {
    address: Address,
    foreign_keys: ForeignKeys,
}

#[derive(Clone)]
pub struct Position {
    executed: GtidSet,
    names: Names,
    last: Option<Last>,
}

/// The server, the number and the commit time of the last transaction that was read.
type Last = (String, u64, u64);

impl source::Position for Position {
    fn entries(&self) -> Result<Vec<(String, String)>> {
        Ok(vec![
            (GTID_KEY.into(), self.executed.to_string()),
            (NAMES_KEY.into(), serde_json::to_string(&self.names)?),
            (LAST_KEY.into(), serde_json::to_string(&self.last)?),
        ])
    }

    fn learn_from(&mut self, reached: Position) {
        let last =
            reached.last.filter(|(server, number, _)| self.executed.has(server, *number, *number));
        self.last = last.or(self.last.take());
    }
}

impl From<GtidSet> for Position {
    fn from(executed: GtidSet) -> Position {
        Position { executed, names: Names::new(), last: None }
    }
}

impl MySql {
    pub fn new(url: &str) -> Result<MySql> {
        Ok(MySql {
            address: Address::new(url, "--from", GRANTS)?,
            foreign_keys: ForeignKeys::default(),
        })
    }

    /// A server that was restored gives the same GTIDs to other transactions.
    async fn require_unchanged(
        &self,
        executed: &GtidSet,
        (server, number, time): &Last,
    ) -> Result<()> {
        let (mut connection, before) =
            (self.address.connect().await?, executed.without(server, *number));
        if !before.includes(&connection.gtids("gtid_purged").await?)
            || !connection.gtids("gtid_executed").await?.includes(executed)
        {
            return Ok(());
        }
        let mut binlog = self.address.binlog(&before, true).await?;
        while let Some(event) = self.address.event_in_time(&mut binlog).await? {
            if let Some(EventData::GtidEvent(gtid)) = event.read_data()?
                && (&server_of(&gtid), gtid.gno()) == (server, *number)
            {
                let cause = format!(
                    "{server}:{number} is another transaction than it was, as after a restore"
                );
                ensure!(gtid.original_commit_timestamp() == *time, Gap(cause));
                break;
            }
        }
        Ok(())
    }

    async fn start_at(&self, text: &str, back: u64) -> Result<Position> {
        let purged = self.address.connect().await?.gtids("gtid_purged").await?;
        Ok(text.parse::<GtidSet>()?.as_a_start(back, &purged).into())
    }
}

impl Source for MySql {
    type Position = Position;
    type Stream = Binlog;
    const HAS_A_START_PER_TABLE: bool = false;

    fn name(&self) -> String {
        format!("MySQL's database \"{}\"", self.address.database)
    }

    async fn tables(&mut self) -> Result<Vec<Table>> {
        let mut connection = self.address.connect().await?;
        let mut keys = catalog::keys(&mut connection).await?;
        let column = |column: catalog::Column| Column {
            name: column.named.name,
            kind: column.kind,
            nullable: column.nullable,
        };
        let tables =
            catalog::columns(&mut connection, None).await?.into_iter().map(|(name, columns)| {
                Table {
                    key: keys.remove(&name).unwrap_or_default(),
                    columns: columns.into_iter().map(column).collect(),
                    name,
                }
            });
        Ok(tables.collect())
    }

    async fn cascades(&mut self) -> Result<Cascades> {
        self.foreign_keys = ForeignKeys::read(&self.address).await?;
        Ok(self.foreign_keys.cascades.clone())
    }

    async fn now(&mut self) -> Result<Position> {
        let mut connection = self.address.connect().await?;
        let faults = connection.unfit_settings(&[GTID_MODE]).await?;
        ensure!(
            faults.is_empty(),
            "MySQL's settings do not let it tell every change:\n  {}",
            faults.join("\n  ")
        );
        Ok(connection.gtids("gtid_executed").await?.into())
    }

    async fn clock(&mut self) -> Result<Timestamp> {
        let (mut connection, mut behind) = (self.address.connect().await?, 0);
        let clock =
            connection.value("SELECT date_format(utc_timestamp(6), '%Y-%m-%dT%T.%fZ')").await?;
        // A replica has yet to get transactions whose commit times have passed.
        for channel in connection.rows::<mysql_async::Row>("SHOW REPLICA STATUS").await? {
            let seconds = channel.get::<Option<i64>, _>("Seconds_Behind_Source").flatten();
            let stopped = || {
                interrupted(
                    "MySQL is a replica that is not running; START REPLICA, or RESET REPLICA ALL if it is one no longer",
                )
            };
            behind = behind.max(1 + seconds.ok_or_else(stopped)?);
        }
        Ok(clock.parse::<Timestamp>()? - SignedDuration::from_secs(behind))
    }

    async fn stored(&mut self, state: &State) -> Result<Option<Position>> {
        let mut position = match (state.get(GTID_KEY), state.json(NAMES_KEY)?) {
            // It names a transaction that may not have been copied whole.
            (Some(text), _) if state.is_dolosses() => self.start_at(text, 1).await?,
            (None, None) => return Ok(None),
            (text, names) => Position {
                executed: text.unwrap_or_default().parse()?,
                names: names.unwrap_or_default(),
                last: state.json(LAST_KEY)?.flatten(),
            },
        };
        if state.is_of_format_1() {
            position.names.values_mut().flatten().for_each(Named::doubt_labels);
        }
        if let Some(last) = position.last.as_ref().filter(|_| !state.covered.is_empty()) {
            self.require_unchanged(&position.executed, last).await?;
        }
        Ok(Some(position))
    }

    async fn position(&mut self, text: &str) -> Result<Position> {
        ensure!(!text.is_empty(), "it is empty");
        self.start_at(text, 0).await
    }

    async fn open(&mut self, stretch: Stretch<'_, Position>) -> Result<Binlog> {
        Binlog::open(self.address.clone(), self.foreign_keys.clone(), stretch).await
    }

    async fn dump(&mut self, table: &str, staging: &mut Staging<'_>) -> Result<Position> {
        Ok(dump::dump(&self.address, table, staging).await?.into())
    }
}
