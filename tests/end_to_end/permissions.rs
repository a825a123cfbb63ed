//! Row security: the documented example, refusals, changes of rules, and writes.

use crate::support::*;

pub const ME: &str = "(current_setting('request.jwt.claims', true)::jsonb ->> 'sub')";

fn own_tasks() -> String {
    format!(
        "create table task (id int primary key, owner text, body text); {NOTE};
         create function me() returns text language sql as $$ select {ME} $$;
         alter table task enable row level security; create policy own on task using (owner = me());
         insert into task values (1, 'ann'), (2, 'bob')"
    )
}

#[tokio::test]
async fn the_documented_example_does_what_it_says() {
    let page = include_str!("../../docs/permissions.md");
    let block = |language| {
        page.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap()
    };
    let db = Postgres::start_with("max_slot_wal_keep_size = 1GB").await;
    db.run(
        "create role app login replication; grant web, member to app;
         grant create on database postgres to app; grant create on schema public to app",
    )
    .await;
    let mut wake = Sidecar::new(&db.url_for("app"));
    wake.succeeds(&["init"]).await;
    db.run(&format!("set role app; {}", block("sql"))).await;
    assert_eq!(wake.succeeds(&["doctor", "--role", "member"]).await, block("text"));

    wake.start().await;
    let token = wake.succeeds(&["token", "--sub", "ann", "--jwt-secret", SECRET]).await;
    let request = json!({"subsets": [{"table": "task"}]});
    let mut ann = Replica::connect(wake.url(), Some(token)).await.subscribed(request.clone()).await;
    let titles = |ann: &Replica| in_order(ann.rows("task").iter().map(|row| row["title"].clone()));
    assert_eq!(titles(&ann), ["Ship it"]);
    let steps = page.split("| in Postgres |").nth(1).unwrap().split("\n\n").next().unwrap();
    let statements =
        Vec::from_iter(steps.lines().skip(2).map(|line| line.split('`').nth(1).unwrap()));
    let outcomes: [(&[&str], &[&str]); 4] = [
        (&["SNAPSHOT"], &["Hire", "Ship it"]),
        (&["TXN"], &["Ship it"]),
        (&["SNAPSHOT"], &[]),
        (&[], &[]),
    ];
    assert_eq!(statements.len(), outcomes.len());
    for (statement, (kinds, held)) in statements.into_iter().zip(outcomes) {
        ann.messages.clear();
        db.run(statement).await;
        ann.subscribe(request.clone()).await;
        ann.messages.retain(|message| message["type"] != "READY" && message["type"] != "PROGRESS");
        assert_eq!(
            Vec::from_iter(ann.messages.iter().map(|it| it["type"].as_str().unwrap())),
            kinds
        );
        assert!(
            ann.messages.iter().all(|it| it["rows"].as_array().is_none_or(|rows| rows.len() <= 1))
        );
        assert_eq!(titles(&ann), held, "{statement}");
    }
    assert!(!ann.heard("Resign") && !ann.heard("today"));

    let mut bob = wake.member("bob").await;
    bob.accepted(&[insert("task", json!({"org_id": 2, "title": "Rest"}))]).await;
    assert_eq!(
        bob.write(&[insert("task", json!({"org_id": 1, "title": "Spy"}))]).await["code"],
        "forbidden"
    );
}

