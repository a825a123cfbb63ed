//! Which pages may open a socket. Browsers let any page connect anywhere, and only name its origin.

use anyhow::{Result, ensure};
use hyper::Uri;
use hyper::header::HeaderValue;
use parking_lot::Mutex;
use std::net::IpAddr;
use std::time::{Duration, Instant};

/// Anyone can cause a refusal.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub struct Origins {
    listed: Vec<String>,
    warned_at: Mutex<Option<Instant>>,
}

impl Origins {
    pub fn new(listed: &[String]) -> Result<Origins> {
        let listed = listed.iter().filter(|origin| !origin.trim().is_empty()).map(|origin| {
            let normal = normalize(origin);
            let is_bare = |uri: Uri| {
                uri.scheme().is_some() && uri.path_and_query().is_none_or(|path| path == "/")
            };
            ensure!(
                ["*", "null", "file://"].contains(&normal.as_str())
                    || (!normal.contains('*') && normal.parse().is_ok_and(is_bare)),
                "--allow-origin {origin} is not an origin; write it like https://app.example.com, \
                 or as file://, null, or * for any"
            );
            Ok(normal)
        });
        Ok(Origins { listed: listed.collect::<Result<_>>()?, warned_at: None.into() })
    }

    /// Browsers do not tell a page why its socket was refused.
    pub fn report_refusal(&self, origin: &HeaderValue) {
        let origin = format!("{origin:?}");
        let message =
            format!("refused the origin {origin:.200}, which is not listed with --allow-origin");
        let mut warned_at = self.warned_at.lock();
        if warned_at.is_some_and(|time| time.elapsed() < WARNING_INTERVAL) {
            return tracing::debug!("{message}");
        }
        *warned_at = Some(Instant::now());
        tracing::warn!("{message}");
    }

    pub fn allows(&self, origin: &str) -> bool {
        let is_loopback = |host: &str| {
            let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
            host == "localhost"
                || host.ends_with(".localhost")
                || address.is_ok_and(|address| address.is_loopback())
        };
        let origin = normalize(origin);
        self.listed.iter().any(|listed| listed == "*" || *listed == origin)
            || origin
                .parse::<Uri>()
                .is_ok_and(|uri| uri.scheme().is_some() && uri.host().is_some_and(is_loopback))
    }
}

/// React Native sends the socket's own address as its origin, under `http` or `https`. Unlike a
/// browser it keeps a default port.
fn normalize(origin: &str) -> String {
    let origin = origin.trim().to_ascii_lowercase();
    let Some((scheme, host)) = origin.split_once("://") else { return origin };
    let (scheme, default_port) = match scheme {
        "http" | "ws" => ("http", ":80"),
        "https" | "wss" => ("https", ":443"),
        other => (other, ""),
    };
    let host = host.trim_end_matches('/');
    format!("{scheme}://{}", host.strip_suffix(default_port).unwrap_or(host))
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
            "file://",
            "",
            "http://app.example.com",
            "https://localhost.example.com",
            "http://127.0.0.1.example.com",
        ] {
            assert!(!origins.allows(refused), "{refused}");
        }
    }

    #[test]
    fn apps_pass_under_the_origins_that_they_send() {
        for (listed, sent, passes) in [
            ("", "capacitor://localhost", true),
            ("", "http://tauri.localhost", true),
            ("capacitor://app.example.com", "capacitor://app.example.com", true),
            ("capacitor://app.example.com", "https://app.example.com", false),
            ("app://.", "app://.", true),
            ("chrome-extension://abcdef", "chrome-extension://abcdef", true),
            ("file://", "file://", true),
            ("file:///", "file://", true),
            // Any site can send this one, from a sandboxed frame.
            ("file://", "null", false),
            ("null", "null", true),
            ("null", "https://elsewhere.example", false),
            ("https://sync.example.com", "https://sync.example.com:443", true),
            ("wss://sync.example.com", "https://sync.example.com", true),
            ("https://sync.example.com", "https://sync.example.com:80", false),
            ("http://10.0.2.2:7070", "http://10.0.2.2:7070", true),
        ] {
            let origins = Origins::new(&[listed.into()]).unwrap();
            assert_eq!(origins.allows(sent), passes, "{sent} under {listed}");
        }
    }

    #[test]
    fn what_could_never_match_is_refused_at_the_start() {
        for origin in [
            "app.example.com",
            "https://app.example.com/login",
            "https://*.example.com",
            "file:///app/index.html",
            "https://",
        ] {
            assert!(Origins::new(&[origin.into()]).is_err(), "{origin}");
        }
    }
}
