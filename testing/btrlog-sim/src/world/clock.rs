//! Each process's own calendar clock, and each client's own steady one.

use btrlog_proto::{Instant, Time};

use super::{Machine, Process, Role, World};

/// When a world begins.
const BEGINNING: Time = Time(1_800_000_000_000_000);

impl Machine {
    /// What its steady clock shows at `now`.
    pub(super) fn reading(&self, now: Instant) -> Instant {
        Instant(now.0 * self.pace / 1000)
    }

    /// When its steady clock first shows `reading`.
    pub(super) fn moment(&self, reading: Instant) -> Instant {
        if reading == Instant::NEVER {
            return reading;
        }
        Instant((u128::from(reading.0) * 1000).div_ceil(self.pace.into()).min(u64::MAX.into()) as u64)
    }
}

impl World {
    /// What a process's steady clock shows.
    pub fn now_at(&self, process: Process) -> Instant {
        self.machines[process.0].reading(self.now)
    }

    /// Has a new client's steady clock count this many nanoseconds for each thousand.
    pub fn set_pace(&mut self, client: Process, pace: u64) {
        self.machines[client.0].pace = pace;
    }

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
