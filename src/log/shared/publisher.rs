//! Turns blocks into messages and segments, for the instance that holds the slot.

use super::message::{Ends, Header, Message, Note, Opening, SegmentName};
use super::sender::{Outgoing, Sender};
use super::{SharedLog, Stream};
use crate::catalog::Catalog;
use crate::log::{BlockBuilder, Durable, Label, Progress, SEGMENTS, Span};
use crate::protocol::Lsn;
use anyhow::{Result, ensure};
use bytes::Bytes;
use std::sync::Arc;
use std::time::Instant;
use tokio::sync::watch;

/// About what the stream counts for a message, besides its piece of a record.
const MESSAGE_OVERHEAD: u64 = 200;

pub struct Publisher {
    pub label: Label,
    /// What the stream held before, if this goes on from that.
    pub earlier: Option<Arc<SharedLog>>,
    /// Of the last block.
    pub span: Span,
    pub catalog: Arc<Catalog>,
    stream: Arc<Stream>,
    sender: Sender,
    has_begun: bool,
    epoch: u64,
    reflected: Lsn,
    /// The next message's sequence, and where the last whole transaction ends.
    next: u64,
    whole: u64,
    segment: Option<SegmentName>,
    segment_bytes: u64,
    segment_began: Instant,
}

impl Publisher {
    /// `last` is the stream's last sequence as `log` was opened. If it no longer is, all fails.
    pub fn continuing(log: Arc<SharedLog>, last: u64) -> Publisher {
        let (block, segment) = (log.last(), log.index.lock().newest().name);
        let blank = Publisher::anew(
            &log.stream,
            last,
            log.label.clone(),
            block.span.end,
            block.catalog.clone(),
        );
        Publisher {
            span: block.span,
            reflected: log.reflected,
            whole: block.next().0,
            segment: Some(segment),
            earlier: Some(log),
            ..blank
        }
    }

    pub fn anew(
        stream: &Arc<Stream>,
        last: u64,
        label: Label,
        start: Lsn,
        catalog: Arc<Catalog>,
    ) -> Publisher {
        Publisher {
            label,
            earlier: None,
            span: Span { after: start, end: start, settled: start },
            catalog,
            stream: stream.clone(),
            sender: Sender::start(stream.clone(), start),
            has_begun: false,
            epoch: 0,
            reflected: Lsn(0),
            next: last + 1,
            whole: 0,
            segment: None,
            segment_bytes: 0,
            segment_began: Instant::now(),
        }
    }

    /// Nothing is written before this. Its first message fences the publisher before.
    pub fn begin(&mut self, epoch: u64) -> Result<()> {
        (self.has_begun, self.epoch) = (true, epoch);
        let bytes = self.open_segment();
        ensure!(
            bytes <= self.largest_transaction() / 2,
            "the tables' definitions take {}; --retain-bytes must be at least four times that",
            bytesize::ByteSize(bytes)
        );
        Ok(())
    }

    /// With more, the stream could drop its start before its end is in.
    pub fn largest_transaction(&self) -> u64 {
        self.stream.retention.bytes / 2
    }

    pub fn append(&mut self, parts: BlockBuilder, span: Span, catalog: &Arc<Catalog>) {
        let earlier = std::mem::replace(&mut self.catalog, catalog.clone());
        if !Arc::ptr_eq(&earlier, catalog) && earlier != *catalog {
            self.open_segment();
        }
        if parts.size() > 0 || span.end > self.span.end {
            let ends =
                if parts.ends_inside_a_transaction { Ends::Record } else { Ends::Transaction };
            self.span = span;
            self.segment_bytes += self.send(parts.seal(span, None), ends);
            self.rotate();
        }
    }

    /// Starts a new segment if the current one is full or old. An idle one too, or it would expire.
    pub fn rotate(&mut self) {
        let retention = self.stream.retention;
        let is_due = self.segment_bytes > retention.bytes / u64::from(SEGMENTS)
            || self.segment_began.elapsed() >= retention.age / SEGMENTS;
        if is_due && self.has_begun && self.whole == self.next {
            self.open_segment();
        }
    }

    pub fn announce(&mut self, progress: Progress) {
        self.reflected = self.reflected.max(progress.reflected);
        self.sender.note(self.note(Progress { reflected: self.reflected, ..progress }));
    }

    pub fn durable(&self) -> watch::Receiver<Durable> {
        self.sender.durable()
    }

    /// Waits until at most one message lacks its acknowledgement. The next is put together meanwhile.
    pub async fn room(&self) -> Result<()> {
        self.sender.until_unstored(1).await
    }

    pub async fn flush(&self) -> Result<()> {
        self.sender.until_unstored(0).await
    }

    fn open_segment(&mut self) -> u64 {
        let name = SegmentName { id: uuid::Uuid::new_v4().as_u64_pair().1, sequence: self.next };
        let previous = self.segment.replace(name);
        let opening = Opening { label: self.label.clone(), epoch: self.epoch, previous };
        (self.span.after, self.segment_bytes, self.segment_began) =
            (self.span.end, 0, Instant::now());
        let block = BlockBuilder::default().seal(self.span, Some(&self.catalog));
        self.send(opening.before(&block), Ends::Transaction)
    }

    /// Returns what it takes in the stream.
    fn send(&mut self, mut rest: Bytes, ends: Ends) -> u64 {
        let after = self.span.after;
        let (record, reflected, piece_bytes) =
            (self.next, self.reflected, self.stream.piece_bytes());
        let (segment, whole, length) =
            (self.segment.unwrap_or_default(), self.whole, rest.len() as u64);
        while !rest.is_empty() {
            let piece = rest.split_to(piece_bytes.min(rest.len()));
            let ends = if rest.is_empty() { ends } else { Ends::Nothing };
            let header =
                Header { sequence: self.next, segment, record, whole, after, reflected, ends };
            self.next += 1;
            let note =
                (ends == Ends::Transaction).then(|| self.note(self.span.progress(reflected)));
            self.whole = note.map_or(whole, |note| note.next);
            self.sender.send(Outgoing { message: Message { header, piece }, note });
        }
        length + (self.next - record) * MESSAGE_OVERHEAD
    }

    fn note(&self, progress: Progress) -> Note {
        Note {
            segment: self.segment.unwrap_or_default(),
            next: self.next,
            progress,
            ..Note::default()
        }
    }
}
