//! One connection's subsets, each with the position of its rows.
//!
//! The connection always reads on from the lowest. A live subset gets an entry as a `TXN`, and any other
//! as a `SNAPSHOT` that amends it. Once all are level, a `READY` makes them all live.

use super::entry::Entry;
use super::feed::{Cursor, Feed};
use super::load::Loads;
use super::position::{Position, Receipt};
use super::socket::Sender;
use super::view::{Asked, Frames, View};
use crate::retry::retry_after;
use anyhow::{Result, ensure};
use pgwake_protocol::{
    Cached, Code, HistoryId, Lsn, ProtocolError, Ready, ResetReason, Response, Subscribe, Subset,
    SubsetId, SubsetRequest,
};
use pgwake_serving::turns::User;
use serde_json::value::RawValue;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};
use tokio_tungstenite::tungstenite;

pub const MAX_SUBSETS: usize = 1_000;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(10);

pub enum Job {
    Subscribe(Subscribe, User),
    /// A write's answer, which is due once the subsets have come so far.
    Answer(Response, Lsn),
}

pub struct Subscriptions<'a> {
    feed: Rc<Feed>,
    loads: &'a Loads,
    socket: &'a Sender,
    user: User,
    cursor: Cursor,
    ticks: Interval,
    subsets: BTreeMap<SubsetId, Subscription>,
    /// Those that are to be loaded.
    due: Vec<(SubsetId, Asked, ResetReason)>,
    as_patches: bool,
    has_subscribed: bool,
    is_ready_due: bool,
}

struct Subscription {
    asked: Asked,
    view: View,
    at: Position,
    /// `None` once it is live. Until then, its rows may have changes from up to here.
    loading_until: Option<Lsn>,
}

impl<'a> Subscriptions<'a> {
    pub fn new(feed: Rc<Feed>, loads: &'a Loads, socket: &'a Sender) -> Subscriptions<'a> {
        let mut ticks = interval_at(Instant::now() + PROGRESS_INTERVAL, PROGRESS_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Subscriptions {
            cursor: Cursor::new(feed.clone()),
            feed,
            loads,
            socket,
            user: User::NOBODY,
            ticks,
            subsets: BTreeMap::new(),
            due: Vec::new(),
            as_patches: false,
            has_subscribed: false,
            is_ready_due: false,
        }
    }

    pub async fn run(mut self, mut jobs: mpsc::Receiver<Job>) -> Result<()> {
        loop {
            let lowest = self.lowest();
            tokio::select! {
                biased;
                job = jobs.recv() => match job {
                    Some(Job::Subscribe(request, user)) => self.subscribe(request, user).await?,
                    Some(Job::Answer(answer, lsn)) => {
                        self.reach(lsn, None).await?;
                        self.socket.send(&answer).await?;
                    }
                    None => return Ok(()),
                },
                _ = self.ticks.tick() => {
                    self.reach(Lsn(0), None).await?;
                    self.progress().await?;
                }
                entry = self.cursor.after(lowest.unwrap_or_default(), self.user), if lowest.is_some() => {
                    self.deliver(&*entry?).await?;
                    self.reach(Lsn(0), None).await?;
                }
            }
        }
    }

    fn lowest(&self) -> Option<Lsn> {
        self.subsets.values().map(|subset| subset.at.lsn).min()
    }

    fn live(&self) -> impl Iterator<Item = (&SubsetId, &Subscription)> {
        self.subsets.iter().filter(|(_, subset)| subset.loading_until.is_none())
    }

    async fn subscribe(&mut self, mut request: Subscribe, user: User) -> Result<()> {
        let is_replay = request.from.as_ref().is_some_and(|from| from.handles.is_none());
        ensure!(
            !is_replay && request.numbered != Some(true),
            Code::Unsupported
                .because("a MySQL master has no `numbered`, and no `from` without `handles`")
        );
        ensure!(
            request.from.is_none() || !self.has_subscribed,
            Code::Invalid.because("only the first SUBSCRIBE may have `from`")
        );
        (self.user, self.as_patches) = (user, request.patches == Some(true));
        let (present, mut located) = (self.feed.present_with_catalog().await?, HashMap::new());
        let with_rows = request.snapshot != Some(false);
        for (id, subset) in self.keep_only_wanted(&mut request)? {
            let earlier = self.subsets.remove(&id);
            let (asked, cached) =
                match subset.and_then(|subset| Ok((Asked::of(&subset, with_rows)?, subset.from))) {
                    Ok(parts) => parts,
                    Err(refusal) => {
                        self.refuse(id, refusal).await?;
                        continue;
                    }
                };
            if let Some(earlier) = earlier.filter(|earlier| earlier.asked == asked) {
                self.subsets.insert(id, earlier);
                continue;
            }
            let resumed = request.from.as_ref().and_then(|from| {
                Some(Cached { lsn: from.lsn, handle: from.handles.as_ref()?.get(&id)?.clone() })
            });
            let loading_until = resumed.is_none().then_some(Lsn(0));
            let outcome = match resumed.or(cached.filter(|_| with_rows)) {
                Some(cached) => self.resume(&asked, &cached, &mut located).await?,
                None => Err(ResetReason::New),
            };
            match outcome {
                Ok((view, at)) => {
                    drop(self.subsets.insert(id, Subscription { asked, view, at, loading_until }))
                }
                Err(reason) => self.due.push((id, asked, reason)),
            }
        }
        self.is_ready_due = true;
        self.reach(present.lsn, request.reference).await?;
        self.has_subscribed = true;
        self.cursor.stop();
        Ok(())
    }

