//! Listening, the health checks, and the handshake of a WebSocket.

use crate::origin::Origins;
use anyhow::{Result, anyhow};
use futures::FutureExt;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::{Response, StatusCode, header};
use hyper_util::rt::{TokioIo, TokioTimer};
use pgwake_protocol::Code;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_tungstenite::tungstenite::error::{Error, ProtocolError};
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_util::either::Either;

/// After a restart every client comes at once, and one that finds no room waits a second or more.
/// The system lowers this to its own limit.
const LISTEN_BACKLOG: i32 = 65_535;

/// After any handshake.
pub type Accepted = Either<TcpStream, Box<TlsStream<TcpStream>>>;
pub type Request = hyper::Request<Incoming>;
/// To be held for as long as the request's socket is open.
pub type SocketPermit = Arc<Option<OwnedSemaphorePermit>>;

pub struct Listener {
    pub tcp: TcpListener,
    pub tls: Option<TlsAcceptor>,
}

#[derive(Clone, Copy)]
pub struct Timeouts {
    /// For TLS's handshake, and again for the request.
    pub request: Duration,
    /// How long a client may take none of what is sent to it.
    pub stall: Duration,
}

/// Without TLS.
pub async fn bind(flag: &str, address: &str) -> Result<Listener> {
    let listen = async {
        let listener = TcpListener::bind(address).await?;
        socket2::SockRef::from(&listener).listen(LISTEN_BACKLOG)?;
        std::io::Result::Ok(Listener { tcp: listener, tls: None })
    };
    listen.await.map_err(|error| match error.kind() {
        std::io::ErrorKind::AddrInUse => {
            anyhow!("{address} is in use; stop what listens there, or choose another {flag}")
        }
        _ => anyhow!(
            "cannot listen on {address}: {error}; {flag} takes a host and a port, as in 127.0.0.1:8000"
        ),
    })
}

pub async fn accept<Answer: Future<Output = Response<Full<Bytes>>> + Send + 'static>(
    listener: &Listener,
    sockets: Arc<Semaphore>,
    timeouts: Timeouts,
    route: impl Fn(Request, SocketPermit) -> Answer + Clone + Send + 'static,
) -> Infallible {
    loop {
        let permit = Arc::new(sockets.clone().acquire_owned().await.ok());
        let stream = match listener.tcp.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        let _ = stream.set_nodelay(true);
        let _ = pgwake_postgres::tcp::give_up_after(&stream, timeouts.stall);
        let route = route.clone();
        let service = hyper::service::service_fn(move |request| {
            route(request, permit.clone()).map(Ok::<_, Infallible>)
        });
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(timeouts.request);
        let (tls, time) = (listener.tls.clone(), timeouts.request);
        tokio::spawn(async move {
            let stream = match tls {
                None => Accepted::Left(stream),
                Some(tls) => {
                    let greeted =
                        Box::pin(tokio::time::timeout(time, tls.accept(stream))).await.ok()?;
                    let greeted =
                        greeted.inspect_err(|error| tracing::debug!("no TLS handshake: {error}"));
                    Accepted::Right(greeted.ok()?.into())
                }
            };
            http.serve_connection(TokioIo::new(stream), service).with_upgrades().await.ok()
        });
    }
}

pub fn health(is_ready: bool, request: &Request) -> Option<Response<Full<Bytes>>> {
    Some(match request.uri().path() {
        "/healthz" => text(StatusCode::OK, "alive\n"),
        "/readyz" if is_ready => text(StatusCode::OK, "ready\n"),
        "/readyz" => {
            text(StatusCode::SERVICE_UNAVAILABLE, "not following the database, or stopping\n")
        }
        _ => return None,
    })
}

/// The answer to a request for `/sync`. Only with status 101 does a WebSocket follow.
pub fn handshake(request: &Request, origins: &Origins) -> Response<Full<Bytes>> {
    let mut sent = request.headers().get_all(header::ORIGIN).iter();
    if let Some(origin) =
        sent.find(|origin| !origin.to_str().is_ok_and(|origin| origins.allows(origin)))
    {
        origins.report_refusal(origin);
        return text(
            StatusCode::FORBIDDEN,
            "this page's origin is not listed with --allow-origin\n",
        );
    }
    match create_response_with_body(request, Full::default) {
        Ok(response) => response,
        Err(Error::Protocol(ProtocolError::MissingSecWebSocketVersionHeader)) => other_version(),
        Err(_) => text(StatusCode::BAD_REQUEST, "/sync is a WebSocket; try `pgwake tail`\n"),
    }
}

/// RFC 6455, 4.2.2: the answer names the version with which the client may try again.
fn other_version() -> Response<Full<Bytes>> {
    let mut response = text(StatusCode::UPGRADE_REQUIRED, "/sync speaks WebSocket version 13\n");
    for (name, value) in [
        (header::SEC_WEBSOCKET_VERSION, "13"),
        (header::UPGRADE, "websocket"),
        (header::CONNECTION, "upgrade"),
    ] {
        response.headers_mut().insert(name, header::HeaderValue::from_static(value));
    }
    response
}

pub fn close_code(code: Code) -> CloseCode {
    match code {
        Code::TooLarge => CloseCode::Size,
        Code::Unavailable => CloseCode::Again,
        _ => CloseCode::Policy,
    }
}

pub fn text(status: StatusCode, body: &'static str) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain"));
    response
}
