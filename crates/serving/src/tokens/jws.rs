//! A token's three parts (RFC 7515), and the keys that check its signature.
//!
//! `jsonwebtoken` cannot read a header that names ES512 or Ed25519, so the parts are split here.

use aws_lc_rs::signature::{ECDSA_P521_SHA512_FIXED, UnparsedPublicKey};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use serde::Deserialize;
use serde::de::IgnoredAny;
use std::fmt;

#[derive(Clone, Copy, PartialEq)]
pub enum Algorithm {
    Common(jsonwebtoken::Algorithm),
    Es512,
}

impl Algorithm {
    pub fn named(name: &str) -> Option<Algorithm> {
        match name {
            "ES512" => Some(Algorithm::Es512),
            // RFC 9864's name for EdDSA on the one curve that is supported.
            "Ed25519" => Algorithm::named("EdDSA"),
            _ => name.parse().ok().map(Algorithm::Common),
        }
    }

    pub fn takes_a_secret(self) -> bool {
        matches!(self, Algorithm::Common(common) if common.family() == AlgorithmFamily::Hmac)
    }
}

impl fmt::Display for Algorithm {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Algorithm::Common(common) => write!(out, "{common:?}"),
            Algorithm::Es512 => write!(out, "ES512"),
        }
    }
}

pub enum VerifyingKey {
    Common(DecodingKey),
    /// An uncompressed point.
    P521(Vec<u8>),
}

/// Gives up its payload only to the key that signed it.
pub struct Jws<'a> {
    pub algorithm: Algorithm,
    pub key_id: Option<String>,
    signed: &'a str,
    signature: &'a str,
    payload: String,
}

impl<'a> Jws<'a> {
    pub fn parse(token: &'a str) -> Option<Jws<'a>> {
        #[derive(Deserialize)]
        struct Header {
            alg: String,
            kid: Option<String>,
            crit: Option<IgnoredAny>,
        }

        let (signed, signature) = token.rsplit_once('.')?;
        let (header, payload) = signed.split_once('.')?;
        let header: Header = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(header).ok()?).ok()?;
        // It lists extensions that must be understood, and none is.
        if header.crit.is_some() {
            return None;
        }
        URL_SAFE_NO_PAD.decode(signature).ok()?;
        Some(Jws {
            algorithm: Algorithm::named(&header.alg)?,
            key_id: header.kid,
            signed,
            signature,
            payload: String::from_utf8(URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?,
        })
    }

    /// `None` if this key did not sign it.
    pub fn payload(&self, key: &VerifyingKey) -> Option<&str> {
        let signed = self.signed.as_bytes();
        let is_genuine = match (key, self.algorithm) {
            (VerifyingKey::Common(key), Algorithm::Common(algorithm)) => {
                jsonwebtoken::crypto::verify(self.signature, signed, key, algorithm).ok()?
            }
            (VerifyingKey::P521(point), Algorithm::Es512) => {
                let signature = URL_SAFE_NO_PAD.decode(self.signature).ok()?;
                let key = UnparsedPublicKey::new(&ECDSA_P521_SHA512_FIXED, point);
                key.verify(signed, &signature).is_ok()
            }
            _ => false,
        };
        is_genuine.then_some(&self.payload)
    }
}
