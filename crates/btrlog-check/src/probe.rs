//! Requests to the scratch prefix, with retries, a timeout and a way to interrupt them.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use btrlog::ClientOptions;
use btrlog::blocking::Client;
use btrlog::internal::ClientExt;
use btrlog_proto::ErrorKind;
use btrlog_store::{FailureKind, Outcome, Request, Response, Store, Version};
use bytes::Bytes;
use rayon::prelude::*;

use crate::{Check, GateError, GateResult};

/// How often a wait looks for an interrupt.
const TICK: Duration = Duration::from_millis(20);
const RETRY_LONGEST: Duration = Duration::from_millis(500);
const ABANDONED_WAIT_MAX: Duration = Duration::from_secs(5);
const THREADS_MAX: usize = 16;

#[derive(Debug)]
pub(crate) struct Probe {
    pub store: Store,
    pub timeout: Duration,
    stop: Arc<AtomicBool>,
    /// The probe's own handle on the store and those of its clients, whose requests the clean-up waits for.
    stores: Mutex<Vec<Store>>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Probe {
    pub fn new(store: Store, check: &Check) -> Probe {
        Probe { stores: vec![store.clone()].into(), store, timeout: check.timeout, stop: check.stop.clone() }
    }

    pub fn client_options(&self) -> ClientOptions {
        ClientOptions::default().timeout(self.timeout)
    }

    /// A client that knows nothing but what the store tells it.
    pub fn connect(&self) -> GateResult<Client> {
        self.check_stop()?;
        let client = Client::connect_with(self.store.url(), self.client_options()).map_err(GateError::Abort)?;
        self.stores.lock().unwrap_or_else(PoisonError::into_inner).push(client.store().clone());
        Ok(client)
    }

    /// Waits for a future, and returns `None` if it is not ready within `time_max`.
    pub fn wait<T>(&self, time_max: Duration, future: impl Future<Output = T>) -> GateResult<Option<T>> {
        let began = Instant::now();
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        let mut future = pin!(future);
        loop {
            self.check_stop()?;
            match future.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(output) => return Ok(Some(output)),
                Poll::Pending if began.elapsed() >= time_max => return Ok(None),
                Poll::Pending => thread::park_timeout(TICK),
            }
        }
    }

    pub fn check_stop(&self) -> GateResult<()> {
        match self.stop.load(Ordering::Relaxed) {
            true => Err(GateError::abort(ErrorKind::Other, "interrupted before the check had finished")),
            false => Ok(()),
        }
    }

    /// Makes one attempt at a request. Its outcome comes with the time that it took.
    pub fn send(&self, request: Request) -> Receiver<(Outcome, Duration)> {
        let (report, answer) = mpsc::sync_channel(1);
        let began = Instant::now();
        self.store.submit(request, move |outcome| _ = report.send((outcome, began.elapsed())));
        answer
    }

