//! DDL on enabled tables.

use crate::support::*;

#[tokio::test]
async fn only_the_table_concerned_reloads_for_live_and_absent_clients() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; create type mood as enum ('ok'); create table item (id int primary key, n int, m mood, body text);
         insert into item values (1, 5, 'ok', 'a')"
    ))
    .await;
    let (mut live, mut away) = (wake.subscriber().await, wake.subscriber().await);
    for migration in [
        "alter table item add c int default 7",
        "alter table item alter n type int using n * 100; update item set c = 8",
        "alter type mood rename value 'ok' to 'fine'",
        "alter type mood rename value 'fine' to 'odd'; insert into item values (9, 0, 'odd'); alter type mood rename value 'odd' to 'fine'",
        "alter table item drop body; alter table item add body text",
        "insert into item values (2); alter table item rename n to k; insert into item values (3)",
    ] {
        db.run(migration).await;
        live.converge(&db, "item").await;
        away.resume().await;
        assert_eq!(away.rows("item"), db.rows("item").await, "{migration}");
    }
    assert!(
        live.all("RESET")[2..]
            .iter()
            .all(|reset| reset["subset"] == "item" && reset["reason"] == "schema")
    );

    let resets = live.resets();
    for harmless in [
        "vacuum full note",
        "analyze",
        "create index on note (body)",
        "insert into note values (1)",
    ] {
        db.run(harmless).await;
    }
    live.converge(&db, "note").await;
    assert_eq!(live.resets(), resets);
}

#[tokio::test]
async fn a_table_that_is_gone_ends_its_subset_and_one_without_its_key_is_queried() {
    let tables = ["dropped", "renamed", "keyless", "kept"];
    let (db, wake) = read_only(
        &tables.map(|name| format!("create table {name} (id int primary key)")).join(";"),
    )
    .await;
    let mut client = wake.subscriber().await;
    db.run(
        "drop table dropped; create table dropped (id int primary key); alter table renamed rename to other;
         alter table keyless drop constraint keyless_pkey",
    )
    .await;
    while client.errors().as_object().unwrap().len() < 2 {
        client.until("ERROR").await;
    }
    let expected = json!({"dropped": "forbidden", "renamed": "forbidden"});
    assert_eq!(client.errors(), expected);
    db.run("insert into kept values (1); insert into keyless values (1)").await;
    client.converge(&db, "kept").await;
    client.converge(&db, "keyless").await;
}

#[tokio::test]
async fn for_changes_only_a_migration_is_no_gap_even_while_the_server_was_down() {
    let (db, mut wake) = read_only(NOTE).await;
    let mut resumed = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
    let start = resumed.lsn;
    wake.stop().await;
    for step in [
        "insert into note values (1, 'a')",
        "alter table note alter body type bigint using 5; insert into note values (2, 6)",
        "alter table note rename body to n; alter table note alter n type int; insert into note values (3, 7)",
    ] {
        db.run(step).await;
    }
    wake.start().await;
    resumed.resume().await;
    let mut replayed = wake.member("ann").await.subscribed(json!({"from": {"lsn": start}})).await;
    while replayed.all("TXN").len() < 3 {
        replayed.until("TXN").await;
    }
    for client in [resumed, replayed] {
        let (mut column, mut seen) = (Value::Null, Vec::new());
        for message in &client.messages {
            match message["type"].as_str().unwrap() {
                "RESET" => column = message["columns"][1]["type"].clone(),
                "TXN" => seen.push(json!([column, message["changes"][0]["post"]])),
                _ => {}
            }
        }
        let expected = json!([["text", {"id": 1, "body": "a"}], ["bigint", {"id": 2, "body": "6"}], ["integer", {"id": 3, "n": 7}]]);
        assert_eq!(json!(seen), expected);
    }
}

#[tokio::test]
async fn changes_that_the_stream_lacks_are_never_skipped_in_silence() {
    let (db, mut wake) = read_only(&format!("{NOTE}; insert into note values (1, 'a')")).await;
    for (off, on) in [
        ("select pgwake.disable('note')", "select pgwake.enable('note')"),
        ("alter table note replica identity default", "alter table note replica identity full"),
    ] {
        let mut replica = wake.subscriber().await;
        let mut changes = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
        wake.stop().await;
        for step in [off, "update note set body = body || 'x'", on] {
            db.run(step).await;
        }
        wake.start().await;
        replica.resume().await;
        assert_eq!(replica.rows("note"), db.rows("note").await);
        changes.resume().await;
        assert_eq!(changes.errors(), json!({"note": "lsn_unavailable"}));
    }
}

