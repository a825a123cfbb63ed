//! `pgwake dev`: a private Postgres, the demo or an app's own SQL, and the server, with no set-up.

mod binaries;
mod cluster;
mod demo;
mod download;
mod operator;
mod secret;
mod sql_files;
mod types_file;

use super::serve::{DEFAULT_SLOT, RoleOptions, SettingsOption};
use super::store::DEFAULT_RETENTION;
use super::tail::DEFAULT_URL;
use crate::access::{DEFAULT_ROLE_CLAIM, Gate, TokenRoles};
use crate::catalog::install;
use crate::digest::short_digest_of;
use crate::limits::Limits;
use crate::log::embedded::Folder;
use crate::postgres::{Database, Session};
use crate::replication::Store;
use crate::server::{self, Config};
use anyhow::{Context, Result, ensure};
use cluster::Cluster;
use futures::FutureExt;
use futures::future::OptionFuture;
use operator::Operator;
use pgwake_serving::http::bind;
use pgwake_serving::options::Listen;
use pgwake_serving::origin::Origins;
use pgwake_serving::tokens::{Parties, Verifier};
use sql_files::SqlFiles;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

/// For an app that names no roles of its own.
const VISITOR: &str = "
    create role visitor;
    alter default privileges in schema public grant select, insert, update, delete on tables to visitor;
    alter default privileges in schema public grant usage on sequences to visitor";

#[derive(clap::Args)]
#[command(after_help = "Data lasts between runs; delete the folder to start again.")]
pub struct Options {
    #[command(flatten)]
    listen: Listen,
    /// A folder of your own .sql files, in place of the demo; each is applied once, in order, and new ones as they appear
    #[arg(long, value_name = "DIR", env = "PGWAKE_SQL")]
    sql: Option<PathBuf>,
    /// A file of TypeScript types to keep current, as `pgwake types` writes it
    #[arg(long, value_name = "FILE", env = "PGWAKE_TYPES")]
    types: Option<PathBuf>,
    #[command(flatten)]
    roles: RoleOptions,
    #[command(flatten)]
    settings: SettingsOption,
    /// Where to keep the database and the log [default: in your user's data folder, one for each --sql]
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
    let sql = options.sql.as_deref().map(sql_files::folder_at).transpose()?;
    let data_dir = options.data_dir.or_else(|| default_data_dir(sql.as_deref()));
    let data_dir =
        std::path::absolute(data_dir.context("you have no home folder; give --data-dir")?)?;
    let origins = Origins::new(&options.listen.allow_origin)?;
    let listener = bind("--listen", &options.listen.listen).await?;
    let folder = Folder::lock(&data_dir.join("log"))?;
    let secret = secret::read_or_create(&data_dir)?;
    let verifier = Verifier::new(Some(secret.clone()), None, Parties::default())?;
    let mut own_roles = Some(options.roles.tidied()).filter(|roles| *roles != (None, vec![]));
    if own_roles.take_if(|_| sql.is_none()).is_some() {
        tracing::warn!("the demo has its own role; --role and --anon-role count only with --sql");
    }
    let has_visitor = own_roles.is_none();
    let (anon_role, mut names) = own_roles.unwrap_or((Some(demo::ROLE.into()), vec![]));
    if names.is_empty() {
        names.extend(anon_role.clone());
    }
    let replay_roles = Vec::from_iter(names.iter().chain(&anon_role).cloned());
    let token_roles = TokenRoles { names, claim: DEFAULT_ROLE_CLAIM.into() };
    let gate = Gate::new(anon_role, token_roles, replay_roles, verifier)?;
    let gate = gate.with_settings(options.settings.parse()?)?;

    let home = data_dir.join("postgres");
    let operator = Operator::new(&home)?;
    let finding = binaries::find(options.pg_bin, Cluster::version_in(&home), &operator);
    let Some(bin) = stop.run_until_cancelled(finding).await.transpose()? else { return Ok(()) };
    let mut cluster = Cluster::start(&bin, &home, &operator).await?;

