//! A line of `COPY … TO STDOUT` to a row's JSON. COPY prints values exactly as the stream does.

use crate::postgres::value::{RowEncoder, RowError, require_room_for};

pub struct CopyDecoder {
    encoder: RowEncoder,
    max_bytes: usize,
    json: Vec<u8>,
    unescaped: Vec<u8>,
}

impl CopyDecoder {
    pub fn new(encoder: RowEncoder) -> CopyDecoder {
        CopyDecoder { encoder, max_bytes: usize::MAX, json: Vec::new(), unescaped: Vec::new() }
    }

    /// It then refuses a row with more JSON than this.
    pub fn within(self, max_bytes: usize) -> CopyDecoder {
        CopyDecoder { max_bytes, ..self }
    }

    pub fn decode(&mut self, line: &[u8]) -> Result<&[u8], RowError> {
        self.json.clear();
        // With room for names and quotes, or the byte after a large value would double the buffer.
        self.json.reserve(line.len().min(self.max_bytes) + line.len() / 16);
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let (mut start, mut column) = (0, 0);
        for end in memchr::memchr_iter(b'\t', line).chain([line.len()]) {
            let text = match &line[start..end] {
                b"\\N" => None,
                field if field.contains(&b'\\') => Some(unescape(field, &mut self.unescaped)),
                field => Some(field),
            };
            let room = self.max_bytes.saturating_sub(self.json.len());
            require_room_for(text.unwrap_or_default(), room)?;
            self.encoder.push(column, text, &mut self.json)?;
            (start, column) = (end + 1, column + 1);
        }
        self.encoder.finish(column, &mut self.json)?;
        if self.json.len() <= self.max_bytes { Ok(&self.json) } else { Err(RowError::TooLarge) }
    }
}

/// COPY reads octal and hex escapes, but never writes them.
fn unescape<'a>(field: &[u8], out: &'a mut Vec<u8>) -> &'a [u8] {
    out.clear();
    let mut bytes = field.iter().copied();
    while let Some(byte) = bytes.next() {
        out.push(match byte {
            b'\\' => match bytes.next().unwrap_or(b'\\') {
                b'b' => 0x08,
                b'f' => 0x0c,
                b'n' => b'\n',
                b'r' => b'\r',
                b't' => b'\t',
                b'v' => 0x0b,
                itself => itself,
            },
            _ => byte,
        });
    }
    out
}
