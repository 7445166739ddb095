//! TLS for connections that standbys make to us.

use std::path::Path;
use std::sync::Arc;

use btrlog::ErrorKind;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ServerConfig, ServerConnection};

use super::certificate::Certificate;
use super::identity::load_pair;
use super::{PROTOCOL, algorithms};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Acceptor {
    config: Arc<ServerConfig>,
    /// What SCRAM binds itself to, if the certificate allows that.
    pub end_point: Option<Vec<u8>>,
}

impl Acceptor {
    pub fn load(certificate: &Path, key: &Path) -> Result<Acceptor> {
        Acceptor::new(load_pair(certificate, key, None)?)
    }

    /// No client can check such a certificate. But with channel binding, the password vouches for it.
    pub fn self_signed() -> Result<Acceptor> {
        let made = rcgen::generate_simple_self_signed(["btrlog".into()]);
        let made = made.map_err(|error| Error::new(ErrorKind::Other, format!("cannot make a certificate: {error}")))?;
        let key = algorithms::signing_key(PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into()));
        Acceptor::new(CertifiedKey::new(vec![made.cert.into()], key.expect("the key is of a kind that ring has")))
    }

    fn new(pair: CertifiedKey) -> Result<Acceptor> {
        let end_point = Certificate::parse(&pair.cert[0]).and_then(|it| it.end_point());
        let builder = ServerConfig::builder_with_provider(Arc::new(algorithms::provider()));
        let builder = builder.with_safe_default_protocol_versions().map_err(Error::invalid)?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(pair)));
        config.alpn_protocols = vec![PROTOCOL.into()];
        // libpq resumes no session.
        config.send_tls13_tickets = 0;
        Ok(Acceptor { config: Arc::new(config), end_point })
    }

    pub fn accept(&self) -> Result<ServerConnection> {
        ServerConnection::new(self.config.clone()).map_err(Error::invalid)
    }
}
