//! How the connectors sign in to pgwake, and what they subscribe to.

use crate::text_file;
use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use pgwake_client::Login;
use pgwake_protocol::{Subscribe, Subset, TableName};
use pgwake_serving::tokens::claim_text;
use serde_json::value::to_raw_value;
use std::borrow::Borrow;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct TokenOptions {
    /// The user's JWT; without one, the server's --anon-role applies
    #[arg(long, env = "PGWAKE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// A file that holds the token. It is read for each connection, so another program can renew it
    #[arg(long, value_name = "FILE", env = "PGWAKE_TOKEN_FILE", hide_env_values = true)]
    pub token_file: Option<PathBuf>,
}

impl TokenOptions {
    pub fn login(&self, url: &str) -> Result<Login> {
        ensure!(
            url.starts_with("ws://") || url.starts_with("wss://"),
            "the URL must be like ws://127.0.0.1:7070/sync"
        );
        let given = self.token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let token = match (given, &self.token_file) {
            (Some(_), Some(_)) => {
                bail!("both --token and --token-file are set, as flags or as variables; keep one")
            }
            (token, None) => token.map(|token| token.trim_start_matches('\u{feff}').to_owned()),
            (None, Some(file)) => {
                Some(text_file::secret(file).context("the token file is of no use")?)
            }
        };
        let token_advice = "give --token or --token-file, or for a bridge `token` in [pgwake]";
        Ok(Login { url: url.into(), token, is_renewed: self.token_file.is_some(), token_advice })
    }
}

/// The token's `sub`, unverified.
pub fn subject(login: &Login) -> Result<Option<String>> {
    let Some(token) = &login.token else { return Ok(None) };
    let claims = token.split('.').nth(1).and_then(|part| URL_SAFE_NO_PAD.decode(part).ok());
    let claims = claims.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok());
    let subject = claims
        .context(
            "the token is not a JWT; give it bare, with no quotes or `Bearer`, or as a token file",
        )?
        .get("sub")
        .cloned();
    Ok(subject.as_ref().map(claim_text))
}

pub fn subscription(subsets: impl Iterator<Item = impl Borrow<Subset>>) -> Result<Subscribe> {
    let subsets = subsets.map(|subset| to_raw_value(subset.borrow())).collect::<Result<_, _>>()?;
    Ok(Subscribe { subsets: Some(subsets), ..Subscribe::default() })
}

/// To the changes of whole tables, without their rows.
pub fn changes_of<'a>(tables: impl IntoIterator<Item = &'a String>) -> Result<Subscribe> {
    let subsets = tables.into_iter().map(|name| Subset::whole(TableName(name.clone())));
    Ok(Subscribe { snapshot: Some(false), ..subscription(subsets)? })
}
