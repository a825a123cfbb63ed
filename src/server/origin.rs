//! Which pages may open a socket. Browsers let any page connect anywhere, and only name its origin.

use anyhow::{Result, ensure};
use hyper::Uri;
use std::net::IpAddr;

pub struct Origins(Vec<String>);

impl Origins {
    pub fn new(listed: &[String]) -> Result<Origins> {
        let normalized = listed.iter().filter(|origin| !origin.trim().is_empty()).map(|origin| {
            let origin = origin.trim().trim_end_matches('/').to_ascii_lowercase();
            let is_bare = |uri: Uri| uri.scheme().is_some() && uri.path_and_query().is_none_or(|path| path == "/");
            ensure!(
                origin == "*" || (!origin.contains('*') && origin.parse().is_ok_and(is_bare)),
                "--allow-origin {origin} is not an origin; write it like https://app.example.com, or * for any"
            );
            // Browsers leave out the default port.
            let default_port = if origin.starts_with("https:") { ":443" } else { ":80" };
            Ok(origin.strip_suffix(default_port).unwrap_or(&origin).to_owned())
        });
        Ok(Origins(normalized.collect::<Result<_>>()?))
    }

    pub fn allows(&self, origin: &str) -> bool {
        let is_loopback = |host: &str| {
            let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
            host == "localhost"
                || host.ends_with(".localhost")
                || address.is_ok_and(|address| address.is_loopback())
        };
        self.0.iter().any(|listed| listed == "*" || listed.eq_ignore_ascii_case(origin))
            || origin
                .parse::<Uri>()
                .is_ok_and(|uri| uri.scheme().is_some() && uri.host().is_some_and(is_loopback))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_and_listed_origins_pass() {
        let origins = Origins::new(&["HTTPS://App.example.com:443/".into()]).unwrap();
        for allowed in [
            "https://app.example.com",
            "http://localhost:5173",
            "http://127.0.0.1",
            "http://[::1]:8",
        ] {
            assert!(origins.allows(allowed), "{allowed}");
        }
        for refused in [
            "null",
            "",
            "http://app.example.com",
            "https://localhost.example.com",
            "http://127.0.0.1.example.com",
        ] {
            assert!(!origins.allows(refused), "{refused}");
        }
    }

    #[test]
    fn what_could_never_match_is_refused_at_the_start() {
        for origin in ["app.example.com", "https://app.example.com/login", "https://*.example.com"]
        {
            assert!(Origins::new(&[origin.into()]).is_err(), "{origin}");
        }
    }
}
