//! One resource's polls and sends, one after the other, so that no poll brings back what a send has replaced.

use super::Bridge;
use super::enrolment::bring_maps_into_force;
use super::ledger::{self, Ledger};
use super::outbox::{Entry, Job};
use super::poll::Poller;
use super::record::{EXTERNAL_ID, Record};
use super::resource::Resource;
use crate::rest::database::is_outage;
use crate::rest::http::{Failure, Request};
use crate::rest::pages::Pages;
use crate::retry::interrupted;
use anyhow::{Context, Error, Result, anyhow, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use std::convert::Infallible;
use std::time::Duration;
use tokio::time::{Instant, timeout};

const IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// For entries that another process, or a user, has made due.
const IDLE: Duration = Duration::from_secs(1);
/// A remote edit is recorded before a PUT replaces it, unless it is newer than this.
const FRESH: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(3600);

struct Worker<'a> {
    bridge: &'a Bridge,
    ledger: Ledger<'a>,
    poller: Poller<'a>,
    poll_at: Instant,
    failed_polls: u32,
    /// When this round's last poll ended, and why it failed.
    polled: Option<(Instant, Option<String>)>,
    /// As the remote has asked.
    quiet_until: Instant,
    warning: String,
    has_doubted: bool,
}

pub async fn work(bridge: &Bridge, resource: &Resource) -> Result<Infallible> {
    let (session, mut news) = (ledger::connect(&bridge.database).await?, bridge.news.subscribe());
    let ledger = Ledger { session: &session, resource };
    let lock = format!(
        "select pg_try_advisory_lock(hashtextextended('pgwake bridge ' || {}, 0))",
        ledger.name()
    );
    if !session.row(&lock, &[]).await?.try_get::<_, bool>(0)? {
        return Err(interrupted(format!("another bridge is serving {}", resource.name)));
    }
    bring_maps_into_force(ledger).await?;
    ledger.mark(None).await?;
    let now = Instant::now();
    let mut worker = Worker {
        bridge,
        ledger,
        poller: Poller::new(bridge, ledger),
        poll_at: now,
        failed_polls: 0,
        polled: None,
        quiet_until: now,
        warning: String::new(),
        has_doubted: false,
    };
    loop {
        tokio::time::sleep_until(worker.quiet_until).await;
        let (entries, next) = ledger.due().await?;
        worker.polled = None;
        if worker.poll_at <= Instant::now() {
            worker.poll(true).await?;
        }
        for entry in &entries {
            worker.attempt(entry).await?;
            if worker.poll_at <= Instant::now() || worker.quiet_until > Instant::now() {
                break;
            }
        }
        if entries.is_empty() {
            let pause = IDLE.min(next.unwrap_or(IDLE)).min(worker.poll_at - Instant::now());
            let _ = timeout(pause, news.changed()).await;
        }
    }
}

