//! The rows that a subquery can find, by key. A set is immutable. Its next version shares all but
//! the keys that changed, and equal sets are one in memory.

use super::value::Value;
use crate::digest::identity_of;
use crate::log::{Row, RowBuf};
use crate::protocol::{MAX_SET_BYTES, MAX_SET_ROWS};
use parking_lot::Mutex;
use rpds::HashTrieMapSync;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Weak};

pub type Key = Box<[Value]>;
/// A row's key, and the fields of it that lookups read.
pub type Entry = (Key, RowBuf);

static SHARED: LazyLock<Mutex<HashMap<u128, Weak<Members>>>> = LazyLock::new(Default::default);

#[derive(Clone, Default)]
pub struct Set(Arc<Members>);

#[derive(Default)]
struct Members {
    /// Each list is sorted, and says how many of the table's rows come to each entry.
    by_key: HashTrieMapSync<Key, Vec<(RowBuf, i64)>>,
    size: Size,
    /// Sums of the entries' hashes: times their counts, and once each.
    content: u128,
    presence: u128,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Size {
    pub entries: usize,
    pub bytes: usize,
}

/// Rows to add to a set, or with negative counts to take from it.
#[derive(Default)]
pub struct Delta {
    counts: HashMap<Entry, i64>,
    pub size: Size,
}

/// Where lookups may find something else in a set than before.
#[derive(Default)]
pub struct ChangedKeys {
    pub keys: Vec<Key>,
    pub has_losses: bool,
}

impl Size {
    /// Long values count as further entries, by about what an entry takes besides its values.
    pub fn weight(self) -> usize {
        self.entries + self.bytes / 128
    }

    pub fn is_too_large(self) -> bool {
        self.entries > MAX_SET_ROWS || self.bytes > MAX_SET_BYTES
    }

    fn add(&mut self, key: &Key, kept: &RowBuf, sign: isize) {
        let bytes = kept.row().json_bytes() + key.iter().map(Value::text_len).sum::<usize>();
        self.entries = self.entries.saturating_add_signed(sign);
        self.bytes = self.bytes.saturating_add_signed(sign * bytes as isize);
    }
}

impl Delta {
    pub fn add(&mut self, entry: Option<Entry>, times: i64) {
        let Some(entry) = entry else { return };
        let before = self.counts.remove(&entry).unwrap_or(0);
        let after = before + times;
        self.size.add(&entry.0, &entry.1, isize::from(after != 0) - isize::from(before != 0));
        if after != 0 {
            self.counts.insert(entry, after);
        }
    }

    pub fn changed_keys(&self) -> ChangedKeys {
        let keys: HashSet<&Key> = self.counts.keys().map(|(key, _)| key).collect();
        let has_losses = self.counts.values().any(|count| *count < 0);
        ChangedKeys { keys: keys.into_iter().cloned().collect(), has_losses }
    }
}

impl Set {
    pub fn size(&self) -> Size {
        self.0.size
    }

    /// The same for two sets in which every lookup finds the same.
    pub fn identity(&self) -> u128 {
        self.0.presence
    }

    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.by_key.keys()
    }

    pub fn rows(&self, key: &[Value]) -> impl Iterator<Item = Row<'_>> {
        self.entries(key).iter().map(|(kept, _)| kept.row())
    }

    /// Looks only under `keys`, which must each come once.
    pub fn changes_to<'k>(&self, later: &Set, keys: impl Iterator<Item = &'k Key>) -> ChangedKeys {
        let has_more = |own: &Set, other: &Set, key: &Key| {
            let theirs = other.entries(key);
            let is_missing = |kept| theirs.binary_search_by(|(other, _)| other.cmp(kept)).is_err();
            own.entries(key).iter().any(|(kept, _)| is_missing(kept))
        };
        let mut changed = ChangedKeys::default();
        for key in keys {
            let has_losses = has_more(self, later, key);
            if has_losses || has_more(later, self, key) {
                changed.keys.push(key.clone());
                changed.has_losses |= has_losses;
            }
        }
        changed
    }

    pub fn with(&self, delta: &Delta) -> Set {
        if delta.counts.is_empty() {
            return self.clone();
        }
        let weighted = delta.counts.iter();
        let weighted =
            weighted.map(|(entry, count)| identity_of(entry).wrapping_mul(*count as u128));
        let content = weighted.fold(self.0.content, u128::wrapping_add);
        let shared = SHARED.lock().get(&content).and_then(Weak::upgrade);
        if let Some(members) = shared {
            return Set(members);
        }
        let mut changes: HashMap<&Key, Vec<(RowBuf, i64)>> = HashMap::new();
        for ((key, kept), count) in &delta.counts {
            changes.entry(key).or_default().push((kept.clone(), *count));
        }
        let mut members = Members { by_key: self.0.by_key.clone(), content, ..*self.0 };
        for (key, changes) in changes {
            members.merge(key, self.entries(key), changes);
        }
        let members = Arc::new(members);
        SHARED.lock().insert(content, Arc::downgrade(&members));
        Set(members)
    }

    fn entries(&self, key: &[Value]) -> &[(RowBuf, i64)] {
        self.0.by_key.get(key).map_or(&[], Vec::as_slice)
    }
}

impl Members {
    fn merge(&mut self, key: &Key, before: &[(RowBuf, i64)], mut entries: Vec<(RowBuf, i64)>) {
        self.note(key, before, -1);
        entries.extend_from_slice(before);
        entries.sort();
        entries.dedup_by(|(kept, count), (same, total)| {
            *total += if kept == same { *count } else { 0 };
            kept == same
        });
        entries.retain(|(_, count)| *count > 0);
        entries.shrink_to_fit();
        self.note(key, &entries, 1);
        if entries.is_empty() {
            self.by_key.remove_mut(key);
        } else {
            self.by_key.insert_mut(key.clone(), entries);
        }
    }

    fn note(&mut self, key: &Key, entries: &[(RowBuf, i64)], sign: isize) {
        for (kept, _) in entries {
            let hash = identity_of(&(key, kept));
            self.presence = self.presence.wrapping_add(hash.wrapping_mul(sign as u128));
            self.size.add(key, kept, sign);
        }
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        let mut shared = SHARED.lock();
        if shared.get(&self.content).is_some_and(|members| members.strong_count() == 0) {
            shared.remove(&self.content);
        }
    }
}
