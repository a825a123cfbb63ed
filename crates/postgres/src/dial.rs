//! From a connection string to an open, and perhaps encrypted, byte stream.

use super::address::{self, Address, Stream};
use super::conninfo::ConnInfo;
use super::outage::{Standby, Unreachable, is_away};
use super::passfile::Passfile;
use super::require_auth::RequireAuth;
use super::ssl_mode::SslMode;
use super::{sqlstate, tls};
use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytes::BytesMut;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::OnceCell;
pub use tokio_postgres::config::ChannelBinding;
use tokio_postgres::error::SqlState;
use tokio_rustls::TlsConnector;

pub const POOLER_HINT: &str = "if this address is a connection pooler such as PgBouncer, connect to \
    Postgres directly instead: replication does not pass through this one";

/// An open stream on which nothing but TLS has been negotiated.
pub struct Link {
    pub stream: Box<dyn Stream>,
    /// The hash that ties a SCRAM exchange to this TLS session.
    pub certificate_hash: Option<Vec<u8>>,
    /// For this host, which a password file may tell from the others.
    pub password: Option<Vec<u8>>,
}

/// Where a database is and how to log in. Has no `Debug`, since it holds the password.
pub struct Database {
    pub user: String,
    pub dbname: String,
    pub application_name: String,
    pub channel_binding: ChannelBinding,
    /// The user's own.
    pub(super) options: String,
    /// Set once a pooler in front of it has shown that it gives each session a connection of its own.
    pub(super) keeps_sessions: OnceCell<()>,
    password: Option<String>,
    passfile: Option<PathBuf>,
    require_auth: Option<RequireAuth>,
    addresses: Vec<Address>,
    ssl_mode: SslMode,
    tls: TlsConnector,
    pub(super) timeout: Duration,
}

impl Database {
    /// libpq's variables, such as `PGPASSWORD`, fill in what the string leaves out.
    pub fn parse(connection_string: &str) -> Result<Database> {
        let info = ConnInfo::parse(connection_string, |variable| std::env::var(variable).ok())?;
        let mut database = Database::new(info)?;
        database.passfile = database.passfile.or_else(|| Some(dirs::home_dir()?.join(".pgpass")));
        Ok(database)
    }

    /// For a database of our own, to which the user's variables do not apply.
    pub fn parse_exactly(connection_string: &str) -> Result<Database> {
        Database::new(ConnInfo::parse(connection_string, |_| None)?)
    }

    fn new(info: ConnInfo) -> Result<Database> {
        let user = match info.get("user") {
            Some(user) => user.to_owned(),
            None => {
                let account = nix::unistd::User::from_uid(nix::unistd::geteuid())?;
                account.context("the connection string names no user")?.name
            }
        };
        let ssl_mode = SslMode::of(&info)?;
        let seconds = info.get("connect_timeout").unwrap_or("10").parse::<u32>();
        let seconds = seconds.ok().context("connect_timeout must be a number of seconds")?;
        Ok(Database {
            dbname: info.get("dbname").unwrap_or(&user).to_owned(),
            user,
            application_name: info.get("application_name").unwrap_or("pgwake").to_owned(),
            options: info.get("options").unwrap_or_default().to_owned(),
            keeps_sessions: OnceCell::new(),
            channel_binding: match info.get("channel_binding") {
                Some("disable") => ChannelBinding::Disable,
                Some("prefer") | None => ChannelBinding::Prefer,
                Some("require") => ChannelBinding::Require,
                Some(_) => bail!("channel_binding must be disable, prefer or require"),
            },
            password: info.get("password").map(str::to_owned),
            passfile: info.get("passfile").map(PathBuf::from),
            require_auth: info.get("require_auth").map(RequireAuth::parse).transpose()?,
            addresses: address::all_of(&info)?,
            tls: Arc::new(tls::client_config(&info, ssl_mode)?).into(),
            ssl_mode,
            timeout: Duration::from_secs(if seconds == 0 { u32::MAX } else { seconds }.into()),
        })
    }

    pub fn is_on_a_socket(&self) -> bool {
        self.addresses.iter().all(|address| matches!(address, Address::Unix { .. }))
    }

    /// Tries each address, with and without TLS as `sslmode` allows, until `log_in` succeeds.
    pub async fn dial<T, Login>(&self, log_in: impl Fn(Link) -> Login) -> Result<T>
    where
        Login: Future<Output = Result<T>>,
    {
        let mut failures = Vec::new();
        for address in &self.addresses {
            match self.dial_address(address, &log_in).await {
                Ok(connection) => return Ok(connection),
                Err(error) => {
                    failures.push(error.context(format!("cannot connect to Postgres at {address}")))
                }
            }
        }
        // A refusal needs a person whatever the other hosts do. A standby's primary may yet come up.
        let telling =
            failures.into_iter().max_by_key(|error| (!error.is::<Standby>(), !is_away(error)));
        Err(telling.unwrap_or_else(|| anyhow!("the connection string names no host")))
    }

