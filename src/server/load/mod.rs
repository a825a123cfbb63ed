//! Gets from Postgres and the log what subsets need in order to start, or to go on.
//!
//! | file | runs | for |
//! | --- | --- | --- |
//! | `loader`, `amender`, `screen_loader`, `queried` | as `jobs` beside the stream, each with a `pipe` | rows, in any number |
//! | `step`, `screen_step` | while the stream waits | one transaction that changes a subset's sets or a screen, and parents |
//! | `revalidation` | likewise | the filter of a subset that resumes, or has new claims |
//! | `replay_start`, `restore` | likewise | a `SUBSCRIBE` |

mod amender;
pub mod jobs;
mod loader;
pub mod pipe;
mod queried;
pub mod replay_start;
pub mod restore;
pub mod revalidation;
mod screen_loader;
mod screen_step;
pub mod step;

use crate::access::{Identity, View};
use crate::filter::{Answers, Program, Rule};
use crate::log::Commit;
use crate::query::{Queries, QueryError};
use crate::server::Shared;
use crate::server::subset::subscription::Subscription;
use std::sync::Arc;

/// What the loading of subsets draws on.
#[derive(Clone, Copy)]
pub struct LoadContext<'a> {
    pub shared: &'a Arc<Shared>,
    pub queries: &'a Arc<Queries>,
    pub identity: &'a Arc<Identity>,
}

impl LoadContext<'_> {
    /// The error may be a refusal.
    async fn compile(
        self,
        view: &View,
        rule: &Rule,
        answers: &mut Answers,
    ) -> anyhow::Result<Arc<Program>> {
        self.shared.compiler.compile(rule, view.library(), self.identity, answers).await
    }

    /// The stream tells of DDL on a table only with that table's next change, so the log's catalog is
    /// not enough for rows that the transaction does not write.
    async fn require_its_view(
        self,
        subscription: &Subscription,
        commit: &Commit,
    ) -> Result<(), QueryError> {
        let mut latest = self.shared.watcher.latest();
        if !latest.visibility.sees(commit.xid) {
            latest = self.queries.fresh_catalog().await?;
        }
        let (view, role) = (subscription.view(), &self.identity.role);
        view.holds_under(&latest.catalog, &subscription.selection, role)
            .then_some(())
            .ok_or(QueryError::Altered)
    }
}
