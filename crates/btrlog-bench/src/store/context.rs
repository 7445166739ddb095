//! One phase's own prefix, and an account of all that is sent to it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog::{ClientOptions, ErrorKind};
use btrlog_cost::Usage;
use btrlog_store::{Entry, FailureKind, Request, Requests, Response, Store};

use super::{Observer, Phase, StoreBench};
use crate::{Error, Result, check_stop};

const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_LONGEST: Duration = Duration::from_millis(500);
const PAGE_SIZE: usize = 1000;

pub(super) struct PhaseContext<'a> {
    pub bench: &'a StoreBench,
    pub phase: Phase,
    url: String,
    observer: &'a dyn Observer,
    opened: Mutex<Vec<Store>>,
}

/// A LIST is billed as a PUT, and a DELETE not at all.
pub(super) fn usage(Requests { puts, gets, lists, bytes_up, bytes_down, .. }: Requests) -> Usage {
    Usage { puts: (puts + lists) as f64, gets: gets as f64, bytes_put: bytes_up as f64, bytes_got: bytes_down as f64 }
}

impl<'a> PhaseContext<'a> {
    pub fn new(bench: &'a StoreBench, phase: Phase, parent_url: &str, observer: &'a dyn Observer) -> PhaseContext<'a> {
        PhaseContext { bench, phase, url: format!("{parent_url}/{}", phase.name), observer, opened: Mutex::default() }
    }

    /// Opens the phase's prefix with connections of its own.
    pub fn open(&self) -> Result<Store> {
        Ok(Store::open(&self.url).inspect(|store| self.count(store))?)
    }

    /// Makes a client with connections of its own, and no knowledge of any log.
    pub fn connect(&self) -> Result<Client> {
        let client = Client::connect_with(&self.url, ClientOptions::default().timeout(self.bench.timeout))?;
        self.count(client.store());
        Ok(client)
    }

    fn count(&self, store: &Store) {
        self.opened.lock().unwrap_or_else(PoisonError::into_inner).push(store.clone());
    }

    pub fn sent(&self) -> Usage {
        let opened = self.opened.lock().unwrap_or_else(PoisonError::into_inner);
        opened.iter().fold(Usage::default(), |sum, store| sum + usage(store.requests()))
    }

    pub fn progress(&self, text: &str) {
        let number = self.bench.phases.iter().position(|phase| *phase == self.phase).unwrap_or(0) + 1;
        self.observer.progress(&format!("[{number}/{}] {}: {text}", self.bench.phases.len(), self.phase.name));
    }

    pub fn failed(&self, problem: impl std::fmt::Display) -> Error {
        Error::other(format!("phase {} failed: {problem}; try the store with `btrlog store check`", self.phase.name))
    }

    /// Sends a request from the caller's thread, so that a round trip is the store's alone. Also says whether it took
    /// several attempts.
    pub fn ask(&self, store: &Store, request: Request) -> Result<(Response, bool)> {
        let began = Instant::now();
        let mut delay = RETRY_FIRST;
        let timeout = self.bench.timeout;
        loop {
            check_stop(&self.bench.stop)?;
            match store.execute(request.clone()) {
                Ok(response) => return Ok((response, delay > RETRY_FIRST)),
                Err(failure) if failure.kind != FailureKind::Transient => return Err(failure.into()),
                Err(failure) if began.elapsed() + delay >= timeout => {
                    let message = format!("the store was unavailable for {timeout:?}: {failure}");
                    return Err(Error::new(ErrorKind::Unavailable, message));
                }
                Err(_) => std::thread::sleep(delay),
            }
            delay = (2 * delay).min(RETRY_LONGEST);
        }
    }

    /// Calls `visit` for each key below `prefix`, in order.
    pub fn list(&self, store: &Store, prefix: &str, mut visit: impl FnMut(Entry)) -> Result<()> {
        let mut after = None;
        loop {
            // A store that lists out of order reads every page for each request.
            let limit = if store.lists_in_order() { PAGE_SIZE } else { 2 * super::REQUESTS_MAX as usize };
            let request = Request::List { prefix: prefix.into(), after: after.take(), limit };
            let (Response::Listed(entries), _) = self.ask(store, request)? else {
                return Err(self.failed("a listing got another kind of answer"));
            };
            after = entries.last().filter(|_| entries.len() == limit).map(|entry| entry.key.clone());
            entries.into_iter().for_each(&mut visit);
            if after.is_none() {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
pub(super) fn with_context(phase: &str, test: impl FnOnce(&PhaseContext<'_>)) {
    struct Silent;
    impl Observer for Silent {
        fn progress(&self, _: &str) {}
        fn measured(&self, _: &super::Row) {}
    }
    let directory = tempfile::tempdir().unwrap();
    let bench = StoreBench {
        store: directory.path().display().to_string(),
        phases: Phase::choose(&[phase.into()]).unwrap(),
        warm_up: Duration::from_secs(1000),
        duration: Duration::from_secs(3000),
        rate: 100.0,
        requests_max: 40,
        size_max: 1 << 30,
        timeout: Duration::from_secs(60),
        stop: Default::default(),
    };
    test(&PhaseContext::new(&bench, bench.phases[0], &bench.store, &Silent));
}
