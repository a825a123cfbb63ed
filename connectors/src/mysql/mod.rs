//! Reading MySQL: its catalog, its tables' rows and its binlog.

pub mod binlog;
pub mod cascade;
pub mod catalog;
pub mod charset;
pub mod connection;
pub mod dump;
pub mod foreign_keys;
pub mod gtid;
pub mod labels;
pub mod layout;
pub mod statement;
pub mod values;
