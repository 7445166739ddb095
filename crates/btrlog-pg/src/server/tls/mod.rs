//! TLS as libpq's options describe it. Every file is read at each login, so it can be renewed under a running bridge.

mod acceptor;
mod algorithms;
mod certificate;
mod chain;
mod identity;
mod revocation;
mod verifier;

use std::path::Path;
use std::sync::Arc;

use btrlog::ErrorKind;
use rustls::pki_types::ServerName;
use rustls::pki_types::pem::PemObject;
use rustls::version::{TLS12, TLS13};
use rustls::{AlertDescription, ClientConfig, ClientConnection, Connection, SupportedProtocolVersion};

pub use self::acceptor::Acceptor;
pub use self::chain::Trust;
pub use self::identity::Identity;
use self::verifier::Verifier;
use super::login::refused;
use super::options::{Options, read_file};
use super::source::Host;
use crate::{Error, Result};

/// PostgreSQL's name in ALPN.
const PROTOCOL: &[u8] = b"postgresql";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientCertificate {
    Disable,
    Allow,
    Require,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub mode: Mode,
    pub client_certificate: ClientCertificate,
    /// Whether the handshake begins without PostgreSQL's own request for it.
    pub is_direct: bool,
    sends_name: bool,
    versions: Vec<&'static SupportedProtocolVersion>,
}

impl Settings {
    pub fn read(options: &Options) -> Result<Settings> {
        let modes = [
            ("disable", Mode::Disable),
            ("allow", Mode::Allow),
            ("prefer", Mode::Prefer),
            ("require", Mode::Require),
            ("verify-ca", Mode::VerifyCa),
            ("verify-full", Mode::VerifyFull),
        ];
        let mode = match options.get("sslrootcert") {
            // Anybody can get a certificate that the system trusts, so its name must be checked.
            Some("system") => options
                .choose("sslmode", Mode::VerifyFull, &modes[5..])
                .map_err(|error| Error::invalid(format!("{error}, since sslrootcert=system: change either")))?,
            _ => options.choose("sslmode", Mode::Prefer, &modes)?,
        };
        let is_direct = options.choose("sslnegotiation", false, &[("postgres", false), ("direct", true)])?;
        if is_direct && mode < Mode::Require {
            return Err(options.invalid("sslnegotiation", "is direct, which needs sslmode=require or stricter"));
        }
        let certificates = [
            ("disable", ClientCertificate::Disable),
            ("allow", ClientCertificate::Allow),
            ("require", ClientCertificate::Require),
        ];
        Ok(Settings {
            mode,
            client_certificate: options.choose("sslcertmode", ClientCertificate::Allow, &certificates)?,
            is_direct,
            sends_name: options.choose("sslsni", true, &[("", false), ("0", false), ("1", true)])?,
            versions: versions(options)?,
        })
    }
}

