//! Starts and stops the parts, serves HTTP, and runs each connection.
//!
//! Each of these imports only from those after it: `http`, `connection`, `load`, `subset`, `transport`.

mod close;
mod connection;
mod http;
mod lifecycle;
mod load;
mod metrics;
mod subset;
mod transport;

pub use http::site::{Resource, Site};

use crate::access::Gate;
use crate::catalog::Watcher;
use crate::channel::{self, Channels};
use crate::limits::Limits;
use crate::log::Scratch;
use crate::pool::{Pool, PoolLimits};
use crate::postgres::Database;
use crate::protocol::{Lsn, ProtocolError};
use crate::query::Queries;
use crate::replication::{Follower, LogSource, Store};
use crate::snapshot::Compiler;
use crate::write::Writer;
use anyhow::Result;
use close::{CloseReason, not_following};
use http::admin;
use lifecycle::drain::Drain;
use lifecycle::stall::Stall;
use lifecycle::startup;
use metrics::Metrics;
use parking_lot::Mutex;
use pgwake_serving::connection_limit::ConnectionLimit;
use pgwake_serving::http::Listener;
use pgwake_serving::origin::Origins;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use transport::intake::Intake;
use transport::spool::Spools;

const COMPILER_CONNECTIONS: usize = 2;
const LOOKUP_CONNECTIONS: usize = 4;
const STEP_CONNECTIONS: usize = 4;
const MAX_IDLE: Duration = Duration::from_secs(60);
/// How long a request waits for the stream to come back before it is turned away.
const OUTAGE_GRACE: Duration = Duration::from_secs(2);

pub struct Config {
    pub database: Database,
    pub slot: String,
    pub store: Store,
    pub scratch: Scratch,
    /// Over which clients are sent away when the server stops.
    pub drain_time: Duration,
    pub gate: Gate,
    pub origins: Origins,
    pub limits: Limits,
    pub admin: Option<Listener>,
    pub site: Option<Site>,
}

/// What all connections use.
struct Shared {
    gate: Gate,
    origins: Origins,
    site: Option<Site>,
    limits: Limits,
    metrics: Arc<Metrics>,
    connection_limit: ConnectionLimit,
    intake: Intake,
    spools: Arc<Spools>,
    watcher: Watcher,
    snapshots: Pool,
    lookups: Pool,
    steps: Pool,
    queried: Pool,
    /// Those of the log that is followed, once a connection has needed them.
    queries: Mutex<Weak<Queries>>,
    compiler: Arc<Compiler>,
    /// A permit for each subset that no index serves.
    unindexed: Arc<Semaphore>,
    writer: Writer,
    channels: Arc<Channels>,
    following: watch::Receiver<Option<Arc<LogSource>>>,
    holds_slot: Arc<AtomicBool>,
    is_stuck: AtomicBool,
    drain: Drain,
    connections: TaskTracker,
}

impl Shared {
    fn is_ready(&self) -> bool {
        self.following.borrow().is_some()
            && !self.is_stuck.load(Ordering::Relaxed)
            && !self.drain.has_begun()
    }

    /// `None` while the stream is not followed.
    fn position(&self) -> Option<Lsn> {
        self.following.borrow().as_ref().map(|source| source.fanout.head().lsn())
    }

    async fn watch_for_stalls(&self) -> Infallible {
        let mut stall = Stall::default();
        loop {
            tokio::time::sleep(Duration::from_millis(250)).await;
            let position = self.position();
            let is_stuck = stall.note(position, self.watcher.latest().flushed, Instant::now());
            if stall.wants_a_flush(Instant::now()) {
                let _ = tokio::time::timeout(Duration::from_secs(1), self.watcher.fresh()).await;
            }
            let was_stuck = self.is_stuck.swap(is_stuck, Ordering::Relaxed);
            if let (Some(position), true, false) = (position, is_stuck, was_stuck) {
                tracing::warn!(
                    "the stream stands still at LSN {position}, though Postgres has more; \
                     a commit may be waiting for a standby, or be very large"
                );
            }
        }
    }

    async fn source(&self) -> Result<Arc<LogSource>, ProtocolError> {
        let mut following = self.following.clone();
        let source = tokio::time::timeout(OUTAGE_GRACE, following.wait_for(Option::is_some)).await;
        source.ok().and_then(|source| source.ok()?.clone()).ok_or_else(not_following)
    }

    fn queries(&self, source: &Arc<LogSource>) -> Arc<Queries> {
        let mut current = self.queries.lock();
        current.upgrade().filter(|queries| Arc::ptr_eq(&queries.source, source)).unwrap_or_else(
            || {
                source.log.in_use().fit_to_rows_of(self.limits.max_row_bytes);
                let pools =
                    [&self.snapshots, &self.lookups, &self.steps, &self.queried].map(Pool::clone);
                let queries = Queries::start(
                    source.clone(),
                    self.watcher.clone(),
                    self.limits.clone(),
                    pools,
                    (self.compiler.clone(), self.metrics.queried.clone()),
                );
                *current = Arc::downgrade(&queries);
                queries
            },
        )
    }

    /// Returns once the stream has been away for longer than requests wait for it.
    async fn outage(&self) -> ProtocolError {
        loop {
            drop(self.following.clone().wait_for(Option::is_none).await);
            if let Err(refusal) = self.source().await {
                return refusal;
            }
        }
    }

