//! Coming back after either side was away.

use crate::support::*;

async fn insert_notes(db: &Postgres, ids: std::ops::Range<i32>) {
    let session = db.session().await;
    for id in ids {
        session.run(&format!("insert into note values ({id}, 'x')")).await.unwrap();
    }
}

#[tokio::test]
async fn nothing_is_lost_or_repeated_whichever_side_stops() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    for (round, fault) in
        (0..).zip(["none", "kill", "terminate", "stop -m fast", "stop -m immediate"])
    {
        insert_notes(&db, round * 10..round * 10 + 5).await;
        client.until("TXN").await;
        match fault {
            "none" => {}
            "kill" => wake.kill().await,
            "terminate" => wake.stop().await,
            stop => {
                db.control(stop);
                wake.until_ready(false).await;
                db.control("start");
            }
        }
        insert_notes(&db, round * 10 + 5..round * 10 + 10).await;
        if wake.process.is_none() {
            wake.spawn();
        }
        wake.until_ready(true).await;
        client.resume().await;
    }
    let ids: Vec<Value> =
        client.all("TXN").iter().map(|txn| txn["changes"][0]["post"]["id"].clone()).collect();
    assert_eq!(ids, (0..50).collect::<Vec<_>>());
    assert_eq!(client.resets(), ["new"]);
}

#[tokio::test]
async fn clients_are_told_when_postgres_stays_away() {
    let (db, wake) = writable(NOTE).await;
    let (mut reader, mut writer) = (wake.subscriber().await, wake.visitor().await);
    db.control("stop -m fast");
    writer
        .send("TXN", json!({"id": new_id(), "changes": [insert("note", json!({"id": 1}))]}))
        .await;
    for client in [&mut writer, &mut reader] {
        let error = client.until("ERROR TXN_REJECTED").await;
        assert!(error["code"] == "unavailable" && error["retryAfter"].is_u64(), "{error}");
    }
    assert_eq!(http_status(wake.port, "/healthz", "").await, Some(200));
}

#[tokio::test]
async fn a_bare_lsn_replays_for_a_replay_role_only() {
    let (db, wake) = read_only(NOTE).await;
    let mut witness = wake.subscriber().await;
    insert_notes(&db, 0..3).await;
    witness.converge(&db, "note").await;
    let txns = witness.all("TXN");
    let mut replay =
        wake.member("ann").await.subscribed(json!({"from": {"lsn": txns[0]["lsn"]}})).await;
    assert_eq!([replay.until("TXN SNAPSHOT").await, replay.until("TXN").await], txns[1..]);

    for (from, code) in [
        (json!({"lsn": txns[0]["lsn"]}), "forbidden"),
        (json!({"lsn": 1}), "lsn_unavailable"),
        (json!({"lsn": 1_u64 << 52}), "lsn_unavailable"),
        (json!({"lsn": txns[0]["lsn"], "history": new_id()}), "lsn_unavailable"),
    ] {
        let mut client =
            if code == "forbidden" { wake.visitor().await } else { wake.member("ann").await };
        client.send("SUBSCRIBE", json!({"from": from})).await;
        assert_eq!(client.until("ERROR READY").await["code"], code, "{from}");
    }
}

#[tokio::test]
async fn a_handle_holds_only_unaltered_for_its_subset_and_from_its_load() {
    let (db, wake) =
        read_only(&format!("{NOTE}; create table other (like note including all)")).await;
    let before = wake.subscriber().await.lsn;
    db.run("insert into note values (1, 's3cret')").await;
    db.run("delete from note").await;
    let loaded = wake.subscriber().await;
    let handle = loaded.handles["note"].as_str().unwrap();
    let altered = format!(
        "{}{}{}",
        &handle[..28],
        if &handle[28..29] == "A" { "B" } else { "A" },
        &handle[29..]
    );
    for (lsn, handle) in [
        (before, json!(handle)),
        (loaded.lsn, json!(altered)),
        (loaded.lsn, json!("?")),
        (loaded.lsn, loaded.handles["other"].clone()),
    ] {
        let request = json!({"subsets": [{"table": "note"}], "from": {"lsn": lsn, "handles": {"note": handle}}});
        let client = wake.visitor().await.subscribed(request).await;
        assert_eq!(client.resets(), ["new"]);
        assert!(!client.heard("s3cret"));
    }
}

