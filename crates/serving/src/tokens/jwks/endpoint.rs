//! Fetches a key set, only by ways on which no one else can swap the keys.

use super::KeySet;
use anyhow::{Context, Result, anyhow, ensure};
use reqwest::redirect::{Action, Attempt, Policy};
use reqwest::{Client, Url};
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

/// For the whole fetch, from the name look-up to the last byte.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Hundreds of keys with their certificates.
const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_REDIRECTS: usize = 5;

pub struct Endpoint {
    url: Url,
    client: Client,
}

impl Endpoint {
    pub fn new(url: &str) -> Result<Endpoint> {
        let url = Url::parse(url).ok().filter(is_safe).context(
            "--jwks-url must be like https://example.com/.well-known/jwks.json; \
             plain http:// is only for loopback, such as localhost",
        )?;
        let client = Client::builder()
            .user_agent(concat!("pgwake/", env!("CARGO_PKG_VERSION")))
            .timeout(TIMEOUT)
            .referer(false)
            .redirect(Policy::custom(judge_redirect))
            // Fetches are minutes apart, and by then a kept connection may be dead.
            .pool_max_idle_per_host(0);
        // A proxy would carry plain HTTP off this machine.
        let client = if is_loopback(&url) { client.no_proxy() } else { client };
        let client = client.build().context(
            "cannot set up HTTPS for --jwks-url; install the system's root certificates \
             (ca-certificates), or name a file of them in SSL_CERT_FILE",
        )?;
        Ok(Endpoint { url, client })
    }

    pub async fn fetch(&self) -> Result<KeySet> {
        let request = self.client.get(self.url.clone());
        let request = request.header("accept", "application/jwk-set+json, application/json");
        let mut reply = request.send().await.map_err(explain)?;
        let status = reply.status();
        ensure!(!status.is_client_error(), "it answered {status}; check --jwks-url");
        ensure!(status.is_success(), "it answered {status}");
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(explain)? {
            ensure!(
                body.len() + chunk.len() <= MAX_REPLY_BYTES,
                "the reply has more than {MAX_REPLY_BYTES} bytes; check --jwks-url"
            );
            body.extend_from_slice(&chunk);
        }
        KeySet::parse(&body)
    }
}

/// Without the login and the query, which may be secret.
impl fmt::Display for Endpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}{}", self.url.origin().ascii_serialization(), self.url.path())
    }
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

fn is_safe(url: &Url) -> bool {
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback(url))
}

fn judge_redirect(attempt: Attempt) -> Action {
    let is_https = |url: &Url| url.scheme() == "https";
    let leaves_https = attempt.previous().iter().any(is_https) && !is_https(attempt.url());
    if leaves_https || !is_safe(attempt.url()) {
        attempt.error("it redirects to an address without https; check --jwks-url")
    } else if attempt.previous().len() > MAX_REDIRECTS {
        attempt.error(format!("it redirects more than {MAX_REDIRECTS} times; check --jwks-url"))
    } else {
        attempt.follow()
    }
}

/// The outer errors only say that a request failed.
fn explain(error: reqwest::Error) -> anyhow::Error {
    match error.is_timeout() {
        true => anyhow!("no answer within {} s", TIMEOUT.as_secs()),
        false => anyhow!("{}", anyhow::Error::from(error.without_url()).root_cause()),
    }
}
