//! Installs the schema `pgwake_bridge`, and makes sure that what it has of a resource is still true of it.

use super::record::UPDATED_AT;
use super::resource::{GONE, Resource};
use anyhow::{Result, ensure};
use pgwake::postgres::{Session, Text};
use std::collections::BTreeMap;

const FORMAT: i32 = 1;
/// After a change of the maps, all is listed and compared again. A field that is new counts as having been
/// null, so a row with a value for it is sent, and one without takes the remote's.
const REMAP: &str = ", forgotten as (delete from pgwake_bridge.cursors where resource = $1)
    update pgwake_bridge.links l set
        version = case when version = 'gone' then version when version is not null then 'remapped' end,
        sent = (select jsonb_object_agg(field, coalesce(l.sent -> field, 'null')) from jsonb_object_keys($5) field where l.sent is not null),
        remote = l.remote - array(select key from jsonb_each($6) where value is distinct from r.received -> key
                                  union select key from jsonb_each($5) where not r.sent ? key)
    from pgwake_bridge.resources r where r.resource = $1 and l.resource = $1";

pub async fn install(session: &Session) -> Result<()> {
    session
        .run("begin; select pg_advisory_xact_lock(hashtextextended('pgwake_bridge', 0))")
        .await?;
    let sql = "select from pg_tables where (schemaname, tablename) = ('pgwake_bridge', 'format')";
    if session.optional_row(sql, &[]).await?.is_none() {
        // A schema that was made for us needs no right to create one.
        if session
            .optional_row("select from pg_namespace where nspname = 'pgwake_bridge'", &[])
            .await?
            .is_none()
        {
            session.run("create schema pgwake_bridge").await?;
        }
        session.run(include_str!("state.sql")).await?;
    }
    let format: i32 =
        session.row("select version from pgwake_bridge.format", &[]).await?.try_get(0)?;
    ensure!(
        format <= FORMAT,
        "the schema pgwake_bridge is from a newer pgwake-connect; upgrade this one"
    );
    session.run("commit").await
}

/// `remote` is the URL of its index.
pub async fn enrol(
    session: &Session,
    resource: &Resource,
    remote: &str,
    has_moved: bool,
) -> Result<()> {
    let Resource { name, table, outgoing, incoming, .. } = resource;
    let received = BTreeMap::from_iter(
        incoming.iter().map(|it| (it.field.as_deref().unwrap_or(UPDATED_AT), &it.sql)),
    );
    let values = [
        name.clone(),
        table.sql.clone(),
        table.oid.to_string(),
        remote.into(),
        serde_json::to_string(outgoing)?,
        serde_json::to_string(&received)?,
    ]
    .map(Text::of);
    let run = async |sql: &str| {
        let given = "with given (name, table_name, table_oid, remote, sent, received) as (select $1::text, $2::text, $3::oid, $4::text, $5::jsonb, $6::jsonb)";
        session.optional_row(&format!("{given} {sql}"), &values).await
    };
    session.run("begin").await?;
    run("update pgwake_bridge.resources set resource = $1
         where resource = (select min(resource) from pgwake_bridge.resources where remote = $4 and to_regclass(table_name) is null)
           and not exists (select from pgwake_bridge.resources where resource = $1)").await?;
    let forget = "delete its row from pgwake_bridge.resources, and empty any remote_id_column";
    let known = format!(
        "select remote, table_oid <> $3 and not exists (select from {} t) and exists (select from pgwake_bridge.links where resource = $1 and version <> '{GONE}'), (sent, received) <> ($5, $6)
         from pgwake_bridge.resources where resource = $1 for update",
        table.sql
    );
    if let Some(row) = run(&known).await? {
        let known: &str = row.try_get(0)?;
        // Another API's ids would name other records.
        ensure!(
            known == remote || has_moved,
            "table {name} was bridged to {known}, not to {remote}. If that API has moved, run once with --moved. If this is another, {forget}"
        );
        ensure!(
            !row.try_get::<_, bool>(1)?,
            "table {name} was made anew and is empty, so every record would be sent as deleted. To fill it from the remote instead, {forget}"
        );
        if row.try_get(2)? {
            run(REMAP).await?;
        }
    }
    run("insert into pgwake_bridge.resources table given on conflict (resource)
         do update set (table_name, table_oid, remote, sent, received) = ($2, $3, $4, $5, $6)")
    .await?;
    session.run("commit").await
}
