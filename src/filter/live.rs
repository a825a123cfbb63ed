//! A program together with its sets as they stand at one point of the log.

use super::evaluate::Frame;
use super::expr::{Expr, Op};
use super::index::Interest;
use super::node::RangeId;
use super::program::Program;
use super::reach::{Reach, Survey};
use super::set::{Delta, Set, Size};
use super::value::Fault;
use crate::catalog::TableOid;
use crate::log::{Block, Change, Part, Row};
use crate::protocol::{ChangeKind, MAX_SET_BYTES, MAX_SET_ROWS, MAX_SET_ROWS_PER_CONNECTION};
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Clone)]
pub struct Filter {
    pub program: Arc<Program>,
    /// While they are being loaded, only the first few.
    pub sets: Vec<Set>,
}

/// What some transactions did to each of a filter's sets. `None` where only Postgres can tell.
pub struct SetDeltas(Vec<Option<Delta>>);

/// What several filters' deltas or sets may still take together.
pub struct Room(usize);

impl Room {
    pub fn for_deltas() -> Room {
        Room(MAX_SET_ROWS)
    }

    pub fn for_sets() -> Room {
        Room(MAX_SET_ROWS_PER_CONNECTION)
    }

    pub fn take(&mut self, weight: usize) -> bool {
        self.0.checked_sub(weight).map(|left| self.0 = left).is_some()
    }
}

impl Size {
    /// Long values count as further entries, by about what an entry takes besides its values.
    pub fn weight(self) -> usize {
        self.entries + self.bytes / 128
    }

    pub fn is_too_large(self) -> bool {
        self.entries > MAX_SET_ROWS || self.bytes > MAX_SET_BYTES
    }
}

impl SetDeltas {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|delta| delta.as_ref().is_some_and(Delta::is_empty))
    }
}

impl Filter {
    pub fn admits(&self, row: Row<'_>) -> Result<bool, Fault> {
        self.program.test.holds(Some(&Frame { range: RangeId::MAIN, row, outer: None }), &self.sets)
    }

