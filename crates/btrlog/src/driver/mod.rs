//! Carries bytes between the protocol's client and the socket, the store and the clock. It decides nothing about logs.
//!
//! One lock guards the client. Whichever thread has news for it (a caller, a store callback, the helper) takes the
//! lock, hands the news over, and does the I/O that results.

mod access;
mod caller;
mod core;
mod events;
mod group;
mod helper;
mod park;
mod serve;
mod wait;

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use btrlog_io::{Socket, Waker};
use btrlog_proto::client::{Client, Stats};
use btrlog_proto::runtime::{Machine, Operation, Settings, Task};
use btrlog_proto::{ErrorKind, Instant, Result, Rng};
use btrlog_store::Store;
pub(crate) use park::park_on;
pub(crate) use wait::{Key as WaitKey, Owned, Wait};

use self::core::{Core, Guard};

const RUNNING_MAX: usize = 32;

struct Driver {
    core: Mutex<Core>,
    socket: Socket,
    store: Store,
    /// The time since boot at its start. A lease must run out while the machine is suspended.
    origin: Duration,
    helper_waker: Waker,
    /// Wakes the caller that is reading the socket.
    reader_waker: Waker,

    /// Whether the registry has accepted the key, or the lack of one. It is asked only until it has.
    is_admitted: AtomicBool,
}

/// Stops the helper thread when the last user has gone.
struct HelperGuard(Arc<Driver>);

impl Drop for HelperGuard {
    fn drop(&mut self) {
        if let Ok(mut core) = self.0.core.lock() {
            core.is_closed = true;
        }
        self.0.helper_waker.wake();
    }
}

#[derive(Clone)]
pub(crate) struct Connection(Arc<HelperGuard>);

impl std::fmt::Debug for Connection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Connection").field(&self.driver().store.url()).finish()
    }
}

impl Connection {
    pub fn open(url: &str, settings: Settings, key_file: Option<PathBuf>) -> Result<Connection> {
        let keys = key_file.as_deref().map(access::read_key).transpose()?;
        let store = Store::open(url)?;
        let failed = |error: std::io::Error| {
            ErrorKind::Other.because(format!("the client cannot start: {error}")).caused_by(error)
        };
        let mut client = Client::new(settings, btrlog_store::new_rng()?);
        keys.into_iter().for_each(|keys| client.set_keys(keys));
        let driver = Arc::new(Driver {
            core: Mutex::new(Core::new(client)),
            socket: Socket::client().map_err(failed)?,
            store,
            origin: btrlog_io::time_since_boot(),
            helper_waker: Waker::with_timer().map_err(failed)?,
            reader_waker: Waker::new().map_err(failed)?,

            is_admitted: AtomicBool::new(false),
        });
        key_file.map_or(Ok(()), |path| access::follow_key(&driver, path)).map_err(failed)?;
        let for_helper = driver.clone();
        let thread = std::thread::Builder::new().name("btrlog-client".into());
        btrlog_io::without_signals(|| thread.spawn(move || helper::run(&for_helper))).map_err(failed)?;
        Ok(Connection(Arc::new(HelperGuard(driver))))
    }

    fn driver(&self) -> &Arc<Driver> {
        &self.0.0
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.driver().now()
    }

    pub fn lock(&self) -> Guard<'_> {
        Guard::new(self.driver())
    }

    /// False after a panic under the lock.
    pub fn is_sound(&self) -> bool {
        !self.driver().core.is_poisoned()
    }

    pub fn start<T: Task>(&self, task: impl FnOnce(&mut Rng) -> T) -> Owned<T> {
        let mut core = self.lock();
        let now = core.now;
        let task = task(core.client.rng());
        let handle = core.client.start(now, task);
        core.send_now();
        Owned::new(self.clone(), handle)
    }

    /// Dropping the future abandons the operation wherever it is, which is as safe as a crash.
    pub async fn run<M: Machine>(&self, machine: M) -> Result<M::Output> {
        self.start(|_| Operation::Running(machine)).wait(Wait::NEWS, |operation, _| operation.take_result()).await
    }

    /// Runs the machines a number at a time, and returns their results in order.
    pub async fn run_all<M: Machine>(&self, machines: Vec<M>) -> Vec<Result<M::Output>> {
        let mut machines = machines.into_iter();
        let mut running = VecDeque::new();
        let mut results = Vec::new();
        loop {
            let more = machines.by_ref().take(RUNNING_MAX - running.len());
            running.extend(more.map(|machine| self.start(|_| Operation::Running(machine))));
            let Some(first) = running.pop_front() else { return results };
            results.push(first.wait(Wait::NEWS, |operation, _| operation.take_result()).await);
        }
    }

    pub fn stats(&self) -> Stats {
        let core = self.lock();
        core.client.stats(core.now)
    }

    pub fn store(&self) -> &Store {
        &self.driver().store
    }
}
