//! This gateway's certificate, and whose it accepts from the others.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::sync::watch;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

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

fn read_pem(path: &Path) -> io::Result<String> {
    btrlog_io::read_text(path).map_err(|error| unusable(path, format!("{error}. It must be in PEM format")))
}

fn certificates(path: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let text = read_pem(path)?;
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(chain) if chain.is_empty() => Err(unusable(path, "it has no certificate in PEM")),
        // The parser's error repeats the line, which may be a key.
        chain => chain.map_err(|_| unusable(path, "its PEM is damaged: see that it has its line breaks")),
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    rustls::crypto::ring::default_provider().into()
}

fn server_config(tls: &Tls) -> io::Result<ServerConfig> {
    let text = read_pem(&tls.key)?;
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

fn client_config(tls: Option<&Tls>) -> io::Result<ClientConfig> {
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

/// What new connections take, from clients and to the other gateways.
#[derive(Debug)]
pub struct Configs {
    tls: Option<Tls>,
    pub server: watch::Sender<Option<Arc<ServerConfig>>>,
    pub client: watch::Sender<Arc<ClientConfig>>,
}

fn read_both(tls: Option<&Tls>) -> io::Result<(Option<Arc<ServerConfig>>, Arc<ClientConfig>)> {
    Ok((tls.map(server_config).transpose()?.map(Arc::new), client_config(tls)?.into()))
}

impl Configs {
    pub fn read(tls: Option<Tls>) -> io::Result<Configs> {
        let (server, client) = read_both(tls.as_ref())?;
        Ok(Configs { tls, server: watch::Sender::new(server), client: watch::Sender::new(client) })
    }

    /// Takes up each change of the files. They are replaced one by one, so a set that is of no use changes nothing.
    pub async fn keep_current(self) {
        let Some(tls) = self.tls else { return };
        let mut seen = Vec::new();
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            tokio::task::block_in_place(|| {
                let paths = [&tls.certificate, &tls.key].into_iter().chain(&tls.authority);
                let texts: Vec<_> = paths.map(|path| btrlog_io::read_text(path).ok()).collect();
                if texts == seen {
                    return;
                }
                seen = texts;
                match read_both(Some(&tls)) {
                    Ok((server, client)) => {
                        self.server.send_replace(server);
                        self.client.send_replace(client);
                    }
                    Err(error) => tracing::warn!("it keeps the certificate that it has, since {error}"),
                }
            });
        }
    }
}
