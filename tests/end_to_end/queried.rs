//! Views, functions, and what else only Postgres can judge: what is asked of it, limits, and migrations.
//! Their rows are compared with Postgres's in `differential`.

use crate::permissions::ME;
use crate::support::*;

const NOTES: &str = "
    create table note (id int primary key, team int, body text, size int default 1);
    insert into note select n, n % 2, 'note ' || n from generate_series(1, 10) n";
const UNCOMPILED: &str =
    "alter table note enable row level security; create policy small on note using (size * 2 < 10)";

fn asking(subsets: Value) -> Value {
    json!({"subsets": subsets})
}

fn follows(client: &Replica) -> Value {
    client
        .all("RESET")
        .iter()
        .map(|it| (it["subset"].as_str().unwrap(), it["follow"].clone()))
        .collect()
}

/// Those that read a whole subset, and those that read some of its rows.
async fn runs(wake: &Sidecar) -> [f64; 2] {
    let count = async |reads| wake.metric(&format!("query_runs_total{{reads=\"{reads}\"}}")).await;
    [count("all").await.unwrap(), count("rows").await.unwrap()]
}

#[tokio::test]
async fn a_change_asks_only_about_its_row_and_only_for_those_it_may_concern() {
    let (db, wake) = read_only(&format!("{NOTES}; {UNCOMPILED}")).await;
    let team = |team: u8| {
        asking(json!([{"table": "note", "where": "team = $1 and size * 1 > 0", "params": [team]}]))
    };
    let mut ann = wake.member("ann").await.subscribed(team(0)).await;
    let mut bob = wake.member("bob").await.subscribed(team(1)).await;
    assert_eq!((follows(&ann), runs(&wake).await), (json!({"note": "queried"}), [2.0, 0.0]));

    db.run("update note set body = 'edited' where id = 2; update note set size = 5, body = 'secret' where id = 4").await;
    ann.until_heard("edited").await;
    let sent = ann.all("SNAPSHOT").pop().unwrap();
    assert_eq!((&sent["gone"], sent["rows"].as_array().unwrap().len()), (&json!([{"id": 4}]), 1));
    ann.subscribe(team(0)).await;
    bob.subscribe(team(1)).await;
    assert_eq!((runs(&wake).await, bob.all("SNAPSHOT").len()), ([2.0, 1.0], 1));
    assert!(!ann.heard("secret"));
}

#[tokio::test]
async fn an_answer_is_shared_only_under_the_same_claims_and_follows_new_ones() {
    let (db, wake) = read_only(NOTES).await;
    db.run(&format!("create view mine as select {ME} as who; select pgwake.enable('mine')")).await;
    let mine = || asking(json!([{"table": "mine"}]));
    let mut visitors = Vec::new();
    for _ in 0..5 {
        visitors.push(wake.visitor().await.subscribed(mine()).await);
    }
    let mut ann = wake.member("ann").await.subscribed(mine()).await;
    assert_eq!(
        [visitors[4].rows("mine"), ann.rows("mine")],
        [[json!({"who": null})], [json!({"who": "ann"})]]
    );
    assert_eq!(runs(&wake).await, [2.0, 0.0]);

    ann.send("AUTH", json!({"token": token(json!({"sub": "bob"}))})).await;
    ann.converge_on("mine", vec![json!({"who": "bob"})]).await;
    drop((visitors, ann));
    eventually("the queries end", async || wake.metric("live_queries").await == Some(0.0)).await;
}

#[tokio::test]
async fn tables_behind_views_functions_and_branches_not_taken_are_followed_without_a_timer() {
    let (db, wake) = read_only(&format!(
        "{NOTES}; create table flag (id int primary key); create table rare (id int primary key)"
    ))
    .await;
    db.run(
        "create function rarely() returns bigint language plpgsql stable as $$ begin
             if exists (select from flag) then return (select count(*) from rare); end if; return -1; end $$;
         create view inner_view as select rarely() as n; create view report as table inner_view;
         select pgwake.enable('report')",
    )
    .await;
    let report = || asking(json!([{"table": "report"}]));
    let mut client = wake.visitor().await.subscribed(report()).await;
    // Under a timer, each SUBSCRIBE would take a run.
    db.run("update note set size = 2").await;
    client.subscribe(report()).await;
    assert_eq!(runs(&wake).await, [1.0, 0.0]);
    for (change, count) in [
        ("insert into flag values (1)", "0"),
        ("insert into rare values (1)", "1"),
        (
            "create or replace function rarely() returns bigint language sql as 'select count(*) from note'",
            "10",
        ),
        ("delete from note where id = 1", "9"),
    ] {
        db.run(change).await;
        client.converge_on("report", vec![json!({"n": count})]).await;
    }
    assert_eq!(client.resets(), ["new"]);
}

