//! A replay of numbered changes.

use super::rows::{self, Reader};
use super::{Pgwake, Position, changes_of};
use crate::clickhouse::batch::Batch;
use crate::clickhouse::model::{Action, Change, Gap, Place, Shape};
use crate::clickhouse::source::{Stream, Stretch};
use crate::fields::{self, Message, Txn, is_of_type};
use anyhow::{Context, Result, bail};
use pgwake_client::Frame;
use pgwake_client::{Connection, Error};
use pgwake_protocol::{ChangeKind, Code, LastTxn, Lsn, Request, Response, Resume, Subscribe};
use std::collections::HashMap;

pub struct Replay {
    link: Connection,
    readers: HashMap<String, Reader>,
    position: Position,
    until: Option<Lsn>,
    place: Place,
    is_history: bool,
    has_begun: bool,
    has_passed_over_a_gap: bool,
}

impl Replay {
    pub async fn open(
        source: &Pgwake<'_>,
        Stretch { tables, from, until }: Stretch<'_, Position>,
    ) -> Result<Replay> {
        let history = from.or(until).context("a replay needs a start or an end")?.history;
        let position = from.cloned().unwrap_or(Position { history, lsn: Lsn(0), last: None });
        let (lsn, last, or_later) =
            (position.lsn, position.last.clone(), from.is_none().then_some(true));
        let resume = Resume { lsn, handles: None, history: Some(history), last, or_later };
        let mut link = source.ask(Subscribe { from: Some(resume), ..changes_of(tables)? }).await?;
        if until.is_some() {
            // Its READY comes as soon as the replay has caught up.
            link.send(&Request::Subscribe(changes_of(tables)?)).await?;
        }
        Ok(Replay {
            link,
            readers: HashMap::new(),
            position,
            until: until.map(|position| position.lsn),
            place: Place { server: history.to_string().into(), ..Place::default() },
            is_history: from.is_none(),
            has_begun: false,
            has_passed_over_a_gap: false,
        })
    }

    fn reach(&mut self, lsn: Lsn) {
        self.position.lsn = self.position.lsn.max(self.until.map_or(lsn, |until| until.min(lsn)));
    }

    fn read_transaction(&mut self, frame: &str, batch: &mut Batch) -> Result<()> {
        let Txn { lsn, time, changes, more, .. } =
            serde_json::from_str::<Message<_>>(frame)?.payload;
        if self.until.is_some_and(|until| lsn > until) {
            self.reach(lsn);
            return Ok(());
        }
        (self.place.transaction, self.place.time) = (lsn.0, time.parse()?);
        for fields::Change { kind, table, number, prior, post } in changes {
            let reader = self
                .readers
                .get_mut(&table.0)
                .context("the server sent a change before its table")?;
            let shape = post
                .as_ref()
                .or(prior.as_ref())
                .map_or_else(|| Shape::without_cells(&table.0), |row| reader.shape_of(row));
            let [prior, post] =
                [prior, post].map(|row| row.map(|row| reader.cells(&row)).unwrap_or_default());
            let action = match kind {
                ChangeKind::Insert => Action::Insert,
                ChangeKind::Update => Action::Update,
                ChangeKind::Delete => Action::Delete,
                ChangeKind::Truncate => Action::Truncate,
            };
            self.place.number = number.context("the server sent a change without its number")?;
            batch
                .push(&self.place, Change { action, shape: &shape, prior: &prior, post: &post })?;
        }
        batch.newest = Some(self.place.time);
        if !more {
            (self.position.lsn, self.position.last) =
                (lsn, Some(LastTxn { lsn, time: time.into() }));
        }
        Ok(())
    }

    fn meet_gap(&mut self, message: String) -> Result<()> {
        if !self.is_history {
            bail!(Gap(message));
        }
        eprintln!("warning: some older changes are left out: {message}");
        self.has_passed_over_a_gap = true;
        Ok(())
    }
}

impl Stream for Replay {
    type Position = Position;
    type Message = Frame;

    async fn next(&mut self) -> Result<Frame> {
        Ok(self.link.frame().await?)
    }

    async fn read(&mut self, frame: Frame, batch: &mut Batch) -> Result<()> {
        if is_of_type(&frame, "TXN") {
            return self.read_transaction(&frame, batch);
        }
        match self.link.parse(&frame) {
            Ok(Some(Response::Reset(reset))) => {
                drop(self.readers.insert(reset.subset.0.clone(), Reader::new(rows::table(&reset))))
            }
            Ok(Some(Response::Ready(ready))) => {
                self.has_begun = true;
                self.reach(ready.lsn);
            }
            Ok(Some(Response::Progress { lsn })) => self.reach(lsn),
            Ok(Some(Response::Error(report))) => self.meet_gap(report.message)?,
            Err(error @ Error::Refused { code: Code::LsnUnavailable, .. }) => {
                self.meet_gap(error.to_string())?
            }
            outcome => drop(outcome?),
        }
        Ok(())
    }

    fn position(&self) -> Position {
        self.position.clone()
    }

    fn has_ended(&self) -> bool {
        self.has_passed_over_a_gap
            || (self.has_begun && self.until.is_some_and(|until| self.position.lsn >= until))
    }

    fn has_passed_over_a_gap(&self) -> bool {
        self.has_passed_over_a_gap
    }
}
