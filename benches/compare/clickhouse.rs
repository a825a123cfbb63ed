//! `pgwake-connect clickhouse`, beside the source's own reader of its log and a direct insert of the same rows.

use crate::backlog::{Backlog, LARGE, SMALL};
use crate::database::{self, EVENT};
use crate::process::{build_the_connector, timed};
use crate::report::{Row, Target};
use crate::server::{Dam, create_slot, start_pgwake};
use crate::{rounds, support::*};
use std::process::Stdio;
use std::time::Instant;

/// About as large as the connector's. One insert of them all is slower.
const BATCH_ROWS: usize = 80_000;
const QUARTER: Backlog = Backlog { rows: 250_000, ..LARGE };
const FILL: &str = "create table event (id char(36) primary key, n int, body text, at timestamp(6), done boolean);
    delimiter //
    create procedure fill(total int, step int) begin
        declare head int default 0;
        while head < total do
            insert into event with recursive s (g) as (select head union all select g + 1 from s where g < head + step - 1)
            select bin_to_uuid(unhex(lpad(hex(g), 32, '0'))), g, repeat(md5(g), 3), now(6), g % 2 = 0 from s;
            set head = head + step;
        end while;
    end //";

pub async fn run() -> Vec<Row> {
    build_the_connector();
    [from_postgres().await, from_mysql().await].concat()
}

async fn from_postgres() -> Vec<Row> {
    let db = database::start(EVENT).await;
    let wake = start_pgwake(&db).await;
    let historian = Historian::new(wake.url(), &["--batch-interval", "1s"]).await;
    let round = async |backlog: Backlog| {
        db.run("truncate event").await;
        create_slot(&db, "reader").await;
        begin(&historian).await;
        // So that pgwake's own decoding is timed too.
        let dam = Dam::before(&db, "pgwake").await;
        backlog.write(&db).await;
        let end = db.value("pg_current_wal_lsn()").await;
        let mut reader = tokio::process::Command::new(pg_bin().join("pg_recvlogical"));
        reader.args([
            "-d",
            &db.url(),
            "--slot",
            "reader",
            "--start",
            "-F",
            "0",
            "-f",
            "-",
            "-E",
            end.as_str().unwrap(),
        ]);
        reader.args(["-o", "proto_version=1", "-o", "publication_names=pgwake"]);
        let (reading, _) = timed(reader.stdout(Stdio::null()).spawn().unwrap()).await;
        drop(dam);
        copy(&historian, backlog, reading).await
    };
    compare("pgwake", "pg_recvlogical, then an insert", round).await
}

async fn from_mysql() -> Vec<Row> {
    let db = MySql::start("--innodb-buffer-pool-size=1G --innodb-redo-log-capacity=2G").await;
    db.run(FILL).await;
    let historian = Historian::new(db.url(), &["--batch-interval", "1s"]).await;
    let round = async |backlog: Backlog| {
        db.run("truncate event").await;
        db.purge().await;
        begin(&historian).await;
        let file = db.run("show binary log status").await;
        db.run(&format!("call fill({}, {})", backlog.rows, backlog.rows_per_transaction)).await;
        let mut reader = db.client("mysqlbinlog");
        reader.args(["--read-from-remote-server", file.split_whitespace().next().unwrap()]);
        let (reading, _) = timed(reader.stdout(Stdio::null()).spawn().unwrap()).await;
        copy(&historian, backlog, reading).await
    };
    compare("MySQL", "mysqlbinlog, then an insert", round).await
}

/// A round gives our seconds, the baseline's, and our peak megabytes.
async fn compare(
    source: &str,
    baseline: &'static str,
    round: impl AsyncFn(Backlog) -> [f64; 3],
) -> Vec<Row> {
    let mut large =
        Row::new(format!("1,000,000 changes from {source}"), "s", baseline, Target::AtMost(1.5));
    let mut small = Row::new(
        format!("100,000 one-row transactions from {source}"),
        "s",
        baseline,
        Target::None,
    );
    let mut memory = Row::new(
        format!("1,000,000 changes from {source}"),
        "peak MB",
        "250,000",
        Target::AtMost(1.5),
    );
    for _ in 0..rounds() {
        let [ours, theirs, peak] = round(LARGE).await;
        large.add(ours, theirs);
        memory.add(peak, round(QUARTER).await[2]);
        let [ours, theirs, _] = round(SMALL).await;
        small.add(ours, theirs);
    }
    vec![large, small, memory]
}

async fn begin(historian: &Historian) {
    historian
        .store
        .run("drop table if exists $db.event sync; drop table if exists $db.direct sync")
        .await;
    historian.create("event").await;
    historian.copy(&["--start-from", "now", "--force-dump"]).await;
    historian.store.run("create table $db.direct as $db.event").await;
}

async fn copy(historian: &Historian, backlog: Backlog, reading: f64) -> [f64; 3] {
    let ((seconds, peak), store) = (timed(historian.spawn(&["--once"])).await, &historian.store);
    assert_eq!(
        store.query("select count(), uniqExact(n) from $db.event").await,
        json!([[backlog.rows, backlog.rows]])
    );
    store.run("optimize table $db.event final").await;
    let mut batches = Vec::new();
    for first in (0..backlog.rows).step_by(BATCH_ROWS) {
        let sql = format!(
            "select * from $db.event where n - {first} between 0 and {BATCH_ROWS} - 1 format RowBinary"
        );
        batches.push(store.post(&sql, Vec::new()).await);
    }
    let began = Instant::now();
    for rows in batches {
        store.post("insert into $db.direct FORMAT RowBinary", rows).await;
    }
    [seconds, reading + began.elapsed().as_secs_f64(), peak]
}
