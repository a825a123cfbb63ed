use super::serve::RoleClaimOption;
use anyhow::{Context, Result};
use pgwake_serving::options::PartyOptions;
use pgwake_serving::secrets::SecretOption;
use serde_json::value::{RawValue, to_raw_value};
use std::collections::BTreeMap;

/// Raw, so that a long number keeps its digits.
type Claims = BTreeMap<String, Box<RawValue>>;

#[derive(clap::Args)]
#[command(
    after_help = "Example: pgwake tail --token \"$(pgwake token --sub ann --claim team=7)\"",
    mut_arg("jwt_issuer", |flag| flag.help("The `iss` claim; of several, the first")),
    mut_arg("jwt_audience", |flag| flag.help("The `aud` claim. Repeatable"))
)]
pub struct Options {
    #[command(flatten)]
    secret: SecretOption,
    /// The `sub` claim: the user's id
    #[arg(long, value_name = "ID")]
    sub: Option<String>,
    /// The value of the --role-claim; without it, the server's first --role applies
    #[arg(long)]
    role: Option<String>,
    #[command(flatten)]
    role_claim: RoleClaimOption,
    /// A further claim, whose value is JSON or else text; or a JSON object of claims. Repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_claims)]
    claim: Vec<Claims>,
    /// How long the token lasts, such as 90s or 7d
    #[arg(long, value_name = "TIME", default_value = "1h")]
    expires_in: humantime::Duration,
    #[command(flatten)]
    parties: PartyOptions,
}

fn parse_claims(text: &str) -> Result<Claims> {
    if text.trim_start().starts_with('{') {
        return Ok(serde_json::from_str(text)?);
    }
    let pair = text.split_once('=').filter(|(name, _)| !name.trim().is_empty());
    let (name, value) = pair.context("write it like team=7, or like '{\"team\": 7}'")?;
    let value = serde_json::from_str(value).or_else(|_| to_raw_value(value))?;
    Ok([(name.trim().into(), value)].into())
}

pub fn run(options: Options) -> Result<()> {
    let secret = options.secret.read()?.context(
        "give the server's secret with --jwt-secret or --jwt-secret-file; \
         `pgwake dev` prints the command for its own",
    )?;
    let now = jsonwebtoken::get_current_timestamp();
    let expiry =
        now.checked_add(options.expires_in.as_secs()).context("--expires-in is too long")?;
    let parties = options.parties.tidied();
    let audience = match parties.audiences.as_slice() {
        [] => None,
        [only] => Some(to_raw_value(only)),
        several => Some(to_raw_value(several)),
    };
    let mut claims = Claims::new();
    for (name, value) in [
        ("iat", Some(to_raw_value(&now))),
        ("exp", Some(to_raw_value(&expiry))),
        ("iss", parties.issuers.first().map(to_raw_value)),
        ("aud", audience),
        ("sub", options.sub.as_ref().map(to_raw_value)),
        (&options.role_claim.tidied(), options.role.as_ref().map(to_raw_value)),
    ] {
        claims.extend(value.transpose()?.map(|value| (name.into(), value)));
    }
    claims.extend(options.claim.into_iter().flatten());
    super::say(secret.sign(&claims)?);
    Ok(())
}