    async fn dial_address<T, Login>(
        &self,
        address: &Address,
        log_in: impl Fn(Link) -> Login,
    ) -> Result<T>
    where
        Login: Future<Output = Result<T>>,
    {
        let password = self.password_for(address);
        let trying = self.try_address(address, password.as_ref().ok(), log_in);
        let error = match tokio::time::timeout(self.timeout, trying).await {
            Ok(Ok(connection)) => return Ok(connection),
            Ok(Err(error)) => error,
            Err(_) => return Err(self.silence()),
        };
        Err(match (sqlstate(&error), password, &self.passfile) {
            (Some(&SqlState::PROTOCOL_VIOLATION), ..) => anyhow!("{error}; {POOLER_HINT}"),
            (Some(&SqlState::INVALID_PASSWORD), Err(why), _) => error.context(format!(
                "it wants a password, in the connection string, PGPASSWORD or a password file ({why:#})"
            )),
            (Some(&SqlState::INVALID_PASSWORD), Ok(password), Some(file)) if self.password.is_none() => {
 let remark = if password.trim_ascii() == password { "" } else { ", which starts or ends with white space" };
                error.context(format!("with the password from {}{remark}", file.display()))
            }
            _ => error,
        })
    }

    pub(super) fn silence(&self) -> Error {
        Unreachable(format!("no answer in {} s", self.timeout.as_secs())).into()
    }

    /// The file is read each time, so that a password can be changed under a running server.
    fn password_for(&self, address: &Address) -> Result<Vec<u8>> {
        if let Some(password) = &self.password {
            return Ok(password.clone().into());
        }
        let file = self.passfile.as_ref().context("none is named")?;
        let (hosts, port) = address.names();
        let found = Passfile::read(file)
            .and_then(|passfile| passfile.find(&hosts, port, &self.dbname, &self.user));
        found.with_context(|| file.display().to_string())
    }

    async fn try_address<T, Login>(
        &self,
        address: &Address,
        password: Option<&Vec<u8>>,
        log_in: impl Fn(Link) -> Login,
    ) -> Result<T>
    where
        Login: Future<Output = Result<T>>,
    {
        let (name, attempts) = match address {
            Address::Tcp { name, .. } => (name.as_str(), self.ssl_mode.attempts()),
            Address::Unix { .. } => ("", SslMode::Disable.attempts()),
        };
        let mut first_failure = None;
        for &encrypted in attempts {
            let mut stream = address.open().await?;
            let link = if encrypted && offers_tls(&mut stream).await? {
                self.encrypt(stream, name).await
            } else {
                let required = encrypted && self.ssl_mode > SslMode::Prefer;
                ensure!(!required, "the server offers no TLS; turn on its `ssl` setting");
                Ok((stream, None))
            };
            let error = match link {
                Err(error) => error,
                Ok((stream, certificate_hash)) => match log_in(Link {
                    stream: self.guarded(stream),
                    certificate_hash,
                    password: password.cloned(),
                })
                .await
                {
                    // pg_hba.conf may have another line for the other kind of link.
                    Err(error)
                        if sqlstate(&error)
                            == Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) =>
                    {
                        error
                    }
                    outcome => return outcome,
                },
            };
            first_failure.get_or_insert(error);
        }
        Err(first_failure.expect("every sslmode makes an attempt"))
    }

    fn guarded(&self, stream: Box<dyn Stream>) -> Box<dyn Stream> {
        match &self.require_auth {
            Some(required) => required.watch(stream),
            None => stream,
        }
    }

    /// Also returns the certificate's hash.
    async fn encrypt(
        &self,
        stream: Box<dyn Stream>,
        host: &str,
    ) -> Result<(Box<dyn Stream>, Option<Vec<u8>>)> {
        let stream = match self.tls.connect(host.to_owned().try_into()?, stream).await {
            Ok(stream) => stream,
            Err(error) if error.kind() != ErrorKind::InvalidData => {
                return Err(Error::new(error).context("TLS failed"));
            }
            Err(error) => bail!(
                "TLS failed: {error}; check that sslrootcert names the server's authority, and that \
                 the server has an X.509 version 3 certificate for this host"
            ),
        };
        let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
        let certificate_hash = certificate
            .filter(|_| self.channel_binding != ChannelBinding::Disable)
            .and_then(|certificate| tls::end_point_hash(certificate));
        Ok((Box::new(stream), certificate_hash))
    }
}

async fn offers_tls(stream: &mut Box<dyn Stream>) -> Result<bool> {
    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    match stream.read_u8().await? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => bail!("what answers there is not Postgres; check the port"),
    }
}
