//! The hosts of a connection string, and opening a socket to one.

use super::conninfo::ConnInfo;
use super::outage::Unreachable;
use anyhow::{Context, Result, ensure};
use nix::unistd::User;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, io};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub enum Address {
    Tcp {
        name: String,
        address: String,
        port: u16,
    },
    /// `peer` is the account that the server must run under.
    Unix {
        folder: String,
        port: u16,
        peer: Option<String>,
    },
}

pub fn all_of(info: &ConnInfo) -> Result<Vec<Address>> {
    let list = |key| info.get(key).unwrap_or_default().split(',').collect::<Vec<&str>>();
    let (names, numeric, ports) = (list("host"), list("hostaddr"), list("port"));
    let address = |index: usize| {
        let port = match ports.get(index).unwrap_or(&ports[0]) {
            &"" => 5432,
            port => port.parse().ok().context("the port must be a number up to 65535")?,
        };
        let unix = |folder: &str| Address::Unix {
            folder: folder.into(),
            port,
            peer: info.get("requirepeer").map(str::to_owned),
        };
        let tcp = |name: &str, address: &str| Address::Tcp {
            name: name.into(),
            address: address.into(),
            port,
        };
        Ok(match (*names.get(index).unwrap_or(&""), *numeric.get(index).unwrap_or(&"")) {
            ("", "") => ["/var/run/postgresql", "/tmp"]
                .into_iter()
                .find(|folder| socket(folder, port).exists())
                .map_or_else(|| tcp("localhost", "localhost"), unix),
            (folder, "") if folder.starts_with('/') => unix(folder),
            (host, "") | ("", host) => tcp(host, host),
            (name, address) => tcp(name, address),
        })
    };
    (0..names.len().max(numeric.len())).map(address).collect()
}

fn socket(folder: &str, port: u16) -> PathBuf {
    Path::new(folder).join(format!(".s.PGSQL.{port}"))
}

impl Address {
    /// What a password file may call it, and its port. libpq takes `localhost` for the socket in its
    /// default folder, which differs from build to build.
    pub fn names(&self) -> (Vec<&str>, u16) {
        match self {
            Address::Tcp { name, port, .. } => (vec![name], *port),
            Address::Unix { folder, port, .. } => (vec![folder, "localhost"], *port),
        }
    }

    pub async fn open(&self) -> Result<Box<dyn Stream>> {
        match self {
            Address::Unix { folder, port, peer } => {
                let stream = UnixStream::connect(socket(folder, *port)).await.map_err(classify)?;
                if let Some(peer) = peer {
                    let account = User::from_uid(stream.peer_cred()?.uid().into())?;
                    ensure!(
                        account.is_some_and(|account| account.name == *peer),
                        "the server does not run under the account that requirepeer names"
                    );
                }
                Ok(Box::new(stream))
            }
            Address::Tcp { address, port, .. } => {
                let found = resolve(address, *port).await?;
                let stream = TcpStream::connect(found.as_slice()).await.map_err(classify)?;
                stream.set_nodelay(true)?;
                crate::tcp::give_up_after(&stream, Duration::from_secs(60))?;
                Ok(Box::new(stream))
            }
        }
    }
}

/// On a thread of its own: the runtime would wait for a silent name server before the process ends.
async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>> {
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(vec![(address, port).into()]);
    }
    let (name, (sender, answer)) = ((host.to_owned(), port), tokio::sync::oneshot::channel());
    std::thread::Builder::new().spawn(move || drop(sender.send(name.to_socket_addrs())))?;
    Ok(answer.await?.map_err(classify)?.collect())
}

fn classify(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::InvalidInput => error.into(),
        _ => Unreachable(error.to_string()).into(),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Address::Tcp { address, port, .. } => write!(formatter, "{address}:{port}"),
            Address::Unix { folder, port, .. } => socket(folder, *port).display().fmt(formatter),
        }
    }
}
