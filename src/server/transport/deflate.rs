//! The WebSocket extension `permessage-deflate` of RFC 7692. No I/O.
//!
//! Each message is compressed on its own, in both directions, so an idle connection keeps no state for it.

use super::deframer::Violation;
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

pub const AGREEMENT: &str =
    "permessage-deflate; server_no_context_takeover; client_no_context_takeover";

/// The end of each flush, which messages leave out.
const TRAILER: [u8; 4] = [0, 0, 0xff, 0xff];
/// Higher levels take much longer, and save little on rows.
const LEVEL: u32 = 4;
/// Of one step of inflating, after which the reader can check the message's size.
const STEP_BYTES: usize = 16 << 10;

/// Whether a `Sec-WebSocket-Extensions` header has an offer that [`AGREEMENT`] answers.
pub fn is_offered(header: &str) -> bool {
    header.split(',').any(|offer| {
        let mut parts = offer.split(';').map(str::trim);
        parts.next() == Some("permessage-deflate")
            && parts.all(|parameter| {
                let name = parameter.split('=').next().unwrap_or_default().trim();
                [
                    "client_max_window_bits",
                    "server_no_context_takeover",
                    "client_no_context_takeover",
                ]
                .contains(&name)
            })
    })
}

#[derive(Default)]
pub struct Deflater(Option<Compress>);

impl Deflater {
    /// The payload of a message that is these pieces together.
    pub fn deflate(&mut self, pieces: &[&[u8]]) -> Vec<u8> {
        let state = self.0.get_or_insert_with(|| Compress::new(Compression::new(LEVEL), false));
        state.reset();
        let mut out = Vec::new();
        let steps = pieces.iter().map(|piece| (*piece, FlushCompress::None));
        for (mut input, flush) in steps.chain([(&[][..], FlushCompress::Sync)]) {
            // A full buffer means that there may be more.
            loop {
                out.reserve(STEP_BYTES.max(input.len() / 4));
                let before = state.total_in();
                state.compress_vec(input, &mut out, flush).expect("any bytes can be compressed");
                input = &input[(state.total_in() - before) as usize..];
                if input.is_empty() && out.len() < out.capacity() {
                    break;
                }
            }
        }
        out.truncate(out.len() - TRAILER.len());
        out
    }
}

/// For one message.
pub struct Inflater {
    state: Decompress,
    /// What has come and is yet to be inflated.
    pub input: Vec<u8>,
    /// The last step filled its room, so there may be more without further input.
    is_full: bool,
    pub has_all_input: bool,
}

impl Inflater {
    pub fn new() -> Inflater {
        Inflater {
            state: Decompress::new(false),
            input: Vec::new(),
            is_full: false,
            has_all_input: false,
        }
    }

    pub fn end_input(&mut self) {
        self.input.extend(TRAILER);
        self.has_all_input = true;
    }

    pub fn is_busy(&self) -> bool {
        self.is_full || !self.input.is_empty()
    }

    pub fn step(&mut self, text: &mut Vec<u8>) -> Result<(), Violation> {
        let mut room = [0; STEP_BYTES];
        let (read, written) = (self.state.total_in(), self.state.total_out());
        let status = self.state.decompress(&self.input, &mut room, FlushDecompress::None);
        let (read, written) = (self.state.total_in() - read, self.state.total_out() - written);
        text.extend_from_slice(&room[..written as usize]);
        self.input.drain(..read as usize);
        self.is_full = written as usize == STEP_BYTES;
        match status {
            // A sender may mark a block as final, and go on after it.
            Ok(Status::StreamEnd) => self.state.reset(false),
            Ok(_) if read + written > 0 || self.input.is_empty() => {}
            _ => return Err(Violation::Protocol),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inflated(payload: &[u8]) -> Result<Vec<u8>, Violation> {
        let (mut inflater, mut text) = (Inflater::new(), Vec::new());
        inflater.input.extend(payload);
        inflater.end_input();
        while inflater.is_busy() {
            inflater.step(&mut text)?;
        }
        Ok(text)
    }

    #[test]
    fn each_message_can_be_inflated_without_the_others() {
        let mut deflater = Deflater::default();
        let noise = Vec::from_iter(std::iter::repeat_with(|| fastrand::u8(..)).take(200_000));
        for text in [&b"abc".repeat(100_000), &noise, &noise, &Vec::new()] {
            let payload = deflater.deflate(&[b"[", text, b"]"]);
            assert_eq!(inflated(&payload), Ok([b"[", &text[..], b"]"].concat()));
        }
    }

    #[test]
    fn a_final_block_is_read_and_damage_is_refused() {
        let mut state = Compress::new(Compression::default(), false);
        let mut payload = Vec::with_capacity(64);
        state.compress_vec(b"text", &mut payload, FlushCompress::Finish).unwrap();
        payload.push(0);
        assert_eq!(inflated(&payload), Ok(b"text".to_vec()));
        assert_eq!(inflated(&[0xff; 8]), Err(Violation::Protocol));
    }

    #[test]
    fn an_offer_that_limits_our_window_is_declined() {
        assert!(is_offered("permessage-deflate; client_max_window_bits"));
        assert!(is_offered("permessage-deflate; server_max_window_bits=9, permessage-deflate"));
        assert!(!is_offered("permessage-deflate; server_max_window_bits=9"));
        assert!(!is_offered("x-webkit-deflate-frame"));
    }
}
