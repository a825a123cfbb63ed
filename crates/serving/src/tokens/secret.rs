//! The secret that pgwake shares with whoever signs tokens.

use super::jws::VerifyingKey;
use anyhow::{Result, ensure};
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header};

/// RFC 7518 asks for a key as long as the hash.
const MIN_BYTES: usize = 32;

/// Has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// `origin` says in errors where the text came from.
    pub fn new(text: String, origin: &str) -> Result<Secret> {
        ensure!(
            text.trim_matches(['"', '\'']).trim() == text,
            "{origin} starts or ends with white space or a quote; remove that"
        );
        ensure!(
            text.len() >= MIN_BYTES,
            "{origin} must have at least {MIN_BYTES} bytes; `openssl rand -hex 32` makes one"
        );
        Ok(Secret(text))
    }

    pub fn sign(&self, claims: &impl serde::Serialize) -> Result<String> {
        let key = EncodingKey::from_secret(self.0.as_bytes())?;
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &key)?)
    }

    pub(super) fn verifying_key(&self) -> Result<VerifyingKey> {
        Ok(VerifyingKey::Common(DecodingKey::from_secret(self.0.as_bytes())?))
    }
}
