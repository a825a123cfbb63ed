//! One subset on one connection.
//!
//! | phase | gets | becomes |
//! | --- | --- | --- |
//! | waiting | what a job sends; nothing from the feed | loading, when the job is done |
//! | loading | `SNAPSHOT`s for what its rows lack | live at `READY`, or waiting |
//! | live | `TXN`s | loading, when rows come or go with its sets; waiting, when it cannot go on |

use super::filter_state::{FilterState, Quota, faulted};
use super::job::{Horizon, Stub, Task, Ticket};
use super::kind::{self, Interruption, Kind, Recovery};
use super::member::{Held, Member, MemberStep};
use super::watch::Watch;
use crate::access::{Fingerprint, Receipt, Selection, View};
use crate::catalog::Catalog;
use crate::filter::{Filter, Interest};
use crate::log::{Commit, Cut, Gap};
use crate::protocol::{Code, Lsn, ProtocolError, ResetReason, Response, SubsetId};
use crate::screen::Node;
use crate::server::transport::descriptions::{alter, reset};
use crate::server::transport::frames::{Shape, SnapshotFrames};
use crate::server::transport::outbox::Outbox;
use serde_json::value::RawValue;
use std::sync::Arc;

const MAX_FAULTS_A_MINUTE: usize = 10;
/// After this, a subset's wait no longer holds up the others' `READY`.
pub const SLOW_TICKS: u32 = 2;

pub enum Phase {
    Waiting(Box<Waiting>),
    /// With the transactions that its rows include.
    Loading(Cut),
    Live {
        loaded_at: Lsn,
    },
}

pub struct Waiting {
    pub need: Need,
    /// `None` until a job has it.
    pub stub: Option<Stub>,
    /// The client takes its rows for current, so no later position may be sent until its `RESET`.
    pub is_trusted: bool,
    /// Its `RESET`, until rows have followed.
    announced: Option<String>,
    has_frames: bool,
    pub ticks: u32,
    /// While a lock is in its way, the tick of its next try.
    pub retry_at: Option<u32>,
}

pub enum Need {
    Rows(ResetReason),
    Difference { from: Cut, to: Option<Horizon> },
}

/// A `READY` that is to follow.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owed {
    Nothing,
    /// Its handle is another.
    Soon,
    /// At this very position.
    Now,
}

/// Those of a review.
#[derive(Clone, Copy)]
pub struct Circumstances {
    /// The catalog and the role apply to it already.
    pub is_due: bool,
    /// The stream misses some of its changes.
    pub has_gap: bool,
    /// The client takes an `ALTER`, and the changes that follow have the catalog's columns.
    pub may_alter: bool,
    /// The catalog may have been read some time after those changes.
    pub is_before_changes: bool,
}

pub struct Subscription {
    pub id: SubsetId,
    pub selection: Arc<Selection>,
    pub kind: &'static dyn Kind,
    pub phase: Phase,
    pub filter_state: FilterState,
    /// If it is part of a screen.
    pub member: Option<Box<Member>>,
    /// If it is queried, from its first answer on.
    pub watch: Option<Box<Watch>>,
    /// The view's, except just after resuming changes only, when it is still the client's.
    pub fingerprint: Fingerprint,
    /// The transaction whose change to its sets has ended its being live.
    pub amended_at: Option<Lsn>,
    /// The client has rows of it, which are being replaced.
    pub is_reloading: bool,
    /// How often it has fallen behind since it was live.
    pub setbacks: u8,
    /// What the last `READY` said of it, unless it has been loading since.
    pub told: Option<Receipt>,
    /// The client has the description of its `where`.
    is_described: bool,
    /// When it was lately loaded again for a row that its filter could not judge.
    faults: Vec<jiff::Timestamp>,
    view: View,
    shape: Shape,
    /// Stands in for a filter's interests.
    whole_table: Arc<Interest>,
}

impl Phase {
    pub fn waiting_for(need: Need, is_trusted: bool) -> Phase {
        Phase::Waiting(Box::new(Waiting {
            need,
            stub: None,
            is_trusted,
            announced: None,
            has_frames: false,
            ticks: 0,
            retry_at: None,
        }))
    }
}

impl Waiting {
    pub fn is_locked(&self) -> bool {
        self.retry_at.is_some()
    }

