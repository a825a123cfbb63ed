//! The health checks, the site if there is one, and the upgrade to a WebSocket.

pub mod admin;
pub mod site;

use crate::limits::Limits;
use crate::server::transport::deflate;
use crate::server::{Shared, connection};
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::{Method, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use pgwake_serving::http::{
    Accepted, Listener, Request, SocketPermit, accept, handshake, health, text,
};
use std::convert::Infallible;
use std::sync::Arc;
use tokio::sync::Semaphore;

const STAND_BY_SOCKETS: usize = 64;

pub async fn serve(listener: Listener, shared: Arc<Shared>) -> Infallible {
    let for_routes = shared.clone();
    let route = move |request, permit| std::future::ready(route(&for_routes, request, permit));
    accept(&listener, shared.connection_limit.sockets.clone(), shared.limits.timeouts(), route)
        .await
}

/// For the time before there is anything to serve.
pub async fn stand_by(listener: &Listener, limits: &Limits) -> Infallible {
    let route = async |request: Request, _| {
        let mut response = health(false, &request)
            .unwrap_or_else(|| text(StatusCode::SERVICE_UNAVAILABLE, "waiting for Postgres\n"));
        let close = header::HeaderValue::from_static("close");
        response.headers_mut().insert(header::CONNECTION, close);
        response
    };
    accept(listener, Arc::new(Semaphore::new(STAND_BY_SOCKETS)), limits.timeouts(), route).await
}

fn route(shared: &Arc<Shared>, request: Request, permit: SocketPermit) -> Response<Full<Bytes>> {
    if request.uri().path() == "/sync" {
        return upgrade(shared, request, permit);
    }
    health(shared.is_ready(), &request).or_else(|| from_site(shared, &request)).unwrap_or_else(
        || text(StatusCode::NOT_FOUND, "this is pgwake; its WebSocket is at /sync\n"),
    )
}

fn from_site(shared: &Shared, request: &Request) -> Option<Response<Full<Bytes>>> {
    let is_read = matches!(*request.method(), Method::GET | Method::HEAD);
    let find = shared.site.as_ref().filter(|_| is_read)?;
    if !site::is_trusted_host(request.headers(), &shared.origins) {
        return Some(text(
            StatusCode::FORBIDDEN,
            "open this page as localhost, or list its origin with --allow-origin\n",
        ));
    }
    Some(find(request.uri().path())?.into_response())
}

fn upgrade(shared: &Arc<Shared>, request: Request, permit: SocketPermit) -> Response<Full<Bytes>> {
    // A load balancer that has yet to notice can then try another instance.
    if shared.drain.has_begun() {
        return text(StatusCode::SERVICE_UNAVAILABLE, "stopping\n");
    }
    let mut response = handshake(&request, &shared.origins);
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return response;
    }
    let mut offers = request.headers().get_all(header::SEC_WEBSOCKET_EXTENSIONS).iter();
    let may_compress = offers.any(|offer| offer.to_str().is_ok_and(deflate::is_offered));
    if may_compress {
        let agreement = header::HeaderValue::from_static(deflate::AGREEMENT);
        response.headers_mut().insert(header::SEC_WEBSOCKET_EXTENSIONS, agreement);
    }
    let for_connection = shared.clone();
    let upgrading = hyper::upgrade::on(request);
    shared.connections.spawn(async move {
        let upgraded =
            upgrading.await.ok().and_then(|upgraded| upgraded.downcast::<TokioIo<Accepted>>().ok());
        if let Some((stream, already_read)) =
            upgraded.map(|parts| (parts.io.into_inner().into(), parts.read_buf.to_vec()))
        {
            connection::serve(&for_connection, stream, already_read, may_compress).await;
        }
        drop(permit);
    });
    response
}
