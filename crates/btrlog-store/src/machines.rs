//! Drives a state machine that needs the store and no socket.

use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use btrlog_proto::client::Client;
use btrlog_proto::runtime::{Machine, Settings};
use btrlog_proto::{ErrorKind, Result, Rng, Time};

use crate::Store;

/// State machines have no randomness but this, which their driver gives them.
pub fn new_rng() -> Result<Rng> {
    let mut entropy = [0; 32];
    getrandom::fill(&mut entropy).map_err(|error| ErrorKind::Other.because(format!("no randomness: {error}")))?;
    Ok(Rng::from_entropy(entropy))
}

/// Nor have they any calendar but this.
pub fn clock() -> Time {
    from_system_time(SystemTime::now())
}

/// A time before 1970 becomes the earliest that a log can hold.
pub fn from_system_time(time: SystemTime) -> Time {
    Time::after(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())
}

#[inline]
pub fn to_system_time(time: Time) -> Option<SystemTime> {
    (time != Time::NONE).then(|| SystemTime::UNIX_EPOCH + Duration::from_micros(time.0))
}

impl Store {
    /// Runs `machine` on this thread, with the client's retries. `timeout` is how long it waits without progress.
    pub fn run<M: Machine>(&self, machine: M, timeout: Duration) -> Result<M::Output> {
        let origin = Instant::now();
        let (report, outcomes) = mpsc::channel();
        let now = || btrlog_proto::Instant(0) + origin.elapsed();
        let mut client = Client::new(Settings { timeout, ..Settings::default() }, new_rng()?);
        client.handle_clock(now(), clock());
        let handle = client.run(now(), machine);
        loop {
            if let Some(result) = client.result(&handle) {
                return result;
            }
            while let Some((ticket, request)) = client.poll_store() {
                let report = report.clone();
                self.submit(request, move |outcome| _ = report.send((ticket, outcome)));
            }
            match outcomes.recv_timeout(client.poll_timeout().since(now())) {
                Ok((ticket, outcome)) => client.handle_store(now(), ticket, outcome),
                Err(_) => client.handle_timeout(now()),
            }
        }
    }
}
