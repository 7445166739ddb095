//! The descriptor that a host's event loop polls.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::Wake;

#[derive(Debug)]
pub(crate) struct Bell {
    eventfd: File,
    /// Spares all but the first of a batch of appends a system call.
    has_rung: AtomicBool,
}

impl Bell {
    /// It has rung already, for whatever happened before it existed.
    pub fn new() -> io::Result<Bell> {
        // SAFETY: the call takes no pointers, and nothing else owns the new descriptor.
        match unsafe { libc::eventfd(1, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: as above.
            fd => Ok(Bell { eventfd: unsafe { File::from_raw_fd(fd) }, has_rung: AtomicBool::new(true) }),
        }
    }

    pub fn fd(&self) -> RawFd {
        self.eventfd.as_raw_fd()
    }

    pub fn ring(&self) {
        if !self.has_rung.swap(true, SeqCst) {
            // Fails only if the counter is full, and then it is readable already.
            let _ = (&self.eventfd).write(&1u64.to_ne_bytes());
        }
    }

    /// Call it before looking at the writer: that look covers any ring that this swallows.
    pub fn silence(&self) {
        // In the other order, a ring between the two would be read away and leave the flag set, muting all later ones.
        let _ = (&self.eventfd).read(&mut [0; 8]);
        self.has_rung.store(false, SeqCst);
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}
