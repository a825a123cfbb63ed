//! One connection, which tells a failure that may pass from one that will not.

use crate::{Frame, Socket};
use pgwake_protocol::{Code, ErrorReport, Request, Response};
use std::time::Duration;
use tokio::time::{Instant, timeout, timeout_at};

/// Several missed `PROGRESS` messages.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
/// For a write of a few megabytes on a slow link.
const SEND_LIMIT: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another connection may do better.
    #[error("{cause}")]
    Interrupted { cause: String, retry_after: Duration },
    /// The server has ended the connection, and would end another.
    #[error("{message}")]
    Refused { code: Code, message: String },
    #[error("this server needs a token; {advice}")]
    TokenNeeded { advice: &'static str },
    #[error("the server sent a malformed message")]
    Malformed(#[from] serde_json::Error),
}

#[derive(Clone)]
pub struct Login {
    /// Like `ws://127.0.0.1:7070/sync`.
    pub url: String,
    pub token: Option<String>,
    /// The next connection may have a newer token, so a refusal of this one is only an interruption.
    pub is_renewed: bool,
    /// How the program's user gives a token.
    pub token_advice: &'static str,
}

pub struct Connection {
    socket: Socket,
    heard: Instant,
    login: Login,
}

impl Connection {
    pub async fn open(login: &Login) -> Result<Connection, Error> {
        let Login { url, token, .. } = login;
        let socket = Socket::connect(url, token.as_deref()).await.map_err(|error| {
            let hint = match error.to_string().contains("InvalidContentType") {
                true => "; it does not speak TLS there, so try ws://",
                false if url.ends_with("/sync") => "",
                false => "; the URL normally ends in /sync",
            };
            interrupted(format!("cannot connect to {url}: {error}{hint}"))
        })?;
        Ok(Connection { socket, heard: Instant::now(), login: login.clone() })
    }

    /// A connection that has ended says why at the next [`Connection::frame`].
    pub async fn send(&mut self, request: &Request) -> Result<(), Error> {
        let _ = timeout(SEND_LIMIT, self.socket.send(request))
            .await
            .map_err(|_| interrupted("the server takes nothing"))?;
        self.heard = Instant::now();
        Ok(())
    }

    /// Safe to cancel.
    pub async fn frame(&mut self) -> Result<Frame, Error> {
        // Not before a moment, since frames may have waited unread while we were busy.
        let deadline = (self.heard + SILENCE_LIMIT).max(Instant::now() + Duration::from_millis(50));
        let frame = timeout_at(deadline, self.socket.receive_frame()).await;
        let frame = frame.map_err(|_| interrupted("the server is silent"))?;
        // Its message has its cause already.
        let frame = frame.map_err(|error| interrupted(error.to_string()))?;
        self.heard = Instant::now();
        Ok(frame)
    }

    pub async fn next(&mut self) -> Result<Response, Error> {
        Ok(self.next_with_frame().await?.0)
    }

    pub async fn next_with_frame(&mut self) -> Result<(Response, Frame), Error> {
        loop {
            let frame = self.frame().await?;
            if let Some(response) = self.parse(&frame)? {
                return Ok((response, frame));
            }
        }
    }

    /// Fails on an `ERROR` that ends the connection, or that another connection would not get.
    pub fn parse(&self, frame: &str) -> Result<Option<Response>, Error> {
        match Response::parse(frame)? {
            Some(Response::Error(report))
                if report.subset.is_none() || report.code == Code::Unavailable =>
            {
                Err(self.failure(report))
            }
            response => Ok(response),
        }
    }

    fn failure(&self, ErrorReport { code, message, retry_after, .. }: ErrorReport) -> Error {
        let retry_after = Duration::from_millis(retry_after.unwrap_or(0));
        match (code, &self.login.token) {
            (Code::Unauthorized, None) => Error::TokenNeeded { advice: self.login.token_advice },
            (Code::Unauthorized, _) if self.login.is_renewed => interrupted(message),
            (Code::Unavailable, _) => Error::Interrupted { cause: message, retry_after },
            _ => Error::Refused { code, message },
        }
    }
}

fn interrupted(cause: impl Into<String>) -> Error {
    Error::Interrupted { cause: cause.into(), retry_after: Duration::ZERO }
}
