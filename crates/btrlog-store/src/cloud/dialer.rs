//! How to reach a host: with or without TLS and a proxy, and trusting whom.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use url::{Host, Url};

use super::resolver::Resolver;
use crate::variables::Variables;
use crate::{Failure, FailureKind, failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// A large upload may take minutes, so the kernel has to notice that its connection has died.
#[cfg(target_os = "linux")]
const UNACKNOWLEDGED_TIME_MAX: Duration = Duration::from_secs(10);

/// The default is HTTPS, through the proxy that the environment names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Route {
    is_plain: bool,
    /// To a proxy, the address would mean the proxy's own machine, with that machine's identity.
    is_direct: bool,
}

impl Route {
    /// The route to an endpoint that the user has set, if any. Plain HTTP needs loopback, or the variable `switch`.
    pub fn to(endpoint: Option<&str>, variables: &Variables, switch: &str) -> Result<Route, Failure> {
        let Some(endpoint) = endpoint else { return Ok(Route::default()) };
        let url = parse(endpoint).filter(|url| url.query().is_none()).ok_or_else(malformed)?;
        Route::checked(&url, address(&url).is_some_and(|it| it.is_loopback()), variables, switch)
    }

    /// The route to a container's agent, which may also have one of the link-local addresses of ECS and EKS.
    pub fn to_agent(endpoint: &str, variables: &Variables, switch: &str) -> Result<Route, Failure> {
        let url = parse(endpoint).ok_or_else(malformed)?;
        let is_local = address(&url).is_some_and(|address| match address {
            IpAddr::V4(address) => address.is_loopback() || address.is_link_local(),
            IpAddr::V6(address) => address.is_loopback() || address.segments()[..2] == [0xfd00, 0xec2],
        });
        Route::checked(&url, is_local, variables, switch)
    }

    /// The route to the machine's own metadata service, whatever it is called.
    pub fn to_metadata(endpoint: &str) -> Result<Route, Failure> {
        Ok(Route { is_plain: parse(endpoint).ok_or_else(malformed)?.scheme() == "http", is_direct: true })
    }

    fn checked(url: &Url, is_direct: bool, variables: &Variables, switch: &str) -> Result<Route, Failure> {
        let is_plain = url.scheme() == "http";
        if is_plain && !is_direct && !variables.is_true(switch) {
            let origin = url.origin().ascii_serialization();
            let message = format!("{origin} is not encrypted and not on loopback; use https, or set {switch}=true");
            return Err(failure(FailureKind::Invalid, message));
        }
        Ok(Route { is_plain, is_direct })
    }
}

fn parse(endpoint: &str) -> Option<Url> {
    Url::parse(endpoint)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none())
        .filter(|_| endpoint.bytes().all(|byte| byte.is_ascii_graphic()))
}

fn malformed() -> Failure {
    failure(FailureKind::Invalid, "an endpoint must look like https://host:port, with no password or query")
}

fn address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(address) => Some(address.into()),
        Host::Ipv6(address) => Some(address.to_canonical()),
        Host::Domain(name) => (name == "localhost").then(|| [127, 0, 0, 1].into()),
    }
}

/// Makes HTTP clients. They get their TLS settings from here, so that none needs a provider for the whole process.
#[derive(Debug)]
pub(super) struct Dialer {
    route: Route,
    tls: ClientConfig,
    resolver: Arc<Resolver>,
}

