//! The flags.

use super::mask::{Hash, Masks};
use super::patterns::Patterns;
use super::rules::Rules;
use crate::link::TokenOptions;
use crate::text_file;
use anyhow::{Context, Result, bail, ensure};
use std::num::NonZeroUsize;
use std::path::PathBuf;

const MIN_KEY_BYTES: usize = 16;

#[derive(clap::Args)]
#[command(
    after_help = "A PATTERN is a regular expression that is sought in TABLE.COLUMN. Give several with commas, or repeat the flag. A flag takes the place of its variable.

Example: pgwake-connect clickhouse --from ws://127.0.0.1:7070/sync --to http://127.0.0.1:8123/history"
)]
pub struct Options {
    /// pgwake's WebSocket, or mysql://USER:PASSWORD@HOST/DATABASE
    #[arg(
        long,
        value_name = "SOURCE",
        env = "PGWAKE_SOURCE",
        hide_env_values = true,
        required_unless_present = "print_hash"
    )]
    pub from: Option<String>,
    /// ClickHouse's HTTP interface, as http://USER:PASSWORD@HOST:8123/DATABASE
    #[arg(long, value_name = "URL", env = "PGWAKE_CLICKHOUSE_URL", hide_env_values = true, required_unless_present_any = ["print_schema", "print_hash"])]
    pub to: Option<String>,
    #[command(flatten)]
    pub token: TokenOptions,
    /// Print a CREATE TABLE for each of the source's tables, and copy nothing
    #[arg(long)]
    pub print_schema: bool,
    /// End once all that was committed before the start is copied
    #[arg(long)]
    pub once: bool,
    /// Columns whose change alone is not recorded, such as updated_at
    #[arg(long, value_name = "PATTERN", env = "PGWAKE_IGNORE_CHANGES", value_delimiter = ',')]
    ignore_changes: Vec<String>,
    /// Columns that hold YAML or JSON as text. They are stored as JSON, and have paths to mask
    #[arg(long, value_name = "PATTERN", env = "PGWAKE_YAML_COLUMNS", value_delimiter = ',')]
    yaml_columns: Vec<String>,
    /// Columns in which NULL may become zero, a time be cut or clamped, and a decimal lose digits or its point
    #[arg(long, value_name = "PATTERN", env = "PGWAKE_LOSSY", value_delimiter = ',')]
    lossy: Vec<String>,
    /// A batch is written when it has this many rows, or 16 MiB
    #[arg(long, value_name = "ROWS", env = "PGWAKE_BATCH_SIZE", default_value = "200000")]
    pub batch_size: NonZeroUsize,
    /// Or else after this long
    #[arg(long, value_name = "TIME", env = "PGWAKE_BATCH_INTERVAL", default_value = "1s")]
    pub batch_interval: humantime::Duration,
    /// Serve Prometheus metrics here, as in 127.0.0.1:3003
    #[arg(long, value_name = "ADDRESS", env = "PGWAKE_METRICS_LISTEN")]
    pub metrics_listen: Option<String>,
    #[command(flatten)]
    masking: Masking,
    /// Print the hash that stands for this value
    #[arg(long, value_name = "VALUE", allow_hyphen_values = true)]
    pub print_hash: Option<String>,
    #[command(flatten)]
    pub orders: Orders,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Masking")]
struct Masking {
    /// Columns, and paths such as TABLE.COLUMN.KEY, that are stored as a hash
    #[arg(long, value_name = "PATTERN", env = "PGWAKE_MASK", value_delimiter = ',')]
    mask: Vec<String>,
    /// Exceptions to --mask
    #[arg(long, value_name = "PATTERN", env = "PGWAKE_UNMASK", value_delimiter = ',')]
    unmask: Vec<String>,
    /// The hash's key, of at least 16 bytes
    #[arg(long, value_name = "KEY", env = "PGWAKE_MASK_KEY", hide_env_values = true)]
    mask_key: Option<String>,
    /// A file that holds the key
    #[arg(long, value_name = "FILE", env = "PGWAKE_MASK_KEY_FILE")]
    mask_key_file: Option<PathBuf>,
    /// Hash as dolosse does, with cityHash64 and no key. Values that can be guessed can then be found
    #[arg(long)]
    cityhash: bool,
}

/// What is to be done once, at the start.
#[derive(Clone, Default, clap::Args)]
#[command(next_help_heading = "At the start")]
pub struct Orders {
    /// Copy what came after this GTID, GTID set or LSN, or `now`, with no older history and no dump
    #[arg(long, value_name = "POSITION")]
    pub start_from: Option<String>,
    /// Read again all that the source still holds, and add what is missing
    #[arg(long, conflicts_with = "start_from")]
    pub rewind: bool,
    /// Dump these tables again, or all. Only rows that differ from the history are added
    #[arg(long, value_name = "TABLE", num_args = 0.., value_delimiter = ',')]
    pub force_dump: Option<Vec<String>>,
    /// If the source has dropped changes that were never copied, go on without them and dump again
    #[arg(long)]
    pub accept_gap: bool,
    /// Go on although less is masked than in the last run, or with another key
    #[arg(long)]
    pub accept_masks: bool,
}

impl Options {
    pub fn rules(&self) -> Result<Rules> {
        let Masking { mask, unmask, mask_key, mask_key_file, cityhash } = &self.masking;
        let key = mask_key
            .as_deref()
            .filter(|key| !key.trim().is_empty())
            .map(text_file::bare)
            .transpose()
            .context("cannot use --mask-key")?;
        let hash = match (
            key,
            mask_key_file.as_deref().map(text_file::secret).transpose()?.as_deref(),
            cityhash,
        ) {
            (None, None, false) => None,
            (None, None, true) => Some(Hash::City),
            (Some(key), None, false) | (None, Some(key), false) => {
                ensure!(
                    key.len() >= MIN_KEY_BYTES,
                    "the key for masks needs {MIN_KEY_BYTES} bytes or more; `openssl rand -hex 32` makes one"
                );
                Some(Hash::keyed(key))
            }
            _ => bail!(
                "give only one of --mask-key, --mask-key-file and --cityhash, as flags or as variables"
            ),
        };
        let masked = Patterns::new("--mask", mask)?;
        ensure!(mask.is_empty() || !masked.is_empty(), "--mask is empty");
        ensure!(
            hash.is_some() || (masked.is_empty() && self.print_hash.is_none()),
            "masks need --mask-key-file or PGWAKE_MASK_KEY, or --cityhash for tables that dolosse has filled"
        );
        let (excepted, yaml) = (
            Patterns::new("--unmask", unmask)?,
            Patterns::new("--yaml-columns", &self.yaml_columns)?,
        );
        Ok(Rules {
            masks: Masks { masked, excepted, yaml, hash },
            ignored: Patterns::new("--ignore-changes", &self.ignore_changes)?,
            lossy: Patterns::new("--lossy", &self.lossy)?,
        })
    }
}
