//! No write stops the server, fills the ledger, or holds up another user's.

use crate::support::*;

/// As text, since `json!` cannot hold every number.
async fn insert_raw(client: &mut Replica, table: &str, posts: &[String]) -> Value {
    let change = |post| format!(r#"{{"type":"INSERT","table":"{table}","post":{{{post}}}}}"#);
    let (id, changes) = (new_id(), Vec::from_iter(posts.iter().map(change)).join(","));
    let frame = format!(r#"{{"type":"TXN","payload":{{"id":{id},"changes":[{changes}]}}}}"#);
    client.client.send_frame(frame).await.unwrap();
    client.answer().await
}

fn many(count: usize, item: &str) -> String {
    vec![item; count].join(",")
}

#[track_caller]
fn assert_too_large(answer: &Value, words: &str) {
    assert_eq!(answer["code"], "too_large", "{answer}");
    assert_mentions(answer["message"].as_str().unwrap(), words);
}

#[tokio::test]
async fn a_short_value_that_prints_as_a_giant_never_reaches_postgres() {
    let (_db, wake) = writable(
        "create type pair as (n numeric, doc jsonb); create domain document as jsonb; create domain code as char(1000);
         create table t (id serial primary key, doc jsonb, docs document[], numbers numeric[], pairs pair[], spans nummultirange,
                         path jsonpath, codes code[], fixed numeric(1000, 1000)[], wide char(10000000), verbatim json, s text);
         create table keyed (id numeric primary key)",
    )
    .await;
    let (mut client, giants) = (wake.visitor().await, many(300, "1e131071"));
    for posts in [
        vec![format!(r#""doc":[{giants}]"#)],
        vec![format!(r#""docs":[{giants}]"#)],
        vec![format!(r#""numbers":[{}]"#, many(3_000, r#""1\u0065-16000""#))],
        vec![format!(r#""pairs":[{}]"#, many(300, r#""(1e13\"10\"71,)""#))],
        vec![format!(r#""spans":"{{{}}}""#, many(300, "[1,1e131071]"))],
        vec![format!(r#""path":"$[{giants}]""#)],
        vec![format!(r#""codes":[{}]"#, many(40_000, r#""""#))],
        vec![format!(r#""fixed":[{}]"#, many(40_000, "0"))],
        vec![r#""wide":"a""#.into(); 4],
        vec![r#""doc":1e131071"#.into(); 300],
    ] {
        assert_too_large(&insert_raw(&mut client, "t", &posts).await, "printing");
    }
    for key in ["1e131071".into(), format!("\"1{:20000}\"", "")] {
        assert_too_large(
            &insert_raw(&mut client, "keyed", &[format!(r#""id":{key}"#)]).await,
            "a key",
        );
    }
    let keys = Vec::from_iter((1..20).map(|digit| format!(r#""id":{digit}e9000"#)));
    assert_too_large(&insert_raw(&mut client, "keyed", &keys).await, "the keys");
    let harmless = format!(r#""verbatim":[{giants}],"s":"{giants}","doc":"{giants}""#);
    assert_eq!(insert_raw(&mut client, "t", &[harmless]).await["keys"], json!([{"id": 1}]));
}

#[tokio::test]
async fn a_row_may_have_exactly_the_limit_as_json() {
    let schema = r#"create type pair as (a text, b int);
        create table t (id int primary key, s text, c char(5)[], n bigint[], p pair[], doc json, at timestamptz, "a""b" bytea)"#;
    let (_db, wake) = unprivileged(schema, &["--max-row-bytes", "2000B"]).await;
    let mut client = wake.subscriber().await;
    let row = json!({"id": 1, "s": "é\u{1}\n", "c": ["a", null], "n": [[1, 2], [3, 4]], "p": ["(\"a b\",1)"],
                     "doc": {"a": [1]}, "at": "2024-01-01T00:00:00Z", "a\"b": "\\x00"});
    client.accepted(&[insert("t", row.clone())]).await;
    let room = 2_000 - client.rows("t")[0].to_string().len();
    let longer = |by| {
        let text = format!("{}{}", row["s"].as_str().unwrap(), "x".repeat(by));
        [insert("t", merged(&row, json!({"id": by % 2 + 2, "s": text})))]
    };
    client.accepted(&longer(room)).await;
    assert_too_large(&client.write(&longer(room + 1)).await, "2000 bytes");
}

#[tokio::test]
async fn earlier_writes_defaults_and_triggers_count_towards_a_row_whatever_the_role_may_read() {
    let (db, wake) = unprivileged(
        "create table t (id serial primary key, a text, b text default repeat('x', 60000), n int);
         create function swell() returns trigger language plpgsql security definer as
             $$ begin update t set b = repeat('x', new.n) where id = new.id; return null; end $$;
         create constraint trigger swell after insert on t initially deferred
             for each row when (new.n > 0) execute function swell()",
        &["--max-row-bytes", "100kB"],
    )
    .await;
    let half = "x".repeat(60_000);
    for (id, rights) in (-3..0).zip([
        "select",
        "alter table t enable row level security, force row level security;
         create policy own on t using (current_user = 'web' or pg_trigger_depth() > 0)",
        "alter table t disable row level security;
         revoke select on t from web; grant select (id, a) on t to web",
    ]) {
        db.run(&format!("grant usage on t_id_seq to web; {rights}")).await;
        wake.subscriber().await;
        let mut client = wake.visitor().await;
        let version = client.accepted(&[insert("t", json!({"id": id}))]).await["id"].clone();
        let row = json!({"id": id, "curTxnId": version});
        let grow = update("t", &row, json!({"a": half}));
        let mut bulk = vec![insert("t", json!({"b": null})); 200];
        bulk.push(insert("t", json!({"n": 100_000})));
        for (changes, at_fault) in [
            (vec![insert("t", json!({"a": half}))], 0),
            (vec![grow.clone()], 0),
            (vec![grow, update("t", &row, json!({"a": ""}))], 0),
            (bulk, 200),
        ] {
            let answer = client.write(&changes).await;
            assert_too_large(&answer, "100000 bytes");
            assert_eq!(answer["change"], at_fault);
        }
    }

    db.run("revoke select (id, a) on t from web; delete from t").await;
    wake.subscriber().await;
    let (mut client, small) = (wake.visitor().await, insert("t", json!({})));
    assert_eq!(client.accepted(std::slice::from_ref(&small)).await["keys"], json!([{"id": null}]));
    let swelling = [insert("t", json!({"n": 100_000})), small];
    assert_too_large(&client.write(&swelling).await, "100000 bytes");
}

#[tokio::test]
async fn small_changes_to_a_large_row_add_up() {
    let (db, wake) = unprivileged(NOTE, &["--max-row-bytes", "8MiB"]).await;
    db.run("insert into note values (1, repeat('x', 8000000))").await;
    let touch =
        update("note", &db.rows(r#"(select id, "curTxnId" from note)"#).await[0], json!({}));
    assert_too_large(&wake.visitor().await.write(&vec![touch; 9]).await, "rows of one write");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_write_takes_a_few_times_its_size_in_memory() {
    let (_db, wake) = writable("create table t (id int primary key, doc json)").await;
    let status = format!("/proc/{}/status", wake.process.as_ref().unwrap().id().unwrap());
    let peak_kib = || -> usize {
        let status = std::fs::read_to_string(&status).unwrap();
        status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let mut client = wake.visitor().await;
    client.accepted(&[insert("t", json!({"id": 1}))]).await;
    let before = peak_kib();
    let fields = Vec::from_iter((0..200_000).map(|name| format!(r#""{name}":1"#))).join(",");
    for post in [format!(r#""doc":[{}]"#, many(250_000, r#"{"a":1}"#)), fields] {
        assert_eq!(insert_raw(&mut client, "t", &[post]).await["type"], "TXN_REJECTED");
    }
    assert!(peak_kib() - before < 40_000, "{} KiB for 2 MB", peak_kib() - before);
}

#[tokio::test]
async fn a_write_that_names_nothing_writable_stores_nothing_and_keeps_its_outcome() {
    let (db, wake) = writable(&format!(
        "{NOTE}; create table closed (id int primary key); alter table closed enable row level security;
         create table shown (id int primary key)"
    ))
    .await;
    db.run("select pgwake.enable('shown', writable => false)").await;
    let write = |table| json!({"id": new_id(), "changes": [insert(table, json!({"id": 1}))]});
    let (mut client, accepted, refused) = (wake.visitor().await, write("note"), write("note"));
    let first = client.write_as(accepted.clone()).await;
    for table in ["nope", "closed", "shown"] {
        assert_eq!(client.write_as(write(table)).await["code"], "forbidden");
    }
    let absent = delete("closed", &json!({"id": 1, "curTxnId": null}));
    assert_eq!(client.write(&[absent]).await["code"], "conflict");
    assert_eq!(client.write(&[json!(7)]).await["code"], "invalid");
    client.accepted(&[]).await;

    db.run("revoke all on note from web").await;
    assert_eq!(client.write_as(refused.clone()).await["code"], "forbidden");
    assert_eq!(client.write_as(accepted).await["xid"], first["xid"]);
    db.run("delete from note; grant all on note to web").await;
    assert_eq!(client.write_as(refused).await["code"], "forbidden");
    assert_eq!(db.value("select count(*) from pgwake.writes").await, 1);
    client.accepted(&[insert("note", json!({"id": 1}))]).await;
}

#[tokio::test]
async fn users_who_wait_for_one_row_leave_the_pool_to_others() {
    let schema = format!(
        "{NOTE}; insert into note select generate_series(1, 2); alter table note enable row level security;
         create policy anyone on note using (true)"
    );
    let (db, wake) = unprivileged(&schema, &["--max-writers", "2"]).await;
    let (holder, mut waiters) = (db.session().await, Vec::new());
    holder.run("begin; select from note where id = 1 for update").await.unwrap();
    let touch = |id| update("note", &json!({"id": id, "curTxnId": null}), json!({}));
    for name in ["ann", "bob", "cem", "dan"] {
        let mut waiter = wake.member(name).await;
        // The first needs a second probe, which comes after the other's wait has run out.
        waiter.send("TXN", json!({"id": new_id(), "changes": [touch(0), touch(1)]})).await;
        waiters.push(waiter);
        db.until("exists (select from pg_locks where not granted)").await;
    }
    wake.member("eve").await.accepted(&[touch(2)]).await;
    holder.run("commit").await.unwrap();
    for mut waiter in waiters {
        assert_eq!(waiter.answer().await["code"], "conflict");
    }
}

#[tokio::test]
async fn visitors_whom_no_policy_lets_through_store_only_their_first_rejections() {
    let (db, wake) = writable(&format!(
        "{NOTE}; alter table note enable row level security;
         create policy own on note using (body = current_setting('request.jwt.claims')::jsonb ->> 'sub')"
    ))
    .await;
    let mut visitor = wake.visitor().await;
    for id in 0..10 {
        let row = json!({"id": id, "curTxnId": null});
        let changes =
            [insert("note", row.clone()), delete("note", &row), insert("note", json!({"no": 1}))];
        for change in changes {
            assert_eq!(visitor.write(&[change]).await["type"], "TXN_REJECTED");
        }
    }
    assert_eq!(db.value("select count(*) from pgwake.writes").await, 16);
}
