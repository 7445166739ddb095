//! The algorithms of ring, and those that OpenSSL's servers use besides: P-521, ECDSA with SHA-512, and RSA-PSS keys.

use std::sync::Arc;

use p521::ecdh::EphemeralSecret;
use p521::ecdsa::signature::Signer as _;
use p521::ecdsa::signature::hazmat::PrehashVerifier;
use p521::elliptic_curve::Generate;
use p521::elliptic_curve::sec1::ToSec1Point;
use p521::pkcs8::DecodePrivateKey;
use ring::digest::{self, SHA256, SHA384, SHA512};
use rustls::crypto::{ActiveKeyExchange, CryptoProvider, SharedSecret, SupportedKxGroup};
use rustls::pki_types::{
    AlgorithmIdentifier, InvalidSignature, PrivateKeyDer, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer,
    alg_id,
};
use rustls::sign::{Signer, SigningKey, public_key_to_spki};
use rustls::{NamedGroup, PeerMisbehaved, SignatureAlgorithm, SignatureScheme};
use webpki::ring as known;

pub type Algorithm = &'static dyn SignatureVerificationAlgorithm;

/// The identifier of a key that is only for RSA-PSS, without parameters.
const RSA_PSS_KEY: AlgorithmIdentifier =
    AlgorithmIdentifier::from_slice(b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0a");

const P256_SHA512: Algorithm = &Ecdsa(Curve::P256, &SHA512, alg_id::ECDSA_SHA512);
const P384_SHA512: Algorithm = &Ecdsa(Curve::P384, &SHA512, alg_id::ECDSA_SHA512);
const P521_SHA256: Algorithm = &Ecdsa(Curve::P521, &SHA256, alg_id::ECDSA_SHA256);
const P521_SHA384: Algorithm = &Ecdsa(Curve::P521, &SHA384, alg_id::ECDSA_SHA384);
const P521_SHA512: Algorithm = &Ecdsa(Curve::P521, &SHA512, alg_id::ECDSA_SHA512);

/// A way to sign a handshake, and the algorithms that it may stand for.
pub struct Scheme {
    pub code: SignatureScheme,
    pub any_version: &'static [Algorithm],
    /// TLS 1.2 does not tie a hash to a curve, and allows RSA's older padding.
    pub only_tls12: &'static [Algorithm],
}

const fn scheme(code: SignatureScheme, any_version: &'static [Algorithm], only_tls12: &'static [Algorithm]) -> Scheme {
    Scheme { code, any_version, only_tls12 }
}

const PSS_SHA256: Algorithm = known::RSA_PSS_2048_8192_SHA256_LEGACY_KEY;
const PSS_SHA384: Algorithm = known::RSA_PSS_2048_8192_SHA384_LEGACY_KEY;
const PSS_SHA512: Algorithm = known::RSA_PSS_2048_8192_SHA512_LEGACY_KEY;

/// In the order of preference.
pub static SCHEMES: [Scheme; 13] = {
    use SignatureScheme::*;
    [
        scheme(ECDSA_NISTP256_SHA256, &[known::ECDSA_P256_SHA256], &[known::ECDSA_P384_SHA256, P521_SHA256]),
        scheme(ECDSA_NISTP384_SHA384, &[known::ECDSA_P384_SHA384], &[known::ECDSA_P256_SHA384, P521_SHA384]),
        scheme(ECDSA_NISTP521_SHA512, &[P521_SHA512], &[P256_SHA512, P384_SHA512]),
        scheme(ED25519, &[known::ED25519], &[]),
        scheme(RSA_PSS_SHA256, &[PSS_SHA256], &[]),
        scheme(RSA_PSS_SHA384, &[PSS_SHA384], &[]),
        scheme(RSA_PSS_SHA512, &[PSS_SHA512], &[]),
        // `rsa_pss_pss_sha256` and the next two of RFC 8446, for which rustls has no names.
        scheme(Unknown(0x0809), &[&PssKey(PSS_SHA256)], &[]),
        scheme(Unknown(0x080a), &[&PssKey(PSS_SHA384)], &[]),
        scheme(Unknown(0x080b), &[&PssKey(PSS_SHA512)], &[]),
        scheme(RSA_PKCS1_SHA256, &[], &[known::RSA_PKCS1_2048_8192_SHA256]),
        scheme(RSA_PKCS1_SHA384, &[], &[known::RSA_PKCS1_2048_8192_SHA384]),
        scheme(RSA_PKCS1_SHA512, &[], &[known::RSA_PKCS1_2048_8192_SHA512]),
    ]
};

/// All that may sign a certificate or a revocation list.
pub fn all() -> Vec<Algorithm> {
    let of_handshakes = SCHEMES.iter().flat_map(|scheme| scheme.any_version.iter().chain(scheme.only_tls12));
    of_handshakes.chain(provider().signature_verification_algorithms.all).copied().collect()
}

pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "the other provider needs more than a C compiler to build")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.kx_groups.push(&P521Group);
    provider
}

