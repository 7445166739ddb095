//! What each `sslmode` checks.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme};

use super::certificate;
use super::source::{Host, Source, SslMode, read_file};
use crate::{Error, Result};

#[derive(Debug)]
struct Verifier {
    /// `None` accepts any certificate.
    roots: Option<(Vec<CertificateDer<'static>>, RootCertStore)>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Option<Vec<_>> = CertificateDer::pem_slice_iter(&read_file(path)?).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unusable(path, "certificate"))
}

fn unusable(path: &Path, what: &str) -> Error {
    Error::invalid(format!("{} holds no {what}: give an unencrypted file in PEM format", path.display()))
}

fn roots(source: &Source) -> Result<Option<Vec<CertificateDer<'static>>>> {
    match source.file("sslrootcert", ".postgresql/root.crt") {
        Some(path) if path == Path::new("system") => Ok(Some(rustls_native_certs::load_native_certs().certs)),
        Some(path) => certificates(&path).map(Some),
        None if source.ssl_mode < SslMode::VerifyCa => Ok(None),
        None => {
            Err(Error::invalid("this sslmode needs a root certificate: add sslrootcert=FILE or sslrootcert=system"))
        }
    }
}

pub fn client(source: &Source, host: &Host) -> Result<ClientConnection> {
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let provider = Arc::new(crypto::ring::default_provider());
    let roots = roots(source)?.map(|roots| {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        (roots, store)
    });
    let checks_name = source.ssl_mode == SslMode::VerifyFull;
    let verifier = Verifier { roots, checks_name, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(Error::invalid)?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let config = match source.file("sslcert", ".postgresql/postgresql.crt") {
        None => builder.with_no_client_auth(),
        Some(chain) => {
            let path = source.file("sslkey", ".postgresql/postgresql.key");
            let path = path.ok_or_else(|| Error::invalid("the client's certificate needs its key: add sslkey=FILE"))?;
            let key = PrivateKeyDer::from_pem_slice(&read_file(&path)?).map_err(|_| unusable(&path, "private key"))?;
            builder.with_client_auth_cert(certificates(&chain)?, key).map_err(|error| {
                Error::invalid(format!("sslcert must be of X.509 version 3, and sslkey must be its key ({error})"))
            })?
        }
    };
    let name = ServerName::try_from(host.name.clone()).map_err(|_| Error::invalid("that is no host name"))?;
    ClientConnection::new(Arc::new(config), name).map_err(Error::invalid)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some((roots, store)) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(own)?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, store, intermediates, now, self.algorithms.all) {
            // PostgreSQL's manual has the server use a self-signed root as its own, which rustls objects to.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_))) if roots.contains(own) => {}
            outcome => outcome?,
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, own, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        if self.roots.is_some() {
            return crypto::verify_tls13_signature(message, own, signature, &self.algorithms);
        }
        let key = certificate::public_key(own).ok_or(CertificateError::BadEncoding)?;
        crypto::verify_tls13_signature_with_raw_key(message, &key.into(), signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
