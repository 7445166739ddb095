//! The two fields of an X.509 certificate that rustls does not give out. Nothing here decides whom to trust.

use ring::digest::{self, Algorithm};

const VERSION_TAG: u8 = 0xa0;
const RSA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x01";
const ECDSA: &[u8] = b"\x2a\x86\x48\xce\x3d\x04\x03";

/// A DER element.
struct Element<'a> {
    whole: &'a [u8],
    content: &'a [u8],
}

fn elements(mut bytes: &[u8]) -> impl Iterator<Item = Element<'_>> {
    std::iter::from_fn(move || {
        let (header, size) = match *bytes.get(1)? as usize {
            size @ ..=0x7f => (2, size),
            long @ 0x81..=0x83 => {
                let digits = bytes.get(2..long - 0x7e)?;
                (2 + digits.len(), digits.iter().fold(0, |size, digit| size << 8 | *digit as usize))
            }
            _ => return None,
        };
        let (whole, rest) = bytes.split_at_checked(header + size)?;
        bytes = rest;
        Some(Element { whole, content: &whole[header..] })
    })
}

fn field(certificate: &[u8], index: usize) -> Option<&[u8]> {
    Some(elements(elements(certificate).next()?.content).nth(index)?.content)
}

/// It works on version 1 too, which older OpenSSL makes and rustls refuses.
pub fn public_key(certificate: &[u8]) -> Option<&[u8]> {
    let mut fields = elements(field(certificate, 0)?).skip_while(|field| field.whole[0] == VERSION_TAG);
    Some(fields.nth(5)?.whole)
}

/// The `tls-server-end-point` of RFC 5929. Some signatures, such as Ed25519's, have none.
pub fn end_point(certificate: &[u8]) -> Option<Vec<u8>> {
    let (kind, family) = elements(field(certificate, 1)?).next()?.content.split_last()?;
    let algorithm: &Algorithm = match (family, kind) {
        (RSA, 4 | 5 | 11) | (ECDSA, 2) => &digest::SHA256,
        (RSA, 12) | (ECDSA, 3) => &digest::SHA384,
        (RSA, 13) | (ECDSA, 4) => &digest::SHA512,
        _ => return None,
    };
    Some(digest::digest(algorithm, certificate).as_ref().to_vec())
}
