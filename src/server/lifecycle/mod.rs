//! Starting, stopping, and how much the server takes on.

pub mod connection_limit;
pub mod drain;
pub mod stall;
pub mod startup;
