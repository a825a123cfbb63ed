//! Clients keep handles across an upgrade, so the digests in them must never change.

use crate::fuzzed::filter::compiled;
use pgwake::access::Selection;
use pgwake::digest::short_digest_of;
use pgwake::filter::Condition;
use pgwake::protocol::TableName;
use serde_json::value::RawValue;

/// The digest of this very JSON.
fn digest(json: &str) -> u64 {
    short_digest_of(&serde_json::from_str::<&RawValue>(json).unwrap())
}

#[test]
fn a_selection_keeps_its_digest() {
    let params = ["1", "[\"a\"]"].into_iter().collect();
    let selection = Selection {
        condition: Some(Condition { sql: "true".into(), params, max_depth: 64 }),
        columns: Some(["a", ""].into_iter().collect()),
        ..Selection::whole(TableName("t".into()))
    };
    let json = r#"{"table":"t","condition":{"sql":"true","params":["1","[\"a\"]"]},"columns":["a",""],"with_rows":true}"#;
    assert_eq!(short_digest_of(&selection), digest(json));
}

#[test]
fn a_rule_keeps_its_digest() {
    let (rule, _) = compiled(None, "id = 1", &[]).unwrap();
    let json = concat!(
        r#"[{"form":{"Origin":{"place":"`where`","version":""}},"args":[{"form":{"Operator":"="},"args":["#,
        r#"{"form":{"Column":{"range":0,"name":"id","kind":"Int4","collation":null,"is_composite":false}},"args":[]},"#,
        r#"{"form":{"Number":"1"},"args":[]}]}]},false]"#
    );
    assert_eq!(rule.condition_digest, digest(json));
}

#[test]
fn the_constraints_of_a_domain_are_in_no_digest() {
    let digests = |cast: &str| {
        let sql = format!("small::{cast} = 2::{cast}");
        let (rule, program) = compiled(None, &sql, &[]).unwrap();
        (rule.condition_digest, program.digest)
    };
    assert_eq!(digests("positive"), digests("int"));
}
