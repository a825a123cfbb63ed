//! From a client's bytes to its messages, by the rules of RFC 6455. No I/O.
//!
//! tungstenite's own reader takes the memory that a header announces before any of it has come, and
//! keeps it for as long as the connection lasts. Here memory follows what has arrived.

use super::deflate::Inflater;
use bytes::{Buf, BytesMut};
use std::io::Cursor;
use tokio_tungstenite::tungstenite::protocol::frame::FrameHeader;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

const MAX_CONTROL_BYTES: u64 = 125;

#[derive(Debug, PartialEq)]
pub enum Message {
    Text(String),
    Ping(Vec<u8>),
    Close(Option<CloseCode>),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Violation {
    Protocol,
    Binary,
    NotUtf8,
    TooLarge,
}

pub struct Deframer {
    max_bytes: usize,
    /// Of the message under way, if there is one.
    text: Option<Vec<u8>>,
    frame: Option<DataFrame>,
    /// Of the message under way, as they came.
    pub payload_bytes: usize,
    may_be_compressed: bool,
    /// If the message under way is compressed.
    inflater: Option<Box<Inflater>>,
}

/// One whose header has been read.
struct DataFrame {
    is_final: bool,
    remaining: usize,
    /// Turned so that it starts at the next byte.
    mask: [u8; 4],
}

impl Violation {
    pub fn close_code(self) -> CloseCode {
        match self {
            Violation::Protocol => CloseCode::Protocol,
            Violation::Binary => CloseCode::Unsupported,
            Violation::NotUtf8 => CloseCode::Invalid,
            Violation::TooLarge => CloseCode::Size,
        }
    }
}

impl Deframer {
    pub fn new(max_bytes: usize, may_be_compressed: bool) -> Deframer {
        Deframer {
            max_bytes,
            text: None,
            frame: None,
            payload_bytes: 0,
            may_be_compressed,
            inflater: None,
        }
    }

    /// Whether [`Deframer::next`] can go on without more input. It inflates a step at a time.
    pub fn is_inflating(&self) -> bool {
        self.inflater.as_ref().is_some_and(|inflater| inflater.is_busy())
    }

    /// What the frame under way still lacks.
    pub fn expected_bytes(&self) -> usize {
        self.frame.as_ref().map_or(0, |frame| frame.remaining)
    }

    /// Of the message under way.
    pub fn received_bytes(&self) -> usize {
        self.text.as_ref().map_or(0, Vec::len)
    }

    /// Takes what it can from the front of `input`. `None` if it needs more.
    pub fn next(&mut self, input: &mut BytesMut) -> Result<Option<Message>, Violation> {
        loop {
            if let (Some(inflater), Some(text)) = (&mut self.inflater, &mut self.text) {
                if inflater.is_busy() {
                    inflater.step(text)?;
                }
                if text.len() > self.max_bytes {
                    return Err(Violation::TooLarge);
                } else if inflater.is_busy() {
                    return Ok(None);
                } else if inflater.has_all_input {
                    return self.take_text();
                }
            }
            if let (Some(frame), Some(text)) = (&mut self.frame, &mut self.text) {
                let count = frame.remaining.min(input.len());
                let target = self.inflater.as_mut().map_or(text, |inflater| &mut inflater.input);
                unmask(&input[..count], frame.mask, target);
                input.advance(count);
                frame.mask.rotate_left(count % 4);
                frame.remaining -= count;
                self.payload_bytes += count;
                let Some(frame) = self.frame.take_if(|frame| frame.remaining == 0) else {
                    return Ok(None);
                };
                match &mut self.inflater {
                    Some(inflater) if frame.is_final => inflater.end_input(),
                    None if frame.is_final => return self.take_text(),
                    _ => {}
                }
                continue;
            }

            let mut cursor = Cursor::new(&input[..]);
            let parsed = FrameHeader::parse(&mut cursor).map_err(|_| Violation::Protocol)?;
            let Some((header, length)) = parsed else { return Ok(None) };
            let (start, mask) = (cursor.position() as usize, header.mask);
            let is_compressed =
                header.rsv1 && self.may_be_compressed && header.opcode == OpCode::Data(Data::Text);
            let (Some(mask), false) =
                (mask, header.rsv1 != is_compressed || header.rsv2 || header.rsv3)
            else {
                return Err(Violation::Protocol);
            };
            match header.opcode {
                OpCode::Data(kind) => {
                    self.begin_frame(kind, header.is_final, length, mask)?;
                    if is_compressed {
                        self.inflater = Some(Box::new(Inflater::new()));
                    }
                    input.advance(start);
                }
                OpCode::Control(kind) if header.is_final && length <= MAX_CONTROL_BYTES => {
                    let end = start + length as usize;
                    let Some(masked) = input.get(start..end) else { return Ok(None) };
                    let mut payload = Vec::new();
                    unmask(masked, mask, &mut payload);
                    input.advance(end);
                    if let Some(message) = control_message(kind, payload)? {
                        return Ok(Some(message));
                    }
                }
                OpCode::Control(_) => return Err(Violation::Protocol),
            }
        }
    }

