//! The input is one message.

use pgwake::replication::pgoutput::{Datum, Message, Tuple, decode};

pub fn check(input: &[u8]) {
    let message = match decode(input) {
        Ok(Message::Unneeded) | Err(_) => return,
        Ok(message) => message,
    };
    assert!(decode(&input[..input.len() - 1]).is_err(), "it decodes without its last byte");
    assert!(decode(&[input, b"n"].concat()).is_err(), "it decodes with a byte to spare");

    // What was decoded is written out again, and must be the input's start and end.
    let (start, end) = match message {
        Message::Begin { commit_start, short_xid, .. } => {
            (commit_start.0.to_be_bytes().to_vec(), short_xid.to_be_bytes().to_vec())
        }
        Message::Commit { end } => return assert_eq!(input[10..18], end.0.to_be_bytes()),
        Message::Relation(it) => {
            let names = format!("{}\0{}\0", it.schema, it.name);
            let columns = it.columns.iter().map(|(name, ..)| name.len() + 10);
            assert_eq!(input.len(), 8 + names.len() + columns.sum::<usize>());
            let last = it.columns.last().map_or(Vec::new(), |(name, type_oid, modifier)| {
                [name.as_bytes(), b"\0", &type_oid.to_be_bytes(), &modifier.to_be_bytes()].concat()
            });
            ([&it.oid.0.to_be_bytes(), names.as_bytes()].concat(), last)
        }
        Message::Insert { table, post } => (table.0.to_be_bytes().to_vec(), row(b'N', Some(post))),
        Message::Update { table, prior, post } => {
            ([&table.0.to_be_bytes()[..], &row(b'O', prior)].concat(), row(b'N', Some(post)))
        }
        Message::Delete { table, prior } => (table.0.to_be_bytes().to_vec(), row(b'O', prior)),
        Message::Truncate { tables } => (
            (tables.len() as u32).to_be_bytes().to_vec(),
            tables.iter().flat_map(|table| table.0.to_be_bytes()).collect(),
        ),
        Message::Unneeded => return,
    };
    assert!(input[1..].starts_with(&start) && input.ends_with(&end));
}

fn row(label: u8, tuple: Option<Tuple<'_>>) -> Vec<u8> {
    let Some(tuple) = tuple else { return Vec::new() };
    let datums = tuple.flat_map(|datum| match datum {
        Datum::Null => vec![b'n'],
        Datum::Unchanged => vec![b'u'],
        Datum::Text(text) => [b"t", &(text.len() as u32).to_be_bytes()[..], text].concat(),
    });
    [label].into_iter().chain((tuple.count() as u16).to_be_bytes()).chain(datums).collect()
}
