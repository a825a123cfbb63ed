//! Whom a transaction acts as.

use super::Text;
use postgres_protocol::escape::escape_literal;

#[derive(Debug, Clone, Copy, PartialEq, Hash)]
pub struct Actor<'a> {
    pub role: &'a str,
    /// JSON, for `request.jwt.claims`.
    pub claims: &'a str,
    pub settings: &'a [Setting],
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Setting {
    pub name: String,
    /// `None` for its default.
    pub value: Option<String>,
}

impl Actor<'_> {
    /// Values to select. Unlike `SET`, that keeps the claims out of `pg_stat_statements`.
    pub fn sql(&self) -> String {
        let claims = Text::ascii_json(self.claims).0;
        let own = [("request.jwt.claims", claims.as_deref()), ("role", Some(self.role))];
        let custom = self.settings.iter().map(|it| (it.name.as_str(), it.value.as_deref()));
        let calls = custom.chain(own).map(|(name, value)| {
            let (name, value) = (escape_literal(name), value.map_or("null".into(), escape_literal));
            format!("pg_catalog.set_config({name}, {value}, true) is null")
        });
        Vec::from_iter(calls).join(", ")
    }
}
