//! A user who keeps connecting, resuming and resending, whatever happens.

use super::cache::{Cache, Sighting};
use super::model::{Lsn, User};
use super::writes::{Write, Writer};
use crate::support::*;
use anyhow::Result;
use parking_lot::Mutex;
use pgwake::client::Socket;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

const RECONNECT_PAUSE: Duration = Duration::from_millis(30);
const WRITE_PAUSE: Duration = Duration::from_millis(50);

/// What the test asks of every client.
#[derive(Clone, Copy, Default)]
pub struct Cue {
    /// A place in the WAL. Each client answers a new one with a `SUBSCRIBE` that has it as `ref`.
    pub barrier: Lsn,
    pub stops_writing: bool,
}

/// Shared between one client and the test.
#[derive(Default)]
pub struct Journal {
    pub sightings: Vec<Sighting>,
    pub answered: Vec<Write>,
    pub passed_barrier: Lsn,
    pub has_stopped_writing: bool,
    pub connections: usize,
    /// Makes the next connection load everything.
    pub should_forget: bool,
}

pub struct Actor {
    user: &'static User,
    cache: Cache,
    writer: Writer,
    cues: watch::Receiver<Cue>,
    journal: Arc<Mutex<Journal>>,
}

impl Actor {
    pub fn new(
        user: &'static User,
        seed: u64,
        cues: watch::Receiver<Cue>,
        journal: Arc<Mutex<Journal>>,
    ) -> Actor {
        Actor { user, cache: Cache::new(user), writer: Writer::new(seed), cues, journal }
    }

    pub async fn run(mut self, port: u16) {
        let url = format!("ws://127.0.0.1:{port}/sync");
        loop {
            let token = self.user.person.map(|person| token(json!({"sub": person})));
            if let Ok(client) = Socket::connect(&url, token.as_deref()).await {
                let _ = self.converse(client).await;
            }
            tokio::time::sleep(RECONNECT_PAUSE).await;
        }
    }

    /// Returns when the connection has ended.
    async fn converse(&mut self, mut client: Socket) -> Result<()> {
        self.journal.lock().connections += 1;
        if std::mem::take(&mut self.journal.lock().should_forget) {
            self.cache.forget_rows();
        }
        let barrier = self.cues.borrow_and_update().barrier;
        send(&mut client, "SUBSCRIBE", self.cache.resume(barrier)).await?;
        for payload in self.writer.unanswered() {
            send(&mut client, "TXN", payload).await?;
        }
        let mut turns = tokio::time::interval(WRITE_PAUSE);
        turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                frame = client.receive_frame() => self.receive(&frame?)?,
                changed = self.cues.changed() => {
                    let barrier = changed.map(|()| self.cues.borrow_and_update().barrier)?;
                    send(&mut client, "SUBSCRIBE", self.cache.request(barrier)).await?;
                }
                _ = turns.tick() => {
                    if let Some(payload) = self.next_write() {
                        send(&mut client, "TXN", payload).await?;
                    }
                }
            }
        }
    }

    fn next_write(&mut self) -> Option<Value> {
        if self.user.writes && !self.cues.borrow().stops_writing {
            return self.writer.next(&self.cache);
        }
        self.journal.lock().has_stopped_writing = self.writer.is_idle();
        None
    }

    fn receive(&mut self, frame: &str) -> Result<()> {
        let envelope: Value = serde_json::from_str(frame).unwrap();
        let (kind, message) = (envelope["type"].as_str().unwrap(), &envelope["payload"]);
        if kind == "ERROR" {
            assert_eq!(message["code"], "unavailable", "{} got {frame}", self.user.name);
            // The rows of a subset that has ended are void.
            if message["subset"].is_string() {
                self.cache.forget_rows();
            }
            anyhow::bail!("unavailable");
        }
        let sighting = self.cache.apply(kind, message);
        let mut journal = self.journal.lock();
        if let Some(sighting) = sighting {
            journal.passed_barrier = sighting.barrier;
            journal.sightings.push(sighting);
        } else if kind.starts_with("TXN_") {
            journal.answered.push(self.writer.answer(kind, message));
        }
        Ok(())
    }
}

async fn send(client: &mut Socket, kind: &str, payload: Value) -> Result<()> {
    client.send_frame(json!({"type": kind, "payload": payload}).to_string()).await
}
