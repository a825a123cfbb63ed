//! Each type's JSON, alike in the stream, a snapshot, a conflict and a write.

use crate::support::*;
use serde_json::value::RawValue;
use std::collections::HashMap;

/// Type, Postgres's text, and the exact JSON.
const VALUES: &[(&str, &str, &str)] = &[
    ("boolean", "yes", "true"),
    ("smallint", "-32768", "-32768"),
    ("bigint", "9007199254740993", r#""9007199254740993""#),
    ("numeric", "12345678901234567890.1230", r#""12345678901234567890.1230""#),
    ("numeric", "NaN", r#""NaN""#),
    ("float8", "0.30000000000000004", "0.30000000000000004"),
    ("float8", "1e300", "1e+300"),
    ("float8", "-0", "-0"),
    ("float4", "-inf", r#""-Infinity""#),
    ("money", "1234.5", r#""$1,234.50""#),
    (
        "text",
        "\t\"q\" \\N \n\r é 🙂 \u{1}\u{8}\u{b}\u{c}",
        r#""\t\"q\" \\N \n\r é 🙂 \u0001\b\u000b\f""#,
    ),
    ("text", "\\N", r#""\\N""#),
    ("char(4)", "ab", r#""ab  ""#),
    ("bit(3)", "101", r#""101""#),
    ("bytea", "\\x00ff", r#""\\x00ff""#),
    ("inet", "192.0.2.1", r#""192.0.2.1""#),
    ("jsonb", r#"{"n":9007199254740993}"#, r#"{"n": 9007199254740993}"#),
    ("jsonb", r#""text""#, r#""text""#),
    (
        "json",
        "{\"a\":1,\n\"a\":[1e400,\"\\ud800\\u0000\"]}",
        r#"{"a":1, "a":[1e400,"\ud800\u0000"]}"#,
    ),
    ("date", "0044-03-15 BC", r#""0044-03-15 BC""#),
    ("date", "5874897-12-31", r#""5874897-12-31""#),
    ("timestamp", "2024-02-03 04:05:06", r#""2024-02-03T04:05:06""#),
    ("timestamptz", "2024-02-03 04:05:06.5+02", r#""2024-02-03T02:05:06.5+00:00""#),
    ("timestamptz", "0001-01-01 00:00+01", r#""0001-12-31T23:00:00+00:00 BC""#),
    ("timestamptz", "-infinity", r#""-infinity""#),
    ("timetz", "24:00+05:30:15", r#""24:00:00+05:30:15""#),
    ("interval", "1 mon -2 days 00:00:00.000001", r#""1 mon -2 days +00:00:00.000001""#),
    (
        "text[]",
        r#"{"a,b","NULL",NULL,"","q\"\\","{x}"}"#,
        r#"["a,b","NULL",null,"","q\"\\","{x}"]"#,
    ),
    ("int[]", "{{1,2},{3,4}}", "[[1,2],[3,4]]"),
    ("int[]", "[0:1]={7,8}", "[7,8]"),
    ("int[]", "{}", "[]"),
    ("box[]", "{(1,1),(0,0);(3,3),(2,2)}", r#"["(1,1),(0,0)","(3,3),(2,2)"]"#),
    ("jsonb[]", r#"{"[1]","{\"a\": 2}"}"#, r#"[[1],{"a": 2}]"#),
    ("jsonb[]", r#"{{1},{"null"}}"#, "[[1],[null]]"),
    ("timestamptz[]", r#"{"2024-01-01 00:00+00"}"#, r#"["2024-01-01T00:00:00+00:00"]"#),
    ("int2vector", "1 2", r#""1 2""#),
    ("mood[]", r#"{ok,"so so"}"#, r#"["ok","so so"]"#),
    ("positive", "5", "5"),
    ("ints[]", r#"{"{1}","{2,3}"}"#, "[[1],[2,3]]"),
    ("pair", "(,)", r#""(,)""#),
    ("int4range", "[1,3]", r#""[1,4)""#),
];

/// Follows field names and array indexes without parsing any value.
fn at<'a>(json: &'a str, path: &[&str]) -> &'a str {
    path.iter().fold(json, |json, step| match step.parse::<usize>() {
        Ok(index) => serde_json::from_str::<Vec<&RawValue>>(json).unwrap()[index].get(),
        Err(_) => serde_json::from_str::<HashMap<String, &RawValue>>(json).unwrap()[*step].get(),
    })
}

async fn next_frame(client: &mut Replica, kind: &str) -> String {
    loop {
        let frame =
            tokio::time::timeout(TIMEOUT, client.client.receive_frame()).await.unwrap().unwrap();
        assert!(!frame.contains(r#""code":"invalid""#), "{frame}");
        if at(&frame, &["type"]) == format!("\"{kind}\"") {
            return at(&frame, &["payload"]).into();
        }
    }
}

#[tokio::test]
async fn every_path_gives_the_same_json_whatever_the_settings() {
    let columns: String =
        VALUES.iter().enumerate().map(|(n, (kind, ..))| format!(", c{n} {kind}")).collect();
    let (db, wake) = writable(&format!(
        "create type mood as enum ('ok', 'so so'); create type pair as (a int, b text);
         create domain positive as int check (value > 0); create domain ints as int[];
         create table v (id int primary key {columns});
         alter database postgres set datestyle = 'SQL, DMY';
         alter database postgres set timezone = 'Asia/Kolkata';
         alter database postgres set intervalstyle = sql_standard;
         alter database postgres set bytea_output = escape;
         alter database postgres set extra_float_digits = 0;
         alter database postgres set array_nulls = off;
         alter database postgres set standard_conforming_strings = off"
    ))
    .await;
    let check = |row: &str| {
        for (n, (kind, _, json)) in VALUES.iter().enumerate() {
            assert_eq!(at(row, &[&format!("c{n}")]), *json, "{kind}");
        }
    };
    let mut client = wake.subscriber().await;
    let literals: String = VALUES.iter().map(|(_, text, _)| format!(", $v${text}$v$")).collect();
    db.run(&format!("insert into v values (1 {literals})")).await;
    let streamed = at(&next_frame(&mut client, "TXN").await, &["changes", "0", "post"]).to_owned();
    check(&streamed);

    let mut late = wake.visitor().await;
    late.send("SUBSCRIBE", json!({})).await;
    assert_eq!(at(&next_frame(&mut late, "SNAPSHOT").await, &["rows", "0"]), streamed);

    let write = |row: &str| {
        let change = format!(r#"{{"type": "INSERT", "table": "v", "post": {row}}}"#);
        format!(r#"{{"type": "TXN", "payload": {{"id": {}, "changes": [{change}]}}}}"#, new_id())
    };
    client.client.send_frame(write(&streamed)).await.unwrap();
    assert_eq!(at(&next_frame(&mut client, "TXN_REJECTED").await, &["current"]), streamed);
    client.client.send_frame(write(&streamed.replacen(r#""id":1"#, r#""id":2"#, 1))).await.unwrap();
    check(at(&next_frame(&mut client, "TXN").await, &["changes", "0", "post"]));

    // Each value must also be found equal to itself by a check of columns.
    let nulls: Value = (0..VALUES.len()).map(|n| (format!("c{n}"), Value::Null)).collect();
    let change = format!(
        r#"{{"type": "UPDATE", "table": "v", "check": "columns", "prior": {streamed}, "post": {nulls}}}"#
    );
    let frame =
        format!(r#"{{"type": "TXN", "payload": {{"id": {}, "changes": [{change}]}}}}"#, new_id());
    next_frame(&mut client, "TXN_ACCEPTED").await;
    client.client.send_frame(frame).await.unwrap();
    let answer = client.client.receive_frame().await.unwrap();
    assert_eq!(at(&answer, &["type"]), r#""TXN""#, "{answer}");
}

#[tokio::test]
async fn other_encodings_are_converted_and_bytes_that_are_no_text_end_only_their_table() {
    let db = Postgres::start().await;
    for encoding in ["latin1", "sql_ascii"] {
        db.run(&format!("create database {encoding} encoding '{encoding}' template template0"))
            .await;
        let mut wake = Sidecar::new(&format!("{}?dbname={encoding}", db.url()));
        let database = pgwake::postgres::Database::parse_exactly(&wake.database_url).unwrap();
        let session = pgwake::postgres::Session::open(&database).await.unwrap();
        session.run(&format!("{NOTE}; create table other (like note including all); grant select on note, other to web")).await.unwrap();
        wake.succeeds(&["init"]).await;
        wake.succeeds(&["enable", "--all"]).await;
        wake.flags.extend(["--slot", encoding]);
        wake.start().await;
        let mut client = wake.subscriber().await;
        session
            .run(r"insert into other values (1, E'caf\xe9'); insert into note values (1, 'café')")
            .await
            .unwrap();
        client.converge_on("note", vec![json!({"id": 1, "body": "café"})]).await;
        match encoding {
            "latin1" => {
                assert_eq!(client.rows("other"), client.rows("note"));
                let mut abroad = wake.member("表").await;
                assert_mentions(
                    abroad.write(&[insert("表", json!({}))]).await["message"].as_str().unwrap(),
                    "表",
                );
            }
            _ => {
                client.subscribe(json!({"subsets": [{"table": "note"}, {"table": "other"}]})).await;
                assert_eq!(client.errors(), json!({"other": "unsupported"}));
            }
        }
    }
}
