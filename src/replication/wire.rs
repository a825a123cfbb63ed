//! The replication connection. tokio-postgres has no CopyBoth mode, so this speaks the protocol.

use super::pgoutput::{self, Malformed};
use crate::postgres::{
    ChannelBinding, Database, Link, STANDBY_REFUSAL, ServerError, Stream, late_settings,
};
use crate::protocol::Lsn;
use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio_postgres::error::SqlState;

/// Postgres speaks at least twice in this time, however long it decodes.
pub const SENDER_TIMEOUT: Duration = Duration::from_secs(60);
const READ_BYTES: usize = 256 << 10;
const COPY_BOTH_RESPONSE: u8 = b'W';

pub enum Event {
    Data {
        sent: jiff::Timestamp,
        message: Bytes,
    },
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
}

pub struct Sender(WriteHalf<Box<dyn Stream>>);

impl Connection {
    /// Postgres ends it, and so frees the slot, once it has not heard from us for `timeout`.
    pub async fn open(database: &Database, timeout: Duration) -> Result<Connection> {
        database.dial(|link| Connection::log_in(link, database, timeout)).await
    }

    async fn log_in(
        Link { stream, certificate_hash }: Link,
        database: &Database,
        timeout: Duration,
    ) -> Result<Connection> {
        let (stream, writing) = tokio::io::split(stream);
        let mut connection = Connection {
            receiver: Receiver { stream, buffer: BytesMut::new() },
            sender: Sender(writing),
        };
        let options = format!("{} -c wal_sender_timeout={}", database.options, timeout.as_millis());
        let parameters = [
            ("user", database.user.as_str()),
            ("database", &database.dbname),
            ("replication", "database"),
            ("application_name", &database.application_name),
            ("client_encoding", "UTF8"),
            ("options", &options),
        ];
        connection.sender.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.authenticate(database, certificate_hash).await?;
        let mut settings = Vec::new();
        loop {
            match connection.receiver.message().await? {
                Message::ParameterStatus(status) if status.name()? == "in_hot_standby" => {
                    ensure!(status.value()? != "on", STANDBY_REFUSAL);
                }
                Message::ParameterStatus(status) if status.name()? == "server_version" => {
                    settings.extend(late_settings(status.value()?));
                }
                // Otherwise Postgres would fail on a value that is not UTF-8, and never get past it.
                Message::ParameterStatus(status)
                    if (status.name()?, status.value()?) == ("server_encoding", "SQL_ASCII") =>
                {
                    settings.push("SET client_encoding = 'SQL_ASCII'");
                }
                Message::ReadyForQuery(_) => break,
                _ => {}
            }
        }
        for setting in settings {
            connection.command(setting).await?;
        }
        Ok(connection)
    }

    async fn authenticate(
        &mut self,
        database: &Database,
        certificate_hash: Option<Vec<u8>>,
    ) -> Result<()> {
        let password = || {
            database.password.as_deref().map(str::as_bytes).context("the server wants a password")
        };
        let request = self.receiver.message().await?;
        let offers_binding = match &request {
            Message::AuthenticationSasl(body) => {
                body.mechanisms().any(|name| Ok(name == sasl::SCRAM_SHA_256_PLUS))?
            }
            _ => false,
        };
        ensure!(
            database.channel_binding != ChannelBinding::Require
                || (offers_binding && certificate_hash.is_some()),
            "channel_binding=require needs SCRAM over TLS, with a certificate signed by RSA PKCS#1 or ECDSA"
        );
        let answer = match request {
            Message::AuthenticationOk => return Ok(()),
            Message::AuthenticationCleartextPassword => password()?.to_vec(),
            Message::AuthenticationMd5Password(body) => {
                md5_hash(database.user.as_bytes(), password()?, body.salt()).into()
            }
            Message::AuthenticationSasl(_) => {
                let (mechanism, binding) = match certificate_hash {
                    Some(hash) if offers_binding => {
                        (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                    }
                    Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                    None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                };
                return self.scram(mechanism, sasl::ScramSha256::new(password()?, binding)).await;
            }
            _ => bail!(
                "the server wants a kind of login that pgwake lacks; use scram-sha-256 in pg_hba.conf"
            ),
        };
        self.sender.send(|out| frontend::password_message(&answer, out)).await
    }

    async fn scram(&mut self, mechanism: &str, mut scram: sasl::ScramSha256) -> Result<()> {
        self.sender
            .send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out))
            .await?;
        let Message::AuthenticationSaslContinue(challenge) = self.receiver.message().await? else {
            bail!(Malformed)
        };
        scram.update(challenge.data())?;
        self.sender.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        let Message::AuthenticationSaslFinal(proof) = self.receiver.message().await? else {
            bail!(Malformed)
        };
        Ok(scram.finish(proof.data())?)
    }

    /// Returns the fields of the command's one row.
    pub async fn command(&mut self, command: &str) -> Result<Vec<String>> {
        self.sender.send(|out| frontend::query(command, out)).await?;
        let mut fields = Vec::new();
        loop {
            match self.receiver.message().await? {
                Message::DataRow(row) => {
                    let text = |range: Option<_>| {
                        Ok(String::from_utf8_lossy(&row.buffer()[range.unwrap_or(0..0)]).into())
                    };
                    fields = row.ranges().map(text).collect()?;
                }
                Message::ReadyForQuery(_) => return Ok(fields),
                _ => {}
            }
        }
    }

    /// After a command has failed.
    pub async fn recover(&mut self) -> Result<()> {
        while !matches!(self.receiver.message().await?, Message::ReadyForQuery(_)) {}
        Ok(())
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
    pub fn buffered_event(&mut self) -> Result<Option<Event>> {
        while let Some(message) = self.buffered_message()? {
            match message {
                Message::CopyData(data) => return Ok(Some(event(data.into_bytes())?)),
                Message::CopyDone | Message::CommandComplete(_) => {
                    bail!("Postgres ended the replication stream")
                }
                _ => {}
            }
        }
        Ok(None)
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

    async fn message(&mut self) -> Result<Message> {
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

    async fn send(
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
    })
}
