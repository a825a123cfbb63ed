//! pgwake makes Postgres live in the browser. `docs/architecture.md` has the whole picture.
//!
//! | module | job |
//! | --- | --- |
//! | [`protocol`] | the messages |
//! | [`postgres`] | connecting, and values between text and JSON |
//! | [`replication`] | follows the slot into the log |
//! | [`catalog`] | the enabled tables, and when they change |
//! | [`log`] | transactions by LSN |
//! | [`filter`] | policies and `where`, compiled and evaluated |
//! | [`screen`] | windows, related rows and totals |
//! | [`access`] | from a token to a role, what that may see, and handles |
//! | [`digest`] | the hashes that handles and the ledger hold |
//! | [`snapshot`] | a subset's rows, sets and constants, from Postgres |
//! | [`fanout`] | which connections to wake |
//! | [`mod@write`] | clients' transactions |
//! | `channel` | presence and broadcast |
//! | [`limits`] | what clients may ask for |
//! | [`pool`], [`turns`], [`offload`] | sharing connections and threads among users |
//! | [`server`] | HTTP, and each connection |
//! | [`client`] | a Rust client |
//! | [`cli`] | the commands |

pub mod access;
pub mod catalog;
mod channel;
pub mod cli;
mod failpoint;
pub mod fanout;
pub mod filter;
pub mod limits;
pub mod log;
mod notify;
pub mod offload;
pub mod pool;
pub mod query;
pub mod replication;
pub mod screen;
pub mod server;
pub mod snapshot;
pub mod write;

pub use pgwake_serving::{digest, turns};
pub use {pgwake_client as client, pgwake_postgres as postgres, pgwake_protocol as protocol};
