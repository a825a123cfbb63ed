//! The input is a letter for each column's encoding, a space, and the rest: taken as a line of
//! `COPY`, and as values with `|` between them.

use super::is_one_line_of_json;
use super::values::encoding;
use pgwake::log::Row;
use pgwake::postgres::value::RowEncoder;
use pgwake::snapshot::CopyDecoder;

pub fn check(input: &[u8]) {
    let Some(space) = input.iter().take(9).position(|byte| *byte == b' ') else { return };
    let (letters, rest) = (&input[..space], &input[space + 1..]);
    let columns = Vec::from_iter((0..space).map(|n| (format!("c\"{n}"), encoding(letters[n]))));
    let encoder = || RowEncoder::new(columns.iter().map(|(name, it)| (name.as_str(), it)));
    let mut decoder = CopyDecoder::new(encoder());

    assert!(decoder.decode(rest).ok().is_none_or(is_one_line_of_json));

    let values = rest.split(|byte| *byte == b'|').map(|value| (value != b"-").then_some(value));
    let mut logged = Vec::new();
    let streamed = Row::write(&encoder(), values.clone(), &mut logged).ok();
    let streamed = streamed.map(|()| Row::read(&mut logged.as_slice()).unwrap());
    if let Some(row) = streamed {
        assert_eq!(row.fields().count(), columns.len());
        assert!(row.fields().all(|field| is_one_line_of_json(&[b"{", field, b"}"].concat())));
    }
    let streamed = streamed.map(Row::to_json);
    let mut line = Vec::from_iter(values.map(field)).join(&b'\t');
    line.push(b'\n');
    assert_eq!(
        decoder.decode(&line).ok(),
        streamed.as_deref(),
        "a snapshot differs from the stream"
    );
}

/// As `COPY` writes it.
pub fn field(value: Option<&[u8]>) -> Vec<u8> {
    let Some(value) = value else { return b"\\N".to_vec() };
    let escaped = |byte: &u8| match b"\\\x08\x0c\n\r\t\x0b".iter().position(|it| it == byte) {
        Some(place) => vec![b'\\', b"\\bfnrtv"[place]],
        None => vec![*byte],
    };
    value.iter().flat_map(escaped).collect()
}