#[tokio::test]
async fn doctor_names_what_keeps_a_policy_from_being_streamed() {
    let refused = [
        ("at > now()", "reads the clock"),
        ("is_recent(at)", "function public.is_recent(): current_date reads the clock"),
        ("id in (select id from unlisted)", "pgwake enable --hidden unlisted"),
        ("id in (select id from shadowed())", "not an enabled table"),
        ("id in (select id from parent)", "INHERITS children"),
        ("id in (select id from closed)", "GRANT SELECT"),
        ("id = in_steps()", "`loop"),
        ("id = private()", "EXECUTE"),
        ("id = current_setting('app.configured', true)::int", "app.configured"),
        ("(select count(distinct r) from unnest(array[1, 1]) r) > id", "DISTINCT"),
        ("id in (select id from starred())", "in place of *"),
        ("id::text::level::text = 'a'", "your own cast"),
        ("(select is_few(count(*)) from note)", "aggregate"),
        ("random() < 0.5", "random()"),
        ("id % 2 = 0", "operator %"),
        ("id = current_setting('app.tenant')::int", "app.tenant"),
        ("id = (select id from note order by body limit 1)", "ORDER BY"),
        (&format!("{ME} = 'x' and (select count(*) from note) > 2"), "count()"),
    ];
    let tables = (0..).zip(&refused).map(|(n, (condition, _))| {
        format!(
            "create table t{n} (id int primary key, at timestamptz); alter table t{n} enable row level security;
             create policy rule_{n} on t{n} to member using ({condition});"
        )
    });
    let (db, mut wake) = read_only(&format!(
        "{NOTE}; create view unlisted as select 1 as id; create table closed (id int primary key); revoke all on closed from member;
         create table parent (id int primary key); create table child () inherits (parent);
         create schema other; grant usage on schema other to member; create view other.note as select 1 as id;
         create function shadowed() returns table (id int) language sql set search_path = other, public as 'select id from note';
         create function is_recent(t timestamptz) returns bool language sql immutable as 'select t > current_date';
         create function in_steps() returns int language plpgsql as 'begin loop return 1; end loop; end';
         create function starred() returns table (id int, body text) language sql as 'select * from note';
         alter database postgres set app.configured = 1; create type level as enum ('1');
         create function spelled(level) returns text language sql return 'a'; create cast (level as text) with function spelled;
         create function is_few(bigint) returns bool language sql return $1 < 3;
         create function private() returns int language sql as 'select 1'; revoke all on function private from public;
         {}",
        tables.collect::<String>()
    ))
    .await;
    let report = wake.fails(&["doctor"]).await;
    let changes = wake.member("x").await.subscribed(json!({"snapshot": false})).await;
    let rows = wake.member("x").await.subscribed(json!({})).await;
    for (n, (_, advice)) in refused.iter().enumerate() {
        let table = format!("t{n}");
        let (error, policy) = (changes.error(&table), format!("policy \"rule_{n}\""));
        let message = error["message"].as_str().unwrap();
        assert_mentions(message, &format!("{policy} on table \"{table}\""));
        assert_mentions(message, advice);
        // Postgres would refuse the first kind too.
        if error["code"] == "forbidden" {
            assert_mentions(&report, &format!("member  PROBLEM  {message}"));
        } else if *advice == "app.tenant" {
            assert_mentions(&report, "--claim-setting app.tenant=CLAIM");
        } else {
            assert_mentions(
                &report,
                &format!("queried: rows by {policy}; not streamed, since {message}"),
            );
            assert!(rows.live.contains_key(&table), "{}", rows.error(&table));
        }
    }
    assert_mentions(
        &wake.succeeds(&["doctor", "--anon-role", "web"]).await,
        "t0\n  web  streamed: no rows",
    );
    assert_eq!(wake.subscriber().await.errors(), json!({}));
    assert_mentions(&wake.fails(&["doctor", "--role", "nobody"]).await, "CREATE ROLE");
    // A running server would mend it.
    wake.stop().await;
    db.run("alter table note replica identity default").await;
    assert_mentions(&wake.fails(&["doctor", "--anon-role", "web"]).await, "REPLICA IDENTITY");
}

#[tokio::test]
async fn a_change_of_rules_reloads_the_subsets_that_it_concerns() {
    let (db, wake) = read_only(&own_tasks()).await;
    let mut ann = wake.member("ann").await.subscribed(json!({})).await;
    db.run("alter policy own on task using (owner <> me())").await;
    db.run("update task set body = 's3cret' where id = 1").await;
    for (ddl, visible) in [
        ("", "owner = 'bob'"),
        (
            "update task set body = null; create or replace function me() returns text language sql return 'bob'",
            "owner = 'ann'",
        ),
        ("alter role member bypassrls", "true"),
        (
            "alter role member nobypassrls; create role team; create policy few on task as restrictive to team using (false)",
            "owner = 'ann'",
        ),
        ("grant team to member", "false"),
        ("alter table task owner to team", "true"),
        ("alter table task force row level security", "false"),
    ] {
        db.run(ddl).await;
        ann.converge_on("task", db.rows(&format!("(select * from task where {visible})")).await)
            .await;
    }
    assert!(!ann.heard("s3cret"));
    assert_eq!(ann.all("RESET").iter().filter(|reset| reset["subset"] == "note").count(), 1);
}

