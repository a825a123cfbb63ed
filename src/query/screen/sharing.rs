//! Lets the viewers of one screen share its nodes, and the work of getting them.
//!
//! Two screens are the same if their plans are, and their filters admit the same rows. So users who
//! see the same rows share them, whatever their claims.

use super::placing::Placed;
use super::{Advanced, Member, MemberError, Reader};
use crate::digest::identity_of;
use crate::filter::Transition;
use crate::log::{Commit, Cut};
use crate::protocol::Lsn;
use crate::query::memo::{Memo, ROW_BYTES};
use crate::query::sets::state_of;
use crate::query::{Queries, QueryError};
use crate::screen::Node;
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::time::{Instant, timeout};

const KEPT_SCREENS: usize = 20_000;
const KEPT_ADVICE: usize = 256;
/// Of steps, for viewers who are a little behind the first.
const KEPT_STEP_BYTES: usize = 8 << 20;
/// A step shares most of its nodes with the one before, but may be the last to hold them.
const SHARE_OF_NODES: usize = 16;
/// With more of the WAL between them, reading anew is likely to be quicker than following the log.
const MAX_DISTANCE: u64 = 4 << 20;
/// A step that takes longer is left to a job, and so for a while is each that would need Postgres.
const STEP_TIMEOUT: Duration = Duration::from_millis(500);
const BARRED_FOR: Duration = Duration::from_secs(10);
/// The job that has the turn may be waiting behind its own user's slow work.
const TURN_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Screens {
    steps: Memo<Arc<[Advanced]>>,
    known: Cache<u128, Arc<Known>>,
    pub(super) placed: Mutex<Option<Placed>>,
    /// Whether an index serves a read that was slow.
    pub(super) are_served: Cache<u128, bool>,
}

#[derive(Default)]
struct Known {
    /// They last while someone shows them.
    latest: Mutex<(Lsn, Vec<Weak<Node>>)>,
    barred_until: Mutex<Option<Instant>>,
    /// Of many jobs at once, the first does the work and the others start from its result.
    turn: tokio::sync::Mutex<()>,
}

impl Default for Screens {
    fn default() -> Screens {
        let weight = |step: &Arc<[Advanced]>| {
            step.iter().map(Advanced::own_bytes).sum::<usize>() / ROW_BYTES
        };
        Screens {
            steps: Memo::with_room_for((KEPT_STEP_BYTES / ROW_BYTES) as u64, weight),
            known: Cache::new(KEPT_SCREENS),
            placed: Mutex::default(),
            are_served: Cache::new(KEPT_ADVICE),
        }
    }
}

impl Advanced {
    fn own_bytes(&self) -> usize {
        self.node.bytes / SHARE_OF_NODES
            + self.delta.as_ref().map_or(0, |(_, delta)| delta.memory())
    }
}

impl Screens {
    fn known(&self, identity: u128) -> Arc<Known> {
        let Ok(known) =
            self.known.get_or_insert_with(&identity, || Ok::<_, Infallible>(Arc::default()));
        known
    }
}

impl Known {
    fn note(&self, at: Lsn, members: &[Advanced]) {
        let mut latest = self.latest.lock();
        if latest.0 < at || latest.1.iter().any(|node| node.strong_count() == 0) {
            *latest = (at, members.iter().map(|member| Arc::downgrade(&member.node)).collect());
        }
    }

    fn latest(&self) -> Option<(Lsn, Vec<Arc<Node>>)> {
        let (at, nodes) = &*self.latest.lock();
        let nodes = nodes.iter().map(Weak::upgrade).collect::<Option<Vec<_>>>()?;
        (!nodes.is_empty()).then_some((*at, nodes))
    }
}

/// The same for two screens that have the same rows at the position that is wanted.
fn identity(members: &[Member<'_>]) -> u128 {
    let of_member = |member: &Member<'_>| {
        let filter = member.transition.map(|it| state_of(&it.after, it.after.sets.len()));
        let plan = member.plan();
        (plan.identity, plan.offset, plan.limit, member.parent, filter)
    };
    identity_of(&Vec::from_iter(members.iter().map(of_member)))
}

impl Queries {
    /// The members' bases are from just before the transaction.
    pub async fn screen_after(
        &self,
        reader: &mut Reader<'_>,
        members: &[Member<'_>],
        commit: &Commit,
    ) -> Result<Arc<[Advanced]>, QueryError> {
        let (identity, asker) = (identity(members), reader.asker);
        let work = async {
            let known = self.screens.known(identity);
            reader.is_barred =
                known.barred_until.lock().is_some_and(|until| until > Instant::now());
            let advancing =
                self.screen_between(reader, members, [commit.just_before(), commit.lsn]);
            let patience = if asker.is_in_a_hurry() { STEP_TIMEOUT } else { Duration::MAX };
            let Ok(advanced) = timeout(patience, advancing).await else {
                *known.barred_until.lock() = Some(Instant::now() + BARRED_FOR);
                return Err(QueryError::Late);
            };
            let advanced = advanced.map_err(|(_, error)| error)?;
            known.note(commit.lsn, &advanced);
            Ok(advanced.into())
        };
        self.screens.steps.answer(Some(identity_of(&(identity, commit.lsn))), asker, work).await
    }

    /// Like [`Queries::screen_between`], but it starts from another viewer's nodes if those are nearer.
    pub async fn screen_at(
        &self,
        reader: &mut Reader<'_>,
        members: &[Member<'_>],
        positions @ [from, to]: [Lsn; 2],
    ) -> Result<Vec<Advanced>, MemberError> {
        let known = self.screens.known(identity(members));
        // One that has a connection must not wait for one that may need it.
        let _turn = if reader.is_open() {
            None
        } else {
            timeout(TURN_TIMEOUT, known.turn.lock()).await.ok()
        };
        let distance = |at: Lsn| at.0.abs_diff(to.0);
        let has_bases = members.iter().all(|member| member.base.is_some());
        let reach = if has_bases { distance(from) } else { MAX_DISTANCE };
        let is_near = |at: Lsn| distance(at) <= reach && at >= self.source.log.start_lsn();
        let mut nearer = known.latest().filter(|(at, _)| is_near(*at));

        let filters = || members.iter().map(|member| Some(&member.transition?.after));
        if let Some((at, _)) = nearer {
            let with_sets =
                Vec::from_iter(filters().flatten().filter(|filter| !filter.sets.is_empty()));
            let cuts = [to, at].map(Cut::at);
            let touched = self.are_touched(&with_sets, cuts.each_ref(), |_| true).await;
            nearer.take_if(|_| !touched.is_ok_and(|touched| !touched.contains(&true)));
        }
        let advanced = match nearer {
            None => self.screen_between(reader, members, positions).await?,
            Some((at, nodes)) => {
                let unchanged =
                    Vec::from_iter(filters().map(|it| it.map(Transition::without_change)));
                let rebased = members.iter().zip(&nodes).zip(&unchanged).map(
                    |((member, node), transition)| Member {
                        base: Some(node),
                        is_untouched: false,
                        transition: transition.as_ref(),
                        ..*member
                    },
                );
                self.screen_between(reader, &Vec::from_iter(rebased), [at, to]).await?
            }
        };
        known.note(to, &advanced);
        Ok(advanced)
    }
}
