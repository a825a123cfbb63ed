//! The faults, and how each is brought about.

use super::model::{Alteration, Lsn};
use super::oracle::flushed;
use super::resets::Loss;
use super::rig::Rig;
use super::traffic::LARGE_TRANSACTION;
use crate::support::*;
use fastrand::Rng;
use std::path::PathBuf;
use std::time::Duration;
use tokio_postgres::error::SqlState;

const SLOT: &str = "from pg_replication_slots where slot_name = 'pgwake'";

#[derive(Debug, Clone, Copy)]
pub enum Fault {
    Sigkill,
    SigkillWhileStarting,
    Sigterm,
    /// With the latest visit to it that may be the fatal one.
    Failpoint(&'static str, u32),
    FastRestart,
    ImmediateRestart,
    TerminateBackends,
    TerminateWalsender,
    CutClients,
    CutDatabaseLink,
    AwayBeyondRetention,
    DropSlot,
    DeleteLog,
    DamageLog,
    AddOrDropColumn,
    RewriteTable,
    AlterPolicy,
    Truncate,
    HarmlessDdl,
}

use Fault::*;

/// Dealt in a new order each time through.
pub const DECK: [Fault; 31] = [
    Sigkill,
    SigkillWhileStarting,
    Sigterm,
    Failpoint("log-emptied", 1),
    Failpoint("log-synced", 10),
    Failpoint("log-unsynced", 10),
    Failpoint("part-logged", 2),
    Failpoint("rejection-recorded", 3),
    Failpoint("rejection-unrecorded", 3),
    Failpoint("segment-created", 3),
    Failpoint("segment-removed", 2),
    Failpoint("slot-confirmed", 10),
    Failpoint("slot-created", 1),
    Failpoint("snapshot-read", 3),
    Failpoint("write-applied", 8),
    Failpoint("write-committed", 8),
    FastRestart,
    ImmediateRestart,
    TerminateBackends,
    TerminateWalsender,
    CutClients,
    CutDatabaseLink,
    AwayBeyondRetention,
    DropSlot,
    DeleteLog,
    DamageLog,
    AddOrDropColumn,
    RewriteTable,
    AlterPolicy,
    Truncate,
    HarmlessDdl,
];

impl Fault {
    pub fn name(self) -> String {
        match self {
            Failpoint(name, _) => format!("failpoint {name}"),
            other => format!("{other:?}"),
        }
    }

