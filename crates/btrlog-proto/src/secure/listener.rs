//! A node thread's side of sessions: answering hellos, and opening what clients send.
//!
//! A hello may be a replay, so it earns only a welcome and a place in a short queue. A session displaces no other
//! before its first datagram has proved that the client is there.

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::handshake::Responder;
use super::session::{AGE_MAX, Receiver};
use super::{Secrets, Session};
use crate::wire::{Datagram, Encrypted, Hello, Reason, Versions};
use crate::{Instant, KeyId, Map, SessionId};

const WELCOMES_MAX: usize = 1024;
/// Somebody who wants to use up a key's handshakes with replays must have recorded more than this many.
const SEEN_MAX: usize = 1 << 16;
const SESSIONS_MAX: usize = 8192;
/// A handshake takes over 100 µs of the thread's time, so each period has only so many, and fewer for any one key.
const PERIOD: Duration = Duration::from_millis(100);
const HANDSHAKES_MAX: u32 = 200;
const HANDSHAKES_PER_KEY_MAX: u32 = 40;
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// Totals since the node started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Handshakes {
    pub accepted: u64,
    pub refused: u64,
    /// Left unanswered, because there were too many.
    pub shed: u64,
}

#[derive(Debug)]
struct Entry {
    receiver: Receiver,
    /// The welcome went here, so nobody can aim replies at a third party.
    address: SocketAddr,
    started_at: Instant,
    /// `None` until the client has proved itself.
    used_at: Option<Instant>,
}

#[derive(Debug, Default)]
pub(crate) struct Listener {
    pub handshakes: Handshakes,
    sessions: Map<SessionId, Entry>,
    /// The welcomes are kept by the id of their hello, to answer its repeats at no cost.
    welcomes: Map<SessionId, (SocketAddr, Vec<u8>)>,
    /// The ids of those hellos and of their sessions, oldest first.
    recent: VecDeque<(SessionId, SessionId)>,
    /// The ids of far more hellos, and their order.
    seen: (BTreeSet<SessionId>, VecDeque<SessionId>),
    period_ends_at: Instant,
    counts: Map<KeyId, u32>,
    sweep_at: Instant,
}

impl Listener {
    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// Returns the welcome, if there is to be one.
    pub fn handle_hello(
        &mut self,
        now: Instant,
        from: SocketAddr,
        hello: &Hello<'_>,
        secrets: &Secrets,
        is_revoked: impl Fn(KeyId) -> bool,
    ) -> Result<Option<&[u8]>, Reason> {
        if !self.seen.0.contains(&hello.id) {
            let verified = verify(hello, secrets, is_revoked).inspect_err(|_| self.handshakes.refused += 1);
            let (responder, version) = verified?;
            if !self.take_turn(now, responder.scope.id) {
                self.handshakes.shed += 1;
                return Ok(None);
            }
            self.handshakes.accepted += 1;
            self.make_room(now);
            let (id, session, welcome) = responder.accept(hello, version);
            let entry = Entry { receiver: Receiver::new(session), address: from, started_at: now, used_at: None };
            self.sessions.insert(id, entry);
            self.welcomes.insert(hello.id, (from, welcome));
            self.recent.push_back((hello.id, id));
            self.seen.0.insert(hello.id);
            self.seen.1.push_back(hello.id);
        }
        // A repeat has not been verified, so it may be cut short.
        let is_due = |(address, welcome): &&(_, Vec<u8>)| *address == from && welcome.len() <= hello.message.len();
        Ok(self.welcomes.get(&hello.id).filter(is_due).map(|(_, welcome)| &welcome[..]))
    }

    fn take_turn(&mut self, now: Instant, key: KeyId) -> bool {
        if now >= self.period_ends_at {
            self.period_ends_at = now + PERIOD;
            self.counts.clear();
        }
        let has_room = self.counts.get(&key).is_none_or(|&count| count < HANDSHAKES_PER_KEY_MAX)
            && self.counts.values().sum::<u32>() < HANDSHAKES_MAX;
        if has_room {
            *self.counts.entry(key).or_default() += 1;
        }
        has_room
    }

