//! Three files and Postgres, or MySQL, under random edits, syncs, kills and reloads.
//!
//! Each row has a `birth` for life, and each edit gives it a new `mark`. Parents with keys below 100 are
//! everyone's. The others, and their children, are edited by one device alone, so none of those edits may
//! fail. `PGWAKE_TEST_SEED` and `PGWAKE_TEST_CASES` explore further.

use super::model_server::Server;
use crate::support::*;
use fastrand::Rng;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

const ROWS: &str = "select birth, mark, id as parent, 0 from parent union all select birth, mark, parent, 0 from child
                    union all select birth, mark, parent, name from tag";
const NAMES: [&str; 3] = ["ann", "bob", "cam"];
const STEPS: usize = 150;

type Rows = HashMap<String, Value>;

struct Editor {
    device: Device,
    link: Proxy,
    /// The first of its own keys.
    own: u64,
    /// Each row that it has changed since its last whole sync, or `None` for one that it deleted.
    due: HashMap<String, Option<Value>>,
    seen_marks: HashSet<Value>,
    /// The last audited change that its last whole sync had, and the last conflict that was checked.
    synced_at: Option<u64>,
    checked_conflicts: usize,
}

/// One statement for every database.
fn statement(first_key: u64, rng: &mut Rng) -> String {
    let (key, other, name) = (first_key + rng.u64(..6), first_key + rng.u64(..6), rng.u8(..3));
    let mark = format!("'{}'", String::from_iter((0..12).map(|_| rng.alphanumeric())));
    let child = format!(
        "id = (select * from (select {}(id) from child where parent = {key}) found)",
        rng.choice(["min", "max"]).unwrap()
    );
    let tag = format!("parent = {key} and name = {name}");
    match rng.u8(..20) {
        0..4 => format!("insert into parent (id, birth, mark) values ({key}, {mark}, {mark})"),
        4..6 => format!("update parent set mark = {mark} where id = {key}"),
        6..8 => format!("update parent set mark = {mark}, id = {other} where id = {key}"),
        8 => format!("delete from parent where id = {key}"),
        9..12 => format!(
            "insert into child (parent, birth, mark) select id, {mark}, {mark} from parent where id = {key}"
        ),
        12 => format!("update child set mark = {mark} where {child}"),
        13 => format!(
            "update child set mark = {mark}, parent = {other} where {child} and {other} in (select id from parent)"
        ),
        14 => format!("delete from child where {child}"),
        15..17 => format!(
            "insert into tag (parent, name, birth, mark) select id, {name}, {mark}, {mark} from parent where id = {key}"
        ),
        17..19 => format!("update tag set mark = {mark}, name = {} where {tag}", rng.u8(..3)),
        _ => format!("delete from tag where {tag}"),
    }
}

fn by_birth(rows: Vec<Value>) -> Rows {
    rows.into_iter().map(|row| (row[0].as_str().unwrap().into(), row)).collect()
}

/// As [`ROWS`] gives them.
fn server_rows(tables: &[(&str, Vec<Value>)]) -> Rows {
    let rows = tables.iter().flat_map(|(_, rows)| rows).map(|row| {
        let (parent, name) =
            (row.get("parent").unwrap_or(&row["id"]), row["name"].as_u64().unwrap_or(0));
        json!([row["birth"], row["mark"], parent, name])
    });
    by_birth(rows.collect())
}

impl Editor {
    fn is_own(&self, parent: &Value) -> bool {
        parent.as_u64().is_some_and(|key| key / 100 == self.own / 100)
    }

    fn own_rows(&self, mut rows: Rows) -> Rows {
        rows.retain(|_, row| self.is_own(&row[2]));
        rows
    }

    fn edit(&mut self, rng: &mut Rng) {
        self.device.run("begin immediate");
        let before = by_birth(self.device.query(ROWS));
        for _ in 0..rng.u8(1..12) {
            let first_key = if rng.bool() { self.own } else { 0 };
            if let Err(error) = self.device.db.execute_batch(&statement(first_key, rng)) {
                assert_mentions(&error.to_string(), "UNIQUE");
            }
        }
        let after = by_birth(self.device.query(ROWS));
        // A sync that is under way may have given a parent its new key before its children.
        if self.device.db.execute_batch("commit").is_err() {
            return self.device.run("rollback");
        }
        self.seen_marks.extend(before.values().chain(after.values()).map(|row| row[1].clone()));
        let changed = before
            .keys()
            .chain(after.keys())
            .filter(|birth| before.get(*birth) != after.get(*birth));
        self.due.extend(changed.map(|birth| (birth.clone(), after.get(birth).cloned())));
    }

    async fn interrupted_sync(&mut self, db: &mut Server, rng: &mut Rng) {
        let mut sync = self.device.spawn(&[]);
        tokio::time::sleep(Duration::from_millis(rng.u64(..120))).await;
        let mut has_crashed = false;
        match rng.u8(..3) {
            0 => self.link.cut_after_losing_replies(Duration::from_millis(20)).await,
            1 => self.edit(rng),
            _ => has_crashed = db.crash(rng).await,
        }
        if rng.bool() {
            let _ = sync.start_kill();
        }
        let ended = sync.wait_with_output().await.unwrap();
        assert!(has_crashed || ended.status.code().is_none_or(|code| code == 0), "{ended:?}");
    }

