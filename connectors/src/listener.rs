//! A small HTTP server.

use anyhow::{Context, Result};
use futures::FutureExt;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Request, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_SOCKETS: usize = 256;

pub type Response = hyper::Response<Full<Bytes>>;

pub fn response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Returns once it listens.
pub async fn serve<Answer: Future<Output = Response> + Send + 'static>(
    address: &str,
    route: impl Fn(Request<Incoming>) -> Answer + Clone + Send + 'static,
) -> Result<()> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| {
        format!("cannot listen at {address}; an address is like 127.0.0.1:3003")
    })?;
    let service =
        hyper::service::service_fn(move |request| route(request).map(Ok::<_, Infallible>));
    let sockets = Arc::new(Semaphore::new(MAX_SOCKETS));
    tokio::spawn(async move {
        while let Ok(permit) = sockets.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            };
            // With a timer, it closes a connection that sends no request for 30 s.
            let mut http = hyper::server::conn::http1::Builder::new();
            let connection = http
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(socket), service.clone());
            tokio::spawn(connection.map(|_| drop(permit)));
        }
    });
    Ok(())
}
