//! What the log has between two cuts.

use super::{Queries, QueryError};
use crate::catalog::Catalog;
use crate::filter::{Filter, Interest, Parents, ParentsAt};
use crate::log::{Block, Change, Cut, Part, Projection, Row, RowBuf};
use crate::protocol::ChangeKind;
use std::collections::HashMap;
use std::sync::Arc;

const MAX_NET_BYTES: usize = 16 << 20;

/// How many more of each row there are at one cut than at another.
#[derive(Default)]
pub struct NetChange {
    pub counts: HashMap<RowBuf, i64>,
    bytes: usize,
}

/// The rows of one table that someone cares for.
pub struct Selector<'a> {
    pub projection: &'a Projection,
    /// Spares reading the changes that are outside it.
    pub interests: &'a [Arc<Interest>],
    pub wants: &'a (dyn Fn(Row<'_>) -> bool + Sync),
}

impl NetChange {
    pub fn add(&mut self, row: RowBuf, sign: i64) -> Result<(), QueryError> {
        let before = self.counts.remove(&row);
        self.bytes -= before.map_or(0, |_| row.memory());
        let after = before.unwrap_or(0) + sign;
        if after != 0 {
            self.bytes += row.memory();
            self.counts.insert(row, after);
        }
        if self.bytes > MAX_NET_BYTES { Err(QueryError::TooMuch) } else { Ok(()) }
    }
}

/// 1 for a transaction that only `to` has, and -1 for one that only `from` has.
fn direction(part: &Part, [from, to]: [&Cut; 2]) -> i64 {
    i64::from(to.includes(&part.commit)) - i64::from(from.includes(&part.commit))
}

impl Queries {
    /// Visits each block that may have a transaction which only one of the cuts has.
    pub(super) async fn each_block(
        &self,
        [from, to]: [&Cut; 2],
        mut visit: impl FnMut(&Block) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        let (start, end) = (from.start().min(to.start()), from.end().max(to.end()));
        if start == end {
            return Ok(());
        }
        let head = self.source.fanout.reach(end).await.ok_or(QueryError::LogEnded)?;
        let mut blocks = self.source.log.blocks(self.source.log.seek(start).await?, head.offset);
        while let Some(block) = blocks.next().await? {
            visit(&block)?;
            if block.span.end >= end && !block.ends_inside_a_transaction() {
                break;
            }
        }
        Ok(())
    }

    /// Whether any transaction is in only one of them.
    pub(super) async fn are_apart(&self, cuts: [&Cut; 2]) -> Result<bool, QueryError> {
        let mut are_apart = false;
        self.each_block(cuts, |block| {
            are_apart |= block.parts.iter().any(|part| direction(part, cuts) != 0);
            Ok(())
        })
        .await?;
        Ok(are_apart)
    }

    /// Visits the changes between the cuts, each with its transaction and that one's direction.
    pub(super) async fn each_change(
        &self,
        projection: &Projection,
        interests: &[Arc<Interest>],
        cuts: [&Cut; 2],
        mut visit: impl FnMut(&Part, &Change<'_>, i64) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        let (table, mut checked) = (projection.table.oid, None::<Arc<Catalog>>);
        self.each_block(cuts, |block| {
            let mut between = block.parts.iter().filter(|part| direction(part, cuts) != 0);
            if !block.tables.contains(&table) || between.clone().next().is_none() {
                return Ok(());
            }
            let is_checked = checked.as_ref().is_some_and(|last| Arc::ptr_eq(last, &block.catalog));
            if !(is_checked || projection.holds_under(&block.catalog))
                || between.any(|part| {
                    part.gaps.iter().any(|gap| gap.hides_changes() && gap.table == table)
                })
            {
                return Err(QueryError::Altered);
            }
            checked = Some(block.catalog.clone());
            self.each_concerning(block, interests, |part, change| match direction(part, cuts) {
                _ if change.table != table => Ok(()),
                0 => Ok(()),
                _ if change.kind == ChangeKind::Truncate => Err(QueryError::Altered),
                direction => visit(part, change, direction),
            })
        })
        .await
    }

    /// Adds to `net` what it takes to get from the first cut to the second.
    pub(super) async fn add_net_change(
        &self,
        net: &mut NetChange,
        Selector { projection, interests, wants }: &Selector<'_>,
        cuts: [&Cut; 2],
    ) -> Result<(), QueryError> {
        self.each_change(projection, interests, cuts, |_, change, direction| {
            change.signed_rows().filter(|(row, _)| wants(*row)).try_for_each(|(row, sign)| {
                net.add(projection.of(row).ok_or(QueryError::Altered)?, sign * direction)
            })
        })
        .await
    }

    /// For each filter, which holds at the first cut, whether its sets may have been others at some
    /// moment until the second, by a change for which `counts` holds.
    pub async fn are_touched(
        &self,
        filters: &[&Filter],
        cuts: [&Cut; 2],
        counts: fn(&Change<'_>) -> bool,
    ) -> Result<Vec<bool>, QueryError> {
        let mut touched = vec![false; filters.len()];
        self.each_block(cuts, |block| {
            for (filter, is_touched) in filters.iter().zip(&mut touched) {
                if *is_touched || !block.tables.iter().any(|table| filter.reads(*table)) {
                    continue;
                }
                let touches = |part: &Part| {
                    part.gaps.iter().any(|gap| gap.hides_changes() && filter.reads(gap.table))
                        || (block.each_change(part)).any(|change| {
                            counts(&change) && filter.is_touched_by(&change, ParentsAt::none())
                        })
                };
                *is_touched =
                    block.parts.iter().filter(|part| direction(part, cuts) != 0).any(touches);
            }
            Ok(())
        })
        .await?;
        Ok(touched)
    }

    /// With no interests, every change concerns.
    pub(super) fn each_concerning(
        &self,
        block: &Block,
        interests: &[Arc<Interest>],
        mut visit: impl FnMut(&Part, &Change<'_>) -> Result<(), QueryError>,
    ) -> Result<(), QueryError> {
        let is_worth_it = !interests.is_empty()
            && block.is_worth_looking_up(interests.len())
            && !interests.iter().any(|interest| interest.needs_parents());
        let look_up = || {
            self.source.directory.look_up(
                block,
                &Parents::default(),
                interests.iter().map(Arc::as_ref),
            )
        };
        let Some(mut places) = is_worth_it.then(look_up).flatten() else {
            let mut parts = block.parts.iter();
            return parts.try_for_each(|part| {
                block.each_change(part).try_for_each(|change| visit(part, &change))
            });
        };
        places.dedup();
        places.into_iter().try_for_each(|place| {
            let part = &block.parts[place.part as usize];
            let change = Change::read(&mut &block.changes(part)[place.start as usize..]);
            visit(part, &change.map_err(anyhow::Error::from)?)
        })
    }
}