#[tokio::test]
async fn a_lost_or_damaged_log_or_a_lost_slot_costs_a_reload_and_is_an_error_for_changes_only() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut replica = wake.subscriber().await;
    for (id, loss) in (0..).zip(["log", "bytes", "slot"]) {
        let mut changes = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
        insert_notes(&db, id..id + 1).await;
        db.until_durable().await;
        wake.stop().await;
        db.until("select not active from pg_replication_slots").await;
        match loss {
            "log" => wake.lose_log().await,
            "slot" => db.run("select pg_drop_replication_slot('pgwake')").await,
            _ => wake.damage_log(b"\"id\":1,").await,
        }
        insert_notes(&db, id + 10..id + 11).await;
        wake.start().await;
        replica.recover().await;
        assert_eq!(replica.rows("note"), db.rows("note").await, "{loss}");
        changes.resume().await;
        assert_eq!(changes.errors(), json!({"note": "lsn_unavailable"}), "{loss}");
    }
    assert_eq!(replica.resets(), ["new", "expired", "expired", "expired"]);
}

#[tokio::test]
async fn positions_expire_by_size_and_by_age() {
    let (db, mut wake) = read_only(NOTE).await;
    for (limit, transactions) in [(["--retain-bytes", "1MB"], 30), (["--retain", "5s"], 1)] {
        wake.stop().await;
        wake.flags.extend(limit);
        wake.start().await;
        let mut away = wake.subscriber().await;
        let lsn = away.lsn;
        for _ in 0..transactions {
            db.run(
                "insert into note select coalesce(max(id), 0) + 1, repeat('x', 100000) from note",
            )
            .await;
        }
        eventually("the position to expire", async || {
            let mut probe = wake.member("ann").await;
            probe.send("SUBSCRIBE", json!({"from": {"lsn": lsn}})).await;
            probe.until("ERROR READY").await["code"] == "lsn_unavailable"
        })
        .await;
        // A load that the stream overtakes by the whole log is cut off.
        db.until_durable().await;
        away.resume().await;
        assert_eq!(away.rows("note"), db.rows("note").await);
        assert_eq!(away.resets(), ["new", "expired"]);
    }
}

#[tokio::test]
async fn a_restore_starts_a_new_history() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    db.control("stop -m fast");
    db.tool("cp", "-a data backup");
    db.control("start");
    insert_notes(&db, 0..3).await;
    client.resume().await;
    db.until_durable().await;
    wake.stop().await;
    db.control("stop -m fast");
    db.tool("rm", "-r data");
    db.tool("mv", "backup data");
    db.control("start");
    // Past the old position, so that no comparison of LSNs reveals the restore.
    db.run("insert into note values (10); create table noise as select generate_series(1, 50000)")
        .await;
    wake.start().await;
    client.resume().await;
    assert_eq!(client.rows("note"), db.rows("note").await);
    assert_eq!(client.resets(), ["new", "history"]);
}

#[tokio::test]
async fn a_last_transaction_that_the_log_lacks_resets_the_client() {
    let (db, wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    insert_notes(&db, 0..1).await;
    let txn = client.until("TXN").await;
    client.resume_with(json!({"last": {"lsn": txn["lsn"], "time": txn["time"]}})).await;
    assert_eq!(client.resets(), ["new"]);
    client
        .resume_with(json!({"last": {"lsn": txn["lsn"], "time": "2020-01-01T00:00:00+00:00"}}))
        .await;
    assert_eq!(client.resets(), ["new", "history"]);
}

#[tokio::test]
async fn a_second_process_waits_for_the_slot_and_takes_over() {
    let (db, mut first) = read_only(NOTE).await;
    let mut second = Sidecar::new(&db.url());
    second.spawn();
    eventually("a word about the slot", async || {
        second.printed().contains("another process is reading")
    })
    .await;
    first.stop().await;
    second.until_ready(true).await;
    let mut client = second.subscriber().await;
    insert_notes(&db, 0..1).await;
    client.converge(&db, "note").await;
}

#[tokio::test]
async fn a_new_log_waits_for_a_commit_that_its_slot_has_passed_and_queries_do_not_see() {
    let (db, mut wake) = read_only(NOTE).await;
    db.run("alter system set synchronous_standby_names = 'absent'").await;
    db.control("restart");
    wake.until_ready(true).await;
    db.run("set synchronous_commit = local; insert into note values (1)").await;
    wake.stop().await;
    let lose_the_log = async {
        db.until("exists (select from pg_stat_activity where wait_event = 'SyncRep')").await;
        db.until("not (select active from pg_replication_slots)").await;
        db.run("select pg_replication_slot_advance('pgwake', pg_current_wal_flush_lsn())").await;
        wake.spawn();
        eventually("a word about waiting", async || {
            wake.printed().contains("waiting for open transactions")
        })
        .await;
        db.run("select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'")
            .await;
    };
    tokio::join!(db.run("insert into note values (2)"), lose_the_log);
    wake.until_ready(true).await;
    assert_eq!(wake.subscriber().await.rows("note").len(), 2);
}

#[tokio::test]
async fn clients_are_told_when_the_catalog_cannot_be_watched() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut client = wake.subscriber().await;
    db.run("alter table pgwake.enabled rename relation to hidden").await;
    assert_eq!(client.until("ERROR").await["code"], "unavailable");
    wake.until_ready(false).await;
    db.run("alter table pgwake.enabled rename hidden to relation").await;
    wake.until_ready(true).await;
}