    fn make_room(&mut self, now: Instant) {
        if self.sessions.is_empty() {
            self.sweep_at = now + SWEEP_INTERVAL;
        }
        if self.recent.len() == WELCOMES_MAX
            && let Some((hello, id)) = self.recent.pop_front()
        {
            self.welcomes.swap_remove(&hello);
            if self.sessions.get(&id).is_some_and(|entry| entry.used_at.is_none()) {
                self.sessions.swap_remove(&id);
            }
        }
        if self.seen.1.len() == SEEN_MAX {
            self.seen.1.pop_front().inspect(|hello| _ = self.seen.0.remove(hello));
        }
        if self.sessions.len() >= SESSIONS_MAX {
            self.evict();
        }
    }

    /// Drops an eighth of the sessions: the idlest of the keys that have most. Their clients shake hands again.
    fn evict(&mut self) {
        let used = self.sessions.iter().filter_map(|(&id, entry)| Some((entry.used_at?, id, entry)));
        let mut used: Vec<_> = used.map(|(at, id, entry)| (at, id, entry.receiver.session.terms().scope.id)).collect();
        used.sort_by_key(|&(at, ..)| std::cmp::Reverse(at));
        let mut counts = Map::<KeyId, usize>::default();
        let rank = |(_, id, key)| (*counts.entry(key).and_modify(|count| *count += 1).or_default(), id);
        let mut ranked: Vec<_> = used.into_iter().map(rank).collect();
        ranked.sort_by_key(|&(rank, _)| rank);
        ranked.iter().rev().take(SESSIONS_MAX / 8).for_each(|(_, id)| _ = self.sessions.swap_remove(id));
    }

    /// `Ok(None)` is junk, and draws no answer.
    pub fn open<'a>(
        &mut self,
        now: Instant,
        from: SocketAddr,
        encrypted: &Encrypted<'_>,
        plain: &'a mut Vec<u8>,
    ) -> Result<Option<(Session, Datagram<'a>)>, Reason> {
        let entry = self.sessions.get_mut(&encrypted.session).filter(|entry| entry.address == from);
        let entry = entry.ok_or(Reason::UnknownSession)?;
        Ok(entry.receiver.open(encrypted, plain).map(|datagram| {
            entry.used_at = Some(now);
            (entry.receiver.session.clone(), datagram)
        }))
    }

    /// The session that a peer has named, if it belongs to the key that the peer has heard from.
    pub fn vouched_for(&mut self, now: Instant, id: SessionId, key: KeyId) -> Option<(SocketAddr, Session)> {
        let entry = self.sessions.get_mut(&id).filter(|entry| entry.receiver.session.terms().scope.id == key)?;
        entry.used_at = Some(now);
        Some((entry.address, entry.receiver.session.clone()))
    }

    pub fn retain(&mut self, keeps: impl Fn(&Session) -> bool) {
        self.sessions.retain(|_, entry| keeps(&entry.receiver.session));
    }

    pub fn poll_timeout(&self) -> Instant {
        if self.sessions.is_empty() { Instant::NEVER } else { self.sweep_at }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if now >= self.poll_timeout() {
            self.sweep_at = now + SWEEP_INTERVAL;
            self.sessions.retain(|_, entry| now.since(entry.started_at) < AGE_MAX);
        }
    }
}

fn verify(hello: &Hello<'_>, secrets: &Secrets, is_revoked: impl Fn(KeyId) -> bool) -> Result<(Responder, u8), Reason> {
    let version = Versions::OURS.agree(hello.versions).ok_or(Reason::Version)?;
    if is_revoked(hello.secret) {
        return Err(Reason::Revoked);
    }
    let secret = secrets.0.iter().find(|secret| secret.fingerprint() == hello.secret);
    let responder = secret.and_then(|secret| Responder::verify(hello, secret)).ok_or(Reason::UnknownKey)?;
    if is_revoked(responder.scope.id) { Err(Reason::Revoked) } else { Ok((responder, version)) }
}
