//! Where NATS is, and logging in to it. No error repeats the address, which may hold a password.

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerAddr, ServerInfo};
use percent_encoding::percent_decode_str;
use std::time::Duration;

/// A server that has gone silent is left after about three of these.
const PING_INTERVAL: Duration = Duration::from_secs(1);
/// What is dropped beyond this many messages is fetched from the stream.
const UNREAD_MESSAGES: usize = 128;

pub struct Address {
    servers: Vec<ServerAddr>,
    /// The content of a `.creds` file.
    credentials: Option<String>,
}

impl Address {
    /// Takes URLs with commas between them.
    pub fn parse(urls: &str, credentials: Option<String>) -> Result<Address> {
        let server = |url: &str| {
            let has_scheme = url.starts_with("nats://") || url.starts_with("tls://");
            let server: ServerAddr = url.parse().ok().filter(|_| has_scheme)?;
            let url = server.clone().into_inner();
            let is_bare =
                matches!(url.path(), "" | "/") && url.query().or(url.fragment()).is_none();
            (is_bare && !server.host().is_empty()).then_some(server)
        };
        let urls = urls.split(',').map(str::trim).filter(|url| !url.is_empty());
        let servers = urls.map(server).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty());
        let servers = servers.context(
            "--log takes nats://HOST:4222 or tls://HOST:4222, or several of them with commas between; \
             percent-encode any , / ? # or @ in a password. (PGWAKE_LOG sets how much is logged.)",
        )?;
        Ok(Address { servers, credentials })
    }

    pub async fn connect(&self) -> Result<Client> {
        let options = (self.login()?.name("pgwake"))
            .require_tls(self.servers.iter().any(ServerAddr::tls_required))
            .ping_interval(PING_INTERVAL)
            .connection_timeout(Duration::from_secs(2))
            .reconnect_delay_callback(|tries| Duration::from_millis(50 * tries.min(20) as u64))
            .subscription_capacity(UNREAD_MESSAGES)
            .event_callback(async |event| match event {
                Event::Connected => tracing::info!("connected to NATS"),
                Event::Disconnected => {
                    tracing::warn!("lost the connection to NATS; trying each of its nodes")
                }
                Event::ServerError(error) => tracing::warn!("NATS says: {error}"),
                _ => {}
            });
        let client = options.connect(self.servers.as_slice()).await.map_err(|error| {
            let hosts = Vec::from_iter(self.servers.iter().map(|server| format!("{}:{}", server.host(), server.port())));
            let has_login = self.credentials.is_some() || self.servers.iter().any(ServerAddr::has_user_pass);
            let cause = match error.kind() {
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation if has_login => {
                    "it refuses this login".into()
                }
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation => {
                    "it wants a login; give nats://USER:PASSWORD@HOST, nats://TOKEN@HOST or --log-credentials".into()
                }
                _ => format!("{error}; check --log, which starts with tls:// only for a server that has TLS"),
            };
            anyhow!("cannot connect to NATS at {}: {cause}", hosts.join(", "))
        })?;
        let ServerInfo { version, jetstream, cluster, .. } = client.server_info();
        ensure!(
            client.is_server_compatible(2, 9, 0),
            "this is NATS {version}; pgwake needs 2.9 or later"
        );
        // In a cluster, other nodes may have it.
        ensure!(
            jetstream || cluster.is_some(),
            "this NATS has no JetStream; start it with --jetstream"
        );
        Ok(client)
    }

    /// The first login that a URL has is for all of them.
    fn login(&self) -> Result<ConnectOptions> {
        let decoded = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let in_url =
            self.servers.iter().find_map(|server| Some((server.username()?, server.password())));
        Ok(match (in_url, &self.credentials) {
            (Some(_), Some(_)) => {
                bail!("--log has a login, and so has --log-credentials; keep one")
            }
            (Some((user, Some(password))), None) => {
                ConnectOptions::with_user_and_password(decoded(user), decoded(password))
            }
            (Some((token, None)), None) => ConnectOptions::with_token(decoded(token)),
            (None, Some(credentials)) => {
                ConnectOptions::with_credentials(credentials).ok().context(
                    "--log-credentials must be a .creds file, with a user's JWT and its seed",
                )?
            }
            (None, None) => ConnectOptions::new(),
        })
    }
}
