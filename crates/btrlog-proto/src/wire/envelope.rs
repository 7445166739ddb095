//! What a datagram is, before any key is applied to it.
//!
//! A hello, a welcome and a notice are how two sides find a version in common, so their layouts never change.

use bytes::BufMut;

use super::{CLEAR, Datagram};
use crate::format::codec::{self, Input};
use crate::{KeyId, NodeId, SessionId};

const HELLO: [u8; 4] = *b"bLH\x01";
const WELCOME: [u8; 4] = *b"bLC\x01";
const NOTICE: [u8; 4] = *b"bLN\x01";
const ENCRYPTED_REQUEST: [u8; 3] = *b"bLQ";
const ENCRYPTED_REPLY: [u8; 3] = *b"bLA";

pub const MAC_SIZE: usize = 16;
/// What sealing adds to a datagram's fields and frames.
pub(crate) const ENCRYPTION_SIZE: usize = 20 + MAC_SIZE;
const PROLOGUE_SIZE: usize = 54;
/// The start of a datagram says whom it is for, in every version.
const ECHO_SIZE: usize = 16;
const NOTICE_SIZE: usize = 11 + ECHO_SIZE;

/// The versions of the protocol that one side speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    pub oldest: u8,
    pub newest: u8,
}

impl Versions {
    pub const OURS: Versions = Versions { oldest: 2, newest: 2 };

    /// The newest that both speak.
    pub fn agree(self, other: Versions) -> Option<u8> {
        Some(self.newest.min(other.newest)).filter(|&version| version >= self.oldest.max(other.oldest))
    }
}

impl std::fmt::Display for Versions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Versions { oldest, newest } = self;
        if oldest == newest { write!(f, "version {newest}") } else { write!(f, "versions {oldest} to {newest}") }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Envelope<'a> {
    Clear(Datagram<'a>),
    /// A datagram in the clear, in a version that we do not speak.
    Foreign,
    Hello(Hello<'a>),
    Welcome(Welcome<'a>),
    EncryptedRequest(Encrypted<'a>),
    EncryptedReply(Encrypted<'a>),
    Notice(Notice),
}

impl<'a> Envelope<'a> {
    /// `None` for junk.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Envelope<'a>> {
        let mut input = Input(bytes);
        let tag @ [a, b, c, version] = input.array()?;
        let mut encrypted = || {
            Some(Encrypted { version, session: SessionId(input.u64()?), nonce: input.u64()?, ciphertext: input.rest() })
        };
        Some(match ([a, b, c], tag) {
            (CLEAR, _) if version == Versions::OURS.newest => Envelope::Clear(Datagram::parse(bytes)?),
            (CLEAR, _) => Envelope::Foreign,
            (ENCRYPTED_REQUEST, _) => Envelope::EncryptedRequest(encrypted()?),
            (ENCRYPTED_REPLY, _) => Envelope::EncryptedReply(encrypted()?),
            (_, HELLO) => Envelope::Hello(Hello {
                id: SessionId(input.u64()?),
                versions: Versions { oldest: input.u8()?, newest: input.u8()? },
                secret: KeyId(input.u64()?),
                scope_digest: input.array()?,
                prologue: &bytes[..PROLOGUE_SIZE],
                message: input.rest(),
            }),
            (_, WELCOME) => Envelope::Welcome(Welcome { id: SessionId(input.u64()?), message: input.rest() }),
            (_, NOTICE) => Envelope::Notice(Notice::decode(codec::checked(bytes)?)?),
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Hello<'a> {
    /// What the client will call the session.
    pub id: SessionId,
    pub versions: Versions,
    pub secret: KeyId,
    pub scope_digest: [u8; 32],
    /// All of the above, as it was sent.
    pub prologue: &'a [u8],
    pub message: &'a [u8],
}

impl Hello<'_> {
    pub(crate) fn encode_prologue(
        id: SessionId,
        versions: Versions,
        secret: KeyId,
        scope_digest: &[u8; 32],
    ) -> Vec<u8> {
        let versions = [versions.oldest, versions.newest];
        [&HELLO[..], &id.0.to_le_bytes(), &versions, &secret.0.to_le_bytes(), scope_digest].concat()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Welcome<'a> {
    /// The id of the hello that it answers.
    pub id: SessionId,
    pub message: &'a [u8],
}

impl Welcome<'_> {
    pub(crate) fn encode_head(id: SessionId) -> Vec<u8> {
        [&WELCOME[..], &id.0.to_le_bytes()].concat()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Encrypted<'a> {
    pub version: u8,
    /// The receiver's name for the session.
    pub session: SessionId,
    pub nonce: u64,
    pub ciphertext: &'a [u8],
}

impl Encrypted<'_> {
    pub(crate) fn encode_head(is_request: bool, version: u8, session: SessionId, nonce: u64, out: &mut Vec<u8>) {
        out.put_slice(if is_request { &ENCRYPTED_REQUEST } else { &ENCRYPTED_REPLY });
        out.put_u8(version);
        out.put_u64_le(session.0);
        out.put_u64_le(nonce);
    }
}

/// Why a node has not taken a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Version,
    UnknownSession,
    KeyNeeded,
    UnknownKey,
    Revoked,
    NoSecret,
}

/// What a notice answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Clear(NodeId),
    Hello(SessionId),
    Encrypted(SessionId),
}

/// Anybody can forge one, so it is only ever a hint. It is never answered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notice {
    pub reason: Reason,
    /// The versions that the node speaks.
    pub versions: Versions,
    echo: [u8; ECHO_SIZE],
}

impl Notice {
    /// `None` if it would be larger than `request`, whose sender may not be who it claims to be.
    pub fn about(request: &[u8], reason: Reason, versions: Versions) -> Option<Notice> {
        Some(Notice { reason, versions, echo: *request.get(..NOTICE_SIZE)?.first_chunk()? })
    }

    pub fn encode(&self) -> [u8; NOTICE_SIZE] {
        let mut bytes = [0; NOTICE_SIZE];
        let mut out = &mut bytes[..];
        out.put_slice(&NOTICE);
        out.put_u32_le(0);
        out.put_slice(&[self.reason as u8, self.versions.oldest, self.versions.newest]);
        out.put_slice(&self.echo);
        codec::write_checksum(&mut bytes);
        bytes
    }

    fn decode(mut input: Input<'_>) -> Option<Notice> {
        use Reason::*;
        let reason =
            *[Version, UnknownSession, KeyNeeded, UnknownKey, Revoked, NoSecret].get(usize::from(input.u8()?))?;
        Some(Notice { reason, versions: Versions { oldest: input.u8()?, newest: input.u8()? }, echo: input.array()? })
    }

    pub fn subject(&self) -> Option<Subject> {
        let word = |at: usize| Input(&self.echo[at..]).u64();
        match *self.echo.first_chunk()? {
            CLEAR => word(8).map(NodeId).map(Subject::Clear),
            ENCRYPTED_REQUEST => word(4).map(SessionId).map(Subject::Encrypted),
            _ if self.echo.starts_with(&HELLO) => word(4).map(SessionId).map(Subject::Hello),
            _ => None,
        }
    }
}
