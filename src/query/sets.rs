//! A filter's sets at a position, and how they change between two.

use super::changes::{NetChange, Selector};
use super::row_cache::MAX_KEYS;
use super::scan::{Scan, ScanRequest, with_limit};
use super::{Asker, Queries, QueryError};
use crate::digest::identity_of;
use crate::filter::{ChangedKeys, Delta, Fault, Filter, Level, ParentsAt, Set, Transition};
use crate::log::{Cut, Row};
use crate::protocol::{Code, Lsn, MAX_SET_BYTES, MAX_SET_ROWS};
use crate::snapshot::Snapshot;
use std::collections::HashSet;
use std::sync::Arc;

/// A set after some transactions, and where it differs from before, if that is known.
#[derive(Clone)]
pub struct SetChange {
    set: Option<Set>,
    changed: Option<Arc<ChangedKeys>>,
}

enum SetQuery {
    Sql { condition: String, limit: Option<usize> },
    Needless(Option<Set>),
}

impl SetChange {
    pub fn weight(&self) -> usize {
        self.set.as_ref().map_or(0, |set| set.size().weight())
            + self.changed.as_ref().map_or(0, |changed| changed.keys.len())
    }
}

/// The same for two filters in which this level finds the same rows at one position.
pub(super) fn state_of(filter: &Filter, level: usize) -> u128 {
    let plan = filter.program.level(level);
    let inner = plan.inner.iter().map(|&set| match &filter.sets[set] {
        Some(held) => held.identity(),
        None => state_of(filter, set),
    });
    identity_of(&(plan.identity(), Vec::from_iter(inner)))
}

/// The same for two transitions that change this level alike. `None` from a snapshot, which no other has.
pub fn question_of(transition: &Transition, level: usize, [from, to]: [&Cut; 2]) -> Option<u128> {
    let states = [&transition.before, &transition.after].map(|filter| state_of(filter, level));
    Some(identity_of(&(states, from.position()?, to.position()?)))
}

impl Queries {
    /// `filter` has no sets yet.
    pub async fn filter_in(
        &self,
        snapshot: &mut Snapshot,
        mut filter: Filter,
    ) -> Result<Filter, QueryError> {
        for plan in &filter.program.clone().sets {
            let set = match query_for_next_set(&filter)? {
                SetQuery::Sql { condition, limit } => {
                    let (reader, condition) =
                        (plan.source.reader.as_deref(), with_limit(&condition, limit));
                    let rows = snapshot.scan(&plan.projection, reader, &condition).await?;
                    collect_next_set(&filter, Scan::of(rows, limit)).await?
                }
                SetQuery::Needless(set) => set,
            };
            push_set(&mut filter, set)?;
        }
        Ok(filter)
    }

    /// `filter` has no sets yet.
    pub async fn filter_at(
        &self,
        asker: &Asker,
        mut filter: Filter,
        at: Lsn,
    ) -> Result<Filter, QueryError> {
        while filter.sets.len() < filter.program.sets.len() {
            let set = self.next_set_at(asker, &filter, at).await?;
            push_set(&mut filter, set)?;
        }
        Ok(filter)
    }

    /// `before` holds at the first cut, which may be the later one. Without `tells_keys`, it does not
    /// find out how the sets change that are not held.
    pub async fn transition(
        &self,
        asker: &Asker,
        before: &Filter,
        cuts: [&Cut; 2],
        tells_keys: bool,
    ) -> Result<Transition, QueryError> {
        let mut transition = Transition::starting_at(before);
        for (level, held) in before.sets.iter().enumerate() {
            let change = if held.is_none() && !tells_keys {
                SetChange { set: None, changed: None }
            } else {
                let question = question_of(&transition, level, cuts);
                let question = question.map(|question| {
                    identity_of(&(
                        question,
                        held.is_some(),
                        before.program.sets[level].join.as_ref().map(|_| before.max_parents),
                    ))
                });
                self.set_changes
                    .answer(question, asker, self.next_change(asker, &transition, cuts))
                    .await?
            };
            push_set(&mut transition.after, change.set)?;
            transition.changes.push(change.changed);
        }
        Ok(transition)
    }

