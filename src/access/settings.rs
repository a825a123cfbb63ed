//! The Postgres settings that `--claim-setting` fills from a token's claims.

use super::Identity;
use super::roles::find;
use crate::catalog::SchemaObjects;
use crate::postgres::Setting;
use crate::protocol::{Code, ProtocolError};
use anyhow::{Context, Result, ensure};
use std::str::FromStr;

#[derive(Debug, Clone)]
pub struct ClaimSetting {
    name: String,
    claim: String,
}

impl FromStr for ClaimSetting {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<ClaimSetting> {
        let parts = text.split_once('=').map(|(name, claim)| (name.trim(), claim.trim()));
        let (name, claim) = parts
            .filter(|(_, claim)| !claim.is_empty())
            .context("give a setting and a claim, as in app.tenant_id=org")?;
        let name = name.to_ascii_lowercase();
        let is_word = |part: &str| {
            part.starts_with(|first: char| !first.is_ascii_digit())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        ensure!(
            name.contains('.') && name.split('.').all(is_word),
            "name a setting of your own, which has a dot, as app.tenant_id does"
        );
        ensure!(
            name != "request.jwt.claims" && !name.starts_with("pgwake."),
            "pgwake sets {name} itself"
        );
        Ok(ClaimSetting { name, claim: claim.into() })
    }
}

impl ClaimSetting {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// A string is the value itself, and anything else its JSON.
    pub fn under(&self, claims: &str) -> Result<Setting, ProtocolError> {
        let json = find(claims, &self.claim).filter(|json| *json != "null");
        let value = json.map(|json| serde_json::from_str(json).unwrap_or_else(|_| json.to_owned()));
        if value.as_ref().is_some_and(|value| value.contains('\0')) {
            let message = format!("the token's {} claim holds the character U+0000", self.claim);
            return Err(Code::Unauthorized.because(message));
        }
        Ok(Setting { name: self.name.clone(), value })
    }
}

/// Those of the settings that have no value for this user, unless that is as it should be.
pub fn unset_among<'a>(
    read: impl Iterator<Item = &'a str> + Clone,
    identity: &Identity,
    library: &SchemaObjects,
) -> Vec<&'a str> {
    // Supabase's helpers try these older settings before the claims.
    let reads_claims = read.clone().any(|name| name == "request.jwt.claims");
    let is_unset = |name: &&str| match identity.settings.iter().find(|it| it.name == *name) {
        _ if library.settings.iter().any(|configured| configured == name) => false,
        Some(setting) => setting.value.is_none() && identity.expires.is_some(),
        None => name.contains('.') && !(reads_claims && name.starts_with("request.jwt.claim")),
    };
    read.filter(is_unset).collect()
}

/// For the developer, who would otherwise see only that rows are missing.
pub fn advice_on(unset: &[&str], table: &str) -> Option<String> {
    let first = unset.first()?;
    Some(format!(
        "the policies of \"{table}\" read the setting {}, which has no value; start pgwake \
         with --claim-setting {first}=CLAIM, and put that claim in the token",
        unset.join(" and ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_gives_its_text_or_its_json() {
        let claims =
            r#"{"org": 7, "who": "a'b", "app": {"teams": [1]}, "none": null, "nul": "\u0000"}"#;
        let value =
            |flag: &str| flag.parse::<ClaimSetting>().unwrap().under(claims).map(|it| it.value);
        for (claim, expected) in [
            ("org", Some("7")),
            ("who", Some("a'b")),
            ("app.teams", Some("[1]")),
            ("none", None),
            ("x", None),
        ] {
            assert_eq!(value(&format!(" App.x = {claim}")), Ok(expected.map(String::from)));
        }
        assert!(value("app.x=nul").is_err());
        for bad in
            ["app.x", "app.x=", "role=org", "app.=org", "a.b c=org", "request.jwt.claims=org"]
        {
            assert!(bad.parse::<ClaimSetting>().is_err(), "{bad}");
        }
    }
}
