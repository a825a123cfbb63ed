use super::{Value, free_port, in_order, listening, terminate};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

const SETTINGS: &str = "--no-defaults --user=root --bind-address=127.0.0.1 --mysqlx=OFF --mysqlx-bind-address=127.0.0.1 --socket=socket
    --gtid-mode=ON --enforce-gtid-consistency=ON --performance-schema=OFF --innodb-use-native-aio=OFF --innodb-doublewrite=OFF
    --innodb-redo-log-capacity=32M --innodb-flush-log-at-trx-commit=0 --sync-binlog=0 --secure-file-priv=NULL --log-error=log
    --character-set-server=utf8mb4 --collation-server=utf8mb4_0900_ai_ci";

pub fn mysql_program(name: &str) -> Command {
    Command::new(PathBuf::from(std::env::var_os("MYSQL_BIN").expect("run scripts/test")).join(name))
}

/// A throwaway server with the database `shop`, which `reader` may copy.
pub struct MySql {
    pub port: u16,
    process: Option<Child>,
    folder: TempDir,
}

fn server(folder: &Path) -> Command {
    let mut server = mysql_program("mysqld");
    server.args(SETTINGS.split_whitespace()).arg("--datadir").arg(folder).stderr(Stdio::null());
    server
}

impl MySql {
    pub async fn start(flags: &str) -> MySql {
        // InnoDB does not look into a folder whose name begins with a dot.
        let folder = TempDir::with_prefix_in("mysql", env!("CARGO_TARGET_TMPDIR")).unwrap();
        assert!(
            server(folder.path()).arg("--initialize-insecure").status().await.unwrap().success()
        );
        let mut db = MySql { port: free_port(), process: None, folder };
        db.restart(flags).await;
        db.run_in(
            "mysql",
            "create database shop; create user reader identified by 'pass@word';
             grant replication slave, replication client on *.* to reader; grant select, lock tables on shop.* to reader",
        )
        .await
        .unwrap();
        db
    }

    pub async fn restart(&mut self, flags: &str) {
        if let Some(mut process) = self.process.take() {
            terminate(&mut process).await;
        }
        let mut server = server(self.folder.path());
        server.arg(format!("--port={}", self.port)).args(flags.split_whitespace());
        self.process = Some(listening(&mut server, self.port).await);
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    pub fn url(&self) -> String {
        format!("mysql://reader:pass%40word@127.0.0.1:{}/shop", self.port)
    }

    pub fn client(&self, program: &str) -> Command {
        let mut client = mysql_program(program);
        client.args([
            "--no-defaults",
            "-h",
            "127.0.0.1",
            "-u",
            "root",
            "--ssl-mode=DISABLED",
            "-P",
            &self.port.to_string(),
        ]);
        client.kill_on_drop(true);
        client
    }

    /// What they print, or the error.
    pub async fn try_run(&self, statements: &str) -> Result<String, String> {
        self.run_in("shop", statements).await
    }

    async fn run_in(&self, database: &str, statements: &str) -> Result<String, String> {
        let mut client = self.client("mysql");
        client.args(["--default-character-set=utf8mb4", "-Nrc", database]);
        let mut client = client
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        client.stdin.take().unwrap().write_all(statements.as_bytes()).await.unwrap();
        let output = client.wait_with_output().await.unwrap();
        match output.status.success() {
            true => Ok(String::from_utf8(output.stdout).unwrap().trim().into()),
            false => Err(String::from_utf8_lossy(&output.stderr).into()),
        }
    }

    /// Returns what they print.
    pub async fn run(&self, statements: &str) -> String {
        self.try_run(statements).await.unwrap_or_else(|error| panic!("{statements:.2000}: {error}"))
    }

    /// As [`super::Postgres::rows`] has them, for integers, text and JSON.
    pub async fn rows(&self, table: &str) -> Vec<Value> {
        let (database, name) = table.split_once('.').unwrap_or(("shop", table));
        let rows = self.values(&format!(
            "select concat('select json_object(', group_concat(quote(column_name), ', `', column_name, '`'), ') from {table}')
             into @sql from information_schema.columns where table_schema = '{database}' and table_name = '{name}';
             prepare query from @sql; execute query"
        )).await;
        in_order(rows.as_array().unwrap().clone())
    }

    /// For a query that gives one JSON value a row.
    pub async fn values(&self, sql: &str) -> Value {
        self.run(sql)
            .await
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).unwrap())
            .collect()
    }

    pub async fn logs_cascades(&self) -> bool {
        self.run("show variables like 'innodb_native_foreign_keys'").await.ends_with("OFF")
    }

    pub async fn purge(&self) {
        // A file that an ended reader has yet to let go of is not purged.
        super::eventually("the binlog to be purged", async || {
            let newest = self.run("flush binary logs; show binary log status").await;
            let file = newest.split_whitespace().next().unwrap();
            self.run(&format!("purge binary logs to '{file}'; select @@global.gtid_purged = @@global.gtid_executed")).await == "1"
        })
        .await;
    }
}
