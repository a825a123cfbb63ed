//! The requests that we make of JetStream.
//!
//! There are no consumers. The stream republishes each message that it stores, and whatever an
//! instance misses of that, it gets by its sequence.

use super::message::{Message, Note};
use super::{Address, MISSED};
use crate::log::{Retention, SEGMENTS};
use anyhow::{Result, anyhow, bail, ensure};
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{Config, Info, RawMessageErrorKind, Republish};
use async_nats::jetstream::{self, ErrorCode};
use async_nats::{Client, Subscriber};
use bytes::Bytes;
use futures::StreamExt;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
/// An election in NATS takes up to 9 s, and a vote may have to be repeated.
const TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const MAX_PIECE_BYTES: usize = 512 << 10;
/// Ours, and those of NATS, which count against `max_payload` too.
const HEADERS_BYTES: usize = 512;
/// What one [`Stream::run`] aims for, and the most requests that it has out.
const RUN_BYTES: usize = 512 << 10;
const RUN_MESSAGES: usize = 512;
const MAX_REQUESTS: usize = 64;

#[derive(Debug, thiserror::Error)]
#[error("JetStream does not answer; it must be enabled, with most of its nodes up ({0})")]
pub struct Unanswered(String);

#[derive(Debug, thiserror::Error)]
#[error("the stream in NATS lacks message {0}")]
pub struct Lost(pub u64);

#[derive(Debug, thiserror::Error)]
#[error(
    "the stream in NATS does not end with this instance's last message; another may have taken over"
)]
pub struct Fenced;

pub struct Stream {
    /// The slot's.
    pub name: String,
    pub retention: Retention,
    replicas: Option<usize>,
    client: Client,
    context: jetstream::Context,
    handle: jetstream::stream::Stream<()>,
}

/// What the publisher and the stream say as it happens. Any of it can be missed.
pub struct Broadcasts(Subscriber);

pub enum Broadcast {
    Message(Message),
    Note(Note),
    /// The publisher has let go of the slot.
    Resigned,
}

fn unanswered(error: impl ToString) -> anyhow::Error {
    Unanswered(error.to_string()).into()
}

