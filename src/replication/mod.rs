//! Follows the replication slot into the log.
//!
//! ```text
//! wire ─► pgoutput ─► assembler ─► recorder ─► sink ─► embedded log, fanout
//!                        │ definitions, …       └─► shared log ─► every instance's reader ─► fanout
//! ```
//!
//! The slot is confirmed only for what is durable in the log, and always starts again from where it
//! was confirmed. What it then sends a second time must match the log.

mod assembler;
mod definitions;
mod doubts;
mod follower;
mod history;
mod interim;
mod login;
mod overlap;
mod pacer;
mod partitions;
pub mod pgoutput;
mod pump;
mod reader;
mod recorder;
mod settings;
mod sink;
mod slot;
mod source;
mod standby;
mod transaction;
mod vouching;
mod wire;

pub use follower::Follower;
pub use settings::check_settings;
pub use sink::Store;
pub use slot::{check_login, remove as remove_slot};
pub use source::LogSource;
