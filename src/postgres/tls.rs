//! TLS with the meanings that libpq gives to `sslmode` and `sslrootcert`.

use super::conninfo::ConnInfo;
use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use x509_cert::TbsCertificate;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl SslMode {
    pub fn of(info: &ConnInfo) -> Result<SslMode> {
        let system_roots = info.get("sslrootcert") == Some("system");
        let mode = match info.get("sslmode") {
            None if system_roots => SslMode::VerifyFull,
            Some("disable") => SslMode::Disable,
            Some("allow") => SslMode::Allow,
            Some("prefer") | None => SslMode::Prefer,
            Some("require") => SslMode::Require,
            Some("verify-ca") => SslMode::VerifyCa,
            Some("verify-full") => SslMode::VerifyFull,
            Some(_) => {
                bail!("sslmode must be disable, allow, prefer, require, verify-ca or verify-full")
            }
        };
        // Anyone can get a certificate from a public authority, so only its name proves anything.
        ensure!(
            !system_roots || mode == SslMode::VerifyFull,
            "sslrootcert=system needs sslmode=verify-full"
        );
        Ok(mode)
    }

    /// Whether to use TLS, for each attempt in turn.
    pub fn attempts(self) -> &'static [bool] {
        match self {
            SslMode::Disable => &[false],
            SslMode::Allow => &[false, true],
            SslMode::Prefer => &[true, false],
            _ => &[true],
        }
    }
}

pub fn client_config(info: &ConnInfo, mode: SslMode) -> Result<ClientConfig> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let trusted = trusted_certificates(info, mode)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().flatten().cloned());
    let verifier = Verifier {
        trusted,
        roots,
        checks_name: mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match (info.get("sslcert"), info.get("sslkey")) {
        (None, None) => builder.with_no_client_auth(),
        (Some(chain), Some(key)) => {
            let parsed = PrivateKeyDer::from_pem_slice(read_pem(key.as_ref())?.as_bytes()).ok();
            let parsed = parsed.with_context(|| {
                format!(
                    "sslkey {key} is not an unencrypted PEM key with its line breaks; \
                     `openssl pkey -in FILE` decrypts one"
                )
            })?;
            let config = builder.with_client_auth_cert(read_certificates(chain.as_ref())?, parsed);
            config.ok().with_context(|| {
                format!("sslcert {chain} must be an X.509 version 3 certificate for sslkey {key}")
            })?
        }
        _ => bail!("give both sslcert and sslkey, or neither"),
    })
}

/// What SCRAM binds a login to: `tls-server-end-point` of RFC 5929.
pub fn end_point_hash(certificate: &[u8]) -> Option<Vec<u8>> {
    use x509_cert::der::oid::db::rfc5912::*;
    let algorithm = match contents(certificate).ok()?.signature.oid {
        SHA_1_WITH_RSA_ENCRYPTION | SHA_256_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_256 => {
            &digest::SHA256
        }
        SHA_384_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_384 => &digest::SHA384,
        SHA_512_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_512 => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(algorithm, certificate).as_ref().to_vec())
}

/// `None` if any certificate will do.
fn trusted_certificates(
    info: &ConnInfo,
    mode: SslMode,
) -> Result<Option<Vec<CertificateDer<'static>>>> {
    if mode < SslMode::Require {
        return Ok(None);
    }
    let default_file =
        || Some(dirs::home_dir()?.join(".postgresql/root.crt")).filter(|f| f.exists());
    let file = match info.get("sslrootcert") {
        Some("system") => None,
        named => named.map(PathBuf::from).or_else(default_file),
    };
    match (file, mode) {
        (Some(file), _) => read_certificates(&file).map(Some),
        (None, SslMode::VerifyFull) => Ok(Some(rustls_native_certs::load_native_certs().certs)),
        (None, SslMode::VerifyCa) => bail!("sslmode=verify-ca needs sslrootcert=FILE"),
        (None, _) => Ok(None),
    }
}

/// Errors from parsing it are never shown, since they quote the file, which may hold a key.
fn read_pem(file: &Path) -> Result<String> {
    let text = std::fs::read_to_string(file).with_context(|| {
        format!("cannot read {} as a PEM file, which is UTF-8 text", file.display())
    })?;
    Ok(text.trim_start_matches('\u{feff}').lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

fn read_certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem(file)?.as_bytes()).collect();
    certificates.ok().filter(|found| !found.is_empty()).with_context(|| {
        format!(
            "{} holds no certificate in PEM form, with -----BEGIN CERTIFICATE----- and \
             -----END CERTIFICATE----- on lines of their own",
            file.display()
        )
    })
}

/// The web's rules, widened to the certificates that Postgres's manual teaches people to make:
/// self-signed ones, and ones that name their host only in the subject.
#[derive(Debug)]
struct Verifier {
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn contents(certificate: &[u8]) -> Result<TbsCertificate, CertificateError> {
    let parsed = x509_cert::Certificate::from_der(certificate);
    Ok(parsed.map_err(|_| CertificateError::BadEncoding)?.tbs_certificate)
}

fn subject_alone_names(certificate: &TbsCertificate, host: &str) -> bool {
    let mut attributes = certificate.subject.0.iter().flat_map(|name| name.0.iter());
    matches!(certificate.get::<SubjectAltName>(), Ok(None))
        && attributes.any(|attribute| {
            attribute.oid == COMMON_NAME
                && attribute.value.value().eq_ignore_ascii_case(host.as_bytes())
        })
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let (parsed, contents) =
            (ParsedCertificate::try_from(certificate)?, contents(certificate)?);
        if !trusted.contains(certificate) {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                algorithms,
            )?;
        } else if contents.validity.not_after.to_unix_duration().as_secs() < now.as_secs() {
            return Err(CertificateError::Expired.into());
        }
        if self.checks_name && !subject_alone_names(&contents, &host.to_str()) {
            verify_server_name(&parsed, host)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        // By the bare key, since rustls cannot parse the version 1 certificates of older OpenSSL.
        let key = contents(certificate)?.subject_public_key_info.to_der();
        let key = key.map_err(|_| CertificateError::BadEncoding)?.into();
        crypto::verify_tls13_signature_with_raw_key(message, &key, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
