//! `pgwake-connect mysql-master`, through a SQLite replica: a first load, edits, and a cascade.

use crate::process::{build_the_connector, output, peak_megabytes, timed};
use crate::report::{Row, Target};
use crate::sqlite::{LARGE, import};
use crate::{rounds, support::*};
use std::process::Command;
use std::time::Instant;

const FLAGS: &str = "--gtid-mode=OFF --innodb-buffer-pool-size=1G --innodb-redo-log-capacity=2G";
const DURABLE: &str = "set global innodb_flush_log_at_trx_commit = 1, global sync_binlog = 1";
const TABLES: [(&str, usize); 2] = [("event", LARGE), ("tenth", LARGE / 10)];
const EDITS: usize = 1_000;

/// Ten events have one parent.
fn schema((table, rows): (&str, usize)) -> String {
    format!(
        "create table {table}_parent (id int primary key);
         create table {table} (id char(36) primary key, n int, body text, at timestamp(6), done boolean, parent int,
             foreign key (parent) references {table}_parent (id) on delete cascade);
         set cte_max_recursion_depth = {rows};
         insert into {table}_parent with recursive g (n) as (select 0 union all select n + 1 from g where n < {rows} / 10) table g;
         insert into {table} with recursive g (n) as (select 1 union all select n + 1 from g where n < {rows})
         select bin_to_uuid(unhex(lpad(hex(n), 32, '0'))), n, repeat(md5(n), 3), now(6), n % 2, n div 10 from g;"
    )
}

pub async fn run() -> Vec<Row> {
    build_the_connector();
    let (db, mut master) =
        mastered(FLAGS, &TABLES.map(schema).concat(), "--writable event,tenth").await;
    db.run(DURABLE).await;
    let device = |master: &Master| {
        let mut device = Device::new(master.port);
        device.user = Some("ann");
        device
    };
    let mut load = Row::new(
        "first load of 1,000,000 rows",
        "s",
        "mysqldump, then .import",
        Target::AtMost(2.0),
    );
    let mut memory = ["master", "replica"].map(|whose| {
        Row::new(
            format!("the {whose}'s memory for it"),
            "peak MB",
            "100,000 rows",
            Target::AtMost(1.5),
        )
    });
    for _ in 0..rounds() {
        let mut peaks = Vec::new();
        for (table, rows) in TABLES {
            master.start().await;
            let device = device(&master);
            let (seconds, peak) = timed(device.spawn(&[table])).await;
            peaks.push([peak_megabytes(master.process.as_ref().unwrap().id().unwrap()), peak]);
            if rows == LARGE {
                load.add(seconds, dump(&db, &device).await + import(&device, table));
            }
        }
        memory
            .iter_mut()
            .enumerate()
            .for_each(|(whose, row)| row.add(peaks[0][whose], peaks[1][whose]));
    }

    let mut cascade = Row::new(
        "a sync after ten rows went by a cascade, among 1,000,000",
        "ms",
        "among 100,000",
        Target::AtMost(1.5),
    );
    let mut edits =
        Row::new("a sync of 1,000 edits", "s", "1,000 UPDATEs from mysql", Target::None);
    let devices = TABLES.map(|(table, _)| (table, device(&master)));
    for (table, device) in &devices {
        device.sync_with(&[table]).await;
    }
    for round in 1..=rounds() {
        let mut times = Vec::new();
        for (table, device) in &devices {
            db.run(&format!("delete from {table}_parent where id = 5000 + {round}")).await;
            times.push(1e3 * sync(device, table, "0 sent, 10 received").await);
        }
        cascade.add(times[0], times[1]);
        let (table, device) = &devices[0];
        device.run(&format!("update {table} set done = not done where n <= {EDITS}"));
        let ours = sync(device, table, "1000 sent, 0 received").await;
        let update = |n: usize| {
            format!(
                "update {table} set n = n + 1 where id = bin_to_uuid(unhex(lpad(hex({}), 32, '0')));",
                EDITS + n
            )
        };
        let (statements, began) = (String::from_iter((1..=EDITS).map(update)), Instant::now());
        db.run(&statements).await;
        edits.add(ours, began.elapsed().as_secs_f64());
        sync(device, table, "0 sent, 1000 received").await;
    }
    [load].into_iter().chain(memory).chain([cascade, edits]).collect()
}

async fn dump(db: &MySql, device: &Device) -> f64 {
    let (file, mut dump) = (device.path.with_file_name("dump.sql"), db.client("mysqldump"));
    let dump: &mut Command = dump
        .args(["--single-transaction", "shop", "event", "--result-file"])
        .arg(file)
        .as_std_mut();
    let began = Instant::now();
    output(dump);
    began.elapsed().as_secs_f64()
}

async fn sync(device: &Device, table: &str, expected: &str) -> f64 {
    let began = Instant::now();
    assert_mentions(&device.sync_with(&[table]).await, expected);
    began.elapsed().as_secs_f64()
}
