//! The demo: its schema, its page, and tokens for its users.
//!
//! The page is built from web-client/demo by web-client/scripts/build-demo.js.

use crate::postgres::Session;
use crate::server::{Resource, Site};
use anyhow::{Context, Result};
use pgwake_serving::tokens::Secret;
use std::path::Path;

pub const ROLE: &str = "visitor";

/// In order. Each comes with the version that it leads to, which is kept as the role's comment.
const STEPS: [(&str, &str); 2] = [
    (include_str!("../../../sql/demo.sql"), "pgwake demo 2"),
    (include_str!("../../../sql/demo_numbers.sql"), "pgwake demo 3"),
];
const USERS: &[&str] = &["ann", "bob", "cam"];
const TOKEN_SECONDS: u64 = 60 * 60;
const TEXT: &str = "text/plain; charset=utf-8";

macro_rules! generated {
    ($name:literal) => {
        include_str!(concat!("../../../web-client/demo/generated/", $name))
    };
}

/// Path, content type and content.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", generated!("index.html")),
    ("/app.js", "text/javascript; charset=utf-8", generated!("app.js")),
    ("/app.css", "text/css; charset=utf-8", generated!("app.css")),
    ("/icon.svg", "image/svg+xml", generated!("icon.svg")),
    ("/licenses.txt", TEXT, generated!("licenses.txt")),
];

/// Makes or upgrades it.
pub async fn load_schema(session: &Session, data_dir: &Path) -> Result<()> {
    let sql = format!(
        "select shobj_description(oid, 'pg_authid') from pg_roles where rolname = '{ROLE}'"
    );
    let mut done = 0;
    if let Some(role) = session.optional_row(&sql, &[]).await? {
        let found: Option<&str> = role.try_get(0)?;
        done = 1 + STEPS.iter().position(|(_, version)| Some(*version) == found).with_context(|| {
            format!(
                "{} holds the demo of another version of pgwake; delete that folder to start again, \
                 or keep it and choose another --data-dir",
                data_dir.display()
            )
        })?;
    }
    let steps = STEPS[done..]
        .iter()
        .map(|(sql, version)| format!("{sql} comment on role {ROLE} is '{version}';"));
    match session.run(&String::from_iter(steps)).await {
        // The database may have become the user's own, with the demo's tables changed or gone.
        Err(error) if done > 0 => tracing::warn!(
            "the demo's page may not work, since its tables cannot be upgraded: {error}"
        ),
        outcome => outcome?,
    }
    Ok(())
}

pub fn site(secret: Secret) -> Site {
    Box::new(move |path| match path.strip_prefix("/token/") {
        Some(user) => token(&secret, user),
        None => file(path),
    })
}

fn file(path: &str) -> Option<Resource> {
    let &(_, content_type, content) = FILES.iter().find(|(known, ..)| *known == path)?;
    Some(Resource { content_type, body: content.into() })
}

fn token(secret: &Secret, user: &str) -> Option<Resource> {
    let user = USERS.iter().find(|known| **known == user)?;
    let expiry = jsonwebtoken::get_current_timestamp() + TOKEN_SECONDS;
    let signed = secret.sign(&serde_json::json!({"sub": user, "exp": expiry}));
    let token = signed.inspect_err(|error| tracing::error!("cannot sign a token: {error}")).ok()?;
    Some(Resource { content_type: TEXT, body: token.into() })
}
