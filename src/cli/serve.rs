use super::DatabaseOption;
use super::store::StoreOptions;
use crate::access::{ClaimSetting, DEFAULT_ROLE_CLAIM, Gate, TokenRoles};
use crate::limits::Limits;
use crate::server::{self, Config};
use anyhow::{Context, Result, ensure};
use pgwake_serving::http::{Listener, bind};
use pgwake_serving::options::{Listen, TlsOptions, TokenOptions, tidy};
use pgwake_serving::origin::Origins;

pub const DEFAULT_SLOT: &str = "pgwake";

#[derive(clap::Args)]
pub struct SlotOption {
    /// The replication slot, which `serve` makes if it is missing; each instance needs its own, unless they share a --log
    #[arg(long, value_name = "NAME", env = "PGWAKE_SLOT", default_value = DEFAULT_SLOT, value_parser = slot_name)]
    pub slot: String,
}

#[derive(clap::Args)]
pub struct RoleOptions {
    /// The Postgres role of connections that send no token
    #[arg(long, value_name = "ROLE", env = "PGWAKE_ANON_ROLE")]
    anon_role: Option<String>,
    /// The Postgres role of connections with a token. Repeatable: a token's --role-claim picks one, else the first
    #[arg(long, value_name = "ROLE", env = "PGWAKE_ROLE", value_delimiter = ',')]
    role: Vec<String>,
}

impl RoleOptions {
    /// The anonymous one, and those for tokens.
    pub fn tidied(self) -> (Option<String>, Vec<String>) {
        (tidy(self.anon_role).pop(), tidy(self.role))
    }
}

#[derive(clap::Args)]
pub struct RoleClaimOption {
    /// The claim that holds a token's Postgres role, such as pg_role or app_metadata.role
    #[arg(long, value_name = "NAME", env = "PGWAKE_ROLE_CLAIM", default_value = DEFAULT_ROLE_CLAIM)]
    role_claim: String,
}

impl RoleClaimOption {
    pub fn tidied(self) -> String {
        tidy([self.role_claim]).pop().unwrap_or_else(|| DEFAULT_ROLE_CLAIM.into())
    }
}

#[derive(clap::Args)]
pub struct SettingsOption {
    /// Set a Postgres setting from a token's claim, as in app.tenant_id=org, for reads and writes. Repeatable
    #[arg(long, value_name = "SETTING=CLAIM", env = "PGWAKE_CLAIM_SETTING", value_delimiter = ',')]
    claim_setting: Vec<String>,
}

impl SettingsOption {
    pub fn parse(self) -> Result<Vec<ClaimSetting>> {
        let parse = |text: String| text.parse().with_context(|| format!("--claim-setting {text}"));
        tidy(self.claim_setting).into_iter().map(parse).collect()
    }
}

#[derive(clap::Args)]
#[command(
    after_help = "Give --anon-role, or --role with --jwt-secret or with --jwks-url and --jwt-issuer, or both.\n\
    Example: pgwake serve --data-dir ./pgwake-data --anon-role web"
)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseOption,
    #[command(flatten)]
    store: StoreOptions,
    #[command(flatten)]
    listen: Listen,
    #[command(flatten)]
    tls: TlsOptions,
    #[command(flatten)]
    roles: RoleOptions,
    #[command(flatten)]
    role_claim: RoleClaimOption,
    #[command(flatten)]
    settings: SettingsOption,
    #[command(flatten)]
    tokens: TokenOptions,
    /// A role that may replay from any retained LSN, as `tail --from` does, and so see deleted rows. Repeatable
    #[arg(long, value_name = "ROLE", env = "PGWAKE_REPLAY_ROLE", value_delimiter = ',')]
    replay_role: Vec<String>,
    #[command(flatten)]
    slot: SlotOption,
    /// Over how long clients are sent away on SIGTERM; 0s suits an instance that has no peers
    #[arg(long, value_name = "TIME", env = "PGWAKE_DRAIN_TIME", default_value = "3s")]
    drain_time: humantime::Duration,
    /// Where to serve /metrics, such as 127.0.0.1:9187; keep it from clients
    #[arg(long, value_name = "ADDR", env = "PGWAKE_ADMIN_LISTEN")]
    admin_listen: Option<String>,
    /// Threads that serve connections [default: one for each core but one]
    #[arg(long, value_name = "COUNT", env = "PGWAKE_THREADS", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    #[command(flatten)]
    limits: Limits,
}

fn slot_name(name: &str) -> Result<String> {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    ensure!(
        (1..64).contains(&name.len()) && name.bytes().all(is_allowed),
        "use up to 63 of a-z, 0-9 and _"
    );
    Ok(name.into())
}

pub async fn run(options: Options) -> Result<()> {
    let stop = super::stop_on_signal()?;
    ensure!(options.drain_time.as_secs() <= 3600, "--drain-time must be at most 1h");
    let (anon_role, names) = options.roles.tidied();
    let token_roles = TokenRoles { names, claim: options.role_claim.tidied() };
    let (replay_roles, verifier) = (tidy(options.replay_role), options.tokens.start_verifier()?);
    let gate = Gate::new(anon_role, token_roles, replay_roles, verifier)?;
    let gate = gate.with_settings(options.settings.parse()?)?;
    let (origins, database) =
        (Origins::new(&options.listen.allow_origin)?, options.database.parse()?);
    let tls = options.tls.acceptor()?;
    let (store, scratch) = options.store.open(&options.slot.slot).await?;
    let config = Config {
        gate,
        origins,
        database,
        slot: options.slot.slot,
        store,
        scratch,
        drain_time: options.drain_time.into(),
        limits: options.limits,
        admin: match tidy(options.admin_listen).pop() {
            Some(address) => Some(bind("--admin-listen", &address).await?),
            None => None,
        },
        site: None,
    };
    let scheme = if tls.is_some() { "wss" } else { "ws" };
    let listener = Listener { tls, ..bind("--listen", &options.listen.listen).await? };
    server::run(config, listener, stop, |address, _| {
        tracing::info!("serving {scheme}://{address}/sync")
    })
    .await
}
