//! Who gets in, and what each may ask for. Every datagram passes here first.

use std::net::SocketAddr;

use super::replies::{Caller, Route};
use super::storage::Stored;
use super::{Policy, Worker};
use crate::secure::{Rights, Session};
use crate::wire::{Body, Datagram, Direction, Envelope, Notice, Reason, Versions};
use crate::{Instant, KeyId, LogId, SessionId};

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

impl Worker {
    pub fn handle_datagram(&mut self, now: Instant, from: SocketAddr, bytes: &[u8]) {
        self.now = now;
        self.crew.stir(now);
        let outcome = Envelope::parse(bytes).map_or(Ok(false), |envelope| self.handle_envelope(now, from, envelope));
        if let Some(notice) = outcome.err().and_then(|reason| Notice::about(bytes, reason, Versions::OURS))
            && !self.replies.is_full()
        {
            self.replies.ready().push(from, &notice.encode());
        }
        self.counters.junk_datagrams += u64::from(outcome != Ok(true));
    }

    /// `Ok(false)` is junk that draws no answer.
    #[inline]
    fn handle_envelope(&mut self, now: Instant, from: SocketAddr, envelope: Envelope<'_>) -> Result<bool, Reason> {
        let Policy { secrets, registry, .. } = &*self.policy;
        match (envelope, secrets) {
            (Envelope::Clear(datagram), None) if datagram.header.direction == Direction::Request => {
                Ok(self.let_in(now, from, None, datagram))
            }
            (Envelope::Clear(datagram), Some(_)) if datagram.header.direction == Direction::Request => {
                Err(Reason::KeyNeeded)
            }
            (Envelope::SealedRequest(sealed), _) => {
                let mut plain = std::mem::take(&mut self.plain);
                let opened = self.listener.open(now, from, &sealed, &mut plain);
                let outcome = opened.map(|opened| {
                    opened.is_some_and(|(session, datagram)| self.let_in(now, from, Some(session), datagram))
                });
                self.plain = plain;
                outcome
            }
            (Envelope::Hello(hello), Some(secrets)) => {
                let welcome =
                    self.listener.handle_hello(now, from, &hello, secrets, |id| registry.revoked.contains(&id))?;
                if let Some(welcome) = welcome.filter(|_| !self.replies.is_full()) {
                    self.replies.ready().push(from, welcome);
                }
                Ok(true)
            }
            (Envelope::Hello(_), None) => Err(Reason::NoSecret),
            (Envelope::Foreign, _) => Err(Reason::Version),
            (reply, _) => {
                let is_sound = self.client.handle_envelope(now, reply);
                self.collect_jobs(now);
                Ok(is_sound)
            }
        }
    }

    fn let_in(&mut self, now: Instant, from: SocketAddr, session: Option<Session>, datagram: Datagram<'_>) -> bool {
        // Any other port is meant for a thread that had this one before.
        ![0, self.crew.seat.port].contains(&datagram.header.reply_to)
            || self.handle_requests(now, Route::new(from, &datagram.header, session), datagram, 0)
    }

    /// Whether the frame is about a log that only shares its id with one here.
    #[inline]
    pub(super) fn is_misnamed(&self, log: LogId, body: &Body<'_>) -> bool {
        body.name().is_some_and(|name| self.storage.logs.get(&log).is_some_and(|stored| stored.name() != name))
    }

    /// Whether the caller's key allows a frame that is not misnamed. One without a name, about a log that is not here,
    /// is left to its handler, which does nothing with it.
    #[inline]
    pub(super) fn permits(&self, Caller { route, stamp, .. }: &Caller, body: &Body<'_>) -> bool {
        if route.session.is_none() {
            return true;
        }
        let rights = match body {
            Body::Ping => return true,
            Body::Refresh(_) => return route.is_operator(),
            Body::Read { .. } | Body::Inquire(_) => Rights::Read,
            Body::Open(_) | Body::Probe(..) | Body::Closed(_) => Rights::Write,
            Body::Append { .. } | Body::Fragment { .. } | Body::Commit { .. } => Rights::Write,
            _ => Rights::Node,
        };
        let name = body.name().or_else(|| self.storage.logs.get(&stamp.log).map(Stored::name));
        name.map_or(route.has_rights(rights), |name| route.allows(rights, name))
    }
}

#[cfg(test)]
mod tests;
