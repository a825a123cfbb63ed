//! Files that users write.

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use std::fmt::Display;
use std::ops::Range;
use std::path::Path;

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read {} as UTF-8 text", path.display()))
}

/// Without the byte-order mark and the line end that editors add.
pub fn secret(path: &Path) -> Result<String> {
    let secret = read(path)?.trim_start_matches('\u{feff}').trim().to_owned();
    ensure!(!secret.is_empty(), "{} is empty", path.display());
    Ok(secret)
}

/// A configuration file. Its errors name the line, but do not show it, since it may have a secret.
pub struct Toml {
    pub name: String,
    pub text: String,
}

impl Toml {
    pub fn read(path: &Path) -> Result<Toml> {
        Ok(Toml { name: path.display().to_string(), text: read(path)? })
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text)
            .map_err(|error| self.error(error.span().unwrap_or_default(), error.message()))
    }

    pub fn line(&self, span: Range<usize>) -> String {
        format!(
            "{}, line {}",
            self.name,
            1 + self.text.bytes().take(span.start).filter(|it| *it == b'\n').count()
        )
    }

    pub fn error(&self, span: Range<usize>, message: impl Display) -> Error {
        anyhow!("{}: {message:#}", self.line(span))
    }
}
