//! Compiles as much of a queried subset's policies and `where` as can be.

use crate::access::{Identity, Selection, View};
use crate::filter::{Answers, Filter, Rule};
use crate::offload::offload;
use crate::protocol::ProtocolError;
use crate::query::Queries;
use anyhow::Result;

/// Where they cannot be compiled together, so many are tried one by one.
const MAX_TESTS_TRIED: usize = 16;

impl Queries {
    /// A filter that every row of the subset passes, if there is one.
    pub(super) async fn loose_filter(
        &self,
        view: &View,
        selection: &Selection,
        identity: &Identity,
    ) -> Result<Option<Filter>> {
        let Some(table) = view.catalog().get(view.table.oid).filter(|_| view.table.is_logged())
        else {
            return Ok(None);
        };
        let (mut answers, mut filter, mut kept) = (Answers::default(), None, 0_u32);
        let (mut attempt, mut tests) = (None::<usize>, 0);
        while attempt.is_none_or(|test| test < tests.min(MAX_TESTS_TRIED)) {
            let keeps = |number: usize| {
                attempt
                    .is_none_or(|test| number == test || (number < test && kept >> number & 1 == 1))
            };
            let bind = || {
                Rule::bind_loosely(
                    view.catalog(),
                    (table, view.role()),
                    selection.condition.as_ref(),
                    &keeps,
                )
            };
            let (rule, count) = offload(identity.user(), selection.text_bytes(), bind).await;
            let Some(rule) = rule else { break };
            answers.memory_bytes = 0;
            match (
                self.queried.compiler.compile(&rule, view.library(), identity, &mut answers).await,
                attempt,
            ) {
                (Ok(program), None) => return Ok(Some(Filter::without_sets(program, 0))),
                (Ok(program), Some(test)) => {
                    (filter, kept) = (Some(Filter::without_sets(program, 0)), kept | 1 << test)
                }
                (Err(error), _) => drop(error.downcast::<ProtocolError>()?),
            }
            (attempt, tests) = (Some(attempt.map_or(0, |test| test + 1)), count);
        }
        Ok(filter)
    }
}