    /// Ends the subsets that the request does not want, and returns those that it names.
    fn keep_only_wanted(&mut self, request: &mut Subscribe) -> Result<Vec<SubsetRequest>> {
        let is_incremental = request.is_incremental();
        request.remove.iter().flatten().for_each(|id| drop(self.subsets.remove(id)));
        let staying = |named: &HashSet<SubsetId>| {
            self.subsets.keys().filter(|id| is_incremental && !named.contains(id)).count()
        };
        let named = match request.take_subsets(MAX_SUBSETS, staying)? {
            Some(named) => Vec::from_iter(named),
            None => {
                let catalog = self.feed.database.catalog();
                catalog
                    .served
                    .keys()
                    .map(|name| (SubsetId(name.0.clone()), Ok(Subset::whole(name.clone()))))
                    .collect()
            }
        };
        let ids = HashSet::<&SubsetId>::from_iter(named.iter().map(|(id, _)| id));
        self.subsets.retain(|id, _| is_incremental || ids.contains(id));
        Ok(named)
    }

    /// Where the client's rows stand, or why they are of no use.
    async fn resume(
        &self,
        asked: &Asked,
        Cached { lsn, handle }: &Cached,
        located: &mut HashMap<Lsn, Option<Position>>,
    ) -> Result<Result<(View, Position), ResetReason>> {
        let database = &self.feed.database;
        let receipt = Receipt::read(handle)
            .filter(|receipt| receipt.server == database.server && *lsn <= self.feed.head().lsn);
        let Some(receipt) = receipt else { return Ok(Err(ResetReason::History)) };
        let view = View::of(&database.catalog(), asked)
            .ok()
            .filter(|view| view.definition == receipt.definition);
        let Some(view) = view else { return Ok(Err(ResetReason::Schema)) };
        if !located.contains_key(lsn) {
            located.insert(*lsn, self.feed.locate(*lsn, self.user).await?);
        }
        Ok(match located[lsn] {
            Some(at) if at.file_time == receipt.file_time => Ok((view, at)),
            Some(_) => Err(ResetReason::History),
            None => Err(ResetReason::Expired),
        })
    }

    /// Brings every subset to one position, which is no earlier than `target`.
    async fn reach(&mut self, target: Lsn, reference: Option<Box<RawValue>>) -> Result<()> {
        self.reload_unless(|_| true).await?;
        loop {
            let ends = self
                .subsets
                .values()
                .map(|subset| subset.at.lsn.max(subset.loading_until.unwrap_or_default()));
            let end = ends.fold(target, Lsn::max);
            let Some(lowest) = self.lowest().filter(|lowest| *lowest < end) else { break };
            tokio::select! {
                biased;
                _ = self.ticks.tick() => self.progress().await?,
                entry = self.cursor.after(lowest, self.user) => self.deliver(&*entry?).await?,
            }
        }
        if std::mem::take(&mut self.is_ready_due) {
            self.subsets.values_mut().for_each(|subset| subset.loading_until = None);
            self.ready(reference).await?;
        }
        Ok(())
    }

    /// Also loads those that are due, and those whose table has another definition now.
    async fn reload_unless(&mut self, is_sound: impl Fn(&Subscription) -> bool) -> Result<()> {
        let catalog = self.feed.database.catalog();
        let unsound = self
            .subsets
            .extract_if(.., |_, subset| !is_sound(subset) || !catalog.has(&subset.view.table));
        self.due.extend(unsound.map(|(id, subset)| (id, subset.asked, ResetReason::Schema)));
        self.due.reverse();
        while let Some((id, asked, reason)) = self.due.pop() {
            self.is_ready_due = true;
            match self.load(&id, asked, reason).await? {
                Ok(subset) => drop(self.subsets.insert(id, subset)),
                Err(refusal) => self.refuse(id, refusal).await?,
            }
        }
        Ok(())
    }

