//! The rows that come under a member's filter between two cuts, and those that leave it.

use super::Member;
use crate::filter::Interest;
use crate::log::{Cut, Row};
use crate::query::amendment::projection;
use crate::query::changes::{NetChange, Selector};
use crate::query::{Asker, Queries, QueryError};
use crate::screen::SignedRows;
use std::sync::Arc;

/// The rows that matter.
pub(super) struct Wanted<'a> {
    pub wants: &'a (dyn Fn(Row<'_>) -> bool + Sync),
    /// Those that have them all, if the filter's are not the narrowest.
    pub interests: Option<Vec<Arc<Interest>>>,
    /// They may be searched for, where a change of the filter does not name them.
    pub is_worth_a_scan: bool,
}

impl Queries {
    pub(super) async fn signed_rows(
        &self,
        asker: &Asker,
        member: &Member<'_>,
        Wanted { wants, interests, is_worth_a_scan }: Wanted<'_>,
        cuts: [&Cut; 2],
    ) -> Result<SignedRows, QueryError> {
        let (own, mut written) = (&member.plan().projection, NetChange::default());
        let Some(transition) = member.transition else {
            let selector =
                Selector { projection: own, interests: &interests.unwrap_or_default(), wants };
            self.add_net_change(&mut written, &selector, cuts).await?;
            return Ok(written.counts.into_iter().collect());
        };

        let (filters, level) = ([&transition.before, &transition.after], transition.changes.len());
        let interests = match interests {
            Some(interests) => interests,
            None => {
                filters.iter().map(|filter| filter.interest(level)).collect::<Result<_, _>>()?
            }
        };
        let may_pass =
            |row: Row<'_>| wants(row) && filters.iter().any(|filter| filter.may_pass(level, row));
        let projection = projection(member.view, transition);
        let selector =
            Selector { projection: &projection, interests: &interests, wants: &may_pass };
        self.add_net_change(&mut written, &selector, cuts).await?;

        let unwritten = match self.memberships(asker, member.view, transition, cuts).await {
            Err(QueryError::TooMuch) if is_worth_a_scan => {
                let scan = self.scan_memberships(asker, transition, (selector, &written), cuts);
                Box::pin(scan).await?.into()
            }
            unwritten => unwritten?,
        };
        let written = self.judge_written(asker, transition, &written, cuts).await?;
        let unwritten = unwritten.iter().filter(|change| wants(change.row.row()));
        let signed = written.iter().chain(unwritten).map(|change| {
            let row = own.of(change.row.row()).ok_or(QueryError::Altered)?;
            Ok((row, if change.is_gained { 1 } else { -1 }))
        });
        signed.collect()
    }
}
