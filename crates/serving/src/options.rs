//! The flags that say where a server listens and whose tokens it takes.

use crate::secrets::SecretOption;
use crate::tls::TlsFiles;
use crate::tokens::{Jwks, Parties, Verifier};
use anyhow::{Result, bail, ensure};
use std::path::PathBuf;
use tokio_rustls::TlsAcceptor;

#[derive(clap::Args)]
pub struct Listen {
    /// Where to listen; 0.0.0.0:7070 accepts connections from other machines
    #[arg(long, value_name = "ADDR", env = "PGWAKE_LISTEN", default_value = "127.0.0.1:7070")]
    pub listen: String,
    /// A page origin that may connect, such as https://app.example.com or file://; loopback always may. Repeatable
    #[arg(long, value_name = "ORIGIN", env = "PGWAKE_ALLOW_ORIGIN", value_delimiter = ',')]
    pub allow_origin: Vec<String>,
}

#[derive(clap::Args)]
pub struct TlsOptions {
    /// Serve wss:// with this certificate and its chain, in PEM form; it is read again when it is renewed
    #[arg(long, value_name = "FILE", env = "PGWAKE_TLS_CERT")]
    tls_cert: Option<String>,
    /// The certificate's private key, in PEM form
    #[arg(long, value_name = "FILE", env = "PGWAKE_TLS_KEY")]
    tls_key: Option<String>,
}

impl TlsOptions {
    pub fn acceptor(self) -> Result<Option<TlsAcceptor>> {
        match [self.tls_cert, self.tls_key].map(|path| tidy(path).pop().map(PathBuf::from)) {
            [Some(certificate), Some(key)] => TlsFiles { certificate, key }.acceptor().map(Some),
            [None, None] => Ok(None),
            _ => bail!("give both --tls-cert and --tls-key; they may name the same file"),
        }
    }
}

#[derive(clap::Args)]
pub struct PartyOptions {
    /// Tokens must have exactly this `iss` claim. Required with --jwks-url. Repeatable
    #[arg(long, value_name = "ISSUER", env = "PGWAKE_JWT_ISSUER", value_delimiter = ',')]
    jwt_issuer: Vec<String>,
    /// Tokens must have this in their `aud` claim. Without it, a provider's token must have no `aud`. Repeatable
    #[arg(long, value_name = "AUDIENCE", env = "PGWAKE_JWT_AUDIENCE", value_delimiter = ',')]
    jwt_audience: Vec<String>,
}

impl PartyOptions {
    pub fn tidied(self) -> Parties {
        Parties { issuers: tidy(self.jwt_issuer), audiences: tidy(self.jwt_audience) }
    }
}

#[derive(clap::Args)]
pub struct TokenOptions {
    /// Where your identity provider publishes its keys, such as https://example.com/.well-known/jwks.json
    #[arg(long, value_name = "URL", env = "PGWAKE_JWKS_URL")]
    jwks_url: Option<String>,
    /// How often those keys are fetched again, and so how long a withdrawn one still works
    #[arg(long, value_name = "TIME", env = "PGWAKE_JWKS_REFRESH", default_value = "5m")]
    jwks_refresh: humantime::Duration,
    #[command(flatten)]
    secret: SecretOption,
    #[command(flatten)]
    parties: PartyOptions,
}

impl TokenOptions {
    pub fn start_verifier(self) -> Result<Option<Verifier>> {
        ensure!(self.jwks_refresh.as_secs() >= 1, "--jwks-refresh must be at least 1s");
        let secret = self.secret.read()?;
        let jwks = tidy(self.jwks_url).pop().map(|url| Jwks::start(&url, *self.jwks_refresh));
        Verifier::new(secret, jwks.transpose()?, self.parties.tidied())
    }
}

/// For variables that are empty, or lists written with spaces.
pub fn tidy(values: impl IntoIterator<Item = String>) -> Vec<String> {
    let trimmed = values.into_iter().map(|value| value.trim().to_owned());
    trimmed.filter(|value| !value.is_empty()).collect()
}
