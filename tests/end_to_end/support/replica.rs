use super::{Postgres, SECRET, Sidecar, TIMEOUT, in_order};
use pgwake::client::Socket;
use serde_json::{Map, Value, json};
use std::collections::{BTreeMap, HashMap};

type Rows = BTreeMap<String, Value>;

pub fn new_id() -> Value {
    json!(uuid::Uuid::new_v4())
}

pub fn token_signed_with(secret: &str, mut claims: Value) -> String {
    claims
        .as_object_mut()
        .unwrap()
        .entry("exp")
        .or_insert(json!(jsonwebtoken::get_current_timestamp() + 3600));
    let key = jsonwebtoken::EncodingKey::from_secret(secret.as_bytes()).unwrap();
    jsonwebtoken::encode(&Default::default(), &claims, &key).unwrap()
}

pub fn token(claims: Value) -> String {
    token_signed_with(SECRET, claims)
}

pub fn insert(table: &str, post: Value) -> Value {
    json!({"type": "INSERT", "table": table, "post": post})
}

pub fn update(table: &str, prior: &Value, changed: Value) -> Value {
    let mut post = merged(prior, changed);
    post["prvTxnId"] = prior["curTxnId"].clone();
    json!({"type": "UPDATE", "table": table, "prior": prior, "post": post})
}

pub fn delete(table: &str, prior: &Value) -> Value {
    json!({"type": "DELETE", "table": table, "prior": prior})
}

pub fn merged(object: &Value, more: Value) -> Value {
    let mut fields = object.as_object().unwrap().clone();
    fields.extend(more.as_object().unwrap().clone());
    fields.into()
}

impl Sidecar {
    pub async fn visitor(&self) -> Replica {
        Replica::connect(self.url(), None).await
    }

    pub async fn member(&self, name: &str) -> Replica {
        Replica::connect(self.url(), Some(token(json!({"sub": name})))).await
    }

    /// A visitor who has loaded every table.
    pub async fn subscriber(&self) -> Replica {
        self.visitor().await.subscribed(json!({})).await
    }
}

/// Keeps its subsets' rows, and panics on any message that breaks the protocol.
pub struct Replica {
    pub client: Socket,
    pub lsn: u64,
    pub handles: Map<String, Value>,
    pub live: HashMap<String, Rows>,
    /// Each message's payload, with its `type` added.
    pub messages: Vec<Value>,
    pub frames: Vec<String>,
    /// Checked at every position.
    pub invariant: fn(&Replica),
    pub keeps_a_trail: bool,
    /// The rows of the live subsets at each position.
    pub trail: Vec<HashMap<String, Vec<Value>>>,
    loading: HashMap<String, Rows>,
    keys: HashMap<String, Value>,
    /// The keys of ordered subsets, with some that have gone.
    orders: HashMap<String, Vec<String>>,
    parts: Vec<Value>,
    request: Value,
    url: String,
    pub token: Option<String>,
}

impl Replica {
    pub async fn connect(url: String, token: Option<String>) -> Replica {
        Replica {
            client: Socket::connect(&url, token.as_deref()).await.unwrap(),
            lsn: 0,
            handles: Map::new(),
            live: HashMap::new(),
            messages: Vec::new(),
            frames: Vec::new(),
            invariant: |_| {},
            keeps_a_trail: false,
            trail: Vec::new(),
            loading: HashMap::new(),
            keys: HashMap::new(),
            orders: HashMap::new(),
            parts: Vec::new(),
            request: json!({}),
            url,
            token,
        }
    }

    pub async fn send(&mut self, kind: &str, payload: Value) {
        self.client
            .send_frame(json!({"type": kind, "payload": payload}).to_string())
            .await
            .unwrap();
    }

    pub async fn subscribed(mut self, request: Value) -> Replica {
        self.subscribe(request).await;
        self
    }

