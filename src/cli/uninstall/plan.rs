//! Reads what `init` and `enable` added, and the statements that undo it. Changes nothing.

use crate::catalog::install;
use crate::postgres::{Session, Text, explain};
use anyhow::Result;

const TRIGGERS: &str = "
    select format('drop trigger zz_pgwake_stamp on %s', tgrelid::regclass),
           format('dropped the trigger on %s', tgrelid::regclass)
    from pg_trigger join pg_proc p on p.oid = tgfoid
    where tgname = 'zz_pgwake_stamp' and tgparentid = 0 and pronamespace = to_regnamespace('pgwake')
    order by 1";

const PUBLICATION: &str = "
    select 'drop publication pgwake', 'dropped the publication pgwake'
    from pg_publication where pubname = 'pgwake'";

/// Dropping a version column takes the trigger along. Without it, one of that name may be the user's.
const ADDED_COLUMNS: &str = "
    select attrelid, attname::text from pgwake.added_columns
    cross join pgwake.marked(mark) relation
    join pg_attribute on attrelid = relation and attname = name and attinhcount = 0
    where exists (select from pg_trigger where tgrelid = relation and tgname = 'zz_pgwake_stamp')";

const COLUMNS: &str = "
    select format('alter table %s %s', relation::regclass,
                  string_agg(format('drop column %I', name), ', ' order by name)),
           format('dropped %s from %s', string_agg(quote_ident(name), ' and ' order by name), relation::regclass)
    from unnest($1::oid[], $2::name[]) added (relation, name)
    group by relation order by 1";

const GRANTS: &str = "
    select format('revoke select (%I) on %s from %s', attname, relation, spelled), null::text
    from pgwake.added_grants added
    cross join pgwake.marked(mark) relation
    join pg_attribute on attrelid = relation and attname = column_name
    cross join aclexplode(attacl) acl
    cross join lateral (select case acl.grantee when 0 then 'public' else acl.grantee::regrole::text end) g (spelled)
    where acl.privilege_type = 'SELECT' and added.grantee = spelled
    order by 1";

/// Also the copies that `CREATE TABLE (LIKE … INCLUDING ALL)` made of them.
const MARKS: &str = "
    select format('drop statistics %s.%I', stxnamespace::regnamespace, stxname), null::text
    from pg_statistic_ext
    where case when stxexprs::text ~ '^[(][{]CONST [^{]*$' and stxkeys::text = ''
               then pg_get_expr(stxexprs, 0) = '''pgwake mark''::text' end
      and (stxnamespace = 'pgwake'::regnamespace or pg_has_role(stxowner, 'usage'))
    order by 1";

/// By name, since a role called pgwake makes its own tables in this schema unless it names another.
const SCHEMA: &str = "
    values ((select 'drop table ' || string_agg(oid::regclass::text, ', ') from pg_class
             where relnamespace = 'pgwake'::regnamespace and relkind = 'r' and relname = any ($1::name[])), null),
           ((select 'drop routine ' || string_agg(oid::regprocedure::text, ', ') from pg_proc
             where pronamespace = 'pgwake'::regnamespace and proname = any ($2::name[])), null),
           ('drop schema pgwake', 'dropped the schema pgwake')";

const LEFTOVERS: &str = "
    select format('kept %s of %s, which pgwake has no record of adding',
                  string_agg(quote_ident(attname), ' and ' order by attname), attrelid::regclass)
    from pg_attribute join pg_class c on c.oid = attrelid
    where attname in ('curTxnId', 'prvTxnId') and attinhcount = 0 and relkind in ('r', 'p')
    group by attrelid order by 1";

pub struct Removal {
    /// `None` where something stays.
    pub statement: Option<String>,
    pub report: Option<String>,
}

#[derive(Default)]
pub struct Plan {
    pub triggers: Vec<Removal>,
    pub rest: Vec<Removal>,
    added_columns: Vec<(u32, String)>,
}

impl Plan {
    pub async fn read(session: &Session) -> Result<Plan> {
        let mut plan = Plan { rest: steps(session, PUBLICATION, &[]).await?, ..Plan::default() };
        if !is_installed(session).await? {
            return Ok(plan);
        }
        plan.triggers = steps(session, TRIGGERS, &[]).await?;
        if has_records(session, "added_grants").await? {
            plan.rest.extend(steps(session, GRANTS, &[]).await?);
        }
        if has_records(session, "added_columns").await? {
            for row in session.rows(ADDED_COLUMNS, &[]).await.map_err(explain)? {
                plan.added_columns.push((row.try_get(0)?, row.try_get(1)?));
            }
            plan.rest.extend(steps(session, COLUMNS, &plan.column_parameters()).await?);
        }
        if has_records(session, "former_identities").await? {
            plan.rest.extend(steps(session, include_str!("identities.sql"), &[]).await?);
        }
        plan.rest.extend(steps(session, MARKS, &[]).await?);
        let names = ["table", "function"].map(|kind| Text::array(install::names_of(kind)));
        plan.rest.extend(steps(session, SCHEMA, &names).await?);
        Ok(plan)
    }

    pub fn steps(&self) -> impl Iterator<Item = &Removal> {
        self.triggers.iter().chain(&self.rest)
    }

    /// Postgres would drop a column's indexes, constraints and statistics with it, unasked.
    pub async fn column_dependents(&self, session: &Session) -> Result<Vec<String>> {
        lines(session, include_str!("dependents.sql"), &self.column_parameters()).await
    }

    fn column_parameters(&self) -> [Text; 2] {
        [
            Text::array(self.added_columns.iter().map(|(relation, _)| relation)),
            Text::array(self.added_columns.iter().map(|(_, name)| name)),
        ]
    }
}

/// The version columns that are still there.
pub async fn leftovers(session: &Session) -> Result<Vec<String>> {
    lines(session, LEFTOVERS, &[]).await
}

/// Another schema of this name is not ours to drop.
pub async fn is_installed(session: &Session) -> Result<bool> {
    let sql = "select from pg_proc where proname = 'schema_version' and pronamespace = to_regnamespace('pgwake')";
    Ok(session.optional_row(sql, &[]).await?.is_some())
}

/// Without marks, nothing says which tables they are about.
async fn has_records(session: &Session, name: &str) -> Result<bool> {
    let sql = "select from pg_attribute
               where attrelid = to_regclass('pgwake.' || $1::text) and attname = 'mark'";
    Ok(session.optional_row(sql, &[Text::of(name)]).await?.is_some())
}

/// Any of them may have been dropped by hand.
pub async fn has_table(session: &Session, name: &str) -> Result<bool> {
    let sql =
        "select from pg_class where relnamespace = to_regnamespace('pgwake') and relname = $1";
    Ok(session.optional_row(sql, &[Text::of(name)]).await?.is_some())
}

async fn steps(session: &Session, sql: &str, parameters: &[Text]) -> Result<Vec<Removal>> {
    let rows = session.rows(sql, parameters).await.map_err(explain)?;
    rows.iter()
        .map(|row| Ok(Removal { statement: row.try_get(0)?, report: row.try_get(1)? }))
        .collect()
}

async fn lines(session: &Session, sql: &str, parameters: &[Text]) -> Result<Vec<String>> {
    let rows = session.rows(sql, parameters).await.map_err(explain)?;
    rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
}
