//! Keeps a session from taking in a message that is too large to hold.
//!
//! The driver reads each message whole, and one row can be a gigabyte. So such a message is dropped
//! as it arrives, and an error takes its place. The session stays usable. For a large one below the
//! limit, the session waits for a turn, which it keeps until it closes.

use crate::postgres::Stream;
use crate::turns::{Turn, Turns, User};
use bytes::{Buf, BufMut, BytesMut};
use futures::task::AtomicWaker;
use parking_lot::Mutex;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::error::Elapsed;
use tokio::time::timeout;

/// Of the class for Postgres's own limits, which does not use this code.
pub const OVERSIZED_ROW: &str = "54W01";
/// A tag, and a length that counts itself.
const HEADER_BYTES: usize = 5;
const NOTICE: u8 = b'N';

const LARGE_BYTES: usize = 4 << 20;
/// A statement and its locks wait meanwhile, and the turn's holder may be waiting for those.
const TURN_TIMEOUT: Duration = Duration::from_secs(5);

/// One session's.
pub struct Cap {
    max_bytes: usize,
    large_turns: Turns,
    user: Mutex<User>,
    turn: OnceLock<Turn>,
    /// While there is a [`Pace`]: whether a large row has yet to be used up.
    is_ahead: Mutex<Option<bool>>,
    driver: AtomicWaker,
}

/// Keeps the driver from reading large rows ahead of their use, as it would four of them.
pub struct Pace(Arc<Cap>);

pub struct Capped {
    stream: Box<dyn Stream>,
    filter: Filter,
    cap: Arc<Cap>,
    waiting: Option<Pin<Box<Waiting>>>,
    /// The large message under way has had its wait.
    is_admitted: bool,
}

type Waiting = dyn Future<Output = Result<Turn, Elapsed>> + Send + Sync;

/// No I/O.
struct Filter {
    max_bytes: usize,
    header: Vec<u8>,
    /// Of the message under way.
    remaining: usize,
    is_dropping: bool,
    passed: BytesMut,
}

impl Cap {
    pub fn new(max_bytes: usize, large_turns: Turns) -> Arc<Cap> {
        let (user, turn) = (Mutex::new(User::NOBODY), OnceLock::new());
        Arc::new(Cap {
            max_bytes,
            large_turns,
            user,
            turn,
            is_ahead: Mutex::default(),
            driver: AtomicWaker::new(),
        })
    }

    pub fn set_user(&self, user: User) {
        *self.user.lock() = user;
    }

    pub fn has_a_turn(&self) -> bool {
        self.turn.get().is_some()
    }
}

impl Pace {
    pub fn new(cap: &Arc<Cap>) -> Pace {
        *cap.is_ahead.lock() = Some(false);
        Pace(cap.clone())
    }

    /// Call for each row, once it is no longer needed.
    pub fn used(&self, bytes: usize) {
        if bytes > LARGE_BYTES {
            *self.0.is_ahead.lock() = Some(false);
            self.0.driver.wake();
        }
    }
}

impl Drop for Pace {
    fn drop(&mut self) {
        *self.0.is_ahead.lock() = None;
        self.0.driver.wake();
    }
}

impl Capped {
    /// The stream must be at the start of a message.
    pub fn new(stream: Box<dyn Stream>, cap: Arc<Cap>) -> Capped {
        Capped {
            stream,
            filter: Filter::new(cap.max_bytes),
            cap,
            waiting: None,
            is_admitted: false,
        }
    }

    fn poll_turn(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Capped { filter, cap, waiting, is_admitted, .. } = self;
        let is_large = filter.remaining > LARGE_BYTES && !filter.is_dropping;
        if is_large && !*is_admitted {
            cap.driver.register(context.waker());
            if cap.is_ahead.lock().as_mut().is_some_and(|flag| std::mem::replace(flag, true)) {
                return Poll::Pending;
            }
        }
        *is_admitted = is_large;
        if is_large && !cap.has_a_turn() {
            let (turns, user) = (cap.large_turns.clone(), *cap.user.lock());
            let taking = waiting.get_or_insert_with(|| {
                Box::pin(timeout(TURN_TIMEOUT, async move { turns.take(user).await }))
            });
            let turn = ready!(taking.as_mut().poll(context));
            *waiting = None;
            let turn = turn.map_err(|_| io::Error::other("no turn came for a large row"))?;
            cap.turn.get_or_init(|| turn);
        }
        Poll::Ready(Ok(()))
    }
}

impl Filter {
    fn new(max_bytes: usize) -> Filter {
        let (header, passed) = (Vec::new(), BytesMut::new());
        Filter { max_bytes, header, remaining: 0, is_dropping: false, passed }
    }

