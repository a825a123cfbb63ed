//! Reads the stream. Transactions and loads wait in spools until they are whole, so the file is never
//! locked while the network is awaited.

use super::file;
use super::stream::{Load, Stream};
use super::syncer::Syncer;
use crate::link::subscription;
use crate::spool::Spool;
use anyhow::{Context, Result};
use futures::FutureExt;
use pgwake_protocol::{
    Cached, Handle, LastTxn, Lsn, Request, Response, Resume, Subscribe, Subset, SubsetId, TableName,
};
use rusqlite::Connection;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::to_raw_value;
use std::collections::BTreeMap;

/// Transactions that arrive together are saved together, up to about this much.
const BATCH_BYTES: usize = 4 << 20;

/// Enough of any message to say where it waits.
#[derive(Deserialize)]
struct Outline {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    payload: Contents,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Contents {
    subset: Option<TableName>,
    rows: Vec<IgnoredAny>,
    more: bool,
}

/// Where each table stands. Those that this sync leaves out keep a position of their own.
fn resume(db: &Connection, subsets: &mut [Subset]) -> Result<Option<Resume>> {
    let sql = "SELECT lsn, last_lsn, last_time FROM pgwake_state";
    let (lsn, last_lsn, last_time): (Option<i64>, Option<i64>, Option<String>) =
        db.query_row(sql, [], |row| row.try_into())?;
    let position = |lsn: i64| Lsn(lsn.cast_unsigned());
    let mut statement =
        db.prepare("SELECT name, handle, parked_at FROM pgwake_tables WHERE handle IS NOT NULL")?;
    let stored: Vec<(String, String, Option<i64>)> =
        statement.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
    let mut handles = BTreeMap::new();
    for (name, handle, parked_at) in stored {
        match (subsets.iter_mut().find(|subset| subset.table.0 == name), parked_at) {
            (Some(subset), Some(lsn)) => {
                subset.from = Some(Cached { lsn: position(lsn), handle: Handle(handle) })
            }
            (Some(_), None) => drop(handles.insert(SubsetId(name), Handle(handle))),
            (None, None) => drop(
                db.execute("UPDATE pgwake_tables SET parked_at = ? WHERE name = ?", (lsn, name))?,
            ),
            (None, Some(_)) => {}
        }
    }
    let last = last_lsn.zip(last_time).map(|(lsn, time)| LastTxn { lsn: position(lsn), time });
    Ok(lsn.map(|lsn| Resume {
        lsn: position(lsn),
        handles: Some(handles),
        last,
        ..Resume::default()
    }))
}

impl Syncer<'_> {
    /// Returns once the file has all that was committed before this call.
    pub async fn catch_up(&mut self) -> Result<()> {
        let (mut subsets, mut from) = (
            Vec::from_iter(self.selection.subsets.values().map(|(subset, _)| subset.clone())),
            None,
        );
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                from = resume(&self.file.db, &mut subsets)?;
                let (link, loads) =
                    (pgwake_client::Connection::open(&self.login).await?, BTreeMap::new());
                self.stream.insert(Stream {
                    link,
                    loads,
                    transactions: None,
                    is_inside_a_transaction: false,
                    progress: None,
                })
            }
        };
        let request =
            Subscribe { from, reference: Some(to_raw_value(&0)?), ..subscription(subsets.iter())? };
        stream.link.send(&Request::Subscribe(request)).await?;
        loop {
            let frame = self.stream()?.frame().await?;
            if self.receive(&frame)? {
                return Ok(self.file.db.execute("DELETE FROM pgwake_accepted", []).map(drop)?);
            }
        }
    }

    pub fn stream(&mut self) -> Result<&mut Stream> {
        self.stream.as_mut().context("there is no subscription")
    }

    /// Takes this frame and those that have arrived behind it, and saves the transactions among them.
    pub fn receive_all(&mut self, frame: &str) -> Result<()> {
        self.receive(frame)?;
        while self.stream()?.transactions.is_some()
            && let Some(frame) = self.stream()?.frame().now_or_never()
        {
            self.receive(&frame?)?;
        }
        if self.stream()?.is_inside_a_transaction { Ok(()) } else { self.save(None, None) }
    }

    /// Returns whether it answers a `SUBSCRIBE`.
    fn receive(&mut self, frame: &str) -> Result<bool> {
        let Outline { kind, payload } =
            serde_json::from_str(frame).context("the server sent a malformed message")?;
        let (folder, Some(stream)) = (&self.file.folder, &mut self.stream) else {
            return Ok(false);
        };
        match (kind.as_str(), payload.subset) {
            ("TXN", _) => {
                let spool = stream.transactions.get_or_insert_with(|| Spool::new(folder));
                spool.push(frame)?;
                stream.is_inside_a_transaction = payload.more;
                if !payload.more && spool.bytes > BATCH_BYTES {
                    self.save(None, None)?;
                }
            }
            ("SNAPSHOT", Some(name)) => {
                let load =
                    stream.loads.entry(name.clone()).or_insert_with(|| Load::new(None, folder));
                load.frames.push(frame)?;
                load.rows += payload.rows.len();
                stream
                    .progress
                    .get_or_insert_default()
                    .show(format_args!("loading {name}: {} rows received", load.rows));
            }
            _ => match stream.link.parse(frame)? {
                Some(Response::Reset(reset)) => drop(
                    stream
                        .loads
                        .insert(TableName(reset.subset.0.clone()), Load::new(Some(reset), folder)),
                ),
                Some(Response::Progress { lsn }) => self.save(Some(lsn), None)?,
                Some(Response::Ready(ready)) => {
                    let mut progress = stream.progress.take().unwrap_or_default();
                    self.save(Some(ready.lsn), Some((&ready, &mut progress)))?;
                    return Ok(ready.reference.is_some());
                }
                Some(Response::Error(report)) => {
                    let name = TableName(report.subset.map(|subset| subset.0).unwrap_or_default());
                    stream.loads.remove(&name);
                    self.save(None, None)?;
                    file::forget_handle(&self.file.db, &name)?;
                    eprintln!("warning: table \"{name}\" is not synced: {}", report.message);
                    self.selection.refuse(name, report.code.because(report.message));
                    self.drop_forbidden_rows()?;
                }
                _ => {}
            },
        }
        Ok(false)
    }
}
