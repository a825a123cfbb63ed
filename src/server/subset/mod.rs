//! What each subset of a connection is sent. No I/O: where Postgres must be asked, a subset says what
//! it needs, and `load` gets it.

pub mod admission;
pub mod feed;
pub mod filter_state;
mod interests;
pub mod job;
pub mod kind;
pub mod linking;
pub mod member;
mod prescan;
pub mod screens;
pub mod subscription;
pub mod subscriptions;
pub mod watch;
