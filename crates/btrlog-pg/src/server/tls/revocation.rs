//! Certificate revocation lists. webpki's reader is of no use here: it refuses version 1, which `openssl ca` writes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use der::oid::db::rfc5280::{ID_CE_DELTA_CRL_INDICATOR, ID_CE_ISSUING_DISTRIBUTION_POINT};
use der::{Decode, Sequence};
use rustls::pki_types::CertificateRevocationListDer;
use x509_cert::certificate::Raw;
use x509_cert::crl::RevokedCert;
use x509_cert::ext::Extensions;
use x509_cert::ext::pkix::KeyUsage;
use x509_cert::name::Name;
use x509_cert::time::Time;
use x509_cert::{AlgorithmIdentifier, Version};

use super::certificate::{Certificate, Signed};
use super::{read_pem, unusable};
use crate::server::login::refused;
use crate::server::options::Options;
use crate::{Error, Result};

const WHAT: &str = "revocation list";
/// The most files that are read from `sslcrldir`.
const FILES_MAX: usize = 1000;
/// The most bytes that all lists together may have.
const SIZE_MAX: usize = 64 << 20;

/// The `TBSCertList` of RFC 5280. That of `x509-cert` demands the version.
#[derive(Debug, Sequence)]
struct Fields {
    version: Option<Version>,
    signature: AlgorithmIdentifier,
    issuer: Name,
    this_update: Time,
    next_update: Option<Time>,
    revoked: Option<Vec<RevokedCert<Raw>>>,
    #[asn1(context_specific = "0", tag_mode = "EXPLICIT", optional = "true")]
    extensions: Option<Extensions>,
}

#[derive(Debug)]
struct List {
    der: CertificateRevocationListDer<'static>,
    fields: Fields,
}

#[derive(Debug)]
pub struct Revocations(Vec<List>);

impl List {
    fn parse(der: CertificateRevocationListDer<'static>) -> Option<List> {
        Some(List { fields: Signed::from_der(&der).ok()?.content.decode_as().ok()?, der })
    }

    fn is_from(&self, issuer: &Certificate) -> bool {
        let may_sign = issuer.extension::<KeyUsage>().is_ok_and(|usage| usage.is_none_or(|usage| usage.crl_sign()));
        self.fields.issuer == *issuer.fields().subject() && may_sign && issuer.has_signed(&self.der)
    }

    fn is_current(&self, now: Duration) -> bool {
        let Fields { this_update, next_update, .. } = self.fields;
        this_update.to_unix_duration() <= now && next_update.is_none_or(|next| now < next.to_unix_duration())
    }

    /// Whether a certificate that it does not name is known to be good.
    fn is_complete(&self) -> bool {
        let partial = [ID_CE_DELTA_CRL_INDICATOR, ID_CE_ISSUING_DISTRIBUTION_POINT];
        let of_entries = self.fields.revoked.iter().flatten().map(|entry| &entry.crl_entry_extensions);
        let mut extensions = of_entries.chain([&self.fields.extensions]).flatten().flatten();
        !extensions.any(|extension| extension.critical || partial.contains(&extension.extn_id))
    }

    fn names(&self, certificate: &Certificate) -> bool {
        self.fields.revoked.iter().flatten().any(|entry| entry.serial_number == *certificate.fields().serial_number())
    }
}

/// The files that `openssl rehash` has named, such as `9d66eef0.r0`. libpq reads no others.
fn hashed_files(options: &Options, directory: &Path) -> Result<Vec<PathBuf>> {
    let unreadable = |error| Error::invalid(Error::file("read", directory)(error));
    let mut paths = Vec::new();
    for entry in directory.read_dir().map_err(unreadable)? {
        let path = entry.map_err(unreadable)?.path();
        if path.extension().and_then(|it| it.to_str()?.strip_prefix('r')?.parse::<u32>().ok()).is_some() {
            paths.push(path);
        }
        if paths.len() > FILES_MAX {
            return Err(options.invalid("sslcrldir", format!("has over {FILES_MAX} lists: remove the old ones")));
        }
    }
    Ok(paths)
}

impl Revocations {
    /// `None` if nothing asks for the check. The system's roots have no `root_file`.
    pub fn load(options: &Options, root_file: Option<&Path>) -> Result<Option<Revocations>> {
        let mut paths = match (options.path("sslcrldir"), root_file) {
            (Some(directory), _) => {
                hashed_files(options, &directory)?.into_iter().chain(options.path("sslcrl")).collect()
            }
            (None, Some(_)) => Vec::from_iter(options.file("sslcrl", ".postgresql/root.crl")),
            (None, None) => Vec::from_iter(options.path("sslcrl")),
        };
        if paths.is_empty() {
            let advice = "has no revocation list under a hashed name: run `openssl rehash` on it";
            return options.get("sslcrldir").map_or(Ok(None), |_| Err(options.invalid("sslcrldir", advice)));
        }
        // Once the check is on, libpq also takes the lists that stand beside the roots.
        let has_lists = |path: &&Path| read_pem::<CertificateRevocationListDer<'_>>(path, WHAT).is_ok();
        paths.extend(root_file.filter(has_lists).map(Path::to_owned));
        let mut lists = Vec::new();
        let mut size = 0;
        for path in paths {
            for der in read_pem::<CertificateRevocationListDer<'_>>(&path, WHAT)? {
                size += der.len();
                lists.push(List::parse(der).ok_or_else(|| unusable(&path, WHAT))?);
            }
            if size > SIZE_MAX {
                let complaint = format!("has over {} MiB of lists: remove the old ones", SIZE_MAX >> 20);
                return Err(options.invalid("sslcrldir", complaint));
            }
        }
        Ok(Some(Revocations(lists)))
    }

    /// As in libpq, every certificate up to the root needs a current list from its issuer that does not name it.
    pub fn check(&self, chain: &[Certificate], now: Duration) -> Result<()> {
        for (index, certificate) in chain.iter().enumerate() {
            let issuer = chain.get(index + 1).unwrap_or(certificate);
            let lists: Vec<_> = self.0.iter().filter(|list| list.is_current(now) && list.is_from(issuer)).collect();
            if lists.iter().any(|list| list.names(certificate)) {
                let subject = certificate.fields().subject();
                return Err(refused(format!("\"{subject}\" is revoked: check the host, or give it a new certificate")));
            }
            if !lists.iter().any(|list| list.is_complete()) {
                return Err(refused(format!(
                    "there is no current and complete revocation list that \"{}\" has signed: put one in sslcrl, \
                     sslcrldir or ~/.postgresql/root.crl",
                    issuer.fields().subject()
                )));
            }
        }
        Ok(())
    }
}
