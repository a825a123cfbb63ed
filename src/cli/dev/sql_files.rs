//! Applies an app's SQL files in order, each once, and new ones as they appear.

use crate::cli::say;
use crate::digest::short_digest_of;
use crate::postgres::{Database, Session, Text};
use anyhow::{Context, Result, anyhow, bail};
use pgwake_serving::secrets::read_utf8;
use std::collections::HashMap;
use std::convert::Infallible;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use tokio_postgres::error::{ErrorPosition, SqlState};

const POLL_INTERVAL: Duration = Duration::from_millis(300);
const LEDGER: &str = "create schema if not exists pgwake_dev;
    create table if not exists pgwake_dev.files (name text primary key, digest text not null)";

pub struct SqlFiles {
    folder: PathBuf,
    /// Named in the advice to start again.
    data_dir: PathBuf,
    /// As they were at the last try, so that a faulty file is reported once.
    tried: Option<Vec<File>>,
}

#[derive(PartialEq, Clone)]
struct File {
    /// Within the folder.
    name: String,
    state: Option<(SystemTime, u64)>,
}

pub fn folder_at(path: &Path) -> Result<PathBuf> {
    if fs::create_dir(path).is_ok() {
        eprintln!("Made the folder {} for your .sql files", path.display());
    }
    let folder = fs::canonicalize(path).ok().filter(|folder| folder.is_dir());
    folder
        .with_context(|| format!("--sql {} must be a folder, for your .sql files", path.display()))
}

impl SqlFiles {
    pub fn new(folder: PathBuf, data_dir: PathBuf) -> SqlFiles {
        SqlFiles { folder, data_dir, tried: None }
    }

    pub async fn watch(mut self, database: &Database) -> Infallible {
        let mut before = Vec::new();
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            // One that is still being written is left for the next round.
            let files = self.list();
            if std::mem::replace(&mut before, files.clone()) == files {
                self.apply_if_changed(database, files).await;
            }
        }
    }

    /// The server cannot start without its roles, which a file that has yet to work may make.
    pub async fn until_there_is(&mut self, name: &str, database: &Database) -> Result<()> {
        let (session, role) = (Session::open(database).await?, [Text::of(name)]);
        let mut has_said = false;
        while session
            .optional_row("select from pg_roles where rolname = $1", &role)
            .await?
            .is_none()
        {
            if !std::mem::replace(&mut has_said, true) {
                eprintln!(
                    "Waiting for a file in {} to make the role {name}",
                    self.folder.display()
                );
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            self.catch_up(database).await;
        }
        Ok(())
    }

    pub async fn catch_up(&mut self, database: &Database) {
        self.apply_if_changed(database, self.list()).await;
    }

    /// A fault is only printed, since the user is about to mend it.
    async fn apply_if_changed(&mut self, database: &Database, files: Vec<File>) {
        if self.tried.replace(files.clone()).is_none_or(|tried| tried != files)
            && let Err(error) = self.apply_new(database, &files).await
        {
            eprintln!("error: {error:#}");
        }
    }

    fn list(&self) -> Vec<File> {
        let pattern = format!("{}/**/*.sql", glob::Pattern::escape(&self.folder.to_string_lossy()));
        let options = glob::MatchOptions {
            case_sensitive: false,
            // Editors keep their locks and drafts under such names.
            require_literal_leading_dot: true,
            ..Default::default()
        };
        let paths = glob::glob_with(&pattern, options).into_iter().flatten().flatten();
        let mut files = Vec::from_iter(paths.filter(|path| path.is_file()).filter_map(|path| {
            let name = path.strip_prefix(&self.folder).ok()?.to_string_lossy().into_owned();
            let state = path.metadata().and_then(|it| Ok((it.modified()?, it.len()))).ok();
            let undoes = name.rsplit(['.', '/']).nth(1) == Some("down");
            (!undoes).then_some(File { name, state })
        }));
        files.sort_by(|one, other| alphanumeric_sort::compare_str(&one.name, &other.name));
        files
    }

    async fn apply_new(&self, database: &Database, files: &[File]) -> Result<()> {
        let session = Session::open(database).await?;
        session.run(LEDGER).await?;
        let applied = session.rows("select name, digest from pgwake_dev.files", &[]).await?;
        let applied = HashMap::<String, String>::from_iter(
            applied.iter().map(|row| (row.get(0), row.get(1))),
        );
        let mut gone = Vec::from_iter(
            applied.iter().filter(|(name, _)| files.iter().all(|it| it.name != **name)),
        );
        for File { name, .. } in files {
            let sql = read_utf8(&self.folder.join(name)).with_context(|| name.clone())?;
            let digest = short_digest_of(&Vec::from_iter(sql.split_whitespace())).to_string();
            match applied.get(name) {
                Some(earlier) if *earlier != digest => eprintln!(
                    "warning: {name} has changed since it was applied, and is not applied again; \
                     put the change in a new file, or stop pgwake and delete {} to start again",
                    self.data_dir.display()
                ),
                Some(_) => {}
                // An editor makes a file before anything is typed into it.
                None if sql
                    .lines()
                    .map(str::trim)
                    .all(|it| it.is_empty() || it.starts_with("--")) => {}
                None if let Some(place) =
                    gone.iter().position(|(_, earlier)| **earlier == digest) =>
                {
                    let names = [Text::of(name), Text::of(gone.swap_remove(place).0)];
                    session
                        .rows("update pgwake_dev.files set name = $1 where name = $2", &names)
                        .await?;
                }
                None => {
                    apply(database, name, &sql, &digest).await?;
                    say(format_args!("Applied {name}"));
                }
            }
        }
        session.close().await;
        Ok(())
    }
}

