//! The log node of btrlog: threads that drive the protocol's workers with sockets, a disk and a store.
//! **Internal: this crate has no stable API.**

mod config;
mod directory;
mod event_loop;
mod journal;
mod mail;
mod meter;
mod monitor;
mod policy_keeper;
mod registration;
mod retention;
mod snapshot;
mod store_health;
mod store_thread;
mod threads;

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use btrlog_io::{DriverKind, Trial};
use btrlog_proto::format::manifest::Member;
use btrlog_proto::format::registry::Registration;
pub use btrlog_proto::node::Settings;
pub use btrlog_proto::{Error, ErrorKind, NodeId, Result};
use btrlog_store::{Store, new_rng};
pub use config::Config;
use directory::Directory;
pub use monitor::{MetricsServer, Page, Route, Routes};
use monitor::{Monitor, Serving};
use policy_keeper::{PolicyHandle, PolicyKeeper};
use store_health::StoreHealth;
use tracing::{info, warn};

/// A process that was just killed can hold its port and its locks for a moment longer.
const RELEASE_PATIENCE: Duration = Duration::from_millis(1500);

/// A node that is registered and serving. Dropping it stops it.
#[derive(Debug)]
pub struct Node {
    pub id: NodeId,
    /// The address that it advertises.
    pub address: SocketAddr,
    pub driver: DriverKind,
    pub trial: Option<Trial>,
    /// The ports of its threads, from the well-known one on.
    pub ports: Vec<u16>,
    control: Control,
    threads: Vec<JoinHandle<Result<()>>>,
    monitor: Monitor,
}

/// Reaches a node from other threads.
#[derive(Clone, Debug)]
pub struct Control(Arc<Signals>);

#[derive(Debug)]
struct Signals {
    workers: Vec<mail::Address>,
    policy_handle: PolicyHandle,
    is_stopping: AtomicBool,
    /// The store is known to be the one that this node belongs to.
    is_store_confirmed: AtomicBool,
    failure: Mutex<Option<Error>>,
}

impl Control {
    fn new(workers: Vec<mail::Address>, policy_handle: PolicyHandle) -> Control {
        Control(Arc::new(Signals {
            workers,
            policy_handle,
            is_stopping: Default::default(),
            is_store_confirmed: Default::default(),
            failure: Default::default(),
        }))
    }

    /// Asks the node to settle its journal and stop.
    pub fn stop(&self) {
        self.0.is_stopping.store(true, Ordering::SeqCst);
        self.0.workers.iter().for_each(|worker| worker.waker.wake());
        self.0.policy_handle.refresh();
    }

    fn is_stopping(&self) -> bool {
        self.0.is_stopping.load(Ordering::SeqCst)
    }

    fn is_store_confirmed(&self) -> bool {
        self.0.is_store_confirmed.load(Ordering::SeqCst)
    }

    fn fail(&self, error: Error) {
        *self.0.failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(error);
        self.stop();
    }
}

impl Node {
    /// Formats or recovers the directory, registers, and returns once the node serves.
    pub fn start(config: Config) -> Result<Node> {
        let place = format!("node directory {}", config.dir.display());
        Node::try_start(config).map_err(|error| error.within(place))
    }

