mod api;
mod clickhouse;
mod device;
mod log;
mod master;
mod mysql;
mod nats;
mod postgres;
mod proxy;
mod replica;
mod servers;
mod sidecar;
#[cfg(target_os = "linux")]
mod tls;

pub use api::*;
pub use clickhouse::*;
pub use device::*;
pub use log::*;
pub use master::*;
pub use mysql::*;
pub use nats::*;
pub use postgres::*;
pub use proxy::*;
pub use replica::*;
pub use serde_json::{Value, json};
pub use servers::*;
pub use sidecar::*;
#[cfg(target_os = "linux")]
pub use tls::*;

pub const NOTE: &str = "create table note (id int primary key, body text)";

/// A database with this schema, and a running sidecar that serves all of its tables as writable.
pub async fn writable(schema: &str) -> (Postgres, Sidecar) {
    let db = Postgres::start().await;
    let wake = Sidecar::new(&db.url()).serving(&db, schema).await;
    (db, wake)
}

pub async fn read_only(schema: &str) -> (Postgres, Sidecar) {
    let db = Postgres::start().await;
    let wake = Sidecar::new(&db.url()).enabling(&db, schema, &["enable", "--all"]).await;
    (db, wake)
}

/// pgwake is to log in as `app`, which owns the schema and is no superuser. Nothing is installed yet.
pub async fn owned_by_app(schema: &str) -> (Postgres, Sidecar) {
    let db = Postgres::start().await;
    db.run(
        "create role app login replication in role web, member;
         grant create on database postgres to app; grant create on schema public to app",
    )
    .await;
    db.migrate(schema).await;
    let wake = Sidecar::new(&db.url_for("app"));
    (db, wake)
}

/// Like [`writable`], but [`owned_by_app`].
pub async fn unprivileged(schema: &str, flags: &[&'static str]) -> (Postgres, Sidecar) {
    let grants =
        "alter default privileges grant select, insert, update, delete on tables to web, member";
    let (db, mut wake) = owned_by_app(&format!("{grants}; {schema}")).await;
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "--all", "--writable"]).await;
    wake.flags.extend(flags);
    wake.start().await;
    (db, wake)
}

impl Postgres {
    /// Makes functions, and enables as writable every one in the schema `public`.
    pub async fn callable(&self, definitions: &str) {
        self.run(&format!(
            "{definitions}; select pgwake.enable_function(oid, writable => true) from pg_proc
             where pronamespace = 'public'::regnamespace and prorettype <> 'trigger'::regtype"
        ))
        .await;
    }
}

pub fn call(function: &str, args: Value) -> Value {
    json!({"type": "CALL", "function": function, "args": args})
}

impl Sidecar {
    /// Makes the schema, and starts with all of its tables writable.
    pub async fn serving(self, db: &Postgres, schema: &str) -> Sidecar {
        self.enabling(db, schema, &["enable", "--all", "--writable"]).await
    }

    async fn enabling(mut self, db: &Postgres, schema: &str, enable: &[&str]) -> Sidecar {
        db.run(schema).await;
        self.succeeds(&["init"]).await;
        self.succeeds(enable).await;
        self.start().await;
        self
    }
}

pub fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}

#[track_caller]
pub fn assert_mentions(text: &str, expected: &str) {
    assert!(text.contains(expected), "no {expected:?} in: {text}");
}