    /// A query to a Postgres that has gone silent would never end by itself.
    async fn unless_outage<T>(
        &self,
        work: impl Future<Output = Result<T, CloseReason>>,
    ) -> Result<T, CloseReason> {
        tokio::select! {
            biased;
            outcome = work => outcome,
            refusal = self.outage() => Err(refusal.into()),
        }
    }

    /// In an outage they may lead to a server that is gone, or that waits for them to shut down.
    async fn close_idle_sessions(&self, pools: &[Pool]) -> Infallible {
        let mut following = self.following.clone();
        loop {
            tokio::select! {
                Ok(()) = following.changed() => {}
                () = tokio::time::sleep(Duration::from_secs(1)) => {}
            }
            let idle_for = if following.borrow().is_some() { MAX_IDLE } else { Duration::ZERO };
            pools.iter().for_each(|pool| pool.close_idle(idle_for));
        }
    }
}

/// Serves until `stop`, then drains. Calls `on_ready` once the stream is followed.
pub async fn run(
    config: Config,
    listener: Listener,
    stop: CancellationToken,
    on_ready: impl FnOnce(SocketAddr, &Watcher),
) -> Result<()> {
    let Config { database, slot, store, scratch, drain_time, gate, origins, limits, admin, site } =
        config;
    let (database, address) = (Arc::new(database), listener.tcp.local_addr()?);
    let listeners = [&listener].into_iter().chain(&admin);
    let stand_by =
        futures::future::join_all(listeners.map(|listener| http::stand_by(listener, &limits)));
    let preparing = startup::prepare(&database, gate.roles(), stand_by);
    let Some(watcher) = stop.run_until_cancelled(preparing).await.transpose()? else {
        return Ok(());
    };
    let (following, mut status) = watch::channel(None);
    // Separate pools, so that slow snapshots hold up no write.
    let sizes = [
        limits.max_snapshots,
        LOOKUP_CONNECTIONS,
        STEP_CONNECTIONS,
        limits.max_queries,
        COMPILER_CONNECTIONS,
        limits.max_writers,
        1,
    ];
    // `COPY` doubles each backslash, and a constant can be as long as a message.
    let max_message_bytes = 2 * limits.max_row_bytes + limits.readable_bytes();
    let pool_limits = PoolLimits { timeout: limits.queue_timeout, max_message_bytes };
    let pool = |size| Pool::new(database.clone(), size, pool_limits);
    let pools: Vec<Pool> = sizes.into_iter().map(pool).collect::<Result<_>>()?;
    let [snapshots, lookups, steps, queried, compilers, writers, scrapes] =
        std::array::from_fn(|place| pools[place].clone());
    let shared = Arc::new(Shared {
        gate,
        origins,
        site,
        metrics: Arc::new(Metrics::new()),
        connection_limit: ConnectionLimit::new(limits.max_connections, sizes.iter().sum())?,
        intake: Intake::new(),
        spools: Spools::new(scratch.clone(), limits.max_spool_bytes),
        watcher: watcher.clone(),
        snapshots,
        lookups,
        steps,
        queried,
        queries: Mutex::default(),
        compiler: Compiler::new(compilers).into(),
        unindexed: Arc::new(Semaphore::new(limits.max_unindexed as usize)),
        writer: Writer::new(writers, watcher.clone(), &limits),
        channels: Arc::default(),
        limits,
        following: status.clone(),
        holds_slot: Arc::default(),
        is_stuck: false.into(),
        drain: Drain::new(drain_time),
        connections: TaskTracker::new(),
    });
    let _admin = admin.map(|listener| {
        let serving = admin::serve(listener, shared.clone(), scrapes, slot.clone());
        AbortOnDropHandle::new(tokio::spawn(serving))
    });
    let (stop_link, stop_following) = (CancellationToken::new(), CancellationToken::new());
    let link = channel::link::run(
        shared.channels.clone(),
        database.clone(),
        status.clone(),
        stop_link.clone(),
    );
    let link = AbortOnDropHandle::new(tokio::spawn(link));
    let holds_slot = shared.holds_slot.clone();
    let max_row_bytes = shared.limits.max_row_bytes;
    let follower =
        Follower { database, slot, store, scratch, max_row_bytes, watcher, following, holds_slot };
    let mut follower = tokio::spawn(follower.run(stop_following.clone()));

    let once_ready = async {
        if status.wait_for(Option::is_some).await.is_ok() {
            let connection_limit = shared.connection_limit.count;
            if connection_limit < shared.limits.max_connections {
                tracing::info!("`ulimit -n` leaves room for {connection_limit} connections");
            }
            on_ready(address, &shared.watcher);
        }
        shared.writer.prune_ledger().await
    };
    let drained = async {
        stop.cancelled().await;
        tracing::info!("stopping");
        shared.drain.begin(shared.connection_limit.taken());
        shared.connections.close();
        let time_left = drain_time + 2 * connection::FINISHING_TIME;
        let _ = tokio::time::timeout(time_left, shared.connections.wait()).await;
    };
    tokio::select! {
        ended = &mut follower => return ended?,
        never = http::serve(listener, shared.clone()) => match never {},
        never = shared.close_idle_sessions(&pools) => match never {},
        never = shared.watch_for_stalls() => match never {},
        never = once_ready => match never {},
        () = drained => {}
    }
    stop_link.cancel();
    let _ = tokio::time::timeout(Duration::from_secs(1), link).await;
    // The stream outlasts the connections, since their last writes are answered from it.
    stop_following.cancel();
    follower.await?
}
