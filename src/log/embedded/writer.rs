//! The thread that makes appended blocks durable, many to one sync, and deletes old segments.

use super::State;
use crate::failpoint;
use crate::log::{Block, Durable, Offset};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

/// Delivery does not wait for the disk, so this delays only the slot's confirmation.
const SYNC_INTERVAL: Duration = Duration::from_millis(50);

pub fn run(state: &State) {
    if let Err(error) = write_until_closed(state) {
        state.fail(format!("cannot write the log in {}: {error}", state.folder.path().display()));
    }
}

fn write_until_closed(state: &State) -> io::Result<()> {
    let mut open: Option<(Offset, BufWriter<File>)> = None;
    let mut has_warned = false;
    // First, since a full disk may be why the log was opened again.
    trim(state, &mut has_warned)?;
    loop {
        let is_closing = state.closing.load(Ordering::Acquire);
        let pending = unwritten(state);
        for (segment, block) in &pending {
            // A later segment must never outlast an earlier one in a crash.
            if let Some((_, mut full)) = open.take_if(|(start, _)| start != segment) {
                sync(&mut full)?;
            }
            let (_, file) = match &mut open {
                Some(current) => current,
                None => {
                    let file = state.folder.append_to_segment(*segment)?;
                    failpoint::visit("segment-created");
                    open.insert((*segment, BufWriter::with_capacity(256 << 10, file)))
                }
            };
            file.write_all(&block.bytes)?;
        }
        if let (Some((_, last)), Some((_, file))) = (pending.last(), &mut open) {
            failpoint::visit("log-unsynced");
            sync(file)?;
            failpoint::visit("log-synced");
            let mut index = state.index.lock();
            index.written = last.next();
            index.evict();
            state.durable.send_modify(|durable: &mut Durable| durable.lsn = last.span.end);
        }
        drop(pending);
        trim(state, &mut has_warned)?;
        if is_closing {
            return Ok(());
        }
        std::thread::park_timeout(SYNC_INTERVAL);
    }
}

fn trim(state: &State, has_warned: &mut bool) -> io::Result<()> {
    state.read_cache.drop_old();
    state.measure_disk()?;
    let retention = state.retention();
    let trim_one = || state.index.lock().trim_one(retention, SystemTime::now());
    while let Some(start) = trim_one() {
        if retention.bytes < state.retention.bytes && !std::mem::replace(has_warned, true) {
            tracing::warn!(
                "the disk of {} is short of space, so the log keeps only {}",
                state.folder.path().display(),
                bytesize::ByteSize(retention.bytes)
            );
        }
        state.folder.remove_segment(start)?;
        failpoint::visit("segment-removed");
    }
    Ok(())
}

/// Each with the start of its segment.
fn unwritten(state: &State) -> Vec<(Offset, Arc<Block>)> {
    let index = state.index.lock();
    let blocks = index.recent.from(index.written);
    blocks.filter_map(|block| Some((index.segment_of(block.offset)?, block))).collect()
}

fn sync(file: &mut BufWriter<File>) -> io::Result<()> {
    file.flush()?;
    file.get_ref().sync_data()
}
