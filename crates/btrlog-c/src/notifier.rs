//! The descriptor that a host's event loop polls.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Wake;

use rustix::event::{EventfdFlags, eventfd};

#[derive(Debug)]
pub(crate) struct Notifier {
    eventfd: File,
    /// Spares all but the first of a batch of appends a system call.
    is_readable: AtomicBool,
}

impl Notifier {
    /// It starts out readable, so that the host looks at whatever happened before it existed.
    pub fn new() -> io::Result<Notifier> {
        let eventfd = eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?.into();
        Ok(Notifier { eventfd, is_readable: AtomicBool::new(true) })
    }

    pub fn fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }

    pub fn notify(&self) {
        if !self.is_readable.swap(true, SeqCst) {
            // Fails only if the counter is full, and then it is readable already.
            let _ = (&self.eventfd).write(&1u64.to_ne_bytes());
        }
    }

    /// Call it before looking at the writer: that look covers any notification that this swallows.
    pub fn clear(&self) {
        // In the other order, a notification between the two would be read away and leave the flag set, which would
        // suppress all later ones.
        let _ = (&self.eventfd).read(&mut [0; 8]);
        self.is_readable.store(false, SeqCst);
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}
