//! Subsets' rows, as the server's messages leave them. No I/O.

use crate::Bookmark;
use pgwake_protocol::{Change, ChangeKind, Lsn, ResetReason, Response, Resume, Row, SubsetId};
use std::collections::{BTreeMap, HashMap};

#[derive(Default)]
pub struct Replica {
    bookmark: Bookmark,
    subsets: HashMap<SubsetId, Rows>,
    /// What takes effect at the `READY` that names the subset.
    loading: HashMap<SubsetId, Load>,
    /// Of a transaction that has yet to end.
    parts: Vec<Change>,
}

#[derive(Default)]
struct Rows {
    key: Vec<String>,
    by_key: BTreeMap<Key, Row>,
}

/// The JSON of each key column.
type Key = Vec<String>;

#[derive(Default)]
struct Load {
    key: Vec<String>,
    is_from_nothing: bool,
    /// `None` for a row that is gone.
    rows: BTreeMap<Key, Option<Row>>,
}

fn key_of(columns: &[String], row: &Row) -> Key {
    columns.iter().map(|name| row.get(name).map_or("", |json| json.get()).to_owned()).collect()
}

impl Replica {
    /// `None` before the first `READY`.
    pub fn position(&self) -> Option<Lsn> {
        self.bookmark.position
    }

    /// Exactly Postgres's rows at the position. `None` unless the subset is live.
    pub fn rows(&self, subset: &SubsetId) -> Option<impl Iterator<Item = &Row> + use<'_>> {
        let rows = self.subsets.get(subset).filter(|_| self.bookmark.handles.contains_key(subset));
        rows.map(|rows| rows.by_key.values())
    }

    /// Drops what the last connection left unfinished, and gives the `from` of the next.
    pub fn resume(&mut self) -> Option<Resume> {
        (self.loading, self.parts) = Default::default();
        self.bookmark.resume()
    }

    /// Returns whether the position has been stated.
    pub fn apply(&mut self, response: Response) -> serde_json::Result<bool> {
        self.bookmark.note(&response);
        match response {
            Response::Reset(reset) => {
                if reset.reason == ResetReason::History {
                    self.bookmark.last = None;
                }
                self.bookmark.handles.remove(&reset.subset);
                let load = Load { key: reset.key, is_from_nothing: true, ..Load::default() };
                self.loading.insert(reset.subset, load);
            }
            Response::Snapshot(snapshot) => {
                self.bookmark.handles.remove(&snapshot.subset);
                let key = self.subsets.get(&snapshot.subset).map(|held| held.key.clone());
                let load = self.loading.entry(snapshot.subset);
                let Load { key, rows, .. } =
                    load.or_insert(Load { key: key.unwrap_or_default(), ..Load::default() });
                rows.extend(snapshot.gone.iter().map(|row| (key_of(key, row), None)));
                rows.extend(snapshot.rows.into_iter().map(|row| (key_of(key, &row), Some(row))));
            }
            Response::Ready(ready) => {
                for (id, load) in self.loading.extract_if(|id, _| ready.handles.contains_key(id)) {
                    self.subsets.entry(id).or_default().take_in(load);
                }
                self.subsets.retain(|id, _| {
                    ready.handles.contains_key(id) || self.loading.contains_key(id)
                });
                return Ok(true);
            }
            Response::Txn(txn) => {
                self.parts.extend(txn.changes);
                if !txn.more {
                    std::mem::take(&mut self.parts)
                        .into_iter()
                        .try_for_each(|change| self.change(change))?;
                }
                return Ok(!txn.more);
            }
            Response::Progress { .. } => return Ok(true),
            Response::Error(report) => {
                report
                    .subset
                    .iter()
                    .for_each(|id| drop((self.subsets.remove(id), self.loading.remove(id))));
            }
            _ => {}
        }
        Ok(false)
    }

    fn change(
        &mut self,
        Change { kind, table, subset, prior, post, .. }: Change,
    ) -> serde_json::Result<()> {
        let Some(Rows { key, by_key }) = self.subsets.get_mut(&subset.unwrap_or(SubsetId(table.0)))
        else {
            return Ok(());
        };
        if kind == ChangeKind::Truncate {
            by_key.clear();
        }
        if let Some(prior) = prior {
            by_key.remove(&key_of(key, &serde_json::from_str(prior.get())?));
        }
        if let Some(post) = post {
            let row = serde_json::from_str(post.get())?;
            by_key.insert(key_of(key, &row), row);
        }
        Ok(())
    }
}

impl Rows {
    fn take_in(&mut self, Load { key, is_from_nothing, rows }: Load) {
        if is_from_nothing {
            *self = Rows { key, by_key: BTreeMap::new() };
        }
        for (key, row) in rows {
            match row {
                Some(row) => self.by_key.insert(key, row),
                None => self.by_key.remove(&key),
            };
        }
    }
}