    fn try_start(config: Config) -> Result<Node> {
        let began = Instant::now();
        config.check()?;
        let secrets =
            config.secret.clone().map(|path| policy_keeper::read_secrets(&path).map(|it| (path, it))).transpose()?;
        let store = Store::open(&config.store)?;
        let monitor = Monitor::start(&config)?;
        info!(
            version = env!("CARGO_PKG_VERSION"),
            dir = %config.dir.display(),
            store = store.url(),
            metrics = monitor.address().map(tracing::field::display),
            "starting"
        );
        if config.is_exposed() {
            warn!("there is no secret, so anybody who reaches {} can read and fence every log", config.listen);
        }
        let directory = Arc::new(Directory::lock(&config.dir, config.journal.as_deref())?);
        let socket = threads::bind(config.listen, "--listen")?;
        let address = config.address(socket.local_address().map_err(failed("its socket has no address"))?);
        let mut rng = new_rng()?;
        let mut identity = journal::identify(&directory, &config, &mut rng)?;
        monitor.begin("checking the store");
        registration::check_store(&store, &identity, config.timeout)?;
        monitor.begin("formatting or recovering the journal");
        let mut opened = journal::open(&directory, &config, &mut identity, &mut rng)?;
        let resize = journal::resize::plan(&directory, &config, &identity, &opened, &mut rng)?;
        let count = resize.as_ref().map_or(opened.regions.len(), |plan| plan.thread_count());
        let others = (1..count).map(|index| threads::bind_thread(&config, index));
        let sockets = std::iter::once(Ok(socket)).chain(others).collect::<Result<Vec<_>>>()?;

        monitor.begin("checking its disk against the store and its peers");
        let own_secrets = secrets.as_ref().map(|(_, secrets)| secrets);
        let outage = snapshot::check(&store, &directory, &mut identity, &opened, own_secrets, config.timeout)?;
        if let Some(plan) = resize {
            monitor.begin("resizing the journal");
            opened = plan.run(&directory, &mut identity, opened)?;
        }
        let ports = sockets.iter().filter_map(|socket| Some(socket.local_address().ok()?.port())).collect();

        let mail: std::io::Result<(Vec<_>, Vec<_>)> = sockets.iter().map(|_| mail::open()).collect();
        let (workers, mailboxes) = mail.map_err(failed("no eventfd"))?;
        let (policy_handle, inbox) = PolicyHandle::open();
        let control = Control::new(workers, policy_handle);
        let id = identity.node_id;
        let (driver, trial) = threads::choose_driver(&config, &opened);
        let mut node = Node { id, address, driver, trial, ports, control, threads: Vec::new(), monitor };
        let health = StoreHealth::new(id, store.clone());
        let plan =
            threads::Plan { config: &config, id, driver, store: &health, control: &node.control, sockets: &sockets };
        let waiting = plan.start(opened, mailboxes, &mut node.threads)?;

        let member = Member { id, address, zone: config.zone.clone() };
        let fingerprints = secrets.as_ref().map_or_else(Vec::new, |(_, secrets)| secrets.fingerprints());
        let (memory_only, starts, forgettings) = (config.memory_only, identity.starts, identity.forgettings);
        let entry = Registration { member, memory_only, draining: false, secrets: fingerprints, starts, forgettings };
        node.monitor.begin("registering in the store");
        let control = node.control();
        let is_counted = outage.is_none();
        let timeout = config.timeout;
        let registry = match outage {
            Some(error) => registration::do_without(&directory, &identity, &health, &error)?,
            None => {
                registration::register(&store, &directory, &mut identity, entry.clone(), timeout, &control, &health)?
            }
        };
        let pause_min = config.settings.retention_pause;
        retention::Rounds { id, control: node.control(), store: store.clone(), pause_min }.start()?;
        let health_for_policy = health.clone();
        let weak = Arc::downgrade(&directory);
        PolicyKeeper {
            control,
            store,
            health: health_for_policy,
            directory: weak,
            identity,
            is_counted,
            entry,
            secrets,
            registry,
        }
        .start(inbox)?;
        waiting.release(directory);
        node.monitor.serve(Serving { id, address, driver, control: node.control(), store: health });
        let threads = node.threads.len();
        let start_ms = began.elapsed().as_millis() as u64;
        info!(node_id = %id, %address, zone = config.zone, threads, %driver, start_ms, "ready");
        Ok(node)
    }

    /// Where it serves HTTP, if it was asked to.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.monitor.address()
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Waits until the node has been stopped or has failed.
    pub fn wait(mut self) -> Result<()> {
        self.join()
    }

    fn join(&mut self) -> Result<()> {
        let bug = || Err(ErrorKind::Other.because("the node hit a bug and stopped"));
        let outcomes: Vec<_> = self.threads.drain(..).map(|thread| thread.join().unwrap_or_else(|_| bug())).collect();
        let outcome: Result<()> = outcomes.into_iter().collect();
        outcome.and(self.control.0.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err))
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.control.stop();
        let _ = self.join();
    }
}

/// Tries again for a while as long as the error `is_held`.
fn await_release<T, E>(mut attempt: impl FnMut() -> Result<T, E>, is_held: impl Fn(&E) -> bool) -> Result<T, E> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(error) if is_held(&error) && began.elapsed() < RELEASE_PATIENCE => {
                thread::sleep(Duration::from_millis(10))
            }
            outcome => return outcome,
        }
    }
}

/// `option` is the flag that gave the address.
fn bind<T>(address: SocketAddr, option: &str, open: impl Fn(SocketAddr) -> std::io::Result<T>) -> Result<T> {
    let is_in_use = |error: &std::io::Error| error.kind() == std::io::ErrorKind::AddrInUse;
    await_release(|| open(address), is_in_use).map_err(|error| {
        let kind = if is_in_use(&error) { ErrorKind::Conflict } else { ErrorKind::Invalid };
        kind.because(format!("cannot listen on {address}: {error}; give another {option}"))
    })
}

fn failed(what: impl std::fmt::Display) -> impl Fn(std::io::Error) -> Error {
    move |error| ErrorKind::Other.because(format!("{what}: {error}"))
}
