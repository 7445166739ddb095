//! Which of this machine's addresses each peer sends to, for a socket that listens on all of them.
//!
//! The kernel would answer from whichever address its route prefers, and a firewall or NAT in front of the peer drops
//! an answer from an address that was not asked.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A peer is remembered until at least this many others have been heard since.
const GENERATION_SIZE: usize = 14_000;

#[derive(Debug)]
pub(super) struct Sources(Mutex<Generations>);

#[derive(Debug)]
struct Generations {
    recent: HashMap<SocketAddr, IpAddr>,
    older: HashMap<SocketAddr, IpAddr>,
}

impl Sources {
    pub fn new() -> Sources {
        let table = || HashMap::with_capacity(GENERATION_SIZE);
        Sources(Mutex::new(Generations { recent: table(), older: table() }))
    }

    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, peer: SocketAddr, local: IpAddr) {
        let Generations { recent, older } = &mut *self.lock();
        recent.insert(peer, local);
        if recent.len() == GENERATION_SIZE {
            std::mem::swap(recent, older);
            recent.clear();
        }
    }

    pub fn get(&self, peer: SocketAddr) -> Option<IpAddr> {
        let generations = self.lock();
        generations.recent.get(&peer).or_else(|| generations.older.get(&peer)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_senders_takes_no_memory_and_displaces_only_the_silent() {
        let (sources, local) = (Sources::new(), IpAddr::from([127, 0, 0, 2]));
        let peer = |number: usize| SocketAddr::from(((number as u32).to_be_bytes(), 1));
        let capacity = sources.lock().recent.capacity();
        sources.note(peer(0), local);
        for number in 2..5 * GENERATION_SIZE {
            if number % (GENERATION_SIZE - 2) == 2 {
                sources.note(peer(1), local);
            }
            sources.note(peer(number), local);
            assert_eq!(sources.get(peer(1)), Some(local));
        }
        assert_eq!(sources.get(peer(0)), None);
        assert_eq!(sources.lock().recent.capacity(), capacity);
    }
}