#[tokio::test]
async fn generated_columns_break_neither_the_application_nor_writing_a_row_back() {
    let (db, wake) = writable("create table item (id int primary key, n int, twice int generated always as (n * 2) stored)").await;
    let mut client = wake.subscriber().await;
    db.run("insert into item values (1, 1); update item set n = 2").await;
    client.converge(&db, "item").await;
    let row = client.rows("item").remove(0);
    let follow = if db.is_at_least(18).await { "streamed" } else { "queried" };
    assert_eq!((&row["twice"], &client.all("RESET")[0]["follow"]), (&json!(4), &json!(follow)));
    client
        .accepted(&[
            insert("item", merged(&row, json!({"id": 2}))),
            update("item", &row, json!({"n": 3})),
        ])
        .await;
    client.converge(&db, "item").await;
    let narrow = json!({"subsets": [{"table": "item", "columns": ["n"]}]});
    assert_eq!(wake.visitor().await.subscribed(narrow).await.all("RESET")[0]["follow"], "streamed");
}

#[tokio::test]
async fn a_locked_table_holds_up_only_its_own_subset() {
    let (db, wake) = read_only(&format!("{NOTE}; create table busy (id int primary key)")).await;
    let mut client = wake.visitor().await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    let migration = db.session().await;
    migration.run("begin; lock table busy; insert into busy values (1)").await.unwrap();
    client.send("SUBSCRIBE", json!({"ref": "both"})).await;
    client.until("RESET").await;
    db.run("insert into note values (1)").await;
    assert_eq!(client.until("TXN READY").await["type"], "TXN");
    assert_eq!(client.write(&[]).await["type"], "TXN_ACCEPTED");
    for reference in 0..6 {
        client.send("SUBSCRIBE", json!({"ref": reference})).await;
    }
    migration.run("commit").await.unwrap();
    assert_eq!(client.until("READY").await["ref"], "both");
    for reference in 0..6 {
        assert_eq!(client.until("READY").await["ref"], reference);
    }
    assert_eq!(client.rows("busy"), [json!({"id": 1})]);
}

#[tokio::test]
async fn a_subset_reloads_only_for_columns_that_it_shows_or_tests() {
    let schema = "create table item (id int primary key, a int, b int, c int); insert into item values (1, 1, 1, 1)";
    let (db, wake) = unprivileged(schema, &[]).await;
    let request = json!({"subsets": [
        {"id": "all", "table": "item"},
        {"id": "b", "table": "item", "columns": ["b"]},
        {"id": "b by c", "table": "item", "columns": ["b"], "where": "c < 100"},
    ]});
    let mut live = wake.visitor().await.subscribed(request.clone()).await;
    let mut away = wake.visitor().await.subscribed(request.clone()).await;
    for (migration, reloaded) in [
        ("add d serial", vec!["all"]),
        ("drop a", vec!["all"]),
        ("alter c type int using c * 1000", vec!["all", "b by c"]),
        ("alter c type int using 5", vec!["all", "b by c"]),
        ("alter b type int using -b", vec!["all", "b", "b by c"]),
    ] {
        let before = live.resets().len();
        db.migrate(&format!("alter table item {migration}; update item set b = b + 1")).await;
        live.subscribe(request.clone()).await;
        away.resume().await;
        let fresh = wake.visitor().await.subscribed(request.clone()).await;
        for client in [&live, &away] {
            let subsets =
                client.all("RESET").split_off(before).into_iter().map(|it| it["subset"].clone());
            assert_eq!(
                json!(in_order(subsets)),
                json!(in_order(reloaded.iter().map(|id| json!(id)))),
                "{migration}"
            );
            assert_eq!(client.live, fresh.live, "{migration}");
        }
    }
}

