//! A WebSocket's bytes, in and out.

mod batch;
mod deframer;
pub mod frames;
pub mod intake;
pub mod outbox;
pub mod socket;
pub mod spool;
pub mod wire;
