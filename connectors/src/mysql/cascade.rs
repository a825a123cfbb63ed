//! What foreign keys do to a table's rows, and how one such change leads to the next. No I/O.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// A foreign key's `ON DELETE` or its `ON UPDATE`. A table of another database is `DATABASE.TABLE`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Cascade {
    pub parent: String,
    pub parent_columns: Vec<String>,
    /// Of those columns in the parent's rows. Empty if the source does not show the parent.
    pub places: Vec<usize>,
    pub is_on_delete: bool,
    pub child: String,
    pub columns: Vec<String>,
    pub outcome: Outcome,
}

/// For the child's rows.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    Deleted,
    SetNull,
    Updated,
}

#[derive(Clone, Default, PartialEq)]
pub struct Cascades {
    pub all: Vec<Cascade>,
    /// The source now has their changes in its stream.
    pub are_logged: bool,
}

impl Cascades {
    /// Only those that can change a copied table.
    pub fn reaching(self, is_copied: impl Fn(&String) -> bool) -> Cascades {
        let matters = |cascade: &&Cascade| reach(&self.all, [*cascade]).into_iter().any(&is_copied);
        Cascades { all: self.all.iter().filter(matters).cloned().collect(), ..self }
    }

    /// What cascades to a hidden parent is hidden too.
    pub fn require_visible(&self) -> Result<()> {
        for Cascade { parent, places, child, .. } in &self.all {
            ensure!(
                self.are_logged || !places.is_empty(),
                "changes to table \"{parent}\" cascade to \"{child}\", and it is gone or this user cannot see its columns; GRANT REFERENCES ON {parent} to it, which shows no rows"
            );
        }
        Ok(())
    }
}

impl Cascade {
    /// Whether this change of a parent runs it. A delete has no `post`. The rows must have all `places`.
    pub fn is_run_by<T: PartialEq>(&self, prior: &[T], post: Option<&[T]>, null: &T) -> bool {
        self.is_on_delete == post.is_none()
            && self.places.iter().all(|at| prior[*at] != *null)
            && post.is_none_or(|post| self.places.iter().any(|at| prior[*at] != post[*at]))
    }

    pub fn leads_to(&self, next: &Cascade) -> bool {
        self.child == next.parent
            && match self.outcome {
                Outcome::Deleted => next.is_on_delete,
                _ => !next.is_on_delete && self.changes_any(&next.parent_columns),
            }
    }

    pub fn changes_any(&self, columns: &[String]) -> bool {
        self.columns.iter().any(|column| columns.contains(column))
    }
}

/// The tables that these can change, through any number of others.
pub fn reach<'a>(
    all: &'a [Cascade],
    first: impl IntoIterator<Item = &'a Cascade>,
) -> BTreeSet<&'a String> {
    let (mut waiting, mut rest) = (Vec::from_iter(first), Vec::from_iter(all));
    let mut tables = BTreeSet::new();
    while let Some(cascade) = waiting.pop() {
        tables.insert(&cascade.child);
        waiting.extend(rest.extract_if(.., |next| cascade.leads_to(next)));
    }
    tables
}
