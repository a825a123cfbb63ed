//! Pieces that would take too much memory, in a file without a name.

use anyhow::{Context, Result};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

#[derive(Default)]
pub struct Scratch {
    file: Option<File>,
    pub bytes: u64,
}

impl Scratch {
    pub fn push(&mut self, piece: &[u8]) -> Result<Range<u64>> {
        let fault = || {
            format!(
                "cannot write to {}; TMPDIR names another folder",
                std::env::temp_dir().display()
            )
        };
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile().with_context(fault)?),
        };
        let start = self.bytes;
        file.write_all_at(piece, start).with_context(fault)?;
        self.bytes += piece.len() as u64;
        Ok(start..self.bytes)
    }

    pub fn read(&self, range: &Range<u64>) -> Result<Vec<u8>> {
        let mut piece = vec![0; (range.end - range.start) as usize];
        self.file
            .as_ref()
            .context("nothing was written")?
            .read_exact_at(&mut piece, range.start)?;
        Ok(piece)
    }
}
