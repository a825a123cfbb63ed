use crate::client::{Bookmark, Client};
use crate::protocol::{
    Code, ErrorReport, Lsn, Request, Response, Resume, Subscribe, Subset, TableName,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::io::{self, Seek, Write};
use std::time::Duration;

pub const DEFAULT_URL: &str = "ws://127.0.0.1:7070/sync";
/// Several missed `PROGRESS` messages.
const SILENCE_LIMIT: Duration = Duration::from_secs(45);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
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

pub async fn run(options: Options) -> Result<()> {
    let url = &options.url;
    ensure!(
        url.starts_with("ws://") || url.starts_with("wss://"),
        "--url must be like {DEFAULT_URL}"
    );
    let connect = || Client::connect(url, options.token.as_deref());
    let mut client = connect().await.map_err(|error| match url.ends_with("/sync") {
        true => anyhow!(
            "cannot connect to {url}: {error}; start `pgwake dev` or `pgwake serve`, or check --url"
        ),
        false => anyhow!("cannot connect to {url}: {error}; --url normally ends in /sync"),
    })?;
    let mut bookmark = Bookmark::default();
    loop {
        match follow(&mut client, &options, &mut bookmark).await {
            Ok(cause) => eprintln!("reconnecting: {cause}"),
            // As after `pgwake tail | head`.
            Err(error)
                if error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
            {
                return Ok(());
            }
            Err(error) => return Err(error),
        }
        client = loop {
            tokio::time::sleep(RETRY_PAUSE).await;
            if let Ok(client) = connect().await {
                break client;
            }
        };
    }
}

/// Returns why the connection was lost. Fails where another connection would not help.
async fn follow(client: &mut Client, options: &Options, bookmark: &mut Bookmark) -> Result<String> {
    let subsets = options
        .tables
        .iter()
        .map(|name| serde_json::value::to_raw_value(&Subset::whole(TableName(name.clone()))));
    let request = Subscribe {
        subsets: Some(subsets.collect::<Result<Vec<_>, _>>()?)
            .filter(|subsets| !subsets.is_empty()),
        from: bookmark.resume().or(options.from.map(|lsn| Resume { lsn, ..Resume::default() })),
        snapshot: Some(false),
        ..Subscribe::default()
    };
    if let Err(error) = client.send(&Request::Subscribe(request)).await {
        return Ok(error.to_string());
    }
    // Held until the last part, since a reconnect brings the whole transaction again.
    let mut parts = tempfile::spooled_tempfile(PARTS_IN_MEMORY_BYTES);
    let mut has_announced = false;
    loop {
        let received = tokio::time::timeout(SILENCE_LIMIT, client.receive())
            .await
            .context("the server is silent");
        let (response, frame) = match received.flatten() {
            Ok(received) => received,
            Err(error) => return Ok(error.to_string()),
        };
        match &response {
            Response::Txn(txn) => {
                writeln!(parts, "{frame}")?;
                if !txn.more {
                    parts.rewind()?;
                    io::copy(&mut parts, &mut io::stdout().lock())?;
                    parts = tempfile::spooled_tempfile(PARTS_IN_MEMORY_BYTES);
                }
            }
            Response::Ready(ready) if !std::mem::replace(&mut has_announced, true) => {
                ensure!(
                    !ready.handles.is_empty(),
                    "no table to follow; enable one, and grant SELECT on it to the role"
                );
                let tables: Vec<&str> =
                    ready.handles.keys().map(|subset| subset.0.as_str()).collect();
                eprintln!("following {} at LSN {}", tables.join(", "), ready.lsn);
            }
            Response::Error(ErrorReport {
                code: Code::Unavailable, subset: None, message, ..
            }) => {
                return Ok(message.clone());
            }
            Response::Error(ErrorReport { subset: Some(subset), message, .. })
                if options.tables.is_empty() && !bookmark.handles.contains_key(subset) =>
            {
                eprintln!("skipping {subset}: {message}");
            }
            Response::Error(ErrorReport { code: Code::Unauthorized, .. })
                if options.token.is_none() =>
            {
                bail!("this server needs a token; give --token")
            }
            Response::Error(failure) => bail!("{}", failure.message),
            _ => {}
        }
        bookmark.note(&response);
    }
}
