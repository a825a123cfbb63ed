//! Takes the slot, checks that it joins the log, and starts again after any failure.

use super::assembler::Assembler;
use super::definitions::Definitions;
use super::history::{self, Diverged};
use super::overlap::Overlap;
use super::reader::Reader;
use super::recorder::Recorder;
use super::sink::{Fence, Store};
use super::slot::{self, Busy};
use super::wire::{Connection, SENDER_TIMEOUT};
use super::{LogSource, check_settings, pump, settings, standby, transaction};
use crate::access::Signer;
use crate::catalog::{Catalog, Watcher};
use crate::client::backoff;
use crate::log::shared::{Presence, Unanswered};
use crate::log::{Label, Scratch};
use crate::postgres::{Database, Session, Text, redacted, sqlstate};
use crate::protocol::{Lsn, Xid};
use anyhow::{Context, Result, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use tokio::sync::watch;
use tokio_postgres::error::SqlState;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const STEADY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// Postgres takes the slot from a publisher that has been frozen or cut off for this long.
const PUBLISHER_TIMEOUT: Duration = Duration::from_secs(5);
/// Instances that start together get in each other's way, and one of them comes through.
const RIVALRY: Duration = Duration::from_secs(2);

pub struct Follower {
    pub database: Arc<Database>,
    pub slot: String,
    pub store: Store,
    pub scratch: Scratch,
    pub max_row_bytes: usize,
    pub watcher: Watcher,
    /// `Some` while the stream is followed, by this instance or by one whose log it shares.
    pub following: watch::Sender<Option<Arc<LogSource>>>,
    pub holds_slot: Arc<AtomicBool>,
}

/// With a position from which the slot leaves that transaction out.
#[derive(Debug, thiserror::Error)]
#[error("Postgres cannot print a row, so its transaction is left out, and clients will reload")]
struct Unprintable(Lsn);

/// A row of over 1 GB as text gives one of these: past a limit, out of memory, or a bad allocation.
fn may_be_unprintable(error: &anyhow::Error) -> bool {
    let states =
        [SqlState::PROGRAM_LIMIT_EXCEEDED, SqlState::OUT_OF_MEMORY, SqlState::INTERNAL_ERROR];
    sqlstate(error).is_some_and(|state| states.contains(state))
}

struct Stream {
    connection: Connection,
    definitions: Definitions,
    overlap: Option<Overlap>,
    signer: Signer,
}

impl Follower {
    /// Fails only if the stream cannot be started once. After that it retries until `stop`.
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let Store::Shared(stream) = &self.store else {
            return self.keep_following(None, &stop).await;
        };
        let (presence, heard) = watch::channel(Presence::default());
        let reader = Reader {
            database: self.database.clone(),
            stream: stream.clone(),
            watcher: self.watcher.clone(),
            following: self.following.clone(),
            presence,
        };
        tokio::select! {
            ended = AbortOnDropHandle::new(tokio::spawn(reader.run())) => match ended?? {},
            ended = self.keep_following(Some(heard), &stop) => ended,
        }
    }

    async fn keep_following(
        &self,
        mut presence: Option<watch::Receiver<Presence>>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let (mut recorder, mut has_started, served) = (None, false, self.following.subscribe());
        let (mut failures, mut reported) = (0, String::new());
        // The transaction that Postgres last failed to send.
        let mut failed = None;
        loop {
            if let (Store::Shared(stream), Some(presence)) = (&self.store, &mut presence) {
                self.watcher.set_retrying_repairs(false);
                let began = Instant::now();
                stop.run_until_cancelled(standby::until_slot_is_free(
                    stream,
                    &self.watcher,
                    presence,
                ))
                .await;
                if began.elapsed() > STEADY {
                    failures = 0;
                }
                has_started |= served.has_changed()?;
                self.watcher.set_retrying_repairs(true);
            }
            let began = Instant::now();
            let mut was_streaming = false;
            let outcome = match stop.run_until_cancelled(self.connect(&mut recorder)).await {
                None => return Ok(()),
                Some(Err(error)) => Err(error),
                Some(Ok(stream)) => {
                    (has_started, was_streaming) = (true, true);
                    self.follow(stream, &mut recorder, &mut failed, stop).await
                }
            };
            // A stream that fails as soon as it starts is backed off from like any other failure.
            if self.let_go(&mut recorder).await && began.elapsed() > STEADY {
                (failures, reported) = (0, String::new());
            }
            let Err(error) = outcome else { return Ok(()) };
            if !has_started && self.needs_a_person(&error).await {
                return Err(error);
            }
            let message = redacted(&error);
            let has_lost_a_race = presence.is_some() && error.is::<Busy>();
            if message != reported && !has_lost_a_race {
                let what = match presence {
                    Some(_) => "publishing, so the slot is another instance's to take",
                    None => "following Postgres",
                };
                tracing::warn!("not {what}: {message}");
                reported = message;
            }
            if let Some(Err(error)) =
                stop.run_until_cancelled(self.mend(&error, was_streaming, &mut recorder)).await
            {
                tracing::warn!("cannot recover yet: {}", redacted(&error));
            }
            failures += 1;
            let pause = backoff(FIRST_RETRY, failures, LAST_RETRY);
            stop.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
    }

    /// Returns whether it had been following the slot.
    async fn let_go(&self, recorder: &mut Option<Recorder>) -> bool {
        let held_slot = self.holds_slot.swap(false, Ordering::Relaxed);
        match &self.store {
            Store::Embedded(..) => drop(self.following.send_replace(None)),
            Store::Shared(stream) => {
                // Another instance may write to the log before this one does again.
                *recorder = None;
                if held_slot {
                    stream.broadcast(None).await;
                }
            }
        }
        held_slot
    }

    async fn needs_a_person(&self, error: &anyhow::Error) -> bool {
        let is_interrupted = sqlstate(error).is_some_and(|state| state.code().starts_with("57"));
        let is_disk_full = error.downcast_ref().is_some_and(crate::log::is_disk_full);
        let passes = error.is::<Busy>() || error.is::<Diverged>() || error.is::<Unanswered>();
        if passes || is_interrupted || is_disk_full || self.watcher.fresh().await.is_err() {
            return false;
        }
        let patience = if let Store::Shared(_) = self.store { RIVALRY } else { Duration::ZERO };
        tokio::time::timeout(patience, self.following.subscribe().wait_for(Option::is_some))
            .await
            .is_err()
    }

    async fn connect(&self, recorder: &mut Option<Recorder>) -> Result<Stream> {
        let session = Session::open(&self.database).await?;
        check_settings(&session).await?;
        // Before the WAL's end is looked up, or another instance's log could be ahead of that.
        let mut fence = Fence::default();
        if recorder.is_none() {
            let needed = slot::confirmed(&session, &self.slot).await?.unwrap_or(Lsn(u64::MAX));
            let sink;
            (sink, fence) = self.store.open(needed).await?;
            if let Some(sink) = sink {
                *recorder = Some(Recorder::new(sink));
            }
        }
        let timeout =
            if let Store::Shared(_) = self.store { PUBLISHER_TIMEOUT } else { SENDER_TIMEOUT };
        let (mut connection, system) = slot::connect(&self.database, timeout).await?;
        let found = slot::find(&session, &mut connection, &self.slot).await?;
        // What it writes here is lost only with what clients saw after it.
        session.run("set synchronous_commit = local").await?;
        // For `pgwake uninstall` and `doctor`.
        let sql = "insert into pgwake.slots values ($1) on conflict do nothing";
        session.optional_row(sql, &[Text::of(&self.slot)]).await?;
        let signer = history::current(&session, &mut connection, &system).await?;
        let label = Label { history: signer.history, slot: self.slot.clone() };

        transaction::require_spare_room(&self.scratch)?;
        let same_history =
            recorder.as_ref().filter(|recorder| recorder.sink.label().history == label.history);
        ensure!(
            same_history.is_none_or(|recorder| recorder.position <= system.flushed),
            Diverged(label.history)
        );
        // Only now: after a crash, a new slot would pass for one that vouches for the log.
        let slot = match found {
            Some(slot) => slot,
            None => slot::create(&session, &mut connection, &self.slot).await?,
        };
        let is_unbroken = |recorder: &Recorder| {
            *recorder.sink.label() == label && !slot.is_new && slot.confirmed <= recorder.position
        };
        let is_broken = recorder.take_if(|recorder| !is_unbroken(recorder)).is_some();
        let recorder = match recorder {
            Some(recorder) => recorder,
            None => {
                let catalog = self.catalog_once_settled(&session).await?;
                let sink = self.store.create(fence, label, slot.confirmed, catalog).await?;
                if is_broken {
                    tracing::warn!(
                        "the log does not join the slot, so it starts anew; clients will reload"
                    );
                }
                recorder.insert(Recorder::new(sink))
            }
        };
        if let Store::Shared(stream) = &self.store {
            stream.configure().await?;
        }

        let definitions =
            Definitions::new(recorder.catalog.clone(), self.watcher.clone(), self.database.clone())
                .await?;
        connection.start(&self.slot).await.map_err(|error| match sqlstate(&error) {
            Some(&SqlState::OBJECT_IN_USE) => Busy(self.slot.clone()).into(),
            _ => error,
        })?;
        // Another process may have moved the slot in the moment before it became ours.
        ensure!(
            slot::confirmed(&session, &self.slot).await? == Some(slot.confirmed),
            Busy(self.slot.clone())
        );
        let overlap = recorder.sink.log().and_then(|log| Overlap::new(&log, slot.confirmed));
        Ok(Stream { connection, definitions, overlap, signer })
    }

    /// A snapshot must see every commit from before a new log's start, or no one would have it.
    async fn catalog_once_settled(&self, session: &Session) -> Result<Arc<Catalog>> {
        let settled = async {
            let newest = session.row("select pg_current_xact_id()::text", &[]).await?;
            let horizon = Xid(newest.try_get::<_, &str>(0)?.parse()?);
            loop {
                let reading = self.watcher.fresh().await?;
                if reading.visibility.oldest_running >= horizon {
                    return anyhow::Ok(reading);
                }
                tokio::time::sleep(FIRST_RETRY).await;
            }
        };
        Ok(slot::once_transactions_end(settled).await?.catalog.clone())
    }

    async fn follow(
        &self,
        stream: Stream,
        recorder: &mut Option<Recorder>,
        failed: &mut Option<Xid>,
        stop: &CancellationToken,
    ) -> Result<()> {
        let Stream { connection, definitions, overlap, signer } = stream;
        let Connection { mut receiver, mut sender } = connection;
        let Some(recorder) = recorder else { return Ok(()) };
        let (durable, signals) = (recorder.sink.durable(), pump::Signals::default());
        let mut assembler = Assembler::new(
            recorder,
            definitions,
            overlap,
            signer.clone(),
            &self.scratch,
            self.max_row_bytes,
        )?;
        let on_verified = |recorder: &Recorder| {
            tracing::info!("following the slot \"{}\" from LSN {}", self.slot, recorder.position);
            self.holds_slot.store(true, Ordering::Relaxed);
            if let Some(source) = recorder.sink.source() {
                self.following.send_replace(Some(source));
            }
        };
        let outcome = tokio::select! {
            Err(error) = pump::read(&mut receiver, &mut assembler, &self.watcher, &signals, on_verified) => Err(error),
            Err(error) = pump::confirm(&mut sender, durable.clone(), &signals) => Err(error),
            Err(error) = self.watch_server(&signer) => Err(error),
            () = stop.cancelled() => Ok(()),
        };
        if let Err(error) = &outcome
            && may_be_unprintable(error)
            && let Some(xid) = assembler.open_xid()
            // Only a limit is sure to come again.
            && (failed.replace(xid) == Some(xid)
                || sqlstate(error) == Some(&SqlState::PROGRAM_LIMIT_EXCEEDED))
            && let Some(lsn) = assembler.skip_open_transaction().await?
        {
            // The slot may pass the transaction only once its gap is stored.
            let mut stored = durable.clone();
            let is_stored = stored.wait_for(|durable| durable.lsn >= lsn);
            tokio::time::timeout(LAST_RETRY, is_stored).await??;
            return outcome.context(Unprintable(lsn));
        }
        recorder.checkpoint();
        outcome?;
        recorder.sink.close().await;
        // If this is lost, Postgres only sends the last transactions again.
        if sender.confirm(signals.confirmable(&durable), false).await.is_ok() {
            let _ = sender.terminate().await;
        }
        Ok(())
    }

    /// Failover tools change the setting without a restart, and another instance the history.
    async fn watch_server(&self, signer: &Signer) -> Result<std::convert::Infallible> {
        let mut readings = self.watcher.readings();
        loop {
            let reading = readings.borrow_and_update().clone();
            let server = &reading.server;
            settings::refuse_to_be_a_standby(
                &server.standby_names,
                &self.database.application_name,
            )?;
            ensure!(server.identity == Some(signer.identity()), "the database has started anew");
            readings.changed().await?;
        }
    }

    /// Removes the causes of failure that trying again would not.
    async fn mend(
        &self,
        error: &anyhow::Error,
        was_streaming: bool,
        recorder: &mut Option<Recorder>,
    ) -> Result<()> {
        if let Some(Diverged(history)) = error.downcast_ref() {
            *recorder = None;
            return history::replace(&Session::open(&self.database).await?, *history, None).await;
        }
        if let Some(Unprintable(lsn)) = error.downcast_ref() {
            slot::advance(&Session::open(&self.database).await?, &self.slot, *lsn).await?;
        }
        recorder.take_if(|recorder| {
            recorder.is_torn() || recorder.sink.durable().borrow().failure.is_some()
        });
        // A slot never gets past text that has no UTF-8 form, nor, before Postgres 18, past a time
        // when its publication was missing.
        let is_stuck = matches!(
            sqlstate(error),
            Some(&SqlState::UNDEFINED_OBJECT | &SqlState::UNTRANSLATABLE_CHARACTER)
        );
        if was_streaming && is_stuck {
            slot::remove(&Session::open(&self.database).await?, &self.slot).await?;
        }
        Ok(())
    }
}
