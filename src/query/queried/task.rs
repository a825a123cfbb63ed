//! Keeps one answer current: reads the log for what has become stale, and asks Postgres for that.

use super::pace::{Pace, ROWS_INTERVAL, WHOLE_INTERVAL};
use super::watched::Watched;
use super::{Board, Freshness, Shown};
use crate::access::{Identity, Selection, View};
use crate::catalog::CatalogSnapshot;
use crate::client::backoff;
use crate::fanout::{Head, Listener};
use crate::log::{Block, Commit, Cut, Offset, RowBuf};
use crate::offload::{aside, offload};
use crate::postgres::redacted;
use crate::protocol::{Code, Lsn};
use crate::query::{Advanced, Asker, Member, MemberError, Queries, QueryError, Reader};
use crate::screen::Node;
use prometheus_client::metrics::gauge::Gauge;
use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};
use tokio::time::{sleep, sleep_until};

/// An answer that needs the timer is to be right within 3 s.
const TIMER: Duration = Duration::from_secs(2);
/// A query that takes longer gets only half of the pool.
const SLOW_RUN: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);

struct Task {
    queries: Arc<Queries>,
    asker: Asker,
    identity: Arc<Identity>,
    /// Each with the place of its parent.
    subsets: Vec<(Arc<Selection>, Option<usize>)>,
    board: Arc<Board>,
    /// One for each subset, as of `reading`.
    watched: Vec<Watched>,
    reading: Option<Arc<CatalogSnapshot>>,
    listener: Listener,
    /// The log has been looked through up to here.
    cursor: Offset,
    /// What the last run saw. `None` if the log must be looked through from the next one on.
    seen: Option<Cut>,
    /// Just before the first transaction that the answer may lack, if there is one.
    stale_from: Option<Lsn>,
    /// When the last run began.
    timed_at: Option<Instant>,
    is_slow: bool,
    pace: Pace,
}

/// Counts a query among those that are due, while it lasts.
struct Due(Gauge);

impl Drop for Due {
    fn drop(&mut self) {
        self.0.dec();
    }
}

fn of_first(error: impl Into<QueryError>) -> MemberError {
    (0, error.into())
}

pub(super) async fn run(
    queries: Arc<Queries>,
    identity: Arc<Identity>,
    subsets: Vec<(Arc<Selection>, Option<usize>)>,
    board: Arc<Board>,
) {
    let mut task = Task {
        asker: Asker::patient(&identity),
        listener: queries.source.fanout.listen(),
        queries,
        identity,
        subsets,
        board,
        watched: Vec::new(),
        reading: None,
        cursor: Offset(0),
        seen: None,
        stale_from: None,
        timed_at: None,
        is_slow: false,
        pace: Pace::new(Instant::now()),
    };
    let mut failures = 0;
    let refused = loop {
        match task.step().await {
            Ok(()) => failures = 0,
            Err((place, QueryError::Refused(refusal))) => break (place, refusal),
            Err((place, QueryError::Fault)) => {
                break (place, Code::Unsupported.because("a value in its rows cannot be read"));
            }
            // Its viewers' connections end too.
            Err((_, QueryError::LogEnded)) => return,
            Err((_, error)) => {
                if let (QueryError::Failed(error), 3) = (&error, failures) {
                    tracing::warn!("a queried subset's query keeps failing: {}", redacted(error));
                }
                (failures, task.seen) = (failures + 1, None);
                sleep(backoff(Duration::from_millis(20), failures, MAX_RETRY_DELAY)).await;
            }
        }
    };
    task.board.publish(Err(refused), Freshness::default(), true);
}