    let url = cluster.url.clone();
    let serving = async {
        let database = Database::parse_exactly(&url)?;
        let mut files = sql.map(|folder| SqlFiles::new(folder, data_dir.clone()));
        let preparing = prepare(&database, &data_dir, files.as_mut(), gate.roles(), has_visitor);
        if stop.run_until_cancelled(preparing).await.transpose()?.is_none() {
            return Ok(());
        }
        if let Some(path) = &options.types {
            types_file::update(path, &database).await?;
        }
        let is_demo = files.is_none();
        let config = Config {
            database: Database::parse_exactly(&url)?,
            slot: DEFAULT_SLOT.into(),
            scratch: folder.scratch(),
            store: Store::Embedded(folder, DEFAULT_RETENTION),
            drain_time: std::time::Duration::ZERO,
            gate,
            origins,
            limits: options.limits,
            admin: None,
            site: is_demo.then(|| demo::site(secret)),
        };
        let (ready, migrations) = tokio::sync::oneshot::channel();
        let running = server::run(config, listener, stop, |address, watcher| {
            print_welcome(address, &url, &bin, &data_dir, is_demo);
            drop(ready.send(watcher.migrations()));
        });
        let watching = async {
            let Ok(mut migrations) = migrations.await else { return };
            // The database may have changed since the types were written.
            migrations.mark_changed();
            let types =
                options.types.as_ref().map(|path| types_file::watch(path, &database, migrations));
            let files = files.map(|files| files.watch(&database));
            tokio::join!(OptionFuture::from(types), OptionFuture::from(files));
        };
        tokio::select! {
            outcome = running => outcome,
            never = watching.then(|()| std::future::pending()) => never,
        }
    };
    let outcome = tokio::select! {
        outcome = serving => outcome,
        error = cluster.ended() => Err(error),
    };
    cluster.stop().await;
    outcome
}

fn default_data_dir(sql: Option<&Path>) -> Option<PathBuf> {
    let digest = sql.map(|folder| short_digest_of(&folder.to_string_lossy()));
    let name = digest.map_or("dev".into(), |digest| format!("dev-{digest:016x}"));
    Some(dirs::data_local_dir()?.join("pgwake").join(name))
}

async fn prepare(
    database: &Database,
    data_dir: &Path,
    files: Option<&mut SqlFiles>,
    roles: Vec<String>,
    has_visitor: bool,
) -> Result<()> {
    let session = Session::open(database).await?;
    install::install(&session).await?;
    let exists = async |object: &str| {
        anyhow::Ok(session.last_value(&format!("select {object} is not null")).await? == "t")
    };
    let Some(files) = files else {
        ensure!(
            !exists("to_regnamespace('pgwake_dev')").await?,
            "{} was made with --sql; give that again, or choose another --data-dir",
            data_dir.display()
        );
        return demo::load_schema(&session, data_dir).await;
    };
    if has_visitor && !exists("to_regrole('visitor')").await? {
        session.run(VISITOR).await?;
    }
    files.catch_up(database).await;
    for role in roles {
        files.until_there_is(&role, database).await?;
    }
    Ok(())
}

fn print_welcome(
    mut address: SocketAddr,
    database_url: &str,
    bin: &Path,
    data_dir: &Path,
    is_demo: bool,
) {
    // A browser cannot open "every address".
    match address.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => address.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(ip) if ip.is_unspecified() => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let socket = format!("ws://{address}/sync");
    let url_flag = if socket == DEFAULT_URL { String::new() } else { format!(" --url {socket}") };
    // npm puts it on PATH only for as long as its own command runs.
    let pgwake = match std::env::var_os("npm_command") {
        Some(_) => "npx pgwake".into(),
        None => as_typed("pgwake", std::env::current_exe().ok()),
    };
    let psql = as_typed("psql", Some(bin.join("psql")));
    let secret_file = quoted(&secret::path_in(data_dir)).unwrap_or_else(|| "FILE".into());
    let (demo, statement) = match is_demo {
        true => (
            format!("  Demo       http://{address}/\n"),
            " -c \"insert into task (title) values ('Hello')\"",
        ),
        false => (String::new(), ""),
    };
    println!(
        "\npgwake is running. Ctrl-C stops it.\n\n{demo}  \
         WebSocket  {socket}\n  \
         Data       {}\n\n\
         In a second terminal, watch transactions:\n\n  \
         {pgwake} tail{url_flag}\n\n\
         In a third, make one:\n\n  \
         {psql} {database_url}{statement}\n\n\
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
