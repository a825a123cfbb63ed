//! Serves MySQL's tables over pgwake's protocol. It keeps nothing on disk: a position is a place in the
//! binlog, and the ledger of writes is in MySQL. All of it runs on one thread.
//!
//! ```text
//! binlog ─► reader ─► feed ─► subscriptions ─► socket
//!             │                    │             ▲
//!          cascade               load         session ─► write ─► ledger
//! ```

mod assembler;
mod cascade;
mod catalog;
mod checks;
mod coalesced;
mod column;
mod database;
mod entry;
mod feed;
mod ledger;
mod literal;
mod load;
mod options;
mod overlay;
mod position;
mod reader;
mod scratch;
mod session;
mod snapshots;
mod socket;
mod subscriptions;
mod table;
mod view;
mod write;

pub use options::Options;

use crate::mysql::connection::Address;
use crate::retry::{Retries, interrupted};
use anyhow::{Context, Result};
use database::Database;
use feed::Feed;
use hyper::StatusCode;
use options::Tables;
use pgwake_serving::connection_limit::ConnectionLimit;
use pgwake_serving::http::{self, Listener, Request, Timeouts};
use pgwake_serving::logging;
use pgwake_serving::origin::Origins;
use session::{AUTH_TIMEOUT, Server};
use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::task::{LocalSet, spawn_local};
use write::Writers;

const MAX_CONNECTIONS: usize = 10_000;
/// For writes, loads, readers of the binlog and a few more.
const MAX_MYSQL_CONNECTIONS: usize = 48;
const STALL_TIMEOUT: Duration = Duration::from_secs(120);
const GRANTS: &str = "SELECT, INSERT, UPDATE, DELETE, CREATE";

pub async fn run(options: Options) -> Result<()> {
    logging::Format::Text.start()?;
    let (tables, url) = (options.tables()?, options.database_url()?);
    let address = Address::new(
        &url,
        "--database-url",
        if tables.writable.is_empty() { "SELECT" } else { GRANTS },
    )?;
    let verifier = options.tokens.start_verifier()?;
    let server = Rc::new(Server {
        verifier: verifier.context("say how tokens are verified: give --jwt-secret-file FILE, or --jwks-url URL with --jwt-issuer")?,
        connections: ConnectionLimit::new(MAX_CONNECTIONS, MAX_MYSQL_CONNECTIONS)?,
        feed: watch::Sender::new(None),
        loads: Default::default(),
        writers: Writers::new(!tables.writable.is_empty()),
    });
    let (origins, tls) = (Origins::new(&options.listen.allow_origin)?, options.tls.acceptor()?);
    let listener = Listener { tls, ..http::bind("--listen", &options.listen.listen).await? };
    let url = format!(
        "{}://{}/sync",
        if listener.tls.is_some() { "wss" } else { "ws" },
        listener.tcp.local_addr()?
    );
    let is_ready = Arc::new(AtomicBool::new(false));
    let serving = async {
        tokio::select! {
            failure = follow(&server, address, tables.into(), &url, &is_ready) => failure,
            never = listen(&server, listener, origins, is_ready.clone()) => Ok(never),
        }
    };
    let tasks = LocalSet::new();
    // A lease starts a task even as it is dropped with all this.
    let _context = tasks.enter();
    match tasks.run_until(serving).await? {}
}

/// Once it has begun to serve, it outlasts any failure of MySQL.
async fn follow(
    server: &Server,
    address: Address,
    tables: Rc<Tables>,
    url: &str,
    is_ready: &AtomicBool,
) -> Result<Infallible> {
    let (found, has_served) = (Rc::default(), Cell::new(false));
    let (mut first_tries, mut later_tries) = (Retries::new(false), Retries::new(true));
    loop {
        let on_ready = |feed| {
            server.feed.send_replace(Some(feed));
            is_ready.store(true, Ordering::Relaxed);
            has_served.set(true);
            let writable =
                if tables.writable.is_empty() { "none".into() } else { tables.writable.join(", ") };
            tracing::info!(
                "serving {url}; tables: {}; writable: {writable}",
                tables.all.join(", ")
            );
        };
        let following = async {
            let mut connection = database::connect(&address).await?;
            checks::run(&mut connection, &tables, !has_served.get()).await?;
            let (database, start) = Database::open(connection, tables.clone()).await?;
            Feed::follow(database, start, Rc::clone(&found), on_ready).await
        };
        let Err(error) = following.await;
        server.feed.send_replace(None);
        is_ready.store(false, Ordering::Relaxed);
        match has_served.get() {
            true => later_tries.after(interrupted(error)).await?,
            false => first_tries.after(error).await?,
        }
    }
}

async fn listen(
    server: &Rc<Server>,
    listener: Listener,
    origins: Origins,
    is_ready: Arc<AtomicBool>,
) -> Infallible {
    let (origins, (upgrades, mut upgrading)) = (Arc::new(origins), mpsc::unbounded_channel());
    let route = move |request: Request, permit| {
        let response = match request.uri().path() {
            "/sync" => http::handshake(&request, &origins),
            _ => http::health(is_ready.load(Ordering::Relaxed), &request).unwrap_or_else(|| {
                http::text(
                    StatusCode::NOT_FOUND,
                    "this is pgwake-connect; its WebSocket is at /sync\n",
                )
            }),
        };
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let _ = upgrades.send((hyper::upgrade::on(request), permit));
        }
        std::future::ready(response)
    };
    let sessions = async {
        while let Some((upgrade, permit)) = upgrading.recv().await {
            let server = server.clone();
            spawn_local(async move {
                if let Ok(upgraded) = upgrade.await {
                    server.serve(upgraded).await;
                }
                drop(permit);
            });
        }
    };
    let timeouts = Timeouts { request: AUTH_TIMEOUT, stall: STALL_TIMEOUT };
    tokio::join!(
        http::accept(&listener, server.connections.sockets.clone(), timeouts, route),
        sessions
    )
    .0
}