/// `None` if the key is damaged, or of a kind that cannot sign here.
pub fn signing_key(key: PrivateKeyDer<'static>) -> Option<Arc<dyn SigningKey>> {
    provider().key_provider.load_private_key(key.clone_key()).ok().or_else(|| {
        let der = key.secret_der();
        let secret = p521::SecretKey::from_pkcs8_der(der).ok().or_else(|| p521::SecretKey::from_sec1_der(der).ok())?;
        Some(Arc::new(P521Key(secret.into())))
    })
}

#[derive(Debug)]
enum Curve {
    P256,
    P384,
    P521,
}

/// The curve, the hash, and the identifier of signatures with that hash.
#[derive(Debug)]
struct Ecdsa(Curve, &'static digest::Algorithm, AlgorithmIdentifier);

impl SignatureVerificationAlgorithm for Ecdsa {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let hash = digest::digest(self.1, message);
        macro_rules! verify {
            ($curve:ident) => {
                $curve::ecdsa::VerifyingKey::from_sec1_bytes(key)
                    .and_then(|key| key.verify_prehash(hash.as_ref(), &$curve::ecdsa::Signature::from_der(signature)?))
            };
        }
        let outcome = match self.0 {
            Curve::P256 => verify!(p256),
            Curve::P384 => verify!(p384),
            Curve::P521 => verify!(p521),
        };
        outcome.map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        match self.0 {
            Curve::P256 => alg_id::ECDSA_P256,
            Curve::P384 => alg_id::ECDSA_P384,
            Curve::P521 => alg_id::ECDSA_P521,
        }
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.2
    }
}

/// RSA-PSS as it is for a plain RSA key, but for a key that is only for that.
#[derive(Debug)]
struct PssKey(Algorithm);

impl SignatureVerificationAlgorithm for PssKey {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        self.0.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        RSA_PSS_KEY
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.0.signature_alg_id()
    }
}

#[derive(Debug)]
struct P521Group;

struct P521Exchange {
    secret: EphemeralSecret,
    public: p521::Sec1Point,
}

impl SupportedKxGroup for P521Group {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, rustls::Error> {
        let secret = EphemeralSecret::try_generate().map_err(|_| rustls::Error::FailedToGetRandomBytes)?;
        Ok(Box::new(P521Exchange { public: secret.public_key().to_sec1_point(false), secret }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

impl ActiveKeyExchange for P521Exchange {
    fn complete(self: Box<Self>, peer: &[u8]) -> Result<SharedSecret, rustls::Error> {
        // TLS allows only uncompressed points. Parsing checks that the point is on the curve.
        let peer = p521::PublicKey::from_sec1_bytes(peer).ok().filter(|_| peer.len() == self.public.len());
        let shared = self.secret.diffie_hellman(&peer.ok_or(PeerMisbehaved::InvalidKeyShare)?);
        Ok(SharedSecret::from(&shared.raw_secret_bytes()[..]))
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_bytes()
    }

    fn group(&self) -> NamedGroup {
        NamedGroup::secp521r1
    }
}

#[derive(Clone, Debug)]
struct P521Key(p521::ecdsa::SigningKey);

impl SigningKey for P521Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(public_key_to_spki(&alg_id::ECDSA_P521, self.0.verifying_key().to_sec1_point(false)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for P521Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature: p521::ecdsa::Signature =
            self.0.try_sign(message).map_err(|error| rustls::Error::General(error.to_string()))?;
        Ok(signature.to_der().as_bytes().into())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP521_SHA512
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signature_holds_only_for_its_message_and_hash() {
        let key = P521Key(p521::ecdsa::SigningKey::from_slice(&[1; 66]).unwrap());
        let (public, signature) = (key.0.verifying_key().to_sec1_point(false), key.sign(b"ours").unwrap());
        assert!(P521_SHA512.verify_signature(public.as_bytes(), b"ours", &signature).is_ok());
        assert!(P521_SHA512.verify_signature(public.as_bytes(), b"theirs", &signature).is_err());
        assert!(P521_SHA256.verify_signature(public.as_bytes(), b"ours", &signature).is_err());
    }

    #[test]
    fn a_share_off_the_curve_is_refused() {
        let exchange = P521Group.start().unwrap();
        let mut share = exchange.pub_key().to_vec();
        share[40] ^= 1;
        assert!(exchange.complete(&share).is_err());
    }
}
