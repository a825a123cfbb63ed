//! Values at the ends of their types, and comparisons that are easy to get wrong.

use super::*;

/// Type, Postgres's text, and the JSON.
const EXTREMES: &[(&str, &str, &str)] = &[
    ("bigint", "-9223372036854775808", r#""-9223372036854775808""#),
    ("numeric", "1.10", r#""1.10""#),
    ("numeric", "-inf", r#""-Infinity""#),
    ("float8", "nan", r#""NaN""#),
    ("float8", "inf", r#""Infinity""#),
    ("float8", "5e-324", "5e-324"),
    ("float4", "0.1", "0.1"),
    ("float4", "1e-40", "1e-40"),
    ("float4[]", "{nan,-inf,1.5}", r#"["NaN","-Infinity",1.5]"#),
    ("bigint[]", "{9007199254740993,NULL}", r#"["9007199254740993",null]"#),
    ("date", "-infinity", r#""-infinity""#),
    ("date", "4714-11-24 BC", r#""4714-11-24 BC""#),
    ("timestamp", "294276-12-31 23:59:59.999999", r#""294276-12-31T23:59:59.999999""#),
    ("timestamptz", "infinity", r#""infinity""#),
    ("timestamptz", "2024-01-01 00:00:00.123456+00", r#""2024-01-01T00:00:00.123456+00:00""#),
    (
        "timestamp[]",
        r#"{"0044-03-15 12:00 BC",infinity}"#,
        r#"["0044-03-15T12:00:00 BC","infinity"]"#,
    ),
    ("time", "24:00", r#""24:00:00""#),
    ("interval", "178000000 years", r#""178000000 years""#),
    ("bytea[]", r#"{"\\x00ff",""}"#, r#"["\\x00ff","\\x"]"#),
    ("text[]", r#"{{" a",null},{"null","\\"}}"#, r#"[[" a",null],["null","\\"]]"#),
    ("text[]", "{[0:1]=x}", r#"["[0:1]=x"]"#),
    ("bool[]", "{{{{{{t,NULL}}}}}}", "[[[[[[true,null]]]]]]"),
    ("boxes", "{(1,1),(0,0);NULL}", r#"["(1,1),(0,0)",null]"#),
    ("frame[]", "{(1,1),(0,0);(3,3),(2,2)}", r#"["(1,1),(0,0)","(3,3),(2,2)"]"#),
    ("positive[]", "{1,2}", "[1,2]"),
    ("small_positive", "3", "3"),
    ("pair", r#"(,"")"#, r#""(,\"\")""#),
    ("pair[]", r#"{"(1,\"a b\")",NULL}"#, r#"["(1,\"a b\")",null]"#),
    ("int4range", "[1,1)", r#""empty""#),
    ("int4multirange", "{[1,2],[5,6]}", r#""{[1,3),[5,7)}""#),
    ("tstzrange", "[2024-01-01 01:00+01,)", r#""[\"2024-01-01 00:00:00+00\",)""#),
];

#[tokio::test]
async fn extreme_values_arrive_alike_and_are_written_back_unchanged() {
    let each = |part: fn(usize, &str, &str) -> String| -> String {
        EXTREMES.iter().enumerate().map(|(n, (kind, text, _))| part(n, kind, text)).collect()
    };
    let (db, wake) = writable(&format!(
        "create domain positive as int check (value > 0); create domain small_positive as positive check (value < 9);
         create domain boxes as box[]; create domain frame as box; create type pair as (a int, b text);
         create table item (id positive primary key {})",
        each(|n, kind, _| format!(", c{n} {kind}"))
    ))
    .await;
    let mut client = wake.subscriber().await;
    let literals = each(|_, _, text| format!(", $v${text}$v$"));
    db.run(&format!("insert into item values (1 {literals})")).await;
    let row = client.until("TXN").await["changes"][0]["post"].clone();
    for (n, (kind, _, json)) in EXTREMES.iter().enumerate() {
        assert_eq!(row[format!("c{n}")], serde_json::from_str::<Value>(json).unwrap(), "{kind}");
    }
    client.accepted(&[insert("item", merged(&row, json!({"id": 2})))]).await;
    let columns = each(|n, _, _| format!(", c{n}"));
    let versions = format!("select count(distinct row(0 {columns})::text) from item");
    assert_eq!(db.value(&versions).await, 1);
    assert_eq!(wake.subscriber().await.rows("item"), client.rows("item"));
}

#[tokio::test]
async fn a_row_that_crosses_a_filter_shows_only_its_image_inside() {
    let (db, wake) = read_only(&format!(
        "{NOTE}; insert into note values (1, 'mine'), (2, 'theirs'), (3, 'theirs')"
    ))
    .await;
    let subsets = json!([{"table": "note", "where": "body = 'mine'"}]);
    let mut client = wake.visitor().await.subscribed(json!({"subsets": subsets})).await;
    db.run(
        "update note set body = 'theirs' where id = 1; update note set body = 'mine' where id = 2;
         delete from note where id = 3",
    )
    .await;
    assert_eq!(
        client.until("TXN").await["changes"],
        json!([
            {"type": "DELETE", "table": "note", "prior": {"id": 1, "body": "mine"}},
            {"type": "INSERT", "table": "note", "post": {"id": 2, "body": "mine"}},
        ])
    );
    assert!(!client.heard("theirs"));
}

/// Whether each holds for the one row of the test.
const COMPARISONS: &[(&str, bool)] = &[
    ("absent = 1 or true", true),
    ("not (absent = 1)", false),
    ("id not in (2, null)", false),
    ("not (absent = 1 and false)", true),
    ("padded = 'ab'", true),
    ("padded like 'ab'", false),
    ("rank < 'high'", true),
    ("nan = 'NaN' and nan > 'Infinity'", true),
    ("numeric_nan > 1e100", true),
    ("one = 1.00", true),
    ("negative_zero = 0", true),
    ("tenth = 0.1", false),
    ("tenth = '0.1'", true),
    ("span = '24 hours'", true),
    ("token = 'A0EEBC999C0B4EF8BB6D6BB9BD380A11'", true),
    (r#"doc = '{"a": 1}'"#, true),
    ("small < 'B'", false),
    ("accented ilike 'é'", false),
    ("accented collate icu ilike 'é'", true),
    ("replacement < '😀'", true),
    ("json_null is null", false),
    ("json_null = 'null'", true),
    ("sql_null is null", true),
];

#[tokio::test]
async fn a_comparison_means_the_same_in_the_stream_as_in_postgres_or_is_queried() {
    let (db, wake) = read_only(
        r#"create extension citext; create type rank as enum ('low', 'high');
           create collation icu (provider = icu, locale = 'en');
           create table sample as select 1 as id, null::int as absent, 'ab'::char(4) as padded, 'low'::rank,
               'NaN'::float8 as nan, 'NaN'::numeric as numeric_nan, 1.0 as one, '-0'::float8 as negative_zero,
               0.1::float4 as tenth, interval '1 day' as span, 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid as token,
               '{"a": 1.0}'::jsonb as doc, 'a' as small, 'É' as accented, U&'\FFFD' as replacement,
               'null'::jsonb as json_null, null::jsonb as sql_null, 'A@x'::citext as email;
           create table item (like sample, primary key (id))"#,
    )
    .await;
    let queried = ["email = 'a@X'", "small collate icu < 'B'"];
    let conditions = COMPARISONS.iter().map(|(sql, _)| *sql).chain(queried);
    let subsets = conditions.map(|sql| json!({"id": sql, "table": "item", "where": sql}));
    let request = json!({"subsets": Value::from_iter(subsets)});
    let mut streamed = wake.visitor().await.subscribed(request.clone()).await;
    db.run("insert into item table sample").await;
    streamed.subscribe(request.clone()).await;
    for client in [streamed, wake.visitor().await.subscribed(request).await] {
        for (sql, holds) in COMPARISONS {
            assert_eq!(client.rows(sql).len(), usize::from(*holds), "{sql}");
        }
        assert_eq!(queried.map(|sql| client.rows(sql).len()), [1, 1]);
        for reset in client.all("RESET") {
            assert!(
                reset["follow"] == "streamed" || queried.iter().any(|sql| reset["subset"] == *sql)
            );
        }
        assert!(client.resets().iter().all(|reason| reason == "new"));
    }
}
