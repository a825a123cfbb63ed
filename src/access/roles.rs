//! Which Postgres role a token's claims pick.

use crate::protocol::{Code, ProtocolError};
use serde_json::value::RawValue;
use std::collections::HashMap;

pub const DEFAULT_ROLE_CLAIM: &str = "role";

/// The roles that a token may get, the weakest first, and the claim that picks one.
pub struct TokenRoles {
    pub names: Vec<String>,
    pub claim: String,
}

impl TokenRoles {
    pub(super) fn pick(&self, claims: &str) -> Result<&String, ProtocolError> {
        let refuse = |why: &str| {
            Code::Unauthorized.because(format!(
                "the token's {} claim {why}; if the provider has its own use for that claim, \
                 name another with --role-claim",
                self.claim
            ))
        };
        let value = find(claims, &self.claim).unwrap_or("null");
        let named: Vec<String> = match serde_json::from_str::<Option<String>>(value) {
            Ok(name) => Vec::from_iter(name),
            Err(_) => serde_json::from_str(value)
                .map_err(|_| refuse("is not a string or a list of strings"))?,
        };
        let role = if named.is_empty() {
            self.names.first()
        } else {
            self.names.iter().rfind(|role| named.contains(role))
        };
        role.ok_or_else(|| {
            refuse(&format!("is {value:.80}, which is not one of this server's --role"))
        })
    }
}

/// A dot leads into an object, unless a claim has it in its name, as Auth0's URLs do.
pub(super) fn find<'a>(object: &'a str, path: &str) -> Option<&'a str> {
    let members: HashMap<String, &RawValue> = serde_json::from_str(object).ok()?;
    if let Some(value) = members.get(path) {
        return Some(value.get());
    }
    let mut dots = path.match_indices('.');
    dots.find_map(|(at, _)| find(members.get(&path[..at])?.get(), &path[at + 1..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_named_claim_picks_the_role() {
        for (claim, claims, expected) in [
            ("role", r#"{}"#, Some("member")),
            ("role", r#"{"role": null}"#, Some("member")),
            ("role", r#"{"role": "admin"}"#, Some("admin")),
            ("role", r#"{"role": "postgres"}"#, None),
            ("role", r#"{"role": ""}"#, None),
            ("role", r#"{"role": 7}"#, None),
            ("role", r#"{"role": {"admin": true}}"#, None),
            ("role", r#"{"role": []}"#, Some("member")),
            ("role", r#"{"role": ["billing", "member"]}"#, Some("member")),
            ("role", r#"{"role": ["admin", "member"]}"#, Some("admin")),
            ("role", r#"{"role": ["billing"]}"#, None),
            ("pg", r#"{"role": "admin"}"#, Some("member")),
            ("pg", r#"{"role": ["billing"], "pg": "admin"}"#, Some("admin")),
            ("https://a.example/role", r#"{"https://a.example/role": "admin"}"#, Some("admin")),
            ("app.role", r#"{"app": {"role": "admin"}}"#, Some("admin")),
            ("app.role", r#"{"app": "admin", "role": "admin"}"#, Some("member")),
            (
                "https://a.example.role",
                r#"{"https://a.example": {"role": "admin"}}"#,
                Some("admin"),
            ),
        ] {
            let names = vec!["member".into(), "admin".into()];
            let roles = TokenRoles { names, claim: claim.into() };
            assert_eq!(
                roles.pick(claims).ok().map(String::as_str),
                expected,
                "{claim} of {claims}"
            );
        }
    }
}
