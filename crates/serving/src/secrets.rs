//! Secrets that are given as they are, or in a file.
//!
//! No error repeats the file's content, nor its path, which may be the secret given by mistake.

use crate::tokens::Secret;
use anyhow::{Context, Result, ensure};
use std::path::Path;

const QUOTES: [char; 7] = ['"', '\'', '`', '“', '”', '‘', '’'];

#[derive(clap::Args)]
pub struct SecretOption {
    /// The secret that tokens are signed with (HS256, HS384 or HS512), of at least 32 bytes
    #[arg(
        long,
        value_name = "SECRET",
        env = "PGWAKE_JWT_SECRET",
        hide_env_values = true,
        allow_hyphen_values = true
    )]
    jwt_secret: Option<String>,
    /// A file that holds the secret, on one line
    #[arg(long, value_name = "FILE", env = "PGWAKE_JWT_SECRET_FILE", hide_env_values = true)]
    jwt_secret_file: Option<String>,
}

impl SecretOption {
    pub fn read(&self) -> Result<Option<Secret>> {
        let origin = match non_empty(&self.jwt_secret) {
            Some(_) => "--jwt-secret",
            None => "the secret in --jwt-secret-file",
        };
        let text = value_or_file("--jwt-secret", &self.jwt_secret, &self.jwt_secret_file)?;
        text.filter(|text| !text.is_empty()).map(|text| Secret::new(text, origin)).transpose()
    }
}

/// From `flag`, or from the file that `flag` with `-file` names.
pub fn value_or_file(
    flag: &str,
    value: &Option<String>,
    file: &Option<String>,
) -> Result<Option<String>> {
    let Some(file) = non_empty(file) else { return Ok(value.clone()) };
    ensure!(
        non_empty(value).is_none(),
        "both {flag} and {flag}-file are set, as flags or as PGWAKE_ variables; keep one"
    );
    read_line(Path::new(file)).map(Some).with_context(|| format!("cannot use {flag}-file"))
}

/// A variable that is empty counts as unset.
pub fn non_empty(option: &Option<String>) -> Option<&str> {
    option.as_deref().filter(|text| !text.is_empty())
}

/// Without a byte-order mark.
pub fn read_utf8(path: &Path) -> Result<String> {
    // UTF-16 without a byte-order mark passes for UTF-8 that is full of NULs.
    let text = String::from_utf8(std::fs::read(path)?).ok().filter(|text| !text.contains('\0'));
    let text = text.context("it is UTF-16, or otherwise not UTF-8 text; save it as UTF-8")?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub fn read_text(path: &Path) -> Result<String> {
    let text = read_utf8(path)?;
    let text = text.trim();
    ensure!(!text.is_empty(), "it is empty");
    Ok(text.into())
}

pub fn read_line(path: &Path) -> Result<String> {
    let line = read_text(path)?;
    ensure!(!line.contains(['\n', '\r']), "it has several lines; keep only the value, on one line");
    ensure!(
        !line.contains(|letter: char| letter.is_control() && letter != '\t'),
        "it has a control character; remove that"
    );
    // A connection string may end in a quoted password.
    ensure!(!line.starts_with(QUOTES), "the value is in quotes; remove them");
    let is_variable = |name: &str| name.ends_with("SECRET") || name.ends_with("_URL");
    ensure!(
        !line.split_once('=').is_some_and(|(name, _)| is_variable(name.trim_end())),
        "it has the form NAME=value; keep only the value"
    );
    Ok(line)
}
