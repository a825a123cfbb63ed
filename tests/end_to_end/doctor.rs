//! What `pgwake doctor` says of the server, the login and the slots. `permissions` has its findings on policies.

use crate::support::*;
use nix::sys::signal::Signal;

const LIMITED: &str = "max_slot_wal_keep_size = 1GB";

/// Runs the first statement that the finding advises, as an administrator would.
async fn follow_advice(db: &Postgres, report: &str, finding: &str) {
    let line = report.lines().find(|line| line.contains(finding));
    let advice = line.unwrap_or_else(|| panic!("no {finding:?} in: {report}")).split('`').nth(1);
    db.run(advice.expect(finding)).await;
}

async fn fill_wal_segments(db: &Postgres, count: usize) {
    for _ in 0..count {
        db.run("select pg_logical_emit_message(false, 'filler', ''); select pg_switch_wal()").await;
    }
}

#[tokio::test]
async fn one_run_finds_all_that_a_new_database_lacks_and_the_advice_mends_it() {
    let db = Postgres::start_with(
        "wal_level = replica\nmax_replication_slots = 0\nmax_connections = 20",
    )
    .await;
    db.run(
        "create role app login connection limit 10; alter database postgres connection limit 12",
    )
    .await;
    let wake = Sidecar::new(&db.url_for("app"));
    let doctor = ["doctor", "--anon-role", "web"];
    let report = wake.fails(&doctor).await;
    assert_mentions(&report, "run `pgwake init`");
    assert_mentions(&report, "6 problems found");
    for finding in [
        "PROBLEM  wal_level",
        "PROBLEM  no replication slot is free",
        "lacks the REPLICATION right",
        "may not install pgwake",
        "may not act as \"web\"",
        "WARNING  max_slot_wal_keep_size",
        "WARNING  max_connections",
        "WARNING  the role's connection limit",
        "WARNING  the database's connection limit",
    ] {
        follow_advice(&db, &report, finding).await;
    }
    db.control("restart");
    wake.succeeds(&["init"]).await;
    let report = wake.succeeds(&doctor).await;
    assert!(!report.contains("WARNING"), "{report}");
    assert_eq!(db.value("select count(*) from pg_replication_slots").await, 0);

    db.run(&format!(
        "{NOTE}; select pgwake.enable('note'); alter publication pgwake owner to postgres"
    ))
    .await;
    let report = wake.fails(&doctor).await;
    follow_advice(&db, &report, "table note belongs to postgres").await;
    follow_advice(&db, &report, "the publication pgwake belongs to postgres").await;
    assert_mentions(&wake.fails(&doctor).await, "`pgwake init` takes the table up again");
    wake.succeeds(&["init"]).await;
    assert_mentions(&wake.succeeds(&doctor).await, "web  streamed: every row");

    db.run("drop publication pgwake").await;
    let report = wake.fails(&["doctor", "--role", "member"]).await;
    for finding in ["publication pgwake was dropped", "may not act as", "note\n"] {
        assert_mentions(&report, finding);
    }
    db.run("create role stranger login replication").await;
    let report = Sidecar::new(&db.url_for("stranger")).fails(&["doctor"]).await;
    follow_advice(&db, &report, "the schema pgwake belongs to app").await;
    assert!(!report.contains("cannot check"), "{report}");
}

#[tokio::test]
async fn it_follows_a_slot_from_healthy_to_lost() {
    let db = Postgres::start_with("max_wal_senders = 1").await;
    let mut wake = Sidecar::new(&db.url());
    wake.succeeds(&["init"]).await;
    wake.start().await;
    let report = wake.succeeds(&["doctor"]).await;
    assert_mentions(&report, "WARNING  max_slot_wal_keep_size is unlimited");
    assert_mentions(&report, "WARNING  no WAL sender is free");
    assert!(!report.contains("the slot"), "{report}");
    assert_mentions(&wake.fails(&["doctor", "--slot", "second"]).await, "PROBLEM  no WAL sender");

    wake.signal(Signal::SIGSTOP);
    fill_wal_segments(&db, 6).await;
    assert_mentions(&wake.succeeds(&["doctor"]).await, "MiB behind");
    wake.kill().await;
    db.until("not exists (select from pg_stat_replication)").await;
    assert_mentions(&wake.succeeds(&["doctor"]).await, "\"pgwake\" is not being read, and holds");

    db.run("alter system set max_slot_wal_keep_size = '16MB'").await;
    db.run("select pg_reload_conf()").await;
    db.until("select wal_status = 'unreserved' from pg_replication_slots").await;
    assert_mentions(&wake.fails(&["doctor"]).await, "will be lost at the next checkpoint");
    db.run("checkpoint").await;
    db.until("not exists (select from pg_stat_replication)").await;
    assert_mentions(&wake.fails(&["doctor"]).await, "PROBLEM  the slot \"pgwake\" is lost");
}

#[tokio::test]
async fn it_names_slots_that_are_not_pgwakes_and_settings_that_endanger_its_own() {
    let db = Postgres::start_with(LIMITED).await;
    let wake = Sidecar::new(&db.url());
    wake.succeeds(&["init"]).await;
    db.run("select pg_create_logical_replication_slot('pgwake', 'pgoutput')").await;
    db.run("select pg_create_physical_replication_slot('forgotten', true)").await;
    db.run("create database other").await;
    let elsewhere = Sidecar::new(&format!("{}?dbname=other", db.url()));
    assert_mentions(&elsewhere.fails(&["doctor"]).await, "\"postgres\"; choose another --slot");
    let report = wake.fails(&["doctor", "--slot", "forgotten"]).await;
    assert_mentions(&report, "physical replication; choose another --slot");
    follow_advice(&db, &report, "WARNING  another slot, \"pgwake\"").await;
    follow_advice(&db, &wake.succeeds(&["doctor"]).await, "another slot, \"forgotten\"").await;
    assert!(!wake.succeeds(&["doctor"]).await.contains("WARNING"));

    if db.is_at_least(18).await {
        db.run("alter system set idle_replication_slot_timeout = '1h'").await;
        db.control("restart");
        assert_mentions(&wake.succeeds(&["doctor"]).await, "idle_replication_slot_timeout is 1h");
    }
    db.run("alter system set synchronous_standby_names = '*'").await;
    db.control("restart");
    assert_mentions(&wake.fails(&["doctor"]).await, "PROBLEM  synchronous_standby_names");
}

