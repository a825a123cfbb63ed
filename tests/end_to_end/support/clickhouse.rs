use super::{Value, connector, eventually, free_port, listening, run_expecting, terminate};
use reqwest::Url;
use std::process::Stdio;
use tempfile::{NamedTempFile, TempDir};
use tokio::process::{Child, Command};

/// A database of its own, in chdb or in the server that `PGWAKE_TEST_CLICKHOUSE_URL` names.
pub struct ClickHouse {
    pub url: Url,
    pub database: String,
    client: reqwest::Client,
    _front: Option<(Child, TempDir)>,
}

impl ClickHouse {
    pub async fn start() -> ClickHouse {
        let (url, front) = match std::env::var("PGWAKE_TEST_CLICKHOUSE_URL") {
            Ok(url) => (url, None),
            Err(_) => {
                let (port, folder) =
                    (free_port(), tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
                let mut front =
                    Command::new(std::env::var("CHDB_PYTHON").expect("run scripts/test"));
                front.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clickhouse/front.py"));
                front
                    .arg(port.to_string())
                    .arg(folder.path())
                    .stdin(Stdio::null())
                    .stderr(Stdio::null());
                (
                    format!("http://default:pass%40word@127.0.0.1:{port}"),
                    Some((listening(&mut front, port).await, folder)),
                )
            }
        };
        let (database, client) =
            (format!("pgwake_test_{}", uuid::Uuid::new_v4().simple()), reqwest::Client::new());
        let server = ClickHouse { url: url.parse().unwrap(), database, client, _front: front };
        server.run("create database $db").await;
        server
    }

    pub async fn post(&self, sql: &str, data: Vec<u8>) -> Vec<u8> {
        let mut url = self.url.clone();
        url.query_pairs_mut().append_pair("query", &sql.replace("$db", &self.database));
        url.query_pairs_mut()
            .append_pair("output_format_json_quote_64bit_integers", "0")
            .append_pair("async_insert", "0");
        let response = self
            .client
            .post(url)
            .header("content-length", data.len())
            .body(data)
            .send()
            .await
            .unwrap();
        let (status, body) = (response.status(), response.bytes().await.unwrap());
        assert!(status.is_success(), "{sql}: {}", String::from_utf8_lossy(&body));
        body.into()
    }

    /// `$db` stands for its database.
    pub async fn run(&self, statements: &str) {
        for statement in statements.split(';').filter(|it| !it.trim().is_empty()) {
            self.post(statement, Vec::new()).await;
        }
    }

    /// Each row as an array, or as its one value.
    pub async fn query(&self, sql: &str) -> Value {
        let lines = self.post(&format!("{sql} format JSONCompactEachRow"), Vec::new()).await;
        let rows = serde_json::Deserializer::from_slice(&lines)
            .into_iter::<Vec<Value>>()
            .map(Result::unwrap);
        rows.map(|mut row| if row.len() == 1 { row.remove(0) } else { row.into() }).collect()
    }

    /// In the order of the changes.
    pub async fn history(&self, table: &str, columns: &str) -> Value {
        self.query(&format!("select changelog_action, {columns} from $db.{table} order by {CHANGE_ORDER}, changelog_action")).await
    }

    /// As the manual asks for them. The key is `id`.
    pub async fn latest(&self, table: &str, columns: &str) -> Value {
        self.query(&format!(
            "select {columns} from (
                 select * from $db.{table} where ({CHANGE_ORDER}) > (select max(({CHANGE_ORDER})) from $db.{table} where changelog_action = 'truncate')
                 order by id, ({CHANGE_ORDER}) desc limit 1 by id)
             where changelog_action != 'delete' order by id"
        ))
        .await
    }

    /// All that its tables hold, as text.
    pub async fn everything(&self) -> String {
        let mut all = Vec::new();
        for table in self.query("show tables from $db").await.as_array().unwrap() {
            all.extend(
                self.post(&format!("select * from $db.`{}`", table.as_str().unwrap()), Vec::new())
                    .await,
            );
        }
        String::from_utf8_lossy(&all).into()
    }
}

const CHANGE_ORDER: &str = "changelog_event_created_at, changelog_gtid_transaction_id, changelog_gtid_transaction_event_number";

/// `pgwake-connect clickhouse`, and the database that it fills.
pub struct Historian {
    pub store: ClickHouse,
    pub from: String,
    pub to: Url,
    pub flags: Vec<String>,
    log: NamedTempFile,
}

impl Historian {
    pub async fn new(from: String, flags: &[&str]) -> Historian {
        let store = ClickHouse::start().await;
        let (to, flags) = (
            store.url.join(&store.database).unwrap(),
            flags.iter().map(|it| it.to_string()).collect(),
        );
        Historian { store, from, to, flags, log: NamedTempFile::new().unwrap() }
    }

    pub fn command(&self, more: &[&str]) -> Command {
        let mut command = Command::new(connector());
        command.env_clear().env("PGWAKE_TOKEN", super::token(super::json!({"sub": "historian"})));
        command.args(["clickhouse", "--from", &self.from, "--to", self.to.as_str()]);
        command
            .env("PGWAKE_BATCH_INTERVAL", "100ms")
            .args(&self.flags)
            .args(more)
            .kill_on_drop(true);
        command
    }

    /// Those of these names, as `--print-schema` has them.
    pub async fn create(&self, tables: &str) {
        let output = self.command(&["--print-schema"]).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let printed = String::from_utf8(output.stdout).unwrap();
        for table in tables.split(' ') {
            self.store
                .run(
                    printed
                        .split(';')
                        .find(|it| it.contains(&format!(".`{table}` (")))
                        .expect(table),
                )
                .await;
        }
    }

    async fn once(&self, more: &[&str], succeeds: bool) -> String {
        let printed = run_expecting(succeeds, self.command(&["--once"]).args(more)).await;
        std::io::Write::write_all(&mut self.open_log(), printed.as_bytes()).unwrap();
        printed
    }

    pub async fn copy(&self, more: &[&str]) -> String {
        self.once(more, true).await
    }

    pub async fn fails(&self, more: &[&str]) -> String {
        self.once(more, false).await
    }

    fn open_log(&self) -> std::fs::File {
        std::fs::File::options().append(true).open(self.log.path()).unwrap()
    }

    pub fn spawn(&self, more: &[&str]) -> Child {
        self.command(more).stdout(self.open_log()).stderr(self.open_log()).spawn().unwrap()
    }

    pub async fn stop(&self, mut follower: Child) {
        assert!(terminate(&mut follower).await.success());
    }

    pub async fn until(&self, condition: &str) {
        eventually(condition, async || {
            self.store.query(&format!("select {condition}")).await[0] == 1
        })
        .await;
    }

    /// By all of its runs.
    pub fn printed(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }
}

impl Drop for Historian {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("pgwake-connect printed:\n{}", self.printed());
        }
    }
}