impl Task {
    /// Tells how fresh the answer is, and then either runs or waits for a reason to.
    async fn step(&mut self) -> Result<(), MemberError> {
        let (mut migrations, mut wanted) =
            (self.queries.watcher.migrations(), self.board.wanted.subscribe());
        // In this order, so that `now` meets every demand that is marked as seen.
        let demand = *wanted.borrow_and_update();
        let now = Instant::now();
        self.take_up(self.queries.watcher.latest()).await?;
        let head = self.catch_up().await.map_err(of_first)?;
        let has_timer = self.watched.iter().any(|subset| subset.reach.needs_timer);
        let moment = if has_timer { self.timed_at } else { Some(now) };
        if self.seen.is_some() {
            self.publish(Freshness { lsn: self.stale_from.unwrap_or(head.lsn()), moment });
        }

        let alarm = self.timed_at.filter(|_| has_timer).map(|began| began + TIMER);
        let is_timed =
            has_timer && (moment < demand.moment || alarm.is_none_or(|alarm| alarm <= now));
        if is_timed || self.seen.is_none() || self.stale_from.is_some() {
            let due = Due(self.queries.queried.usage.due.clone());
            due.0.inc();
            if self.pace.due() > now {
                sleep_until(self.pace.due().into()).await;
                return Ok(());
            }
            return self.ask().await;
        }
        if self.listener.park(&head, head.lsn() < demand.lsn) {
            tokio::select! {
                () = self.listener.woken() => {}
                _ = wanted.changed() => {}
                _ = migrations.changed() => {}
                () = sleep_until(alarm.unwrap_or(now).into()), if alarm.is_some() => {}
            }
        }
        Ok(())
    }

    /// Viewers hear of it only if their rows or their columns are others, or they wait for it.
    fn publish(&self, freshness: Freshness) {
        let Some(shown) =
            self.watched.iter().map(|it| it.shown.clone()).collect::<Option<Arc<[_]>>>()
        else {
            return;
        };
        let state = |shown: &Shown| (shown.digest, shown.view.fingerprint);
        let is_same = matches!(&*self.board.latest.borrow(),
            Some((Ok(before), _)) if before.iter().map(state).eq(shown.iter().map(state)));
        self.board.publish(Ok(shown), freshness, !is_same);
    }

    /// After a migration, starts over unless that cannot have changed the answer.
    async fn take_up(&mut self, reading: Arc<CatalogSnapshot>) -> Result<(), MemberError> {
        let earlier = self.reading.as_ref();
        if earlier.is_some_and(|it| (it.ddl, it.digest) == (reading.ddl, reading.digest)) {
            return Ok(());
        }
        let mut is_same = earlier.is_some_and(|it| it.catalog.library == reading.catalog.library);
        let mut watched = Vec::new();
        for (place, (selection, _)) in self.subsets.iter().enumerate() {
            let bind = || View::queried(&reading.catalog, selection, &self.identity.role);
            let view = offload(self.asker.user(), selection.text_bytes(), bind).await;
            let view = view.map_err(|refusal| (place, QueryError::Refused(refusal)))?;
            let reach = self.queries.reach_of(&view, &reading).await.map_err(of_first)?;
            is_same &= self
                .watched
                .get(place)
                .is_some_and(|it| it.reach == reach && it.view.table == view.table);
            watched.push((view, selection, reach));
        }
        if is_same {
            self.watched
                .iter_mut()
                .zip(watched)
                .for_each(|(subset, (view, ..))| subset.view = view);
        } else {
            let mut anew = Vec::new();
            for (view, selection, reach) in watched {
                let filter = self
                    .queries
                    .loose_filter(&view, selection, &self.identity)
                    .await
                    .map_err(of_first)?;
                anew.push(aside(selection.text_bytes(), || Watched::new(view, reach, filter)));
            }
            (self.watched, self.seen) = (anew, None);
        }
        self.reading = Some(reading);
        Ok(())
    }

