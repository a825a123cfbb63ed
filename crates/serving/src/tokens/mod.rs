//! Whether a token is genuine, current and meant for this server. Only `jwks` does I/O.

mod jwks;
mod jws;
mod secret;
mod verifier;

pub use jwks::Jwks;
pub use secret::Secret;
pub use verifier::{Parties, Token, Verifier, claim_text, expired, time_until};