    pub fn wants_a_job(&self) -> bool {
        self.stub.is_none() && self.retry_at.is_none_or(|tick| tick <= self.ticks)
    }

    pub fn note_frames(&mut self) {
        (self.announced, self.has_frames) = (None, true);
    }
}

impl Subscription {
    /// `constants` are those of the handle with which it resumes.
    pub fn new(
        id: SubsetId,
        selection: Selection,
        view: View,
        phase: Phase,
        constants: Option<u64>,
    ) -> Subscription {
        Subscription {
            shape: Shape::new(&id, &view),
            fingerprint: view.fingerprint,
            amended_at: None,
            is_reloading: matches!(&phase, Phase::Waiting(waiting) if waiting.is_trusted),
            setbacks: 0,
            told: None,
            is_described: false,
            faults: Vec::new(),
            filter_state: FilterState::of(&view, constants),
            member: view.plan.as_ref().map(|_| Box::default()),
            watch: None,
            whole_table: Arc::new(Interest::in_all_of(view.table.oid)),
            id,
            kind: kind::of(&selection),
            selection: Arc::new(selection),
            phase,
            view,
        }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// What binding it again, or signing its handle, is in proportion to.
    pub fn text_bytes(&self) -> usize {
        let bound = self.view.rule.as_ref().map_or(0, |rule| rule.text_bytes());
        self.selection.text_bytes().max(bound)
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn set_view(&mut self, view: View) {
        self.shape = Shape::new(&self.id, &view);
        if !view.has_the_rule_of(&self.view) || !view.has_the_constraints_of(&self.view) {
            self.filter_state = FilterState::of(&view, None);
            let found = self.member.iter_mut().filter(|member| member.step.found_at().is_some());
            found.for_each(|member| member.step = MemberStep::None);
        }
        self.member = view.plan.as_ref().map(|_| self.member.take().unwrap_or_default());
        self.watch.take_if(|_| !view.is_queried());
        if view.table.oid != self.whole_table.table {
            self.whole_table = Arc::new(Interest::in_all_of(view.table.oid));
        }
        (self.fingerprint, self.view) = (view.fingerprint, view);
    }

    pub fn interests(&self) -> impl Iterator<Item = &Arc<Interest>> + Clone {
        let is_fed = self.is_fed();
        let known = self.filter_state.known().filter(|_| is_fed);
        let by_parent = self.node().filter(|_| is_fed).and_then(|node| node.interests());
        let whole_table =
            (is_fed && known.is_none() && by_parent.is_none()).then_some(&self.whole_table);
        let of_filter = known.into_iter().flat_map(|known| known.interests());
        of_filter.chain(by_parent.into_iter().flatten()).chain(whole_table)
    }

    pub fn set_filter(&mut self, filter: Filter, quota: &Quota) -> Result<(), ProtocolError> {
        self.filter_state.set(filter, &self.view, quota)
    }

    /// The rows of a screen's member that its client has.
    pub fn node(&self) -> Option<&Arc<Node>> {
        self.member.as_ref()?.held.node()
    }

    pub fn hold(&mut self, held: Held) {
        if let Some(member) = &mut self.member {
            **member = Member { held, step: MemberStep::None };
        }
    }

    /// Its filter, unless it has taken this transaction in already.
    pub fn yet_to_step(&self, commit: &Commit) -> Option<&Filter> {
        self.filter_state.yet_to_step(commit).filter(|_| !self.has_found(commit))
    }

    pub fn has_found(&self, commit: &Commit) -> bool {
        self.member.as_ref().is_some_and(|member| member.step.found_at() == Some(commit.lsn))
    }

    pub fn awaited_step(&self) -> Option<Commit> {
        match &self.member {
            Some(member) => member.step.awaited(),
            None => self.filter_state.known()?.awaited_step,
        }
    }

    /// Whether the feed passes the log on to it.
    pub fn is_fed(&self) -> bool {
        self.waiting().is_none() && !self.view.is_queried()
    }

    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Live { .. })
    }

    pub fn is_loading(&self) -> bool {
        matches!(self.phase, Phase::Loading(_))
    }

    pub fn waiting(&self) -> Option<&Waiting> {
        if let Phase::Waiting(waiting) = &self.phase { Some(waiting) } else { None }
    }