    /// Looks through the log up to its end, or until all is stale.
    async fn catch_up(&mut self) -> Result<Head, QueryError> {
        let (head, unconcerned_until) = self.listener.unpark().ok_or(QueryError::LogEnded)?;
        self.cursor = self.cursor.max(unconcerned_until.map_or(self.cursor, |(offset, _)| offset));
        let Some(seen) = self.seen.clone() else { return Ok(head) };
        let interests = Vec::from_iter(self.watched.iter().flat_map(Watched::interests).cloned());
        let mut blocks = self.queries.source.log.blocks(self.cursor, head.offset);
        while self.watched.iter().any(|subset| subset.stale.is_some())
            && let Some(block) = blocks.next().await?
        {
            self.cursor = block.next();
            self.note_gaps(&block, &seen);
            if block.parts.iter().all(|part| seen.includes(&part.commit))
                || !block
                    .tables
                    .iter()
                    .any(|table| self.watched.iter().any(|subset| subset.reads(*table)))
            {
                continue;
            }
            let Task { queries, watched, stale_from, .. } = self;
            queries.each_concerning(&block, &interests, |part, change| {
                for subset in watched.iter_mut().filter(|_| !seen.includes(&part.commit)) {
                    if subset.note(change) {
                        note_stale(stale_from, &part.commit);
                    }
                }
                Ok(())
            })?;
        }
        Ok(head)
    }

    fn note_gaps(&mut self, block: &Block, seen: &Cut) {
        for part in block.parts.iter().filter(|part| block.has_gaps && !seen.includes(&part.commit))
        {
            for subset in &mut self.watched {
                if part.gaps.iter().any(|gap| subset.reads(gap.table)) {
                    subset.stale = None;
                    note_stale(&mut self.stale_from, &part.commit);
                }
            }
        }
    }

