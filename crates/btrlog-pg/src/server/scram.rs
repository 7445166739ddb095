//! The messages of SCRAM-SHA-256, as in RFC 5802 and RFC 7677, for both ends.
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

/// PostgreSQL's default.
const OWN_ITERATIONS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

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

fn random_text() -> Result<String> {
    let mut random = [0; 18];
    getrandom::fill(&mut random).map_err(|error| Error::new(ErrorKind::Other, error))?;
    Ok(BASE64.encode(random))
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(a, b)| a ^ b).collect()
}

/// What both ends derive from the password.
#[derive(Debug)]
struct Keys {
    client: hmac::Tag,
    stored: hmac::Key,
    server: hmac::Key,
}

impl Keys {
    fn derive(password: &str, salt: &[u8], iterations: NonZeroU32) -> Keys {
        // PostgreSQL hashes a password as it is if SASLprep forbids it or leaves nothing of it.
        let prepared = stringprep::saslprep(password).ok().filter(|prepared| !prepared.is_empty());
        let password = prepared.as_deref().unwrap_or(password);
        let mut salted = [0; digest::SHA256_OUTPUT_LEN];
        pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, iterations, salt, password.as_bytes(), &mut salted);
        let client = hmac::sign(&key(salted), b"Client Key");
        let stored = key(digest::digest(&digest::SHA256, client.as_ref()));
        Keys { client, stored, server: key(hmac::sign(&key(salted), b"Server Key")) }
    }
}

impl Channel {
    fn header(&self) -> &str {
        match self {
            Channel::Unbound => "n,,",
            Channel::NotOffered => "y,,",
            Channel::Bound(_) => "p=tls-server-end-point,,",
        }
    }

    /// The client's last message, without its proof.
    fn answer(&self, nonce: &str) -> String {
        let hash: &[u8] = if let Channel::Bound(hash) = self { hash } else { &[] };
        format!("c={},r={nonce}", BASE64.encode([self.header().as_bytes(), hash].concat()))
    }
}

impl Scram {
    pub fn new(channel: Channel) -> Result<Scram> {
        let nonce = random_text()?;
        // PostgreSQL takes the user's name from the start-up message.
        Ok(Scram { channel, greeting: format!("n=,r={nonce}"), nonce })
    }

    pub fn first_message(&self) -> String {
        format!("{}{}", self.channel.header(), self.greeting)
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
        let keys = Keys::derive(password, &salt, iterations);
        let answer = self.channel.answer(nonce);
        let transcript = format!("{},{challenge},{answer}", self.greeting);
        let proof = xor(keys.client.as_ref(), hmac::sign(&keys.stored, transcript.as_bytes()).as_ref());
        Ok((format!("{answer},p={}", BASE64.encode(proof)), Expected { server_key: keys.server, transcript }))
    }
}

impl Expected {
    pub fn check(&self, message: &[u8]) -> Result<()> {
        let signature = message.strip_prefix(b"v=").and_then(|text| BASE64.decode(text).ok()).ok_or_else(unproven)?;
        hmac::verify(&self.server_key, self.transcript.as_bytes(), &signature).map_err(|_| unproven())
    }
}

/// The accepting end.
#[derive(Debug)]
pub struct Verifier {
    salt: String,
    keys: Keys,
}

/// A challenge that awaits its answer.
pub struct Offer<'a> {
    keys: &'a Keys,
    pub challenge: String,
    /// What the client must answer, before its proof.
    answer: String,
    transcript: String,
}

impl Verifier {
    pub fn new(password: &str) -> Result<Verifier> {
        let salt = random_text()?;
        Ok(Verifier { keys: Keys::derive(password, salt.as_bytes(), OWN_ITERATIONS), salt: BASE64.encode(salt) })
    }

    /// `end_point` is the hash that binding was offered with, and `binds` whether the client took the offer.
    pub fn challenge(&self, first_message: &[u8], end_point: Option<&[u8]>, binds: bool) -> Result<Offer<'_>> {
        let channels = match end_point {
            Some(hash) if binds => vec![Channel::Bound(hash.into())],
            // A client that has missed the offer of binding has had it removed on the way.
            Some(_) => vec![Channel::Unbound],
            None if binds => Vec::new(),
            None => vec![Channel::Unbound, Channel::NotOffered],
        };
        let parse = |channel: &Channel| {
            let greeting = str::from_utf8(first_message).ok()?.strip_prefix(channel.header())?;
            Some((greeting, greeting.strip_prefix("n=")?.split(',').nth(1)?.strip_prefix("r=")?))
        };
        let parsed = channels.iter().find_map(|channel| Some((channel, parse(channel)?)));
        let (channel, (greeting, nonce)) = parsed.ok_or_else(|| refused("its first message of SCRAM does not fit"))?;
        let nonce = format!("{nonce}{}", random_text()?);
        let challenge = format!("r={nonce},s={},i={OWN_ITERATIONS}", self.salt);
        let answer = channel.answer(&nonce);
        Ok(Offer { keys: &self.keys, transcript: format!("{greeting},{challenge},{answer}"), challenge, answer })
    }
}

impl Offer<'_> {
    /// Our own proof, if the client's is right.
    pub fn check(self, message: &[u8]) -> Option<String> {
        let proof = BASE64.decode(message.strip_prefix(self.answer.as_bytes())?.strip_prefix(b",p=")?).ok()?;
        let transcript = self.transcript.as_bytes();
        let signature = xor(&proof, self.keys.client.as_ref());
        hmac::verify(&self.keys.stored, transcript, &signature).ok().filter(|()| proof.len() == signature.len())?;
        Some(format!("v={}", BASE64.encode(hmac::sign(&self.keys.server, transcript))))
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

    /// Whether a client gets in, and then accepts the verifier's proof.
    fn logs_in(password: &str, channel: Channel, offered: Option<&[u8]>) -> bool {
        let (verifier, binds) = (Verifier::new("pencil").unwrap(), matches!(channel, Channel::Bound(_)));
        let scram = Scram::new(channel).unwrap();
        let Ok(offer) = verifier.challenge(scram.first_message().as_bytes(), offered, binds) else { return false };
        let (answer, expected) = scram.answer(offer.challenge.as_bytes(), password).unwrap();
        offer.check(answer.as_bytes()).inspect(|proof| expected.check(proof.as_bytes()).unwrap()).is_some()
    }

    #[test]
    fn the_verifier_needs_the_password_and_its_own_channel() {
        let bound = || Channel::Bound(b"ours".into());
        assert!(logs_in("pencil", Channel::Unbound, None) && logs_in("pencil", Channel::NotOffered, None));
        assert!(logs_in("pencil", bound(), Some(b"ours")) && logs_in("pencil", Channel::Unbound, Some(b"ours")));
        assert!(!logs_in("pen", Channel::Unbound, None) && !logs_in("", bound(), Some(b"ours")));
        assert!(!logs_in("pencil", bound(), Some(b"other")) && !logs_in("pencil", bound(), None));
        assert!(!logs_in("pencil", Channel::NotOffered, Some(b"ours")));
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
