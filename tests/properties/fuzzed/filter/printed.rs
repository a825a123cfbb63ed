//! Reads the SQL that would go to Postgres, and guesses what Postgres would say of a constant.

use pgwake::filter::{Answers, Question};
use std::sync::Arc;

/// Name, OID, the array's OID, and a value.
const TYPES: [(&str, u32, u32, &str); 21] = [
    ("bool", 16, 1000, "t"),
    ("int2", 21, 1005, "1"),
    ("int4", 23, 1007, "1"),
    ("int8", 20, 1016, "1"),
    ("numeric", 1700, 1231, "1.5"),
    ("float4", 700, 1021, "0.1"),
    ("float8", 701, 1022, "0"),
    ("text", 25, 1009, "ann"),
    ("varchar", 1043, 1015, "a"),
    ("bpchar", 1042, 1014, "a"),
    ("name", 19, 1003, "a"),
    ("uuid", 2950, 2951, "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("date", 1082, 1182, "2024-01-01"),
    ("timestamp", 1114, 1115, "infinity"),
    ("timestamptz", 1184, 1185, "infinity"),
    ("time", 1083, 1183, "24:00:00"),
    ("timetz", 1266, 1270, "12:00:00+00"),
    ("interval", 1186, 1187, "24:00:00"),
    ("jsonb", 3802, 3807, "1"),
    ("json", 114, 199, "1"),
    ("?.?", 20_000, 20_001, "low"),
];

const WORDS: &str = "all and any array case cidr bytea coalesce collate count counted current_setting \
    distinct element else end exists false from greatest in inet is jsonpath least not null nullif only \
    operator or pg_catalog scalar select then true union unnest when where";

/// The SQL with `'` for each string and `?` for each quoted name, and the strings.
fn split(sql: &str) -> (String, Vec<String>) {
    let (mut outside, mut strings, mut letters) = (String::new(), vec![], sql.chars().peekable());
    while let Some(quote) = letters.next() {
        if quote != '\'' && quote != '"' {
            outside.push(quote);
            continue;
        }
        let has_escapes = quote == '\'' && outside.ends_with(" E");
        outside.truncate(outside.len() - 2 * usize::from(has_escapes));
        let mut text = String::new();
        loop {
            text.push(match letters.next().expect("a quote is left open") {
                '\\' if has_escapes => letters.next().unwrap(),
                next if next == quote && letters.next_if_eq(&quote).is_none() => break,
                next => next,
            });
        }
        outside.push(if quote == '"' { '?' } else { quote });
        strings.extend((quote == '\'').then_some(text));
    }
    (outside, strings)
}

/// Outside of quotes, there are only numbers, operators and words of our own.
pub fn assert_is_inert(sql: &str) {
    let (outside, _) = split(sql);
    assert!(outside.is_ascii() && !sql.contains('\0'), "{sql}");
    assert!(![";", "--", "/*", "\\", "$$"].iter().any(|it| outside.contains(it)), "{sql}");
    assert_eq!(outside.matches('(').count(), outside.matches(')').count(), "{sql}");
    for word in outside.split(|it: char| !it.is_ascii_alphanumeric() && it != '_') {
        let is_known = word.bytes().all(|it| b"r0123456789_eE".contains(&it))
            || WORDS.split(' ').chain(TYPES.map(|it| it.0)).any(|it| it == word);
        assert!(is_known, "{word} in {sql}");
    }
}

pub fn answer(question: Question, answers: &mut Answers) {
    let text = match &question {
        Question::TypeOf(sql) => Some(guess(sql).0.to_string()),
        Question::ValueOf(sql) => guess(sql).1,
        Question::CaseMap(collation) => {
            let map = r#"{"lowered": {"A": "a", "Α": "α", "Σ": "σ", "İ": "i̇"}, "cased": ["a", "Α"],
                          "ignorable": ["."], "is_start_cased": false, "needs_context": false}"#;
            let map = Arc::new(serde_json::from_str(map).unwrap());
            return assert!(answers.case_maps.insert(collation.oid, map).is_none(), "asked twice");
        }
    };
    assert!(answers.constants.insert(question, Ok(text)).is_none(), "asked twice");
}

/// The type is that of a cast at its end, and the value is its literals. That is right for the
/// constants that seeds have, and for others it is at least the same each time.
fn guess(sql: &str) -> (u32, Option<String>) {
    assert_is_inert(sql);
    let (outside, strings) = split(sql);
    let cast = outside.rsplit_once("::").map(|(_, cast)| cast).filter(|it| !it.contains(' '));
    let bare = outside.trim_start_matches('(').split([')', ':']).next().unwrap_or_default();
    let name = match cast
        .and_then(|it| it.trim_start_matches("pg_catalog.").split(['(', '[', ')']).next())
    {
        Some(name) => name,
        None if outside.ends_with(" is null)") || outside.starts_with("(not ") => "bool",
        None if !strings.is_empty() => "text",
        None if outside.contains(|it: char| it.is_ascii_digit()) => "int4",
        None => "bool",
    };
    let (name, oid, array_oid, sample) = *TYPES.iter().find(|it| it.0 == name).unwrap_or(&TYPES[7]);
    let is_array = cast.map_or(bare.starts_with("array"), |cast| cast.contains("[]"));
    let value = match (bare, strings.as_slice()) {
        ("null", _) if outside.ends_with(" is null)") => Some("t".into()),
        ("null", _) => None,
        ("true" | "false", _) => Some(bare[..1].into()),
        ("'", [json]) if name == "jsonb" => {
            serde_json::from_str::<serde_json::Value>(json).ok().map(|it| it.to_string())
        }
        ("'", [text]) => Some(text.clone()),
        _ if is_array => Some(format!("{{{sample},NULL}}")),
        _ if bare.parse::<f64>().is_ok() => Some(bare.into()),
        _ => Some(sample.into()),
    };
    (if is_array { array_oid } else { oid }, value)
}
