//! A connection to pgwake.

use crate::retry::{Interrupted, interrupted};
use crate::text_file;
use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use pgwake::client::{Client, Frame};
use pgwake::protocol::{Code, ErrorReport, Request, Response, Subscribe, Subset, TableName};
use serde_json::value::to_raw_value;
use std::borrow::Borrow;
use std::path::PathBuf;
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// Several missed `PROGRESS` messages.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// For a write of a few megabytes on a slow link.
const SEND_LIMIT: Duration = Duration::from_secs(600);

/// The server has ended the connection, and would end another.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Ended {
    pub code: Code,
    message: String,
}

#[derive(clap::Args)]
pub struct TokenOptions {
    /// The user's JWT; without one, the server's --anon-role applies
    #[arg(long, env = "PGWAKE_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// A file that holds the token. It is read for each connection, so another program can renew it
    #[arg(long, value_name = "FILE", env = "PGWAKE_TOKEN_FILE", hide_env_values = true)]
    pub token_file: Option<PathBuf>,
}

pub struct Login {
    pub url: String,
    token: Option<String>,
    is_renewed: bool,
}

impl TokenOptions {
    pub fn login(&self, url: &str) -> Result<Login> {
        ensure!(
            url.starts_with("ws://") || url.starts_with("wss://"),
            "the URL must be like ws://127.0.0.1:7070/sync"
        );
        let given = self.token.as_deref().map(str::trim).filter(|it| !it.is_empty());
        let token = match (given, &self.token_file) {
            (Some(_), Some(_)) => {
                bail!("both --token and --token-file are set, as flags or as variables; keep one")
            }
            (token, None) => token.map(|it| it.trim_start_matches('\u{feff}').to_owned()),
            (None, Some(file)) => {
                Some(text_file::secret(file).context("the token file is of no use")?)
            }
        };
        Ok(Login { url: url.into(), token, is_renewed: self.token_file.is_some() })
    }
}

impl Login {
    /// The token's `sub`, unverified.
    pub fn subject(&self) -> Result<Option<String>> {
        let Some(token) = &self.token else { return Ok(None) };
        let claims = token.split('.').nth(1).and_then(|part| URL_SAFE_NO_PAD.decode(part).ok());
        let claims =
            claims.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok());
        let subject = claims
            .context("the token is not a JWT; give it bare, with no quotes or `Bearer`, or as a token file")?
            .get("sub")
            .cloned();
        Ok(subject.map(|it| it.as_str().map_or_else(|| it.to_string(), str::to_owned)))
    }
}

pub struct Link {
    client: Client,
    heard: Instant,
    has_token: bool,
    is_renewed: bool,
}

impl Link {
    pub async fn open(Login { url, token, is_renewed }: &Login) -> Result<Link> {
        let client = Client::connect(url, token.as_deref()).await.map_err(|error| {
            let hint = match error.to_string().contains("InvalidContentType") {
                true => "; it does not speak TLS there, so try ws://",
                false if url.ends_with("/sync") => "",
                false => "; the URL normally ends in /sync",
            };
            interrupted(format!("cannot connect to {url}: {error}{hint}"))
        })?;
        Ok(Link {
            client,
            heard: Instant::now(),
            has_token: token.is_some(),
            is_renewed: *is_renewed,
        })
    }

    /// A connection that has ended says why at the next [`Link::frame`].
    pub async fn send(&mut self, request: &Request) -> Result<()> {
        let _ = timeout(SEND_LIMIT, self.client.send(request))
            .await
            .map_err(|_| interrupted("the server takes nothing"))?;
        self.heard = Instant::now();
        Ok(())
    }

    /// Safe to cancel.
    pub async fn frame(&mut self) -> Result<Frame> {
        // Not before a moment, since frames may have waited unread while we were busy.
        let deadline = (self.heard + SILENCE_LIMIT).max(Instant::now() + Duration::from_millis(50));
        let frame = timeout_at(deadline, self.client.receive_frame()).await;
        let frame = frame.map_err(|_| interrupted("the server is silent"))?;
        // Its message has its cause already.
        let frame = frame.map_err(|error| interrupted(error.to_string()))?;
        self.heard = Instant::now();
        Ok(frame)
    }

    pub async fn next(&mut self) -> Result<Response> {
        loop {
            let frame = self.frame().await?;
            if let Some(response) = self.parse(&frame)? {
                return Ok(response);
            }
        }
    }

    /// Fails on an `ERROR` that ends the connection, or that another connection would not get.
    pub fn parse(&self, frame: &str) -> Result<Option<Response>> {
        match Response::parse(frame).context("the server sent a malformed message")? {
            Some(Response::Error(report))
                if report.subset.is_none() || report.code == Code::Unavailable =>
            {
                Err(self.failure(report))
            }
            response => Ok(response),
        }
    }

    fn failure(
        &self,
        ErrorReport { code, message, retry_after, .. }: ErrorReport,
    ) -> anyhow::Error {
        match code {
            Code::Unauthorized if !self.has_token => {
                anyhow!(
                    "this server needs a token; give --token or --token-file, or for a bridge `token` in [pgwake]"
                )
            }
            Code::Unauthorized if self.is_renewed => interrupted(message),
            Code::Unavailable => Interrupted {
                cause: message,
                retry_after: Duration::from_millis(retry_after.unwrap_or(0)),
            }
            .into(),
            _ => Ended { code, message }.into(),
        }
    }
}

pub fn subscription(subsets: impl Iterator<Item = impl Borrow<Subset>>) -> Result<Subscribe> {
    let subsets = subsets.map(|it| to_raw_value(it.borrow())).collect::<Result<_, _>>()?;
    Ok(Subscribe { subsets: Some(subsets), ..Subscribe::default() })
}

/// To the changes of whole tables, without their rows.
pub fn changes_of<'a>(tables: impl IntoIterator<Item = &'a String>) -> Result<Subscribe> {
    let subsets = tables.into_iter().map(|name| Subset::whole(TableName(name.clone())));
    Ok(Subscribe { snapshot: Some(false), ..subscription(subsets)? })
}
