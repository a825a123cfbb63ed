//! Gets from Postgres and the log what subsets need in order to start, or to go on.

pub mod loader;
pub mod membership_change;
pub mod replay_start;
pub mod restore;
pub mod revalidation;
pub mod snapshot_range;
