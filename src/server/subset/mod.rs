//! What each subset of a connection is sent. No I/O: where Postgres must be asked, a subset says what
//! it needs, and `load` gets it.

pub mod admission;
pub mod feed;
pub mod filter_state;
mod interests;
pub mod job;
pub mod kind;
mod prescan;
pub mod subscription;
pub mod subscriptions;
