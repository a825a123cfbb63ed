//! Which slots are pgwake's. Postgres does not say who made one, and a name proves nothing. So they
//! are the one that the user names and those in `pgwake.slots`, if they are for pgoutput in this database.

use super::plan::has_table;
use crate::cli::say;
use crate::postgres::{Session, Text, explain, sqlstate};
use crate::replication;
use anyhow::{Context, Result, anyhow, bail};
use std::time::{Duration, Instant};
use tokio_postgres::error::SqlState;

/// Postgres takes a moment to notice that a slot's reader has gone.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);

const SLOTS: &str = r#"
    select slot_name::text, slot_name = any ($1::name[]), active_pid,
           coalesce(application_name = 'pgwake' or query ~ 'publication_names ''"?pgwake"?''', false)
    from pg_replication_slots left join pg_stat_activity on pid = active_pid
    where plugin = 'pgoutput' and database = current_database()
    order by 1"#;

#[derive(Default)]
pub struct Slots {
    pub ours: Vec<String>,
    others: Vec<String>,
}

impl Slots {
    /// Fails while anything reads one of our slots, or our publication through another.
    pub async fn find_unread(session: &Session, named: &str) -> Result<Slots> {
        let mut names = vec![named.to_owned()];
        if has_table(session, "slots").await? {
            let recorded =
                session.row("select array(select name::text from pgwake.slots)", &[]).await;
            let recorded = recorded.context("connect as the role that ran `pgwake init`")?;
            names.extend(recorded.try_get::<_, Vec<String>>(0)?);
        }
        let deadline = Instant::now() + RELEASE_TIMEOUT;
        loop {
            let (mut slots, mut in_use) = (Slots::default(), Vec::new());
            for row in session.rows(SLOTS, &[Text::array(&names)]).await.map_err(explain)? {
                let (name, is_ours, reader, reads_ours): (String, bool, Option<i32>, bool) =
                    (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
                if let Some(process) = reader.filter(|_| is_ours || reads_ours) {
                    in_use.push(format!("the slot \"{name}\" is in use by process {process}"));
                }
                if is_ours { &mut slots.ours } else { &mut slots.others }.push(name);
            }
            if in_use.is_empty() {
                return Ok(slots);
            }
            if Instant::now() > deadline {
                bail!("{}; stop every pgwake on this database first", in_use.join(", and "));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn drop_ours(&self, session: &Session) -> Result<()> {
        for name in &self.ours {
            replication::remove_slot(session, name).await.map_err(|error| {
                let advice = match sqlstate(&error) {
                    Some(&SqlState::INSUFFICIENT_PRIVILEGE) => "connect as a role with REPLICATION",
                    _ => "stop every pgwake on this database, and try again",
                };
                anyhow!("cannot drop the slot \"{name}\", so the rest stays too: {error}; {advice}")
            })?;
            say(format_args!("dropped the slot \"{name}\""));
        }
        Ok(())
    }

    pub fn report_others(&self) {
        for name in &self.others {
            say(format_args!(
                "kept the slot \"{name}\", which may be another tool's; \
                 if a pgwake used it, run `pgwake uninstall --slot {name}`"
            ));
        }
    }
}
