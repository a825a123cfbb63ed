use pgwake::postgres::{Database, Session};
use serde_json::Value;
use std::cell::Cell;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tempfile::TempDir;

pub const TIMEOUT: Duration = Duration::from_secs(60);
pub const C_LOCALE: &str = "--locale=C";

pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !holds().await {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Below the range that the system hands out, so no other socket takes it while a server restarts.
pub fn free_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    let candidates = std::iter::repeat_with(|| {
        let count = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        (10_000 + (std::process::id() % 40 * 500 + count) % 20_000) as u16
    });
    // It must not listen: a process that another test forks meanwhile would keep the port until its `exec`.
    let is_free = |port: &u16| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], *port).into()).is_ok()
    };
    candidates.into_iter().find(is_free).unwrap()
}

pub fn pg_bin() -> PathBuf {
    std::env::var_os("PG_BIN").map(PathBuf::from).unwrap_or_else(|| {
        let output = Command::new("pg_config").arg("--bindir").output().expect("run scripts/test");
        String::from_utf8(output.stdout).unwrap().trim().into()
    })
}

/// Postgres refuses to run as root.
fn account() -> Option<(u32, u32)> {
    let nobody = || nix::unistd::User::from_name("nobody").unwrap().unwrap();
    nix::unistd::geteuid().is_root().then(nobody).map(|user| (user.uid.as_raw(), user.gid.as_raw()))
}

/// A throwaway cluster. The roles `web` and `member` may use every table that is made in it.
pub struct Postgres {
    pub port: u16,
    home: TempDir,
}

impl Postgres {
    pub async fn start() -> Postgres {
        Postgres::start_with("").await
    }

    pub async fn start_with(settings: &str) -> Postgres {
        Postgres::start_in(C_LOCALE, settings).await
    }

    /// `locale` has flags for initdb.
    pub async fn start_in(locale: &str, settings: &str) -> Postgres {
        let db = Postgres::homed();
        db.create_cluster(locale);
        db.launch(settings);
        db.run(
            "create role web; create role member;
             alter default privileges grant select, insert, update, delete on tables to web, member;
             alter default privileges grant usage on sequences to web, member",
        )
        .await;
        db
    }

    /// A test's first cluster is a copy, which is several times quicker than initdb. Further ones are
    /// not, so that they have other system ids.
    fn create_cluster(&self, locale: &str) {
        static TEMPLATE: Mutex<()> = Mutex::new(());
        thread_local!(static HAS_ONE: Cell<bool> = const { Cell::new(false) });
        let (initdb, data) = (pg_bin().join("initdb"), self.home().join("data"));
        let run_initdb = || {
            self.tool(&initdb, &format!("-D data -U postgres -A trust -E UTF8 --no-sync {locale}"))
        };
        if HAS_ONE.replace(true) || locale != C_LOCALE {
            return run_initdb();
        }
        let copy = |from: &Path, to: &Path| {
            assert!(Command::new("cp").arg("-Rp").args([from, to]).status().unwrap().success())
        };
        let version = (&initdb, std::fs::metadata(&initdb).unwrap().modified().unwrap(), account());
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let template =
            folder.join(format!("cluster-{:x}", pgwake::digest::short_digest_of(&version)));
        let making = TEMPLATE.lock();
        if template.exists() {
            drop(making);
            return copy(&template, &data);
        }
        run_initdb();
        let unfinished = tempfile::tempdir_in(folder).unwrap();
        copy(&data, &unfinished.path().join("data"));
        // Another test program may have been quicker.
        let _ = std::fs::rename(unfinished.path().join("data"), template);
    }

    /// It streams through the physical slot `standby`.
    pub fn standby(&self, settings: &str) -> Postgres {
        self.copied_with("-R -C -S standby", settings)
    }

    pub fn slotless_standby(&self) -> Postgres {
        self.copied_with("-R", "")
    }

    /// `flags` are for pg_basebackup.
    fn copied_with(&self, flags: &str, settings: &str) -> Postgres {
        let copy = Postgres::homed();
        let backup = format!("-D data -d {} -c fast -N {flags}", self.url());
        copy.tool(pg_bin().join("pg_basebackup"), &backup);
        copy.launch(settings);
        copy
    }

    /// These settings take the place of those that it started with.
    pub fn restart_with(&self, settings: &str) {
        self.control("stop -m fast");
        self.launch(settings);
    }

    fn homed() -> Postgres {
        let db = Postgres { port: free_port(), home: tempfile::tempdir_in("/tmp").unwrap() };
        let (user, group) = account().unzip();
        std::os::unix::fs::chown(db.home(), user, group).unwrap();
        db
    }