    /// Waits for an answer, and returns `None` once the timeout has passed since `began`.
    pub fn receive<T>(&self, answer: &Receiver<T>, began: Instant) -> GateResult<Option<T>> {
        loop {
            self.check_stop()?;
            match answer.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) if began.elapsed() < self.timeout => {}
                answer => return Ok(answer.ok()),
            }
        }
    }

    /// Waits for requests that have been abandoned, since they may still leave a key.
    pub fn await_abandoned(&self) {
        let began = Instant::now();
        let stores = self.stores.lock().unwrap_or_else(PoisonError::into_inner);
        while !stores.iter().all(Store::is_idle) && began.elapsed() < ABANDONED_WAIT_MAX {
            thread::sleep(TICK);
        }
    }

    pub fn ask(&self, request: Request) -> GateResult<Response> {
        Ok(self.ask_counting(request)?.0)
    }

    /// Repeats a request until it gets an answer, and also says whether it took more than one attempt.
    fn ask_counting(&self, request: Request) -> GateResult<(Response, bool)> {
        self.check_stop()?;
        let began = Instant::now();
        let mut delay = TICK;
        let mut cause = None;
        while let Some((outcome, _)) = self.receive(&self.send(request.clone()), began)? {
            match outcome {
                Ok(response) => return Ok((response, cause.is_some())),
                Err(failure) if failure.kind == FailureKind::Transient => cause = Some(failure.message),
                Err(failure) => return Err(failure.into()),
            }
            if began.elapsed() + delay >= self.timeout {
                break;
            }
            thread::sleep(delay);
            delay = (2 * delay).min(RETRY_LONGEST);
        }
        let cause = cause.as_deref().unwrap_or("it does not answer; check that it is up, and its URL");
        Err(GateError::abort(
            ErrorKind::Unavailable,
            format!("the store was unavailable for {:?}: {cause}", self.timeout),
        ))
    }

    pub fn get(&self, key: &str) -> GateResult<Option<Bytes>> {
        let response = self.ask(Request::get(key.into()))?;
        Ok(if let Response::Object(body) = response { Some(body) } else { None })
    }

    pub fn load(&self, key: &str) -> GateResult<Option<(Bytes, Version)>> {
        let response = self.ask(Request::Load { key: key.into() })?;
        Ok(if let Response::Document { body, version } = response { Some((body, version)) } else { None })
    }

    /// Lists keys with their sizes.
    pub fn list(&self, prefix: &str, after: Option<&str>, limit: usize) -> GateResult<Vec<(String, u64)>> {
        let response = self.ask(Request::List { prefix: prefix.into(), after: after.map(Into::into), limit })?;
        let entries = if let Response::Listed(entries) = response { entries } else { Vec::new() };
        Ok(entries.into_iter().map(|entry| (entry.key, entry.size)).collect())
    }

    /// Whether it was accepted. A refused retry is settled by a read, since the first attempt may have landed.
    pub fn create(&self, key: &str, body: &str) -> GateResult<bool> {
        let request = Request::Create { key: key.into(), body: vec![body.to_owned().into()] };
        let (response, was_retried) = self.ask_counting(request)?;
        Ok(response == Response::Created || (was_retried && self.get(key)?.is_some_and(|found| found == body)))
    }

    /// The new version, if it was accepted. Settled like [`Probe::create`].
    pub fn swap(&self, key: &str, expected: Option<&Version>, body: &str) -> GateResult<Option<Version>> {
        let request = Request::Swap { key: key.into(), expected: expected.cloned(), body: body.to_owned().into() };
        Ok(match self.ask_counting(request)? {
            (Response::Swapped(version), _) => Some(version),
            (_, true) => self.load(key)?.filter(|(found, _)| found == body).map(|(_, version)| version),
            (_, false) => None,
        })
    }

    /// A create that nothing stands in the way of.
    pub fn create_new(&self, key: &str, body: &str) -> GateResult<()> {
        crate::require(self.create(key, body)?, "it refused to create a new key")
    }

    /// A swap that nothing stands in the way of.
    pub fn replace(&self, key: &str, current: Option<&Version>, body: &str) -> GateResult<Version> {
        let deed = if current.is_some() { "replace the current version" } else { "create a new key" };
        self.swap(key, current, body)?.ok_or_else(|| GateError::Violation(format!("it refused to {deed}")))
    }
}

/// Returns what `job` gives for each index below `count`. The jobs wait for the store, so they get more threads than
/// there may be cores.
pub(crate) fn in_parallel<T: Send>(count: usize, job: impl Fn(usize) -> GateResult<T> + Sync) -> GateResult<Vec<T>> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(count.min(THREADS_MAX)).build();
    let pool =
        pool.map_err(|error| GateError::abort(ErrorKind::Other, format!("a thread cannot be started: {error}")))?;
    pool.install(|| (0..count).into_par_iter().with_max_len(1).map(&job).collect())
}