fn versions(options: &Options) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let minor = |key, default| {
        options.choose(key, default, &[("", default), ("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)])
    };
    let allowed = minor("ssl_min_protocol_version", 2)?..=minor("ssl_max_protocol_version", 3)?;
    let versions = [(3, &TLS13), (2, &TLS12)].into_iter().filter(|(minor, _)| allowed.contains(minor));
    let versions: Vec<_> = versions.map(|(_, version)| version).collect();
    if versions.is_empty() {
        let complaint = "leaves no version: raise it to TLSv1.2, and to ssl_min_protocol_version";
        return Err(options.invalid("ssl_max_protocol_version", complaint));
    }
    Ok(versions)
}

/// Every section of one kind in a PEM file. There is at least one.
fn read_pem<T: PemObject>(path: &Path, what: &str) -> Result<Vec<T>> {
    let found: Option<Vec<_>> = T::pem_slice_iter(&read_file(path)?).map(Result::ok).collect();
    found.filter(|found| !found.is_empty()).ok_or_else(|| unusable(path, what))
}

fn unusable(path: &Path, what: &str) -> Error {
    Error::invalid(format!(
        "{} holds no {what}, or a damaged one: give a file in PEM format, saved as UTF-8",
        path.display()
    ))
}

/// Without `trust` it accepts any certificate.
pub fn client(
    settings: &Settings,
    host: &Host,
    trust: Option<Trust>,
    identity: Option<Arc<Identity>>,
) -> Result<ClientConnection> {
    assert!(trust.is_some() || settings.mode < Mode::VerifyCa, "a mode that verifies has roots");
    let verifier = Verifier { trust, name: (settings.mode == Mode::VerifyFull).then(|| host.name.clone()) };
    let builder = ClientConfig::builder_with_provider(Arc::new(algorithms::provider()));
    let builder = builder.with_protocol_versions(&settings.versions).map_err(Error::invalid)?;
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(identity) => builder.with_client_cert_resolver(identity),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![PROTOCOL.into()];
    // This name is only announced, and an address never is. Beside a `hostaddr`, the host may be any text.
    let name = ServerName::try_from(host.name.clone()).ok().filter(|_| settings.sends_name);
    let name = name.unwrap_or(std::net::Ipv4Addr::UNSPECIFIED.into());
    ClientConnection::new(Arc::new(config), name).map_err(Error::invalid)
}

/// What SCRAM binds itself to, if the server's certificate allows that.
pub fn end_point(connection: &Connection) -> Option<Vec<u8>> {
    certificate::Certificate::parse(connection.peer_certificates()?.first()?)?.end_point()
}

pub fn explain(error: &rustls::Error) -> Error {
    use AlertDescription::{HandshakeFailure, InsufficientSecurity, ProtocolVersion};
    match error {
        // The verifier's own words.
        rustls::Error::Other(reason) => refused(format!("invalid peer certificate: {reason}")),
        rustls::Error::AlertReceived(ProtocolVersion) => refused(
            "it allows none of our versions of TLS: compare ssl_min_protocol_version and ssl_max_protocol_version",
        ),
        rustls::Error::AlertReceived(HandshakeFailure | InsufficientSecurity)
        | rustls::Error::PeerIncompatible(_)
        | rustls::Error::PeerMisbehaved(_) => refused(format!(
            "no TLS could be agreed on ({error}): allow TLS 1.3 there, with an RSA, ECDSA or Ed25519 key and one of \
             the curves X25519, prime256v1, secp384r1 and secp521r1"
        )),
        rustls::Error::AlertReceived(_) => refused(format!("{error}: check sslcert, and the server's log")),
        _ => Error::new(ErrorKind::Unavailable, format!("{error}: check the network, and the server's log")),
    }
}

#[cfg(test)]
mod tests {
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};
    use rustls::sign::{CertifiedKey, SingleCertAndKey};
    use rustls::{Connection, ServerConfig, ServerConnection};

    use super::*;
    use crate::server::options::tests::message;
    use crate::server::source::tests::source;

    /// Of version 1, for the Ed25519 key whose bytes are all 1.
    const CERTIFICATE: &str = "\
-----BEGIN CERTIFICATE-----
MIHAMHQCAQEwBQYDK2VwMA0xCzAJBgNVBAMMAmRiMB4XDTI2MTIzMTIwMjI1M1oX
DTI3MDEwMTIwMjI1M1owDTELMAkGA1UEAwwCZGIwKjAFBgMrZXADIQCKiOPddAnx
lf1S2y08ul1yymcJvx2UEhvzdIgBtA9vXDAFBgMrZXADQQBT/WJb6QlXAZMW0Dl5
JvT34YZfk14e23YyVxVLE5KLyeHQg2tQw8OsqbnnpJE6j1y5zI8CZv9LB4/re09q
PloD
-----END CERTIFICATE-----";
    const ED25519_KEY_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

    /// With a server whose key is made of `key_byte`. Returns the name that the client has announced.
    fn shake_hands(options: &str, key_byte: u8) -> Result<Option<String>> {
        let key = PrivateKeyDer::Pkcs8([ED25519_KEY_HEADER, &[key_byte; 32]].concat().into());
        let chain = vec![CertificateDer::from_pem_slice(CERTIFICATE.as_bytes()).unwrap()];
        let own = SingleCertAndKey::from(CertifiedKey::new(chain, algorithms::signing_key(key).unwrap()));
        let config = ServerConfig::builder_with_provider(Arc::new(algorithms::provider()));
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let server = ServerConnection::new(Arc::new(config.with_cert_resolver(Arc::new(own)))).unwrap();
        let source = source(options)?;
        let mut ends: [Connection; 2] = [client(&source.tls, &source.hosts[0], None, None)?.into(), server.into()];
        while ends.iter().any(|end| end.is_handshaking()) {
            let mut bytes = Vec::new();
            ends[0].write_tls(&mut bytes).unwrap();
            ends[1].read_tls(&mut &bytes[..]).unwrap();
            ends[1].process_new_packets().map_err(|error| explain(&error))?;
            ends.reverse();
        }
        Ok(ends.iter().find_map(|end| match end {
            Connection::Server(server) => server.server_name().map(String::from),
            Connection::Client(_) => None,
        }))
    }

    #[test]
    fn a_server_must_have_the_key_of_its_certificate() {
        for options in ["host=db", "host=db ssl_max_protocol_version=TLSv1.2"] {
            shake_hands(options, 1).unwrap();
            assert!(message(shake_hands(options, 2)).contains("did not sign the handshake"), "{options}");
        }
    }

    #[test]
    fn the_name_is_announced_unless_sslsni_is_off() {
        assert_eq!(shake_hands("host=db", 1).unwrap().unwrap(), "db");
        assert_eq!(shake_hands("host=db sslsni=0", 1).unwrap(), None);
    }
}
