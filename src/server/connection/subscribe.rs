//! Works out what a `SUBSCRIBE` comes to.

use super::state::{Admitted, Subscriber};
use crate::access::{Selection, advice_on, unset_among};
use crate::catalog::Catalog;
use crate::offload::{JSON_BYTES_PER_BYTE, offload};
use crate::protocol::{Code, Notice, ProtocolError, Response, Resume, Subscribe, SubsetId};
use crate::query::Freshness;
use crate::server::close::{CloseReason, log_ended};
use crate::server::load::{LoadContext, replay_start, restore};
use crate::server::subset::admission::{Admission, Asked, take_memory};
use crate::server::subset::subscription::Subscription;
use crate::server::subset::subscriptions::Options;
use crate::server::subset::{linking, screens};
use crate::server::transport::outbox::Outbox;
use std::collections::{HashMap, HashSet};

/// Subsets are bound in batches of about this much text, and other users get a turn in between.
const BATCH_BYTES: usize = 16 << 10;

pub async fn subscribe(
    LoadContext { shared, queries, identity }: LoadContext<'_>,
    subscriber: &mut Subscriber,
    mut request: Subscribe,
    out: &mut Outbox,
) -> Result<(), CloseReason> {
    let (source, user) = (&*queries.source, subscriber.user);
    let limits = &shared.limits;
    let is_replay = request.from.as_ref().is_some_and(|from| from.handles.is_none());
    let with_rows = !is_replay && request.snapshot != Some(false);
    let read = |subset| Asked::new(subset, with_rows, limits);
    let options = Options {
        patches: request.patches == Some(true),
        alter: request.alter == Some(true),
        conditions: request.conditions == Some(true),
        is_incremental: request.is_incremental(),
    };
    let removed = HashSet::<_>::from_iter(request.remove.iter().flatten().cloned());
    let stays = |id: &SubsetId| options.is_incremental && !removed.contains(id);
    let bytes: usize =
        request.subsets.iter().chain(&request.add).flatten().map(|json| json.get().len()).sum();
    let asked = offload(user, bytes / JSON_BYTES_PER_BYTE, || {
        let subsets = request.take_subsets(limits.max_subsets, |named| {
            let held = subscriber.feed.subscriptions.iter();
            held.filter(|held| stays(&held.id) && !named.contains(&held.id)).count()
        })?;
        Ok::<_, ProtocolError>(subsets.map(|subsets| Vec::from_iter(subsets.map(read))))
    });
    let (asked, from) = (asked.await?, request.from.as_ref());
    if std::mem::replace(&mut subscriber.has_subscribed, true) && from.is_some() {
        return Err(Code::Invalid
            .because("only a connection's first SUBSCRIBE takes `from`")
            .into());
    }
    let reading = queries.fresh_catalog().await?;
    let is_undone = match from {
        Some(from) => shared.unless_outage(restore::is_undone(source, from, &reading)).await?,
        None => false,
    };
    // Changes only start from the catalog at their position, which the log may have yet to reach.
    let is_of_changes = |from: &&Resume| from.handles.is_none() || request.snapshot == Some(false);
    if let Some(from) = from.filter(is_of_changes).filter(|_| !is_undone) {
        let reach = async { Ok(source.fanout.reach(from.lsn).await.ok_or_else(log_ended)?) };
        shared.unless_outage(reach).await?;
    }
    let admission = Admission {
        source,
        identity,
        reading: &reading,
        from,
        is_undone,
        may_alter: options.alter,
    };
    let bare = from.filter(|from| from.handles.is_none());
    let asked = asked.unwrap_or_else(|| {
        admission.every_readable_table(with_rows).into_iter().map(read).collect()
    });
    if request.numbered == Some(true) {
        admission.require_replay_role("number changes")?;
    }
    subscriber.feed.subscriptions.options = options;
    subscriber.feed.subscriptions.numbered_at =
        (request.numbered == Some(true)).then_some(reading.time);
    let replay = match bare {
        Some(from) => Some(
            Box::pin(shared.unless_outage(replay_start::start(&admission, &asked, from))).await?,
        ),
        None if from.is_some_and(|from| from.or_later == Some(true)) => {
            return Err(Code::Invalid
                .because("`orLater` is for a replay, without `handles`")
                .into());
        }
        None => None,
    };

    // One that changes nothing asks only for a later position.
    let is_for_all = !options.is_incremental || (asked.is_empty() && removed.is_empty());
    let asked = linked(asked, subscriber, stays, (&reading.catalog, &identity.role)).await;

    // Those that the request drops are freed before any new one is bound.
    let wanted: HashMap<_, _> = asked.iter().map(|asked| (&asked.id, &asked.selection)).collect();
    let is_wanted = |held: &Subscription| match wanted.get(&held.id) {
        Some(Ok(asked)) if held.member.is_some() => {
            asked.is_a_window_onto(&held.selection) && !removed.contains(&held.id)
        }
        Some(asked) => asked.as_ref() == Ok(&*held.selection) && !removed.contains(&held.id),
        None => stays(&held.id),
    };
    let earlier_ids =
        HashSet::<_>::from_iter(subscriber.feed.subscriptions.iter().map(|held| held.id.clone()));
    let held =
        subscriber.feed.subscriptions.edit(|all| Vec::from_iter(all.drain(..).filter(is_wanted)));
    let (kept, mut subscriptions): (Vec<_>, Vec<_>) =
        held.into_iter().partition(|held| wanted.contains_key(&held.id));
    let mut kept = HashMap::<_, _>::from_iter(kept.into_iter().map(|held| (held.id.clone(), held)));
    let mut memory_bytes =
        kept.values().chain(&subscriptions).map(|held| held.view().memory_bytes()).sum();
    let position = subscriber.position();
    let mut admit = |Asked { id, selection, cached }, out: &mut Outbox| {
        if let Some(mut held) = kept.remove(&id) {
            if let Some(selection) =
                selection.ok().filter(|own| held.member.is_some() && *own != *held.selection)
            {
                held.move_window(selection, position, out)?;
            }
            return Ok((held, None));
        }
        let mut admitted = match &replay {
            Some((lsn, catalog)) => admission.replayed(id, selection?, *lsn, catalog)?,
            None => admission.admit(id, selection?, cached.as_ref())?,
        };
        // The client may take the rows of the earlier subset with this id for current.
        let is_replacement = earlier_ids.contains(&admitted.0.id);
        admitted
            .0
            .waiting_mut()
            .into_iter()
            .for_each(|waiting| waiting.is_trusted |= is_replacement);
        let (id, view) = (&admitted.0.id, admitted.0.view());
        take_memory(view, &mut memory_bytes)?;
        let settings = view.rule.as_ref().map(|rule| rule.settings()).unwrap_or_default();
        let unset = unset_among(settings.iter().copied(), identity, view.library());
        if let Some(message) = advice_on(&unset, &view.table.name().0) {
            out.push(&Response::Notice(Notice { subset: id.clone(), message }));
        }
        Ok(admitted)
    };
    let mut starts = Vec::from_iter(replay.as_ref().map(|start| start.0));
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
                match admit(next, out) {
                    Ok((subscription, start)) => {
                        starts.extend(start);
                        subscriptions.push(subscription);
                    }
                    Err(refusal) => out.push(&Response::error(Some(id), refusal)),
                }
            }
        };
        offload(user, bytes, admit_batch).await;
    }
    let mut start = None;
    if let Some(lsn) = starts.into_iter().min() {
        start = Some(source.log.seek(lsn).await?);
    }
    let resumed =
        from.filter(|_| replay.is_some() || subscriptions.iter().any(Subscription::is_live));
    let resumed = resumed.map(|from| {
        let mut handles = from.handles.iter().flat_map(|handles| handles.values());
        let has_old_handles = handles.any(|handle| !source.signer.is_of_this_epoch(handle));
        (replay.as_ref().map_or(from.lsn, |(lsn, _)| *lsn), has_old_handles)
    });
    let (horizon, reference) =
        (replay.is_none().then(|| reading.as_ref().into()), request.reference);
    subscriber.want(Freshness { lsn: reading.lsn, moment: Some(reading.asked) }, is_for_all);
    subscriber.admit(Admitted { subscriptions, start, resumed, horizon, reference }, out);
    Ok(())
}

