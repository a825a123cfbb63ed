//! What takes a client's rows from one node to another.

use super::list::Item;
use super::node::Node;
use crate::filter::Key;
use foldhash::HashMap;
use std::sync::Arc;

#[derive(Default)]
pub struct Delta {
    pub gone: Vec<Arc<Item>>,
    /// For each parent in order, so that the row which one comes after is already in its place.
    pub puts: Vec<Put>,
}

pub struct Put {
    pub prior: Option<Arc<Item>>,
    pub post: Arc<Item>,
    /// The row before it, of the same parent.
    pub after: Option<Arc<Item>>,
    /// It may have other neighbours than before.
    pub has_moved: bool,
}

impl Delta {
    /// Without `before`, it has every row.
    pub fn between(before: Option<&Node>, after: &Node) -> Delta {
        let lost = before.iter().flat_map(|node| node.partitions.keys());
        let lost = lost.filter(|key| !after.partitions.contains_key(*key));
        Delta::within(before, after, lost.chain(after.partitions.keys()))
    }

    /// They differ in no other partitions than these.
    pub(super) fn within<'k>(
        before: Option<&Node>,
        after: &Node,
        keys: impl Iterator<Item = &'k Key>,
    ) -> Delta {
        fn visible<'n>(node: &'n Node, key: &Key) -> &'n [Arc<Item>] {
            let of_partition = || Some(node.partitions.get(key)?.list.visible(&node.plan));
            node.merged.as_ref().map(|list| &list.items[..]).or_else(of_partition).unwrap_or(&[])
        }
        let keys = keys.take(if after.merged.is_some() { 1 } else { usize::MAX });
        let (mut priors, mut posts) = (HashMap::default(), Vec::new());
        for key in keys {
            let (old, new) =
                (before.map_or(&[][..], |node| visible(node, key)), visible(after, key));
            // Both are in order, so rows that are the very same can be passed over side by side.
            let (mut old_place, mut place) = (0, 0);
            while old_place < old.len() || place < new.len() {
                let is_same = |at: usize, new_at: usize| {
                    old.get(at).zip(new.get(new_at)).is_some_and(|(a, b)| Arc::ptr_eq(a, b))
                };
                if !is_same(old_place, place) {
                    let (is_new, is_gone) =
                        (is_same(old_place, place + 1), is_same(old_place + 1, place));
                    if let Some(item) = old.get(old_place).filter(|_| !is_new || is_gone) {
                        priors.insert(&*item.key, (item, key));
                        old_place += 1;
                    }
                    if place < new.len() && !is_gone {
                        posts.push((&new[place], new[..place].last(), key));
                        place += 1;
                    }
                    continue;
                }
                (old_place, place) = (old_place + 1, place + 1);
            }
        }

        let mut puts = Vec::new();
        for (post, after, key) in posts {
            let prior = priors.remove(&*post.key);
            if prior.is_none_or(|(prior, _)| !Arc::ptr_eq(prior, post) && prior.row != post.row) {
                let has_moved = prior
                    .is_none_or(|(prior, its_key)| prior.place != post.place || its_key != key);
                let prior = prior.map(|(prior, _)| prior.clone());
                puts.push(Put { prior, post: post.clone(), after: after.cloned(), has_moved });
            }
        }
        Delta { gone: priors.into_values().map(|(item, _)| item.clone()).collect(), puts }
    }

    pub fn is_empty(&self) -> bool {
        self.gone.is_empty() && self.puts.is_empty()
    }

    /// The rows that it takes away, with -1, and those that it brings, with 1.
    pub fn signed_items(&self) -> impl Iterator<Item = (&Arc<Item>, i64)> {
        let priors = self.gone.iter().chain(self.puts.iter().filter_map(|put| put.prior.as_ref()));
        priors.map(|item| (item, -1)).chain(self.puts.iter().map(|put| (&put.post, 1)))
    }

    pub fn memory(&self) -> usize {
        self.signed_items().map(|(item, _)| item.memory()).sum()
    }
}
