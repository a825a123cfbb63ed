//! The replication connection. tokio-postgres has no CopyBoth mode, so this speaks the protocol.

use super::pgoutput::{self, Malformed};
use crate::catalog::TableOid;
use crate::postgres::{ServerError, Stream};
use crate::protocol::Lsn;
use anyhow::{Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use futures::FutureExt;
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_postgres::error::SqlState;

/// Postgres speaks at least twice in this time, however long it decodes.
pub const SENDER_TIMEOUT: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 256 << 10;
const COPY_BOTH_RESPONSE: u8 = b'W';
const COPY_DATA: u8 = b'd';
/// The header of `CopyData`, and that of the WAL data in it.
const DATA_STARTS_AT: usize = 5 + 25;

pub enum Event {
    Data {
        sent: jiff::Timestamp,
        message: Bytes,
    },
    /// A change that was too large to take in.
    Oversized(TableOid),
    /// Between transactions, it says that every commit up to `lsn` has been sent.
    Keepalive {
        lsn: Lsn,
        wants_reply: bool,
    },
}

pub struct Connection {
    pub receiver: Receiver,
    pub sender: Sender,
}

pub struct Receiver {
    stream: ReadHalf<Box<dyn Stream>>,
    buffer: BytesMut,
    /// What has yet to arrive of an oversized change.
    to_discard: usize,
}

pub struct Sender(WriteHalf<Box<dyn Stream>>);

impl Connection {
    /// On a stream that has yet to log in.
    pub(super) fn over(stream: Box<dyn Stream>) -> Connection {
        let (stream, writing) = tokio::io::split(stream);
        Connection {
            receiver: Receiver { stream, buffer: BytesMut::new(), to_discard: 0 },
            sender: Sender(writing),
        }
    }

    /// Streams from wherever the slot was last confirmed.
    pub async fn start(&mut self, slot: &str) -> Result<()> {
        let command = format!(
            "START_REPLICATION SLOT \"{slot}\" LOGICAL 0/0 (proto_version '1', publication_names 'pgwake')"
        );
        self.sender.send(|out| frontend::query(&command, out)).await?;
        let receiver = &mut self.receiver;
        loop {
            match Header::parse(&receiver.buffer)? {
                Some(header)
                    if header.tag() == COPY_BOTH_RESPONSE
                        && receiver.buffer.len() > header.len() as usize =>
                {
                    receiver.buffer.advance(1 + header.len() as usize);
                    return Ok(());
                }
                _ if receiver.buffered_message()?.is_some() => {}
                _ => drop(receiver.fill().await?),
            }
        }
    }
}

impl Receiver {
    /// Safe to cancel. Returns how many bytes came.
    pub async fn fill(&mut self) -> Result<usize> {
        if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 4 {
            self.buffer.reserve(READ_BYTES);
        }
        let count = self.stream.read_buf(&mut self.buffer).await?;
        ensure!(count > 0, "Postgres closed the replication connection");
        Ok(count)
    }

    /// `None` when what was received has been used up.
    pub fn buffered_event(&mut self, max_change_bytes: usize) -> Result<Option<Event>> {
        loop {
            let discarded = self.to_discard.min(self.buffer.len());
            self.buffer.advance(discarded);
            self.to_discard -= discarded;
            let Some(header) = Header::parse(&self.buffer)? else { return Ok(None) };
            let length = 1 + header.len() as usize;
            if header.tag() == COPY_DATA && length > max_change_bytes {
                let Some(start) = self.buffer.get(DATA_STARTS_AT..DATA_STARTS_AT + 5) else {
                    return Ok(None);
                };
                if let Some(table) = pgoutput::changed_table(start) {
                    self.to_discard = length;
                    return Ok(Some(Event::Oversized(table)));
                }
            }
            match Message::parse(&mut self.buffer)? {
                None => return Ok(None),
                Some(Message::CopyData(data)) => {
                    // Otherwise the buffer would keep a large message's room for good.
                    if length > 4 * READ_BYTES {
                        self.buffer = BytesMut::from(&self.buffer[..]);
                    }
                    return Ok(Some(event(data.into_bytes())?));
                }
                Some(Message::ErrorResponse(body)) => bail!(server_error(&body)?),
                Some(Message::CopyDone | Message::CommandComplete(_)) => {
                    bail!("Postgres ended the replication stream")
                }
                Some(_) => {}
            }
        }
    }

    /// The end of the next commit, if it has arrived.
    pub fn next_commit_end(&mut self) -> Option<Lsn> {
        // A failure comes again at the next read.
        let _ = self.fill().now_or_never();
        let mut rest = &self.buffer[..];
        loop {
            let length = 1 + Header::parse(rest).ok()??.len() as usize;
            let message = rest.split_off(..length)?;
            if let (COPY_DATA, Some(data @ [b'C', ..])) =
                (message[0], message.get(DATA_STARTS_AT..))
                && let Ok(pgoutput::Message::Commit { end }) = pgoutput::decode(data)
            {
                return Some(end);
            }
        }
    }

    fn buffered_message(&mut self) -> Result<Option<Message>> {
        loop {
            match Message::parse(&mut self.buffer)? {
                Some(Message::ErrorResponse(body)) => bail!(server_error(&body)?),
                Some(Message::NoticeResponse(_)) => {}
                other => return Ok(other),
            }
        }
    }

    pub(super) async fn message(&mut self) -> Result<Message> {
        loop {
            match self.buffered_message()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            };
        }
    }
}

impl Sender {
    /// Lets Postgres discard the WAL up to `lsn`. Zero confirms nothing.
    pub async fn confirm(&mut self, lsn: Lsn, wants_reply: bool) -> Result<()> {
        let mut status = vec![b'r'];
        // Written, flushed, applied.
        [lsn; 3].iter().for_each(|lsn| status.put_u64(lsn.0));
        status.put_i64(
            jiff::Timestamp::now().as_microsecond() - pgoutput::timestamp(0)?.as_microsecond(),
        );
        status.put_u8(wants_reply.into());
        self.send(|out| frontend::CopyData::new(status.as_slice()).map(|data| data.write(out)))
            .await
    }

    pub async fn terminate(&mut self) -> Result<()> {
        let terminate = |out: &mut BytesMut| {
            frontend::terminate(out);
            Ok(())
        };
        self.send(terminate).await
    }

    pub(super) async fn send(
        &mut self,
        write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
    ) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.0.write_all(&message).await?;
        Ok(self.0.flush().await?)
    }
}

fn event(mut data: Bytes) -> Result<Event, Malformed> {
    match data.try_get_u8()? {
        b'w' => {
            let (_start, _end, sent) =
                (data.try_get_u64()?, data.try_get_u64()?, data.try_get_i64()?);
            Ok(Event::Data { sent: pgoutput::timestamp(sent)?, message: data })
        }
        b'k' => {
            let (lsn, _sent) = (Lsn(data.try_get_u64()?), data.try_get_i64()?);
            Ok(Event::Keepalive { lsn, wants_reply: data.try_get_u8()? != 0 })
        }
        _ => Err(Malformed),
    }
}

fn server_error(body: &ErrorResponseBody) -> Result<ServerError> {
    let field = |tag: u8| -> Result<Option<String>> {
        let found = body.fields().find(|field| Ok(field.type_() == tag))?;
        Ok(found.map(|field| String::from_utf8_lossy(field.value_bytes()).into()))
    };
    Ok(ServerError {
        code: SqlState::from_code(&field(b'C')?.unwrap_or_default()),
        message: field(b'M')?.unwrap_or_default(),
        hint: field(b'H')?,
        is_raised: false,
        has_position: false,
    })
}
