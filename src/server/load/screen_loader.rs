//! Brings screens to one position, with just what their clients lack of it.

use super::LoadContext;
use super::loader::until_it_must_give_way;
use super::pipe::Pipe;
use crate::access::View;
use crate::catalog::Catalog;
use crate::filter::{Answers, Filter, Transition};
use crate::log::Cut;
use crate::offload::offload;
use crate::protocol::{Code, Lsn, Notice, ProtocolError, ResetReason, Response, SubsetId};
use crate::query::{Asker, Member, MemberError, QueryError, Reader};
use crate::screen::{Delta, Node};
use crate::server::close::{CloseReason, log_ended};
use crate::server::subset::job::{
    Horizon, MemberTask, Outcome, Reached, Report, ScreenTask, Ticket,
};
use crate::server::subset::kind;
use crate::server::subset::member::Held;
use crate::server::transport::frames::{Shape, SnapshotFrames};
use crate::turns::Turn;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Instant;

/// A migration, or a change to what the user may see, can get between the position and a snapshot.
const RETRIES: usize = 3;

struct Loader<'a> {
    context: LoadContext<'a>,
    horizon: Horizon,
    /// The bytes that further screens may hold.
    room: usize,
    answers: Answers,
    long_turn: Option<Turn>,
}

/// Those of one screen.
struct Members {
    members: Vec<MemberTask>,
    from: Option<Lsn>,
    refused: Vec<(SubsetId, Outcome)>,
}

/// A member at the position.
struct Found {
    filter: Option<Filter>,
    node: Arc<Node>,
    /// What its client has, or why that is of no use.
    held: Result<Arc<Node>, ResetReason>,
    advice: Option<String>,
}

pub async fn load(
    context: LoadContext<'_>,
    tasks: Vec<ScreenTask>,
    horizon: Option<Horizon>,
    room: usize,
    pipe: &mut Pipe,
) -> Result<(), CloseReason> {
    let horizon = match horizon {
        Some(horizon) => horizon,
        None => context.queries.fresh_catalog().await?.as_ref().into(),
    };
    let mut loader =
        Loader { context, horizon, room, answers: Answers::default(), long_turn: None };
    for ScreenTask { ticket, members, from, .. } in
        tasks.into_iter().filter(|task| task.ticket.take())
    {
        let screen = Members { members, from, refused: Vec::new() };
        tokio::select! {
            biased;
            loaded = loader.load(screen, &ticket, pipe) => loaded?,
            () = ticket.voided() => {}
        }
    }
    Ok(())
}