    async fn load(
        &self,
        id: &SubsetId,
        asked: Asked,
        reason: ResetReason,
    ) -> Result<Result<Subscription, ProtocolError>> {
        let database = &self.feed.database;
        loop {
            let catalog = database.catalog();
            let view = match View::of(&catalog, &asked) {
                Ok(_) if !asked.with_rows && reason != ResetReason::New => {
                    return Ok(Err(
                        Code::LsnUnavailable.because("the binlog does not tell all of its changes")
                    ));
                }
                Ok(view) => view,
                Err(refusal) => return Ok(Err(refusal)),
            };
            self.socket.send(&Response::Reset(view.reset(id.clone(), reason))).await?;
            let loaded = match asked.with_rows {
                true => self.loads.load(&self.feed, self.user, id, &view, self.socket).await,
                false => Ok((self.feed.head(), Lsn(0))),
            };
            let error = match loaded {
                Ok((at, until)) => {
                    return Ok(Ok(Subscription { asked, view, at, loading_until: Some(until) }));
                }
                Err(error) if error.is::<tungstenite::Error>() => return Err(error),
                Err(error) => match error.downcast::<ProtocolError>() {
                    Ok(refusal) if refusal.code == Code::Unavailable => return Err(refusal.into()),
                    Ok(refusal) => return Ok(Err(refusal)),
                    Err(error) => error,
                },
            };
            database.read_catalog().await?;
            if Rc::ptr_eq(&catalog, &database.catalog()) {
                if retry_after(&error).is_some() || error.is::<std::io::Error>() {
                    return Err(error);
                }
                tracing::warn!("cannot load table \"{}\": {error:#}", view.table.name);
                return Ok(Err(Code::Unsupported.because(format!("{error:#}"))));
            }
        }
    }

    async fn refuse(&self, id: SubsetId, refusal: ProtocolError) -> Result<()> {
        self.socket.send(&Response::error(Some(id), refusal)).await
    }

    async fn deliver(&mut self, entry: &Entry) -> Result<()> {
        let is_behind = |subset: &Subscription| subset.at.lsn < entry.end.lsn;
        // First, so that no client takes the entry's position for rows that it makes wrong.
        self.reload_unless(|subset| !is_behind(subset) || entry.tells_all_of(&subset.view.table))
            .await?;
        let is_changed = |subset: &Subscription| {
            is_behind(subset) && entry.changes.tables.contains(&subset.view.table.name)
        };
        let (live, loading): (Vec<_>, Vec<_>) = self
            .subsets
            .iter()
            .filter(|(_, subset)| is_changed(subset))
            .partition(|(_, subset)| subset.loading_until.is_none());
        if !live.is_empty() {
            self.send_transaction(entry, &live).await?;
        }
        for (id, subset) in loading {
            self.amend(entry, id, &subset.view).await?;
        }
        let has_new_handles = self
            .live()
            .any(|(_, subset)| is_behind(subset) && subset.at.file_time != entry.end.file_time);
        self.subsets
            .values_mut()
            .filter(|subset| is_behind(subset))
            .for_each(|subset| subset.at = entry.end);
        if has_new_handles {
            self.ready(None).await?;
        }
        tokio::task::coop::consume_budget().await;
        Ok(())
    }

    async fn send_transaction(
        &self,
        entry: &Entry,
        subsets: &[(&SubsetId, &Subscription)],
    ) -> Result<()> {
        let (mut frames, mut series) = (Frames::of_changes(entry), self.socket.series().await);
        for part in entry.changes.parts() {
            for change in part?.iter() {
                for (id, subset) in subsets {
                    let json = subset.view.change(id, change, self.as_patches);
                    series.send(json.and_then(|json| frames.push(&json))).await?;
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        series.send(frames.finish()).await
    }

    /// It comes to the same whether or not the rows have the entry's changes already.
    async fn amend(&self, entry: &Entry, id: &SubsetId, view: &View) -> Result<()> {
        let (table, mut gone, mut rows) =
            (&view.table, Frames::of_gone_keys(id), Frames::of_rows(id));
        let mut series = self.socket.series().await;
        for part in entry.changes.parts() {
            for change in part?.iter().filter(|change| change.table == table.name) {
                let new_key = change.post.as_ref().map(|post| table.key_of(post));
                if let Some(prior) =
                    change.prior.as_ref().filter(|prior| Some(table.key_of(prior)) != new_key)
                {
                    series.send(rows.finish()).await?;
                    series.send(gone.push(&view.object(prior, &table.key))).await?;
                }
                if let Some(post) = &change.post {
                    series.send(gone.finish()).await?;
                    series.send(rows.push(&view.object(post, &view.places))).await?;
                }
            }
        }
        series.send(gone.finish().or(rows.finish())).await
    }

    /// `None` while all subsets are loading.
    fn position(&self) -> Option<Lsn> {
        let live = self.live().next().map(|(_, subset)| subset.at.lsn);
        live.or(self.subsets.is_empty().then(|| self.feed.head().lsn))
    }

    async fn ready(&self, reference: Option<Box<RawValue>>) -> Result<()> {
        let server = self.feed.database.server;
        let handle = |Subscription { at, view, .. }: &Subscription| {
            Receipt { server, file_time: at.file_time, definition: view.definition }.handle()
        };
        let ready = Ready {
            lsn: self.position().unwrap_or_default(),
            history: HistoryId(server),
            handles: self.live().map(|(id, subset)| (id.clone(), handle(subset))).collect(),
            reference,
            conditions: BTreeMap::new(),
            covers: BTreeMap::new(),
            time: None,
        };
        self.socket.send(&Response::Ready(ready)).await
    }

    /// Without a position, it is only a sign of life.
    async fn progress(&self) -> Result<()> {
        let position = self.position().filter(|_| self.has_subscribed || !self.subsets.is_empty());
        self.socket
            .send(&position.map_or(Response::Pong {}, |lsn| Response::Progress { lsn }))
            .await
    }
}
