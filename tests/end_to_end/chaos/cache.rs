//! What a client keeps across connections. Turns messages into sightings to check. No I/O.

use super::model::{Lsn, Row, Shape, Subset, User};
use crate::support::*;
use serde_json::Map;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub type Rows = Arc<BTreeMap<i64, Row>>;

/// The live subsets at one position.
pub struct Sighting {
    pub user: &'static User,
    /// The type of the message that gave the position.
    pub kind: String,
    pub lsn: Lsn,
    pub xid: Option<u64>,
    /// The barrier of the last `SUBSCRIBE` that was answered.
    pub barrier: Lsn,
    pub live: HashMap<&'static str, Rows>,
    /// Those whose loads ended here.
    pub resets: Vec<Reset>,
}

#[derive(Debug)]
pub struct Reset {
    pub subset: &'static str,
    pub reason: String,
    /// The client's position when it came.
    pub position: Lsn,
    /// The barrier of the connection's first `SUBSCRIBE`.
    pub barrier: Lsn,
    pub stage: Stage,
}

/// How far a subset has come on this connection.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    WithoutHandle,
    /// The last connection ended while its screen was catching up, which leaves it no handle.
    CutOff,
    Resuming {
        from: Lsn,
    },
    /// It has had a `RESET`, and no rows since.
    Emptied,
    /// Its rows are those of this position, while the connection goes on.
    Loading {
        from: Lsn,
    },
    Live,
}

pub struct Cache {
    user: &'static User,
    pub position: Lsn,
    pub live: HashMap<&'static str, Rows>,
    loading: HashMap<&'static str, Rows>,
    stages: HashMap<&'static str, Stage>,
    handles: Map<String, Value>,
    last: Option<Value>,
    parts: Vec<Value>,
    resets: Vec<Reset>,
    first_barrier: Lsn,
    answered_barrier: Lsn,
}

fn key(subset: &Subset, row: &Value) -> i64 {
    row[subset.key_column()].as_i64().unwrap()
}

impl Cache {
    pub fn new(user: &'static User) -> Cache {
        Cache {
            user,
            position: 0,
            live: HashMap::new(),
            loading: HashMap::new(),
            stages: HashMap::new(),
            handles: Map::new(),
            last: None,
            parts: Vec::new(),
            resets: Vec::new(),
            first_barrier: 0,
            answered_barrier: 0,
        }
    }

    pub fn forget_rows(&mut self) {
        (self.live, self.handles) = Default::default();
    }

    pub fn request(&self, barrier: Lsn) -> Value {
        let subsets = Vec::from_iter(self.user.subsets.iter().map(|subset| subset.request()));
        json!({"subsets": subsets, "ref": barrier})
    }

    /// Drops what the last connection left unfinished, and returns the next one's first request.
    pub fn resume(&mut self, barrier: Lsn) -> Value {
        (self.loading, self.parts) = Default::default();
        self.first_barrier = barrier;
        for subset in self.user.subsets {
            let was_unfinished = matches!(
                self.stages.get(subset.id),
                Some(Stage::Loading { .. } | Stage::Emptied | Stage::CutOff)
            );
            let stage = match self.handles.contains_key(subset.id) {
                true => Stage::Resuming { from: self.position },
                false if was_unfinished && !matches!(subset.shape, Shape::Plain) => Stage::CutOff,
                false => Stage::WithoutHandle,
            };
            self.stages.insert(subset.id, stage);
        }
        let mut request = self.request(barrier);
        if self.position > 0 {
            request["from"] =
                json!({"lsn": self.position, "handles": self.handles, "last": self.last});
        }
        request
    }

