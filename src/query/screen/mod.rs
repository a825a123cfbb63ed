//! A screen at a position: from one at another position and the log, and only otherwise from Postgres.

mod advice;
mod placing;
mod reader;
mod sharing;
mod signed_rows;

pub use reader::Reader;
pub(super) use sharing::Screens;

use super::{Queries, QueryError};
use crate::access::View;
use crate::filter::Transition;
use crate::log::{Cut, Row, RowBuf};
use crate::offload::{aside, offload};
use crate::protocol::Lsn;
use crate::screen::{BYTES_PER_SQL_BYTE, Delta, Draft, Node, Plan, too_many_bytes};
use signed_rows::Wanted;
use std::sync::{Arc, Weak};

/// One subset of a screen. Parents come before their children.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub view: &'a View,
    /// Its place among the members.
    pub parent: Option<usize>,
    /// Of its filter, from the position of `base` to the one that is wanted.
    pub transition: Option<&'a Transition>,
    pub base: Option<&'a Arc<Node>>,
    /// The transactions in between are known to change none of the rows that its base has or would have.
    pub is_untouched: bool,
    /// For one that is queried: the keys of the rows that those transactions may have changed.
    pub changed_keys: &'a [RowBuf],
}

#[derive(Clone)]
pub struct Advanced {
    pub node: Arc<Node>,
    /// From the base that it was made from, if there was one.
    delta: Option<(Weak<Node>, Arc<Delta>)>,
}

/// With the place of the member that was being worked on.
pub type MemberError = (usize, QueryError);

/// Of taking these rows in, as so much SQL to bind.
fn cost_bytes<'a>(rows: impl Iterator<Item = &'a RowBuf>) -> usize {
    rows.map(|row| 8 * row.memory()).sum::<usize>() / BYTES_PER_SQL_BYTE
}

impl Member<'_> {
    fn plan(&self) -> &Arc<Plan> {
        self.view.plan.as_ref().expect("only subsets with a plan are in a screen")
    }

    /// A column to whose values its filter keeps, and that test as SQL. Postgres cannot tell as much from
    /// a policy with a subquery, and so would not use an index that starts with the column.
    fn leading_column(&self) -> Option<(String, String)> {
        let filter = &self.transition.filter(|_| !self.plan().has_parent())?.after;
        let keys = filter.index_keys(filter.sets.len()).ok()?;
        let grant = &self.view.table.grants[self.view.role()];
        Some((keys.column().filter(|name| grant.may_read(name))?.into(), keys.sql()))
    }
}

impl Advanced {
    /// What takes a client there from the rows that it has.
    pub fn delta_from(&self, held: Option<&Arc<Node>>) -> Arc<Delta> {
        match (held, &self.delta) {
            (Some(held), _) if Arc::ptr_eq(held, &self.node) => Arc::default(),
            (Some(held), Some((base, delta))) if base.as_ptr() == Arc::as_ptr(held) => {
                delta.clone()
            }
            _ => aside(self.node.cost_bytes(), || {
                Delta::between(held.map(Arc::as_ref), &self.node).into()
            }),
        }
    }
}

