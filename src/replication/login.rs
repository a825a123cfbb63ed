//! Logs a replication connection in, and runs the commands that come before its stream.

use super::pgoutput::Malformed;
use super::wire::Connection;
use crate::postgres::pinned::{Finding, Settings};
use crate::postgres::{ChannelBinding, Database, Link, Standby};
use anyhow::{Context, Result, bail, ensure};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use std::time::Duration;

impl Connection {
    /// Postgres ends it, and so frees the slot, once it has not heard from us for `timeout`.
    pub async fn open(database: &Database, timeout: Duration) -> Result<Connection> {
        database.dial(|link| Connection::log_in(link, database, timeout)).await
    }

    async fn log_in(
        Link { stream, certificate_hash, password }: Link,
        database: &Database,
        timeout: Duration,
    ) -> Result<Connection> {
        let mut connection = Connection::over(stream);
        let timeout = timeout.as_millis().to_string();
        let own = [("idle_in_transaction_session_timeout", "0"), ("wal_sender_timeout", &timeout)];
        let settings = Settings::new(database, &own);
        let options = settings.options();
        let parameters = [
            ("user", database.user.as_str()),
            ("database", &database.dbname),
            ("replication", "database"),
            ("application_name", &database.application_name),
            ("client_encoding", "UTF8"),
            ("options", &options),
        ];
        connection.sender.send(|out| frontend::startup_message(parameters, out)).await?;
        connection.authenticate(database, password, certificate_hash).await?;
        let mut is_sql_ascii = false;
        loop {
            match connection.receiver.message().await? {
                Message::ParameterStatus(status) if status.name()? == "in_hot_standby" => {
                    ensure!(status.value()? != "on", Standby);
                }
                Message::ParameterStatus(status) if status.name()? == "server_encoding" => {
                    is_sql_ascii = status.value()? == "SQL_ASCII";
                }
                Message::ReadyForQuery(_) => break,
                _ => {}
            }
        }
        // No pooler can share a replication connection, so what is set on it stays.
        if !Finding::of(connection.command(&settings.check()).await?)?.is_complete() {
            connection.command(&settings.assignments()?).await?;
            Finding::of(connection.command(&settings.check()).await?)?.require_complete()?;
        }
        // Otherwise Postgres would fail on a value that is not UTF-8, and never get past it.
        if is_sql_ascii {
            connection.command("SET client_encoding = 'SQL_ASCII'").await?;
        }
        Ok(connection)
    }

    async fn authenticate(
        &mut self,
        database: &Database,
        password: Option<Vec<u8>>,
        certificate_hash: Option<Vec<u8>>,
    ) -> Result<()> {
        let password = || password.as_deref().context("the server wants a password");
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
}
