//! Checks a token's signature, its times and its parties.
//!
//! A token's `alg` only chooses between the secret and the provider's keys, so a public key is never
//! taken for a secret.

use super::jwks::{Jwks, KeySet};
use super::jws::{Algorithm, Jws, VerifyingKey};
use super::secret::Secret;
use anyhow::{Result, ensure};
use pgwake_protocol::{Code, ProtocolError};
use serde::Deserialize;
use serde_json::Value;
use std::time::{Duration, SystemTime};
use tokio::time::Instant;

const CLOCK_SKEW_SECONDS: f64 = 2.0;

/// The claims that say whether a token holds here and now.
#[derive(Deserialize)]
struct Registered {
    iss: Option<Value>,
    aud: Option<Value>,
    exp: Option<Value>,
    nbf: Option<Value>,
}

/// The values that `iss` and `aud` may have. An empty list leaves its claim unchecked, except for
/// the `aud` of a provider's token.
#[derive(Default)]
pub struct Parties {
    pub issuers: Vec<String>,
    pub audiences: Vec<String>,
}

/// One that holds.
pub struct Token {
    /// As JSON.
    pub claims: String,
    pub subject: Option<Value>,
    /// `None` if that is too far off to tell.
    pub expires: Option<SystemTime>,
}

pub struct Verifier {
    secret: Option<VerifyingKey>,
    jwks: Option<Jwks>,
    parties: Parties,
}

impl Verifier {
    /// `None` if there is nothing to verify tokens with.
    pub fn new(
        secret: Option<Secret>,
        jwks: Option<Jwks>,
        parties: Parties,
    ) -> Result<Option<Verifier>> {
        if secret.is_none() && jwks.is_none() {
            ensure!(
                parties.issuers.is_empty() && parties.audiences.is_empty(),
                "--jwt-issuer and --jwt-audience need --jwks-url or --jwt-secret to verify tokens with"
            );
            return Ok(None);
        }
        ensure!(
            jwks.is_none() || !parties.issuers.is_empty(),
            "--jwks-url needs --jwt-issuer: the `iss` claim of your provider's tokens, since its keys \
             may sign for other customers too{}",
            if secret.is_some() {
                "; repeat it for the `iss` of the tokens that the secret signs"
            } else {
                ""
            }
        );
        let secret = secret.as_ref().map(Secret::verifying_key).transpose()?;
        Ok(Some(Verifier { secret, jwks, parties }))
    }

    /// May wait for the provider's keys. Safe to cancel.
    pub async fn verify(&self, token: &str) -> Result<Token, ProtocolError> {
        #[derive(Deserialize)]
        struct Known {
            sub: Option<Value>,
            exp: f64,
        }

        let token = Jws::parse(token.trim()).ok_or_else(malformed)?;
        let is_ours = token.algorithm.takes_a_secret();
        let claims = match (is_ours, &self.secret, &self.jwks) {
            (true, Some(secret), _) => token
                .payload(secret)
                .ok_or_else(|| refuse("the token is not signed with this server's secret"))?,
            (true, None, _) => return Err(needs(token.algorithm, "--jwt-secret")),
            (false, _, Some(jwks)) => verify_with_provider(&token, jwks).await?,
            (false, _, None) => return Err(needs(token.algorithm, "--jwks-url")),
        }
        .trim();
        // serde would also take an array for a struct.
        if !claims.starts_with('{') {
            return Err(malformed());
        }
        let registered: Registered = serde_json::from_str(claims).map_err(|_| malformed())?;
        registered.check_times(jsonwebtoken::get_current_timestamp() as f64)?;
        self.parties.check(registered, is_ours)?;
        let known: Known = serde_json::from_str(claims)
            .map_err(|_| refuse("the token has its sub or exp claim twice"))?;
        let lifetime = Duration::try_from_secs_f64(known.exp).ok();
        let expires = lifetime.and_then(|lifetime| SystemTime::UNIX_EPOCH.checked_add(lifetime));
        Ok(Token { claims: claims.into(), subject: known.sub, expires })
    }
}

