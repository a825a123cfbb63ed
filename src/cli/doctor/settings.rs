//! The settings that pgwake pins, and those that decide what becomes of a slot while pgwake is stopped.

use super::report::Report;
use crate::postgres::Session;
use anyhow::Result;

pub async fn check(session: &Session, report: &mut Report) -> Result<()> {
    if session.was_set_late {
        report.warning(
            "a pooler or proxy drops the start-up options, so pgwake sets and verifies them on each \
             connection; connect to Postgres directly if you can",
        );
    }
    let sql = "select current_setting('max_slot_wal_keep_size'),
                      nullif(current_setting('idle_replication_slot_timeout', true), '0')";
    let row = session.row(sql, &[]).await?;
    if row.try_get::<_, &str>(0)? == "-1" {
        report.warning(
            "max_slot_wal_keep_size is unlimited, so WAL can fill the disk while pgwake is stopped; \
             run `ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'`, or what the disk can spare, \
             then `SELECT pg_reload_conf()`",
        );
    }
    if let Some(timeout) = row.try_get::<_, Option<&str>>(1)? {
        report.warning(format_args!(
            "idle_replication_slot_timeout is {timeout}, so a longer stop of pgwake loses its slot and \
             clients reload; if that is too short, run `ALTER SYSTEM SET idle_replication_slot_timeout = 0`, \
             then `SELECT pg_reload_conf()`"
        ));
    }
    Ok(())
}
