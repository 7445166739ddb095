use std::thread;
use std::time::{Duration, Instant};

use btrlog_io::Waker;

use crate::support::*;

/// A signal or the kernel's housekeeping may end a wait early, but one that does not sleep takes thousands of calls.
const WAITS_MAX: usize = 3;

/// Counts the waits that it takes for `timeout` to pass.
fn count_waits(timeout: Duration, mut wait: impl FnMut(Option<Duration>) -> Duration) -> usize {
    let mut waited = Duration::ZERO;
    let mut count = 0;
    while waited < timeout {
        waited += wait(Some(timeout));
        count += 1;
    }
    count
}

/// Checks the contract that `wait` and the drivers share. It bounds how long a wait sleeps, not how fast it is.
pub fn check_sleeping(waker: &Waker, mut wait: impl FnMut(Option<Duration>)) {
    let mut time = |timeout| {
        let start = Instant::now();
        wait(timeout);
        start.elapsed()
    };
    for timeout in [Duration::from_micros(300), Duration::from_millis(20)] {
        assert!(count_waits(timeout, &mut time) <= WAITS_MAX, "woke early");
    }
    assert!(time(Some(Duration::ZERO)) < PATIENCE);

    for _ in 0..3 {
        waker.wake();
        waker.wake();
        assert!(time(Some(PATIENCE)) < PATIENCE, "an early wake was lost");
        assert!(count_waits(Duration::from_millis(5), &mut time) <= WAITS_MAX, "the waker was not reset");
    }

    for timeout in [None, Some(Duration::MAX)] {
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(10));
                waker.wake();
            });
            assert!(time(timeout) < PATIENCE);
        });
    }
}

#[test]
fn wait_ends_on_a_wake_or_a_timeout() {
    let (socket, _) = loopback();
    for socket in [None, Some(&socket)] {
        let waker = Waker::new().unwrap();
        check_sleeping(&waker.clone(), |timeout| btrlog_io::wait(socket, &waker, timeout).unwrap());
    }
}

#[test]
fn a_timer_ends_one_wait_and_cancels_no_wake() {
    let waker = Waker::with_timer().unwrap();
    let wait = |timeout| btrlog_io::wait(None, &waker, timeout).unwrap();
    for delay in [Duration::ZERO, Duration::from_millis(5)] {
        let start = Instant::now();
        waker.wake_in(delay);
        wait(Some(PATIENCE));
        assert!((delay..PATIENCE).contains(&start.elapsed()));
    }
    let start = Instant::now();
    waker.wake();
    waker.wake_in(2 * PATIENCE);
    wait(Some(PATIENCE));
    assert!(start.elapsed() < PATIENCE);
    check_sleeping(&waker, wait);
}

#[test]
fn wait_ends_on_a_datagram() {
    let (socket, address) = loopback();
    socket.send(b"x", &[(address, 1)]);
    let start = Instant::now();
    btrlog_io::wait(Some(&socket), &Waker::new().unwrap(), Some(PATIENCE)).unwrap();
    assert!(start.elapsed() < PATIENCE);
}

#[test]
fn an_interrupted_wait_is_not_an_error() {
    on_own_thread(|| {
        block_calls(&[libc::SYS_ppoll], libc::EINTR);
        assert!(btrlog_io::wait(None, &Waker::new().unwrap(), Some(PATIENCE)).is_ok());
    });
}
