//! What to sync, from flags and from a TOML file.

use crate::link::TokenOptions;
use crate::text_file::Toml;
use anyhow::{Context, Result, ensure};
use pgwake_protocol::{Subset, TableName};
use serde::Deserialize;
use serde_json::value::to_raw_value;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Default, Clone, Copy, PartialEq, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Winner {
    /// The server's row stays, and the local one is kept in pgwake_conflicts
    #[default]
    Server,
    /// The local row is written over the server's
    Local,
}

#[derive(clap::Args)]
#[command(
    after_help = "Example: pgwake-connect sqlite --url ws://127.0.0.1:7070/sync --file app.db"
)]
pub struct Options {
    /// Only these tables; by default, all that the user may read
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// The server's WebSocket
    #[arg(long, env = "PGWAKE_URL")]
    url: Option<String>,
    /// The SQLite file, which is made if it is missing
    #[arg(long, env = "PGWAKE_FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    pub token: TokenOptions,
    /// Keep running, and sync each change as it is made on either side
    #[arg(long)]
    pub follow: bool,
    /// Only the rows of a table that meet a condition, as in "task=done = false". Repeatable
    #[arg(long = "where", value_name = "TABLE=CONDITION")]
    conditions: Vec<String>,
    /// Only these columns of a table, as in task=title,done. Repeatable
    #[arg(long, value_name = "TABLE=NAMES")]
    columns: Vec<String>,
    /// Whose row wins where both sides changed it [default: server]
    #[arg(long, value_name = "SIDE", env = "PGWAKE_ON_CONFLICT")]
    on_conflict: Option<Winner>,
    /// A TOML file with url, file, on_conflict and [[subset]] entries; flags take precedence
    #[arg(long, value_name = "FILE", env = "PGWAKE_CONFIG")]
    config: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    url: Option<String>,
    file: Option<PathBuf>,
    on_conflict: Option<Winner>,
    #[serde(default)]
    subset: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    table: String,
    #[serde(rename = "where")]
    condition: Option<String>,
    params: Option<Vec<toml::Value>>,
    columns: Option<Vec<String>>,
}

pub struct Settings {
    pub url: String,
    pub file: PathBuf,
    pub winner: Winner,
    pub subsets: BTreeMap<TableName, Subset>,
    /// Each flag that has a table before its `=`, with that table.
    pub narrowed: Vec<(&'static str, TableName)>,
    /// Also every other table that the user may read.
    pub takes_all: bool,
}

impl Options {
    pub fn settings(&self) -> Result<Settings> {
        let config: Config = self
            .config
            .as_deref()
            .map(|path| Toml::read(path)?.parse())
            .transpose()?
            .unwrap_or_default();
        let (mut subsets, takes_all) =
            (BTreeMap::new(), self.tables.is_empty() && config.subset.is_empty());
        for Entry { table, condition, params, columns } in config.subset {
            let params = params
                .map(|all| all.into_iter().map(|param| to_raw_value(&as_json(param))).collect())
                .transpose()?;
            let subset = Subset { condition, params, columns, ..Subset::whole(name(&table)) };
            ensure!(
                subsets.insert(name(&table), subset).is_none(),
                "--config has two subsets of table \"{table}\"; join their conditions with OR"
            );
        }
        let named = Vec::from_iter(self.tables.iter().map(|table| name(table)));
        subsets.retain(|table, _| named.is_empty() || named.contains(table));
        let mut narrowed = Vec::new();
        for table in &self.tables {
            subsets.entry(name(table)).or_insert_with_key(|name| Subset::whole(name.clone()));
        }
        for (flag, values) in [("--where", &self.conditions), ("--columns", &self.columns)] {
            let mut seen = Vec::new();
            for value in values {
                let (table, text) = value
                    .split_once('=')
                    .with_context(|| format!("{flag} takes TABLE=…, not \"{value}\""))?;
                ensure!(
                    !seen.contains(&name(table)),
                    "{flag} is given twice for table \"{table}\""
                );
                seen.push(name(table));
                narrowed.push((flag, name(table)));
                let subset = subsets
                    .entry(name(table))
                    .or_insert_with_key(|name| Subset::whole(name.clone()));
                match flag {
                    "--where" => (subset.condition, subset.params) = (Some(text.into()), None),
                    _ => {
                        subset.columns =
                            Some(text.split(',').map(|name| name.trim().into()).collect())
                    }
                }
            }
        }
        let folder = self.config.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        Ok(Settings {
            url: self
                .url
                .clone()
                .or(config.url)
                .context("give --url, such as ws://127.0.0.1:7070/sync")?,
            file: self
                .file
                .clone()
                .or(config.file.map(|file| folder.join(file)))
                .context("give --file, such as app.db")?,
            winner: self.on_conflict.or(config.on_conflict).unwrap_or_default(),
            subsets,
            narrowed,
            takes_all,
        })
    }
}

/// As the server names it.
fn name(table: &str) -> TableName {
    TableName(table.trim().strip_prefix("public.").unwrap_or(table.trim()).into())
}

fn as_json(value: toml::Value) -> serde_json::Value {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        toml::Value::Float(number) if number.is_finite() => number.into(),
        toml::Value::Float(number) => number.to_string().into(),
        toml::Value::Boolean(truth) => truth.into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(values) => values.into_iter().map(as_json).collect(),
        toml::Value::Table(fields) => {
            fields.into_iter().map(|(name, value)| (name, as_json(value))).collect()
        }
    }
}
