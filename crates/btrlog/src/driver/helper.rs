//! The client's one thread. It fires timers, and reads the socket whenever no caller is doing so.

use std::sync::Arc;

use btrlog_proto::Instant;

use super::Driver;
use super::core::Guard;

pub(super) fn run(driver: &Arc<Driver>) {
    loop {
        let mut core = Guard::new(driver);
        if core.is_closed {
            return;
        }
        let now = core.now;
        // Doing a caller's work for it would only make it wait for the lock.
        let is_needed =
            !core.readers.has_caller(now) || core.timers_at().min(core.send_at) <= now || core.group.is_due();
        if is_needed {
            if !core.readers.is_reading() {
                core.receive();
            }
            core.fire_timers();
            core.send_unless_held();
        }
        let listens = core.readers.helper_should_listen(now);
        let deadline = core.deadline();
        core.helper_at = deadline;
        drop(core);

        let timeout = (deadline != Instant::NEVER).then(|| deadline.since(driver.now()));
        // It can only fail for lack of kernel memory, and then the next round does no harm.
        let _ = btrlog_io::wait(listens.then_some(&driver.socket), &driver.helper_waker, timeout);
    }
}
