//! `pgwake-connect sqlite`: a first load beside the sqlite3 shell's `.import`, and a small sync.

use crate::database::{self, ANY_KEY, EVENT, insert_rows, key, values};
use crate::process::{build_the_connector, output, timed};
use crate::report::{Row, Target};
use crate::server::start_pgwake;
use crate::{rounds, support::*};
use std::process::Command;
use std::time::Instant;

pub const LARGE: usize = 1_000_000;

pub async fn run() -> Vec<Row> {
    build_the_connector();
    let db = database::start(&format!("{EVENT}; create table small (like event including all); create table scattered (like event including all)")).await;
    db.run(&insert_rows("1", &LARGE.to_string())).await;
    db.run(&format!("insert into small select * from event where n <= 1000; insert into scattered select {} from generate_series(1, {LARGE}) g", values(ANY_KEY, "g"))).await;
    db.run("select pgwake.enable(name::regclass, writable => true) from unnest(array['event', 'small', 'scattered']) name").await;
    db.run("vacuum").await;
    let wake = start_pgwake(&db).await;

    let mut rows = Vec::new();
    for (table, keys) in [("event", "in order"), ("scattered", "at random")] {
        let mut row = Row::new(
            format!("first load of 1,000,000 rows, keys {keys}"),
            "s",
            ".import",
            Target::AtMost(2.0),
        );
        for _ in 0..rounds() {
            let device = Device::new(wake.port);
            let (seconds, _) = timed(device.spawn(&[table])).await;
            row.add(seconds, import(&device, table));
        }
        rows.push(row);
    }
    let mut memory =
        Row::new("first load of 1,000,000 rows", "peak MB", "250,000", Target::AtMost(1.5));
    for _ in 0..rounds() {
        let peak = async |flags: &[&str]| {
            let device = Device::new(wake.port);
            timed(device.spawn(flags)).await.1
        };
        memory.add(peak(&["event"]).await, peak(&["event", "--where", "event=n <= 250000"]).await);
    }
    let mut ten = Row::new(
        "ten changes each way, among 1,000,000 rows",
        "ms",
        "among 1,000",
        Target::AtMost(1.5),
    );
    let devices = [Device::new(wake.port), Device::new(wake.port)];
    for (device, table) in devices.iter().zip(["event", "small"]) {
        device.sync_with(&[table]).await;
    }
    for _ in 0..3 * rounds() {
        ten.add(
            ten_changes(&db, &devices[0], "event").await,
            ten_changes(&db, &devices[1], "small").await,
        );
    }
    rows.into_iter().chain([memory, ten]).collect()
}

/// The device's rows, in the order that they came, into the same definition.
pub fn import(device: &Device, table: &str) -> f64 {
    let [csv, file] = ["rows.csv", "imported.db"].map(|name| device.path.with_file_name(name));
    let shell = |file: &std::path::Path, commands: &[&str]| {
        output(Command::new("sqlite3").arg(file).args(commands))
    };
    shell(
        &device.path,
        &[".mode csv", &format!(".once {csv:?}"), &format!("select * from {table}")],
    );
    let definition = device.query(&format!("select sql from sqlite_master where name = '{table}'"));
    let began = Instant::now();
    shell(&file, &[definition[0][0].as_str().unwrap(), &format!(".import --csv {csv:?} {table}")]);
    let seconds = began.elapsed().as_secs_f64();
    assert_eq!(shell(&file, &[&format!("select count(*) from {table}")]).trim(), LARGE.to_string());
    seconds
}

async fn ten_changes(db: &Postgres, device: &Device, table: &str) -> f64 {
    db.run(&format!(
        "update {table} set done = not done where id between {} and {}",
        key("1"),
        key("10")
    ))
    .await;
    device.run(&format!("update {table} set done = not done where rowid between 101 and 110"));
    let began = Instant::now();
    assert_mentions(&device.sync_with(&[table]).await, "10 sent, 10 received, 0 conflicts");
    began.elapsed().as_secs_f64() * 1e3
}
