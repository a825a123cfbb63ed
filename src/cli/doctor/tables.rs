//! What each role would get of each enabled table, before a user finds out.

use super::report::Report;
use super::unset;
use crate::access::{Selection, View};
use crate::catalog::{self, Catalog, Table};
use crate::cli::say;
use crate::filter::{Answers, Rule};
use crate::pool::{Pool, PoolLimits};
use crate::postgres::{Database, Session};
use crate::protocol::{Code, ProtocolError};
use crate::snapshot::Compiler;
use crate::turns::User;
use anyhow::{Result, ensure};
use postgres_protocol::escape::escape_identifier;
use std::collections::BTreeSet;
use std::sync::Arc;

/// The tables that are enabled as writable, and those whose updates Postgres refuses until they
/// leave the publication.
const ENTRIES: &str = "
    with entries as (
        select relation::oid as id, writable from pgwake.enabled where relation = pgwake.marked(mark))
    select array(select id from entries where writable),
           array(select id from entries where pgwake.is_published(id) and exists (
               select from pg_attribute where attrelid = id and attgenerated = 'v' and not attisdropped))";

pub async fn check(
    session: Session,
    database: &Arc<Database>,
    mut roles: Vec<String>,
    report: &mut Report,
) -> Result<()> {
    let entries = session.row(ENTRIES, &[]).await?;
    let (writable, stuck): (Vec<u32>, Vec<u32>) = (entries.try_get(0)?, entries.try_get(1)?);
    let catalog = catalog::read_once(session, &roles).await?;
    roles.retain(|role| catalog.library.roles.contains_key(role));
    let pool = Pool::new(database.clone(), 1, PoolLimits::NONE)?;
    let compiler = Compiler::new(pool.clone());
    Examiner { catalog, compiler, pool, login: &database.user, writable, stuck }
        .list(&roles, report)
        .await
}

struct Examiner<'a> {
    catalog: Arc<Catalog>,
    compiler: Compiler,
    pool: Pool,
    login: &'a str,
    /// The two lists of [`ENTRIES`].
    writable: Vec<u32>,
    stuck: Vec<u32>,
}

impl Examiner<'_> {
    async fn list(&self, roles: &[String], report: &mut Report) -> Result<()> {
        let mut tables: Vec<&Arc<Table>> = self.catalog.tables().collect();
        tables.sort_by_key(|table| table.name());
        if tables.is_empty() {
            say("No table is enabled; run `pgwake enable TABLE`.");
        } else if roles.is_empty() {
            say("No role was checked; name those of your clients with --anon-role and --role.");
        }
        let width = roles.iter().map(|role| role.chars().count()).max().unwrap_or(0);
        for table in tables {
            say(format_args!("{}{}", table.name(), if table.exposed { "" } else { " (hidden)" }));
            if let Err(refusal) = table.require_followable() {
                let mut finding = refusal.to_string();
                if self.stuck.contains(&table.oid.0) {
                    finding += &format!(
                        "; until then, start `pgwake serve`, or run `pgwake disable {}`, \
                         so that your updates work",
                        table.name()
                    );
                }
                report.problem_after("  ", finding);
                continue;
            }
            if !table.writable && self.writable.contains(&table.oid.0) {
                report.problem_after("  ", table.why_unstamped());
            }
            for role in roles.iter().filter(|_| table.exposed) {
                let lead = format!("  {role:width$}  ");
                match self.access(table, role).await {
                    Ok(access) => say(lead + &access),
                    Err(error) => report.problem_after(&lead, error.downcast::<ProtocolError>()?),
                }
            }
        }
        Ok(())
    }

    /// The error may be a [`ProtocolError`].
    async fn access(&self, table: &Table, role: &str) -> Result<String> {
        let Some(grant) = table.grants.get(role).filter(|grant| grant.may_read_any()) else {
            return Ok("nothing: no SELECT grant".into());
        };
        if !grant.may_use_schema {
            return Ok(format!("nothing: no USAGE on schema {}", table.schema));
        }
        let view = View::new(&self.catalog, &Selection::whole(table.name()), role)?;
        let columns =
            grant.readable.as_ref().map(|names| format!("; only columns {}", names.join(", ")));
        let policies = grant.policies.iter().flatten();
        let rows = match &view.rule {
            None => "every row".into(),
            Some(_) if !policies.clone().any(|policy| policy.is_permissive) => {
                "no rows: no policy permits any".into()
            }
            Some(rule) => {
                let names = Vec::from_iter(policies.map(|policy| format!("\"{}\"", policy.name)));
                format!("rows by policy {}{}", names.join(", "), self.examine(rule).await?)
            }
        };
        Ok(rows + &columns.unwrap_or_default())
    }

    async fn examine(&self, rule: &Rule) -> Result<String> {
        ensure!(
            !rule.is_pending,
            Code::Unavailable.because("a lock keeps its policies from being read; try again")
        );
        let mut answers = Answers { has_no_claims: true, ..Answers::default() };
        self.compiler
            .compile(rule, &self.catalog.library, (User::NOBODY, "{}"), &mut answers)
            .await?;
        let followed = BTreeSet::from_iter(rule.inner_tables().map(|table| table.name().0));
        // Supabase's helpers fall back on the claims from these older settings.
        let is_covered =
            |name: &&String| name.starts_with("request.jwt.claim") && rule.reads_claims();
        let mut unset =
            Vec::from_iter(rule.unset_settings.iter().filter(|name| !is_covered(name)).cloned())
                .join(", ");
        if !unset.is_empty() {
            let lease = self.pool.lease(User::NOBODY).await?;
            if !unset::can_matter(&lease, rule).await {
                unset.clear();
            }
            lease.release();
        }
        let warning = format!("reads {unset}, which pgwake never sets");
        ensure!(
            unset.is_empty() || rule.reads_claims(),
            Code::Unsupported.because(format!(
                "{} {warning}; read a claim from request.jwt.claims",
                rule.places()
            ))
        );
        let mut notes = if unset.is_empty() { String::new() } else { format!("; {warning}") };
        if !followed.is_empty() {
            notes += &format!("; follows {}", Vec::from_iter(followed).join(", "));
            if rule.source.reader.is_some() {
                let login = escape_identifier(self.login);
                notes += &format!(
                    "; losing access reloads it, unless you run `ALTER ROLE {login} BYPASSRLS`"
                );
            }
        }
        Ok(notes)
    }
}
