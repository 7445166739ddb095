//! What one X.509 certificate says. Unlike webpki, this reads version 1 too, which older OpenSSL makes by default.

use std::net::IpAddr;
use std::time::Duration;

use der::asn1::{AnyRef, BitStringRef, ObjectIdentifier};
use der::oid::AssociatedOid;
use der::oid::db::rfc5912;
use der::{Decode, DecodeOwned, Encode, Reader, Sequence, SliceReader, TagMode, TagNumber};
use ring::digest;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use webpki::RawPublicKeyEntity;
use x509_cert::AlgorithmIdentifier;
use x509_cert::certificate::{CertificateInner, Raw, TbsCertificateInner};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::algorithms::{self, Algorithm};

#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    parsed: CertificateInner<Raw>,
}

/// The outer layer of a certificate or a revocation list.
#[derive(Sequence)]
pub struct Signed<'a> {
    pub content: AnyRef<'a>,
    algorithm: AnyRef<'a>,
    signature: BitStringRef<'a>,
}

impl Certificate {
    pub fn parse(der: &CertificateDer<'_>) -> Option<Certificate> {
        Some(Certificate { parsed: CertificateInner::from_der(der).ok()?, der: der.clone().into_owned() })
    }

    pub fn fields(&self) -> &TbsCertificateInner<Raw> {
        self.parsed.tbs_certificate()
    }

    /// An error if it is damaged or comes twice.
    pub fn extension<T: DecodeOwned<Error = der::Error> + AssociatedOid>(&self) -> der::Result<Option<T>> {
        Ok(self.fields().get_extension()?.map(|(_, extension)| extension))
    }

    pub fn has_extension(&self, id: ObjectIdentifier) -> bool {
        self.fields().extensions().into_iter().flatten().any(|extension| extension.extn_id == id)
    }

    pub fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'static>> {
        let mut key = self.fields().subject_public_key_info().clone();
        // An RSA-PSS key may name the hash and salt that its owner signs with. webpki would take it for another kind.
        if key.algorithm.oid == rfc5912::ID_RSASSA_PSS {
            key.algorithm.parameters = None;
        }
        Some(key.to_der().ok()?.into())
    }

    pub fn is_self_issued(&self) -> bool {
        self.fields().subject() == self.fields().issuer()
    }

    /// `now` is the time since 1970.
    pub fn is_current(&self, now: Duration) -> bool {
        let validity = self.fields().validity();
        (validity.not_before.to_unix_duration()..=validity.not_after.to_unix_duration()).contains(&now)
    }

    /// Whether its key made the signature, by any of the algorithms.
    pub fn verifies(&self, algorithms: &[Algorithm], message: &[u8], signature: &[u8]) -> bool {
        let Some(key) = self.public_key() else { return false };
        let Ok(key) = RawPublicKeyEntity::try_from(&key) else { return false };
        algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
    }

    /// Whether its key signed that certificate or revocation list.
    pub fn has_signed(&self, der: &[u8]) -> bool {
        let Ok(signed) = Signed::from_der(der) else { return false };
        let (Ok(content), Some(signature)) = (signed.content.to_der(), signed.signature.as_bytes()) else {
            return false;
        };
        let mut algorithms = algorithms::all();
        algorithms.retain(|algorithm| algorithm.signature_alg_id().as_ref() == signed.algorithm.value());
        self.verifies(&algorithms, &content, signature)
    }

    /// By libpq's rules: the common name counts only if there is no alternative name of the host's kind.
    ///
    /// webpki holds an alternative name only to the constraints of its own kind, and the common name to none. So
    /// under constraints, nothing but an alternative name of the host's kind counts.
    pub fn names(&self, host: &str, is_constrained: bool) -> bool {
        let Ok(names) = self.extension::<SubjectAltName>() else { return false };
        let address = host.parse().ok().map(|address| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        });
        let mut has_kind = false;
        for name in names.iter().flat_map(|names| &names.0) {
            let (is_of_kind, fits) = match name {
                GeneralName::DnsName(name) => (address.is_none(), matches(name.as_str(), host)),
                GeneralName::IpAddress(own) => (address.is_some(), address.as_deref() == Some(own.as_bytes())),
                _ => continue,
            };
            if fits && (is_of_kind || !is_constrained) {
                return true;
            }
            has_kind |= is_of_kind;
        }
        let common_name = self.fields().subject().common_name().ok().flatten();
        !has_kind && !is_constrained && common_name.is_some_and(|name| matches(&name.value(), host))
    }

    /// The `tls-server-end-point` of RFC 5929. Some signatures, such as Ed25519's, have none.
    pub fn end_point(&self) -> Option<Vec<u8>> {
        use rfc5912::*;
        let signature = self.parsed.signature_algorithm();
        let id = if signature.oid == ID_RSASSA_PSS { pss_hash(signature)? } else { signature.oid };
        let algorithm = match id {
            MD_5_WITH_RSA_ENCRYPTION | SHA_1_WITH_RSA_ENCRYPTION | ID_SHA_1 => &digest::SHA256,
            SHA_256_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_256 | ID_SHA_256 => &digest::SHA256,
            SHA_384_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_384 | ID_SHA_384 => &digest::SHA384,
            SHA_512_WITH_RSA_ENCRYPTION | ECDSA_WITH_SHA_512 | ID_SHA_512 => &digest::SHA512,
            _ => return None,
        };
        Some(digest::digest(algorithm, &self.der).as_ref().to_vec())
    }
}

/// RSA-PSS names its hash in the first of its parameters, unless that is SHA-1.
fn pss_hash(signature: &AlgorithmIdentifier) -> Option<ObjectIdentifier> {
    let mut parameters = SliceReader::new(signature.parameters.as_ref()?.value()).ok()?;
    let hash: Option<AlgorithmIdentifier> = parameters.context_specific(TagNumber(0), TagMode::Explicit).ok()?;
    Some(hash.map_or(rfc5912::ID_SHA_1, |hash| hash.oid))
}

/// A star at the start stands for exactly one label.
fn matches(pattern: &str, host: &str) -> bool {
    match pattern.strip_prefix("*.").zip(host.split_once('.')) {
        Some((domain, (label, rest))) => !label.is_empty() && !domain.is_empty() && domain.eq_ignore_ascii_case(rest),
        None => pattern.eq_ignore_ascii_case(host),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_one_label() {
        assert!(matches("*.example.com", "db.Example.com") && matches("DB", "db"));
        for host in ["example.com", ".example.com", "a.db.example.com", "db.example.com.org", "dbexample.com"] {
            assert!(!matches("*.example.com", host), "{host}");
        }
        assert!(!matches("*", "db") && !matches("*.", "db.") && !matches("d*.example.com", "db.example.com"));
    }
}
