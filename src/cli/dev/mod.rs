//! `pgwake dev`: a private Postgres, the demo and the server, with no set-up.

mod binaries;
mod cluster;
mod demo;
mod operator;
mod secret;

use super::serve::{DEFAULT_SLOT, Listen};
use super::store::DEFAULT_RETENTION;
use super::tail::DEFAULT_URL;
use crate::access::{DEFAULT_ROLE_CLAIM, Gate, Parties, TokenRoles, Verifier};
use crate::catalog::install;
use crate::limits::Limits;
use crate::log::embedded::Folder;
use crate::postgres::{Database, Session};
use crate::replication::Store;
use crate::server::{self, Config, Origins};
use anyhow::{Context, Result};
use cluster::Cluster;
use operator::Operator;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(after_help = "Data lasts between runs; delete the folder to start again.")]
pub struct Options {
    #[command(flatten)]
    listen: Listen,
    /// Where to keep the database and the log [default: pgwake/dev in your user's data folder]
    #[arg(long, value_name = "DIR", env = "PGWAKE_DATA_DIR")]
    data_dir: Option<PathBuf>,
    /// The folder with initdb and postgres, or the word `download` [default: found on this machine, else downloaded]
    #[arg(long, value_name = "DIR", env = "PGWAKE_PG_BIN")]
    pg_bin: Option<PathBuf>,
    #[command(flatten)]
    limits: Limits,
}

pub async fn run(options: Options) -> Result<()> {
    let stop = super::stop_on_signal()?;
    let data_dir = options.data_dir.or_else(|| Some(dirs::data_local_dir()?.join("pgwake/dev")));
    let data_dir =
        std::path::absolute(data_dir.context("you have no home folder; give --data-dir")?)?;
    let origins = Origins::new(&options.listen.allow_origin)?;
    let listener = server::bind("--listen", &options.listen.listen).await?;
    let folder = Folder::lock(&data_dir.join("log"))?;
    let secret = secret::read_or_create(&data_dir)?;
    let verifier = Verifier::new(Some(secret.clone()), None, Parties::default())?;
    let roles = vec![demo::ROLE.to_owned()];
    let token_roles = TokenRoles { names: roles.clone(), claim: DEFAULT_ROLE_CLAIM.into() };
    let gate = Gate::new(Some(demo::ROLE.into()), token_roles, roles, verifier)?;

    let home = data_dir.join("postgres");
    let operator = Operator::new(&home)?;
    let finding = binaries::find(options.pg_bin, Cluster::version_in(&home), &operator);
    let Some(bin) = stop.run_until_cancelled(finding).await.transpose()? else { return Ok(()) };
    let mut cluster = Cluster::start(&bin, &home, &operator).await?;

    let url = cluster.url.clone();
    let serving = async {
        let database = Database::parse_exactly(&url)?;
        prepare(&database, &data_dir).await?;
        let config = Config {
            database,
            slot: DEFAULT_SLOT.into(),
            scratch: folder.scratch(),
            store: Store::Embedded(folder, DEFAULT_RETENTION),
            drain_time: std::time::Duration::ZERO,
            gate,
            origins,
            limits: options.limits,
            admin: None,
            site: Some(demo::site(secret)),
        };
        server::run(config, listener, stop, |address| print_welcome(address, &url, &bin, &data_dir))
            .await
    };
    let outcome = tokio::select! {
        outcome = serving => outcome,
        error = cluster.ended() => Err(error),
    };
    cluster.stop().await;
    outcome
}

async fn prepare(database: &Database, data_dir: &Path) -> Result<()> {
    let session = Session::open(database).await?;
    install::install(&session).await?;
    demo::load_schema(&session, data_dir).await
}

fn print_welcome(mut address: SocketAddr, database_url: &str, bin: &Path, data_dir: &Path) {
    // A browser cannot open "every address".
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let socket = format!("ws://{address}/sync");
    let url_flag = if socket == DEFAULT_URL { String::new() } else { format!(" --url {socket}") };
    let pgwake = as_typed("pgwake", std::env::current_exe().ok());
    let psql = as_typed("psql", Some(bin.join("psql")));
    let secret_file = quoted(&secret::path_in(data_dir)).unwrap_or_else(|| "FILE".into());
    println!(
        "\npgwake is running. Ctrl-C stops it.\n\n  \
         Demo       http://{address}/\n  \
         WebSocket  {socket}\n  \
         Data       {}\n\n\
         In a second terminal, watch transactions:\n\n  \
         {pgwake} tail{url_flag}\n\n\
         In a third, make one:\n\n  \
         {psql} {database_url} -c \"insert into task (title) values ('Hello')\"\n\n\
         To sign in as a user, make a token for AUTH or for `tail --token`:\n\n  \
         {pgwake} token --sub ann --jwt-secret-file {secret_file}\n",
        data_dir.display()
    );
}

/// The bare name if PATH has it, else the full path, quoted for a shell.
fn as_typed(name: &str, path: Option<PathBuf>) -> String {
    let path = path.filter(|_| which::which(name).is_err());
    path.and_then(|path| quoted(&path)).unwrap_or_else(|| name.into())
}

fn quoted(path: &Path) -> Option<String> {
    Some(shlex::try_quote(path.to_str()?).ok()?.into_owned())
}