    /// A row that enters is an INSERT and one that leaves a DELETE, with nothing of its other image.
    pub fn seen<'c>(&self, change: &Change<'c>) -> Result<Option<Change<'c>>, Fault> {
        let image = |row: Option<Row<'c>>| {
            Ok(if row.map_or(Ok(false), |it| self.admits(it))? { row } else { None })
        };
        let (prior, post) = (image(change.prior)?, image(change.post)?);
        let kind = match (prior, post) {
            (Some(_), Some(_)) => ChangeKind::Update,
            (Some(_), None) => ChangeKind::Delete,
            (None, Some(_)) => ChangeKind::Insert,
            (None, None) if change.kind == ChangeKind::Truncate => change.kind,
            (None, None) => return Ok(None),
        };
        Ok(Some(Change { kind, table: change.table, prior, post }))
    }

    pub fn reads(&self, table: TableOid) -> bool {
        self.program.sets.iter().any(|plan| plan.source.table.oid == table)
    }

    /// Roughly the steps that a row of this size takes.
    pub fn cost(&self, row_bytes: usize) -> usize {
        let scans = if self.program.can_fault { self.size().entries } else { 0 };
        let Program { size, reads_of_parts, .. } = *self.program;
        size * (1 + row_bytes / 256) + reads_of_parts * row_bytes / 8 + scans
    }

    /// The names of the tables that its sets are made from.
    pub fn followed(&self) -> String {
        let names = BTreeSet::from_iter(
            self.program.sets.iter().map(|it| format!("\"{}\"", it.source.table.name())),
        );
        Vec::from_iter(names).join(" or ")
    }

    pub fn size(&self) -> Size {
        let sizes = || self.sets.iter().map(Set::size);
        Size {
            entries: sizes().map(|it| it.entries).sum(),
            bytes: sizes().map(|it| it.bytes).sum(),
        }
    }

    /// The rows that can be in set `index`, which needs only the sets before it.
    pub fn reach_of_set(&self, index: usize) -> Result<Reach, Fault> {
        let plan = &self.program.sets[index];
        self.survey(plan.range).reach(&plan.filter)
    }

    pub fn interests(&self) -> Result<Vec<Arc<Interest>>, Fault> {
        let sets = self.program.sets.iter().enumerate();
        let sets = sets.map(|(index, plan)| (&plan.source, self.reach_of_set(index)));
        let all = sets.chain([(&self.program.source, self.reach())]);
        all.map(|(source, reach)| Ok(Arc::new(Interest::new(source.table.oid, reach?)))).collect()
    }

    pub fn no_deltas(&self) -> SetDeltas {
        SetDeltas(self.sets.iter().map(|_| Some(Delta::default())).collect())
    }

    /// Rows are judged by the inner sets as they stood, which is right if those end up the same.
    pub fn note(&self, deltas: &mut SetDeltas, change: &Change<'_>, room: &mut Room) {
        let concerned = self.program.sets.iter().zip(&mut deltas.0);
        for (plan, slot) in concerned.filter(|(plan, _)| plan.source.table.oid == change.table) {
            let rows = [(change.prior, -1), (change.post, 1)];
            slot.take_if(|delta| {
                let (before, mut rows) = (
                    delta.size.weight(),
                    rows.into_iter().filter_map(|(row, times)| Some((row?, times))),
                );
                change.kind == ChangeKind::Truncate
                    || rows.any(|(row, times)| delta.count(plan, row, times, &self.sets).is_err())
                    || !room.take(delta.size.weight().saturating_sub(before))
            });
        }
    }

    pub fn note_part(&self, deltas: &mut SetDeltas, block: &Block, part: &Part, room: &mut Room) {
        part.gaps.iter().for_each(|gap| self.note_gap(deltas, gap.table));
        block.each_change(part).for_each(|change| self.note(deltas, &change, room));
    }

    pub fn note_gap(&self, deltas: &mut SetDeltas, table: TableOid) {
        for (plan, slot) in self.program.sets.iter().zip(&mut deltas.0) {
            slot.take_if(|_| plan.source.table.oid == table);
        }
    }

    /// The set that follows those in `later`, after the deltas, if that can be told without Postgres.
    pub fn next_set(&self, deltas: &SetDeltas, later: &Filter) -> Option<Set> {
        let index = later.sets.len();
        let mut inner = self.program.sets[index].parts().flat_map(Expr::sets);
        let is_sound = inner.all(|set| self.sets[set].looks_like(&later.sets[set]));
        deltas.0[index].as_ref().filter(|_| is_sound).map(|delta| self.sets[index].with(delta))
    }

    pub fn after(&self, deltas: &SetDeltas) -> Option<Filter> {
        let mut later = Filter { program: self.program.clone(), sets: Vec::new() };
        while later.sets.len() < self.sets.len() {
            later.sets.push(self.next_set(deltas, &later)?);
        }
        Some(later).filter(|later| !later.size().is_too_large())
    }

    pub fn looks_like(&self, other: &Filter) -> bool {
        self.sets.iter().zip(&other.sets).all(|(own, theirs)| own.looks_like(theirs))
    }

    /// The rows that one of the two may admit and the other not.
    pub fn difference(&self, later: &Filter) -> Result<Reach, Fault> {
        let survey = self.survey(RangeId::MAIN);
        let changed = self.program.test.all().filter_map(|expr| match expr.op {
            Op::Lookup(lookup) if !self.sets[lookup.set].looks_like(&later.sets[lookup.set]) => {
                let (before, after) = (&self.sets[lookup.set], &later.sets[lookup.set]);
                let keys: Vec<_> =
                    before.keys_beyond(after).chain(after.keys_beyond(before)).collect();
                Some(survey.looking_for(expr, keys.into_iter()))
            }
            _ => None,
        });
        match changed.fold(Reach::nothing(), Reach::or) {
            terms @ Reach::Terms(_) => Ok(terms),
            _ => Ok(self.reach()?.or(later.reach()?)),
        }
    }

    /// Whether it is certain that `later` admits every row that this does.
    pub fn is_widened_by(&self, later: &Filter) -> bool {
        let mut pending = vec![&self.program.test];
        let is_same = |set: usize| self.sets[set].looks_like(&later.sets[set]);
        while let Some(expr) = pending.pop() {
            match expr.op {
                Op::And | Op::Or | Op::IsTrue => pending.extend(&expr.args),
                Op::Lookup(it)
                    if expr.args.iter().flat_map(Expr::sets).all(is_same)
                        && self.sets[it.set].keys_beyond(&later.sets[it.set]).next().is_none() => {}
                _ if expr.sets().all(is_same) => {}
                _ => return false,
            }
        }
        true
    }

    fn reach(&self) -> Result<Reach, Fault> {
        self.survey(RangeId::MAIN).reach(&self.program.test)
    }

    fn survey(&self, range: RangeId) -> Survey<'_> {
        Survey { range, sets: &self.sets, literals: &self.program.literals }
    }
}
