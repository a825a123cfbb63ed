//! Digests of values' JSON. They are the same on every instance and in every release, since handles and
//! the ledger hold them.

use aws_lc_rs::digest::{Context, Digest, SHA256};
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, BufWriter, Write};
use std::sync::LazyLock;

struct Hashing<'a>(&'a mut Context);

/// It does not hold the JSON, which for a tree can be a hundred times as long as the tree's text.
pub fn digest_of(value: &impl serde::Serialize) -> Digest {
    let mut context = Context::new(&SHA256);
    // Dropping the writer flushes it.
    serde_json::to_writer(BufWriter::new(Hashing(&mut context)), value)
        .expect("only string keys are hashed");
    context.finish()
}

pub fn short_digest_of(value: &impl serde::Serialize) -> u64 {
    bytes::Buf::get_u64(&mut digest_of(value).as_ref())
}

/// It fits a JavaScript number.
pub fn short_hash(value: &impl serde::Serialize) -> u64 {
    digest_of(value).as_ref()[..6].iter().fold(0, |hash, byte| hash << 8 | u64::from(*byte))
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

/// Names a value within this process. Its keys are secret, so no one can make two names agree.
pub fn identity_of(value: &impl Hash) -> u128 {
    static HASHERS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
    let [high, low] = HASHERS.each_ref().map(|hasher| u128::from(hasher.hash_one(value)));
    high << 64 | low
}