impl Worker<'_> {
    fn heed<'e>(&mut self, error: &'e Error) -> Option<&'e Failure> {
        let failure = error.downcast_ref::<Failure>();
        self.quiet_until = Instant::now()
            + failure.and_then(|failure| failure.retry_after).unwrap_or_default().min(MAX_PAUSE);
        failure
    }

    /// One that is not due comes before a PUT.
    async fn poll(&mut self, is_due: bool) -> Result<()> {
        let fault = match self.poller.poll(is_due).await {
            Err(error) if is_outage(&error) => return Err(error),
            outcome => outcome.err(),
        };
        fault.iter().for_each(|error| _ = self.heed(error));
        let fault = fault.map(|error| format!("{error:#}"));
        let (warning, interval) =
            (fault.clone().or_else(|| self.poller.obstacle()), self.bridge.poll_interval);
        if let Some(warning) = warning.as_ref().filter(|warning| **warning != self.warning) {
            eprintln!("warning: {}: {warning}", self.ledger.resource.name);
        }
        self.failed_polls = warning.as_ref().map_or(0, |_| self.failed_polls + u32::from(is_due));
        let pause = warning.as_ref().map_or(interval, |_| {
            self.bridge.api.pause_after(self.failed_polls, interval).min(interval)
        });
        self.poll_at =
            if is_due { Instant::now() + pause } else { self.poll_at.min(Instant::now() + pause) };
        (self.warning, self.polled) = (warning.unwrap_or_default(), Some((Instant::now(), fault)));
        Ok(())
    }

    async fn attempt(&mut self, Entry { local_id, tries }: &Entry) -> Result<()> {
        let error = match self.send(local_id).await {
            Err(error) if !is_outage(&error) => error,
            outcome => return outcome,
        };
        let (api, tries, failure) = (&self.bridge.api, tries + 1, self.heed(&error));
        // A request that had no answer gets as long again, so that the next does not overtake it.
        let least = failure.and_then(|failure| {
            failure.retry_after.max(failure.is_in_doubt.then_some(api.timeout))
        });
        let pause = (tries < self.bridge.tries).then(|| {
            api.pause_after(tries, MAX_PAUSE).max(least.unwrap_or_default().min(24 * MAX_PAUSE))
        });
        let name = &self.ledger.resource.name;
        match pause {
            None => eprintln!(
                "error: {name} {local_id} has run out of tries, and stays in pgwake_bridge.outbox: {error:#}"
            ),
            Some(_) if tries == 1 => {
                eprintln!("warning: {name} {local_id} is not sent yet: {error:#}")
            }
            Some(_) => {}
        }
        self.ledger.note_failure(local_id, &format!("{error:#}"), pause, least.is_some()).await
    }

    async fn send(&mut self, id: &str) -> Result<()> {
        let (ledger, api) = (self.ledger, &self.bridge.api);
        match ledger.examine(id, None).await? {
            None => return Ok(()),
            Some(Job { remote_id: None, .. }) => self.look_up(id).await?,
            Some(Job { remote_id: Some(remote_id), .. }) => {
                if self
                    .polled
                    .as_ref()
                    .is_none_or(|(time, fault)| fault.is_none() && time.elapsed() > FRESH)
                {
                    self.poll(false).await?;
                }
                if let Some((_, Some(fault))) = &self.polled {
                    return Err(anyhow!("the poll before it failed: {fault}"));
                }
                self.poller.take_again(&remote_id).await?;
            }
        }
        let Some(job) = ledger.examine(id, Some(api.timeout)).await? else { return Ok(()) };
        let Resource { create, update, wrap, id_field, .. } = ledger.resource;
        let (method, route) = match &job.remote_id {
            None => (Method::POST, create.clone()),
            Some(id) if id == "." || id == ".." => {
                return Err(anyhow!("its remote id cannot be part of a URL"));
            }
            Some(id) => (
                Method::PUT,
                update.replace(":id", &utf8_percent_encode(id, IN_A_PATH).to_string()),
            ),
        };
        let mut body = job.document.clone();
        if let Some(wrap) = wrap {
            body = Record::default();
            body.set(wrap, &job.document)?;
        }
        let reply = api
            .send(Request { method, url: api.url(&route)?, json: Some(body.to_json().into()) })
            .await?;
        let record = ledger.resource.record(&reply.body).unwrap_or_default();
        let remote_id = record.id(id_field);
        let is_its_own =
            remote_id.is_some() && (job.remote_id.is_none() || job.remote_id == remote_id);
        ensure!(
            is_its_own || job.remote_id.is_some(),
            "the answer to its POST has no \"{id_field}\", so it will be looked up"
        );
        if job.remote_id.is_none()
            && record.id(EXTERNAL_ID).as_deref() != Some(id)
            && !std::mem::replace(&mut self.has_doubted, true)
        {
            eprintln!(
                "warning: {}: the answer to a POST lacks our {EXTERNAL_ID}. Unless the remote stores it, a lost answer makes a duplicate",
                ledger.resource.name
            );
        }
        ledger.note_success(id, job, &record).await?;
        self.bridge.news.send_replace(());
        if is_its_own {
            ledger.try_to_receive(&record, false).await?;
        }
        Ok(())
    }

    /// An earlier POST may have arrived, though its answer has not.
    async fn look_up(&self, id: &str) -> Result<()> {
        let (Ledger { resource, .. }, api, mut parameters) =
            (self.ledger, &self.bridge.api, Record::default());
        parameters.set(EXTERNAL_ID, id)?;
        let mut pages = Pages::new(api, &resource.layout, resource.listing(api, &parameters)?);
        while let Some(records) = pages.next(|json| resource.record(json.as_bytes())).await? {
            // Not every remote filters.
            for record in
                records.iter().filter(|record| record.id(EXTERNAL_ID).as_deref() == Some(id))
            {
                self.ledger.receive(record, true).await.context("the remote has it already")?;
            }
        }
        Ok(())
    }
}