#[tokio::test]
async fn a_lowered_identity_or_an_edited_publication_is_mended_and_reloads_its_subsets() {
    let schema = format!(
        "{NOTE}; create table item (id int primary key, n int); insert into note values (1); insert into item values (1, 0)"
    );
    let (db, mut wake) = unprivileged(&schema, &[]).await;
    let request = json!({"subsets": [{"table": "note"}, {"table": "item", "where": "n >= 0"}]});
    let mut client = wake.visitor().await.subscribed(request).await;
    let bump = "update item set n = n + 1";
    let add = "insert into item select max(id) + 1, 0 from item";
    for is_down in [false, true] {
        for (damage, spares_others) in [
            (format!("alter table item replica identity default; {bump}"), true),
            (format!("alter publication pgwake drop table item; {bump}"), true),
            (
                format!(
                    "alter publication pgwake drop table item; alter publication pgwake add table item (id); {add}"
                ),
                true,
            ),
            (
                format!(
                    "alter publication pgwake drop table item; alter publication pgwake add table item where (n < 0); {add}"
                ),
                true,
            ),
            (format!("alter publication pgwake set table note; {bump}"), false),
            (format!("alter publication pgwake set (publish = 'insert'); {bump}"), false),
            (format!("drop publication pgwake; {bump}"), false),
            (
                format!(
                    "drop publication pgwake; {bump}; create publication pgwake for table item"
                ),
                false,
            ),
        ] {
            let before = client.resets().len();
            if is_down {
                wake.kill().await;
            }
            db.migrate(&damage).await;
            if is_down {
                wake.start().await;
            }
            client.recover().await;
            assert_eq!(client.rows("item"), db.rows("item").await, "{damage}");
            db.migrate(&format!("{bump}; update note set body = 'x'")).await;
            client.recover().await;
            for table in ["item", "note"] {
                assert_eq!(client.rows(table), db.rows(table).await, "{damage}");
            }
            let resets = client.all("RESET").split_off(before);
            assert!(
                !spares_others || resets.iter().all(|reset| reset["subset"] == "item"),
                "{damage}"
            );
            client.accepted(&[]).await;
        }
    }
    assert_mentions(&wake.printed(), "table item had lost REPLICA IDENTITY FULL");
}

#[tokio::test]
async fn damage_that_pgwake_may_not_mend_ends_the_subset() {
    let (db, wake) = unprivileged(NOTE, &[]).await;
    let mut client = wake.subscriber().await;
    db.run(
        "alter table note owner to postgres, replica identity default; grant select on note to app",
    )
    .await;
    let error = client.until("ERROR").await;
    assert_eq!(error["code"], "unsupported");
    assert_mentions(&error.to_string(), "REPLICA IDENTITY FULL");
    wake.until_printed("must be owner of table note").await;
}

#[tokio::test]
async fn a_table_that_is_swapped_or_recreated_and_enabled_again_reloads() {
    let (db, mut wake) = unprivileged(&format!("{NOTE}; insert into note values (0)"), &[]).await;
    let mut client = wake.visitor().await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    for (id, (removal, is_down)) in (1..).zip([
        ("drop table note", false),
        ("alter table note rename to old1", false),
        ("drop table note", true),
        ("alter table note rename to old2", true),
    ]) {
        if is_down {
            wake.kill().await;
        }
        db.migrate(&format!(
            "{removal}; {NOTE}; insert into note values ({id}); select pgwake.enable('note')"
        ))
        .await;
        db.migrate(&format!("insert into note values (-{id})")).await;
        if is_down {
            wake.start().await;
            client.recover().await;
        }
        client.converge(&db, "note").await;
    }
    assert_eq!(client.errors(), json!({}));
}

#[tokio::test]
async fn upkeep_while_the_server_is_down_reloads_nothing() {
    let (db, mut wake) = unprivileged(NOTE, &[]).await;
    let mut client = wake.subscriber().await;
    for (id, upkeep) in (0..).zip([
        "vacuum (freeze) note",
        "analyze note",
        "create index on note (body)",
        "create unique index concurrently on note (body, id)",
        "reindex table note",
    ]) {
        wake.kill().await;
        db.migrate(&format!("insert into note values ({id})")).await;
        db.migrate(upkeep).await;
        db.migrate("update note set body = 'x'").await;
        wake.start().await;
        client.recover().await;
        assert_eq!(client.rows("note"), db.rows("note").await);
        assert_eq!(client.resets(), ["new"], "{upkeep}");
    }
}