    fn take_text(&mut self) -> Result<Option<Message>, Violation> {
        (self.inflater, self.payload_bytes) = (None, 0);
        let text = String::from_utf8(self.text.take().unwrap_or_default());
        Ok(Some(Message::Text(text.map_err(|_| Violation::NotUtf8)?)))
    }

    fn begin_frame(
        &mut self,
        kind: Data,
        is_final: bool,
        length: u64,
        mask: [u8; 4],
    ) -> Result<(), Violation> {
        let received = match (kind, &self.text) {
            (Data::Text, None) => 0,
            (Data::Continue, Some(text)) => text.len(),
            (Data::Binary, None) => return Err(Violation::Binary),
            _ => return Err(Violation::Protocol),
        };
        if length > (self.max_bytes - received) as u64 {
            return Err(Violation::TooLarge);
        }
        self.text.get_or_insert_default();
        self.frame = Some(DataFrame { is_final, remaining: length as usize, mask });
        Ok(())
    }
}

fn unmask(masked: &[u8], mask: [u8; 4], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(masked);
    let (words, rest) = out[start..].as_chunks_mut::<4>();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, key)| *byte ^= key);
}

/// `None` for a pong.
fn control_message(kind: Control, payload: Vec<u8>) -> Result<Option<Message>, Violation> {
    match (kind, payload.as_slice()) {
        (Control::Ping, _) => Ok(Some(Message::Ping(payload))),
        (Control::Pong, _) => Ok(None),
        (Control::Close, []) => Ok(Some(Message::Close(None))),
        (Control::Close, [high, low, reason @ ..]) => {
            let code = CloseCode::from(u16::from_be_bytes([*high, *low]));
            if !code.is_allowed() {
                return Err(Violation::Protocol);
            }
            str::from_utf8(reason).map_err(|_| Violation::NotUtf8)?;
            Ok(Some(Message::Close(Some(code))))
        }
        _ => Err(Violation::Protocol),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MASK: [u8; 4] = [1, 2, 4, 8];

    /// `first` has the flags and the opcode.
    fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
        let mut bytes = match payload.len() {
            length @ ..126 => vec![first, 0x80 | length as u8],
            length => [[first, 0x80 | 126], (length as u16).to_be_bytes()].concat(),
        };
        bytes.extend(MASK);
        bytes.extend(payload.iter().zip(MASK.iter().cycle()).map(|(byte, key)| byte ^ key));
        bytes
    }

    fn read(bytes: &[u8], at_once: usize) -> Result<Vec<Message>, Violation> {
        let (mut deframer, mut input, mut messages) =
            (Deframer::new(200, false), BytesMut::new(), vec![]);
        for piece in bytes.chunks(at_once) {
            input.extend_from_slice(piece);
            while let Some(message) = deframer.next(&mut input)? {
                messages.push(message);
            }
        }
        Ok(messages)
    }

    #[test]
    fn messages_come_whole_however_they_are_cut() {
        let long = "é".repeat(100);
        let bytes = [
            frame(0x01, &long.as_bytes()[..131]),
            frame(0x89, b"hi"),
            frame(0x00, b""),
            frame(0x8a, b"unasked"),
            frame(0x80, &long.as_bytes()[131..]),
            frame(0x81, b""),
            frame(0x88, b"\x03\xe9bye"),
        ]
        .concat();
        let expected = [
            Message::Ping(b"hi".into()),
            Message::Text(long),
            Message::Text(String::new()),
            Message::Close(Some(CloseCode::Away)),
        ];
        for at_once in 1..=bytes.len() {
            assert_eq!(read(&bytes, at_once).unwrap(), expected, "{at_once} at once");
        }
    }

    #[test]
    fn each_violation_has_its_close_code() {
        let begun = |next| [frame(0x01, &[b'x'; 100]), next].concat();
        for (bytes, code) in [
            (vec![0x81, 1, b'x'], 1002),
            (frame(0xc1, b"x"), 1002),
            (frame(0x83, b"x"), 1002),
            (frame(0x8b, b""), 1002),
            (frame(0x80, b"x"), 1002),
            (begun(frame(0x81, b"x")), 1002),
            (frame(0x09, b""), 1002),
            (frame(0x89, &[0; 126]), 1002),
            (frame(0x88, b"\x03"), 1002),
            (frame(0x88, &1005_u16.to_be_bytes()), 1002),
            (frame(0x82, b"x"), 1003),
            (frame(0x81, b"\xff"), 1007),
            (frame(0x88, b"\x03\xe8\xff"), 1007),
            (begun(frame(0x80, &[b'x'; 101])), 1009),
            ([&[0x81, 0xff][..], &[0xff; 12]].concat(), 1009),
        ] {
            let violation = read(&bytes, bytes.len()).unwrap_err();
            assert_eq!(u16::from(violation.close_code()), code, "{bytes:x?}");
        }
    }
}
