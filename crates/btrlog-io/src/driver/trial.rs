//! Timing both drivers on this machine. Which is faster depends on the kernel, the file system and the device.

use std::io;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Driver, DriverKind, Event, open_driver};
use crate::{BLOCK_SIZE, Disk, Socket, Waker};

const ROUNDS_MAX: usize = 200;
const DURATION_MAX: Duration = Duration::from_millis(100);
/// io_uring goes on receiving during a write, which a trial of single commits does not show. Where it trails by a
/// twentieth in the trial, it is level on real commits and ahead on large records. So it wins a near tie.
const MARGIN: f64 = 1.15;

/// The median time that each driver takes to receive a datagram and to sync a block.
#[derive(Clone, Copy, Debug)]
pub struct Trial {
    /// The time with io_uring.
    pub uring: Duration,
    /// The time with plain system calls.
    pub portable: Duration,
}

impl Trial {
    /// Overwrites the block at the offset that comes with the disk. Fails if io_uring or loopback is not available.
    pub fn run(scratch: Option<(&Arc<Disk>, u64)>) -> io::Result<Trial> {
        let open = |kind| {
            let socket = Socket::bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let address = socket.local_address()?;
            let disk = scratch.map(|(disk, _)| disk.clone());
            io::Result::Ok((open_driver(kind, socket.into(), disk, Waker::new()?, BLOCK_SIZE)?, address, Vec::new()))
        };
        let mut runners = [open(DriverKind::Uring)?, open(DriverKind::Portable)?];
        let began = Instant::now();
        // The drivers take turns, so that both meet the same noise.
        for _ in 0..ROUNDS_MAX {
            for (driver, address, times) in &mut runners {
                let start = Instant::now();
                driver.send(&[0], &[(*address, 1)]);
                await_event(&mut **driver, Some(start + DURATION_MAX))?;
                if let Some((_, offset)) = scratch {
                    driver.start_write(offset, BLOCK_SIZE);
                    await_event(&mut **driver, None)?;
                }
                times.push(start.elapsed());
            }
            if began.elapsed() > DURATION_MAX {
                break;
            }
        }
        let [uring, portable] = runners.map(|(_, _, mut times)| {
            times.sort_unstable();
            times[times.len() / 2]
        });
        Ok(Trial { uring, portable })
    }

    /// The driver to use, which is never [`DriverKind::Auto`].
    pub fn winner(&self) -> DriverKind {
        if self.uring > self.portable.mul_f64(MARGIN) { DriverKind::Portable } else { DriverKind::Uring }
    }
}

/// Waits for a datagram until the deadline or, with none, for the end of the write.
fn await_event(driver: &mut dyn Driver, deadline: Option<Instant>) -> io::Result<()> {
    let mut outcome = None;
    loop {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        driver.wait(timeout, &mut |event| match event {
            Event::Written(result) => outcome = Some(result),
            Event::Datagram { .. } if deadline.is_some() => outcome = Some(Ok(())),
            Event::Datagram { .. } => {}
        })?;
        match outcome {
            Some(result) => return result,
            None if timeout == Some(Duration::ZERO) => return Err(io::ErrorKind::TimedOut.into()),
            None => {}
        }
    }
}
