//! The digest of a tree, whose JSON can be a hundred times as long as its text.

use aws_lc_rs::digest::{Context, SHA256};
use std::io::{self, BufWriter, Write};

struct Hashing<'a>(&'a mut Context);

/// What [`crate::access::short_digest_of`] gives, without holding the JSON.
pub fn streamed_digest_of(value: &impl serde::Serialize) -> u64 {
    let mut context = Context::new(&SHA256);
    // Dropping the writer flushes it.
    serde_json::to_writer(BufWriter::new(Hashing(&mut context)), value)
        .expect("only string keys are hashed");
    bytes::Buf::get_u64(&mut context.finish().as_ref())
}

impl Write for Hashing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
