//! TLS with the meanings that libpq gives to `sslmode`, `sslrootcert` and its other keys.

use super::conninfo::ConnInfo;
use super::ssl_mode::SslMode;
use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer, ServerName, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    SupportedProtocolVersion,
};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use x509_cert::TbsCertificate;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;

/// The files that the keys name, or that libpq would look for.
struct Files<'a> {
    roots: Option<&'a str>,
    certificate: Option<&'a str>,
    key: Option<String>,
}

impl<'a> Files<'a> {
    fn of(info: &'a ConnInfo) -> Files<'a> {
        let (roots, certificate) = (info.get("sslrootcert"), info.get("sslcert"));
        let mut key = info.get("sslkey").map(str::to_owned);
        if certificate.is_some() && key.is_none() && info.get("sslaccept").is_none() {
            key = default_file("postgresql.key").map(|file| file.display().to_string());
        }
        // To Prisma, `sslcert` is the server's authority.
        if key.is_none() && roots.is_none() {
            return Files { roots: certificate, certificate: None, key };
        }
        match info.get("sslcertmode") {
            Some("disable") => Files { roots, certificate: None, key: None },
            _ => Files { roots, certificate, key },
        }
    }
}

fn default_file(name: &str) -> Option<PathBuf> {
    Some(dirs::home_dir()?.join(".postgresql").join(name)).filter(|file| file.exists())
}

pub fn client_config(info: &ConnInfo, mode: SslMode) -> Result<ClientConfig> {
    ensure!(
        matches!(info.get("sslcertmode"), None | Some("allow" | "disable")),
        "sslcertmode must be allow or disable; to be sure of the server, use sslmode=verify-full"
    );
    let (provider, files) = (Arc::new(crypto::aws_lc_rs::default_provider()), Files::of(info));
    let trusted = trusted_certificates(files.roots, mode)?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().flatten().cloned());
    let verifier = Verifier {
        revocation: if trusted.is_some() { revocation(info, &roots, &provider)? } else { None },
        trusted,
        roots,
        checks_name: mode == SslMode::VerifyFull,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&versions(info)?)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    Ok(match (files.certificate, files.key.as_deref()) {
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
        _ => bail!("a client certificate needs both sslcert and sslkey"),
    })
}

fn versions(info: &ConnInfo) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let minor = |key: &str, default: usize| {
        let Some(named) = info.get(key) else { return Ok(default) };
        let names = ["TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3"];
        let minor = names.iter().position(|name| name.eq_ignore_ascii_case(named));
        minor.with_context(|| format!("{key} must be TLSv1.2 or TLSv1.3"))
    };
    let allowed = minor("ssl_min_protocol_version", 2)?..=minor("ssl_max_protocol_version", 3)?;
    let spoken = [(3, &rustls::version::TLS13), (2, &rustls::version::TLS12)].into_iter();
    let versions = Vec::from_iter(
        spoken.filter_map(|(minor, version)| allowed.contains(&minor).then_some(version)),
    );
    ensure!(
        !versions.is_empty(),
        "raise ssl_max_protocol_version; it leaves neither TLSv1.2 nor TLSv1.3"
    );
    Ok(versions)
}

/// As in libpq, a certificate fails unless a current list covers it.
fn revocation(
    info: &ConnInfo,
    roots: &RootCertStore,
    provider: &Arc<CryptoProvider>,
) -> Result<Option<Arc<WebPkiServerVerifier>>> {
    let mut files = Vec::from_iter(info.get("sslcrl").map(PathBuf::from));
    match info.get("sslcrldir") {
        // The names that `openssl rehash` gives.
        Some(folder) => files
            .extend(glob::glob(&format!("{}/*.r[0-9]*", glob::Pattern::escape(folder)))?.flatten()),
        None if files.is_empty() => return Ok(None),
        None => {}
    }
    let mut lists = Vec::new();
    for file in files {
        let text = read_pem(&file)?;
        for list in CertificateRevocationListDer::pem_slice_iter(text.as_bytes()) {
            lists
                .push(list.ok().with_context(|| format!("{} is not in PEM form", file.display()))?);
        }
    }
    ensure!(!lists.is_empty(), "sslcrl or sslcrldir holds no revocation list in PEM form");
    let builder =
        WebPkiServerVerifier::builder_with_provider(roots.clone().into(), provider.clone());
    let verifier = builder.with_crls(lists).enforce_revocation_expiration().build();
    Ok(Some(verifier.context("sslcrl and sslcrldir need revocation lists of version 2")?))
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
    named: Option<&str>,
    mode: SslMode,
) -> Result<Option<Vec<CertificateDer<'static>>>> {
    if mode < SslMode::Require {
        return Ok(None);
    }
    let file = match named {
        Some("system") => None,
        named => named.map(PathBuf::from).or_else(|| default_file("root.crt")),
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
    revocation: Option<Arc<WebPkiServerVerifier>>,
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
        if let Some(revocation) = &self.revocation {
            match revocation.verify_server_cert(certificate, intermediates, host, &[], now) {
                // It looks at the name last, and by the web's rules alone.
                Ok(_)
                | Err(rustls::Error::InvalidCertificate(
                    CertificateError::NotValidForNameContext { .. },
                )) => {}
                Err(error) => return Err(error),
            }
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
