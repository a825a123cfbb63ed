//! What Postgres's settings must be for pgwake to follow it.

use crate::postgres::Session;
use anyhow::{Result, ensure};

pub async fn check_settings(session: &Session) -> Result<()> {
    let sql = "select current_setting('wal_level'), current_setting('synchronous_standby_names'),
                      current_setting('application_name'),
                      current_setting('effective_wal_level', true) is not null";
    let row = session.row(sql, &[]).await?;
    let wal_level: &str = row.try_get(0)?;
    ensure!(
        can_decode(wal_level, row.try_get(3)?),
        "wal_level is \"{wal_level}\"; run `ALTER SYSTEM SET wal_level = logical` and restart Postgres \
         (on a managed host, turn on logical replication in its settings)"
    );
    refuse_to_be_a_standby(row.try_get(1)?, row.try_get(2)?)
}

/// From Postgres 19, `effective_wal_level` rises to `logical` when the first logical slot is made.
/// So its value says nothing until then.
fn can_decode(wal_level: &str, has_effective_wal_level: bool) -> bool {
    wal_level == "logical" || (wal_level == "replica" && has_effective_wal_level)
}

/// A commit that pgwake confirmed would count as replicated. And pgwake waits for some commits to
/// become visible, which would be waiting for pgwake.
pub fn refuse_to_be_a_standby(standby_names: &str, own_name: &str) -> Result<()> {
    for name in standby_names.split([',', '(', ')']).map(|name| name.trim().trim_matches('"')) {
        ensure!(
            name != "*",
            "synchronous_standby_names has a *, which would make commits wait for pgwake; list the standbys by name"
        );
        ensure!(
            name.is_empty() || !name.eq_ignore_ascii_case(own_name),
            "synchronous_standby_names lists \"{name}\", which would make commits wait for pgwake; \
             take it out, or give pgwake another application_name"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replica_is_enough_only_where_postgres_raises_the_level_itself() {
        assert!(can_decode("logical", false) && can_decode("replica", true));
        assert!(!can_decode("replica", false) && !can_decode("minimal", true));
    }
}
