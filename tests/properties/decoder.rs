use crate::{Damage, fuzzed, seeded};
use bytes::BufMut;
use pgwake::catalog::TableOid;
use pgwake::protocol::Request;
use pgwake::replication::pgoutput::{Datum, Message, Relation, decode};
use proptest::collection::vec;
use proptest::prelude::*;

/// `None` is NULL, and `Some(None)` an unchanged value.
type Values = Vec<Option<Option<Vec<u8>>>>;

fn values() -> impl Strategy<Value = Values> {
    vec(any::<Option<Option<Vec<u8>>>>(), 0..6)
}

fn datums(values: &Values) -> Vec<Datum<'_>> {
    values
        .iter()
        .map(|value| {
            value
                .as_ref()
                .map_or(Datum::Null, |text| text.as_deref().map_or(Datum::Unchanged, Datum::Text))
        })
        .collect()
}

fn update(table: u32, label: u8, prior: &Values, post: &Values) -> Vec<u8> {
    let mut bytes = vec![b'U'];
    bytes.put_u32(table);
    for (label, row) in [(label, prior), (b'N', post)] {
        bytes.put_u8(label);
        bytes.put_u16(row.len() as u16);
        for datum in datums(row) {
            match datum {
                Datum::Null => bytes.put_u8(b'n'),
                Datum::Unchanged => bytes.put_u8(b'u'),
                Datum::Text(text) => {
                    bytes.extend([b"t", &(text.len() as u32).to_be_bytes()[..], text].concat())
                }
            }
        }
    }
    bytes
}

fn relation() -> impl Strategy<Value = (Relation, Vec<u8>)> {
    let name = || "[^\0]{0,8}";
    (any::<(u32, bool)>(), name(), name(), vec((name(), any::<u32>(), any::<i32>()), 0..5))
        .prop_map(|((oid, identity_is_full), schema, name, columns)| {
            let mut bytes = vec![b'R'];
            bytes.put_u32(oid);
            bytes.extend(
                format!("{schema}\0{name}\0{}", if identity_is_full { 'f' } else { 'd' }).bytes(),
            );
            bytes.put_u16(columns.len() as u16);
            for (name, type_oid, modifier) in &columns {
                bytes.extend(format!("\x01{name}\0").bytes());
                bytes.put_u32(*type_oid);
                bytes.put_i32(*modifier);
            }
            (Relation { oid: TableOid(oid), schema, name, identity_is_full, columns }, bytes)
        })
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn an_update_decodes_to_what_was_sent(oid: u32, is_whole: bool, before in values(), after in values()) {
        let bytes = update(oid, if is_whole { b'O' } else { b'K' }, &before, &after);
        let Ok(Message::Update { table, prior, post }) = decode(&bytes) else { panic!("not an update") };
        prop_assert_eq!(table, TableOid(oid));
        prop_assert_eq!(prior.map(Vec::from_iter), is_whole.then(|| datums(&before)));
        prop_assert_eq!(Vec::from_iter(post), datums(&after));
    }

    #[test]
    fn a_relation_decodes_to_what_was_sent((relation, bytes) in relation()) {
        prop_assert_eq!(decode(&bytes), Ok(Message::Relation(relation)));
    }

    #[test]
    fn a_message_that_is_short_or_long_is_an_error((_, relation) in relation(), row in values()) {
        for bytes in [relation, update(1, b'O', &row, &row)] {
            fuzzed::pgoutput::check(&bytes);
            prop_assert!((0..bytes.len()).all(|length| decode(&bytes[..length]).is_err()));
            prop_assert!(decode(&[&bytes[..], b"x"].concat()).is_err());
        }
    }

    #[test]
    fn whatever_damaged_bytes_decode_to_is_all_that_they_hold(
        kind in prop::sample::select(&b"BCRIUDTUUU"[..]), row in values(), damage in Damage::strategy(),
    ) {
        let mut bytes = update(1, b'O', &row, &row);
        bytes[0] = kind;
        let bytes = damage.applied_to(bytes);
        fuzzed::pgoutput::check(&bytes);
        if let Ok(Message::Update { table, prior: Some(prior), post }) = decode(&bytes) {
            let owned = |datum| match datum {
                Datum::Null => None,
                Datum::Unchanged => Some(None),
                Datum::Text(text) => Some(Some(text.to_vec())),
            };
            prop_assert_eq!(update(table.0, b'O', &prior.map(owned).collect(), &post.map(owned).collect()), bytes);
        }
    }

    #[test]
    fn a_damaged_request_is_refused_or_still_json(damage in Damage::strategy()) {
        let frame = br#"{"type":"TXN","payload":{"id":"79cd28e5-b6e4-42a6-9da6-b605a701e1de","changes":[{"type":"INSERT","table":"t","post":{"a":[1]}}]}}"#;
        let frame = String::from_utf8_lossy(&damage.applied_to(frame.to_vec())).into_owned();
        if let Ok(Request::Txn(write)) = Request::parse(&frame, 1) {
            prop_assert!(serde_json::from_str::<serde::de::IgnoredAny>(&frame).is_ok());
            prop_assert!(write.changes(10).map_or_else(|rejected| rejected.id == write.id, |changes| changes.len() == 1));
        }
    }
}
