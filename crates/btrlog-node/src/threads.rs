//! Starting a node's threads, each with its port, its driver and its region of the journal.

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use btrlog_io::{DriverKind, Socket, Trial};
use btrlog_proto::journal::WRITE_SIZE_MAX;
use btrlog_proto::node::{ThreadPlace, Worker};
use btrlog_proto::{Instant, NodeId};
use tracing::{info, warn};

use crate::directory::Directory;
use crate::event_loop::EventLoop;
use crate::journal::Opened;
use crate::mail::Mailbox;
use crate::meter::Meter;
use crate::store_health::StoreHealth;
use crate::{Config, Control, ErrorKind, Result, failed, new_rng, store_thread};

/// The shortest that Linux grants. On a shared machine, a thread that wakes for a commit then runs at once.
const TIME_SLICE: Duration = Duration::from_micros(100);

/// Threads that have their drivers, and wait for leave to serve. Dropping this ends them.
pub(crate) struct Waiting(Vec<mpsc::SyncSender<Arc<Directory>>>);

impl Waiting {
    /// The threads keep the directory locked until the last has stopped.
    pub fn release(self, directory: Arc<Directory>) {
        self.0.iter().for_each(|go| _ = go.send(directory.clone()));
    }
}

pub(crate) struct Plan<'a> {
    pub config: &'a Config,
    pub id: NodeId,
    pub driver: DriverKind,
    pub store: &'a Arc<StoreHealth>,
    pub control: &'a Control,
    /// The well-known one first.
    pub sockets: &'a [Arc<Socket>],
}

/// Stops the whole node when one thread ends, however it does.
struct StopOnDrop(Control);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

pub(crate) fn bind(address: SocketAddr, option: &str) -> Result<Arc<Socket>> {
    crate::bind(address, option, Socket::bind).map(Arc::new)
}

/// The socket of a thread other than the first.
pub(crate) fn bind_thread(config: &Config, index: usize) -> Result<Arc<Socket>> {
    let port = config.thread_ports.map_or(Some(0), |first| first.checked_add(index as u16 - 1));
    let port = port.ok_or(ErrorKind::Invalid.because("its threads' ports would pass 65535; lower --thread-ports"))?;
    let mut address = config.listen;
    address.set_port(port);
    bind(address, "--thread-ports")
}

/// Returns the driver, with the trial that chose it if there was one.
pub(crate) fn choose_driver(config: &Config, opened: &Opened) -> (DriverKind, Option<Trial>) {
    if config.io != DriverKind::Auto {
        return (config.io, None);
    }
    // A disk that fails the trial will fail its first real write too, with a better message.
    let trial = Trial::run(opened.disk.as_ref().map(|disk| (disk, opened.scratch_offset))).ok();
    (trial.map_or(DriverKind::Portable, |trial| trial.winner()), trial)
}

impl Plan<'_> {
    /// Adds each thread to `threads` as it starts, so that the caller can join them after a failure too.
    pub fn start(
        &self,
        opened: Opened,
        mailboxes: Vec<Mailbox>,
        threads: &mut Vec<JoinHandle<Result<()>>>,
    ) -> Result<Waiting> {
        let store_sender = store_thread::start(self.store.clone(), self.control.clone())?;
        let origin = std::time::Instant::now();
        let count = self.sockets.len();
        let mut waiting = Waiting(Vec::new());
        let cores = self.config.cores_to_pin(count)?;
        if self.config.pin && cores.is_empty() {
            warn!(node_id = %self.id, threads = count, "it has more threads than cores, so none is pinned; lower --threads");
        }
        let (mut logs, mut open_logs, mut unarchived_bytes) = (0, 0, 0);
        for (index, (region, mailbox)) in opened.regions.into_iter().zip(mailboxes).enumerate() {
            let socket = self.sockets[index].clone();
            let well_known = self.sockets[0].clone();
            let port = socket.local_address().map_err(failed("its socket has no address"))?.port();
            let thread_place = ThreadPlace { index, count, port: if index == 0 { 0 } else { port } };
            let settings = self.config.settings.clone();
            let rng = new_rng()?;
            let worker = Worker::new(Instant(0), self.id, settings, thread_place, region.replay, region.journal, rng);
            let stats = worker.stats(Instant(0));
            logs += stats.known_logs;
            open_logs += stats.load.open_logs;
            unarchived_bytes += stats.load.unarchived_size;
            let meter = Meter::new(self.config.metrics.is_some());
            let kind = self.driver;
            let spin = self.config.spin;
            let core = cores.get(index).copied();
            let control = self.control.clone();
            let store_sender = store_sender.clone();
            let disk = opened.disk.clone();
            let (report, started) = mpsc::sync_channel(1);
            let (go, released) = mpsc::sync_channel(1);
            let run = move || {
                let _stop = StopOnDrop(control.clone());
                btrlog_io::shorten_slices(TIME_SLICE);
                let waker = control.0.workers[index].waker.clone();
                let driver =
                    core.map_or(Ok(()), btrlog_io::pin_thread).map_err(failed("it cannot be pinned")).and_then(|()| {
                        let driver = btrlog_io::open_driver(kind, socket, disk, waker, WRITE_SIZE_MAX);
                        driver.map_err(failed("its I/O driver cannot start"))
                    });
                let _ = report.send(driver.as_ref().map(drop).map_err(Clone::clone));
                let (Ok(driver), Ok(_directory)) = (driver, released.recv()) else { return Ok(()) };
                let region_offset = region.offset;
                EventLoop {
                    index,
                    worker,
                    driver,
                    region_offset,
                    well_known,
                    mailbox,
                    store_sender,
                    control,
                    origin,
                    spin,
                    meter,
                }
                .run()
            };
            let thread = thread::Builder::new().name(format!("btrlog-node-{index}")).spawn(run);
            threads.push(thread.map_err(failed("its thread cannot start"))?);
            waiting.0.push(go);
            started.recv().unwrap_or_else(|_| Err(ErrorKind::Other.because("its thread ended early")))?;
        }
        if opened.disk.is_some() {
            info!(node_id = %self.id, logs, open_logs, unarchived_bytes, "read the journal");
        }
        Ok(waiting)
    }
}
