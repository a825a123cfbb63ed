//! Which of its table's rows a subset has, and the limits on what that may cost.

use crate::access::View;
use crate::filter::{
    Fault, Filter, Interest, Interests, Parents, ParentsAt, Transition, too_much_memory,
};
use crate::log::{Change, Commit, Cut, Row};
use crate::offload::aside;
use crate::protocol::{
    ChangeKind, Code, Lsn, MAX_FILTER_BYTES_PER_CONNECTION, MAX_SET_ROWS_PER_CONNECTION,
    MAX_UNINDEXED_SUBSETS, ProtocolError,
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
    interests: Interests,
    /// The transaction at which the feed stands may change its sets.
    pub awaited_step: Option<Commit>,
    /// It was compiled for other claims than the connection has now.
    pub is_doubted: bool,
    /// While the transaction that changed its sets is being sent.
    earlier: Option<Earlier>,
    unindexed: Option<[OwnedSemaphorePermit; 2]>,
    _set_rows: OwnedSemaphorePermit,
    _memory: OwnedSemaphorePermit,
}

/// A filter as it was before the transaction at `lsn`.
struct Earlier {
    lsn: Lsn,
    filter: Filter,
    interests: Interests,
}

/// What a connection's filters may still take.
#[derive(Clone)]
pub struct Quota {
    unindexed_in_all: Arc<Semaphore>,
    unindexed: Arc<Semaphore>,
    set_rows: Arc<Semaphore>,
    memory: Arc<Semaphore>,
}

/// For filters that are worked out together, before any takes its share of the quota.
#[derive(Default)]
pub struct SetBudget(usize);

impl SetBudget {
    pub fn take(&mut self, filter: &Filter) -> Result<(), ProtocolError> {
        let total = self.0 + filter.size().weight();
        (total <= MAX_SET_ROWS_PER_CONNECTION).then(|| self.0 = total).ok_or_else(too_many_set_rows)
    }
}

