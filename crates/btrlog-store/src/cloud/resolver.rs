//! Finding a host's addresses. The system's resolver blocks a thread, so connections that start together share a lookup.

use std::collections::HashMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use tokio::sync::watch;

/// How many lookups of one name may run at once.
pub(super) const LOOKUPS_MAX: usize = 3;
/// A lookup that takes longer may have lost its datagram, so the next connection starts another beside it.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);

type Answer = Result<Vec<SocketAddr>, Arc<io::Error>>;

#[derive(Debug, Default)]
struct Lookups {
    running: usize,
    last_began_at: Option<Instant>,
    /// Only those who were waiting get it. Caching is left to the system, which knows how long an answer holds.
    answer: Option<Answer>,
}

impl Lookups {
    /// Counts one more as running, if a connection that starts now should make one.
    fn begin(&mut self, now: Instant) -> bool {
        let is_late = self.last_began_at.is_some_and(|at| now >= at + LOOKUP_TIMEOUT);
        let is_due = self.running == 0 || (is_late && self.running < LOOKUPS_MAX);
        if is_due {
            self.running += 1;
            self.last_began_at = Some(now);
        }
        is_due
    }
}

/// Starts each connection at the next of a name's addresses. That spreads the load, and gets past a dead front end.
#[derive(Debug, Default)]
pub(super) struct Resolver {
    turn: AtomicUsize,
    /// Redirects are not followed, so the only names are the endpoint's and its proxy's.
    names: Mutex<HashMap<String, watch::Sender<Lookups>>>,
}

impl Resolver {
    /// The answer of the next lookup to end, which need not be the one that `look_up` makes.
    fn ask<F>(&self, name: &str, now: Instant, look_up: F) -> impl Future<Output = Answer> + use<F>
    where
        F: FnOnce() -> io::Result<Vec<SocketAddr>> + Send + 'static,
    {
        let lookups = self.names.lock().unwrap_or_else(PoisonError::into_inner).entry(name.into()).or_default().clone();
        // Subscribing comes first, or the lookup that this one relies on could end unseen.
        let mut answers = lookups.subscribe();
        let mut is_due = false;
        lookups.send_if_modified(|lookups| {
            is_due = lookups.begin(now);
            false
        });
        if is_due {
            tokio::task::spawn_blocking(move || {
                let answer = look_up().map_err(Arc::new);
                lookups.send_modify(|lookups| {
                    lookups.running -= 1;
                    lookups.answer = Some(answer);
                });
            });
        }
        async move {
            answers.changed().await.map_err(|closed| Arc::new(io::Error::other(closed)))?;
            answers.borrow().answer.clone().expect("only an answer counts as a change")
        }
    }
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let turn = self.turn.fetch_add(1, Relaxed);
        let host = name.as_str().to_owned();
        let answer = self.ask(name.as_str(), Instant::now(), move || (host, 0).to_socket_addrs().map(Vec::from_iter));
        Box::pin(async move {
            let mut addresses = answer.await.map_err(|error| io::Error::new(error.kind(), error))?;
            // The first address decides which family is tried first, and the system knows best which one works.
            let preferred = addresses.iter().take_while(|it| it.is_ipv4() == addresses[0].is_ipv4()).count();
            addresses[..preferred].rotate_left(turn % preferred.max(1));
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

/// These ask no name server.
#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    #[test]
    fn connections_share_a_lookup_and_get_past_one_that_hangs() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let (_inside, resolver, now) = (runtime.enter(), Resolver::default(), Instant::now());
        let found = |port| Ok(vec![SocketAddr::from(([127, 0, 0, 1], port))]);
        let (_release, released) = channel::<()>();
        let hanging = resolver.ask("store", now, move || Err(io::Error::other(released.recv().unwrap_err())));
        let sharing: Vec<_> = (0..200).map(|_| resolver.ask("store", now, move || found(1))).collect();
        let late = resolver.ask("store", now + LOOKUP_TIMEOUT, move || found(2));
        runtime.block_on(async {
            assert_eq!((late.await.unwrap()[0].port(), hanging.await.unwrap()[0].port()), (2, 2));
            for answer in sharing {
                assert_eq!(answer.await.unwrap()[0].port(), 2);
            }
            let next = resolver.ask("store", now + 2 * LOOKUP_TIMEOUT, move || found(3));
            assert_eq!(next.await.unwrap()[0].port(), 3, "no answer is kept");
        });
    }

    #[test]
    fn a_resolver_that_hangs_takes_only_a_few_threads() {
        let (mut lookups, now) = (Lookups::default(), Instant::now());
        assert_eq!((0..100).filter(|&step| lookups.begin(now + step * LOOKUP_TIMEOUT)).count(), LOOKUPS_MAX);
    }
}
