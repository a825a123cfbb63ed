//! The rows that come and go when a filter's sets change. No row, and no key, is given that the user
//! could see at neither of the two moments.

use super::changes::{NetChange, Selector};
use super::row_cache::{Lookup, MAX_KEYS};
use super::scan::{Scan, ScanRequest};
use super::sets::question_of;
use super::{Asker, Queries, QueryError};
use crate::access::View;
use crate::digest::identity_of;
use crate::filter::{Difference, Histories, Key, KeyedRows, ParentsAt, Transition};
use crate::log::{Cut, Projection, Row, RowBuf};
use crate::protocol::{ChangeKind, MAX_SET_ROWS};
use crate::turns::Turn;
use std::collections::HashSet;
use std::sync::Arc;

/// Of rows that are gained or lost within the stream. More are sent beside it.
const MAX_STEP_BYTES: usize = 1 << 20;
const BATCH_BYTES: usize = 256 << 10;

pub struct Membership {
    pub is_gained: bool,
    pub row: RowBuf,
}

/// What takes a subset's rows from one cut to another, in batches.
pub struct Amendment<'a> {
    queries: &'a Queries,
    asker: &'a Asker,
    transition: &'a Transition,
    cuts: [&'a Cut; 2],
    written: NetChange,
    is_written_due: bool,
    scan: Option<(Scan, Turn)>,
}

/// What a subset shows, and what its filter reads.
pub(super) fn projection(view: &View, transition: &Transition) -> Projection {
    let columns = view.columns().chain(transition.before.program.main.projection.columns());
    Projection::new(&view.table, columns.map(|column| column.name.as_str()))
}

/// SQL for the rows that may come out differently. `None` if there are none.
fn condition_for(
    Transition { before, after, changes }: &Transition,
    difference: Option<Difference>,
) -> Result<Option<String>, QueryError> {
    Ok(match difference {
        Some(difference) => (!difference.0.is_empty()).then(|| difference.sql()),
        None => Some(before.index_keys(changes.len())?.or(after.index_keys(changes.len())?).sql()),
    })
}

impl Queries {
    /// The rows that one transaction brings into a subset or takes out of it without writing them.
    pub async fn memberships(
        &self,
        asker: &Asker,
        view: &View,
        transition: &Transition,
        cuts: [&Cut; 2],
    ) -> Result<Arc<Vec<Membership>>, QueryError> {
        let level = transition.changes.len();
        let difference = transition.difference(level).ok_or(QueryError::TooMuch)?;
        if difference.0.is_empty() {
            return Ok(Arc::default());
        } else if transition.before.program.main.source.reader.is_some() {
            return Err(QueryError::Overtaken);
        }
        let projection = projection(view, transition);
        let find = async {
            let found =
                self.histories(asker, (transition, level), &projection, &difference, cuts).await?;
            let rows = rows_within(&difference, &found, cuts)?;
            Ok(Arc::new(self.judge(asker, transition, rows, cuts).await?))
        };
        let question = question_of(transition, level, cuts)
            .map(|question| identity_of(&(question, &projection)));
        self.memberships.answer(question, asker, find).await
    }

