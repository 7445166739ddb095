//! The messages of SCRAM-SHA-256, as in RFC 5802 and RFC 7677.
//!
//! `postgres-protocol` has them too, but refuses the numbers of iterations that are recommended today.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use btrlog::ErrorKind;
use ring::{digest, hmac, pbkdf2};

use super::login::refused;
use crate::{Error, Result};

/// The server picks the number before it has proved anything, and this many take seconds.
const ITERATIONS_MAX: u32 = 10_000_000;

/// How the exchange is tied to the TLS connection.
pub enum Channel {
    /// The client cannot bind, or is told not to.
    Unbound,
    /// The client could, but the server has not offered to. So the server notices if its offer was removed on the way.
    NotOffered,
    /// By the hash of the server's certificate.
    Bound(Vec<u8>),
}

pub struct Scram {
    channel: Channel,
    nonce: String,
    /// The first message without its header.
    greeting: String,
}

/// What the server's last message must prove.
pub struct Expected {
    server_key: hmac::Key,
    transcript: String,
}

fn unproven() -> Error {
    refused("it did not prove that it knows the password: check the host")
}

fn key(bytes: impl AsRef<[u8]>) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, bytes.as_ref())
}

/// The nonce, the salt and the number of iterations.
fn parse_challenge(challenge: &str) -> Option<(&str, Vec<u8>, NonZeroU32)> {
    let mut fields = challenge.split(',');
    let mut field = |name| fields.next()?.strip_prefix(name);
    Some((field("r=")?, BASE64.decode(field("s=")?).ok()?, field("i=")?.parse().ok()?))
}

impl Scram {
    pub fn new(channel: Channel) -> Result<Scram> {
        let mut random = [0; 18];
        getrandom::fill(&mut random).map_err(|error| Error::new(ErrorKind::Other, error))?;
        let nonce = BASE64.encode(random);
        // PostgreSQL takes the user's name from the start-up message.
        Ok(Scram { channel, greeting: format!("n=,r={nonce}"), nonce })
    }

    fn header(&self) -> (&str, &[u8]) {
        match &self.channel {
            Channel::Unbound => ("n,,", &[]),
            Channel::NotOffered => ("y,,", &[]),
            Channel::Bound(hash) => ("p=tls-server-end-point,,", hash),
        }
    }

    pub fn first_message(&self) -> String {
        format!("{}{}", self.header().0, self.greeting)
    }

    pub fn answer(self, challenge: &[u8], password: &str) -> Result<(String, Expected)> {
        let challenge = str::from_utf8(challenge).map_err(|_| unproven())?;
        let (nonce, salt, iterations) =
            parse_challenge(challenge).filter(|(nonce, ..)| nonce.starts_with(&self.nonce)).ok_or_else(unproven)?;
        if iterations.get() > ITERATIONS_MAX {
            return Err(refused(format!(
                "the password is hashed {iterations} times, and btrlog's limit is {ITERATIONS_MAX}: lower \
                 scram_iterations there, and set the password again"
            )));
        }
        // PostgreSQL hashes a password as it is if SASLprep forbids it or leaves nothing of it.
        let prepared = stringprep::saslprep(password).ok().filter(|prepared| !prepared.is_empty());
        let password = prepared.as_deref().unwrap_or(password);
        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, &salt, password.as_bytes(), &mut salted);
        let client_key = hmac::sign(&key(salted), b"Client Key");
        let server_key = key(hmac::sign(&key(salted), b"Server Key"));

        let (header, hash) = self.header();
        let answer = format!("c={},r={nonce}", BASE64.encode([header.as_bytes(), hash].concat()));
        let transcript = format!("{},{challenge},{answer}", self.greeting);
        let signature = hmac::sign(&key(digest::digest(&digest::SHA256, client_key.as_ref())), transcript.as_bytes());
        let proof: Vec<u8> = client_key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b).collect();
        Ok((format!("{answer},p={}", BASE64.encode(proof)), Expected { server_key, transcript }))
    }
}

impl Expected {
    pub fn check(&self, message: &[u8]) -> Result<()> {
        let signature = message.strip_prefix(b"v=").and_then(|text| BASE64.decode(text).ok()).ok_or_else(unproven)?;
        hmac::verify(&self.server_key, self.transcript.as_bytes(), &signature).map_err(|_| unproven())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::options::tests::message;

    // The test vector of RFC 7677.
    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const CHALLENGE: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";

    fn answer(challenge: &str, password: &str) -> Result<(String, Expected)> {
        let scram = Scram { channel: Channel::Unbound, nonce: NONCE.into(), greeting: format!("n=user,r={NONCE}") };
        scram.answer(challenge.as_bytes(), password)
    }

    #[test]
    fn both_proofs_match_the_standard() {
        // SASLprep drops a soft hyphen.
        for password in ["pencil", "pen\u{ad}cil"] {
            let (answer, expected) = answer(CHALLENGE, password).unwrap();
            assert!(answer.ends_with(",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
            expected.check(b"v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=").unwrap();
            for wrong in ["v=7rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=", "v=", "e=other-error", ""] {
                assert!(expected.check(wrong.as_bytes()).is_err(), "{wrong}");
            }
        }
    }

    #[test]
    fn a_bad_challenge_is_refused() {
        for (from, to, expected) in [
            ("4096", "10000001", "scram_iterations"),
            ("4096", "0", "did not prove"),
            (",i=4096", "", "did not prove"),
            ("r=r", "r=x", "did not prove"),
            ("s=W", "s=?", "did not prove"),
        ] {
            assert!(message(answer(&CHALLENGE.replace(from, to), "pencil")).contains(expected), "{to}");
        }
    }
}
