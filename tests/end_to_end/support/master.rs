use super::{
    Device, MySql, Replica, SECRET, connector, eventually, free_port, http_status, json,
    run_expecting, token,
};
use std::process::Stdio;
use tempfile::NamedTempFile;
use tokio::process::{Child, Command};

/// MySQL's own default.
pub const WITHOUT_GTIDS: &str = "--gtid-mode=OFF --enforce-gtid-consistency=OFF";

/// `pgwake-connect mysql-master`.
pub struct Master {
    pub port: u16,
    pub database_url: String,
    pub arguments: Vec<String>,
    pub process: Option<Child>,
    log: NamedTempFile,
}

/// A MySQL with these flags and this schema, and a running master with these arguments.
pub async fn mastered(flags: &str, schema: &str, arguments: &str) -> (MySql, Master) {
    let db = MySql::start(flags).await;
    db.run(&format!("grant select, insert, update, delete, create on shop.* to reader; revoke lock tables on shop.* from reader; {schema}")).await;
    let mut master = Master::new(&db, arguments);
    master.start().await;
    (db, master)
}

impl Master {
    pub fn new(db: &MySql, arguments: &str) -> Master {
        let arguments = arguments.split_whitespace().map(String::from).collect();
        Master {
            port: free_port(),
            database_url: db.url(),
            arguments,
            process: None,
            log: NamedTempFile::new().unwrap(),
        }
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(connector());
        command.env_clear().env("PGWAKE_JWT_SECRET", SECRET).kill_on_drop(true);
        command.args(["mysql-master", "--database-url", &self.database_url, "--listen"]);
        command.arg(format!("127.0.0.1:{}", self.port)).args(&self.arguments);
        command
    }

    pub async fn fails(&self) -> String {
        run_expecting(false, &mut self.command()).await
    }

    /// Kills it first, if it runs.
    pub async fn start(&mut self) {
        self.kill().await;
        let log = std::fs::File::options().append(true).open(self.log.path()).unwrap();
        self.process = Some(self.command().stdout(Stdio::null()).stderr(log).spawn().unwrap());
        self.until_ready(true).await;
    }

    pub async fn until_ready(&mut self, is_ready: bool) {
        eventually("/readyz", async || {
            assert!(
                self.process.as_mut().unwrap().try_wait().unwrap().is_none(),
                "the master has ended"
            );
            (http_status(self.port, "/readyz", "").await == Some(200)) == is_ready
        })
        .await;
    }

    pub async fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().await.unwrap();
        }
    }

    pub fn url(&self) -> String {
        format!("ws://127.0.0.1:{}/sync", self.port)
    }

    pub async fn member(&self, name: &str) -> Replica {
        Replica::connect(self.url(), Some(token(json!({"sub": name})))).await
    }

    /// One who has loaded every table.
    pub async fn subscriber(&self) -> Replica {
        self.member("ann").await.subscribed(json!({})).await
    }

    pub async fn device(&self) -> Device {
        let mut device = Device::new(self.port);
        device.user = Some("ann");
        device.sync().await;
        device
    }

    pub fn printed(&self) -> String {
        std::fs::read_to_string(self.log.path()).unwrap()
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the master printed:\n{}", self.printed());
        }
    }
}
