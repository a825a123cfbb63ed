//! Reads the stream into the assembler, and confirms to Postgres what is durable.

use super::assembler::Assembler;
use super::pacer::Pacer;
use super::pgoutput::{self, Message};
use super::recorder::Recorder;
use super::wire::{Event, Receiver, SENDER_TIMEOUT, Sender};
use crate::catalog::Watcher;
use crate::failpoint;
use crate::log::Durable;
use crate::protocol::Lsn;
use anyhow::{Result, bail, ensure};
use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, Interval, MissedTickBehavior};

/// Each wakes Postgres, and JetStream acknowledges thousands of messages a second.
const CONFIRMATION_SPACING: Duration = Duration::from_millis(25);

/// What the reading side tells the confirming side.
#[derive(Default)]
pub struct Signals {
    verified: AtomicBool,
    reply_wanted: Notify,
}

impl Signals {
    /// Confirming a log of another history would make Postgres skip transactions.
    pub fn confirmable(&self, durable: &watch::Receiver<Durable>) -> Lsn {
        if self.verified.load(Ordering::Relaxed) { durable.borrow().lsn } else { Lsn(0) }
    }
}

pub async fn read(
    receiver: &mut Receiver,
    assembler: &mut Assembler<'_>,
    watcher: &Watcher,
    signals: &Signals,
    mut on_verified: impl FnMut(&Recorder),
) -> Result<Infallible> {
    let (mut readings, mut ticks) = (watcher.readings(), each_second());
    let (mut heard, mut pacer) = (Instant::now(), Pacer::default());
    loop {
        while let Some(event) = receiver.buffered_event(assembler.max_change_bytes())? {
            match event {
                Event::Data { sent, message } => {
                    let message = pgoutput::decode(&message)?;
                    if let Message::Begin { time, commit_start, short_xid } = message {
                        pacer.committed = Some(time);
                        let commit_bytes =
                            || receiver.next_commit_end()?.0.checked_sub(commit_start.0);
                        assembler.vouch_if_alone(short_xid, commit_bytes).await;
                    }
                    pacer.sent = Some(sent);
                    assembler.message(message).await?;
                }
                Event::Oversized(table) => assembler.oversized(table).await?,
                Event::Keepalive { lsn, wants_reply } => {
                    pacer.sent = None;
                    assembler.keepalive(lsn).await?;
                    // Postgres finishes a shutdown only once this position is confirmed.
                    if wants_reply {
                        assembler.recorder.checkpoint();
                        signals.reply_wanted.notify_one();
                    }
                }
            }
        }
        assembler.publish();
        if assembler.is_verified() && !signals.verified.swap(true, Ordering::Relaxed) {
            on_verified(assembler.recorder);
        }
        assembler.recorder.sink.room().await?;
        if let Some(pause) = pacer.pause() {
            tokio::time::sleep(pause).await;
        }
        tokio::select! {
            count = receiver.fill() => {
                heard = Instant::now();
                pacer.note_read(count?);
            }
            changed = readings.changed() => changed?,
            _ = ticks.tick() => {
                ensure!(heard.elapsed() < SENDER_TIMEOUT, "Postgres has gone silent");
                ensure!(!watcher.is_failing(), "the catalog cannot be read");
                assembler.recorder.checkpoint();
                assembler.recorder.sink.rotate();
                pacer.reconsider();
            }
        }
    }
}

/// Runs beside [`read`], so that Postgres hears from us even while that waits.
pub async fn confirm(
    sender: &mut Sender,
    mut durable: watch::Receiver<Durable>,
    signals: &Signals,
) -> Result<Infallible> {
    let (mut ticks, mut confirmed) = (each_second(), Instant::now());
    loop {
        let wants_reply = tokio::select! {
            changed = async {
                tokio::time::sleep_until(confirmed + CONFIRMATION_SPACING).await;
                durable.changed().await
            } => changed.map(|()| false)?,
            () = signals.reply_wanted.notified() => false,
            _ = ticks.tick() => true,
        };
        if let Some(failure) = &durable.borrow().failure {
            bail!("{failure}");
        }
        sender.confirm(signals.confirmable(&durable), wants_reply).await?;
        confirmed = Instant::now();
        failpoint::visit("slot-confirmed");
    }
}

fn each_second() -> Interval {
    let mut ticks = tokio::time::interval(Duration::from_secs(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}
