//! A small catalog, and the rows of its tables.

use pgwake::catalog::{Catalog, Table, row_encoder};
use pgwake::log::Row;
use serde_json::{Value, json};
use std::sync::LazyLock;

/// Name, type, encoding as in [`super::super::values`], and a value for each of two rows.
type Columns = &'static [(&'static str, u32, u8, [&'static str; 2])];

const ITEM: Columns = &[
    ("id", 23, b'n', ["1", "2"]),
    ("owner", 25, b't', ["ann", "bob"]),
    ("secret", 25, b't', ["a", "b"]),
    ("flag", 16, b'b', ["t", "f"]),
    ("small", 21, b'n', ["0", "-32768"]),
    ("big", 20, b'd', ["2", "-9223372036854775808"]),
    ("price", 1700, b'd', ["1.50", "NaN"]),
    ("f4", 700, b'n', ["0.1", "-Infinity"]),
    ("f8", 701, b'n', ["-0", "1e+300"]),
    ("word", 25, b't', ["1", "ΑΣ%_\\"]),
    ("name", 1043, b't', ["a", "2024-02-29 23:59:59.5-08"]),
    ("code", 1042, b't', ["a   ", "    "]),
    ("ref", 2950, b't', ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", NIL]),
    ("mood", 20_000, b't', ["low", "high"]),
    ("qty", 20_002, b'n', ["1", "2147483647"]),
    ("day", 1082, b't', ["2024-01-01", "4714-11-24 BC"]),
    ("stamp", 1114, b'm', ["294276-12-31 23:59:59.999999", "-infinity"]),
    ("at", 1184, b'm', ["2024-01-01 00:00:00+00", "infinity"]),
    ("clock", 1083, b't', ["12:00:00.5", "24:00:00"]),
    ("zoned", 1266, b't', ["12:00:00+00", "24:00:00-15:59:59"]),
    ("span", 1186, b't', ["1 day", "-178000000 years +1 day -00:00:00.000001"]),
    ("tags", 1009, b'T', ["{a,NULL}", "{}"]),
    ("nums", 1007, b'N', ["{1,2}", "{{3},{NULL}}"]),
    ("doc", 3802, b'j', [r#"{"a": [1.0, {"b": "c"}], "n": 1}"#, "null"]),
    ("place", 600, b't', ["(0,0)", "(1,1)"]),
];
const SEAT: Columns = &[
    ("id", 23, b'n', ["1", "2"]),
    ("item", 20, b'd', ["1", "2"]),
    ("person", 25, b't', ["ann", "1"]),
    ("nums", 1007, b'N', ["{2}", "{1,NULL}"]),
];
const NIL: &str = "00000000-0000-0000-0000-000000000000";
const TABLES: [(&str, Columns); 4] =
    [("item", ITEM), ("seat", SEAT), ("crew", SEAT), ("hidden", SEAT)];

pub static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    let tables = Value::from_iter((0..).zip(TABLES).map(table));
    serde_json::from_value(json!({"tables": tables, "library": library()})).unwrap()
});

fn table((oid, (name, columns)): (u32, (&str, Columns))) -> Value {
    let readable = Value::from_iter(columns.iter().map(|it| it.0).filter(|it| *it != "secret"));
    let columns = columns.iter().map(|(name, type_oid, letter, _)| {
        json!({
            "name": name, "type_oid": type_oid, "type_modifier": -1, "type_name": "a type",
            "encoding": super::super::values::encoding(*letter),
            "collation": match type_oid { 25 | 1009 | 1042 => 100, 1043 => 950, _ => 0 },
            "is_composite": false, "nullable": true, "generated": false, "cascades": false,
        })
    });
    // The binder puts an inner table's policies into each subquery that reads it.
    let policy = json!({"oid": 1, "name": "own", "version": "1", "is_permissive": true, "condition": "id > 1"});
    let policies = if name == "crew" { json!([[policy]]) } else { json!([]) };
    json!({
        "oid": oid, "schema": "public", "relation": name, "columns": Value::from_iter(columns),
        "key": ["id"], "key_operators": ["="], "key_constraints": [], "key_follows": [],
        "partitioned": false, "partitions": [], "whole_priors": true, "writable": false,
        "exposed": name != "hidden", "has_heirs": false, "restricts_server": false,
        "enrolment": "1", "revision": "1", "rules": {"version": 1, "content": 1},
        "grants": {"member": {"may_use_schema": true, "readable": readable, "policies": policies}},
    })
}

fn library() -> Value {
    let collation = |oid: u32, name: &str| {
        json!({
            "oid": oid, "schema": "pg_catalog", "name": name, "is_deterministic": name != "blind",
            "orders_by_bytes": name == "C", "folds_only_ascii": name == "C",
        })
    };
    let user_type = |oid: u32, name: &str, base: Value, labels: &[&str]| {
        json!({
            "oid": oid, "array_oid": oid + 1, "schema": "public", "name": name, "base": base,
            "collation": 0, "labels": labels,
            "checks": Vec::from_iter((name == "positive").then_some("(VALUE > 0)")),
        })
    };
    let routine = |oid: u32, name: &str, inputs: Value, output: u32, body: &str| {
        json!({
            "oid": oid, "schema": "public", "name": name, "version": "1", "language": "sql",
            "body": body, "is_parsed": false, "inputs": inputs,
            "outputs": [{"type_oid": output, "type_name": "a type"}], "returns_set": name == "mine",
            "is_strict": false, "is_variadic": false, "settings": [], "executors": ["member"],
        })
    };
    let inputs = json!([
        {"name": "n", "type_oid": 23, "type_name": "integer"},
        {"name": "who", "type_oid": 25, "type_name": "text", "default": "'ann'::text"},
    ]);
    let builtin = |returns_set: bool| json!({"is_immutable": true, "returns_set": returns_set});
    json!({
        "search_path": "\"$user\", public", "encoding": "UTF8",
        "roles": {"member": {"schemas": ["pg_catalog", "public"], "is_assumable": true}},
        "namesakes": [], "settings": [], "casts": [], "operators": [],
        "types": [
            user_type(20_000, "mood", Value::Null, &["low", "high"]),
            user_type(20_002, "quantity", json!([23, -1]), &[]),
            user_type(20_006, "positive", json!([23, -1]), &[]),
        ],
        "collations": [collation(100, "default"), collation(950, "C"), collation(20_004, "blind")],
        "routines": [
            routine(1, "allowed", inputs, 16, "select n = 1"),
            routine(2, "mine", json!([]), 20, "select item from seat"),
            routine(3, "me", json!([]), 25, "select current_setting('request.jwt.claims')::jsonb ->> 'sub'"),
        ],
        "builtins": {
            "md5": builtin(false), "lower": builtin(false), "unnest": builtin(true),
            "jsonb_array_elements_text": builtin(true),
        },
    })
}

/// Two rows of samples, one of nulls, and one with `cell` as its `word` and, if it can be, its `doc`.
pub fn rows(table: &Table, cell: &str) -> Vec<Vec<u8>> {
    let encoder = row_encoder(table.columns.iter().map(AsRef::as_ref));
    let doc = serde_json::from_str::<Value>(cell).ok().map(|doc| doc.to_string());
    let row = |index: usize| {
        let values =
            TABLES[table.oid.0 as usize].1.iter().map(|(name, .., samples)| match (index, *name) {
                (2, "id") => Some("3"),
                (2, _) => None,
                (3, "word") => Some(cell),
                (3, "doc") => doc.as_deref(),
                _ => Some(samples[index % 2]),
            });
        let mut bytes = Vec::new();
        Row::write(&encoder, values.map(|value| value.map(str::as_bytes)), &mut bytes).unwrap();
        bytes
    };
    (0..4).map(row).collect()
}
