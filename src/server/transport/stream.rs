//! A client's socket, with or without TLS, which its reading and its sending side share.
//!
//! No call here waits or takes a waker, so either side may write.

use bytes::BytesMut;
use parking_lot::Mutex;
use pgwake_serving::http::Accepted;
use rustls::ServerConnection;
use std::future::poll_fn;
use std::io::{self, BufRead, ErrorKind::WouldBlock, IoSlice, Read, Write};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_util::either::Either;

pub struct Stream {
    tcp: TcpStream,
    tls: Option<Box<Mutex<ServerConnection>>>,
}

struct NonBlocking<'a>(&'a TcpStream);

impl Read for NonBlocking<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.try_read(buffer)
    }
}

impl Write for NonBlocking<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_write(bytes)
    }

    fn write_vectored(&mut self, pieces: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.try_write_vectored(pieces)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl From<Accepted> for Stream {
    fn from(accepted: Accepted) -> Stream {
        match accepted {
            Either::Left(tcp) => Stream { tcp, tls: None },
            Either::Right(stream) => {
                let (tcp, tls) = stream.into_inner();
                Stream { tcp, tls: Some(Mutex::new(tls).into()) }
            }
        }
    }
}

impl Stream {
    pub fn readable(&self) -> impl Future<Output = io::Result<()>> {
        poll_fn(|context| self.tcp.poll_read_ready(context))
    }

    pub fn writable(&self) -> impl Future<Output = io::Result<()>> {
        poll_fn(|context| self.tcp.poll_write_ready(context))
    }

    /// `None` if bytes have come that yield none yet. So a flood of those cannot hold the thread.
    pub fn try_read(&self, buffer: &mut BytesMut) -> io::Result<Option<usize>> {
        let Some(tls) = &self.tls else { return self.tcp.try_read_buf(buffer).map(Some) };
        let mut tls = tls.lock();
        let count = match tls.reader().fill_buf() {
            Ok(bytes) => {
                buffer.extend_from_slice(bytes);
                Some(bytes.len())
            }
            Err(error) if error.kind() == WouldBlock => None,
            Err(error) => return Err(error),
        };
        match count {
            Some(count) => tls.reader().consume(count),
            None => {
                tls.read_tls(&mut NonBlocking(&self.tcp))?;
                tls.process_new_packets().map_err(io::Error::other)?;
            }
        }
        Ok(count)
    }

    /// What it has taken may wait for a flush.
    #[inline]
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &self.tls else { return self.tcp.try_write(bytes) };
        self.try_flush()?;
        tls.lock().writer().write(bytes)
    }

    #[inline]
    pub fn try_flush(&self) -> io::Result<()> {
        let Some(tls) = &self.tls else { return Ok(()) };
        let mut tls = tls.lock();
        while tls.wants_write() {
            tls.write_tls(&mut NonBlocking(&self.tcp))?;
        }
        Ok(())
    }

    /// Closing with unread input would reset the connection, and could lose what was sent last.
    pub async fn finish(mut self) -> io::Result<()> {
        self.tls.iter_mut().for_each(|tls| tls.get_mut().send_close_notify());
        while self.try_flush().is_err_and(|error| error.kind() == WouldBlock) {
            self.writable().await?;
        }
        self.tcp.shutdown().await?;
        tokio::io::copy(&mut self.tcp, &mut tokio::io::sink()).await.map(drop)
    }
}