    pub async fn subscribe(&mut self, request: Value) {
        let reference = new_id();
        self.send("SUBSCRIBE", merged(&request, json!({"ref": reference}))).await;
        self.request = request;
        while self.until("READY").await["ref"] != reference {}
    }

    /// For its next connection.
    pub fn turn_to(&mut self, instance: &Sidecar) {
        self.url = instance.url();
    }

    pub async fn reconnect(&mut self) {
        self.client = Socket::connect(&self.url, self.token.as_deref()).await.unwrap();
        (self.loading, self.parts) = Default::default();
    }

    /// Reads no answer. Returns the `ref` of the `READY` to come.
    pub async fn ask_for(&mut self, subsets: Vec<Value>, resumes: bool) -> Value {
        let from = resumes.then(|| json!({"lsn": self.lsn, "handles": self.handles}));
        if resumes {
            self.reconnect().await;
        }
        let reference = new_id();
        self.send("SUBSCRIBE", json!({"subsets": subsets, "ref": reference, "from": from})).await;
        reference
    }

    pub fn copy_subset(&mut self, from: &str, to: &str) {
        self.live.insert(to.into(), self.live[from].clone());
        self.keys.insert(to.into(), self.keys[from].clone());
    }

    pub async fn resume(&mut self) {
        self.resume_with(json!({})).await;
    }

    /// Reconnects, with more fields in `from`.
    pub async fn resume_with(&mut self, more: Value) {
        self.reconnect().await;
        let from = merged(&json!({"lsn": self.lsn, "handles": self.handles}), more);
        self.subscribe(merged(&self.request, json!({"from": from}))).await;
    }

    /// Resumes as real clients do, with its last transaction, and again if the server sends it away.
    pub async fn recover(&mut self) {
        let deadline = std::time::Instant::now() + TIMEOUT;
        loop {
            assert!(std::time::Instant::now() < deadline, "{:?}", self.all("ERROR").last());
            self.reconnect().await;
            let last = self.all("TXN").into_iter().rfind(|txn| txn["more"] != true);
            let last = last.map(|txn| json!({"lsn": txn["lsn"], "time": txn["time"]}));
            let from = json!({"lsn": self.lsn, "handles": self.handles, "last": last});
            self.send("SUBSCRIBE", merged(&self.request, json!({"from": from, "ref": 1}))).await;
            while let Some(message) = self.read().await {
                if message["ref"] == 1 {
                    return;
                }
            }
        }
    }

    /// The error with which the connection ends.
    pub async fn farewell(&mut self) -> Value {
        while self.read().await.is_some() {}
        let last = self.messages.last().cloned().unwrap_or_default();
        assert!(last["type"] == "ERROR" && last["subset"].is_null(), "{last}");
        last
    }

    pub async fn write(&mut self, changes: &[Value]) -> Value {
        self.write_as(json!({"id": new_id(), "changes": changes})).await
    }

    pub async fn write_as(&mut self, payload: Value) -> Value {
        self.send("TXN", payload.clone()).await;
        let answer = self.answer().await;
        assert_eq!(answer["id"], payload["id"]);
        answer
    }

    pub async fn accepted(&mut self, changes: &[Value]) -> Value {
        let answer = self.write(changes).await;
        assert_eq!(answer["type"], "TXN_ACCEPTED", "{answer}");
        answer
    }

    pub async fn answer(&mut self) -> Value {
        self.until("TXN_ACCEPTED TXN_REJECTED TXN_UNKNOWN").await
    }

    /// `kinds` is a list with spaces.
    pub async fn until(&mut self, kinds: &str) -> Value {
        let deadline = std::time::Instant::now() + TIMEOUT;
        loop {
            assert!(std::time::Instant::now() < deadline, "no {kinds} came");
            let message = self.read().await.expect("the connection closed");
            if kinds.split(' ').any(|kind| message["type"] == kind) {
                return message;
            }
            assert!(message["type"] != "ERROR" || message["subset"].is_string(), "{message}");
        }
    }

