//! A queried subset's tie to the query that answers it. No I/O.
//!
//! Such a subset is a member of a screen to which the feed passes nothing. When the answer is another,
//! its screen waits for a job, which sends the difference.

use super::subscription::Subscription;
use crate::access::View;
use crate::log::Cut;
use crate::protocol::Lsn;
use crate::query::{Freshness, Shown, Viewer};
use crate::screen::Node;
use crate::server::transport::outbox::Outbox;
use std::sync::Arc;

pub struct Watch {
    pub viewer: Arc<Viewer>,
    /// Among the subsets of the answer.
    pub place: usize,
    /// These three are of the rows that the client has been sent.
    pub node: Option<Arc<Node>>,
    pub digest: u64,
    pub freshness: Freshness,
    /// What a `READY` has said that they cover.
    pub told: Lsn,
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.node.take().into_iter().for_each(|node| self.viewer.leave_with(self.digest, node));
    }
}

impl Watch {
    /// Its client has gone on to other rows, and so will not come back with these.
    pub fn discard(mut self) {
        self.node = None;
    }

    fn has(&self, shown: &[Shown], view: &View) -> bool {
        let shown = &shown[self.place];
        (shown.digest, shown.view.fingerprint) == (self.digest, view.fingerprint)
    }
}

/// Whether a live screen has another answer. If not, notes how fresh its rows are.
pub fn has_news(screen: &mut [Subscription], wanted: Freshness) -> bool {
    let Some(first) = screen[0].watch.as_ref().filter(|_| screen.iter().all(Subscription::is_live))
    else {
        return false;
    };
    let wanted = Some(wanted).filter(|wanted| !first.freshness.meets(*wanted));
    let Some((Ok(shown), freshness)) = first.viewer.latest(wanted) else { return true };
    if !screen.iter().all(|it| it.watch.as_ref().is_some_and(|watch| watch.has(&shown, it.view())))
    {
        return true;
    }
    screen
        .iter_mut()
        .flat_map(|it| &mut it.watch)
        .for_each(|watch| watch.freshness = watch.freshness.max(freshness));
    false
}

/// Tells the client that the screen is loading, and has it wait for the latest answer.
pub fn await_answer(screen: &mut [Subscription], out: &mut Outbox) {
    for member in screen.iter_mut().filter(|member| member.waiting().is_none()) {
        member.await_difference(Cut::at(Lsn(0)), out);
    }
}