impl Loader<'_> {
    async fn load(
        &mut self,
        mut screen: Members,
        ticket: &Ticket,
        pipe: &mut Pipe,
    ) -> Result<(), CloseReason> {
        let Some(found) = self.find(&mut screen).await? else {
            screen
                .refused
                .extend(screen.members.into_iter().map(|member| (member.id, Outcome::Locked)));
            pipe.report(Report::ScreenDone(ticket.clone(), screen.refused));
            return Ok(());
        };
        let members = || screen.members.iter().zip(&found);
        for (MemberTask { id, view, .. }, Found { held, .. }) in members() {
            if let Err(reason) = held {
                pipe.report(Report::MemberStarted(
                    ticket.clone(),
                    id.clone(),
                    view.clone().into(),
                    *reason,
                ));
            }
        }
        for (MemberTask { id, view, .. }, Found { node, held, advice, .. }) in members() {
            send_difference(self.context, (id, view), held.as_ref().ok(), node, (ticket, pipe))
                .await?;
            if let Some(message) = advice.clone() {
                pipe.out.push(&Response::Notice(Notice { subset: id.clone(), message }));
            }
        }
        pipe.pass_on(ticket).await?;

        let (horizon, log) = (self.horizon, &self.context.queries.source.log);
        let reached =
            Reached { cut: Cut::at(horizon.lsn), offset: log.seek(horizon.lsn).await?, horizon };
        let shown =
            screen.members.into_iter().zip(found).map(|(member, Found { filter, node, .. })| {
                (member.id, Outcome::Shown(member.view, filter, node, reached.clone()))
            });
        pipe.report(Report::ScreenDone(ticket.clone(), shown.chain(screen.refused).collect()));
        Ok(())
    }

    /// For each member that is not refused. `None` if it is to be tried again later.
    async fn find(&mut self, screen: &mut Members) -> Result<Option<Vec<Found>>, CloseReason> {
        let (context, mut failures) = (self.context, 0);
        loop {
            let latest = context.shared.watcher.latest();
            screen.take_up_views(context, &latest.catalog);
            let lsn = latest.catalog_lsn.max(screen.from.unwrap_or_default());
            self.horizon = self.horizon.max(Horizon { lsn, announced: latest.announced });
            context.queries.source.fanout.reach(self.horizon.lsn).await.ok_or_else(log_ended)?;

            let (attempt, has_rows) = (
                screen.at(context, (self.horizon.lsn, self.room), &mut self.answers),
                AtomicBool::new(false),
            );
            let outcome = tokio::select! {
                biased;
                outcome = attempt => Some(outcome),
                () = until_it_must_give_way(context, Instant::now(), &has_rows, &mut self.long_turn) => None,
            };
            match outcome {
                None => {
                    self.long_turn =
                        Some(context.shared.snapshots.long_turn(context.identity.user()).await?)
                }
                Some(Ok(found)) => {
                    self.room -= found.iter().map(|member| member.node.bytes).sum::<usize>();
                    return Ok(Some(found));
                }
                Some(Err((place, QueryError::Refused(refusal))))
                    if screen.refused.len()
                        >= if refusal.code == Code::TooLarge { 1 } else { RETRIES } =>
                {
                    // Each refusal has the members before it read again.
                    while let Some(last) =
                        screen.members.len().checked_sub(1).filter(|last| *last >= place)
                    {
                        screen.refuse(last, refusal.clone());
                    }
                }
                Some(Err((place, QueryError::Refused(refusal)))) => screen.refuse(place, refusal),
                Some(Err((_, QueryError::Locked))) => return Ok(None),
                Some(Err(_)) if failures < RETRIES => {
                    (failures, screen.from) = (failures + 1, None);
                    self.horizon =
                        self.horizon.max(context.queries.fresh_catalog().await?.as_ref().into());
                }
                Some(Err((place, error @ QueryError::Fault))) => {
                    screen.refuse(place, Code::Unsupported.because(error.to_string()));
                }
                Some(Err((_, error @ (QueryError::Failed(_) | QueryError::LogEnded)))) => {
                    return Err(error.into());
                }
                Some(Err(_)) => return Ok(None),
            }
        }
    }
}

pub(super) async fn send_difference(
    context: LoadContext<'_>,
    (id, view): (&SubsetId, &View),
    held: Option<&Arc<Node>>,
    node: &Node,
    (ticket, pipe): (&Ticket, &mut Pipe),
) -> Result<(), CloseReason> {
    let differ = || Delta::between(held.map(Arc::as_ref), node);
    let delta = offload(context.identity.user(), node.cost_bytes(), differ).await;
    let (shape, mut frames) = (Shape::new(id, view), SnapshotFrames::new(id.clone()));
    for item in &delta.gone {
        frames.remove(&item.key, &mut pipe.out);
        pipe.pass_on_if_full(ticket).await?;
    }
    for put in &delta.puts {
        frames.place(&shape, put, &mut pipe.out);
        pipe.pass_on_if_full(ticket).await?;
    }
    frames.flush(&mut pipe.out);
    Ok(())
}

/// Takes the member out, with its descendants, which get no outcome since they end with it.
pub(super) fn remove_member(members: &mut Vec<MemberTask>, place: usize) -> SubsetId {
    let mut ended = vec![members.remove(place).id];
    members.retain(|member| {
        let ends =
            member.selection.parent.as_ref().is_some_and(|parent| ended.contains(&parent.id));
        ended.extend(ends.then(|| member.id.clone()));
        !ends
    });
    ended.swap_remove(0)
}

fn parent_of(member: &MemberTask, members: &[&MemberTask]) -> Option<usize> {
    member.selection.parent_among(members.iter().map(|other| &other.id))
}

