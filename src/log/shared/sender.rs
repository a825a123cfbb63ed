//! The task that stores the publisher's messages, broadcasts its notes, and checks on the stream.
//!
//! Only one message is on its way at a time. With two, a deposed publisher's second could find the
//! sequence that it expects, behind its successor's first.

use super::message::{Message, Note, SegmentName};
use super::stream::{Fenced, Lost, Stream, Unanswered};
use super::{HEARTBEAT, within};
use crate::failpoint;
use crate::log::Durable;
use crate::protocol::Lsn;
use anyhow::{Result, anyhow, ensure};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::AbortOnDropHandle;

/// Postgres can report thousands of positions a second.
const NOTE_SPACING: Duration = Duration::from_millis(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub struct Outgoing {
    pub message: Message,
    /// What holds once it is stored, if it ends a transaction.
    pub note: Option<Note>,
}

pub struct Sender {
    queue: mpsc::UnboundedSender<Outgoing>,
    notes: watch::Sender<Note>,
    unstored: Arc<AtomicUsize>,
    durable: watch::Receiver<Durable>,
    _task: AbortOnDropHandle<()>,
}

struct Task {
    stream: Arc<Stream>,
    queue: mpsc::UnboundedReceiver<Outgoing>,
    notes: watch::Receiver<Note>,
    unstored: Arc<AtomicUsize>,
    durable: watch::Sender<Durable>,
    /// The newest that holds.
    note: Note,
    /// The sequence of the last message that was stored.
    last: u64,
    oldest: u64,
    bytes: u64,
}

impl Sender {
    pub fn start(stream: Arc<Stream>, stored: Lsn) -> Sender {
        let ((queue, queued), (notes, noted)) =
            (mpsc::unbounded_channel(), watch::channel(Note::default()));
        let (reports, durable) = watch::channel(Durable { lsn: stored, failure: None });
        let unstored = Arc::<AtomicUsize>::default();
        let mut task = Task {
            stream,
            queue: queued,
            notes: noted,
            unstored: unstored.clone(),
            durable: reports,
            note: Note::default(),
            last: 0,
            oldest: 0,
            bytes: 0,
        };
        let running = tokio::spawn(async move {
            let Err(error) = task.run().await;
            task.durable.send_modify(|durable| durable.failure = Some(format!("{error:#}")));
        });
        Sender { queue, notes, unstored, durable, _task: AbortOnDropHandle::new(running) }
    }

    pub fn send(&self, outgoing: Outgoing) {
        self.unstored.fetch_add(1, Ordering::Relaxed);
        let _ = self.queue.send(outgoing);
    }

    pub fn note(&self, note: Note) {
        self.notes.send_if_modified(|last| std::mem::replace(last, note) != note);
    }

    pub fn durable(&self) -> watch::Receiver<Durable> {
        self.durable.clone()
    }

    pub async fn until_unstored(&self, most: usize) -> Result<()> {
        let is_over = |durable: &Durable| {
            durable.failure.is_some() || self.unstored.load(Ordering::Relaxed) <= most
        };
        let failure = self.durable().wait_for(is_over).await?.failure.clone();
        failure.map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }
}

impl Task {
    async fn run(&mut self) -> Result<Infallible> {
        let Some(first) = self.queue.recv().await else { return std::future::pending().await };
        self.store(first).await?;
        let (mut noted, mut checked) =
            (Instant::now() - HEARTBEAT, Instant::now() - CHECK_INTERVAL);
        loop {
            let latest = *self.notes.borrow_and_update();
            let is_news = latest.next == self.last + 1
                && latest.progress.joined(self.note.progress) != self.note.progress;
            let due = noted + if is_news { NOTE_SPACING } else { HEARTBEAT };
            if checked.elapsed() >= CHECK_INTERVAL {
                self.check().await?;
                checked = Instant::now();
            }
            if due <= Instant::now() {
                self.note = if is_news { latest } else { self.note };
                self.stream
                    .broadcast(Some(&Note { oldest: self.oldest, bytes: self.bytes, ..self.note }))
                    .await;
                noted = Instant::now();
                continue;
            }
            tokio::select! {
                biased;
                Some(outgoing) = self.queue.recv() => self.store(outgoing).await?,
                Ok(()) = self.notes.changed(), if !is_news => {}
                () = sleep_until(due) => {}
            }
        }
    }

    async fn store(&mut self, Outgoing { message, note }: Outgoing) -> Result<()> {
        self.stream.append(&message).await?;
        failpoint::visit("message-stored");
        (self.last, self.note) = (message.header.sequence, note.unwrap_or(self.note));
        self.unstored.fetch_sub(1, Ordering::Relaxed);
        self.durable.send_modify(|durable| {
            durable.lsn = note.map_or(durable.lsn, |note| note.progress.lsn)
        });
        Ok(())
    }

    /// Otherwise a loss would go unnoticed while nothing is written, and no instance could start.
    async fn check(&mut self) -> Result<()> {
        let segment = self.note.segment;
        let checking = async {
            let state = self.stream.info().await?.ok_or(Lost(self.last))?.state;
            ensure!(state.last_sequence == self.last, Fenced);
            (self.oldest, self.bytes) = (state.first_sequence, state.bytes);
            let has_holes = state.messages < (self.last + 1).saturating_sub(self.oldest);
            if segment != SegmentName::default() && (has_holes || self.oldest > segment.sequence) {
                let opening = self.stream.leaders(segment.sequence).await?;
                within(segment, opening.ok_or(Lost(segment.sequence))?.header)?;
            }
            anyhow::Ok(())
        };
        checking.await.or_else(|error| if error.is::<Unanswered>() { Ok(()) } else { Err(error) })
    }
}
