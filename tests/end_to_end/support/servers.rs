use super::{Sidecar, assert_mentions, eventually, free_port};
use std::path::PathBuf;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

pub fn program(name: &str) -> Command {
    let found = which::which(name).or_else(|_| which::which(PathBuf::from("/usr/sbin").join(name)));
    Command::new(found.expect("run scripts/test"))
}

pub async fn listening(command: &mut Command, port: u16) -> Child {
    let mut process = command.kill_on_drop(true).spawn().unwrap();
    eventually("a server to listen", async || {
        assert!(process.try_wait().unwrap().is_none(), "{command:?} has ended");
        TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;
    process
}

/// HAProxy, with the committed configuration.
pub struct Balancer {
    pub port: u16,
    _process: Child,
    _folder: TempDir,
}

impl Balancer {
    pub async fn before(instances: &[Sidecar]) -> Balancer {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let committed = include_str!("../../../deploy/haproxy.cfg");
        assert_mentions(committed, "bind :8080");
        let lines = committed.lines().filter(|line| !line.trim_start().starts_with("server "));
        let servers = instances.iter().map(|it| format!("server s{0} 127.0.0.1:{0}\n", it.port));
        let text = String::from_iter(lines.map(|line| format!("{line}\n")).chain(servers));
        let file = folder.path().join("haproxy.cfg");
        std::fs::write(&file, text.replace("bind :8080", &format!("bind 127.0.0.1:{port}")))
            .unwrap();
        let mut haproxy = program("haproxy");
        haproxy.args(["-q", "-db", "-n", "200", "-f"]).arg(file);
        Balancer { port, _process: listening(&mut haproxy, port).await, _folder: folder }
    }
}
