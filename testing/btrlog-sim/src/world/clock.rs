//! Calendar clocks, of which each process has its own.

use btrlog_proto::{Instant, Time};

use super::{Process, Role, World};

/// When a world begins.
const BEGINNING: Time = Time(1_800_000_000_000_000);

impl World {
    /// What a clock that is right shows.
    pub fn time(&self) -> Time {
        Time(BEGINNING.0 + self.now.0 / 1000)
    }

    /// Sets a process's clock forward by this many seconds, or back.
    pub fn shift_clock(&mut self, process: Process, seconds: i64) {
        self.machines[process.0].clock_error += seconds * 1_000_000;
        self.tell_time(process);
    }

    pub(super) fn tell_time(&mut self, process: Process) {
        let (now, time) = (Instant(0), Time(BEGINNING.0.saturating_add_signed(self.machines[process.0].clock_error)));
        match &mut self.machines[process.0].role {
            Role::Client(client) => client.iter_mut().for_each(|client| client.handle_clock(now, time)),
            Role::Host(host) => host.threads.iter_mut().for_each(|it| it.worker.client().handle_clock(now, time)),
        }
    }
}
