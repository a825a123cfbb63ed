//! From a token, or the lack of one, to a role and claims.

use crate::protocol::{Code, Refusal};
use anyhow::{Result, ensure};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// RFC 7518 asks for a key as long as the hash.
const MIN_SECRET_BYTES: usize = 32;
const CLOCK_SKEW_SECONDS: u64 = 2;

#[derive(Debug)]
pub struct Identity {
    pub role: String,
    /// JSON, for `request.jwt.claims`.
    pub claims: String,
    pub subject: Option<serde_json::Value>,
    pub expires: Option<SystemTime>,
    pub may_replay: bool,
}

pub struct Gate {
    anon_role: Option<String>,
    token_roles: Vec<String>,
    replay_roles: Vec<String>,
    key: Option<DecodingKey>,
}

impl Gate {
    pub fn new(
        anon_role: Option<String>,
        token_roles: Vec<String>,
        replay_roles: Vec<String>,
        secret: Option<&str>,
    ) -> Result<Gate> {
        ensure!(
            secret.is_none() || !token_roles.is_empty(),
            "--jwt-secret needs --role: the Postgres role that a token gets"
        );
        ensure!(
            secret.is_some() || token_roles.is_empty(),
            "--role needs --jwt-secret to verify tokens with"
        );
        ensure!(
            anon_role.is_some() || secret.is_some(),
            "say who may connect: --anon-role ROLE for clients without a token, \
             or --jwt-secret SECRET with --role ROLE for those with one"
        );
        let is_clean = |secret: &str| secret.trim_matches(['"', '\'']).trim() == secret;
        ensure!(
            secret.is_none_or(is_clean),
            "--jwt-secret starts or ends with white space or a quote; remove that"
        );
        ensure!(
            secret.is_none_or(|secret| secret.len() >= MIN_SECRET_BYTES),
            "--jwt-secret must have at least {MIN_SECRET_BYTES} bytes; `openssl rand -hex 32` makes one"
        );
        let key = secret.map(|secret| DecodingKey::from_secret(secret.as_bytes())).transpose()?;
        let gate = Gate { anon_role, token_roles, replay_roles, key };
        for role in &gate.replay_roles {
            ensure!(
                gate.roles().contains(role),
                "--replay-role {role} must also be the --anon-role or a --role"
            );
        }
        Ok(gate)
    }

    /// Every role that a connection can have.
    pub fn roles(&self) -> Vec<String> {
        self.anon_role.iter().chain(&self.token_roles).cloned().collect()
    }

    pub fn anonymous(&self) -> Option<Arc<Identity>> {
        self.anon_role.as_ref().map(|role| Arc::new(self.identity(role)))
    }

    pub fn verify(&self, token: &str) -> Result<Arc<Identity>, Refusal> {
        #[derive(Deserialize)]
        struct Known {
            role: Option<String>,
            sub: Option<serde_json::Value>,
            exp: f64,
        }

        let refuse = |why: &str| Code::Unauthorized.because(why);
        let key = self
            .key
            .as_ref()
            .ok_or_else(|| refuse("this server takes no tokens; it has no --jwt-secret"))?;
        let validation = Validation {
            algorithms: vec![Algorithm::HS256, Algorithm::HS384, Algorithm::HS512],
            leeway: CLOCK_SKEW_SECONDS,
            validate_nbf: true,
            validate_aud: false,
            ..Validation::default()
        };
        let verified = jsonwebtoken::decode::<Box<RawValue>>(token.trim(), key, &validation);
        let verified = verified.map_err(|error| match error.kind() {
            ErrorKind::ExpiredSignature => refuse("the token has expired"),
            ErrorKind::ImmatureSignature => refuse("the token is not valid yet"),
            ErrorKind::MissingRequiredClaim(_) => refuse("the token has no exp claim"),
            ErrorKind::InvalidSignature => {
                refuse("the token is not signed with this server's secret")
            }
            _ => refuse(
                "the token is not a JWT signed with HS256, HS384 or HS512; \
                 send it bare, without \"Bearer\" or quotes",
            ),
        })?;
        let claims = verified.claims.get();
        let known: Known = serde_json::from_str(claims)
            .map_err(|_| refuse("the token's role claim is not a string"))?;
        let role = self
            .token_roles
            .iter()
            .find(|role| known.role.as_ref().is_none_or(|named| named == *role));
        let role = role
            .ok_or_else(|| refuse("the token's role claim is not one of this server's --role"))?;
        let lifetime = Duration::try_from_secs_f64(known.exp).ok();
        Ok(Arc::new(Identity {
            claims: claims.to_owned(),
            subject: known.sub,
            expires: lifetime.and_then(|lifetime| SystemTime::UNIX_EPOCH.checked_add(lifetime)),
            ..self.identity(role)
        }))
    }

    fn identity(&self, role: &String) -> Identity {
        let may_replay = self.replay_roles.contains(role);
        Identity {
            role: role.clone(),
            claims: "{}".into(),
            subject: None,
            expires: None,
            may_replay,
        }
    }
}
