//! Bytes for one connection. Large rows are not copied in: all connections point at the log's.

use crate::log::Block;
use bytes::Bytes;
use std::sync::Arc;

/// Less than this is quicker to copy than to send with a write of its own.
const MIN_SHARED_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Batch {
    pub own: Vec<u8>,
    /// Each goes before the byte of `own` at that place.
    shared: Vec<(usize, Bytes)>,
    shared_bytes: usize,
}

impl From<Vec<u8>> for Batch {
    fn from(own: Vec<u8>) -> Batch {
        Batch { own, ..Batch::default() }
    }
}

impl Batch {
    pub fn len(&self) -> usize {
        self.own.len() + self.shared_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn has_shared_rows(&self) -> bool {
        !self.shared.is_empty()
    }

    pub fn clear(&mut self) {
        self.own.clear();
        self.shared.clear();
        self.shared_bytes = 0;
    }

    /// `bytes` must be part of `block`, if there is one.
    #[inline]
    pub fn push_from(&mut self, block: Option<&Arc<Block>>, bytes: &[u8]) {
        match block.filter(|_| bytes.len() >= MIN_SHARED_BYTES) {
            Some(block) => self.push_shared(block.share(bytes)),
            None => self.own.extend_from_slice(bytes),
        }
    }

    fn push_shared(&mut self, bytes: Bytes) {
        self.shared_bytes += bytes.len();
        self.shared.push((self.own.len(), bytes));
    }

    #[inline]
    pub fn append(&mut self, other: &Batch) {
        let start = self.own.len();
        self.shared.extend(other.shared.iter().map(|(at, bytes)| (start + at, bytes.clone())));
        self.shared_bytes += other.shared_bytes;
        self.own.extend_from_slice(&other.own);
    }

    /// Together they are its bytes, in order.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let last = self.shared.last().map_or(0, |(at, _)| *at);
        let mut start = 0;
        let pairs = self.shared.iter().flat_map(move |(at, bytes)| {
            [&self.own[std::mem::replace(&mut start, *at)..*at], &bytes[..]]
        });
        pairs.chain([&self.own[last..]])
    }

    /// What is left of the piece that has the byte at `offset`. Empty at the end.
    #[inline]
    pub fn piece_from(&self, mut offset: usize) -> &[u8] {
        for piece in self.pieces() {
            if offset < piece.len() {
                return &piece[offset..];
            }
            offset -= piece.len();
        }
        &[]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_pieces_keep_their_places() {
        let mut frame = Batch::from(b"c".to_vec());
        frame.push_shared("de".into());
        frame.push_shared("f".into());
        frame.own.push(b'g');
        let mut batch = Batch::default();
        batch.push_shared("a".into());
        batch.own.push(b'b');
        batch.append(&frame);

        assert_eq!(Vec::from_iter(batch.pieces()).concat(), b"abcdefg");
        let rests = (0..=batch.len()).map(|offset| batch.piece_from(offset));
        assert!(rests.eq(["a", "bc", "c", "de", "e", "f", "g", ""].map(str::as_bytes)));
    }
}
