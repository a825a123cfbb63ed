//! libpq's `require_auth`: the kinds of login that a server may ask for.
//!
//! tokio-postgres answers any request, so the server's first message is checked on its way there.

use super::address::Stream;
use anyhow::{Context as _, Result, ensure};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use tokio::io::{AsyncRead, ReadBuf};

/// With the protocol's code for each request. OAuth shares SCRAM's, and pgwake lacks it.
const METHODS: &[(&str, Option<u8>)] = &[
    ("none", Some(0)),
    ("password", Some(3)),
    ("md5", Some(5)),
    ("scram-sha-256", Some(10)),
    ("gss", None),
    ("sspi", None),
    ("oauth", None),
];
/// A tag, a length and a code.
const REQUEST_BYTES: usize = 9;

/// The codes that are allowed.
#[derive(Clone)]
pub struct RequireAuth(Vec<u8>);

impl RequireAuth {
    pub fn parse(list: &str) -> Result<RequireAuth> {
        let (is_negated, mut listed) = (list.starts_with('!'), Vec::new());
        for entry in list.split(',') {
            ensure!(
                entry.starts_with('!') == is_negated,
                "require_auth needs a ! before every method, or before none"
            );
            let method = METHODS.iter().find(|(name, _)| *name == entry.trim_start_matches('!'));
            listed.extend(
                method.context("require_auth takes scram-sha-256, md5, password and none")?.1,
            );
        }
        let codes = METHODS.iter().filter_map(|(_, code)| *code);
        Ok(RequireAuth(codes.filter(|code| listed.contains(code) != is_negated).collect()))
    }

    /// Reading fails at a request for any other kind, so no password is sent for it.
    pub fn watch(&self, stream: Box<dyn Stream>) -> Box<dyn Stream> {
        let (reader, writer) = tokio::io::split(stream);
        Box::new(tokio::io::join(
            Watched { reader, allowed: self.clone(), start: Vec::new() },
            writer,
        ))
    }

    fn allows(&self, start: &[u8]) -> bool {
        match start {
            [b'R', _, _, _, _, 0, 0, 0, code] => self.0.contains(code),
            // An error ends the login.
            [tag, ..] => *tag == b'E',
            [] => false,
        }
    }
}

struct Watched<Reader> {
    reader: Reader,
    allowed: RequireAuth,
    start: Vec<u8>,
}

impl<Reader: AsyncRead + Unpin> AsyncRead for Watched<Reader> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (before, missing) = (buffer.filled().len(), REQUEST_BYTES - self.start.len());
        ready!(Pin::new(&mut self.reader).poll_read(context, buffer))?;
        self.start.extend(buffer.filled()[before..].iter().take(missing));
        if self.start.len() == REQUEST_BYTES && !self.allowed.allows(&self.start) {
            buffer.set_filled(before);
            return Poll::Ready(Err(io::Error::other(
                "the server's kind of login is not one that require_auth allows; check pg_hba.conf",
            )));
        }
        Poll::Ready(Ok(()))
    }
}
