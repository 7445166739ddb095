//! Our own certificate and key.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use pkcs8::EncryptedPrivateKeyInfoRef;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::certificate::Certificate;
use super::{ClientCertificate, algorithms, read_pem, unusable};
use crate::server::options::read_file;
use crate::server::source::Source;
use crate::{Error, Result};

const ENCRYPTED_BEGIN: &str = "-----BEGIN ENCRYPTED PRIVATE KEY-----";
const ENCRYPTED_END: &str = "-----END ENCRYPTED PRIVATE KEY-----";

/// For one connection.
#[derive(Debug)]
pub struct Identity {
    key: Arc<CertifiedKey>,
    was_sent: AtomicBool,
}

impl Identity {
    /// As in libpq, there is none if the certificate's file does not exist. The server decides whether that will do.
    pub fn load(source: &Source) -> Result<Option<Arc<Identity>>> {
        let options = &source.options;
        let path = options.file("sslcert", ".postgresql/postgresql.crt");
        let path = path.filter(|path| !matches!(path.try_exists(), Ok(false)));
        let Some(path) = path.filter(|_| source.tls.client_certificate != ClientCertificate::Disable) else {
            return Ok(None);
        };
        let key_path = options.file("sslkey", ".postgresql/postgresql.key");
        let key_path =
            key_path.ok_or_else(|| Error::invalid("the client's certificate needs its key: add sslkey=FILE"))?;
        let key = Arc::new(load_pair(&path, &key_path, options.get("sslpassword"))?);
        Ok(Some(Arc::new(Identity { key, was_sent: false.into() })))
    }

    pub fn was_sent(&self) -> bool {
        self.was_sent.load(Ordering::Relaxed)
    }
}

pub(super) fn load_pair(path: &Path, key_path: &Path, password: Option<&str>) -> Result<CertifiedKey> {
    let chain: Vec<CertificateDer<'_>> = read_pem(path, "certificate")?;
    let own = Certificate::parse(&chain[0]).ok_or_else(|| unusable(path, "certificate"))?;
    let about_key = |complaint: &str| Error::invalid(format!("{} {complaint}", key_path.display()));
    let key = algorithms::signing_key(read_key(key_path, password)?)
        .ok_or_else(|| about_key("holds a key that btrlog cannot use: give one of RSA, ECDSA or Ed25519"))?;
    if key.public_key() != own.public_key() {
        return Err(about_key(&format!("is not the key of {}: check both paths", path.display())));
    }
    Ok(CertifiedKey::new(chain, key))
}

fn read_key(path: &Path, password: Option<&str>) -> Result<PrivateKeyDer<'static>> {
    let invalid = |complaint| Error::invalid(format!("{} {complaint}", path.display()));
    // Root may share its key with a group.
    if path.metadata().is_ok_and(|it| it.mode() & if it.uid() == 0 { 0o037 } else { 0o077 } != 0) {
        return Err(invalid("is open to others: run chmod 600 on it, or chmod 640 if root owns it"));
    }
    let bytes = read_file(path)?;
    let text = String::from_utf8_lossy(&bytes);
    if text.contains("Proc-Type: 4,ENCRYPTED") {
        return Err(invalid("is encrypted in OpenSSL's old way: convert it with `openssl pkcs8 -topk8`"));
    }
    if let Some((_, rest)) = text.split_once(ENCRYPTED_BEGIN) {
        let password = password.ok_or_else(|| {
            invalid("is encrypted: decrypt it, or for a client add sslpassword, best in a service file")
        })?;
        return decrypt(rest, password).ok_or_else(|| {
            invalid("cannot be decrypted: check sslpassword, and that `openssl pkcs8 -topk8 -v2 aes256` made it")
        });
    }
    let from_der = || PrivateKeyDer::try_from(bytes.clone()).ok();
    PrivateKeyDer::from_pem_slice(&bytes).ok().or_else(from_der).ok_or_else(|| unusable(path, "private key"))
}

/// `section` is what follows the first line of an encrypted key.
fn decrypt(section: &str, password: &str) -> Option<PrivateKeyDer<'static>> {
    let encoded: String = section.split_once(ENCRYPTED_END)?.0.split_ascii_whitespace().collect();
    let encrypted = BASE64.decode(encoded).ok()?;
    let key = EncryptedPrivateKeyInfoRef::try_from(&encrypted[..]).ok()?.decrypt(password).ok()?;
    Some(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()))
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.key.key.choose_scheme(schemes)?;
        self.was_sent.store(true, Ordering::Relaxed);
        Some(self.key.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
