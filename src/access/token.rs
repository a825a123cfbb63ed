//! From a token, or the lack of one, to a role and claims.

use super::{ClaimSetting, TokenRoles};
use crate::postgres::{Actor, Setting};
use crate::protocol::{Code, ProtocolError};
use crate::turns::User;
use anyhow::{Result, ensure};
use pgwake_serving::tokens::{Token, Verifier, claim_text, time_until};
use serde_json::value::RawValue;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

#[derive(Debug, Default)]
pub struct Identity {
    pub role: String,
    /// JSON, for `request.jwt.claims`.
    pub claims: String,
    /// One for each `--claim-setting`.
    pub settings: Vec<Setting>,
    pub subject: Option<serde_json::Value>,
    pub expires: Option<SystemTime>,
    pub may_replay: bool,
}

impl Identity {
    pub fn actor(&self) -> Actor<'_> {
        Actor { role: &self.role, claims: &self.claims, settings: &self.settings }
    }

    /// `None` if it never expires.
    pub fn time_left(&self) -> Option<std::time::Duration> {
        self.expires.map(time_until)
    }

    pub fn user(&self) -> User {
        User(crate::digest::short_digest_of(&(&self.role, &self.subject)))
    }

    /// Its `sub`, as `->>` gives it.
    pub fn name(&self) -> Option<String> {
        self.subject.as_ref().map(claim_text)
    }

    /// Whether its claims differ from the earlier ones only as those of a renewed token do.
    pub fn renews(&self, earlier: &Identity) -> bool {
        let lasting = |identity: &Identity| {
            let mut claims: BTreeMap<String, &RawValue> =
                serde_json::from_str(&identity.claims).ok()?;
            claims.retain(|name, _| !["exp", "iat", "nbf", "jti"].contains(&name.as_str()));
            serde_json::to_string(&claims).ok()
        };
        self.settings == earlier.settings
            && lasting(self).is_some_and(|own| Some(own) == lasting(earlier))
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|expiry| expiry <= SystemTime::now())
    }
}

pub struct Gate {
    anon_role: Option<String>,
    token_roles: TokenRoles,
    replay_roles: Vec<String>,
    verifier: Option<Verifier>,
    settings: Vec<ClaimSetting>,
}

impl Gate {
    pub fn new(
        anon_role: Option<String>,
        token_roles: TokenRoles,
        replay_roles: Vec<String>,
        verifier: Option<Verifier>,
    ) -> Result<Gate> {
        ensure!(
            verifier.is_none() || !token_roles.names.is_empty(),
            "--jwks-url and --jwt-secret need --role: the Postgres role that a token gets"
        );
        ensure!(
            verifier.is_some() || token_roles.names.is_empty(),
            "--role needs --jwks-url or --jwt-secret to verify tokens with"
        );
        ensure!(
            anon_role.is_some() || verifier.is_some(),
            "say who may connect: --anon-role ROLE for clients without a token, \
             or --role ROLE with --jwks-url URL or --jwt-secret SECRET for those with one"
        );
        let gate = Gate { anon_role, token_roles, replay_roles, verifier, settings: Vec::new() };
        for role in &gate.replay_roles {
            ensure!(
                gate.roles().contains(role),
                "--replay-role {role} must also be the --anon-role or a --role"
            );
        }
        Ok(gate)
    }

    pub fn with_settings(self, settings: Vec<ClaimSetting>) -> Result<Gate> {
        for (place, setting) in settings.iter().enumerate() {
            let (name, earlier) = (setting.name(), &settings[..place]);
            ensure!(
                earlier.iter().all(|it| it.name() != name),
                "--claim-setting names {name} twice"
            );
        }
        Ok(Gate { settings, ..self })
    }

    /// Every role that a connection can have.
    pub fn roles(&self) -> Vec<String> {
        self.anon_role.iter().chain(&self.token_roles.names).cloned().collect()
    }

    pub fn anonymous(&self) -> Option<Arc<Identity>> {
        self.anon_role.as_ref().map(|role| Arc::new(self.identity(role)))
    }

    /// May wait for the provider's keys. Safe to cancel.
    pub async fn verify(&self, token: &str) -> Result<Arc<Identity>, ProtocolError> {
        let verifier = self.verifier.as_ref().ok_or_else(|| {
            Code::Unauthorized
                .because("this server takes no tokens; it has no --jwks-url or --jwt-secret")
        })?;
        let Token { claims, subject, expires } = verifier.verify(token).await?;
        let role = self.token_roles.pick(&claims)?;
        let settings = self.settings.iter().map(|setting| setting.under(&claims));
        Ok(Arc::new(Identity {
            settings: settings.collect::<Result<_, _>>()?,
            claims,
            subject,
            expires,
            ..self.identity(role)
        }))
    }

    fn identity(&self, role: &String) -> Identity {
        let may_replay = self.replay_roles.contains(role);
        Identity {
            role: role.clone(),
            claims: "{}".into(),
            settings: self.settings.iter().flat_map(|setting| setting.under("{}")).collect(),
            subject: None,
            expires: None,
            may_replay,
        }
    }
}
