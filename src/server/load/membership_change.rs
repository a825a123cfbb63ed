//! Amends subsets whose sets have changed, with just the rows that they gain and lose.
//!
//! A subset jumps from the state before that change to a snapshot's. Rows that were written in
//! between come from the log, and only as they ended up. The others are found in the snapshot. No
//! row, and no key, is sent that the user could see in neither state.

use super::loader::{Loaded, Outcomes, is_locked, refusal_of};
use super::snapshot_range::{LoadContext, SnapshotRange};
use crate::filter::{Filter, Room, SetDeltas};
use crate::log::{Block, Change, Offset, Part};
use crate::protocol::{ChangeKind, Lsn, ResetReason};
use crate::server::close::CloseReason;
use crate::server::subset::feed::Feed;
use crate::server::subset::subscription::{Lacking, Phase, Subscription};
use crate::server::transport::frames::{Shape, SnapshotFrames};
use crate::server::transport::socket::Socket;
use crate::snapshot::Snapshot;
use std::collections::HashMap;
use std::time::Duration;
use tokio::time::timeout;

/// An open snapshot waits this long for the stream, and is taken again once that has caught up.
const STREAM_TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 3;
/// With more written than this, a subset is loaded afresh instead.
const MAX_WRITTEN_BYTES: usize = 16 << 20;

struct Candidate<'a> {
    subscription: &'a Subscription,
    before: &'a Filter,
    deltas: SetDeltas,
    is_touched: bool,
}

/// The rows that were written since the client's state, by key, if either filter admits a version.
#[derive(Default)]
struct Written {
    rows: HashMap<Vec<u8>, Fate>,
    bytes: usize,
}

#[derive(Default)]
struct Fate {
    was_held: bool,
    /// As it ended up, if it is in the subset.
    row: Option<Vec<u8>>,
}

enum Attempt {
    Done(Loaded),
    /// The snapshot did not fit the log, and the next one should.
    Again,
}

/// Leaves each subset whose sets changed loading, and then says what it awaits; or else stale.
pub async fn amend(
    context: LoadContext<'_>,
    feed: &mut Feed,
    socket: &mut Socket,
) -> Result<Option<Loaded>, CloseReason> {
    let (mut loaded, mut takes_others) = (None, true);
    for _ in 0..ATTEMPTS {
        match attempt(context, feed, takes_others, socket).await {
            Ok(Attempt::Done(done)) => {
                loaded = Some(done);
                break;
            }
            Ok(Attempt::Again) => {}
            Err(end) if is_locked(&end) => takes_others = false,
            Err(CloseReason::Failed(_)) => drop(context.shared.watcher.fresh().await?),
            Err(end) => return Err(end),
        }
    }
    feed.subscriptions.edit(|all| {
        all.iter_mut()
            .filter(|it| it.membership_change().is_some())
            .for_each(|it| it.turn_stale(ResetReason::Access));
    });
    Ok(loaded)
}

/// With `takes_others`, those whose sets change a little later go along, so that all are ready at once.
async fn attempt(
    context: LoadContext<'_>,
    feed: &mut Feed,
    takes_others: bool,
    socket: &mut Socket,
) -> Result<Attempt, CloseReason> {
    let candidates =
        feed.subscriptions.iter().filter(|it| takes_others || it.membership_change().is_some());
    let candidates = candidates.filter_map(|subscription| {
        let before = subscription
            .filter_state
            .filter()
            .filter(|it| !it.sets.is_empty() && subscription.selection.with_rows)?;
        Some(Candidate {
            subscription,
            before,
            deltas: before.no_deltas(),
            is_touched: subscription.membership_change().is_some(),
        })
    });
    let mut candidates: Vec<Candidate<'_>> = candidates.collect();
    let tables = candidates.iter().flat_map(|it| it.subscription.view().tables()).collect();
    let (mut snapshot, range) = SnapshotRange::open(context, tables).await?;
    let Ok(end) = timeout(STREAM_TIMEOUT, range.end()).await else {
        snapshot.end().await;
        return range.end().await.map(|_| Attempt::Again);
    };
    let end = end?;

    let (mut horizon, mut unseen, mut room) = (Lsn(0), None, Room::for_deltas());
    range
        .each_part(feed.unread(), end, |block, part| {
            let (commit, is_seen) = (part.commit, range.visibility.sees(part.commit.xid));
            horizon = if is_seen { commit.lsn } else { horizon };
            for Candidate { subscription, before, deltas, is_touched } in &mut candidates {
                match (subscription.lacks(&commit, feed.position), is_seen) {
                    (true, true) => before.note_part(deltas, block, part, &mut room),
                    (lacks, false)
                        if !lacks || subscription.membership_change() == Some(commit) =>
                    {
                        unseen = Some(commit.xid)
                    }
                    _ => {}
                }
                *is_touched |= !part.more && !deltas.is_empty();
            }
        })
        .await?;
    if let Some(xid) = unseen {
        snapshot.end().await;
        return context.until_seen(xid).await.map(|()| Attempt::Again);
    }

    let (mut outcomes, mut room) = (Outcomes::default(), Room::for_sets());
    for candidate in candidates.iter().filter(|it| it.is_touched) {
        let subscription = candidate.subscription;
        if snapshot.began.elapsed() > context.shared.limits.snapshot_timeout {
            break;
        }
        let amending = Amending { candidate, range: &range, feed, end };
        let outcome = match amending.run(context, &mut snapshot, socket).await {
            Err(CloseReason::Failed(error)) => {
                match refusal_of(error, &mut snapshot, subscription).await {
                    Ok(_) => None,
                    // Some subsets have been amended in part by now, so there is no trying again.
                    Err(_) => return Err(crate::server::close::not_following().into()),
                }
            }
            outcome => outcome?,
        };
        outcomes
            .insert(subscription.id.clone(), outcome.filter(|it| room.take(it.size().weight())));
    }

    let (quota, position) = (feed.subscriptions.quota.clone(), feed.position);
    feed.subscriptions.retain(&mut socket.out, |subscription, _, _| {
        match outcomes.remove(&subscription.id) {
            Some(Some(filter)) => {
                let after = subscription.holds_up_to(position);
                subscription.phase =
                    Phase::Loading(Lacking { after, unseen_by: Some(range.visibility.clone()) });
                subscription.filter_state.set(filter, None, &quota)?;
            }
            Some(None) => subscription.turn_stale(ResetReason::Access),
            None => {}
        }
        Ok(())
    });
    snapshot.end().await;
    Ok(Attempt::Done(Loaded { reading: range.reading, horizon }))
}

