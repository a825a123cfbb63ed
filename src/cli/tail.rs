use crate::client::{ChangeStream, Event, Login};
use crate::protocol::{Lsn, Response, Resume, Subscribe, Subset, TableName};
use anyhow::{Result, anyhow, bail, ensure};
use serde_json::value::to_raw_value;
use std::io::{self, Seek, Write};

pub const DEFAULT_URL: &str = "ws://127.0.0.1:7070/sync";
const PARTS_IN_MEMORY_BYTES: usize = 8 << 20;

#[derive(clap::Args)]
#[command(after_help = "If the connection drops, tail reconnects and misses nothing.")]
pub struct Options {
    /// Only these tables; by default, all that the role may read
    #[arg(value_name = "TABLE")]
    tables: Vec<String>,
    /// The server's WebSocket
    #[arg(long, env = "PGWAKE_URL", default_value = DEFAULT_URL)]
    url: String,
    /// First replay what came after this LSN, such as 97500059720 or 16/B374D848; needs a --replay-role
    #[arg(long, value_name = "LSN", env = "PGWAKE_FROM")]
    from: Option<Lsn>,
    /// A JWT, such as `pgwake token` prints; without one, the server's --anon-role applies
    #[arg(long, env = "PGWAKE_TOKEN", hide_env_values = true)]
    token: Option<String>,
}

pub async fn run(Options { tables, url, from, token }: Options) -> Result<()> {
    ensure!(
        url.starts_with("ws://") || url.starts_with("wss://"),
        "--url must be like {DEFAULT_URL}"
    );
    let subsets = tables.iter().map(|name| to_raw_value(&Subset::whole(TableName(name.clone()))));
    let request = Subscribe {
        subsets: if tables.is_empty() { None } else { Some(subsets.collect::<Result<_, _>>()?) },
        from: from.map(|lsn| Resume { lsn, ..Resume::default() }),
        ..Subscribe::default()
    };
    let login = Login { url, token, is_renewed: false, token_advice: "give --token" };
    let stream = ChangeStream::open(login, request).await.map_err(|error| {
        anyhow!("{error}; start `pgwake dev` or `pgwake serve`, or check --url")
    })?;
    match print(stream, tables.is_empty()).await {
        // As after `pgwake tail | head`.
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => Ok(()),
        outcome => outcome,
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

async fn print(mut stream: ChangeStream, follows_all: bool) -> Result<()> {
    // Held until the last part, since a reconnect brings the whole transaction again.
    let no_parts = || tempfile::spooled_tempfile(PARTS_IN_MEMORY_BYTES);
    let (mut parts, mut is_following, mut last_cause) = (no_parts(), false, String::new());
    loop {
        match stream.next().await? {
            Event::Message(Response::Txn(txn), frame) => {
                writeln!(parts, "{frame}")?;
                if !txn.more {
                    parts.rewind()?;
                    io::copy(&mut parts, &mut io::stdout().lock())?;
                    parts = no_parts();
                }
            }
            Event::Message(Response::Ready(ready), _) if !is_following => {
                ensure!(
                    !ready.handles.is_empty(),
                    "no table to follow; enable one, and grant SELECT on it to the role"
                );
                let tables = Vec::from_iter(ready.handles.keys().map(|subset| subset.0.as_str()));
                eprintln!("following {} at LSN {}", tables.join(", "), ready.lsn);
                (is_following, last_cause) = (true, String::new());
            }
            Event::Message(..) => {}
            Event::Ended { subset, was_live: false, message } if follows_all => {
                eprintln!("skipping {subset}: {message}");
            }
            Event::Ended { message, .. } => bail!(message),
            Event::Interrupted { cause } => {
                if cause != last_cause {
                    eprintln!("reconnecting: {cause}");
                }
                (parts, is_following, last_cause) = (no_parts(), false, cause);
            }
        }
    }
}
