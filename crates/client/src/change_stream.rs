//! Follows subsets of changes only across connections, and misses no transaction.

use crate::{Bookmark, Connection, Error, Frame, Login, backoff};
use pgwake_protocol::{Request, Response, Subscribe, SubsetId};
use std::time::Duration;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct ChangeStream {
    login: Login,
    request: Subscribe,
    bookmark: Bookmark,
    /// `None` after an interruption.
    connection: Option<Connection>,
    /// Since the position last moved.
    failures: u32,
    retry_after: Duration,
}

pub enum Event {
    Message(Response, Frame),
    /// A subset was refused, or has ended for good.
    Ended {
        subset: SubsetId,
        was_live: bool,
        message: String,
    },
    /// The parts of an unfinished transaction are void, and will come again.
    Interrupted {
        cause: String,
    },
}

impl ChangeStream {
    /// Fails if the first connection does, which usually means a wrong URL.
    pub async fn open(login: Login, request: Subscribe) -> Result<ChangeStream, Error> {
        let mut stream = ChangeStream {
            login,
            request: Subscribe { snapshot: Some(false), ..request },
            bookmark: Bookmark::default(),
            connection: None,
            failures: 0,
            retry_after: Duration::ZERO,
        };
        stream.connection = Some(stream.connect().await?);
        Ok(stream)
    }

    /// Fails only where another connection would not help.
    pub async fn next(&mut self) -> Result<Event, Error> {
        match self.receive().await {
            Err(Error::Interrupted { cause, retry_after }) => {
                (self.connection, self.retry_after) = (None, retry_after);
                self.failures = self.failures.saturating_add(1);
                Ok(Event::Interrupted { cause })
            }
            outcome => outcome,
        }
    }

    async fn receive(&mut self) -> Result<Event, Error> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            None => {
                let pause = backoff(FIRST_PAUSE, self.failures, LONGEST_PAUSE);
                tokio::time::sleep(pause.max(self.retry_after)).await;
                let connection = self.connect().await?;
                self.connection.insert(connection)
            }
        };
        let (response, frame) = loop {
            let frame = connection.frame().await?;
            if let Some(response) = connection.parse(&frame)? {
                break (response, frame);
            }
        };
        let ended = match &response {
            Response::Error(report) => report.subset.clone().map(|subset| Event::Ended {
                was_live: self.bookmark.handles.contains_key(&subset),
                message: report.message.clone(),
                subset,
            }),
            _ => None,
        };
        let position = self.bookmark.position;
        self.bookmark.note(&response);
        if self.bookmark.position != position {
            self.failures = 0;
        }
        Ok(ended.unwrap_or(Event::Message(response, frame)))
    }

    async fn connect(&self) -> Result<Connection, Error> {
        let from = self.bookmark.resume().or_else(|| self.request.from.clone());
        let mut connection = Connection::open(&self.login).await?;
        connection.send(&Request::Subscribe(Subscribe { from, ..self.request.clone() })).await?;
        Ok(connection)
    }
}
