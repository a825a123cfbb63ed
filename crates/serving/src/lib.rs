//! What `pgwake serve` and `pgwake-connect mysql-master` share, whatever database is behind them.
//!
//! | module | job |
//! | --- | --- |
//! | [`http`], [`tls`], [`origin`], [`connection_limit`] | from a port to a WebSocket |
//! | [`tokens`] | whether a token holds |
//! | [`options`], [`secrets`], [`logging`] | the flags for those, and the log |
//! | [`turns`] | sharing what is scarce among users |
//! | [`digest`], [`write_digest`], [`canonical`] | the hashes that handles and ledgers hold |

pub mod canonical;
pub mod connection_limit;
pub mod digest;
pub mod http;
pub mod logging;
pub mod options;
pub mod origin;
pub mod secrets;
pub mod tls;
pub mod tokens;
pub mod turns;
pub mod write_digest;