#[tokio::test]
async fn with_a_standby_it_lists_what_a_failover_needs_until_nothing_is_left() {
    let db = Postgres::start_with(LIMITED).await;
    if !db.is_at_least(17).await {
        return;
    }
    db.run("create role app login replication; grant create on database postgres to app").await;
    let wake = Sidecar::new(&db.url_for("app"));
    wake.succeeds(&["init"]).await;
    db.run("select pg_create_logical_replication_slot('pgwake', 'pgoutput')").await;
    assert!(!wake.succeeds(&["doctor"]).await.contains("failover"));

    let standby = db.slotless_standby();
    db.until("exists (select from pg_stat_replication where application_name = 'walreceiver')")
        .await;
    let report = wake.succeeds(&["doctor"]).await;
    assert_mentions(&report, "a standby has no slot of its own");
    assert_mentions(&report, "is not copied to standbys");
    db.run("select pg_drop_replication_slot('pgwake')").await;
    db.run("select pg_create_logical_replication_slot('pgwake', 'pgoutput', failover => true)")
        .await;

    db.run("select pg_create_physical_replication_slot('spare')").await;
    standby.restart_with("primary_slot_name = spare");
    db.until("select active from pg_replication_slots where slot_name = 'spare'").await;
    let report = wake.succeeds(&["doctor"]).await;
    assert_mentions(&report, "hot_standby_feedback");
    follow_advice(&db, &report, "can get ahead of the standbys").await;
    db.run("select pg_reload_conf()").await;
    standby.restart_with("primary_slot_name = spare\nhot_standby_feedback = on");
    db.until(
        "select active and xmin is not null from pg_replication_slots where slot_name = 'spare'",
    )
    .await;
    let report = wake.succeeds(&["doctor"]).await;
    assert!(!report.contains("failover") && report.contains("sync_replication_slots"), "{report}");

    drop(standby);
    db.until("select not active from pg_replication_slots where slot_name = 'spare'").await;
    assert_mentions(&wake.fails(&["doctor"]).await, "synchronized_standby_slots names \"spare\"");
}

#[tokio::test]
async fn a_policy_that_reads_a_header_is_a_problem_only_where_it_decides() {
    let (db, wake) = owned_by_app(&format!(
        "{NOTE}; grant select on note to web; alter table note enable row level security"
    ))
    .await;
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "note"]).await;
    let header = "body = current_setting('request.headers', true)::json ->> 'x-team'";
    for (one, other, is_fine) in [
        (format!("using ({header})"), "using (true)", true),
        (format!("using ({header})"), "using (1 = 1)", true),
        (format!("using ({header})"), "using (current_user = 'web')", true),
        (format!("using (true or {header})"), "as restrictive using (id > 0)", true),
        (format!("using ({header})"), "using (false)", false),
        (format!("using ({header})"), "to member using (true)", false),
        (format!("using ({header})"), "as restrictive using (true)", false),
        (format!("as restrictive using ({header})"), "using (true)", false),
    ] {
        db.run(&format!(
            "drop policy if exists one on note; drop policy if exists other on note;
             create policy one on note {one}; create policy other on note {other}"
        ))
        .await;
        let (passed, report) = outcome(&mut wake.command(&["doctor", "--anon-role", "web"])).await;
        assert_eq!(
            (passed, report.contains("has no value")),
            (is_fine, !is_fine),
            "{one}, {other}: {report}"
        );
    }
}

#[tokio::test]
async fn a_writable_table_without_its_stamp_is_a_problem_until_it_is_enabled_again() {
    let (db, wake) = owned_by_app(NOTE).await;
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "note", "--writable"]).await;
    for (migration, cause) in [
        ("disable trigger user", "PROBLEM  the trigger zz_pgwake_stamp on \"note\" is off"),
        ("drop \"curTxnId\" cascade", "PROBLEM  table \"note\" lacks its version columns"),
    ] {
        db.run(&format!("alter table note {migration}")).await;
        let report = wake.fails(&["doctor"]).await;
        assert_mentions(&report, cause);
        assert_mentions(&report, "run `pgwake enable note --writable`");
        wake.succeeds(&["enable", "note", "--writable"]).await;
        wake.succeeds(&["doctor"]).await;
    }
    // A read-only table needs no stamp.
    wake.succeeds(&["enable", "note"]).await;
    db.run("alter table note disable trigger user").await;
    wake.succeeds(&["doctor"]).await;
}

#[tokio::test]
async fn it_says_how_to_get_updates_back_while_a_virtual_column_makes_them_fail() {
    let (db, wake) = owned_by_app(NOTE).await;
    if !db.is_at_least(18).await {
        return;
    }
    wake.succeeds(&["init"]).await;
    wake.succeeds(&["enable", "note"]).await;
    db.run("alter table note add next int generated always as (id + 1) virtual").await;
    assert_mentions(&wake.fails(&["doctor"]).await, "`pgwake disable note`, so that your updates");
    wake.succeeds(&["disable", "note"]).await;
    db.run("update note set body = 'works'").await;
}