    /// Like [`Queries::memberships`], for a change that names no keys or too many. The first cut is a
    /// position, and `written` is what the selector finds between the two.
    pub(super) async fn scan_memberships(
        &self,
        asker: &Asker,
        transition: &Transition,
        (selector, written): (Selector<'_>, &NetChange),
        cuts: [&Cut; 2],
    ) -> Result<Vec<Membership>, QueryError> {
        if transition.before.program.main.source.reader.is_some() {
            return Err(QueryError::Overtaken);
        }
        let difference = transition.difference(transition.changes.len());
        let Some(condition) = condition_for(transition, difference)? else { return Ok(Vec::new()) };
        let (wants, limit, at) = (selector.wants, Some(MAX_KEYS), cuts[0].end());
        let request = ScanRequest { selector, condition, limit, reader: None, at };
        let (mut scan, mut rows) =
            (self.scan(&self.lookups, asker, request).await?, NetChange::default());
        while let Some(row) = scan.next().await? {
            if wants(row.row()) && !written.counts.contains_key(&row) {
                rows.add(row, 1)?;
            }
        }
        self.judge(asker, transition, rows.counts.into_keys().collect(), cuts).await
    }

    /// The second cut is a position.
    pub async fn amendment<'a>(
        &'a self,
        asker: &'a Asker,
        view: &View,
        transition: &'a Transition,
        cuts: [&'a Cut; 2],
    ) -> Result<Amendment<'a>, QueryError> {
        let (Transition { before, after, .. }, level) = (transition, transition.changes.len());
        let (main, projection) = (&before.program.main, projection(view, transition));
        let interests = [before.interest(level)?, after.interest(level)?];
        let wants = |row: Row<'_>| before.may_pass(level, row) || after.may_pass(level, row);
        let selector = Selector { projection: &projection, interests: &interests, wants: &wants };
        let mut written = NetChange::default();
        self.add_net_change(&mut written, &selector, cuts).await?;

        let difference = transition.difference(level);
        // Without keys it may be every row of the table, and each needs its parents.
        let limit = (difference.is_none() && after.fetches_parents()).then_some(MAX_SET_ROWS);
        let mut scan = None;
        if let Some(condition) = condition_for(transition, difference)? {
            let reader = main.source.reader.as_deref().map(|role| (role, after));
            // Under the user's own role, the rows that they have lost cannot be found.
            if reader.is_some() && (!transition.only_widens() || main.unreadable_column().is_some())
            {
                return Err(QueryError::Overtaken);
            }
            let request = ScanRequest { selector, condition, limit, reader, at: cuts[1].end() };
            let turn = self.amendments.take(asker.user()).await;
            scan = Some((Box::pin(self.scan(&self.snapshots, asker, request)).await?, turn));
        }
        Ok(Amendment {
            queries: self,
            asker,
            transition,
            cuts,
            written,
            is_written_due: true,
            scan,
        })
    }

    /// The rows of a set's table, at the second cut, for which an inner set has changed.
    pub(super) async fn affected_rows(
        &self,
        asker: &Asker,
        (transition, level): (&Transition, usize),
        difference: &Difference,
        cuts @ [_, to]: [&Cut; 2],
    ) -> Result<Vec<RowBuf>, QueryError> {
        let projection = &transition.before.program.sets[level].projection;
        match self.histories(asker, (transition, level), projection, difference, cuts).await {
            Err(QueryError::TooMuch) => {}
            found => return rows_within(difference, &found?, [to]),
        }
        let wants = |row: Row<'_>| difference.term_of(row) != Ok(None);
        let selector = Selector { projection, interests: &[], wants: &wants };
        let (condition, limit) = (difference.sql(), Some(MAX_SET_ROWS));
        let at = to.position().ok_or(QueryError::Overtaken)?;
        let request = ScanRequest { selector, condition, limit, reader: None, at };
        let (mut scan, mut rows) =
            (Box::pin(self.scan(&self.snapshots, asker, request)).await?, NetChange::default());
        while let Some(row) = scan.next().await? {
            rows.add(row, 1)?;
        }
        let rows = rows.counts.into_iter();
        Ok(rows.flat_map(|(row, count)| std::iter::repeat_n(row, count as usize)).collect())
    }

    /// For each term of the difference.
    async fn histories(
        &self,
        asker: &Asker,
        (transition, level): (&Transition, usize),
        projection: &Projection,
        difference: &Difference,
        [from, to]: [&Cut; 2],
    ) -> Result<Vec<Histories>, QueryError> {
        let (mut found, span) = (Vec::new(), from.span_to(to));
        for (probes, keys) in &difference.0 {
            if keys.len() > MAX_KEYS {
                return Err(QueryError::TooMuch);
            }
            let rows = KeyedRows::new(projection.clone(), probes.clone());
            let lookup = Lookup { rows: &rows, keys, span, max_bytes: MAX_STEP_BYTES };
            let likely = async {
                let inserted = self.parents_inserted_after(from, (transition, level), &rows);
                Box::pin(inserted).await.unwrap_or_default()
            };
            found.push(Box::pin(self.look_up(asker, lookup, likely)).await?);
        }
        Ok(found)
    }

