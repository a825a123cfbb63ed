//! A program together with its sets as they stand at one point of the log.
//!
//! It has a **level** for each set, inner ones first, and a last one for the subset's own rows.

use super::evaluate::{Frame, Scope};
use super::index_keys::{IndexKeys, Survey};
use super::parents::{ParentsAt, Path};
use super::program::Program;
use super::set::{Entry, Set, Size};
use super::value::{Fault, Value};
use crate::catalog::TableOid;
use crate::log::{Change, Row};
use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(Clone)]
pub struct Filter {
    pub program: Arc<Program>,
    /// `None` for one that is too large to hold, whose rows are fetched as [parents](super::Parents).
    /// While they are being loaded, only the first few are here.
    pub sets: Vec<Option<Set>>,
    /// The size up to which a set of parents is held.
    pub max_parents: usize,
}

impl Filter {
    pub fn without_sets(program: Arc<Program>, max_parents: usize) -> Filter {
        Filter { program, sets: Vec::new(), max_parents }
    }

    pub fn admits(&self, row: Row<'_>, parents: ParentsAt<'_>) -> Result<bool, Fault> {
        self.passes(self.program.sets.len(), row, parents)
    }

    pub fn passes(
        &self,
        level: usize,
        row: Row<'_>,
        parents: ParentsAt<'_>,
    ) -> Result<bool, Fault> {
        let plan = self.program.level(level);
        plan.filter.holds(Some(&Frame { range: plan.range, row, outer: None }), self.scope(parents))
    }

    /// As far as that shows without its parents.
    pub fn may_pass(&self, level: usize, row: Row<'_>) -> bool {
        self.passes(level, row, ParentsAt::none()) != Ok(false)
    }

    /// What a row of its table adds to a set.
    pub fn entry(
        &self,
        level: usize,
        row: Row<'_>,
        parents: ParentsAt<'_>,
    ) -> Result<Option<Entry>, Fault> {
        if !self.passes(level, row, parents)? {
            return Ok(None);
        }
        let plan = self.program.level(level);
        let frame = Some(&Frame { range: plan.range, row, outer: None });
        let key = plan.key.iter().map(|part| part.evaluate(frame, self.scope(parents)));
        let key: Box<[Value]> =
            key.map(|part| part.map(Cow::into_owned)).collect::<Result<_, _>>()?;
        let kept = plan.kept.iter().map(|field| (field.label.as_slice(), field.position));
        let kept = row.part(kept).ok_or(Fault)?;
        Ok((!key.contains(&Value::Null)).then_some((key, kept)))
    }

    /// Whether the change may leave a set other than it was. If no change of a transaction does, then
    /// neither does the whole.
    pub fn is_touched_by(&self, change: &Change<'_>, parents: ParentsAt<'_>) -> bool {
        let touches = |level: usize| {
            let entry =
                |row: Option<Row<'_>>| row.map_or(Ok(None), |row| self.entry(level, row, parents));
            match (entry(change.prior), entry(change.post)) {
                _ if change.prior.or(change.post).is_none() => true,
                (Ok(prior), Ok(post)) => prior != post,
                _ => {
                    let read = |row: Option<Row<'_>>| self.program.sets[level].projection.of(row?);
                    read(change.prior).is_none_or(|prior| Some(prior) != read(change.post))
                }
            }
        };
        self.levels_on(change.table).any(touches)
    }

    pub fn reads(&self, table: TableOid) -> bool {
        self.levels_on(table).next().is_some()
    }

    pub fn fetches_parents(&self) -> bool {
        self.sets.iter().any(Option::is_none)
    }

    /// The parents that it takes to judge a row of this level.
    pub fn paths(&self, level: usize) -> Vec<Path> {
        let mut paths = Vec::new();
        for inner in self.program.level(level).inner.iter().copied() {
            let join = self.program.sets[inner].join.as_ref();
            if let Some(join) = join.filter(|_| self.sets[inner].is_none()) {
                let mut further = self.paths(inner);
                further.resize(further.len().max(1), Path::new());
                further.iter_mut().for_each(|path| path.insert(0, join.clone()));
                paths.extend(further);
            }
        }
        paths
    }

    /// Those of every level, each with the table that it starts from.
    pub fn all_paths(&self) -> impl Iterator<Item = (TableOid, Path)> {
        (0..=self.sets.len()).flat_map(|level| {
            let table = self.program.level(level).source.table.oid;
            self.paths(level).into_iter().map(move |path| (table, path))
        })
    }

    /// Roughly the steps that a row of this size takes.
    pub fn cost(&self, row_bytes: usize) -> usize {
        let scans = if self.program.can_fault { self.size().entries } else { 0 };
        let Program { size, reads_of_parts, .. } = *self.program;
        size * (1 + row_bytes / 256) + reads_of_parts * row_bytes / 8 + scans
    }

    /// The names of the tables that its sets are made from.
    pub fn followed(&self) -> String {
        let names =
            self.program.sets.iter().map(|plan| format!("\"{}\"", plan.source.table.name()));
        Vec::from_iter(BTreeSet::from_iter(names)).join(" or ")
    }

    pub fn size(&self) -> Size {
        let sizes = || self.sets.iter().flatten().map(Set::size);
        Size {
            entries: sizes().map(|size| size.entries).sum(),
            bytes: sizes().map(|size| size.bytes).sum(),
        }
    }

    /// The rows that can pass a level, which needs only the sets before it.
    pub fn index_keys(&self, level: usize) -> Result<IndexKeys, Fault> {
        self.survey(level).keys(&self.program.level(level).filter)
    }

    pub(super) fn survey(&self, level: usize) -> Survey<'_> {
        Survey {
            range: self.program.level(level).range,
            scope: self.scope(ParentsAt::none()),
            literals: &self.program.literals,
        }
    }

    fn levels_on(&self, table: TableOid) -> impl Iterator<Item = usize> {
        (0..self.sets.len())
            .filter(move |level| self.program.sets[*level].source.table.oid == table)
    }

    fn scope<'a>(&'a self, parents: ParentsAt<'a>) -> Scope<'a> {
        Scope { plans: &self.program.sets, sets: &self.sets, parents }
    }
}
