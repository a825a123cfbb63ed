//! Starting and stopping.

pub mod drain;
pub mod stall;
pub mod startup;
