//! What is asked of Postgres for a connection's subsets, and what comes back. Most of it is a job,
//! which runs beside the stream.

use super::filter_state::{FilterState, Quota};
use super::kind::Interruption;
use super::member::{Held, Next};
use super::watch::Watch;
use crate::access::{Identity, Selection, View};
use crate::catalog::CatalogSnapshot;
use crate::filter::{Filter, Transition};
use crate::log::{Cut, Offset};
use crate::protocol::{Lsn, ProtocolError, ResetReason, SubsetId};
use crate::query::{Freshness, Membership, Viewer};
use crate::screen::Node;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use tokio_util::sync::{CancellationToken, DropGuard};

pub struct Job {
    pub id: JobId,
    pub identity: Arc<Identity>,
    pub work: Work,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct JobId(pub u64);

pub enum Work {
    Load(Vec<Task>, Quota),
    /// Each from its cut, under its filter there. Without a horizon, to the present.
    Amend(Vec<(Task, Filter, Cut)>, Option<Horizon>),
    /// Likewise. Together they may hold so many bytes.
    Screens(Vec<ScreenTask>, Option<Horizon>, usize),
    /// To an answer that is so fresh. It may hold so many bytes.
    Queried(ScreenTask, Freshness, usize),
}

pub struct ScreenTask {
    pub ticket: Ticket,
    pub members: Vec<MemberTask>,
    /// The position of the members' filters and nodes, if all have one.
    pub from: Option<Lsn>,
    pub viewer: Option<Arc<Viewer>>,
}

pub struct MemberTask {
    pub id: SubsetId,
    pub selection: Arc<Selection>,
    pub view: View,
    pub filter: Option<Filter>,
    pub held: Held,
    /// Why it is to be loaded, if its client's rows are of no use.
    pub reason: ResetReason,
}

pub struct Task {
    pub ticket: Ticket,
    pub id: SubsetId,
    pub selection: Arc<Selection>,
    pub view: View,
}

/// Stands for the place of one subset, or one screen, in one job.
#[derive(Default, Clone)]
pub struct Ticket(Arc<(AtomicBool, CancellationToken)>);

/// The subset's half. Dropping it tells the job that the work is no longer wanted.
pub struct Stub {
    pub ticket: Ticket,
    _void_on_drop: DropGuard,
}

/// How far the log must be read before what was loaded is exact.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Horizon {
    pub lsn: Lsn,
    /// Of the catalog that it was loaded under.
    pub announced: Lsn,
}

pub enum Report {
    /// Its `RESET` is due, and its rows follow.
    Started(Ticket, Box<View>),
    /// Likewise for a member of a screen, with the reason if it was to get only a difference.
    MemberStarted(Ticket, SubsetId, Box<View>, ResetReason),
    Done(Ticket, Box<Outcome>),
    ScreenDone(Ticket, Vec<(SubsetId, Outcome)>),
    Ended(JobId),
}

pub enum Outcome {
    Loaded(FilterState, Reached),
    Amended(Filter, Reached),
    Shown(View, Option<Filter>, Arc<Node>, Reached),
    Answered(View, Box<Watch>),
    /// It is to be loaded under this view, by another kind of job.
    Rebound(View),
    Refused(ProtocolError),
    Locked,
    /// The difference cannot be told.
    NeedsLoad(ResetReason),
}

/// Where a job has left a subset's rows.
#[derive(Clone)]
pub struct Reached {
    pub cut: Cut,
    /// The log has all that they lack from here on.
    pub offset: Offset,
    pub horizon: Horizon,
}

/// What one transaction does to the subsets that awaited it. A screen goes by its first member's id.
#[derive(Default)]
pub struct Steps {
    pub of_sets: HashMap<SubsetId, Step>,
    pub of_screens: HashMap<SubsetId, Vec<Next>>,
    /// Those that cannot follow it within the stream.
    pub failures: HashMap<SubsetId, ProtocolError>,
}

/// What one transaction does to a subset's sets, and to rows that it does not write.
pub struct Step {
    pub transition: Transition,
    /// `None` if the client need not hear of it, so that the transaction is sent like any other.
    pub memberships: Option<Arc<Vec<Membership>>>,
}

pub struct Revalidated {
    /// `None` if it keeps the one that it has.
    pub filter: Option<Filter>,
    pub interruption: Option<Interruption>,
}

impl Work {
    pub fn tickets(&self) -> Vec<Ticket> {
        match self {
            Work::Load(tasks, _) => tasks.iter().map(|task| task.ticket.clone()).collect(),
            Work::Amend(tasks, _) => tasks.iter().map(|(task, ..)| task.ticket.clone()).collect(),
            Work::Screens(tasks, ..) => tasks.iter().map(|task| task.ticket.clone()).collect(),
            Work::Queried(task, ..) => vec![task.ticket.clone()],
        }
    }
}

impl Stub {
    pub fn of(ticket: &Ticket) -> Stub {
        Stub { _void_on_drop: ticket.0.1.clone().drop_guard(), ticket: ticket.clone() }
    }
}

impl Ticket {
    /// Succeeds once: for the job as it begins the task, or for the connection as it takes it back.
    pub fn take(&self) -> bool {
        !self.0.0.swap(true, Ordering::AcqRel)
    }

    pub fn is_taken(&self) -> bool {
        self.0.0.load(Ordering::Acquire)
    }

    pub fn is_void(&self) -> bool {
        self.0.1.is_cancelled()
    }

    pub async fn voided(&self) {
        self.0.1.cancelled().await;
    }
}

impl PartialEq for Ticket {
    fn eq(&self, other: &Ticket) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Horizon {
    pub fn at(lsn: Lsn) -> Horizon {
        Horizon { lsn, announced: Lsn(0) }
    }

    pub fn max(self, other: Horizon) -> Horizon {
        Horizon { lsn: self.lsn.max(other.lsn), announced: self.announced.max(other.announced) }
    }
}

impl From<&CatalogSnapshot> for Horizon {
    fn from(reading: &CatalogSnapshot) -> Horizon {
        Horizon { lsn: reading.lsn, announced: reading.announced }
    }
}
