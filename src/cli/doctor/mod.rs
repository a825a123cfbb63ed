//! `pgwake doctor`: says what is wrong, and what mends it.
//!
//! Each part only reads, needs no superuser, and runs whatever the parts before it found.

mod capacity;
mod failover;
mod nats;
mod report;
mod rights;
mod settings;
mod slots;
mod tables;
mod unset;

use super::DatabaseOption;
use super::serve::{RoleOptions, SettingsOption, SlotOption};
use super::store::NatsOptions;
use crate::catalog::install;
use crate::postgres::Session;
use crate::replication;
use anyhow::Result;
use report::Report;
use std::collections::BTreeSet;
use std::sync::Arc;

#[derive(clap::Args)]
#[command(
    after_help = "Give the slot, log, roles and settings that you give to `serve`. Without roles, it takes every \
    role that may read an enabled table.\nIt changes nothing. It exits with 1 after a PROBLEM, but not after a WARNING."
)]
pub struct Options {
    #[command(flatten)]
    database: DatabaseOption,
    #[command(flatten)]
    roles: RoleOptions,
    #[command(flatten)]
    settings: SettingsOption,
    #[command(flatten)]
    slot: SlotOption,
    #[command(flatten)]
    nats: NatsOptions,
}

pub async fn run(options: Options) -> Result<()> {
    let (database, slot) = (Arc::new(options.database.parse()?), &options.slot.slot);
    let nats = options.nats.address()?;
    let settings = options.settings.parse()?;
    let session = Session::open(&database).await?;
    let mut report = Report::default();

    // It also refuses a Postgres that is too old.
    let is_installed = report.require(install::require_installed(&session).await);
    report.require(replication::check_settings(&session).await);
    let outcome = settings::check(&session, &mut report).await;
    report.finish("the settings", outcome);
    let outcome = capacity::check(&session, &database, slot, &mut report).await;
    report.finish("the free slots and connections", outcome);
    let outcome = slots::check(&session, slot, &mut report).await;
    report.finish("the slots", outcome);
    let outcome = failover::check(&session, slot, &mut report).await;
    report.finish("the standbys", outcome);
    if let Some(address) = &nats {
        let outcome = nats::check(address, slot, &report).await;
        report.finish("NATS", outcome);
    }
    let outcome = rights::check_ownership(&session, &mut report).await;
    report.finish("the owners", outcome);

    let (anon_role, token_roles) = options.roles.tidied();
    let mut roles = Vec::from_iter(BTreeSet::from_iter(anon_role.into_iter().chain(token_roles)));
    if roles.is_empty() {
        // Without the schema there are none.
        roles = rights::likely_roles(&session).await.unwrap_or_default();
    }
    for role in &roles {
        report.require(session.require_role(role, &database.user).await);
    }
    let outcome = tables::check(session, &database, (roles, &settings), &mut report).await;
    // Otherwise the cause of a failure has been named already.
    if is_installed {
        report.finish("the tables", outcome);
    }
    report.conclude()
}
