//! What a subset of a screen has besides what every subset has.

use crate::filter::Transition;
use crate::log::Commit;
use crate::protocol::Lsn;
use crate::screen::{Delta, Node};
use std::sync::Arc;

#[derive(Default)]
pub struct Member {
    pub held: Held,
    pub step: MemberStep,
}

/// The rows that its client has.
#[derive(Default, Clone)]
pub enum Held {
    #[default]
    Nothing,
    Node(Arc<Node>),
    /// Those that it had at this position, under a filter with these constants.
    AsOf(Lsn, u64),
}

/// For the transaction at which the feed stands.
#[derive(Default)]
pub enum MemberStep {
    #[default]
    None,
    Awaited {
        commit: Commit,
        touches_sets: bool,
    },
    /// Nothing of it is in force until it is sent, so it can be dropped.
    Found(Box<Next>),
}

/// A member after the transaction at `lsn`.
pub struct Next {
    pub lsn: Lsn,
    /// `None` if its sets stay as they are.
    pub transition: Option<Transition>,
    pub node: Arc<Node>,
    pub delta: Arc<Delta>,
}

impl Held {
    pub fn node(&self) -> Option<&Arc<Node>> {
        if let Held::Node(node) = self { Some(node) } else { None }
    }
}

impl MemberStep {
    pub fn awaited(&self) -> Option<Commit> {
        if let MemberStep::Awaited { commit, .. } = self { Some(*commit) } else { None }
    }

    pub fn found_at(&self) -> Option<Lsn> {
        if let MemberStep::Found(next) = self { Some(next.lsn) } else { None }
    }
}
