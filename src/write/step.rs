//! One change of a write, checked and ready to run.

use super::target::Target;
use super::values::Values;
use crate::catalog::Column;
use crate::postgres::Text;
use crate::protocol::{ChangeKind, TxnId};
use serde_json::value::RawValue;
use std::sync::Arc;

pub type Key = Vec<Text>;

pub struct PlannedChange {
    pub kind: ChangeKind,
    pub target: Arc<Target>,
    /// As sent. An INSERT may leave parts to their defaults, which are NULL here.
    pub key: Key,
    pub sent_key: Box<RawValue>,
    pub values: Values,
    pub expected: Expected,
    /// The values in `prior` that are held against the row.
    pub priors: Values,
    /// Columns that cannot hold their value in `prior`, so the row does not have it.
    pub unfit_priors: Vec<Arc<Column>>,
    /// The client's write whose version it expects the row to have.
    pub builds_on: Option<TxnId>,
    /// False for an INSERT whose row a policy may hide from its own writer.
    pub may_be_read: bool,
    /// False where a rule refuses `RETURNING`.
    pub returns: bool,
    /// Later steps follow, and constraints do not wait for them yet.
    pub may_defer: bool,
}

/// What must be true of the row before the write.
pub enum Expected {
    Absent,
    /// It has this version, and the step's `priors`.
    Version(Text),
    /// Each column to be written has its value in `priors`, or its new one already.
    Columns,
}

impl PlannedChange {
    /// The key as sent, with what the step writes into it.
    pub fn key_after(&self) -> Key {
        let parts = self.target.table.key.iter().zip(&self.key);
        let after = parts.map(|(name, before)| {
            match self.values.iter().find(|(column, _)| column.name == *name) {
                Some((_, text)) => Text(text.map(str::to_owned)),
                None => before.clone(),
            }
        });
        after.collect()
    }

    /// Whether values count besides a version.
    pub fn has_extra_priors(&self) -> bool {
        matches!(self.expected, Expected::Version(_)) && !self.priors.is_empty()
    }
}
