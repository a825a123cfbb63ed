//! Drives a connection's feed: takes `SUBSCRIBE`s, reads the log, and says when subsets are ready.

use crate::access::Identity;
use crate::catalog::Reading;
use crate::fanout::{Head, Listener};
use crate::offload::{JSON_BYTES_PER_BYTE, SMALL_BYTES, aside, offload};
use crate::protocol::{Code, Lsn, Refusal, ResetReason, Response, Resume, Subscribe};
use crate::replication::Source;
use crate::server::Shared;
use crate::server::close::CloseReason;
use crate::server::close::log_ended;
use crate::server::load::loader::{self, Loaded};
use crate::server::load::membership_change;
use crate::server::load::replay_start;
use crate::server::load::restore;
use crate::server::load::revalidation;
use crate::server::load::snapshot_range::LoadContext;
use crate::server::subset::admission::{Admission, Asked, take_memory};
use crate::server::subset::feed::{Feed, Pause};
use crate::server::subset::filter_state::{FilterState, Quota};
use crate::server::subset::subscription::Subscription;
use crate::server::subset::subscriptions::{Occasion, Subscriptions};
use crate::server::transport::outbox::Outbox;
use crate::server::transport::socket::Socket;
use crate::turns::User;
use serde_json::value::RawValue;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::Instant;

const LOCK_RETRY: Duration = Duration::from_secs(1);
/// While subsets wait for a lock, further `SUBSCRIBE`s are taken only up to this many.
const MAX_UNANSWERED: usize = 4;
const SLOW_SEND: Duration = Duration::from_secs(1);
/// Subsets are bound in batches of about this much text, and other users get a turn in between.
const BATCH_BYTES: usize = 16 << 10;

pub struct Subscriber {
    source: Arc<Source>,
    feed: Feed,
    listener: Listener,
    /// What the feed is reading towards. It stays put until reached, so that it is reached.
    target: Head,
    goal: Option<Goal>,
    /// Set while subsets wait for a lock.
    retry_at: Option<Instant>,
    has_subscribed: bool,
    /// With those, a position past their era's end would pass for one that a restore has undone.
    has_old_handles: bool,
    user: User,
    /// The blocks at hand come under a catalog for which this much text must be bound again.
    unbound_bytes: usize,
}

/// A `READY` is owed once the log has passed what was loaded.
struct Goal {
    loaded: Loaded,
    /// One for each `SUBSCRIBE` that awaits its answer.
    references: Vec<Option<Box<RawValue>>>,
}

fn has_passed(head: &Head, reading: &Reading) -> bool {
    head.lsn() >= reading.lsn && head.progress.reflected >= reading.announced
}

impl Subscriber {
    pub fn new(shared: &Shared, source: Arc<Source>, identity: &Identity) -> Subscriber {
        let target = source.fanout.head();
        let subscriptions =
            Subscriptions::new(identity.role.clone(), Quota::new(shared.unindexed.clone()));
        let feed = Feed::new(source.signer.clone(), subscriptions, target.offset, target.lsn());
        Subscriber {
            listener: source.fanout.listen(),
            source,
            feed,
            target,
            goal: None,
            retry_at: None,
            has_subscribed: false,
            has_old_handles: false,
            user: identity.user(),
            unbound_bytes: 0,
        }
    }

    pub fn position(&self) -> Lsn {
        self.feed.position
    }

    /// The position before which new claims must not apply. Subsets with rows are loaded again
    /// instead, and need not wait for a stream that lags.
    pub async fn present(&self, shared: &Shared) -> Result<Lsn, CloseReason> {
        Ok(match self.feed.subscriptions.iter().all(|it| it.selection.with_rows) {
            true => self.source.fanout.head().lsn(),
            false => shared.watcher.fresh().await?.lsn,
        })
    }

    /// For claims that take effect before their position: changes go on only if they stay the same.
    pub fn pin_changes_only(&mut self) {
        self.feed.subscriptions.edit(|all| {
            for subscription in all.iter_mut().filter(|it| !it.selection.with_rows) {
                if subscription.filter_state.known().is_some_and(|known| known.is_doubted) {
                    subscription.filter_state =
                        FilterState::Unknown { expected: Some(subscription.filter_state.digest()) };
                }
            }
        });
    }

    /// Whether other messages may be sent now.
    pub fn is_between_transactions(&self) -> bool {
        !self.feed.is_in_transaction()
    }

