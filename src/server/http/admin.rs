//! The operator's listener: metrics, and the health checks.

use crate::pool::Pool;
use crate::server::{Shared, metrics};
use http_body_util::Full;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use pgwake_serving::http::{Listener, Request, accept, health, text};
use std::convert::Infallible;
use std::sync::Arc;
use tokio::sync::Semaphore;

const MAX_SOCKETS: usize = 32;

/// `pool` is its own, so that busy clients delay no scrape.
pub async fn serve(
    listener: Listener,
    shared: Arc<Shared>,
    pool: Pool,
    slot: String,
) -> Infallible {
    let for_routes = shared.clone();
    let route = move |request: Request, _| {
        let (shared, pool, slot) = (for_routes.clone(), pool.clone(), slot.clone());
        async move {
            if request.uri().path() != "/metrics" {
                return health(shared.is_ready(), &request).unwrap_or_else(|| {
                    text(StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n")
                });
            }
            let mut response =
                Response::new(Full::from(metrics::report(&shared, &pool, &slot).await));
            let content_type = HeaderValue::from_static(metrics::CONTENT_TYPE);
            response.headers_mut().insert(CONTENT_TYPE, content_type);
            response
        }
    };
    let sockets = Arc::new(Semaphore::new(MAX_SOCKETS));
    tokio::select! {
        never = accept(&listener, sockets, shared.limits.timeouts(), route) => never,
        never = metrics::sample_lag(&shared) => never,
    }
}
