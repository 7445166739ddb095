//! Who gets in, and what each may ask for. Every datagram passes here first.

use std::net::SocketAddr;

use super::replicas::Replicas;
use super::replies::{Caller, Route};
use super::storage::Stored;
use crate::secure::{Listener, Rights, Session};
use crate::wire::{Body, Datagram, Direction, Envelope, Reason};
use crate::{KeyId, LogId, SessionId};

impl Route {
    /// A node without a secret allows everything.
    #[inline]
    pub fn allows(&self, rights: Rights, log: &str) -> bool {
        self.session.as_ref().is_none_or(|session| session.terms().scope.allows(rights, log))
    }

    pub fn key(&self) -> Option<KeyId> {
        self.session.as_ref().map(|session| session.terms().scope.id)
    }

    pub fn has_rights(&self, rights: Rights) -> bool {
        self.session.as_ref().is_none_or(|session| session.terms().scope.rights >= rights)
    }

    pub fn is_operator(&self) -> bool {
        self.session.as_ref().is_none_or(|session| session.terms().scope.is_operator())
    }

    /// What tells a peer whose frames are being relayed.
    pub fn voucher(&self, session: SessionId) -> Body<'static> {
        match &self.session {
            Some(own) => Body::Voucher { session, key: own.terms().scope.id },
            None => Body::Origin(self.address),
        }
    }
}

/// What a datagram has turned out to be.
pub(super) enum Arrival<'a> {
    /// Requests, with the session that they came in on a node that has a secret.
    Requests(Option<Session>, Datagram<'a>),
    /// It answers a request of the node's own client.
    Reply(Envelope<'a>),
    Hello,
    /// It draws no answer.
    Junk,
}

#[derive(Debug, Default)]
pub(super) struct Gate {
    pub listener: Listener,
}

impl Gate {
    /// Decrypts into `plain`, and answers a hello. An error is to be told to the sender.
    #[inline]
    pub fn open<'a>(
        &mut self,
        replicas: &mut Replicas,
        from: SocketAddr,
        envelope: Envelope<'a>,
        plain: &'a mut Vec<u8>,
    ) -> Result<Arrival<'a>, Reason> {
        let Replicas { now, policy, replies, .. } = replicas;
        match (envelope, &policy.secrets) {
            (Envelope::Clear(datagram), None) if datagram.header.direction == Direction::Request => {
                Ok(Arrival::Requests(None, datagram))
            }
            (Envelope::Clear(datagram), Some(_)) if datagram.header.direction == Direction::Request => {
                Err(Reason::KeyNeeded)
            }
            (Envelope::EncryptedRequest(encrypted), _) => {
                let opened = self.listener.open(*now, from, &encrypted, plain)?;
                Ok(opened.map_or(Arrival::Junk, |(session, datagram)| Arrival::Requests(Some(session), datagram)))
            }
            (Envelope::Hello(hello), Some(secrets)) => {
                let is_revoked = |id| policy.registry.revoked.contains(&id);
                let welcome = self.listener.handle_hello(*now, from, &hello, secrets, is_revoked)?;
                if let Some(welcome) = welcome.filter(|_| !replies.is_full()) {
                    replies.ready().push(from, welcome);
                }
                Ok(Arrival::Hello)
            }
            (Envelope::Hello(_), None) => Err(Reason::NoSecret),
            (Envelope::Foreign, _) => Err(Reason::Version),
            (reply, _) => Ok(Arrival::Reply(reply)),
        }
    }
}

impl Replicas {
    /// Whether the frame is about a log that only shares its id with one here.
    #[inline]
    pub fn is_misnamed(&self, log: LogId, body: &Body<'_>) -> bool {
        body.name().is_some_and(|name| self.storage.logs.get(&log).is_some_and(|stored| stored.name() != name))
    }

    /// Whether the caller's key allows a frame that is not misnamed. One without a name, about a log that is not here,
    /// is left to its handler, which does nothing with it.
    #[inline]
    pub fn permits(&self, Caller { route, stamp, .. }: &Caller, body: &Body<'_>) -> bool {
        if route.session.is_none() {
            return true;
        }
        let rights = match body {
            Body::Ping => return true,
            Body::Refresh(_) => return route.is_operator(),
            Body::Read { .. } | Body::Inquire(_) => Rights::Read,
            Body::Open(_) | Body::Probe(..) | Body::Closed(_) => Rights::Write,
            Body::Append { .. } | Body::Fragment { .. } | Body::Commit { .. } => Rights::Write,
            Body::Bind { .. } | Body::Renew(_) => Rights::Write,
            _ => Rights::Node,
        };
        let name = body.name().or_else(|| self.storage.logs.get(&stamp.log).map(Stored::name));
        name.map_or(route.has_rights(rights), |name| route.allows(rights, name))
    }
}

#[cfg(test)]
mod tests;