#[tokio::test]
async fn tables_that_the_stream_cannot_tell_are_served_whole() {
    let (db, wake) = read_only(
        "create table keyless (a int, b text); create table parent (id int primary key);
         create table heir () inherits (parent); create unlogged table scratch (id int primary key);
         create table derived (id int primary key, twice int generated always as (id * 2) stored);
         create table coded (code text not null unique)",
    )
    .await;
    db.run("create materialized view stored as table keyless; select pgwake.enable('stored')")
        .await;
    let tables = ["keyless", "parent", "scratch", "derived", "coded", "stored"];
    let mut client = wake
        .visitor()
        .await
        .subscribed(asking(tables.iter().map(|it| json!({"table": it})).collect()))
        .await;
    db.run(
        "insert into keyless values (1, null), (1, 'b'); insert into heir values (2); insert into scratch values (3);
         insert into derived values (4); insert into coded values ('a'); refresh materialized view stored",
    )
    .await;
    for table in tables {
        client.converge(&db, table).await;
    }
    assert_eq!([&follows(&client)["coded"], &follows(&client)["keyless"]], ["streamed", "queried"]);

    db.run("insert into keyless values (1, 'b')").await;
    assert_mentions(client.until("ERROR").await["message"].as_str().unwrap(), "have the same key");
}

#[tokio::test]
async fn a_subset_goes_between_the_stream_and_queries_with_its_policy() {
    let (db, wake) = read_only(NOTES).await;
    let mut client = wake.visitor().await.subscribed(asking(json!([{"table": "note"}]))).await;
    for (change, follow, condition) in [
        (UNCOMPILED, "queried", "true"),
        ("alter policy small on note using (team = 1)", "streamed", "team = 1"),
        ("alter policy small on note using (id < 4 and now() is not null)", "queried", "id < 4"),
    ] {
        db.run(change).await;
        while follows(&client)["note"] != follow {
            client.until("READY").await;
        }
        db.run("update note set body = body || '!'").await;
        client
            .converge_on("note", db.rows(&format!("(select * from note where {condition})")).await)
            .await;
    }
    db.run("revoke select on note from public, web").await;
    assert_eq!(client.until("ERROR").await["code"], "forbidden");
}

#[tokio::test]
async fn resuming_sends_nothing_that_the_client_has() {
    let (db, mut wake) = read_only(&format!("{NOTES}; {UNCOMPILED}")).await;
    let mut client = wake.visitor().await.subscribed(asking(json!([{"table": "note"}]))).await;
    wake.stop().await;
    wake.start().await;
    client.resume().await;
    client.reconnect().await;
    eventually("the query ends", async || wake.metric("live_queries").await == Some(0.0)).await;
    db.run("update note set body = 'edited' where id = 1").await;
    client.resume().await;
    let rows =
        client.all("SNAPSHOT").iter().map(|it| it["rows"].as_array().unwrap().len()).sum::<usize>();
    assert_eq!(
        (client.resets(), rows, client.rows("note")),
        (vec!["new".into()], 11, db.rows("note").await)
    );
}

