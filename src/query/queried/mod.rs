//! Queried subsets: Postgres is asked again whenever its answer may have changed.
//!
//! One task keeps the answer for a subset and its descendants. All who ask the same, with the same role,
//! claims and settings, view that one answer.
//!
//! | file | decides |
//! | --- | --- |
//! | `reach`, `mentions` | which tables a query may read, and whether it needs the timer |
//! | `narrowing`, `watched` | which of a subset's rows a change may concern |
//! | `pace` | when a query may run again |
//! | `task` | the rest |

mod mentions;
mod narrowing;
mod pace;
mod reach;
mod task;
mod watched;

use super::Queries;
use crate::access::{Identity, Selection, View};
use crate::digest::{identity_of, short_digest_of};
use crate::notify::Notify;
use crate::pool::Pool;
use crate::protocol::{Lsn, MAX_SCREEN_BYTES, ProtocolError};
use crate::screen::Node;
use crate::snapshot::Compiler;
use crate::turns::User;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use quick_cache::sync::Cache;
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

const KEPT_REACHES: usize = 1_024;

pub struct Registry {
    pub(super) pool: Pool,
    compiler: Arc<Compiler>,
    usage: Usage,
    live: Mutex<HashMap<u128, Weak<LiveQuery>>>,
    reaches: Cache<u128, Arc<reach::Reach>>,
    /// What clients had when they left, by their user and its digest, so that they resume by a difference.
    left: Cache<(User, u64), Arc<Node>, ByBytes>,
}

/// For `/metrics`.
#[derive(Default, Clone)]
pub struct Usage {
    pub live: Gauge,
    pub due: Gauge,
    pub runs: Family<[(&'static str, &'static str); 1], Counter>,
    pub seconds: Counter<f64, AtomicU64>,
}

/// An answer has all that was committed up to a position, and before a moment.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct Freshness {
    pub lsn: Lsn,
    pub moment: Option<Instant>,
}

/// One for each subset, or the place of the one that is refused.
pub type Answer = Result<Arc<[Shown]>, (usize, ProtocolError)>;

#[derive(Clone)]
pub struct Shown {
    pub view: View,
    pub node: Arc<Node>,
    /// Of the rows that a client gets.
    pub digest: u64,
}

/// Between a task and its viewers.
struct Board {
    latest: watch::Sender<Option<(Answer, Freshness)>>,
    wanted: watch::Sender<Freshness>,
    seats: Mutex<HashMap<u64, Arc<Seat>>>,
}

struct Seat {
    notify: Arc<Notify>,
    /// It is to be woken also where only the freshness changes.
    is_waiting: AtomicBool,
}

struct LiveQuery {
    key: u128,
    board: Arc<Board>,
    queries: Arc<Queries>,
    _task: AbortOnDropHandle<()>,
}

/// The task ends with its last one.
pub struct Viewer {
    query: Arc<LiveQuery>,
    id: u64,
    seat: Arc<Seat>,
    user: User,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<(User, u64), Arc<Node>> for ByBytes {
    fn weight(&self, _: &(User, u64), node: &Arc<Node>) -> u64 {
        1_024 + node.bytes as u64
    }
}

impl Freshness {
    pub fn meets(self, wanted: Freshness) -> bool {
        self.lsn >= wanted.lsn && self.moment >= wanted.moment
    }

