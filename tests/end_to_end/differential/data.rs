//! Values at the edges of their types, and transactions that write them.

use fastrand::Rng;

pub const PEOPLE: [&str; 3] = ["ann", "bob", "Cy"];
pub const ROWS: i32 = 14;

pub const SMALL: &[&str] = &["0", "1", "2", "3", "-1", "32767"];
pub const BIG: &[&str] =
    &["0", "1", "2", "16777217", "9007199254740993", "9007199254740992", "-9223372036854775808"];
pub const DECIMALS: &[&str] =
    &["0", "1", "1.0", "1.10", "1.1", "0.1", "2.5", "-0.5", "1.005", "3.50", "16777216"];
pub const WIDE: &[&str] = &[
    "NaN",
    "Infinity",
    "-Infinity",
    "-0",
    "0.1",
    "1",
    "2.5",
    "1.1",
    "1e30",
    "1e-7",
    "16777216",
    "9007199254740992",
];
pub const WORDS: &[&str] = &[
    "", "a", "A", "ab", "ab ", "Ab", "abc", "B", "it's", "a%", "a_c", "a\\", "É", "é", "ß", "İ",
    "ı", "ΑΣ", "ας", "Σ.", "ǅ", "😀", "\u{fffd}", "ann", "1",
];
pub const UUIDS: &[&str] = &[
    "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "A0EEBC999C0B4EF8BB6D6BB9BD380A11",
    "00000000-0000-0000-0000-000000000000",
    "ffffffff-0000-0000-0000-000000000001",
];
pub const MOODS: &[&str] = &["low", "fine", "High"];
pub const MOMENTS: &[&str] = &[
    "2024-01-01",
    "2024-01-01 00:00:00.000001",
    "2024-01-01 02:00+02",
    "2023-12-31 23:59:59.5",
    "2024-02-29 12:00-05:30",
    "0044-03-15 BC",
    "0001-01-01",
    "12024-01-01 01:00",
    "infinity",
    "-infinity",
];
pub const TIMES: &[&str] =
    &["00:00", "12:00", "12:00+02", "10:00+00", "23:59:59.999999", "24:00", "01:00-11:30"];
pub const SPANS: &[&str] = &[
    "0",
    "1 day",
    "24 hours",
    "1 mon",
    "30 days",
    "-1 day +2 hours",
    "1 year -3 mons",
    "-0.5 seconds",
    "1000 hours",
];
pub const DOCS: &[&str] = &[
    "null",
    "1",
    "1.0",
    "\"a\"",
    "true",
    "[]",
    "{}",
    "[1, \"a\", [2, 3], {\"k\": 1}]",
    "[\"ann\", null]",
    "[[2]]",
    "{\"k\": \"v\"}",
    "{\"k\": 1.00}",
    "{\"k\": 1}",
    "{\"k\": null}",
    "{\"k\": \"a\\\"1.0\", \"ann\": 10}",
    "{\"k\": {\"j\": [1, 2]}, \"é\": 0}",
    "{\"k\": {\"j\": [2]}}",
    "{\"k\": [1, 2]}",
];
const DIGITS: &[&str] = &["0", "1", " 1 ", "+2", "003", "-1"];
const ISO: &[&str] = &[
    "2024-01-01",
    "2024-01-01T02:00:00+02:00",
    "2023-12-31 23:59:59.5Z",
    "2024-03-01T00:30:00+01",
    "Jan 1 2024",
];
const FACTS: &[&str] =
    &["{\"n\": 1, \"b\": true}", "{\"n\": 2.5, \"b\": false}", "{\"n\": 3}", "{}"];

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// The text of an array, which may be empty, hold a null or have two dimensions.
pub fn array(rng: &mut Rng, pool: &[&str]) -> String {
    let element = |rng: &mut Rng| match rng.u8(..8) {
        0 => "NULL".to_owned(),
        _ => format!("\"{}\"", pick(rng, &pool[..pool.len().min(7)]).replace('\\', "\\\\")),
    };
    match rng.u8(..8) {
        0 => format!("{{{{{}}},{{{}}}}}", element(rng), element(rng)),
        1 => format!("[0:0]={{{}}}", element(rng)),
        _ => format!("{{{}}}", Vec::from_iter((0..rng.u8(..4)).map(|_| element(rng))).join(",")),
    }
}