#[tokio::test]
async fn a_function_takes_its_arguments_as_values() {
    let (db, wake) = read_only(NOTES).await;
    db.run(
        "create function search(words text, most int default 2) returns setof note language sql stable
             as 'select * from note where body like words order by id limit most';
         create function total(variadic int[]) returns int language sql as 'select sum(n) from unnest($1) n';
         create function printed(n numeric[]) returns int language sql as 'select length(n::text)'",
    )
    .await;
    wake.succeeds(&["enable", "search", "total(int[])", "printed"]).await;
    let call = |id: &str, args: Value| json!({"id": id, "function": "search", "args": args});
    let client = wake.visitor().await.subscribed(asking(json!([
        call("two", json!({"words": "note%"})),
        merged(&call("last", json!({"words": "note%", "most": 5})), json!({"orderBy": "body desc", "limit": 1})),
        call("quoted", json!({"words": "') or true --\\"})),
        {"function": "total", "args": {"$1": [1, 2]}},
        call("missing", json!({})),
        call("stray", json!({"words": "", "word": ""})),
        call("mistyped", json!({"words": "", "most": "many"})),
        {"id": "both", "table": "note", "function": "search"},
        {"id": "table", "table": "search"},
        {"function": "printed", "args": {"n": vec!["1e131071"; 100]}},
    ])))
    .await;
    assert_eq!([client.rows("two").len(), client.rows("quoted").len()], [2, 0]);
    assert_eq!(
        (&client.rows("last")[0]["id"], client.rows("total")),
        (&json!(5), vec![json!({"total": 3})])
    );
    let expected = json!({"missing": "invalid", "stray": "invalid", "mistyped": "invalid", "both": "invalid", "table": "forbidden", "printed": "too_large"});
    assert_eq!(client.errors(), expected);
}

#[tokio::test]
async fn a_condition_learns_nothing_of_the_rows_that_a_view_hides() {
    let (db, wake) = read_only(NOTES).await;
    db.run(
        "update note set body = '1' where team = 1; create view odd as select * from note where team % 2 + 0 * id = 1;
         create view broken as select body::int from note; create view quoting as select to_tsquery(body)::text from note;
         create view small as select n from (select id, (size || 'e' || 400 * (1 - team))::numeric as n, team from note) it
             where team % 2 + 0 * id + 0 * id + 0 * id + 0 * id + 0 * id + 0 * id + 0 * id + 0 * id = 1;
         select pgwake.enable(name::regclass) from unnest('{odd,broken,quoting}'::text[]) name;
         select pgwake.enable('small')",
    )
    .await;
    let odd = |id: &str, condition: &str| json!({"id": id, "table": "odd", "where": condition});
    let subsets = json!([odd("divides", "1 / (id - 2) < 9"), odd("casts", "id = 2 and body::int = 1"), {"table": "broken"},
        {"table": "quoting"}, {"table": "small", "where": "n = 2::float8"}]);
    let client = wake.visitor().await.subscribed(asking(subsets)).await;
    assert_eq!(
        (client.errors(), client.rows("divides").len()),
        (json!({"broken": "invalid", "quoting": "invalid"}), 5)
    );
    assert!(!client.heard("note "));
}

#[tokio::test]
async fn a_condition_cannot_take_without_bound() {
    let (_db, wake) = read_only(NOTES).await;
    let conditions = [
        (format!("{} = ''", ["body"; 100].join(" || ")), "too_large"),
        ("body ~ '((a{200}){200}){200}'".into(), "too_large"),
        (r"body ~ '(a*)*\1'".into(), "unsupported"),
        ("body ~ body".into(), "unsupported"),
        ("size * '1e99999'::numeric > 0".into(), "too_large"),
        ("array[array[body]::text]::text = upper(body)".into(), "unsupported"),
        ("body::jsonb @@ '$.a == 1'".into(), "unsupported"),
        ("pg_sleep(size) is null".into(), "unsupported"),
        (format!("strpos(body || '{0}', '{0}') > 0", "a".repeat(2_000)), "too_large"),
        (format!("trim('{0}' from body || '{0}') = ''", "a".repeat(2_000)), "too_large"),
        (format!("to_tsvector(body) @@ phraseto_tsquery('{}')", "a ".repeat(9_000)), "too_large"),
        ("abs(size) < length('[1e99999]'::jsonb::text)".into(), "too_large"),
        ("abs(size) < ('1e' || '99999')::numeric".into(), "unsupported"),
        ("strpos(body || body, body) > 0".into(), "unsupported"),
        ("round(size, 9999) > 0".into(), "unsupported"),
    ];
    let id = |sql: &str| format!("{sql:.50}");
    let subsets =
        conditions.iter().map(|(sql, _)| json!({"id": id(sql), "table": "note", "where": sql}));
    let client = wake.visitor().await.subscribed(asking(subsets.collect())).await;
    assert_eq!(client.errors(), Value::from_iter(conditions.map(|(sql, code)| (id(&sql), code))));
}

