//! Connectors. They reach pgwake only as a client does, with a token and that user's permissions.
//!
//! | module | job |
//! | --- | --- |
//! | [`sqlite`] | a SQLite file that syncs both ways |
//! | [`clickhouse`] | a history of changes, from pgwake or from MySQL |
//! | [`master`] | MySQL's tables, served as pgwake serves Postgres's |
//! | [`pull`] | a REST API mirrored into a table |
//! | [`bridge`] | a table and a REST resource kept equal both ways |
//! | `rest`, `listener` | what those two share, and a small HTTP server |
//! | `mysql`, `values`, `document` | reading MySQL, and the form of its values |
//! | [`link`], [`fields`] | signing in to pgwake, and its rows |
//! | [`spool`] | frames that wait on disk until what they belong to is whole |
//! | [`retry`], [`stop`], [`progress`] | the course of a long job |
//! | [`text_file`] | secrets and configuration that users write |

pub mod bridge;
pub mod clickhouse;
mod document;
pub mod fields;
pub mod link;
mod listener;
pub mod master;
mod mysql;
pub mod progress;
pub mod pull;
mod rest;
pub mod retry;
pub mod spool;
pub mod sqlite;
pub mod stop;
pub mod text_file;
mod values;
