//! Whether a server's certificate leads to a trusted root.
//!
//! webpki finds the chain. OpenSSL, and so libpq, checks more than webpki does, such as the root itself, and accepts
//! two kinds of certificate that webpki does not. Both differences are made up for here.

use std::path::Path;
use std::time::Duration;

use der::oid::AssociatedOid;
use der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use rustls::pki_types::{CertificateDer, UnixTime};
use webpki::{EndEntityCert, anchor_from_trusted_cert};
use x509_cert::Version;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName};

use super::certificate::Certificate;
use super::revocation::Revocations;
use super::{Mode, algorithms, read_pem, unusable};
use crate::server::login::refused;
use crate::server::source::Source;
use crate::{Error, Result};

/// Certificates in a chain, and among those that a server sends.
const CHAIN_LENGTH_MAX: usize = 10;

#[derive(Debug)]
pub struct Trust {
    roots: Vec<Certificate>,
    /// The rest of the root file. They complete a chain but do not end it, so that their revocation is seen.
    intermediates: Vec<Certificate>,
    revocations: Option<Revocations>,
}

fn untrusted() -> Error {
    refused(
        "it does not lead to a root that is trusted and has not expired: check sslrootcert, and that the server \
         sends its intermediate certificates",
    )
}

impl Trust {
    /// `None` if there is no root certificate, and the mode needs none.
    pub fn load(source: &Source) -> Result<Option<Trust>> {
        let options = &source.options;
        let Some(path) = options.file("sslrootcert", ".postgresql/root.crt") else {
            let advice = "needs a root certificate: add sslrootcert=FILE or sslrootcert=system";
            let demand = ["sslcrl", "sslcrldir"].into_iter().find(|key| options.get(key).is_some());
            let demand = if source.tls.mode >= Mode::VerifyCa { Some("sslmode") } else { demand };
            return demand.map_or(Ok(None), |key| Err(options.invalid(key, advice)));
        };
        let file = Some(&*path).filter(|path| *path != Path::new("system"));
        let found = match file {
            Some(path) => read_pem(path, "certificate")?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let (roots, intermediates): (Vec<_>, Vec<_>) =
            found.iter().filter_map(Certificate::parse).partition(Certificate::is_self_issued);
        if roots.is_empty() {
            return Err(match file {
                Some(path) => unusable(path, "certificate of a root, which signs itself"),
                None => options.invalid("sslrootcert", "asks for the system's roots, but there are none: install them"),
            });
        }
        Ok(Some(Trust { roots, intermediates, revocations: Revocations::load(options, file)? }))
    }

    /// Returns the chain, from the server's own certificate to the root.
    pub fn verify(&self, own: &Certificate, sent: &[CertificateDer<'_>], now: UnixTime) -> Result<Vec<Certificate>> {
        let since_1970 = Duration::from_secs(now.as_secs());
        if !own.is_current(since_1970) {
            return Err(refused("it has expired or is not valid yet: renew it, or check the clock"));
        }
        let sent: Vec<_> = sent.iter().take(CHAIN_LENGTH_MAX).filter_map(Certificate::parse).collect();
        let roots: Vec<_> = self.roots.iter().filter(|it| it.is_current(since_1970)).collect();
        let others: Vec<_> = self.intermediates.iter().chain(&sent).filter(|it| it.is_current(since_1970)).collect();
        let is_authority = own.extension::<BasicConstraints>().is_ok_and(|it| it.is_some_and(|it| it.ca));
        let chain = if roots.iter().any(|root| root.der == own.der) {
            vec![own.clone()]
        } else if own.fields().version() == Version::V1 || is_authority {
            // The `openssl` command makes both kinds unless it is told otherwise.
            plain_chain(own, &roots, &others)?
        } else {
            webpki_chain(own, &roots, &others, now)?
        };
        for (depth, certificate) in chain.iter().enumerate() {
            if !fits_its_place(certificate, depth, depth + 1 == chain.len()).unwrap_or(false) {
                return Err(refused(format!(
                    "the extensions of \"{}\" forbid this use: issue it with a basicConstraints, keyUsage and \
                     extendedKeyUsage that allow it",
                    certificate.fields().subject()
                )));
            }
        }
        self.revocations.as_ref().map_or(Ok(()), |revocations| revocations.check(&chain, since_1970))?;
        Ok(chain)
    }
}

fn webpki_chain(
    own: &Certificate,
    roots: &[&Certificate],
    others: &[&Certificate],
    now: UnixTime,
) -> Result<Vec<Certificate>> {
    let failed = |error| match error {
        webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => untrusted(),
        // Their details are pages of bytes.
        webpki::Error::UnsupportedSignatureAlgorithmContext(_)
        | webpki::Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            refused("btrlog lacks the algorithm of its signature: sign it with RSA, ECDSA or Ed25519, and SHA-2")
        }
        error => refused(format!("its chain is not valid ({error}): check it with `openssl verify`")),
    };
    let (roots, anchors): (Vec<&Certificate>, Vec<_>) =
        roots.iter().filter_map(|root| Some((*root, anchor_from_trusted_cert(&root.der).ok()?))).unzip();
    let intermediates: Vec<_> = others.iter().map(|other| other.der.clone()).collect();
    let end = EndEntityCert::try_from(&own.der).map_err(failed)?;
    let usage = webpki::KeyUsage::server_auth();
    let path = end.verify_for_usage(&algorithms::all(), &anchors, &intermediates, now, usage, None, None);
    let path = path.map_err(failed)?;
    let between = path.intermediate_certificates().map(|it| Certificate::parse(&it.der()));
    let root = anchors.iter().position(|anchor| anchor == path.anchor()).map(|index| roots[index].clone());
    [Some(own.clone())].into_iter().chain(between).chain([root]).collect::<Option<_>>().ok_or_else(untrusted)
}

/// Follows the signatures. It refuses a chain with a rule that `fits_its_place` does not check.
fn plain_chain(own: &Certificate, roots: &[&Certificate], others: &[&Certificate]) -> Result<Vec<Certificate>> {
    let mut chain = vec![own];
    loop {
        let last = chain[chain.len() - 1];
        let is_issuer =
            |it: &&&Certificate| it.fields().subject() == last.fields().issuer() && it.has_signed(&last.der);
        if let Some(root) = roots.iter().find(is_issuer) {
            chain.push(root);
            break;
        }
        chain.push(others.iter().find(is_issuer).filter(|_| chain.len() < CHAIN_LENGTH_MAX).ok_or_else(untrusted)?);
    }
    let checked = [BasicConstraints::OID, KeyUsage::OID, ExtendedKeyUsage::OID, SubjectAltName::OID];
    let mut extensions = chain.iter().filter_map(|it| it.fields().extensions()).flatten();
    if extensions.any(|it| it.extn_id == NameConstraints::OID || it.critical && !checked.contains(&it.extn_id)) {
        return Err(refused(
            "its chain has constraints that btrlog checks only for a certificate of X.509 version 3 with CA:FALSE: \
             issue such a one",
        ));
    }
    Ok(chain.into_iter().cloned().collect())
}

/// `depth` is 0 for the server's own certificate. An extension that is absent forbids nothing, but for an issuer's
/// `basicConstraints`.
fn fits_its_place(certificate: &Certificate, depth: usize, is_root: bool) -> der::Result<bool> {
    let usage = certificate.extension::<KeyUsage>()?;
    if certificate.extension::<ExtendedKeyUsage>()?.is_some_and(|it| !it.0.contains(&ID_KP_SERVER_AUTH)) {
        return Ok(false);
    }
    if depth == 0 {
        return Ok(usage.is_none_or(|it| it.digital_signature() || it.key_encipherment() || it.key_agreement()));
    }
    let may_issue = match certificate.extension::<BasicConstraints>()? {
        Some(it) => it.ca && it.path_len_constraint.is_none_or(|between_max| depth - 1 <= between_max.into()),
        // Old roots have no way to say so, or say it only by their key's usage.
        None => is_root && (certificate.fields().version() == Version::V1 || usage.is_some()),
    };
    Ok(may_issue && usage.is_none_or(|it| it.key_cert_sign()))
}