async fn patiently<T, Attempt: Future<Output = Result<T>>>(
    attempt: impl Fn() -> Attempt,
) -> Result<T> {
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(error) if error.is::<Unanswered>() && began.elapsed() < TIMEOUT => {
                tokio::time::sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

impl Stream {
    pub async fn connect(
        address: &Address,
        slot: &str,
        retention: Retention,
        replicas: Option<usize>,
    ) -> Result<Arc<Stream>> {
        let client = address.connect().await?;
        let mut context = jetstream::new(client.clone());
        context.set_timeout(REQUEST_TIMEOUT);
        let handle = context.get_stream_no_info(slot).await?;
        let stream = Stream { name: slot.into(), retention, replicas, client, context, handle };
        stream.check_permissions().await?;
        Ok(Arc::new(stream))
    }

    /// NATS answers a forbidden subject with silence.
    async fn check_permissions(&self) -> Result<()> {
        let mut echoes = self.client.subscribe(self.subject("check")).await?;
        self.client.publish(self.subject("check"), Bytes::new()).await?;
        ensure!(
            tokio::time::timeout(5 * REQUEST_TIMEOUT, echoes.next())
                .await
                .is_ok_and(|echo| echo.is_some()),
            "the NATS user must be allowed to publish and subscribe to {}, $JS.API.> and _INBOX.>",
            self.subject(">")
        );
        Ok(())
    }

    fn subject(&self, ending: &str) -> String {
        format!("pgwake.{}.{ending}", self.name)
    }

    pub fn server_version(&self) -> String {
        self.client.server_info().version
    }

    pub fn piece_bytes(&self) -> usize {
        self.client.max_payload().saturating_sub(HEADERS_BYTES).clamp(1, MAX_PIECE_BYTES)
    }

    /// `None` if there is no such stream. Asks once.
    pub async fn info(&self) -> Result<Option<Info>> {
        let info = match self.ask("INFO", &()).await? {
            Err(error) if error.error_code() == ErrorCode::STREAM_NOT_FOUND => return Ok(None),
            info => {
                info.map_err(|error| anyhow!("NATS refuses to describe the stream: {error}"))?
            }
        };
        ensure!(
            info.config.subjects == [self.subject("log")],
            "the stream \"{}\" in NATS is not pgwake's; choose another --slot",
            self.name
        );
        // A follower answers too, from what it has, while there is no leader.
        let lacks_leader = info.cluster.as_ref().is_some_and(|cluster| cluster.leader.is_none());
        ensure!(!lacks_leader, Unanswered("the stream has no leader".into()));
        Ok(Some(info))
    }

    /// Zero if there is no such stream.
    pub async fn last_sequence(&self) -> Result<u64> {
        Ok(patiently(|| self.info()).await?.map_or(0, |info| info.state.last_sequence))
    }

    /// The inner error is a refusal that will not pass by itself.
    async fn ask(
        &self,
        verb: &str,
        request: &impl serde::Serialize,
    ) -> Result<Result<Info, jetstream::Error>> {
        let passing = [ErrorCode::CLUSTER_NOT_AVAILABLE, ErrorCode::STREAM_OFFLINE];
        let subject = format!("STREAM.{verb}.{}", self.name);
        match self.context.request(subject, request).await.map_err(unanswered)? {
            Response::Ok(info) => Ok(Ok(info)),
            Response::Err { error } if passing.contains(&error.error_code()) => {
                Err(unanswered(error))
            }
            Response::Err { error } => Ok(Err(error)),
        }
    }

    /// Makes the stream, or gives it this instance's limits. Other settings are the operator's.
    pub async fn configure(&self) -> Result<()> {
        patiently(|| self.try_to_configure()).await
    }

    async fn try_to_configure(&self) -> Result<()> {
        let existing = self.info().await?.map(|info| info.config);
        let is_cluster = self.client.server_info().cluster.is_some();
        let base = existing.clone().unwrap_or_else(|| Config {
            name: self.name.clone(),
            subjects: vec![self.subject("log")],
            num_replicas: if is_cluster { 3 } else { 1 },
            duplicate_window: Duration::from_secs(1),
            ..Config::default()
        });
        // NATS trims by the message, and a segment is of use only while its first one is there.
        let Retention { age, bytes } = self.retention;
        let max_age = age.saturating_add(age / (SEGMENTS / 2)).min(Duration::from_nanos(1 << 62));
        let wanted = Config {
            max_age,
            max_bytes: i64::try_from(bytes.saturating_add(bytes / u64::from(SEGMENTS / 2)))
                .unwrap_or(-1),
            duplicate_window: base.duplicate_window.min(max_age),
            num_replicas: self.replicas.unwrap_or(base.num_replicas),
            allow_direct: true,
            republish: Some(Republish {
                source: self.subject("log"),
                destination: self.subject("live.log"),
                headers_only: false,
            }),
            ..base
        };
        if existing.as_ref() == Some(&wanted) {
            return Ok(());
        }
        let verb = if existing.is_some() { "UPDATE" } else { "CREATE" };
        self.ask(verb, &wanted).await?.map(drop).map_err(|error| {
            let (room, count) = (bytesize::ByteSize(wanted.max_bytes.cast_unsigned()), wanted.num_replicas);
            let advice = match error.error_code() {
                ErrorCode::STORAGE_RESOURCES_EXCEEDED => "raise its max_file_store, or lower --retain-bytes",
                _ => "it needs that many nodes with that much room; see --log-replicas and --retain-bytes",
            };
            anyhow!("NATS refuses the stream \"{}\" of {room}, with replicas: {count}, saying \"{error}\"; {advice}", self.name)
        })
    }

    /// As the stream's leader has it. `None` if it is missing or damaged. Asks once.
    pub async fn leaders(&self, sequence: u64) -> Result<Option<Message>> {
        match self.handle.get_raw_message(sequence).await {
            Ok(stored) => checked(stored.payload, sequence),
            Err(error) => match error.kind() {
                RawMessageErrorKind::NoMessageFound => Ok(None),
                RawMessageErrorKind::JetStream(refusal)
                    if refusal.error_code() == ErrorCode::STREAM_NOT_FOUND =>
                {
                    Ok(None)
                }
                _ => Err(unanswered(error)),
            },
        }
    }

    /// Fails as [`Lost`] if it is missing or damaged.
    pub async fn get(&self, sequence: u64) -> Result<Message> {
        // Any replica answers this, and may be behind.
        if let Ok(stored) = self.handle.direct_get(sequence).await
            && let Some(message) = checked(stored.payload, sequence)?
        {
            return Ok(message);
        }
        Ok(patiently(|| self.leaders(sequence)).await?.ok_or(Lost(sequence))?)
    }

    /// The first few of these messages; at least one. It asks for more at once if they are small.
    pub async fn run(&self, sequences: Range<u64>) -> Result<Vec<Message>> {
        let (mut messages, mut bytes, mut width) = (Vec::<Message>::new(), 0, 1);
        while bytes < RUN_BYTES && messages.len() < RUN_MESSAGES {
            let next = sequences
                .clone()
                .skip(messages.len())
                .take(width)
                .map(|sequence| self.get(sequence));
            let fetched = futures::future::try_join_all(next).await?;
            let Some(largest) = fetched.iter().map(|message| message.piece.len()).max() else {
                break;
            };
            bytes += fetched.iter().map(|message| message.piece.len()).sum::<usize>();
            width = (RUN_BYTES / largest.max(1)).clamp(1, MAX_REQUESTS);
            messages.extend(fetched);
        }
        Ok(messages)
    }

    /// Returns once JetStream has acknowledged it, at the sequence that it names and no other.
    pub async fn append(&self, message: &Message) -> Result<()> {
        let sequence = message.header.sequence;
        let request =
            PublishMessage::build().payload(message.encode()).expected_last_sequence(sequence - 1);
        let attempt = async || {
            let sending = self.context.send_publish(self.subject("log"), request.clone());
            let error = match async { sending.await?.await }.await {
                Ok(ack) if ack.sequence == sequence => return Ok(()),
                Ok(_) => bail!(Fenced),
                Err(error) => error,
            };
            // Only the answer may have been lost, now or at an earlier attempt.
            match (patiently(|| self.leaders(sequence)).await?, error.kind()) {
                (Some(stored), _) if stored.header.segment == message.header.segment => Ok(()),
                (Some(_), _) | (_, PublishErrorKind::WrongLastSequence) => bail!(Fenced),
                (_, PublishErrorKind::StreamNotFound) if self.info().await?.is_none() => {
                    bail!(Lost(sequence - 1))
                }
                _ => Err(unanswered(error)),
            }
        };
        patiently(attempt).await
    }

    /// `None` says that the publisher has let go of the slot.
    pub async fn broadcast(&self, note: Option<&Note>) {
        let json = serde_json::to_vec(&note).expect("a note has only string keys");
        let sending = async {
            self.client.publish(self.subject("live.note"), json.into()).await.ok()?;
            if note.is_none() {
                self.client.flush().await.ok()?;
            }
            Some(())
        };
        let _ = tokio::time::timeout(REQUEST_TIMEOUT, sending).await;
    }

    pub async fn listen(&self) -> Result<Broadcasts> {
        Ok(Broadcasts(self.client.subscribe(self.subject("live.*")).await?))
    }

    /// Another database's log gets longer, since its instances may be in the middle of a take-over.
    pub async fn has_a_publisher(&self, is_foreign: bool) -> Result<bool> {
        let patience = if is_foreign { 10 * MISSED } else { MISSED };
        Ok(self.listen().await?.next(patience).await?.is_some())
    }
}

fn checked(payload: Bytes, sequence: u64) -> Result<Option<Message>> {
    Ok(Message::decode(payload)?.filter(|message| message.header.sequence == sequence))
}

impl Broadcasts {
    /// Safe to cancel. `None` if nothing comes in that time.
    pub async fn next(&mut self, patience: Duration) -> Result<Option<Broadcast>> {
        let Ok(heard) = tokio::time::timeout(patience, self.0.next()).await else {
            return Ok(None);
        };
        let heard = heard.ok_or_else(|| unanswered("the connection has ended"))?;
        if heard.subject.ends_with(".log") {
            return Ok(Message::decode(heard.payload)?.map(Broadcast::Message));
        }
        let note = serde_json::from_slice::<Option<Note>>(&heard.payload).ok();
        Ok(note.map(|note| note.map_or(Broadcast::Resigned, Broadcast::Note)))
    }
}