#[tokio::test]
async fn filtered_clients_that_pass_over_most_of_a_backlog_miss_none_of_their_own() {
    let (db, mut wake) = read_only(
        "create table item (id int primary key, owner int, tags int[]); create table seat (owner int primary key);
         insert into seat values (5)",
    )
    .await;
    let many = Vec::from_iter((0..2_000).map(|n| (n * 7).to_string())).join(", ");
    let conditions = [
        "owner = 3".to_owned(),
        "owner = 1 or 4 = any (tags)".into(),
        format!("owner in ({many})"),
        "owner in (select owner from seat)".into(),
        "owner > 17".into(),
    ];
    let mut clients = Vec::new();
    for condition in &conditions {
        let request = json!({"subsets": [{"table": "item", "where": condition}]});
        clients.push(wake.visitor().await.subscribed(request).await);
    }
    for (round, extra) in
        ["null", "delete from item where id = n - 20 and n % 3 = 0"].iter().enumerate()
    {
        wake.stop().await;
        db.run(&format!(
            "do $$ begin for n in {round}000..{round}300 loop
                 insert into item values (n, n % 20, array[n % 9, n % 11]); commit;
                 update item set owner = (owner + n) % 20, tags = null where id = n - 7; commit;
                 {extra}; commit;
             end loop; end $$"
        ))
        .await;
        wake.start().await;
        db.until_durable().await;
        for (client, condition) in clients.iter_mut().zip(&conditions) {
            client.resume().await;
            let expected = db.rows(&format!("(select * from item where {condition})")).await;
            assert!(!expected.is_empty());
            assert_eq!(
                (client.rows("item"), client.resets().len()),
                (expected, 1),
                "{condition:.40}"
            );
        }
    }
}

#[tokio::test]
async fn a_replay_role_gets_numbered_changes_from_as_far_back_as_each_table_reaches() {
    let (db, wake) = read_only(NOTE).await;
    db.run("insert into note values (0); create table late (id int primary key); insert into late values (0)").await;
    db.run("select pgwake.enable('late')").await;
    // In several parts.
    db.run("insert into note select g, repeat('x', 1000) from generate_series(1, 2000) g; insert into late values (1); delete from note where id = 1").await;
    for (table, expected) in
        [("late", vec![2001]), ("note", [1].into_iter().chain(1..=2000).chain([2002]).collect())]
    {
        let request = json!({"subsets": [{"table": table}], "numbered": true, "from": {"lsn": 0, "orLater": true}});
        let mut replay = wake.member("ann").await.subscribed(request).await;
        replay.until_heard(&format!("\"number\":{}", expected.last().unwrap())).await;
        let changes = replay
            .all("TXN")
            .into_iter()
            .flat_map(|txn| txn["changes"].as_array().unwrap().clone());
        assert_eq!(Value::from_iter(changes.map(|it| it["number"].clone())), json!(expected));
        let time = replay.all("READY")[0]["time"].clone();
        assert_eq!(db.value(&format!("now() - '{time}' between '0s' and '1h'")).await, true);
    }
    let mut visitor = wake.visitor().await;
    visitor.send("SUBSCRIBE", json!({"numbered": true})).await;
    assert_eq!(visitor.farewell().await["code"], "forbidden");
}