impl Registered {
    fn check_times(&self, now: f64) -> Result<(), ProtocolError> {
        let seconds = |claim: &str, value: &Value| {
            let seconds = value.as_f64();
            seconds.ok_or_else(|| {
                refuse(format!("the token's {claim} claim is not a number of seconds"))
            })
        };
        let expiry = self.exp.as_ref().ok_or_else(|| refuse("the token has no exp claim"))?;
        if seconds("exp", expiry)? < now - CLOCK_SKEW_SECONDS {
            return Err(expired());
        }
        if let Some(start) = &self.nbf
            && seconds("nbf", start)? > now + CLOCK_SKEW_SECONDS
        {
            return Err(refuse("the token is not valid yet"));
        }
        Ok(())
    }
}

impl Parties {
    fn check(&self, claims: Registered, is_ours: bool) -> Result<(), ProtocolError> {
        check_party("iss", claims.iss, "--jwt-issuer", &self.issuers)?;
        // RFC 7519, 4.1.3. A provider signs for many apps; the secret is shared with this one alone.
        if let Some(audience) = &claims.aud
            && self.audiences.is_empty()
            && !is_ours
        {
            return Err(refuse(format!(
                "the token's aud claim is {audience}, and this server has no --jwt-audience; \
                 if that value is this app's, start the server with it"
            )));
        }
        check_party("aud", claims.aud, "--jwt-audience", &self.audiences)
    }
}

fn check_party(
    claim: &str,
    value: Option<Value>,
    flag: &str,
    allowed: &[String],
) -> Result<(), ProtocolError> {
    let is_allowed = |value: &Value| allowed.iter().any(|name| value == name);
    match value {
        _ if allowed.is_empty() => Ok(()),
        Some(Value::Array(values)) if claim == "aud" && values.iter().any(is_allowed) => Ok(()),
        Some(value) if is_allowed(&value) => Ok(()),
        Some(value) => Err(refuse(format!(
            "the token's {claim} claim is {value}, which is not one of this server's {flag}"
        ))),
        None => Err(refuse(format!("the token has no {claim} claim, which {flag} requires"))),
    }
}

async fn verify_with_provider<'a>(
    token: &'a Jws<'_>,
    jwks: &Jwks,
) -> Result<&'a str, ProtocolError> {
    let (asked, mut latest) = (Instant::now(), jwks.latest());
    loop {
        if let Some(claims) = verify_with_set(token, &latest.keys)? {
            return Ok(claims);
        }
        // Only a fetch that began after the token came can show that its key does not exist.
        match latest.began.is_some_and(|began| began > asked) {
            false => latest = jwks.after(&latest).await.ok_or_else(keys_unavailable)?,
            true if latest.has_failed => return Err(keys_unavailable()),
            true => {
                return Err(refuse(
                    "the token is not signed with a key at this server's --jwks-url",
                ));
            }
        }
    }
}

/// `None` if the token's key may be newer than the set.
fn verify_with_set<'a>(token: &'a Jws, keys: &KeySet) -> Result<Option<&'a str>, ProtocolError> {
    let id = token.key_id.as_deref();
    let mut fitting = keys.candidates(id, token.algorithm).peekable();
    let has_fitting_key = fitting.peek().is_some();
    for key in fitting {
        if let Some(claims) = token.payload(key) {
            return Ok(Some(claims));
        }
    }
    match id.is_some_and(|id| keys.has(id)) {
        false => Ok(None),
        true if has_fitting_key => {
            Err(refuse("the token is not signed with the key that it names"))
        }
        true => Err(refuse(format!("the key that the token names is not for {}", token.algorithm))),
    }
}

fn refuse(why: impl Into<String>) -> ProtocolError {
    Code::Unauthorized.because(why)
}

/// A claim as `->>` gives it.
pub fn claim_text(claim: &Value) -> String {
    claim.as_str().map_or_else(|| claim.to_string(), str::to_owned)
}

pub fn time_until(expiry: SystemTime) -> Duration {
    expiry.duration_since(SystemTime::now()).unwrap_or_default()
}

pub fn expired() -> ProtocolError {
    refuse("the token has expired")
}

fn malformed() -> ProtocolError {
    refuse(
        "the token is cut short, or is not a JWT signed with an algorithm that this server knows; \
         send it bare, without \"Bearer\" or quotes",
    )
}

fn needs(algorithm: Algorithm, flag: &str) -> ProtocolError {
    refuse(format!("the token is signed with {algorithm}, and this server has no {flag}"))
}

fn keys_unavailable() -> ProtocolError {
    Code::Unavailable.because("the server cannot fetch the keys for tokens just now; connect again")
}
