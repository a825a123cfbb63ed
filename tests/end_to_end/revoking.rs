//! No row that is written after access was taken away reaches the user.

use crate::support::*;
use nix::sys::signal::Signal;

const SCHEMA: &str = "
    create role staff; grant staff to member;
    create schema app; grant usage on schema app to member;
    create table seat (org int primary key); insert into seat values (1);
    alter table seat enable row level security; create policy own on seat using (true);
    create function allowed() returns bool language sql stable as 'select true';
    create table app.doc (id serial primary key, org int default 1, body text);
    revoke all on app.doc from web, member;
    grant select on app.doc to staff; alter table app.doc enable row level security;
    create policy seated on app.doc using (allowed() and org in (select org from seat));
    create table plain (id serial primary key, body text); alter table plain enable row level security";

/// Each way to take access to a table away, and to give it back.
const WAYS: [(&str, &str, &str); 11] = [
    ("app.doc", "revoke staff from member", "grant staff to member"),
    ("app.doc", "revoke select on app.doc from staff", "grant select on app.doc to staff"),
    ("app.doc", "revoke usage on schema app from member", "grant usage on schema app to member"),
    (
        "app.doc",
        "create or replace function allowed() returns bool language sql stable as 'select false'",
        "create or replace function allowed() returns bool language sql stable as 'select true'",
    ),
    (
        "app.doc",
        "revoke execute on function allowed from public",
        "grant execute on function allowed to public",
    ),
    ("app.doc", "alter policy own on seat using (false)", "alter policy own on seat using (true)"),
    ("app.doc", "revoke select on seat from member", "grant select on seat to member"),
    (
        "app.doc",
        "alter policy seated on app.doc using (false)",
        "alter policy seated on app.doc using (allowed() and org in (select org from seat))",
    ),
    (
        "app.doc",
        "drop policy seated on app.doc",
        "create policy again on app.doc using (allowed() and org in (select org from seat))",
    ),
    (
        "app.doc",
        "create policy nobody on seat as restrictive using (false)",
        "drop policy nobody on seat",
    ),
    ("plain", "alter role member nobypassrls", "alter role member bypassrls"),
];
/// Once given back, the last two leave no sign.
const WAYS_WITH_A_SIGN: usize = 9;

/// One client with the table's rows and one with its changes only. Both have had changes.
async fn watchers(db: &Postgres, wake: &Sidecar, table: &str) -> [Replica; 2] {
    let request = |snapshot| json!({"subsets": [{"table": table}], "snapshot": snapshot});
    let mut clients = [
        wake.member("ann").await.subscribed(request(true)).await,
        wake.member("ann").await.subscribed(request(false)).await,
    ];
    // Several, after which pgwake expects a quiet database and tries its quickest check.
    for _ in 0..3 {
        db.run(&format!("insert into {table} (body) values ('open')")).await;
        for client in &mut clients {
            client.until("TXN").await;
        }
    }
    clients
}

/// Returns once the client has had all that it will get of what is committed.
async fn catch_up(client: &mut Replica, table: &str, snapshot: bool) {
    client.subscribe(json!({"subsets": [{"table": table}], "snapshot": snapshot})).await;
}

#[tokio::test]
async fn access_that_is_taken_away_in_any_way_counts_from_its_commit() {
    let (db, wake) = read_only(SCHEMA).await;
    let session = db.session().await;
    for (index, (table, take, give)) in WAYS.into_iter().enumerate() {
        if table == "plain" {
            db.run(give).await;
        }
        let clients = watchers(&db, &wake, table).await;
        let insert = format!("insert into {table} (body) values ('s3cret')");
        // The same transaction, or the very next.
        if index % 2 == 0 {
            session.run(&format!("{take}; {insert}")).await.unwrap();
        } else {
            session.run(take).await.unwrap();
        }
        session.run(&insert).await.unwrap();
        for (mut client, snapshot) in clients.into_iter().zip([true, false]) {
            catch_up(&mut client, table, snapshot).await;
            assert!(!client.heard("s3cret"), "{take}: {:?}", client.frames);
        }
        db.run(&format!("delete from {table}; {give}")).await;
    }
}

#[tokio::test]
async fn ddl_that_empties_a_policys_subquery_counts_from_its_commit() {
    let swap = |what: &str, of: &str, other: &str| {
        let rename = |from, to| format!("alter table {what} {from} rename to {to};");
        let rename_column = |from, to| format!("alter table {what} rename {from} to {to};");
        let steps = [(of, "spare"), (other, of), ("spare", other)];
        String::from_iter(steps.map(|(from, to)| match what {
            "" => rename(from, to),
            _ => rename_column(from, to),
        }))
    };
    let (tables, columns) = (swap("", "seat", "vacant"), swap("seat", "org", "other"));
    let rewrite = "alter table seat alter org type int using 1 - org";
    let (db, wake) = read_only(
        "create table seat (id int primary key, org int, other int); create table vacant (like seat including all);
         create table part (id int primary key, org int) partition by range (id);
         create table part_1 partition of part for values from (0) to (9);
         insert into seat values (1, 1, 0); insert into part values (1, 1);
         create function orgs() returns setof int language sql stable as 'select org from seat';
         create function more() returns setof int language sql stable as 'select org from part';
         create table doc (id serial primary key, org int default 1, body text);
         alter table doc enable row level security;
         create policy seated on doc using (org in (select orgs()) and org in (select more()))",
    )
    .await;
    let session = db.session().await;
    for (take, give) in [
        (tables.as_str(), tables.as_str()),
        (&columns, &columns),
        (rewrite, rewrite),
        (
            "alter table part alter org type int using 1 - org",
            "alter table part alter org type int using 1 - org",
        ),
        ("truncate part_1", "insert into part values (1, 1)"),
        ("alter table part detach partition part_1", ""),
    ] {
        let clients = watchers(&db, &wake, "doc").await;
        session.run(take).await.unwrap();
        session.run("insert into doc (body) values ('s3cret')").await.unwrap();
        for (mut client, snapshot) in clients.into_iter().zip([true, false]) {
            catch_up(&mut client, "doc", snapshot).await;
            assert!(!client.heard("s3cret"), "{take}: {:?}", client.frames);
        }
        db.run(&format!("delete from doc; {give}")).await;
    }
}