impl Members {
    fn refuse(&mut self, place: usize, refusal: ProtocolError) {
        let is_unstreamed = refusal.code == Code::Unsupported;
        self.refused.push((remove_member(&mut self.members, place), Outcome::Refused(refusal)));
        // If that one is queried instead, so is the whole screen. Else the others get a new job.
        if is_unstreamed {
            self.members.clear();
        }
    }

    fn take_up_views(&mut self, context: LoadContext<'_>, catalog: &Arc<Catalog>) {
        let mut place = 0;
        while let Some(member) = self.members.get_mut(place) {
            let today = match member.view.under(catalog, &member.selection, &context.identity.role)
            {
                Ok(today) => today,
                Err(refusal) => {
                    self.refuse(place, refusal);
                    continue;
                }
            };
            let difference = member.view.fingerprint.difference(today.fingerprint);
            if let Some(reason) = difference.filter(|_| !member.view.is_equivalent_to(&today)) {
                (member.held, member.reason) = (Held::Nothing, reason);
            }
            if !today.has_the_rule_of(&member.view) || !today.has_the_constraints_of(&member.view) {
                member.filter = None;
            }
            (member.view, place) = (today, place + 1);
        }
    }

    async fn at(
        &self,
        context: LoadContext<'_>,
        (to, room): (Lsn, usize),
        answers: &mut Answers,
    ) -> Result<Vec<Found>, MemberError> {
        let asker = Asker::patient(context.identity);
        let subsets = self.members.iter().map(|member| (&member.view, &*member.selection));
        let mut reader = context.queries.reader(&asker, subsets.collect());
        reader.room = room;
        let found = self.read(context, (&asker, &mut reader), to, answers).await;
        reader.end();
        let mut found = found?;
        for slow in &reader.slow_reads {
            let is_its_own = |(member, _): &(&MemberTask, _)| {
                member.view.plan.as_ref().is_some_and(|plan| Arc::ptr_eq(plan, &slow.plan))
            };
            if let Some((_, found)) = self.members.iter().zip(&mut found).find(is_its_own) {
                found.advice = context.queries.advice(asker.user(), slow).await;
            }
        }
        Ok(found)
    }

