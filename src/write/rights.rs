//! Which tables a role may write, asked of Postgres itself. That is cheaper than reading the
//! catalog, and as fresh.

use super::failure::Failure;
use crate::catalog::Table;
use crate::postgres::{Session, Text};
use crate::protocol::TableName;
use std::collections::HashSet;

/// Grants alone do not tell: some hosts give their visitors every grant, and no policy.
pub const WRITABLE: &str = "
    select nspname::text, relname::text
    from pgwake.enabled
    join pg_class c on c.oid = relation
    join pg_namespace n on n.oid = relnamespace
    join pg_roles r on rolname = $1
    where writable and exposed and ($2::oid[] is null or c.oid = any ($2))
      and has_schema_privilege(r.oid, n.oid, 'usage')
      and (has_any_column_privilege(r.oid, c.oid, 'insert, update')
           or has_table_privilege(r.oid, c.oid, 'delete'))
      and (not relrowsecurity or rolsuper or rolbypassrls
           or (pg_has_role(r.oid, relowner, 'usage') and not relforcerowsecurity)
           or exists (select from pg_policy, unnest(polroles) subject
                      where polrelid = c.oid and polcmd <> 'r' and polpermissive
                        and case when subject = 0 then true else pg_has_role(r.oid, subject, 'usage') end))";

pub struct Rights(HashSet<TableName>);

impl Rights {
    /// `among` is empty for all tables.
    pub async fn read(session: &Session, role: &str, among: &[&Table]) -> Result<Rights, Failure> {
        let oids = match among {
            [] => Text(None),
            tables => Text::array(tables.iter().map(|table| table.oid.0)),
        };
        let mut names = HashSet::new();
        for row in session.rows(WRITABLE, &[Text::of(role), oids]).await? {
            names.insert(TableName::new(row.try_get(0)?, row.try_get(1)?));
        }
        Ok(Rights(names))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn cover(&self, name: &TableName) -> bool {
        let in_public = name.0.strip_prefix("public.").map(|name| TableName(name.into()));
        self.0.contains(name) || in_public.is_some_and(|name| self.0.contains(&name))
    }
}
