//! Reads a connection string in libpq's URL or keyword form.
//!
//! A mistyped password can spill into any other part, so no error here repeats a value.

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use std::collections::HashMap;

/// Each key that pgwake acts on, with the variable that libpq reads when the key is absent.
const KEYS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslcertmode", "PGSSLCERTMODE"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("ssl_min_protocol_version", "PGSSLMINPROTOCOLVERSION"),
    ("ssl_max_protocol_version", "PGSSLMAXPROTOCOLVERSION"),
    ("requiressl", "PGREQUIRESSL"),
    ("require_auth", "PGREQUIREAUTH"),
    ("requirepeer", "PGREQUIREPEER"),
    ("passfile", "PGPASSFILE"),
];

/// Those of node-postgres and Prisma, which have no variable.
const OTHER_KEYS: &[&str] = &["ssl", "sslaccept"];

/// Tuning for other drivers, and what pgwake decides itself. None of them guards a connection.
const IGNORED_KEYS: &[&str] = &[
    "binary",
    "client_encoding",
    "connectionTimeoutMillis",
    "connection_limit",
    "fallback_application_name",
    "gssdelegation",
    "gsslib",
    "idleTimeoutMillis",
    "idle_in_transaction_session_timeout",
    "keepAlive",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "krbsrvname",
    "load_balance_hosts",
    "lock_timeout",
    "max",
    "max_connection_lifetime",
    "max_idle_connection_lifetime",
    "max_protocol_version",
    "pgbouncer",
    "pool_timeout",
    "query_timeout",
    "replication",
    "schema",
    "single_use_connections",
    "socket_timeout",
    "sslcompression",
    "sslkeylogfile",
    "sslpassword",
    "sslsni",
    "statement_cache_size",
    "statement_timeout",
    "supa",
    "target_session_attrs",
    "tcp_user_timeout",
    "uselibpqcompat",
];

const ENCODE_HINT: &str =
    "if the password holds / ? # or %, percent-encode it (%2F %3F %23 %25) or set PGPASSWORD";