    /// Whether no load is under way, or it only waits for a lock, so that the set or the user may change.
    pub fn is_settled(&self) -> bool {
        let needs = self.feed.subscriptions.needs();
        self.is_between_transactions()
            && self.due_goal().is_none()
            && !(needs.load || needs.revalidation)
            && self.feed.owed_readies.is_empty()
    }

    pub fn has_room_for_a_request(&self) -> bool {
        self.goal.as_ref().is_none_or(|goal| goal.references.len() < MAX_UNANSWERED)
    }

    /// Before its first `READY`, only if it resumed something, and in the same era.
    pub fn may_hear_progress(&self) -> bool {
        let is_any_live = || self.feed.subscriptions.iter().any(Subscription::is_live);
        self.goal.is_none() || (!self.has_old_handles && is_any_live())
    }

    pub fn set_identity(&mut self, identity: &Identity) {
        self.user = identity.user();
        self.feed.subscriptions.set_identity(&identity.role, identity.may_replay);
    }

    pub async fn subscribe(
        &mut self,
        shared: &Shared,
        identity: &Identity,
        mut request: Subscribe,
        out: &mut Outbox,
    ) -> Result<(), CloseReason> {
        let limits = &shared.limits;
        let is_replay = request.from.as_ref().is_some_and(|from| from.handles.is_none());
        let with_rows = !is_replay && request.snapshot != Some(false);
        let read = |subset| Asked::new(subset, with_rows, limits);
        let bytes: usize = request.subsets.iter().flatten().map(|json| json.get().len()).sum();
        let asked = offload(self.user, bytes / JSON_BYTES_PER_BYTE, || {
            let subsets = request.take_subsets(limits.max_subsets)?;
            Ok::<_, Refusal>(subsets.map(|subsets| Vec::from_iter(subsets.map(read))))
        });
        let (asked, from) = (asked.await?, request.from.as_ref());
        if std::mem::replace(&mut self.has_subscribed, true) && from.is_some() {
            return Err(Code::Invalid
                .because("only a connection's first SUBSCRIBE takes `from`")
                .into());
        }
        let reading = shared.watcher.fresh().await?;
        if !self.source.describes(&reading) {
            return Err(log_ended().into());
        }
        let is_undone = match from {
            Some(from) => {
                shared.unless_outage(restore::is_undone(&self.source, from, &reading)).await?
            }
            None => false,
        };
        // Changes only start from the catalog at their position, which the log may have yet to reach.
        let is_of_changes =
            |from: &&Resume| from.handles.is_none() || request.snapshot == Some(false);
        if let Some(from) = from.filter(is_of_changes).filter(|_| !is_undone) {
            let reach =
                async { Ok(self.source.fanout.reach(from.lsn).await.ok_or_else(log_ended)?) };
            shared.unless_outage(reach).await?;
        }
        let admission =
            Admission { source: &self.source, identity, reading: &reading, from, is_undone };
        let bare = from.filter(|from| from.handles.is_none());
        let asked = asked
            .unwrap_or_else(|| admission.every_readable_table().into_iter().map(read).collect());
        if request.numbered == Some(true) {
            admission.require_replay_role("number changes")?;
        }
        self.feed.subscriptions.numbered_at =
            (request.numbered == Some(true)).then_some(reading.time);
        let replay = match bare {
            Some(from) => Some(
                Box::pin(shared.unless_outage(replay_start::start(&admission, &asked, from)))
                    .await?,
            ),
            None if from.is_some_and(|from| from.or_later == Some(true)) => {
                return Err(Code::Invalid
                    .because("`orLater` is for a replay, without `handles`")
                    .into());
            }
            None => None,
        };

        // Those that the request drops are freed before any new one is bound.
        let wanted: HashMap<_, _> =
            asked.iter().map(|asked| (&asked.id, &asked.selection)).collect();
        let is_wanted = |held: &Subscription| {
            wanted.get(&held.id).is_some_and(|asked| asked.as_ref() == Ok(&held.selection))
        };
        let mut kept: HashMap<_, _> = self.feed.subscriptions.edit(|all| {
            all.drain(..).filter(is_wanted).map(|held| (held.id.clone(), held)).collect()
        });
        let rules = kept.values().filter_map(|held| held.view().rule.as_ref());
        let mut memory_bytes = rules.map(|rule| rule.memory_bytes()).sum();
        let mut admit = |Asked { id, selection, cached }| {
            if let Some(held) = kept.remove(&id) {
                return Ok((held, None));
            }
            let admitted = match &replay {
                Some((lsn, catalog)) => admission.replayed(id, selection?, *lsn, catalog)?,
                None => admission.admit(id, selection?, cached.as_ref())?,
            };
            take_memory(admitted.0.view(), &mut memory_bytes).map(|()| admitted)
        };
        let (mut subscriptions, mut starts) =
            (Vec::new(), Vec::from_iter(replay.as_ref().map(|it| it.0)));
        let mut asked = asked.into_iter().peekable();
        while asked.peek().is_some() {
            let (mut batch, mut bytes) = (Vec::new(), 0);
            while let Some(next) = asked.next_if(|_| bytes < BATCH_BYTES) {
                bytes += next.text_bytes();
                batch.push(next);
            }
            let admit_batch = || {
                for next in batch {
                    let id = next.id.clone();
                    match admit(next) {
                        Ok((subscription, start)) => {
                            starts.extend(start);
                            subscriptions.push(subscription);
                        }
                        Err(refusal) => out.push(&Response::error(Some(id), refusal)),
                    }
                }
            };
            offload(self.user, bytes, admit_batch).await;
        }
        if let Some(start) = starts.into_iter().min() {
            self.feed.rewind(self.source.log.seek(start).await?);
        }
        if let Some(from) =
            from.filter(|_| replay.is_some() || subscriptions.iter().any(Subscription::is_live))
        {
            self.feed.position = replay.as_ref().map_or(from.lsn, |it| it.0);
            let mut handles = from.handles.iter().flat_map(|handles| handles.values());
            self.has_old_handles = handles.any(|it| !self.source.signer.is_of_this_era(it));
        }
        self.feed.subscriptions.edit(|all| *all = subscriptions);

        match replay {
            Some(_) => {
                self.feed
                    .subscriptions
                    .iter()
                    .for_each(|subscription| out.push(&subscription.reset(ResetReason::New)));
                self.feed.owed_readies.push(request.reference);
            }
            None => {
                self.aim_at(reading.into()).references.push(request.reference);
                self.retry_at = self.retry_at.map(|_| Instant::now());
            }
        }
        Ok(())
    }