impl Queries {
    /// The members' bases are at the first position, which may be the later one.
    pub async fn screen_between(
        &self,
        reader: &mut Reader<'_>,
        members: &[Member<'_>],
        positions: [Lsn; 2],
    ) -> Result<Vec<Advanced>, MemberError> {
        let (mut done, mut room) = (Vec::<Advanced>::new(), reader.room);
        for (place, member) in members.iter().enumerate() {
            let parent = member.parent.map(|parent| &done[parent]);
            let advanced = self.advance(reader, member, parent, positions).await;
            let advanced = advanced.map_err(|error| (place, error))?;
            room = room
                .checked_sub(advanced.node.bytes)
                .ok_or_else(|| (place, QueryError::Refused(too_many_bytes())))?;
            done.push(advanced);
        }
        Ok(done)
    }

    async fn advance(
        &self,
        reader: &mut Reader<'_>,
        member: &Member<'_>,
        parent: Option<&Advanced>,
        positions @ [_, to]: [Lsn; 2],
    ) -> Result<Advanced, QueryError> {
        use QueryError::{Altered, Fault, Overtaken, TooMuch};
        let followed = match self.draft_from_base(reader, member, parent, positions).await {
            Err(TooMuch | Altered | Overtaken | Fault) => None,
            followed => followed?,
        };
        let base = member.base.filter(|_| followed.is_some());
        let mut draft = match (followed, base) {
            (Some(draft), Some(base)) if draft.is_untouched() => {
                let delta = Some((Arc::downgrade(base), Arc::default()));
                return Ok(Advanced { node: base.clone(), delta });
            }
            (Some(draft), _) => draft,
            (None, _) => {
                let parents = parent.iter().flat_map(|parent| parent.node.rows());
                let bytes = parent.map_or(0, |parent| 8 * parent.node.cost_bytes());
                aside(bytes, || Draft::new(member.plan(), None, parents.map(|row| (row, 1))))?
            }
        };
        if !draft.reading.is_empty() {
            let (answer, lost) = Box::pin(reader.read(member, &draft.reading, to)).await?;
            let bytes = draft.cost_bytes() + cost_bytes(answer.rows.iter());
            let take = |comparer: &_| draft.with_answer(&answer, &lost, comparer);
            draft = reader.with_ranks(member.view, bytes, take).await?;
        }
        let bytes = draft.cost_bytes();
        if member.plan().is_merged() {
            let merge = |comparer: &_| Ok(draft.merged(base.map(Arc::as_ref), comparer));
            draft = reader.with_ranks(member.view, bytes, merge).await?;
        }
        let finish = || {
            let (node, delta) = draft.finish(base.map(Arc::as_ref)).map_err(QueryError::Refused)?;
            let delta = member.base.map(|held| {
                let delta = delta.unwrap_or_else(|| Delta::between(Some(held), &node));
                (Arc::downgrade(held), delta.into())
            });
            Ok(Advanced { node: node.into(), delta })
        };
        offload(reader.asker.user(), bytes, finish).await
    }

    /// `None` if it is better read anew.
    async fn draft_from_base(
        &self,
        reader: &mut Reader<'_>,
        member: &Member<'_>,
        parent: Option<&Advanced>,
        positions: [Lsn; 2],
    ) -> Result<Option<Draft>, QueryError> {
        let plan = member.plan();
        let Some(base) = member.base.filter(|base| base.plan.identity == plan.identity) else {
            return Ok(None);
        };
        let parents = match parent.map(|parent| &parent.delta) {
            Some(None) => return Ok(None),
            delta => delta.into_iter().flatten().flat_map(|(_, delta)| delta.signed_items()),
        };
        // A membership can bring any number of rows, of which a screen shows few.
        if plan.totals.is_none() && member.transition.is_some_and(Transition::changes_a_membership)
        {
            return Ok(None);
        }
        let bytes = parent.map_or(0, |parent| parent.node.cost_bytes());
        let draft = aside(bytes, || Draft::new(plan, Some(base), parents))?;
        if draft.is_mostly_new() {
            return Ok(None);
        }
        let (wants, cuts) = (|row: Row<'_>| draft.takes(row), positions.map(Cut::at));
        let interests = base.interests().map(|interests| interests.cloned().collect());
        let wanted = Wanted { wants: &wants, interests, is_worth_a_scan: false };
        let rows = match member.is_untouched {
            true => Vec::new(),
            false if member.view.is_queried() => Box::pin(reader.reread(member, base)).await?,
            false => self.signed_rows(reader.asker, member, wanted, cuts.each_ref()).await?,
        };
        if rows.is_empty() && draft.is_untouched() {
            return Ok(Some(draft));
        }
        let bytes = draft.cost_bytes() + cost_bytes(rows.iter().map(|(row, _)| row));
        let take = |comparer: &_| draft.with_changes(&rows, comparer);
        reader.with_ranks(member.view, bytes, take).await.map(Some)
    }
}
