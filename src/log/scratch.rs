//! Room on disk for what waits. Its files have no names, so a crash leaves none behind.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

#[derive(Clone)]
pub struct Scratch {
    pub path: PathBuf,
}

/// A queue of byte strings.
pub struct Overflow {
    file: File,
    lengths: VecDeque<usize>,
    taken: u64,
}

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Scratch {
    pub fn overflow(&self) -> io::Result<Overflow> {
        Ok(Overflow {
            file: tempfile::tempfile_in(&self.path)?,
            lengths: VecDeque::new(),
            taken: 0,
        })
    }

    pub fn free_bytes(&self) -> io::Result<u64> {
        let disk = nix::sys::statvfs::statvfs(&self.path)?;
        Ok((u128::from(disk.blocks_available()) * u128::from(disk.fragment_size())) as u64)
    }
}

impl Overflow {
    pub fn push(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)?;
        self.lengths.push_back(bytes.len());
        Ok(())
    }

    pub fn pop(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(length) = self.lengths.pop_front() else { return Ok(None) };
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, self.taken)?;
        self.taken += length as u64;
        Ok(Some(bytes))
    }
}