    /// Reads until the subset has the rows that the table of the same name has now.
    pub async fn converge(&mut self, db: &Postgres, table: &str) {
        self.converge_on(table, db.rows(table).await).await;
    }

    pub async fn converge_on(&mut self, subset: &str, expected: Vec<Value>) {
        let deadline = std::time::Instant::now() + TIMEOUT;
        while !self.parts.is_empty()
            || self.loading.contains_key(subset)
            || self.rows(subset) != expected
        {
            if std::time::Instant::now() > deadline {
                panic!("{subset} is still loading, or {:?} is not {expected:?}", self.rows(subset));
            }
            self.until("TXN READY PROGRESS").await;
        }
    }

    pub fn rows(&self, subset: &str) -> Vec<Value> {
        let rows =
            self.live.get(subset).unwrap_or_else(|| panic!("no {subset}: {:?}", self.all("ERROR")));
        in_order(rows.values().cloned())
    }

    /// Each parent's rows are in the order that the server gave them.
    pub fn ordered(&self, subset: &str) -> Vec<Value> {
        let Some(order) = self.orders.get(subset) else { return self.rows(subset) };
        let rows =
            Vec::from_iter(order.iter().filter_map(|key| self.live[subset].get(key).cloned()));
        assert_eq!(rows.len(), self.live[subset].len(), "a row of {subset} has no place");
        rows
    }

    fn place(&mut self, subset: &str, row: &Value, after: &Value) {
        let (order, columns) = (self.orders.entry(subset.into()).or_default(), &self.keys[subset]);
        let own = key(columns, row);
        order.retain(|other| *other != own);
        let follows = |after: String| {
            1 + order.iter().position(|key| *key == after).expect("it follows no row")
        };
        order.insert(if after.is_null() { 0 } else { follows(key(columns, after)) }, own);
    }

    pub fn all(&self, kind: &str) -> Vec<Value> {
        self.messages.iter().filter(|message| message["type"] == kind).cloned().collect()
    }

    pub fn resets(&self) -> Vec<String> {
        self.all("RESET").iter().map(|reset| reset["reason"].as_str().unwrap().into()).collect()
    }

    /// The code of each subset's error.
    pub fn errors(&self) -> Value {
        self.all("ERROR")
            .iter()
            .map(|error| (error["subset"].as_str().unwrap_or_default(), error["code"].clone()))
            .collect()
    }

    pub fn error(&self, subset: &str) -> Value {
        let error = self.all("ERROR").into_iter().find(|error| error["subset"] == subset);
        error.unwrap_or_else(|| panic!("{subset} was not refused"))
    }

    pub async fn until_heard(&mut self, text: &str) {
        while !self.heard(text) {
            self.until("TXN READY").await;
        }
    }

    pub fn heard(&self, text: &str) -> bool {
        self.frames.iter().any(|frame| frame.contains(text))
    }

    /// `None` once the connection has closed.
    pub async fn read(&mut self) -> Option<Value> {
        let frame = tokio::time::timeout(TIMEOUT, self.client.receive_frame())
            .await
            .expect("no message")
            .ok()?;
        let envelope: Value = serde_json::from_str(&frame).unwrap();
        let message = merged(&envelope["payload"], json!({"type": envelope["type"]}));
        self.frames.push(frame.to_string());
        self.messages.push(message.clone());
        self.apply(&message);
        Some(message)
    }

