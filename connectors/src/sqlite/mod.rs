//! A SQLite file that any program may edit offline, and that syncs both ways.
//!
//! ```text
//! triggers ─► claims ─► order ─► changes ─► outbox ─► push ─► pgwake
//!               ▲  └──────── verdict, conflicts ◄──────┘        │
//!               └── apply ◄── load, reshape ◄── pull ◄──────────┘
//! ```

mod apply;
mod changes;
mod claims;
mod conflicts;
mod file;
mod guard;
mod keys;
mod load;
mod options;
mod order;
mod outbox;
mod pass;
mod pull;
mod push;
mod reshape;
mod selection;
mod session;
mod sql;
mod table;
mod value;
mod verdict;

pub use options::Options;

use crate::link::Interrupted;
use anyhow::{Result, ensure};
use file::File;
use options::Settings;
use pgwake::protocol::Code;
use session::{Session, Tally};
use std::io::Write;
use std::time::{Duration, Instant};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(5);
/// Without `--follow`, enough to sit out a deploy.
const ATTEMPTS: usize = 5;

pub async fn run(options: Options) -> Result<()> {
    let settings = options.settings()?;
    options.token.login(&settings.url)?.subject()?;
    let (mut file, mut tally) = (File::open(&settings.file)?, Tally::default());
    let (mut pause, mut reported) = (FIRST_RETRY, String::new());
    for attempt in 1.. {
        let began = Instant::now();
        let Err(error) = connect(&options, &settings, &mut file, &mut tally).await else { break };
        let is_locked =
            error.downcast_ref::<rusqlite::Error>().and_then(|it| it.sqlite_error_code())
                == Some(rusqlite::ErrorCode::DatabaseBusy);
        let retry_after = error.downcast_ref::<Interrupted>().map(|it| it.retry_after);
        let retry_after = retry_after.or((is_locked && options.follow).then_some(Duration::ZERO));
        let Some(retry_after) = retry_after.filter(|_| options.follow || attempt < ATTEMPTS) else {
            report_if_any(&mut tally);
            return Err(if is_locked {
                error.context("another program keeps the file locked")
            } else {
                file.guard.blame(&file.db, error)
            });
        };
        if began.elapsed() > LAST_RETRY {
            (pause, reported) = (FIRST_RETRY, String::new());
        }
        if options.follow && std::mem::replace(&mut reported, format!("{error:#}")) != reported {
            eprintln!("warning: {reported}; trying again");
        }
        tokio::time::sleep(pause.max(retry_after)).await;
        pause = LAST_RETRY.min(2 * pause);
    }
    Ok(())
}

async fn connect(
    options: &Options,
    settings: &Settings,
    file: &mut File,
    tally: &mut Tally,
) -> Result<()> {
    let mut session =
        Session::open(file, settings, options.token.login(&settings.url)?, tally).await?;
    let unsent = session.sync().await?;
    let (is_any_synced, refused) =
        (!session.selection.subsets.is_empty(), &session.selection.refused);
    let left = if unsent > 0 { format!("; {unsent} not sent yet") } else { String::new() };
    say(format_args!("{}{left}", std::mem::take(session.tally)));
    if options.follow && (is_any_synced || !session.file.tables.is_empty()) {
        match session.follow(report_if_any).await? {}
    }
    // A table that the user has lost is no failure, unless it was asked for.
    let failed = refused
        .iter()
        .filter(|(name, it)| it.code != Code::Forbidden || settings.subsets.contains_key(name));
    let failed = Vec::from_iter(failed.map(|(name, _)| name.0.as_str()));
    ensure!(failed.is_empty(), "not synced: {}", failed.join(", "));
    ensure!(
        is_any_synced,
        "there is no table to sync; enable one, and grant SELECT on it to the user's role"
    );
    Ok(())
}

fn report_if_any(tally: &mut Tally) {
    if *tally != Tally::default() {
        say(std::mem::take(tally));
    }
}

/// Unlike `println!`, it lets the sync go on if its reader has gone.
fn say(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