struct Amending<'a> {
    candidate: &'a Candidate<'a>,
    range: &'a SnapshotRange<'a>,
    feed: &'a Feed,
    end: Offset,
}

impl Amending<'_> {
    /// Returns the filter at the snapshot, or `None` if the subset must be loaded afresh.
    async fn run(
        &self,
        context: LoadContext<'_>,
        snapshot: &mut Snapshot,
        socket: &mut Socket,
    ) -> Result<Option<Filter>, CloseReason> {
        let Candidate { subscription, before, deltas, .. } = self.candidate;
        let (view, shape, source) =
            (subscription.view(), subscription.shape(), &before.program.source);
        if !subscription.keeps_its_view_under(&self.range.reading.catalog, &context.identity.role) {
            return Ok(None);
        }
        let after = snapshot.filter_after(before, deltas).await?;
        let fields = before.program.fields();
        // Under the user's own role, the rows that they have lost cannot be found.
        let can_tell = source.reader_grant().is_none_or(|grant| {
            before.is_widened_by(&after) && fields.iter().all(|field| grant.may_read(&field.name))
        });
        let (true, Ok(reach), Some(written)) =
            (can_tell, before.difference(&after), self.written(&after).await?)
        else {
            return Ok(None);
        };

        let mut frames = SnapshotFrames::announced(subscription.id.clone());
        for (key, _) in written.rows.iter().filter(|(_, fate)| fate.was_held && fate.row.is_none())
        {
            frames.remove(key, &mut socket.out);
        }
        for row in written.rows.values().filter_map(|fate| fate.row.as_ref()) {
            frames.put(row, &mut socket.out);
            socket.offer().await?;
        }
        if !reach.is_nothing() {
            let names = view.columns().map(|it| &it.name).chain(fields.iter().map(|it| &it.name));
            let mut rows =
                snapshot.scan(source, names.map(String::as_str).collect(), &reach.sql()).await?;
            while let Some(row) = rows.next_row().await? {
                let (Ok(was_held), Ok(is_held)) = (before.admits(row), after.admits(row)) else {
                    return Ok(None);
                };
                match (was_held != is_held)
                    .then(|| shape.key(row))
                    .filter(|key| !written.rows.contains_key(key))
                {
                    Some(key) if was_held => frames.remove(&key, &mut socket.out),
                    Some(_) => frames.put(&shape.row(row), &mut socket.out),
                    None => {}
                }
                socket.offer().await?;
            }
        }
        frames.flush(&mut socket.out);
        Ok(Some(after))
    }

    /// `None` if the log cannot tell, or there is too much.
    async fn written(&self, after: &Filter) -> Result<Option<Written>, CloseReason> {
        let Candidate { subscription, before, .. } = self.candidate;
        let (table, mut outcome) = (subscription.view().table.oid, Some(Written::default()));
        let visit = |block: &Block, part: &Part| {
            let is_between = subscription.lacks(&part.commit, self.feed.position)
                && self.range.visibility.sees(part.commit.xid);
            let Some(written) = outcome.as_mut().filter(|_| is_between) else { return };
            let mut own = block.each_change(part).filter(|change| change.table == table);
            if part.gaps.iter().any(|gap| subscription.falls_into(gap))
                || own.any(|change| {
                    written.note(&change, subscription.shape(), before, after).is_none()
                })
            {
                outcome = None;
            }
        };
        self.range.each_part(self.feed.unread(), self.end, visit).await?;
        Ok(outcome)
    }
}

impl Written {
    fn note(
        &mut self,
        change: &Change<'_>,
        shape: &Shape,
        before: &Filter,
        after: &Filter,
    ) -> Option<()> {
        if let Some(prior) = change.prior {
            let key = shape.key(prior);
            match self.rows.get_mut(&key) {
                Some(fate) => self.bytes -= fate.row.take().map_or(0, |row| row.len()),
                None if before.admits(prior).ok()? => self.fate(key).was_held = true,
                None => {}
            }
        }
        match change.post {
            Some(post) if after.admits(post).ok()? => {
                let row = shape.row(post);
                self.bytes += row.len();
                self.fate(shape.key(post)).row = Some(row);
            }
            // The snapshot has it as a row that is lost, though the client never had it.
            Some(post) if before.admits(post).ok()? => drop(self.fate(shape.key(post))),
            _ => {}
        }
        let is_usable = change.kind != ChangeKind::Truncate && self.bytes <= MAX_WRITTEN_BYTES;
        is_usable.then_some(())
    }

    fn fate(&mut self, key: Vec<u8>) -> &mut Fate {
        self.rows.entry(key).or_insert_with_key(|key| {
            self.bytes += key.len() + size_of::<(Vec<u8>, Fate)>();
            Fate::default()
        })
    }
}
