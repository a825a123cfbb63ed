//! Answers that are worked out by the first who asks, while the others wait for them.

use super::error::QueryError;
use crate::access::Identity;
use crate::catalog::Watcher;
use crate::log::Commit;
use crate::turns::User;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

/// Answers are weighed in rows of about this size.
pub const ROW_BYTES: usize = 128;
const CAPACITY: u64 = 250_000;
const MIN_WEIGHT: u64 = 16;
const KEPT_FAILURES: usize = 1_024;
/// All that a connection's stream waits for one transaction's answers.
const STREAM_TIMEOUT: Duration = Duration::from_secs(2);

/// Who asks, and how long they can wait.
#[derive(Clone)]
pub struct Asker {
    /// `None` for the server itself.
    pub(super) identity: Option<Arc<Identity>>,
    deadline: Option<Instant>,
    /// How long ago the transaction committed at which the asker stands.
    pub lag: Duration,
}

pub struct Memo<T> {
    answers: Cache<u128, T, ByRows<T>>,
    /// So that of many who are in a hurry, only one finds out.
    failures: Cache<u128, ()>,
}

#[derive(Clone)]
struct ByRows<T>(fn(&T) -> usize);

impl Asker {
    pub fn user(&self) -> User {
        self.identity.as_ref().map_or(User::NOBODY, |identity| identity.user())
    }

    pub(super) fn is_in_a_hurry(&self) -> bool {
        self.deadline.is_some()
    }

    pub fn patient(identity: &Arc<Identity>) -> Asker {
        Asker { identity: Some(identity.clone()), deadline: None, lag: Duration::ZERO }
    }

    /// For one whose stream stands at this commit meanwhile, and who has another way to go on.
    pub fn in_a_hurry(identity: Option<&Arc<Identity>>, at: &Commit, watcher: &Watcher) -> Asker {
        Asker {
            identity: identity.cloned(),
            deadline: Some(Instant::now() + STREAM_TIMEOUT),
            lag: watcher.latest().now().duration_since(at.time).try_into().unwrap_or_default(),
        }
    }
}

impl<T> Weighter<u128, T> for ByRows<T> {
    fn weight(&self, _: &u128, answer: &T) -> u64 {
        MIN_WEIGHT + self.0(answer) as u64
    }
}

impl<T: Clone> Memo<T> {
    pub fn new(rows: fn(&T) -> usize) -> Memo<T> {
        Memo::with_room_for(CAPACITY, rows)
    }

    pub fn with_room_for(capacity: u64, rows: fn(&T) -> usize) -> Memo<T> {
        // With several shards, each would refuse an answer that is large for its share.
        let mut options = OptionsBuilder::new();
        options.shards(1).estimated_items_capacity(1_024).weight_capacity(capacity);
        let options = options.build().expect("both capacities are given");
        let (hasher, lifecycle) = (DefaultHashBuilder::default(), DefaultLifecycle::default());
        let answers = Cache::with_options(options, ByRows(rows), hasher, lifecycle);
        Memo { answers, failures: Cache::new(KEPT_FAILURES) }
    }

    pub fn insert(&self, question: u128, answer: T) {
        self.answers.insert(question, answer);
    }

    /// Without a `question`, the answer is for this asker alone.
    pub async fn answer(
        &self,
        question: Option<u128>,
        asker: &Asker,
        work: impl Future<Output = Result<T, QueryError>>,
    ) -> Result<T, QueryError> {
        let work = Box::pin(work);
        let Some(question) = question else { return work.await };
        let Some(deadline) = asker.deadline else {
            return self.answers.get_or_insert_async(&question, work).await;
        };
        let first_try = async {
            self.failures.get(&question).map_or(Ok(()), |()| Err(QueryError::Late))?;
            let answer =
                tokio::time::timeout_at(deadline, work).await.unwrap_or(Err(QueryError::Late));
            answer.inspect_err(|_| self.failures.insert(question, ()))
        };
        let answer = self.answers.get_or_insert_async(&question, first_try);
        tokio::time::timeout_at(deadline, answer).await.map_err(|_| QueryError::Late)?
    }
}