    fn apply(&mut self, message: &Value) {
        let subset = message["subset"].as_str().unwrap_or_default().to_owned();
        let list = |field: &str| message[field].as_array().cloned().unwrap_or_default();
        match message["type"].as_str().unwrap() {
            "RESET" => {
                self.keys.insert(subset.clone(), message["key"].clone());
                self.handles.remove(&subset);
                self.loading.insert(subset, Rows::new());
                self.lsn = if message["reason"] == "history" { 0 } else { self.lsn };
            }
            "SNAPSHOT" | "ALTER" => {
                self.handles.remove(&subset);
                let columns = &self.keys[&subset];
                let rows = self
                    .loading
                    .entry(subset.clone())
                    .or_insert_with(|| self.live[&subset].clone());
                if let Some(fill) = message.get("fill") {
                    rows.values_mut().for_each(|row| *row = merged(row, fill.clone()));
                }
                list("gone").iter().for_each(|row| drop(rows.remove(&key(columns, row))));
                rows.extend(list("rows").into_iter().map(|row| (key(columns, &row), row)));
                for (row, after) in list("rows").iter().zip(list("after")) {
                    self.place(&subset, row, &after);
                }
            }
            "READY" => {
                if self.request["add"].is_null() {
                    self.handles.clear();
                }
                self.handles.extend(message["handles"].as_object().unwrap().clone());
                self.live
                    .extend(self.loading.extract_if(|subset, _| self.handles.contains_key(subset)));
                self.live.retain(|subset, _| self.handles.contains_key(subset));
                self.move_to(message);
            }
            "PROGRESS" => self.move_to(message),
            "ERROR" => drop((
                self.live.remove(&subset),
                self.loading.remove(&subset),
                self.handles.remove(&subset),
            )),
            "TXN" => {
                assert!(message["lsn"].as_u64().unwrap() > self.lsn, "a TXN did not move forward");
                assert!(!list("changes").is_empty() || !self.parts.is_empty());
                self.parts.extend(list("changes"));
                if message["more"] != true {
                    std::mem::take(&mut self.parts)
                        .iter()
                        .for_each(|change| self.apply_change(change));
                    self.move_to(message);
                }
            }
            _ => {}
        }
        assert!(self.parts.is_empty() || message["type"] == "TXN", "{message} came between parts");
    }

    fn move_to(&mut self, message: &Value) {
        let before = std::mem::replace(&mut self.lsn, message["lsn"].as_u64().unwrap());
        assert!(before <= self.lsn, "the position went back");
        if self.keeps_a_trail {
            let live = self.handles.keys().map(|subset| (subset.clone(), self.rows(subset)));
            self.trail.push(live.collect());
        }
        if self.loading.is_empty() {
            (self.invariant)(self);
        }
    }

    fn apply_change(&mut self, change: &Value) {
        let subset = change.get("subset").unwrap_or(&change["table"]).as_str().unwrap();
        assert!(!self.loading.contains_key(subset), "a TXN mentions a subset that is loading");
        let is_replay =
            self.request["from"].is_object() && self.request["from"]["handles"].is_null();
        let (rows, columns) =
            (self.live.get_mut(subset).expect("no such subset"), &self.keys[subset]);
        if is_replay || self.request["snapshot"] == false {
            return;
        }
        if change["type"] == "TRUNCATE" {
            rows.clear();
        }
        if let Some(patched) = change.get("key") {
            let prior = rows.remove(&key(columns, patched)).expect("a patch names a row not held");
            let post = change.get("set").map(|set| merged(&prior, set.clone()));
            rows.extend(post.map(|post| (key(columns, &post), post)));
        }
        if let Some(prior) = change.get("prior") {
            assert_eq!(
                rows.remove(&key(columns, prior)).as_ref(),
                Some(prior),
                "prior is not the row held"
            );
        }
        if let Some(post) = change.get("post") {
            assert_eq!(rows.insert(key(columns, post), post.clone()), None, "a row arrived twice");
        }
        if let Some(after) = change.get("after") {
            self.place(subset, change.get("post").unwrap_or(&change["key"]), after);
        }
    }
}

fn key(columns: &Value, row: &Value) -> String {
    columns
        .as_array()
        .unwrap()
        .iter()
        .map(|name| row[name.as_str().unwrap()].clone())
        .collect::<Value>()
        .to_string()
}
