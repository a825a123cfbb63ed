//! Names the index that a slow read lacks.

use crate::digest::identity_of;
use crate::postgres::Text;
use crate::query::Queries;
use crate::screen::Plan;
use crate::turns::User;
use anyhow::Context;
use postgres_protocol::escape::escape_identifier;
use std::collections::HashSet;
use std::sync::Arc;

const KEPT_SECONDS: i64 = 2;
/// Whether the table is small, or has an index that starts with all of `$2`, in any order, and then `$3`.
const IS_SERVED: &str = "
    select coalesce((select sum(pg_relation_size(relid)) from pg_partition_tree($1::oid)),
                    pg_relation_size($1::oid)) < 1 << 20
        or exists (
            select from pg_index, lateral (
                select array_agg(attname::text order by place) as names
                from unnest(indkey) with ordinality as part (number, place)
                left join pg_attribute on (attrelid, attnum) = (indrelid, number)) columns
            where indrelid = $1::oid and indisvalid and names[:cardinality($2::text[])] @> $2::text[]
                and ($3::text is null or names[cardinality($2::text[]) + 1] = $3::text))";

pub struct SlowRead {
    pub plan: Arc<Plan>,
    /// The column to whose values its filter keeps.
    pub(super) leading: Option<String>,
}

impl Queries {
    /// A sentence for the developer. `None` if no index would help, or if that cannot be told just now.
    pub async fn advice(
        &self,
        user: User,
        SlowRead { plan, leading }: &SlowRead,
    ) -> Option<String> {
        let linked = plan.link.own.iter().map(|field| &field.name);
        let (equal, table) = (Vec::from_iter(linked.chain(leading)), plan.table());
        let is_window = plan.totals.is_none() && plan.limit.is_some();
        let mut named = HashSet::<&String>::from_iter(equal.iter().copied());
        let order = plan.order.iter().filter(|term| is_window && named.insert(&term.field.name));
        let order = Vec::from_iter(order);
        if equal.is_empty() && order.is_empty() {
            return None;
        }
        let first = Text(order.first().map(|term| term.field.name.clone()));
        let parameters = [Text::of(table.oid.0), Text::array(&equal), first];
        let ask = async {
            let lease = self.lookups.lease(user).await?;
            let begin = "begin; set local lock_timeout = '20ms'";
            let rows = lease.rows_rolled_back(begin, IS_SERVED, &parameters).await?;
            lease.release();
            anyhow::Ok(rows?.pop().context("no answer")?.try_get(0)?)
        };
        // On a busy machine every read is slow, and this must not add to that.
        let question =
            identity_of(&(&parameters, jiff::Timestamp::now().as_second() / KEPT_SECONDS));
        if self.screens.are_served.get_or_insert_async(&question, ask).await.ok()? {
            return None;
        }
        let order = order.iter().map(|term| term.sql(&escape_identifier(&term.field.name)));
        let columns = Vec::from_iter(equal.iter().map(|name| escape_identifier(name)).chain(order));
        Some(format!(
            "a subset of \"{}\" is slow to read; it lacks: create index on {} ({})",
            table.name(),
            table.sql_name(),
            columns.join(", ")
        ))
    }
}
