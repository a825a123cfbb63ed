//! What each subset of a connection is sent. No I/O: where Postgres must be asked, the feed stops
//! and `load` takes over.

pub mod admission;
pub mod feed;
pub mod filter_state;
mod prescan;
pub mod subscription;
pub mod subscriptions;
