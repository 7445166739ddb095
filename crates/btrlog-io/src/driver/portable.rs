//! The driver that works on every Linux: an append costs `ppoll`, `recvmmsg`, `pwrite` and `sendmmsg`.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::{Driver, DriverKind, Event, WriteSlot};
use crate::{ReceiveBuffers, SendReport, Socket, Waker, waker};

/// Nothing is received during a write, so one receive must be able to take all that has queued up behind it.
const RECEIVE_BUFFERS: usize = 256;

#[derive(Debug)]
pub(super) struct PortableDriver {
    socket: Arc<Socket>,
    slot: Option<WriteSlot>,
    waker: Waker,
    buffers: ReceiveBuffers,
}

impl PortableDriver {
    pub fn new(socket: Arc<Socket>, slot: Option<WriteSlot>, waker: Waker) -> PortableDriver {
        PortableDriver { socket, slot, waker, buffers: ReceiveBuffers::new(RECEIVE_BUFFERS) }
    }
}

impl Driver for PortableDriver {
    fn kind(&self) -> DriverKind {
        DriverKind::Portable
    }

    fn send(&mut self, bytes: &[u8], datagrams: &[(SocketAddr, usize)]) -> SendReport {
        self.socket.send(bytes, datagrams)
    }

    fn write_buffer(&mut self) -> Option<&mut [u8]> {
        self.slot.as_mut()?.buffer()
    }

    fn start_write(&mut self, offset: u64, length: usize) {
        let slot = self.slot.as_mut().expect("a write needs a disk");
        if let Some((disk, bytes)) = slot.begin(offset, length) {
            // Handing the write to another thread would cost two wake-ups per commit.
            let written = disk.write(offset, bytes).map(|()| length);
            slot.end(written);
        }
    }

    fn wait(&mut self, timeout: Option<Duration>, handle: &mut dyn FnMut(Event<'_>)) -> io::Result<()> {
        if let Some(result) = self.slot.as_mut().and_then(WriteSlot::take_result) {
            // It is delivered alone, so that the acknowledgement leaves before anything else is done.
            handle(Event::Written(result));
        } else if waker::wait_readable(Some(&self.socket), &self.waker, timeout)? {
            self.socket.receive(&mut self.buffers, |from, bytes| handle(Event::Datagram { from, bytes }))?;
        }
        Ok(())
    }
}
