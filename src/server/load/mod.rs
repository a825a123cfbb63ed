//! Gets from Postgres and the log what subsets need in order to start, or to go on.
//!
//! | file | runs | for |
//! | --- | --- | --- |
//! | `loader`, `amender` | as `jobs` beside the stream, each with a `pipe` | rows, in any number |
//! | `step` | while the stream waits | one transaction that changes a subset's sets, and parents |
//! | `revalidation` | likewise | the filter of a subset that resumes, or has new claims |
//! | `replay_start`, `restore` | likewise | a `SUBSCRIBE` |

mod amender;
pub mod jobs;
mod loader;
pub mod pipe;
pub mod replay_start;
pub mod restore;
pub mod revalidation;
pub mod step;

use crate::access::{Identity, View};
use crate::filter::{Answers, Program, Rule};
use crate::query::Queries;
use crate::server::Shared;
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
        let user = (self.identity.user(), self.identity.claims.as_str());
        self.shared.compiler.compile(rule, view.library(), user, answers).await
    }
}
