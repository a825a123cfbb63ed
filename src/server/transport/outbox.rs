//! Frames that are ready to be sent, in one buffer and as they go on the wire.

use super::batch::Batch;
use super::deflate::Deflater;
use crate::offload::aside;
use crate::protocol::Response;
use crate::server::metrics::Metrics;
use std::cell::Cell;
use std::sync::Arc;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

/// What is gathered for one write to the socket, and the size of a `SNAPSHOT`.
pub const BATCH_BYTES: usize = 256 << 10;
const MAX_SPARE_BYTES: usize = 4 << 20;
const MIN_COMPRESSED_BYTES: usize = 1 << 10;
/// Compressing this much takes about as long as binding one byte of SQL.
const COMPRESSED_BYTES_PER_BYTE: usize = 256;

thread_local! {
    /// Connections take turns with one buffer, which stays in the cache, and idle ones hold none.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub fn recycle(batch: Batch) {
    let mut buffer = batch.own;
    if (1..=MAX_SPARE_BYTES).contains(&buffer.capacity()) {
        buffer.clear();
        SPARE.set(buffer);
    }
}

pub struct Outbox {
    metrics: Arc<Metrics>,
    bytes: Batch,
    /// Only a job's outbox has one, so that fanning a change out costs no compressing.
    deflater: Option<Box<Deflater>>,
    /// The client can work on that frame while the next is compressed.
    has_compressed: bool,
}

impl Outbox {
    pub fn new(metrics: Arc<Metrics>) -> Outbox {
        Outbox { metrics, bytes: Batch::default(), deflater: None, has_compressed: false }
    }

    /// Its longer frames of text are compressed, if the client has agreed to that.
    pub fn compressing_if(is_agreed: bool, metrics: Arc<Metrics>) -> Outbox {
        Outbox { deflater: is_agreed.then(Box::default), ..Outbox::new(metrics) }
    }

    pub fn push(&mut self, response: &Response) {
        self.metrics.count(response);
        self.push_text(&[response.to_frame().as_bytes()]);
    }

    /// One frame. Together, the pieces must be UTF-8.
    #[inline]
    pub fn push_text(&mut self, pieces: &[&[u8]]) {
        let length = || pieces.iter().map(|piece| piece.len()).sum::<usize>();
        match &mut self.deflater {
            Some(deflater) if length() >= MIN_COMPRESSED_BYTES => {
                let payload =
                    aside(length() / COMPRESSED_BYTES_PER_BYTE, || deflater.deflate(pieces));
                self.has_compressed = true;
                self.push_frame(FrameHeader { rsv1: true, ..text() }, &[&payload]);
            }
            _ => self.push_frame(text(), pieces),
        }
    }

    /// One frame of text.
    #[inline]
    pub fn push_batch(&mut self, start: &Batch, end: &[u8]) {
        self.push_header(text(), start.len() + end.len());
        self.bytes.append(start);
        self.bytes.own.extend_from_slice(end);
    }

    /// Whole frames, from another outbox.
    pub fn push_frames(&mut self, frames: &[u8]) {
        self.take_spare();
        self.bytes.own.extend_from_slice(frames);
    }

    pub fn push_close(&mut self, code: CloseCode) {
        let opcode = OpCode::Control(Control::Close);
        self.push_frame(FrameHeader { opcode, ..text() }, &[&u16::from(code).to_be_bytes()]);
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    pub fn has_shared_rows(&self) -> bool {
        self.bytes.has_shared_rows()
    }

    pub fn is_full(&self) -> bool {
        self.has_compressed || self.bytes.len() >= BATCH_BYTES
    }

    pub fn take(&mut self) -> Batch {
        self.has_compressed = false;
        std::mem::take(&mut self.bytes)
    }

    #[inline]
    fn push_frame(&mut self, header: FrameHeader, pieces: &[&[u8]]) {
        let length = pieces.iter().map(|piece| piece.len()).sum();
        self.push_header(header, length);
        // Or the piece after a large row would double the buffer.
        self.bytes.own.reserve(length);
        pieces.iter().for_each(|piece| self.bytes.own.extend_from_slice(piece));
    }

    #[inline]
    fn take_spare(&mut self) {
        if self.bytes.own.capacity() == 0 {
            self.bytes.own = SPARE.take();
        }
    }

    #[inline]
    fn push_header(&mut self, header: FrameHeader, length: usize) {
        self.take_spare();
        header.format(length as u64, &mut self.bytes.own).expect("it is written to memory");
    }
}

fn text() -> FrameHeader {
    FrameHeader { opcode: OpCode::Data(Data::Text), ..FrameHeader::default() }
}
