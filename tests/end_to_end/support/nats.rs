use super::{TIMEOUT, eventually, free_port, program};
use async_nats::jetstream::{self, stream::Stream};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use parking_lot::Mutex;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tempfile::TempDir;
use tokio::process::Child;

/// Throwaway NATS servers with JetStream. More than one make a cluster.
pub struct Nats {
    pub ports: Vec<u16>,
    processes: Mutex<Vec<Option<Child>>>,
    home: TempDir,
}

impl Nats {
    pub fn start(nodes: usize) -> Arc<Nats> {
        Nats::start_with(nodes, "")
    }

    /// `PGWAKE_TEST_JETSTREAM` adds settings to the block `jetstream`.
    pub fn start_with(nodes: usize, settings: &str) -> Arc<Nats> {
        let [ports, route_ports] =
            [(); 2].map(|()| Vec::from_iter((0..nodes).map(|_| free_port())));
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let routes =
            Vec::from_iter(route_ports.iter().map(|port| format!("nats://127.0.0.1:{port}")));
        let jetstream = std::env::var("PGWAKE_TEST_JETSTREAM").unwrap_or_default();
        for (node, (port, route_port)) in ports.iter().zip(route_ports).enumerate() {
            let mut text = format!(
                "server_name: n{node}\nlisten: 127.0.0.1:{port}\nlog_file: n{node}.log\n{settings}\n\
                 jetstream {{ store_dir: n{node}, max_file_store: 1TB\n{jetstream}\n}}\n"
            );
            if nodes > 1 {
                text += &format!(
                    "cluster {{ name: test, listen: 127.0.0.1:{route_port}, routes: {routes:?} }}"
                );
            }
            std::fs::write(home.path().join(format!("n{node}.conf")), text).unwrap();
        }
        let nats =
            Nats { ports, processes: Mutex::new(Vec::from_iter((0..nodes).map(|_| None))), home };
        (0..nodes).for_each(|node| nats.launch(node));
        Arc::new(nats)
    }

    pub fn launch(&self, node: usize) {
        let mut command = program("nats-server");
        command.args(["-c", &format!("n{node}.conf")]).current_dir(self.home.path());
        let process = command.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        self.processes.lock()[node] = Some(process);
        let deadline = Instant::now() + TIMEOUT;
        while std::net::TcpStream::connect(("127.0.0.1", self.ports[node])).is_err() {
            assert!(Instant::now() < deadline, "NATS did not start");
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub async fn kill(&self, node: usize) {
        let process = self.processes.lock()[node].take();
        process.unwrap().kill().await.unwrap();
    }

    pub fn pid(&self, node: usize) -> u32 {
        self.processes.lock()[node].as_ref().unwrap().id().unwrap()
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        kill(Pid::from_raw(self.pid(node) as i32), signal).unwrap();
    }

    pub fn url(&self) -> String {
        Vec::from_iter(self.ports.iter().map(|port| format!("nats://127.0.0.1:{port}"))).join(",")
    }

    pub fn store(&self, node: usize) -> PathBuf {
        self.home.path().join(format!("n{node}"))
    }

    pub async fn context(&self) -> jetstream::Context {
        let mut context = jetstream::new(
            async_nats::connect(Vec::from_iter(self.url().split(','))).await.unwrap(),
        );
        context.set_timeout(Duration::from_secs(2));
        context
    }

    pub async fn stream(&self) -> Option<Stream> {
        self.context().await.get_stream("pgwake").await.ok()
    }

    /// Waits until the stream has one, and every other node has caught up with it.
    pub async fn leader(&self) -> usize {
        let mut leader = None;
        eventually("the stream's nodes to agree", async || {
            let cluster = self.stream().await.and_then(|it| it.cached_info().cluster.clone());
            let cluster =
                cluster.filter(|it| it.replicas.iter().all(|peer| peer.current && !peer.offline));
            leader = cluster.and_then(|it| it.leader?.strip_prefix('n')?.parse().ok());
            leader.is_some()
        })
        .await;
        leader.unwrap()
    }

    /// Deletes the first message that has these bytes.
    pub async fn lose_message(&self, needle: &[u8]) {
        let stream = self.stream().await.unwrap();
        for sequence in stream.cached_info().state.first_sequence.. {
            let message = stream.direct_get(sequence).await.expect("no message has those bytes");
            if memchr::memmem::find(&message.payload, needle).is_some() {
                return assert!(stream.delete_message(sequence).await.unwrap());
            }
        }
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        for node in (0..self.ports.len()).filter(|_| std::thread::panicking()) {
            let log = std::fs::read_to_string(self.home.path().join(format!("n{node}.log")));
            let log = log.unwrap_or_default();
            let lines = Vec::from_iter(
                log.lines().filter(|line| !line.contains("Error trying to connect")),
            );
            eprintln!(
                "NATS {node} ended with:\n{}",
                lines[lines.len().saturating_sub(12)..].join("\n")
            );
        }
    }
}

pub fn copy_folder(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    assert!(
        std::process::Command::new("cp").arg("-a").args([from, to]).status().unwrap().success()
    );
}
