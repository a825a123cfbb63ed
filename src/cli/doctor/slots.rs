//! The health of pgwake's slot, and other slots that hold WAL. A missing slot is fine: `serve` makes it.

use super::report::Report;
use crate::postgres::{Session, explain};
use anyhow::Result;
use bytesize::ByteSize;
use serde::Deserialize;

/// Four WAL segments. A pgwake that keeps up confirms many times a second.
const LAG_WORTH_A_WARNING: u64 = 64 << 20;

const SLOTS: &str = "
    select row_to_json(slot)::text from (
        select slot_name as name, plugin, database, active as is_active, wal_status,
               database is not distinct from current_database() as is_here,
               greatest(pg_current_wal_lsn() - restart_lsn, 0) as held_bytes,
               greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0) as lag_bytes,
               coalesce(current_setting('synchronized_standby_slots', true) ~* ('\\m' || slot_name || '\\M'), false)
                   as is_awaited
        from pg_replication_slots order by 1) slot";

#[derive(Deserialize)]
struct Slot {
    name: String,
    plugin: Option<String>,
    database: Option<String>,
    is_active: bool,
    wal_status: Option<String>,
    is_here: bool,
    held_bytes: u64,
    lag_bytes: u64,
    /// Then `failover` has better advice than to drop it.
    is_awaited: bool,
}

pub async fn check(session: &Session, ours: &str, report: &mut Report) -> Result<()> {
    // The schema may be missing or another role's, which is reported elsewhere.
    let recorded = session.row("select array(select name::text from pgwake.slots)", &[]).await;
    let recorded: Vec<String> = recorded.map_or(Ok(Vec::new()), |row| row.try_get(0))?;
    for row in session.rows(SLOTS, &[]).await.map_err(explain)? {
        let slot: Slot = serde_json::from_str(row.try_get(0)?)?;
        if slot.name != ours && slot.is_here && recorded.contains(&slot.name) {
            slot.check_as_another_instances(report);
        } else if slot.name != ours {
            slot.check_as_another(report);
        } else if slot.is_here && slot.plugin.as_deref() == Some("pgoutput") {
            slot.check_as_ours(report);
        } else {
            report.problem(format_args!(
                "the slot \"{ours}\" is {}; choose another --slot",
                slot.purpose()
            ));
        }
    }
    Ok(())
}

impl Slot {
    fn purpose(&self) -> String {
        match self.plugin.as_ref().zip(self.database.as_ref()) {
            Some((plugin, database)) => format!("for {plugin} in the database \"{database}\""),
            None => "for physical replication".into(),
        }
    }

    fn check_as_ours(&self, report: &mut Report) {
        let (name, held, lag) = (&self.name, ByteSize(self.held_bytes), ByteSize(self.lag_bytes));
        match self.wal_status.as_deref() {
            Some("lost") => report.problem(format_args!(
                "the slot \"{name}\" is lost: Postgres has given up changes that pgwake had not read; \
                 start `pgwake serve`, which makes it anew, and clients will reload"
            )),
            Some("unreserved") => report.problem(format_args!(
                "the slot \"{name}\" needs {held} of WAL, more than max_slot_wal_keep_size, and will be lost \
                 at the next checkpoint; raise that setting, and let `pgwake serve` catch up"
            )),
            _ if !self.is_active => report.warning(format_args!(
                "the slot \"{name}\" is not being read, and holds {held} of WAL; \
                 start `pgwake serve`, or if that instance is gone for good, run `SELECT pg_drop_replication_slot('{name}')`"
            )),
            _ if self.lag_bytes > LAG_WORTH_A_WARNING => report.warning(format_args!(
                "the slot \"{name}\" is {lag} behind, and holds {held} of WAL; \
                 if that does not shrink, look in pgwake's log for the cause"
            )),
            _ => {}
        }
    }

    fn check_as_another_instances(&self, report: &Report) {
        if !self.is_active {
            let (name, held) = (&self.name, ByteSize(self.held_bytes));
            report.warning(format_args!(
                "no instance uses the slot \"{name}\" any more, and it holds {held} of WAL; \
                 unless its instance is coming back, run `SELECT pg_drop_replication_slot('{name}')`"
            ));
        }
    }

    fn check_as_another(&self, report: &Report) {
        let holds_wal = self.held_bytes > 0 && self.wal_status.as_deref() != Some("lost");
        if holds_wal && !self.is_active && !self.is_awaited {
            let (name, purpose, held) = (&self.name, self.purpose(), ByteSize(self.held_bytes));
            report.warning(format_args!(
                "another slot, \"{name}\" {purpose}, is not being read, and holds {held} of WAL; \
                 if nothing needs it, run `SELECT pg_drop_replication_slot('{name}')`"
            ));
        }
    }
}
