//! What one transaction does to a screen.

use super::LoadContext;
use crate::filter::Transition;
use crate::log::{Commit, Cut};
use crate::query::{Asker, Member, QueryError};
use crate::server::subset::member::{MemberStep, Next};
use crate::server::subset::subscription::Subscription;

/// With the bytes of the rows that change, which must fit in `room`.
pub async fn step(
    context: LoadContext<'_>,
    asker: &Asker,
    screen: &[Subscription],
    commit: &Commit,
    room: usize,
) -> Result<(Vec<Next>, usize), QueryError> {
    let (queries, cuts) = (context.queries, [commit.just_before(), commit.lsn].map(Cut::at));
    let mut transitions = Vec::new();
    for member in screen {
        transitions.push(match member.filter_state.filter() {
            Some(filter) if touches_sets(member) => {
                Some(Box::pin(queries.transition(asker, filter, cuts.each_ref(), true)).await?)
            }
            filter => filter.map(Transition::without_change),
        });
    }
    let members =
        Vec::from_iter(screen.iter().zip(&transitions).map(|(member, transition)| Member {
            view: member.view(),
            parent: member.selection.parent_among(screen.iter().map(|it| &it.id)),
            transition: transition.as_ref(),
            base: member.node(),
            is_untouched: member.awaited_step().is_none(),
            changed_keys: &[],
        }));
    let subsets = screen.iter().map(|member| (member.view(), &*member.selection)).collect();
    let mut reader = queries.reader(asker, subsets);
    let advanced = queries.screen_after(&mut reader, &members, commit).await;
    reader.end();

    let (mut nexts, mut bytes) = (Vec::new(), 0);
    for ((member, transition), advanced) in screen.iter().zip(transitions).zip(advanced?.iter()) {
        let (delta, transition) =
            (advanced.delta_from(member.node()), transition.filter(|_| touches_sets(member)));
        if transition.is_some() && !delta.is_empty() {
            context.require_its_view(member, commit).await?;
        } else if !delta.puts.is_empty() {
            // The rows may be from another user's reading. Logging the commit has noticed any new rule.
            let catalog = &context.shared.watcher.latest().catalog;
            if !member.view().holds_under(catalog, &member.selection, &context.identity.role) {
                return Err(QueryError::Altered);
            }
        }
        bytes += delta.memory();
        nexts.push(Next { lsn: commit.lsn, transition, node: advanced.node.clone(), delta });
    }
    if bytes > room { Err(QueryError::TooMuch) } else { Ok((nexts, bytes)) }
}

fn touches_sets(member: &Subscription) -> bool {
    let step = member.member.as_ref().map(|member| &member.step);
    matches!(step, Some(MemberStep::Awaited { touches_sets: true, .. }))
}
