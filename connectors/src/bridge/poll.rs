//! Lists the remote's changes, and moves the cursor once all of them are in.

use super::Bridge;
use super::config::SinceFormat;
use super::ledger::Ledger;
use super::receive::Orphan;
use super::record::{Record, UPDATED_AT};
use crate::rest::cursor::{Cursor, Run};
use crate::rest::database::{CLOCK, is_outage};
use crate::rest::pages::Pages;
use anyhow::{Context, Error, Result};
use pgwake_postgres::Text;
use std::collections::HashMap;
use std::time::Instant;

/// Further ones are only counted.
const MAX_KEPT: usize = 10_000;

pub struct Poller<'a> {
    bridge: &'a Bridge,
    ledger: Ledger<'a>,
    /// Where the cursor would be if no record had failed.
    ahead: Option<Cursor>,
    /// Those records, by their ids, each with its place among all that were taken.
    failed: HashMap<String, (usize, Record, Error)>,
    taken: usize,
}

impl<'a> Poller<'a> {
    pub fn new(bridge: &'a Bridge, ledger: Ledger<'a>) -> Poller<'a> {
        Poller { bridge, ledger, ahead: None, failed: HashMap::new(), taken: 0 }
    }

    /// Why the cursor waits, if it does.
    pub fn obstacle(&self) -> Option<String> {
        let (id, (.., error)) = self.failed.iter().min_by_key(|(_, (place, ..))| *place)?;
        Some(format!(
            "the cursor waits for {} of its records: record {id}: {error:#}",
            self.failed.len()
        ))
    }

    /// Before a PUT, which must replace nothing that is neither taken in nor recorded.
    pub async fn take_again(&mut self, id: &str) -> Result<()> {
        if let Some((_, record, _)) = self.failed.get(id) {
            self.ledger.receive(record, true).await.context("its record cannot be taken in yet")?;
            self.failed.remove(id);
        }
        Ok(())
    }

    /// Unless it `is_thorough`, it does not list again the records that have failed.
    pub async fn poll(&mut self, is_thorough: bool) -> Result<()> {
        let (Ledger { session, resource }, name, clock) =
            (self.ledger, self.ledger.name(), Instant::now());
        let row = session.row(&format!("select {CLOCK}, since, began from (select) one left join pgwake_bridge.cursors on resource = {name}"), &[]).await?;
        if is_thorough || self.ahead.is_none() || self.failed.len() >= MAX_KEPT {
            (self.ahead, self.failed, self.taken) = (None, HashMap::new(), 0);
        }
        let stored = Cursor {
            since: row.try_get::<_, Option<i64>>(1)?.unwrap_or(Cursor::FIRST.since),
            began: row.try_get(2)?,
        };
        let (cursor, mut parameters) = (self.ahead.unwrap_or(stored), Record::default());
        match resource.since_format {
            _ if cursor.since == Cursor::FIRST.since => parameters.set("order", UPDATED_AT)?,
            SinceFormat::Unix => parameters.set("updated_since", cursor.since.div_euclid(1000))?,
            SinceFormat::Rfc3339 => parameters.set("updated_since", cursor.time().to_string())?,
        }
        let mut run =
            Run { began: row.try_get(0)?, took: clock.elapsed(), newest: None, date: None };
        if self.list(&parameters, &mut run, clock).await? {
            self.list(&parameters, &mut run, clock).await?;
        }
        if self.ahead.is_none() {
            self.take_orphans().await?;
        }
        let next @ Cursor { since, began } = cursor.after(run, self.bridge.overlap);
        self.ahead = (!self.failed.is_empty()).then_some(next);
        if self.ahead.is_none() {
            let sql = format!(
                "insert into pgwake_bridge.cursors values ({name}, $1, $2) on conflict (resource) do update set since = $1, began = $2"
            );
            session
                .optional_row(&sql, &[Text::of(since), Text(began.map(|time| time.to_string()))])
                .await?;
        }
        Ok(())
    }

    /// Returns whether its pages may have skipped a record, as another moved among them.
    async fn list(&mut self, parameters: &Record, run: &mut Run, clock: Instant) -> Result<bool> {
        let (api, resource) = (&self.bridge.api, self.ledger.resource);
        let mut pages = Pages::new(api, &resource.layout, resource.listing(api, parameters)?);
        while let Some(records) = pages.next(|json| resource.record(json.as_bytes())).await? {
            (run.took, run.date) = (clock.elapsed(), run.date.or(pages.first_date));
            for record in records {
                run.newest = run.newest.max(record.updated_at());
                self.take(record).await?;
            }
        }
        Ok(pages.may_have_skipped())
    }

    async fn take(&mut self, record: Record) -> Result<()> {
        let id = record.id(&self.ledger.resource.id_field).unwrap_or_default();
        match self.ledger.receive(&record, true).await {
            Err(error) if is_outage(&error) => return Err(error),
            Err(error) if self.failed.len() < MAX_KEPT => {
                drop(self.failed.insert(id, (self.taken, record, error)))
            }
            Err(_) => {}
            // Once full, it stays so, since it stands for more.
            Ok(_) if self.failed.len() < MAX_KEPT => drop(self.failed.remove(&id)),
            Ok(_) => {}
        }
        self.taken += 1;
        Ok(())
    }

    /// Their parents may have come after them, or refer back to them.
    async fn take_orphans(&mut self) -> Result<()> {
        let incoming = &self.ledger.resource.incoming;
        let circular = Vec::from_iter(
            incoming
                .iter()
                .filter(|incoming| incoming.is_circular)
                .filter_map(|incoming| incoming.field.as_ref()),
        );
        for is_last in [false, true] {
            let mut orphans = Vec::from_iter(
                self.failed
                    .values()
                    .filter(|(.., error)| error.is::<Orphan>())
                    .map(|(place, record, _)| (*place, record.clone())),
            );
            orphans.sort_by_key(|(place, _)| std::cmp::Reverse(*place));
            for (_, record) in orphans.iter().filter(|_| is_last && !circular.is_empty()) {
                let mut bare = record.clone();
                bare.0.retain(|field, _| !circular.contains(&field));
                self.ledger.try_to_receive(&bare, true).await?;
            }
            for (_, record) in orphans {
                self.take(record).await?;
            }
        }
        Ok(())
    }
}
