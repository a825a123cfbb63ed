//! What the released version made works after the upgrade: its database, its log and its clients' handles.
//!
//! A log and handles belong to one cluster's WAL, OIDs and xids, which a test cannot make again. So
//! without that program the parts are checked apart, on the files in `released/`:
//!
//! | file | is the released version's |
//! | --- | --- |
//! | `init.sql` | `pgwake init --print` |
//! | `tables.sql` | `src/catalog/tables.sql` |
//! | `log/`, `session.json` | log, handles and ledger, from `record_the_fixtures` |
//!
//! With `PGWAKE_TEST_RELEASED=path/to/that/pgwake`, `cargo test --test end_to_end upgrade -- --ignored resumes`
//! checks them together, and `--ignored record` writes the last two anew.

use crate::support::*;
use pgwake::access::{Epochs, Selection, Signer, View};
use pgwake::catalog::read_once;
use pgwake::log::embedded::{EmbeddedLog, Folder};
use pgwake::log::{Log, Retention};
use pgwake::pool::{Pool, PoolLimits};
use pgwake::postgres::{Database, Text};
use pgwake::protocol::{Handle, Lsn, Subset};
use pgwake::snapshot::Compiler;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::process::Command;

pub const RELEASED_INIT: &str = include_str!("released/init.sql");

const SCHEMA: &str = "
    alter default privileges grant select, insert, update, delete on tables to web, member;
    create table note (id int primary key, body text); insert into note values (1, 'a'), (2, 'b');
    create table membership (org int, person text, primary key (org, person));
    insert into membership values (1, 'ann'), (2, 'bob');
    create table task (id int primary key, org int); insert into task values (1, 1), (2, 2);
    alter table task enable row level security;
    create policy members on task using (org in (
        select org from membership where person = current_setting('request.jwt.claims', true)::jsonb ->> 'sub'));
    create table event (id int primary key) partition by list (id);
    create table event_1 partition of event default";

const ENABLE: &str = "
    select pgwake.enable('note', writable => true), pgwake.enable('task'), pgwake.enable('event'),
           pgwake.enable('membership', exposed => false)";

fn subsets() -> Value {
    json!([
        {"id": "note", "table": "note"},
        {"id": "some", "table": "note", "where": "id > $1 and lower(body) <> 'x'", "params": [1], "columns": ["body"]},
        {"id": "task", "table": "task"},
        {"id": "event", "table": "event"},
    ])
}

fn write() -> Value {
    let changes = [insert("note", json!({"id": 3, "body": "from a client"}))];
    json!({"id": "0b9d1d0e-6a4f-4c3b-9f57-3f1f6f0c8a11", "changes": changes})
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/end_to_end/released")
}

fn recorded() -> Value {
    serde_json::from_slice(&std::fs::read(fixtures().join("session.json")).unwrap()).unwrap()
}

#[tokio::test]
async fn a_released_database_keeps_all_that_handles_depend_on_and_its_ledger() {
    let (db, mut wake) = owned_by_app(SCHEMA).await;
    db.migrate(&format!(
        "{RELEASED_INIT}; {ENABLE}; select pgwake.note_partitions('event'::regclass)"
    ))
    .await;
    db.migrate(&format!(
        "insert into pgwake.writes (id, digest, outcome)
         select id, digest, outcome from json_populate_record(null::pgwake.writes, '{}')",
        recorded()["ledger"]
    ))
    .await;
    let roles = ["member".to_owned(), "web".to_owned()];
    let session = db.session().await;
    let released = session.row(include_str!("released/tables.sql"), &[Text::array(&roles)]).await;
    let before: Value = serde_json::from_str(released.unwrap().get(0)).unwrap();

    assert_mentions(&wake.succeeds(&["init"]).await, "Upgraded");
    let after = json!(*read_once(session, &roles).await.unwrap());
    let essentials = |tables: &Value| {
        Vec::from_iter(tables.as_array().unwrap().iter().map(|table| {
            let columns = table["columns"].as_array().unwrap().iter();
            let fields =
                ["oid", "enrolment", "revision", "rules", "key", "writable", "exposed", "obstacle"];
            (
                fields.map(|name| table[name].clone()),
                Vec::from_iter(columns.map(|column| column["revision"].clone())),
            )
        }))
    };
    assert_eq!(essentials(&before).len(), 4);
    assert_eq!(essentials(&after["tables"]), essentials(&before));

    wake.start().await;
    let mut ann = wake.member("ann").await.subscribed(json!({"subsets": subsets()})).await;
    assert_eq!(ann.rows("task"), [json!({"id": 1, "org": 1})]);
    // The ledger has this write, so it is not applied again.
    assert_eq!(ann.write_as(write()).await["type"], "TXN_ACCEPTED");
    assert_eq!(db.value("select count(*) from note").await, 2);
    ann.accepted(&[insert("note", json!({"id": 4}))]).await;
}

