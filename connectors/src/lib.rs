//! Connectors that reach pgwake only as a client does, with a token and that user's permissions.
//!
//! | module | job |
//! | --- | --- |
//! | [`sqlite`] | a SQLite file that syncs both ways |
//! | [`clickhouse`] | a history of changes, from pgwake or from MySQL |
//! | [`link`], [`fields`] | a connection to pgwake, and its rows |
//! | [`spool`] | frames that wait on disk until what they belong to is whole |
//! | [`retry`], [`stop`], [`progress`] | the course of a long job |
//! | [`text_file`] | secrets and configuration that users write |

pub mod clickhouse;
pub mod fields;
pub mod link;
pub mod progress;
pub mod retry;
pub mod spool;
pub mod sqlite;
pub mod stop;
pub mod text_file;