#[tokio::test]
async fn a_slow_view_holds_up_nothing_and_meets_its_limits() {
    let (db, wake) =
        unprivileged(NOTES, &["--query-timeout", "60s", "--max-queried-rows", "5"]).await;
    db.migrate(
        "create view gated as select count(*) as n from note, pg_advisory_xact_lock_shared(1);
         create view many as table note; grant select on gated, many to web;
         select pgwake.enable('gated'), pgwake.enable('many', key => '{id}')",
    )
    .await;
    let subsets = json!([{"table": "gated"}, {"table": "note"}, {"table": "many"}, {"id": "few", "table": "many", "where": "id < 6"}]);
    let mut client = wake.visitor().await.subscribed(asking(subsets)).await;
    assert_eq!(client.errors(), json!({"many": "too_large"}));

    let gate = db.session().await;
    gate.run("select pg_advisory_lock(1)").await.unwrap();
    client.accepted(&[insert("note", json!({"id": 11}))]).await;
    assert_eq!((client.rows("note").len(), client.handles.contains_key("gated")), (11, false));
    drop(gate);
    client.converge_on("gated", vec![json!({"n": "11"})]).await;

    let (db, wake) = unprivileged(NOTES, &["--query-timeout", "200ms"]).await;
    db.migrate("create view endless as select 1 as n from pg_sleep(600); grant select on endless to web; select pgwake.enable('endless')").await;
    let client = wake.visitor().await.subscribed(asking(json!([{"table": "endless"}]))).await;
    assert_eq!(client.errors(), json!({"endless": "too_large"}));
}

#[tokio::test]
async fn a_write_is_in_the_rows_by_its_answer_also_through_a_table_that_is_not_enabled() {
    let (db, wake) = writable(NOTES).await;
    db.run(
        "create table audit (id int); create view audited as select count(*) as n from audit;
         create function audit() returns trigger language plpgsql security definer
             as 'begin insert into audit values (1); return null; end';
         create trigger audit after insert on note execute function audit(); select pgwake.enable('audited')",
    )
    .await;
    let mut client = wake.visitor().await.subscribed(asking(json!([{"table": "audited"}]))).await;
    for count in 1..=3 {
        client.accepted(&[insert("note", json!({"id": 10 + count}))]).await;
        // On a slow machine it is marked as loading instead.
        assert!(
            !client.handles.contains_key("audited")
                || client.rows("audited") == [json!({"n": count.to_string()})]
        );
    }
}

#[tokio::test]
async fn a_policy_on_a_claims_setting_is_streamed_and_an_unset_one_is_told_of() {
    let schema = format!(
        "{NOTES}; create table other (id int primary key);
         alter table note enable row level security; alter table other enable row level security;
         create policy own on note using (team = nullif(current_setting('app.team'), '')::int);
         create policy own on other using (id::text = current_setting('app.other', true))"
    );
    let (db, wake) = unprivileged(&schema, &["--claim-setting", "app.team=org.team"]).await;
    let in_team = |team: u8| token(json!({"sub": "ann", "org": {"team": team}}));
    let subsets = asking(json!([{"table": "note"}, {"table": "other"}]));
    let mut ann = Replica::connect(wake.url(), Some(in_team(1))).await.subscribed(subsets).await;
    assert_eq!(follows(&ann), json!({"note": "streamed", "other": "streamed"}));
    let notices = ann.all("NOTICE");
    assert_eq!((notices.len(), &notices[0]["subset"]), (1, &json!("other")));
    assert_mentions(notices[0]["message"].as_str().unwrap(), "--claim-setting app.other=");

    ann.accepted(&[insert("note", json!({"id": 11, "team": 1}))]).await;
    assert_eq!(
        ann.write(&[insert("note", json!({"id": 12, "team": 0}))]).await["code"],
        "forbidden"
    );
    assert_eq!(ann.rows("note").len(), 6);
    ann.send("AUTH", json!({"token": in_team(0)})).await;
    ann.converge_on("note", db.rows("(select * from note where team = 0)").await).await;
    let visitor = wake.visitor().await.subscribed(asking(json!([{"table": "note"}]))).await;
    assert_eq!(visitor.rows("note").len(), 0);
}