#[tokio::test]
async fn new_claims_reload_only_what_they_change() {
    let (db, wake) = read_only(&own_tasks()).await;
    let mut client = wake.member("ann").await.subscribed(json!({})).await;
    let mut changes = wake.member("ann").await.subscribed(json!({"snapshot": false})).await;
    client.send("AUTH", json!({"token": token(json!({"sub": "ann", "jti": "another"}))})).await;
    client.until("AUTH_OK").await;
    db.run("update task set body = 'first'").await;
    client.until("TXN").await;
    assert_eq!(client.resets(), ["new", "new"]);

    for client in [&mut client, &mut changes] {
        client.send("AUTH", json!({"token": token(json!({"sub": "bob"}))})).await;
        client.until("AUTH_OK").await;
        client.until("READY").await;
        assert_eq!(client.resets(), ["new", "new", "access"]);
    }
    db.run("update task set body = case id when 1 then 's3cret' else 'second' end").await;
    for client in [&mut client, &mut changes] {
        client.until_heard("second").await;
        assert!(!client.heard("s3cret"));
        // Its token for reconnecting is still the first.
        client.resume().await;
    }
    assert_eq!(client.rows("task")[0]["owner"], "ann");
    assert_eq!(changes.errors(), json!({"task": "lsn_unavailable"}));
}

#[tokio::test]
async fn a_policy_that_was_loosened_does_not_open_the_past() {
    let (db, mut wake) = read_only(&own_tasks()).await;
    let mut replica = wake.member("ann").await.subscribed(json!({})).await;
    let mut changes = wake.member("ann").await.subscribed(json!({"snapshot": false})).await;
    let start = replica.lsn;
    wake.stop().await;
    db.run("update task set body = 's3cret' where id = 2").await;
    db.run("update task set body = null").await;
    db.run("alter policy own on task using (true)").await;
    wake.start().await;
    replica.resume().await;
    replica.converge(&db, "task").await;
    changes.resume().await;
    let replay = wake.member("ann").await.subscribed(json!({"from": {"lsn": start}})).await;
    for client in [&changes, &replay] {
        assert_eq!(client.errors(), json!({"task": "lsn_unavailable"}));
    }
    assert!(![replica, changes, replay].iter().any(|client| client.heard("s3cret")));
}

#[tokio::test]
async fn a_locked_table_with_a_new_policy_holds_up_no_other() {
    let (db, mut wake) = read_only(&own_tasks()).await;
    wake.stop().await;
    let migration = db.session().await;
    migration.run("begin; lock table task").await.unwrap();
    wake.start().await;
    let mut waiting = wake.member("ann").await;
    waiting.send("SUBSCRIBE", json!({"subsets": [{"table": "task"}]})).await;
    waiting.until("RESET").await;
    let mut other = wake.visitor().await.subscribed(json!({"subsets": [{"table": "note"}]})).await;
    db.run("insert into note values (1)").await;
    other.converge(&db, "note").await;
    migration.run("commit").await.unwrap();
    waiting.until("READY").await;
    assert_eq!(waiting.rows("task").len(), 1);
}

#[tokio::test]
async fn writes_tell_rows_that_may_not_be_changed_from_rows_that_may_not_be_read() {
    let (db, wake) = writable(&format!(
        "create table task (id serial primary key, owner text, body text); alter table task enable row level security;
         create policy read on task for select using (owner <> 'hidden' or now() is null);
         create policy add on task for insert with check (owner <> 'bob');
         create policy edit on task for update using (owner = {ME});
         create policy remove on task for delete using (owner = 'anyone');
         insert into task (owner) values ('ann'), ('bob'), ('hidden'), ('anyone')"
    ))
    .await;
    let (mut ann, rows) =
        (wake.member("ann").await, db.rows("(select id, \"curTxnId\" from task)").await);
    let edit = |row| update("task", row, json!({"body": "edited"}));
    let stale = merged(&rows[1], json!({"curTxnId": new_id()}));
    for (change, code) in [
        (edit(&rows[1]), "forbidden"),
        (update("task", &rows[0], json!({"owner": "bob"})), "forbidden"),
        (delete("task", &rows[0]), "forbidden"),
        (delete("task", &rows[1]), "forbidden"),
        (insert("task", json!({"owner": "bob"})), "forbidden"),
        (edit(&stale), "conflict"),
        (edit(&rows[2]), "conflict"),
        (delete("task", &rows[2]), "conflict"),
        (insert("task", json!({"id": 3, "owner": "ann"})), "conflict"),
    ] {
        let answer = ann.write(&[insert("task", json!({"owner": "ann"})), change.clone()]).await;
        assert_eq!(
            (&answer["code"], &answer["change"]),
            (&json!(code), &json!(1)),
            "{change}: {answer}"
        );
    }
    assert!(!ann.heard("hidden"));
    let answer = ann
        .accepted(&[
            edit(&rows[0]),
            delete("task", &rows[3]),
            insert("task", json!({"owner": "hidden"})),
        ])
        .await;
    assert_eq!(answer["keys"], json!([{"id": 1}, {"id": 4}, {"id": null}]));
    assert_eq!(
        db.value("select array_agg(owner order by id) from task").await,
        json!(["ann", "bob", "hidden", "hidden"])
    );
}