    /// The children of each will be asked for in turn, and a new parent has few.
    async fn parents_inserted_after(
        &self,
        cut: &Cut,
        (transition, level): (&Transition, usize),
        children: &KeyedRows,
    ) -> anyhow::Result<HashSet<Key>> {
        let (program, mut keys) = (&transition.before.program, HashSet::new());
        let mut joins =
            program.level(level).inner.iter().filter_map(|set| program.sets[*set].join.as_ref());
        let Some(join) = joins.find(|join| join.sought == children.key) else { return Ok(keys) };
        let mut ahead = self.read_ahead(self.source.log.seek(cut.start()).await?);
        while let Some(block) = ahead.next().await? {
            let later = block.parts.iter().filter(|part| !cut.includes(&part.commit));
            let inserts = later.flat_map(|part| block.each_change(part)).filter(|change| {
                (change.kind, change.table)
                    == (ChangeKind::Insert, join.parent.projection.table.oid)
            });
            let inserted = inserts.filter_map(|change| join.parent.key.read(change.post?).ok()?);
            keys.extend(inserted.take(MAX_KEYS - keys.len()));
        }
        Ok(keys)
    }

    /// Of rows that are there at only one of the cuts.
    pub(super) async fn judge_written(
        &self,
        asker: &Asker,
        transition: &Transition,
        written: &NetChange,
        cuts @ [from, to]: [&Cut; 2],
    ) -> Result<Vec<Membership>, QueryError> {
        let (rows, mut changed) = (Vec::from_iter(written.counts.keys()), Vec::new());
        for rows in rows.chunks(MAX_KEYS) {
            let level = (transition, transition.changes.len());
            let parents = self.parents_of_rows(asker, level, rows, cuts).await?;
            for &row in rows {
                let is_gained = written.counts[row] > 0;
                let (filter, cut) =
                    if is_gained { (&transition.after, to) } else { (&transition.before, from) };
                if filter.admits(row.row(), ParentsAt(&parents, cut))? {
                    changed.push(Membership { is_gained, row: row.clone() });
                }
            }
        }
        Ok(changed)
    }

    /// Of rows that are there at both cuts.
    async fn judge(
        &self,
        asker: &Asker,
        transition: &Transition,
        rows: Vec<RowBuf>,
        cuts @ [from, to]: [&Cut; 2],
    ) -> Result<Vec<Membership>, QueryError> {
        let (level, bare) = (transition.changes.len(), Vec::from_iter(&rows));
        let parents = self.parents_of_rows(asker, (transition, level), &bare, cuts).await?;
        let mut changed = Vec::new();
        for row in rows {
            tokio::task::coop::consume_budget().await;
            let is_gained = transition.after.admits(row.row(), ParentsAt(&parents, to))?;
            if is_gained != transition.before.admits(row.row(), ParentsAt(&parents, from))? {
                changed.push(Membership { is_gained, row });
            }
        }
        Ok(changed)
    }
}

/// Those that are there at each of the cuts, once, though they may meet several terms.
fn rows_within<const N: usize>(
    difference: &Difference,
    found: &[Histories],
    cuts: [&Cut; N],
) -> Result<Vec<RowBuf>, QueryError> {
    let mut rows = Vec::new();
    for (term, histories) in found.iter().enumerate() {
        for row in histories.values().flat_map(|history| history.rows_at(cuts)) {
            if term == 0 || difference.term_of(row.row())? == Some(term) {
                rows.push(row.clone());
            }
        }
    }
    Ok(rows)
}

impl Amendment<'_> {
    /// The first batch has the rows that were written: as they were, if the subset had them, and as
    /// they ended up, if it has them.
    pub async fn next(&mut self) -> Result<Option<Vec<Membership>>, QueryError> {
        if std::mem::take(&mut self.is_written_due) {
            let Amendment { queries, asker, transition, cuts, .. } = *self;
            return queries.judge_written(asker, transition, &self.written, cuts).await.map(Some);
        }
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while bytes < BATCH_BYTES
            && let Some((scan, _)) = &mut self.scan
        {
            match scan.next().await? {
                Some(row) if self.written.counts.contains_key(&row) => {}
                Some(row) => {
                    bytes += row.memory();
                    rows.push(row);
                }
                None => self.scan = None,
            }
        }
        if rows.is_empty() {
            return Ok(None);
        }
        self.queries.judge(self.asker, self.transition, rows, self.cuts).await.map(Some)
    }
}