/// Has no `Debug`, since it holds the password.
#[derive(Default)]
pub struct ConnInfo(HashMap<&'static str, String>);

impl ConnInfo {
    pub fn parse(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<ConnInfo> {
        // An env file for Docker passes its quotes on.
        let unquoted = |quote| text.trim().strip_prefix(quote)?.strip_suffix(quote);
        let text = unquoted('"').or_else(|| unquoted('\'')).unwrap_or(text).trim();
        let mut info = ConnInfo::default();
        match text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) {
            Some(rest) => info.read_url(rest)?,
            None => info.read_keywords(text)?,
        }
        // These are named in errors, ours and Postgres's.
        ensure!(
            info.0
                .iter()
                .all(|(key, value)| *key == "password"
                    || !value.to_lowercase().contains("password=")),
            "`password=` is inside another part of the connection string; keywords are separated by spaces, \
             and a URL's parameters start with ?"
        );
        // A variable must not outrank what the string says of TLS in other words.
        let has_tls_switch = info.get("ssl").is_some_and(|ssl| ssl != "false")
            || info.get("sslaccept") == Some("strict");
        for (key, variable) in KEYS {
            if info.get(key).is_none() && !(*key == "sslmode" && has_tls_switch) {
                info.0.extend(environment(variable).map(|value| (*key, value)));
            }
        }
        Ok(info)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Returns whether the key is known.
    fn set(&mut self, key: &str, value: String) -> bool {
        match (key, value.as_str()) {
            ("ssl", "") => self.set(key, "true".into()),
            ("database", _) => self.set("dbname", value),
            ("gssencmode", "disable" | "prefer") | ("min_protocol_version", "3.0") => true,
            _ => match known(key) {
                Some(known) => {
                    self.0.insert(known, value);
                    true
                }
                None => IGNORED_KEYS.contains(&key),
            },
        }
    }

    fn read_url(&mut self, url: &str) -> Result<()> {
        // A password may hold a bare `@` or `?`, and so may the query of a URL that has no path.
        let before_path = url.split('/').next().unwrap_or(url);
        let starts_query = |at: &usize| {
            let key = before_path[at + 1..].split_once('=').map(|(key, _)| key);
            key.and_then(known).is_some()
        };
        let query_start = before_path.match_indices('?').map(|(at, _)| at).find(starts_query);
        let credentials_end = before_path[..query_start.unwrap_or(before_path.len())].rfind('@');
        let (credentials, rest) = match credentials_end {
            Some(at) => (&url[..at], &url[at + 1..]),
            None => ("", url),
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (addresses, dbname) = rest.split_once('/').unwrap_or((rest, ""));
        ensure!(!dbname.contains('@'), "the database URL has an @ after its host; {ENCODE_HINT}");

        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let (hosts, ports): (Vec<&str>, Vec<&str>) = addresses.split(',').map(split_port).unzip();
        ensure!(
            ports.iter().all(|port| port.bytes().all(|byte| byte.is_ascii_digit())),
            "the port in the database URL is not a number; {ENCODE_HINT}"
        );
        let (host, port) = (hosts.join(","), ports.join(","));
        let parts = [
            ("user", user),
            ("password", password),
            ("host", &host),
            ("port", &port),
            ("dbname", dbname),
        ];
        for (key, value) in parts {
            self.set(key, decode(value)?);
        }
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            // Node and Prisma write a space as +. To Postgres, `-c+` means nothing.
            let is_form_encoded = key == "options" && value.starts_with("-c+");
            let value = if is_form_encoded { &value.replace('+', " ") } else { value };
            if !self.set(key, decode(value)?) {
                ensure!(
                    key == "sslidentity" || !(query.contains('@') || query.contains("password=")),
                    "the database URL has a parameter that pgwake does not support; {ENCODE_HINT}"
                );
                bail!(unsupported(key));
            }
        }
        Ok(())
    }

    fn read_keywords(&mut self, mut rest: &str) -> Result<()> {
        const FORMS: &str = "write the connection string as postgres://user:password@host:5432/dbname \
                             or as host=… user=… dbname=…, with 'quotes' around a value that has spaces";
        ensure!(!rest.is_empty(), "the connection string is empty; {FORMS}");
        let mut after_password = false;
        while !rest.is_empty() {
            let is_word = |key: &str| key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_');
            let (key, tail) = rest
                .split_once('=')
                .map(|(key, tail)| (key.trim_end(), tail.trim_start()))
                .filter(|(key, _)| is_word(key))
                .context(FORMS)?;
            let (value, tail) = keyword_value(tail)?;
            if !self.set(key, value) {
                ensure!(!after_password, "an unknown word follows the password; {FORMS}");
                bail!(unsupported(key));
            }
            after_password = key.ends_with("password");
            rest = tail.trim_start();
        }
        Ok(())
    }
}

fn known(key: &str) -> Option<&'static str> {
    KEYS.iter().map(|(known, _)| known).chain(OTHER_KEYS).copied().find(|known| *known == key)
}

/// The key may guard the connection, so the advice is never just to remove it.
fn unsupported(key: &str) -> String {
    let advice = match key {
        "sslidentity" => {
            "run `openssl pkcs12 -in FILE -nodes -out client.pem`, and give that file as both \
             sslcert and sslkey, and the server's authority as sslrootcert"
        }
        "gssencmode" => "it has no GSSAPI, so encrypt with sslmode=verify-full in its place",
        "service" => "write out the keys of that service in its place",
        _ => "check its spelling against the keys in docs/commands.md",
    };
    format!("pgwake does not support \"{key}\" in the connection string; {advice}")
}

fn split_port(address: &str) -> (&str, &str) {
    match address.strip_prefix('[').and_then(|address| address.split_once(']')) {
        Some((ipv6, port)) => (ipv6, port.strip_prefix(':').unwrap_or(port)),
        None => address.split_once(':').unwrap_or((address, "")),
    }
}

fn decode(text: &str) -> Result<String> {
    let decoded = percent_decode_str(text).decode_utf8().ok();
    Ok(decoded
        .with_context(|| format!("the database URL has a bad % escape; {ENCODE_HINT}"))?
        .into())
}

/// Returns the value and what follows it.
fn keyword_value(text: &str) -> Result<(String, &str)> {
    let quoted = text.starts_with('\'');
    let mut characters = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    while let Some(character) = characters.next() {
        match character {
            '\\' => value.extend(characters.next()),
            '\'' if quoted => return Ok((value, characters.as_str())),
            _ if character.is_whitespace() && !quoted => return Ok((value, characters.as_str())),
            _ => value.push(character),
        }
    }
    ensure!(!quoted, "a quote in the connection string is never closed");
    Ok((value, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str, expected: &[(&str, &str)]) {
        let info = ConnInfo::parse(text, |_| None).unwrap();
        for (key, _) in KEYS {
            let value = expected.iter().find(|(name, _)| name == key).map(|(_, value)| *value);
            assert_eq!(info.get(key), value, "{key} of {text}");
        }
    }

    #[test]
    fn urls_mean_what_they_mean_to_libpq() {
        check(
            "postgresql://u:a:b%40c%2Fd+e%20%25@h:6/c?sslmode=require&pgbouncer=true\r\n",
            &[
                ("user", "u"),
                ("password", "a:b@c/d+e %"),
                ("host", "h"),
                ("port", "6"),
                ("dbname", "c"),
                ("sslmode", "require"),
            ],
        );
        check("postgres://u:p@s?#@h", &[("user", "u"), ("password", "p@s?#"), ("host", "h")]);
        check("postgres://[::1]:5,b:6/d", &[("host", "::1,b"), ("port", "5,6"), ("dbname", "d")]);
        check("postgres://%2Frun%2Fpg/d", &[("host", "/run/pg"), ("dbname", "d")]);
        check("postgres://?host=/run/pg&user=a@b", &[("host", "/run/pg"), ("user", "a@b")]);
        check("\"postgres://h\"\r", &[("host", "h")]);
        check("postgres://h?user=a@b", &[("host", "h"), ("user", "a@b")]);
    }

    #[test]
    fn keywords_take_quotes_escapes_and_spaces() {
        check(
            r"host = h  password='it\'s a \\' user=a\ b dbname=''",
            &[("host", "h"), ("password", r"it's a \"), ("user", "a b")],
        );
    }

    #[test]
    fn the_environment_fills_only_what_is_absent() {
        let info = ConnInfo::parse("user=u", |variable| Some(variable.into())).unwrap();
        assert_eq!((info.get("user"), info.get("password")), (Some("u"), Some("PGPASSWORD")));
    }

    #[test]
    fn no_error_repeats_a_password() {
        for text in [
            "postgres://u:s3cret/s3cret@h/d",
            "postgres://u:12/x?s3cret=s3cret@h/d",
            "postgres://u:s3cret%FF@h/d",
            "postgres://h/d?password=x&s3cret",
            "mysql://u:s3cret@h/d?a=b",
            "password=x s3cret=y",
            "password=x s3cret host=h",
            "password='s3cret",
            "postgres://u@h/d&password=s3cret",
            "host=h;user=u;Password=s3cret",
            "user= password=s3cret",
        ] {
            let error = ConnInfo::parse(text, |_| None).err().expect(text);
            assert!(!format!("{error:#}").contains("s3cret"), "{error:#}");
        }
    }

    #[test]
    fn a_misspelt_guard_is_not_ignored() {
        let error = ConnInfo::parse("postgres://h/d?sslmod=verify-full", |_| None).err().unwrap();
        assert!(error.to_string().contains("sslmod"));
    }

    #[test]
    fn a_guard_that_is_not_supported_gets_a_replacement() {
        for (guard, advice) in [
            ("sslidentity=me.p12&sslpassword=s3cret", "openssl pkcs12"),
            ("gssencmode=require", "verify-full"),
        ] {
            let error =
                ConnInfo::parse(&format!("postgres://h/d?{guard}"), |_| None).err().unwrap();
            let error = error.to_string();
            assert!(error.contains(advice) && !error.contains("s3cret"), "{error}");
        }
    }

    #[test]
    fn the_tuning_of_node_and_prisma_is_passed_over() {
        check(
            "postgres://h?schema=a&statement_cache_size=0&socket_timeout=5&query_timeout=9&options=-c+a.b%3D%2B1",
            &[("host", "h"), ("options", "-c a.b=+1")],
        );
    }
}