pub fn faulted(filter: &Filter) -> ProtocolError {
    Code::Unsupported.because(format!(
        "{}: on some row a cast fails, a subquery finds several values where one is wanted, \
         or matching takes too long or too much memory",
        filter.program.main.place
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

    fn take_set_rows(&self, filter: &Filter) -> Result<OwnedSemaphorePermit, ProtocolError> {
        self.set_rows
            .clone()
            .try_acquire_many_owned(filter.size().weight() as u32)
            .map_err(|_| too_many_set_rows())
    }

    fn take_memory(&self, filter: &Filter) -> Result<OwnedSemaphorePermit, ProtocolError> {
        let bytes = filter.program.memory_bytes.try_into().unwrap_or(u32::MAX);
        self.memory.clone().try_acquire_many_owned(bytes).map_err(|_| too_much_memory())
    }

    fn take_unindexed(&self) -> Result<[OwnedSemaphorePermit; 2], ProtocolError> {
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

fn too_many_set_rows() -> ProtocolError {
    Code::TooLarge.because(format!(
        "the subqueries of a connection's subsets may find at most {MAX_SET_ROWS_PER_CONNECTION} rows"
    ))
}

impl Known {
    pub fn interests(&self) -> impl Iterator<Item = &Arc<Interest>> + Clone {
        let earlier = self.earlier.iter().flat_map(|earlier| earlier.interests.iter());
        self.interests.iter().chain(earlier)
    }
}

impl FilterState {
    /// Before its rule is compiled.
    pub fn of(view: &View, expected: Option<u64>) -> FilterState {
        if view.rule.is_some() {
            FilterState::Unknown { expected }
        } else {
            FilterState::Everything
        }
    }

    pub fn set(&mut self, filter: Filter, view: &View, quota: &Quota) -> Result<(), ProtocolError> {
        // A child's rows are found by their parents.
        let has_parent = view.plan.as_ref().is_some_and(|plan| plan.has_parent());
        let interests = aside(cost_bytes(&filter), || Interests::of(&filter, !has_parent));
        self.replace(filter, interests, None, quota)
    }

    /// Takes in the transaction that is about to be sent.
    pub fn step(
        &mut self,
        transition: Transition,
        lsn: Lsn,
        quota: &Quota,
    ) -> Result<(), ProtocolError> {
        let Some(known) = self.known() else { return Ok(()) };
        let interests = aside(cost_bytes(&known.filter), || known.interests.after(&transition));
        let earlier =
            Earlier { lsn, filter: transition.before, interests: known.interests.clone() };
        self.replace(transition.after, interests, Some(earlier), quota)
    }

    fn replace(
        &mut self,
        filter: Filter,
        interests: Result<Interests, Fault>,
        earlier: Option<Earlier>,
        quota: &Quota,
    ) -> Result<(), ProtocolError> {
        let unindexed = self.known_mut().and_then(|known| known.unindexed.take());
        // Its share of the quota is given back first.
        *self = FilterState::Unknown { expected: None };
        let memory = quota.take_memory(&filter)?;
        let interests = interests.map_err(|Fault| faulted(&filter))?;
        let is_unindexed = interests.iter().any(|interest| interest.is_unindexed);
        let unindexed = is_unindexed.then(|| unindexed.map_or_else(|| quota.take_unindexed(), Ok));
        *self = FilterState::Known(Box::new(Known {
            unindexed: unindexed.transpose()?,
            _set_rows: quota.take_set_rows(&filter)?,
            _memory: memory,
            filter,
            interests,
            awaited_step: None,
            is_doubted: false,
            earlier,
        }));
        Ok(())
    }

    pub fn await_step(&mut self, commit: Commit) {
        if let Some(known) = self.known_mut() {
            known.awaited_step = Some(commit);
        }
    }

    pub fn is_in_a_step(&self) -> bool {
        self.known().is_some_and(|known| known.earlier.is_some())
    }

    /// Once all up to `lsn` has been sent.
    pub fn end_step(&mut self, lsn: Lsn) {
        if let Some(known) = self.known_mut() {
            known.earlier.take_if(|earlier| earlier.lsn <= lsn);
        }
    }

    /// Its filter, unless the sets have this transaction in them already.
    pub fn yet_to_step(&self, commit: &Commit) -> Option<&Filter> {
        self.filter().filter(|_| self.earlier(commit).is_none())
    }

    fn earlier(&self, commit: &Commit) -> Option<&Filter> {
        let earlier = self.known()?.earlier.as_ref()?;
        (earlier.lsn == commit.lsn).then_some(&earlier.filter)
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

    /// The change as the subset sees it, if it does. A row that enters is an `INSERT` and one that
    /// leaves a `DELETE`, with nothing of its other image.
    ///
    /// Access that a transaction gives or takes does not reach back to before it. So there
    /// `was_written` is asked whether the prior row is of its own making.
    pub fn pass<'c>(
        &self,
        change: &Change<'c>,
        (commit, parents): (&Commit, &Parents),
        was_written: impl FnOnce(Row<'c>) -> bool,
    ) -> Result<Option<Change<'c>>, Fault> {
        let filter = match self {
            FilterState::Everything => return Ok(Some(*change)),
            FilterState::Unknown { .. } => return Err(Fault),
            FilterState::Known(known) => &known.filter,
        };
        let image = |row: Option<Row<'c>>, filter: &Filter, lsn: Lsn| {
            let admits = |row| filter.admits(row, ParentsAt(parents, &Cut::at(lsn)));
            Ok(if row.map_or(Ok(false), admits)? { row } else { None })
        };
        let prior = match self.earlier(commit).filter(|_| !change.prior.is_some_and(was_written)) {
            Some(earlier) => image(change.prior, earlier, commit.just_before())?,
            None => image(change.prior, filter, commit.lsn)?,
        };
        let post = image(change.post, filter, commit.lsn)?;
        let kind = match (prior, post) {
            (Some(_), Some(_)) => ChangeKind::Update,
            (Some(_), None) => ChangeKind::Delete,
            (None, Some(_)) => ChangeKind::Insert,
            (None, None) if change.kind == ChangeKind::Truncate => change.kind,
            (None, None) => return Ok(None),
        };
        Ok(Some(Change { kind, table: change.table, prior, post }))
    }
}
