//! Follows subsets of changes only across connections, and misses no transaction.

use crate::reconnecting::{Received, Reconnecting};
use crate::{Bookmark, Error, Frame, Login};
use pgwake_protocol::{Request, Response, Subscribe, SubsetId};

pub struct ChangeStream {
    link: Reconnecting,
    request: Subscribe,
    bookmark: Bookmark,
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
        let request = Subscribe { snapshot: Some(false), ..request };
        let link = Reconnecting::open(login, &[Request::Subscribe(request.clone())]).await?;
        Ok(ChangeStream { link, request, bookmark: Bookmark::default() })
    }

    /// Fails only where another connection would not help.
    pub async fn next(&mut self) -> Result<Event, Error> {
        let opening = || {
            let from = self.bookmark.resume().or_else(|| self.request.from.clone());
            vec![Request::Subscribe(Subscribe { from, ..self.request.clone() })]
        };
        let (response, frame) = match self.link.next(opening).await? {
            Received::Message(response, frame) => (response, frame),
            Received::Interrupted { cause } => return Ok(Event::Interrupted { cause }),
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
            self.link.note_progress();
        }
        Ok(ended.unwrap_or(Event::Message(response, frame)))
    }
}
