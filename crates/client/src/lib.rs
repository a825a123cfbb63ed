//! A client for pgwake's protocol, in three layers.
//!
//! | type | adds |
//! | --- | --- |
//! | [`Socket`] | messages as frames |
//! | [`Connection`] | time limits, and an [`Error`] that says whether to connect again |
//! | [`ChangeStream`] | reconnecting and resuming |

mod backoff;
mod bookmark;
mod change_stream;
mod connection;
mod socket;

pub use backoff::backoff;
pub use bookmark::Bookmark;
pub use change_stream::{ChangeStream, Event};
pub use connection::{Connection, Error, Login};
pub use socket::Socket;
pub use tokio_tungstenite::tungstenite::Utf8Bytes as Frame;