    pub fn apply(&mut self, kind: &str, message: &Value) -> Option<Sighting> {
        assert!(self.parts.is_empty() || kind == "TXN", "{kind} came between parts");
        let list = |field: &str| message[field].as_array().into_iter().flatten();
        match kind {
            "RESET" => {
                let subset = self.subset(&message["subset"]).id;
                self.resets.push(Reset {
                    subset,
                    reason: message["reason"].as_str().unwrap().into(),
                    position: self.position,
                    barrier: self.first_barrier,
                    stage: self.stages[subset],
                });
                self.live.insert(subset, Rows::default());
                self.start_loading(subset);
                self.stages.insert(subset, Stage::Emptied);
                None
            }
            "SNAPSHOT" => {
                let subset = self.subset(&message["subset"]);
                let rows = Arc::make_mut(self.start_loading(subset.id));
                list("gone").for_each(|row| drop(rows.remove(&key(subset, row))));
                rows.extend(list("rows").map(|row| (key(subset, row), Row::of(row))));
                None
            }
            "READY" => {
                self.handles = message["handles"].as_object().unwrap().clone();
                self.live.extend(self.loading.extract_if(|id, _| self.handles.contains_key(*id)));
                self.live.retain(|id, _| self.handles.contains_key(*id));
                assert_eq!(self.live.len(), self.handles.len(), "a handle came for no rows");
                self.stages.extend(self.live.keys().map(|id| (*id, Stage::Live)));
                if let Some(barrier) = message["ref"].as_u64() {
                    assert_eq!(self.live.len(), self.user.subsets.len(), "a subset is missing");
                    self.answered_barrier = barrier;
                }
                Some(self.move_to(kind, message))
            }
            "TXN" => {
                assert!(
                    message["lsn"].as_u64().unwrap() > self.position,
                    "a TXN did not move forward"
                );
                self.parts.extend(list("changes").cloned());
                (message["more"] != true).then(|| {
                    std::mem::take(&mut self.parts).iter().for_each(|change| self.change(change));
                    self.last = Some(json!({"lsn": message["lsn"], "time": message["time"]}));
                    self.move_to(kind, message)
                })
            }
            "PROGRESS" => Some(self.move_to(kind, message)),
            _ => None,
        }
    }

    fn subset(&self, id: &Value) -> &'static Subset {
        self.user.subsets.iter().find(|subset| id == subset.id).expect("no such subset")
    }

    fn start_loading(&mut self, subset: &'static str) -> &mut Rows {
        self.handles.remove(subset);
        let from = match self.stages[subset] {
            Stage::Resuming { from } | Stage::Loading { from } => from,
            _ => self.position,
        };
        self.stages.insert(subset, Stage::Loading { from });
        self.loading.extend(self.live.remove_entry(subset));
        self.loading.get_mut(subset).expect("a SNAPSHOT amends rows that the client does not have")
    }

    fn change(&mut self, change: &Value) {
        let asked @ Subset { id: subset, .. } =
            self.subset(change.get("subset").unwrap_or(&change["table"]));
        let rows = Arc::make_mut(
            self.live.get_mut(subset).expect("a TXN names a subset that is not live"),
        );
        let name = self.user.name;
        if change["type"] == "TRUNCATE" {
            rows.clear();
        }
        if let Some(prior) = change.get("prior") {
            assert_eq!(
                rows.remove(&key(asked, prior)),
                Some(Row::of(prior)),
                "{name}'s {subset} does not hold the prior row"
            );
        }
        if let Some(post) = change.get("post") {
            assert_eq!(
                rows.insert(key(asked, post), Row::of(post)),
                None,
                "{name}'s {subset} got a row twice"
            );
        }
    }

    fn move_to(&mut self, kind: &str, message: &Value) -> Sighting {
        let lsn = message["lsn"].as_u64().unwrap();
        assert!(
            lsn >= self.position,
            "{}'s position went back from {}: {message}",
            self.user.name,
            self.position
        );
        self.position = lsn;
        Sighting {
            user: self.user,
            kind: kind.into(),
            lsn,
            xid: message["xid"].as_u64(),
            barrier: self.answered_barrier,
            live: self.live.clone(),
            resets: self.resets.extract_if(.., |it| self.live.contains_key(it.subset)).collect(),
        }
    }
}
