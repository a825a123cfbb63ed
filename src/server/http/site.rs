//! A page beside the socket. Only `pgwake dev` has one.
//!
//! What it serves is for the page alone: it sends no CORS header, and answers only under a host
//! name that may also open a socket.

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{HeaderMap, Response};
use pgwake_serving::origin::Origins;

/// Gives what is at a path, if anything is.
pub type Site = Box<dyn Fn(&str) -> Option<Resource> + Send + Sync>;

pub struct Resource {
    pub content_type: &'static str,
    pub body: Bytes,
}

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Anyone can point a name of their own at this machine, and their page then counts as its origin.
pub fn is_trusted_host(headers: &HeaderMap, origins: &Origins) -> bool {
    let host = headers.get(header::HOST).and_then(|host| host.to_str().ok());
    host.is_some_and(|host| {
        ["http", "https"].iter().any(|scheme| origins.allows(&format!("{scheme}://{host}")))
    })
}

impl Resource {
    pub(super) fn into_response(self) -> Response<Full<Bytes>> {
        let mut response = Response::new(Full::new(self.body));
        for (name, value) in [
            ("content-type", self.content_type),
            ("content-security-policy", POLICY),
            ("x-content-type-options", "nosniff"),
            ("cross-origin-resource-policy", "same-origin"),
            ("cache-control", "no-store"),
        ] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }
}