#[tokio::test]
async fn the_upgrade_keeps_entries_whose_publication_was_dropped_and_names_a_table_of_another_owner()
 {
    let (db, mut wake) = owned_by_app(SCHEMA).await;
    db.migrate(&format!("{RELEASED_INIT}; {ENABLE}; drop publication pgwake")).await;
    // As a server leaves it.
    db.run(
        "insert into pgwake.installation (lineage) select concat(system_identifier, '/1/', oid)
         from pg_control_system(), pg_database where datname = current_database();
         alter table note owner to postgres",
    )
    .await;
    assert_mentions(&wake.fails(&["init"]).await, "ALTER TABLE note OWNER TO app");
    db.run("alter table note owner to app").await;
    wake.succeeds(&["init"]).await;
    wake.start().await;
    assert_eq!(wake.member("ann").await.subscribed(json!({})).await.live.len(), 3);
}

#[tokio::test]
async fn a_released_log_opens_and_its_clients_handles_hold_under_its_catalog() {
    let (recorded, folder) = (recorded(), tempfile::tempdir().unwrap());
    copy_folder(&fixtures().join("log"), &folder.path().join("log"));
    let forever = Retention { age: Duration::from_secs(u32::MAX.into()), bytes: 1 << 30 };
    let log = EmbeddedLog::open(Folder::lock(&folder.path().join("log")).unwrap(), forever);
    let log = Arc::new(log.unwrap().expect("the log was not opened"));
    let label = std::fs::read(folder.path().join("log/label.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&label).unwrap()["format"], 2);
    let (history, log) = (log.label.history, Log::Embedded(log));

    let position = Lsn(recorded["lsn"].as_u64().unwrap());
    let mut blocks = log.blocks(log.seek(position).await.unwrap(), log.last().next());
    let mut rows = String::new();
    while let Some(block) = blocks.next().await.unwrap() {
        for part in block.parts.iter().filter(|part| part.commit.lsn > position) {
            let fields = block.each_change(part).flat_map(|change| change.post.unwrap().fields());
            rows.extend(fields.map(|field| format!("{} ", str::from_utf8(field).unwrap())));
        }
    }
    assert_eq!(rows, r#""id":3 "org":1 "#);

    // Constants need a Postgres, but none of the tables.
    let db = Postgres::start().await;
    let database = Arc::new(Database::parse_exactly(&db.url()).unwrap());
    let compiler = Compiler::new(Pool::new(database, 1, PoolLimits::NONE).unwrap());
    let key: Vec<u8> = serde_json::from_value(recorded["handle_key"].clone()).unwrap();
    let signer = Signer::new(history, Epochs { current: 0, ended: Default::default() }, &key);
    let catalog = log.catalog_at(position).unwrap();
    for subset in subsets().as_array().unwrap() {
        let handle =
            Handle(recorded["handles"][subset["id"].as_str().unwrap()].as_str().unwrap().into());
        let parsed: Subset = serde_json::from_str(&subset.to_string()).unwrap();
        let selection = Selection::of(&parsed, true).unwrap();
        let receipt = signer.verify(&handle, &selection, position).unwrap();
        let view = View::new(&catalog, &selection, "member").unwrap();
        assert_eq!(receipt.fingerprint, view.fingerprint, "{subset}");
        assert!(receipt.was_issued_to("member"));
        if let Some(rule) = &view.rule {
            let user = pgwake::access::Identity {
                claims: r#"{"sub": "ann"}"#.into(),
                ..Default::default()
            };
            let program =
                compiler.compile(rule, &catalog.library, &user, &mut Default::default()).await;
            assert_eq!(receipt.constants, program.unwrap().digest, "{subset}");
        }
    }
}

/// As the sidecar's own command, but of the released program.
fn released(wake: &Sidecar, arguments: &[&str]) -> Command {
    let program = std::env::var("PGWAKE_TEST_RELEASED").expect("PGWAKE_TEST_RELEASED");
    let (own, mut command) = (wake.command(arguments), Command::new(program));
    let variables = own.as_std().get_envs().filter_map(|(name, value)| Some((name, value?)));
    command.args(arguments).env_clear().envs(variables).kill_on_drop(true);
    command
}

/// The released program serves, and a client has loaded every subset and made a write.
async fn under_the_released_program(nats: Option<Arc<Nats>>) -> (Postgres, Sidecar, Replica) {
    let (db, _) = owned_by_app(SCHEMA).await;
    let mut wake = Sidecar::on(&db.url_for("app"), nats);
    run_expecting(true, &mut released(&wake, &["init"])).await;
    db.migrate(ENABLE).await;
    let mut serve = released(&wake, &["serve"]);
    wake.process = Some(serve.args(&wake.flags).env("PGWAKE_LOG", "error").spawn().unwrap());
    wake.until_ready(true).await;
    let mut ann = wake.member("ann").await.subscribed(json!({"subsets": subsets()})).await;
    assert_eq!(ann.write_as(write()).await["type"], "TXN_ACCEPTED");
    ann.converge(&db, "note").await;
    // This is in the log, and the client has yet to read it.
    db.run("insert into task values (3, 1)").await;
    db.until_durable().await;
    (db, wake, ann)
}

#[tokio::test]
#[ignore = "needs PGWAKE_TEST_RELEASED"]
async fn a_client_of_the_released_program_resumes_with_no_reload() {
    for (is_shared, inits_first) in [(false, false), (false, true), (true, false), (true, true)] {
        let (db, mut wake, mut ann) =
            under_the_released_program(is_shared.then(|| Nats::start(1))).await;
        if inits_first {
            wake.succeeds(&["init"]).await;
            let mut bob = wake.member("bob").await.subscribed(json!({})).await;
            bob.accepted(&[insert("note", json!({"id": 9, "body": "after init"}))]).await;
            assert_eq!(bob.resets(), ["new"; 3]);
        }
        wake.stop().await;
        db.run("update note set body = body || '!'; insert into task values (4, 1), (5, 2); insert into event values (1)").await;
        wake.succeeds(&["init"]).await;
        db.run("delete from note where id = 2").await;
        wake.start().await;

        ann.recover().await;
        assert_eq!(ann.write_as(write()).await["type"], "TXN_ACCEPTED");
        let fresh = wake.member("ann").await.subscribed(json!({"subsets": subsets()})).await;
        assert_eq!((&ann.live, ann.rows("task").len()), (&fresh.live, 3));
        assert_eq!(ann.resets(), ["new"; 4], "shared: {is_shared}, init first: {inits_first}");
    }
}

#[tokio::test]
#[ignore = "needs PGWAKE_TEST_RELEASED, and writes to the source tree"]
async fn record_the_fixtures() {
    let (db, mut wake, ann) = under_the_released_program(None).await;
    wake.stop().await;
    copy_folder(&wake.log_folder(), &fixtures().join("log"));
    let key = "select json_agg(get_byte(handle_key, n) order by n)
               from pgwake.installation, generate_series(0, length(handle_key) - 1) n";
    let session = json!({
        "lsn": ann.lsn,
        "handles": ann.handles,
        "handle_key": db.value(key).await,
        "ledger": db.value("select entry from (select id, digest, outcome from pgwake.writes) entry").await,
    });
    std::fs::write(fixtures().join("session.json"), format!("{session}\n")).unwrap();
}
