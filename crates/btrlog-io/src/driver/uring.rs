//! The io_uring driver: an append costs two `io_uring_enter` calls and a `sendmmsg`.
//!
//! Descriptors are not registered with the ring. It is torn down in the background, and would keep the port and the
//! device busy after the driver has gone.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use io_uring::types::Fd;
use io_uring::{cqueue, opcode};

use super::{Driver, DriverKind, Event, Ring, WriteSlot, buffer_ring};
use crate::{SendReport, Socket, Waker};

const RECEIVE: u64 = 1;
const WAKE: u64 = 2;
const WRITE: u64 = 3;
const CANCEL: u64 = 4;

#[derive(Debug)]
pub(super) struct UringDriver {
    ring: Ring,
    socket: Arc<Socket>,
    slot: Option<WriteSlot>,
    waker: Waker,
    receive_armed: bool,
    wake_armed: bool,
}

impl UringDriver {
    pub fn new(ring: Ring, socket: Arc<Socket>, slot: Option<WriteSlot>, waker: Waker) -> UringDriver {
        UringDriver { ring, socket, slot, waker, receive_armed: false, wake_armed: false }
    }

    fn arm(&mut self) {
        if !mem::replace(&mut self.receive_armed, true) {
            let socket = Fd(self.socket.as_fd().as_raw_fd());
            let receive = opcode::RecvMsgMulti::new(socket, self.ring.buffers.layout(), buffer_ring::GROUP);
            // SAFETY: the socket and the buffers live until `drop` has seen the receive end.
            unsafe { self.ring.push(receive.build().user_data(RECEIVE)) };
        }
        if !mem::replace(&mut self.wake_armed, true) {
            // A poll, because some kernels fail a read of a non-blocking eventfd instead of waiting.
            let poll = opcode::PollAdd::new(Fd(self.waker.raw_fd()), libc::POLLIN as u32);
            // SAFETY: it names no memory, and the waker lives until `drop` has seen the poll end.
            unsafe { self.ring.push(poll.build().user_data(WAKE)) };
        }
    }

    fn complete(&mut self, completion: cqueue::Entry, handle: &mut dyn FnMut(Event<'_>)) -> io::Result<()> {
        let result = completion.result();
        let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
        match completion.user_data() {
            RECEIVE => {
                self.receive_armed = cqueue::more(completion.flags());
                if let Some(id) = cqueue::buffer_select(completion.flags()) {
                    let length = *result.as_ref().unwrap_or(&0);
                    // SAFETY: both values come from this completion, which has left the queue.
                    unsafe {
                        self.ring.buffers.consume(id, length, |message| {
                            message.split(&self.socket, |from, bytes| handle(Event::Datagram { from, bytes }));
                        });
                    }
                }
                match result {
                    // The buffers ran out. They are back by now, and the next `wait` receives again.
                    Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => Ok(()),
                    result => result.map(drop),
                }
            }
            WAKE => {
                self.wake_armed = false;
                self.waker.reset();
                result.map(drop)
            }
            WRITE => {
                self.slot.as_mut().expect("a write needs a disk").end(result);
                self.deliver_written(handle);
                Ok(())
            }
            tag => unreachable!("completion of the unknown operation {tag}"),
        }
    }

    fn deliver_written(&mut self, handle: &mut dyn FnMut(Event<'_>)) -> bool {
        let result = self.slot.as_mut().and_then(WriteSlot::take_result);
        result.map(|result| handle(Event::Written(result))).is_some()
    }

    fn is_writing(&self) -> bool {
        self.slot.as_ref().is_some_and(WriteSlot::is_writing)
    }
}

impl Driver for UringDriver {
    fn kind(&self) -> DriverKind {
        DriverKind::Uring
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
            // The descriptor has O_DSYNC, so the completion means durable.
            let write = opcode::Write::new(Fd(disk.as_fd().as_raw_fd()), bytes.as_ptr(), length as u32).offset(offset);
            // SAFETY: the slot withholds the buffer until the completion, and `drop` waits for that or leaks the slot.
            unsafe { self.ring.push(write.build().user_data(WRITE)) };
        }
    }

    fn wait(&mut self, timeout: Option<Duration>, handle: &mut dyn FnMut(Event<'_>)) -> io::Result<()> {
        // An invalid write never reached the ring.
        if self.deliver_written(handle) {
            return Ok(());
        }
        self.arm();
        for _ in 0..self.ring.enter(timeout, self.is_writing())? {
            let Some(completion) = self.ring.pop() else { break };
            self.complete(completion, handle)?;
        }
        Ok(())
    }
}

impl Drop for UringDriver {
    fn drop(&mut self) {
        while !self.ring.is_idle() {
            // Asked again each turn, since a cancellation can miss an operation that is running just then. The
            // write is left to end by itself: cancelling could only tear it.
            for (armed, operation) in [(self.receive_armed, RECEIVE), (self.wake_armed, WAKE)] {
                if armed {
                    self.ring.cancel(operation, CANCEL);
                }
            }
            if self.ring.enter(None, self.is_writing()).is_err() {
                // The kernel may still be writing, so the buffer and the disk's lock have to stay.
                mem::forget(self.slot.take_if(|slot| slot.is_writing()));
                return;
            }
            while let Some(completion) = self.ring.pop() {
                match completion.user_data() {
                    RECEIVE => self.receive_armed = cqueue::more(completion.flags()),
                    WAKE => self.wake_armed = false,
                    _ => {}
                }
            }
        }
    }
}
