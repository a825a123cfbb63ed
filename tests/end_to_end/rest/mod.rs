//! `pgwake-connect pull` and `bridge`.

mod bridge;
mod bridge_changes;
mod bridge_faults;
mod configuration;
mod listening;
mod pull;
mod pull_faults;
mod rails;
mod sri;

/// For `[http]`.
const IMPATIENT: &str = "timeout = '2s'\nbackoff = '10ms'";