    /// One run, which leaves every subset as one snapshot has it.
    async fn ask(&mut self) -> Result<(), MemberError> {
        let (queries, asker, subsets) =
            (self.queries.clone(), self.asker.clone(), self.subsets.clone());
        let (pool, user) = (&queries.queried.pool, asker.user());
        let long_turn = match self.is_slow {
            true => Some(pool.long_turn(user).await.map_err(of_first)?),
            false => None,
        };
        let views = Vec::from_iter(self.watched.iter().map(|subset| subset.view.clone()));
        let catalog = views[0].catalog();
        let tables = self
            .watched
            .iter()
            .flat_map(|it| it.reach.tables.iter().copied().chain(it.own_table()));
        let tables =
            tables.filter_map(|oid| catalog.get(oid).filter(|table| table.is_logged()).cloned());
        let selections = subsets.iter().map(|(selection, _)| &**selection);
        let mut reader = queries.queried_reader(
            &asker,
            views.iter().zip(selections).collect(),
            tables.collect(),
        );

        let asked_at = Instant::now();
        let cut = reader.open().await.map_err(of_first)?.1.clone();
        let (began, is_first) = (Instant::now(), self.seen.is_none());
        // The log now has all that the snapshot sees.
        self.catch_up().await.map_err(of_first)?;
        // Of what needs the timer, the log cannot tell which rows are still the snapshot's.
        for subset in self.watched.iter_mut().filter(|it| is_first || it.reach.needs_timer) {
            subset.stale = None;
        }
        let is_whole = self.watched.iter().any(|subset| subset.stale.is_none());
        let give_way = async {
            let turn = match long_turn {
                None => pool.extend_turn(user, began, &AtomicBool::new(false)).await,
                turn => turn,
            };
            if turn.is_some() {
                std::future::pending().await
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = self.read(&mut reader, is_first) => outcome,
            () = give_way => Err(of_first(QueryError::Late)),
        };
        reader.end();

        let (took, usage) = (began.elapsed(), &queries.queried.usage);
        self.pace.note(Instant::now(), took, if is_whole { WHOLE_INTERVAL } else { ROWS_INTERVAL });
        self.is_slow = took > SLOW_RUN;
        usage.runs.get_or_create(&[("reads", if is_whole { "all" } else { "rows" })]).inc();
        usage.seconds.inc_by(took.as_secs_f64());
        outcome?;

        // Transactions that it did not see may lie before the cursor, and concern parents that are new.
        let may_have_gained = is_whole || self.watched.len() > 1;
        let from = self
            .stale_from
            .take()
            .filter(|_| !may_have_gained)
            .map_or(cut.start(), |lsn| lsn.max(cut.start()));
        self.cursor = queries.source.log.seek(from).await.map_err(of_first)?;
        self.seen = Some(cut);
        self.timed_at = Some(asked_at);
        self.listener.set_interests(&Vec::from_iter(
            self.watched.iter().flat_map(Watched::interests).cloned(),
        ));
        Ok(())
    }

    async fn read(&mut self, reader: &mut Reader<'_>, is_first: bool) -> Result<(), MemberError> {
        let keys = self
            .watched
            .iter()
            .map(|subset| Vec::<RowBuf>::from_iter(subset.stale.iter().flatten().cloned()));
        let keys = Vec::from_iter(keys);
        let members = self.watched.iter().zip(&self.subsets).zip(&keys).map(
            |((subset, (_, parent)), keys)| Member {
                view: &subset.view,
                parent: *parent,
                transition: None,
                base: subset
                    .shown
                    .as_ref()
                    .filter(|_| subset.stale.is_some())
                    .map(|shown| &shown.node),
                is_untouched: subset.is_current(),
                changed_keys: keys,
            },
        );
        let advanced =
            self.queries.screen_between(reader, &Vec::from_iter(members), [Lsn(0); 2]).await;
        // A key may be of a type that only its own table can compare.
        let advanced = advanced.map_err(|(place, error)| match error {
            QueryError::Refused(_) if !keys[place].is_empty() => (place, QueryError::Altered),
            error => (place, error),
        })?;

        let may_read_more = |subset: &Watched| {
            subset.stale.is_none()
                && (subset.reach.is_dynamic || (is_first && subset.reach.is_guessed))
        };
        if self.watched.iter().any(may_read_more) {
            let mut read =
                reader.open().await.map_err(of_first)?.0.tables_read().await.map_err(of_first)?;
            // Dynamic SQL may also read the table of another subset, or its own.
            if !self.watched.iter().any(|it| it.reach.is_dynamic) {
                read.retain(|table| !self.watched.iter().any(|it| it.reads(*table)));
            }
            let learners =
                self.watched.iter_mut().filter(|it| !read.is_empty() && it.reach.is_guessed);
            learners.for_each(|subset| subset.learn(&read));
        }
        for (place, advanced) in advanced.into_iter().enumerate() {
            let (subset, queries) = (&mut self.watched[place], &self.queries);
            let is_read_anew = subset.stale.is_none();
            let bytes = if is_read_anew { 8 * advanced.node.cost_bytes() } else { 0 };
            let shown =
                offload(self.asker.user(), bytes, || shown(queries, subset, advanced)).await;
            (subset.shown, subset.stale) =
                (Some(shown.map_err(|error| (place, error))?), Some(HashSet::new()));
        }
        Ok(())
    }
}

fn note_stale(stale_from: &mut Option<Lsn>, commit: &Commit) {
    stale_from.get_or_insert(commit.just_before());
}

fn shown(queries: &Queries, subset: &Watched, advanced: Advanced) -> Result<Shown, QueryError> {
    let (view, before) = (subset.view.clone(), subset.shown.as_ref());
    let is_new = before.is_none_or(|before| !Arc::ptr_eq(&before.node, &advanced.node));
    if is_new
        && !view.table.has_unique_key()
        && !view.has_totals()
        && has_a_key_twice(&advanced.node)
    {
        return Err(QueryError::Refused(Code::Unsupported.because(format!(
            "two rows of \"{}\" have the same key, ({}); enable it with a `key` that tells them apart, \
             or make its rows distinct",
            view.table.name(),
            view.key().join(", ")
        ))));
    }
    let mut digest = before.map_or(0, |before| before.digest);
    for (item, sign) in advanced.delta_from(before.map(|before| &before.node)).signed_items() {
        let of_row = queries.source.signer.digest_of(&item.row.row().to_json());
        digest = digest.wrapping_add(of_row.wrapping_mul(sign as u64));
    }
    Ok(Shown { view, node: advanced.node, digest })
}

fn has_a_key_twice(node: &Node) -> bool {
    let mut keys = HashSet::new();
    !node.held_rows().all(|item| keys.insert(&item.key))
}
