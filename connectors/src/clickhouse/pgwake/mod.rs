//! pgwake as a source. A change is named by the history, the LSN and its number.

mod rows;
mod stream;

use super::dump::Staging;
use super::model::{Gap, Table};
use super::source::{self, Source, Stretch};
use super::state::{GTID_KEY, State};
use crate::fields::{Message, Snapshot, is_of_type};
use crate::link::{self, TokenOptions};
use crate::retry::interrupted;
use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use pgwake_client::Connection;
use pgwake_protocol::{Code, HistoryId, LastTxn, Lsn, Ready, Request, Response, Subscribe};
use rows::Reader;
use serde::{Deserialize, Serialize};
use serde_json::value::to_raw_value;
use std::collections::BTreeMap;
use stream::Replay;

const LSN_KEY: &str = "pgwake-lsn";
/// A transaction takes its commit time just before others can see it.
const COMMIT_MARGIN: SignedDuration = SignedDuration::from_secs(1);

pub struct Pgwake<'a> {
    url: &'a str,
    token: &'a TokenOptions,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Position {
    history: HistoryId,
    lsn: Lsn,
    last: Option<LastTxn>,
}

impl source::Position for Position {
    fn entries(&self) -> Result<Vec<(String, String)>> {
        Ok(vec![(LSN_KEY.into(), serde_json::to_string(self)?)])
    }
}

impl From<&Ready> for Position {
    fn from(ready: &Ready) -> Position {
        Position { history: ready.history, lsn: ready.lsn, last: None }
    }
}

fn changes_of(tables: &[String]) -> Result<Subscribe> {
    Ok(Subscribe { numbered: Some(true), ..link::changes_of(tables)? })
}

impl<'a> Pgwake<'a> {
    pub fn new(url: &'a str, token: &'a TokenOptions) -> Pgwake<'a> {
        Pgwake { url, token }
    }

    async fn ask(&self, request: Subscribe) -> Result<Connection> {
        let mut link = Connection::open(&self.token.login(self.url)?).await?;
        link.send(&Request::Subscribe(request)).await?;
        Ok(link)
    }

    async fn ready(&self) -> Result<Ready> {
        let mut link = self.ask(changes_of(&[])?).await?;
        loop {
            if let Response::Ready(ready) = link.next().await? {
                return Ok(ready);
            }
        }
    }
}

impl Source for Pgwake<'_> {
    type Position = Position;
    type Stream = Replay;
    const HAS_A_START_PER_TABLE: bool = true;

    fn name(&self) -> String {
        "pgwake".into()
    }

    async fn tables(&mut self) -> Result<Vec<Table>> {
        let mut link =
            self.ask(Subscribe { snapshot: Some(false), ..Subscribe::default() }).await?;
        let mut tables = BTreeMap::new();
        loop {
            match link.next().await? {
                Response::Reset(reset) => {
                    drop(tables.insert(reset.table.clone(), rows::table(&reset)))
                }
                Response::Error(report) if report.code != Code::Forbidden => {
                    eprintln!("warning: {}", report.message)
                }
                Response::Ready(_) => return Ok(tables.into_values().collect()),
                _ => {}
            }
        }
    }

    async fn now(&mut self) -> Result<Position> {
        Ok((&self.ready().await?).into())
    }

    async fn clock(&mut self) -> Result<Timestamp> {
        let time: Timestamp =
            self.ready().await?.time.context("the server does not tell its time")?.parse()?;
        Ok(time - COMMIT_MARGIN)
    }

    async fn stored(&mut self, state: &State) -> Result<Option<Position>> {
        ensure!(
            state.get(GTID_KEY).is_none(),
            "ClickHouse's database has a history from MySQL; give each source its own database in --to"
        );
        state.json(LSN_KEY)
    }

    async fn position(&mut self, text: &str) -> Result<Position> {
        Ok(Position { lsn: text.parse()?, ..self.now().await? })
    }

    async fn open(&mut self, stretch: Stretch<'_, Position>) -> Result<Replay> {
        if let Some((from, until)) = stretch.from.zip(stretch.until) {
            ensure!(
                from.history == until.history,
                Gap("the database has been restored or replaced".into())
            );
        }
        Replay::open(self, stretch).await
    }

    async fn dump(&mut self, table: &str, staging: &mut Staging<'_>) -> Result<Position> {
        let request = Subscribe {
            snapshot: None,
            reference: Some(to_raw_value(&0)?),
            ..changes_of(&[table.into()])?
        };
        let (mut link, mut loading) = (self.ask(request).await?, None::<(Reader, Vec<String>)>);
        loop {
            let frame = link.frame().await?;
            if let Some((reader, key)) = loading.as_ref().filter(|_| is_of_type(&frame, "SNAPSHOT"))
            {
                let Snapshot { gone, rows } = serde_json::from_str::<Message<_>>(&frame)?.payload;
                for (row, is_gone) in
                    gone.iter().map(|key| (key, true)).chain(rows.iter().map(|row| (row, false)))
                {
                    let key =
                        Vec::from_iter(key.iter().map(|name| row.get(name, 0).map(str::as_bytes)));
                    let cells = (!is_gone).then(|| reader.described_cells(row));
                    let cells = cells
                        .map(|cells| cells.ok_or_else(|| interrupted("it was altered")))
                        .transpose()?;
                    staging.put(Some(&key), cells.as_deref()).await?;
                }
                continue;
            }
            match link.parse(&frame)? {
                Some(Response::Reset(reset)) => {
                    let reader = Reader::new(rows::table(&reset));
                    staging.begin(reader.described.clone()).await?;
                    loading = Some((reader, reset.key));
                }
                Some(Response::Error(report)) => bail!(report.message),
                Some(Response::Ready(ready)) if ready.reference.is_some() => {
                    return Ok((&ready).into());
                }
                _ => {}
            }
        }
    }
}
