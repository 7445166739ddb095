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
use io_uring::{cqueue, opcode, squeue};

use super::{Driver, DriverKind, Event, Ring, WriteSlot, buffer_ring};
use crate::{SendReport, Socket, Waker};

const RECEIVE: u64 = 1;
const WAKE: u64 = 2;
const WRITE: u64 = 3;
const CANCEL: u64 = 4;

/// A write that the kernel puts off more often than this is made with a plain call, which waits instead.
const RESUBMISSIONS_MAX: u8 = 3;
/// How often in a row a driver that is being dropped lets the kernel take no submission.
const REFUSALS_MAX: u32 = 1000;

#[derive(Debug)]
pub(super) struct UringDriver {
    ring: Ring,
    socket: Arc<Socket>,
    slot: Option<WriteSlot>,
    waker: Waker,
    receive_armed: bool,
    wake_armed: bool,
    /// How often the outstanding write has been submitted again.
    resubmissions: u8,
}

impl UringDriver {
    pub fn new(ring: Ring, socket: Arc<Socket>, slot: Option<WriteSlot>, waker: Waker) -> UringDriver {
        UringDriver { ring, socket, slot, waker, receive_armed: false, wake_armed: false, resubmissions: 0 }
    }

    fn arm(&mut self) {
        if !mem::replace(&mut self.receive_armed, true) {
            let socket = Fd(self.socket.as_fd().as_raw_fd());
            let receive = opcode::RecvMsgMulti::new(socket, self.ring.buffers.layout(), buffer_ring::GROUP);
            // SAFETY: the socket and the buffers live until `drop` has seen the receive end.
            unsafe { self.ring.push(receive.build().user_data(RECEIVE)) };
        }
        if !mem::replace(&mut self.wake_armed, true) {
            // It is a poll, because some kernels fail a read of a non-blocking eventfd instead of waiting.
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
                    Err(error) if is_put_off(&error) => Ok(()),
                    result => result.map(drop),
                }
            }
            WAKE => {
                self.wake_armed = false;
                self.waker.reset();
                result.map(drop).or_else(|error| if is_put_off(&error) { Ok(()) } else { Err(error) })
            }
            WRITE => {
                self.complete_write(result);
                self.deliver_written(handle);
                Ok(())
            }
            tag => unreachable!("completion of the unknown operation {tag}"),
        }
    }

    fn submit_write(&mut self, flags: squeue::Flags) {
        let (disk, offset, bytes) = self.slot.as_ref().expect("a write needs a disk").outstanding();
        // The descriptor has O_DSYNC, so the completion means durable.
        let write = opcode::Write::new(Fd(disk.as_fd().as_raw_fd()), bytes.as_ptr(), bytes.len() as u32).offset(offset);
        // SAFETY: the slot withholds the buffer until the completion, and `drop` waits for that or leaks the slot.
        unsafe { self.ring.push(write.build().flags(flags).user_data(WRITE)) };
    }

    /// No sync has failed if a write was put off, so making it again hides no loss.
    fn complete_write(&mut self, result: io::Result<usize>) {
        let slot = self.slot.as_mut().expect("a write needs a disk");
        if !result.as_ref().is_err_and(is_put_off) {
            slot.end(result);
        } else if self.resubmissions < RESUBMISSIONS_MAX {
            self.resubmissions += 1;
            // This time it goes to a worker of the kernel's, where it may wait for the device.
            self.submit_write(squeue::Flags::ASYNC);
        } else {
            let (disk, offset, bytes) = slot.outstanding();
            let written = disk.write(offset, bytes).map(|()| bytes.len());
            slot.end(written);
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

/// The kernel lacked room for the operation, or could start no worker for it, which it reports as a cancellation.
fn is_put_off(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR | libc::ECANCELED))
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
        if slot.begin(offset, length).is_some() {
            self.resubmissions = 0;
            self.submit_write(squeue::Flags::empty());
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
        let mut refusals = 0;
        while !self.ring.is_idle() {
            // It is asked again each turn, since a cancellation can miss an operation that is running just then. The
            // write is left to end by itself: cancelling could only tear it.
            for (armed, operation) in [(self.receive_armed, RECEIVE), (self.wake_armed, WAKE)] {
                if armed && refusals == 0 {
                    self.ring.cancel(operation, CANCEL);
                }
            }
            let entered = self.ring.enter(None, self.is_writing());
            refusals = if self.ring.count_queued() > 0 { refusals + 1 } else { 0 };
            if entered.is_err() || refusals > REFUSALS_MAX {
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

#[cfg(test)]
mod tests {

    use super::*;
    use crate::{BLOCK_SIZE, Disk};

    /// No device puts a write off on demand, so the completion is made up.
    #[test]
    #[ignore = "needs io_uring"]
    fn a_write_that_was_put_off_is_made_again_and_a_failed_one_is_not() {
        for (errno, resubmissions, is_made) in [
            (libc::EAGAIN, 0, true),
            (libc::EAGAIN, RESUBMISSIONS_MAX, true),
            (libc::ECANCELED, 0, true),
            (libc::EIO, 0, false),
        ] {
            let ring = Ring::new().unwrap();
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("journal");
            let mut slot = WriteSlot::new(Disk::open(&path).unwrap().into(), BLOCK_SIZE);
            slot.buffer().unwrap().fill(7);
            slot.begin(BLOCK_SIZE as u64, BLOCK_SIZE).unwrap();
            let socket = Socket::bind(([127, 0, 0, 1], 0).into()).unwrap();
            let mut driver = UringDriver::new(ring, socket.into(), Some(slot), Waker::new().unwrap());
            driver.resubmissions = resubmissions;

            driver.complete_write(Err(io::Error::from_raw_os_error(errno)));
            assert_eq!(driver.ring.count_queued() > 0, is_made && resubmissions == 0);
            assert!(driver.write_buffer().is_none());
            let mut results = Vec::new();
            while results.is_empty() {
                let mut note = |event: Event<'_>| results.push(matches!(event, Event::Written(Ok(()))));
                driver.wait(None, &mut note).unwrap();
            }
            assert_eq!(results, [is_made]);
            let expected = if is_made { [[0; BLOCK_SIZE], [7; BLOCK_SIZE]].concat() } else { Vec::new() };
            assert!(std::fs::read(&path).unwrap() == expected);
        }
    }
}
