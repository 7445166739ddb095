//! Getting through to nodes that take keys, and noticing those that turn us away.

use std::net::SocketAddr;
use std::time::Duration;

use super::Contacts;
use crate::format::manifest::Member;
use crate::net::{Dial, Outbox};
use crate::secure::{Keyring, Session};
use crate::wire::{Body, Datagram, Encrypted, Frame, Notice, Reason, Subject, Versions, Welcome};
use crate::{Error, ErrorKind, Instant, NodeId};

/// Notices can be forged, and a new key may be on its way, so they count only once they have gone on for this long.
pub(crate) const REJECTION_PATIENCE: Duration = Duration::from_secs(1);
const REJECTION_MEMORY: Duration = Duration::from_secs(2);

/// A run of notices from one node, with no reply between them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rejection {
    notice: Notice,
    since: Instant,
    last_at: Instant,
}

impl Rejection {
    fn error(&self, address: SocketAddr) -> Error {
        let (theirs, ours) = (self.notice.versions, Versions::OURS);
        let problem = match self.notice.reason {
            Reason::Version => {
                let older = if theirs.newest < ours.oldest { "the node" } else { "this btrlog" };
                return ErrorKind::Other.because(format!(
                    "the node at {address} speaks {theirs} of the protocol, and this btrlog {ours}: upgrade {older}"
                ));
            }
            Reason::KeyNeeded => "needs a key; give one with `ClientOptions::key_file`",
            Reason::Revoked => "says that the key has been revoked; get another with `btrlog key issue`",
            Reason::NoSecret => "has no secret, and would speak in the clear; drop the key, or give it a secret",
            Reason::UnknownKey | Reason::UnknownSession => {
                "does not accept the key; issue one from the secret that the nodes have, with `btrlog key issue`"
            }
        };
        ErrorKind::Unauthorized.because(format!("not authorized: the node at {address} {problem}"))
    }
}

/// The error for a node's answer that the key does not allow a request.
pub(crate) fn denied() -> Error {
    ErrorKind::Unauthorized
        .because("not authorized: the nodes say that the key does not allow this; get another with `btrlog key issue`")
}

impl Contacts {
    /// `None` if traffic is in the clear.
    pub fn keys(&self) -> Option<&Keyring> {
        self.dialer.keys()
    }

    pub fn set_keys(&mut self, keys: Keyring) {
        if self.keys() != Some(&keys) {
            self.contacts.iter_mut().for_each(|contact| contact.rejection = None);
            self.dialer.set_keys(keys);
        }
    }

    pub fn handshakes(&self) -> u64 {
        self.dialer.handshakes
    }

    /// Traffic in the clear needs none, and so counts as having one.
    pub fn has_session(&self, now: Instant, place: (NodeId, u16)) -> bool {
        self.dialer.remote_id(now, place).is_some()
    }

    /// Gives the session for a datagram that cannot wait. `None` if it must be dropped.
    pub fn dial_now(
        &mut self,
        now: Instant,
        place: (NodeId, u16),
        address: SocketAddr,
        outbox: &mut Outbox,
    ) -> Option<Option<Session>> {
        if let Dial::Send(session) = self.dialer.dial(now, place, address, outbox) { Some(session) } else { None }
    }

    pub fn open<'a>(&mut self, encrypted: &Encrypted<'_>, plain: &'a mut Vec<u8>) -> Option<Datagram<'a>> {
        self.dialer.open(encrypted, plain)
    }

    pub fn handle_welcome(&mut self, now: Instant, welcome: &Welcome<'_>) {
        if let Some(contact) = self.dialer.handle_welcome(now, welcome).and_then(|node| self.get_mut(node)) {
            contact.rejection = None;
        }
    }

    pub fn handle_notice(&mut self, now: Instant, notice: Notice) {
        let node = match notice.subject() {
            _ if notice.reason == Reason::Version && Versions::OURS.agree(notice.versions).is_some() => None,
            Some(Subject::Clear(node)) if self.keys().is_none() => Some(node),
            Some(Subject::Hello(id)) => self.dialer.handle_refusal(id, notice.reason),
            Some(Subject::Encrypted(id)) => {
                // This starts the handshake, so that it is over when what was lost is sent again.
                if let Some((node, port)) = self.dialer.handle_unknown_session(id)
                    && let Some(contact) = self.get_mut(node)
                    && let Some(lane) = contact.lane_at(port)
                {
                    contact.lanes[lane].push_control(now, &Frame::bare(Body::Ping));
                }
                None
            }
            _ => None,
        };
        if let Some(contact) = node.and_then(|node| self.get_mut(node)) {
            let since =
                contact.rejection.filter(|it| now.since(it.last_at) < REJECTION_MEMORY).map_or(now, |it| it.since);
            contact.rejection = Some(Rejection { notice, since, last_at: now });
        }
    }

    /// Why `node` has turned us away for as long as `patience`, if it has.
    pub fn rejection(&self, now: Instant, node: NodeId, patience: Duration) -> Option<Error> {
        let contact = self.get(node)?;
        let counts =
            |it: &Rejection| it.last_at.since(it.since) >= patience && now.since(it.last_at) < REJECTION_MEMORY;
        contact.rejection.filter(counts).map(|rejection| rejection.error(contact.address))
    }

    /// Why there is no answer from `member`.
    pub fn describe_silence(&self, now: Instant, member: &Member) -> String {
        match self.rejection(now, member.id, Duration::ZERO) {
            Some(error) => error.message,
            None if self.is_displaced(member.id) => {
                format!("node {} at {} has been replaced", member.id, self.address(member))
            }
            None => format!("{} does not answer", self.address(member)),
        }
    }

    /// Fails if most of `members` have turned us away for that long. Then waiting for the others is of no use.
    pub fn check_welcome<'a>(
        &self,
        now: Instant,
        members: impl Iterator<Item = &'a Member> + Clone,
        patience: Duration,
    ) -> Result<(), Error> {
        let enough = members.clone().count() / 2;
        members.filter_map(|member| self.rejection(now, member.id, patience)).nth(enough).map_or(Ok(()), Err)
    }
}
