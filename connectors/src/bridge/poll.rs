//! Lists the remote's changes, and moves the cursor once all of them are in.

use super::Bridge;
use super::config::SinceFormat;
use super::ledger::Ledger;
use super::receive::Orphan;
use super::record::{Record, UPDATED_AT};
use crate::rest::cursor::{Cursor, Run};
use crate::rest::database::{CLOCK, is_outage};
use crate::rest::pages::Pages;
use anyhow::{Error, Result};
use pgwake::postgres::Text;
use std::time::Instant;

/// Further ones wait for the next poll.
const MAX_ORPHANS: usize = 10_000;

/// Returns why some records could not be taken in, if any.
pub async fn poll(bridge: &Bridge, ledger: Ledger<'_>) -> Result<Option<Error>> {
    let (resource, clock) = (ledger.resource, Instant::now());
    let sql = format!(
        "select {CLOCK}, since, began from (select) one left join pgwake_bridge.cursors on resource = {}",
        ledger.name()
    );
    let row = ledger.session.row(&sql, &[]).await?;
    let cursor = Cursor {
        since: row.try_get::<_, Option<i64>>(1)?.unwrap_or(Cursor::FIRST.since),
        began: row.try_get(2)?,
    };
    let mut parameters = Record::default();
    match resource.since_format {
        _ if cursor.since == Cursor::FIRST.since => parameters.set("order", UPDATED_AT)?,
        SinceFormat::Unix => parameters.set("updated_since", cursor.since.div_euclid(1000))?,
        SinceFormat::Rfc3339 => parameters.set("updated_since", cursor.time().to_string())?,
    }
    let mut pages =
        Pages::new(&bridge.api, &resource.layout, resource.listing(&bridge.api, &parameters)?);
    let (mut newest, mut took, mut orphans, mut failures) =
        (None, clock.elapsed(), Vec::new(), Failures::default());
    while let Some(records) =
        pages.next(|json| Ok(resource.unwrapped(Record::parse(json.as_bytes())?))).await?
    {
        took = clock.elapsed();
        for record in records {
            newest = newest.max(record.updated_at());
            match ledger.receive(&record, true).await {
                Err(error) if error.is::<Orphan>() && orphans.len() < MAX_ORPHANS => {
                    orphans.push(record)
                }
                outcome => failures.note(ledger, &record, outcome)?,
            }
        }
    }
    // Backwards, since their parents came after them.
    for record in orphans.iter().rev() {
        failures.note(ledger, record, ledger.receive(record, true).await)?;
    }
    if let Some(first) = failures.first {
        return Ok(Some(
            first.context(format!("the cursor waits for {} of its records", failures.count)),
        ));
    }
    let Cursor { since, began } = cursor.after(
        Run { began: row.try_get(0)?, took, newest, date: pages.first_date },
        bridge.overlap,
    );
    let sql = format!(
        "insert into pgwake_bridge.cursors values ({}, $1, $2) on conflict (resource) do update set since = $1, began = $2",
        ledger.name()
    );
    ledger
        .session
        .optional_row(&sql, &[Text::of(since), Text(began.map(|it| it.to_string()))])
        .await
        .map(|_| None)
}

#[derive(Default)]
struct Failures {
    count: usize,
    first: Option<Error>,
}

impl Failures {
    fn note(&mut self, ledger: Ledger<'_>, record: &Record, outcome: Result<String>) -> Result<()> {
        match outcome {
            Err(error) if is_outage(&error) => return Err(error),
            Err(error) => {
                let id = record.id(&ledger.resource.id_field).unwrap_or_default();
                self.first.get_or_insert(error.context(format!("record {id}")));
                self.count += 1;
            }
            Ok(_) => {}
        }
        Ok(())
    }
}