#[tokio::test]
async fn a_role_that_pgwake_may_no_longer_act_as_gets_nothing() {
    let (db, wake) = unprivileged("create table doc (id serial primary key, body text)", &[]).await;
    let clients = watchers(&db, &wake, "doc").await;
    db.run("revoke member from app; insert into doc (body) values ('s3cret')").await;
    for (mut client, snapshot) in clients.into_iter().zip([true, false]) {
        catch_up(&mut client, "doc", snapshot).await;
        assert!(!client.heard("s3cret"));
        assert_mentions(client.error("doc")["message"].as_str().unwrap(), "may not act as");
    }
}

#[tokio::test]
async fn nothing_from_between_a_revoke_and_a_regrant_is_sent() {
    let (db, wake) = read_only(SCHEMA).await;
    for (index, (table, take, give)) in WAYS[..WAYS_WITH_A_SIGN].iter().enumerate() {
        let [mut rows, mut changes] = watchers(&db, &wake, table).await;
        wake.signal(Signal::SIGSTOP);
        // A migration beside it must not hide the sign.
        for step in [
            &format!("alter table {table} add before_{index} int"),
            *take,
            &format!("insert into {table} (body) values ('s3cret')"),
            &format!("delete from {table} where body = 's3cret'"),
            *give,
            &format!("alter table {table} add after_{index} int"),
        ] {
            db.run(step).await;
        }
        wake.signal(Signal::SIGCONT);
        catch_up(&mut rows, table, true).await;
        catch_up(&mut changes, table, false).await;
        assert!(!rows.heard("s3cret") && !changes.heard("s3cret"), "{take}");
        assert_eq!(rows.rows(table), db.rows(table).await, "{take}");
        assert_eq!(changes.error(table)["code"], "lsn_unavailable", "{take}");
    }
}

#[tokio::test]
async fn changes_go_on_past_what_took_no_access_away() {
    let (db, wake) = read_only(SCHEMA).await;
    let [_, mut changes] = watchers(&db, &wake, "app.doc").await;
    for (index, ddl) in [
        "grant select on app.doc to staff",
        "grant select on app.doc to web",
        "create role other; grant other to web; revoke other from web",
        "alter table app.doc add more int",
        "alter table seat add more int",
        "alter table seat alter org set default 1",
        "create or replace function allowed() returns bool language sql stable as 'select 1 = 1'",
    ]
    .into_iter()
    .enumerate()
    {
        db.run(ddl).await;
        db.run(&format!("insert into app.doc (body) values ('row {index}')")).await;
        catch_up(&mut changes, "app.doc", false).await;
        assert_eq!(changes.errors(), json!({}), "{ddl}");
        assert!(changes.heard(&format!("row {index}")), "{ddl}");
    }
}

#[tokio::test]
async fn changes_go_on_past_migrations_of_several_steps_while_pgwake_is_down() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut changes = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
    for (id, steps) in [
        ["alter table note add n int", "alter table note alter n set default 0"],
        ["truncate note", "reindex table note"],
    ]
    .into_iter()
    .enumerate()
    {
        wake.stop().await;
        db.run(&format!("insert into note values ({id}, 'row {id}')")).await;
        for step in steps {
            db.run(step).await;
        }
        wake.start().await;
        changes.resume().await;
        assert!(changes.heard(&format!("row {id}")) && changes.errors() == json!({}), "{steps:?}");
    }
}

#[tokio::test]
async fn a_crash_in_the_midst_of_a_backlog_forgets_no_regrant() {
    let (db, mut wake) = read_only(&format!("{SCHEMA}; {NOTE}")).await;
    let [_, mut changes] = watchers(&db, &wake, "app.doc").await;
    wake.stop().await;
    for step in [
        "revoke staff from member",
        "insert into note values (1)",
        // It dies late in this one, by when what came before is on disk.
        "insert into note select g, repeat('x', 1000) from generate_series(2, 20000) g",
        "insert into app.doc (body) values ('s3cret')",
        "grant staff to member",
        "alter table app.doc add more int",
    ] {
        db.run(step).await;
    }
    wake.variables.push(("PGWAKE_FAILPOINT", "part-logged:70".into()));
    wake.spawn();
    assert!(!wake.process.take().unwrap().wait().await.unwrap().success());
    wake.variables.clear();
    wake.start().await;
    changes.resume().await;
    assert!(!changes.heard("s3cret"));
    assert_eq!(changes.error("app.doc")["code"], "lsn_unavailable");
}

#[tokio::test]
async fn the_stream_goes_on_when_the_connection_of_its_check_is_lost() {
    let (db, wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    for id in 0..3 {
        db.run(&format!("insert into note values ({id})")).await;
        client.converge(&db, "note").await;
        let ended = "select count(pg_terminate_backend(pid)) from pg_stat_activity
                     where query like '-- Runs for each batch%'";
        assert!(id > 0 || db.value(ended).await == 1);
    }
    assert_eq!(client.resets(), ["new"]);
}
