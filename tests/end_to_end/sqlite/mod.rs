//! `pgwake-connect sqlite`.

mod conflicts;
mod copies;
mod edits;
mod faults;
mod keys;
mod model;
mod model_server;
mod numbers;
mod reloads;
mod swaps;
mod triggers;
mod upgrade;
mod values;

use crate::support::*;

/// `change` has every change that the other tables went through.
const AUDIT: &str = "
    create schema audit;
    create table audit.change (n serial, author text, txn text, tab text, op text, old jsonb, new jsonb);
    create function audit.note() returns trigger language plpgsql security definer as $$ begin
        insert into audit.change (author, txn, tab, op, old, new)
        values (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub', pg_current_xact_id(),
                tg_table_name, tg_op, to_jsonb(old), to_jsonb(new));
        return null;
    end $$;
    do $$ declare name text; begin
        for name in select tablename from pg_tables where schemaname = 'public' loop
            execute format('create trigger audit after insert or update or delete on %I for each row execute function audit.note()', name);
        end loop;
    end $$";

/// What the server does with the outcomes of writes after 30 days.
const FORGET: &str = "delete from pgwake.writes; update pgwake.installation set forgotten_lsn = pg_current_wal_lsn()";

/// Lets 40 days pass for a file and its edits of these tables.
fn age(device: &Device, tables: &str) {
    let days = 40 * 24 * 3600;
    device.run(&format!("update pgwake_state set synced_at = synced_at - {days}"));
    for table in tables.split(' ') {
        device.run(&format!(
            "update pgwake_claims_{table} set made_at = made_at - {days}, since_at = since_at - {days}"
        ));
    }
}

async fn audited(schema: &str) -> (Postgres, Sidecar) {
    writable(&format!("{schema}; {AUDIT}")).await
}

/// Since the last call.
async fn operations(db: &Postgres) -> Value {
    let all = db
        .value("select coalesce(json_agg(tab || ' ' || op order by n), '[]') from audit.change")
        .await;
    db.run("truncate audit.change").await;
    all
}
