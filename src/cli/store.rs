//! The flags that say where the log is kept, and how much of it.

use crate::log::embedded::Folder;
use crate::log::shared::{Address, Stream};
use crate::log::{MIN_RETAINED_BYTES, Retention, Scratch};
use crate::replication::Store;
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use pgwake_serving::secrets::{non_empty, read_text, value_or_file};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const DEFAULT_RETENTION: Retention =
    Retention { age: Duration::from_secs(24 * 3600), bytes: 1 << 30 };

#[derive(clap::Args)]
pub struct NatsOptions {
    /// Keep the log in NATS JetStream, for many instances on one slot: nats://HOST:4222, or several with commas
    #[arg(
        long,
        alias = "log-url",
        value_name = "URL",
        env = "PGWAKE_LOG_URL",
        hide_env_values = true
    )]
    log: Option<String>,
    /// A file that holds that URL, on one line
    #[arg(long, value_name = "FILE", env = "PGWAKE_LOG_URL_FILE", hide_env_values = true)]
    log_url_file: Option<String>,
    /// A .creds file with which to log in to NATS
    #[arg(long, value_name = "FILE", env = "PGWAKE_LOG_CREDENTIALS", hide_env_values = true)]
    log_credentials: Option<String>,
}

#[derive(clap::Args)]
pub struct StoreOptions {
    /// A folder for the log, from which clients catch up after being away; with --log, only for temporary files
    #[arg(long, value_name = "DIR", env = "PGWAKE_DATA_DIR")]
    data_dir: Option<OsString>,
    #[command(flatten)]
    nats: NatsOptions,
    /// Copies of the log that NATS keeps [default: as the stream has it; for a new one 3 in a cluster, else 1]
    #[arg(long, value_name = "COUNT", env = "PGWAKE_LOG_REPLICAS", value_parser = clap::value_parser!(u8).range(1..=5))]
    log_replicas: Option<u8>,
    /// How long the log keeps a transaction, such as 30m or 7d
    #[arg(long, value_name = "TIME", env = "PGWAKE_RETAIN", default_value_t = DEFAULT_RETENTION.age.into())]
    retain: humantime::Duration,
    /// How much the log keeps, such as 500MB
    #[arg(long, value_name = "SIZE", env = "PGWAKE_RETAIN_BYTES", default_value_t = ByteSize(DEFAULT_RETENTION.bytes))]
    retain_bytes: ByteSize,
}

impl NatsOptions {
    /// `None` for the embedded log.
    pub fn address(&self) -> Result<Option<Address>> {
        ensure!(
            non_empty(&self.log).and(non_empty(&self.log_url_file)).is_none(),
            "both --log and --log-url-file are set, as flags or as PGWAKE_ variables; keep one"
        );
        let urls = value_or_file("--log-url", &self.log, &self.log_url_file)?;
        let credentials = non_empty(&self.log_credentials).map(|file| read_text(Path::new(file)));
        let Some(urls) = non_empty(&urls) else {
            ensure!(credentials.is_none(), "--log-credentials needs --log");
            return Ok(None);
        };
        let credentials = credentials.transpose().context("cannot use --log-credentials")?;
        Address::parse(urls, credentials).map(Some)
    }
}

impl StoreOptions {
    pub async fn open(self, slot: &str) -> Result<(Store, Scratch)> {
        let retention = Retention { age: self.retain.into(), bytes: self.retain_bytes.as_u64() };
        // Live connections are fed from the log too.
        ensure!(retention.age.as_secs() >= 5, "--retain must be at least 5s");
        ensure!(retention.bytes >= MIN_RETAINED_BYTES, "--retain-bytes must be at least 1MB");
        let data_dir = self.data_dir.filter(|path| !path.is_empty()).map(PathBuf::from);
        let Some(address) = self.nats.address()? else {
            ensure!(self.log_replicas.is_none(), "--log-replicas needs --log");
            let data_dir =
                data_dir.context("give --data-dir for the log, or keep it in NATS with --log")?;
            let folder = Folder::lock(&data_dir.join("log"))?;
            let scratch = folder.scratch();
            return Ok((Store::Embedded(folder, retention), scratch));
        };
        let scratch = Scratch { path: data_dir.unwrap_or_else(std::env::temp_dir) };
        std::fs::create_dir_all(&scratch.path).and_then(|()| scratch.overflow()).with_context(
            || {
                format!(
                    "cannot write temporary files to {}; choose another --data-dir",
                    scratch.path.display()
                )
            },
        )?;
        let stream = Stream::connect(&address, slot, retention, self.log_replicas.map(usize::from));
        Ok((Store::Shared(stream.await?), scratch))
    }
}
