//! Keeps a replica across connections, and sends each write until it has its outcome.

use crate::reconnecting::{Received, Reconnecting};
use crate::{Error, Login, Replica};
use pgwake_protocol::{
    Accepted, ChangeRequest, Code, Rejected, Request, Response, Subscribe, Subset, SubsetId, TxnId,
    Write,
};
use serde_json::value::to_raw_value;
use std::collections::VecDeque;

pub struct Client {
    link: Reconnecting,
    replica: Replica,
    request: Subscribe,
    unanswered: VecDeque<Write>,
}

#[derive(Debug)]
pub enum Update {
    /// The replica is at a new position, or a subset has become live.
    Moved,
    Accepted(Accepted),
    Rejected(Rejected),
    /// The write was first sent so long ago that its outcome has been dropped.
    Unknown(TxnId),
    /// A subset was refused, or has ended for good.
    Ended {
        subset: SubsetId,
        code: Code,
        message: String,
    },
    /// The rows stay as they are until it has connected again.
    Interrupted {
        cause: String,
    },
}

fn subscription(subsets: &[Subset]) -> Result<Subscribe, Error> {
    let subsets = subsets.iter().map(to_raw_value).collect::<Result<_, _>>()?;
    Ok(Subscribe { subsets: Some(subsets), ..Subscribe::default() })
}

impl Client {
    /// Fails if the first connection does, which usually means a wrong URL.
    pub async fn open(login: Login, subsets: &[Subset]) -> Result<Client, Error> {
        let request = subscription(subsets)?;
        let link = Reconnecting::open(login, &[Request::Subscribe(request.clone())]).await?;
        Ok(Client { link, replica: Replica::default(), request, unanswered: VecDeque::new() })
    }

    pub fn replica(&self) -> &Replica {
        &self.replica
    }

    /// States the whole set of subsets anew.
    pub async fn subscribe(&mut self, subsets: &[Subset]) -> Result<(), Error> {
        self.request = subscription(subsets)?;
        self.link.send(&Request::Subscribe(self.request.clone())).await;
        Ok(())
    }

    /// It applies at most once, however often it is sent. Its outcome comes from [`Client::next`].
    pub async fn write(&mut self, changes: &[ChangeRequest]) -> Result<TxnId, Error> {
        let (id, since) = (TxnId(uuid::Uuid::new_v4()), self.replica.position());
        let write = Write { id, changes: to_raw_value(changes)?, since, refusal: None };
        self.unanswered.push_back(write.clone());
        self.link.send(&Request::Txn(write)).await;
        Ok(id)
    }

    /// Nothing happens between calls. Fails only where another connection would not help.
    pub async fn next(&mut self) -> Result<Update, Error> {
        loop {
            let opening = || {
                let from = self.replica.resume();
                let subscribe = Request::Subscribe(Subscribe { from, ..self.request.clone() });
                [subscribe]
                    .into_iter()
                    .chain(self.unanswered.iter().cloned().map(Request::Txn))
                    .collect()
            };
            let (id, answer) = match self.link.next(opening).await? {
                Received::Interrupted { cause } => return Ok(Update::Interrupted { cause }),
                Received::Message(Response::TxnAccepted(accepted), _) => {
                    (accepted.id, Update::Accepted(accepted))
                }
                Received::Message(Response::TxnRejected(rejected), _) => {
                    (rejected.id, Update::Rejected(rejected))
                }
                Received::Message(Response::TxnUnknown { id }, _) => (id, Update::Unknown(id)),
                Received::Message(response, _) => match self.apply(response)? {
                    Some(update) => return Ok(update),
                    None => continue,
                },
            };
            self.unanswered.pop_front_if(|write| write.id == id);
            self.link.note_progress();
            return Ok(answer);
        }
    }

    fn apply(&mut self, response: Response) -> Result<Option<Update>, Error> {
        let ended = match &response {
            Response::Error(report) => report.subset.clone().map(|subset| Update::Ended {
                subset,
                code: report.code,
                message: report.message.clone(),
            }),
            _ => None,
        };
        let position = self.replica.position();
        let has_moved = self.replica.apply(response)?;
        if self.replica.position() != position {
            self.link.note_progress();
        }
        Ok(ended.or(has_moved.then_some(Update::Moved)))
    }
}
