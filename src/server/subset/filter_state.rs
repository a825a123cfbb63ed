//! Which of its table's rows a subset has, and the limits on what that may cost.

use crate::filter::{Fault, Filter, Interest, too_much_memory};
use crate::log::{Change, Commit, Row};
use crate::offload::aside;
use crate::protocol::{
    Code, Lsn, MAX_FILTER_BYTES_PER_CONNECTION, MAX_SET_ROWS_PER_CONNECTION, MAX_UNINDEXED_SUBSETS,
    Refusal,
};
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub enum FilterState {
    Everything,
    /// Its rule has yet to be compiled. If the client holds rows, that must give these constants.
    Unknown {
        expected: Option<u64>,
    },
    Known(Box<Known>),
}

pub struct Known {
    pub filter: Filter,
    pub interests: Vec<Arc<Interest>>,
    /// The transaction at which the feed stands changes its sets, so rows may come and go.
    pub membership_change: Option<Commit>,
    /// It was compiled for other claims than the connection has now.
    pub is_doubted: bool,
    /// For changes only: the filter before the transaction at this LSN.
    earlier: Option<(Lsn, Filter)>,
    unindexed: Option<[OwnedSemaphorePermit; 2]>,
    _set_rows: OwnedSemaphorePermit,
    _memory: OwnedSemaphorePermit,
}

/// What a connection's filters may still take.
#[derive(Clone)]
pub struct Quota {
    unindexed_in_all: Arc<Semaphore>,
    unindexed: Arc<Semaphore>,
    set_rows: Arc<Semaphore>,
    memory: Arc<Semaphore>,
}

pub fn faulted(filter: &Filter) -> Refusal {
    Code::Unsupported.because(format!(
        "{}: on some row a cast fails, a subquery finds several values where one is wanted, \
         or matching takes too long or too much memory",
        filter.program.places
    ))
}

/// Indexing a filter, or trying it on a row, costs no more than binding this much SQL.
pub fn cost_bytes(filter: &Filter) -> usize {
    filter.program.memory_bytes / 256
}

impl Quota {
    pub fn new(unindexed_in_all: Arc<Semaphore>) -> Quota {
        Quota {
            unindexed_in_all,
            unindexed: Arc::new(Semaphore::new(MAX_UNINDEXED_SUBSETS)),
            set_rows: Arc::new(Semaphore::new(MAX_SET_ROWS_PER_CONNECTION)),
            memory: Arc::new(Semaphore::new(MAX_FILTER_BYTES_PER_CONNECTION)),
        }
    }

    fn take_set_rows(&self, filter: &Filter) -> Result<OwnedSemaphorePermit, Refusal> {
        self.set_rows
            .clone()
            .try_acquire_many_owned(filter.size().weight() as u32)
            .map_err(|_| too_many_set_rows())
    }

    fn take_memory(&self, filter: &Filter) -> Result<OwnedSemaphorePermit, Refusal> {
        let bytes = filter.program.memory_bytes.try_into().unwrap_or(u32::MAX);
        self.memory.clone().try_acquire_many_owned(bytes).map_err(|_| too_much_memory())
    }

    fn take_unindexed(&self) -> Result<[OwnedSemaphorePermit; 2], Refusal> {
        let take = |from: &Arc<Semaphore>, limit: String| {
            from.clone().try_acquire_owned().map_err(|_| {
                Code::TooLarge.because(format!(
                    "{limit} subsets that no index can serve; add a test with = or IN to `where`"
                ))
            })
        };
        Ok([
            take(&self.unindexed, format!("a connection has at most {MAX_UNINDEXED_SUBSETS}"))?,
            take(&self.unindexed_in_all, "the server has reached its --max-unindexed".into())?,
        ])
    }
}

pub fn too_many_set_rows() -> Refusal {
    Code::TooLarge.because(format!(
        "the subqueries of a connection's subsets may find at most {MAX_SET_ROWS_PER_CONNECTION} rows"
    ))
}

impl FilterState {
    /// `commit` is the transaction that is about to be sent, if the filter has taken it in already.
    pub fn set(
        &mut self,
        filter: Filter,
        commit: Option<Commit>,
        quota: &Quota,
    ) -> Result<(), Refusal> {
        let (earlier, unindexed) =
            match std::mem::replace(self, FilterState::Unknown { expected: None }) {
                FilterState::Known(known) => (Some(known.filter), known.unindexed),
                _ => (None, None),
            };
        let memory = quota.take_memory(&filter)?;
        let interests =
            aside(cost_bytes(&filter), || filter.interests()).map_err(|Fault| faulted(&filter))?;
        let is_unindexed = interests.iter().any(|interest| interest.is_unindexed);
        let unindexed = is_unindexed.then(|| unindexed.map_or_else(|| quota.take_unindexed(), Ok));
        *self = FilterState::Known(Box::new(Known {
            unindexed: unindexed.transpose()?,
            _set_rows: quota.take_set_rows(&filter)?,
            _memory: memory,
            filter,
            interests,
            membership_change: None,
            is_doubted: false,
            earlier: commit.map(|commit| commit.lsn).zip(earlier),
        }));
        Ok(())
    }

    pub fn turns_at(&self, commit: &Commit) -> bool {
        self.known().is_some() && self.yet_to_note(commit).is_none()
    }

    /// Its filter, unless the sets have this transaction in them already.
    pub fn yet_to_note(&self, commit: &Commit) -> Option<&Filter> {
        let known =
            self.known().filter(|it| it.earlier.as_ref().is_none_or(|(lsn, _)| *lsn != commit.lsn));
        known.map(|known| &known.filter)
    }

    pub fn known(&self) -> Option<&Known> {
        if let FilterState::Known(known) = self { Some(known) } else { None }
    }

    pub fn known_mut(&mut self) -> Option<&mut Known> {
        if let FilterState::Known(known) = self { Some(known) } else { None }
    }

    pub fn filter(&self) -> Option<&Filter> {
        self.known().map(|known| &known.filter)
    }

    /// Of the constants, for a handle.
    pub fn digest(&self) -> u64 {
        self.filter().map_or(0, |filter| filter.program.digest)
    }

    /// The change as the subset sees it, if it does. `was_sent` is asked about a prior row that this
    /// transaction may itself have written.
    pub fn pass<'c>(
        &self,
        change: &Change<'c>,
        commit: &Commit,
        was_sent: impl FnOnce(Row<'c>) -> bool,
    ) -> Result<Option<Change<'c>>, Fault> {
        let known = match self {
            FilterState::Everything => return Ok(Some(*change)),
            FilterState::Unknown { .. } => return Err(Fault),
            FilterState::Known(known) => known,
        };
        match (&known.earlier, change.prior) {
            // Access that this very transaction gives does not reach back to before it.
            (Some((lsn, earlier)), Some(prior))
                if *lsn == commit.lsn && !earlier.admits(prior)? && !was_sent(prior) =>
            {
                known.filter.seen(&Change { prior: None, ..*change })
            }
            _ => known.filter.seen(change),
        }
    }
}
