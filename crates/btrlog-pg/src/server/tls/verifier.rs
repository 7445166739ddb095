//! What the handshake checks of the server: its chain and its name as the mode says, and always its signature.

use std::sync::Arc;

use der::oid::AssociatedOid;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, OtherError, SignatureScheme};
use x509_cert::ext::pkix::NameConstraints;

use super::algorithms::SCHEMES;
use super::certificate::Certificate;
use super::chain::Trust;
use crate::server::login::refused;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Verifier {
    /// `None` accepts any certificate.
    pub trust: Option<Trust>,
    /// The host that the certificate must name.
    pub name: Option<String>,
}

/// rustls hands it back to `explain`.
fn wrap(error: Error) -> rustls::Error {
    OtherError(Arc::new(error)).into()
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, rustls::Error> {
    Certificate::parse(der).ok_or_else(|| wrap(refused("it is malformed: give the server a new one")))
}

/// Channel binding relies on this even where the certificate itself is not checked.
fn verify_handshake(
    message: &[u8],
    own: &CertificateDer<'_>,
    signed: &DigitallySignedStruct,
    is_tls12: bool,
) -> Result<HandshakeSignatureValid, rustls::Error> {
    let own = parse(own)?;
    let holds = |algorithms| own.verifies(algorithms, message, signed.signature());
    match SCHEMES.iter().find(|scheme| scheme.code == signed.scheme) {
        Some(scheme) if holds(scheme.any_version) || is_tls12 && holds(scheme.only_tls12) => {
            Ok(HandshakeSignatureValid::assertion())
        }
        _ => Err(wrap(refused(
            "its key did not sign the handshake: check the host, and that an RSA key has 2048 to 8192 bits",
        ))),
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let own = parse(own)?;
        let chain = trust.verify(&own, intermediates, now).map_err(wrap)?;
        let is_constrained = chain.iter().any(|certificate| certificate.has_extension(NameConstraints::OID));
        match self.name.as_ref().filter(|name| !own.names(name, is_constrained)) {
            Some(name) => Err(wrap(refused(format!(
                "it is not valid for name {name}: connect by a name that it has, or add this one to its subjectAltName"
            )))),
            None => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_handshake(message, own, signed, true)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_handshake(message, own, signed, false)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        SCHEMES.iter().map(|scheme| scheme.code).collect()
    }
}