    async fn sync(&mut self, db: &Server) {
        let own = self.own_rows(by_birth(self.device.query(ROWS)));
        // The writes of another's sync that was cut off can still be on their way.
        let user = self.device.user.unwrap();
        let others = |changes: &[Value]| changes.iter().filter(|it| it["author"] != user).count();
        let (tables, changes) = loop {
            let before = others(&db.rows("audit.change").await);
            self.device.sync().await;
            let mut tables = Vec::new();
            for name in ["parent", "child", "tag"] {
                tables.push((name, db.rows(name).await));
            }
            let changes = db.rows("audit.change").await;
            if others(&changes) == before {
                break (tables, changes);
            }
        };
        let server = server_rows(&tables);
        for (name, rows) in tables {
            self.device.assert_has(name, rows);
        }
        assert_eq!(
            self.own_rows(server.clone()),
            own,
            "{:#?}",
            self.device.query("select * from pgwake_conflicts")
        );

        let conflicts = self.device.query(
            "select coalesce(local_row, base_row) ->> 'birth', local_row ->> 'mark', base_row ->> 'birth', code, table_name,
                    coalesce(local_row, base_row) ->> iif(table_name = 'parent', 'id', 'parent'), key from pgwake_conflicts",
        );
        for (birth, row) in self.due.drain() {
            let is_accounted_for = match &row {
                Some(row) => {
                    changes.iter().any(|it| it["new"]["mark"] == row[1])
                        || conflicts.iter().any(|it| it[1] == row[1])
                }
                None => {
                    !server.contains_key(&birth)
                        || conflicts.iter().any(|it| it[2] == birth || it[0] == birth)
                }
            };
            assert!(is_accounted_for, "the edit of {birth} to {row:?} is lost");
        }
        let since = self.synced_at;
        let rivals = Vec::from_iter(
            changes.iter().filter(|it| it["author"] != user && it["n"].as_u64() > since),
        );
        for conflict in &conflicts[self.checked_conflicts..] {
            assert!(!self.is_own(&conflict[5]), "an uncontested edit failed: {conflict}");
            let key: Value = serde_json::from_str(conflict[6].as_str().unwrap()).unwrap();
            let has_the_key =
                |row: &Value| key.as_object().unwrap().iter().all(|(name, it)| row[name] == *it);
            let is_rival = |it: &&Value| {
                it["tab"] == conflict[4]
                    && (it["old"]["birth"] == conflict[2] || has_the_key(&it["new"]))
            };
            let is_caused = if conflict[3] == "conflict" && conflict[4] != "tag" {
                rivals.iter().any(is_rival)
            } else {
                !rivals.is_empty()
            };
            assert!(is_caused, "nobody contested {conflict}");
        }
        self.synced_at = changes.iter().filter_map(|it| it["n"].as_u64()).max();
        self.checked_conflicts = conflicts.len();
    }
}

async fn run(mut db: Server, seed: u64) {
    println!("seed {seed}");
    let (mut rng, mut editors) = (Rng::with_seed(seed), Vec::new());
    for (name, own) in NAMES.into_iter().zip([100, 200, 300]) {
        let link = Proxy::to(db.port()).await;
        let mut device = Device::new(link.port);
        device.user = Some(name);
        device.sync().await;
        let (due, seen_marks, synced_at, checked_conflicts) = Default::default();
        editors.push(Editor { device, link, own, due, seen_marks, synced_at, checked_conflicts });
    }
    for step in 0..STEPS {
        let editor = &mut editors[rng.usize(..NAMES.len())];
        match rng.u8(..40) {
            0..18 => editor.edit(&mut rng),
            18..24 => drop(db.try_run(&statement(0, &mut rng)).await),
            24..32 => editor.interrupted_sync(&mut db, &mut rng).await,
            32..39 => editor.sync(&db).await,
            _ => {
                let table = rng.choice(["parent", "child", "tag"]).unwrap();
                assert!(db.try_run(&format!("alter table {table} add extra{step} int")).await);
            }
        }
    }
    for place in [0, 1, 2, 0, 1] {
        editors[place].sync(&db).await;
    }

    let (changes, mut marks) = (db.rows("audit.change").await, HashSet::new());
    // A cascade changes no mark, and rows that swap keys carry theirs along.
    for change in
        changes.iter().filter(|it| it["old"]["mark"] != it["new"]["mark"] && it["tab"] != "tag")
    {
        assert!(
            change["new"].is_null() || marks.insert(&change["new"]["mark"]),
            "it was written twice: {change}"
        );
        let author = editors.iter().find(|it| change["author"] == it.device.user.unwrap());
        let is_cascade = change["op"] == "DELETE" && change["tab"] == "child";
        if let Some(author) = author.filter(|_| !change["old"].is_null() && !is_cascade) {
            assert!(
                author.seen_marks.contains(&change["old"]["mark"]),
                "it overwrote what it had not seen: {change}"
            );
        }
    }
    let conflicts: usize = editors.iter().map(|it| it.checked_conflicts).sum();
    println!("seed {seed}: {} changes, {conflicts} conflicts", changes.len());
    assert!(conflicts > 0 && changes.len() > 2 * conflicts);
}

fn seeds() -> std::ops::Range<u64> {
    let first = setting("PGWAKE_TEST_SEED").unwrap_or(1);
    first..first + setting("PGWAKE_TEST_CASES").unwrap_or(2)
}

#[tokio::test]
async fn three_files_and_postgres_end_equal_and_lose_no_edit() {
    for seed in seeds() {
        run(Server::postgres().await, seed).await;
    }
}

#[tokio::test]
async fn three_files_and_mysql_end_equal_and_lose_no_edit() {
    for seed in seeds() {
        run(Server::mysql().await, seed).await;
    }
}