    pub fn max(self, other: Freshness) -> Freshness {
        Freshness { lsn: self.lsn.max(other.lsn), moment: self.moment.max(other.moment) }
    }
}

impl Registry {
    pub(super) fn new(pool: Pool, compiler: Arc<Compiler>, usage: Usage) -> Registry {
        // With several shards, each would refuse rows that are many for its share.
        let mut options = OptionsBuilder::new();
        options.shards(1).estimated_items_capacity(1_024).weight_capacity(MAX_SCREEN_BYTES as u64);
        let options = options.build().expect("both capacities are given");
        let left = Cache::with_options(
            options,
            ByBytes,
            DefaultHashBuilder::default(),
            Default::default(),
        );
        Registry {
            pool,
            compiler,
            usage,
            live: Mutex::default(),
            reaches: Cache::new(KEPT_REACHES),
            left,
        }
    }
}

impl Queries {
    /// Of these subsets, each with the place of its parent. `earlier` is kept if it is of the same.
    pub fn view_queried(
        self: &Arc<Queries>,
        identity: &Arc<Identity>,
        subsets: Vec<(Arc<Selection>, Option<usize>)>,
        (earlier, notify): (Option<Arc<Viewer>>, &Arc<Notify>),
    ) -> Arc<Viewer> {
        static VIEWERS: AtomicU64 = AtomicU64::new(0);
        let digests =
            subsets.iter().map(|(selection, parent)| (short_digest_of(selection), parent));
        let key = identity_of(&(identity.actor(), Vec::from_iter(digests)));
        if let Some(earlier) = earlier.filter(|earlier| earlier.query.key == key) {
            return earlier;
        }
        let mut live = self.queried.live.lock();
        let found = live.get(&key).and_then(Weak::upgrade);
        let has_ended =
            |query: &&Arc<LiveQuery>| matches!(*query.board.latest.borrow(), Some((Err(_), _)));
        let query =
            found.as_ref().filter(|query| !has_ended(query)).cloned().unwrap_or_else(|| {
                let board = Arc::new(Board {
                    latest: watch::Sender::new(None),
                    wanted: watch::Sender::default(),
                    seats: Mutex::default(),
                });
                let task =
                    tokio::spawn(task::run(self.clone(), identity.clone(), subsets, board.clone()));
                self.queried.usage.live.inc();
                Arc::new(LiveQuery {
                    key,
                    board,
                    queries: self.clone(),
                    _task: AbortOnDropHandle::new(task),
                })
            });
        live.insert(key, Arc::downgrade(&query));
        // Dropping `found` may take the lock.
        drop(live);
        let id = VIEWERS.fetch_add(1, Ordering::Relaxed);
        let seat = Arc::new(Seat { notify: notify.clone(), is_waiting: false.into() });
        query.board.seats.lock().insert(id, seat.clone());
        Arc::new(Viewer { query, id, seat, user: identity.user() })
    }

    /// The rows with this digest, if the user has lately left with them.
    pub fn rows_left(&self, user: User, digest: u64) -> Option<Arc<Node>> {
        self.queried.left.get(&(user, digest))
    }
}

impl Board {
    fn publish(&self, answer: Answer, freshness: Freshness, has_changed: bool) {
        self.latest.send_replace(Some((answer, freshness)));
        for seat in self.seats.lock().values() {
            if seat.is_waiting.swap(false, Ordering::AcqRel) || has_changed {
                seat.notify.notify();
            }
        }
    }

    fn want(&self, wanted: Freshness) {
        self.wanted.send_if_modified(|all| {
            let before = std::mem::replace(all, all.max(wanted));
            before != *all
        });
    }
}

impl Viewer {
    /// Unless the answer is as fresh as is wanted, the viewer is woken when there is a fresher one.
    pub fn latest(&self, wanted: Option<Freshness>) -> Option<(Answer, Freshness)> {
        let board = &self.query.board;
        if let Some(wanted) = wanted {
            self.seat.is_waiting.store(true, Ordering::Release);
            board.want(wanted);
        }
        board.latest.borrow().clone()
    }

    pub async fn answer(&self, wanted: Freshness) -> (Answer, Freshness) {
        let mut latest = self.query.board.latest.subscribe();
        self.query.board.want(wanted);
        loop {
            let found = latest.borrow_and_update().clone();
            match found {
                Some((answer, freshness)) if answer.is_err() || freshness.meets(wanted) => {
                    return (answer, freshness);
                }
                _ => drop(latest.changed().await),
            }
        }
    }

    /// Its client may come back with these.
    pub fn leave_with(&self, digest: u64, node: Arc<Node>) {
        self.query.queries.queried.left.insert((self.user, digest), node);
    }
}

impl Drop for Viewer {
    fn drop(&mut self) {
        self.query.board.seats.lock().remove(&self.id);
    }
}

impl Drop for LiveQuery {
    fn drop(&mut self) {
        let Registry { live, usage, .. } = &self.queries.queried;
        let mut live = live.lock();
        if live.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            live.remove(&self.key);
        }
        usage.live.dec();
    }
}