impl Dialer {
    /// The variable `bundle` may name a file of certificates to trust beside the system's.
    pub fn new(route: Route, variables: &Variables, bundle: Option<&str>) -> Result<Dialer, Failure> {
        let mut roots = RootCertStore::empty();
        if !(route.is_plain && route.is_direct) {
            let directories = variables.get("SSL_CERT_DIR");
            roots.add_parsable_certificates(match variables.get("SSL_CERT_FILE").filter(|_| directories.is_none()) {
                Some(_) if !route.is_plain => certificates(variables, "SSL_CERT_FILE")?,
                _ => rustls_native_certs::load_native_certs().certs,
            });
        }
        if !route.is_plain {
            roots.add_parsable_certificates(bundle.map_or(Ok(Vec::new()), |name| certificates(variables, name))?);
            if roots.is_empty() {
                let message = "this machine trusts no certificate; install ca-certificates, or set SSL_CERT_FILE";
                return Err(failure(FailureKind::Invalid, message));
            }
        }
        // The application's choice holds, if it has made one.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is far lighter to build than aws-lc")]
        let provider =
            CryptoProvider::get_default().cloned().unwrap_or_else(|| rustls::crypto::ring::default_provider().into());
        let builder = (ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions())
            .map_err(|error| failure(FailureKind::Invalid, format!("{error}; check the program's TLS provider")))?;
        let mut tls = builder.with_root_certificates(roots).with_no_client_auth();
        tls.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Dialer { route, tls, resolver: Arc::default() })
    }

    /// A client with a pool of its own, which is empty.
    pub fn client(&self) -> Result<reqwest::Client, Failure> {
        let builder = reqwest::Client::builder()
            .tls_backend_preconfigured(self.tls.clone())
            .https_only(!self.route.is_plain)
            .http1_only()
            .user_agent(concat!("btrlog/", env!("CARGO_PKG_VERSION")))
            .dns_resolver(Arc::clone(&self.resolver))
            .connect_timeout(CONNECT_TIMEOUT)
            // A redirect would take tokens to another host, and can turn a write into a read that succeeds.
            .redirect(reqwest::redirect::Policy::none())
            // The application may have switched these on, and they hide an object's size.
            .no_gzip()
            .no_brotli()
            .no_zstd()
            .no_deflate();
        #[cfg(target_os = "linux")]
        let builder = builder.tcp_user_timeout(UNACKNOWLEDGED_TIME_MAX);
        (if self.route.is_direct { builder.no_proxy() } else { builder }.build())
            .map_err(|error| failure(FailureKind::Broken, format!("cannot make an HTTP client: {error}")))
    }
}

/// Reads the certificates in the file that the variable names, if it is set.
fn certificates(variables: &Variables, name: &str) -> Result<Vec<CertificateDer<'static>>, Failure> {
    let Some(path) = variables.get(name) else { return Ok(Vec::new()) };
    let parse = |text: String| CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let cause = match btrlog_io::read_text(path.as_ref()).map(parse) {
        Ok(Ok(found)) if !found.is_empty() => return Ok(found),
        Ok(Ok(_)) => "it has no certificate".into(),
        // The parser's error repeats the line, which may be a key.
        Ok(Err(_)) => "it is damaged, or has lost its line breaks".into(),
        Err(error) => error.to_string(),
    };
    Err(failure(FailureKind::Invalid, format!("cannot use {path}: {cause}; set {name} to a file in PEM format")))
}

/// These judge text only: no client is built.
#[cfg(test)]
mod tests {
    use super::*;

    const LOCAL: Route = Route { is_plain: true, is_direct: true };

    fn allowing(switch: &str) -> Variables {
        Variables::new([("ALLOW".to_owned(), switch.to_owned())])
    }

    #[test]
    fn plain_http_needs_loopback_or_consent() {
        let judge = |endpoint, switch| Route::to(Some(endpoint), &allowing(switch), "ALLOW").map_err(|it| it.kind);
        for endpoint in ["http://127.0.0.1:9000", "http://localhost:9000/", "http://[::1]:9000"] {
            assert_eq!(judge(endpoint, ""), Ok(LOCAL));
        }
        for endpoint in ["http://store.invalid", "http://localhost.invalid", "http://127.0.0.1.invalid"] {
            assert_eq!(judge(endpoint, "false"), Err(FailureKind::Invalid));
            assert_eq!(judge(endpoint, "true"), Ok(Route { is_plain: true, is_direct: false }));
        }
        assert_eq!(judge("https://store.invalid", ""), Ok(Route::default()));
        for endpoint in ["localhost:9000", "http://me:secret@localhost", "http://localhost "] {
            assert_eq!(judge(endpoint, "true"), Err(FailureKind::Invalid));
        }
    }

    #[test]
    fn agents_and_metadata_services_are_reached_without_a_proxy() {
        let judge = |endpoint| Route::to_agent(endpoint, &allowing(""), "ALLOW").map_err(|it| it.kind);
        for endpoint in ["http://169.254.170.23/v1", "http://[fd00:ec2::23]/v1", "http://localhost/v1?id=1"] {
            assert_eq!(judge(endpoint), Ok(LOCAL));
        }
        assert_eq!(judge("http://agent.invalid/v1"), Err(FailureKind::Invalid));
        assert_eq!(Route::to_metadata("http://metadata.invalid"), Ok(LOCAL));
    }
}
