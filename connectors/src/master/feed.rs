//! Follows the binlog's end once for all clients, and keeps its latest entries. A client that is further
//! back reads the binlog by itself until it has come that far.

use super::database::Database;
use super::entry::Entry;
use super::position::{Position, file_and_offset};
use super::reader::{self, Reader};
use super::snapshots::{self, Found, Snapshot, Snapshots};
use crate::retry::interrupted;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use pgwake_protocol::{Code, Lsn};
use pgwake_serving::turns::{Turn, Turns, User};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

const MAX_RECENT_BYTES: usize = 32 << 20;
/// Each takes a connection to MySQL.
const MAX_OWN_READERS: usize = 16;
/// For its client. It then gives up its turn, and another begins once the client goes on.
const MAX_READER_WAIT: Duration = Duration::from_secs(2);
/// For a turn, and for the binlog to be read.
const QUEUE_TIMEOUT: Duration = Duration::from_secs(20);
const SNAPSHOT_INTERVAL: Duration = Duration::from_millis(250);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Feed {
    pub database: Rc<Database>,
    found: Rc<RefCell<Found>>,
    recent: watch::Sender<Recent>,
    own_readers: Turns,
    /// How many of the binlog's statements the catalog is known to have.
    settled_statements: Cell<u64>,
}

struct Recent {
    /// Never empty.
    entries: VecDeque<Rc<Entry>>,
    bytes: usize,
    /// How many have been read.
    transactions: u64,
}

/// One client's way through the entries.
pub struct Cursor {
    feed: Rc<Feed>,
    own: Option<OwnReader>,
}

struct OwnReader {
    /// The start of its next entry.
    next: Lsn,
    entries: mpsc::Receiver<Result<Entry>>,
    _task: AbortOnDropHandle<()>,
}

async fn in_time<T>(cause: &str, work: impl Future<Output = T>) -> Result<T> {
    Ok(timeout(QUEUE_TIMEOUT, work)
        .await
        .map_err(|_| Code::Unavailable.because(format!("{cause}; connect again")))?)
}

pub async fn turn(turns: &Turns, user: User) -> Result<Turn> {
    in_time("the server is busy", turns.take(user)).await
}

impl Feed {
    /// Runs until MySQL fails. It calls `on_ready` once clients can be served.
    pub async fn follow(
        database: Rc<Database>,
        start: Lsn,
        found: Rc<RefCell<Found>>,
        on_ready: impl FnOnce(Rc<Feed>),
    ) -> Result<Infallible> {
        let snapshots = Snapshots::default();
        let next = snapshots.next.clone();
        let mut reader =
            Reader::open(database.clone(), found.clone(), Some(snapshots), start).await?;
        let first = reader.entry(Timestamp::now());
        let recent =
            Recent { bytes: first.weight(), entries: [first.into()].into(), transactions: 0 };
        let feed = Rc::new(Feed {
            database,
            found,
            recent: watch::Sender::new(recent),
            own_readers: Turns::new(MAX_OWN_READERS),
            settled_statements: Cell::new(0),
        });
        let reading = async {
            loop {
                let entry = reader.next().await?;
                feed.recent.send_modify(|recent| recent.push(entry));
            }
        };
        let renewing = async {
            feed.renew(&next).await;
            on_ready(feed.clone());
            loop {
                sleep(SNAPSHOT_INTERVAL).await;
                // It is tried again, and each SUBSCRIBE insists.
                let _ = feed.settle_catalog().await;
                feed.renew(&next).await;
            }
        };
        tokio::select! {
            failure = reading => failure,
            never = renewing => never,
            failure = feed.check() => failure,
        }
    }

    /// For what the binlog would not tell.
    async fn check(&self) -> Result<Infallible> {
        loop {
            sleep(CHECK_INTERVAL).await;
            let head = self.head().lsn;
            ensure!(
                self.database.binlog_end().await? >= head,
                interrupted("MySQL's binlog was reset")
            );
            self.database.check_catalog().await?;
        }
    }

    /// Any statement may have brought a cascade, and the reader cannot wait for one's commit.
    async fn settle_catalog(&self) -> Result<()> {
        let statements = self.database.statements.get();
        if statements > self.settled_statements.get() {
            self.committed().await?;
            self.database.read_catalog().await?;
            self.settled_statements.update(|settled| settled.max(statements));
        }
        Ok(())
    }

    /// Waits like `present`, and the catalog is then no older.
    pub async fn present_with_catalog(&self) -> Result<Position> {
        self.database.check_catalog().await?;
        self.present().await?;
        self.settle_catalog().await?;
        Ok(self.head())
    }