    /// No one would use up a large notice.
    fn passes(&self, header: &[u8]) -> bool {
        let bytes = body_bytes(header);
        bytes <= self.max_bytes && (header[0] != NOTICE || bytes <= LARGE_BYTES)
    }

    /// Moves past the start of `input` that can pass as it is, and returns its length.
    fn skip_harmless(&mut self, input: &[u8]) -> usize {
        if self.is_dropping || !self.header.is_empty() {
            return 0;
        }
        let mut end = self.remaining;
        while let Some(header) = input.get(end..end + HEADER_BYTES)
            && self.passes(header)
        {
            end += HEADER_BYTES + body_bytes(header);
        }
        self.remaining = end.saturating_sub(input.len());
        end.min(input.len())
    }

    fn take(&mut self, mut input: &[u8]) {
        while !input.is_empty() {
            if self.remaining > 0 {
                let (body, rest) = input.split_at(self.remaining.min(input.len()));
                if !self.is_dropping {
                    self.passed.put_slice(body);
                }
                (self.remaining, input) = (self.remaining - body.len(), rest);
                self.is_dropping &= self.remaining > 0;
                continue;
            }
            self.header.push(input.get_u8());
            if self.header.len() == HEADER_BYTES {
                self.remaining = body_bytes(&self.header);
                self.is_dropping = !self.passes(&self.header);
                if !self.is_dropping {
                    self.passed.put_slice(&self.header);
                } else if self.header[0] != NOTICE {
                    self.push_error();
                }
                self.header.clear();
            }
        }
    }

    fn push_error(&mut self) {
        let fields =
            format!("SERROR\0VERROR\0C{OVERSIZED_ROW}\0Ma row is past --max-row-bytes\0\0");
        self.passed.put_u8(b'E');
        self.passed.put_u32(4 + fields.len() as u32);
        self.passed.put_slice(fields.as_bytes());
    }
}

fn body_bytes(header: &[u8]) -> usize {
    ((&header[1..]).get_u32() as usize).saturating_sub(4)
}

impl AsyncRead for Capped {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_turn(context))?;
        let (Capped { stream, filter, .. }, start) = (&mut *self, buffer.filled().len());
        while filter.passed.is_empty() {
            ready!(Pin::new(&mut *stream).poll_read(context, buffer))?;
            let input = &buffer.filled()[start..];
            let (harmless, has_ended) = (filter.skip_harmless(input), input.is_empty());
            filter.take(&input[harmless..]);
            buffer.set_filled(start + harmless);
            if harmless > 0 || has_ended {
                return Poll::Ready(Ok(()));
            }
        }
        let count = filter.passed.len().min(buffer.remaining());
        buffer.put_slice(&filter.passed.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Capped {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    fn message(tag: u8, body_bytes: usize) -> Vec<u8> {
        [&[tag][..], &(4 + body_bytes as u32).to_be_bytes(), &vec![b'x'; body_bytes]].concat()
    }

    #[tokio::test]
    async fn only_an_oversized_message_is_replaced_however_the_bytes_arrive() {
        let (small, empty, mut error) = (message(b'd', 20), message(b'c', 0), Filter::new(0));
        error.push_error();
        let sent = [&small, &message(b'd', 21), &empty, &message(NOTICE, 99), &small, &empty];
        let sent = sent.map(Vec::as_slice).concat();
        let expected = [&small[..], &error.passed, &empty, &small, &empty].concat();
        for bytes_at_once in 1..=sent.len() {
            let (near, mut far) = tokio::io::duplex(bytes_at_once);
            let (mut capped, mut received) =
                (Capped::new(Box::new(near), Cap::new(20, Turns::new(1))), Vec::new());
            let sending = async {
                far.write_all(&sent).await.unwrap();
                drop(far);
            };
            tokio::join!(sending, capped.read_to_end(&mut received)).1.unwrap();
            assert_eq!(received, expected, "{bytes_at_once} at once");
        }
    }

    #[tokio::test]
    async fn a_large_message_waits_until_the_session_that_had_one_closes() {
        let (turns, sent) = (Turns::new(1), message(b'd', 2 * LARGE_BYTES));
        let [mut first, mut second] = [(); 2].map(|()| {
            let stream = Box::new(io::Cursor::new(sent.clone()));
            Capped::new(stream, Cap::new(usize::MAX, turns.clone()))
        });
        first.read_to_end(&mut Vec::new()).await.unwrap();
        let mut received = Vec::new();
        assert!(futures::poll!(Box::pin(second.read_to_end(&mut received))).is_pending());
        drop(first);
        second.read_to_end(&mut received).await.unwrap();
        assert!(received == sent);
    }
}
