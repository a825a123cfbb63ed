//! Frames that wait until what they belong to is whole: in memory while they are few, then in a
//! file without a name.

use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::Path;
use tempfile::SpooledTempFile;

const IN_MEMORY_BYTES: usize = 256 << 10;

pub struct Spool {
    file: SpooledTempFile,
    pub bytes: usize,
}

impl Spool {
    pub fn new(folder: &Path) -> Spool {
        Spool { file: tempfile::spooled_tempfile_in(IN_MEMORY_BYTES, folder), bytes: 0 }
    }

    /// JSON has no NUL in it.
    pub fn push(&mut self, json: &str) -> io::Result<()> {
        self.bytes += json.len();
        self.file.write_all(json.as_bytes())?;
        self.file.write_all(&[0])
    }

    pub fn frames(mut self) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
        self.file.rewind()?;
        Ok(BufReader::with_capacity(IN_MEMORY_BYTES, self.file).split(0))
    }
}
