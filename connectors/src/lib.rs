//! Connectors that reach pgwake only as a client does, with a token and that user's permissions.
//!
//! | module | job |
//! | --- | --- |
//! | [`link`] | a connection to pgwake, and which failures pass |
//! | [`spool`] | frames that wait on disk until what they belong to is whole |
//! | [`progress`] | says how far a long job has come |
//! | [`text_file`] | secrets and configuration that users write |
//! | [`sqlite`] | a SQLite file that syncs both ways |

pub mod link;
pub mod progress;
pub mod spool;
pub mod sqlite;
pub mod text_file;
