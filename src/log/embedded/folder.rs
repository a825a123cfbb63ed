//! The log's files: a label, and segments named for the offset at which they start.

use crate::catalog::Catalog;
use crate::failpoint;
use crate::log::in_use::LARGE_BLOCK_BYTES;
use crate::log::{Block, Label, Offset, Scratch, is_disk_full};
use anyhow::{Context, Result, bail};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// Format 1 had no update that stores a value once for both its rows, and no gap of the kind `Widened`.
const FORMAT: u32 = 2;
const LABEL_FILE: &str = "label.json";

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Locked for as long as it lives, so that only one process uses it.
pub struct Folder {
    path: PathBuf,
    handle: Mutex<File>,
}

fn lock(path: &Path) -> Result<File> {
    // The log holds every enabled table's rows, whoever may read them.
    let handle = fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .and_then(|()| match tempfile::tempfile_in(path) {
            Err(error) if !is_disk_full(&error) => Err(error),
            _ => File::open(path),
        })
        .with_context(|| {
            format!("cannot write to {}; choose another --data-dir", path.display())
        })?;
    match handle.try_lock() {
        Err(fs::TryLockError::WouldBlock) => {
            bail!(
                "another pgwake is using {}; stop it, or choose another --data-dir",
                path.display()
            )
        }
        outcome => Ok(outcome.map(|()| handle)?),
    }
}

fn write_label(mut file: File, content: &Label) -> Result<()> {
    file.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, content })?)?;
    Ok(file.sync_all()?)
}

impl Folder {
    pub fn lock(path: &Path) -> Result<Arc<Folder>> {
        Ok(Arc::new(Folder { path: path.to_owned(), handle: Mutex::new(lock(path)?) }))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn scratch(&self) -> Scratch {
        Scratch { path: self.path.clone() }
    }

    /// `None` if it is missing or damaged. One of an older format is replaced, so that an older pgwake
    /// does not take what is now written for damage.
    pub(super) fn label(&self) -> Result<Option<Label>> {
        let json = match fs::read(self.path.join(LABEL_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            json => json?,
        };
        if serde_json::from_slice::<Versioned<()>>(&json).is_ok_and(|label| label.format > FORMAT) {
            bail!("the log in {} is from a newer pgwake; upgrade this one", self.path.display());
        }
        let Ok(Versioned { format, content }) = serde_json::from_slice::<Versioned<Label>>(&json)
        else {
            return Ok(None);
        };
        if format < FORMAT {
            let next = self.path.join(LABEL_FILE).with_extension("next");
            write_label(File::create(&next)?, &content)?;
            fs::rename(next, self.path.join(LABEL_FILE))?;
            self.handle.lock().sync_all()?;
        }
        Ok(Some(content))
    }

    pub(super) fn start_anew(&self, label: Label) -> Result<()> {
        if !self.path.try_exists()? {
            *self.handle.lock() = lock(&self.path)?;
        }
        for start in self.segments()? {
            self.remove_segment(start)?;
        }
        self.handle.lock().sync_all()?;
        let file = File::create(self.path.join(LABEL_FILE))?;
        failpoint::visit("log-emptied");
        write_label(file, &label)
    }

    pub(super) fn segment_path(&self, start: Offset) -> PathBuf {
        self.path.join(format!("{:020}.segment", start.0))
    }

    pub(super) fn segments(&self) -> io::Result<Vec<Offset>> {
        let mut starts = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            starts.extend(
                name.to_str()
                    .and_then(|name| name.strip_suffix(".segment")?.parse().ok().map(Offset)),
            );
        }
        starts.sort_unstable();
        Ok(starts)
    }

    pub(super) fn append_to_segment(&self, start: Offset) -> io::Result<File> {
        let file =
            File::options().create(true).append(true).mode(0o600).open(self.segment_path(start))?;
        self.handle.lock().sync_all()?;
        Ok(file)
    }

    pub(super) fn remove_segment(&self, start: Offset) -> io::Result<()> {
        match fs::remove_file(self.segment_path(start)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    pub(super) fn is_large_block(&self, segment: Offset, offset: Offset) -> Result<bool> {
        let mut start = [0; 4];
        File::open(self.segment_path(segment))?.read_exact_at(&mut start, offset.0 - segment.0)?;
        Ok(Block::stored_size(&start)? > LARGE_BLOCK_BYTES)
    }

    /// The first block in `from..to` whatever its size, and those after it that are not large.
    pub(super) fn read_blocks(
        &self,
        segment: Offset,
        from: Offset,
        to: Offset,
        catalog: &Arc<Catalog>,
    ) -> Result<Vec<Arc<Block>>> {
        let file = File::open(self.segment_path(segment))?;
        let read = |length| {
            let mut bytes = vec![0; length];
            file.read_exact_at(&mut bytes, from.0 - segment.0).map(|()| Bytes::from(bytes))
        };
        let stretch = to.0.saturating_sub(from.0) as usize;
        let mut rest = read(stretch.min(LARGE_BLOCK_BYTES))?;
        if Block::stored_size(&rest)? > rest.len() {
            rest = read(Block::stored_size(&rest)?.min(stretch))?;
        }
        let (mut offset, mut blocks) = (from, Vec::new());
        let is_whole =
            |bytes: &[u8]| Block::stored_size(bytes).is_ok_and(|size| size <= bytes.len());
        while blocks.is_empty() || is_whole(&rest) {
            let stored = rest.split_to(Block::stored_size(&rest)?.min(rest.len()));
            Block::verify(&stored)?;
            let block = Block::decode(stored, offset, catalog.clone())?;
            offset = block.next();
            blocks.push(Arc::new(block));
        }
        Ok(blocks)
    }
}
