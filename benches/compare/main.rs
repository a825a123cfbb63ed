//! pgwake beside a Node relay, `pg_recvlogical`, `COPY` and pgbench. `docs/performance.md` has the method.
//!
//! Arguments name the parts to run; without any, all run and the chart is drawn. Linux only.

#[allow(dead_code, unused_imports)]
#[path = "../../tests/end_to_end/support/mod.rs"]
mod support;

mod backlog;
mod bridge;
mod channels;
mod chart;
mod clickhouse;
mod connections;
mod database;
mod growth;
mod latency;
mod memory;
mod mysql_master;
mod process;
mod pull;
mod queried;
mod queued;
mod report;
mod resume;
mod screen_shapes;
mod screens;
mod server;
mod shared;
mod snapshot;
mod sqlite;
mod subscriber;
mod takeover;
mod users;
mod web_client;
mod writes;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use report::Row;
use std::path::Path;

const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(20 * 60);

fn rounds() -> usize {
    let Ok(text) = std::env::var("PGWAKE_BENCH_ROUNDS") else { return 5 };
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.unwrap_or_else(|| refuse(format!("PGWAKE_BENCH_ROUNDS must be 1 or more, not {text:?}")))
}

fn refuse(message: String) -> ! {
    eprintln!("error: {message}");
    std::process::exit(2)
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let parts: [(&str, LocalBoxFuture<'_, Vec<Row>>); 25] = [
        ("drain", backlog::drain().boxed_local()),
        ("fanout", backlog::fan_out().boxed_local()),
        ("latency", latency::run().boxed_local()),
        ("users", users::run().boxed_local()),
        ("growth", growth::run().boxed_local()),
        ("screens", screens::run().boxed_local()),
        ("viewers", screen_shapes::at_scale().boxed_local()),
        ("shapes", screen_shapes::other_shapes().boxed_local()),
        ("queried", queried::run().boxed_local()),
        ("snapshot", snapshot::run().boxed_local()),
        ("client", web_client::run().boxed_local()),
        ("writes", writes::run().boxed_local()),
        ("queued", queued::run().boxed_local()),
        ("channels", channels::run().boxed_local()),
        ("memory", memory::run().boxed_local()),
        ("resume", resume::run().boxed_local()),
        (
            "scale",
            async { [backlog::at_scale().await, snapshot::at_scale().await].concat() }
                .boxed_local(),
        ),
        ("jetstream", shared::run().boxed_local()),
        ("sqlite", sqlite::run().boxed_local()),
        ("mysql", mysql_master::run().boxed_local()),
        ("clickhouse", clickhouse::run().boxed_local()),
        ("pull", pull::run().boxed_local()),
        ("bridge", bridge::run().boxed_local()),
        ("takeover", takeover::run().boxed_local()),
        ("connections", connections::run().boxed_local()),
    ];
    let names = parts.each_ref().map(|(name, _)| *name);
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        refuse(format!("there is no part {unknown:?}; the parts are {}", names.join(", ")));
    }
    let files = rlimit::increase_nofile_limit(u64::MAX).unwrap();
    assert!(files > 11_000, "raise `ulimit -Hn` above 11,000");

    println!("{} rounds on {}\n\n{}", rounds(), process::machine(), report::HEADER);
    let mut rows = Vec::new();
    for (name, part) in parts {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            let measured = tokio::time::timeout(TIMEOUT, part).await.expect("a row never came");
            rows.extend(measured.into_iter().inspect(|row| println!("{row}")));
        }
    }
    if wanted.is_empty() {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("performance.svg");
        std::fs::write(&path, chart::draw(&rows)).unwrap();
        println!("\nThe chart is in {}", path.display());
    }
}