    pub fn waiting_mut(&mut self) -> Option<&mut Waiting> {
        if let Phase::Waiting(waiting) = &mut self.phase { Some(waiting) } else { None }
    }

    pub fn ticket(&self) -> Option<&Ticket> {
        Some(&self.waiting()?.stub.as_ref()?.ticket)
    }

    /// Whether the feed must stand still for it. One that keeps falling behind would otherwise never
    /// get to the feed's position.
    pub fn holds_the_feed(&self) -> bool {
        let holds =
            |waiting: &Waiting| waiting.is_trusted || (self.setbacks > 1 && !waiting.is_locked());
        self.waiting().is_some_and(holds)
    }

    pub fn reads_claims(&self) -> bool {
        self.view.rule.as_ref().is_some_and(|rule| rule.reads_claims())
    }

    /// The connection's claims are others than its filter was compiled for.
    pub fn doubt_claims(&mut self) {
        let reads_claims = self.reads_claims();
        if let Some(known) = self.filter_state.known_mut() {
            known.is_doubted = reads_claims;
        }
    }

    pub fn note_amendment_at(&mut self, commit: &Commit) {
        if self.is_live() {
            self.amended_at = Some(commit.lsn);
        }
    }

    fn is_to_be_loaded(&self) -> bool {
        self.waiting().is_some_and(|waiting| matches!(waiting.need, Need::Rows(_)))
    }

    pub fn awaits_revalidation(&self) -> bool {
        let is_left_to_a_job =
            self.is_to_be_loaded() || (self.member.is_some() && self.waiting().is_some());
        !is_left_to_a_job
            && match &self.filter_state {
                FilterState::Everything => false,
                FilterState::Unknown { .. } => true,
                FilterState::Known(known) => known.is_doubted,
            }
    }

    /// Its rows include every transaction up to here.
    pub fn holds_up_to(&self, position: Lsn) -> Lsn {
        if let Phase::Loading(cut) = &self.phase { cut.start() } else { position }
    }

    /// Whether the feed, at `position`, has yet to pass this transaction on to it.
    pub fn lacks(&self, commit: &Commit, position: Lsn) -> bool {
        match &self.phase {
            _ if self.view.is_queried() => false,
            Phase::Live { .. } => commit.lsn > position,
            Phase::Loading(cut) => !cut.includes(commit),
            Phase::Waiting(_) => false,
        }
    }

    pub fn falls_into(&self, gap: &Gap) -> bool {
        kind::falls_into(self.kind, &self.view, gap)
    }

    /// `None` unless it is live.
    pub fn receipt(&self, role: &str) -> Option<Receipt> {
        let Phase::Live { loaded_at } = self.phase else { return None };
        // The digest of a queried subset's rows says what its client has, at whatever position.
        let of_watch = self.watch.as_ref().map(|watch| (Lsn(0), watch.digest));
        let (loaded_at, digest) = of_watch.unwrap_or((loaded_at, self.filter_state.digest()));
        Some(Receipt::new(loaded_at, self.fingerprint, digest, role))
    }

    /// That of its `where`, once after each `RESET`.
    pub fn take_description(&mut self) -> Option<Box<RawValue>> {
        let filter = self.filter_state.filter().filter(|_| !self.is_described)?;
        self.is_described = true;
        filter.program.description.clone()
    }

    pub fn reset(&self, reason: ResetReason) -> Response {
        reset(&self.id, &self.view, reason)
    }

