//! A connection that is made again after each interruption.

use crate::{Connection, Error, Frame, Login, backoff};
use pgwake_protocol::{Request, Response};
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Reconnecting {
    login: Login,
    /// `None` after an interruption.
    connection: Option<Connection>,
    /// Since the last progress.
    failures: u32,
    retry_after: Duration,
}

pub enum Received {
    Message(Response, Frame),
    Interrupted { cause: String },
}

impl Reconnecting {
    /// Fails if the first connection does, which usually means a wrong URL.
    pub async fn open(login: Login, opening: &[Request]) -> Result<Reconnecting, Error> {
        let connection = Some(connect(&login, opening).await?);
        Ok(Reconnecting { login, connection, failures: 0, retry_after: Duration::ZERO })
    }

    /// A new connection begins with `opening`. Fails only where another would not help.
    pub async fn next(
        &mut self,
        opening: impl FnOnce() -> Vec<Request>,
    ) -> Result<Received, Error> {
        match self.receive(opening).await {
            Ok((response, frame)) => Ok(Received::Message(response, frame)),
            Err(Error::Interrupted { cause, retry_after }) => {
                (self.connection, self.retry_after) = (None, retry_after);
                self.failures = self.failures.saturating_add(1);
                Ok(Received::Interrupted { cause })
            }
            Err(error) => Err(error),
        }
    }

    /// Without a connection it is dropped, so the next opening must make up for it.
    pub async fn send(&mut self, request: &Request) {
        if let Some(connection) = &mut self.connection
            && connection.send(request).await.is_err()
        {
            self.connection = None;
        }
    }

    /// The next pause is then a short one again.
    pub fn note_progress(&mut self) {
        self.failures = 0;
    }

    async fn receive(
        &mut self,
        opening: impl FnOnce() -> Vec<Request>,
    ) -> Result<(Response, Frame), Error> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            None => {
                let pause = backoff(FIRST_PAUSE, self.failures, LONGEST_PAUSE);
                tokio::time::sleep(pause.max(self.retry_after)).await;
                self.connection.insert(connect(&self.login, &opening()).await?)
            }
        };
        connection.next_with_frame().await
    }
}

async fn connect(login: &Login, opening: &[Request]) -> Result<Connection, Error> {
    let mut connection = Connection::open(login).await?;
    for request in opening {
        connection.send(request).await?;
    }
    Ok(connection)
}
