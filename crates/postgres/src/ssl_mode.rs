//! How much TLS a connection string asks for, in the words of libpq, node-postgres or Prisma.

use super::conninfo::ConnInfo;
use anyhow::{Context, Result, bail, ensure};

/// From the weakest to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    /// Unlike `Require`, it checks no certificate even if there is a root file.
    NoVerify,
    Require,
    VerifyCa,
    VerifyFull,
}

const NAMES: &str = "disable, allow, prefer, no-verify, require, verify-ca or verify-full";

impl SslMode {
    pub fn of(info: &ConnInfo) -> Result<SslMode> {
        let named = info
            .get("sslmode")
            .map(|name| SslMode::named(name).with_context(|| format!("sslmode must be {NAMES}")));
        let switch = match info.get("ssl") {
            // node-postgres takes this text for a yes, and other drivers for a no.
            None | Some("false") => None,
            Some("0") => Some(SslMode::Disable),
            // libpq's meaning. Only node-postgres knows the next one, and it verifies.
            Some("true") => Some(SslMode::Require),
            Some("1") => Some(SslMode::VerifyFull),
            Some(name) => Some(
                SslMode::named(name)
                    .with_context(|| format!("ssl must be 1, 0, true, false, {NAMES}"))?,
            ),
        };
        let system_roots = info.get("sslrootcert") == Some("system");
        let mut mode = match (named.transpose()?, switch) {
            // It says more exactly what `ssl` only turns on.
            (Some(named), Some(_))
                if named > SslMode::Prefer && matches!(info.get("ssl"), Some("1" | "true")) =>
            {
                named
            }
            (None, None) if system_roots => SslMode::VerifyFull,
            (named, switch) => named.max(switch).unwrap_or(SslMode::Prefer),
        };
        ensure!(
            matches!(info.get("requiressl"), None | Some("0" | "1")),
            "requiressl must be 0 or 1"
        );
        let is_required =
            info.get("requiressl") == Some("1") || info.get("sslnegotiation") == Some("direct");
        if is_required && mode <= SslMode::Prefer {
            mode = SslMode::Require;
        }
        // To Prisma it is the server's authority, which would go unused without TLS.
        let names_an_authority = info.get("sslcert").is_some() && info.get("sslkey").is_none();
        if names_an_authority && matches!(mode, SslMode::Allow | SslMode::Prefer) {
            mode = SslMode::Require;
        }
        match info.get("sslaccept") {
            Some("strict") if mode != SslMode::Disable => mode = SslMode::VerifyFull,
            Some("accept_invalid_certs")
                if mode == SslMode::Require && info.get("sslrootcert").is_none() =>
            {
                mode = SslMode::NoVerify;
            }
            None | Some("strict" | "accept_invalid_certs") => {}
            Some(_) => bail!("sslaccept must be strict or accept_invalid_certs"),
        }
        // Anyone can get a certificate from a public authority, so only its name proves anything.
        ensure!(
            !system_roots || mode == SslMode::VerifyFull,
            "sslrootcert=system needs sslmode=verify-full"
        );
        Ok(mode)
    }

    fn named(name: &str) -> Option<SslMode> {
        Some(match name {
            "disable" => SslMode::Disable,
            "allow" => SslMode::Allow,
            "prefer" => SslMode::Prefer,
            "no-verify" => SslMode::NoVerify,
            "require" => SslMode::Require,
            "verify-ca" => SslMode::VerifyCa,
            "verify-full" => SslMode::VerifyFull,
            _ => return None,
        })
    }

    /// Whether to use TLS, for each attempt in turn.
    pub fn attempts(self) -> &'static [bool] {
        match self {
            SslMode::Disable => &[false],
            SslMode::Allow => &[false, true],
            SslMode::Prefer => &[true, false],
            _ => &[true],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SslMode::*;
    use super::*;

    fn mode(query: &str, variable: Option<&str>) -> Option<SslMode> {
        let environment =
            |name: &str| if name == "PGSSLMODE" { variable.map(str::to_owned) } else { None };
        SslMode::of(&ConnInfo::parse(&format!("postgres://h/d?{query}"), environment).unwrap()).ok()
    }

    #[test]
    fn each_driver_gets_the_tls_that_it_asks_for() {
        for (query, expected) in [
            ("", Some(Prefer)),
            ("sslmode=no-verify", Some(NoVerify)),
            ("ssl=no-verify", Some(NoVerify)),
            ("ssl=1", Some(VerifyFull)),
            ("ssl=true", Some(Require)),
            ("ssl", Some(Require)),
            ("ssl=0", Some(Disable)),
            ("ssl=false", Some(Prefer)),
            ("ssl=yes", None),
            ("sslmode=verify-full&ssl=true", Some(VerifyFull)),
            ("sslmode=require&ssl=0", Some(Require)),
            ("sslmode=prefer&ssl=true", Some(Require)),
            ("sslmode=no-verify&ssl=1", Some(NoVerify)),
            ("sslmode=require&ssl=verify-full", Some(VerifyFull)),
            ("requiressl=1", Some(Require)),
            ("sslnegotiation=direct", Some(Require)),
            ("sslaccept=strict", Some(VerifyFull)),
            ("sslmode=require&sslaccept=strict", Some(VerifyFull)),
            ("sslmode=disable&sslaccept=strict", Some(Disable)),
            ("sslmode=require&sslaccept=accept_invalid_certs", Some(NoVerify)),
            ("sslmode=verify-full&sslaccept=accept_invalid_certs", Some(VerifyFull)),
            ("sslcert=ca.pem", Some(Require)),
            ("sslcert=me.pem&sslkey=me.key", Some(Prefer)),
            ("sslaccept=strikt", None),
            ("sslrootcert=system&sslmode=no-verify", None),
        ] {
            assert_eq!(mode(query, None), expected, "{query}");
        }
    }

    #[test]
    fn a_variable_does_not_lower_what_the_string_asks_for() {
        assert_eq!(mode("ssl=1", Some("no-verify")), Some(VerifyFull));
        assert_eq!(mode("requiressl=1", Some("disable")), Some(Require));
        assert_eq!(mode("sslaccept=strict", Some("disable")), Some(VerifyFull));
        assert_eq!(mode("", Some("no-verify")), Some(NoVerify));
    }
}
