//! From a job to its connection. What the client is slow to take waits on disk, so that the job's
//! snapshot can end without it.

use crate::server::close::CloseReason;
use crate::server::subset::job::{Outcome, Report, Ticket};
use crate::server::transport::outbox::{BATCH_BYTES, Outbox};
use crate::server::transport::socket::{MAX_HELD_BYTES, Socket};
use crate::server::transport::spool::Spool;
use futures::channel::mpsc::UnboundedSender;
use parking_lot::Mutex;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::block_in_place;

/// All that a job waits for its client.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(250);
const MEMORY_BYTES: usize = 3 * BATCH_BYTES;

pub enum Item {
    Report(Report),
    Frames(Ticket, Frames),
}

pub enum Frames {
    InMemory(Vec<u8>, OwnedSemaphorePermit),
    /// The spool's next batch.
    OnDisk(Arc<Mutex<Spool>>),
}

pub struct Pipe {
    /// For one subset's frames at a time.
    pub out: Outbox,
    items: UnboundedSender<Item>,
    memory: Arc<Semaphore>,
    spool: Arc<Mutex<Spool>>,
    time_left: Duration,
}

impl Pipe {
    pub fn new(out: Outbox, items: UnboundedSender<Item>, spool: Spool) -> Pipe {
        let (memory, spool) = (Arc::new(Semaphore::new(MEMORY_BYTES)), Arc::new(Mutex::new(spool)));
        Pipe { out, items, memory, spool, time_left: CLIENT_TIMEOUT }
    }

    /// Frames that have not been passed on by now are dropped.
    pub fn report(&mut self, report: Report) {
        self.out.take();
        // If the connection has gone, the job is about to be stopped.
        let _ = self.items.unbounded_send(Item::Report(report));
    }

    pub fn done(&mut self, ticket: &Ticket, outcome: Outcome) {
        self.report(Report::Done(ticket.clone(), Box::new(outcome)));
    }

    pub async fn pass_on_if_full(&mut self, ticket: &Ticket) -> Result<(), CloseReason> {
        if self.out.is_full() {
            self.pass_on(ticket).await?;
            // Others get the thread between two frames, which can take milliseconds each to compress.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub async fn pass_on(&mut self, ticket: &Ticket) -> Result<(), CloseReason> {
        let (batch, began) = (self.out.take(), Instant::now());
        if batch.is_empty() {
            return Ok(());
        }
        let mut room = None;
        if batch.len() <= MAX_HELD_BYTES {
            let bytes =
                self.memory.clone().acquire_many_owned(batch.len().min(MEMORY_BYTES) as u32);
            room =
                tokio::time::timeout(self.time_left, tokio::task::unconstrained(bytes)).await.ok();
            self.time_left = self.time_left.saturating_sub(began.elapsed());
        }
        let frames = match room {
            Some(Ok(room)) => Frames::InMemory(batch.own, room),
            _ => {
                block_in_place(|| self.spool.lock().push_batch(batch))?;
                Frames::OnDisk(self.spool.clone())
            }
        };
        let _ = self.items.unbounded_send(Item::Frames(ticket.clone(), frames));
        Ok(())
    }
}

impl Frames {
    /// Without a socket they are dropped.
    pub async fn send(self, mut socket: Option<&mut Socket>) -> Result<(), CloseReason> {
        match self {
            Frames::InMemory(bytes, _room) => {
                socket.into_iter().for_each(|socket| socket.out.push_frames(&bytes))
            }
            Frames::OnDisk(spool) => {
                while let Some((chunk, is_continued)) = block_in_place(|| spool.lock().pop())? {
                    if let Some(socket) = &mut socket {
                        socket.send_chunk(chunk, is_continued).await?;
                    }
                    if !is_continued {
                        break;
                    }
                }
            }
        }
        Ok(())
    }
}
