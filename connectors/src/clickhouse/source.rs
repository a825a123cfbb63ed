//! What pgwake and MySQL both become: tables, a stream of changes, and dumps that fit into it.

use super::batch::Batch;
use super::dump::Staging;
use super::model::Table;
use super::state::State;
use crate::mysql::cascade::Cascades;
use anyhow::Result;
use jiff::Timestamp;

pub trait Position: Clone {
    /// For the state table.
    fn entries(&self) -> Result<Vec<(String, String)>>;
    /// `reached` is the same place, as a stream has come to it.
    fn learn_from(&mut self, _reached: Self) {}
}

/// A stretch of the stream.
pub struct Stretch<'a, P> {
    pub tables: &'a [String],
    /// Without it, the stream has whatever the source still holds, and passes over gaps.
    pub from: Option<&'a P>,
    pub until: Option<&'a P>,
}

pub trait Source {
    type Position: Position;
    type Stream: Stream<Position = Self::Position>;
    /// Whether each table's oldest change is to be sought by itself.
    const HAS_A_START_PER_TABLE: bool;

    /// Whatever its address is.
    fn name(&self) -> String;
    async fn tables(&mut self) -> Result<Vec<Table>>;
    /// Those that its stream may leave out. A stream fails as `Outdated` where they have changed.
    async fn cascades(&mut self) -> Result<Cascades> {
        Ok(Cascades::default())
    }
    async fn now(&mut self) -> Result<Self::Position>;
    /// No transaction that is yet to come has a commit time before it.
    async fn clock(&mut self) -> Result<Timestamp>;
    async fn stored(&mut self, state: &State) -> Result<Option<Self::Position>>;
    /// As a user writes it.
    async fn position(&mut self, text: &str) -> Result<Self::Position>;
    async fn open(&mut self, stretch: Stretch<'_, Self::Position>) -> Result<Self::Stream>;
    /// Returns the position at which the table had exactly these rows. One with cascades reads only
    /// those that `staging` selects.
    async fn dump(&mut self, table: &str, staging: &mut Staging<'_>) -> Result<Self::Position>;
}

pub trait Stream {
    type Position;
    type Message;

    /// Safe to cancel.
    async fn next(&mut self) -> Result<Self::Message>;
    async fn read(&mut self, message: Self::Message, batch: &mut Batch) -> Result<()>;
    /// After the last whole transaction.
    fn position(&self) -> Self::Position;
    fn has_ended(&self) -> bool;
    fn has_passed_over_a_gap(&self) -> bool;
}
