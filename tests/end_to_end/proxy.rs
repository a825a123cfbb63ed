//! pgwake behind a real nginx, and in front of poolers.

use crate::support::*;
use futures::{SinkExt, StreamExt};
use pgwake::postgres::{Database, Session};
use std::process::Stdio;
use std::sync::Arc;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Child;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};
use tokio_tungstenite::{Connector, MaybeTlsStream, WebSocketStream};

type Socket = WebSocketStream<MaybeTlsStream<TcpStream>>;

/// In place of the system's main file. One process, so that killing it leaves no worker.
const NGINX_MAIN: &str =
    "daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
    http { access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
           uwsgi_temp_path .; scgi_temp_path .; include pgwake.conf; }";

struct Nginx {
    port: u16,
    trust: Arc<rustls::ClientConfig>,
    _process: Child,
    folder: TempDir,
}

impl Nginx {
    async fn start(wake: &Sidecar) -> Nginx {
        let (port, folder) = (free_port(), tempfile::tempdir().unwrap());
        let mut site = include_str!("../../deploy/nginx.conf").to_owned();
        for (committed, here) in [
            ("listen 443", format!("listen 127.0.0.1:{port}")),
            (":7070", format!(":{}", wake.port)),
            ("/etc/ssl/pgwake", folder.path().display().to_string()),
        ] {
            assert_mentions(&site, committed);
            site = site.replace(committed, &here);
        }
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        for (name, content) in [
            ("nginx.conf", NGINX_MAIN),
            ("pgwake.conf", &site),
            ("fullchain.pem", &identity.cert.pem()),
            ("privkey.pem", &identity.signing_key.serialize_pem()),
        ] {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        let mut nginx = program("nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder.path());

        let mut roots = rustls::RootCertStore::empty();
        roots.add(identity.cert.der().clone()).unwrap();
        let crypto = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let trust = rustls::ClientConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        Nginx { port, trust: trust.into(), _process: listening(&mut nginx, port).await, folder }
    }

    fn url(&self, path: &str) -> String {
        format!("wss://127.0.0.1:{}{path}", self.port)
    }

    /// The error is the status of a refusal.
    async fn open(&self, path: &str, origin: &str) -> Result<Socket, u16> {
        let mut request = self.url(path).into_client_request().unwrap();
        request.headers_mut().insert("Origin", origin.parse().unwrap());
        let tls = Some(Connector::Rustls(self.trust.clone()));
        match tokio_tungstenite::connect_async_tls_with_config(request, None, true, tls).await {
            Ok((socket, _)) => Ok(socket),
            Err(Error::Http(response)) => Err(response.status().as_u16()),
            Err(error) => panic!("{error}"),
        }
    }
}

async fn send(socket: &mut Socket, kind: &str, payload: Value) {
    let frame = json!({"type": kind, "payload": payload}).to_string();
    socket.send(Message::text(frame)).await.unwrap();
}

async fn until(socket: &mut Socket, kind: &str) -> Value {
    loop {
        let frame = tokio::time::timeout(TIMEOUT, socket.next()).await.expect(kind);
        if let Message::Text(frame) = frame.unwrap().unwrap() {
            let mut message: Value = serde_json::from_str(&frame).unwrap();
            if message["type"] == kind {
                return message["payload"].take();
            }
        }
    }
}

#[tokio::test]
async fn the_committed_nginx_conf_carries_subsets_writes_and_origins_over_tls() {
    let (db, mut wake) = writable(&format!("{NOTE}; insert into note values (1, 'first')")).await;
    wake.stop().await;
    wake.flags.extend(["--allow-origin", "https://app.example.com"]);
    wake.start().await;
    let nginx = Nginx::start(&wake).await;

    assert_eq!(nginx.open("/sync", "https://other.example.com").await.err(), Some(403));
    assert_eq!(nginx.open("/readyz", "https://app.example.com").await.err(), Some(404));
    let mut socket = nginx.open("/sync", "https://app.example.com").await.unwrap();
    send(&mut socket, "SUBSCRIBE", json!({})).await;
    assert_eq!(until(&mut socket, "SNAPSHOT").await["rows"][0]["body"], "first");
    until(&mut socket, "READY").await;

    // More than nginx allows a request's body.
    let (id, body) = (new_id(), "x".repeat(2 << 20));
    let changes = [insert("note", json!({"id": 2, "body": body}))];
    send(&mut socket, "TXN", json!({"id": id, "changes": changes})).await;
    assert!(until(&mut socket, "TXN").await["changes"][0]["post"]["body"] == body);
    assert_eq!(db.value("select length(body) from note where id = 2").await, body.len());

    let mut tail = wake.command(&["tail", "--url", &nginx.url("/sync")]);
    tail.env("SSL_CERT_FILE", nginx.folder.path().join("fullchain.pem"));
    let mut tail = tail.stderr(Stdio::piped()).spawn().unwrap();
    let mut notices = BufReader::new(tail.stderr.take().unwrap()).lines();
    let notice = tokio::time::timeout(TIMEOUT, notices.next_line()).await.unwrap();
    assert_mentions(&notice.unwrap().unwrap(), "following note");
}

/// Returns its URL too.
async fn pgbouncer(db: &Postgres, more_settings: &str) -> (Child, String) {
    let (port, settings) = (free_port(), db.home().join("pgbouncer.ini"));
    let users = db.home().join("users");
    std::fs::write(&users, "\"postgres\" \"\"\n").unwrap();
    let content = format!(
        "[databases]\npostgres = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = trust\nauth_file = {}\n{more_settings}\n",
        db.port,
        users.display()
    );
    std::fs::write(&settings, content).unwrap();
    let mut pgbouncer = program("pgbouncer");
    // It refuses to run as root.
    if nix::unistd::geteuid().is_root() {
        pgbouncer.args(["-u", "nobody"]);
    }
    let process = listening(pgbouncer.arg("-q").arg(settings), port).await;
    (process, format!("postgres://postgres@127.0.0.1:{port}/postgres"))
}

/// The URL of a proxy that, like a pooler, leaves one parameter out of each login.
pub async fn dropping(parameter: &'static str, db: &Postgres, user: &str) -> String {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), db.port);
    let url =
        format!("postgres://{user}@{}/postgres?sslmode=disable", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut startup = vec![0; client.read_u32().await? as usize - 4];
                client.read_exact(&mut startup).await?;
                let (version, parameters) = startup.split_at(4);
                let words = Vec::from_iter(parameters.split_inclusive(|byte| *byte == 0));
                let dropped = format!("{parameter}\0");
                let kept = words.chunks(2).filter(|pair| pair[0] != dropped.as_bytes());
                let startup = [version, &Vec::from_iter(kept).concat().concat()].concat();
                let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                server.write_u32(startup.len() as u32 + 4).await?;
                server.write_all(&startup).await?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    });
    url
}

const IGNORING: &str = "ignore_startup_parameters = options";
const OTHER_DEFAULTS: &str =
    "extra_float_digits = -3\ntimezone = 'Asia/Tokyo'\ndatestyle = 'German'
    intervalstyle = sql_standard\nbytea_output = escape";

#[tokio::test]
async fn through_pgbouncer_the_advice_is_to_connect_directly() {
    let db = Postgres::start().await;
    let mut wake = Sidecar::new(&db.url());
    wake.succeeds(&["init"]).await;

    // The second is what people try after the first refusal.
    for settings in ["", IGNORING] {
        let _process;
        (_process, wake.database_url) = pgbouncer(&db, settings).await;
        for command in ["serve", "doctor"] {
            let printed = wake.fails(&[command, "--anon-role", "web"]).await;
            assert_mentions(&printed, "connect to Postgres directly");
        }
    }
}

#[tokio::test]
async fn values_stay_exact_where_the_start_up_options_are_dropped() {
    let db = Postgres::start_with(OTHER_DEFAULTS).await;
    let schema = "create table sample (id int primary key, ratio float8 default 0.1::float8 + 0.2,
        at timestamptz default '2024-02-03 04:05:06Z', span interval default '1 day 2 hours', data bytea default 'a');
        insert into sample values (1)";
    let wake = Sidecar::new(&dropping("options", &db, "postgres").await).serving(&db, schema).await;
    let mut direct = Sidecar::new(&db.url());
    direct.flags.extend(["--slot", "direct"]);
    direct.start().await;

