//! Transactions that wait in a slot: how fast they reach one subscriber, and at what cost a thousand.
//!
//! Every contender is connected and idle. Its WAL sender is stopped while the backlog is written,
//! and the clock starts when that may go on.

use crate::database::{self, EVENT, insert_rows, key};
use crate::process::{cpu_seconds, peak_megabytes};
use crate::report::{Row, Target};
use crate::server::{Dam, Kind, Server, both, create_slot};
use crate::subscriber::Subscriber;
use crate::{rounds, support::*};
use std::io::Read;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub struct Backlog {
    pub rows: usize,
    pub rows_per_transaction: usize,
    pub is_update: bool,
}

pub const SMALL: Backlog = Backlog { rows: 100_000, rows_per_transaction: 1, is_update: false };
pub const LARGE: Backlog =
    Backlog { rows: 1_000_000, rows_per_transaction: 1_000, is_update: false };
const UPDATES: Backlog = Backlog { rows: 300_000, is_update: true, ..LARGE };

impl Backlog {
    pub async fn write(self, db: &Postgres) {
        let Backlog { rows, rows_per_transaction: step, .. } = self;
        let last = format!("head + {step} - 1");
        let change = match self.is_update {
            true => format!(
                "update event set done = not done where id between {} and {}",
                key("head"),
                key(&last)
            ),
            false => insert_rows("head", &last),
        };
        let sql = format!(
            "do $$ begin for head in 0..{rows} - 1 by {step} loop {change}; commit; end loop; end $$"
        );
        let session = db.session().await;
        // So that rows are updated in the order of their keys.
        session.run("set enable_seqscan = off; set enable_bitmapscan = off").await.unwrap();
        session.run(&sql).await.unwrap();
    }

    /// An update has its row twice.
    fn numbers(self) -> impl ExactSizeIterator<Item = usize> {
        let copies = 1 + usize::from(self.is_update);
        (0..self.rows * copies).map(move |place| place / copies)
    }
}

/// A server and its subscribers.
pub struct Audience {
    server: Server,
    subscribers: Vec<Subscriber>,
}

impl Audience {
    pub async fn gather(kind: Kind, db: &Postgres, count: usize) -> Audience {
        let server = Server::start(kind, db).await;
        Audience { subscribers: server.subscribers(count).await, server }
    }

    /// Returns the seconds that passed, and those of the server's CPU.
    pub async fn receive(&mut self, dam: Dam, backlog: Backlog) -> (f64, f64) {
        let (began, cpu) = (Instant::now(), cpu_seconds(self.server.pid()));
        drop(dam);
        let all = self.subscribers.iter_mut().map(|it| it.expect(backlog.numbers()));
        futures::future::join_all(all).await;
        (began.elapsed().as_secs_f64(), cpu_seconds(self.server.pid()) - cpu)
    }

    pub async fn dam(&self, db: &Postgres) -> Dam {
        Dam::before(db, self.server.slot()).await
    }
}

/// `pg_recvlogical`, which writes the stream to a file without decoding it.
struct Recorder {
    _process: tokio::process::Child,
    file: tempfile::NamedTempFile,
}

impl Recorder {
    const SLOT: &str = "recorder";
    /// How a row begins: five columns, of which the first is a uuid of 36 characters.
    const ROW: &[u8] = b"\0\x05t\0\0\0\x24";

    async fn start(db: &Postgres) -> Recorder {
        create_slot(db, Recorder::SLOT).await;
        let file = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut command = tokio::process::Command::new(pg_bin().join("pg_recvlogical"));
        command.args([
            "-d",
            &db.url(),
            "--slot",
            Recorder::SLOT,
            "--start",
            "--no-loop",
            "-F",
            "0",
        ]);
        command
            .args(["-o", "proto_version=1", "-o", "publication_names=pgwake", "-f"])
            .arg(file.path());
        Recorder { _process: command.kill_on_drop(true).spawn().unwrap(), file }
    }

    async fn receive(&mut self, dam: Dam, backlog: Backlog) -> f64 {
        let (began, mut due, mut unread) = (Instant::now(), backlog.numbers().len(), Vec::new());
        drop(dam);
        while due > 0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            self.file.read_to_end(&mut unread).unwrap();
            due -= memchr::memmem::find_iter(&unread, Recorder::ROW).count();
            unread.drain(..unread.len().saturating_sub(Recorder::ROW.len() - 1));
        }
        began.elapsed().as_secs_f64()
    }
}

