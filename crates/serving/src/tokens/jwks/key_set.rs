//! Reads a JSON Web Key Set (RFC 7517), keeping the keys that can verify a signature.

use crate::tokens::jws::{Algorithm, VerifyingKey};
use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::Algorithm::{ES256, ES384, EdDSA};
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use serde::Deserialize;
use serde_json::Value;
use std::fmt;
use std::ops::RangeInclusive;

/// What the signature library verifies.
const RSA_BITS: RangeInclusive<usize> = 2048..=8192;
const P521_COORDINATE_BYTES: usize = 66;

#[derive(Default)]
pub struct KeySet {
    keys: Vec<Key>,
    /// For the operator: each key that was left out, and why.
    skipped: Vec<String>,
}

struct Key {
    id: Option<String>,
    algorithms: Vec<Algorithm>,
    material: VerifyingKey,
}

impl KeySet {
    /// A set without a usable key is no error: that is how a provider withdraws its last one.
    pub fn parse(body: &[u8]) -> Result<KeySet> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii();
        ensure!(
            !body.starts_with(b"<"),
            "the reply is an HTML page; --jwks-url usually ends in /.well-known/jwks.json"
        );
        let document: Value =
            serde_json::from_slice(body).context("check --jwks-url; the reply is not JSON")?;
        let entries = match (document["keys"].as_array(), document.get("jwks_uri")) {
            (Some(entries), _) => entries,
            (None, Some(uri)) => bail!(
                "this is the OpenID discovery document; set --jwks-url to its jwks_uri, {uri}"
            ),
            (None, None) => bail!("the reply has no list of \"keys\"; check --jwks-url"),
        };
        let mut set = KeySet::default();
        for entry in entries {
            match Key::parse(entry) {
                Ok(key) => set.keys.push(key),
                Err(why) => set.skipped.push(format!("{} ({why})", label(entry["kid"].as_str()))),
            }
        }
        Ok(set)
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub fn has(&self, id: &str) -> bool {
        self.keys.iter().any(|key| key.id.as_deref() == Some(id))
    }

    /// The keys that may have signed a token. An id counts only if both token and key have one.
    pub fn candidates(
        &self,
        id: Option<&str>,
        algorithm: Algorithm,
    ) -> impl Iterator<Item = &VerifyingKey> {
        self.keys
            .iter()
            .filter(move |key| key.id.as_deref().zip(id).is_none_or(|(own, named)| own == named))
            .filter(move |key| key.algorithms.contains(&algorithm))
            .map(|key| &key.material)
    }
}

impl fmt::Display for KeySet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut labels: Vec<String> =
            self.keys.iter().map(|key| label(key.id.as_deref())).collect();
        labels.sort();
        match labels.is_empty() {
            true => write!(out, "no usable key (tokens signed with a secret need --jwt-secret)")?,
            false => write!(out, "these keys: {}", labels.join(", "))?,
        }
        match self.skipped.is_empty() {
            true => Ok(()),
            false => write!(out, "; skipped {}", self.skipped.join(", ")),
        }
    }
}

fn label(id: Option<&str>) -> String {
    id.map_or("one without a kid".into(), |id| format!("{id:?}"))
}

impl Key {
    fn parse(entry: &Value) -> Result<Key> {
        #[derive(Deserialize)]
        struct Described {
            kty: String,
            kid: Option<String>,
            alg: Option<String>,
            crv: Option<String>,
            r#use: Option<String>,
            key_ops: Option<Vec<String>>,
        }

        let key = Described::deserialize(entry)?;
        ensure!(
            key.r#use.is_none_or(|purpose| purpose == "sig")
                && key.key_ops.is_none_or(|uses| uses.iter().any(|purpose| purpose == "verify")),
            "not for signatures"
        );
        // Some providers pad their base64.
        let part = |name: &str| {
            let text = entry[name].as_str().with_context(|| format!("no {name}"))?;
            anyhow::Ok(text.trim_end_matches('='))
        };
        let point = || anyhow::Ok(DecodingKey::from_ec_components(part("x")?, part("y")?)?);
        let common = |key, algorithms: &[jsonwebtoken::Algorithm]| {
            (VerifyingKey::Common(key), algorithms.iter().copied().map(Algorithm::Common).collect())
        };
        let (material, mut algorithms) = match (key.kty.as_str(), key.crv.as_deref()) {
            ("RSA", _) => {
                common(rsa_key(part("n")?, part("e")?)?, AlgorithmFamily::Rsa.algorithms())
            }
            ("EC", Some("P-256")) => common(point()?, &[ES256]),
            ("EC", Some("P-384")) => common(point()?, &[ES384]),
            ("EC", Some("P-521")) => (p521_key(part("x")?, part("y")?)?, vec![Algorithm::Es512]),
            ("OKP", Some("Ed25519")) => {
                common(DecodingKey::from_ed_components(part("x")?)?, &[EdDSA])
            }
            ("oct", _) => bail!("a secret that is published proves nothing"),
            (kind, curve) => bail!("{:?} is not supported", curve.unwrap_or(kind)),
        };
        if let Some(named) = key.alg {
            algorithms.retain(|algorithm| Algorithm::named(&named) == Some(*algorithm));
            ensure!(!algorithms.is_empty(), "{named:?} is not supported for such a key");
        }
        Ok(Key { id: key.kid, algorithms, material })
    }
}

/// Without leading zeros. Some providers keep a sign byte, which the signature library rejects.
fn number(text: &str) -> Result<Vec<u8>> {
    Ok(URL_SAFE_NO_PAD.decode(text)?.into_iter().skip_while(|byte| *byte == 0).collect())
}

/// Half of all coordinates start with a zero byte, which some providers leave out.
fn p521_key(x: &str, y: &str) -> Result<VerifyingKey> {
    let mut point = vec![4];
    for coordinate in [number(x)?, number(y)?] {
        let zeros = P521_COORDINATE_BYTES.checked_sub(coordinate.len());
        point.extend(std::iter::repeat_n(0, zeros.context("not a point of P-521")?));
        point.extend(coordinate);
    }
    Ok(VerifyingKey::P521(point))
}

fn rsa_key(modulus: &str, exponent: &str) -> Result<DecodingKey> {
    let modulus = number(modulus)?;
    let bits = modulus.len() * 8;
    ensure!(RSA_BITS.contains(&bits), "RSA with {bits} bits is not supported");
    Ok(DecodingKey::from_rsa_raw_components(&modulus, &number(exponent)?))
}