    /// A failure only costs reloads.
    async fn renew(&self, next: &RefCell<Option<Snapshot>>) {
        let cascades = &self.database.catalog().cascades;
        if cascades.all.is_empty() || cascades.are_logged || next.borrow().is_some() {
            return;
        }
        next.replace(Some(Snapshot::default()));
        let opening = async {
            self.committed().await?;
            let mut lease = self.database.lease().await?;
            lease.run(snapshots::OPENING).await?;
            anyhow::Ok((lease, self.database.binlog_end().await?))
        };
        match opening.await {
            Ok(opened) => {
                if let Some(next) = next.borrow_mut().as_mut() {
                    next.opened = Some(opened);
                }
            }
            Err(_) => drop(next.take()),
        }
    }

    pub fn head(&self) -> Position {
        self.recent.borrow().head()
    }

    /// Waits until all that was committed before this call has been read.
    async fn present(&self) -> Result<()> {
        let (end, mut recent) = (self.database.binlog_end().await?, self.recent.subscribe());
        let reached = recent.wait_for(|recent| recent.head().lsn >= end);
        in_time("the server is behind MySQL", reached).await??;
        Ok(())
    }

    /// A present position up to which a snapshot that begins now has every transaction. It takes no lock.
    ///
    /// MySQL commits in the binlog's order, so those that it has yet to commit are the last ones there.
    pub async fn committed(&self) -> Result<Position> {
        self.present().await?;
        let (position, count) = (self.head(), self.recent.borrow().transactions);
        let waiting = async {
            loop {
                let later = self.recent.borrow().transactions - count;
                if self.database.committing().await? <= later {
                    return Ok(position);
                }
                sleep(Duration::from_millis(2)).await;
            }
        };
        in_time("MySQL is slow to commit", waiting).await?
    }

    /// `None` unless the binlog has that place, between two transactions.
    pub async fn locate(&self, lsn: Lsn, user: User) -> Result<Option<Position>> {
        if lsn > self.recent.borrow().entries[0].start || lsn == self.head().lsn {
            let Recent { entries, .. } = &*self.recent.borrow();
            return Ok(entries
                .binary_search_by_key(&lsn, |entry| entry.end.lsn)
                .ok()
                .map(|place| entries[place].end));
        }
        let _turn = turn(&self.own_readers, user).await?;
        reader::locate(&self.database, lsn).await
    }
}

impl Recent {
    fn head(&self) -> Position {
        self.entries[self.entries.len() - 1].end
    }

    fn push(&mut self, entry: Entry) {
        let file = |lsn| file_and_offset(lsn).0;
        self.transactions += u64::from(file(entry.start) == file(entry.end.lsn));
        self.bytes += entry.weight();
        self.entries.push_back(entry.into());
        while self.bytes > MAX_RECENT_BYTES && self.entries.len() > 1 {
            self.bytes -= self.entries.pop_front().map_or(0, |oldest| oldest.weight());
        }
    }
}

impl Cursor {
    pub fn new(feed: Rc<Feed>) -> Cursor {
        Cursor { feed, own: None }
    }

    /// The entry that begins there. Safe to cancel.
    pub async fn after(&mut self, lsn: Lsn, user: User) -> Result<Rc<Entry>> {
        let mut recent = self.feed.recent.subscribe();
        {
            let Recent { entries, .. } =
                &*recent.wait_for(|recent| recent.head().lsn > lsn).await?;
            if entries[0].start <= lsn {
                self.own = None;
                return Ok(entries[entries.partition_point(|entry| entry.end.lsn <= lsn)].clone());
            }
        }
        loop {
            self.own.take_if(|own| own.next != lsn);
            let own =
                self.own.get_or_insert_with(|| OwnReader::start(self.feed.clone(), lsn, user));
            if let Some(entry) = own.entries.recv().await.transpose()? {
                own.next = entry.end.lsn;
                return Ok(entry.into());
            }
            self.own = None;
        }
    }

    pub fn stop(&mut self) {
        self.own = None;
    }
}

impl OwnReader {
    fn start(feed: Rc<Feed>, next: Lsn, user: User) -> OwnReader {
        let (sender, entries) = mpsc::channel(1);
        let task = spawn_local(async move {
            let reading = async {
                let _turn = turn(&feed.own_readers, user).await?;
                let mut reader =
                    Reader::open(feed.database.clone(), feed.found.clone(), None, next).await?;
                while let Ok(Ok(room)) = timeout(MAX_READER_WAIT, sender.reserve()).await {
                    room.send(Ok(reader.next().await?));
                }
                Ok(())
            };
            if let Err(error) = reading.await {
                let _ = sender.send(Err(error)).await;
            }
        });
        OwnReader { next, entries, _task: AbortOnDropHandle::new(task) }
    }
}