    let (mut client, mut witness) = (wake.subscriber().await, direct.subscriber().await);
    client.accepted(&[insert("sample", json!({"id": 2, "at": "2024-02-03 04:05:06"}))]).await;
    witness.until("TXN").await;
    assert_eq!(client.rows("sample"), witness.rows("sample"));
    assert_eq!(client.rows("sample")[1]["ratio"], 0.1 + 0.2);
    assert_eq!(db.value("select count(distinct at) from sample").await, 1);

    assert_mentions(&wake.succeeds(&["doctor"]).await, "drops the start-up options");
    assert!(!direct.succeeds(&["doctor"]).await.contains("start-up options"));
}

#[tokio::test]
async fn a_session_of_a_pooler_gets_every_setting() {
    let db = Postgres::start_with(OTHER_DEFAULTS).await;
    if db.is_at_least(17).await {
        db.run("alter role postgres set transaction_timeout = '1h'").await;
    }
    let (_process, pooled) = pgbouncer(&db, IGNORING).await;
    for url in [pooled, db.url()] {
        let database = Database::parse_exactly(&format!(
            r"{url}?options=-c search_path=a,\ b -c TimeZone=CET"
        ));
        let session = Session::open(&database.unwrap()).await.unwrap();
        let sql =
            "select string_agg(coalesce(current_setting(name, true), '0'), '|') from unnest(array[
            'search_path', 'TimeZone', 'extra_float_digits', 'idle_in_transaction_session_timeout',
            'transaction_timeout']) name";
        assert_eq!(session.row(sql, &[]).await.unwrap().get::<_, &str>(0), "a, b|UTC|1|1min|0");
    }
}

#[tokio::test]
async fn a_pooler_that_shares_connections_is_refused_and_left_as_it_was() {
    let db = Postgres::start_with(OTHER_DEFAULTS).await;
    for mode in
        ["transaction", "statement", "transaction\nserver_round_robin = 1\nmin_pool_size = 2"]
    {
        let (_process, url) = pgbouncer(&db, &format!("{IGNORING}\npool_mode = {mode}")).await;
        for command in ["serve", "doctor"] {
            let printed = Sidecar::new(&url).fails(&[command, "--anon-role", "web"]).await;
            assert_mentions(&printed, "a pooler that shares connections");
        }
        let mut psql = tokio::process::Command::new(pg_bin().join("psql"));
        psql.args(["-XAt", &url, "-c", "show extra_float_digits"]);
        assert_eq!(run_expecting(true, &mut psql).await, "-3\n");
    }
}
