//! This gateway's certificate, and whose it accepts from the others.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// PEM files.
#[derive(Clone, Debug)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Who has signed the other gateways' certificates. Without it, the system's authorities and `certificate` count.
    pub authority: Option<PathBuf>,
}

fn unusable(path: &Path, error: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("{} is of no use for TLS: {error}", path.display()))
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let text = btrlog_io::read_text(path).map_err(|error| unusable(path, error))?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(path, "it has no certificate in PEM")),
        chain => chain.map_err(|error| unusable(path, error)),
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    rustls::crypto::ring::default_provider().into()
}

pub fn server_config(tls: &Tls) -> io::Result<ServerConfig> {
    let text = btrlog_io::read_text(&tls.key).map_err(|error| unusable(&tls.key, error))?;
    let key = PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| unusable(&tls.key, "it has no unencrypted key in PEM"))?;
    let builder = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let config = builder.with_no_client_auth().with_single_cert(certificates(&tls.certificate)?, key);
    let mut config =
        config.map_err(|error| unusable(&tls.key, format!("{error}: give the key of that certificate")))?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config)
}

pub fn client_config(tls: Option<&Tls>) -> io::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match tls {
        Some(Tls { authority: Some(path), .. }) => roots.add_parsable_certificates(certificates(path)?),
        Some(own) => roots.add_parsable_certificates(
            [certificates(&own.certificate)?, rustls_native_certs::load_native_certs().certs].concat(),
        ),
        None => (0, 0),
    };
    let builder = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config)
}
