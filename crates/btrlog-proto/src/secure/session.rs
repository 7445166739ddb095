//! The keys that one handshake has agreed on.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use snow::StatelessTransportState;

use super::Scope;
use super::replay::ReplayWindow;
use crate::wire::{Datagram, Encrypted, MAC_SIZE};
use crate::{KeyId, SessionId};

/// A client starts a new handshake after this long, or after this many datagrams in either direction. AES-GCM would
/// be safe for several times as many.
pub(crate) const RENEWAL_AGE: Duration = Duration::from_secs(10 * 60);
pub(crate) const RENEWAL_DATAGRAMS: u64 = 1 << 22;
/// A node forgets a session after this long.
pub(crate) const AGE_MAX: Duration = Duration::from_secs(15 * 60);

#[derive(Debug)]
struct Inner {
    transport: StatelessTransportState,
    terms: Terms,
    /// Every datagram has its own nonce, a retransmission too.
    sent: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Terms {
    pub version: u8,
    /// What the other side calls the session.
    pub remote_id: SessionId,
    pub is_client: bool,
    /// The scope of the client's key.
    pub scope: Scope,
    pub secret: KeyId,
}

/// Any of a node's threads may send in it, since a request is answered by the thread that has its log. Only one
/// receives.
#[derive(Clone, Debug)]
pub struct Session(Arc<Inner>);

impl PartialEq for Session {
    fn eq(&self, other: &Session) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Session {}

impl Hash for Session {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.terms.remote_id.hash(state);
    }
}

impl Session {
    pub(crate) fn new(transport: StatelessTransportState, terms: Terms) -> Session {
        Session(Arc::new(Inner { transport, terms, sent: AtomicU64::new(0) }))
    }

    pub(crate) fn terms(&self) -> &Terms {
        &self.0.terms
    }

    pub(crate) fn sent(&self) -> u64 {
        self.0.sent.load(Relaxed)
    }

    /// Adds one datagram to `out`.
    pub(crate) fn encrypt(&self, plain: &[u8], out: &mut Vec<u8>) {
        let Inner { transport, terms, sent } = &*self.0;
        let nonce = sent.fetch_add(1, Relaxed);
        Encrypted::encode_head(terms.is_client, terms.version, terms.remote_id, nonce, out);
        let start = out.len();
        out.resize(start + plain.len() + MAC_SIZE, 0);
        transport.write_message(nonce, plain, &mut out[start..]).expect("a datagram fits a Noise message");
    }
}

/// The receiving end of a session.
#[derive(Debug)]
pub(crate) struct Receiver {
    pub session: Session,
    window: ReplayWindow,
}

impl Receiver {
    pub fn new(session: Session) -> Receiver {
        Receiver { session, window: ReplayWindow::default() }
    }

    pub fn received(&self) -> u64 {
        self.window.highest()
    }

    /// `None` if it is forged, altered or a repeat.
    pub fn open<'a>(&mut self, encrypted: &Encrypted<'_>, plain: &'a mut Vec<u8>) -> Option<Datagram<'a>> {
        let Inner { transport, terms, .. } = &*self.session.0;
        if encrypted.version != terms.version || !self.window.is_new(encrypted.nonce) {
            return None;
        }
        if plain.len() < encrypted.ciphertext.len() {
            plain.resize(encrypted.ciphertext.len(), 0);
        }
        let size = transport.read_message(encrypted.nonce, encrypted.ciphertext, plain).ok()?;
        self.window.insert(encrypted.nonce);
        Datagram::from_plain(&plain[..size])
    }
}