    fn launch(&self, settings: &str) {
        let (port, home) = (self.port, self.home().display());
        let configuration = format!(
            "port = {port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = '{home}'\n\
             wal_level = logical\nfsync = off\nmax_prepared_transactions = 2\n{settings}"
        );
        self.write("postgresql.conf", &configuration);
        self.control("start");
    }

    pub async fn set(&self, setting: &str, value: &str) {
        self.run(&format!("alter system set {setting} = '{value}'")).await;
        self.run("select pg_reload_conf()").await;
        self.until(&format!("current_setting('{setting}') = '{value}'")).await;
    }

    /// As the role that [`super::owned_by_app`] makes.
    pub async fn migrate(&self, statements: &str) {
        let owner = Database::parse_exactly(&self.url_for("app")).unwrap();
        Session::open(&owner).await.unwrap().run(statements).await.expect(statements);
    }

    pub async fn is_at_least(&self, major: u32) -> bool {
        self.value(&format!("current_setting('server_version_num')::int >= {major}0000")).await
            == true
    }

    /// Also on a standby, which a [`Session`] refuses.
    pub fn holds(&self, condition: &str) -> bool {
        let mut psql = self.command(pg_bin().join("psql"), &format!("-XAt {} -c", self.url()));
        psql.arg(format!("select {condition}")).output().unwrap().stdout == b"t\n"
    }

    pub async fn until_durable(&self) {
        let written = self.lsn().await;
        let confirmed = "select confirmed_flush_lsn - '0/0' from pg_replication_slots where slot_name = 'pgwake'";
        self.until(&format!("({confirmed}) >= {written}")).await;
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.home().join("log")).unwrap()
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// A file in the data directory, private as Postgres wants its key.
    pub fn write(&self, name: &str, content: &str) {
        let (path, (user, group)) = (self.home().join("data").join(name), account().unzip());
        std::fs::write(&path, content).unwrap();
        std::fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o600))
            .unwrap();
        std::os::unix::fs::chown(path, user, group).unwrap();
    }

    fn command(&self, program: impl AsRef<Path>, arguments: &str) -> Command {
        let mut command = Command::new(program.as_ref());
        command.args(arguments.split(' ')).current_dir(self.home()).env("LC_ALL", "C");
        if let Some((user, group)) = account() {
            command.uid(user).gid(group);
        }
        command
    }

    pub fn tool(&self, program: impl AsRef<Path>, arguments: &str) {
        let output = self.command(program, arguments).output().unwrap();
        let log = || std::fs::read_to_string(self.home().join("log")).unwrap_or_default();
        assert!(output.status.success(), "{arguments}: {output:?}\n{}", log());
    }

    /// `start`, `stop -m fast` and the like.
    pub fn control(&self, action: &str) {
        self.tool(pg_bin().join("pg_ctl"), &format!("-D data -l log -w -t 30 {action}"));
    }

    pub fn url(&self) -> String {
        self.url_for("postgres")
    }

    pub fn url_for(&self, credentials: &str) -> String {
        format!("postgres://{credentials}@127.0.0.1:{}/postgres", self.port)
    }

    pub async fn session(&self) -> Session {
        Session::open(&Database::parse_exactly(&self.url()).unwrap()).await.unwrap()
    }

    /// As one transaction.
    pub async fn run(&self, statements: &str) {
        self.session().await.run(statements).await.expect(statements);
    }

    pub async fn value(&self, expression: &str) -> Value {
        let sql = format!("select coalesce(to_json(({expression}))::text, 'null')");
        serde_json::from_str(self.session().await.row(&sql, &[]).await.expect(&sql).get(0)).unwrap()
    }

    pub async fn until(&self, condition: &str) {
        eventually(condition, async || self.value(condition).await == true).await;
    }

    /// As the protocol has them, for types whose JSON is that of `to_json`.
    pub async fn rows(&self, table: &str) -> Vec<Value> {
        let rows =
            self.value(&format!("select coalesce(jsonb_agg(row), '[]') from {table} row")).await;
        in_order(rows.as_array().unwrap().iter().cloned())
    }

    pub async fn lsn(&self) -> u64 {
        self.value("pg_current_wal_lsn() - '0/0'").await.as_u64().unwrap()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.command(pg_bin().join("pg_ctl"), "-D data -m immediate -w stop").output();
    }
}

pub fn in_order(rows: impl IntoIterator<Item = Value>) -> Vec<Value> {
    let mut rows: Vec<Value> = rows.into_iter().collect();
    rows.sort_by_cached_key(Value::to_string);
    rows
}
