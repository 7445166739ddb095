//! A client's side of sessions: one with each port of a node that it sends to.
//!
//! A session stays in use until its successor is there. So a forged notice costs a handshake and nothing else.

use std::net::SocketAddr;
use std::time::Duration;

use super::Outbox;
use crate::secure::handshake::Initiator;
use crate::secure::session::{AGE_MAX, RENEWAL_AGE, RENEWAL_DATAGRAMS, Receiver};
use crate::secure::{Keyring, Session};
use crate::wire::{Datagram, Encrypted, Reason, Versions, Welcome};
use crate::{Instant, Map, NodeId, SessionId};

/// How long requests wait for a first session. Later ones are lost, as on the way to any node that is down.
const HOLD: Duration = Duration::from_millis(100);
const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_LONGEST: Duration = Duration::from_millis(200);
/// After this a hello is written anew, in case the node has seen it from another address.
const ATTEMPT_AGE_MAX: Duration = Duration::from_secs(2);
/// Well before the node forgets the session.
const USE_AGE_MAX: Duration = Duration::from_secs(AGE_MAX.as_secs() - 60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// A node and one of its ports.
type Place = (NodeId, u16);

/// How to send to a port now.
#[derive(Debug)]
pub(crate) enum Dial {
    /// The datagram can leave in this session, or in the clear.
    Send(Option<Session>),
    /// Ask again then, or after the next datagram.
    Wait(Instant),
    Lose,
}

#[derive(Debug)]
struct Current {
    id: SessionId,
    session: Session,
    started_at: Instant,
    is_spent: bool,
}

#[derive(Debug)]
struct Channel {
    address: SocketAddr,
    current: Option<Current>,
    /// Replies to earlier requests still come in it.
    previous: Option<SessionId>,
    attempt: Option<(Box<Initiator>, Instant)>,
    /// When a session was first wanted.
    wanted_since: Option<Instant>,
    retry_at: Instant,
    refusals: usize,
    used_at: Instant,
}

impl Channel {
    fn new(address: SocketAddr) -> Channel {
        Channel {
            address,
            current: Default::default(),
            previous: Default::default(),
            attempt: Default::default(),
            wanted_since: Default::default(),
            retry_at: Default::default(),
            refusals: Default::default(),
            used_at: Default::default(),
        }
    }

    fn fresh(&self, now: Instant) -> Option<&Session> {
        let is_fresh = |it: &&Current| {
            !it.is_spent && now.since(it.started_at) < RENEWAL_AGE && it.session.sent() < RENEWAL_DATAGRAMS
        };
        self.current.as_ref().filter(is_fresh).map(|it| &it.session)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Dialer {
    /// `None` if traffic is in the clear.
    keys: Option<Keyring>,
    channels: Map<Place, Channel>,
    receivers: Map<SessionId, (Place, Receiver)>,
    sweep_at: Instant,
    pub handshakes: u64,
}

impl Dialer {
    pub fn keys(&self) -> Option<&Keyring> {
        self.keys.as_ref()
    }

    /// Every session is then renewed.
    pub fn set_keys(&mut self, keys: Keyring) {
        self.keys = Some(keys);
        for channel in self.channels.values_mut() {
            channel.attempt = None;
            channel.retry_at = Instant(0);
            channel.refusals = 0;
            channel.current.iter_mut().for_each(|current| current.is_spent = true);
        }
    }

    /// What the node calls our session, so that a peer can name it. `None` if it must be renewed first.
    pub fn remote_id(&self, now: Instant, place: Place) -> Option<SessionId> {
        match self.keys {
            Some(_) => Some(self.channels.get(&place)?.fresh(now)?.terms().remote_id),
            None => Some(SessionId::default()),
        }
    }

    /// Puts a hello in `outbox` if one is due.
    #[inline]
    pub fn dial(&mut self, now: Instant, place: Place, address: SocketAddr, outbox: &mut Outbox) -> Dial {
        let Some(Keyring(keys)) = &self.keys else { return Dial::Send(None) };
        let channel = self.channels.entry(place).or_insert_with(|| Channel::new(address));
        if channel.address != address {
            *channel = Channel::new(address);
        }
        channel.used_at = now;
        if let Some(session) = channel.fresh(now) {
            return Dial::Send(Some(session.clone()));
        }
        let wanted_since = *channel.wanted_since.get_or_insert(now);
        if now >= channel.retry_at && !keys.is_empty() {
            channel.attempt.take_if(|(_, started_at)| now.since(*started_at) > ATTEMPT_AGE_MAX);
            let start = || (Box::new(Initiator::new(&keys[channel.refusals % keys.len()], Versions::OURS)), now);
            outbox.push(address, &channel.attempt.get_or_insert_with(start).0.hello);
            channel.retry_at = now + now.since(wanted_since).clamp(RETRY_FIRST, RETRY_LONGEST);
        }
        let dial = match channel.current.as_ref().filter(|current| now.since(current.started_at) < USE_AGE_MAX) {
            Some(current) => Dial::Send(Some(current.session.clone())),
            None if now < wanted_since + HOLD && !keys.is_empty() => {
                Dial::Wait(channel.retry_at.min(wanted_since + HOLD))
            }
            None => Dial::Lose,
        };
        self.sweep(now);
        dial
    }

    fn sweep(&mut self, now: Instant) {
        if now >= self.sweep_at {
            self.sweep_at = now + SWEEP_INTERVAL;
            let idle_max = |channel: &Channel| if channel.current.is_some() { AGE_MAX } else { SWEEP_INTERVAL };
            self.channels.retain(|_, channel| now.since(channel.used_at) < idle_max(channel));
            self.receivers.retain(|&id, (place, _)| {
                self.channels.get(place).is_some_and(|channel| {
                    channel.previous == Some(id) || channel.current.as_ref().is_some_and(|current| current.id == id)
                })
            });
        }
    }

    fn attempt(&mut self, id: SessionId) -> Option<(Place, &mut Channel)> {
        let is_it = |channel: &Channel| channel.attempt.as_ref().is_some_and(|(initiator, _)| initiator.id == id);
        self.channels.iter_mut().find(|(_, channel)| is_it(channel)).map(|(&place, channel)| (place, channel))
    }

    /// Returns the node, if that has made a session with it.
    pub fn handle_welcome(&mut self, now: Instant, welcome: &Welcome<'_>) -> Option<NodeId> {
        let (place, channel) = self.attempt(welcome.id)?;
        let (initiator, started_at) = channel.attempt.take()?;
        let session = initiator.finish(welcome).map_err(|it| channel.attempt = Some((it, started_at))).ok()?;
        let current = Current { id: welcome.id, session: session.clone(), started_at, is_spent: false };
        let replaced = std::mem::replace(&mut channel.previous, channel.current.replace(current).map(|it| it.id));
        channel.wanted_since = None;
        channel.retry_at = now + RETRY_FIRST;
        replaced.into_iter().for_each(|id| _ = self.receivers.swap_remove(&id));
        self.receivers.insert(welcome.id, (place, Receiver::new(session)));
        self.handshakes += 1;
        Some(place.0)
    }

    /// The node does not know the session that it would call `remote_id`, as after a restart. Returns where, once.
    pub fn handle_unknown_session(&mut self, remote_id: SessionId) -> Option<Place> {
        self.channels.iter_mut().find_map(|(&place, channel)| {
            channel.current.as_mut().filter(|it| !it.is_spent && it.session.terms().remote_id == remote_id)?.is_spent =
                true;
            Some(place)
        })
    }

    /// Returns the node, once it has refused every key.
    pub fn handle_refusal(&mut self, hello: SessionId, reason: Reason) -> Option<NodeId> {
        let count = self.keys.as_ref()?.0.len();
        let ((node, _), channel) = self.attempt(hello)?;
        if count > 1 && matches!(reason, Reason::UnknownKey | Reason::Revoked) {
            channel.attempt = None;
            channel.refusals += 1;
            if channel.refusals % count > 0 {
                channel.retry_at = Instant(0);
                return None;
            }
        }
        Some(node)
    }

    pub fn open<'a>(&mut self, encrypted: &Encrypted<'_>, plain: &'a mut Vec<u8>) -> Option<Datagram<'a>> {
        let (place, receiver) = self.receivers.get_mut(&encrypted.session)?;
        let datagram = receiver.open(encrypted, plain).filter(|datagram| datagram.header.node == place.0)?;
        if receiver.received() >= RENEWAL_DATAGRAMS
            && let Some(current) = self.channels.get_mut(place).and_then(|channel| channel.current.as_mut())
        {
            current.is_spent |= current.id == encrypted.session;
        }
        Some(datagram)
    }
}
