//! Follows the end of the stream into a [`SharedLog`].

use super::index::Segment;
use super::message::{Joiner, Message, Note, Record};
use super::stream::{Broadcast, Broadcasts, Lost, Unanswered};
use super::{MISSED, SharedLog, within};
use crate::log::{Block, Progress};
use anyhow::{Result, ensure};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use tokio::sync::watch;

/// After this long with no word that fits, the stream itself is asked where it ends.
const DOUBT: Duration = Duration::from_secs(1);

/// What is known of the publisher. Its watchers are woken only when it comes or resigns.
#[derive(Default)]
pub struct Presence {
    heard: Option<Instant>,
    has_resigned: bool,
}

impl Presence {
    pub fn was_heard_within(&self, time: Duration) -> bool {
        self.heard.is_some_and(|heard| heard.elapsed() < time)
    }

    pub fn is_present(&self) -> bool {
        self.was_heard_within(MISSED) && !self.has_resigned
    }

    /// Returns whether that is news.
    fn hear(&mut self, broadcast: &Broadcast) -> bool {
        let was_present = self.is_present();
        self.has_resigned = matches!(broadcast, Broadcast::Resigned);
        self.heard = if self.has_resigned { self.heard } else { Some(Instant::now()) };
        was_present != self.is_present()
    }
}

pub struct Tail<'a> {
    log: Arc<SharedLog>,
    broadcasts: Broadcasts,
    presence: &'a watch::Sender<Presence>,
    /// The sequence that is due, and the first that is not known to be stored.
    next: u64,
    stored: u64,
    arrived: VecDeque<Message>,
    joiner: Joiner,
    note: Option<Note>,
    reassured: Instant,
}

impl<'a> Tail<'a> {
    /// `broadcasts` must be from before `last` was looked up.
    pub fn new(
        log: Arc<SharedLog>,
        last: u64,
        broadcasts: Broadcasts,
        presence: &'a watch::Sender<Presence>,
    ) -> Self {
        Tail {
            next: log.last().next().0,
            stored: last + 1,
            log,
            broadcasts,
            presence,
            arrived: VecDeque::new(),
            joiner: Joiner::default(),
            note: None,
            reassured: Instant::now(),
        }
    }

    /// The block is in the log by then. Fails if the log does not go on; it waits out all else.
    pub async fn next(&mut self) -> Result<(Option<Arc<Block>>, Progress)> {
        loop {
            while let Some(message) = self.arrived.pop_front() {
                (self.next, self.reassured) = (self.next + 1, Instant::now());
                let Some(record) = self.joiner.push(message)? else { continue };
                let reflected = record.header.reflected;
                let block = self.add(record)?;
                let progress = block.span.progress(reflected);
                return Ok((Some(block), progress));
            }
            if let Some(note) = self.note.take_if(|note| note.next <= self.next)
                && note.segment == self.log.index.lock().newest().name
            {
                self.reassured = Instant::now();
                self.log.bytes.store(note.bytes, Ordering::Relaxed);
                self.log.index.lock().lose(note.oldest.saturating_sub(1));
                return Ok((None, note.progress));
            }
            match self.wait().await {
                Err(error) if error.is::<Unanswered>() => {}
                outcome => outcome?,
            }
        }
    }

    async fn wait(&mut self) -> Result<()> {
        if self.next < self.stored {
            self.arrived = self.log.stream.run(self.next..self.stored).await?.into();
            return Ok(());
        }
        if self.reassured.elapsed() > DOUBT {
            let outcome = self.check_end().await;
            self.reassured = Instant::now();
            return outcome;
        }
        let Some(heard) = self.broadcasts.next(DOUBT).await? else { return Ok(()) };
        self.presence.send_if_modified(|presence| presence.hear(&heard));
        match heard {
            Broadcast::Message(message) => {
                self.stored = self.stored.max(message.header.sequence + 1);
                self.arrived.extend((message.header.sequence == self.next).then_some(message));
            }
            Broadcast::Note(note) => {
                (self.stored, self.note) = (self.stored.max(note.next), Some(note))
            }
            Broadcast::Resigned => {}
        }
        Ok(())
    }

    /// A stream that has lost its end uses the same sequences again.
    async fn check_end(&mut self) -> Result<()> {
        let stream = &self.log.stream;
        let last = stream.info().await?.map_or(0, |info| info.state.last_sequence);
        self.stored = self.stored.max(last + 1);
        let (whole, segment) = (self.log.last().next().0 - 1, self.log.index.lock().newest().name);
        ensure!(last + 1 >= self.next, Lost(self.next - 1));
        within(segment, stream.leaders(whole).await?.ok_or(Lost(whole))?.header).map(drop)
    }

    fn add(&mut self, record: Record) -> Result<Arc<Block>> {
        let (header, index) = (record.header, &mut *self.log.index.lock());
        let Segment { name, opening } = index.newest().clone();
        if !record.is_opening() {
            within(name, header)?;
            let block = record.block(&opening.catalog)?;
            self.log.in_use.note(&block);
            index.add(block.clone());
            return Ok(block);
        }
        let (said, block) = record.opening(Some(&opening.catalog))?;
        ensure!(
            said.previous == Some(name) && block.offset == index.last.next(),
            "the log in NATS has started anew"
        );
        ensure!(said.epoch == self.log.epoch, "Postgres has started anew");
        index.begin_segment(Segment { name: header.segment, opening: block.clone() });
        Ok(block)
    }
}
