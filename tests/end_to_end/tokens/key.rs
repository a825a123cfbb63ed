//! Fresh signing keys. They build tokens without the library that verifies them.

use crate::support::*;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use base64::Engine;

pub const ISSUER: &str = "https://provider.test/";

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(bytes)
}

pub enum Key {
    Rsa(RsaKeyPair),
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    Hmac(Vec<u8>),
}

impl Key {
    pub fn rsa() -> Key {
        Key::Rsa(RsaKeyPair::generate(aws_lc_rs::rsa::KeySize::Rsa2048).unwrap())
    }

    pub fn p256() -> Key {
        Key::Ecdsa(EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap())
    }

    pub fn p384() -> Key {
        Key::Ecdsa(EcdsaKeyPair::generate(&signature::ECDSA_P384_SHA384_FIXED_SIGNING).unwrap())
    }

    pub fn p521() -> Key {
        Key::Ecdsa(EcdsaKeyPair::generate(&signature::ECDSA_P521_SHA512_FIXED_SIGNING).unwrap())
    }

    pub fn ed25519() -> Key {
        Key::Ed25519(Ed25519KeyPair::generate().unwrap())
    }

    pub fn public_bytes(&self) -> &[u8] {
        match self {
            Key::Rsa(pair) => pair.public_key().as_ref(),
            Key::Ecdsa(pair) => pair.public_key().as_ref(),
            Key::Ed25519(pair) => pair.public_key().as_ref(),
            Key::Hmac(secret) => secret,
        }
    }

    /// The key as a provider publishes it.
    pub fn entry(&self, id: &str) -> Value {
        let bytes = self.public_bytes();
        let parts = match self {
            Key::Rsa(pair) => {
                let (n, e) = (pair.public_key().modulus(), pair.public_key().exponent());
                let [n, e] =
                    [n.big_endian_without_leading_zero(), e.big_endian_without_leading_zero()];
                json!({"kty": "RSA", "n": base64url(n), "e": base64url(e)})
            }
            Key::Ecdsa(_) => {
                let (x, y) = bytes[1..].split_at(bytes.len() / 2);
                let curve = format!("P-{}", (x.len() * 8).min(521));
                json!({"kty": "EC", "crv": curve, "x": base64url(x), "y": base64url(y)})
            }
            Key::Ed25519(_) => json!({"kty": "OKP", "crv": "Ed25519", "x": base64url(bytes)}),
            Key::Hmac(_) => json!({"kty": "oct", "k": base64url(bytes)}),
        };
        merged(&parts, json!({"kid": id}))
    }

    pub fn token(&self, algorithm: &str, id: &str) -> String {
        self.sign(json!({"alg": algorithm, "kid": id}), json!({}))
    }

    pub fn sign(&self, header: Value, claims: Value) -> String {
        let claims = merged(
            &json!({"iss": ISSUER, "exp": jsonwebtoken::get_current_timestamp() + 3600}),
            claims,
        );
        let message = [&header, &claims].map(|part| base64url(part.to_string())).join(".");
        let (bytes, random) = (message.as_bytes(), SystemRandom::new());
        let signature = match self {
            Key::Rsa(pair) => {
                let padding = match header["alg"].as_str().unwrap() {
                    "RS384" => &signature::RSA_PKCS1_SHA384,
                    "RS512" => &signature::RSA_PKCS1_SHA512,
                    "PS256" => &signature::RSA_PSS_SHA256,
                    "PS384" => &signature::RSA_PSS_SHA384,
                    "PS512" => &signature::RSA_PSS_SHA512,
                    _ => &signature::RSA_PKCS1_SHA256,
                };
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(padding, &random, bytes, &mut signature).unwrap();
                base64url(signature)
            }
            Key::Ecdsa(pair) => base64url(pair.sign(&random, bytes).unwrap()),
            Key::Ed25519(pair) => base64url(pair.sign(bytes)),
            Key::Hmac(secret) => {
                let key = aws_lc_rs::hmac::Key::new(aws_lc_rs::hmac::HMAC_SHA256, secret);
                base64url(aws_lc_rs::hmac::sign(&key, bytes))
            }
        };
        format!("{message}.{signature}")
    }
}