fn columns(table: &str) -> &'static [&'static str] {
    match table {
        "item" => &[
            "project", "owner", "flag", "small", "n", "big", "price", "cost", "f4", "f8", "qty",
            "word", "name", "code", "plain", "label", "digits", "iso", "ref", "pass", "mood",
            "day", "stamp", "at", "born", "clock", "zoned", "span", "tags", "nums", "moods",
            "refs", "codes", "doc", "facts",
        ],
        "project" => &["org", "is_public", "title"],
        "seat" => &["person", "project", "rank", "level"],
        "crew" => &["person", "team"],
        "staffing" => &["team", "project"],
        _ => &["org", "is_admin", "projects"],
    }
}

fn value(rng: &mut Rng, column: &str) -> String {
    const FEW: &[&str] = &["1", "2", "3", "4"];
    let pool = match column {
        _ if rng.u8(..8) == 0 => return "null".into(),
        "tags" | "codes" => return quoted(&array(rng, WORDS)),
        "nums" | "projects" => return quoted(&array(rng, FEW)),
        "moods" => return quoted(&array(rng, MOODS)),
        "refs" => return quoted(&array(rng, UUIDS)),
        "project" | "team" | "level" => FEW,
        "org" => &FEW[..2],
        "owner" | "person" => &PEOPLE,
        "rank" => &["admin", "guest"],
        "flag" | "is_public" | "is_admin" => &["true", "false", "false"],
        "small" | "n" | "qty" => SMALL,
        "big" => BIG,
        "cost" => &DECIMALS[..10],
        "price" | "f4" | "f8" => pick(rng, &[DECIMALS, WIDE]),
        "digits" => DIGITS,
        "iso" => &ISO[..if rng.u8(..10) == 0 { 5 } else { 4 }],
        "ref" | "pass" => UUIDS,
        "mood" => MOODS,
        "day" | "stamp" | "at" | "born" => MOMENTS,
        "clock" | "zoned" => TIMES,
        "span" => SPANS,
        "doc" => DOCS,
        "facts" => FACTS,
        _ => WORDS,
    };
    quoted(pick(rng, pool))
}

pub const TABLES: [&str; 6] = ["item", "project", "seat", "crew", "staffing", "profile"];

fn ids(table: &str) -> i32 {
    match table {
        "item" => ROWS,
        "profile" => PEOPLE.len() as i32,
        "project" => 4,
        _ => 6,
    }
}

/// `rev` tells the versions of a row apart.
pub fn upsert(rng: &mut Rng, table: &str, id: i32, rev: usize) -> String {
    let mut names = columns(table).to_vec();
    let mut values = Vec::from_iter(names.iter().map(|name| value(rng, name)));
    let is_rewritten = rng.bool();
    let changed = names.iter().filter(|_| is_rewritten || rng.u8(..3) == 0).chain(&["rev"]);
    let changed =
        Vec::from_iter(changed.map(|name| format!("{name} = excluded.{name}"))).join(", ");
    if table == "profile" {
        names.push("person");
        values.push(quoted(PEOPLE[id as usize - 1]));
    }
    let (names, values) = (names.join(", "), values.join(", "));
    format!(
        "insert into {table} (id, rev, {names}) values ({id}, {rev}, {values}) on conflict (id) do update set {changed};"
    )
}

pub fn first_rows(rng: &mut Rng) -> String {
    let mut sql = String::new();
    for table in TABLES {
        sql += &format!("delete from {table};");
        sql.extend((1..ids(table)).map(|id| upsert(rng, table, id, 0)));
    }
    sql
}

/// It writes no row twice, so every version that it makes is one that a query could see.
pub fn transaction(rng: &mut Rng, rev: usize) -> String {
    match rng.u8(..60) {
        0 => return format!("truncate {}", pick(rng, &TABLES)),
        1..=3 => {
            return format!(
                "update item set rev = {rev}, project = project % 4 + 1, flag = not flag"
            );
        }
        4..=5 => {
            return format!(
                "update item set rev = {rev}, id = -id where id = {} and not exists (select from item o where o.id = -item.id)",
                rng.i32(1..=ROWS)
            );
        }
        6..=7 => return format!("update seat set rev = {rev}, project = 5 - project"),
        _ => {}
    }
    let (mut sql, mut written) = (String::new(), Vec::new());
    let touches_others = rng.u8(..3) > 0;
    for _ in 0..rng.u8(1..8) {
        let table = if touches_others && rng.bool() {
            pick(rng, &["seat", "seat", "project", "crew", "staffing", "profile"])
        } else {
            "item"
        };
        let id = rng.i32(1..=ids(table));
        if !written.contains(&(table, id)) {
            written.push((table, id));
            sql += &if rng.u8(..5) == 0 {
                format!("delete from {table} where id = {id};")
            } else {
                upsert(rng, table, id, rev)
            };
        }
    }
    sql
}
