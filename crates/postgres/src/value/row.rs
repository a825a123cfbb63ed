//! A row of text values to one JSON object.

use super::{Encoding, Mismatch, push_json_string, to_json};

#[derive(Debug, thiserror::Error)]
pub enum RowError {
    #[error(transparent)]
    Mismatch(#[from] Mismatch),
    #[error("a row is past --max-row-bytes")]
    TooLarge,
}

/// Lets a row be refused before its JSON, which can be six times as long, has taken the memory.
#[inline]
pub fn require_room_for(text: &[u8], room: usize) -> Result<(), RowError> {
    if text.len() <= room / 6 {
        return Ok(());
    }
    let has_long_escape = |byte: &&u8| **byte < b' ' && !b"\x08\t\n\x0c\r".contains(byte);
    let least = text.len() + 5 * text.iter().filter(has_long_escape).count();
    if least <= room { Ok(()) } else { Err(RowError::TooLarge) }
}

pub struct RowEncoder {
    /// Each column's `"name":`, after the `{` or `,` that precedes it.
    columns: Vec<(Vec<u8>, Encoding)>,
}

impl RowEncoder {
    pub fn new<'a>(columns: impl IntoIterator<Item = (&'a str, &'a Encoding)>) -> RowEncoder {
        let columns = columns.into_iter().enumerate().map(|(index, (name, encoding))| {
            let mut label = vec![if index == 0 { b'{' } else { b',' }];
            push_json_string(name, &mut label);
            label.push(b':');
            (label, encoding.clone())
        });
        RowEncoder { columns: columns.collect() }
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    /// Call for each column in turn, then [`RowEncoder::finish`].
    pub fn push(
        &self,
        column: usize,
        text: Option<&[u8]>,
        out: &mut Vec<u8>,
    ) -> Result<(), Mismatch> {
        let (label, encoding) = self.columns.get(column).ok_or(Mismatch("fewer columns"))?;
        out.extend_from_slice(label);
        to_json(encoding, text, out)
    }

    pub fn finish(&self, columns_pushed: usize, out: &mut Vec<u8>) -> Result<(), Mismatch> {
        if columns_pushed != self.width() || columns_pushed == 0 {
            return Err(Mismatch("more columns"));
        }
        out.push(b'}');
        Ok(())
    }
}