/// In a session of its own, since a file may change its role or its search path.
async fn apply(database: &Database, name: &str, sql: &str, digest: &str) -> Result<()> {
    let session = Session::open(database).await?;
    let entry = [Text::of(name), Text::of(digest)];
    let record =
        async || session.rows("insert into pgwake_dev.files values ($1, $2)", &entry).await;
    session.run("begin").await?;
    // First, so that a file which commits by itself is never applied twice.
    record().await?;
    if let Err(error) = session.batch_execute(&format!("{sql}\n;commit")).await {
        // Such as after `COPY FROM stdin`, when the session is of no more use.
        if error.as_db_error().is_none() {
            return Err(located(error, name, sql));
        }
        session.run("rollback; reset session authorization; reset role").await?;
        let recorded = "select from pgwake_dev.files where name = $1";
        if session.optional_row(recorded, &entry[..1]).await?.is_some() {
            bail!(
                "{}. It counts as applied, since it had a COMMIT before that; put the rest in a new file",
                located(error, name, sql)
            );
        } else if error.code() != Some(&SqlState::ACTIVE_SQL_TRANSACTION) {
            return Err(located(error, name, sql));
        }
        // Such as `CREATE INDEX CONCURRENTLY`, which works as a file's only statement.
        session.batch_execute(sql).await.map_err(|error| located(error, name, sql))?;
        record().await?;
    }
    session.close().await;
    Ok(())
}

fn located(error: tokio_postgres::Error, name: &str, sql: &str) -> anyhow::Error {
    let Some(reported) = error.as_db_error() else {
        return advice_on(sql).map_or(error.into(), anyhow::Error::msg).context(name.to_owned());
    };
    let line = match reported.position() {
        Some(ErrorPosition::Original(place)) => {
            let before = sql.chars().take(*place as usize - 1);
            format!(":{}", 1 + before.filter(|character| *character == '\n').count())
        }
        _ => String::new(),
    };
    let advice = match *reported.code() {
        SqlState::ACTIVE_SQL_TRANSACTION => Some("put that statement in a file of its own"),
        SqlState::SYNTAX_ERROR | SqlState::UNDEFINED_COLUMN => advice_on(sql).or(reported.hint()),
        _ => reported.hint(),
    };
    let words = [Some(reported.message()), reported.detail(), advice];
    anyhow!("{name}{line}: {}", Vec::from_iter(words.into_iter().flatten()).join("; "))
}

/// For a file that has failed, and holds what a dump, a web page or a word processor leaves.
fn advice_on(sql: &str) -> Option<&'static str> {
    let starts = |start: &str| sql.lines().any(|line| line.trim_start().starts_with(start));
    let signs = [
        (starts("```"), "remove the lines that start with ```"),
        (
            sql.to_lowercase().contains("from stdin"),
            "COPY FROM stdin needs psql; dump with --inserts",
        ),
        (starts("\\"), "remove the lines that start with a backslash, which are for psql"),
        (
            sql.contains(['‘', '’', '“', '”']),
            "the file has curly quotes, where SQL needs straight ones",
        ),
        (sql.contains('\u{a0}'), "the file has no-break spaces"),
    ];
    signs.into_iter().find_map(|(is_there, advice)| is_there.then_some(advice))
}
