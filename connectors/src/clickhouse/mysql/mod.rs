//! MySQL as a source. A change is named by its GTID, and its number among the transaction's rows.

mod catalog;
mod connection;
mod dump;
mod gtid;
mod layout;
mod names;
mod statement;
mod stream;
mod values;

use super::dump::Staging;
use super::source::{self, Source, Stretch, Table};
use super::state::{GTID_KEY, State};
use crate::retry::interrupted;
use anyhow::{Result, ensure};
use connection::Address;
use gtid::GtidSet;
use jiff::{SignedDuration, Timestamp};
use names::Names;
use stream::Binlog;

const NAMES_KEY: &str = "pgwake-columns";

pub struct MySql(Address);

#[derive(Clone)]
pub struct Position {
    executed: GtidSet,
    names: Names,
}

impl source::Position for Position {
    fn entries(&self) -> Result<Vec<(String, String)>> {
        Ok(vec![
            (GTID_KEY.into(), self.executed.to_string()),
            (NAMES_KEY.into(), serde_json::to_string(&self.names)?),
        ])
    }
}

impl From<GtidSet> for Position {
    fn from(executed: GtidSet) -> Position {
        Position { executed, names: Names::new() }
    }
}

impl MySql {
    pub fn new(url: &str) -> Result<MySql> {
        Address::new(url).map(MySql)
    }

    async fn start_at(&self, text: &str, back: u64) -> Result<Position> {
        let purged = self.0.connect().await?.gtids("gtid_purged").await?;
        Ok(text.parse::<GtidSet>()?.as_a_start(back, &purged).into())
    }
}

impl Source for MySql {
    type Position = Position;
    type Stream = Binlog;
    const POSITION_KEY: &'static str = GTID_KEY;
    const HAS_A_START_PER_TABLE: bool = false;

    async fn tables(&mut self) -> Result<Vec<Table>> {
        catalog::tables(&mut self.0.connect().await?).await
    }

    async fn now(&mut self) -> Result<(Position, Timestamp)> {
        let mut connection = self.0.connect().await?;
        connection.check_settings().await?;
        let clock =
            connection.value("SELECT date_format(utc_timestamp(6), '%Y-%m-%dT%T.%fZ')").await?;
        // A replica has yet to get transactions whose commit times have passed.
        let mut behind = 0;
        if connection.inner.server_version() >= (8, 0, 22) {
            for channel in connection.rows::<mysql_async::Row>("SHOW REPLICA STATUS").await? {
                let seconds = channel.get::<Option<i64>, _>("Seconds_Behind_Source").flatten();
                behind =
                    behind
                        .max(seconds.ok_or_else(|| {
                            interrupted("MySQL is a replica that is not running")
                        })?);
            }
        }
        let time = clock.parse::<Timestamp>()? - SignedDuration::from_secs(behind);
        Ok((connection.gtids("gtid_executed").await?.into(), time))
    }

    async fn stored(&mut self, state: &State) -> Result<Option<Position>> {
        Ok(match (state.get(GTID_KEY), state.json(NAMES_KEY)?) {
            // It names a transaction that may not have been copied whole.
            (Some(text), _) if state.is_dolosses() => Some(self.start_at(text, 1).await?),
            (None, None) => None,
            (text, names) => Some(Position {
                executed: text.unwrap_or_default().parse()?,
                names: names.unwrap_or_default(),
            }),
        })
    }

    async fn position(&mut self, text: &str) -> Result<Position> {
        ensure!(!text.is_empty(), "it is empty");
        self.start_at(text, 0).await
    }

    async fn open(&mut self, stretch: Stretch<'_, Position>) -> Result<Binlog> {
        Binlog::open(self.0.clone(), stretch).await
    }

    async fn dump(&mut self, table: &str, staging: &mut Staging<'_>) -> Result<Position> {
        Ok(dump::dump(&self.0, table, staging).await?.into())
    }
}