    /// Takes it up under another catalog or role. `None` if it is left for later.
    pub fn review(
        &mut self,
        (catalog, role): (&Arc<Catalog>, &str),
        circumstances @ Circumstances { is_due, has_gap, .. }: Circumstances,
        position: Lsn,
        out: &mut Outbox,
    ) -> Result<Option<Owed>, ProtocolError> {
        let (held, now) = (self.fingerprint, self.view.under(catalog, &self.selection, role));
        let is_equivalent =
            |now: &View| held == self.view.fingerprint && self.view.is_equivalent_to(now);
        let difference = match &now {
            Ok(now) => held.difference(now.fingerprint).filter(|_| !is_equivalent(now)),
            Err(_) => Some(ResetReason::Access),
        };
        let Some(reason) = difference.or(has_gap.then_some(ResetReason::Schema)).filter(|_| is_due)
        else {
            return Ok(match now {
                // The same columns, but a role with column grants gets no others that turn up.
                Ok(view) if view.fingerprint == held => {
                    self.set_view(view);
                    Some(Owed::Nothing)
                }
                Ok(view) if is_due => {
                    self.set_view(view);
                    Some(Owed::Soon)
                }
                _ => None,
            });
        };
        if let Some(message) = now.as_ref().ok().and_then(|now| self.alter_to(now, circumstances)) {
            out.push(&message);
            self.set_view(now?);
            if self.is_live() {
                self.phase = Phase::Loading(Cut::at(position));
            }
            return Ok(Some(Owed::Soon));
        }
        let obstacle =
            match now {
                Ok(view) => {
                    let is_whole = !has_gap && view.fingerprint.enrolment == held.enrolment;
                    self.set_view(view);
                    (!is_whole).then(|| missing_changes(&self.view))
                }
                Err(_) if catalog.library.is_interim => Some(Code::LsnUnavailable.because(
                    "a migration changed the subset's rules in a way that cannot be placed",
                )),
                Err(refusal) => Some(refusal),
            };
        self.interrupt(Interruption::Migration(reason, obstacle), position, out).map(Some)
    }

    /// The message by which its client can go on with its rows under this view.
    fn alter_to(&self, now: &View, circumstances: Circumstances) -> Option<Response> {
        let is_possible = circumstances.may_alter
            && self.kind.holds_rows()
            && self.member.is_none()
            && self.fingerprint == self.view.fingerprint;
        let fill = self.view.fill_for(now).filter(|_| is_possible)?;
        // Changes could have a label that was renamed before the catalog was read.
        if circumstances.is_before_changes
            && fill.iter().any(|(column, _)| column.follows_its_type())
        {
            return None;
        }
        alter(&self.id, now, &fill)
    }

    /// Its rows include all up to `position`. An error ends the subset.
    pub fn interrupt(
        &mut self,
        interruption: Interruption,
        position: Lsn,
        out: &mut Outbox,
    ) -> Result<Owed, ProtocolError> {
        let recovery = match self.is_live() {
            true => self.kind.recover(interruption),
            false => kind::recover_while_loading(self.kind, interruption),
        };
        match recovery {
            Recovery::Reload(reason) => self.reload(reason),
            // Its filter has taken in a transaction that its rows have not.
            Recovery::Amend if self.filter_state.is_in_a_step() => self.reload(ResetReason::Access),
            Recovery::Amend => {
                self.await_difference(Cut::at(position), out);
                self.setbacks = self.setbacks.saturating_add(1);
            }
            Recovery::Mark(reason) => {
                if reason == ResetReason::Access {
                    self.phase = Phase::Live { loaded_at: position };
                }
                out.push(&self.reset(reason));
                (self.told, self.is_described) = (None, false);
                return Ok(Owed::Now);
            }
            Recovery::End(refusal) => return Err(refusal),
        }
        Ok(Owed::Nothing)
    }

    /// Its rows are those of this cut.
    pub fn await_difference(&mut self, from: Cut, out: &mut Outbox) {
        self.phase = Phase::waiting_for(Need::Difference { from, to: None }, false);
        SnapshotFrames::announced(self.id.clone()).flush(out);
    }

    /// For a selection that differs only in its window, or in an ancestor's.
    pub fn move_window(
        &mut self,
        selection: Selection,
        position: Lsn,
        out: &mut Outbox,
    ) -> Result<(), ProtocolError> {
        self.set_view(self.view.alike(self.view.catalog(), &selection, self.view.role())?);
        self.selection = Arc::new(selection);
        match self.waiting() {
            // Its client has the rows of the other window, which are yet to be worked out.
            Some(_) if self.node().is_none() && !self.is_to_be_loaded() => {
                self.reload(ResetReason::New)
            }
            Some(_) => self.leave_job(),
            None => self.await_difference(Cut::at(self.holds_up_to(position)), out),
        }
        Ok(())
    }

    /// Its job has found that it cannot tell a difference.
    pub fn start_over(&mut self, reason: ResetReason) {
        let waiting = self.waiting_mut().filter(|it| matches!(it.need, Need::Difference { .. }));
        if let Some(waiting) = waiting {
            waiting.need = Need::Rows(reason);
            self.is_described = false;
            self.hold(Held::Nothing);
        }
    }

