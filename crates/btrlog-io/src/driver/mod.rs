//! The event loop of a node thread, and the choice between its two implementations.

mod buffer_ring;
mod portable;
mod ring;
mod trial;
mod uring;
mod write_slot;

use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use crate::{Disk, SendReport, Socket, Waker};
use portable::PortableDriver;
use ring::Ring;
pub use trial::Trial;
use uring::UringDriver;
use write_slot::WriteSlot;

/// Which system calls a [`Driver`] uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DriverKind {
    /// Left to the caller's [`Trial`]. [`open_driver`] takes it as io_uring where that can be set up.
    #[default]
    Auto,
    /// io_uring, from Linux 6.0. Datagrams are still delivered while a write is outstanding.
    Uring,
    /// `ppoll`, `recvmmsg` and `pwrite`. A write blocks the thread.
    Portable,
}

impl fmt::Display for DriverKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            DriverKind::Auto => "auto",
            DriverKind::Uring => "uring",
            DriverKind::Portable => "portable",
        })
    }
}

impl FromStr for DriverKind {
    type Err = String;

    fn from_str(name: &str) -> Result<DriverKind, String> {
        match name {
            "auto" => Ok(DriverKind::Auto),
            "uring" => Ok(DriverKind::Uring),
            "portable" => Ok(DriverKind::Portable),
            _ => Err(format!("unknown I/O driver `{name}`: use auto, uring or portable")),
        }
    }
}

/// What [`Driver::wait`] delivers.
#[derive(Debug)]
pub enum Event<'a> {
    /// A datagram has arrived.
    Datagram {
        /// Its sender.
        from: SocketAddr,
        /// Its payload, which may be empty.
        bytes: &'a [u8],
    },
    /// The outstanding write has ended. `Ok` means that all of it is durable.
    Written(io::Result<()>),
}

/// The event loop of one node thread. It stays on the thread that opened it.
///
/// Each turn calls [`wait`](Driver::wait) and feeds the events to the state machine, [`send`](Driver::send)s the
/// replies, then fills the [`write_buffer`](Driver::write_buffer) and calls [`start_write`](Driver::start_write).
///
/// Dropping a driver waits for an outstanding write to end, and then lets go of the disk.
pub trait Driver: fmt::Debug {
    /// The kind in use, which is never [`DriverKind::Auto`].
    fn kind(&self) -> DriverKind;

    /// Sends at once, as [`Socket::send`] does.
    fn send(&mut self, bytes: &[u8], datagrams: &[(SocketAddr, usize)]) -> SendReport;

    /// The aligned buffer for the next write, still holding the bytes of earlier ones.
    ///
    /// `None` if there is no disk, and from `start_write` until its [`Event::Written`].
    fn write_buffer(&mut self) -> Option<&mut [u8]>;

    /// Starts a durable write of the buffer's first `length` bytes. A later `wait` delivers exactly one
    /// [`Event::Written`].
    ///
    /// A failed, short, unaligned or oversized write is reported there, and is never retried; one that the kernel
    /// only put off is. Send replies first: the portable driver blocks here, and the io_uring driver submits the write
    /// with the next `wait`.
    ///
    /// # Panics
    ///
    /// If `write_buffer` would return `None`.
    fn start_write(&mut self, offset: u64, length: usize);

    /// Sleeps until there is an event, the waker is woken or `timeout` passes, then delivers a bounded number of
    /// events.
    ///
    /// `Some(Duration::ZERO)` polls, and `None` waits for ever. It may return early with nothing, as after a signal.
    fn wait(&mut self, timeout: Option<Duration>, handle: &mut dyn FnMut(Event<'_>)) -> io::Result<()>;
}

/// Opens a driver on the calling thread. Its write buffer has `write_size_max` bytes, rounded up to whole blocks.
///
/// Only [`DriverKind::Uring`] can fail: with [`io::ErrorKind::Unsupported`], where io_uring is blocked or too old.
pub fn open_driver(
    kind: DriverKind,
    socket: Arc<Socket>,
    disk: Option<Arc<Disk>>,
    waker: Waker,
    write_size_max: usize,
) -> io::Result<Box<dyn Driver>> {
    let ring = match kind {
        DriverKind::Auto => Ring::new().ok(),
        DriverKind::Uring => Some(Ring::new().map_err(uring_unavailable)?),
        DriverKind::Portable => None,
    };
    let slot = disk.map(|disk| WriteSlot::new(disk, write_size_max));
    Ok(match ring {
        Some(ring) => Box::new(UringDriver::new(ring, socket, slot, waker)),
        None => Box::new(PortableDriver::new(socket, slot, waker)),
    })
}

pub(crate) fn try_uring() -> io::Result<()> {
    Ring::new().map(drop)
}

fn uring_unavailable(error: io::Error) -> io::Error {
    let message = format!(
        "io_uring is not available: {error}. It needs Linux 6.0, and containers often block it; use the portable driver"
    );
    io::Error::new(io::ErrorKind::Unsupported, message)
}
