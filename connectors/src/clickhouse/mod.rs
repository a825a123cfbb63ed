//! A history of every change in ClickHouse, from pgwake or from MySQL.
//!
//! ```text
//! pgwake ─┐          ┌─► batch ─► writer ─┐
//!         ├─ source ─┤     ▲              ├─► lease ─► server
//! mysql ──┘          └─────┼───► dump ────┘
//!                        plan: mask, encode
//! ```
//!
//! `scheduler` decides what is copied next, and `copier` does it. `repair` finds what the stream lacks.

mod batch;
mod copier;
mod destination;
mod dump;
mod encode;
mod lease;
mod mask;
mod metrics;
mod model;
mod mysql;
mod options;
mod patterns;
mod pgwake;
mod plan;
mod repair;
mod rules;
mod scheduler;
mod schema;
mod server;
mod settings;
mod source;
mod state;
mod types;
mod writer;

pub use options::Options;

use crate::progress::say;
use crate::stop;
use anyhow::{Context, Result, bail, ensure};
use lease::Lease;
use metrics::Metrics;
use rules::Rules;
use scheduler::Scheduler;
use server::{Server, quoted};
use source::Source;
use std::sync::Arc;

pub async fn run(options: Options) -> Result<()> {
    let rules = options.rules()?;
    if let Some((value, hash)) = options.print_hash.as_ref().zip(rules.masks.hash.as_ref()) {
        say(hash.of(value.as_bytes()));
        return Ok(());
    }
    let from = options.from.as_deref().unwrap_or_default().trim();
    match from.split_once("://").map(|(scheme, _)| scheme) {
        Some("mysql") => copy(mysql::MySql::new(from)?, &options, rules).await,
        Some("ws" | "wss") => {
            copy(pgwake::Pgwake::new(from, &options.token), &options, rules).await
        }
        _ => bail!(
            "--from must be pgwake's WebSocket, like ws://127.0.0.1:7070/sync, or like mysql://USER:PASSWORD@HOST/DATABASE"
        ),
    }
}

async fn copy(mut source: impl Source, options: &Options, rules: Rules) -> Result<()> {
    let server = options.to.as_deref().map(Server::new).transpose()?;
    if options.print_schema {
        return print_schema(&mut source, server.as_ref(), &rules).await;
    }
    let (lease, metrics) =
        (Arc::new(Lease::new(server.context("give --to")?)), Arc::new(Metrics::new()));
    if let Some(address) = &options.metrics_listen {
        metrics.clone().serve(address).await?;
    }
    let mut scheduler = Scheduler::new(source, options, rules, lease, metrics.clone());
    let outcome =
        if options.once { scheduler.run().await } else { stop::at_a_signal(scheduler.run()).await };
    outcome.map(|()| say(metrics))
}

async fn print_schema(
    source: &mut impl Source,
    server: Option<&Server>,
    rules: &Rules,
) -> Result<()> {
    let tables = source.tables().await?;
    ensure!(!tables.is_empty(), "the source has no table that this user may read");
    rules.check_patterns(&tables, &Vec::new())?;
    server.iter().for_each(|server| {
        say(format_args!("CREATE DATABASE IF NOT EXISTS {};\n", quoted(&server.database)))
    });
    for table in &tables {
        let name = server.map_or_else(|| quoted(&table.name), |server| server.table(&table.name));
        say(format_args!("{}\n", schema::definition(&name, table, rules)));
    }
    Ok(())
}