    /// A set changes by the rows that were written, and by those for which an inner set has changed.
    async fn next_change(
        &self,
        asker: &Asker,
        transition: &Transition,
        cuts @ [from, to]: [&Cut; 2],
    ) -> Result<SetChange, QueryError> {
        let (Transition { before, after, .. }, level) = (transition, transition.changes.len());
        let (plan, held) = (&before.program.sets[level], before.sets[level].as_ref());
        let difference = transition.difference(level);
        let Some(difference) =
            difference.filter(|keys| keys.0.is_empty() || plan.source.reader.is_none())
        else {
            return Box::pin(self.read_again(asker, held, after, to)).await;
        };

        let (mut written, interests) = (NetChange::default(), [before.interest(level)?]);
        let wants = |row: Row<'_>| before.may_pass(level, row);
        let selector =
            Selector { projection: &plan.projection, interests: &interests, wants: &wants };
        let affected = async {
            self.add_net_change(&mut written, &selector, cuts).await?;
            Box::pin(self.affected_rows(asker, (transition, level), &difference, cuts)).await
        };
        let affected = match affected.await {
            Err(QueryError::TooMuch | QueryError::Altered) if held.is_some() => {
                return Box::pin(self.read_again(asker, held, after, to)).await;
            }
            affected => affected?,
        };

        // Each row with what it counts for under the earlier sets, and under the later ones.
        let written = written.counts.iter().map(|(row, count)| (row, [*count, 0]));
        let rows = Vec::from_iter(written.chain(affected.iter().map(|row| (row, [-1, 1]))));
        let mut delta = Delta::default();
        for rows in rows.chunks(MAX_KEYS) {
            let bare = Vec::from_iter(rows.iter().map(|(row, _)| *row));
            let parents = self.parents_of_rows(asker, (transition, level), &bare, cuts).await?;
            for (row, [earlier, later]) in rows {
                delta.add(before.entry(level, row.row(), ParentsAt(&parents, from))?, *earlier);
                if *later != 0 {
                    delta.add(after.entry(level, row.row(), ParentsAt(&parents, to))?, *later);
                }
            }
        }
        let changed = delta.changed_keys();
        let Some(held) = held else {
            return Ok(SetChange { set: None, changed: Some(changed.into()) });
        };
        let set = held.with(&delta);
        let changed = Some(held.changes_to(&set, changed.keys.iter()).into());
        let is_held = plan.join.is_none()
            || (set.size().entries <= before.max_parents && after.paths(level).is_empty());
        Ok(SetChange { set: is_held.then_some(set), changed })
    }

    /// `held` is what the set that follows those of `after` was before.
    async fn read_again(
        &self,
        asker: &Asker,
        held: Option<&Set>,
        after: &Filter,
        to: &Cut,
    ) -> Result<SetChange, QueryError> {
        let Some(held) = held else { return Ok(SetChange { set: None, changed: None }) };
        let set =
            self.next_set_at(asker, after, to.position().ok_or(QueryError::Overtaken)?).await?;
        let changed = set.as_ref().map(|set| {
            let keys: HashSet<_> = held.keys().chain(set.keys()).collect();
            held.changes_to(set, keys.into_iter()).into()
        });
        Ok(SetChange { set, changed })
    }

    async fn next_set_at(
        &self,
        asker: &Asker,
        filter: &Filter,
        at: Lsn,
    ) -> Result<Option<Set>, QueryError> {
        let (condition, limit) = match query_for_next_set(filter)? {
            SetQuery::Sql { condition, limit } => (condition, limit),
            SetQuery::Needless(set) => return Ok(set),
        };
        let level = filter.sets.len();
        let read = async {
            let (plan, interests) = (&filter.program.sets[level], [filter.interest(level)?]);
            let wants = |row: Row<'_>| filter.may_pass(level, row);
            let selector =
                Selector { projection: &plan.projection, interests: &interests, wants: &wants };
            let reader = plan.source.reader.as_deref().map(|role| (role, filter));
            let request = ScanRequest { selector, condition, limit, reader, at };
            collect_next_set(filter, Box::pin(self.scan(&self.snapshots, asker, request)).await?)
                .await
        };
        let question = identity_of(&(state_of(filter, level), limit, at));
        self.sets.answer(Some(question), asker, read).await
    }
}

fn query_for_next_set(filter: &Filter) -> Result<SetQuery, QueryError> {
    let level = filter.sets.len();
    let plan = &filter.program.sets[level];
    let keys = filter.index_keys(level).map_err(|Fault| fails(plan))?;
    Ok(if !filter.paths(level).is_empty() || (plan.join.is_some() && filter.max_parents == 0) {
        SetQuery::Needless(None)
    } else if keys.is_nothing() {
        SetQuery::Needless(Some(Set::default()))
    } else {
        let tests = plan.comparisons().chain([format!("({})", keys.sql())]);
        let limit = plan.join.as_ref().map(|_| filter.max_parents);
        SetQuery::Sql { condition: Vec::from_iter(tests).join(" and "), limit }
    })
}

/// `None` if the scan passes its limit.
async fn collect_next_set(filter: &Filter, mut scan: Scan) -> Result<Option<Set>, QueryError> {
    let (level, mut delta) = (filter.sets.len(), Delta::default());
    let plan = &filter.program.sets[level];
    loop {
        let row = match scan.next().await {
            Ok(Some(row)) => row,
            Ok(None) => return Ok(Some(Set::default().with(&delta))),
            Err(QueryError::TooMuch) => return Ok(None),
            Err(error) => return Err(error),
        };
        let entry = filter.entry(level, row.row(), ParentsAt::none());
        delta.add(entry.map_err(|Fault| fails(plan))?, 1);
        if delta.size.is_too_large() {
            return Err(too_large(plan));
        }
    }
}

fn push_set(filter: &mut Filter, set: Option<Set>) -> Result<(), QueryError> {
    filter.sets.push(set);
    if filter.size().is_too_large() {
        return Err(too_large(&filter.program.sets[filter.sets.len() - 1]));
    }
    Ok(())
}

fn fails(plan: &Level) -> QueryError {
    QueryError::Refused(Code::Unsupported.because(format!(
        "{}: it fails on a row of table \"{}\", or finds several where one is wanted",
        plan.place,
        plan.source.table.name()
    )))
}

fn too_large(plan: &Level) -> QueryError {
    QueryError::Refused(Code::TooLarge.because(format!(
        "{}: a subset's subqueries may find at most {MAX_SET_ROWS} rows and {MAX_SET_BYTES} bytes; \
         narrow it with `where` on the column that they are compared with",
        plan.place
    )))
}
