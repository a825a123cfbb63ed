use super::postgres::{TIMEOUT, eventually, free_port};
use super::{Nats, tests_the_shared_log};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

pub const SECRET: &str = "a-secret-for-tests-of-32-bytes-or-more";

/// The program, untouched by this shell's variables.
pub fn pgwake(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgwake"));
    command.args(arguments).env_clear().env("PATH", "/usr/bin:/bin").kill_on_drop(true);
    command
}

/// Whether it succeeded, and all that it printed.
pub async fn outcome(command: &mut Command) -> (bool, String) {
    let output =
        tokio::time::timeout(TIMEOUT, command.output()).await.expect("it went on running").unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// What it printed. It must succeed, or fail, as said.
pub async fn run_expecting(success: bool, command: &mut Command) -> String {
    let (succeeded, printed) = outcome(command).await;
    assert_eq!(succeeded, success, "{:?}: {printed}", Vec::from_iter(command.as_std().get_args()));
    printed
}

pub async fn terminate(process: &mut Child) -> ExitStatus {
    kill(Pid::from_raw(process.id().unwrap() as i32), Signal::SIGTERM).unwrap();
    tokio::time::timeout(TIMEOUT, process.wait()).await.expect("it ignored SIGTERM").unwrap()
}

pub async fn http_status(port: u16, path: &str, headers: &str) -> Option<u16> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await.ok()?;
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").as_bytes())
        .await
        .ok()?;
    let mut status_line = [0; 12];
    stream.read_exact(&mut status_line).await.ok()?;
    std::str::from_utf8(&status_line[9..]).ok()?.parse().ok()
}

pub struct Sidecar {
    pub port: u16,
    pub database_url: String,
    pub flags: Vec<&'static str>,
    pub process: Option<Child>,
    pub nats: Option<Arc<Nats>>,
    pub variables: Vec<(&'static str, String)>,
    admin_port: u16,
    folder: TempDir,
}

impl Sidecar {
    /// `web` has no token and may not replay. `member` has one and may.
    pub fn new(database_url: &str) -> Sidecar {
        Sidecar::on(database_url, tests_the_shared_log().then(|| Nats::start(1)))
    }

    /// Without NATS it has the embedded log.
    pub fn on(database_url: &str, nats: Option<Arc<Nats>>) -> Sidecar {
        let flags = vec![
            "--anon-role",
            "web",
            "--role",
            "member",
            "--replay-role",
            "member",
            "--jwt-secret",
            SECRET,
        ];
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        Sidecar {
            port: free_port(),
            database_url: database_url.into(),
            flags,
            process: None,
            nats,
            variables: Vec::new(),
            admin_port: free_port(),
            folder,
        }
    }

    /// Another instance with the same command, which is not yet running.
    pub fn peer(&self) -> Sidecar {
        let mut peer = Sidecar::on(&self.database_url, self.nats.clone());
        peer.flags.clone_from(&self.flags);
        peer
    }

    /// `None` also if it does not answer.
    pub async fn metric(&self, name: &str) -> Option<f64> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.admin_port)).await.ok()?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.ok()?;
        let (mut text, name) = (String::new(), format!("pgwake_{name} "));
        stream.read_to_string(&mut text).await.ok()?;
        text.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok())
    }

    pub fn url(&self) -> String {
        format!("ws://127.0.0.1:{}/sync", self.port)
    }

    pub fn log_folder(&self) -> PathBuf {
        self.folder.path().join("log")
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = pgwake(arguments);
        command.env("DATABASE_URL", &self.database_url).env("PGWAKE_LOG", "trace");
        command.env("PGWAKE_DATA_DIR", self.folder.path()).env("PGWAKE_URL", self.url());
        command.env("PGWAKE_LISTEN", format!("127.0.0.1:{}", self.port));
        let nats = self.nats.as_ref().filter(|_| arguments.first() == Some(&"serve"));
        command.envs(nats.map(|nats| ("PGWAKE_LOG_URL", nats.url())));
        command.env("PGWAKE_DRAIN_TIME", "0s").envs(self.variables.iter().cloned());
        command
    }

    pub async fn succeeds(&self, arguments: &[&str]) -> String {
        run_expecting(true, &mut self.command(arguments)).await
    }

    pub async fn fails(&self, arguments: &[&str]) -> String {
        run_expecting(false, &mut self.command(arguments)).await
    }

    pub fn spawn(&mut self) {
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.folder.path().join("stderr"));
        let mut command = self.command(&["serve"]);
        command.env("PGWAKE_ADMIN_LISTEN", format!("127.0.0.1:{}", self.admin_port));
        self.process = Some(
            command.args(&self.flags).stdout(Stdio::null()).stderr(log.unwrap()).spawn().unwrap(),
        );
    }

    pub async fn start(&mut self) {
        self.spawn();
        self.until_ready(true).await;
    }

    pub async fn until_ready(&mut self, is_ready: bool) {
        eventually("/readyz", async || {
            assert!(
                self.process.as_mut().unwrap().try_wait().unwrap().is_none(),
                "pgwake has ended"
            );
            (http_status(self.port, "/readyz", "").await == Some(200)) == is_ready
        })
        .await;
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.as_ref().unwrap().id().unwrap() as i32), signal).unwrap();
    }

    pub async fn kill(&mut self) {
        self.process.take().unwrap().kill().await.unwrap();
    }

    pub async fn stop(&mut self) {
        assert!(terminate(&mut self.process.take().unwrap()).await.success());
    }

    pub async fn until_printed(&self, text: &str) {
        eventually(text, async || self.printed().contains(text)).await;
    }

    pub fn printed(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("stderr")).unwrap_or_default()
    }
}

impl Drop for Sidecar {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("pgwake printed:\n{}", self.printed());
        }
    }
}
