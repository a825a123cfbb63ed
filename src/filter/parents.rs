//! Rows that a filter looks up by key without holding them all, as a comment's policy looks up its
//! issue. Whoever evaluates such a filter brings the parents that its rows name.

use super::index::Interest;
use super::index_keys::IndexKeys;
use super::probe::{KeyProbes, Probe};
use super::set::Key;
use super::value::{Fault, Fuel, Value};
use crate::digest::identity_of;
use crate::log::{Commit, Cut, Projection, Row, RowBuf};
use crate::protocol::Lsn;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// Some columns of a table's rows, by a key. It depends on no user, so all share what it finds.
#[derive(Debug)]
pub struct KeyedRows {
    pub id: u128,
    pub projection: Projection,
    pub key: KeyProbes,
}

/// From a row to its parent.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Join {
    pub sought: KeyProbes,
    pub parent: KeyedRows,
}

/// From a row to its parent, that one's parent, and so on.
pub type Path = Vec<Arc<Join>>;

/// A value of a row, or of the row that a path leads to.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Route {
    pub path: Path,
    pub probe: Probe,
}

/// The rows that have had one key since some position.
#[derive(Clone)]
pub struct History {
    pub since: Lsn,
    /// In the order of their bytes.
    versions: Vec<Version>,
}

#[derive(Clone)]
struct Version {
    row: RowBuf,
    /// How many such rows there were at first, and what each transaction added to that.
    count: i64,
    changes: Vec<(Commit, i64)>,
}

pub type Histories = HashMap<Key, Arc<History>>;

#[derive(Clone, Default)]
pub struct Parents(Vec<(u128, Arc<Histories>)>);

/// Parents as they are at one moment.
#[derive(Clone, Copy)]
pub struct ParentsAt<'a>(pub &'a Parents, pub &'a Cut);

impl KeyedRows {
    /// In the changes to rows with these keys, and perhaps in some more.
    pub fn interest<'k>(&self, keys: impl Iterator<Item = &'k Key>) -> Arc<Interest> {
        let of_first = |probe: &Probe| IndexKeys::of(probe.clone(), keys.map(|key| key[0].clone()));
        let keys = self.key.0.first().map_or(IndexKeys::Everything, of_first);
        Interest::new(self.projection.table.oid, keys).into()
    }

    pub fn new(projection: Projection, key: KeyProbes) -> KeyedRows {
        KeyedRows { id: identity_of(&(&projection, &key)), projection, key }
    }
}

impl PartialEq for KeyedRows {
    fn eq(&self, other: &KeyedRows) -> bool {
        self.id == other.id
    }
}

impl Eq for KeyedRows {}

impl Hash for KeyedRows {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.id.hash(hasher);
    }
}

impl From<Probe> for Route {
    fn from(probe: Probe) -> Route {
        Route { path: Path::new(), probe }
    }
}

impl Route {
    /// Visits its values in each version of the parents. Fails if one of those is missing.
    pub fn read(
        &self,
        row: Row<'_>,
        parents: &Parents,
        bytes: &Fuel,
        mut visit: impl FnMut(Value),
    ) -> Result<(), Fault> {
        if self.path.is_empty() {
            return self.probe.read(row, bytes, visit);
        }
        let rows = parents.follow(&self.path, row)?;
        rows.into_iter().try_for_each(|row| self.probe.read(row, bytes, &mut visit))
    }
}

impl History {
    pub fn new(since: Lsn, mut rows: Vec<RowBuf>) -> History {
        rows.sort_unstable();
        let mut versions = Vec::<Version>::with_capacity(rows.len());
        for row in rows {
            match versions.last_mut().filter(|last| last.row == row) {
                Some(last) => last.count += 1,
                None => versions.push(Version { row, count: 1, changes: Vec::new() }),
            }
        }
        History { since, versions }
    }

    pub fn note(&mut self, commit: &Commit, row: RowBuf, sign: i64) {
        let place = self.versions.binary_search_by(|version| version.row.cmp(&row));
        let place = place.unwrap_or_else(|place| {
            self.versions.insert(place, Version { row, count: 0, changes: Vec::new() });
            place
        });
        self.versions[place].changes.push((*commit, sign));
    }

    /// Those that it has at each of the cuts.
    pub fn rows_at<'h, const N: usize>(
        &'h self,
        cuts: [&'h Cut; N],
    ) -> impl Iterator<Item = &'h RowBuf> {
        self.versions.iter().flat_map(move |version| {
            let count_at = |cut: &Cut| {
                let included = version.changes.iter().filter(|(commit, _)| cut.includes(commit));
                version.count + included.map(|(_, sign)| sign).sum::<i64>()
            };
            let count = cuts.map(count_at).into_iter().min().unwrap_or(0);
            std::iter::repeat_n(&version.row, count.max(0) as usize)
        })
    }

    pub fn every_row(&self) -> impl Iterator<Item = Row<'_>> {
        self.versions.iter().map(|version| version.row.row())
    }
}

impl Parents {
    pub fn add(&mut self, rows: &KeyedRows, histories: Arc<Histories>) {
        self.0.push((rows.id, histories));
    }

    pub fn extend(&mut self, more: &Parents) {
        self.0.extend_from_slice(&more.0);
    }

    pub fn memory(&self) -> usize {
        let histories = self.0.iter().flat_map(|(_, histories)| histories.values());
        let rows = |history: &Arc<History>| {
            history.versions.iter().map(|version| version.row.memory()).sum::<usize>()
        };
        histories.map(|history| size_of::<(Key, History)>() + rows(history)).sum()
    }

    pub(super) fn covers(&self, path: &Path) -> bool {
        path.iter().all(|join| self.0.iter().any(|(id, _)| *id == join.parent.id))
    }

    fn history(&self, rows: &KeyedRows, key: &[Value]) -> Result<&History, Fault> {
        let mut fitting = self.0.iter().filter(|(id, _)| *id == rows.id);
        fitting.find_map(|(_, histories)| histories.get(key)).map(Arc::as_ref).ok_or(Fault)
    }

    fn follow<'a>(&'a self, path: &Path, row: Row<'a>) -> Result<Vec<Row<'a>>, Fault> {
        let mut rows = vec![row];
        for join in path {
            for row in std::mem::take(&mut rows) {
                if let Some(key) = join.sought.read(row)? {
                    rows.extend(self.history(&join.parent, &key)?.every_row());
                }
            }
        }
        Ok(rows)
    }
}

impl<'a> ParentsAt<'a> {
    /// Any lookup of a parent is then a [`Fault`].
    pub fn none() -> ParentsAt<'static> {
        static NONE: (Parents, Cut) = (Parents(Vec::new()), Cut::at(Lsn(0)));
        ParentsAt(&NONE.0, &NONE.1)
    }

    pub(super) fn rows(self, join: &Join, key: &[Value]) -> Result<Vec<Row<'a>>, Fault> {
        if key.contains(&Value::Null) {
            return Ok(Vec::new());
        }
        Ok(self.0.history(&join.parent, key)?.rows_at([self.1]).map(RowBuf::row).collect())
    }
}