    /// Does one batch of work. Returns whether the feed has caught up with the log.
    pub async fn advance(
        &mut self,
        shared: &Shared,
        identity: &Arc<Identity>,
        socket: &mut Socket,
    ) -> Result<bool, CloseReason> {
        let is_retry_due = self.retry_at.is_some_and(|moment| moment <= Instant::now());
        if self.is_between_transactions() && (self.feed.subscriptions.needs().any() || is_retry_due)
        {
            // Boxed, so that idle connections do not carry its state.
            Box::pin(shared.unless_outage(self.fetch(shared, identity, is_retry_due, socket)))
                .await?;
        }
        if let Some(cursor) = self.feed.wants_blocks_from() {
            if cursor >= self.target.offset {
                self.target = self.source.fanout.head();
            }
            let reading = self.source.log.read(cursor, self.target.offset);
            let blocks = if !self.feed.txn.has_shared_rows() {
                reading.await?
            } else if let Ok(blocks) = Box::pin(tokio::time::timeout(SLOW_SEND, reading)).await {
                blocks?
            } else {
                // The log may be waiting for the room that those rows take.
                self.feed.txn.send_part(&mut socket.out);
                return Ok(false);
            };
            let unbound =
                blocks.iter().map(|block| self.feed.subscriptions.unbound_bytes(&block.catalog));
            self.unbound_bytes = unbound.max().unwrap_or(0);
            self.feed.accept(blocks);
        }
        let bytes = match self.feed.wants_blocks_from() {
            Some(_) => 0,
            None if self.feed.is_at_a_costly_row => SMALL_BYTES,
            None => self.unbound_bytes.max(self.feed.subscriptions.filter_bytes()),
        };
        let pump = || self.feed.pump(&self.source.directory, &mut socket.out);
        if offload(self.user, bytes, pump).await == Pause::Tired {
            tokio::task::yield_now().await;
        }
        if self.is_exact_before_membership_change() {
            self.send_readies(&mut socket.out);
        }
        if self.feed.wants_blocks_from() != Some(self.target.offset)
            || self.feed.subscriptions.needs().any()
        {
            return Ok(false);
        }

        let occasion = match self.due_goal() {
            Some(goal) => has_passed(&self.target, &goal.loaded.reading).then_some(Occasion::Ready),
            None => (self.target.lsn() >= self.feed.position).then_some(Occasion::Head),
        };
        let bytes =
            occasion.map_or(0, |_| self.feed.subscriptions.unbound_bytes(&self.target.catalog));
        offload(self.user, bytes, || self.feed.arrive(&self.target, occasion, &mut socket.out))
            .await;
        let has_needs = self.feed.subscriptions.needs().any();
        if matches!(occasion, Some(Occasion::Ready)) && !has_needs {
            self.send_readies(&mut socket.out);
        }
        Ok(!has_needs)
    }

