//! An API's list, mirrored into a table in sri2db's layout.
//!
//! ```no_run
//! use pgwake_connect::pull::{Config, Method};
//!
//! # async fn example() -> anyhow::Result<()> {
//! for mirror in Config::read("pull.toml".as_ref())?.mirrors {
//!     println!("{mirror}: {}", mirror.sync(Method::Delta.into()).await?);
//! }
//! # Ok(())
//! # }
//! ```

mod broadcast;
mod command;
mod config;
mod resource;
mod store;
mod sync;

pub use command::{Options, run};
pub use config::{Config, Mirror};
pub use store::Busy;

use jiff::Timestamp;
use serde::Deserialize;
use std::fmt;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Method {
    /// List everything
    Full,
    /// List what was changed or deleted since the last delta
    Delta,
    /// List what was changed, and the links of all, to find what has left or joined the list
    #[value(alias = "safe-delta")]
    SafeDelta,
}

#[derive(Debug, Clone, Copy)]
pub struct Run {
    pub method: Method,
    /// In the place of the stored time, which then stays as it is.
    pub since: Option<Timestamp>,
    pub is_dry: bool,
}

/// In rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Outcome {
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl Method {
    fn sync_type(self) -> &'static str {
        match self {
            Method::Full => "FULL",
            Method::Delta => "DELTA",
            Method::SafeDelta => "SAFEDELTA",
        }
    }
}

impl From<Method> for Run {
    fn from(method: Method) -> Run {
        Run { method, since: None, is_dry: false }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "{} inserted, {} updated, {} deleted",
            self.inserted, self.updated, self.deleted
        )
    }
}