    pub fn reload(&mut self, reason: ResetReason) {
        self.hold(Held::Nothing);
        self.is_reloading |= self.is_live();
        self.is_described = false;
        self.phase = Phase::waiting_for(Need::Rows(reason), self.waiting().is_none());
        self.filter_state = FilterState::of(&self.view, None);
    }

    /// Where the refusal says only that it cannot be streamed, has it queried instead.
    pub fn fall_back(
        &mut self,
        catalog: &Arc<Catalog>,
        role: &str,
        refusal: ProtocolError,
    ) -> Result<(), ProtocolError> {
        let has_lost_a_column =
            || View::any(catalog, &self.selection, role).is_ok_and(|it| it.is_queried());
        if self.view.is_queried()
            || !self.kind.holds_rows()
            || (refusal.code != Code::Unsupported && !has_lost_a_column())
        {
            return Err(refusal);
        }
        self.start_as(View::queried(catalog, &self.selection, role)?);
        Ok(())
    }

    /// Has it loaded under a view that may be followed in the other way.
    pub fn start_as(&mut self, view: View) {
        let changed = self.fingerprint.difference(view.fingerprint).unwrap_or(ResetReason::Schema);
        let (reason, is_trusted) = match self.waiting() {
            Some(Waiting { need: Need::Rows(reason), is_trusted, .. }) => (*reason, *is_trusted),
            waiting => (changed, waiting.is_none()),
        };
        self.set_view(view);
        self.reload(reason);
        self.waiting_mut().into_iter().for_each(|waiting| waiting.is_trusted = is_trusted);
    }

    /// After a fault. Postgres either picks the rows after all, or says what is wrong.
    pub fn leave_to_postgres(
        &mut self,
        commit: &Commit,
        out: &mut Outbox,
    ) -> Result<(), ProtocolError> {
        let Some(refusal) = self.filter_state.filter().map(faulted) else { return Ok(()) };
        self.faults.retain(|time| commit.time.duration_since(*time).as_mins() < 1);
        self.faults.push(commit.time);
        if self.faults.len() > MAX_FAULTS_A_MINUTE {
            let view = self.view.clone();
            return self.fall_back(view.catalog(), view.role(), refusal);
        }
        let interruption = Interruption::Unknown(ResetReason::Schema, refusal);
        self.interrupt(interruption, commit.just_before(), out).map(drop)
    }

    /// Hands it to a job.
    pub fn task(&mut self) -> Option<Task> {
        let ticket = self.waiting_mut()?.stub.insert(Stub::of(&Ticket::default())).ticket.clone();
        let (id, selection) = (self.id.clone(), self.selection.clone());
        Some(Task { ticket, id, selection, view: self.view.clone() })
    }

    /// Takes it back from its job. Half of a difference cannot be completed by another.
    pub fn leave_job(&mut self) {
        let Some(waiting) = self.waiting_mut() else { return };
        waiting.stub = None;
        if waiting.has_frames && matches!(waiting.need, Need::Difference { .. }) {
            self.reload(ResetReason::Access);
        }
    }

    /// Whether the client has yet to hear that it is to be loaded.
    pub fn is_unannounced(&self) -> bool {
        self.waiting().is_some_and(|waiting| {
            matches!(waiting.need, Need::Rows(_))
                && waiting.announced.is_none()
                && !waiting.has_frames
        })
    }

    /// Sends its `RESET`, unless that would only repeat the last thing said of it.
    pub fn announce(&mut self, view: View, out: &mut Outbox) {
        self.set_view(view);
        let Phase::Waiting(waiting) = &mut self.phase else { return };
        let Need::Rows(reason) = waiting.need else { return };
        let reset = reset(&self.id, &self.view, reason);
        let frame = Some(reset.to_frame());
        if waiting.announced != frame {
            out.push(&reset);
        }
        (waiting.announced, waiting.is_trusted) = (frame, false);
    }
}

fn missing_changes(view: &View) -> ProtocolError {
    Code::LsnUnavailable.because(format!(
        "some changes to table \"{}\" are missing, or were made under unknown grants",
        view.table.name()
    ))
}