    /// Gets from Postgres what the subsets need. Each step may leave some to the next.
    async fn fetch(
        &mut self,
        shared: &Shared,
        identity: &Arc<Identity>,
        is_retry_due: bool,
        socket: &mut Socket,
    ) -> Result<(), CloseReason> {
        let source = self.source.clone();
        let context = LoadContext { shared, source: &source, identity };
        if self.feed.subscriptions.needs().revalidation {
            revalidation::revalidate(context, &mut self.feed, socket).await?;
        }
        if self.feed.subscriptions.needs().membership_change.is_some()
            && let Some(loaded) = membership_change::amend(context, &mut self.feed, socket).await?
        {
            self.aim_at(loaded);
        }
        if self.feed.subscriptions.needs().load || is_retry_due {
            let loaded = loader::load(context, &mut self.feed, socket).await?;
            self.retry_at =
                self.feed.subscriptions.any_is_waiting().then(|| Instant::now() + LOCK_RETRY);
            if let Some(loaded) =
                loaded.or_else(|| self.goal.is_none().then(|| shared.watcher.latest().into()))
            {
                self.aim_at(loaded);
            }
        }
        Ok(())
    }

    /// `None` also if all that it waits for is a lock.
    fn due_goal(&self) -> Option<&Goal> {
        self.goal
            .as_ref()
            .filter(|_| self.retry_at.is_none() || self.feed.subscriptions.any_is_loading())
    }

    /// Where sets change all the time, the feed never gets to the head with none about to change.
    fn is_exact_before_membership_change(&self) -> bool {
        let (needs, position) = (self.feed.subscriptions.needs(), self.feed.position);
        let (Some(commit), Some(goal)) = (needs.membership_change, self.due_goal()) else {
            return false;
        };
        let mut loaded = self.feed.subscriptions.iter().filter(|it| it.awaits_load().is_none());
        !(needs.load || needs.revalidation)
            && commit.lsn > goal.loaded.horizon.max(position)
            && loaded.all(|subscription| subscription.lacks(&commit, position))
    }

    /// While subsets wait for a lock, the others get a `READY` that answers no `SUBSCRIBE`.
    fn send_readies(&mut self, out: &mut Outbox) {
        self.has_old_handles = false;
        let goal = self.goal.take_if(|_| self.retry_at.is_none());
        let references = goal.map(|goal| goal.references).unwrap_or_default();
        let unasked = references.is_empty().then_some(None);
        references
            .into_iter()
            .chain(unasked)
            .for_each(|reference| self.feed.send_ready(reference, out));
    }

    /// Slow clients that each stand at another large row would keep all of those in memory. So while
    /// they hold too many, one that stays slow is sent away.
    pub async fn flush(&self, socket: &mut Socket) -> Result<(), CloseReason> {
        if !socket.out.has_shared_rows() && !self.feed.holds_a_large_block() {
            return socket.flush().await;
        }
        let mut flush = Box::pin(socket.flush());
        loop {
            if let Ok(outcome) = Box::pin(tokio::time::timeout(SLOW_SEND, &mut flush)).await {
                return outcome;
            } else if !self.source.log.in_use().has_room() {
                let message = "this connection takes large rows too slowly; connect again";
                return Err(Code::Unavailable.because(message).into());
            }
        }
    }

    /// Call once caught up. Fails if the log has moved on meanwhile.
    pub fn park(&mut self, awaits_position: bool) -> bool {
        if let Some(interests) = self.feed.subscriptions.changed_interests() {
            aside(self.feed.subscriptions.upkeep_bytes(), || {
                self.listener.set_interests(&interests)
            });
        }
        self.listener.park(&self.target, awaits_position || self.goal.is_some())
    }

    pub async fn woken(&self) {
        match self.retry_at {
            Some(moment) => {
                drop(Box::pin(tokio::time::timeout_at(moment, self.listener.woken())).await)
            }
            None => self.listener.woken().await,
        }
    }

    pub fn unpark(&mut self) -> Result<(), Refusal> {
        if let (_, Some((offset, lsn))) = self.listener.unpark().ok_or_else(log_ended)? {
            self.feed.skip_to(offset, lsn);
        }
        Ok(())
    }

    fn aim_at(&mut self, loaded: Loaded) -> &mut Goal {
        let references = self.goal.take().map(|goal| goal.references).unwrap_or_default();
        self.goal.insert(Goal { loaded, references })
    }
}
