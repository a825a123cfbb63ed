//! `pgwake-connect sqlite`.

mod conflicts;
mod edits;
mod faults;
mod keys;
mod model;
mod reloads;
mod triggers;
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