    async fn read(
        &self,
        context: LoadContext<'_>,
        (asker, reader): (&Asker, &mut Reader<'_>),
        to: Lsn,
        answers: &mut Answers,
    ) -> Result<Vec<Found>, MemberError> {
        let can_follow = |it: &MemberTask| {
            it.held.node().is_some() && it.filter.is_some() == it.view.rule.is_some()
        };
        let from = self.from.filter(|_| self.members.iter().all(can_follow));
        let mut transitions = Vec::new();
        for (place, member) in self.members.iter().enumerate() {
            let transition = match (from.map(Cut::at), &member.filter) {
                (Some(from), Some(filter)) => context
                    .queries
                    .transition(asker, filter, [&from, &Cut::at(to)], true)
                    .await
                    .map(Some),
                _ => {
                    let filter = filter_at(context, reader, member, to, answers).await;
                    filter.map(|filter| filter.as_ref().map(Transition::without_change))
                }
            };
            transitions.push(transition.map_err(|error| (place, error))?);
        }
        let tasks = Vec::from_iter(&self.members);
        let members =
            Vec::from_iter(tasks.iter().zip(&transitions).map(|(task, transition)| Member {
                view: &task.view,
                parent: parent_of(task, &tasks),
                transition: transition.as_ref(),
                base: task.held.node().filter(|_| from.is_some()),
                is_untouched: false,
                changed_keys: &[],
            }));
        let advanced =
            context.queries.screen_at(reader, &members, [from.unwrap_or(to), to]).await?;

        let found =
            tasks.iter().zip(transitions).zip(advanced).map(|((task, transition), advanced)| {
                let held = task.held.node().cloned().ok_or(task.reason);
                Found {
                    filter: transition.map(|it| it.after),
                    node: advanced.node,
                    held,
                    advice: None,
                }
            });
        let mut found = Vec::from_iter(found);
        self.rebuild_resumed(context, (asker, reader), to, &mut found).await;
        for (place, task) in tasks.iter().enumerate() {
            // What a client has of a child follows from what it has of the parent.
            let reason = parent_of(task, &tasks).and_then(|at| found[at].held.clone().err());
            if let (Some(reason), Held::AsOf(..), Err(own @ ResetReason::New)) =
                (reason, &task.held, &mut found[place].held)
            {
                *own = reason;
            }
        }
        Ok(found)
    }

    /// Works out the rows of members that resume, by going back from the position to their clients'.
    async fn rebuild_resumed(
        &self,
        context: LoadContext<'_>,
        (asker, reader): (&Asker, &mut Reader<'_>),
        to: Lsn,
        found: &mut [Found],
    ) {
        let Some(&Held::AsOf(then, _)) = self.members.first().map(|root| &root.held) else {
            return;
        };
        let (mut tasks, mut resumed) = (Vec::new(), Vec::new());
        for (task, found) in self.members.iter().zip(found) {
            let Held::AsOf(lsn, constants) = task.held else { continue };
            let has_its_parent =
                task.selection.parent.is_none() || parent_of(task, &tasks).is_some();
            if constants != found.filter.as_ref().map_or(0, |filter| filter.program.digest) {
                found.held = Err(ResetReason::Access);
            } else if lsn == then && has_its_parent && found.node.plan.is_repeatable() {
                tasks.push(task);
                resumed.push(found);
            }
        }
        let rebuild = async {
            let (cuts, mut transitions) = ([to, then].map(Cut::at), Vec::new());
            for Found { filter, .. } in resumed.iter().map(|found| &**found) {
                transitions.push(match filter {
                    Some(filter) => Some(
                        context.queries.transition(asker, filter, cuts.each_ref(), true).await?,
                    ),
                    None => None,
                });
            }
            let members =
                tasks.iter().zip(&resumed).zip(&transitions).map(|((task, found), transition)| {
                    let (parent, transition) = (parent_of(task, &tasks), transition.as_ref());
                    Member {
                        view: &task.view,
                        parent,
                        transition,
                        base: Some(&found.node),
                        is_untouched: false,
                        changed_keys: &[],
                    }
                });
            let members = Vec::from_iter(members);
            let (queries, positions) = (context.queries, [to, then]);
            Ok(match queries.screen_between(reader, &members, positions).await {
                Ok(all) => (all, None),
                // Those before it, such as its ancestors, do not depend on it.
                Err((place, error)) => {
                    let earlier =
                        queries.screen_between(reader, &members[..place], positions).await;
                    (earlier.unwrap_or_default(), Some(error))
                }
            })
        };
        // An error from the filters concerns the tables that decide what the user sees.
        let (rebuilt, error) = rebuild.await.unwrap_or_else(|_: QueryError| (Vec::new(), None));
        let has_expired = then < context.queries.source.log.start_lsn();
        for (place, found) in resumed.into_iter().enumerate() {
            found.held = match (rebuilt.get(place), &error) {
                (Some(rebuilt), _) => Ok(rebuilt.node.clone()),
                _ if has_expired => Err(ResetReason::Expired),
                (None, Some(QueryError::Altered)) => Err(ResetReason::Schema),
                (None, _) => Err(ResetReason::Access),
            };
        }
    }
}

/// `None` for a member that has every row.
async fn filter_at(
    context: LoadContext<'_>,
    reader: &mut Reader<'_>,
    MemberTask { view, selection, .. }: &MemberTask,
    at: Lsn,
    answers: &mut Answers,
) -> Result<Option<Filter>, QueryError> {
    let Some(rule) = &view.rule else { return Ok(None) };
    if rule.is_pending {
        return Err(QueryError::Locked);
    }
    let program = context.compile(view, rule, answers).await;
    let program = program
        .map_err(|error| error.downcast().map_or_else(QueryError::Failed, QueryError::Refused))?;
    let max_parents = kind::of(selection).max_parents(context.shared.limits.max_held_parents);
    reader.filter_at(view, Filter::without_sets(program, max_parents), at).await.map(Some)
}
