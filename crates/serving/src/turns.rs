//! Shares something scarce among users: in the order asked, but never all of it to one.

use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A digest of a role and a `sub` claim. Visitors without a token are one user.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct User(pub u64);

impl User {
    /// For pgwake's own work, and for a client that has yet to sign in.
    pub const NOBODY: User = User(0);
}

#[derive(Clone)]
pub struct Turns(Arc<State>);

struct State {
    all: Arc<Semaphore>,
    /// What one user may hold or queue for. Further requests wait aside, so they delay no one else.
    share: usize,
    users: Mutex<HashMap<User, Arc<Semaphore>>>,
    count: usize,
    requests: AtomicUsize,
}

/// Ends when it is dropped.
pub struct Turn {
    _permits: [OwnedSemaphorePermit; 2],
    _request: Request,
}

/// Keeps its user's entry while it waits or runs.
struct Request {
    turns: Turns,
    user: User,
}

impl Turns {
    /// A quarter, and at least one of two, is always left to the other users.
    pub fn new(count: usize) -> Turns {
        Turns(Arc::new(State {
            all: Arc::new(Semaphore::new(count)),
            share: (count - count.div_ceil(4)).max(1),
            users: Mutex::default(),
            count,
            requests: AtomicUsize::new(0),
        }))
    }

    /// Safe to cancel.
    pub async fn take(&self, user: User) -> Turn {
        let (request, share) = self.request(user);
        let own = share.acquire_owned().await.expect("it is never closed");
        let common = self.0.all.clone().acquire_owned().await.expect("it is never closed");
        Turn { _permits: [common, own], _request: request }
    }

    pub fn try_take(&self, user: User) -> Option<Turn> {
        let (request, share) = self.request(user);
        let own = share.try_acquire_owned().ok()?;
        let common = self.0.all.clone().try_acquire_owned().ok()?;
        Some(Turn { _permits: [common, own], _request: request })
    }

    pub fn is_anyone_waiting(&self) -> bool {
        self.waiting() > 0
    }

    /// How many times over those who wait could fill it.
    pub fn backlog(&self) -> usize {
        self.waiting() / self.0.count
    }

    fn waiting(&self) -> usize {
        let held = self.0.count - self.0.all.available_permits();
        self.0.requests.load(Ordering::Relaxed).saturating_sub(held)
    }

    fn request(&self, user: User) -> (Request, Arc<Semaphore>) {
        let State { users, share, requests, .. } = &*self.0;
        let mut users = users.lock();
        let share = users.entry(user).or_insert_with(|| Arc::new(Semaphore::new(*share)));
        requests.fetch_add(1, Ordering::Relaxed);
        (Request { turns: self.clone(), user }, share.clone())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let State { users, requests, .. } = &*self.turns.0;
        requests.fetch_sub(1, Ordering::Relaxed);
        let mut users = users.lock();
        if users.get(&self.user).is_some_and(|share| Arc::strong_count(share) == 1) {
            users.remove(&self.user);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::FutureExt;

    const ANN: User = User(1);
    const BOB: User = User(2);

    fn all_that_it_gets(turns: &Turns, user: User) -> Vec<Turn> {
        std::iter::from_fn(|| turns.try_take(user)).collect()
    }

    #[test]
    fn one_user_never_holds_all_unless_there_is_only_one() {
        for (count, share) in [(1, 1), (2, 1), (8, 6), (16, 12)] {
            let turns = Turns::new(count);
            let held = all_that_it_gets(&turns, ANN);
            assert_eq!((held.len(), all_that_it_gets(&turns, BOB).len()), (share, count - share));
        }
    }

    #[test]
    fn a_users_backlog_does_not_queue_ahead_of_another_user() {
        let turns = Turns::new(1);
        let held = turns.try_take(ANN);
        let mut backlog = Vec::from_iter((0..100).map(|_| Box::pin(turns.take(ANN))));
        let mut other = Box::pin(turns.take(BOB));
        assert!(backlog.iter_mut().all(|request| request.now_or_never().is_none()));
        assert!((&mut other).now_or_never().is_none() && turns.is_anyone_waiting());

        drop(held);
        assert!((&mut backlog[0]).now_or_never().is_none());
        assert!(other.now_or_never().is_some());
        drop(backlog);
        assert!(!turns.is_anyone_waiting() && turns.0.users.lock().is_empty());
    }
}
