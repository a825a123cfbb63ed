//! Rebuilds the index after a stop, a crash or damage.

use super::Folder;
use super::index::Index;
use crate::catalog::Catalog;
use crate::log::{Block, Damaged, Offset};
use anyhow::Result;
use std::fs::File;
use std::io::{BufReader, Read};
use std::sync::Arc;

/// Keeps the newest unbroken run of whole transactions, and deletes the rest.
pub fn recover(folder: &Folder) -> Result<Index> {
    let starts = folder.segments()?;
    let mut index = Index::default();
    for &start in &starts {
        let path = folder.segment_path(start);
        let file = File::options().read(true).write(true).open(&path)?;
        let whole = scan(&file, start, &mut index)?;
        if whole < file.metadata()?.len() {
            tracing::info!("dropping the unfinished or damaged end of {}", path.display());
            file.set_len(whole)?;
            file.sync_data()?;
            // The index may hold parts of the transaction that was cut off.
            return recover(folder);
        }
        // A process that was killed may have left it in the page cache only.
        file.sync_data()?;
    }
    for start in starts {
        if !index.segments.iter().any(|segment| segment.start == start) {
            folder.remove_segment(start)?;
        }
    }
    Ok(index)
}

/// Adds a segment's blocks to the index. Returns how many of its bytes hold whole transactions.
fn scan(file: &File, start: Offset, index: &mut Index) -> Result<u64> {
    let metadata = file.metadata()?;
    let mut began = Some(metadata.created().or_else(|_| metadata.modified())?);
    let mut reader = BufReader::with_capacity(1 << 20, file);
    let (mut offset, mut whole) = (start, 0);
    loop {
        let mut stored = Vec::new();
        // A sector that cannot be read is damage like any other.
        let _ = reader.by_ref().take(4).read_to_end(&mut stored);
        let remaining = metadata.len() - (offset.0 - start.0);
        let Some(size) = Block::stored_size(&stored).ok().filter(|size| *size as u64 <= remaining)
        else {
            return Ok(whole);
        };
        stored.resize(size, 0);
        if reader.read_exact(&mut stored[4..]).is_err() {
            return Ok(whole);
        }
        let earlier = index.last.as_ref().map(|block| &block.catalog);
        let Ok(block) = decode(stored, offset, earlier, began.is_some()) else { return Ok(whole) };
        if offset != index.end() {
            *index = Index::default();
        }
        offset = block.next();
        if !block.ends_inside_a_transaction() {
            whole = offset.0 - start.0;
        }
        index.written = offset;
        index.add(Arc::new(block), began.take());
    }
}

fn decode(
    stored: Vec<u8>,
    offset: Offset,
    earlier: Option<&Arc<Catalog>>,
    is_first: bool,
) -> Result<Block, Damaged> {
    let catalog = match (Block::verify(&stored)?, earlier) {
        (None, Some(earlier)) if !is_first => earlier.clone(),
        (None, _) => return Err(Damaged),
        (Some(json), _) => Block::catalog(json, earlier)?,
    };
    Block::decode(stored.into(), offset, catalog)
}