    /// It may leave pgwake dead, so that the next fault finds it so.
    pub async fn inject(self, rig: &mut Rig, rng: &mut Rng) {
        let needs_a_process = matches!(
            self,
            Sigkill
                | Sigterm
                | TerminateBackends
                | TerminateWalsender
                | CutClients
                | CutDatabaseLink
                | AwayBeyondRetention
        );
        if needs_a_process {
            rig.ensure_running().await;
        }
        let moment = Duration::from_millis(rng.u64(..150));
        let table = rng.choice(["note", "diary", "task", "seat"]).unwrap();
        match self {
            Sigkill => rig.ensure_dead().await,
            SigkillWhileStarting => {
                rig.ensure_dead().await;
                rig.spawn(None);
                tokio::time::sleep(moment).await;
                rig.ensure_dead().await;
            }
            Sigterm => rig.wake.stop().await,
            Failpoint(name, latest) => die_at(name, rng.u32(1..=latest), rig, rng.fork()).await,
            FastRestart => rig.db.control("restart -m fast"),
            ImmediateRestart => rig.db.control("restart -m immediate"),
            TerminateBackends => terminate_sessions("client backend", rig).await,
            TerminateWalsender => terminate_sessions("walsender", rig).await,
            CutClients => {
                let cuts =
                    rig.crowd.remotes.iter().map(|it| it.link.cut_after_losing_replies(moment));
                futures::future::join_all(cuts).await;
            }
            CutDatabaseLink => rig.database_link.cut_after_losing_replies(moment).await,
            AwayBeyondRetention => {
                let link = &rng.choice(&rig.crowd.remotes).unwrap().link;
                link.cut(true);
                for _ in 0..5 {
                    commit(LARGE_TRANSACTION, rig).await;
                }
                tokio::time::sleep(moment).await;
                link.reopen();
            }
            DropSlot => drop_slot(rig).await,
            DeleteLog => lose_log(rig, None).await,
            DamageLog => lose_log(rig, Some(rng.fork())).await,
            AddOrDropColumn => {
                let column = format!(
                    "from pg_attribute where attrelid = '{table}'::regclass and attname = 'extra'"
                );
                match rig.db.value(&format!("exists (select {column})")).await == true {
                    true => migrate(table, Alteration::DropColumn, rig).await,
                    false => migrate(table, Alteration::AddColumn, rig).await,
                }
            }
            RewriteTable => migrate(table, Alteration::Rewrite, rig).await,
            AlterPolicy => {
                migrate(rng.choice(["diary", "task"]).unwrap(), Alteration::Policy, rig).await
            }
            Truncate => migrate("note", Alteration::Truncate, rig).await,
            HarmlessDdl => {
                commit(&format!("vacuum (freeze {}) {table}", rng.bool()), rig).await;
                commit("analyze note, diary, task, seat", rig).await;
                commit(&format!("create index passing on {table} (project)"), rig).await;
                commit("drop index concurrently passing", rig).await;
            }
        }
    }
}

/// Starts pgwake with the failpoint, and steers it there.
async fn die_at(name: &str, visit: u32, rig: &mut Rig, mut rng: Rng) {
    let is_of_files = name.starts_with("log-") || name.starts_with("segment-");
    let name = if is_of_files && rig.wake.nats.is_some() { "message-stored" } else { name };
    rig.ensure_dead().await;
    match name {
        "slot-created" => drop_slot(rig).await,
        "log-emptied" if rng.bool() => drop_slot(rig).await,
        "log-emptied" => lose_log(rig, None).await,
        _ => {}
    }
    rig.spawn(Some(&format!("{name}:{visit}")));
    let mut provoked_at = 0;
    eventually(name, async || {
        rig.crowd.assert_is_well();
        if http_status(rig.wake.port, "/readyz", "").await == Some(200) {
            match name {
                // One at a time: after a flood the clients would reload, and not read the mended log.
                "part-logged" | "segment-created" | "segment-removed"
                    if has_confirmed(provoked_at, rig).await =>
                {
                    commit(LARGE_TRANSACTION, rig).await;
                    provoked_at = flushed(&rig.db).await;
                }
                "snapshot-read" => reload_a_client(rig, &mut rng),
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        rig.wake.process.as_mut().unwrap().try_wait().unwrap().is_some()
    })
    .await;
    rig.wake.process = None;
    assert_mentions(&rig.printed(), &format!("dying at failpoint {name}"));
}

async fn has_confirmed(lsn: Lsn, rig: &Rig) -> bool {
    rig.db.value(&format!("select confirmed_flush_lsn - '0/0' >= {lsn} {SLOT}")).await == true
}

fn reload_a_client(rig: &Rig, rng: &mut Rng) {
    let remote = rng.choice(&rig.crowd.remotes).unwrap();
    remote.journal.lock().should_forget = true;
    remote.link.cut(false);
}

async fn terminate_sessions(kind: &str, rig: &Rig) {
    let sql = format!(
        "select pg_terminate_backend(pid) from pg_stat_activity
         where backend_type = '{kind}' and pid <> pg_backend_pid()"
    );
    rig.db.run(&sql).await;
}

async fn drop_slot(rig: &mut Rig) {
    rig.losses.push(Loss { at: flushed(&rig.db).await, log_start: None });
    let sql = format!(
        "select pg_terminate_backend(active_pid) {SLOT}; select pg_drop_replication_slot(slot_name) {SLOT}"
    );
    let session = rig.db.session().await;
    eventually("the slot to be free", async || session.run(&sql).await.is_ok()).await;
}

/// All of it, or else a random part.
async fn lose_log(rig: &mut Rig, part: Option<Rng>) {
    rig.ensure_dead().await;
    let at = flushed(&rig.db).await;
    // A hole in a stream is found only when it is read, and the log then starts at what is in memory.
    let log_start = (part.is_none() || rig.wake.nats.is_none()).then_some(at);
    rig.losses.push(Loss { at, log_start });
    match (part, &rig.wake.nats) {
        (None, _) => rig.wake.lose_log().await,
        (Some(rng), Some(nats)) => damage_stream(nats, rng).await,
        (Some(rng), None) => damage(rig.wake.log_folder(), rng),
    }
}

/// Deletes one message, or all before it, or all from it on.
async fn damage_stream(nats: &Nats, mut rng: Rng) {
    let Some(stream) = nats.stream().await else { return };
    let state = &stream.cached_info().state;
    let victim = rng.u64(state.first_sequence.min(state.last_sequence)..=state.last_sequence);
    let last = match rng.u8(..3) {
        0 => return assert!(stream.purge().sequence(victim).await.unwrap().success),
        1 => victim,
        _ => state.last_sequence,
    };
    for sequence in victim..=last {
        let _ = stream.delete_message(sequence).await;
    }
}

/// Flips a bit in one of the files, cuts it short or removes it.
fn damage(folder: PathBuf, mut rng: Rng) {
    std::fs::create_dir_all(&folder).unwrap();
    let mut files = Vec::from_iter(std::fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    files.sort();
    let newest_segment = files.iter().rev().nth(1).filter(|_| rng.bool());
    let Some(path) = newest_segment.or(rng.choice(&files)) else { return };
    let mut bytes = std::fs::read(path).unwrap();
    let place = rng.usize(..bytes.len().max(1));
    match (rng.u8(..3), bytes.get_mut(place)) {
        (0, Some(byte)) => *byte ^= 0x80,
        (1, _) => bytes.truncate(place),
        _ => return std::fs::remove_file(path).unwrap(),
    }
    std::fs::write(path, bytes).unwrap();
}

async fn migrate(table: &str, alteration: Alteration, rig: &Rig) {
    let number = rig.db.value("select count(*) + 1 from migration").await.as_i64().unwrap();
    let marker = format!("insert into migration values ({number}, '{table}', '{alteration:?}')");
    commit(&format!("{}; {marker}", alteration.sql(table, number)), rig).await;
}

async fn commit(sql: &str, rig: &Rig) {
    let session = rig.db.session().await;
    while let Err(error) = session.batch_execute(sql).await {
        assert_eq!(error.code(), Some(&SqlState::T_R_DEADLOCK_DETECTED), "{sql}: {error:?}");
    }
}
