//! The server's certificate, which is read again when its files change.

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::RwLock;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::spawn_blocking;
use tokio_rustls::TlsAcceptor;

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}

impl TlsFiles {
    /// From now on the files are watched.
    pub fn acceptor(self) -> Result<TlsAcceptor> {
        let current = Arc::new(Current(RwLock::new(self.load()?.into())));
        let mut config = rustls::ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(current.clone());
        config.alpn_protocols = vec![b"http/1.1".into()];
        tokio::spawn(self.reload(current));
        Ok(Arc::new(config).into())
    }

    /// By content, since a renewal may only point a link elsewhere.
    async fn reload(self, current: Arc<Current>) {
        let mut failures = 0;
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let files = self.clone();
            let Ok(outcome) = spawn_blocking(move || files.load()).await else { return };
            match outcome {
                Ok(loaded) => {
                    failures = 0;
                    if loaded.cert != current.0.read().cert {
                        *current.0.write() = loaded.into();
                        tracing::info!("now using the new certificate");
                    }
                }
                Err(error) => {
                    failures += 1;
                    // The first may have come between the writing of the two files.
                    if failures == 2 {
                        tracing::warn!("keeping the earlier certificate: {error:#}");
                    }
                }
            }
        }
    }

    fn load(&self) -> Result<CertifiedKey> {
        let (certificate, key) = (&self.certificate, &self.key);
        let of_certificate = || format!("--tls-cert {}", certificate.display());
        let of_key = || format!("--tls-key {}", key.display());
        let chain = read_chain(certificate).with_context(of_certificate)?;
        let secret = PrivateKeyDer::from_pem_slice(&read_pem(key).with_context(of_key)?)
            .map_err(|_| anyhow!("it must hold a private key in PEM form, without a passphrase"))
            .with_context(of_key)?;
        CertifiedKey::from_der(chain, secret, &default_provider()).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => {
                anyhow!(
                    "{} is not the key of the first certificate in {}",
                    of_key(),
                    of_certificate()
                )
            }
            error => anyhow!("cannot use {} with {}: {error}", of_certificate(), of_key()),
        })
    }
}

fn read_chain(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain = CertificateDer::pem_slice_iter(&read_pem(path)?).collect::<Result<Vec<_>, _>>();
    let chain = chain.unwrap_or_default();
    ensure!(
        !chain.is_empty(),
        "it must hold whole certificates in PEM form, each from -----BEGIN CERTIFICATE-----"
    );
    Ok(chain)
}

/// A byte order mark would hide the first block.
fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = std::fs::read(path)?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}
