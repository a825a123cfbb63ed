//! A client for pgwake's protocol.
//!
//! ```no_run
//! # use pgwake_client::{Client, Error, Login, Update};
//! # use pgwake_protocol::{Subset, SubsetId, TableName};
//! # async fn follow(login: Login) -> Result<(), Error> {
//! let mut client = Client::open(login, &[Subset::whole(TableName("todo".into()))]).await?;
//! loop {
//!     if let Update::Moved = client.next().await?
//!         && let Some(rows) = client.replica().rows(&SubsetId("todo".into()))
//!     {
//!         println!("{} to do", rows.count());
//!     }
//! }
//! # }
//! ```
//!
//! | type | gives |
//! | --- | --- |
//! | [`Client`] | a [`Replica`] in memory and writes, across connections |
//! | [`ChangeStream`] | changes only, across connections |
//! | [`Connection`] | one connection with time limits, and an [`Error`] that says whether to try another |
//! | [`Socket`] | messages as frames |

mod backoff;
mod bookmark;
mod change_stream;
mod client;
mod connection;
mod reconnecting;
mod replica;
mod socket;

pub use backoff::backoff;
pub use bookmark::Bookmark;
pub use change_stream::{ChangeStream, Event};
pub use client::{Client, Update};
pub use connection::{Connection, Error, Login};
pub use replica::Replica;
pub use socket::Socket;
pub use tokio_tungstenite::tungstenite::Utf8Bytes as Frame;