#[tokio::test]
async fn a_migration_is_marked_in_its_place_for_live_changes_and_in_a_later_replay() {
    let (db, wake) = unprivileged(NOTE, &[]).await;
    let mut live = wake.visitor().await.subscribed(json!({"snapshot": false})).await;
    let start = live.lsn;
    for step in [
        "insert into note values (1, 'a')",
        "alter table note drop body, add n int default 7; insert into note values (2)",
        "alter table note rename n to k; update note set k = 8 where id = 1",
    ] {
        db.migrate(step).await;
        live.until("TXN").await;
    }
    let mut replayed = wake.member("ann").await.subscribed(json!({"from": {"lsn": start}})).await;
    while replayed.all("TXN").len() < 3 {
        replayed.until("TXN").await;
    }
    for client in [live, replayed] {
        let kinds = Vec::from_iter(client.messages.iter().map(|it| it["type"].as_str().unwrap()));
        let kinds = Vec::from_iter(
            kinds.into_iter().filter(|kind| *kind != "PROGRESS" && *kind != "AUTH_OK"),
        );
        assert_eq!(kinds, ["RESET", "READY", "TXN"].repeat(3));
        assert_eq!(client.resets(), ["new", "schema", "schema"]);
        for (reset, txn) in client.all("RESET").iter().zip(client.all("TXN")) {
            let described =
                reset["columns"].as_array().unwrap().iter().map(|it| it["name"].clone());
            let sent =
                txn["changes"][0]["post"].as_object().unwrap().keys().map(|name| json!(name));
            assert_eq!(in_order(described), in_order(sent));
        }
    }
}

#[tokio::test]
async fn a_writer_that_spans_an_edit_of_the_publication_is_not_missed() {
    let (db, wake) = unprivileged(&format!("{NOTE}; insert into note values (1)"), &[]).await;
    let (admin, writer) = (db.session().await, db.session().await);
    for (round, (edit, undo)) in [
        ("set (publish = 'insert')", "set (publish = 'insert, update, delete, truncate')"),
        ("drop table note", "add table note"),
    ]
    .into_iter()
    .enumerate()
    {
        let mut client = wake.subscriber().await;
        wake.signal(nix::sys::signal::Signal::SIGSTOP);
        admin.run(&format!("alter publication pgwake {edit}")).await.unwrap();
        writer.run(&format!("begin; update note set body = '{round}'")).await.unwrap();
        admin.run(&format!("alter publication pgwake {undo}")).await.unwrap();
        wake.signal(nix::sys::signal::Signal::SIGCONT);
        assert_mentions(client.until("ERROR").await["message"].as_str().unwrap(), "a writer");
        writer.run("commit").await.unwrap();
        db.until("pgwake.has_joined('note'::regclass)").await;
        assert_eq!(wake.subscriber().await.rows("note"), db.rows("note").await);
    }
}

#[tokio::test]
async fn an_identity_that_another_publication_rules_out_is_not_put_back() {
    let (db, wake) = unprivileged(&format!("{NOTE}; insert into note values (1)"), &[]).await;
    let mut client = wake.subscriber().await;
    db.run(
        "alter table note replica identity default; create publication narrow for table note (id)",
    )
    .await;
    db.run("update note set body = 'x'").await;
    client.until_heard("queried").await;
    client.until_heard("\"x\"").await;
    assert_mentions(&wake.fails(&["doctor"]).await, "publication narrow");
}

#[tokio::test]
async fn a_new_column_that_a_role_may_not_read_reloads_nothing_for_it() {
    let schema =
        format!("{NOTE}; revoke select on note from web; grant select (id) on note to web");
    let (db, wake) = unprivileged(&schema, &[]).await;
    let mut client = wake.subscriber().await;
    db.migrate("alter table note add secret text default 'hidden'; insert into note values (1)")
        .await;
    client.subscribe(json!({})).await;
    assert_eq!((client.rows("note").len(), client.resets().len()), (1, 1));
    assert!(!client.heard("secret"));
}