/// With the subsets that stay and share a screen with one that is asked for, since those may change too.
async fn linked(
    mut asked: Vec<Asked>,
    subscriber: &Subscriber,
    stays: impl Fn(&SubsetId) -> bool,
    (catalog, role): (&Catalog, &str),
) -> Vec<Asked> {
    let named = HashSet::<_>::from_iter(asked.iter().map(|asked| asked.id.clone()));
    let parents = asked.iter().filter_map(|asked| asked.selection.as_ref().ok()?.parent.as_ref());
    let parents = HashSet::<_>::from_iter(parents.map(|parent| parent.id.clone()));
    let is_involved = |held: &Subscription| named.contains(&held.id) || parents.contains(&held.id);
    let groups = screens::groups(subscriber.feed.subscriptions.all());
    let involved = groups.filter(|group| group.iter().any(is_involved)).flatten();
    asked.extend(involved.filter(|held| stays(&held.id) && !named.contains(&held.id)).map(
        |held| Asked {
            id: held.id.clone(),
            selection: Ok(Selection::clone(&held.selection)),
            cached: None,
        },
    ));
    let bytes = asked.iter().map(Asked::text_bytes).sum::<usize>() / JSON_BYTES_PER_BYTE;
    offload(subscriber.user, bytes, || linking::link(asked, catalog, role)).await
}
