//! HTTPS, against a loopback server whose certificate is its own authority.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use btrlog_store::FailureKind::{Broken, Invalid};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::mock::{KEYS, assert_fails, try_open_at};
use crate::*;

/// A certificate for 127.0.0.1, and its key, which protects nothing.
const OURS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/store/loopback.pem");
/// A certificate with another key.
const OTHER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/store/stranger.pem");

/// Answers 204 on each of `connections`.
fn serve(connections: usize) -> String {
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let builder = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let (chain, key) = (vec![CertificateDer::from_pem_file(OURS).unwrap()], PrivateKeyDer::from_pem_file(OURS));
    let config = Arc::new(builder.with_single_cert(chain, key.unwrap()).unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("https://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for stream in listener.incoming().take(connections) {
            let mut stream = StreamOwned::new(ServerConnection::new(config.clone()).unwrap(), stream.unwrap());
            if BufReader::new(&mut stream).lines().map_while(Result::ok).any(|line| line.is_empty()) {
                stream.write_all(b"HTTP/1.1 204 \r\nConnection: close\r\n\r\n").unwrap();
                stream.flush().unwrap();
            }
        }
    });
    endpoint
}

fn delete_trusting(endpoint: &str, variables: &[(&str, &str)]) -> Outcome {
    try_open_at("s3://bucket/wal", endpoint, &[&KEYS[..], variables].concat())?.execute(delete("k"))
}

#[test]
fn a_private_authority_is_trusted_when_named_and_no_provider_is_installed() {
    let endpoint = serve(2);
    assert_eq!(delete_trusting(&endpoint, &[("SSL_CERT_FILE", OURS)]), Ok(Response::Deleted));
    assert_eq!(delete_trusting(&endpoint, &[("SSL_CERT_FILE", OTHER), ("AWS_CA_BUNDLE", OURS)]), Ok(Response::Deleted));
    for scheme in ["gs", "az"] {
        let variables = [&KEYS[..], &[("SSL_CERT_FILE", OURS)]].concat();
        try_open_at(&format!("{scheme}://bucket/wal"), &endpoint, &variables).unwrap();
    }
    assert!(CryptoProvider::get_default().is_none());
}

#[test]
fn an_unknown_certificate_is_final() {
    assert_fails(delete_trusting(&serve(1), &[("SSL_CERT_FILE", OTHER)]), Broken, "certificate in SSL_CERT_FILE");
}

#[test]
fn a_bundle_without_certificates_is_refused() {
    let (endpoint, manifest) = (serve(0), concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"));
    for path in [manifest, "/no/such/file"] {
        let outcome = delete_trusting(&endpoint, &[("SSL_CERT_FILE", OURS), ("AWS_CA_BUNDLE", path)]);
        assert_fails(outcome, Invalid, "set AWS_CA_BUNDLE to a file in PEM format");
    }
}
