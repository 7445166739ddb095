//! Setting up and entering an io_uring.

use std::mem::ManuallyDrop;
use std::time::Duration;
use std::{fmt, io, thread};

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use super::buffer_ring::{BUFFER_COUNT, BufferRing};
use crate::sys;

/// The driver queues at most a receive, a poll, a write and two cancellations.
const SUBMISSIONS_MAX: u32 = 8;
/// Each completion holds a buffer or ends one of those operations, so this never overflows.
const COMPLETIONS_MAX: u32 = 2 * BUFFER_COUNT as u32;
/// How long to let the kernel recover when it has no room for a submission.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(1);

/// An io_uring that has everything the driver needs, with its receive buffers.
pub(super) struct Ring {
    uring: IoUring,
    /// They are freed on drop only if no operation is in flight.
    pub buffers: ManuallyDrop<BufferRing>,
    in_flight: usize,
}

impl Ring {
    /// Tries all three io_uring system calls, since a sandbox may block any of them.
    pub fn new() -> io::Result<Ring> {
        let mut builder = IoUring::builder();
        // Single issuer came in Linux 6.0 with multishot recvmsg, which has no probe, so it stands in for one.
        builder.setup_cqsize(COMPLETIONS_MAX).setup_single_issuer().setup_submit_all().setup_taskrun_flag();
        let uring = match builder.clone().setup_defer_taskrun().build(SUBMISSIONS_MAX) {
            // Deferred task running came in 6.1.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                builder.setup_coop_taskrun().build(SUBMISSIONS_MAX)?
            }
            result => result?,
        };
        uring.submit()?;
        // SAFETY: `drop` leaks the buffers if a receive could still be running.
        let buffers = unsafe { BufferRing::register(&uring.submitter())? };
        Ok(Ring { uring, buffers: ManuallyDrop::new(buffers), in_flight: 0 })
    }

    /// Queues an operation for the next [`Ring::enter`].
    ///
    /// # Safety
    ///
    /// The memory and the descriptor that `entry` names must stay valid until its last completion.
    pub unsafe fn push(&mut self, entry: squeue::Entry) {
        // SAFETY: the caller's promise.
        unsafe { self.uring.submission().push(&entry) }.expect("the submission queue has room for every operation");
        self.in_flight += 1;
    }

    /// Queues the cancellation of the operation `target`. The cancellation completes with `tag`.
    pub fn cancel(&mut self, target: u64, tag: u64) {
        // SAFETY: a cancellation names no memory and no descriptor.
        unsafe { self.push(opcode::AsyncCancel::new(target).build().user_data(tag)) };
    }

    /// Submits what is queued and sleeps until a completion, a signal or the timeout. Returns how many are ready.
    ///
    /// What the kernel has no room for stays queued for the next call.
    pub fn enter(&mut self, timeout: Option<Duration>, waiting_for_disk: bool) -> io::Result<usize> {
        let wanted = usize::from(timeout != Some(Duration::ZERO));
        let timespec = timeout.map(|timeout| Timespec::from(sys::clamp_timeout(timeout)));
        let arguments = timespec.as_ref().map_or(SubmitArgs::new(), |timespec| SubmitArgs::new().timespec(timespec));
        // Otherwise an idle node shows up as a core that is stuck in I/O wait.
        let idle = !waiting_for_disk && self.uring.params().is_feature_no_iowait();
        let flags = if idle { EnterFlags::NO_IOWAIT } else { EnterFlags::empty() };
        match self.uring.submitter().submit_with_args_and_flags(wanted, &arguments, flags) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EBUSY)) => {
                let ready = self.uring.completion().len();
                if ready == 0 {
                    // The call did not sleep, so its caller would spin.
                    thread::sleep(timeout.map_or(SHORTAGE_PAUSE, |timeout| timeout.min(SHORTAGE_PAUSE)));
                }
                Ok(ready)
            }
            Err(error) if !matches!(error.raw_os_error(), Some(libc::ETIME | libc::EINTR)) => Err(error),
            _ => Ok(self.uring.completion().len()),
        }
    }

    pub fn pop(&mut self) -> Option<cqueue::Entry> {
        let completion = self.uring.completion().next()?;
        if !cqueue::more(completion.flags()) {
            self.in_flight -= 1;
        }
        Some(completion)
    }

    /// The operations that the kernel has yet to take.
    pub fn count_queued(&mut self) -> usize {
        self.uring.submission().len()
    }

    /// Whether every operation has had its last completion.
    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // Closing a ring doesn't wait for its operations.
        if self.is_idle() {
            // SAFETY: this is the last use of the field, by us or by the kernel.
            unsafe { ManuallyDrop::drop(&mut self.buffers) };
        }
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ring").field("in_flight", &self.in_flight).finish_non_exhaustive()
    }
}
