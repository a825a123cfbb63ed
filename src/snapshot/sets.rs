//! Loads the sets of a filter.

use super::Snapshot;
use crate::filter::{Delta, Filter, Program, Set, SetDeltas, SetPlan};
use crate::protocol::{Code, MAX_SET_BYTES, MAX_SET_ROWS, Refusal};
use anyhow::Result;
use std::sync::Arc;

impl Snapshot {
    /// The error may be a [`Refusal`].
    pub async fn filter(&mut self, program: &Arc<Program>) -> Result<Filter> {
        self.complete(program, |_| None).await
    }

    /// `deltas` has all that the snapshot sees and `earlier` lacks. Only sets that it does not settle
    /// are read.
    pub async fn filter_after(&mut self, earlier: &Filter, deltas: &SetDeltas) -> Result<Filter> {
        self.complete(&earlier.program, |later| earlier.next_set(deltas, later)).await
    }

    async fn complete(
        &mut self,
        program: &Arc<Program>,
        known: impl Fn(&Filter) -> Option<Set>,
    ) -> Result<Filter> {
        let mut filter = Filter { program: program.clone(), sets: Vec::new() };
        for plan in &program.sets {
            let set = match known(&filter) {
                Some(set) => set,
                None => self.next_set(plan, &filter).await?,
            };
            filter.sets.push(set);
            if filter.size().is_too_large() {
                return Err(too_large(plan).into());
            }
        }
        Ok(filter)
    }

    async fn next_set(&mut self, plan: &SetPlan, filter: &Filter) -> Result<Set> {
        let fails = |_| {
            Code::Unsupported.because(format!(
                "{}: it fails on a row of table \"{}\", or finds several where one is wanted",
                plan.place,
                plan.source.table.name()
            ))
        };
        let (reach, fields) =
            (filter.reach_of_set(filter.sets.len()).map_err(fails)?, plan.fields());
        if reach.is_nothing() {
            return Ok(Set::default());
        }
        let names = fields.iter().map(|field| field.name.as_str()).collect();
        let tests = plan.comparisons().chain([format!("({})", reach.sql())]);
        let condition = Vec::from_iter(tests).join(" and ");
        let (mut rows, mut delta) =
            (self.scan(&plan.source, names, &condition).await?, Delta::default());
        while let Some(row) = rows.next_row().await? {
            delta.count(plan, row, 1, &filter.sets).map_err(fails)?;
            if delta.size.is_too_large() {
                return Err(too_large(plan).into());
            }
        }
        Ok(Set::default().with(&delta))
    }
}

fn too_large(plan: &SetPlan) -> Refusal {
    Code::TooLarge.because(format!(
        "{}: a subset's subqueries may find at most {MAX_SET_ROWS} rows and {MAX_SET_BYTES} bytes; \
         narrow it with `where` on the column that they are compared with",
        plan.place
    ))
}
