//! What a later run must not change by mistake. No I/O.

use super::mask::Masks;
use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// As the state table keeps them.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    source: String,
    masked: Vec<String>,
    excepted: Vec<String>,
    yaml: Vec<String>,
    /// The hash of a fixed text, which tells keys apart.
    hash: Option<u64>,
}

impl Settings {
    pub fn new(source: String, Masks { masked, excepted, yaml, hash }: &Masks) -> Settings {
        let hash = hash.as_ref().map(|hash| hash.of(b"pgwake"));
        Settings {
            source,
            masked: masked.texts().into(),
            excepted: excepted.texts().into(),
            yaml: yaml.texts().into(),
            hash,
        }
    }

    pub fn require_source_of(&self, earlier: &Settings) -> Result<()> {
        ensure!(
            self.source == earlier.source,
            "it has the history of {}, not of {}; give each source its own database in --to",
            earlier.source,
            self.source
        );
        Ok(())
    }

    /// More masks are fine.
    pub fn require_masks_of(&self, earlier: &Settings) -> Result<()> {
        let extra = |all: &[String], others: &[String]| {
            all.iter().find(|pattern| !others.contains(pattern)).cloned()
        };
        let change = if let Some(pattern) = extra(&earlier.masked, &self.masked) {
            format!("had --mask \"{pattern}\"")
        } else if earlier.hash.is_some() && earlier.hash != self.hash {
            "had another key or hash".into()
        } else if earlier.masked.is_empty() {
            return Ok(());
        } else if let Some(pattern) = extra(&self.excepted, &earlier.excepted) {
            format!("did not have --unmask \"{pattern}\"")
        } else if let Some(pattern) = extra(&earlier.yaml, &self.yaml) {
            format!("had --yaml-columns \"{pattern}\"")
        } else {
            return Ok(());
        };
        bail!("the last run {change}; give the same again, or run once with --accept-masks")
    }
}
