//! Files that users write.

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use std::path::Path;

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8 text", path.display()))
}

/// Without the byte-order mark and the line end that editors add.
pub fn secret(path: &Path) -> Result<String> {
    let secret = read(path)?.trim_start_matches('\u{feff}').trim().to_owned();
    anyhow::ensure!(!secret.is_empty(), "{} is empty", path.display());
    Ok(secret)
}

pub fn toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    toml::from_str(&read(path)?).with_context(|| format!("cannot use {}", path.display()))
}