pub async fn drain() -> Vec<Row> {
    let (db, mut rows) = (database::start(EVENT).await, Vec::new());
    for (work, backlog) in [
        ("drain 100,000 one-row transactions", SMALL),
        ("drain 1,000,000 inserts", LARGE),
        ("drain 300,000 updates", UPDATES),
    ] {
        let mut relayed = Row::new(work, "rows/s", "relay", Target::AtLeast(1.5));
        let mut recorded = Row::new(work, "rows/s", "pg_recvlogical", Target::AtLeast(1.0));
        let mut ours = Audience::gather(Kind::Pgwake, &db, 1).await;
        let mut relay = Audience::gather(Kind::Relay, &db, 1).await;
        let mut recorder = Recorder::start(&db).await;
        for round in 0..rounds() {
            if !backlog.is_update {
                db.run("truncate event").await;
            }
            let mut dams = [Some(ours.dam(&db).await), Some(relay.dam(&db).await)];
            let mut recorders_dam = Some(Dam::before(&db, Recorder::SLOT).await);
            backlog.write(&db).await;
            let mut recorder_seconds = 0.0;
            let turn = async |kind| {
                let audience = if kind == Kind::Pgwake { &mut ours } else { &mut relay };
                let (seconds, _) =
                    audience.receive(dams[kind as usize].take().unwrap(), backlog).await;
                // Between the other two.
                if let Some(dam) = recorders_dam.take() {
                    recorder_seconds = recorder.receive(dam, backlog).await;
                }
                seconds
            };
            let (seconds, relay_seconds) = both(round, turn).await;
            let rate = |seconds: f64| backlog.rows as f64 / seconds;
            relayed.add(rate(seconds), rate(relay_seconds));
            recorded.add(rate(seconds), rate(recorder_seconds));
        }
        rows.extend([relayed, recorded]);
    }
    rows
}

pub async fn fan_out() -> Vec<Row> {
    const SUBSCRIBERS: usize = 1_000;
    let (db, backlog) = (database::start(EVENT).await, Backlog { rows: 2_000, ..SMALL });
    let work = "fan out to 1,000 subscribers";
    let mut row = Row::new(work, "CPU-s per million deliveries", "relay", Target::AtMost(0.25));
    let mut ours = Audience::gather(Kind::Pgwake, &db, SUBSCRIBERS).await;
    let mut relay = Audience::gather(Kind::Relay, &db, SUBSCRIBERS).await;
    for round in 0..rounds() {
        db.run("truncate event").await;
        let mut dams = [Some(ours.dam(&db).await), Some(relay.dam(&db).await)];
        backlog.write(&db).await;
        let turn = async |kind| {
            let audience = if kind == Kind::Pgwake { &mut ours } else { &mut relay };
            let (_, cpu) = audience.receive(dams[kind as usize].take().unwrap(), backlog).await;
            cpu * 1e6 / (backlog.rows * SUBSCRIBERS) as f64
        };
        let (cost, relay_cost) = both(round, turn).await;
        row.add(cost, relay_cost);
    }
    vec![row]
}

pub async fn at_scale() -> Vec<Row> {
    let (db, work) = (database::start(EVENT).await, "drain 1,000,000 one-row transactions");
    let mut time = Row::new(work, "s", "100,000", Target::AtMost(12.0));
    let mut memory = Row::new(work, "peak MB", "100,000", Target::AtMost(1.5));
    for _ in 0..rounds() {
        let mut figures = Vec::new();
        for backlog in [Backlog { rows: 10 * SMALL.rows, ..SMALL }, SMALL] {
            db.run("truncate event").await;
            let mut audience = Audience::gather(Kind::Pgwake, &db, 1).await;
            let dam = audience.dam(&db).await;
            backlog.write(&db).await;
            figures.push((
                audience.receive(dam, backlog).await.0,
                peak_megabytes(audience.server.pid()),
            ));
        }
        time.add(figures[0].0, figures[1].0);
        memory.add(figures[0].1, figures[1].1);
    }
    vec![time, memory]
}
