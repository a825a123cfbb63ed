//! The shared log's stream. A missing one is fine: `serve` makes it.

use super::report::Report;
use crate::cli::store::DEFAULT_RETENTION;
use crate::log::shared::{Address, Stream};
use anyhow::Result;

pub async fn check(address: &Address, slot: &str, report: &Report) -> Result<()> {
    let stream = Stream::connect(address, slot, DEFAULT_RETENTION, None).await?;
    let version = stream.server_version();
    if version.starts_with("2.9.") {
        report.warning(format_args!(
            "NATS {version} cannot sync a message before it acknowledges it, so a power cut may \
             reload clients; upgrade to 2.10 or later, and set `sync_interval: always`"
        ));
    } else {
        report
            .note("check that NATS has `sync_interval: always`, or a power cut may reload clients");
    }
    let Some(info) = stream.info().await? else {
        report.note(format_args!("NATS has no stream \"{slot}\" yet; `serve` makes it, if there is room for --retain-bytes"));
        return Ok(());
    };
    if info.config.num_replicas < 3 {
        report.warning(format_args!(
            "the stream \"{slot}\" has {} of 3 replicas, so every instance stops if a node of NATS does; \
             run a cluster of three, and `serve` with --log-replicas 3",
            info.config.num_replicas
        ));
    }
    let replicas = info.cluster.into_iter().flat_map(|cluster| cluster.replicas);
    for replica in replicas.filter(|replica| replica.offline || !replica.current) {
        report.warning(format_args!(
            "the stream's replica on \"{}\" is down or behind",
            replica.name
        ));
    }
    Ok(())
}