#[tokio::test]
async fn a_condition_cannot_fail_on_a_hidden_row() {
    let (db, wake) =
        read_only(&format!("{}; insert into task values (3, null, 'hidden')", own_tasks())).await;
    let guess =
        |alias| format!("(case when {alias}.body like 'h%' then 'x' else '1' end)::int = 1");
    let conditions = [guess("task"), format!("exists (select from task t where {})", guess("t"))];
    let subsets = conditions.map(|it| json!({"id": it, "table": "task", "where": it}));
    let mut ann = wake.member("ann").await.subscribed(json!({"subsets": subsets})).await;
    db.run(
        "insert into task values (4, null, 'hidden'); update task set body = 'mine' where id = 1",
    )
    .await;
    ann.until("TXN").await;
    assert_eq!((ann.errors(), ann.resets().len()), (json!({}), 2));
}

#[tokio::test]
async fn an_auth_that_is_kept_waiting_does_not_extend_the_user_before_it() {
    let (db, wake) = read_only(&own_tasks()).await;
    let migration = db.session().await;
    migration.run("begin; lock table note").await.unwrap();
    let brief = token(json!({"sub": "ann", "exp": jsonwebtoken::get_current_timestamp() + 4}));
    let mut client = Replica::connect(wake.url(), Some(brief)).await;
    for _ in 0..5 {
        client.send("SUBSCRIBE", json!({})).await;
    }
    client.send("AUTH", json!({"token": token(json!({"sub": "bob"}))})).await;
    assert_eq!(client.until("ERROR").await["code"], "unauthorized");
}

#[tokio::test]
async fn a_lagging_stream_judges_each_row_by_the_functions_of_its_time() {
    let (db, wake) = read_only(&own_tasks()).await;
    let mut ann = wake.member("ann").await.subscribed(json!({"snapshot": false})).await;
    let sender = db.value("select pid from pg_stat_replication").await.as_i64().unwrap();
    let signal =
        |signal| nix::sys::signal::kill(nix::unistd::Pid::from_raw(sender as i32), signal).unwrap();
    let read_catalog = async |ddl: &str| {
        db.run(ddl).await;
        let mut other = wake.visitor().await;
        other.send("SUBSCRIBE", json!({"subsets": [{"table": "missing"}]})).await;
        other.until("ERROR").await;
    };
    let make_me =
        |name| format!("create or replace function me() returns text language sql return '{name}'");
    signal(nix::sys::signal::SIGSTOP);
    db.run("update task set body = 's3cret' where id = 2; update task set body = null").await;
    read_catalog(&make_me("nobody")).await;
    db.run("update task set body = 's3cret'; update task set body = null").await;
    read_catalog(&format!("{}; alter table task add more int", make_me("bob"))).await;
    db.run("update task set body = 'last'").await;
    signal(nix::sys::signal::SIGCONT);
    ann.until_heard("last").await;
    assert!(!ann.heard("s3cret"));
}

#[tokio::test]
async fn a_new_policy_is_never_judged_by_the_function_that_it_replaced() {
    let (db, wake) = read_only(&own_tasks()).await;
    let mut changes = wake.member("ann").await.subscribed(json!({"snapshot": false})).await;
    db.run(
        "drop function me cascade; create function me() returns text language sql return 'bob';
         create policy own on task using (owner = me()); insert into task values (3, 'ann', 's3cret')",
    )
    .await;
    db.run("insert into note values (1, 'last')").await;
    changes.until_heard("last").await;
    assert!(!changes.heard("s3cret"));
}