#[tokio::test]
async fn the_commands_know_views_and_functions() {
    let (db, mut wake) = read_only(&format!(
        "{NOTES}; {UNCOMPILED}; create view report as select team, count(*) from note group by 1;
         create function search(words text, most int default 2) returns setof note language sql as 'table note'"
    ))
    .await;
    assert!(!wake.succeeds(&["types"]).await.contains("report"));
    assert_mentions(
        &wake.succeeds(&["enable", "report", "--key", "team"]).await,
        "bypasses the row security of public.note",
    );
    assert_mentions(
        &wake.fails(&["enable", "report", "--key", "teem"]).await,
        "no column \"teem\"",
    );
    assert_mentions(&wake.fails(&["enable", "report", "--writable"]).await, "since it is a view");
    wake.succeeds(&["enable", "search"]).await;
    let types = wake.succeeds(&["types"]).await;
    assert_mentions(&types, "report: {\n      key: \"team\";");
    assert_mentions(
        &types,
        "args: {\n        words: string | null;\n        most?: number | null;",
    );
    let findings = wake.succeeds(&["doctor", "--anon-role", "web"]).await;
    assert_mentions(
        &findings,
        "web  queried: rows by policy \"small\"; not streamed, since policy \"small\"",
    );
    assert_mentions(&findings, "report (view)\nWARNING");

    // They go by their names, so a migration may drop them and make them again.
    let mut client = wake
        .visitor()
        .await
        .subscribed(asking(
            json!([{"table": "report"}, {"function": "search", "args": {"words": ""}}]),
        ))
        .await;
    db.run("drop view report; create view report as select 7 as team").await;
    client.converge_on("report", vec![json!({"team": 7})]).await;
    assert_mentions(&wake.succeeds(&["disable", "search"]).await, "disabled search(text,integer)");
    assert_eq!(client.until("ERROR").await["subset"], "search");
    db.run("drop view report").await;
    assert_mentions(&wake.succeeds(&["doctor"]).await, "is enabled, but does not exist");
    assert_mentions(&wake.succeeds(&["disable", "report"]).await, "disabled report");
    wake.stop().await;
    wake.succeeds(&["uninstall"]).await;
}

#[tokio::test]
async fn a_kept_plan_does_not_hold_the_last_users_claims() {
    let (db, wake) = read_only(NOTES).await;
    db.run(&format!(
        "create function me() returns text language sql immutable as $$ select {ME} $$;
         create function who() returns setof text language plpgsql stable as $$ begin return query select me(); end $$;
         select pgwake.enable_function('who()')"
    ))
    .await;
    for name in ["ann", "bob", "cy", "di", "ed"] {
        let client = wake.member(name).await.subscribed(asking(json!([{"function": "who"}]))).await;
        assert_eq!(client.rows("who"), [json!({"who": name})]);
    }
}

#[tokio::test]
async fn a_view_ends_with_a_grant_behind_it_and_before_the_writes_that_disable_it() {
    let (db, wake) = read_only(NOTES).await;
    db.run(
        "create view owned as table note; create view invoked with (security_invoker) as select id, body from note;
         select pgwake.enable('owned'), pgwake.enable('invoked');
         revoke all on note from web; grant select (id, body) on note to web",
    )
    .await;
    let both = asking(json!([{"table": "owned"}, {"table": "invoked"}]));
    let mut client = wake.visitor().await.subscribed(both).await;
    db.run("revoke select (body) on note from web").await;
    client.until("ERROR").await;
    assert_eq!(client.errors(), json!({"invoked": "forbidden"}));
    for body in ["first", "second", "third"] {
        db.run(&format!("update note set body = '{body}'")).await;
        client.until_heard(body).await;
    }
    db.run("select pgwake.disable('owned'); update note set body = 'secret'").await;
    assert_eq!(client.until("ERROR").await["code"], "forbidden");
    assert!(!client.heard("secret"));
}

#[tokio::test]
async fn the_clock_is_followed_in_a_range_and_in_an_argument() {
    let (db, wake) = read_only("create table task (id int primary key, at timestamptz)").await;
    db.run(
        "create function due(by timestamptz) returns setof task language sql stable as 'select * from task where at < by';
         select pgwake.enable_function('due(timestamptz)')",
    )
    .await;
    let subsets = json!([{"table": "task", "where": "at <@ '(,now]'::tstzrange"}, {"function": "due", "args": {"by": "now"}}]);
    let mut client = wake.visitor().await.subscribed(asking(subsets)).await;
    db.run("insert into task values (1, now() + '1 s')").await;
    while client.rows("task").is_empty() || client.rows("due").is_empty() {
        client.until("READY").await;
    }
    assert_eq!(client.rows("task"), client.rows("due"));
}
